"""Normalising rasters for a network: estimating a layer's scaling, checking it and applying it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from common.errors import UserError
from common.land import Raster, Scaling
from data.land.raster import Box, Header, RasterFile, covering_boxes, spread_indices
from data.land.scan import RasterInfo

# Statistics are estimated from about this many files and windows.
_SAMPLE_FILES = 64
_SAMPLE_WINDOWS = 640
_WINDOW_SIDE = 256
_CLIP_PERCENT = 0.1  # percent of the values that are clipped at each end


def _bands_to_read(path: Path, count: int, scaling: Scaling) -> Sequence[int]:
    """The bands to read from a file with `count` bands, or an empty sequence for all of them.

    A file that holds only the bands that the model uses is read as it is.
    """
    if scaling.bands and max(scaling.bands) <= count:
        return scaling.bands
    if (count, len(scaling.low), scaling.layer, scaling.dtype) == (1, 3, "image", "uint8"):
        return 1, 1, 1  # repeat a greyscale band for an RGB model
    if count != len(scaling.low):
        taken = f", bands {' '.join(map(str, scaling.bands))}" if scaling.bands else ""
        raise UserError(
            f"{path} has {count} bands, "
            f"but the model's {scaling.layer} has {len(scaling.low)}{taken}."
        )
    return ()


def read_scaled(file: RasterFile, box: Box, scaling: Scaling) -> tuple[np.ndarray, np.ndarray]:
    """Read a scaled window as float32 (channels, height, width), with the mask of valid pixels.

    Relief is computed with a margin around the window, so it does not depend on the crop.
    """
    margin, (height, width) = scaling.window // 2, file.dataset.shape
    top, left = max(0, box.top - margin), max(0, box.left - margin)
    bottom = min(height, box.top + box.height + margin)
    right = min(width, box.left + box.width + margin)
    bands = _bands_to_read(file.path, file.bands, scaling)
    values, valid = file.read(Box(top, left, bottom - top, right - left), bands)
    if scaling.kind == "amplitude":
        valid &= (values > 0).all(axis=0)
    top, left = box.top - top, box.left - left
    inner = np.s_[..., top : top + box.height, left : left + box.width]
    return scaling.encode(values, valid)[inner], valid[inner]


def check_raster(path: Path, header: Header, scaling: Scaling) -> None:
    """Reject a file whose bands or data type do not match the scaling."""
    _bands_to_read(path, header.bands, scaling)
    # 8-bit data and data of any other type cannot be in the same units.
    if scaling.kind == "clipped" and (header.dtype == "uint8") != (scaling.dtype == "uint8"):
        raise UserError(
            f"{path} is {header.dtype}, but the model's {scaling.layer} is {scaling.dtype}, from "
            f"{scaling.span}. Convert it to those units."
        )


def check_aligned(files: Sequence[tuple[Path, Header]]) -> None:
    """Reject layers that differ in size or, if they are georeferenced, in position."""
    first, reference = files[0]
    for path, other in files[1:]:
        if (other.height, other.width) != (reference.height, reference.width):
            raise UserError(
                f"{path} is {other.width}x{other.height}, "
                f"but {first} is {reference.width}x{reference.height}."
            )
    georeferenced = [(path, header) for path, header in files if header.transform]
    for path, other in georeferenced[1:]:
        first, reference = georeferenced[0]
        ours, theirs = (np.reshape(header.transform, (2, 3)) for header in (reference, other))
        corners = np.array([[0, reference.width], [0, reference.height], [1, 1]])
        if reference.epsg and other.epsg and reference.epsg != other.epsg:
            raise UserError(
                f"{path} is in EPSG:{other.epsg}, but {first} in EPSG:{reference.epsg}."
            )
        offset = np.abs((ours - theirs) @ corners).max() / np.hypot(*ours[:, 0])  # in pixels
        if offset > 1:
            raise UserError(
                f"{path} lies {offset:.4g} pixels from {first}. "
                "Put them on one grid, with gdalwarp or `rio warp --like`."
            )


def _sample_pixels(files: Sequence[RasterInfo], scaling: Scaling) -> np.ndarray:
    """Sample valid pixels as (channels, pixels), from windows spread evenly over the files."""
    chosen = [files[i] for i in spread_indices(len(files), _SAMPLE_FILES)]
    boxes_per_file = [
        covering_boxes(file.header.height, file.header.width, _WINDOW_SIDE) for file in chosen
    ]
    fraction, samples = min(1, _SAMPLE_WINDOWS / sum(map(len, boxes_per_file))), []
    for info, boxes in zip(chosen, boxes_per_file, strict=True):
        with info.open() as file:
            for index in spread_indices(len(boxes), max(1, round(fraction * len(boxes)))):
                values, valid = read_scaled(file, boxes[index], scaling)
                samples.append(values[:, ::4, ::4][:, valid[::4, ::4]])
    pixels = np.concatenate(samples, axis=1)
    if not pixels.size:
        raise UserError(f"{files[0].path} and the other {scaling.layer} files hold only no-data.")
    return pixels


def find_scaling(
    layer: Raster, files: Sequence[RasterInfo], bands: Sequence[int], crop: int
) -> Scaling:
    """Estimate a layer's scaling from its training files.

    8-bit data spans 0..255, and other types span the range of the sampled values, without outliers.
    Heights become relief: the height above the local mean, in a window about the size of a crop.
    """
    files = [file for file in files if not file.blank] or files
    header = files[0].header
    if header.bands == 1 and header.dtype == "uint8":  # greyscale may be mixed with RGB
        header = next((file.header for file in files if file.header.bands == 3), header)
    if bands and max(bands) > header.bands:
        raise UserError(f"--bands names band {max(bands)}, but {files[0].path} has {header.bands}.")
    count = len(bands) or header.bands
    raw = Scaling(layer, (0,) * count, (1,) * count, header.dtype, "unclipped", bands=tuple(bands))
    if layer == "dem":
        raw = replace(raw, kind="relief", window=crop // 2 * 2 + 1)
        typical = np.percentile(np.abs(_sample_pixels(files, raw)), 95, axis=1)
        return replace(raw, high=tuple(np.where(typical > 0, typical, 1).tolist()))
    if header.dtype == "uint8":
        return replace(raw, kind="clipped", high=(255,) * count)
    mismatched = [f for f in files if ("float" in f.header.dtype) != ("float" in header.dtype)]
    if mismatched:
        raise UserError(
            f"{mismatched[0].path} is {mismatched[0].header.dtype}, but {files[0].path} is "
            f"{header.dtype}. Convert them to one type, in the same units."
        )
    low, high = np.percentile(
        _sample_pixels(files, raw), [_CLIP_PERCENT, 100 - _CLIP_PERCENT], axis=1
    )
    high = np.where(high > low, high, low + 1)
    return replace(raw, kind="clipped", low=tuple(low.tolist()), high=tuple(high.tolist()))


def with_mean(scaling: Scaling, files: Sequence[RasterInfo]) -> Scaling:
    """Return the scaling with the per-channel mean of these files added."""
    return replace(
        scaling, mean=tuple(_sample_pixels(files, scaling).mean(axis=1, dtype=float).tolist())
    )
