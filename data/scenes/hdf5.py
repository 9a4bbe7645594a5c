"""Scenes in HDF5 files: `images` (scenes, views, height, width, channels) and `viewpoints`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common.errors import UserError, reason
from common.file_checks import SCENE_LIMIT, read_error
from common.files import raise_if_fatal
from common.logging import counted
from data.cache import file_stamp
from data.files import OpenFiles, check_stored_size, report_skipped
from data.scenes.base import PosedScene, ShardedScenes, scene_from_arrays

# The names that each role's array may have, in order of preference.
_NAMES = {
    "images": ("images", "frames"),
    "cameras": ("viewpoints", "cameras"),
    "context_images": ("context_images",),
    "masks": ("masks",),
}
_open_files: OpenFiles[dict[str, Any]] = OpenFiles(64)


class HDF5Scenes(ShardedScenes):
    """Scenes in HDF5 files. Each process opens its own handles, and a scene is read whole."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._files = [(path, file_stamp(path)) for path in paths]
        counts, problems = [], []
        for file in self._files:
            try:
                counts.append(len(_arrays(*file)["images"]))
            except UserError as error:
                raise_if_fatal(error)
                counts.append(0)
                problems.append(error)
        remaining = len(paths) - len(problems)
        report_skipped(problems, counted(len(problems), "file"), remaining=remaining)
        super().__init__(counts)

    def scene(self, index: int) -> PosedScene:
        shard, number = self.locate(index)
        arrays = _arrays(*self._files[shard])
        try:
            return scene_from_arrays(
                self.name(index), **{role: x[number] for role, x in arrays.items()}
            )
        except OSError as error:
            raise UserError(f"cannot read {self.name(index)}: {reason(error)}.") from error

    def name(self, index: int) -> str:
        shard, number = self.locate(index)
        return f"{self._files[shard][0]}, scene {number}"


def _arrays(path: Path, stamp: str) -> dict[str, Any]:
    """A file's arrays by role, from the cache of open files."""
    return _open_files.get(stamp, lambda: _open_arrays(path))


def _open_arrays(path: Path) -> dict[str, Any]:
    """Open and validate a file's arrays. The file stays open while they are referenced."""
    import h5py

    try:
        file = h5py.File(path, "r", locking=False)
        stored = {name: x for name, x in file.items() if isinstance(x, h5py.Dataset) and x.ndim}
    except OSError as error:
        raise read_error(path, error) from error
    arrays = {role: stored[n] for role, names in _NAMES.items() for n in names[::-1] if n in stored}
    if not {"images", "cameras"} <= arrays.keys() or len({len(x) for x in arrays.values()}) > 1:
        found = ", ".join(f"{name} {x.shape}" for name, x in stored.items()) or "no arrays"
        raise UserError(
            f"{path} should have images and viewpoints, with one row per scene; it has {found}."
        )
    for array in arrays.values():
        SCENE_LIMIT.check(array.nbytes // max(1, len(array)), path)
        check_stored_size(array, path)
    return arrays
