"""Dense optical flow by Lucas and Kanade's method (1981), from coarse to fine.

It has no weights, and is made of tensor operations alone, so it runs on any device.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from models.superres.resampling import luma, pad_edges, warp

_ITERATIONS = 2  # at each level of the pyramid
_COARSEST = 8  # the least side of a level, in pixels
_DAMPING = 1e-5  # keeps the coarser level's flow where an image is flat
_OUTLIER = 0.02  # a pixel whose brightness differs by more counts for less
_SMOOTH = (0.25, 0.5, 0.25)
_WINDOW = (0.037, 0.125, 0.213, 0.25, 0.213, 0.125, 0.037)
# LR frames are aliased. A central difference would underrate their gradients, and steps overshoot.
_DERIVATIVE = (0.2, -0.9, 0.0, 0.9, -0.2)


@torch.no_grad()
def lucas_kanade(first: Tensor, second: Tensor) -> Tensor:
    """The flow for which `warp(second, flow)` resembles `first`, given RGB (..., 3, H, W) in 0..1.

    It is (..., 2, H, W), in pixels, right then down.
    """
    pairs = torch.cat([luma(first), luma(second)], dim=-3).flatten(0, -4)  # (N, 2, H, W)
    pixels_at_once = 2**18 if pairs.is_cpu else 2**23  # it bounds the memory of the temporaries
    groups = pairs.split(max(1, pixels_at_once // pairs[0, 0].numel()))
    with torch.autocast(pairs.device.type, enabled=False):
        return torch.cat([*map(_coarse_to_fine, groups)]).unflatten(0, first.shape[:-3])


def _coarse_to_fine(pairs: Tensor) -> Tensor:
    if min(pairs.shape[-2:]) >= 2 * _COARSEST:
        half = _coarse_to_fine(F.avg_pool2d(_blur(pairs, _SMOOTH), 2, ceil_mode=True))
        flow = 2 * F.interpolate(half, pairs.shape[-2:], mode="bilinear")
    else:
        flow = torch.zeros_like(pairs)
    for _ in range(_ITERATIONS):
        flow = _refine(pairs[:, :1], pairs[:, 1:], flow)
    return flow


def _refine(first: Tensor, second: Tensor, flow: Tensor) -> Tensor:
    """One Gauss-Newton step: in each pixel's window, solve for the flow that fits best."""
    height, width = first.shape[-2:]
    warped = warp(second, flow, "bicubic")
    error, mean = warped - first, (warped + first) / 2
    dx, dy = _filter(mean, _DERIVATIVE, -1), _filter(mean, _DERIVATIVE, -2)
    u, v = flow.split(1, dim=1)
    # Linearised about its present flow, each pixel asks that dx * u + dy * v equal this.
    target = dx * u + dy * v - error
    column = u + torch.arange(width, device=u.device)
    row = v + torch.arange(height, device=v.device)[:, None]
    is_inside = (column > -0.5) & (column < width - 0.5) & (row > -0.5) & (row < height - 0.5)
    weight = is_inside * (1 + (error / _OUTLIER).square()).rsqrt()
    wx, wy = weight * dx, weight * dy
    terms = [wx * dx, wx * dy, wy * dy, wx * target + _DAMPING * u, wy * target + _DAMPING * v]
    xx, xy, yy, xt, yt = _blur(torch.cat(terms, dim=1), _WINDOW).split(1, dim=1)
    xx, yy = xx + _DAMPING, yy + _DAMPING
    return torch.cat([yy * xt - xy * yt, xx * yt - xy * xt], dim=1) / (xx * yy - xy * xy)


def _blur(x: Tensor, taps: tuple[float, ...]) -> Tensor:
    return _filter(_filter(x, taps, -1), taps, -2)


def _filter(x: Tensor, taps: tuple[float, ...], axis: int) -> Tensor:
    """Correlate one axis with `taps` by summing shifted copies: TF32 would round a convolution."""
    radius, length = len(taps) // 2, x.shape[axis]
    x = pad_edges(x, radius, radius, 0, 0) if axis == -1 else pad_edges(x, 0, 0, radius, radius)
    total = taps[0] * x.narrow(axis, 0, length)
    for shift, tap in enumerate(taps[1:], 1):
        total.add_(x.narrow(axis, shift, length), alpha=tap)
    return total
