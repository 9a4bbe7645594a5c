"""Scores of a segmentation whose labels have no names, from its overlaps with the truth."""

from typing import Literal

import numpy as np
from torch import Tensor

from common.sampling import keyed_rng

Regressor = Literal["forest", "lasso"]

_FEWEST_OBJECTS = 50


def overlap_table(true: Tensor, predicted: Tensor, labels: int, slots: int) -> np.ndarray:
    """From two (pictures, height, width) label maps: (pictures, labels, slots) pixel counts."""
    pairs = (true.long() * slots + predicted.long()).flatten(1)
    counts = pairs.new_zeros(len(pairs), labels * slots).scatter_add_(1, pairs, pairs * 0 + 1)
    return counts.unflatten(1, (labels, slots)).cpu().numpy().astype(np.float64)


def iou(table: np.ndarray, small: float = 0.0) -> np.ndarray:
    """Of each true label with each slot. `small` is added above and below."""
    union = table.sum(axis=-1, keepdims=True) + table.sum(axis=-2, keepdims=True) - table
    return (table + small) / np.maximum(union + small, 1e-30)


def original_miou(table: np.ndarray) -> np.ndarray:
    """MulMON's: each label takes its best slot, though another has it, and 0.05 or less is 0.

    A hidden object counts too, and scores 1 if some slot is empty.
    """
    best = iou(table, 1e-6).max(axis=-1)
    return np.where(best > 0.05, best, 0).mean(axis=-1)


def matched_miou(table: np.ndarray) -> np.ndarray:
    """With each slot given to one label at most, over the labels that are visible."""
    from scipy.optimize import linear_sum_assignment

    totals = [scores[linear_sum_assignment(scores, maximize=True)].sum() for scores in iou(table)]
    return np.array(totals) / table.any(axis=-1).sum(axis=-1)


def ari(table: np.ndarray) -> np.ndarray:
    """The adjusted Rand index. It is 1 where there is nothing to tell apart and nothing is."""

    def pairs(counts: np.ndarray) -> np.ndarray:
        return counts * (counts - 1) / 2

    true, predicted = (pairs(table.sum(axis=axis)).sum(axis=-1) for axis in (-1, -2))
    chance = true * predicted / np.maximum(pairs(table.sum(axis=(-2, -1))), 1)
    agreed, most = pairs(table).sum(axis=(-2, -1)) - chance, (true + predicted) / 2 - chance
    return np.divide(agreed, most, out=np.ones_like(most), where=most != 0)


def foreground_ari(table: np.ndarray) -> np.ndarray:
    """Over the pixels whose true label is not 0."""
    return ari(table[..., 1:, :])


def dci(latents: np.ndarray, factors: np.ndarray, regressor: Regressor) -> dict[str, float]:
    """From (objects, dimensions) and (objects, factors). Nothing, if there are too few of any.

    Informativeness is an error: 0 is perfect, and 1 is that of guessing the mean.
    """
    if len(latents) < _FEWEST_OBJECTS:
        return {}
    order = keyed_rng("dci").permutation(len(latents))
    train, _, test = np.split(order, [len(order) * 8 // 10, len(order) * 9 // 10])
    factors = factors[:, factors[train].std(axis=0) > 1e-6]
    if min(latents.shape[1], factors.shape[1]) < 2:
        return {}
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
    importance = np.stack(columns, axis=1) + 1e-11
    return {
        "disentanglement": float(_focus(importance) @ importance.sum(axis=1) / importance.sum()),
        "completeness": float(_focus(importance.T).mean()),
        "informativeness": float(np.mean(errors)),
    }


def _focus(rows: np.ndarray) -> np.ndarray:
    """1 less each row's entropy, as a share of the most that it could be."""
    shares = rows / rows.sum(axis=1, keepdims=True)
    return 1 + (shares * np.log(shares)).sum(axis=1) / np.log(rows.shape[1])
