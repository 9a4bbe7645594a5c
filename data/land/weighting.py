"""Weights for the classes in a loss, from their frequencies or from the user."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from common.errors import UserError, did_you_mean
from common.land import LandEncoding
from common.logging import log

_POWERS = {"inverse": 1.0, "sqrt": 0.5}
_RAREST = 0.001  # a rarer class is weighted like this one, so that stray pixels cannot take over


def class_weights(encoding: LandEncoding, entries: Sequence[str]) -> Tensor:
    """Return the (classes,) weights for `--class-weights`. The mean over training pixels is 1."""
    if not entries:
        return torch.ones(len(encoding.classes))
    shares = np.array([land.share for land in encoding.classes])
    shares[encoding.void_classes] = 0
    names = [land.name.removeprefix("#").casefold() for land in encoding.classes]
    weights = np.ones(len(shares))
    for entry in entries:
        if entry.lower() in _POWERS:
            weights *= np.maximum(shares, _RAREST) ** -_POWERS[entry.lower()]
            continue
        name, _, text = entry.rpartition("=")
        try:
            weight = float(text)
        except ValueError:
            weight = math.nan
        if not (name and 0 <= weight < math.inf):
            raise UserError(
                f"--class-weights {entry}: expected inverse, sqrt, or NAME=WEIGHT with a weight "
                "of 0 or more."
            )
        name = name.removeprefix("#").casefold()
        if name not in names:
            known = [land.name for land in encoding.classes]
            raise UserError(
                f"--class-weights {entry}: the classes are {', '.join(known)}."
                + did_you_mean(name, known)
            )
        weights[names.index(name)] *= weight
    if not weights @ shares:
        raise UserError("--class-weights gives every training pixel a weight of 0.")
    weights *= shares.sum() / (weights @ shares)
    listed = (
        f"{x.name} {w:.3g}" for x, w, s in zip(encoding.classes, weights, shares, strict=True) if s
    )
    log.info(f"class weights: {', '.join(listed)}")
    return torch.from_numpy(weights).float()
