"""Windowed reading of GeoTIFF, JPEG 2000, PNG, JPEG and NumPy rasters, through GDAL."""

import math
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from io import BytesIO
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from common.errors import UserError, reason
from common.file_checks import FRAME_LIMIT, RASTER_LIMIT, check_file_type, expansion_limit
from common.files import raise_if_unreadable, suppress_bad_input
from common.flags import reading_options
from common.logging import warn_once
from common.safe_load import read_arrays
from data.images import open_image, to_uint8
from data.land.plain_tiff import PlainTiff, is_plain_tiff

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
COLOUR_FLAG = 1 << 40
"""A colour's integer code is this plus 0xRRGGBB. The code of a grey or a number is its value."""
MAX_MARGIN = 192
"""The most context, in pixels, that a tile gets by default, in evaluation and prediction alike."""
_UNTAGGED_NODATA = -9999.0  # values this low are no-data, even if the file does not say so
_CHECKED_BYTES = 2**20
_CACHE_BYTES = 128 * 2**20  # GDAL would take 5% of the machine's memory, in every process

_DEFAULT_BAND_NAME = re.compile(r"(band|layer)[ _]?\d+", re.IGNORECASE)
_EXIF_DRIVERS = ("JPEG", "PNG", "WEBP", "GTiff")
_MAX_PILLOW_PIXELS = 80_000_000  # Pillow opens this many pixels without a warning


class Box(NamedTuple):
    """A window of a raster, in pixels."""

    top: int
    left: int
    height: int
    width: int


class Header(NamedTuple):
    """A raster's size, data type and georeferencing."""

    height: int
    width: int
    bands: int
    """Number of bands, not counting alpha. A colour table counts as three."""
    dtype: str
    transform: Sequence[float]
    """The six coefficients of the affine geotransform, or empty if there is no CRS."""
    epsg: int | None


class BandTags(NamedTuple):
    """What a raster says about each of its bands. A field is empty if it says nothing."""

    names: Sequence[str] = ()
    scales: Sequence[float] = ()
    offsets: Sequence[float] = ()


def colour_codes(rgb: np.ndarray) -> np.ndarray:
    """Convert (3, ...) RGB values to one integer code per pixel: see `COLOUR_FLAG`."""
    red, green, blue = rgb.astype(np.int64)
    return np.where(
        (red == green) & (green == blue), red, COLOUR_FLAG | red << 16 | green << 8 | blue
    )


def code_to_rgb(code: int) -> tuple[int, ...]:
    """Convert a code back to a colour. A number counts as a grey level."""
    return tuple((code - COLOUR_FLAG).to_bytes(3, "big")) if code >= COLOUR_FLAG else (code,) * 3


def covering_boxes(height: int, width: int, side: int) -> list[Box]:
    """Windows of at most `side` x `side` pixels that cover a raster, row by row."""
    return [
        Box(top, left, min(side, height - top), min(side, width - left))
        for top in range(0, height, side)
        for left in range(0, width, side)
    ]


def with_context(box: Box, height: int, width: int, margin: int, fade: int = 0) -> Box:
    """The window that the network sees for a tile: the tile, its cross-fade and its margin."""
    top, left = max(0, box.top - margin), max(0, box.left - margin)
    bottom = min(height, box.top + box.height + fade + margin)
    right = min(width, box.left + box.width + fade + margin)
    return Box(top, left, bottom - top, right - left)


def spread_indices(size: int, count: int) -> list[int]:
    """Up to `count` indices spread over `range(size)`.

    The steps follow the golden ratio, so they do not line up with the columns of any grid.
    """
    if size <= count:
        return list(range(size))
    return np.unique((np.arange(count) * 0.6180339887 % 1 * size).astype(int)).tolist()


@contextmanager
def gdal_env() -> Iterator[Any]:
    """Yield `rasterio`, with a bounded cache, no sidecar files and no georeferencing warnings."""
    import rasterio

    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    warnings.filterwarnings("ignore", category=rasterio.errors.NodataShadowWarning)
    with rasterio.Env(
        GDAL_CACHEMAX=_CACHE_BYTES,
        GDAL_DISABLE_READDIR_ON_OPEN="TRUE",
        GDAL_TIFF_INTERNAL_MASK=True,
        GDAL_PNG_WHOLE_IMAGE_OPTIM=False,  # that decoder does not notice a truncated file
    ):
        yield rasterio


