"""FlowNet2-SD, the small-displacement network of Ilg et al. (CVPR 2017)."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from models.fast_paths import Conv2d

MULTIPLE = 64
"""What the sides of the input must be multiples of."""

_WIDTH_FACTORS = (2, 2, 4, 8, 8, 16)  # of the stages at 1/2, 1/4, ..., 1/64 of the size


def _conv(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return Conv2d(inputs, outputs, 3, stride, padding=1)


def _doubling(inputs: int, outputs: int) -> nn.ConvTranspose2d:
    return nn.ConvTranspose2d(inputs, outputs, 4, stride=2, padding=1)


def _activation() -> nn.Module:
    return nn.LeakyReLU(0.1, inplace=True)


class RefinementBlock(nn.Module):
    """Doubles the size of the features and of the flow, and predicts the flow anew."""

    def __init__(self, inputs: int, skip: int, width: int) -> None:
        super().__init__()
        self.outputs = skip + width + 2
        self.features = nn.Sequential(_doubling(inputs, width), _activation())
        self.flow = _doubling(2, 2)
        self.mix = _conv(self.outputs, width)
        self.predict = _conv(width, 2)

    def forward(self, x: Tensor, flow: Tensor, skip: Tensor) -> tuple[Tensor, Tensor]:
        x = torch.cat([skip, self.features(x), self.flow(flow)], dim=1)
        return x, self.predict(self.mix(x))


class FlowNetSD(nn.Module):
    """Optical flow from the first picture of a pair to the second. The published width is 64."""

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
            self.decoder.append(level := RefinementBlock(inputs, skip, width * factor))
            inputs = level.outputs

        # For training from scratch, which the original never does: it starts at no motion.
        for name, parameter in self.named_parameters():
            if name.endswith(("bias", "predict.weight")):
                nn.init.zeros_(parameter)
            else:  # stored as the maps are, so that no call copies it
                drawn = nn.init.kaiming_normal_(torch.empty(parameter.shape), a=0.1)
                parameter.data = drawn.contiguous(memory_format=torch.channels_last)

    def forward(self, pairs: Tensor) -> list[Tensor]:
        """From (batch, 6, height, width), the raw flows at 1/4, 1/8, ..., 1/64 of the size."""
        x, skips = self.stem(pairs.contiguous(memory_format=torch.channels_last)), []
        for stage in self.encoder:
            skips.append(x := stage(x))
        flows = [self.predict(x)]
        for level, skip in zip(self.decoder, skips[-2:0:-1], strict=True):
            x, flow = level(x, flows[-1], skip)
            flows.append(flow)
        return flows[::-1]
