"""Evaluation of super-resolution: luma PSNR and SSIM against bicubic, and optical flow errors."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from common.panels import ImageFrames, panel
from common.sampling import Batch, to_float_images
from evaluation import metric_key, psnr, ssim
from models.superres.flow import centre_and_neighbours
from models.superres.resampling import SCALE, crop_border, downsample, luma, upscale, warp
from models.superres.vsrnet import VSRNet

_BORDER = 12  # HR pixels on each side that the metrics ignore
_FLOW_PATCH = 256  # side of the central patch on which the flow is evaluated
_KNOWN_SHIFT = (2.0, -1.0)  # synthetic motion, in pixels, for the end-point error
_PANEL_PATCH = 112  # side of the patch that a panel shows


@dataclass
class SuperResScorer:
    """Compares each window's whole upscaled centre frame with the HR frame, in full-range luma."""

    model: VSRNet

    def score(self, batch: Batch) -> dict[str, Tensor]:
        """Return per-window metrics. `batch.data` is a list, as the frame size varies."""
        rows = []
        for window in batch.data:
            hr = _mod_crop(window.frames)  # (1, T, C, H, W)
            row = self._image_metrics(hr)
            if self.model.flow:
                row |= self._flow_metrics(hr)
            rows.append(row | {"video": torch.tensor(window.video)})
        return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}  # each (B,)

    def summarise(self, table: dict[str, np.ndarray]) -> dict[str, float]:
        """Average within each video and then over videos, so that all videos weigh the same."""
        videos = [table["video"] == video for video in np.unique(table["video"])]
        return {
            metric_key(name): float(np.mean([column[rows].mean() for rows in videos]))
            for name, column in table.items()
            if name != "video"
        }

    def panel(self, batch: Batch) -> ImageFrames:
        """Draw one row per window, showing the patch where bicubic upscaling is worst."""
        side = min(
            _PANEL_PATCH, *(min(_mod_crop(window.frames).shape[-2:]) for window in batch.data)
        )
        rows = []
        for window in batch.data:
            hr = _mod_crop(window.frames)
            lr, middle = self._downsample(hr), hr.shape[1] // 2
            views = {
                "input": lr[:, middle].repeat_interleave(SCALE, -1).repeat_interleave(SCALE, -2),
                "bicubic": upscale(lr[:, middle], "bicubic"),
                "ours": self.model.upscale(lr),
                "truth": hr[:, middle],
            }
            error = F.avg_pool2d(luma(views["bicubic"] - views["truth"]).abs(), side, stride=16)
            top, left = (16 * index for index in divmod(int(error.argmax()), error.shape[-1]))
            rows.append(
                {k: x[0, :, top : top + side, left : left + side] for k, x in views.items()}
            )
        return [panel({title: torch.stack([row[title] for row in rows]) for title in rows[0]})]

    def plots(self, table: dict[str, np.ndarray]) -> dict[str, ImageFrames]:
        """Return no plots: this task has none."""
        return {}

    def _downsample(self, hr: Tensor) -> Tensor:
        return downsample(hr, self.model.config.shrink, self.model.config.rounded)

    def _image_metrics(self, hr: Tensor) -> dict[str, Tensor]:
        """Return the PSNR and SSIM of the model and of bicubic upscaling, and the model's MSE."""
        lr = self._downsample(hr)  # (1, T, C, H / 4, W / 4)
        middle = hr.shape[1] // 2
        truth = crop_border(luma(hr[:, middle]), _BORDER)
        bicubic = upscale(luma(lr[:, middle]), "bicubic")  # (1, 1, H, W)
        row = {}
        for prefix, upscaled in [("", self.model.upscale_luma(lr)), ("baseline_", bicubic)]:
            upscaled = crop_border(upscaled, _BORDER).clamp(0, 1)
            row[f"{prefix}psnr"] = psnr(upscaled, truth).mean()
            row[f"{prefix}ssim"] = ssim(upscaled, truth).mean()
            if not prefix:
                row["loss"] = F.mse_loss(upscaled, truth)
        return row

    def _flow_metrics(self, hr: Tensor) -> dict[str, Tensor]:
        """Return the warp error and the end-point error of the flow network.

        The warp error is the mean absolute difference between the centre frame and its neighbours,
        in 8-bit levels; its baseline does not warp them. The end-point error, in pixels, is
        measured on a copy of the centre frame with a known shift.
        """
        assert self.model.flow is not None
        top, left = (max(0, side - _FLOW_PATCH) // 2 for side in hr.shape[-2:])
        hr = hr[..., top : top + _FLOW_PATCH, left : left + _FLOW_PATCH]

        def warp_error(frames: Tensor) -> Tensor:
            difference = torch.sub(*centre_and_neighbours(frames))
            return 255 * crop_border(difference, _BORDER).abs().mean()

        with torch.autocast(hr.device.type, enabled=False):
            lr, centre = self._downsample(hr), hr[:, hr.shape[1] // 2]
            shift = hr.new_tensor(_KNOWN_SHIFT).view(1, 2, 1, 1).expand(1, 2, *centre.shape[2:])
            shifted = warp(centre, -shift)
            window = torch.stack([shifted, centre, shifted], 1)
            flow = self.model.flow(upscale(self._downsample(window)))
            return {
                "warp_error": warp_error(self.model.align(lr)),
                "baseline_warp_error": warp_error(upscale(luma(lr))),
                "flow_epe": crop_border(flow - shift, _BORDER).norm(dim=2).mean(),
            }


def _mod_crop(frames: Tensor) -> Tensor:
    """Crop the right and bottom to a multiple of the scale; return a batch of one in 0..1."""
    height, width = (side - side % SCALE for side in frames.shape[-2:])
    return to_float_images(frames[None, ..., :height, :width])
