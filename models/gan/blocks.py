"""The blocks of the land-cover GAN."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from models.fast_paths import Conv2d, spectral_convolve
from models.layers import SyncedBatchNorm


class SpectralConv(Conv2d):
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
        # The matrix's columns follow the weight's channels-last memory, so it is not a copy.
        # The buffer `v` keeps torch's order, and `v_view` sees it in the matrix's.
        matrix = self.weight.movedim(1, -1).flatten(1)  # (outputs, size * size * inputs)
        v_view = self.v.view(self.in_channels, -1).T  # (size * size, inputs)
        with torch.autocast(x.device.type, enabled=False):
            if self.training:  # power iteration: v = unit(u W), then u = unit(W v)
                v_view.copy_(F.normalize(self.u @ matrix.detach(), dim=0).view_as(v_view))
            v = v_view.flatten().clone()  # cloned, like u, because the next call overwrites it
            product = matrix @ v
            if self.training:
                self.u.copy_(F.normalize(product.detach(), dim=0))
            u = self.u.clone()
            sigma = u @ product
        return spectral_convolve(self, x, sigma, u, v)  # conv2d(x, weight / sigma, bias)


def reflect_pad(x: Tensor, pixels: int = 1) -> Tensor:
    """Padded with its own reflection."""
    return F.pad(x, (pixels,) * 4, mode="reflect")


class LabelMaps:
    """A one-hot map, with any noise, resized once for each size that is asked for."""

    def __init__(self, maps: Tensor) -> None:
        self._full = maps
        self._resized: dict[tuple[int, int, int], Tensor] = {}

    def at(self, height: int, width: int, border: int = 0) -> Tensor:
        """By the nearest pixel, and with the edge repeated `border` times."""
        if (key := (height, width, border)) not in self._resized:
            maps = F.pad(
                F.interpolate(self._full, (height, width)), (border,) * 4, mode="replicate"
            )
            self._resized[key] = maps.contiguous(memory_format=torch.channels_last)
        return self._resized[key]


class BlockConfig(NamedTuple):
    """What all of a generator's blocks share."""

    maps: int
    """Channels of the label maps; 0 for plain batch norm."""
    hidden: int
    original_padding: bool
    """Zeros around the labels tell the network where a crop ends, and it learns to paint a frame
    there. Padding before a norm stretches the labels, by up to a cell."""


class SPADENorm(nn.Module):
    """Batch norm; with label maps, followed by a scale and shift that they choose for each pixel.
    That is SPADE (Park et al., 2019).
    """

    def __init__(self, channels: int, style: BlockConfig) -> None:
        super().__init__()
        self.batch, self.modulation = SyncedBatchNorm(channels), None
        zeros, self.border = (1, 0) if style.original_padding else (0, 2)
        if style.maps:
            self.modulation = nn.Sequential(
                Conv2d(style.maps, style.hidden, 3, padding=zeros),
                nn.ReLU(inplace=True),
                Conv2d(style.hidden, 2 * channels, 3, padding=zeros),  # gamma, then beta
            )

    def forward(self, x: Tensor, labels: LabelMaps | None) -> Tensor:
        if self.modulation is None or labels is None:
            return self.batch(x)
        first, activation, last = self.modulation
        assert isinstance(last, Conv2d) and last.bias is not None
        hidden = activation(first(labels.at(x.shape[2], x.shape[3], self.border)))
        (gamma, beta), (gamma_bias, beta_bias) = last.weight.chunk(2), last.bias.chunk(2)
        scale = last.convolve(hidden, gamma, 1 + gamma_bias)  # 1 + gamma, without a pass to add it
        return torch.addcmul(last.convolve(hidden, beta, beta_bias), self.batch(x), scale)


class DownBlock(nn.Module):
    """Half the size, and twice the channels."""

    def __init__(self, inputs: int, style: BlockConfig) -> None:
        super().__init__()
        self.zeros = style.original_padding
        self.conv = SpectralConv(inputs, 2 * inputs, 3, stride=2, padding=int(self.zeros))
        self.norm = SPADENorm(2 * inputs, style)

    def forward(self, x: Tensor, labels: LabelMaps | None) -> Tensor:
        return self.norm(self.conv(x if self.zeros else reflect_pad(x)), labels).relu_()


class SPADEResBlock(nn.Module):
    """Twice norm, ReLU and convolution. With `up`: twice the size, and half the channels."""

    def __init__(self, inputs: int, style: BlockConfig, up: bool) -> None:
        super().__init__()
        outputs, self.pad_first = inputs // 2 if up else inputs, style.original_padding
        self.norm1, self.conv1 = SPADENorm(inputs, style), SpectralConv(inputs, outputs, 3)
        self.norm2, self.conv2 = SPADENorm(outputs, style), SpectralConv(outputs, outputs, 3)
        self.shortcut = nn.Conv2d(inputs, outputs, 1, bias=False) if up else None

    def forward(self, x: Tensor, labels: LabelMaps | None) -> Tensor:
        skip = x
        if self.shortcut:  # a 1x1 convolution commutes with repeating pixels, so it goes first
            x, skip = (F.interpolate(y, scale_factor=2) for y in (x, self.shortcut(x)))
        for norm, conv in [(self.norm1, self.conv1), (self.norm2, self.conv2)]:
            if self.pad_first:
                x = conv(norm(reflect_pad(x), labels).relu_())
            else:
                x = conv(reflect_pad(norm(x, labels).relu_()))
        return x + skip
