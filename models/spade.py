"""Imagery from land cover and other rasters (Baier et al., 2022): the four generators."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from common.land import Encoding, Layer, Sensor
from models.pretrained import Pretrained
from models.spade_blocks import Down, LabelMaps, Residual, SpectralConv, mirrored


@dataclass(frozen=True)
class SPADEConfig:
    """The sizes are by default the paper's."""

    encoding: Encoding
    inputs: tuple[Layer, ...] = ("labels",)
    output: Sensor = "image"
    concat: bool = False
    """Feed the labels in beside the rasters, and not through the norms."""
    width: int = 64
    levels: int = 4
    label_width: int = 128
    body_blocks: int = 9
    """After an encoder. From labels alone there are always two."""
    original_padding: bool = False
    """Pad before the norms, as the original does and its weights need."""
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
    """An encoder, or the labels made small; residual blocks; a decoder. It takes no noise."""

    task = "gan"
    config_class = SPADEConfig
    config: SPADEConfig

    def __init__(self, config: SPADEConfig) -> None:
        super().__init__()
        self.config, encoding, variant = config, config.encoding, config.variant
        self._encoded = [x for x in config.inputs if x != "labels" or variant != "fusion"]
        self._modulated = variant in ("labels", "fusion")
        norm = len(encoding.classes) if self._modulated else 0, config.label_width
        widths = [config.width * 2**level for level in range(config.levels + 1)]

        def residual(width: int, up: bool) -> Residual:
            return Residual(width, *norm, config.original_padding, up)

        if variant == "labels":
            self.stem = SpectralConv(encoding.channels("labels"), widths[-1], 3)
            blocks: list[nn.Module] = []
        else:
            self.stem = SpectralConv(encoding.channels(*self._encoded), widths[0], 7)
            blocks = [Down(width, *norm) for width in widths[:-1]]
        self.encoder = nn.ModuleList(blocks)
        count = 2 if variant == "labels" else config.body_blocks
        self.body = nn.ModuleList(residual(widths[-1], up=False) for _ in range(count))
        self.decoder = nn.ModuleList(residual(width, up=True) for width in widths[:0:-1])
        self.to_image = SpectralConv(widths[0], encoding.channels(config.output), 3)

    def forward(self, layers: Mapping[str, Tensor]) -> Tensor:
        """The scaled image, (batch, channels, height, width).

        `labels` are (batch, height, width) class numbers; other layers are scaled by the encoding.
        """
        config = self.config
        height, width = layers[config.inputs[0]].shape[-2:]
        if any(side % config.multiple or side < 2 * config.multiple for side in (height, width)):
            raise ValueError(
                f"{width}x{height}: the sides must be multiples of {config.multiple}, "
                f"and at least {2 * config.multiple}"
            )
        labels = LabelMaps(config.encoding.one_hot(layers["labels"])) if self._modulated else None
        if labels and config.variant == "labels":
            x = mirrored(labels.at(height // config.multiple, width // config.multiple))
        else:
            x = mirrored(config.encoding.stack(layers, *self._encoded), 3)
        x = self.stem(x.contiguous(memory_format=torch.channels_last)).relu_()
        for block in (*self.encoder, *self.body, *self.decoder):
            x = block(x, labels)
        image = self.to_image(mirrored(x)).float().tanh()
        return image if config.original_range else (image + 1) / 2
