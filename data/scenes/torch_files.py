"""Scenes in `torch.save` files.

A file holds one `Scene` of frames and cameras, one scene of sketches and renders (the format of the
sketch fork: see docs/scenes.md), or a batch of scenes as a list of (images, cameras).
"""

import json
from collections import namedtuple
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.errors import UserError
from common.files import cache_root, raise_if_fatal
from common.logging import counted, progress_bar
from common.safe_load import read_json, read_torch_file
from common.sampling import BlockShuffle, keyed_seed
from data.cache import file_stamp, load_or_build
from data.files import report_skipped
from data.scenes.base import PosedScene, ReadConfig, SceneSource, ShardedScenes, scene_from_arrays
from data.scenes.tfrecord import decode_frame

_StoredScene = namedtuple("_StoredScene", ["frames", "cameras"])
_make_array = np.empty(0).__reduce__()[0]
# What these files may unpickle, besides tensors and plain containers.
_SAFE_GLOBALS: list[Any] = [
    (_StoredScene, "__main__.Scene"),
    *((_make_array, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    np.ndarray,
    *(type(np.dtype(kind)) for kind in ("object", "uint8", "bytes")),
]
_CLASS_SCALE = 1e-6  # the sketch fork's last camera entry is a ShapeNet class number
_LANES = 8  # blocks of scenes that the shuffle interleaves


def _read_scene(reading: ReadConfig, path: Path) -> PosedScene:
    """Read a file of one scene: a `Scene`, or the sketch fork's sketches and renders."""
    stored, name = read_torch_file(path, _SAFE_GLOBALS), str(path)
    try:
        if isinstance(stored, _StoredScene):
            frames = [*stored.frames] if np.ndim(stored.frames) == 1 else stored.frames
            return scene_from_arrays(name, stored.cameras, frames, partial(decode_frame, name))
        [sketches], [renders] = stored  # each is a list of (image, camera) pairs
        sketches, renders, cameras = (
            torch.cat([pair[part] for pair in pairs]).float().numpy()
            for pairs, part in [(sketches, 0), (renders, 0), (renders, 1)]
        )
        cameras[:, 5:] *= _CLASS_SCALE
        images = renders[:, : reading.channels or 1].transpose(0, 2, 3, 1)
        context = sketches[:, : reading.context_channels or 1].transpose(0, 2, 3, 1)
    except (TypeError, ValueError, LookupError, RuntimeError) as error:
        raise UserError(
            f"{path} holds no scene: expected a Scene of frames and cameras, or lists of "
            "sketches and renders."
        ) from error
    return scene_from_arrays(name, cameras, images, context_images=context)


class SceneFiles(SceneSource):
    """Files that hold one scene each, which `read` loads."""

    def __init__(self, paths: Sequence[Path], read: Callable[[Path], PosedScene]) -> None:
        self._paths, self._read = [*map(str, paths)], read

    def __len__(self) -> int:
        return len(self._paths)

    def scene(self, index: int) -> PosedScene:
        return self._read(Path(self._paths[index]))

    def name(self, index: int) -> str:
        return self._paths[index]


def _is_batch(stored: Any) -> bool:
    """Whether a file's content is a list of (images, cameras)."""
    return isinstance(stored, list) and all(
        isinstance(item, list | tuple) and len(item) == 2 and hasattr(item[0], "shape")
        for item in stored
    )


@lru_cache(maxsize=2 * _LANES + 2)  # each lane's block may straddle two files
def _read_batch(path: Path, stamp: str) -> list[Any]:
    """Read a batch file. `stamp` is only there to invalidate the cached result."""
    stored: list[Any] = read_torch_file(path, _SAFE_GLOBALS)
    if not (_is_batch(stored) and stored):
        raise UserError(f"{path} should hold a list of (images, cameras), as the others do.")
    return stored


def _count_scenes(path: Path) -> int | str:
    """The number of scenes in a batch file, or the error message if it cannot be read."""
    try:
        return len(_read_batch(path, file_stamp(path)))
    except UserError as error:
        raise_if_fatal(error)
        return str(error)


class BatchedScenes(ShardedScenes):
    """Files that hold a list of scenes each.

    A file can only be unpickled whole, so the shuffle keeps its scenes close together.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        entry = cache_root() / "records" / f"{keyed_seed(*map(file_stamp, paths)):016x}.json"

        def build(staged: Path) -> None:
            counts = [*map(_count_scenes, progress_bar(paths, "counting scenes", len(paths)))]
            staged.write_text(json.dumps({"counts": counts}))

        # An unreadable file has an error message in place of its count.
        counts = load_or_build(entry, read_json, build)["counts"]
        problems = [count for count in counts if isinstance(count, str)]
        report_skipped(problems, counted(len(problems), "file"), remaining=None)
        sizes = [0 if isinstance(count, str) else count for count in counts]
        super().__init__(sizes)
        self.runs = BlockShuffle(max(1, *sizes), _LANES)

    def scene(self, index: int) -> PosedScene:
        shard, number = self.locate(index)
        images, cameras = _read_batch(self._paths[shard], file_stamp(self._paths[shard]))[number]
        return scene_from_arrays(self.name(index), cameras, images)

    def name(self, index: int) -> str:
        shard, number = self.locate(index)
        return f"{self._paths[shard]}, scene {number}"


def open_torch_files(paths: Sequence[Path], reading: ReadConfig) -> SceneSource:
    """Choose the reader for `torch.save` files, by what the first readable one holds."""
    for path in paths[:20]:
        try:
            if _is_batch(read_torch_file(path, _SAFE_GLOBALS)):
                return BatchedScenes(paths)
            break
        except UserError as error:
            raise_if_fatal(error)
            continue  # the reader reports this file later
    return SceneFiles(paths, partial(_read_scene, reading))
