"""FlowNet2-SD, the small-displacement optical flow network of Ilg et al. (CVPR 2017)."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from models.fast_paths import Conv2d, ConvTranspose2d

SIZE_MULTIPLE = 64
"""The input's height and width must be multiples of this."""

# Channels of the encoder stages at 1/2, 1/4, ..., 1/64 resolution, as multiples of the width.
_WIDTH_FACTORS = (2, 2, 4, 8, 8, 16)


def _conv(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return Conv2d(inputs, outputs, 3, stride, padding=1)


def _upconv(inputs: int, outputs: int) -> nn.ConvTranspose2d:
    return ConvTranspose2d(inputs, outputs, 4, stride=2, padding=1)


def _activation() -> nn.Module:
    return nn.LeakyReLU(0.1, inplace=True)


class RefinementBlock(nn.Module):
    """One decoder level: it upsamples the features and the flow 2x, and predicts a finer flow."""

    def __init__(self, inputs: int, skip: int, width: int) -> None:
        super().__init__()
        self.outputs = skip + width + 2
        self.features = nn.Sequential(_upconv(inputs, width), _activation())
        self.flow = _upconv(2, 2)
        self.mix = _conv(self.outputs, width)
        self.predict = _conv(width, 2)

    def forward(self, x: Tensor, flow: Tensor, skip: Tensor) -> tuple[Tensor, Tensor]:
        x = torch.cat([skip, self.features(x), self.flow(flow)], dim=1)  # (B, outputs, 2h, 2w)
        return x, self.predict(self.mix(x))  # the flow is (B, 2, 2h, 2w)


class FlowNetSD(nn.Module):
    """Estimates the optical flow from the first image of a pair to the second.

    `width` is the number of channels of the first layer. The published network has 64.
    """

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        widths = [width * factor for factor in _WIDTH_FACTORS]
        self.stem = nn.Sequential(_conv(6, width), _activation())
        self.encoder = nn.ModuleList()
        for stage, (inputs, outputs) in enumerate(pairwise([width, *widths])):
            middle = outputs if stage else width
            layers = [
                _conv(inputs, middle, 2),
                _activation(),
                _conv(middle, outputs),
                _activation(),
            ]
            self.encoder.append(nn.Sequential(*layers))
        self.predict = _conv(widths[-1], 2)
        self.decoder = nn.ModuleList()
        inputs = widths[-1]
        for skip, factor in zip(widths[-2:0:-1], (8, 4, 2, 1), strict=True):
            level = RefinementBlock(inputs, skip, width * factor)
            self.decoder.append(level)
            inputs = level.outputs

        # Initialise for training from scratch, which the original never does: the flow starts at 0.
        for name, parameter in self.named_parameters():
            if name.endswith(("bias", "predict.weight")):
                nn.init.zeros_(parameter)
            else:
                nn.init.kaiming_normal_(parameter, a=0.1)

    def forward(self, pairs: Tensor) -> list[Tensor]:
        """Map (B, 6, H, W) image pairs to raw flows at 1/4, 1/8, ..., 1/64 of the resolution."""
        # The contracting part: each of six stages halves the resolution.
        x = self.stem(pairs.contiguous(memory_format=torch.channels_last))  # (B, width, H, W)
        skips = []
        for stage in self.encoder:
            x = stage(x)
            skips.append(x)

        # The expanding part: coarse-to-fine refinement, with skip connections from 1/32 to 1/4.
        flows = [self.predict(x)]  # (B, 2, H/64, W/64)
        for level, skip in zip(self.decoder, skips[-2:0:-1], strict=True):
            x, flow = level(x, flows[-1], skip)
            flows.append(flow)
        return flows[::-1]  # the finest, (B, 2, H/4, W/4), comes first
