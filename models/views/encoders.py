"""Encoders of one posed picture. Each takes a map of pixels and (batch, entries) viewpoints."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F

from models.grid_layers import Conv, Sides


class Pyramid(nn.Module):
    """Plain convolutions on [viewpoint, image]. Layers without a stride have `kernel`."""

    def __init__(
        self,
        channels: int,
        entries: int,
        widths: Sequence[int],
        strides: Sequence[Sides],
        kernel: int = 1,
    ) -> None:
        super().__init__()
        first, others = strides[0], [*strides[1:], *[1] * (len(widths) - len(strides))]
        joined = entries + channels
        self.from_viewpoint = Conv(entries, widths[0], stride=first, bias=False, joined=joined)
        self.from_image = Conv(channels, widths[0], stride=first, joined=joined)
        self.layers = nn.ModuleList(
            Conv(*pair, kernel, stride=stride)
            for pair, stride in zip(pairwise(widths), others, strict=True)
        )

    def forward(self, images: Tensor, viewpoints: Tensor) -> Tensor:
        x = self.from_image(images) + self.from_viewpoint.tiled(viewpoints, (1, 1))
        for layer in self.layers:
            x = layer(F.relu(x))
        return x


class Tower(nn.Module):
    """Two residual blocks that end at a quarter of the size. The viewpoint joins between them."""

    def __init__(self, channels: int, entries: int, width: int) -> None:
        super().__init__()
        half, joined = max(1, width // 2), width + entries
        self.from_image = Conv(channels, width, stride=2)
        self.first_skip = Conv(width, width, stride=2)
        self.first_in, self.first_out = Conv(width, half, 3), Conv(half, width, stride=2)
        # The second block's skip and first layer read the same map: one call serves both.
        self.second_in = Conv(width, width + half, 3, joined=joined)
        self.from_viewpoint = Conv(entries, width + half, 3, bias=False, joined=joined)
        self.second_out = Conv(half, width, 3)
        self.last = Conv(width, width)

    def forward(self, images: Tensor, viewpoints: Tensor) -> Tensor:
        x = F.relu(self.from_image(images))
        x = F.relu(self.first_out(F.relu(self.first_in(x)))) + F.relu(self.first_skip(x))
        both = self.second_in(x) + self.from_viewpoint.tiled(viewpoints, (x.shape[1], x.shape[2]))
        skip, inner = F.relu(both).split(x.shape[-1], dim=-1)
        return self.last(F.relu(self.second_out(inner)) + skip)
