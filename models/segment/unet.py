"""The U-Net (Ronneberger et al., 2015) that reads land cover from imagery."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.land import LandEncoding, Raster
from models.layers import SyncedBatchNorm
from models.pretrained import Pretrained


@dataclass(frozen=True)
class UNetConfig:
    """The sizes are by default the original's."""

    encoding: LandEncoding
    inputs: tuple[Raster, ...] = ("image",)
    width: int = 64
    levels: int = 4
    batch_norm: bool = False

    @property
    def multiple(self) -> int:
        """Height and width must be multiples of this."""
        return 2**self.levels

    @property
    def reach(self) -> int:
        """An output pixel depends on no input pixel that is further away than this."""
        return 7 * self.multiple


class Segmentation(NamedTuple):
    """What the U-Net makes of a batch."""

    logits: Tensor
    """(batch, classes, height, width)."""
    features: Tensor
    """The spatial means of the encoder's blocks, fine to coarse, for the Fréchet distance."""


def _block(inputs: int, outputs: int, norm: bool) -> nn.Sequential:
    layers: list[nn.Module] = []
    for channels in (inputs, outputs):
        layers.append(nn.Conv2d(channels, outputs, 3, padding=1, bias=not norm))
        layers += [SyncedBatchNorm(outputs)] if norm else []
        layers.append(nn.ReLU(inplace=True))
    return nn.Sequential(*layers)


class UNet(Pretrained):
    """Each level of the encoder hands its output across to the decoder."""

    task = "segment"
    config_class = UNetConfig
    config: UNetConfig

    def __init__(self, config: UNetConfig) -> None:
        super().__init__()
        self.config, norm = config, config.batch_norm
        widths = [config.width * 2**level for level in range(config.levels)]
        before = [config.encoding.channels(*config.inputs), *widths[:-1]]
        self.encoder = nn.ModuleList(_block(*io, norm) for io in zip(before, widths, strict=True))
        self.body = _block(widths[-1], 2 * widths[-1], norm)
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in widths[::-1])
        self.decoder = nn.ModuleList(_block(2 * w, w, norm) for w in widths[::-1])
        self.to_classes = nn.Conv2d(config.width, len(config.encoding.classes), 1)

    def forward(self, layers: Mapping[str, Tensor]) -> Segmentation:
        """Each input is (batch, channels, height, width), scaled by the encoding."""
        x, skips = self.config.encoding.stack(layers, *self.config.inputs), []
        if any(side % self.config.multiple for side in x.shape[-2:]):
            raise ValueError(f"{tuple(x.shape)}: sides must be multiples of {self.config.multiple}")
        x = x.contiguous(memory_format=torch.channels_last)
        for block in self.encoder:
            skips.append(block(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.body(x)
        for enlarge, block, skip in zip(self.enlarge, self.decoder, skips[::-1], strict=True):
            x = block(torch.cat([enlarge(x), skip], dim=1))
        features = torch.cat([skip.detach().mean((2, 3)) for skip in skips], dim=1)
        return Segmentation(self.to_classes(x), features)
