"""Evaluation of super-resolution: PSNR and SSIM against interpolation, and optical flow errors.

`SuperResScorer` scores the centre frames of windows. `PaperScorer` scores whole clips.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice, tee
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from common.files import atomic_write
from common.logging import log
from common.panels import ImageFrames, panel
from common.sampling import Batch, to_float_images
from data.images import write_frames
from data.video.sources import PairedWindow, Window
from data.video.whole_clips import WholeClip
from evaluation import metric_key, psnr, ssim
from evaluation.lpips import LPIPS
from models.superres.flow import centre_and_neighbours
from models.superres.resampling import Downsampling, crop_border, downsample, luma, upscale, warp
from models.superres.streaming import Upscaler, upscale_frames
from models.superres.vsrnet import VSRNet
from models.vgg import VGG16

__all__ = ["LPIPS", "VGG16", "PaperScorer", "SuperResScorer", "write_example"]

_BORDER = 12  # HR pixels on each side that the metrics ignore
_FLOW_PATCH = 256  # side of the central patch on which the flow is evaluated
_KNOWN_SHIFT = (2.0, -1.0)  # synthetic motion, in pixels, for the end-point error
_PANEL_PATCH = 112  # side of the patch that a panel shows
_PANEL_FRAMES = 7  # of a whole clip, whose middle one a panel shows
_LISTED_CLIPS = 40  # with more, the clips' rows are not printed


@dataclass
class SuperResScorer:
    """Compares each window's whole upscaled centre frame with the HR frame, in full-range luma."""

    model: Upscaler
    lpips: LPIPS | None = None

    def score(self, batch: Batch) -> dict[str, Tensor]:
        """Return per-window metrics. `batch.data` is a list, as the frame size varies."""
        rows = []
        for window in batch.data:
            hr, lr = self._frames(window)
            row = self._image_metrics(hr, lr)
            if isinstance(window, PairedWindow):
                middle = len(window.frames) // 2
                views = _lanczos(window.low_res[middle], self.model.config.scale), hr[:, middle]
                row["baseline_psnr_lanczos"] = psnr(
                    *(crop_border(luma(x), _BORDER) for x in views)
                ).mean()
            if isinstance(self.model, VSRNet) and self.model.flow:
                row |= self._flow_metrics(self.model, hr)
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
        rows = []
        for hr, lr in map(self._frames, batch.data):
            middle = hr.shape[1] // 2
            bicubic = upscale(lr[:, middle], "bicubic", self.model.config.scale)
            rows.append((lr[:, middle], bicubic, self.model.upscale(lr), hr[:, middle]))
        return _panel(rows, self.model.config.scale)

    def plots(self, table: dict[str, np.ndarray]) -> dict[str, ImageFrames]:
        """Return no plots: this task has none."""
        return {}

    def _frames(self, window: Window | PairedWindow) -> tuple[Tensor, Tensor]:
        """A window's HR and LR frames, each as a batch of one: (1, T, 3, height, width) in 0..1."""
        hr = _mod_crop(window.frames, self.model.config.scale)
        if isinstance(window, PairedWindow):
            return hr, to_float_images(window.low_res[None])
        return hr, self._downsample(hr)

    def _downsample(self, hr: Tensor) -> Tensor:
        config = self.model.config
        return downsample(hr, config.shrink, config.rounded, config.scale)

    def _image_metrics(self, hr: Tensor, lr: Tensor) -> dict[str, Tensor]:
        """Return the PSNR and SSIM of the model and of bicubic upscaling, and the model's MSE."""
        middle, scale = hr.shape[1] // 2, self.model.config.scale
        truth = crop_border(luma(hr[:, middle]), _BORDER)
        bicubic = upscale(luma(lr[:, middle]), "bicubic", scale)  # (1, 1, H, W)
        row = {}
        for prefix, upscaled in [("", self.model.upscale_luma(lr)), ("baseline_", bicubic)]:
            upscaled = crop_border(upscaled, _BORDER).clamp(0, 1)
            row[f"{prefix}psnr"] = psnr(upscaled, truth).mean()
            row[f"{prefix}ssim"] = ssim(upscaled, truth).mean()
            if not prefix:
                row["loss"] = F.mse_loss(upscaled, truth)
        if self.lpips:
            both = self.model.upscale(lr), upscale(lr[:, middle], "bicubic", scale).clamp(0, 1)
            images = (crop_border(x, _BORDER) for x in (torch.cat(both), hr[:, middle]))
            row["lpips"], row["baseline_lpips"] = self.lpips.to(hr.device)(*images)
        return row

    def _flow_metrics(self, model: VSRNet, hr: Tensor) -> dict[str, Tensor]:
        """Return the warp error and the end-point error of the flow network.

        The warp error is the mean absolute difference between the centre frame and its neighbours,
        in 8-bit levels; its baseline does not warp them. The end-point error, in pixels, is
        measured on a copy of the centre frame with a known shift.
        """
        assert model.flow is not None
        scale = model.config.scale
        top, left = (max(0, side - _FLOW_PATCH) // 2 for side in hr.shape[-2:])
        side = _FLOW_PATCH - _FLOW_PATCH % scale
        hr = hr[..., top : top + side, left : left + side]

        def warp_error(frames: Tensor) -> Tensor:
            difference = torch.sub(*centre_and_neighbours(frames))
            return 255 * crop_border(difference, _BORDER).abs().mean()

        with torch.autocast(hr.device.type, enabled=False):
            lr, centre = self._downsample(hr), hr[:, hr.shape[1] // 2]
            shift = hr.new_tensor(_KNOWN_SHIFT).view(1, 2, 1, 1).expand(1, 2, *centre.shape[2:])
            shifted = warp(centre, -shift)
            window = torch.stack([shifted, centre, shifted], 1)
            flow = model.flow(upscale(self._downsample(window), factor=scale))
            return {
                "warp_error": warp_error(model.align(lr)),
                "baseline_warp_error": warp_error(upscale(luma(lr), factor=scale)),
                "flow_epe": crop_border(flow - shift, _BORDER).norm(dim=2).mean(),
            }


@dataclass
class PaperScorer:
    """Scores as papers do: each clip's mean over its frames, then the mean over the clips.

    The frames are those that `predict.py` would write. They are compared in studio-range luma, with
    no border for a video, and one of `scale` pixels for a still image.
    """

    model: Upscaler
    name: Callable[[int], str]
    """Names the clip of a given index."""
    lpips: LPIPS | None = None

    def score(self, batch: Batch) -> dict[str, Tensor]:
        """Return per-clip metrics. `batch.data` is a list of `WholeClip`s."""
        rows = [*map(self._clip_metrics, batch.data)]
        columns = {name: torch.stack([row[name] for row in rows]) for name in rows[0]}
        return columns | {"_index": torch.tensor(batch.indices)}

    def summarise(self, table: dict[str, np.ndarray]) -> dict[str, float]:
        """Average over the clips, and print a row for each if they are few."""
        if len(table["_index"]) <= _LISTED_CLIPS:
            log.info("  PSNR    SSIM    bicubic's       clip")
            columns = ("psnr", "ssim", "baseline_psnr", "baseline_ssim")
            for index, *values in zip(
                table["_index"], *map(table.__getitem__, columns), strict=True
            ):
                name = "/".join(Path(self.name(int(index))).parts[-2:])
                log.info("  " + "{:<7.2f} {:<7.4f} {:<7.2f} {:<7.4f} ".format(*values) + name)
        return {metric_key(name): float(x.mean()) for name, x in table.items() if name != "_index"}

    def panel(self, batch: Batch) -> ImageFrames:
        """Draw one row per clip, showing the patch of an early frame where bicubic is worst."""
        rows, scale = [], self.model.config.scale
        for clip in batch.data:
            lr = [*islice(clip.low_res(), _PANEL_FRAMES)]
            middle = len(lr) // 2
            streams = upscale_frames(self.model, lr), clip.high_res()
            ours, truth = (_mod_crop(next(islice(x, middle, None)), scale) for x in streams)
            rows.append((lr[middle][None] / 255, _bicubic(lr[middle], scale), ours, truth))
        return _panel(rows, scale)

    def plots(self, table: dict[str, np.ndarray]) -> dict[str, ImageFrames]:
        """Return no plots: this task has none."""
        return {}

    def _clip_metrics(self, clip: WholeClip) -> dict[str, Tensor]:
        scale, device = self.model.config.scale, next(self.model.parameters()).device
        border, values = scale if clip.length == 1 else 0, defaultdict(list)
        low_res, inputs = tee(clip.low_res())
        frames = zip(upscale_frames(self.model, inputs), low_res, clip.high_res(), strict=True)
        for ours, lr, hr in islice(frames, clip.scored.start, clip.scored.stop):
            images = torch.cat([ours[None] / 255, _bicubic(lr, scale), _lanczos(lr, scale)])
            images, truth = (
                crop_border(x.to(device), border) for x in (images, _mod_crop(hr, scale))
            )
            y, true_y = ((16 + 219 * luma(x)[:, 0]) / 255 for x in (images, truth))
            columns = {
                "psnr": psnr(y, true_y),
                "ssim": ssim(y[:2], true_y),
                "psnr_rgb": psnr(images[:2].flatten(1, 2), truth.flatten(1, 2)),
            }
            if self.lpips:
                columns["lpips"] = self.lpips.to(device)(images[:2], truth)
            for name, column in columns.items():
                keys = name, f"baseline_{name}", f"baseline_{name}_lanczos"
                for key, value in zip(keys, column, strict=False):
                    values[key].append(value)
        return {key: torch.stack(each).mean() for key, each in values.items()}


def write_example(
    folder: Path, sample: Window | PairedWindow | WholeClip, shrink: Downsampling, scale: int
) -> None:
    """Write a few LR frames of a validation sample as a new folder of images."""
    if isinstance(sample, WholeClip):
        frames = torch.stack([*islice(sample.low_res(), _PANEL_FRAMES)])
    elif isinstance(sample, PairedWindow):
        frames = sample.low_res
    else:
        frames = downsample(to_float_images(sample.frames), shrink, scale=scale)
    with atomic_write(folder) as staged:
        write_frames(staged, to_float_images(frames))


def _bicubic(frame: Tensor, scale: int) -> Tensor:
    """Upscale a uint8 frame as MATLAB does, with a = -0.5, to a batch of one in 0..1."""
    hr = F.interpolate(frame[None].float(), scale_factor=scale, mode="bicubic", antialias=True)
    return hr.clamp(0, 255).round() / 255


def _lanczos(frame: Tensor, scale: int) -> Tensor:
    """Upscale a uint8 frame with Lanczos-3, to a batch of one in 0..1."""
    image = Image.fromarray(frame.permute(1, 2, 0).numpy(force=True))
    image = image.resize((scale * image.width, scale * image.height), Image.Resampling.LANCZOS)
    return torch.from_numpy(np.array(image)).to(frame.device).permute(2, 0, 1)[None] / 255


def _panel(rows: list[tuple[Tensor, Tensor, Tensor, Tensor]], scale: int) -> ImageFrames:
    """Draw rows of an LR frame, its bicubic upscaling, ours and the truth, each (1, 3, H, W)."""
    side, patches = min(_PANEL_PATCH, *(min(row[-1].shape[-2:]) for row in rows)), []
    for lr, bicubic, ours, truth in rows:
        views = [lr.repeat_interleave(scale, -1).repeat_interleave(scale, -2), bicubic, ours, truth]
        error = F.avg_pool2d(luma(bicubic - truth).abs(), side, stride=16)
        top, left = (16 * index for index in divmod(int(error.argmax()), error.shape[-1]))
        patches.append(torch.cat(views)[..., top : top + side, left : left + side])
    titles = ("input", "bicubic", "ours", "truth")
    return [panel(dict(zip(titles, torch.stack(patches, dim=1), strict=True)))]


def _mod_crop(frames: Tensor, scale: int) -> Tensor:
    """Crop the right and bottom to a multiple of the scale; return a batch of one in 0..1."""
    height, width = (side - side % scale for side in frames.shape[-2:])
    return to_float_images(frames[None, ..., :height, :width])
