"""A reader for NeRF-style `transforms.json` files: poses for scene models, cameras for matching."""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common.errors import UserError, reason
from common.files import list_folder, suppress_bad_input
from common.flags import reading_options
from common.logging import warn_once
from common.safe_load import read_json
from data.cameras import Camera, View
from data.conventions import TRANSPOSED, convention_problem, is_transposed
from data.images import open_image
from data.splits import canonical_split, split_word

_TRANSFORMS_NAME = re.compile(r"transforms(?:_([a-z]+))?\.json", re.IGNORECASE)
_SUFFIXES = ("", ".png", ".jpg", ".jpeg", ".PNG", ".JPG")  # NeRF's Blender scenes omit the suffix


class PosedFrame(NamedTuple):
    """The path of an image, and its camera's pose."""

    path: Path | None
    to_world: np.ndarray
    """Camera-to-world matrix, (3, 4). The columns are right, up, backward and the position."""
    split: str = ""
    """The split that the frame belongs to, or an empty string if none is declared."""
    context_path: Path | None = None
    """The path of a separate context image, such as a sketch, if there is one."""
    is_portrait: bool | None = None
    """Whether the image that the pose belongs to is higher than wide, if the scene says."""
    turns: int = 0
    """Number of anticlockwise quarter turns that the stored image needs to fit `to_world`."""


def stack_poses(frames: list[PosedFrame]) -> np.ndarray:
    """Stack the camera-to-world matrices of `frames` to (frames, 3, 4)."""
    return np.stack([frame.to_world for frame in frames])


def transforms_files(folder: Path) -> list[Path]:
    """A scene's `transforms.json`, or else its per-split files such as `transforms_train.json`."""
    if (folder / "transforms.json").is_file():
        return [folder / "transforms.json"]
    entries = list_folder(folder) if folder.is_dir() else []
    named = [(_TRANSFORMS_NAME.fullmatch(file.name), file) for file in entries]
    splits = {file: canonical_split((name[1] or "").lower()) for name, file in named if name}
    unsplit = [file for file, split in splits.items() if not split]
    if unsplit:
        return unsplit[:1]
    return [
        file for wanted in ("train", "val", "test") for file in splits if splits[file] == wanted
    ]


def nerf_scene_folder(path: Path) -> Path:
    """The scene's folder if `path` is one of a scene's transforms files, and otherwise `path`."""
    if _TRANSFORMS_NAME.fullmatch(path.name) and path in transforms_files(path.parent):
        return path.parent
    return path


def is_transforms(path: Path) -> bool:
    """Whether a JSON file has `frames`, as a `transforms.json` does."""
    return "frames" in read_json(path)


def _frame_path(file: Path, stored: Any) -> Path | None:
    """Resolve an image path that is relative to the JSON `file`, and may lack its suffix."""
    if not (isinstance(stored, str) and stored.strip()):
        return None
    path = file.parent / stored.replace("\\", "/")
    candidates = (Path(f"{path}{suffix}") for suffix in _SUFFIXES)
    return next((candidate for candidate in candidates if candidate.is_file()), path)


def _parse_pose(stored: Any) -> np.ndarray | None:
    """A stored matrix as a (3, 4) pose with unit axes, or None if it is not a valid pose."""
    try:
        matrix = np.array(stored, float).reshape(-1, 4)
    except (TypeError, ValueError, OverflowError):
        return None
    if len(matrix) not in (3, 4) or not np.isfinite(matrix).all():
        return None
    # The matrix may include a scale, so normalise its axes before testing for orthogonality.
    axes = matrix[:3, :3] / np.maximum(np.linalg.norm(matrix[:3, :3], axis=0), 1e-12)
    return np.c_[axes, matrix[:3, 3]] if np.allclose(axes.T @ axes, np.eye(3), atol=0.05) else None


