"""Scores of pictures in 0..1. PSNR and SSIM are for each plane: the last two axes are reduced."""

import math

from torch import Tensor

MAX_PSNR = 100.0
"""What identical planes score, in place of infinity."""

_BELL = [math.exp(-0.5 * (offset / 1.5) ** 2) for offset in range(-5, 6)]
_WINDOW = [weight / sum(_BELL) for weight in _BELL]


def psnr(prediction: Tensor, truth: Tensor) -> Tensor:
    """10 log10(1 / MSE), in dB."""
    mse = (prediction - truth).square().mean(dim=(-2, -1))
    return (-10 * mse.log10()).clamp(max=MAX_PSNR)


def ssim(prediction: Tensor, truth: Tensor) -> Tensor:
    """SSIM (Wang et al., 2004): an 11x11 Gaussian window of deviation 1.5, without padding."""
    mean_x, mean_y = _local_mean(prediction), _local_mean(truth)
    squares, product = mean_x.square() + mean_y.square(), mean_x * mean_y
    variances = _local_mean(prediction.square() + truth.square()) - squares
    covariance = _local_mean(prediction * truth) - product
    c1, c2 = 0.01**2, 0.03**2
    similarity = (2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))
    return similarity.mean(dim=(-2, -1))


def colour_rmse(prediction: Tensor, truth: Tensor, counts: Tensor) -> Tensor:
    """MulMON's RMSE for each scene, over those of its views for which `counts` holds.

    The squared error is summed over the channels, so in colour this is √3 times the usual RMSE.
    """
    by_view = (prediction - truth).square().sum(dim=2).mean(dim=(-2, -1))
    return ((by_view * counts).sum(dim=1) / counts.sum(dim=1)).sqrt()


def _local_mean(x: Tensor) -> Tensor:
    # Shifted sums, not a convolution: autocast and TF32 would round that, and ruin the variances.
    for axis in (-2, -1):
        length = x.shape[axis] - len(_WINDOW) + 1
        total = _WINDOW[0] * x.narrow(axis, 0, length)
        for shift in range(1, len(_WINDOW)):
            total.add_(x.narrow(axis, shift, length), alpha=_WINDOW[shift])
        x = total
    return x


def metric_key(column: str) -> str:
    """`psnr` is logged as `val/psnr`, and `baseline_psnr` as `baseline/psnr`."""
    return column.replace("_", "/", 1) if column.startswith("baseline_") else f"val/{column}"
