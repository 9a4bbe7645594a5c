"""The Fréchet distance between two sets of features, and a pretrained feature extractor."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.errors import UserError, reason


def frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return the Fréchet distance between Gaussians fitted to two (samples, features) arrays.

    Each array needs at least two samples. With covariances A'A and B'B, the trace of the square
    root of their product is the sum of the singular values of AB'. This is exact even with fewer
    samples than features.
    """
    return pooled_frechet_distance(*(np.c_[np.ones(len(x)), x] for x in (first, second)))


def pool_features(rows: np.ndarray) -> np.ndarray:
    """Replace many rows of (1, features) by fewer that have the same sums of products.

    Those sums are the count, the mean and the covariance. A row of zeros counts for nothing.
    """
    return _r_factor(rows) if len(rows) > 2 * rows.shape[1] else rows


def pooled_frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    """`frechet_distance` of rows of (1, features), which `pool_features` may have merged."""
    # R's first row is sqrt(count) times (1, mean). The rest is the R of the centred features.
    factors = [_r_factor(x) for x in (first, second)]
    a, b = (r[1:, 1:] / np.sqrt(r[0, 0] ** 2 - 1) for r in factors)
    means = [r[0, 1:] / r[0, 0] for r in factors]
    trace_term = np.square(a).sum() + np.square(b).sum() - 2 * np.linalg.norm(a @ b.T, "nuc")
    return max(0.0, float(np.square(means[0] - means[1]).sum() + trace_term))


def _r_factor(x: np.ndarray) -> np.ndarray:
    return np.asarray(np.linalg.qr(x, mode="r"))


class PretrainedFeatures(nn.Module):
    """Extracts the pooled output of a `transformers` vision model, given by Hub name or folder."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = Path(name).name
        try:
            from transformers import AutoModel
            from transformers.utils import logging
        except ImportError as error:
            raise UserError("--features needs transformers: pip install transformers") from error
        logging.disable_progress_bar()
        try:
            self.model = AutoModel.from_pretrained(name, trust_remote_code=False).eval()
            with torch.no_grad():  # fail early if this is not an image model
                self(torch.zeros(1, 3, 8, 8))
        except Exception as error:  # downloads and each model class raise their own error types
            raise UserError(f"cannot use --features {name} on images: {reason(error)}.") from error

    def forward(self, images: Tensor) -> Tensor:
        """Map (batch, 3, height, width) RGB images in 0..1 to (batch, features).

        Images are resized to 224x224 without cropping, and normalised with ImageNet's statistics.
        """
        images = F.interpolate(images, (224, 224), mode="bicubic", antialias=True).clamp(0, 1)
        mean = images.new_tensor([0.485, 0.456, 0.406])[:, None, None]
        std = images.new_tensor([0.229, 0.224, 0.225])[:, None, None]
        return self.model(pixel_values=(images - mean) / std).pooler_output.flatten(1)
