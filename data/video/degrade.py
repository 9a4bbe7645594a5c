"""Makes LR frames as real videos have them: blurred, noisy and compressed with H.264."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from common.errors import UserError
from common.sampling import SeededDataset
from data.video.sources import PairedWindow

_MAX_CRF = 51


def check_crf(flag: str, values: Iterable[int]) -> None:
    """Refuse a constant rate factor that H.264 does not have."""
    if max(values, default=0) > _MAX_CRF:
        raise UserError(f"{flag} is {max(values)}, but goes up to {_MAX_CRF}.")


@dataclass(frozen=True)
class Degradation:
    """Blur, antialiased bicubic downsampling, noise, rounding to 8 bits, and then compression.

    All frames of a window are degraded alike. Half of the windows get blur, and half get noise.
    """

    scale: int
    blur: float = 0.0
    """The largest standard deviation of the Gaussian blur, in LR pixels."""
    noise: float = 0.0
    """The largest standard deviation of the Gaussian noise, in 8-bit levels."""
    crf: tuple[int, ...] = ()
    """H.264's constant rate factor, or its lowest and highest. Empty means no compression."""

    def __str__(self) -> str:
        return "bicubic LR frames" + (f" at CRF {self.crf[0]}" if len(self.crf) == 1 else "")

    def __call__(self, frames: Tensor, rng: np.random.Generator) -> Tensor:
        """Make uint8 LR frames from uint8 HR frames, (T, 3, H, W)."""
        blur, noise = (rng.random(2) < 0.5) * rng.random(2) * [self.blur, self.noise]
        low_res = self.downsample(_blurred(frames.float(), blur * self.scale))
        if noise:  # either in each colour, or in the luma alone
            shape = len(low_res), rng.choice([1, 3]), *low_res.shape[2:]
            low_res += noise * torch.from_numpy(rng.standard_normal(shape, np.float32))
        low_res = low_res.round_().clamp_(0, 255).byte()
        if not self.crf:
            return low_res
        return torch.stack([*compress(low_res, int(rng.integers(self.crf[0], self.crf[-1] + 1)))])

    def stream(self, frames: Iterable[Tensor]) -> Iterator[Tensor]:
        """Degrade a clip of any length, with no blur or noise and at the lowest of `crf`."""
        low_res = (self.downsample(x[None].float())[0].round().clamp(0, 255).byte() for x in frames)
        return compress(low_res, self.crf[0]) if self.crf else low_res

    def downsample(self, frames: Tensor) -> Tensor:
        """Downsample (T, 3, H, W) floats, less any rows and columns beyond a multiple of scale."""
        height, width = (side // self.scale for side in frames.shape[2:])
        frames = frames[..., : height * self.scale, : width * self.scale]
        return F.interpolate(frames, (height, width), mode="bicubic", antialias=True)


def _blurred(frames: Tensor, sigma: float) -> Tensor:
    if sigma < 0.2:  # the kernel would be a single pixel
        return frames
    radius = math.ceil(3 * sigma)
    kernel = (-0.5 * (torch.arange(-radius, radius + 1) / sigma) ** 2).softmax(0)
    x = F.pad(frames, (radius,) * 4, mode="replicate")
    x = F.conv2d(x, kernel.expand(3, 1, 1, -1), groups=3)
    return F.conv2d(x, kernel[:, None].expand(3, 1, -1, 1), groups=3)


def compress(frames: Iterable[Tensor], crf: int) -> Iterator[Tensor]:
    """Encode uint8 frames, (3, H, W), as 4:2:0 H.264 and decode them again."""
    from data.video.codec import round_trip  # PyAV loads only when it is needed

    for frame in round_trip((x.permute(1, 2, 0).numpy() for x in frames), crf):
        yield torch.from_numpy(frame).permute(2, 0, 1).contiguous()


@dataclass
class DegradedWindows:
    """A dataset of windows, each paired with the LR frames that `degradation` makes of it."""

    windows: SeededDataset
    degradation: Degradation

    def __len__(self) -> int:
        return len(self.windows)

    def __str__(self) -> str:
        return f"{self.windows}, with degraded {self.degradation}"

    def __getattr__(self, name: str) -> Any:
        if name not in ("runs", "whole_runs", "collate", "files"):  # what a dataset may also have
            raise AttributeError(name)
        return getattr(self.windows, name)

    def name(self, index: int) -> str:
        """The window's own name."""
        return self.windows.name(index)

    def sample(self, index: int, rng: np.random.Generator) -> PairedWindow:
        """Read a window, and degrade it by amounts that are sampled from `rng`."""
        frames, video, first = self.windows.sample(index, rng)
        return PairedWindow(frames, self.degradation(frames, rng), video, first)
