"""Evaluation of novel view synthesis: the ELBO, and the error of samples from the prior.

The baselines are the mean training image, the nearest context view and the context's average. The
model is also scored with a wrong camera and with a wrong context.
"""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from common.panels import ImageFrames, panel
from common.sampling import Batch
from common.viewpoints import Views
from evaluation import MAX_PSNR, colour_rmse, metric_key, ssim, strongest_baselines
from evaluation.lpips import LPIPS
from models.vgg import VGG16
from models.views.base import ViewModel, gaussian_nll

__all__ = ["LPIPS", "VGG16", "ViewScorer"]

_SAMPLES_AVERAGED = 8
_SSIM_WINDOW = 11  # smaller images have no SSIM
_CONTEXT_SHOWN = 4
_SAMPLES_SHOWN = 3


@dataclass
class ViewScorer:
    """Evaluates each scene's last target view, the query. `rmse` covers all of its targets."""

    model: ViewModel
    mean_image: Tensor
    """Mean image of the training scenes, (channels, height, width)."""
    sigma: float = 0.7
    """Standard deviation of the Gaussian pixel likelihood in the ELBO."""
    bound_targets: int = 1
    """Number of targets, counted from the last, that the posterior sees and the ELBO covers."""
    lpips: LPIPS | None = field(default=None, kw_only=True)

    def score(self, batch: Batch) -> dict[str, Tensor]:
        """Return per-scene metrics. Each prediction is a single sample, clamped to 0..1."""
        context, targets, counts = (batch.data[k] for k in ("context", "targets", "counts"))
        truth = targets.pixels  # (B, targets, C, H, W)
        query = targets.cameras[:, -1:]  # (B, 1, camera entries)

        def predict(context: Views, cameras: Tensor) -> Tensor:
            return self.model.sample(context, cameras, noise=batch.noise)

        def mse(images: Tensor, against: Tensor = truth) -> Tensor:
            return (images[:, -1] - against[:, -1]).square().mean(dim=(1, 2, 3))

        predicted = predict(context, targets.cameras)  # (B, targets, C, H, W)
        mean = self.mean_image.to(truth).expand_as(truth)
        metrics = {  # each (B,)
            "mse_wrong_camera": mse(predict(context, batch.data["wrong_camera"][:, None])),
            "mae_255": 255 * (predicted - truth)[:, -1].abs().mean(dim=(1, 2, 3)),
            # Two independent samples differ by twice the variance, in expectation.
            "sample_variance": mse(predict(context, query), predicted) / 2,
        }
        if "wrong_context" in batch.data:
            metrics["mse_wrong_context"] = mse(predict(batch.data["wrong_context"], query))

        # The negative ELBO, for which the posterior sees the last targets.
        elbo_targets = targets.take(slice(-self.bound_targets, None))
        out = self.model(context, elbo_targets, batch.noise)
        dimensions = elbo_targets.images[0].numel()
        metrics["kl"] = out.kl()
        nll = gaussian_nll(out.squared_error(elbo_targets), dimensions, self.sigma)  # (B,)
        metrics["nats_per_dim"] = (metrics["kl"] + nll) / dimensions

        samples = [predict(context, query) for _ in range(_SAMPLES_AVERAGED)]
        metrics["mse_of_mean"] = mse(torch.stack(samples).mean(dim=0))

        # Each key is the prefix of that candidate's metrics.
        candidates = {"": predicted, "baseline_": mean}
        if context.images.shape[2] == truth.shape[2]:  # a sketch is no guess at a colour image
            candidates["baseline_nearest_"] = context.nearest_pixels(targets.cameras)
            candidates["baseline_average_"] = context.pixels.mean(dim=1, keepdim=True)
        for prefix, images in candidates.items():
            metrics[f"{prefix}mse"] = mse(images)
            metrics[f"{prefix}rmse"] = colour_rmse(images, truth, counts)
            if min(truth.shape[3:]) >= _SSIM_WINDOW:
                metrics[f"{prefix}ssim"] = ssim(images[:, -1], truth[:, -1]).mean(dim=1)
            if self.lpips:
                metrics[f"{prefix}lpips"] = self.lpips.to(truth.device)(images[:, -1], truth[:, -1])
        return metrics

    def summarise(self, table: dict[str, np.ndarray]) -> dict[str, float]:
        """Average over scenes. PSNR and `rmse_255` are computed from the averaged MSE."""
        metrics = {metric_key(name): float(column.mean()) for name, column in table.items()}
        signs = {"mse": -1, "rmse": -1, "ssim": 1, "lpips": -1}
        metrics |= strongest_baselines(metrics, ["nearest", "average"], signs)
        for prefix in ("val/", "baseline/", "baseline/strongest_"):
            mse = max(metrics[f"{prefix}mse"], 10 ** (-MAX_PSNR / 10))
            metrics[f"{prefix}psnr"] = -10 * math.log10(mse)
        return metrics | {"val/rmse_255": 255 * math.sqrt(metrics["val/mse"])}

    def panel(self, batch: Batch) -> ImageFrames:
        """Draw one row per scene: context, ground truth, reconstruction and prior samples."""
        context, targets = batch.data["context"], batch.data["targets"]
        shown = context.pixels[:, :_CONTEXT_SHOWN].unbind(dim=1)
        columns = {f"context {n + 1}": images for n, images in enumerate(shown)}
        columns["truth"] = targets.pixels[:, -1]
        out = self.model(context, targets.take(slice(-self.bound_targets, None)), batch.noise)
        columns["reconstruction"] = out.images[:, -1]
        for n in range(_SAMPLES_SHOWN):
            sample = self.model.sample(context, targets.cameras[:, -1:], noise=batch.noise)
            columns[f"sample {n + 1}"] = sample[:, 0]
        return [panel(columns)]

    def plots(self, table: dict[str, np.ndarray]) -> dict[str, ImageFrames]:
        """Return no plots: this task has none."""
        return {}
