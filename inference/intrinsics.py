"""A user's photograph with its camera: from a flag, COLMAP or EXIF, or else guessed."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from common.errors import UserError
from common.logging import log
from data.cameras import Camera, View
from data.colmap import find_reconstruction, read_reconstruction, reconstruction_around
from data.images import read_image
from data.pairs.sift import read_photograph

_GUESS = 1.2  # focal lengths to the longer side, as COLMAP assumes
_FULL_FRAME = math.hypot(36, 24)  # millimetres
_MILLIMETRES = {2: 25.4, 3: 10.0, 4: 1.0, 5: 0.001}  # in each of EXIF's units of resolution
# For each EXIF orientation: swap x and y, then mirror x, mirror y.
_TURNS = {
    2: (0, 1, 0),
    3: (0, 1, 1),
    4: (0, 0, 1),
    5: (1, 0, 0),
    6: (1, 1, 0),
    7: (1, 1, 1),
    8: (1, 0, 1),
}


class CalibratedImage(NamedTuple):
    """A camera, where it came from, and its picture if there is one."""

    camera: Camera
    source: str
    pixels: np.ndarray | None = None


def camera_from_flag(
    numbers: Sequence[float], option: str, pixels: np.ndarray | None
) -> CalibratedImage:
    """`f`, `f cx cy` or `fx fy cx cy`."""
    height, width = (0, 0) if pixels is None else pixels.shape[:2]
    if len(numbers) == 1 and pixels is not None:
        numbers = (numbers[0], (width - 1) / 2, (height - 1) / 2)
    numbers = (numbers[0], *numbers) if len(numbers) == 3 else numbers
    if len(numbers) != 4 or not np.isfinite(numbers).all() or min(numbers[:2]) <= 0:
        raise UserError(
            f"{option} takes fx fy cx cy, or f cx cy, or with photographs f alone: in pixels, "
            "with focal lengths above 0."
        )
    fx, fy, cx, cy = numbers
    if width and max(abs(cx / width - 0.5), abs(cy / height - 0.5)) > 0.15:
        log.warning(
            f"{option} puts the centre of a {width}x{height} picture at ({cx:g}, {cy:g}). Are they "
            "for another size, or is it turned? The second picture can have its own --intrinsics2."
        )
    return CalibratedImage(Camera(width, height, fx, fy, cx, cy), "flag", pixels)


def calibrate_image(
    path: Path, numbers: Sequence[float], option: str, colmap: Path | None
) -> CalibratedImage:
    """By the first source that knows the camera."""
    if numbers:
        return camera_from_flag(numbers, option, read_image(path))
    if view := _in_reconstruction(path, colmap):
        stored, camera = read_photograph(view)
        pixels = read_image(path)
        if not np.array_equal(stored, pixels):
            with Image.open(path) as image:  # COLMAP calibrates the pixels as they are stored
                camera = camera.turned(*_TURNS[image.getexif()[ExifTags.Base.Orientation]])
        return CalibratedImage(camera, "COLMAP", pixels)
    pixels = read_image(path)
    if focal := _exif_focal(path):
        return camera_from_flag([focal], option, pixels)._replace(source="EXIF")
    focal = _GUESS * max(pixels.shape[:2])
    log.warning(
        f"{path} has no focal length in its EXIF: guessing {focal:.0f} pixels, so the pose may be "
        "several degrees off. Give --intrinsics or --colmap if you can."
    )
    return camera_from_flag([focal], option, pixels)._replace(source="guess")


def _in_reconstruction(path: Path, colmap: Path | None) -> View | None:
    """In the one that is named, or else in one that the photograph lies in."""
    folder = find_reconstruction(colmap) if colmap else reconstruction_around(path)
    if folder is None:
        if colmap:
            raise UserError(f"--colmap {colmap} has no cameras.txt or cameras.bin, nor in sparse/.")
        return None
    views, whole = read_reconstruction(folder), path.absolute().as_posix()
    named = [view for view in views if whole.endswith(f"/{view.name}")]
    if not named and colmap:  # a copy, or a further photograph by the one camera
        alike = [view for view in views if Path(view.name).stem == path.stem] or views
        if len({view.camera for view in alike}) > 1:
            raise UserError(f"{folder} has several cameras, and no one image called {path.name}.")
        named = alike
    if not named:
        return None
    view = max(named, key=lambda view: len(view.name))
    return View(view.name, path, view.camera, view.rotation, view.translation)


def _exif_focal(path: Path) -> float | None:
    """In pixels of the picture as it is now, which may have been resized but not cropped."""
    with Image.open(path) as image:
        tags, size = image.getexif().get_ifd(ExifTags.IFD.Exif), image.size

    def number(tag: int) -> float:
        try:
            value = float(tags.get(tag, 0))
        except (TypeError, ValueError, ZeroDivisionError):
            return 0.0
        return value if 0 < value < math.inf else 0.0

    tag = ExifTags.Base
    if equivalent := number(tag.FocalLengthIn35mmFilm):
        return equivalent / _FULL_FRAME * math.hypot(*size)
    unit = _MILLIMETRES.get(int(number(tag.FocalPlaneResolutionUnit)), 25.4)
    taken = max(number(tag.ExifImageWidth), number(tag.ExifImageHeight)) or max(size)
    focal = number(tag.FocalLength) * number(tag.FocalPlaneXResolution) / unit * max(size) / taken
    return focal or None
