"""Evaluation of video prediction: the ELBO, and rollouts' metrics beside those of still frames."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from common.errors import UserError
from common.files import atomic_write
from common.panels import ImageFrames, line_plot, rollout_animation
from common.sampling import Batch, SeededDataset, keyed_rng, to_float_images
from data.images import write_frames
from evaluation import metric_key, psnr, ssim
from evaluation.lpips import LPIPS
from models.vae.vrnn import VRNN, PixelLoss
from models.vgg import VGG16

__all__ = ["LPIPS", "VGG16", "RolloutScorer"]

_FUTURES_SHOWN = 5
_MEAN_FRAME_CLIPS = 256
_BLURS = (1 / 128, 1 / 64, 1 / 32, 1 / 16, 1 / 8)  # σ of the blurred copies, in shorter sides
_SIGNS = {"mse": -1, "psnr": 1, "ssim": 1, "lpips": -1}  # 1 if a metric's higher values are better
_LABELS = {"mse": "MSE", "psnr": "PSNR, dB", "ssim": "SSIM", "lpips": "LPIPS"}


@dataclass
class RolloutScorer:
    """Evaluates the frames after the context, following the protocol of SVG and SRVP."""

    model: VRNN
    loss: PixelLoss
    samples: int
    """Number of rollouts per clip: the N of best-of-N."""
    temperature: float = 1.0
    export: Path | None = None
    """Folder in which to save the frames and rollouts of every evaluated clip."""
    beta: float = 1.0
    """Weight of the KL term in `val/loss`."""
    clips: SeededDataset | None = field(default=None, kw_only=True)
    """The clips whose mean first frame is one more baseline."""
    lpips: LPIPS | None = field(default=None, kw_only=True)

    @cached_property
    def _mean_frame(self) -> Tensor | None:
        return None if self.clips is None else _mean_first_frame(self.clips)

    def score(self, batch: Batch) -> dict[str, Tensor]:
        """Return per-clip metrics: (B,), or (B, horizon) if the name ends in `by_frame`."""
        clips, context, truth = self._split(batch)  # each (B, frames, C, H, W)
        horizon = truth.shape[1]
        out = self.model(clips, batch.noise)  # teacher forcing, for the ELBO
        futures = self._roll_out(batch, self.samples, self.temperature)  # (B, N, horizon, C, H, W)
        if self.export:
            _export(self.export, batch.indices, context, truth, futures)

        metrics = {"reconstruction": out.error(truth, self.loss), "kl": out.kl().sum(dim=1)}
        metrics["nats_per_frame"] = (metrics["reconstruction"] + metrics["kl"]) / horizon
        metrics["mse"] = (futures[:, 0] - truth).square().mean(dim=(1, 2, 3, 4))

        # A baseline shows one still frame at every step. The first is the last context frame.
        stills = self._stills(context[:, -1])  # (B, baselines, 1, C, H, W)
        mean = futures.mean(dim=1)
        curves = {"mse_of_mean": _mse(mean, truth).mean(dim=-1)}  # each (B, horizon)
        if self.samples > 1:
            curves["sample_variance"] = futures.var(dim=1).mean(dim=(2, 3, 4))
        for name, (ours, baselines) in self._compare(futures, stills, truth).items():
            metrics[f"_baselines_{name}"] = baselines  # (B, baselines, horizon)
            curves[f"baseline_{name}"] = baselines[:, 0]
            if name != "mse":
                # Best-of-N picks one whole rollout per clip, separately for each metric.
                best = (_SIGNS[name] * ours).mean(dim=2).argmax(dim=1)  # (B,)
                curves[name] = ours[torch.arange(len(clips), device=best.device), best]
                curves[f"{name}_mean"] = ours.mean(dim=1)
        metrics |= {name: curve.mean(dim=1) for name, curve in curves.items()}
        return metrics | {f"{name}_by_frame": curve for name, curve in curves.items()}

    def summarise(self, table: dict[str, np.ndarray]) -> dict[str, float]:
        """Average over clips, with 95% confidence intervals for best-of-N PSNR and SSIM."""
        metrics = {
            metric_key(name): column.mean() for name, column in table.items() if column.ndim == 1
        }
        metrics["val/loss"] = metrics["val/reconstruction"] + self.beta * metrics["val/kl"]
        for name in ("psnr", "ssim"):
            metrics[f"val/{name}_ci95"] = 1.96 * table[name].std() / math.sqrt(len(table[name]))
        for name, (column, baseline) in _curves(table).items():
            metrics[f"baseline/strongest_{name}"] = baseline.mean()
            ours = table[f"{column}_by_frame"].mean(axis=0)
            for ahead in sorted({1, (len(ours) + 1) // 2, len(ours)}):
                metrics[f"val/{column}_at_{ahead}"] = ours[ahead - 1]
                metrics[f"baseline/strongest_{name}_at_{ahead}"] = baseline[ahead - 1]
        metrics["baseline/mse_of_mean"] = metrics["baseline/strongest_mse"]
        metrics = {name: float(value) for name, value in metrics.items()}
        return metrics | {"val/best_of": self.samples}

    def panel(self, batch: Batch) -> ImageFrames:
        """Animate one row per clip: ground truth, reconstruction, prior mean and samples."""
        clips, context, truth = self._split(batch)
        columns = {"truth": truth, "reconstruction": self.model(clips, batch.noise).frames}
        columns["mean future"] = self._roll_out(batch, 1, 0.0)[:, 0]
        futures = self._roll_out(batch, min(max(self.samples, 2), _FUTURES_SHOWN), self.temperature)
        columns |= {f"future {n + 1}": future for n, future in enumerate(futures.unbind(dim=1))}
        return rollout_animation(context, columns)

    def plots(self, table: dict[str, np.ndarray]) -> dict[str, ImageFrames]:
        """Plot each metric against the number of frames predicted."""
        plots = {}
        for name, (column, baseline) in _curves(table).items():
            if name == "mse":
                columns = {f"mean of {self.samples} rollouts": column}
            else:
                columns = {f"best of {self.samples}": column, "average rollout": f"{name}_mean"}
            columns["copy of the last frame"] = f"baseline_{name}"
            lines = {label: table[f"{x}_by_frame"].mean(axis=0) for label, x in columns.items()}
            lines["strongest baseline"] = baseline
            ahead = range(1, len(baseline) + 1)
            plots[name] = line_plot(ahead, lines, "frames ahead", _LABELS[name])
        return plots

    def _stills(self, last: Tensor) -> Tensor:
        """The baselines' frames: the `last` one, its blurred copies, black and the mean frame."""
        blurred = [_blur(last, fraction * min(last.shape[2:])) for fraction in _BLURS]
        mean = [] if self._mean_frame is None else [self._mean_frame.to(last).expand_as(last)]
        return torch.stack([last, *blurred, torch.zeros_like(last), *mean], dim=1)[:, :, None]

    def _compare(self, futures: Tensor, stills: Tensor, truth: Tensor) -> dict[str, list[Tensor]]:
        """Each metric of the rollouts and of the baselines, as (B, candidates, horizon) each."""
        results = {
            name: [metric(x, truth[:, None]).mean(dim=-1) for x in (futures, stills)]
            for name, metric in [("mse", _mse), ("psnr", psnr), ("ssim", ssim)]
        }
        if self.lpips:
            lpips, rows = self.lpips.to(truth.device), []
            for clip, frames in enumerate(truth):  # a rollout at a time, which bounds the memory
                true = lpips.embed(frames)
                candidates = [*futures[clip], *stills[clip]]
                rows.append(torch.stack([lpips.distance(lpips.embed(x), true) for x in candidates]))
            results["lpips"] = [*torch.stack(rows).tensor_split([futures.shape[1]], dim=1)]
        return results

    def _split(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Return the clips in 0..1, their context frames and their ground-truth future."""
        clips, num_context = to_float_images(batch.data), self.model.config.context
        return clips, clips[:, :num_context], clips[:, num_context:]

    def _roll_out(self, batch: Batch, samples: int, temperature: float) -> Tensor:
        _, context, truth = self._split(batch)
        return self.model.sample(
            context, truth.shape[1], samples=samples, temperature=temperature, noise=batch.noise
        )


def _mean_first_frame(clips: SeededDataset) -> Tensor | None:
    """Average the first frames of evenly spaced clips, as (C, H, W) in 0..1, if any can be read."""
    frames = []
    for index in range(0, len(clips), len(clips) // _MEAN_FRAME_CLIPS + 1):
        with suppress(UserError):  # the evaluation names a clip that cannot be read
            clip = torch.as_tensor(clips.sample(index, keyed_rng("mean frame", index)))
            frames.append(to_float_images(clip[0]))
    return torch.stack(frames).mean(dim=0) if frames else None


def _mse(prediction: Tensor, truth: Tensor) -> Tensor:
    return (prediction - truth).square().mean(dim=(-2, -1))


def _blur(frames: Tensor, sigma: float) -> Tensor:
    """Blur the last two axes with a Gaussian, whose weights sum to 1 at the borders too."""
    for _ in range(2):
        positions = torch.arange(frames.shape[-1], device=frames.device)
        weights = F.softmax(-0.5 * ((positions[:, None] - positions) / sigma) ** 2, dim=0)
        with torch.autocast(frames.device.type, enabled=False):
            frames = (frames @ weights).mT
    return frames


def _curves(table: dict[str, np.ndarray]) -> dict[str, tuple[str, np.ndarray]]:
    """For each metric, the model's column and the strongest baseline's mean at each step.

    The strongest is chosen anew for each step, on the very clips that are scored.
    """
    return {
        name: (
            "mse_of_mean" if name == "mse" else name,
            sign * (sign * table[f"_baselines_{name}"].mean(axis=0)).max(axis=0),
        )
        for name, sign in _SIGNS.items()
        if f"_baselines_{name}" in table
    }


def _export(
    root: Path, indices: list[int], context: Tensor, truth: Tensor, futures: Tensor
) -> None:
    """Save frames as the original's sampler does: `{clip}/{ctx,gt,0000,0001,...}/{frame}.png`."""
    for row, index in enumerate(indices):
        with atomic_write(root / f"{index:04d}") as folder:
            write_frames(folder / "ctx", context[row])
            write_frames(folder / "gt", truth[row])
            for number, future in enumerate(futures[row]):
                write_frames(folder / f"{number:04d}", future)
