"""Ways to find the motion in a window of frames.

Each takes RGB windows, (batch, time, 3, height, width) in 0..1, and gives the flow from the centre
frame to each of the others, (batch, time - 1, 2, height, width), as pixels right and down.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from models.superres.flownet import MULTIPLE, FlowNetSD
from models.superres.resampling import crop_border, luma, pad_edges, upscale, warp


def centre_and_neighbours(windows: Tensor) -> tuple[Tensor, Tensor]:
    """The centre frame, once for each of the other frames, and those frames."""
    middle = windows.shape[1] // 2
    neighbours = torch.cat([windows[:, :middle], windows[:, middle + 1 :]], dim=1)
    return windows[:, middle : middle + 1].expand_as(neighbours), neighbours


class PretrainedFlow(nn.Module):
    """A frozen FlowNet2-SD, whose output is `divisor` times the flow in pixels."""

    def __init__(self, width: int, divisor: float) -> None:
        super().__init__()
        self.network = FlowNetSD(width).requires_grad_(False)
        self.divisor = divisor

    def forward(self, windows: Tensor) -> Tensor:
        centred = windows - windows.mean(dim=(1, 3, 4), keepdim=True)
        pairs = torch.cat(centre_and_neighbours(_padded(centred)), dim=2)
        flow = upscale(self.network(pairs.flatten(0, 1))[0]) / self.divisor
        return _cropped(flow, windows).unflatten(0, pairs.shape[:2])


class SelfSupervisedFlow(nn.Module):
    """FlowNet2-SD's architecture, trained to warp a neighbour onto the centre frame."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.network = FlowNetSD(width)

    def forward(self, windows: Tensor) -> Tensor:
        centre, neighbours = centre_and_neighbours(windows)
        finest = self._flows(centre.flatten(0, 1), neighbours.flatten(0, 1))[0]
        return _cropped(upscale(finest), windows).unflatten(0, centre.shape[:2])

    def loss(self, pairs: Tensor) -> Tensor:
        """The warping error and roughness of the three finest flows; `pairs` has a time of 2."""
        brightness = luma(pairs)
        contrast = brightness.std(dim=(1, 2, 3, 4), keepdim=True)
        first, second = (brightness * (0.2 / (contrast + 0.02))).unbind(dim=1)
        terms = []
        for level, flow in enumerate(self._flows(*pairs.unbind(dim=1))[:3]):
            full_size = _cropped(upscale(flow, factor=4 << level), pairs)
            error = (crop_border(warp(second, full_size) - first, 4).square() + 1e-6).sqrt().mean()
            roughness = flow.diff(dim=-1).abs().mean() + flow.diff(dim=-2).abs().mean()
            terms.append((error + 0.002 * roughness) / 2**level)
        return torch.stack(terms).sum()

    def _flows(self, first: Tensor, second: Tensor) -> list[Tensor]:
        def local_mean(x: Tensor) -> Tensor:
            return upscale(F.avg_pool2d(x, 16), factor=16)

        # Without normalising the local contrast, the network barely learns.
        first, second = _padded(first), _padded(second)
        mean = local_mean(first)
        contrast = local_mean((first - mean).square().mean(dim=1, keepdim=True)).sqrt() + 0.01
        return self.network(torch.cat([first - mean, second - mean], dim=1) / contrast)


class DISFlow(nn.Module):
    """OpenCV's dense inverse search (Kroeger et al., 2016) on 8-bit luma. It runs on the CPU."""

    def forward(self, windows: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.forward)(windows)
        import cv2

        # OpenCV refuses, or crashes on, pictures that are too small for its pyramid.
        height, width = windows.shape[-2:]
        grey = pad_edges(luma(windows), 0, max(0, 64 - width), 0, max(0, 64 - height))
        grey = (grey * 255).round().clamp(0, 255).byte().cpu()
        centre, neighbours = (x.flatten(0, 2).numpy() for x in centre_and_neighbours(grey))
        search = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
        unknown: np.ndarray = np.empty(0, np.float32)  # any other value would be a first guess
        flows = [search.calc(a, b, unknown) for a, b in zip(centre, neighbours, strict=True)]
        flow = torch.from_numpy(np.stack(flows)).to(windows.device).permute(0, 3, 1, 2)
        return _cropped(flow, windows).unflatten(0, (len(windows), -1))


def _padded(x: Tensor) -> Tensor:
    return pad_edges(x, 0, -x.shape[-1] % MULTIPLE, 0, -x.shape[-2] % MULTIPLE)


def _cropped(flow: Tensor, like: Tensor) -> Tensor:
    return flow[..., : like.shape[-2], : like.shape[-1]]
