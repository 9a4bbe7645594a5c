"""COLMAP reconstructions, text and binary: colmap.github.io/format.html."""

import struct
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from common.errors import UserError, reason
from common.file_checks import RECORD_LIMIT, check_file_type
from common.safe_load import text_lines
from data.cameras import Camera, View

# By number: the name, and the parameters in OpenCV's terms. A fisheye has k1 to k4.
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
_PLACES = ("sparse/0", "sparse", "dense/sparse", "colmap/sparse/0", "colmap/sparse", ".")
_LONGEST_NAME = 4096
_POINT = np.dtype([("xy", "<f8", 2), ("point", "<i8")])


class _Image(NamedTuple):
    name: str
    camera: int
    pose: Sequence[float]  # qw qx qy qz tx ty tz
    points: np.ndarray


def find_reconstruction(folder: Path) -> Path | None:
    """Where a scene's folder keeps `cameras.bin` or `cameras.txt`, if it does."""
    # `sparse` itself may be named, with its first model in `0`.
    places = [folder / place for place in (*_PLACES, *["0"] * (folder.name == "sparse"))]
    return next(
        (p for p in places if any((p / f"cameras.{x}").is_file() for x in ("bin", "txt"))), None
    )


def reconstruction_around(photograph: Path) -> Path | None:
    """The reconstruction whose image folder a photograph lies in, if there is one."""
    photograph = photograph.absolute()
    found = filter(None, map(find_reconstruction, photograph.parents[:4]))
    return next((model for model in found if image_folder(model) in photograph.parents), None)


def image_folder(reconstruction: Path) -> Path:
    """The nearest `images` folder around a reconstruction; else the folder that holds `sparse`."""
    around = [reconstruction, *reconstruction.parents[:3]]
    top = next((p.parent for p in around if p.name == "sparse"), reconstruction)
    top = top.parent if top.name == "colmap" else top
    within = [p for p in around if p.is_relative_to(top)] + [reconstruction.parent]
    return next((p / "images" for p in within if (p / "images").is_dir()), top)


def scene_folder(reconstruction: Path) -> Path:
    """The folder that has the photographs. An undistorted copy in `dense` is the same scene."""
    images = image_folder(reconstruction)
    scene = images.parent if images.name == "images" else images
    return scene.parent if scene.name == "dense" else scene


def read_reconstruction(folder: Path) -> list[View]:
    """The registered photographs, by name. `folder` is what `find_reconstruction` gives."""
    suffix = ".bin" if (folder / "cameras.bin").is_file() else ".txt"
    cameras_file, images_file = (folder / f"{name}{suffix}" for name in ("cameras", "images"))
    if suffix == ".bin":
        cameras = dict(_from_binary(cameras_file, _binary_camera))
        images = _from_binary(images_file, _binary_image)
    else:
        cameras, images = dict(_text_cameras(cameras_file)), list(_text_images(images_file))

    root, views = image_folder(folder), {}
    for name, camera, pose, points in images:
        if camera not in cameras:
            raise UserError(
                f"{images_file}: {name} has camera {camera}, which {cameras_file} lacks."
            )
        if not (np.less(np.abs(pose), 1e100).all() and max(map(abs, pose[:4])) > 1e-100):
            raise UserError(f"{images_file}: the pose of {name} is not valid: {list(pose)}.")
        name = name.replace("\\", "/")
        if name in views:
            raise UserError(f"{images_file} lists {name} twice.")
        rotation, seen = _rotation(np.array(pose[:4])), np.unique(points[points >= 0])
        views[name] = View(name, root / name, cameras[camera], rotation, np.array(pose[4:]), seen)
    if not views:
        raise UserError(f"{images_file} lists no images.")
    return [views[name] for name in sorted(views)]


