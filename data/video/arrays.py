"""Clips stored as arrays in `.npy`, `.npz` and HDF5 files."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import ZipFile, ZipInfo

import numpy as np

from common.errors import UserError, reason
from common.file_checks import FRAME_LIMIT, expansion_limit, read_error
from common.files import cache_root, natural_key, suppress_bad_input
from common.flags import reading_options
from common.logging import log
from common.safe_load import read_arrays
from common.sampling import keyed_seed
from data.cache import file_stamp, load_or_build
from data.files import OpenFiles, PooledFile, check_stored_size
from data.images import uint8_scale
from data.video.sources import FrameReader, VideoSource

ARRAY_SUFFIXES = {".npy", ".npz", ".h5", ".hdf5"}
_CHANNELS = (1, 3, 4)
_MAX_SCANNED = 2**30  # bytes of an array that are read to find its bit depth
_MAX_HELD = 2**24  # bytes of an archive that is read into memory, and not unpacked
_READ_ERRORS = (OSError, ValueError, KeyError, RuntimeError)  # what h5py raises for a bad file

Array = Any  # a NumPy array or an HDF5 dataset; both load only the slice that is indexed


class _ArrayFile(PooledFile[dict[str, Array]]):
    """A file whose `handle` is its arrays, by key."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def _open(self) -> dict[str, Array]:
        try:
            return dict(_stored_arrays(self.path))
        except _READ_ERRORS as error:
            raise read_error(self.path, error, "an array file") from error


class _Archive(_ArrayFile):
    """A `.npz` file. Few are kept, since a small one is held in memory."""

    pool = OpenFiles(4)


def array_sources(path: Path, time_axis: int | None = None) -> list[tuple[str, VideoSource]]:
    """List the clips in an array file, each with the key of the array that holds it."""
    file = (_Archive if path.suffix.lower() == ".npz" else _ArrayFile)(path)
    try:
        clips = [
            (key, source)
            for key, array in file.handle.items()
            if _holds_frames(array)
            for source in _clip_sources(file, key, time_axis)
        ]
    except _READ_ERRORS as error:
        raise read_error(path, error, "an array file") from error
    if not clips:
        raise UserError(
            f"{path} has no array of frames. Expected numbers of shape (clips, time, height, "
            "width), with or without a channel axis; one video needs no clip axis."
        )
    return clips


def _stored_arrays(path: Path) -> Iterator[tuple[str, Array]]:
    """Yield each array of a file with its key, which is empty for a `.npy` file."""
    if path.suffix.lower() in (".h5", ".hdf5"):
        import h5py

        file = h5py.File(path, "r", locking=False)
        keys: list[str] = []
        file.visit(keys.append)
        items = ((key, file[key]) for key in sorted(keys, key=natural_key))
        for key, item in items:
            if isinstance(item, h5py.Dataset):
                check_stored_size(item, path)
                yield key, item
        return
    stored = _unpacked(path) or read_arrays(path, mapped=True)
    if isinstance(stored, np.ndarray):
        yield "", stored
    else:
        yield from stored.items()


def _unpacked(path: Path) -> dict[str, Array]:
    """A large archive's arrays, memory-mapped from a copy in the cache. Empty for other files."""
    members: list[ZipInfo] = []
    with suppress_bad_input(Exception), ZipFile(path) as archive:  # `read_arrays` says what it is
        members = archive.infolist()
    size = sum(member.file_size for member in members)
    if size <= _MAX_HELD or not all(member.filename.endswith(".npy") for member in members):
        return {}
    expansion_limit(path).check(size, path)

    def build(staged: Path) -> None:
        staged.mkdir()
        for number, member in enumerate(members):
            with (staged / f"{number}.npy").open("wb") as copy:
                copy.writelines(_chunks(path, member))
            try:
                read_arrays(staged / f"{number}.npy", mapped=True)
            except UserError as error:
                raise read_error(path, error.__cause__ or error, "a NumPy file") from error

    def load(folder: Path) -> dict[str, Array]:
        return {
            member.filename.removesuffix(".npy"): read_arrays(folder / f"{number}.npy", mapped=True)
            for number, member in enumerate(members)
        }

    return load_or_build(
        cache_root() / "arrays" / f"{keyed_seed(file_stamp(path)):016x}", load, build
    )


def _chunks(path: Path, member: ZipInfo) -> Iterator[bytes]:
    try:
        with ZipFile(path) as archive, archive.open(member) as file:
            yield from iter(partial(file.read, 2**20), b"")
    except Exception as error:  # zip and zlib raise many types of error
        raise read_error(path, error, "a NumPy file") from error


def _holds_frames(array: Array) -> bool:
    """Whether an array holds images, and not the actions, labels or states stored beside them."""
    if array.dtype.kind not in "buif" or not 3 <= array.ndim <= 5 or not array.size:
        return False
    channels_last = array.ndim > 3 and array.shape[-1] in _CHANNELS
    return bool(min(array.shape[-3:-1] if channels_last else array.shape[-2:]) >= 16)


