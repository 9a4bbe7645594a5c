"""Novel views: the bound, and predictions from the prior beside what cannot know the answer."""

import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from common.panels import ImageFrames, panel
from common.sampling import Batch
from common.viewpoints import Views
from evaluation.metrics import MAX_PSNR, colour_rmse, metric_key
from models.views.base import ViewModel, gaussian_nll

_CONTEXT_SHOWN = 4
_SAMPLES_SHOWN = 3


@dataclass
class ViewScorer:
    """Scores each scene's last target, the query; `rmse` covers all of its targets."""

    model: ViewModel
    mean_image: Tensor
    """(channels, height, width), of the training scenes."""
    sigma: float = 0.7
    """The pixel noise of the bound."""
    bound_targets: int = 1
    """How many of the last targets the posterior is given, and the bound covers."""

    def score(self, batch: Batch) -> dict[str, Tensor]:
        """Each scene's figures. Every prediction is one draw, clamped to 0..1."""
        context, targets, counts = (batch.data[k] for k in ("context", "targets", "counts"))
        truth, query = targets.pixels, targets.cameras[:, -1:]

        def predict(context: Views, cameras: Tensor) -> Tensor:
            return self.model.sample(context, cameras, noise=batch.noise)

        def mse(images: Tensor, against: Tensor = truth) -> Tensor:
            return (images[:, -1] - against[:, -1]).square().mean(dim=(1, 2, 3))

        predicted = predict(context, targets.cameras)
        mean = self.mean_image.to(truth).expand_as(truth)
        scores = {
            "mse": mse(predicted),
            "baseline_mse": mse(mean),
            "mse_wrong_camera": mse(predict(context, batch.data["wrong_camera"][:, None])),
            "mae_255": 255 * (predicted - truth)[:, -1].abs().mean(dim=(1, 2, 3)),
            "rmse": colour_rmse(predicted, truth, counts),
            "baseline_rmse": colour_rmse(mean, truth, counts),
            "sample_variance": mse(predict(context, query), predicted) / 2,
        }
        if "wrong_context" in batch.data:
            scores["mse_wrong_context"] = mse(predict(batch.data["wrong_context"], query))

        shown = targets.take(slice(-self.bound_targets, None))
        rebuilt, dimensions = self.model(context, shown, batch.noise), shown.images[0].numel()
        scores["kl"] = rebuilt.kl()
        nll = gaussian_nll(rebuilt.squared_error(shown), dimensions, self.sigma)
        return scores | {"nats_per_dim": (scores["kl"] + nll) / dimensions}

    def summarise(self, table: dict[str, np.ndarray]) -> dict[str, float]:
        """Means over the scenes. PSNR and `rmse_255` are those of the mean squared error."""
        scores = {metric_key(name): float(column.mean()) for name, column in table.items()}
        for side in ("val", "baseline"):
            mse = max(scores[f"{side}/mse"], 10 ** (-MAX_PSNR / 10))
            scores[f"{side}/psnr"] = -10 * math.log10(mse)
        return scores | {"val/rmse_255": 255 * math.sqrt(scores["val/mse"])}

    def panel(self, batch: Batch) -> ImageFrames:
        """A row a scene: context, the truth, the training pass, and draws from the prior."""
        context, targets = batch.data["context"], batch.data["targets"]
        shown = context.pixels[:, :_CONTEXT_SHOWN].unbind(dim=1)
        columns = {f"context {n + 1}": images for n, images in enumerate(shown)}
        columns["truth"] = targets.pixels[:, -1]
        rebuilt = self.model(context, targets.take(slice(-self.bound_targets, None)), batch.noise)
        columns["reconstruction"] = rebuilt.images[:, -1]
        for n in range(_SAMPLES_SHOWN):
            drawn = self.model.sample(context, targets.cameras[:, -1:], noise=batch.noise)
            columns[f"sample {n + 1}"] = drawn[:, 0]
        return [panel(columns)]

    def plots(self, table: dict[str, np.ndarray]) -> dict[str, ImageFrames]:
        """There are none."""
        return {}
