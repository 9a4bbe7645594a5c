"""Scenes in NumPy archives, one per file, and MulMON's JSON lists of such archives."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common.errors import UserError, reason
from common.file_checks import JSON_LIMIT
from common.files import raise_if_fatal
from common.safe_load import read_arrays, read_json
from common.sampling import keyed_seed
from common.viewpoints import look_along
from data.images import channels_last
from data.scenes.base import NO_CAMERAS, PosedScene, ReadConfig, SceneSource, scene_from_arrays
from data.scenes.synthetic import CLEVR_COLOURS
from data.scenes.torch_files import SceneFiles

_CAMERA_KEYS = ("camera", "cameras", "viewpoints")


def _factors(objects: Any) -> np.ndarray | None:
    """Each object's x, y, size, shape, red, green, blue and material. None if any is missing."""

    def number(value: Any) -> float:  # a category needs only a number that tells it from the others
        return keyed_seed(value) % 1000 if isinstance(value, str) else value

    try:
        rows = [
            [*o["3d_coords"][:2], o["size"], o["shape"], *CLEVR_COLOURS[o["color"]], o["material"]]
            for o in objects
        ]
        return np.array([[*map(number, row)] for row in rows], np.float32) if rows else None
    except (TypeError, ValueError, LookupError):
        return None


def _relabel_by_object(masks: np.ndarray, depth_orders: Any) -> np.ndarray:
    """Relabel masks so that label j is object j in every view.

    As stored, label j is the j-th nearest object in that view.
    """
    labels = masks.astype(int)
    tables = np.pad(np.array(depth_orders, int) + 1, [(0, 0), (1, 0)])
    return np.stack([table[view] for table, view in zip(tables, labels, strict=True)])


def read_npz_scene(
    path: Path, record: dict[str, Any] | None = None, posed: bool = True
) -> PosedScene:
    """Read a scene from an archive of `images` and `camera`.

    With a `record` from a CLEVR list, the cameras and the objects' factors come from the record.
    Unless the scene has to be `posed`, the archive needs no `camera`.
    """
    arrays = read_arrays(path)
    if not isinstance(arrays, dict):  # a .npy file, whatever its suffix says
        raise UserError(f"{path} is one array, and not an archive of images and camera.")
    cameras: Any = next((arrays[key] for key in _CAMERA_KEYS if key in arrays), None)
    if "images" not in arrays or (posed and cameras is None and record is None):
        needed = "images and camera" if posed else "images"
        raise UserError(f"{path} should have {needed}, but has {', '.join(arrays)}.")
    images, masks = channels_last(arrays["images"]), arrays.get("masks")
    images = images[..., :3] if images.ndim == 4 and images.shape[3] == 4 else images
    if record is None:
        context = arrays.get("context_images")
        cameras = NO_CAMERAS if cameras is None else cameras
        return scene_from_arrays(str(path), cameras, images, masks=masks, context_images=context)

    try:
        position = np.array(record["camera"]["location"], float)
        cameras = look_along(position, -position)  # CLEVR's cameras look at the origin
        if masks is not None and masks.ndim == 4:
            masks = masks[..., 0]  # the other channels are unoccluded silhouettes
        if masks is not None and "depth_orders" in record:
            masks = _relabel_by_object(masks, record["depth_orders"])
    except (TypeError, ValueError, LookupError) as error:
        raise UserError(
            f"the camera.location or depth_orders listed for {path} do not fit it: {reason(error)}."
        ) from error
    scene = scene_from_arrays(str(path), cameras, images, masks=masks)
    return replace(scene, factors=_factors(record.get("objects")), in_sequence=True)


class _Views(SceneSource):
    """The images of one archive without cameras, each of which is a scene of its own."""

    def __init__(self, path: Path, scene: PosedScene) -> None:
        self._path, self._scene = path, scene

    def __len__(self) -> int:
        return len(self._scene.cameras)

    def scene(self, index: int) -> PosedScene:
        return self._scene.take([index])

    def name(self, index: int) -> str:
        return f"{self._path}[{index}]"


def open_archives(paths: Sequence[Path], reading: ReadConfig) -> SceneSource:
    """Open archives that hold a scene each, or a single one with a whole dataset of images."""
    if len(paths) == 1 and not reading.posed:
        scene = read_npz_scene(paths[0], posed=False)
        if not scene.cameras.size:
            return _Views(paths[0], scene)
    return SceneFiles(paths, partial(read_npz_scene, posed=reading.posed))


def is_scene_list(path: Path) -> bool:
    """Whether a JSON file has a list called `scenes`."""
    try:
        JSON_LIMIT.check(path.stat().st_size, path)
        return bool(re.search(rb'"scenes"\s*:\s*\[', path.read_bytes().replace(b"\0", b"")))
    except OSError as error:
        raise_if_fatal(error)
        return False


def _locate(file: Path, relative: str) -> Path:
    """Find an archive that the list `file` names.

    Paths are relative to the parent of the list's folder, but that folder may have been renamed.
    """
    path, folder = Path(relative.replace("\\", "/")), file.absolute().parent
    candidates = [folder.parent / path, folder / path, folder.joinpath(*path.parts[1:])]
    return next((candidate for candidate in candidates if candidate.is_file()), candidates[0])


class _Entry(NamedTuple):
    """One scene of a JSON list: the path of its archive, and what the list says about it."""

    path: Path
    record: dict[str, Any]


class ListedScenes(SceneSource):
    """The scenes that JSON lists name.

    The lists of CLEVR-MV and CLEVR-Aug hold the cameras too. Other lists hold only paths.
    """

    def __init__(self, lists: Sequence[Path]) -> None:
        self._entries: list[_Entry] = []
        for file in lists:
            scenes = read_json(file).get("scenes")
            for number, item in enumerate(scenes if isinstance(scenes, list) else [None]):
                record = item if isinstance(item, dict) else {"data_path": item}
                relative = record.get("data_path")
                if not isinstance(relative, str):
                    raise UserError(f"{file}: scene {number} is not a path, and has no data_path.")
                self._entries.append(_Entry(_locate(file, relative), record))

    def __len__(self) -> int:
        return len(self._entries)

    def scene(self, index: int) -> PosedScene:
        path, record = self._entries[index]
        return read_npz_scene(path, record) if "camera" in record else read_npz_scene(path)

    def name(self, index: int) -> str:
        return str(self._entries[index].path)
