"""Reads OANet's raw scenes: lists of images, calibration files and visibility files."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import UserError, reason
from common.file_checks import check_file_type, read_error
from common.safe_load import text_lines
from data.cameras import Camera, View
from data.pairs.pairing import Pairing, PairSelection
from data.splits import canonical_split, split_word

_LIST_FILES = ("images.txt", "calibration.txt", "visibility.txt")


class _Dtype:
    """Stands in for a pickled dtype, since a damaged state of a real one can crash NumPy."""

    def __init__(self, name: str, *flags: bool) -> None:
        self.real = np.dtype(name)
        if self.real.kind not in "biufcSU":
            raise pickle.UnpicklingError(f"it holds an array of {self.real}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.real = self.real.newbyteorder(state[1])


class _Array(np.ndarray):
    """An array whose pickled state has a `_Dtype`."""

    def __setstate__(self, state: Any) -> None:
        *start, dtype, is_fortran, content = state
        super().__setstate__((*start, dtype.real, is_fortran, content))


def _scalar(dtype: _Dtype, content: bytes | str) -> np.generic:
    content = content.encode("latin1") if isinstance(content, str) else content  # from Python 2
    return np.frombuffer(content, dtype.real)[0]


def _from_buffer(content: bytes, dtype: _Dtype, shape: Any, order: Any) -> np.ndarray:
    return np.frombuffer(content, dtype.real).reshape(shape, order=order)


# The only globals that a pickle may refer to: those that rebuild NumPy arrays and scalars.
_ALLOWED_GLOBALS = {
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.multiarray._reconstruct": lambda *_: _Array(0),
    "numpy.core.numeric._frombuffer": _from_buffer,
    "numpy.ndarray": object,  # only ever an argument of `_reconstruct`
    "numpy.dtype": _Dtype,
    "_codecs.encode": str.encode,  # how protocol 2 stores bytes
}


class _PlainUnpickler(pickle.Unpickler):
    """An unpickler that loads only the allowed globals, so that a file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = _ALLOWED_GLOBALS.get(f"{module.replace('._core', '.core')}.{name}")
        if allowed is None:
            raise pickle.UnpicklingError(f"it holds a {module}.{name}, which could run code")
        return allowed


def read_plain_pickle(path: Path) -> Any:
    """Load a pickle of plain values and NumPy arrays, even from Python 2. Refuse any other."""
    try:
        with path.open("rb") as file:
            return _PlainUnpickler(file, encoding="latin1").load()
    except Exception as error:  # a damaged file can fail in any part of the unpickler
        raise read_error(path, error) from error


def is_oanet_scene(folder: Path) -> bool:
    """Whether `folder` is one split of a raw OANet scene, such as `reichstag/test`."""
    return (folder / "images.txt").is_file() and (folder / "calibration.txt").is_file()


def find_published_pairs(folder: Path) -> Path | None:
    """Find the file of a scene's published test pairs, given the folder of any of its splits."""
    files = (
        parent / "pairs" / f"{folder.parent.name}-te-1000-pairs.pkl"
        for parent in folder.parents[:3]
    )
    return next(filter(Path.is_file, files), None)


def _read_view(folder: Path, image: str, calibration: str) -> View:
    """Read an image's intrinsics and pose from its HDF5 calibration file."""
    import h5py

    shapes = {"K": (3, 3), "R": (3, 3), "T": (3,), "imsize": (2,)}
    try:
        with h5py.File(folder / calibration, "r", locking=False) as file:
            k, rotation, translation, size = (np.reshape(file[x][()], s) for x, s in shapes.items())
    except (OSError, KeyError, ValueError) as error:
        check_file_type(folder / calibration)
        raise UserError(
            f"cannot read K, R, T and imsize from {folder / calibration}: {reason(error)}."
        ) from error
    cx, cy = ((size - 1) / 2 + k[:2, 2]).tolist()  # stored as an offset from the image centre
    camera = Camera(int(size[0]), int(size[1]), float(k[0, 0]), float(k[1, 1]), cx, cy)
    return View(image, folder / image, camera, rotation.astype(float), translation.astype(float))


def _read_visibility(path: Path, count: int) -> np.ndarray:
    """Read one image's overlap with each of the scene's `count` images."""
    words = [word for _, line in text_lines(path) for word in line.split()]
    try:
        return np.array(words, np.float32).reshape(count)
    except ValueError as error:
        raise UserError(f"{path} should hold a number for each of {count} images.") from error


def _read_published_pairs(path: Path, count: int) -> list[tuple[int, int]]:
    try:
        pairs = [(int(a), int(b)) for a, b in read_plain_pickle(path)]
    except (TypeError, ValueError) as error:
        raise UserError(f"{path} should hold pairs of image numbers.") from error
    if not all(0 <= number < count for pair in pairs for number in pair):
        raise UserError(f"{path} has image numbers out of range: the scene has {count} images.")
    return pairs


def oanet_pairing(folder: Path, choice: PairSelection) -> Pairing:
    """Use a scene's published test pairs, or sample pairs by visibility as OANet does."""
    images, calibrations, visibilities = (
        [line for _, line in text_lines(folder / name) if line] for name in _LIST_FILES
    )
    if not 0 < len(images) == len(calibrations) == len(visibilities):
        counts = f"{len(images)}, {len(calibrations)} and {len(visibilities)}"
        raise UserError(
            f"{folder}: {', '.join(_LIST_FILES)} should be equally long, but list {counts} files."
        )
    views = [_read_view(folder, *files) for files in zip(images, calibrations, strict=True)]
    if canonical_split(split_word(folder.name)) == "test" and not choice.ignore_list:
        file = find_published_pairs(folder)
        if file:
            return Pairing(views, _read_published_pairs(file, len(views)))

    visibility = np.stack([_read_visibility(folder / name, len(views)) for name in visibilities])
    # YFCC100M stores visibility as counts, and SUN3D as fractions.
    overlap = visibility > (50 if visibility.max() > 1 else 0.35)
    np.fill_diagonal(overlap, False)
    pairs = np.argwhere(overlap)
    chosen = pairs[np.random.RandomState(1234).permutation(len(pairs))[: choice.limit]]
    return Pairing(views, [(a, b) for a, b in chosen.tolist()])
