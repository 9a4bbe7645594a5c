"""The Fréchet distance between two sets of features, and features from a pretrained model."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.errors import UserError, reason


def frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Between Gaussians fitted to the rows of each. It needs two rows or more.

    With covariances A'A and B'B, the trace of the root of their product is the sum of the singular
    values of AB'. That is exact also where there are fewer rows than columns.
    """
    a, b = (np.linalg.qr((x - x.mean(0)) / np.sqrt(len(x) - 1)).R for x in (first, second))
    spread = np.square(a).sum() + np.square(b).sum() - 2 * np.linalg.norm(a @ b.T, "nuc")
    return max(0.0, float(np.square(first.mean(0) - second.mean(0)).sum() + spread))


class PretrainedFeatures(nn.Module):
    """The pooled output of a vision model of `transformers`, by its Hub name or its folder."""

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
            with torch.no_grad():
                self(torch.zeros(1, 3, 8, 8))
        except Exception as error:  # the network, the Hub and each kind of model have their own
            raise UserError(
                f"cannot use --features {name} on pictures: {reason(error)}."
            ) from error

    def forward(self, images: Tensor) -> Tensor:
        """From RGB in 0..1, which is resized whole to 224x224 and given ImageNet's statistics."""
        images = F.interpolate(images, (224, 224), mode="bicubic", antialias=True).clamp(0, 1)
        mean, spread = images.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[
            ..., None, None
        ]
        return self.model(pixel_values=(images - mean) / spread).pooler_output.flatten(1)
