"""MNIST's idx image files, plain or gzipped."""

import re
import struct
import zlib
from pathlib import Path

import numpy as np

from common.errors import UserError
from common.impostors import refuse_impostor, unreadable
from common.loading import read_unpacked

_HEADER = struct.Struct(">4I")
_IMAGES_MAGIC = 2051


def is_idx_images(path: Path) -> bool:
    """Whether a file is named as MNIST's image files are."""
    return re.search(r"idx3[-.]ubyte(\.gz)?$", path.name.lower()) is not None and path.is_file()


def read_idx_images(path: Path) -> np.ndarray:
    """uint8 images of shape (count, height, width)."""
    try:
        content = read_unpacked(path)  # browsers unpack these files and keep the suffix
        magic, count, height, width = _HEADER.unpack_from(content)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise unreadable(path, error, "MNIST images") from error
    if magic != _IMAGES_MAGIC:
        refuse_impostor(path)
        raise UserError(f"{path} is not an idx image file: it starts with {magic}, not 2051.")
    pixels = np.frombuffer(content, np.uint8, offset=_HEADER.size)
    if not pixels.size or pixels.size != count * height * width:
        raise UserError(
            f"{path} promises {count} images of {height}x{width} but holds {pixels.size} bytes "
            "of pixels. Download it again."
        )
    return pixels.reshape(count, height, width)
