"""This SPADE generator (Baier et al., 2022) synthesises imagery from land cover and other rasters.

One class covers four variants, which the inputs select:

- `labels`: the label map alone. It is downsampled to start the network, and drives SPADE.
- `rasters`: continuous rasters alone, such as a height model, through an encoder with batch norm.
- `concatenated`: like `rasters`, with the one-hot labels as further input channels.
- `fusion`, the paper's method: the rasters go through the encoder, and the labels drive SPADE.
"""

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
from models.land_inputs import layer_inputs
from models.layers import check_inputs
from models.pretrained import Pretrained


@dataclass(frozen=True)
class SPADEConfig:
    """Architecture of the generator. The default sizes are the paper's."""

    encoding: LandEncoding
    """The land-cover classes, and how each raster is scaled."""
    inputs: tuple[Layer, ...] = ("labels",)
    """The input layers, in the order in which their channels are concatenated."""
    output: Sensor = "image"
    """The layer to synthesise."""
    concat: bool = False
    """Concatenate the labels with the rasters, instead of feeding them in through SPADE."""
    width: int = 64
    """Number of channels at full resolution. It doubles at each level."""
    levels: int = 4
    """Number of times that the decoder upsamples by 2."""
    label_width: int = 128
    """Number of hidden channels in each SPADE layer."""
    body_blocks: int = 9
    """Number of residual blocks after the encoder. The `labels` variant always has two."""
    noise: int = 0
    """Number of channels of per-pixel input noise. The paper uses none."""
    original_padding: bool = False
    """Pad before the norms, and pad the labels with zeros. The original's weights need this."""
    original_range: bool = False
    """End with a plain tanh, although images lie in 0..1. The original's weights need this."""

    @property
    def variant(self) -> str:
        """Which generator this is: `labels`, `rasters`, `concatenated` or `fusion`."""
        if "labels" not in self.inputs:
            return "rasters"
        if len(self.inputs) == 1:
            return "labels"
        return "concatenated" if self.concat else "fusion"

    @property
    def multiple(self) -> int:
        """The input's height and width must be multiples of this number, and at least twice it."""
        return 2**self.levels

    @property
    def reach(self) -> int:
        """An upper bound on the radius of the receptive field, in pixels."""
        blocks = 2 if self.variant == "labels" else self.body_blocks
        return (2 * blocks + 8) * self.multiple


class SPADE(Pretrained):
    """The generator: an encoder (or the downsampled labels), residual blocks and a decoder."""

    task = "gan"
    config_class = SPADEConfig
    config: SPADEConfig

    def __init__(self, config: SPADEConfig) -> None:
        super().__init__()
        self.config = config
        encoding, variant = config.encoding, config.variant
        self._stem_layers = [x for x in config.inputs if x != "labels" or variant != "fusion"]
        self._uses_spade = variant in ("labels", "fusion")
        maps = len(encoding.classes) + config.noise if self._uses_spade else 0
        style = BlockConfig(maps, config.label_width, config.original_padding)
        widths = [config.width * 2**level for level in range(config.levels + 1)]

        inputs = encoding.channels(*self._stem_layers) + config.noise
        if variant == "labels":  # starts at the coarsest level, so its encoder is empty
            self.stem = SpectralConv(inputs, widths[-1], 3)
            encoder_widths, blocks = [], 2
        else:
            self.stem = SpectralConv(inputs, widths[0], 7)
            encoder_widths, blocks = widths[:-1], config.body_blocks
        self.encoder = nn.ModuleList(DownBlock(width, style) for width in encoder_widths)
        self.body = nn.ModuleList(SPADEResBlock(widths[-1], style, up=False) for _ in range(blocks))
        self.decoder = nn.ModuleList(
            SPADEResBlock(width, style, up=True) for width in reversed(widths[1:])
        )
        self.to_image = SpectralConv(widths[0], encoding.channels(config.output), 3)

    def forward(self, layers: Mapping[str, Tensor], noise: NoiseSource | None = None) -> Tensor:
        """Synthesise a (B, C, H, W) image, scaled by the encoding.

        The `labels` layer holds (B, H, W) class indices; other layers are scaled by the encoding.
        A model with noise channels samples them from `noise`, or else from torch's global RNG.
        """
        config = self.config
        inputs = layer_inputs(config.encoding, layers, *self._stem_layers)
        if config.variant == "fusion":
            inputs += layer_inputs(config.encoding, layers, "labels")
        check_inputs(self, *inputs)
        x = config.encoding.stack(layers, *self._stem_layers)  # (B, input channels, H, W)
        batch, _, height, width = x.shape
        if any(side % config.multiple or side < 2 * config.multiple for side in (height, width)):
            raise ValueError(
                f"{width}x{height}: the sides must be multiples of {config.multiple}, "
                f"and at least {2 * config.multiple}"
            )
        noise_shape = batch, config.noise, height, width
        noise_maps = [(noise or torch.randn)(noise_shape).to(x.device)] if config.noise else []

        # The maps that every SPADE layer is conditioned on.
        labels = None
        if self._uses_spade:
            one_hot = config.encoding.one_hot(layers["labels"])  # (B, classes, H, W)
            labels = LabelMaps(torch.cat([one_hot, *noise_maps], dim=1))

        # The stem's input, padded for its kernel. Below, m = 2**levels.
        if labels is not None and config.variant == "labels":
            x = reflect_pad(labels.at(height // config.multiple, width // config.multiple))
        else:
            x = reflect_pad(torch.cat([x, *noise_maps], dim=1), 3)
        x = self.stem(x.contiguous(memory_format=torch.channels_last)).relu_()

        for block in (*self.encoder, *self.body):
            x = block(x, labels)  # ends at (B, config.width * m, H / m, W / m)
        for block in self.decoder:
            x = block(x, labels)  # ends at (B, config.width, H, W)
        image = self.to_image(reflect_pad(x)).float().tanh()  # (B, C, H, W), in -1..1
        return image if config.original_range else (image + 1) / 2
