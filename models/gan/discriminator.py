"""The multi-scale PatchGAN discriminator of pix2pixHD (Wang et al., 2018)."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from models.fast_paths import Conv2d
from models.gan.blocks import SpectralConv
from models.gan.spade import SPADEConfig
from models.land_inputs import layer_inputs
from models.layers import Input, check_inputs


class DiscriminatorOutput(NamedTuple):
    """The discriminator's outputs at every scale, finest first."""

    logits: list[Tensor]
    """One (B, 1, h, w) map of patch logits for each scale."""
    features: list[Tensor]
    """Four feature maps for each scale, for the feature-matching loss."""


class _PatchDiscriminator(nn.Module):
    """The PatchGAN of one scale. It returns the patch logits and its four feature maps."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.first = Conv2d(inputs, width, 4, stride=2, padding=2)
        self.middle = nn.ModuleList(
            SpectralConv(width * 2**i, 2 * width * 2**i, 4, stride, padding=2)
            for i, stride in enumerate((2, 2, 1))
        )
        self.last = Conv2d(8 * width, 1, 4, padding=2)

    def forward(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        features = [F.leaky_relu(self.first(x), 0.2)]  # (B, width, H // 2 + 1, W // 2 + 1)
        for conv in self.middle:  # each doubles the channels; the first two also downsample
            features.append(F.leaky_relu(F.instance_norm(conv(features[-1])), 0.2))
        logits = self.last(features[-1])  # (B, 1, H / 8 + 3, W / 8 + 3), if 8 divides H and W
        return logits, features


class Discriminator(nn.Module):
    """Scores an image, conditioned on the generator's inputs, at scales 1, 1/2, 1/4 and so on."""

    def __init__(self, generator: SPADEConfig, width: int = 64, scales: int = 2) -> None:
        super().__init__()
        self.generator, self.width = generator, width
        inputs = generator.encoding.channels(*generator.inputs, generator.output)
        self.scales = nn.ModuleList(_PatchDiscriminator(inputs, width) for _ in range(scales))

    def forward(self, layers: Mapping[str, Tensor], image: Tensor) -> DiscriminatorOutput:
        """Score a (B, C, H, W) image. If `layers` has a `valid` mask, other pixels are zeroed."""
        config = self.generator
        inputs = layer_inputs(config.encoding, layers, *config.inputs)
        if "valid" in layers:
            inputs.append(Input("layers['valid']", layers["valid"], ("batch", "height", "width")))
        shape = ("batch", config.encoding.channels(config.output), "height", "width")
        check_inputs(self, *inputs, Input("image", image, shape, "images"))

        image = image if config.original_range else 2 * image - 1  # from 0..1 to -1..1
        if "valid" in layers:
            image = image * layers["valid"][:, None]
        conditions = config.encoding.stack(layers, *config.inputs)
        x = torch.cat([conditions, image], dim=1)  # (B, condition channels + C, H, W)
        x = x.contiguous(memory_format=torch.channels_last)

        output = DiscriminatorOutput([], [])
        for scale, discriminator in enumerate(self.scales):
            if scale > 0:
                x = F.avg_pool2d(x, 2)  # (B, condition channels + C, H / 2**scale, W / 2**scale)
            logits, features = discriminator(x)
            output.logits.append(logits)
            output.features.extend(features)
        return output
