"""Optical flow estimators for VSRNet's motion compensation.

Each takes RGB windows of shape (B, T, 3, H, W) in 0..1, and returns the flow from the centre frame
to each of its neighbours: (B, T-1, 2, H, W) offsets in pixels, right then down.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from models.superres.flownet import SIZE_MULTIPLE, FlowNetSD
from models.superres.lucas_kanade import lucas_kanade
from models.superres.resampling import SCALE, crop_border, luma, pad_edges, upscale, warp


def centre_and_neighbours(windows: Tensor) -> tuple[Tensor, Tensor]:
    """Split windows into the repeated centre frame and its neighbours, both (B, T-1, C, H, W)."""
    middle = windows.shape[1] // 2
    neighbours = torch.cat([windows[:, :middle], windows[:, middle + 1 :]], dim=1)
    return windows[:, middle : middle + 1].expand_as(neighbours), neighbours


def _padded(x: Tensor) -> Tensor:
    """Pad the right and bottom edges up to a size that FlowNet2-SD accepts."""
    return pad_edges(x, 0, -x.shape[-1] % SIZE_MULTIPLE, 0, -x.shape[-2] % SIZE_MULTIPLE)


def _cropped(flow: Tensor, like: Tensor) -> Tensor:
    """Crop the padding off `flow`, leaving the height and width of `like`."""
    return flow[..., : like.shape[-2], : like.shape[-1]]


class PretrainedFlow(nn.Module):
    """A frozen FlowNet2-SD, whose raw output is divided by `divisor` to give pixels."""

    def __init__(self, width: int, divisor: float) -> None:
        super().__init__()
        self.network = FlowNetSD(width).requires_grad_(False)
        self.divisor = divisor

    def forward(self, windows: Tensor) -> Tensor:
        centred = windows - windows.mean(dim=(1, 3, 4), keepdim=True)
        pairs = torch.cat(centre_and_neighbours(_padded(centred)), dim=2)  # (B, T-1, 6, H', W')
        finest = self.network(pairs.flatten(0, 1))[0]  # (B*(T-1), 2, H'/4, W'/4)
        flow = upscale(finest) / self.divisor  # (B*(T-1), 2, H', W')
        return _cropped(flow, windows).unflatten(0, pairs.shape[:2])  # (B, T-1, 2, H, W)


class SelfSupervisedFlow(nn.Module):
    """FlowNet2-SD's architecture, trained without labels to warp one frame onto another."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.network = FlowNetSD(width)

    def forward(self, windows: Tensor) -> Tensor:
        centre, neighbours = centre_and_neighbours(windows)  # (B, T-1, 3, H, W) each
        finest = self._flows(centre.flatten(0, 1), neighbours.flatten(0, 1))[0]
        flow = _cropped(upscale(finest), windows)  # (B*(T-1), 2, H, W)
        return flow.unflatten(0, centre.shape[:2])  # (B, T-1, 2, H, W)

    def loss(self, pairs: Tensor) -> Tensor:
        """The photometric and smoothness loss of the three finest flows, on pairs of frames."""
        # `pairs` is (B, 2, 3, H, W). The loss compares luma, normalised to a common contrast.
        y = luma(pairs)  # (B, 2, 1, H, W)
        contrast = y.std(dim=(1, 2, 3, 4), keepdim=True)
        first, second = (y * (0.2 / (contrast + 0.02))).unbind(dim=1)  # (B, 1, H, W) each
        terms = []
        for level, flow in enumerate(self._flows(*pairs.unbind(dim=1))[:3]):
            full_size = _cropped(upscale(flow, factor=4 << level), pairs)  # (B, 2, H, W)
            residual = crop_border(warp(second, full_size) - first, 4)
            photometric = (residual.square() + 1e-6).sqrt().mean()  # the Charbonnier penalty
            smoothness = flow.diff(dim=-1).abs().mean() + flow.diff(dim=-2).abs().mean()
            terms.append((photometric + 0.002 * smoothness) / 2**level)
        return torch.stack(terms).sum()

    def _flows(self, first: Tensor, second: Tensor) -> list[Tensor]:
        """The network's flows between (N, 3, H, W) frames after padding, finest first."""

        def local_mean(x: Tensor) -> Tensor:
            return upscale(F.avg_pool2d(x, 16), factor=16)

        # Local contrast normalisation: without it, the network barely learns.
        first, second = _padded(first), _padded(second)
        mean = local_mean(first)
        contrast = local_mean((first - mean).square().mean(dim=1, keepdim=True)).sqrt() + 0.01
        return self.network(torch.cat([first - mean, second - mean], dim=1) / contrast)


class DISFlow(nn.Module):
    """OpenCV's dense inverse search (Kroeger et al., 2016) on 8-bit luma. It runs on the CPU."""

    def forward(self, windows: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # OpenCV calls cannot be traced
            return torch.compiler.disable(self.forward)(windows)
        import cv2

        # OpenCV would take every core. With 0 it leaves its pool alone, which a fork has broken.
        cv2.setNumThreads(torch.get_num_threads() if torch.get_num_threads() > 1 else 0)
        # OpenCV refuses, or crashes on, images that are too small for its pyramid.
        height, width = windows.shape[-2:]
        grey = pad_edges(luma(windows), 0, max(0, 64 - width), 0, max(0, 64 - height))
        grey = (grey * 255).round().clamp(0, 255).byte().cpu()  # (B, T, 1, H', W')
        centre, neighbours = (x.flatten(0, 2).numpy() for x in centre_and_neighbours(grey))
        dis = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
        no_guess: np.ndarray = np.empty(0, np.float32)  # a non-empty array would be an initial flow
        flows = [dis.calc(a, b, no_guess) for a, b in zip(centre, neighbours, strict=True)]
        flow = torch.from_numpy(np.stack(flows)).to(windows.device).permute(0, 3, 1, 2)
        return _cropped(flow, windows).unflatten(0, (len(windows), -1))  # (B, T-1, 2, H, W)


class LucasKanadeFlow(nn.Module):
    """`lucas_kanade` at half of the frames' size. It needs no weights, and runs on any device."""

    def forward(self, windows: Tensor) -> Tensor:
        half = F.avg_pool2d(windows.flatten(0, 1), 2, ceil_mode=True).unflatten(
            0, windows.shape[:2]
        )
        return _cropped(2 * upscale(lucas_kanade(*centre_and_neighbours(half)), factor=2), windows)


def dis_flow(windows: Tensor, scale: int = SCALE) -> Tensor:
    """The flow that a VSRNet with `flow="dis"` would compute for (B, T, 3, h, w) LR windows."""
    return DISFlow()(upscale(windows, factor=scale))
