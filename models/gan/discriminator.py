"""The multi-scale patch discriminator of pix2pixHD (Wang et al., 2018)."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from models.fast_paths import Conv2d
from models.gan.blocks import SpectralConv
from models.gan.spade import SPADEConfig


class DiscriminatorOutput(NamedTuple):
    """Of all the scales, the finest first."""

    logits: list[Tensor]
    features: list[Tensor]
    """Four for each scale."""


class _PatchDiscriminator(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.first = Conv2d(inputs, width, 4, stride=2, padding=2)
        self.middle = nn.ModuleList(
            SpectralConv(width * 2**i, 2 * width * 2**i, 4, stride, padding=2)
            for i, stride in enumerate((2, 2, 1))
        )
        self.last = Conv2d(8 * width, 1, 4, padding=2)

    def forward(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        features = [F.leaky_relu(self.first(x), 0.2)]
        for conv in self.middle:
            features.append(F.leaky_relu(F.instance_norm(conv(features[-1])), 0.2))
        return self.last(features[-1]), features


class Discriminator(nn.Module):
    """Judges an image together with the generator's inputs, at full size and at halvings of it."""

    def __init__(self, generator: SPADEConfig, width: int = 64, scales: int = 2) -> None:
        super().__init__()
        self.generator, self.width = generator, width
        inputs = generator.encoding.channels(*generator.inputs, generator.output)
        self.scales = nn.ModuleList(_PatchDiscriminator(inputs, width) for _ in range(scales))

    def forward(self, layers: Mapping[str, Tensor], image: Tensor) -> DiscriminatorOutput:
        """Where `layers` has a mask called `valid`, the image is hidden outside it."""
        config = self.generator
        image = image if config.original_range else 2 * image - 1
        if "valid" in layers:
            image = image * layers["valid"][:, None]
        x = torch.cat([config.encoding.stack(layers, *config.inputs), image], dim=1)
        x, judgement = x.contiguous(memory_format=torch.channels_last), DiscriminatorOutput([], [])
        for scale, judge in enumerate(self.scales):
            x = F.avg_pool2d(x, 2) if scale else x
            logits, features = judge(x)
            judgement.logits.append(logits)
            judgement.features.extend(features)
        return judgement
