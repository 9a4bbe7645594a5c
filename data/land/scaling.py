"""A window of one layer, as a network sees it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from common.errors import UserError
from common.land import Raster, Scaling
from data.land.raster import Box, Header, RasterFile, covering_boxes, spread_indices
from data.land.scan import RasterInfo

_FILES = 64
_WINDOWS = 640
_SIDE = 256
_TAIL = 0.1  # percent of the values that are clipped at each end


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


def find_scaling(
    layer: Raster, files: Sequence[RasterInfo], bands: Sequence[int], crop: int
) -> Scaling:
    """8 bits span their range. Wider values span what was found. Heights become relief."""
    files = [file for file in files if not file.blank] or files
    header = files[0].header
    if header.bands == 1 and header.dtype == "uint8":  # grey pictures may lie among RGB ones
        header = next((file.header for file in files if file.header.bands == 3), header)
    if bands and max(bands) > header.bands:
        raise UserError(f"--bands names band {max(bands)}, but {files[0].path} has {header.bands}.")
    count = len(bands) or header.bands
    raw = Scaling(layer, (0,) * count, (1,) * count, header.dtype, "unclipped", bands=tuple(bands))
    if layer == "dem":
        raw = replace(raw, kind="relief", window=crop // 2 * 2 + 1)
        usual = np.percentile(np.abs(_sample_pixels(files, raw)), 95, axis=1)
        return replace(raw, high=tuple(np.where(usual > 0, usual, 1).tolist()))
    if header.dtype == "uint8":
        return replace(raw, kind="clipped", high=(255,) * count)
    if odd := [f for f in files if ("float" in f.header.dtype) != ("float" in header.dtype)]:
        raise UserError(
            f"{odd[0].path} is {odd[0].header.dtype}, but {files[0].path} is {header.dtype}. "
            "Convert them to one type, in the same units."
        )
    low, high = np.percentile(_sample_pixels(files, raw), [_TAIL, 100 - _TAIL], axis=1)
    high = np.where(high > low, high, low + 1)
    return replace(raw, kind="clipped", low=tuple(low.tolist()), high=tuple(high.tolist()))


def with_mean(scaling: Scaling, files: Sequence[RasterInfo]) -> Scaling:
    """The scaling, with the mean colour of these files."""
    return replace(
        scaling, mean=tuple(_sample_pixels(files, scaling).mean(axis=1, dtype=float).tolist())
    )


def _sample_pixels(files: Sequence[RasterInfo], scaling: Scaling) -> np.ndarray:
    """(channels, pixels) that have data, from evenly spaced windows of evenly spaced files."""
    chosen = [files[i] for i in spread_indices(len(files), _FILES)]
    covers = [covering_boxes(file.header.height, file.header.width, _SIDE) for file in chosen]
    share, found = min(1, _WINDOWS / sum(map(len, covers))), []
    for surveyed, cover in zip(chosen, covers, strict=True):
        with surveyed.open() as file:
            for number in spread_indices(len(cover), max(1, round(share * len(cover)))):
                values, valid = read_scaled(file, cover[number], scaling)
                found.append(values[:, ::4, ::4][:, valid[::4, ::4]])
    if not (pixels := np.concatenate(found, axis=1)).size:
        raise UserError(f"{files[0].path} and the other {scaling.layer} files hold only no-data.")
    return pixels
