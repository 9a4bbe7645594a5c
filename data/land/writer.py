"""Writing a raster window by window, with the georeferencing of another."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from common.files import GuardedFile, atomic_write
from common.logging import warn_once
from common.private_apis import gdal_address, gdal_error_class
from data.land.raster import BandTags, Box, gdal_env

_BLOCK = 256  # side of a GeoTIFF's tiles, by default

OutputWindow = tuple[Box, np.ndarray, np.ndarray]
"""A window's position, its (bands, height, width) values, and the mask of its valid pixels."""


class _ConsistentFile(GuardedFile):
    """Keeps what a full disk has refused in memory: GDAL reads it back to build overviews, and
    crashes if it is missing."""

    def __init__(self, name: str, mode: str) -> None:
        super().__init__(name, mode)
        self._refused: list[tuple[int, bytes]] = []  # each with its offset
        self._end = 0  # of what was refused

    def write(self, data: Any) -> int:
        start, count = self.tell(), super().write(data)
        if self._failure:
            self._refused.append((start, bytes(data)))
            self._end = max(self._end, start + count)
        return count

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        if whence == os.SEEK_END:
            return super().seek(max(self._end, super().seek(0, whence)) + offset)
        return super().seek(offset, whence)

    def read(self, size: int | None = -1, /) -> bytes:
        start, stored = self.tell(), super().read(size)
        if not self._refused:
            return stored
        end = self._end if size is None or size < 0 else min(self._end, start + size)
        content = bytearray(stored.ljust(end - start, b"\0"))
        for offset, data in self._refused:
            first, last = max(start, offset), min(end, offset + len(data))
            if first < last:
                content[first - start : last - start] = data[first - offset : last - offset]
        self.seek(start + len(content))
        return bytes(content)


@contextmanager
def gdal_output(path: Path, written: list[GuardedFile] | None = None) -> Iterator[str]:
    """Yield the name under which GDAL writes `path`. A failed write raises when the block ends.

    `written` receives the files that GDAL opens, for a caller that checks them sooner.
    """
    written = [] if written is None else written

    def opener(name: str, mode: str = "rb") -> GuardedFile:
        written.append(_ConsistentFile(name, mode.replace("b", "")))
        return written[-1]

    path.touch()  # a failure to create it would be lost inside GDAL
    path.unlink()
    try:
        with (
            gdal_env() as rasterio,
            rasterio.Env(GDAL_PAM_ENABLED=False),
            gdal_address(str(path), opener) as address,
        ):
            yield address
    finally:
        for file in written:
            file.close()
        for file in written:
            file.check()


def _write_geotiff(
    rasterio: Any,
    path: Path,
    like: Any,
    windows: Iterable[OutputWindow],
    colours: Mapping[int, tuple[int, ...]] | None,
    nodata: float | None,
    tags: BandTags | None = None,
    legend: Mapping[str, str] | None = None,
    with_overviews: bool = False,
) -> None:
    windows = iter(windows)
    first = next(windows)
    bands, dtype = len(first[1]), first[1].dtype
    georeference = {"crs": like.crs, "rpcs": like.rpcs}
    georeference |= {} if like.transform.is_identity else {"transform": like.transform}
    georeference |= {"gcps": like.gcps[0], "crs": like.gcps[1]} if like.gcps[0] else {}
    # GDAL would take a fourth 8-bit band, such as infrared, for transparency.
    photometric = (
        "PALETTE" if colours else "RGB" if (bands, dtype) == (3, "uint8") else "MINISBLACK"
    )
    layout = {
        "photometric": photometric,
        "tiled": True,
        "compress": "deflate",
        "bigtiff": "IF_SAFER",
    }
    profile = {"dtype": dtype, "nodata": nodata, **georeference, **layout}
    written: list[GuardedFile] = []
    with (
        gdal_output(path, written) as address,
        rasterio.open(address, "w", "GTiff", like.width, like.height, bands, **profile) as file,
    ):
        if colours:
            file.write_colormap(1, colours)
        if tags and tags.names:
            file.descriptions = tags.names
        if tags and tags.scales:
            file.scales, file.offsets = tags.scales, tags.offsets
        for box, values, valid in chain([first], windows):
            window = rasterio.windows.Window(box.left, box.top, box.width, box.height)
            file.write(np.where(valid, values, nodata or 0).astype(dtype), window=window)
            if nodata is None:
                file.write_mask(valid, window=window)
            for each in written:
                each.check()
        if legend:
            file.update_tags(**legend)
        if with_overviews:
            # Each halves the one before, until one block shows the whole raster.
            count = math.ceil(math.log2(max(like.width, like.height) / _BLOCK))
            is_labels = legend and dtype.kind != "f"  # of which a mean would be another class
            resampling = rasterio.enums.Resampling["nearest" if is_labels else "average"]
            if count > 0:
                file.build_overviews([2 ** (level + 1) for level in range(count)], resampling)


def write_raster(
    path: Path,
    like: Any,
    windows: Iterable[OutputWindow],
    colours: Mapping[int, tuple[int, ...]] | None = None,
    nodata: float | None = None,
    tags: BandTags | None = None,
    legend: Mapping[str, str] | None = None,
) -> None:
    """Atomically write a GeoTIFF or a PNG with the size of the rasterio dataset `like`.

    Invalid pixels are set to `nodata`. If that is None they are set to 0, and the file gets a mask.
    A GeoTIFF is tiled, with overviews. It gets the bands' `tags`, and the classes' `legend` as
    metadata.
    """
    with gdal_env() as rasterio, atomic_write(path) as staged:
        from rasterio import shutil

        try:
            if path.suffix.lower() != ".png":
                _write_geotiff(rasterio, staged, like, windows, colours, nodata, tags, legend, True)
                return
            # PNG can only be written from top to bottom, so it is copied from a GeoTIFF.
            with TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
                _write_geotiff(rasterio, Path(folder, "a.tif"), like, windows, colours, nodata)
                with gdal_output(Path(folder, "a.png")) as address:
                    shutil.copy(Path(folder, "a.tif"), address, "PNG")
                Path(folder, "a.png").replace(staged)  # without the .msk that GDAL puts beside it
        except gdal_error_class() as error:
            raise OSError(str(error)) from error
    if like.crs:
        warn_once("a PNG is not georeferenced: write a .tif to keep the coordinates")
