"""A reader for COLMAP reconstructions, text or binary: see colmap.github.io/format.html."""

import re
import struct
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from common.errors import UserError, reason
from common.file_checks import RECORD_LIMIT, check_file_type
from common.files import list_folder, raise_if_fatal
from common.flags import reading_options
from common.logging import counted, warn_once
from common.safe_load import text_lines
from data.cameras import Camera, View

# COLMAP's camera models by ID: the name, and the parameters under OpenCV's names (k1 to k4 for a
# fisheye).
_MODELS = {
    0: ("SIMPLE_PINHOLE", "f cx cy"),
    1: ("PINHOLE", "fx fy cx cy"),
    2: ("SIMPLE_RADIAL", "f cx cy k1"),
    3: ("RADIAL", "f cx cy k1 k2"),
    4: ("OPENCV", "fx fy cx cy k1 k2 p1 p2"),
    5: ("OPENCV_FISHEYE", "fx fy cx cy k1 k2 k3 k4"),
    6: ("FULL_OPENCV", "fx fy cx cy k1 k2 p1 p2 k3 k4 k5 k6"),
    8: ("SIMPLE_RADIAL_FISHEYE", "f cx cy k1"),
    9: ("RADIAL_FISHEYE", "f cx cy k1 k2"),
    14: ("SIMPLE_FISHEYE", "f cx cy"),
    15: ("FISHEYE", "fx fy cx cy"),
}
_PARAMETERS = {name: parameters.split() for name, parameters in _MODELS.values()}
_SUBFOLDERS = ("sparse/0", "sparse", "dense/sparse", "colmap/sparse/0", "colmap/sparse", ".")
_MAX_NAME_LENGTH = 4096
_POINT = np.dtype([("xy", "<f8", 2), ("point", "<i8")])


class _Image(NamedTuple):
    """One record of `images.txt` or `images.bin`."""

    name: str
    camera: int
    pose: Sequence[float]  # qw qx qy qz tx ty tz
    points: np.ndarray


def _make_camera(model: str, width: int, height: int, parameters: Sequence[float]) -> Camera:
    """Convert a COLMAP camera to OpenCV's conventions. Raises `ValueError` if it is invalid."""
    if model not in _PARAMETERS:
        raise ValueError(
            f"the camera model {model} is not one of {', '.join(_PARAMETERS)}. "
            "`colmap image_undistorter` converts a reconstruction"
        )
    names = _PARAMETERS[model]
    if len(parameters) != len(names):
        raise ValueError(f"{model} takes {len(names)} parameters, but has {len(parameters)}")
    given = dict(zip(names, parameters, strict=True))
    fx, fy = (given["f" if "f" in given else name] for name in ("fx", "fy"))
    if not (np.isfinite(parameters).all() and min(fx, fy, width, height) > 0):
        raise ValueError(
            "a camera's size and focal length must be above 0, and its parameters finite"
        )
    fisheye = "FISHEYE" in model
    terms = _PARAMETERS["OPENCV_FISHEYE" if fisheye else "FULL_OPENCV"][4:]
    distortion = tuple(given.get(name, 0.0) for name in terms)
    distortion = distortion if fisheye or any(distortion) else ()
    cx, cy = given["cx"] - 0.5, given["cy"] - 0.5  # COLMAP's first pixel is centred on 0.5
    return Camera(width, height, fx, fy, cx, cy, distortion, fisheye)


def _quaternion_to_matrix(quaternion: np.ndarray) -> np.ndarray:
    w, *axis = quaternion / np.linalg.norm(quaternion)
    cross = np.cross(np.eye(3), axis)
    return np.eye(3) + 2 * w * cross + 2 * cross @ cross


def _bad_line(path: Path, number: int, expected: str, error: ValueError) -> UserError:
    return UserError(f"{path}, line {number}: {reason(error)}. A line is {expected}.")


def _point_ids(line: str) -> np.ndarray | None:
    """The 3D point IDs in a line of (x, y, ID) triples, or None for any other line."""
    try:
        numbers = np.array(line.split(), float).reshape(-1, 3)[:, 2]
        return np.where(np.abs(numbers) < 2**62, numbers, -1).astype(int)
    except ValueError:
        return None


