"""Find an image's camera intrinsics: from a flag, from its scene, from EXIF, or by a guess."""

import math
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from common.errors import UserError
from common.logging import log
from data.cache import file_stamp
from data.cameras import Camera, View
from data.colmap import find_reconstructions, read_reconstruction, reconstructions_containing
from data.images import read_image
from data.pairs.sift import read_photograph
from data.transforms import transforms_view

_DEFAULT_FOCAL = 1.2  # focal length as a multiple of the longer side, as COLMAP assumes
_USUAL_FOCALS = 0.25, 3.0  # likewise: lenses of 9 to 108 mm on 35 mm film
_FULL_FRAME_DIAGONAL = math.hypot(36, 24)  # of 35 mm film, in millimetres
_MILLIMETRES = {2: 25.4, 3: 10.0, 4: 1.0, 5: 0.001}  # per EXIF resolution unit
# For each EXIF orientation: whether to swap x and y, then to mirror x, then to mirror y.
_ORIENTATIONS = {
    2: (0, 1, 0),
    3: (0, 1, 1),
    4: (0, 0, 1),
    5: (1, 0, 0),
    6: (1, 1, 0),
    7: (1, 1, 1),
    8: (1, 0, 1),
}


class CalibratedImage(NamedTuple):
    """A camera, the source of its intrinsics, and its image if there is one."""

    camera: Camera
    source: str
    pixels: np.ndarray | None = None


def camera_from_flag(
    numbers: Sequence[float], option: str, pixels: np.ndarray | None
) -> CalibratedImage:
    """Build a camera from the values of the flag `option`: `f`, `f cx cy` or `fx fy cx cy`."""
    height, width = (0, 0) if pixels is None else pixels.shape[:2]
    if len(numbers) == 1 and pixels is not None:
        numbers = (numbers[0], (width - 1) / 2, (height - 1) / 2)
    if len(numbers) == 3:
        numbers = (numbers[0], *numbers)
    if len(numbers) != 4 or not np.isfinite(numbers).all() or min(numbers[:2]) <= 0:
        raise UserError(
            f"{option} takes fx fy cx cy, or f cx cy, or just f if images are given. The values "
            "are in pixels, and focal lengths must be above 0."
        )
    fx, fy, cx, cy = numbers
    if width and max(abs(cx / width - 0.5), abs(cy / height - 0.5)) > 0.15:
        log.warning(
            f"{option} puts the principal point of a {width}x{height} image at ({cx:g}, {cy:g}). "
            "Are the intrinsics for another size, or is the image rotated? Use --intrinsics2 if "
            "the second image has its own."
        )
    return CalibratedImage(Camera(width, height, fx, fy, cx, cy), "flag", pixels)


def calibrate_image(
    path: Path, numbers: Sequence[float], option: str, colmap: Path | None
) -> CalibratedImage:
    """Read an image, with intrinsics from the first of: `numbers`, its scene, EXIF, a guess."""
    if numbers:
        return camera_from_flag(numbers, option, read_image(path))
    view, source = _find_colmap_view(path, colmap), "COLMAP"
    if view is None:
        view, source = transforms_view(path), "transforms.json"
    if view:
        stored, camera = read_photograph(view)
        pixels = read_image(path)
        if not np.array_equal(stored, pixels):
            camera = camera.turned(*orientation_of(path))  # COLMAP ignores the EXIF orientation
        return CalibratedImage(camera, source, pixels)
    pixels = read_image(path)
    focal = _exif_focal(path)
    if focal:
        return camera_from_flag([focal], option, pixels)._replace(source="EXIF")
    return _guess_camera(pixels, option, f"{path} has no focal length in its EXIF", " or --colmap")


def calibrate_array(pixels: np.ndarray, numbers: Sequence[float], option: str) -> CalibratedImage:
    """Give an image in memory the intrinsics in `numbers`, or else guessed ones."""
    if numbers:
        return camera_from_flag(numbers, option, pixels)
    return _guess_camera(pixels, option, "an array has no focal length")


