"""The layers of the scene models. A map is (batch, height, width, channels).

With the channels last, a convolution whose kernel equals its stride is one matrix product.
"""

import math

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from models.fast_paths import Conv2d
from models.layers import Gaussian

Sides = int | tuple[int, int]


class Conv(Conv2d):
    """With a stride, a convolution of whole patches; without, one that pads unless told not to.

    A convolution is a sum over its input channels, so one on joined maps may be kept as several.
    `joined` is then the number of channels in all, by which PyTorch would initialise it.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int = 1,
        *,
        stride: Sides = 1,
        bias: bool = True,
        padded: bool = True,
        joined: int = 0,
    ) -> None:
        size = kernel if stride == 1 else stride
        padding = kernel // 2 if stride == 1 and padded else 0
        taps = size**2 if isinstance(size, int) else math.prod(size)
        super().__init__(inputs, outputs, size, stride, padding, bias=bias, fan_in=joined * taps)

    def forward(self, x: Tensor) -> Tensor:
        if self.kernel_size != self.stride:
            return super().forward(x.movedim(-1, 1)).movedim(1, -1)
        p, q = self.kernel_size
        patches = rearrange(x, "b (h p) (w q) c -> b h w (p q c)", p=p, q=q)
        return F.linear(patches, self.weight.movedim(1, -1).flatten(1), self.bias)

    def tiled(self, x: Tensor, size: tuple[int, int]) -> Tensor:
        """The result on a map of `size` that is (batch, channels) `x` everywhere; it may be 1x1.

        Each tap's product is the same at every position, and counts wherever it meets no padding.
        """
        if self.padding == (0, 0):
            return F.linear(x, self.weight.sum(dim=(2, 3)), self.bias)[:, None, None]
        taps = torch.einsum("bi,oipq->bpqo", x, self.weight)
        rows, columns = (_inside(side, self.kernel_size[0], taps) for side in size)
        result = torch.einsum("bpqo,hp,wq->bhwo", taps, rows, columns)
        return result if self.bias is None else result + self.bias


class Upsample(nn.ConvTranspose2d):
    """Makes a patch of each position."""

    def __init__(self, inputs: int, outputs: int, stride: Sides, bias: bool = True) -> None:
        super().__init__(inputs, outputs, stride, stride, bias=bias)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        result = upsample(x, self.weight)
        return result if self.bias is None else result + self.bias


def upsample(x: Tensor, weight: Tensor) -> Tensor:
    """A transposed convolution whose stride is its kernel. `weight` is (in, out, p, q)."""
    _, _, p, q = weight.shape
    return rearrange(x @ weight.flatten(1), "b h w (c p q) -> b (h p) (w q) c", p=p, q=q)


def up_down_matrix(up: Upsample, down: Conv) -> Tensor:
    """The matrix by which `down` after `up`, without their biases, multiplies each position."""
    return up.weight.flatten(1) @ down.weight.flatten(1).T


def lstm_step(gates: Tensor, cell: Tensor | None) -> tuple[Tensor, Tensor]:
    """The next hidden and cell states, from the forget, input, output and state terms."""
    width = gates.shape[-1] // 4
    switches, state = gates.float().split([3 * width, width], dim=-1)
    forget, admit, output = switches.sigmoid().chunk(3, dim=-1)
    fresh = admit * state.tanh()
    cell = fresh if cell is None else torch.addcmul(fresh, forget, cell)
    return output * cell.tanh(), cell


def gaussian_head(head: Conv, hidden: Tensor) -> Gaussian:
    """A head's means and log-variances, in float32 under any precision."""
    return Gaussian(*head(hidden).float().chunk(2, dim=-1))


def _inside(side: int, kernel: int, like: Tensor) -> Tensor:
    """(position, tap): 1 where the tap lies on the map."""
    taps = torch.arange(kernel, device=like.device) - kernel // 2
    reached = torch.arange(side, device=like.device)[:, None] + taps
    return ((reached >= 0) & (reached < side)).to(like.dtype)
