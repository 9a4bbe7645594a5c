"""Reads the matches that hloc, LightGlue or SuperGlue has stored for many pairs of images."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import permutations
from pathlib import Path, PurePosixPath
from typing import Any, Protocol

import numpy as np
import torch

from common.errors import UserError, reason
from common.file_checks import MATCH_FILE_LIMIT, read_error
from common.files import list_folder, suppress_bad_input
from data.files import PooledFile, check_stored_size
from data.pairs.match_files import index_pairs, keypoint_positions, read_matches
from data.pairs.sift import Matches

HDF5_SUFFIXES = (".hdf5", ".h5")


class StoredMatches(Protocol):
    """Matches that are looked up by the names of two images, in either order."""

    files: list[Path]

    def pairs(self, names: Sequence[str]) -> list[tuple[int, int]]:
        """Return the pairs that are stored, as indices into `names`."""

    def read(self, first: str, second: str) -> Matches:
        """Return a pair's matches, in pixels."""

    def image_size(self, name: str) -> tuple[int, int] | None:
        """Return the width and height of the pixels that an image's keypoints are in, if known."""


class _Hdf5(PooledFile[Any]):
    def __init__(self, path: Path) -> None:
        self.path = path

    def _open(self) -> Any:
        import h5py

        try:
            return h5py.File(self.path, "r", locking=False)
        except (OSError, RuntimeError) as error:
            raise read_error(self.path, error, "HDF5") from error

    @contextmanager
    def reading(self) -> Iterator[Any]:
        """Yield the open file, and turn what its content may raise into a `UserError`."""
        try:
            yield self.handle
        except (OSError, RuntimeError, LookupError, ValueError, TypeError) as error:
            raise UserError(f"cannot read {self.path}: {reason(error)}.") from error

    def array(self, dataset: Any) -> np.ndarray:
        check_stored_size(dataset, self.path)
        MATCH_FILE_LIMIT.check(max(dataset.shape, default=0), self.path)
        return np.asarray(dataset, float)

    @cached_property
    def kind(self) -> str:
        """`features`, `matches` or an empty string, as the file's first arrays show."""
        with self.reading() as node:
            for depth in range(20):  # an image's name makes a group for each of its folders
                if not hasattr(node, "keys"):  # the Image Matching Challenge's layout
                    if node.shape[1:] != (2,) or "xs" in self.handle:
                        return ""
                    return "matches" if depth > 1 and node.dtype.kind in "iu" else "features"
                if "matches0" in node or "keypoints" in node:
                    return "matches" if "matches0" in node else "features"
                if not len(node):
                    break
                node = node[next(iter(node))]
        return ""


class _Hdf5Matches:
    """A file of keypoints for each image, and one of index pairs for each two images."""

    def __init__(self, features: _Hdf5, matches: _Hdf5) -> None:
        self._features, self._matches = features, matches
        self.files = [features.path, matches.path]

    def __str__(self) -> str:
        return str(self._matches.path)

    def pairs(self, names: Sequence[str]) -> list[tuple[int, int]]:
        numbers = {name.replace("/", "-"): number for number, name in enumerate(names)}
        found: list[tuple[str, str]] = []
        with self._matches.reading() as file:
            for key, node in file.items():
                if "matches0" in node:  # before 2022, hloc joined the two names by an underscore
                    found += [(key[:i], key[i + 1 :]) for i, x in enumerate(key) if x == "_"]
                else:
                    found += [(key, other) for other in node]
        return _known_pairs(self, found, numbers)

    def read(self, first: str, second: str) -> Matches:
        with self._matches.reading() as file:
            for a, b in [(first, second), (second, first)]:
                keys = (joint.join(x.replace("/", "-") for x in (a, b)) for joint in "/_")
                node = next((file[key] for key in keys if key in file), None)
                if node is not None:
                    found = self._matches_in(node, self._keypoints(a), self._keypoints(b))
                    return found if a == first else _swapped(found)
        raise UserError(f"{self} has no matches between {first} and {second}.")

    def image_size(self, name: str) -> tuple[int, int] | None:
        with self._features.reading() as file:
            if f"{name}/image_size" not in file:
                return None
            width, height = map(int, self._features.array(file[name]["image_size"]).ravel())
            if min(width, height) < 1:
                raise ValueError(f"the image_size of {name} is {width}x{height}")
            return width, height

    def _keypoints(self, name: str) -> np.ndarray:
        with self._features.reading() as file:
            if name not in file:
                raise UserError(f"{self._features.path} has no keypoints of {name}.")
            node = file[name]["keypoints"] if hasattr(file[name], "keys") else file[name]
            return keypoint_positions({name: self._features.array(node)}, name)

    def _matches_in(self, node: Any, first: np.ndarray, second: np.ndarray) -> Matches:
        is_group = hasattr(node, "keys")
        stored = self._matches.array(node["matches0"] if is_group else node)
        indices = index_pairs(stored, len(first))
        kept = (indices >= 0).all(axis=1)
        if (indices[kept] >= (len(first), len(second))).any():
            raise ValueError(f"{node.name} counts more keypoints than {self._features.path} has")
        pixels = np.hstack([first[indices[kept, 0]], second[indices[kept, 1]]])
        ratios = None
        if is_group and "matching_scores0" in node:  # a confident match is like a low ratio
            scores = self._matches.array(node["matching_scores0"]).ravel()[kept]
            ratios = torch.from_numpy(1 - scores).float().clamp(0, 1)
        return Matches(pixels, ratios, torch.ones(len(pixels)))


