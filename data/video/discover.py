"""Recognises the clips in a file or a folder tree."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

from common.errors import UserError
from common.file_checks import wrong_type_hint
from common.files import list_folder, walk
from common.logging import counted, log
from data.cache import file_stamp
from data.images import IMAGE_SUFFIXES
from data.splits import declared_split, split_word
from data.video.arrays import ARRAY_SUFFIXES, array_sources
from data.video.sources import (
    VIDEO_SUFFIXES,
    VideoCollection,
    VideoSource,
    frames_source,
    video_source,
)
from data.video.synthetic import DigitPool, is_idx_images, read_idx_images

SplitLoader = Callable[[], VideoCollection | DigitPool]
"""One split of the data, which is listed only if it is asked for."""

_BAIR_FOLDER = re.compile(r"traj_\d+_to_\d+")
_CITYSCAPES_FRAME = re.compile(r"(.+_\d{6})_(\d{6})_leftImg8bit")
_CITYSCAPES_SNIPPET = 30
_CITYSCAPES_EPOCH = 45_000


def find_videos(
    spec: str, side: int, time_axis: int | None = None, columns: Sequence[str] = ()
) -> tuple[SplitLoader, SplitLoader | None]:
    """The splits of a file, a folder or `hf:NAME`. `side` chooses among stored frame sizes."""
    if spec.startswith("hf:"):
        from data.video.hub import find_in_hub  # `datasets` takes a second to import

        return find_in_hub(spec, columns)
    return find_in_files(Path(spec).expanduser(), side, time_axis)


def find_in_files(
    path: Path, side: int, time_axis: int | None
) -> tuple[SplitLoader, SplitLoader | None]:
    """The data at `path` and, if it has a split of its own, the held-out part."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Name a video, an array file, a folder or hf:NAME.")
    if path.is_file():
        return _in_file(path, time_axis)

    entries = list_folder(path)
    if idx_files := [entry for entry in entries if is_idx_images(entry)]:
        train, val = declared_split((split_word(f.name), f) for f in idx_files) or (idx_files, [])
        return partial(_digits, train[0]), partial(_digits, val[0]) if val else None

    # The original prepares Cityscapes as train_64, test_64, train_128 and test_128.
    for stored in (64, 128) if side <= 64 else (128, 64):
        if (prepared := path / f"train_{stored}").is_dir():
            test = path / f"test_{stored}"
            listed = partial(_footage, time_axis=time_axis, cityscapes=True)
            return partial(listed, [prepared]), partial(listed, [test]) if test.is_dir() else None

    usable = [
        e for e in entries if e.suffix.lower() in VIDEO_SUFFIXES | ARRAY_SUFFIXES or e.is_dir()
    ]
    train, val = declared_split((entry.stem, entry) for entry in usable) or ([], [])
    if val:  # without it, a `train` among others is more likely a railway
        if unused := [entry.name for entry in usable if entry not in train + val]:
            log.info(f"{path} has its own split; not used: {', '.join(unused)}")
        return partial(_footage, train, time_axis), partial(_footage, val, time_axis)
    if len(usable) == 1 and not _frame_runs(entries):  # a folder that only wraps the data
        return find_in_files(usable[0], side, time_axis)
    return partial(_footage, [path], time_axis), None


def sources_at(path: Path, time_axis: int | None = None) -> list[VideoSource]:
    """Every video in a file or under a folder, in natural path order."""
    if path.is_file() and path.suffix.lower() not in ARRAY_SUFFIXES:
        return [video_source(path)]  # named on its own, it is tried whatever its suffix
    others: list[Path] = []
    sources = list(_sources_under(path, time_axis, others))
    if sources and others:
        log.info(f"passed over {counted(len(others), 'file')} of other kinds, such as {others[0]}")
    return sources


def single_source(path: Path) -> VideoSource:
    """The one video at `path`."""
    sources = sources_at(path)
    if len(sources) != 1:
        raise UserError(
            f"{path} holds {counted(len(sources), 'clip')}. Name one video, one folder of "
            "numbered frames, or an array of one clip; several can follow one another."
            + ("" if sources else wrong_type_hint(path))
        )
    return sources[0]


