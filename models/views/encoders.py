"""The representation networks of GQN and JUMP, which encode one posed image.

Each takes (N, H, W, C) images and (N, P) viewpoints, and returns a channels-last feature map. The
last layer has no activation.
"""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F

from models.grid_layers import Conv, Size2d


class PyramidEncoder(nn.Module):
    """The pyramid encoder: a stack of convolutions on the image and its tiled viewpoint.

    The first layers have `strides`, each with an equal kernel size. Any later ones have `kernel`.
    With `film`, the viewpoint also scales the inputs of the third and later layers, as in FiLM
    (Perez et al., 2018). Undoing a camera's rotation takes such a product.
    """

    def __init__(
        self,
        channels: int,
        entries: int,
        widths: Sequence[int],
        strides: Sequence[Size2d],
        kernel: int = 1,
        film: bool = False,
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
        self.gains = nn.ModuleList(nn.Linear(entries, n) for n in widths[1:-1] if film)

    def forward(self, images: Tensor, viewpoints: Tensor) -> Tensor:
        # One convolution on the concatenated [viewpoint, image], as a sum of two terms.
        size = images.shape[1], images.shape[2]
        x = self.from_image(images) + self.from_viewpoint.tiled(viewpoints, size)
        for index, layer in enumerate(self.layers):
            x = F.relu(x)
            if index and self.gains:
                x = x * (1 + self.gains[index - 1](viewpoints))[:, None, None]
            x = layer(x)
        return x  # (N, H/s, W/s, widths[-1]), where s is the product of the strides


class TowerEncoder(nn.Module):
    """The tower encoder: two residual blocks, with the viewpoint concatenated between them."""

    def __init__(self, channels: int, entries: int, width: int) -> None:
        super().__init__()
        half, joined = max(1, width // 2), width + entries
        self.from_image = Conv(channels, width, stride=2)
        self.first_skip = Conv(width, width, stride=2)
        self.first_in, self.first_out = Conv(width, half, 3), Conv(half, width, stride=2)
        # The second block's skip and first convolutions share an input, so they are merged.
        self.second_in = Conv(width, width + half, 3, joined=joined)
        self.from_viewpoint = Conv(entries, width + half, 3, bias=False, joined=joined)
        self.second_out = Conv(half, width, 3)
        self.last = Conv(width, width)

    def forward(self, images: Tensor, viewpoints: Tensor) -> Tensor:
        x = F.relu(self.from_image(images))  # (N, H/2, W/2, R)

        # The first residual block halves the resolution again.
        residual = F.relu(self.first_out(F.relu(self.first_in(x))))  # (N, H/4, W/4, R)
        x = residual + F.relu(self.first_skip(x))

        # The second residual block takes the concatenated [features, viewpoint].
        both = self.second_in(x) + self.from_viewpoint.tiled(viewpoints, (x.shape[1], x.shape[2]))
        skip, inner = F.relu(both).split(x.shape[-1], dim=-1)  # R and R/2 channels
        return self.last(F.relu(self.second_out(inner)) + skip)  # (N, H/4, W/4, R)