class _ArchiveMatches:
    """An `.npz` file for each pair, named `STEM1_STEM2_matches.npz` as SuperGlue does."""

    def __init__(self, files: list[Path]) -> None:
        self.files = files
        self._by_stems = {path.stem.removesuffix("_matches"): path for path in files}

    def __str__(self) -> str:
        return f"the .npz files in {self.files[0].parent}"

    def pairs(self, names: Sequence[str]) -> list[tuple[int, int]]:
        numbers = {PurePosixPath(name).stem: number for number, name in enumerate(names)}
        if len(numbers) < len(names):
            raise UserError(f"{self} are named after images' stems, which several images share.")
        keys = self._by_stems
        found = [(key[:i], key[i + 1 :]) for key in keys for i, x in enumerate(key) if x == "_"]
        return _known_pairs(self, found, numbers)

    def read(self, first: str, second: str) -> Matches:
        for a, b in permutations([first, second]):
            path = self._by_stems.get(f"{PurePosixPath(a).stem}_{PurePosixPath(b).stem}")
            if path:
                return read_matches(path) if a == first else _swapped(read_matches(path))
        raise UserError(f"none of {self} is for {first} and {second}.")

    def image_size(self, name: str) -> None:
        """Return None, since the files do not record it."""


def _swapped(matches: Matches) -> Matches:
    return matches._replace(pixels=matches.pixels[:, [2, 3, 0, 1]])


def _known_pairs(
    stored: StoredMatches, found: list[tuple[str, str]], numbers: dict[str, int]
) -> list[tuple[int, int]]:
    pairs = [(numbers[a], numbers[b]) for a, b in found if a in numbers and b in numbers]
    if not pairs:
        raise UserError(
            f"no pair in {stored} is named after two of the images, such as {next(iter(numbers))}."
        )
    return pairs


def open_stored_matches(paths: Sequence[Path]) -> StoredMatches:
    """Open an HDF5 file of features and one of matches, which may come in either order."""
    stored = _paired_files([_Hdf5(path) for path in paths])
    if stored is None:
        raise UserError(
            f"there are no matches in {' or '.join(map(str, paths))}. Give hloc's file of "
            "features, and its file of matches."
        )
    return stored


def find_stored_matches(folder: Path) -> StoredMatches | None:
    """Find another matcher's files in `folder`, or in its `matches` folder."""
    for place in filter(Path.is_dir, [folder, folder / "matches"]):
        entries, files = list_folder(place), []
        for file in (_Hdf5(x) for x in entries if x.suffix.lower() in HDF5_SUFFIXES):
            if "match" in file.path.stem.lower() or "feat" in file.path.stem.lower():
                files += [file] if file.kind else []
            else:
                with suppress_bad_input(UserError):  # a damaged file of something else
                    files += [file] if file.kind else []
        ending = "_matches.npz" if place == folder else ".npz"
        archives = [x for x in entries if x.name.lower().endswith(ending)]
        stored = _paired_files(files) or (_ArchiveMatches(archives) if archives else None)
        if stored:
            return stored
    return None


def _paired_files(files: list[_Hdf5]) -> _Hdf5Matches | None:
    matches, features = ([x for x in files if x.kind == kind] for kind in ("matches", "features"))
    if not matches:
        return None
    if len(matches) > 1:
        names = " and ".join(str(file.path) for file in matches)
        raise UserError(f"{names} all hold matches, and only one can be used. Move the others.")
    [chosen] = matches
    # hloc starts the name of a file of matches with that of its features.
    features = [x for x in features if chosen.path.stem.startswith(f"{x.path.stem}_")] or features
    if len(features) != 1:
        found = " and ".join(str(file.path) for file in features) or "none"
        raise UserError(f"{chosen.path} needs one file with its keypoints, and there is {found}.")
    return _Hdf5Matches(features[0], chosen)