def _camera(model: str, width: int, height: int, parameters: Sequence[float]) -> Camera:
    if model not in _PARAMETERS:
        raise ValueError(
            f"the camera model {model} is not one of {', '.join(_PARAMETERS)}. "
            "`colmap image_undistorter` converts a reconstruction"
        )
    if len(parameters) != len(names := _PARAMETERS[model]):
        raise ValueError(f"{model} takes {len(names)} parameters, but has {len(parameters)}")
    given = dict(zip(names, parameters, strict=True))
    fx, fy = (given["f" if "f" in given else name] for name in ("fx", "fy"))
    if not (np.isfinite(parameters).all() and min(fx, fy, width, height) > 0):
        raise ValueError("a camera's size and focal length must be above 0, and all of it finite")
    fisheye = "FISHEYE" in model
    terms = _PARAMETERS["OPENCV_FISHEYE" if fisheye else "FULL_OPENCV"][4:]
    distortion = tuple(given.get(name, 0.0) for name in terms)
    distortion = distortion if fisheye or any(distortion) else ()
    cx, cy = given["cx"] - 0.5, given["cy"] - 0.5  # COLMAP's first pixel is centred on 0.5
    return Camera(width, height, fx, fy, cx, cy, distortion, fisheye)


def _rotation(quaternion: np.ndarray) -> np.ndarray:
    w, *axis = quaternion / np.linalg.norm(quaternion)
    cross = np.cross(np.eye(3), axis)
    return np.eye(3) + 2 * w * cross + 2 * cross @ cross


def _text_cameras(path: Path) -> Iterator[tuple[int, Camera]]:
    for number, line in text_lines(path):
        try:
            if line:
                camera, model, width, height, *parameters = line.split()
                yield (
                    int(camera),
                    _camera(model, int(width), int(height), [*map(float, parameters)]),
                )
        except ValueError as error:
            raise _bad_line(path, number, "ID MODEL WIDTH HEIGHT PARAMETERS", error) from error


def _text_images(path: Path) -> Iterator[_Image]:
    """Each image's line is followed by one of points, which may be empty, or have been dropped."""
    image = None
    for number, line in text_lines(path):
        try:
            if image and line and (points := _point_numbers(line)) is not None:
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


def _point_numbers(line: str) -> np.ndarray | None:
    try:
        numbers = np.array(line.split(), float).reshape(-1, 3)[:, 2]
        return np.where(np.abs(numbers) < 2**62, numbers, -1).astype(int)
    except ValueError:
        return None


def _bad_line(path: Path, number: int, expected: str, error: ValueError) -> UserError:
    return UserError(f"{path}, line {number}: {reason(error)}. A line is {expected}.")


def _from_binary(path: Path, read_record: Any) -> list[Any]:
    check_file_type(path)
    try:
        with path.open("rb") as file:
            return [read_record(file) for _ in range(*_unpack(file, "<Q"))]
    except (struct.error, MemoryError, OverflowError) as error:
        raise UserError(f"{path} is cut short, or is not a file of COLMAP's.") from error
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {reason(error)}.") from error


def _binary_camera(file: BinaryIO) -> tuple[int, Camera]:
    camera, number, width, height = _unpack(file, "<IiQQ")
    model, names = _MODELS.get(number, (f"number {number}", ""))
    return camera, _camera(model, width, height, _unpack(file, f"<{len(names.split())}d"))


def _binary_image(file: BinaryIO) -> _Image:
    _, *pose, camera = _unpack(file, "<I7dI")
    letters = islice(iter(lambda: _unpack(file, "c")[0], b"\0"), _LONGEST_NAME)
    name = b"".join(letters).decode(errors="surrogateescape")
    if (size := _unpack(file, "<Q")[0] * _POINT.itemsize) > RECORD_LIMIT.most:
        raise OverflowError
    (points,) = _unpack(file, f"{size}s")
    return _Image(name, camera, pose, np.frombuffer(points, _POINT)["point"])


def _unpack(file: BinaryIO, layout: str) -> tuple[Any, ...]:
    return struct.unpack(layout, file.read(struct.calcsize(layout)))
