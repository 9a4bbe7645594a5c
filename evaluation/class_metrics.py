"""Scores of a label map against another, from their confusion matrix."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from common.land import UNLABELLED, LandClass


def confusion_matrix(reference: Tensor, predicted: Tensor, valid: Tensor, classes: int) -> Tensor:
    """For each of a batch of maps, its valid pixels by reference class (rows) and predicted one."""
    cells = (reference.long() * classes + predicted).where(valid, classes**2).flatten(1)
    counts = torch.stack([row.bincount(minlength=classes**2 + 1) for row in cells])
    return counts[:, :-1].view(-1, classes, classes)


def class_metrics(matrix: np.ndarray, classes: Sequence[LandClass]) -> dict[str, float]:
    """`miou`, `accuracy`, and `iou/` and `accuracy/` of each class that the reference has.

    These leave out the pixels that are unlabelled in the reference. `miou_all` and `accuracy_all`
    are the paper's: such pixels count, and a class that is absent scores 0.
    """
    labelled = np.array([land.name != UNLABELLED for land in classes])
    kept = matrix * labelled[:, None]
    present, iou = kept.sum(1) > 0, _iou(kept)
    scores = {
        "miou": iou[present].sum() / max(1, present.sum()),
        "accuracy": kept.trace() / max(1, kept.sum()),
        "miou_all": _iou(matrix)[labelled].sum() / max(1, labelled.sum()),
        "accuracy_all": matrix.trace() / max(1, matrix.sum()),
    }
    for number in np.flatnonzero(present).tolist():
        scores[f"iou/{classes[number].name}"] = iou[number]
        scores[f"accuracy/{classes[number].name}"] = kept[number, number] / kept[number].sum()
    return {name: float(value) for name, value in scores.items()}


def _iou(matrix: np.ndarray) -> np.ndarray:
    return matrix.diagonal() / np.maximum(1, matrix.sum(0) + matrix.sum(1) - matrix.diagonal())
