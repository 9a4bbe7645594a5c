"""The built-in dataset: synthetic landscapes with labels, heights, an optical image and radar.

The heights carry information that the labels lack: slopes, tree crowns and building heights. All
three appear in the images as shading and shadows.
"""

from functools import partial
from pathlib import Path
from typing import get_args

import numpy as np

from common.land import LandEncoding, Layer, numbered_classes
from common.sampling import keyed_rng
from data.cache import load_or_build, require_files
from data.land.discover import TileCollection, find_in_folder
from data.land.plain_tiff import plain_tiles_folder, write_plain_tiff

_VERSION = 1
_COUNT = 45
_SIDE = 320
_CLASSES = numbered_classes(
    {
        "water": "#1F77B4",
        "field": "#BCBD22",
        "forest": "#2CA02C",
        "road": "#D62728",
        "building": "#E377C2",
    }
)
_WATER, _FIELD, _FOREST, _ROAD, _BUILDING = range(5)
_CLASS_RGB = np.array(
    [[35, 70, 110], [150, 155, 85], [50, 105, 50], [150, 148, 145], [200, 110, 85]]
)
_BACKSCATTER = np.array([-22, -13, -9, -18, -4])  # decibels


def _landscape(rng: np.random.Generator, side: int) -> dict[str, np.ndarray]:
    """Generate one tile's layers, each as (bands, side, side)."""
    from scipy.ndimage import fourier_gaussian, gaussian_filter

    def smooth(scale: float) -> np.ndarray:
        """A standardised Gaussian random field, smoothed over `scale` pixels."""
        field = np.fft.ifft2(
            fourier_gaussian(np.fft.fft2(rng.normal(size=(side, side))), scale)
        ).real
        return (field - field.mean()) / field.std()

    ground = np.maximum(smooth(22) + 0.15 * smooth(6), -1)
    labels = np.where(smooth(10) > 0.4, _FOREST, _FIELD)
    above_ground = np.where(labels == _FOREST, 6 + 2 * smooth(1.5), 0)
    town = smooth(30) > 0.4
    for top, left in np.argwhere(town[::14, ::14]) * 14:
        house = slice(top, top + rng.integers(5, 11)), slice(left, left + rng.integers(5, 11))
        labels[house], above_ground[house] = _BUILDING, rng.uniform(3, 14)
    road_field = smooth(40)  # roads follow its zero contour
    road = np.abs(road_field) < 2 * np.hypot(*np.gradient(road_field))
    labels[road], above_ground[road] = _ROAD, 0
    labels[ground == -1], above_ground[ground == -1] = _WATER, 0
    heights = rng.uniform(0, 900) + 9 * ground + above_ground

    # Render with hill shading and cast shadows, and add speckle to the radar.
    down, across = np.gradient(gaussian_filter(heights, 0.6))
    light = 1 + 0.45 * np.tanh(down + across)
    for step in range(1, 6):  # the sun is at the top left
        blocker = np.pad(heights, (step, 0), mode="edge")[:side, :side]
        light = np.where(blocker - heights > 2.5 * step, np.minimum(light, 0.5), light)
    image = _CLASS_RGB.T[:, labels] * light * (1 + 0.04 * smooth(3)) + rng.normal(
        0, 2, (3, side, side)
    )
    speckle = 10 * np.log10(rng.gamma(8, 1 / 8, (side, side)))
    return {
        "labels": labels[None].astype(np.uint8),
        "dem": heights[None].astype(np.float32),
        "image": image.clip(0, 255).astype(np.uint8),
        "sar": (_BACKSCATTER[labels] + 5 * np.tanh(across) + speckle)[None].astype(np.float32),
    }


def built_in_tiles(crop: int) -> TileCollection:
    """The built-in tiles, at least `crop` pixels a side. They are cached as files on first use."""
    side = max(_SIDE, crop)
    folder = plain_tiles_folder() / f"landscapes-{_VERSION}-{side}"

    def build(staged: Path) -> None:
        staged.mkdir()
        for number in range(_COUNT):
            for layer, bands in _landscape(keyed_rng("landscape", number), side).items():
                write_plain_tiff(staged / f"{number}_{layer}.tif", bands)

    names = [f"{number}_{layer}.tif" for number in range(_COUNT) for layer in get_args(Layer)]
    load_or_build(folder, partial(require_files, names=names), build)
    return find_in_folder(folder)._replace(
        origin="the built-in landscapes", known=LandEncoding(_CLASSES)
    )
