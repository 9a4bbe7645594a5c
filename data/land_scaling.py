"""Works out a layer's scaling from a sample of the training pixels."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from common.errors import UserError
from common.land import Raster, Scaling
from data.land_reading import read_scaled
from data.raster_survey import Surveyed
from data.rasters import boxes, spread

_FILES = 64
_WINDOWS = 640
_SIDE = 256
_TAIL = 0.1  # percent of the values that are clipped at each end


def find_scaling(
    layer: Raster, files: Sequence[Surveyed], bands: Sequence[int], crop: int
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
        usual = np.percentile(np.abs(_sample(files, raw)), 95, axis=1)
        return replace(raw, high=tuple(np.where(usual > 0, usual, 1).tolist()))
    if header.dtype == "uint8":
        return replace(raw, kind="clipped", high=(255,) * count)
    if odd := [f for f in files if ("float" in f.header.dtype) != ("float" in header.dtype)]:
        raise UserError(
            f"{odd[0].path} is {odd[0].header.dtype}, but {files[0].path} is {header.dtype}. "
            "Convert them to one type, in the same units."
        )
    low, high = np.percentile(_sample(files, raw), [_TAIL, 100 - _TAIL], axis=1)
    high = np.where(high > low, high, low + 1)
    return replace(raw, kind="clipped", low=tuple(low.tolist()), high=tuple(high.tolist()))


def with_mean(scaling: Scaling, files: Sequence[Surveyed]) -> Scaling:
    """The scaling, with the mean colour of these files."""
    return replace(scaling, mean=tuple(_sample(files, scaling).mean(axis=1, dtype=float).tolist()))


def _sample(files: Sequence[Surveyed], scaling: Scaling) -> np.ndarray:
    """(channels, pixels) that have data, from evenly spaced windows of evenly spaced files."""
    chosen = [files[i] for i in spread(len(files), _FILES)]
    covers = [boxes(file.header.height, file.header.width, _SIDE) for file in chosen]
    share, found = min(1, _WINDOWS / sum(map(len, covers))), []
    for surveyed, cover in zip(chosen, covers, strict=True):
        with surveyed.open() as file:
            for number in spread(len(cover), max(1, round(share * len(cover)))):
                values, valid = read_scaled(file, cover[number], scaling)
                found.append(values[:, ::4, ::4][:, valid[::4, ::4]])
    if not (pixels := np.concatenate(found, axis=1)).size:
        raise UserError(f"{files[0].path} and the other {scaling.layer} files hold only no-data.")
    return pixels
