"""The blocks of the land-cover GAN."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from models.batch_norm import SyncedBatchNorm


class SpectralConv(nn.Conv2d):
    """A convolution whose weight is divided by its largest singular value (Miyato et al., 2018).

    Each call in training improves the estimate by one power iteration: v first, as in the original.
    Of torch's two forms, one takes u first, and the other cannot be copied once it has run.
    """

    u: Tensor
    v: Tensor

    def __init__(
        self, inputs: int, outputs: int, size: int, stride: int = 1, padding: int = 0
    ) -> None:
        super().__init__(inputs, outputs, size, stride, padding)
        self.register_buffer("u", F.normalize(torch.randn(outputs), dim=0))
        self.register_buffer("v", F.normalize(torch.randn(inputs * size * size), dim=0))

    def forward(self, x: Tensor) -> Tensor:
        matrix = self.weight.flatten(1)
        with torch.autocast(x.device.type, enabled=False):
            if self.training:
                with torch.no_grad():
                    self.v.copy_(F.normalize(self.u @ matrix, dim=0))
                    self.u.copy_(F.normalize(matrix @ self.v, dim=0))
            sigma = self.u.clone() @ (matrix @ self.v.clone())  # the next call overwrites both
        return self._conv_forward(x, self.weight / sigma, self.bias)


def mirrored(x: Tensor, pixels: int = 1) -> Tensor:
    """Padded with its own reflection."""
    return F.pad(x, (pixels,) * 4, mode="reflect")


class LabelMaps:
    """A one-hot map, resized once for each size that is asked for."""

    def __init__(self, one_hot: Tensor) -> None:
        self._full = one_hot
        self._resized: dict[tuple[int, int], Tensor] = {}

    def at(self, height: int, width: int) -> Tensor:
        """By the nearest pixel."""
        if (height, width) not in self._resized:
            self._resized[height, width] = F.interpolate(self._full, (height, width))
        return self._resized[height, width]


class Norm(nn.Module):
    """Batch norm; with classes, followed by a scale and shift that the labels choose for each
    pixel. That is SPADE (Park et al., 2019).
    """

    def __init__(self, channels: int, classes: int, hidden: int) -> None:
        super().__init__()
        self.batch = SyncedBatchNorm(channels)
        self.modulation = None
        if classes:
            self.modulation = nn.Sequential(
                nn.Conv2d(classes, hidden, 3, padding=1),
                nn.ReLU(inplace=True),
                nn.Conv2d(hidden, 2 * channels, 3, padding=1),  # gamma and beta at once
            )

    def forward(self, x: Tensor, labels: LabelMaps | None) -> Tensor:
        if self.modulation is None or labels is None:
            return self.batch(x)
        gamma, beta = self.modulation(labels.at(*x.shape[-2:])).chunk(2, dim=1)
        return torch.addcmul(beta, self.batch(x), 1 + gamma)


class Down(nn.Module):
    """Half the size, and twice the channels."""

    def __init__(self, inputs: int, classes: int, hidden: int) -> None:
        super().__init__()
        self.conv = SpectralConv(inputs, 2 * inputs, 3, stride=2, padding=1)
        self.norm = Norm(2 * inputs, classes, hidden)

    def forward(self, x: Tensor, labels: LabelMaps | None) -> Tensor:
        return self.norm(self.conv(x), labels).relu_()


class Residual(nn.Module):
    """Twice norm, ReLU and convolution. With `up`: twice the size, and half the channels."""

    def __init__(self, inputs: int, classes: int, hidden: int, pad_first: bool, up: bool) -> None:
        super().__init__()
        outputs, self.pad_first = inputs // 2 if up else inputs, pad_first
        self.norm1, self.conv1 = Norm(inputs, classes, hidden), SpectralConv(inputs, outputs, 3)
        self.norm2, self.conv2 = Norm(outputs, classes, hidden), SpectralConv(outputs, outputs, 3)
        self.shortcut = nn.Conv2d(inputs, outputs, 1, bias=False) if up else None

    def forward(self, x: Tensor, labels: LabelMaps | None) -> Tensor:
        skip = x
        if self.shortcut:  # a 1x1 convolution commutes with repeating pixels, so it goes first
            x, skip = (F.interpolate(y, scale_factor=2) for y in (x, self.shortcut(x)))
        for norm, conv in [(self.norm1, self.conv1), (self.norm2, self.conv2)]:
            if self.pad_first:  # stretches the labels over the padding, up to a cell off
                x = conv(norm(mirrored(x), labels).relu_())
            else:
                x = conv(mirrored(norm(x, labels).relu_()))
        return x + skip