@contextmanager
def _report_read_errors(path: Path, dataset: Any = None, box: Box | None = None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        from rasterio.errors import RasterioError  # only now, since built-in tiles do without it

        if not isinstance(error, OSError | ValueError | TypeError | EOFError | RasterioError):
            raise
        raise_if_unreadable(path, _stored_spans(path, dataset, box))
        raise UserError(f"cannot read {path}: {reason(error.__cause__ or error)}.") from error


def _stored_spans(path: Path, dataset: Any, box: Box | None) -> Iterator[tuple[int, int]]:
    """The (offset, length) of the bytes behind a window of a GeoTIFF, or else of a file's start."""
    yield 0, _CHECKED_BYTES
    if box and dataset.driver == "GTiff" and not isinstance(dataset, PlainTiff):
        height, width = dataset.block_shapes[0]
        rows = range(box.top // height, (box.top + box.height - 1) // height + 1)
        columns = range(box.left // width, (box.left + box.width - 1) // width + 1)
        for band, row, column in product(dataset.indexes, rows, columns):
            offset, length = (
                int(dataset.get_tag_item(f"BLOCK_{x}_{column}_{row}", "TIFF", band) or 0)
                for x in ("OFFSET", "SIZE")
            )
            yield min(offset, path.stat().st_size), length


class RasterFile:
    """An open raster, which is read in windows.

    `palette` means that the colours in its colour table are the data, and not only for display.
    `alpha` says whether a band tagged as alpha is a mask; with None, its values decide.
    """

    def __init__(self, path: Path, dataset: Any, palette: bool, alpha: bool | None) -> None:
        self.path, self.dataset, self.palette = path, dataset, palette
        kinds = [kind.name for kind in dataset.colorinterp] or ["undefined"] * dataset.count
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
        """The raster's size, data type and georeferencing."""
        data = self.dataset
        georeference = (list(data.transform)[:6], data.crs.to_epsg()) if data.crs else ([], None)
        return Header(data.height, data.width, self.bands, data.dtypes[0], *georeference)

    @cached_property
    def tags(self) -> BandTags:
        """The bands' names, scales and offsets. A name such as `Band 1` says nothing."""
        data = self.dataset
        if self.table or isinstance(data, PlainTiff):
            return BandTags()
        names = [(name or "").strip() for name in data.descriptions]
        names = ["" if _DEFAULT_BAND_NAME.fullmatch(name) else name for name in names]
        has_units = {*data.scales} != {1} or {*data.offsets} != {0}
        units = (data.scales, data.offsets) if has_units and all(data.scales) else ((), ())
        return BandTags(names if any(names) else (), *units)

    @property
    def is_indexed_image(self) -> bool:
        """Whether this is an indexed PNG, BMP or GIF, whose colours are being read."""
        return self.palette and [kind.name for kind in self.dataset.colorinterp] == ["palette"]

    def read(self, box: Box, bands: Sequence[int] = ()) -> tuple[np.ndarray, np.ndarray]:
        """Read a window as unscaled (bands, height, width), with the mask of its valid pixels."""
        if not self.table:
            return self._read(box, bands)
        numbers, valid = self._read(box, ())
        return self._apply_colour_table(numbers[0])[
            [band - 1 for band in bands or (1, 2, 3)]
        ], valid

    def read_codes(self, box: Box, by_colour: bool) -> tuple[np.ndarray, np.ndarray]:
        """Read a window of a label map as (height, width) codes, with the mask of valid pixels."""
        values, valid = self._read(box, ())
        if self.table and (by_colour or self.palette):
            values = self._apply_colour_table(values[0])
        if len(values) not in (1, 3):
            raise UserError(f"{self.path} has {len(values)} bands. A label map has one, or RGB.")
        if values.dtype.kind == "f":
            values = np.where(np.isfinite(values), values, -1).clip(-(2**31), 2**31)
            fractional = values[valid & (values % 1 != 0)]
            if len(fractional):
                raise UserError(
                    f"{self.path} has the value {fractional[0]:g}. Classes are whole numbers."
                )
        return colour_codes(values) if len(values) == 3 else values[0].astype(np.int64), valid

    def _read(self, box: Box, bands: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        window = (box.top, box.top + box.height), (box.left, box.left + box.width)
        bands = list(bands or self._bands)
        with _report_read_errors(self.path, self.dataset, box):
            values = self.dataset.read(bands, window=window)
            valid = np.ones(values.shape[1:], bool)
            if self._masked:
                masks = self.dataset.read_masks(bands, window=window) > 0
                # A no-data value of 0 or 255 occurs in real colours, so all bands must have it.
                valid = masks.any(axis=0) if self.dataset.nodata in (0, 255) else masks.all(axis=0)
        if values.dtype.kind != "u":
            valid &= (np.isfinite(values) & (values > _UNTAGGED_NODATA)).all(axis=0)
        return values, valid

    def _is_mask(self, band: int) -> bool:
        """Whether a band is a real alpha mask. GDAL tags any fourth 8-bit band, even infrared."""
        if self.dataset.driver in ("PNG", "WEBP"):
            return True
        boxes = covering_boxes(self.dataset.height, self.dataset.width, 128)
        count = self.dataset.count
        with _report_read_errors(self.path):
            values = np.concatenate(
                [
                    self.dataset.read(window=((y, y + height), (x, x + width))).reshape(count, -1)
                    for y, x, height, width in (boxes[i] for i in spread_indices(len(boxes), 32))
                ],
                axis=1,
            )
        if not reading_options().legacy:  # a collar, alike in all bands, says nothing
            values = values[:, (values != values[0]).any(axis=0)]
        return not values.size or bool(np.isin(values[band - 1], (0, 255, 65535)).mean() > 0.9)

    def _apply_colour_table(self, numbers: np.ndarray) -> np.ndarray:
        colours = np.array([self.table[i][:3] for i in range(len(self.table))], np.uint8)
        return np.moveaxis(colours.take(numbers, axis=0, mode="clip"), -1, 0)


def check_raster_size(dataset: Any, path: Path) -> None:
    """Reject a raster that is too large. A GeoTIFF is read in blocks; others are decoded whole."""
    RASTER_LIMIT.check(dataset.height * dataset.width, path)
    if dataset.driver == "GTiff":
        height, width = dataset.block_shapes[0] if dataset.count else (0, 0)
        FRAME_LIMIT.check(height * width // 8, f"a block of {path}")
    elif dataset.driver != "VRT":
        expansion_limit(path).check(dataset.height * dataset.width * dataset.count, path)


def _has_exif_rotation(dataset: Any, path: Path) -> bool:
    """Whether the EXIF header says to rotate or mirror the image. No pixels are decoded."""
    pillow_can_open = dataset.driver != "GTiff" or (
        dataset.count <= 4 and dataset.dtypes[0] == "uint8"
    )
    if (
        dataset.driver not in _EXIF_DRIVERS
        or not pillow_can_open
        or math.prod(dataset.shape) > _MAX_PILLOW_PIXELS
    ):
        return False
    with suppress_bad_input(OSError, ValueError, SyntaxError):
        with Image.open(path) as image:
            tags = image.getexif() if "exif" in image.info or image.format == "TIFF" else {}
        return tags.get(ExifTags.Base.Orientation) in range(2, 9)
    return False


def as_displayed(rasterio: Any, stack: ExitStack, dataset: Any, path: Path) -> Any:
    """Return `dataset`, or a copy as a viewer would show it if GDAL would misread the image.

    That applies to CMYK, animated and EXIF-rotated images that are not georeferenced.
    """
    is_cmyk = dataset.tags(ns="IMAGE_STRUCTURE").get("SOURCE_COLOR_SPACE") in ("CMYK", "YCbCrK")
    georeferenced = dataset.crs or not dataset.transform.is_identity
    animated = dataset.driver == "GIF" and dataset.count > 1  # GDAL makes a band of each frame
    if georeferenced or not (is_cmyk or animated or _has_exif_rotation(dataset, path)):
        return dataset
    with open_image(path) as stored:
        image = ImageOps.exif_transpose(stored)
        png = BytesIO()
        (image.convert("RGB") if is_cmyk else image).save(png, "PNG", compress_level=1)
    memory = stack.enter_context(rasterio.MemoryFile(png.getvalue()))
    return stack.enter_context(memory.open())


def _restore_uint8(rgb: np.ndarray) -> np.ndarray:
    """Convert floats to uint8 if they are exactly 8-bit levels. Other floats are measurements."""
    with suppress(ValueError):
        if rgb.dtype.kind == "f" and rgb.size:
            levels = to_uint8(rgb)
            if any(np.allclose(rgb * scale, levels, atol=1e-3, rtol=0) for scale in (1, 255)):
                return levels
    return rgb


def array_raster(rasterio: Any, stack: ExitStack, path: Path) -> Any:
    """Open a `.npy` file as an in-memory raster. The shorter outer axis of three is the bands."""
    array = read_arrays(path)
    if not isinstance(array, np.ndarray):
        raise ValueError("it is an archive of arrays")
    return _memory_raster(rasterio, stack, array, restore_uint8=True)


def _memory_raster(rasterio: Any, stack: ExitStack, array: np.ndarray, restore_uint8: bool) -> Any:
    array = array[None] if array.ndim == 2 else array
    if array.ndim != 3 or not array.size:
        raise ValueError(f"its shape is {array.shape}, which is not that of one image")
    array = np.moveaxis(array, -1, 0) if array.shape[2] < array.shape[0] else array
    array = _restore_uint8(array) if restore_uint8 and len(array) == 3 else array
    array = array.astype(
        {"bool": "uint8", "float16": "float32"}.get(array.dtype.name, array.dtype.name)
    )
    count, height, width = array.shape
    memory = stack.enter_context(rasterio.MemoryFile())
    with memory.open(
        "GTiff", width, height, count, dtype=array.dtype, photometric="MINISBLACK"
    ) as new:
        new.write(np.ma.getdata(array))
        if np.ma.is_masked(array):
            new.write_mask(~np.ma.getmaskarray(array).any(axis=0))
    return stack.enter_context(memory.open())


@contextmanager
def open_raster(
    path: Path, palette: bool | None = None, alpha: bool | None = None
) -> Iterator[RasterFile]:
    """Open and check a raster. `palette` and `alpha` are described in `RasterFile`.

    By default a GeoTIFF's colour table is only for display, and in a PNG, BMP or GIF the colours
    are the data. `data.land.palettes` says when a label map is read by index instead.
    """
    with gdal_env() as rasterio, ExitStack() as stack:
        with _report_read_errors(path):
            if path.suffix.lower() == ".npy":
                dataset = array_raster(rasterio, stack, path)
            else:
                check_file_type(path)  # GDAL would look inside an archive
                dataset = stack.enter_context(rasterio.open(path))
                check_raster_size(dataset, path)
                if dataset.driver == "GTiff" and dataset.subdatasets:
                    warn_once(f"{path} has several pages: only the first is read", "pages")
                dataset = as_displayed(rasterio, stack, dataset, path)
            if not dataset.count or "complex" in dataset.dtypes[0]:
                raise ValueError("it has no bands of real numbers")
        if palette is None:
            palette = dataset.driver in ("PNG", "BMP", "GIF")
        yield RasterFile(path, dataset, palette, alpha)


@contextmanager
def open_array(array: np.ndarray, name: str, restore_uint8: bool) -> Iterator[RasterFile]:
    """Open an array as a `.npy` file is opened. The mask of a masked array marks no-data.

    With `restore_uint8`, three bands of floats that are exactly 8-bit levels are read as such.
    """
    with gdal_env() as rasterio, ExitStack() as stack:
        with _report_read_errors(Path(name)):
            dataset = _memory_raster(rasterio, stack, array, restore_uint8)
        yield RasterFile(Path(name), dataset, palette=False, alpha=None)


def open_scanned_raster(path: Path, palette: bool, alpha: bool) -> RasterFile:
    """Open a raster that has been scanned. Call this in `gdal_env()`, and close its `dataset`."""
    if is_plain_tiff(path):
        return RasterFile(path, PlainTiff(path), palette, alpha)
    import rasterio

    with _report_read_errors(path):
        return RasterFile(path, rasterio.open(path), palette, alpha)
