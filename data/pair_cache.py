"""A scene's photographs, matched once.

An entry is a folder: `pairs.hdf5` in OANet's layout, and `index.json` with each pair's two views
and what was skipped.
"""

import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import torch

from common.errors import UserError
from common.files import discard, whole_or_absent
from common.messages import counted, log, progress
from common.randomness import keyed_seed
from common.text_files import read_json
from data.cache import cache_root, file_stamp, one_at_a_time
from data.cameras import Camera, View
from data.pair_choice import Pairing
from data.pair_hdf5 import PairFile, write_pairs
from data.pairs import Pair, labelled
from data.photographs import (
    Features,
    Sift,
    find_features,
    match_features,
    normalised,
    read_photograph,
)

_VERSION = 1  # part of the key: raise it when the same files would give another entry
_OVERLAP = 20  # mutual matches, within _EXACT of the true geometry
_EXACT = 1e-5
_NAMED = 5  # skipped files that a warning names


class MatchedScene(PairFile):
    """A cache entry, which knows the photographs of its pairs."""

    def __init__(self, label: str, views: list[View], folder: Path) -> None:
        super().__init__(folder / "pairs.hdf5")
        index = read_json(folder / "index.json")
        self.skipped: list[str] = index["skipped"]
        self._label, self._views = label, [(views[a], views[b]) for a, b in index["pairs"]]

    def name(self, index: int) -> str:
        first, second = self._views[index]
        return f"{self._label}: {first.name} {second.name}"

    def views(self, index: int) -> tuple[View, View]:
        return self._views[index]


def matched_scene(label: str, pairing: Pairing, sift: Sift) -> MatchedScene:
    """From the cache, which is filled first if need be."""
    stamps = (
        f"{file_stamp(v.path)} {v.camera} {v.rotation.tolist()} {v.translation.tolist()}"
        for v in pairing.views
    )
    key = keyed_seed(_VERSION, *sift, str(pairing.pairs), str(pairing.wanted), *stamps)
    folder = cache_root() / "pairs" / f"{key:016x}"
    if (scene := _open(label, pairing, folder)) is None:
        with one_at_a_time(folder):
            if _open(label, pairing, folder) is None:
                log.info(f"matching {label} once, into {cache_root()}")
                discard(folder)
                with whole_or_absent(folder) as staged:
                    _build(pairing, sift, staged)
        scene = MatchedScene(label, pairing.views, folder)

    for why in scene.skipped[:_NAMED]:
        log.warning(f"{label}: {why}")
    if scene.skipped:
        log.warning(f"{label}: skipped {len(scene.skipped)} photographs or pairs in all")
    if not len(scene):
        views = counted(len(pairing.views), "photograph")
        log.warning(f"{label}: found no usable pair among {views}")
    return scene


def _open(label: str, pairing: Pairing, folder: Path) -> MatchedScene | None:
    """The entry, unless it is absent or a clean-up took part of it."""
    try:
        return MatchedScene(label, pairing.views, folder)
    except UserError:
        return None


def _build(pairing: Pairing, sift: Sift, folder: Path) -> None:
    kept: list[tuple[int, int]] = []
    skipped: list[str] = []

    @cache
    def described(number: int) -> tuple[Features, Camera] | None:
        try:
            photograph = read_photograph(pairing.views[number])
        except UserError as error:
            skipped.append(str(error))
            return None
        return find_features(photograph.pixels, sift), photograph.camera

    def pairs() -> Iterator[Pair]:
        for a, b in progress(pairing.pairs, "matching", len(pairing.pairs)):
            one, other, first, second = (
                pairing.views[a],
                pairing.views[b],
                described(a),
                described(b),
            )
            rotation = torch.from_numpy(other.rotation @ one.rotation.T)
            translation = torch.from_numpy(other.rotation @ (one.centre - other.centre))
            if not translation.norm() > 1e-5:
                skipped.append(f"{one.name} and {other.name} were taken from one spot.")
            elif first and second:
                found, cameras = match_features(first[0], second[0]), (first[1], second[1])
                pair = labelled(
                    normalised(found.pixels, *cameras),
                    rotation,
                    translation,
                    ratios=found.ratios,
                    mutuals=found.mutuals,
                    intrinsics=torch.tensor([[c.fx, c.fy, c.cx, c.cy] for c in cameras]),
                )
                if pairing.wanted is None or _overlaps(pair):
                    kept.append((a, b))
                    yield pair
            if len(kept) == pairing.wanted:
                return

    folder.mkdir()
    write_pairs(folder / "pairs.hdf5", pairs())
    (folder / "index.json").write_text(json.dumps({"pairs": kept, "skipped": skipped}))


def _overlaps(pair: Pair) -> bool:
    assert pair.mutuals is not None
    return bool(pair.mutuals[pair.distances < _EXACT].sum() >= _OVERLAP)
