"""Pictures in arrays: whichever axis has the channels, and whichever range the values."""

import numpy as np


def to_bytes_factor(dtype: np.dtype, low: float, high: float) -> float:
    """What brings values from `low` to `high` to 0..255. Raises `ValueError` if nothing does."""
    if dtype.kind == "u" and dtype.itemsize == 2 and high > 255:
        return 1 / 257
    if not -0.1 <= low <= high <= 256:
        raise ValueError(f"values from {low:g} to {high:g}. Expected 0..1 or 0..255")
    return 255.0 if high < 1.5 else 1.0


def as_bytes(pixels: np.ndarray) -> np.ndarray:
    """uint8, from 16 bits or from any numbers in 0..1 or 0..255."""
    if pixels.dtype == np.uint8:
        return pixels
    factor = to_bytes_factor(pixels.dtype, float(pixels.min()), float(pixels.max()))
    return np.rint(pixels.astype(np.float32) * factor).clip(0, 255).astype(np.uint8)


def channels_last(pictures: np.ndarray) -> np.ndarray:
    """Of (views, height, width, channels) or (views, channels, height, width)."""
    first = pictures.ndim == 4 and pictures.shape[1] <= 4 < min(pictures.shape[2:])
    return np.moveaxis(pictures, 1, -1) if first else pictures
