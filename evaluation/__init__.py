"""Scores, baselines and image panels, with a module for each task.

This file has what they share: metrics of images in 0..1, and the keys under which metrics are
logged. PSNR and SSIM are computed per channel: they reduce only the last two axes.
"""

import math
from collections.abc import Mapping, Sequence

from torch import Tensor

from common import _compat  # noqa: F401 (old names)

MAX_PSNR = 100.0
"""The PSNR reported for identical images, instead of infinity."""

_GAUSSIAN = [math.exp(-0.5 * (offset / 1.5) ** 2) for offset in range(-5, 6)]
_WINDOW = [weight / sum(_GAUSSIAN) for weight in _GAUSSIAN]


def psnr(prediction: Tensor, truth: Tensor) -> Tensor:
    """Return the peak signal-to-noise ratio, 10 log10(1 / MSE), in dB."""
    mse = (prediction - truth).square().mean(dim=(-2, -1))
    return (-10 * mse.log10()).clamp(max=MAX_PSNR)


def ssim(prediction: Tensor, truth: Tensor) -> Tensor:
    """Return SSIM (Wang et al., 2004), with an 11x11 Gaussian window of sigma 1.5, unpadded."""
    mean_x, mean_y = _local_mean(prediction), _local_mean(truth)
    squares, product = mean_x.square() + mean_y.square(), mean_x * mean_y
    variances = _local_mean(prediction.square() + truth.square()) - squares
    covariance = _local_mean(prediction * truth) - product
    c1, c2 = 0.01**2, 0.03**2
    similarity = (2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))
    return similarity.mean(dim=(-2, -1))


def colour_rmse(prediction: Tensor, truth: Tensor, counts: Tensor) -> Tensor:
    """Return MulMON's RMSE for each scene, over the views in the (scenes, views) mask `counts`.

    The squared error is summed over channels, so for RGB this is √3 times the usual RMSE.
    """
    by_view = (prediction - truth).square().sum(dim=2).mean(dim=(-2, -1))
    return ((by_view * counts).sum(dim=1) / counts.sum(dim=1)).sqrt()


def _local_mean(x: Tensor) -> Tensor:
    """Filter the last two axes with SSIM's separable Gaussian window."""
    # Sum shifted copies: autocast and TF32 would round a convolution and ruin the variances.
    for axis in (-2, -1):
        length = x.shape[axis] - len(_WINDOW) + 1
        total = _WINDOW[0] * x.narrow(axis, 0, length)
        for shift in range(1, len(_WINDOW)):
            total.add_(x.narrow(axis, shift, length), alpha=_WINDOW[shift])
        x = total
    return x


def strongest_baselines(
    metrics: Mapping[str, float], kinds: Sequence[str], signs: Mapping[str, int]
) -> dict[str, float]:
    """Return `baseline/strongest_x`: the best of `baseline/x` and of each `baseline/KIND_x`.

    `signs` maps each metric x to 1 if its higher values are better, and otherwise to -1.
    """
    strongest = {}
    for name, sign in signs.items():
        keys = [f"baseline/{name}", *(f"baseline/{kind}_{name}" for kind in kinds)]
        values = [sign * metrics[key] for key in keys if key in metrics]
        if values:
            strongest[f"baseline/strongest_{name}"] = sign * max(values)
    return strongest


def metric_key(column: str) -> str:
    """Return a column's log key: `val/psnr` for `psnr`, `baseline/psnr` for `baseline_psnr`."""
    return column.replace("_", "/", 1) if column.startswith("baseline_") else f"val/{column}"
