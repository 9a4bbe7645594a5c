"""NeRF-style `transforms.json` files: pictures, each with a matrix from camera to world."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common.errors import UserError
from common.files import list_folder
from common.text_files import read_json
from data.splits import split_word, usual_name

_FILE = re.compile(r"transforms(?:_([a-z]+))?\.json", re.IGNORECASE)
_SUFFIXES = ("", ".png", ".jpg", ".jpeg", ".PNG", ".JPG")  # Blender's sets leave it off


class Frame(NamedTuple):
    """A picture and its pose."""

    path: Path | None
    to_world: np.ndarray
    """(3, 4). The columns are right, up, backward and the position."""
    split: str = ""
    context_path: Path | None = None


def transforms_files(folder: Path) -> list[Path]:
    """A scene's `transforms.json`, else its `transforms_train.json` and the like."""
    if (folder / "transforms.json").is_file():
        return [folder / "transforms.json"]
    entries = list_folder(folder) if folder.is_dir() else []
    named = [(_FILE.fullmatch(file.name), file) for file in entries]
    splits = {file: usual_name((name[1] or "").lower()) for name, file in named if name}
    if whole := [file for file, split in splits.items() if not split]:
        return whole[:1]
    return [
        file for wanted in ("train", "val", "test") for file in splits if splits[file] == wanted
    ]


def scene_folder(path: Path) -> Path:
    """The scene that `path` is one of the files of; else `path`."""
    return (
        path.parent
        if _FILE.fullmatch(path.name) and path in transforms_files(path.parent)
        else path
    )


def poses_of(frames: list[Frame]) -> np.ndarray:
    """(frames, 3, 4)."""
    return np.stack([frame.to_world for frame in frames])


def is_transforms(path: Path) -> bool:
    """Whether a JSON file has poses of this form."""
    return "frames" in read_json(path)


def read_frames(file: Path, need_pictures: bool = True) -> list[Frame]:
    """The frames in their stored order. A split is named by the file, or by its lists of names."""
    content = read_json(file)
    frames = content.get("frames", content.get("camera_path"))
    if not (isinstance(frames, list) and frames and all(isinstance(f, dict) for f in frames)):
        raise UserError(f"{file} should have a list of frames, each with a transform_matrix.")
    splits = {
        _path(file, name): match[1]
        for key, names in content.items()
        if (match := re.fullmatch(r"(train|val|test)_filenames", key)) and isinstance(names, list)
        for name in names
    }
    result = []
    for number, frame in enumerate(frames):
        path = _path(file, frame.get("file_path"))
        if path is None and need_pictures:
            raise UserError(f"{file}: frame {number} has no file_path.")
        matrix = _matrix(frame.get("transform_matrix", frame.get("camera_to_world")))
        if matrix is None:
            raise UserError(
                f"{file}: the transform_matrix of frame {number} should be 4x4 or 3x4, with "
                "finite numbers, and a rotation in its first three columns."
            )
        split = splits.get(path) or usual_name(split_word(file.stem))
        result.append(Frame(path, matrix, split, _path(file, frame.get("context_path"))))
    return result


def _path(file: Path, stored: Any) -> Path | None:
    if not (isinstance(stored, str) and stored.strip()):
        return None
    path = file.parent / stored.replace("\\", "/")
    return next((p for end in _SUFFIXES if (p := Path(f"{path}{end}")).is_file()), path)


def _matrix(stored: Any) -> np.ndarray | None:
    try:
        matrix = np.array(stored, float).reshape(-1, 4)
    except (TypeError, ValueError, OverflowError):
        return None
    if len(matrix) not in (3, 4) or not np.isfinite(matrix).all():
        return None
    axes = matrix[:3, :3] / np.maximum(np.linalg.norm(matrix[:3, :3], axis=0), 1e-12)  # may scale
    return np.c_[axes, matrix[:3, 3]] if np.allclose(axes.T @ axes, np.eye(3), atol=0.05) else None