def _text_cameras(path: Path) -> Iterator[tuple[int, Camera]]:
    for number, line in text_lines(path):
        try:
            if line:
                camera, model, width, height, *rest = line.split()
                yield int(camera), _make_camera(model, int(width), int(height), [*map(float, rest)])
        except ValueError as error:
            raise _bad_line(path, number, "ID MODEL WIDTH HEIGHT PARAMETERS", error) from error


def _text_images(path: Path) -> Iterator[_Image]:
    """Parse `images.txt`. After each image comes a line of points, possibly empty or missing."""
    image = None
    for number, line in text_lines(path):
        try:
            points = _point_ids(line) if image and line else None
            if image and points is not None:
                yield image._replace(points=points)
                image = None
            elif line:
                if image:
                    yield image
                _, qw, qx, qy, qz, tx, ty, tz, camera, name = line.split(maxsplit=9)
                pose = [*map(float, (qw, qx, qy, qz, tx, ty, tz))]
                image = _Image(name, int(camera), pose, np.empty(0, int))
        except ValueError as error:
            raise _bad_line(path, number, "ID QW QX QY QZ TX TY TZ CAMERA NAME", error) from error
    if image:
        yield image


def _warn_if_short(path: Path, count: int, noun: str) -> None:
    """Warn if a text file has fewer records than its header says. They may have been taken out."""
    header = (line for _, line in text_lines(path, comments=True))
    comments = "\n".join(takewhile(lambda line: line[:1] in "#", header))
    declared = re.search(rf"(?i)number\s+of\s+{noun}s\s*:\s*(\d{{1,18}})", comments)
    if declared and int(declared[1]) > count:
        warn_once(
            f"{path} has {counted(count, noun)}, but its header says {int(declared[1]):,}. It may "
            "be cut short: copy or export it again. If you took some out, correct the header."
        )


def _unpack(file: BinaryIO, layout: str) -> tuple[Any, ...]:
    return struct.unpack(layout, file.read(struct.calcsize(layout)))


def _binary_camera(file: BinaryIO) -> tuple[int, Camera]:
    camera_id, model_id, width, height = _unpack(file, "<IiQQ")
    model, names = _MODELS.get(model_id, (f"number {model_id}", ""))
    return camera_id, _make_camera(model, width, height, _unpack(file, f"<{len(names.split())}d"))


def _binary_image(file: BinaryIO) -> _Image:
    _, *pose, camera = _unpack(file, "<I7dI")
    characters = islice(iter(lambda: _unpack(file, "c")[0], b"\0"), _MAX_NAME_LENGTH)
    name = b"".join(characters).decode(errors="surrogateescape")
    size = _unpack(file, "<Q")[0] * _POINT.itemsize
    if size > RECORD_LIMIT.most:
        raise OverflowError
    (points,) = _unpack(file, f"{size}s")
    return _Image(name, camera, pose, np.frombuffer(points, _POINT)["point"])


def _read_binary(path: Path, read_record: Any) -> list[Any]:
    """Read a binary file that holds a record count followed by the records."""
    check_file_type(path)
    try:
        with path.open("rb") as file:
            return [read_record(file) for _ in range(*_unpack(file, "<Q"))]
    except (struct.error, OverflowError) as error:
        raise UserError(f"{path} is cut short, or is not a COLMAP file.") from error
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {reason(error)}.") from error


def _is_model(folder: Path) -> bool:
    return (folder / "cameras.bin").is_file() or (folder / "cameras.txt").is_file()


def _count_images(model: Path) -> int:
    """The number of images that a model has registered, or 0 if it cannot be read."""
    try:
        if not (model / "cameras.bin").is_file():
            return sum(1 for _ in _text_images(model / "images.txt"))
        with (model / "images.bin").open("rb") as file:
            return int(_unpack(file, "<Q")[0])
    except (UserError, OSError, struct.error) as error:
        raise_if_fatal(error)
        return 0


