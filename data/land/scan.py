"""Scanning each raster once, and caching its header, its label counts and a copy for fast reads.

A cache entry is a JSON file. A tiled GeoTIFF is stored beside it if the raster's own format has no
random access to windows, or if it is a label map that had to be repaired.
"""

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import UserError, reason
from common.files import atomic_write, cache_root, raise_if_unreadable
from common.flags import reading_options
from common.private_apis import gdal_error_class
from common.safe_load import read_json
from common.sampling import keyed_seed
from data.cache import file_stamp, load_or_build
from data.files import OpenFiles
from data.images import read_image
from data.land.plain_tiff import is_plain_tiff
from data.land.raster import (
    COLOUR_FLAG,
    BandTags,
    Box,
    Header,
    RasterFile,
    code_to_rgb,
    colour_codes,
    covering_boxes,
    gdal_env,
    open_raster,
    open_scanned_raster,
)
from data.land.writer import gdal_output
from data.soft_edges import (
    JPEG_MASK_ADVICE,
    count_values,
    edge_blends,
    patch_interiors,
    sharpen_mask,
    snap_to_colours,
)

_VERSION = 4  # part of the cache key: increase it whenever the contents of an entry change
NAMING_ADVICE = (
    "Or name every true class, as in --classes background=0 road=255, "
    "so that each other value takes the nearest of them."
)
"""The end of an error message about a label map with soft edges."""
_MAX_CODES = 1000
_MAX_REPAIR_PIXELS = 2**24
_MAX_OPEN_FILES = 160


@dataclass
class RasterInfo:
    """The result of scanning a readable raster. Only a label map has its values counted."""

    path: Path
    readable: Path
    """The file to read: the raster itself, or its cached copy."""
    header: Header
    palette: bool
    alpha: bool
    counts: dict[int, int]
    """Number of pixels with each code in a label map."""
    colours: dict[int, int]
    """The colour code of each value, if a label map has a colour table."""
    nodata: int | None
    """The value that marks no-data in a label map of numbers, if any."""
    solid: list[int]
    """The codes of a label map that fill at least one 3x3 patch."""
    sloping: dict[int, int]
    """Number of each code's pixels that are blends: between a lower and a higher neighbour."""
    mended: bool
    """Whether this is a label map whose soft edges were repaired in the cached copy."""
    blank: bool
    """Whether this is a NumPy array of only zeros or no-data, which is valid in any units."""
    tags: BandTags = field(default_factory=BandTags)
    indices: Sequence[Sequence[int]] = ()
    """The index, colour code and number of pixels of each palette entry of an indexed PNG."""

    def open(self) -> AbstractContextManager[RasterFile]:
        """Open the raster, or its cached copy, for reading windows."""
        return _open(self.readable, self.palette, self.alpha)


def _open(
    path: Path, palette: bool | None, alpha: bool | None
) -> AbstractContextManager[RasterFile]:
    if is_plain_tiff(path):
        return nullcontext(open_scanned_raster(path, palette=False, alpha=False))
    return open_raster(path, palette, alpha)


def _is_blank(file: RasterFile) -> bool:
    values, valid = file.read(Box(0, 0, *file.dataset.shape))
    return not values[:, valid].any()


def _copy_to_geotiff(file: RasterFile, copy: Path) -> None:
    from rasterio import shutil

    with atomic_write(copy) as staged, gdal_output(staged) as address:
        try:
            shutil.copy(
                file.dataset,
                address,
                "GTiff",
                tiled=True,
                blockxsize=128,
                blockysize=128,
                bigtiff="IF_SAFER",
            )
        except gdal_error_class() as error:
            raise_if_unreadable(file.path)
            raise UserError(f"cannot decode {file.path}: {reason(error)}.") from error


def _repair_mask(file: RasterFile, copy: Path, named: Sequence[int]) -> bool:
    """Write a sharpened copy of a label map with soft edges. Return whether one was written."""
    height, width, bands, dtype, *_ = file.header
    lossy = file.path.suffix.lower() in (".jpg", ".jpeg") or file.dataset.driver == "JPEG"
    has_levels = dtype in ("uint8", "uint16") and bands in (1, 3)
    is_plain = dtype == "uint8" and not file.table
    repaired = None
    if has_levels and (is_plain or named) and height * width <= _MAX_REPAIR_PIXELS:
        values, valid = file.read(Box(0, 0, height, width))
        # Pillow interpolates a JPEG's subsampled chroma, whereas GDAL leaves it blocky.
        pixels = read_image(file.path, as_stored=True) if lossy else np.moveaxis(values, 0, -1)
        if valid.all() and pixels.shape == (height, width, bands):
            repaired = sharpen_mask(pixels, lossy) if is_plain else None
            if repaired is None and (file.palette or not file.table):
                colours = [code_to_rgb(x)[:bands] for x in named if bands == 3 or x < COLOUR_FLAG]
                repaired = snap_to_colours(pixels, np.array(colours), lossy)
    if repaired is None:
        if lossy:
            advice = "" if named else f" {NAMING_ADVICE}"
            raise UserError(f"{file.path} {JPEG_MASK_ADVICE}{advice}")
        return False
    with (
        gdal_env() as rasterio,
        atomic_write(copy) as staged,
        gdal_output(staged) as address,
        rasterio.open(address, "w", "GTiff", width, height, bands, dtype=dtype, tiled=True) as new,
    ):
        new.write(np.moveaxis(repaired, -1, 0))
    return True


