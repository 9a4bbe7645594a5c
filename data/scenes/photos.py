"""Photographed scenes: NeRF-style `transforms.json` files and COLMAP reconstructions.

Both give each image a camera-to-world matrix. Images are resized once and cached.
"""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from common.errors import UserError
from common.files import cache_root, raise_if_fatal, save_array, suppress_bad_input
from common.flags import reading_options
from common.logging import counted, log
from common.safe_load import read_json
from common.sampling import keyed_seed
from data.cache import file_stamp, load_or_build
from data.colmap import find_reconstruction, read_reconstruction
from data.files import OpenFiles, report_skipped
from data.images import crop_and_resize, read_image
from data.scenes.base import PosedScene, ReadConfig, SceneSource, WorldFrame, fit_world_frame
from data.splits import split_by_name
from data.transforms import (
    PosedFrame,
    nerf_scene_folder,
    read_frames,
    stack_poses,
    transforms_files,
)

_EXIF_TURNS = {3: 2, 6: 3, 8: 1}  # anticlockwise quarter turns that make an image upright
_QUARTER_TURN = np.array([[0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
_SLIGHT_ROLL = 0.1  # the mean sine of the roll of hand-held cameras is less than this
_MAX_OPEN_SCENES = 200  # scenes whose cached images stay memory-mapped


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
        PosedFrame(
            view.path,
            np.c_[view.rotation.T * (1, -1, -1), view.centre],
            is_portrait=view.camera.height > view.camera.width,
        )
        for view in read_reconstruction(reconstruction)
    ]


def _turned(frame: PosedFrame, turns: int) -> PosedFrame:
    """The frame with its image turned anticlockwise by quarter turns, and its pose to match."""
    to_world = frame.to_world @ np.linalg.matrix_power(_QUARTER_TURN, turns)
    return frame._replace(to_world=to_world, turns=(frame.turns + turns) % 4) if turns else frame


def _apply_exif(frame: PosedFrame) -> PosedFrame:
    """Turn a frame upright by its EXIF orientation.

    A pose is that of the stored pixels, unless the scene's camera has the upright image's shape.
    """
    if frame.path is None or reading_options().legacy:
        return frame
    # An image that cannot be opened is reported when it is decoded.
    errors = OSError, ValueError, SyntaxError, Image.DecompressionBombError
    with suppress_bad_input(*errors), Image.open(frame.path) as image:
        is_tiff = image.format == "TIFF"  # Pillow turns a TIFF as it opens it
        tags = image.getexif() if "exif" in image.info or is_tiff else {}
        turns = _EXIF_TURNS.get(tags.get(ExifTags.Base.Orientation, 1), 0)
        is_portrait = (image.height > image.width) != is_tiff
        is_posed_upright = (
            turns % 2 and image.height != image.width and frame.is_portrait == (not is_portrait)
        )
        upright = frame if is_posed_upright else _turned(frame, turns)
        return upright._replace(turns=0 if is_tiff else turns)
    return frame


def _level(frame: PosedFrame, vertical: np.ndarray) -> PosedFrame:
    """Turn a frame by the quarter turns that bring its up axis nearest to the world's."""
    right, up = vertical @ frame.to_world[:, :2]
    heights = [up, right, -up, -right]  # of the up axis, after 0 to 3 turns
    is_vertical = max(heights) < 0.3  # the view is from above or below
    if is_vertical or reading_options().legacy:
        return frame
    return _turned(frame, int(np.argmax(heights)))


def _most_level_axis(poses: np.ndarray) -> np.ndarray:
    """The direction most nearly perpendicular to each camera's right axis, or else its up axis."""
    axes = poses[..., :2].transpose(0, 2, 1)  # (views, right and up, 3)
    some = axes[:: len(axes) // 16 + 1].reshape(-1, 3)
    normals = np.cross(some[:, None], some).reshape(-1, 3)  # that of two level axes is vertical
    lengths = np.linalg.norm(normals, axis=1)
    normals = normals[lengths > 0.1] / lengths[lengths > 0.1, None]
    return normals[np.abs(axes @ normals.T).min(axis=1).mean(axis=0).argmin()]


def _fit_level_frame(frames: list[PosedFrame]) -> WorldFrame:
    """Fit the world frame in which the cameras, after quarter turns, have the least roll."""

    def fit(vertical: np.ndarray) -> tuple[float, WorldFrame]:
        for _ in range(2):
            poses = stack_poses([_level(frame, vertical) for frame in frames])
            world = fit_world_frame(poses)
            vertical = world.rotation[2]
        return np.abs(poses[..., 0] @ vertical).mean(), world

    poses = stack_poses(frames)
    roll, world = fit(fit_world_frame(poses).rotation[2])
    if roll < _SLIGHT_ROLL or reading_options().legacy:
        return world

    def doubt(world: WorldFrame) -> tuple[int, float]:
        """The number of cameras that need turning, and then how much they look upwards."""
        vertical = world.rotation[2]
        turned = sum(_level(frame, vertical) is not frame for frame in frames)
        return turned, -(poses[..., 2] @ vertical).mean()

    # Sideways cameras have tilted that fit, so start from the axes of a few single cameras.
    # If all look steeply down, none of those is near the vertical, so start from a search too.
    ups, right = poses[:: len(poses) // 8 + 1, :, 1], poses[0, :, 0]
    axis = _most_level_axis(poses)
    starts = [*ups, right, -right, axis, -axis]
    better = [other for less, other in map(fit, starts) if less < roll / 3]
    return min(better, key=doubt, default=world)


def world_frame_at(path: Path) -> WorldFrame:
    """Fit a scene's world frame, which is the same whichever of its splits' files is named."""
    return _fit_level_frame([*map(_apply_exif, read_posed_frames(nerf_scene_folder(path)))])


def _read_view(size: tuple[int, int], files: list[Path], turns: int) -> np.ndarray | str:
    """Read, turn and resize the images of one view, or return the error message."""
    try:
        images = (np.rot90(read_image(file, upright=False, over=255), turns) for file in files)
        return np.stack([crop_and_resize(np.ascontiguousarray(x), size, 3) for x in images])
    except UserError as error:
        raise_if_fatal(error)
        return str(error)


def _load_resized(
    files: list[list[Path]], turns: list[int], size: tuple[int, int]
) -> tuple[np.ndarray, dict[str, str]]:
    """Load resized images from the cache, where `files` has a row of paths for each view.

    Returns the pixels, (readable views, files per view, height, width, 3), and an error message for
    each unreadable view, keyed by its index as a string.
    """
    stamps = (file_stamp(file) for row in files for file in row)
    key = keyed_seed(*size, str(reading_options()), str(turns), *stamps)
    entry = cache_root() / "photographs" / f"{key:016x}"

    def build(staged: Path) -> None:
        with ThreadPoolExecutor(4) as pool:
            rows = [*pool.map(partial(_read_view, size), files, turns)]
        problems = {i: row for i, row in enumerate(rows) if isinstance(row, str)}
        staged.mkdir()
        save_array(staged / "pixels.npy", [row for row in rows if not isinstance(row, str)])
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
        by_exif = [*map(_apply_exif, read_posed_frames(path))]
        world = _fit_level_frame(by_exif) if path.is_dir() else world_frame_at(path)
        frames = [_level(frame, world.rotation[2]) for frame in by_exif]
        turned = sum(a.turns != b.turns for a, b in zip(by_exif, frames, strict=True))
        has_context = any(frame.context_path for frame in frames)
        if has_context and not all(frame.context_path for frame in frames):
            raise UserError(f"{path}: some frames have a context_path, and others do not.")
        files = [[f.path, f.context_path] if has_context else [f.path] for f in frames]
        pixels, problems = _load_resized(
            [[file for file in row if file] for row in files], [f.turns for f in frames], self._size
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
            if turned:
                are_many = 3 * turned > len(by_exif)
                doubt = " If they come out wrong, set their EXIF orientation." if are_many else ""
                log.warning(
                    f"{path} has {counted(turned, 'view')} whose pose is sideways or upside down. "
                    f"Their images are turned to take out that roll.{doubt}"
                )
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
