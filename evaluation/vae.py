"""Evaluation of video prediction: the ELBO, and rollout metrics against copying the last frame."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from common.files import atomic_write
from common.panels import ImageFrames, line_plot, rollout_animation
from common.sampling import Batch, to_float_images
from data.images import write_frames
from evaluation import metric_key, psnr, ssim
from models.vae.vrnn import VRNN, PixelLoss

_FUTURES_SHOWN = 5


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

    def score(self, batch: Batch) -> dict[str, Tensor]:
        """Return per-clip metrics: (B,), or (B, horizon) if the name ends in `by_frame`."""
        clips, context, truth = self._split(batch)  # each (B, frames, C, H, W)
        horizon = truth.shape[1]
        out = self.model(clips, batch.noise)  # teacher forcing, for the ELBO
        futures = self._roll_out(batch, self.samples, self.temperature)  # (B, N, horizon, C, H, W)
        if self.export:
            _export(self.export, batch.indices, context, truth, futures)

        metrics = {"reconstruction": out.error(truth, self.loss), "kl": out.kl().sum(dim=1)}
        copy = context[:, -1:].expand_as(truth)  # the baseline repeats the last context frame
        metrics["mse"] = (futures[:, 0] - truth).square().mean(dim=(1, 2, 3, 4))
        metrics["baseline_mse"] = (copy - truth).square().mean(dim=(1, 2, 3, 4))
        for name, metric in [("psnr", psnr), ("ssim", ssim)]:
            by_frame = metric(futures, truth[:, None]).mean(dim=-1)  # (B, N, horizon)
            # Best-of-N picks one whole rollout per clip, separately for each metric.
            best = by_frame.mean(dim=2).argmax(dim=1)  # (B,)
            curves = {  # each (B, horizon)
                name: by_frame[torch.arange(len(clips), device=best.device), best],
                f"{name}_mean": by_frame.mean(dim=1),
                f"baseline_{name}": metric(copy, truth).mean(dim=-1),
            }
            metrics |= {key: curve.mean(dim=1) for key, curve in curves.items()}
            metrics |= {f"{key}_by_frame": curve for key, curve in curves.items()}
        metrics["nats_per_frame"] = (metrics["reconstruction"] + metrics["kl"]) / horizon
        return metrics

    def summarise(self, table: dict[str, np.ndarray]) -> dict[str, float]:
        """Average over clips, with 95% confidence intervals for best-of-N PSNR and SSIM."""
        metrics = {
            metric_key(name): column.mean() for name, column in table.items() if column.ndim == 1
        }
        metrics["val/loss"] = metrics["val/reconstruction"] + self.beta * metrics["val/kl"]
        for name in ("psnr", "ssim"):
            metrics[f"val/{name}_ci95"] = 1.96 * table[name].std() / math.sqrt(len(table[name]))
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
        """Plot PSNR against the number of frames predicted."""
        labels = {
            "psnr": f"best of {self.samples}",
            "psnr_mean": "mean of the roll-outs",
            "baseline_psnr": "copy of the last frame",
        }
        lines = {label: table[f"{name}_by_frame"].mean(axis=0) for name, label in labels.items()}
        steps_ahead = range(1, table["psnr_by_frame"].shape[1] + 1)
        return {"psnr": line_plot(steps_ahead, lines, "frames ahead", "PSNR, dB")}

    def _split(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Return the clips in 0..1, their context frames and their ground-truth future."""
        clips, num_context = to_float_images(batch.data), self.model.config.context
        return clips, clips[:, :num_context], clips[:, num_context:]

    def _roll_out(self, batch: Batch, samples: int, temperature: float) -> Tensor:
        _, context, truth = self._split(batch)
        return self.model.sample(
            context, truth.shape[1], samples=samples, temperature=temperature, noise=batch.noise
        )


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