def used_palette(file: RasterFile) -> list[tuple[int, int, int]]:
    """The index, colour code and number of pixels of each palette entry in use."""
    with gdal_env():
        indices, valid = file.dataset.read(1), file.dataset.read_masks(1) > 0
    return [
        (index, int(colour_codes(np.array(file.table.get(index, (0, 0, 0))[:3]))), pixels)
        for index, pixels in count_values(indices[valid]).items()
    ]


def _scan(
    path: Path, entry: Path, labels: bool, alpha: bool, named: Sequence[int]
) -> dict[str, Any]:
    """Scan a raster and return its cache entry. Any copy is written beside `entry`."""
    counts: Counter[int] = Counter()
    blends: Counter[int] = Counter()
    solid: set[int] = set()
    with ExitStack() as stack:
        file = stack.enter_context(_open(path, None, None if alpha else False))
        copy = entry.with_suffix(".tif")
        copied = file.dataset.driver not in ("GTiff", "VRT") or path.suffix.lower() == ".npy"
        if copied:
            _copy_to_geotiff(file, copy)
        header, nodata, tags = file.header, file.dataset.nodata, file.tags
        repaired = labels and not is_plain_tiff(path) and _repair_mask(file, copy, named)
        if repaired:
            copied, file = True, stack.enter_context(open_raster(copy, palette=False))
        windows = covering_boxes(header.height, header.width, 1024)
        if not (labels or copied):
            file.read(windows[-1])  # a truncated download fails here, not in training
        for box in windows if labels else []:
            codes, valid = file.read_codes(box, by_colour=False)
            counts.update(count_values(codes[valid]))
            blends.update(count_values(edge_blends(codes)))
            solid.update(np.unique(patch_interiors(codes)).tolist())
            if len(counts) > _MAX_CODES:
                raise UserError(
                    f"{path} has over {_MAX_CODES} values, too many for a label map. "
                    f"Smooth resizing and lossy compression blur classes. {NAMING_ADVICE}"
                )
        in_table = [] if file.palette else [code for code in counts if code in file.table]
        return {
            "header": header,
            "tags": tags,
            "indices": used_palette(file) if labels and file.is_indexed_image else [],
            "palette": file.palette,
            "alpha": file.alpha,
            "nodata": int(nodata) if nodata in range(256) and not file.palette else None,
            "copied": copied and copy.stat().st_size,
            "mended": repaired,
            "solid": sorted(solid),
            "sloping": sorted(blends.items()),
            "blank": path.suffix.lower() == ".npy" and _is_blank(file),
            "counts": sorted(counts.items()),
            "colours": [
                (code, int(colour_codes(np.array(file.table[code][:3])))) for code in in_table
            ],
        }


def _load_entry(path: Path, entry: Path) -> RasterInfo:
    stored = read_json(entry)
    readable = entry.with_suffix(".tif") if stored["copied"] else path
    if readable.stat().st_size < stored["copied"]:  # the copy's size, or else False
        raise OSError(f"{readable} is truncated")
    counts, colours = dict(stored["counts"]), dict(stored["colours"])
    header, palette, alpha = Header(*stored["header"]), stored["palette"], stored["alpha"]
    stored["sloping"] = dict(stored["sloping"])
    stored["tags"] = BandTags(*stored["tags"])
    keys = ("nodata", "solid", "sloping", "mended", "blank", "tags", "indices")
    rest = (stored[key] for key in keys)
    return RasterInfo(path, readable, header, palette, alpha, counts, colours, *rest)


def scan_raster(
    path: Path, labels: bool, alpha: bool = True, named: Sequence[int] = ()
) -> RasterInfo:
    """Scan a raster, or load the result from the cache. Without `alpha`, no band is a mask.

    `named` are the codes of a label map's known classes, the nearest of which a soft edge takes.
    """
    is_legacy = reading_options().legacy
    named = sorted(named) if labels and not is_legacy else []
    key = f"{keyed_seed(_VERSION, file_stamp(path), labels, alpha, is_legacy, *named):016x}"
    entry = cache_root() / "rasters" / key[-2:] / f"{key}.json"
    return load_or_build(
        entry,
        partial(_load_entry, path),
        lambda staged: staged.write_text(json.dumps(_scan(path, entry, labels, alpha, named))),
    )


def _close(file: RasterFile) -> None:
    file.dataset.close()


class RasterPool:
    """An LRU cache of open rasters. Read them within `gdal_env()`, which bounds GDAL's cache."""

    def __init__(self) -> None:
        self._open = OpenFiles(_MAX_OPEN_FILES, _close)

    def __getitem__(self, info: RasterInfo) -> RasterFile:
        path = info.readable
        return self._open.get(path, lambda: open_scanned_raster(path, info.palette, info.alpha))
