"""MulMON's layouts: JSON lists of scenes, each of which is a NumPy archive."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common.errors import UserError, reason
from common.file_checks import JSON_LIMIT
from common.safe_load import read_arrays, read_json
from common.sampling import keyed_seed
from common.viewpoints import look_along
from data.images import channels_last
from data.scenes.base import PosedScene, SceneSource, scene_from_arrays
from data.scenes.synthetic import CLEVR_COLOURS


class _Entry(NamedTuple):
    path: Path
    record: dict[str, Any]


def is_scene_list(path: Path) -> bool:
    """Whether a JSON file has a list called `scenes`."""
    try:
        JSON_LIMIT.check(path.stat().st_size, path)
        return bool(re.search(rb'"scenes"\s*:\s*\[', path.read_bytes().replace(b"\0", b"")))
    except OSError:
        return False


class ListedScenes(SceneSource):
    """CLEVR-MV and CLEVR-Aug, whose lists have the cameras; or lists of paths alone."""

    def __init__(self, lists: Sequence[Path]) -> None:
        self._entries: list[_Entry] = []
        for file in lists:
            scenes = read_json(file).get("scenes")
            for number, item in enumerate(scenes if isinstance(scenes, list) else [None]):
                record = item if isinstance(item, dict) else {"data_path": item}
                if not isinstance(relative := record.get("data_path"), str):
                    raise UserError(f"{file}: scene {number} is no path, and has no data_path.")
                self._entries.append(_Entry(_locate(file, relative), record))

    def __len__(self) -> int:
        return len(self._entries)

    def scene(self, index: int) -> PosedScene:
        path, record = self._entries[index]
        return read_archive(path, record) if "camera" in record else read_archive(path)

    def name(self, index: int) -> str:
        return str(self._entries[index].path)


def read_archive(path: Path, record: dict[str, Any] | None = None) -> PosedScene:
    """An archive of `images`, and of `camera` unless a CLEVR `record` has the cameras."""
    if not isinstance(arrays := read_arrays(path), dict):  # whatever its suffix says
        raise UserError(f"{path} is one array, and not an archive of images and camera.")
    cameras = next((arrays[k] for k in ("camera", "cameras", "viewpoints") if k in arrays), None)
    if "images" not in arrays or (cameras is None and record is None):
        raise UserError(f"{path} should have images and camera, but has {', '.join(arrays)}.")
    images, masks = channels_last(arrays["images"]), arrays.get("masks")
    images = images[..., :3] if images.ndim == 4 and images.shape[3] == 4 else images
    if record is None:
        context = arrays.get("context_images")
        return scene_from_arrays(str(path), cameras, images, masks=masks, context_images=context)

    try:
        position = np.array(record["camera"]["location"], float)
        cameras = look_along(position, -position)
        if masks is not None and masks.ndim == 4:
            masks = masks[..., 0]  # the others are whole silhouettes
        if masks is not None and "depth_orders" in record:
            masks = _by_object(masks, record["depth_orders"])
    except (TypeError, ValueError, LookupError) as error:
        raise UserError(
            f"the camera.location or depth_orders listed for {path} do not fit it: {reason(error)}."
        ) from error
    scene = scene_from_arrays(str(path), cameras, images, masks=masks)
    return replace(scene, factors=_factors(record.get("objects")), in_sequence=True)


def _factors(objects: Any) -> np.ndarray | None:
    """Each object's x, y, size, shape, red, green, blue and material, if the list has them all."""

    def number(value: Any) -> float:  # any number will do for a name, as long as it is its own
        return keyed_seed(value) % 1000 if isinstance(value, str) else value

    try:
        rows = [
            [*o["3d_coords"][:2], o["size"], o["shape"], *CLEVR_COLOURS[o["color"]], o["material"]]
            for o in objects
        ]
        return np.array([[*map(number, row)] for row in rows], np.float32) if rows else None
    except (TypeError, ValueError, LookupError):
        return None


def _by_object(masks: np.ndarray, depth_orders: Any) -> np.ndarray:
    """The stored label j is the j-th nearest object of that view. Ours is object j in all."""
    labels = masks.astype(int)
    tables = np.pad(np.array(depth_orders, int) + 1, [(0, 0), (1, 0)])
    return np.stack([table[view] for table, view in zip(tables, labels, strict=True)])


def _locate(file: Path, relative: str) -> Path:
    """Paths start at the folder above the list's; its own folder may have been renamed."""
    path, folder = Path(relative.replace("\\", "/")), file.absolute().parent
    places = [folder.parent / path, folder / path, folder.joinpath(*path.parts[1:])]
    return next((place for place in places if place.is_file()), places[0])
