"""Photographed scenes: NeRF-style `transforms.json` files and COLMAP reconstructions.

Both give each image a camera-to-world matrix. Images are resized once and cached.
"""

import json
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common.errors import UserError
from common.files import list_folder
from common.logging import counted, log
from common.safe_load import read_json
from common.sampling import keyed_seed
from data.cache import cache_root, file_stamp, load_or_build
from data.colmap import find_reconstruction, read_reconstruction
from data.files import OpenFiles, report_skipped
from data.images import crop_and_resize, read_image
from data.scenes.base import PosedScene, ReadConfig, SceneSource, WorldFrame, fit_world_frame
from data.splits import canonical_split, split_by_name, split_word

_TRANSFORMS_NAME = re.compile(r"transforms(?:_([a-z]+))?\.json", re.IGNORECASE)
_SUFFIXES = ("", ".png", ".jpg", ".jpeg", ".PNG", ".JPG")  # NeRF's Blender scenes omit the suffix
_MAX_OPEN_SCENES = 200  # scenes whose cached images stay memory-mapped


class PosedFrame(NamedTuple):
    """The path of an image, and its camera's pose."""

    path: Path | None
    to_world: np.ndarray
    """Camera-to-world matrix, (3, 4). The columns are right, up, backward and the position."""
    split: str = ""
    """The split that the frame belongs to, or an empty string if none is declared."""
    context_path: Path | None = None
    """The path of a separate context image, such as a sketch, if there is one."""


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
        matrix = _parse_pose(frame.get("transform_matrix", frame.get("camera_to_world")))
        if matrix is None:
            raise UserError(
                f"{file}: the transform_matrix of frame {number} should be 4x4 or 3x4, with "
                "finite numbers, and a rotation in its first three columns."
            )
        split = splits.get(path) or canonical_split(split_word(file.stem))
        result.append(PosedFrame(path, matrix, split, _frame_path(file, frame.get("context_path"))))
    return result


def read_posed_frames(path: Path) -> list[PosedFrame]:
    """Read the frames of a NeRF or COLMAP scene's folder, or of one JSON file."""
    files = [path] if path.is_file() else transforms_files(path)
    if files:
        frames = [frame for file in files for frame in read_frames(file)]
        train, val = split_by_name(frames)
        return train + val if train else [frame._replace(split="") for frame in frames]
    reconstruction = find_reconstruction(path)
    if reconstruction is None:
        raise UserError(f"{path} has no transforms.json and no COLMAP reconstruction.")
    return [  # COLMAP's cameras have y down and z forward
        PosedFrame(view.path, np.c_[view.rotation.T * (1, -1, -1), view.centre])
        for view in read_reconstruction(reconstruction)
    ]


def world_frame_at(path: Path) -> WorldFrame:
    """Fit a scene's world frame, which is the same whichever of its splits' files is named."""
    return fit_world_frame(stack_poses(read_posed_frames(nerf_scene_folder(path))))


def _read_view(size: tuple[int, int], files: list[Path]) -> np.ndarray | str:
    """Read and resize the images of one view, or return the error message."""
    try:  # poses refer to the pixels as stored, so the EXIF orientation is ignored
        return np.stack(
            [crop_and_resize(read_image(f, upright=False, over=255), size, 3) for f in files]
        )
    except UserError as error:
        return str(error)


def _load_resized(
    files: list[list[Path]], size: tuple[int, int]
) -> tuple[np.ndarray, dict[str, str]]:
    """Load resized images from the cache, where `files` has a row of paths for each view.

    Returns the pixels, (readable views, files per view, height, width, 3), and an error message for
    each unreadable view, keyed by its index as a string.
    """
    key = keyed_seed(*size, *(file_stamp(file) for row in files for file in row))
    entry = cache_root() / "photographs" / f"{key:016x}"

    def build(staged: Path) -> None:
        with ThreadPoolExecutor(4) as pool:
            rows = [*pool.map(partial(_read_view, size), files)]
        problems = {i: row for i, row in enumerate(rows) if isinstance(row, str)}
        staged.mkdir()
        np.save(staged / "pixels.npy", [row for row in rows if not isinstance(row, str)])
        (staged / "skipped.json").write_text(json.dumps(problems))

    def load(folder: Path) -> tuple[np.ndarray, dict[str, str]]:
        pixels = np.asarray(np.load(folder / "pixels.npy", mmap_mode="r"))
        return pixels, read_json(folder / "skipped.json")

    return load_or_build(entry, load, build)


class PhotographedScenes(SceneSource):
    """NeRF and COLMAP scenes. A scene's images are resized and cached when it is first read."""

    def __init__(self, paths: Sequence[Path], reading: ReadConfig) -> None:
        self._paths, self._size = paths, reading.size
        self._open: OpenFiles[PosedScene] = OpenFiles(_MAX_OPEN_SCENES)
        self._warned: set[int] = set()

    def __len__(self) -> int:
        return len(self._paths)

    def scene(self, index: int) -> PosedScene:
        return self._open.get(index, lambda: self._read(index))

    def name(self, index: int) -> str:
        return str(self._paths[index])

    def _read(self, index: int) -> PosedScene:
        path = self._paths[index]
        frames = read_posed_frames(path)
        world = fit_world_frame(stack_poses(frames)) if path.is_dir() else world_frame_at(path)
        has_context = any(frame.context_path for frame in frames)
        if has_context and not all(frame.context_path for frame in frames):
            raise UserError(f"{path}: some frames have a context_path, and others do not.")
        files = [[f.path, f.context_path] if has_context else [f.path] for f in frames]
        pixels, problems = _load_resized(
            [[file for file in row if file] for row in files], self._size
        )
        frames = [frame for number, frame in enumerate(frames) if str(number) not in problems]
        if index not in self._warned:
            report_skipped(
                list(problems.values()),
                f"{counted(len(problems), 'view')} of {path}",
                remaining=len(frames),
                failure=f"no image of {path} can be read:",
            )
            self._warned.add(index)
            # Roll tilts a camera's right axis out of the horizontal; sin(15 degrees) is about 0.25.
            rolled = sum(abs(f.to_world[:, 0] @ world.rotation[2]) > 0.25 for f in frames)
            if rolled:
                log.warning(
                    f"{path} has {counted(rolled, 'view')} with a roll of more than 15 degrees, "
                    "which a viewpoint cannot express."
                )
        held_out = tuple(i for i, frame in enumerate(frames) if frame.split not in ("", "train"))
        context = pixels[:, 1] if has_context else None
        return PosedScene(
            world.cameras(stack_poses(frames)),
            pixels[:, 0],
            context,
            in_sequence=True,
            held_out=held_out,
        )