def read_frames(file: Path, need_pictures: bool = True) -> list[PosedFrame]:
    """Read the frames of a transforms file or a camera path, in their stored order.

    A frame's split comes from a list such as `train_filenames`, or else from the file's name.
    """
    content = read_json(file)
    frames = content.get("frames", content.get("camera_path"))
    if not (isinstance(frames, list) and frames and all(isinstance(f, dict) for f in frames)):
        raise UserError(f"{file} should have a list of frames, each with a transform_matrix.")
    splits = {
        _frame_path(file, name): match[1]
        for key, names in content.items()
        if (match := re.fullmatch(r"(train|val|test)_filenames", key)) and isinstance(names, list)
        for name in names
    }
    result = []
    for number, frame in enumerate(frames):
        path = _frame_path(file, frame.get("file_path"))
        if path is None and need_pictures:
            raise UserError(f"{file}: frame {number} has no file_path.")
        stored = frame.get("transform_matrix", frame.get("camera_to_world"))
        if is_transposed(stored) and not reading_options().legacy:
            raise UserError(f"{file}: the transform_matrix of frame {number} {TRANSPOSED}.")
        matrix = _parse_pose(stored)
        if matrix is None:
            raise UserError(
                f"{file}: the transform_matrix of frame {number} should be 4x4 or 3x4, with "
                "finite numbers, and a rotation in its first three columns."
            )
        split = splits.get(path) or canonical_split(split_word(file.stem))
        context = _frame_path(file, frame.get("context_path"))
        width, height = (frame.get(key, content.get(key)) for key in "wh")
        has_size = isinstance(width, int | float) and isinstance(height, int | float)
        result.append(
            PosedFrame(path, matrix, split, context, height > width if has_size else None)
        )
    problem = convention_problem(stack_poses(result))
    if problem:
        warn_once(f"{file}: {problem}")
    return result


def _camera(lens: Mapping[str, Any], image: Path) -> Camera:
    """A frame's intrinsics, from the keys of Nerfstudio, Instant NGP or NeRF."""
    if "w" in lens and "h" in lens:
        width, height = int(lens["w"]), int(lens["h"])
    else:
        with open_image(image) as opened:
            width, height = opened.size

    def focal(axis: str, side: int) -> float:
        angle = lens.get(f"camera_angle_{axis}")
        return float(lens.get(f"fl_{axis}") or (side / 2 / math.tan(angle / 2) if angle else 0))

    fx, fy = focal("x", width), focal("y", height)
    if not max(fx, fy) > 0 < min(width, height):
        raise ValueError("it has no fl_x or camera_angle_x, or its w or h is 0")
    model = str(lens.get("camera_model", "OPENCV")).upper()
    if model == "EQUIRECTANGULAR":
        raise ValueError("its images are panoramas")
    fisheye = "FISHEYE" in model or bool(lens.get("is_fisheye"))
    terms = "k1 k2 k3 k4" if fisheye else "k1 k2 p1 p2 k3 k4 k5 k6"
    distortion = tuple(float(lens.get(term, 0)) for term in terms.split())
    distortion = distortion if fisheye or any(distortion) else ()
    # As in COLMAP, the first pixel is centred on 0.5.
    cx, cy = float(lens.get("cx", width / 2)) - 0.5, float(lens.get("cy", height / 2)) - 0.5
    return Camera(width, height, fx or fy, fy or fx, cx, cy, distortion, fisheye)


def read_views(folder: Path) -> list[View]:
    """Read the photographs of a scene's transforms files with their cameras, sorted by name."""
    views = {}
    for file in transforms_files(folder):
        frames, content = read_frames(file), read_json(file)
        for frame, stored in zip(frames, content.get("frames", ()), strict=False):
            assert frame.path
            try:
                camera = _camera(content | stored, frame.path)
            except (TypeError, ValueError, OverflowError) as error:
                raise UserError(f"{file} gives no usable intrinsics: {reason(error)}.") from error
            rotation = (frame.to_world[:, :3] * (1, -1, -1)).T  # y down and z forward, as in OpenCV
            name = Path(os.path.relpath(frame.path, folder)).as_posix()
            views[name] = View(name, frame.path, camera, rotation, -rotation @ frame.to_world[:, 3])
    if not views:
        raise UserError(f"the transforms files of {folder} list no frames.")
    return [views[name] for name in sorted(views)]


def transforms_view(photograph: Path) -> View | None:
    """A photograph's view in the transforms files of a folder above it, if one lists it."""
    target = photograph.resolve()
    for folder in photograph.absolute().parents[:3]:
        with suppress_bad_input(UserError):  # an unrelated file, or one without intrinsics
            for view in read_views(folder):
                if view.path.resolve() == target:
                    return view
    return None
