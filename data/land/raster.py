"""Windows of GeoTIFF, JPEG 2000, PNG and JPEG files, and of NumPy arrays."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from common.errors import UserError, reason
from common.file_checks import FRAME_LIMIT, RASTER_LIMIT, check_file_type, expansion_limit
from common.safe_load import read_arrays
from data.images import as_bytes, open_image

RASTER_SUFFIXES = {
    ".tif",
    ".tiff",
    ".jp2",
    ".png",
    ".jpg",
    ".jpeg",
    ".bmp",
    ".gif",
    ".webp",
    ".vrt",
    ".npy",
}
COLOUR = 1 << 40
"""Added to 0xRRGGBB, it makes the code of a colour. A grey's code is its level, like a number's."""
_UNTAGGED_GAP = -9999.0  # this and less is no-data, even if the file does not say so
_CACHE_BYTES = 128 * 2**20  # GDAL would take 5% of the machine's memory, in every process

_PHOTOGRAPHS = ("JPEG", "PNG", "WEBP", "GTiff")
_LARGEST_PHOTOGRAPH = 80_000_000  # pixels that Pillow opens without a warning


class Box(NamedTuple):
    """A window, in pixels."""

    top: int
    left: int
    height: int
    width: int


class Header(NamedTuple):
    """What a file holds, and where it lies."""

    height: int
    width: int
    bands: int
    """Without an alpha band. A palette counts as three."""
    dtype: str
    transform: Sequence[float]
    """Empty without a CRS."""
    epsg: int | None


class RasterFile:
    """An open file.

    `palette` says that its colour table is its content, and not just its look. `alpha` says that a
    band which is tagged as alpha is one; with None, that is found out.
    """

    def __init__(self, path: Path, dataset: Any, palette: bool, alpha: bool | None) -> None:
        self.path, self.dataset, self.palette = path, dataset, palette
        kinds = [kind.name for kind in dataset.colorinterp]
        self.alpha = "alpha" in kinds and (
            self._is_mask(kinds.index("alpha") + 1) if alpha is None else alpha
        )
        self._bands = [
            band for band, kind in enumerate(kinds, 1) if kind != "alpha" or not self.alpha
        ]
        self.table = dataset.colormap(1) if kinds == ["palette"] else {}
        if palette and not self.table and dataset.tags(1, "IMAGE_STRUCTURE").get("NBITS") == "1":
            self.table = {0: (0, 0, 0), 1: (255, 255, 255)}
        self.bands = 3 if self.table else len(self._bands)
        flags = [{flag.name for flag in band} for band in dataset.mask_flag_enums]
        self._masked = any(band != {"all_valid"} for band in flags) and (
            self.alpha or "alpha" not in flags[0]
        )

    @property
    def header(self) -> Header:
        """Its size, type and place."""
        data = self.dataset
        place = (list(data.transform)[:6], data.crs.to_epsg()) if data.crs else ([], None)
        return Header(data.height, data.width, self.bands, data.dtypes[0], *place)

    def read(self, box: Box, bands: Sequence[int] = ()) -> tuple[np.ndarray, np.ndarray]:
        """(bands, height, width) as stored, and where all of those have data."""
        if not self.table:
            return self._read(box, bands)
        numbers, valid = self._read(box, ())
        return self._looked_up(numbers[0])[[band - 1 for band in bands or (1, 2, 3)]], valid

    def read_codes(self, box: Box, by_colour: bool) -> tuple[np.ndarray, np.ndarray]:
        """A label map's numbers or colours, (height, width), and where it has data."""
        values, valid = self._read(box, ())
        if self.table and (by_colour or self.palette):
            values = self._looked_up(values[0])
        if len(values) not in (1, 3):
            raise UserError(f"{self.path} has {len(values)} bands. A label map has one, or RGB.")
        if values.dtype.kind == "f":
            values = np.where(np.isfinite(values), values, -1).clip(-(2**31), 2**31)
            if len(odd := values[valid & (values % 1 != 0)]):
                raise UserError(f"{self.path} has the value {odd[0]:g}. Classes are whole numbers.")
        return colour_codes(values) if len(values) == 3 else values[0].astype(np.int64), valid

    def _read(self, box: Box, bands: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        window = (box.top, box.top + box.height), (box.left, box.left + box.width)
        bands = list(bands or self._bands)
        with _reading(self.path):
            values = self.dataset.read(bands, window=window)
            valid = np.ones(values.shape[1:], bool)
            if self._masked:
                masks = self.dataset.read_masks(bands, window=window) > 0
                # One band at its no-data value is only a dark pixel, unless that value is far out.
                valid = masks.any(axis=0) if self.dataset.nodata in (0, 255) else masks.all(axis=0)
        if values.dtype.kind != "u":
            valid &= (np.isfinite(values) & (values > _UNTAGGED_GAP)).all(axis=0)
        return values, valid

    def _is_mask(self, band: int) -> bool:
        """GDAL tags any fourth 8-bit band as alpha, though it is often infrared."""
        if self.dataset.driver in ("PNG", "WEBP"):
            return True
        cover = covering_boxes(self.dataset.height, self.dataset.width, 128)
        with _reading(self.path):
            values = np.concatenate(
                [
                    self.dataset.read(band, window=((y, y + height), (x, x + width))).ravel()
                    for y, x, height, width in (cover[i] for i in spread_indices(len(cover), 32))
                ]
            )
        return bool(np.isin(values, (0, 255, 65535)).mean() > 0.9)

    def _looked_up(self, numbers: np.ndarray) -> np.ndarray:
        colours = np.array([self.table[i][:3] for i in range(len(self.table))], np.uint8)
        return np.moveaxis(colours.take(numbers, axis=0, mode="clip"), -1, 0)


def colour_codes(rgb: np.ndarray) -> np.ndarray:
    """From (3, ...) levels."""
    red, green, blue = rgb.astype(np.int64)
    return np.where((red == green) & (green == blue), red, COLOUR | red << 16 | green << 8 | blue)


def covering_boxes(height: int, width: int, side: int) -> list[Box]:
    """Windows that cover a raster, row by row."""
    return [
        Box(top, left, min(side, height - top), min(side, width - left))
        for top in range(0, height, side)
        for left in range(0, width, side)
    ]


def spread_indices(size: int, count: int) -> list[int]:
    """Up to `count` of `range(size)`, in golden steps, which fall in with no number of columns."""
    if size <= count:
        return list(range(size))
    return np.unique((np.arange(count) * 0.6180339887 % 1 * size).astype(int)).tolist()


@contextmanager
def gdal_env() -> Iterator[Any]:
    """rasterio, with bounded memory and no side files. A raster need not be on a map."""
    import rasterio

    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    warnings.filterwarnings("ignore", category=rasterio.errors.NodataShadowWarning)
    with rasterio.Env(
        GDAL_CACHEMAX=_CACHE_BYTES,
        GDAL_DISABLE_READDIR_ON_OPEN="TRUE",
        GDAL_TIFF_INTERNAL_MASK=True,
    ):
        yield rasterio


@contextmanager
def open_raster(
    path: Path, palette: bool | None = None, alpha: bool | None = None
) -> Iterator[RasterFile]:
    """In a GeoTIFF, a colour table is by default a look. Elsewhere its order means nothing."""
    with gdal_env() as rasterio, ExitStack() as stack:
        with _reading(path):
            if path.suffix.lower() == ".npy":
                dataset = array_raster(rasterio, stack, path)
            else:
                check_file_type(path)  # GDAL would look inside an archive
                dataset = stack.enter_context(rasterio.open(path))
                check_size(dataset, path)
                dataset = as_displayed(rasterio, stack, dataset, path)
            if not dataset.count or "complex" in dataset.dtypes[0]:
                raise ValueError("it has no bands of real numbers")
        if palette is None:
            palette = dataset.driver in ("PNG", "BMP", "GIF")
        yield RasterFile(path, dataset, palette, alpha)


def open_file(path: Path, palette: bool, alpha: bool) -> RasterFile:
    """A raster that has been surveyed. Call this within `gdal()`, and close its `dataset`."""
    import rasterio

    with _reading(path):
        return RasterFile(path, rasterio.open(path), palette, alpha)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    from rasterio.errors import RasterioError

    try:
        yield
    except (OSError, ValueError, TypeError, EOFError, RasterioError) as error:
        raise UserError(f"cannot read {path}: {reason(error.__cause__ or error)}.") from error


def check_size(dataset: Any, path: Path) -> None:
    """A GeoTIFF is read by its blocks. Any other format is unpacked whole, once."""
    RASTER_LIMIT.check(dataset.height * dataset.width, path)
    if dataset.driver == "GTiff":
        height, width = dataset.block_shapes[0] if dataset.count else (0, 0)
        FRAME_LIMIT.check(height * width // 8, f"a block of {path}")
    elif dataset.driver != "VRT":
        expansion_limit(path).check(dataset.height * dataset.width * dataset.count, path)


def as_displayed(rasterio: Any, stack: ExitStack, dataset: Any, path: Path) -> Any:
    """`dataset`; or for a picture off the map that GDAL misreads, what a viewer shows."""
    inked = dataset.tags(ns="IMAGE_STRUCTURE").get("SOURCE_COLOR_SPACE") in ("CMYK", "YCbCrK")
    placed = dataset.crs or not dataset.transform.is_identity
    animated = dataset.driver == "GIF" and dataset.count > 1  # GDAL makes a band of each frame
    if placed or not (inked or animated or _is_turned(dataset, path)):
        return dataset
    with open_image(path) as stored:
        image = ImageOps.exif_transpose(stored)
        (image.convert("RGB") if inked else image).save(shown := BytesIO(), "PNG", compress_level=1)
    return stack.enter_context(stack.enter_context(rasterio.MemoryFile(shown.getvalue())).open())


def array_raster(rasterio: Any, stack: ExitStack, path: Path) -> Any:
    """Of three axes, the shorter of the outer two is that of the bands."""
    if not isinstance(array := read_arrays(path), np.ndarray):
        raise ValueError("it is an archive of arrays")
    array = array[None] if array.ndim == 2 else array
    if array.ndim != 3:
        raise ValueError(f"its shape is {array.shape}, and not that of one picture")
    array = np.moveaxis(array, -1, 0) if array.shape[2] < array.shape[0] else array
    array = _as_stored(array) if len(array) == 3 else array
    array = array.astype(
        {"bool": "uint8", "float16": "float32"}.get(array.dtype.name, array.dtype.name)
    )
    count, height, width = array.shape
    memory = stack.enter_context(rasterio.MemoryFile())
    with memory.open(
        "GTiff", width, height, count, dtype=array.dtype, photometric="MINISBLACK"
    ) as new:
        new.write(array)
    return stack.enter_context(memory.open())


def _as_stored(rgb: np.ndarray) -> np.ndarray:
    """Floats that are exactly 8-bit levels were those. Any others are measurements."""
    with suppress(ValueError):
        if rgb.dtype.kind == "f" and rgb.size:
            levels = as_bytes(rgb)
            if any(np.allclose(rgb * scale, levels, atol=1e-3, rtol=0) for scale in (1, 255)):
                return levels
    return rgb


def _is_turned(dataset: Any, path: Path) -> bool:
    """As the header has it: nothing is decoded."""
    usual = dataset.driver != "GTiff" or (dataset.count <= 4 and dataset.dtypes[0] == "uint8")
    if (
        dataset.driver not in _PHOTOGRAPHS
        or not usual
        or math.prod(dataset.shape) > _LARGEST_PHOTOGRAPH
    ):
        return False
    with suppress(OSError, ValueError, SyntaxError):
        with Image.open(path) as image:
            tags = image.getexif() if "exif" in image.info or image.format == "TIFF" else {}
        return tags.get(ExifTags.Base.Orientation) in range(2, 9)
    return False
