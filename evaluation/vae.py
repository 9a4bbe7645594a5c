"""Video prediction: the bound, roll-out scores beside a copy of the last frame, and pictures."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from common.files import atomic_write
from common.panels import ImageFrames, line_plot, rollout_animation
from common.sampling import Batch
from data.images import write_frames
from evaluation.metrics import metric_key, psnr, ssim
from models.vae.vrnn import VRNN, PixelLoss

_FUTURES_SHOWN = 5


@dataclass
class RolloutScorer:
    """Scores the frames after the context by the protocol of SVG and SRVP."""

    model: VRNN
    loss: PixelLoss
    samples: int
    """Roll-outs a clip: the N of best-of-N."""
    temperature: float = 1.0
    export: Path | None = None
    """A folder for every scored clip's frames and roll-outs."""
    beta: float = 1.0
    """The KL's weight in `val/loss`."""

    def score(self, batch: Batch) -> dict[str, Tensor]:
        """Each clip's figures; those whose names end in `by_frame` have one for each frame."""
        clips, context, truth = self._split(batch)
        horizon = truth.shape[1]
        rebuilt = self.model(clips, batch.noise)
        futures = self._roll_out(batch, self.samples, self.temperature)
        if self.export:
            _export(self.export, batch.indices, context, truth, futures)

        scores = {"reconstruction": rebuilt.error(truth, self.loss), "kl": rebuilt.kl().sum(dim=1)}
        copy = context[:, -1:].expand_as(truth)
        scores["mse"] = (futures[:, 0] - truth).square().mean(dim=(1, 2, 3, 4))
        scores["baseline_mse"] = (copy - truth).square().mean(dim=(1, 2, 3, 4))
        for name, metric in [("psnr", psnr), ("ssim", ssim)]:
            # (clip, roll-out, frame). The best is a whole roll-out, chosen for each metric.
            by_frame = metric(futures, truth[:, None]).mean(dim=-1)
            choice = by_frame.mean(dim=2).argmax(dim=1)
            curves = {
                name: by_frame[torch.arange(len(clips), device=choice.device), choice],
                f"{name}_mean": by_frame.mean(dim=1),
                f"baseline_{name}": metric(copy, truth).mean(dim=-1),
            }
            scores |= {key: curve.mean(dim=1) for key, curve in curves.items()}
            scores |= {f"{key}_by_frame": curve for key, curve in curves.items()}
        scores["nats_per_frame"] = (scores["reconstruction"] + scores["kl"]) / horizon
        return scores

    def summarise(self, table: dict[str, np.ndarray]) -> dict[str, float]:
        """Means over the clips, with 95% intervals for the two best-of-N scores."""
        scores = {
            metric_key(name): column.mean() for name, column in table.items() if column.ndim == 1
        }
        scores["val/loss"] = scores["val/reconstruction"] + self.beta * scores["val/kl"]
        for name in ("psnr", "ssim"):
            scores[f"val/{name}_ci95"] = 1.96 * table[name].std() / math.sqrt(len(table[name]))
        return {name: float(value) for name, value in scores.items()} | {
            "val/best_of": self.samples
        }

    def panel(self, batch: Batch) -> ImageFrames:
        """A row a clip: truth, the training pass, the prior's mean and random futures."""
        clips, context, truth = self._split(batch)
        columns = {"truth": truth, "reconstruction": self.model(clips, batch.noise).frames}
        columns["mean future"] = self._roll_out(batch, 1, 0.0)[:, 0]
        futures = self._roll_out(batch, min(max(self.samples, 2), _FUTURES_SHOWN), self.temperature)
        columns |= {f"future {n + 1}": future for n, future in enumerate(futures.unbind(dim=1))}
        return rollout_animation(context, columns)

    def plots(self, table: dict[str, np.ndarray]) -> dict[str, ImageFrames]:
        """PSNR against the horizon."""
        labels = {
            "psnr": f"best of {self.samples}",
            "psnr_mean": "mean of the roll-outs",
            "baseline_psnr": "copy of the last frame",
        }
        lines = {label: table[f"{name}_by_frame"].mean(axis=0) for name, label in labels.items()}
        ahead = range(1, table["psnr_by_frame"].shape[1] + 1)
        return {"psnr": line_plot(ahead, lines, "frames ahead", "PSNR, dB")}

    def _split(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        clips, given = batch.data / 255, self.model.config.context
        return clips, clips[:, :given], clips[:, given:]

    def _roll_out(self, batch: Batch, samples: int, temperature: float) -> Tensor:
        _, context, truth = self._split(batch)
        return self.model.sample(
            context, truth.shape[1], samples=samples, temperature=temperature, noise=batch.noise
        )


def _export(
    root: Path, indices: list[int], context: Tensor, truth: Tensor, futures: Tensor
) -> None:
    """The layout of the original's sampler: `{clip}/{ctx,gt,0000,0001,...}/{frame}.png`."""
    for row, index in enumerate(indices):
        with atomic_write(root / f"{index:04d}") as folder:
            write_frames(folder / "ctx", context[row])
            write_frames(folder / "gt", truth[row])
            for number, future in enumerate(futures[row]):
                write_frames(folder / f"{number:04d}", future)
