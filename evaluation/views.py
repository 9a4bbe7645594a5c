"""Evaluation of novel view synthesis: the ELBO, and the error of samples from the prior.

The baselines are the mean training image, and the model given a wrong camera or a wrong context.
"""

import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from common.panels import ImageFrames, panel
from common.sampling import Batch
from common.viewpoints import Views
from evaluation import MAX_PSNR, colour_rmse, metric_key
from models.views.base import ViewModel, gaussian_nll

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
            "mse": mse(predicted),
            "baseline_mse": mse(mean),
            "mse_wrong_camera": mse(predict(context, batch.data["wrong_camera"][:, None])),
            "mae_255": 255 * (predicted - truth)[:, -1].abs().mean(dim=(1, 2, 3)),
            "rmse": colour_rmse(predicted, truth, counts),
            "baseline_rmse": colour_rmse(mean, truth, counts),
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
        return metrics | {"nats_per_dim": (metrics["kl"] + nll) / dimensions}

    def summarise(self, table: dict[str, np.ndarray]) -> dict[str, float]:
        """Average over scenes. PSNR and `rmse_255` are computed from the averaged MSE."""
        metrics = {metric_key(name): float(column.mean()) for name, column in table.items()}
        for prefix in ("val", "baseline"):
            mse = max(metrics[f"{prefix}/mse"], 10 ** (-MAX_PSNR / 10))
            metrics[f"{prefix}/psnr"] = -10 * math.log10(mse)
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
