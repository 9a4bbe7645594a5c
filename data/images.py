"""Reading, resizing and writing images, as uint8 arrays of shape (height, width, channels)."""

import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from io import BytesIO
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, ImageCms, ImageOps
from torch import Tensor
from torch.nn import functional as F

from common.errors import UserError, reason
from common.file_checks import FRAME_LIMIT, describe_wrong_type
from common.files import suppress_bad_input
from common.flags import reading_options
from common.logging import log, warn_once
from common.panels import to_image, to_pixels

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm"}


_BIT_DEPTHS = (8, 10, 12, 14, 16)


def bit_depth(peak: float, name: str) -> int:
    """The depth of 16-bit data with this largest value: `--bits`, or the least that holds it."""
    options = reading_options()
    if options.bits or options.legacy:
        return options.bits or 16
    bits = next(depth for depth in _BIT_DEPTHS if peak < 2**depth)
    if bits < 16 and peak:
        warn_once(
            f"{name} has 16-bit values up to {peak:.0f} only, so it is read as {bits}-bit data, as "
            "are others like it. Give --bits to set the depth of all: 16 if they are only dark.",
            f"{bits} bits",
        )
    return bits if peak else 16


def uint8_scale(dtype: np.dtype, low: float, high: float, name: str = "an array") -> float:
    """The factor that scales values in `low`..`high` to 0..255. Raises `ValueError` if none."""
    bits = reading_options().bits
    if dtype.kind == "u" and dtype.itemsize == 2 and (high > 255 or bits):
        return _scale_of_depth(bit_depth(high, name), high)
    if bits and dtype.kind in "iu" and dtype.itemsize > 1 and low >= 0:
        return _scale_of_depth(bits, high)
    if not -0.1 <= low <= high <= 256:
        advice = ", or a bit depth in --bits" if dtype.kind in "iu" and low >= 0 else ""
        raise ValueError(f"values from {low:g} to {high:g}. Expected 0..1 or 0..255{advice}")
    return 255.0 if high < 1.5 else 1.0


def _scale_of_depth(bits: int, peak: float) -> float:
    if peak >= 2**bits:
        raise ValueError(f"values up to {peak:.0f}, too many for {bits} bits. Give --bits")
    return 255 / (2**bits - 1)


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
            if image.format == "TIFF" and getattr(image, "is_animated", False):
                warn_once(f"{label} has several pages: only the first is read")
            yield image
    except Image.DecompressionBombError:
        FRAME_LIMIT.check(FRAME_LIMIT.most + 1, label, at_least=True)
    except Image.UnidentifiedImageError as error:
        raise UserError(
            describe_wrong_type(file) or f"{label} is not an image in a known format."
        ) from error
    except (OSError, SyntaxError, ValueError, EOFError, IndexError, struct.error) as error:
        raise UserError(f"cannot read {label}: {reason(error)}.") from error


def _deep_pixels(file: Path | BinaryIO, image: Image.Image) -> np.ndarray | None:
    """The uint16 (height, width, channels) values of an undecoded 16-bit image, or else None."""
    if image.mode.startswith("I"):
        levels = np.asarray(image)[..., None]
        return levels.astype(np.uint16) if 0 <= levels.min() <= levels.max() < 2**16 else None
    tiles = getattr(image, "tile", [])[:1]  # each names the raw mode of the stored pixels
    is_deep = image.format in ("PNG", "TIFF") and re.search(r";16[BLN]", str(tiles))
    if not is_deep or image.mode not in ("RGB", "RGBA") or reading_options().legacy:
        return None
    import cv2  # Pillow keeps only the high byte of 16-bit colour

    if not isinstance(file, Path):
        file.seek(0)
    content = file.read_bytes() if isinstance(file, Path) else file.read()
    bgr = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    fits = bgr is not None and bgr.shape == (image.height, image.width, len(image.mode))
    return bgr[..., [2, 1, 0, 3][: len(image.mode)]] if bgr is not None and fits else None


