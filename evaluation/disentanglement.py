"""The DCI scores (Eastwood and Williams, ICLR 2018) of latents against known factors."""

from typing import Literal

import numpy as np

from common.randomness import keyed_rng

Regressor = Literal["forest", "lasso"]

_FEWEST_OBJECTS = 50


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