def _guess_camera(pixels: np.ndarray, option: str, why: str, other: str = "") -> CalibratedImage:
    focal = _DEFAULT_FOCAL * max(pixels.shape[:2])
    log.warning(
        f"{why}: guessing {focal:.0f} pixels, so the pose may be several degrees off. "
        f"Give --intrinsics{other} if you can."
    )
    return camera_from_flag([focal], option, pixels)._replace(source="guess")


def turn_pixels(path: Path, pixels: np.ndarray, size: np.ndarray, upright: bool) -> np.ndarray:
    """Map (n, 2) stored pixels of an image to upright ones, or back. `size` is the upright one."""
    swap, *mirror = orientation_of(path)
    order = slice(None, None, -1 if swap else 1)
    if upright:
        return np.where(mirror, size - 1 - pixels[:, order], pixels[:, order])
    return np.where(mirror, size - 1 - pixels, pixels)[:, order]


def orientation_of(path: Path) -> tuple[int, int, int]:
    """Whether an image is turned upright by swapping x and y, then mirroring x, and then y."""
    with Image.open(path) as image:
        return _ORIENTATIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1), (0, 0, 0))


def _stamps(model: Path) -> tuple[str, ...]:
    return tuple(map(file_stamp, [*model.glob("cameras.*"), *model.glob("images.*")]))


@lru_cache(8)
def _views_of(model: Path, stamps: tuple[str, ...]) -> list[View]:
    """Read a reconstruction once for all of its images. `stamps` change when its files do."""
    return read_reconstruction(model)


def _find_colmap_view(path: Path, colmap: Path | None) -> View | None:
    """Look the image up in the reconstruction `colmap`, or else in the one that contains it."""
    models = find_reconstructions(colmap) if colmap else reconstructions_containing(path)
    if not models:
        if colmap:
            raise UserError(f"--colmap {colmap} has no cameras.txt or cameras.bin, nor in sparse/.")
        return None
    views = [view for model in models for view in _views_of(model, _stamps(model))]
    folder, full_path = models[0], path.absolute().as_posix()
    matching = [view for view in views if full_path.endswith(f"/{view.name}")]
    if not matching and colmap:  # it may be a copy, or another image from the same camera
        candidates = [view for view in views if Path(view.name).stem == path.stem] or views
        if len({view.camera for view in candidates}) > 1:
            raise UserError(f"{folder} has several cameras, and no unique image named {path.name}.")
        matching = candidates
    if not matching:
        return None
    view = max(matching, key=lambda view: len(view.name))
    return View(view.name, path, view.camera, view.rotation, view.translation)


def _exif_focal(path: Path) -> float | None:
    """Return the EXIF focal length in pixels, for an image that may be resized but not cropped."""
    with Image.open(path) as image:
        tags, size = image.getexif().get_ifd(ExifTags.IFD.Exif), image.size

    def number(tag: int) -> float:
        try:
            value = float(tags.get(tag, 0))
        except (TypeError, ValueError, ZeroDivisionError):
            return 0.0
        return value if 0 < value < math.inf else 0.0

    tag = ExifTags.Base
    original = number(tag.ExifImageWidth), number(tag.ExifImageHeight)
    focal = number(tag.FocalLengthIn35mmFilm) / _FULL_FRAME_DIAGONAL * math.hypot(*size)
    if not focal:  # convert the focal length from millimetres with the sensor's pixel density
        unit = _MILLIMETRES.get(int(number(tag.FocalPlaneResolutionUnit)), 25.4)
        original_focal = number(tag.FocalLength) * number(tag.FocalPlaneXResolution) / unit
        focal = original_focal * max(size) / (max(original) or max(size))

    is_cropped = all(original) and abs(min(original) / max(original) - min(size) / max(size)) > 0.02
    doubt = ""
    if focal and not _USUAL_FOCALS[0] < focal / max(size) < _USUAL_FOCALS[1]:
        angle = math.degrees(2 * math.atan(max(size) / 2 / focal))
        doubt = f"is an unusual field of view of {angle:.0f} degrees. Resizing can spoil these tags"
    elif focal and is_cropped:
        doubt = f"assumes the whole {original[0]:.0f}x{original[1]:.0f} frame, but it is cropped"
    if doubt:
        log.warning(
            f"the EXIF of {path} gives a focal length of {focal:.0f} pixels, which {doubt}. "
            "Give --intrinsics if you can."
        )
    return focal or None
