"""What is found out about a raster once: its header, its classes, and a copy that is quick to read.

An entry is a JSON file. Beside it lies a tiled GeoTIFF, if the file's own format cannot give a
window without decoding all that comes before it.
"""

import json
from collections import Counter
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import UserError
from common.files import atomic_write
from common.private_apis import gdal_error_class
from common.safe_load import read_json
from common.sampling import keyed_seed
from data.cache import cache_root, file_stamp, load_or_build
from data.files import OpenFiles
from data.images import read_image
from data.land.raster import (
    Box,
    Header,
    RasterFile,
    colour_codes,
    covering_boxes,
    gdal_env,
    open_file,
    open_raster,
)
from data.soft_edges import (
    JPEG_MASK_ADVICE,
    count_values,
    edge_blends,
    patch_interiors,
    sharpen_mask,
)

_VERSION = 3  # part of the key: raise it when the same file would give another entry
_MOST_CODES = 1000
_MOST_MENDED = 2**24  # pixels

_MOST_OPEN = 160  # macOS allows a process 256 files


@dataclass
class RasterInfo:
    """A file that is known to be readable."""

    path: Path
    readable: Path
    """The file itself, or its copy."""
    header: Header
    palette: bool
    alpha: bool
    counts: dict[int, int]
    """Of a label map: the pixels that have each code."""
    colours: dict[int, int]
    """Of a label map with a colour table: the code of each code's colour."""
    nodata: int | None
    """Of a label map of numbers: the one that marks no-data, if any."""
    solid: list[int]
    """Of a label map: the codes that fill a patch somewhere."""
    sloping: dict[int, int]
    """Of a label map: the pixels of each code that lie between a lower and a higher one."""
    mended: bool
    """Whether it is a label map whose soft edges the copy has sharpened."""
    blank: bool
    """Whether it is an array of zeros or no-data alone, which fits any units."""

    def open(self) -> AbstractContextManager[RasterFile]:
        """For reading windows."""
        return open_raster(self.readable, self.palette, self.alpha)


def scan_raster(path: Path, labels: bool, alpha: bool = True) -> RasterInfo:
    """From the cache, which is filled first if need be. Without `alpha`, no band is a mask."""
    key = f"{keyed_seed(_VERSION, file_stamp(path), labels, alpha):016x}"
    entry = cache_root() / "rasters" / key[-2:] / f"{key}.json"
    return load_or_build(
        entry,
        partial(_load, path),
        lambda staged: staged.write_text(json.dumps(_scan(path, entry, labels, alpha))),
    )


def _load(path: Path, entry: Path) -> RasterInfo:
    stored = read_json(entry)
    readable = entry.with_suffix(".tif") if stored["copied"] else path
    if not readable.exists():
        raise FileNotFoundError(f"{readable} is missing")
    counts, colours = dict(stored["counts"]), dict(stored["colours"])
    header, palette, alpha = Header(*stored["header"]), stored["palette"], stored["alpha"]
    stored["sloping"] = dict(stored["sloping"])
    rest = (stored[key] for key in ("nodata", "solid", "sloping", "mended", "blank"))
    return RasterInfo(path, readable, header, palette, alpha, counts, colours, *rest)


def _scan(path: Path, entry: Path, labels: bool, alpha: bool) -> dict[str, Any]:
    counts: Counter[int] = Counter()
    sloping: Counter[int] = Counter()
    solid: set[int] = set()
    with ExitStack() as stack:
        file = stack.enter_context(open_raster(path, alpha=None if alpha else False))
        copy = entry.with_suffix(".tif")
        if copied := file.dataset.driver not in ("GTiff", "VRT") or path.suffix.lower() == ".npy":
            _copy(file, copy)
        header, nodata = file.header, file.dataset.nodata
        if mended := labels and _mend(file, copy):
            copied, file = True, stack.enter_context(open_raster(copy, palette=False))
        windows = covering_boxes(header.height, header.width, 1024)
        if not (labels or copied):
            file.read(windows[-1])  # a download that was cut short fails here, not in training
        for box in windows if labels else []:
            codes, valid = file.read_codes(box, by_colour=False)
            counts.update(count_values(codes[valid]))
            sloping.update(count_values(edge_blends(codes)))
            solid.update(np.unique(patch_interiors(codes)).tolist())
            if len(counts) > _MOST_CODES:
                raise UserError(
                    f"{path} has over {_MOST_CODES} values, which is no label map. "
                    "Smooth resizing and lossy compression blur classes."
                )
        shown = [] if file.palette else [code for code in counts if code in file.table]
        return {
            "header": header,
            "palette": file.palette,
            "alpha": file.alpha,
            "nodata": int(nodata) if nodata in range(256) and not file.palette else None,
            "copied": copied,
            "mended": mended,
            "solid": sorted(solid),
            "sloping": sorted(sloping.items()),
            "blank": path.suffix.lower() == ".npy" and _is_blank(file),
            "counts": sorted(counts.items()),
            "colours": [
                (code, int(colour_codes(np.array(file.table[code][:3])))) for code in shown
            ],
        }


def _is_blank(file: RasterFile) -> bool:
    values, valid = file.read(Box(0, 0, *file.dataset.shape))
    return not values[:, valid].any()


def _mend(file: RasterFile, copy: Path) -> bool:
    """Write a label map with soft edges anew, if it has those and they can be mended."""
    height, width, bands, dtype, *_ = file.header
    lossy, mended = file.path.suffix.lower() in (".jpg", ".jpeg"), None
    lossy |= file.dataset.driver == "JPEG"
    if dtype == "uint8" and bands in (1, 3) and not file.table and height * width <= _MOST_MENDED:
        values, valid = file.read(Box(0, 0, height, width))
        # Pillow smooths a JPEG's halved chroma, where GDAL leaves steps.
        pixels = read_image(file.path) if lossy else np.moveaxis(values, 0, -1)
        if valid.all() and pixels.shape == (height, width, bands):
            mended = sharpen_mask(pixels, lossy)
    if mended is None:
        if lossy:
            raise UserError(f"{file.path} {JPEG_MASK_ADVICE}")
        return False
    with (
        gdal_env() as rasterio,
        atomic_write(copy) as staged,
        rasterio.open(staged, "w", "GTiff", width, height, bands, dtype=dtype, tiled=True) as new,
    ):
        new.write(np.moveaxis(mended, -1, 0))
    return True


def _copy(file: RasterFile, copy: Path) -> None:
    from rasterio import shutil

    with gdal_env() as rasterio, rasterio.Env(GDAL_PAM_ENABLED=False), atomic_write(copy) as staged:
        try:
            shutil.copy(
                file.dataset,
                staged,
                "GTiff",
                tiled=True,
                blockxsize=128,
                blockysize=128,
                bigtiff="IF_SAFER",
            )
        except gdal_error_class() as error:
            raise UserError(f"cannot decode {file.path} into {copy.parent}: {error}.") from error


class RasterPool:
    """The files that were last used. Read them within `gdal()`, which bounds its cache."""

    def __init__(self) -> None:
        self._open = OpenFiles(_MOST_OPEN, _close)

    def __getitem__(self, surveyed: RasterInfo) -> RasterFile:
        path = surveyed.readable
        return self._open.get(path, lambda: open_file(path, surveyed.palette, surveyed.alpha))


def _close(file: RasterFile) -> None:
    file.dataset.close()
