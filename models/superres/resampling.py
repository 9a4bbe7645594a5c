"""Downsampling, upscaling and warping of (..., C, H, W) images with values in 0..1."""

from itertools import product
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

SCALE = 4
"""The default super-resolution factor: an HR frame's side over an LR frame's."""

Scale = Literal[2, 3, 4]
Downsampling = Literal["block", "bicubic"]


def luma(rgb: Tensor) -> Tensor:
    """Convert RGB to full-range BT.601 luma, of shape (..., 1, H, W)."""
    # A matrix product would be shorter, but autocast would run it in half precision.
    red, green, blue = rgb.split(1, dim=-3)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def downsample(
    x: Tensor, kind: Downsampling = "block", rounded: bool = False, scale: int = SCALE
) -> Tensor:
    """Downsample by block means or antialiased bicubic. `rounded` quantises to 8 bits."""
    images = x.flatten(0, -4)
    if kind == "block":
        lr = F.avg_pool2d(images, scale)
    else:
        lr = F.interpolate(images, scale_factor=1 / scale, mode="bicubic", antialias=True)
    lr = lr.unflatten(0, x.shape[:-3])
    return (lr.clamp(0, 1) * 255).round() / 255 if rounded else lr


def upscale(x: Tensor, mode: str = "bilinear", factor: int = SCALE) -> Tensor:
    """Upscale by `factor`, with pixel centres that match those of `downsample`."""
    upscaled = F.interpolate(x.flatten(0, -4), scale_factor=factor, mode=mode, align_corners=False)
    return upscaled.unflatten(0, x.shape[:-3])


def bicubic_subpixels(x: Tensor, factor: int) -> Tensor:
    """`pixel_unshuffle(upscale(x, "bicubic"))` of (N, C, h, w) images, in a tenth of the time.

    Each subpixel is a fixed filter of 5x5 LR pixels, whose weights are the responses to impulses.
    """
    channels, centre = x.shape[1], slice(2 * factor, 3 * factor)
    with torch.autocast(x.device.type, enabled=False):
        impulses = torch.eye(25, device=x.device, dtype=x.dtype).view(25, 1, 5, 5)
        responses = upscale(impulses, "bicubic", factor)[..., centre, centre]
        filters = responses.flatten(1).T.reshape(-1, 1, 5, 5).repeat(channels, 1, 1, 1)
        padded = pad_edges(x, 2, 2, 2, 2).contiguous(memory_format=torch.channels_last)
        return F.conv2d(padded, filters, groups=channels)


def warp(x: Tensor, flow: Tensor, mode: Literal["bilinear", "bicubic"] = "bilinear") -> Tensor:
    """Backward-warp `x` by `flow`: (..., 2, H, W) offsets in pixels, right then down."""
    height, width = x.shape[-2:]
    right, down = flow.flatten(0, -4).unbind(dim=1)  # (N, H, W) each
    columns = right + torch.arange(width, device=x.device)
    rows = down + torch.arange(height, device=x.device)[:, None]
    is_trained = torch.is_grad_enabled() and (x.requires_grad or flow.requires_grad)
    if x.is_mps or (is_trained and not x.is_cpu and torch.are_deterministic_algorithms_enabled()):
        sample = _sample_by_gather if mode == "bilinear" else _sample_cubic_by_gather
        return sample(x.flatten(0, -4), rows, columns).view_as(x)
    across, along = 2 / max(1, width - 1), 2 / max(1, height - 1)
    grid = torch.stack([columns * across - 1, rows * along - 1], dim=-1)
    # The grid puts -1 and 1 at the centres of the edge pixels, so it needs align_corners=True.
    warped = F.grid_sample(x.flatten(0, -4), grid, mode, "border", align_corners=True)
    return warped.view_as(x)


def _sample_by_gather(x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Bilinear `grid_sample`, with a backward pass that is deterministic on CUDA, and on MPS."""
    height, width = x.shape[-2:]
    rows, columns = rows.clamp(0, height - 1)[:, None], columns.clamp(0, width - 1)[:, None]
    # A NaN must not become an index.
    top = rows.detach().nan_to_num().floor().clamp(max=height - 2)  # (N, 1, H, W)
    left = columns.detach().nan_to_num().floor().clamp(max=width - 2)
    corner = (top.long() * width + left.long()).flatten(2).expand(-1, x.shape[1], -1)
    a, b, c, d = (x.flatten(2).gather(2, corner + n).view_as(x) for n in (0, 1, width, width + 1))
    across, down = (columns - left).to(x.dtype), (rows - top).to(x.dtype)
    return a.lerp(b, across).lerp(c.lerp(d, across), down)


def _sample_cubic_by_gather(x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """The same for bicubic `grid_sample`, whose cubic has a = -0.75."""

    def taps(at: Tensor, size: int) -> list[tuple[Tensor, Tensor]]:
        start, found = at.detach().nan_to_num().floor(), []
        for offset in (-1, 0, 1, 2):
            t = (at - start - offset).abs()
            near, far = (1.25 * t - 2.25) * t * t + 1, -0.75 * (((t - 5) * t + 8) * t - 4)
            index = (start + offset).clamp(0, size - 1).long().flatten(1)[:, None]
            found.append((index, (near if offset in (0, 1) else far)[:, None]))
        return found

    height, width = x.shape[-2:]
    total = torch.zeros_like(x)
    for (row, down), (column, across) in product(taps(rows, height), taps(columns, width)):
        index = (row * width + column).expand(-1, x.shape[1], -1)
        total = total + down * across * x.flatten(2).gather(2, index).view_as(x)
    return total


def pad_edges(x: Tensor, left: int, right: int, top: int, bottom: int) -> Tensor:
    """Pad by replicating the edge pixels."""
    padded = F.pad(x.flatten(0, -4), (left, right, top, bottom), mode="replicate")
    return padded.unflatten(0, x.shape[:-3])


def crop_border(x: Tensor, border: int) -> Tensor:
    """Remove `border` pixels from each side."""
    return x[..., border : x.shape[-2] - border, border : x.shape[-1] - border]
