"""Metrics of object-centric models: mIoU, mBO and ARI of segmentations, and DCI of latents.

Slots have no fixed order, so the segmentation metrics start from an `overlap_table` of ground-truth
labels and slots.
"""

from typing import Literal

import numpy as np
from torch import Tensor

from common.sampling import keyed_rng

Regressor = Literal["forest", "lasso"]

_MIN_DCI_OBJECTS = 50


def overlap_table(true: Tensor, predicted: Tensor, labels: int, slots: int) -> np.ndarray:
    """Count the pixels that each ground-truth label shares with each slot.

    The label maps are (images, height, width), and the result is (images, labels, slots). A true
    label of `labels` or more is void, and its pixels are not counted.
    """
    pairs = (true.long().clamp(max=labels) * slots + predicted.long()).flatten(1)
    counts = pairs.new_zeros(len(pairs), (labels + 1) * slots).scatter_add_(1, pairs, pairs * 0 + 1)
    return counts.unflatten(1, (labels + 1, slots))[:, :-1].cpu().numpy().astype(np.float64)


def iou(table: np.ndarray, small: float = 0.0) -> np.ndarray:
    """Return the IoU of each label with each slot. `small` is added to intersection and union."""
    union = table.sum(axis=-1, keepdims=True) + table.sum(axis=-2, keepdims=True) - table
    return (table + small) / np.maximum(union + small, 1e-30)


def original_miou(table: np.ndarray) -> np.ndarray:
    """Return MulMON's mIoU, in which each label takes its best slot, even one already taken.

    An IoU of 0.05 or less counts as 0. A fully occluded object counts too, and scores 1 if any slot
    is empty.
    """
    best = iou(table, 1e-6).max(axis=-1)
    return np.where(best > 0.05, best, 0).mean(axis=-1)


def matched_miou(table: np.ndarray) -> np.ndarray:
    """Return the mIoU over the visible labels, after Hungarian matching of slots to labels."""
    from scipy.optimize import linear_sum_assignment

    totals = [scores[linear_sum_assignment(scores, maximize=True)].sum() for scores in iou(table)]
    return np.array(totals) / table.any(axis=-1).sum(axis=-1)


def mean_best_overlap(table: np.ndarray) -> np.ndarray:
    """Return mBO: the mean, over the visible objects, of an object's highest IoU with any slot."""
    visible = table[..., 1:, :].any(axis=-1).sum(axis=-1)
    return iou(table)[..., 1:, :].max(axis=-1).sum(axis=-1) / visible


def ari(table: np.ndarray) -> np.ndarray:
    """Return the adjusted Rand index. It is 1 where both partitions are trivial and agree."""

    def pairs(counts: np.ndarray) -> np.ndarray:
        return counts * (counts - 1) / 2

    true, predicted = (pairs(table.sum(axis=axis)).sum(axis=-1) for axis in (-1, -2))
    chance = true * predicted / np.maximum(pairs(table.sum(axis=(-2, -1))), 1)
    index = pairs(table).sum(axis=(-2, -1)) - chance
    max_index = (true + predicted) / 2 - chance
    return np.divide(index, max_index, out=np.ones_like(max_index), where=max_index != 0)


def foreground_ari(table: np.ndarray) -> np.ndarray:
    """Return the adjusted Rand index over the pixels whose ground-truth label is not 0."""
    return ari(table[..., 1:, :])


def dci(latents: np.ndarray, factors: np.ndarray, regressor: Regressor) -> dict[str, float]:
    """Return the disentanglement, completeness and informativeness (DCI) of the latents.

    `latents` is (objects, dimensions) and `factors` is (objects, factors). The result is empty if
    there are too few objects, dimensions or varying factors. Informativeness is an error: 0 is
    perfect, and 1 is as good as predicting the mean.
    """
    if len(latents) < _MIN_DCI_OBJECTS:
        return {}
    order = keyed_rng("dci").permutation(len(latents))
    train, _, test = np.split(order, [len(order) * 8 // 10, len(order) * 9 // 10])
    factors = factors[:, factors[train].std(axis=0) > 1e-6]  # drop constant factors
    if min(latents.shape[1], factors.shape[1]) < 2:
        return {}
    # Standardise with the statistics of the training split.
    x, y = (
        (a - a[train].mean(axis=0)) / (a[train].std(axis=0) + 1e-12) for a in (latents, factors)
    )

    from sklearn.ensemble import RandomForestRegressor
    from sklearn.linear_model import Lasso

    columns, errors = [], []
    for factor in y.T:
        model = Lasso(0.02) if regressor == "lasso" else RandomForestRegressor(10, random_state=0)
        model.fit(x[train], factor[train])
        columns.append(np.abs(model.coef_) if regressor == "lasso" else model.feature_importances_)
        errors.append(np.sqrt(np.square(model.predict(x[test]) - factor[test]).mean()))
    importance = np.stack(columns, axis=1) + 1e-11  # (dimensions, factors)
    return {
        "disentanglement": float(
            _one_minus_entropy(importance) @ importance.sum(axis=1) / importance.sum()
        ),
        "completeness": float(_one_minus_entropy(importance.T).mean()),
        "informativeness": float(np.mean(errors)),
    }


def _one_minus_entropy(rows: np.ndarray) -> np.ndarray:
    """Return 1 minus the entropy of each normalised row, as a fraction of the maximum entropy."""
    probabilities = rows / rows.sum(axis=1, keepdims=True)
    return 1 + (probabilities * np.log(probabilities)).sum(axis=1) / np.log(rows.shape[1])
