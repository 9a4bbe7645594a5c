"""Super-resolution: luma PSNR and SSIM beside bicubic's, how good the flow is, and pictures."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from common.panels import ImageFrames, panel
from common.sampling import Batch
from evaluation.metrics import metric_key, psnr, ssim
from models.superres.flow import centre_and_neighbours
from models.superres.resampling import SCALE, crop_border, downsample, luma, upscale, warp
from models.superres.vsrnet import VSRNet

_BORDER = 12  # pixels on each side that are not scored
_FLOW_PATCH = 256  # pixels a side, at the centre, on which the flow is judged
_KNOWN_SHIFT = (2.0, -1.0)
_DETAIL = 112  # pixels a side that a panel shows


@dataclass
class SuperResScorer:
    """Scores each window's whole centre frame against the sharp one, in full-range luma."""

    model: VSRNet

    def score(self, batch: Batch) -> dict[str, Tensor]:
        """A row a window. A batch is a list, as its windows differ in size."""
        rows = []
        for window in batch.data:
            sharp = _trimmed(window.frames)
            row = self._sharpness(sharp) | (self._motion(sharp) if self.model.flow else {})
            rows.append(row | {"video": torch.tensor(window.video)})
        return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}

    def summarise(self, table: dict[str, np.ndarray]) -> dict[str, float]:
        """The mean for each video, then over the videos, so that a long one counts no more."""
        videos = [table["video"] == video for video in np.unique(table["video"])]
        return {
            metric_key(name): float(np.mean([column[rows].mean() for rows in videos]))
            for name, column in table.items()
            if name != "video"
        }

    def panel(self, batch: Batch) -> ImageFrames:
        """A row a window: the part of it that has lost the most in shrinking."""
        side = min(_DETAIL, *(min(_trimmed(window.frames).shape[-2:]) for window in batch.data))
        rows = []
        for window in batch.data:
            sharp = _trimmed(window.frames)
            small, middle = self._shrunk(sharp), sharp.shape[1] // 2
            views = {
                "input": small[:, middle].repeat_interleave(SCALE, -1).repeat_interleave(SCALE, -2),
                "bicubic": upscale(small[:, middle], "bicubic"),
                "ours": self.model.upscale(small),
                "truth": sharp[:, middle],
            }
            lost = F.avg_pool2d(luma(views["bicubic"] - views["truth"]).abs(), side, stride=16)
            top, left = (16 * place for place in divmod(int(lost.argmax()), lost.shape[-1]))
            rows.append(
                {k: x[0, :, top : top + side, left : left + side] for k, x in views.items()}
            )
        return [panel({title: torch.stack([row[title] for row in rows]) for title in rows[0]})]

    def plots(self, table: dict[str, np.ndarray]) -> dict[str, ImageFrames]:
        """None."""
        return {}

    def _shrunk(self, sharp: Tensor) -> Tensor:
        return downsample(sharp, self.model.config.shrink, self.model.config.rounded)

    def _sharpness(self, sharp: Tensor) -> dict[str, Tensor]:
        small, middle = self._shrunk(sharp), sharp.shape[1] // 2
        truth = crop_border(luma(sharp[:, middle]), _BORDER)
        bicubic = upscale(luma(small[:, middle]), "bicubic")
        row = {}
        for prefix, large in [("", self.model.upscale_luma(small)), ("baseline_", bicubic)]:
            large = crop_border(large, _BORDER).clamp(0, 1)
            row[f"{prefix}psnr"] = psnr(large, truth).mean()
            row[f"{prefix}ssim"] = ssim(large, truth).mean()
            if not prefix:
                row["loss"] = F.mse_loss(large, truth)
        return row

    def _motion(self, sharp: Tensor) -> dict[str, Tensor]:
        """How far the neighbours are from the centre, in 8-bit levels, with the warp and without.

        Also the flow's end-point error, in pixels, when the centre frame is merely shifted.
        """
        assert self.model.flow is not None
        top, left = (max(0, side - _FLOW_PATCH) // 2 for side in sharp.shape[-2:])
        sharp = sharp[..., top : top + _FLOW_PATCH, left : left + _FLOW_PATCH]

        def mismatch(frames: Tensor) -> Tensor:
            return (
                255 * crop_border(torch.sub(*centre_and_neighbours(frames)), _BORDER).abs().mean()
            )

        with torch.autocast(sharp.device.type, enabled=False):
            small, centre = self._shrunk(sharp), sharp[:, sharp.shape[1] // 2]
            shift = sharp.new_tensor(_KNOWN_SHIFT).view(1, 2, 1, 1).expand(1, 2, *centre.shape[2:])
            moved = warp(centre, -shift)
            flow = self.model.flow(upscale(self._shrunk(torch.stack([moved, centre, moved], 1))))
            return {
                "warp_error": mismatch(self.model.align(small)),
                "baseline_warp_error": mismatch(upscale(luma(small))),
                "flow_epe": crop_border(flow - shift, _BORDER).norm(dim=2).mean(),
            }


def _trimmed(frames: Tensor) -> Tensor:
    """A batch of one, in 0..1, cut on the right and at the bottom to a multiple of the scale."""
    height, width = (side - side % SCALE for side in frames.shape[-2:])
    return frames[None, ..., :height, :width] / 255
