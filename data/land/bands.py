"""Matching a raster's bands, and their units, to the channels of a model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from common.errors import UserError
from common.land import Scaling
from common.logging import warn_once
from data.land.raster import BandTags, Header


def needs_alpha_band(path: Path, bands: int, needed: int) -> bool:
    """Whether the band that looks like alpha, after a file's `bands` others, must be data.

    Infrared is tagged as alpha, and looks like a mask in a tile of water or snow.
    """
    return bands + 1 == needed and path.suffix.lower() not in (".png", ".webp")


def highest_band(scaling: Scaling) -> int:
    """The number of the last band that the model reads from a file like its training files."""
    return max(scaling.bands, default=len(scaling.low))


def with_bands(scaling: Scaling, count: int, bands: Sequence[int]) -> Scaling:
    """The scaling that reads the user's `--bands` from files with `count` bands."""
    if len(bands) != len(scaling.low) or max(bands) > count:
        raise UserError(
            f"--bands is {_listed(bands)}, but the model takes {len(scaling.low)} bands, "
            f"and the image has {count} to choose from."
        )
    return replace(scaling, bands=tuple(bands), file_bands=count, names=())


def _bands_by_name(path: Path, tags: BandTags, scaling: Scaling) -> list[int]:
    """The bands that have the model's names, or an empty list if the file has none of them."""
    present = [name.casefold() for name in tags.names]
    missing = [name for name in scaling.names if name.casefold() not in present]
    if len(missing) == len(scaling.names):
        return []
    if missing:
        raise UserError(
            f"{path} has the bands {', '.join(filter(None, tags.names))}, but the model's "
            f"{scaling.layer} also needs {', '.join(missing)}."
        )
    return [present.index(name.casefold()) + 1 for name in scaling.names]


def bands_to_read(path: Path, count: int, tags: BandTags, scaling: Scaling) -> Sequence[int]:
    """The bands to read from a file with `count` bands, or an empty sequence for all of them.

    Names decide if the file and the model share them. Otherwise a file that holds only as many
    bands as the model uses is read as it is, unless the training files had that many too.
    """
    named = _bands_by_name(path, tags, scaling)
    if named:
        return named
    is_subset = count == len(scaling.low) and scaling.file_bands not in (0, count)
    if scaling.bands and max(scaling.bands) <= count and not is_subset:
        return scaling.bands
    if (count, len(scaling.low), scaling.layer, scaling.dtype) == (1, 3, "image", "uint8"):
        return 1, 1, 1  # repeat a greyscale band for an RGB model
    if count != len(scaling.low):
        taken = f", bands {_listed(scaling.bands)}" if scaling.bands else ""
        advice = " Choose among them with --bands." if count > len(scaling.low) else ""
        raise UserError(
            f"{path} has {count} bands, but the model's {scaling.layer} has {len(scaling.low)}"
            f"{taken}.{advice if scaling.layer == 'image' else ''}"
        )
    return ()


def _listed(bands: Sequence[int]) -> str:
    return " ".join(map(str, bands))


def _has_units(scaling: Scaling) -> bool:
    return bool({*scaling.scales} - {1} or {*scaling.offsets} - {0})


def can_convert_units(dtype: str, tags: BandTags, scaling: Scaling) -> bool:
    """Whether a file's stored values can be converted to those of the training files.

    Without scale and offset tags, floats and heights are physical values. Other integers are not.
    """

    def is_physical(has_tags: bool, dtype: str) -> bool:
        return has_tags or "float" in dtype or scaling.layer == "dem"

    tagged = bool(tags.scales), _has_units(scaling)
    is_known = all(map(is_physical, tagged, (dtype, scaling.dtype)))
    return bool(scaling.scales) and any(tagged) and is_known


def to_training_units(
    values: np.ndarray, bands: Sequence[int], tags: BandTags, scaling: Scaling
) -> np.ndarray:
    """Convert (channels, height, width) stored values by their scale and offset tags."""
    if not can_convert_units(values.dtype.name, tags, scaling):
        return values
    chosen = [band - 1 for band in bands or range(1, len(values) + 1)]
    scale, offset = np.array(tags[1:])[:, chosen, None, None] if tags.scales else (1, 0)
    new_scale, new_offset = np.array([scaling.scales, scaling.offsets])[..., None, None]
    return values * (scale / new_scale) + (offset - new_offset) / new_scale


def warn_of_assumptions(path: Path, header: Header, tags: BandTags, scaling: Scaling) -> None:
    """Warn where a file does not say enough for its bands or units to be matched with certainty."""
    layer, in_order = scaling.layer, tuple(range(1, len(scaling.low) + 1))
    differs = scaling.file_bands not in (0, header.bands) and scaling.bands not in ((), in_order)
    if differs and not _bands_by_name(path, tags, scaling):
        bands = bands_to_read(path, header.bands, tags, scaling) or in_order
        warn_once(
            f"{path} has {header.bands} bands, and the training files had {scaling.file_bands}. "
            f"Its bands {_listed(bands)} are taken for their bands {_listed(scaling.bands)}. "
            "In predict.py, --bands chooses others.",
            f"band count of {layer}",
        )
    has_tags = scaling.scales and (tags.scales or _has_units(scaling))
    if has_tags and not can_convert_units(header.dtype, tags, scaling):
        has, had = ("has", "had none") if tags.scales else ("lacks", "had them")
        warn_once(
            f"{path} {has} scale and offset tags, and the training files {had}, so its stored "
            "values are taken to be in the same units as theirs.",
            f"units of {layer}",
        )
