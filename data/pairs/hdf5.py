"""Reads and writes pairs in OANet's HDF5 layout, which also caches the SIFT matches of a scene.

A file has one group for each field, and each group has one HDF5 dataset for each pair.
"""

import json
import math
from collections.abc import Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch

from common.errors import UserError, reason
from common.file_checks import MATCHES_LIMIT, read_error
from common.files import GuardedFile, cache_root, raise_if_fatal
from common.flags import reading_options
from common.logging import counted, log, progress_bar
from common.safe_load import read_json
from common.sampling import keyed_seed
from data.cache import file_stamp, load_or_build
from data.cameras import Camera, View
from data.files import PooledFile, report_skipped
from data.pairs.base import OANET_FIELDS, REQUIRED_FIELDS, Pair, from_record, label_pair, to_record
from data.pairs.pairing import Pairing
from data.pairs.sift import (
    Features,
    Matches,
    SiftConfig,
    find_features,
    match_features,
    normalise_matches,
    read_photograph,
)

_VERSION = 1  # part of the cache key: increase it when the same files would give a different entry
_MIN_MUTUAL_INLIERS = 20  # two images overlap if they have this many
_INLIER_DISTANCE = 1e-5  # a squared epipolar distance


def _read_float32(group: Any, index: int, path: Path) -> np.ndarray:
    """Read `group[str(index)][()]` as float32.

    This uses h5py's low-level API, because the high-level one spends longer in its wrappers than on
    reading.
    """
    stored = h5py.h5d.open(group.id, b"%d" % index)
    MATCHES_LIMIT.check(math.prod(stored.shape) // 4, path)
    if stored.get_type().get_class() not in (h5py.h5t.FLOAT, h5py.h5t.INTEGER):  # such as booleans
        return np.asarray(group[str(index)])
    values = np.empty(stored.shape, np.float32)
    stored.read(h5py.h5s.ALL, h5py.h5s.ALL, values, h5py.h5t.NATIVE_FLOAT)
    return values


class PairFile(PooledFile[dict[str, Any]]):
    """The pairs of an HDF5 file, read one at a time. Each loader process opens its own handle."""

    def __init__(self, path: Path) -> None:
        self.path = path
        missing = [key for key in REQUIRED_FIELDS if key not in self.handle]
        if missing:
            raise UserError(f"{path} is not in OANet's layout: it has no group {missing[0]}.")
        self._count = len(self.handle["xs"])

    def __len__(self) -> int:
        return self._count

    def pair(self, index: int) -> Pair:
        try:
            record = {k: _read_float32(x, index, self.path) for k, x in self.handle.items()}
        except (KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
            raise UserError(f"cannot read pair {index} of {self.path}: {reason(error)}.") from error
        return from_record(record, self.name(index))

    def name(self, index: int) -> str:
        return f"{self.path.name} pair {index}"

    def views(self, index: int) -> tuple[View, View] | None:
        """Return None, since the format does not record a pair's images."""
        return None

    def _open(self) -> dict[str, Any]:
        """The file's groups, by name. It stays open while they are referenced."""
        try:
            file = h5py.File(self.path, "r", locking=False)  # network disks often lack locks
            groups = {k: file[k] for k in OANET_FIELDS if isinstance(file.get(k), h5py.Group)}
        except (OSError, RuntimeError) as error:
            raise read_error(self.path, error, "HDF5") from error
        return {key: group for key, group in groups.items() if key in REQUIRED_FIELDS or len(group)}


def is_hdf5_without_pairs(path: Path) -> bool:
    """Whether `path` is a valid HDF5 file that holds no pairs, such as a file of features."""
    try:
        with h5py.File(path, "r", locking=False) as file:
            return "xs" not in file
    except OSError as error:
        raise_if_fatal(error)
        return False


def write_pairs(path: Path, pairs: Iterable[Pair]) -> None:
    """Write pairs to a new file in OANet's layout. A field that any pair lacks is omitted."""
    guarded = GuardedFile(path, "w+")
    try:
        with guarded, h5py.File(guarded, "w") as file:
            for key in REQUIRED_FIELDS:
                file.create_group(key)
            for index, pair in enumerate(pairs):
                for key, values in to_record(pair).items():
                    file.require_group(key).create_dataset(str(index), data=values)
                guarded.check()
            for key in [key for key in file if len(file[key]) < len(file["xs"])]:
                del file[key]
    finally:
        guarded.check()


class MatchedScene(PairFile):
    """The cached matches of a scene: a `PairFile` that also knows the images of each pair."""

    def __init__(self, label: str, views: list[View], folder: Path) -> None:
        super().__init__(folder / "pairs.hdf5")
        index = read_json(folder / "index.json")
        self.skipped: list[str] = index["skipped"]
        self._label, self._views = label, [(views[a], views[b]) for a, b in index["pairs"]]
        self._has_images = any(view.path.exists() for view in views)  # stored matches need none

    def name(self, index: int) -> str:
        first, second = self._views[index]
        return f"{self._label}: {first.name} {second.name}"

    def views(self, index: int) -> tuple[View, View] | None:
        return self._views[index] if self._has_images else None


def _overlaps(pair: Pair) -> bool:
    """Whether a pair has enough mutual inliers to show that its images overlap."""
    inliers = pair.distances < _INLIER_DISTANCE
    mutuals = inliers if pair.mutuals is None else pair.mutuals[inliers]
    return bool(mutuals.sum() >= _MIN_MUTUAL_INLIERS)


def _build(pairing: Pairing, sift: SiftConfig, folder: Path) -> None:
    """Match the pairs of `pairing`, and write them to a new cache entry."""
    kept: list[tuple[int, int]] = []
    skipped: list[str] = []

    @cache
    def features_and_camera(number: int) -> tuple[Features, Camera] | None:
        try:
            photograph = read_photograph(pairing.views[number])
        except UserError as error:
            raise_if_fatal(error)
            skipped.append(str(error))
            return None
        return find_features(photograph.pixels, sift), photograph.camera

    def with_sift(a: int, b: int) -> tuple[Matches, Camera, Camera] | None:
        first, second = features_and_camera(a), features_and_camera(b)
        return first and second and (match_features(first[0], second[0]), first[1], second[1])

    @cache
    def stored_camera(number: int) -> Camera:
        """The camera of the pixels in which an image's stored keypoints are."""
        view = pairing.views[number]
        size = pairing.stored and pairing.stored.image_size(view.name)
        if not size:
            return read_photograph(view).camera if view.path.exists() else view.camera
        camera = view.camera.resized(*size)
        if camera is None:
            raise UserError(
                f"the keypoints of {view.name} are for {size[0]}x{size[1]} pixels, but its camera "
                f"is {view.camera.width}x{view.camera.height}."
            )
        return camera

    def from_files(a: int, b: int) -> tuple[Matches, Camera, Camera] | None:
        assert pairing.stored
        try:
            matches = pairing.stored.read(pairing.views[a].name, pairing.views[b].name)
            return matches, stored_camera(a), stored_camera(b)
        except UserError as error:
            raise_if_fatal(error)
            skipped.append(str(error))
            return None

    def pairs() -> Iterator[Pair]:
        for a, b in progress_bar(pairing.pairs, "matching", len(pairing.pairs)):
            view_a, view_b = pairing.views[a], pairing.views[b]
            found = from_files(a, b) if pairing.stored else with_sift(a, b)
            rotation = torch.from_numpy(view_b.rotation @ view_a.rotation.T)
            translation = torch.from_numpy(view_b.rotation @ (view_a.centre - view_b.centre))
            if not translation.norm() > 1e-5:  # without a baseline there is no epipolar geometry
                skipped.append(f"{view_a.name} and {view_b.name} were taken from one spot.")
            elif found:
                matches, cameras = found[0], found[1:]
                pair = label_pair(
                    normalise_matches(matches.pixels, *cameras),
                    rotation,
                    translation,
                    ratios=matches.ratios,
                    mutuals=matches.mutuals,
                    intrinsics=torch.tensor([[c.fx, c.fy, c.cx, c.cy] for c in cameras]),
                )
                if pairing.wanted is None or _overlaps(pair):
                    kept.append((a, b))
                    yield pair
            if len(kept) == pairing.wanted:
                return

    folder.mkdir()
    write_pairs(folder / "pairs.hdf5", pairs())
    (folder / "index.json").write_text(
        json.dumps({"pairs": kept, "skipped": list(dict.fromkeys(skipped))})
    )


def match_scene(label: str, pairing: Pairing, sift: SiftConfig) -> MatchedScene:
    """Load a scene's matches from the cache, computing them first if they are not there."""
    stamps = (
        f"{file_stamp(v.path)} {v.camera} {v.rotation.tolist()} {v.translation.tolist()}"
        for v in pairing.views
    )
    reading: tuple[str, ...] = () if reading_options().legacy else (str(reading_options()),)
    if pairing.stored:
        log.info(f"the matches of {label} come from {pairing.stored}, and not from SIFT")
        reading += tuple(map(file_stamp, pairing.stored.files))
    key = keyed_seed(_VERSION, *sift, str(pairing.pairs), str(pairing.wanted), *reading, *stamps)
    folder = cache_root() / "pairs" / f"{key:016x}"

    def build(staged: Path) -> None:
        log.info(f"matching {label} once, into {cache_root()}")
        _build(pairing, sift, staged)

    scene = load_or_build(folder, partial(MatchedScene, label, pairing.views), build)
    what = f"{len(scene.skipped)} images or pairs of {label}"
    report_skipped([f"{label}: {why}" for why in scene.skipped], what, remaining=None)
    if not len(scene):
        views = counted(len(pairing.views), "image")
        log.warning(f"{label}: found no usable pair among {views}")
    return scene