def shared_bit_depth(files: Sequence[Path]) -> int | None:
    """The bit depth of a video's frames, from a few of them. None if they are not 16-bit files."""
    peaks = []
    for file in files[:: max(1, len(files) // 8)]:
        # A bad frame is reported when it is read.
        with suppress_bad_input(UserError), open_image(file) as image:
            deep = _deep_pixels(file, image)
            if deep is None:
                return None
            peaks.append(deep[..., :3].max())
    return bit_depth(max(peaks), str(files[0])) if peaks else None


def _as_8_bit(
    file: Path | BinaryIO, image: Image.Image, name: str, bits: int | None
) -> Image.Image:
    """Scale a 16-bit, 32-bit or float image, which Pillow's `convert` would clip to 255."""
    deep, options = _deep_pixels(file, image), reading_options()
    if deep is None:
        if image.mode not in ("I", "F"):
            return image
        levels = to_uint8(np.asarray(image))[..., None]
    elif image.mode == "I" and deep.max() < 256 and not bits:
        levels = to_uint8(deep)
    else:
        peak = deep[..., :3].max()
        bits = options.bits or bits or bit_depth(peak, name)
        scale = [_scale_of_depth(bits, peak)] * 3
        scale.append(255 / max(2**bits - 1, deep[..., -1].max()))  # alpha may use all 16 bits
        levels = np.rint(deep * scale[: deep.shape[2]]).astype(np.uint8)
    converted = Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)
    converted.info = {key: x for key, x in image.info.items() if key != "transparency"}
    if image.format != "TIFF":  # Pillow and OpenCV turn a TIFF as they decode it
        orientation = ExifTags.Base.Orientation
        converted.getexif()[orientation] = image.getexif().get(orientation, 1)
    return converted


@lru_cache(16)
def _srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """The conversion from an ICC profile to sRGB, or None if it changes nothing or is invalid."""
    try:
        transform = ImageCms.buildTransform(
            ImageCms.ImageCmsProfile(BytesIO(profile)), ImageCms.createProfile("sRGB"), mode, "RGB"
        )
    except (OSError, ImageCms.PyCMSError):
        return None
    probe = Image.frombytes(mode, (256, 1), np.random.default_rng(0).bytes(256 * len(mode)))
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 2 else None


class Picture(NamedTuple):
    """An 8-bit image, with what its file declares about the pixels."""

    pixels: np.ndarray
    """The colours, (height, width, 1 or 3)."""
    alpha: np.ndarray | None = None
    """The opacity, (height, width), if any pixel is not opaque."""
    profile: bytes | None = None
    """The ICC profile of the colours, if it was kept instead of being applied."""

    def over(self, grey: int) -> np.ndarray:
        """The colours, composited over a grey level."""
        if self.alpha is None:
            return self.pixels
        image = to_image(self.pixels).convert("RGBA")
        image.putalpha(Image.fromarray(self.alpha))
        ground = Image.new("RGBA", image.size, (grey,) * 3)
        return _to_array(Image.alpha_composite(ground, image), self.pixels.shape[2])


def read_picture(
    file: Path | BinaryIO,
    name: str | None = None,
    upright: bool = True,
    keep_profile: bool = False,
    bits: int | None = None,
    as_stored: bool = False,
) -> Picture:
    """Read an image as sRGB or, with `keep_profile`, in the RGB colours that it is stored in.

    With `upright`, its EXIF orientation is applied. `bits` is the depth of a 16-bit image's values.
    `as_stored` ignores the colour profile, as a mask needs, whose values are not colours.
    """
    with open_image(file, name) as stored:
        image = _as_8_bit(file, stored, name or str(file), bits)
        profile = None if as_stored or reading_options().legacy else image.info.get("icc_profile")
        image = ImageOps.exif_transpose(image) if upright else image
        grey, alpha = image.mode in ("1", "L", "LA"), None
        if image.has_transparency_data:
            image = image.convert("RGBA")
            alpha = np.asarray(image.getchannel("A"))
            alpha = None if alpha.min() == 255 else alpha
        mode = "L" if grey else "CMYK" if image.mode == "CMYK" else "RGB"
        if profile and not (keep_profile and mode == "RGB"):
            transform, profile = _srgb_transform(profile, mode), None
            image = transform.apply(image.convert(mode)) if transform else image
        return Picture(_to_array(image, 1 if grey else 3), alpha, profile)


def read_image(
    file: Path | BinaryIO,
    name: str | None = None,
    upright: bool = True,
    over: int | None = None,
    as_stored: bool = False,
) -> np.ndarray:
    """Read an image as sRGB, with one channel if it is greyscale and otherwise three.

    With `upright`, its EXIF orientation is applied. The alpha channel is dropped, unless `over`
    gives a grey level to composite the image over. `name` replaces the path in messages.
    `as_stored` ignores the colour profile.
    """
    picture = read_picture(file, name, upright, as_stored=as_stored)
    return picture.pixels if over is None else picture.over(over)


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
