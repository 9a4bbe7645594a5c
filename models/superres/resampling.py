"""Shrinking, enlarging and warping pictures of shape (..., channels, height, width), in 0..1."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

SCALE = 4

Downsampling = Literal["block", "bicubic"]


def luma(rgb: Tensor) -> Tensor:
    """Full-range BT.601 luma, as one channel."""
    # Not a matrix product, which autocast would round.
    red, green, blue = rgb.split(1, dim=-3)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def downsample(x: Tensor, kind: Downsampling = "block", rounded: bool = False) -> Tensor:
    """A quarter of the size, by block means or antialiased bicubic; `rounded` to 8 bits or not."""
    planes = x.flatten(0, -4)
    if kind == "block":
        small = F.avg_pool2d(planes, SCALE)
    else:
        small = F.interpolate(planes, scale_factor=1 / SCALE, mode="bicubic", antialias=True)
    small = small.unflatten(0, x.shape[:-3])
    return (small.clamp(0, 1) * 255).round() / 255 if rounded else small


def upscale(x: Tensor, mode: str = "bilinear", factor: int = SCALE) -> Tensor:
    """`factor` times the size, with pixel centres that match those of `shrink`."""
    large = F.interpolate(x.flatten(0, -4), scale_factor=factor, mode=mode, align_corners=False)
    return large.unflatten(0, x.shape[:-3])


def warp(x: Tensor, flow: Tensor) -> Tensor:
    """At each pixel, `x` sampled bilinearly where `flow` points: (right, down), in pixels."""
    height, width = x.shape[-2:]
    right, down = flow.flatten(0, -4).unbind(dim=1)
    columns = right + torch.arange(width, device=x.device)
    rows = down + torch.arange(height, device=x.device)[:, None]
    grid = torch.stack([columns * (2 / (width - 1)) - 1, rows * (2 / (height - 1)) - 1], dim=-1)
    # This grid puts -1 and 1 on the outer pixels' centres, which is not torch's default.
    warped = F.grid_sample(x.flatten(0, -4), grid, padding_mode="border", align_corners=True)
    return warped.view_as(x)


def pad_edges(x: Tensor, left: int, right: int, top: int, bottom: int) -> Tensor:
    """Repeat the outer pixels."""
    padded = F.pad(x.flatten(0, -4), (left, right, top, bottom), mode="replicate")
    return padded.unflatten(0, x.shape[:-3])


def crop_border(x: Tensor, border: int) -> Tensor:
    """Without `border` pixels on each side."""
    return x[..., border : x.shape[-2] - border, border : x.shape[-1] - border]
