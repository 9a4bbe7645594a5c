"""Reading, resizing and writing images, as uint8 arrays of shape (height, width, channels)."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional as F

from common.errors import UserError, reason
from common.file_checks import FRAME_LIMIT, describe_wrong_type
from common.logging import log
from common.panels import to_image, to_pixels

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm"}


def uint8_scale(dtype: np.dtype, low: float, high: float) -> float:
    """The factor that scales values in `low`..`high` to 0..255. Raises `ValueError` if none."""
    if dtype.kind == "u" and dtype.itemsize == 2 and high > 255:
        return 1 / 257
    if not -0.1 <= low <= high <= 256:
        raise ValueError(f"values from {low:g} to {high:g}. Expected 0..1 or 0..255")
    return 255.0 if high < 1.5 else 1.0


def to_uint8(pixels: np.ndarray) -> np.ndarray:
    """Convert to uint8 from 16 bits, or from any numbers in 0..1 or 0..255."""
    if pixels.dtype == np.uint8:
        return pixels
    factor = uint8_scale(pixels.dtype, float(pixels.min()), float(pixels.max()))
    return np.rint(pixels.astype(np.float32) * factor).clip(0, 255).astype(np.uint8)


def channels_last(pictures: np.ndarray) -> np.ndarray:
    """Move the channel axis last if a stack of images is (views, channels, height, width)."""
    channels_first = pictures.ndim == 4 and pictures.shape[1] <= 4 < min(pictures.shape[2:])
    return np.moveaxis(pictures, 1, -1) if channels_first else pictures


def _to_array(image: Image.Image, channels: int) -> np.ndarray:
    return np.atleast_3d(np.asarray(image.convert("L" if channels == 1 else "RGB")))


@contextmanager
def open_image(file: Path | BinaryIO, name: str | None = None) -> Iterator[Image.Image]:
    """Open an image without decoding it. Errors in the `with` block become `UserError`s."""
    label = name or str(file)
    try:
        with Image.open(file) as image:
            FRAME_LIMIT.check(image.width * image.height, label)
            if image.format in ("GIF", "WEBP", "PNG") and getattr(image, "is_animated", False):
                log.warning(f"{label} is animated: its first frame is taken")
            yield image
    except Image.DecompressionBombError:
        FRAME_LIMIT.check(FRAME_LIMIT.most + 1, label, at_least=True)
    except Image.UnidentifiedImageError as error:
        raise UserError(
            describe_wrong_type(file) or f"{label} is not an image in a known format."
        ) from error
    except (OSError, SyntaxError, ValueError, EOFError, IndexError, struct.error) as error:
        raise UserError(f"cannot read {label}: {reason(error)}.") from error


def read_image(
    file: Path | BinaryIO, name: str | None = None, upright: bool = True, over: int | None = None
) -> np.ndarray:
    """Read an image, with one channel if it is greyscale and otherwise three.

    With `upright`, its EXIF orientation is applied. The alpha channel is dropped, unless `over`
    gives a grey level to composite the image over. `name` replaces the path in messages.
    """
    with open_image(file, name) as stored:
        image = ImageOps.exif_transpose(stored) if upright else stored
        # Pillow's `convert` would clip 16-bit, 32-bit and float greyscale to 255.
        if image.mode.startswith("I;16"):
            return (np.asarray(image) / 257).round().astype(np.uint8)[..., None]
        if image.mode in ("I", "F"):
            levels = np.asarray(image)
            is_16_bit = image.mode == "I" and levels.min() >= 0 and levels.max() < 2**16
            return to_uint8(levels.astype(np.uint16) if is_16_bit else levels)[..., None]
        grey = image.mode in ("1", "L", "LA")
        if image.has_transparency_data:
            image = image.convert("RGBA")
            if over is not None:
                image = Image.alpha_composite(Image.new("RGBA", image.size, (over,) * 3), image)
        return _to_array(image, 1 if grey else 3)


def centre_crop(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """The largest centre crop with the aspect ratio of `size` (height, width)."""
    scale = min(pixels.shape[0] / size[0], pixels.shape[1] / size[1])
    height, width = (max(1, round(side * scale)) for side in size)
    top, left = (pixels.shape[0] - height) // 2, (pixels.shape[1] - width) // 2
    return pixels[top : top + height, left : left + width]


def resize(pixels: np.ndarray, size: tuple[int, int], channels: int) -> np.ndarray:
    """Resize to `size` (height, width) with antialiasing, and convert to `channels` channels."""
    if pixels.shape == (*size, channels):
        return pixels
    image = to_image(pixels).resize(size[::-1], Image.Resampling.BILINEAR)
    return _to_array(image, channels)


def crop_and_resize(
    pixels: np.ndarray, size: tuple[int, int], channels: int, antialias: bool = True
) -> np.ndarray:
    """Centre-crop to the aspect ratio of `size` (height, width), and resize to `size`.

    Without `antialias`, the result matches OpenCV's `INTER_LINEAR` to within one grey level.
    """
    if pixels.shape == (*size, channels):
        return pixels
    pixels = centre_crop(pixels, size)
    if not antialias:
        planes = torch.tensor(pixels, dtype=torch.float32).permute(2, 0, 1)[None]
        resized = F.interpolate(planes, size, mode="bilinear")
        pixels = resized[0].permute(1, 2, 0).round().byte().numpy()
    return resize(pixels, size, channels)


def write_frames(folder: Path, clip: Tensor) -> None:
    """Write (time, channels, height, width), in 0..1, as `0000.png`, `0001.png` and so on."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, pixels in enumerate(to_pixels(clip)):
        to_image(pixels).save(folder / f"{number:04d}.png")
