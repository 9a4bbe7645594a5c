"""Writes and reads the built-in tiles, as uncompressed TIFF files, without rasterio."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from common.errors import UserError, reason
from common.files import cache_root, checked_writer

_FOLDER = "plain-tiles"


def plain_tiles_folder() -> Path:
    """The folder of the cache under which all files are written by `write_plain_tiff`."""
    return cache_root() / _FOLDER


def is_plain_tiff(path: Path) -> bool:
    """Whether `PlainTiff` can read this file."""
    return path.parent.parent.name == _FOLDER and path.parent.parent == plain_tiles_folder()


def write_plain_tiff(path: Path, bands: np.ndarray) -> None:
    """Write one band of float32, or one or three of uint8, as (bands, height, width)."""
    image = Image.fromarray(bands[0] if len(bands) == 1 else np.moveaxis(bands, 0, -1))
    with checked_writer(path) as file:
        image.save(file, "TIFF")


class PlainTiff:
    """A memory-mapped file of `write_plain_tiff`, with what we use of a rasterio dataset."""

    driver, crs, nodata, colorinterp, mask_flag_enums = "GTiff", None, None, (), ()

    def __init__(self, path: Path) -> None:
        try:
            with Image.open(path) as image:
                self.width, self.height = image.size
                self.count, offset = len(image.getbands()), image.tile[0][2]
                self.dtypes = ["float32" if image.mode == "F" else "uint8"]
            self.shape = self.height, self.width
            pixels = np.memmap(path, self.dtypes[0], "r", offset, (*self.shape, self.count))
        except (OSError, ValueError) as error:
            raise UserError(f"cannot read {path}: {reason(error)}. Delete its folder.") from error
        self._bands = np.moveaxis(np.asarray(pixels), -1, 0)

    def read(self, bands: Sequence[int], window: tuple[tuple[int, int], ...]) -> np.ndarray:
        """The (bands, height, width) values in a window of row and column ranges."""
        rows, columns = (slice(*bounds) for bounds in window)
        return np.stack([self._bands[band - 1, rows, columns] for band in bands])

    def close(self) -> None:
        """Release the file."""
        del self._bands