def find_reconstructions(folder: Path) -> list[Path]:
    """The folders of a scene that hold `cameras.bin` or `cameras.txt`, the largest model first.

    COLMAP writes `sparse/0`, `sparse/1` and so on when it cannot join all images into one model.
    """
    candidates = [folder / subfolder for subfolder in _SUBFOLDERS]
    if folder.name == "sparse":  # the user named `sparse` itself, whose first model is in `0`
        candidates.append(folder / "0")
    for candidate in candidates:
        models = [candidate]
        is_numbered = candidate != folder and candidate.name == "0" and candidate.parent.is_dir()
        if is_numbered and not reading_options().legacy:
            models = [path for path in list_folder(candidate.parent) if path.name.isdigit()]
        models = [*filter(_is_model, models)]
        if models:
            return sorted(models, key=_count_images, reverse=True) if models[1:] else models
    return []


def find_reconstruction(folder: Path) -> Path | None:
    """The folder of a scene's largest model, or None. A warning names any other models."""
    models = find_reconstructions(folder)
    if len(models) > 1:
        used, *others = (f"{x} ({counted(_count_images(x), 'image')})" for x in models)
        warn_once(
            f"COLMAP made several models of one scene. The largest is used, {used}, and not "
            f"{', '.join(others)}. To use another, give its folder."
        )
    return models[0] if models else None


def image_folder(reconstruction: Path) -> Path:
    """The `images` folder nearest to a reconstruction, or else the folder that holds `sparse`."""
    ancestors = [reconstruction, *reconstruction.parents[:3]]
    top = next((p.parent for p in ancestors if p.name == "sparse"), reconstruction)
    top = top.parent if top.name == "colmap" else top
    candidates = [p for p in ancestors if p.is_relative_to(top)] + [reconstruction.parent]
    return next((p / "images" for p in candidates if (p / "images").is_dir()), top)


def scene_folder(reconstruction: Path) -> Path:
    """A reconstruction's scene folder. An undistorted copy in `dense` is the same scene."""
    images = image_folder(reconstruction)
    scene = images.parent if images.name == "images" else images
    return scene.parent if scene.name == "dense" else scene


def reconstructions_containing(photograph: Path) -> list[Path]:
    """The models whose image folder contains `photograph`, the largest first."""
    photograph = photograph.absolute()
    found = filter(None, map(find_reconstructions, photograph.parents[:4]))
    return next((models for models in found if image_folder(models[0]) in photograph.parents), [])


def reconstruction_containing(photograph: Path) -> Path | None:
    """The largest model whose image folder contains `photograph`, or None."""
    return next(iter(reconstructions_containing(photograph)), None)


def read_reconstruction(folder: Path) -> list[View]:
    """Read the registered images, sorted by name. `folder` comes from `find_reconstruction`."""
    suffix = ".bin" if (folder / "cameras.bin").is_file() else ".txt"
    cameras_file, images_file = (folder / f"{name}{suffix}" for name in ("cameras", "images"))
    if suffix == ".bin":
        cameras = dict(_read_binary(cameras_file, _binary_camera))
        images = _read_binary(images_file, _binary_image)
    else:
        cameras, images = dict(_text_cameras(cameras_file)), list(_text_images(images_file))
        _warn_if_short(cameras_file, len(cameras), "camera")
        _warn_if_short(images_file, len(images), "image")

    root, views = image_folder(folder), {}
    for name, camera, pose, points in images:
        if camera not in cameras:
            raise UserError(
                f"{images_file}: {name} has camera {camera}, which {cameras_file} lacks."
            )
        # Reject NaN, huge values and a zero quaternion.
        if not (np.less(np.abs(pose), 1e100).all() and max(map(abs, pose[:4])) > 1e-100):
            raise UserError(f"{images_file}: the pose of {name} is not valid: {list(pose)}.")
        name = name.replace("\\", "/")
        if name in views:
            raise UserError(f"{images_file} lists {name} twice.")
        rotation, seen = _quaternion_to_matrix(np.array(pose[:4])), np.unique(points[points >= 0])
        views[name] = View(name, root / name, cameras[camera], rotation, np.array(pose[4:]), seen)
    if not views:
        raise UserError(f"{images_file} lists no images.")
    return [views[name] for name in sorted(views)]
