"""Imagery from land cover and other rasters (Baier et al., 2022): the four generators."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from common.land import LandEncoding, Layer, Sensor
from common.sampling import NoiseSource
from models.gan.blocks import (
    BlockConfig,
    DownBlock,
    LabelMaps,
    SPADEResBlock,
    SpectralConv,
    reflect_pad,
)
from models.pretrained import Pretrained


@dataclass(frozen=True)
class SPADEConfig:
    """The sizes are by default the paper's."""

    encoding: LandEncoding
    inputs: tuple[Layer, ...] = ("labels",)
    output: Sensor = "image"
    concat: bool = False
    """Feed the labels in beside the rasters, and not through the norms."""
    width: int = 64
    levels: int = 4
    label_width: int = 128
    body_blocks: int = 9
    """After an encoder. From labels alone there are always two."""
    noise: int = 0
    """Channels of noise for each pixel. The paper has none."""
    original_padding: bool = False
    """Pad before the norms, and the labels with zeros, as the original's weights need."""
    original_range: bool = False
    """End on a bare tanh, though images lie in 0..1, as the original does and its weights need."""

    @property
    def variant(self) -> str:
        """`labels`, `rasters`, `concatenated` or `fusion`."""
        if "labels" not in self.inputs:
            return "rasters"
        return "labels" if len(self.inputs) == 1 else "concatenated" if self.concat else "fusion"

    @property
    def multiple(self) -> int:
        """Height and width must be multiples of this, and at least twice it."""
        return 2**self.levels

    @property
    def reach(self) -> int:
        """An output pixel depends on no input pixel that is further away than this."""
        blocks = 2 if self.variant == "labels" else self.body_blocks
        return (2 * blocks + 8) * self.multiple


class SPADE(Pretrained):
    """An encoder, or the labels made small; residual blocks; a decoder."""

    task = "gan"
    config_class = SPADEConfig
    config: SPADEConfig

    def __init__(self, config: SPADEConfig) -> None:
        super().__init__()
        self.config, encoding, variant = config, config.encoding, config.variant
        self._encoded = [x for x in config.inputs if x != "labels" or variant != "fusion"]
        self._modulated = variant in ("labels", "fusion")
        maps = len(encoding.classes) + config.noise if self._modulated else 0
        style = BlockConfig(maps, config.label_width, config.original_padding)
        widths = [config.width * 2**level for level in range(config.levels + 1)]

        inputs = encoding.channels(*self._encoded) + config.noise
        if variant == "labels":
            self.stem, downs, blocks = SpectralConv(inputs, widths[-1], 3), [], 2
        else:
            self.stem, downs, blocks = (
                SpectralConv(inputs, widths[0], 7),
                widths[:-1],
                config.body_blocks,
            )
        self.encoder = nn.ModuleList(DownBlock(width, style) for width in downs)
        self.body = nn.ModuleList(SPADEResBlock(widths[-1], style, up=False) for _ in range(blocks))
        self.decoder = nn.ModuleList(
            SPADEResBlock(width, style, up=True) for width in widths[:0:-1]
        )
        self.to_image = SpectralConv(widths[0], encoding.channels(config.output), 3)

    def forward(self, layers: Mapping[str, Tensor], noise: NoiseSource | None = None) -> Tensor:
        """The scaled image, (batch, channels, height, width).

        `labels` are (batch, height, width) class numbers; other layers are scaled by the encoding.
        A model with noise takes it from `noise`, or else from torch's global generator.
        """
        config, x = self.config, self.config.encoding.stack(layers, *self._encoded)
        batch, _, height, width = x.shape
        if any(side % config.multiple or side < 2 * config.multiple for side in (height, width)):
            raise ValueError(
                f"{width}x{height}: the sides must be multiples of {config.multiple}, "
                f"and at least {2 * config.multiple}"
            )
        shape = batch, config.noise, height, width
        draws = [(noise or torch.randn)(shape).to(x.device)] if config.noise else []
        labels = None
        if self._modulated:
            labels = LabelMaps(
                torch.cat([config.encoding.one_hot(layers["labels"]), *draws], dim=1)
            )
        if labels and config.variant == "labels":
            x = reflect_pad(labels.at(height // config.multiple, width // config.multiple))
        else:
            x = reflect_pad(torch.cat([x, *draws], dim=1), 3)

        x = self.stem(x.contiguous(memory_format=torch.channels_last)).relu_()
        for block in (*self.encoder, *self.body, *self.decoder):
            x = block(x, labels)
        image = self.to_image(reflect_pad(x)).float().tanh()
        return image if config.original_range else (image + 1) / 2
