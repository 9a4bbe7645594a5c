"""A window of one layer, as a network sees it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from common.errors import UserError
from common.land import Scaling
from data.rasters import Box, Header, RasterFile


def read_scaled(file: RasterFile, box: Box, scaling: Scaling) -> tuple[np.ndarray, np.ndarray]:
    """(channels, height, width) in float32, and where there is data.

    Relief is worked out with the pixels around the window, so it does not depend on the window.
    """
    margin, (height, width) = scaling.window // 2, file.dataset.shape
    top, left = max(0, box.top - margin), max(0, box.left - margin)
    bottom, right = (
        min(height, box.top + box.height + margin),
        min(width, box.left + box.width + margin),
    )
    bands = _bands_to_read(file.path, file.bands, scaling)
    values, valid = file.read(Box(top, left, bottom - top, right - left), bands)
    if scaling.kind == "amplitude":
        valid &= (values > 0).all(axis=0)
    top, left = box.top - top, box.left - left
    inner = np.s_[..., top : top + box.height, left : left + box.width]
    return scaling.encode(values, valid)[inner], valid[inner]


def _bands_to_read(path: Path, count: int, scaling: Scaling) -> Sequence[int]:
    """Of a file with `count` bands. One that has just the model's own is taken as it is."""
    if scaling.bands and max(scaling.bands) <= count:
        return scaling.bands
    if (count, len(scaling.low), scaling.layer, scaling.dtype) == (1, 3, "image", "uint8"):
        return 1, 1, 1  # grey, for a model of RGB
    if count != len(scaling.low):
        taken = f", bands {' '.join(map(str, scaling.bands))}" if scaling.bands else ""
        raise UserError(
            f"{path} has {count} bands, "
            f"but the model's {scaling.layer} has {len(scaling.low)}{taken}."
        )
    return ()


def check_raster(path: Path, header: Header, scaling: Scaling) -> None:
    """Refuse a file whose bands or type are not those of the scaling."""
    _bands_to_read(path, header.bands, scaling)
    # 8-bit values cannot be in the units of wider ones, nor the other way round.
    if scaling.kind == "clipped" and (header.dtype == "uint8") != (scaling.dtype == "uint8"):
        raise UserError(
            f"{path} is {header.dtype}, but the model's {scaling.layer} is {scaling.dtype}, from "
            f"{scaling.span}. Convert it to those units."
        )


def check_aligned(files: Sequence[tuple[Path, Header]]) -> None:
    """Refuse layers that differ in size or, where both are on a map, in place."""
    first, one = files[0]
    for path, other in files[1:]:
        if (other.height, other.width) != (one.height, one.width):
            raise UserError(
                f"{path} is {other.width}x{other.height}, but {first} is {one.width}x{one.height}."
            )
    mapped = [(path, header) for path, header in files if header.transform]
    for path, other in mapped[1:]:
        first, one = mapped[0]
        ours, theirs = (np.reshape(header.transform, (2, 3)) for header in (one, other))
        corners = np.array([[0, one.width], [0, one.height], [1, 1]])
        if one.epsg and other.epsg and one.epsg != other.epsg:
            raise UserError(f"{path} is in EPSG:{other.epsg}, but {first} in EPSG:{one.epsg}.")
        if (apart := np.abs((ours - theirs) @ corners).max() / np.hypot(*ours[:, 0])) > 1:
            raise UserError(
                f"{path} lies {apart:.4g} pixels from {first}. "
                "Put them on one grid, with gdalwarp or `rio warp --like`."
            )
