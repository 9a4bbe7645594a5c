"""Rasters that GDAL does not open as they are meant: arrays; turned, CMYK or moving pictures."""

import math
from contextlib import ExitStack, suppress
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from common.limits import FRAME, RASTER, expansion
from common.loading import read_arrays
from data.images import opened_image
from data.levels import as_bytes

_PHOTOGRAPHS = ("JPEG", "PNG", "WEBP", "GTiff")
_LARGEST = 80_000_000  # pixels that Pillow opens without a warning


def check_size(dataset: Any, path: Path) -> None:
    """A GeoTIFF is read by its blocks. Any other format is unpacked whole, once."""
    RASTER.check(dataset.height * dataset.width, path)
    if dataset.driver == "GTiff":
        height, width = dataset.block_shapes[0] if dataset.count else (0, 0)
        FRAME.check(height * width // 8, f"a block of {path}")
    elif dataset.driver != "VRT":
        expansion(path).check(dataset.height * dataset.width * dataset.count, path)


def as_shown(rasterio: Any, stack: ExitStack, dataset: Any, path: Path) -> Any:
    """`dataset`; or for a picture off the map that GDAL misreads, what a viewer shows."""
    inked = dataset.tags(ns="IMAGE_STRUCTURE").get("SOURCE_COLOR_SPACE") in ("CMYK", "YCbCrK")
    placed = dataset.crs or not dataset.transform.is_identity
    animated = dataset.driver == "GIF" and dataset.count > 1  # GDAL makes a band of each frame
    if placed or not (inked or animated or _is_turned(dataset, path)):
        return dataset
    with opened_image(path) as stored:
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
    if dataset.driver not in _PHOTOGRAPHS or not usual or math.prod(dataset.shape) > _LARGEST:
        return False
    with suppress(OSError, ValueError, SyntaxError):
        with Image.open(path) as image:
            tags = image.getexif() if "exif" in image.info or image.format == "TIFF" else {}
        return tags.get(ExifTags.Base.Orientation) in range(2, 9)
    return False