def _clip_sources(file: _ArrayFile, key: str, time_axis: int | None) -> list[VideoSource]:
    """Make a source for each clip of one array."""
    path, array = file.path, file.handle[key]
    name = f"{path}:{key}" if key else str(path)
    axes = _infer_axes(name, array, time_axis)
    FRAME_LIMIT.check(array.shape[axes.index("h")] * array.shape[axes.index("w")], name)
    scale = _infer_scale(name, array)
    grey = "c" not in axes or array.shape[axes.index("c")] == 1
    stamp = f"{file_stamp(path)} {key} {axes} {scale}"
    read = partial(_frame_readers, name, file, key, axes, scale)
    if "n" not in axes:
        return [VideoSource(name, stamp, partial(read, 0), grey, [path])]
    count = array.shape[axes.index("n")]
    files = [path]
    return [VideoSource(f"{name}[{n}]", stamp, partial(read, n), grey, files) for n in range(count)]


def _infer_axes(name: str, array: Array, time_axis: int | None) -> str:
    """Infer an array's layout as one letter per axis: n for clips, t for time, and c, h and w."""
    shape = array.shape
    if array.ndim == 3:
        return "thw"
    # First find the axes of one frame. Those before them are time and, perhaps, clips.
    if shape[-1] in _CHANNELS:
        frame_axes = "hwc"
    elif shape[-3] in _CHANNELS:
        frame_axes = "chw"
    else:
        frame_axes = "hw"
    if array.ndim == 4 and frame_axes == "chw" and (time_axis is not None or shape[1] == 4):
        frame_axes = "hw"  # greyscale clips so short that time looks like a channel axis
    if array.ndim == len(frame_axes) + 1:
        if frame_axes == "chw" and shape[1] == 3:
            log.info(f"{name}: reading {shape} as one RGB video; --time-axis 1 reads grey clips")
        return "t" + frame_axes
    if array.ndim == len(frame_axes) + 2:
        if time_axis is None and _time_comes_first(array):
            log.info(f"{name}: reading {shape} as time first; --time-axis 1 reads clips first")
            time_axis = 0
        if shape[0] == 3 and frame_axes == "hw" and time_axis is None:
            log.warning(
                f"{name}: reading {shape} as 3 grey clips. If it is one RGB video with the "
                "channels before time, store it with a clip axis in front"
            )
        return ("tn" if time_axis == 0 else "nt") + frame_axes
    if shape[1] in _CHANNELS:
        return "ncthw"
    raise UserError(f"{name} has shape {shape}, with no axis of 1, 3 or 4 channels.")


def _time_comes_first(array: Array) -> bool:
    """Guess whether the first two axes are (time, clips) and not (clips, time).

    Consecutive frames are more alike than consecutive clips. If that does not settle it, assume
    that clips are short and that there are many of them.
    """
    first, second = array.shape[:2]
    if min(first, second) == 1:
        return bool(second == 1)
    corner = np.asarray(array[:6, :6], np.float32)
    along_first, along_second = (np.abs(np.diff(corner, axis=a)).mean() for a in (0, 1))
    if min(along_first, along_second) < 0.9 * max(along_first, along_second):
        return bool(along_first < along_second)
    return bool(first <= 30 < second)


def _infer_scale(name: str, array: Array) -> float:
    """Infer the factor that scales an array to 0..255, from a few evenly spaced slices."""
    if array.dtype == np.uint8:
        return 1.0
    step = math.ceil(len(array) / 8)
    slices = (array[i] for i in range(0, len(array), step))
    bounds = np.array([(part.min(), part.max()) for part in slices], np.float64)
    options = reading_options()
    may_be_dark = array.dtype.itemsize == 2 and array.dtype.kind == "u" and bounds.max() < 2**14
    if may_be_dark and array.nbytes <= _MAX_SCANNED and not (options.bits or options.legacy):
        bounds[0, 1] = max(part.max() for part in array)  # the brightest slice decides the depth
    try:
        return uint8_scale(array.dtype, bounds.min(), bounds.max(), name)
    except ValueError as error:
        raise UserError(f"{name} holds {error}.") from error


def _frame_readers(
    name: str, file: _ArrayFile, key: str, axes: str, scale: float, clip: int
) -> list[FrameReader]:
    array = file.handle[key]
    times = range(array.shape[axes.index("t")])
    return [partial(_read_frame, name, array, axes, scale, clip, time) for time in times]


def _read_frame(
    name: str, array: Array, axes: str, scale: float, clip: int, time: int
) -> np.ndarray:
    """Read one frame as uint8 (height, width, channels), without any alpha channel."""
    position = {"n": clip, "t": time}
    where = f"{name}: frame {time} of clip {clip}"
    try:
        frame = np.asarray(array[tuple(position.get(axis, slice(None)) for axis in axes)])
    except _READ_ERRORS as error:
        raise UserError(f"{where} cannot be read: {reason(error)}.") from error
    frame = np.moveaxis(frame, 0, -1) if "c" in axes[:-1] else np.atleast_3d(frame)
    if frame.dtype == np.uint8:
        return frame[..., :3]
    scaled = frame[..., :3].astype(np.float32) * scale
    limit = 256 if scale < 1 else 384  # floats may overshoot a little, and bits may not
    if not (scaled.min() > -32 and scaled.max() < limit):  # negated so that NaN is refused too
        advice = " Give the bit depth with --bits." if frame.dtype.kind in "iu" else ""
        raise UserError(f"{where} is not within 0..{255 / scale:g}.{advice}")
    return scaled.round().clip(0, 255).astype(np.uint8)