def _in_file(path: Path, time_axis: int | None) -> tuple[SplitLoader, SplitLoader | None]:
    if is_idx_images(path):
        return partial(_digits, path), None
    if path.suffix.lower() not in ARRAY_SUFFIXES:
        return partial(_footage, [path], time_axis), None
    clips = array_sources(path, time_axis)
    split = declared_split((split_word(key), source) for key, source in clips)
    train, val = split or ([source for _, source in clips], [])
    return partial(VideoCollection, str(path), train), partial(
        VideoCollection, str(path), val
    ) if val else None


def _digits(path: Path) -> DigitPool:
    return DigitPool(str(path), read_idx_images(path))


def _footage(paths: list[Path], time_axis: int | None, cityscapes: bool = False) -> VideoCollection:
    sources = [source for path in paths for source in sources_at(path, time_axis)]
    if not sources:
        files = (file for file in paths[0].rglob("*") if file.is_file())
        found = f"such as {other.name}" if (other := next(files, None)) else ""
        raise UserError(
            f"{paths[0]} holds no clips: it {'only has other files, ' if found else 'is empty'}"
            f"{found}. Expected videos, folders of numbered frames, .npy, .npz or HDF5 arrays, "
            f"or MNIST's idx files.{wrong_type_hint(paths[0])}"
        )
    first = Path(sources[0].name)
    if cityscapes or _CITYSCAPES_FRAME.fullmatch(first.stem):
        origin = f"Cityscapes at {paths[0]}"
        return VideoCollection(origin, sources, antialias=False, epoch=_CITYSCAPES_EPOCH)
    if _BAIR_FOLDER.fullmatch(first.parent.name):
        return VideoCollection(f"BAIR at {paths[0]}", sources, antialias=False)
    return VideoCollection(str(paths[0]), sources)


def _sources_under(root: Path, time_axis: int | None, others: list[Path]) -> Iterator[VideoSource]:
    """Yield the videos under `root`, and append every file of an unknown kind to `others`."""
    for path, entries in walk(root, _is_image, once=True):
        suffix = path.suffix.lower()
        if entries is not None:
            if {path / "config.yaml", path / "train.log"} <= set(entries):
                entries.clear()  # a run folder, whose images are not data
            runs = _frame_runs(entries)
            for files in runs:
                alone = len(runs) == 1 and not _CITYSCAPES_FRAME.fullmatch(files[0].stem)
                yield frames_source(str(path if alone else files[0]), files)
        elif suffix in VIDEO_SUFFIXES:
            yield video_source(path)
        elif suffix in ARRAY_SUFFIXES:
            try:
                yield from (source for _, source in array_sources(path, time_axis))
            except UserError as error:
                unreadable = partial(_unreadable, error)
                yield VideoSource(str(path), file_stamp(path), unreadable, grey=True)
        elif suffix not in IMAGE_SUFFIXES:  # a frame has been dealt with by its folder
            others.append(path)


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def _unreadable(error: UserError) -> NoReturn:
    raise error


def _frame_runs(entries: list[Path]) -> list[list[Path]]:
    """A folder's pictures as clips: those whose names differ only in their numbers form one."""
    groups: dict[str, list[Path]] = {}
    snippets: list[list[Path]] = []
    expected = None
    for file in entries:
        if file.suffix.lower() not in IMAGE_SUFFIXES:
            continue
        if frame := _CITYSCAPES_FRAME.fullmatch(file.stem):
            # A Cityscapes sequence can hold several snippets, so a jump in the numbers starts one.
            if (frame[1], int(frame[2])) != expected or len(snippets[-1]) == _CITYSCAPES_SNIPPET:
                snippets.append([])
            snippets[-1].append(file)
            expected = (frame[1], int(frame[2]) + 1)
        elif re.search(r"\d", file.stem):
            groups.setdefault(re.sub(r"\d+", "#", file.stem), []).append(file)
    return snippets + [files for files in groups.values() if len(files) > 1]
