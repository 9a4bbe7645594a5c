"""Semantic segmentation metrics (IoU and pixel accuracy), computed from a confusion matrix."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from common.land import UNLABELLED, LandClass


def confusion_matrix(reference: Tensor, predicted: Tensor, valid: Tensor, classes: int) -> Tensor:
    """Count the valid pixels of each label map by reference class and predicted class.

    The inputs are (batch, height, width), and the result is (batch, reference, predicted).
    """
    # Invalid pixels go to one extra bin, which is dropped.
    cells = (reference.long() * classes + predicted).where(valid, classes**2).flatten(1)
    counts = torch.stack([row.bincount(minlength=classes**2 + 1) for row in cells])
    return counts[:, :-1].view(-1, classes, classes)


def summed(matrices: np.ndarray) -> np.ndarray:
    """Merge (crops, classes, classes) confusion matrices into one that stands for them all."""
    return matrices.sum(0, keepdims=True)


def class_metrics(matrix: np.ndarray, classes: Sequence[LandClass]) -> dict[str, float]:
    """Compute `miou`, `accuracy`, and the IoU and accuracy of each class in the reference.

    These metrics ignore pixels that are unlabelled in the reference. `miou_all` and `accuracy_all`
    follow the paper instead: unlabelled pixels count, and an absent class scores 0.
    """
    labelled = np.array([land.name != UNLABELLED for land in classes])
    kept = matrix * labelled[:, None]
    present, iou = kept.sum(1) > 0, _iou(kept)
    metrics = {
        "miou": iou[present].sum() / max(1, present.sum()),
        "accuracy": kept.trace() / max(1, kept.sum()),
        "miou_all": _iou(matrix)[labelled].sum() / max(1, labelled.sum()),
        "accuracy_all": matrix.trace() / max(1, matrix.sum()),
    }
    for index in np.flatnonzero(present).tolist():
        metrics[f"iou/{classes[index].name}"] = iou[index]
        metrics[f"accuracy/{classes[index].name}"] = kept[index, index] / kept[index].sum()
    return {name: float(value) for name, value in metrics.items()}


def _iou(matrix: np.ndarray) -> np.ndarray:
    """Return the IoU of each class, or 0 for a class with an empty union."""
    return matrix.diagonal() / np.maximum(1, matrix.sum(0) + matrix.sum(1) - matrix.diagonal())
