"""Normalising rasters for a network: estimating a layer's scaling, checking it and applying it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from common.errors import UserError
from common.files import raise_if_fatal
from common.flags import reading_options
from common.land import Raster, Scaling
from common.logging import log
from data.land.bands import bands_to_read, can_convert_units, to_training_units, warn_of_assumptions
from data.land.raster import BandTags, Box, Header, RasterFile, covering_boxes, spread_indices
from data.land.scan import RasterInfo

# Statistics are estimated from about this many files and windows.
_SAMPLE_FILES = 64
_SAMPLE_WINDOWS = 640
_WINDOW_SIDE = 256
_CLIP_PERCENT = 0.1  # percent of the values that are clipped at each end
_FILL_GAP = 0.05  # a fill value lies at least this fraction of the other values' range from them


def read_scaled(file: RasterFile, box: Box, scaling: Scaling) -> tuple[np.ndarray, np.ndarray]:
    """Read a scaled window as float32 (channels, height, width), with the mask of valid pixels.

    Relief is computed with a margin around the window, so it does not depend on the crop.
    """
    margin, (height, width) = scaling.window // 2, file.dataset.shape
    top, left = max(0, box.top - margin), max(0, box.left - margin)
    bottom = min(height, box.top + box.height + margin)
    right = min(width, box.left + box.width + margin)
    bands = bands_to_read(file.path, file.bands, file.tags, scaling)
    values, valid = file.read(Box(top, left, bottom - top, right - left), bands)
    for fill in scaling.nodata:
        valid &= (values.astype(np.float32) != np.float32(fill)).any(axis=0)
    values = to_training_units(values, bands, file.tags, scaling)
    if scaling.kind == "amplitude":
        valid &= (values > 0).all(axis=0)
    top, left = box.top - top, box.left - left
    inner = np.s_[..., top : top + box.height, left : left + box.width]
    return scaling.encode(values, valid)[inner], valid[inner]


def check_raster(
    path: Path, header: Header, scaling: Scaling, tags: BandTags | None = None
) -> None:
    """Reject a file whose bands or data type do not match the scaling."""
    tags = tags or BandTags()
    bands_to_read(path, header.bands, tags, scaling)
    warn_of_assumptions(path, header, tags, scaling)
    if can_convert_units(header.dtype, tags, scaling):
        return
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
                try:
                    values, valid = read_scaled(file, boxes[index], scaling)
                except UserError as error:  # a damaged block, which the run names if it meets it
                    raise_if_fatal(error)
                    problem = error
                    continue
                samples.append(values[:, ::4, ::4][:, valid[::4, ::4]])
    if not samples:
        raise problem
    pixels = np.concatenate(samples, axis=1)
    if not pixels.size:
        raise UserError(f"{files[0].path} and the other {scaling.layer} files hold only no-data.")
    return pixels


def _find_fill_values(pixels: np.ndarray) -> list[float]:
    """The values that many pixels have in every band, and that lie apart from all other values."""
    fills = []
    for extreme in (np.max, np.min):
        fill = float(extreme(pixels))
        is_fill = (pixels == fill).all(axis=0)
        rest = pixels[:, ~is_fill]
        if 100 * is_fill.mean() > _CLIP_PERCENT and len(np.unique(rest)) > 16:
            low, high = np.percentile(rest, [1, 99])
            if abs(fill - float(extreme(rest))) > _FILL_GAP * (high - low):
                fills.append(fill)
                pixels = rest
    return fills


def _without_fill_values(files: Sequence[RasterInfo], raw: Scaling) -> Scaling:
    """`raw`, with any untagged fill value as no-data, so that it does not enter the statistics."""
    if reading_options().legacy:
        return raw
    fills = _find_fill_values(_sample_pixels(files, replace(raw, scales=(), offsets=())))
    if fills:
        log.warning(
            f"the {raw.layer} files have areas of {' and '.join(f'{x:.9g}' for x in fills)}, far "
            "from their other values, which are left out of the scaling. If they are no-data, "
            f"give --nodata {' '.join(f'{raw.layer}={x:.9g}' for x in fills)}."
        )
    return replace(raw, nodata=(*raw.nodata, *fills))


def _with_band_tags(raw: Scaling, first: RasterInfo, files: Sequence[RasterInfo]) -> Scaling:
    """Record the bands' number, names and units, so that other files can be matched to them."""
    chosen = [band - 1 for band in raw.bands or range(1, len(raw.low) + 1)]
    tags = first.tags
    names = tuple(tags.names[band] for band in chosen) if tags.names else ()
    is_alike = all(file.header.bands == first.header.bands for file in files)
    return replace(
        raw,
        file_bands=first.header.bands if is_alike else 0,
        names=names if all(name and tags.names.count(name) == 1 for name in names) else (),
        scales=tuple(tags.scales[band] if tags.scales else 1.0 for band in chosen),
        offsets=tuple(tags.offsets[band] if tags.scales else 0.0 for band in chosen),
    )


def find_scaling(
    layer: Raster,
    files: Sequence[RasterInfo],
    bands: Sequence[int],
    crop: int,
    nodata: Sequence[float] = (),
) -> Scaling:
    """Estimate a layer's scaling from its training files.

    8-bit data spans 0..255, and other types span the range of the sampled values, without outliers.
    Heights become relief: the height above the local mean, in a window about the size of a crop.
    """
    files, is_legacy = [file for file in files if not file.blank] or files, reading_options().legacy
    first = next((file for file in files if file.tags.scales and not is_legacy), files[0])
    if (first.header.bands, first.header.dtype) == (1, "uint8"):  # greyscale may be mixed with RGB
        first = next((file for file in files if file.header.bands == 3), first)
    header = first.header
    if bands and max(bands) > header.bands:
        raise UserError(f"--bands names band {max(bands)}, but {first.path} has {header.bands}.")
    count = len(bands) or header.bands
    raw = Scaling(layer, (0,) * count, (1,) * count, header.dtype, "unclipped", bands=tuple(bands))
    raw = replace(raw if is_legacy else _with_band_tags(raw, first, files), nodata=tuple(nodata))
    if layer == "dem":
        relief = replace(_without_fill_values(files, raw), kind="relief", window=crop // 2 * 2 + 1)
        typical = np.percentile(np.abs(_sample_pixels(files, relief)), 95, axis=1)
        high = np.where(typical > 0, typical, 1)
        return replace(relief, high=tuple(high.tolist()), nodata=raw.nodata)
    if header.dtype == "uint8":
        return replace(raw, kind="clipped", high=(255,) * count)
    for file in files:
        differs = ("float" in file.header.dtype) != ("float" in header.dtype)
        if differs and not can_convert_units(file.header.dtype, file.tags, raw):
            raise UserError(
                f"{file.path} is {file.header.dtype}, but {first.path} is {header.dtype}. "
                "Convert them to one type, in the same units."
            )
    pixels = _sample_pixels(files, _without_fill_values(files, raw))
    low, high = np.percentile(pixels, [_CLIP_PERCENT, 100 - _CLIP_PERCENT], axis=1)
    high = np.where(high > low, high, low + 1)
    return replace(raw, kind="clipped", low=tuple(low.tolist()), high=tuple(high.tolist()))


def with_mean(scaling: Scaling, files: Sequence[RasterInfo]) -> Scaling:
    """Return the scaling with the per-channel mean of these files added."""
    return replace(
        scaling, mean=tuple(_sample_pixels(files, scaling).mean(axis=1, dtype=float).tolist())
    )
