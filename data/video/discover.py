"""Recognises the layout of video data in a file or a folder tree, and lists its videos."""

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
"""A function that lists one split of the data, so that an unused split is never listed."""

_BAIR_FOLDER = re.compile(r"traj_\d+_to_\d+")
_CITYSCAPES_FRAME = re.compile(r"(.+_\d{6})_(\d{6})_leftImg8bit")
_CITYSCAPES_SNIPPET = 30  # frames
_CITYSCAPES_EPOCH = 45_000  # training samples


def find_videos(
    spec: str, side: int, time_axis: int | None = None, columns: Sequence[str] = ()
) -> tuple[SplitLoader, SplitLoader | None]:
    """Find the training split and any validation split of a file, a folder or `hf:NAME`.

    `side` is the frame size wanted. It chooses between the stored sizes of preprocessed Cityscapes.
    """
    if spec.startswith("hf:"):
        from data.video.hub import find_in_hub  # `datasets` takes a second to import

        return find_in_hub(spec, columns)
    return find_in_files(Path(spec).expanduser(), side, time_axis)


def find_in_files(
    path: Path, side: int, time_axis: int | None
) -> tuple[SplitLoader, SplitLoader | None]:
    """Find the training split at a local path, and the validation split if the data has one."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Name a video, an array file, a folder or hf:NAME.")
    if path.is_file():
        return _find_in_single_file(path, time_axis)

    entries = list_folder(path)
    idx_files = [entry for entry in entries if is_idx_images(entry)]
    if idx_files:
        train, val = declared_split((split_word(f.name), f) for f in idx_files) or (idx_files, [])
        return partial(_load_digits, train[0]), partial(_load_digits, val[0]) if val else None

    # The original code preprocesses Cityscapes into train_64, test_64, train_128 and test_128.
    for stored_side in (64, 128) if side <= 64 else (128, 64):
        prepared = path / f"train_{stored_side}"
        if prepared.is_dir():
            test = path / f"test_{stored_side}"
            load = partial(_collect_videos, time_axis=time_axis, cityscapes=True)
            return partial(load, [prepared]), partial(load, [test]) if test.is_dir() else None

    usable = [
        e for e in entries if e.suffix.lower() in VIDEO_SUFFIXES | ARRAY_SUFFIXES or e.is_dir()
    ]
    train, val = declared_split((entry.stem, entry) for entry in usable) or ([], [])
    if val:  # without a validation split, `train` is more likely to be videos of trains
        unused = [entry.name for entry in usable if entry not in train + val]
        if unused:
            log.info(f"{path} has its own split; not used: {', '.join(unused)}")
        return partial(_collect_videos, train, time_axis), partial(_collect_videos, val, time_axis)
    if len(usable) == 1 and not _frame_sequences(entries):  # a folder that only wraps the data
        return find_in_files(usable[0], side, time_axis)
    return partial(_collect_videos, [path], time_axis), None


def sources_at(path: Path, time_axis: int | None = None) -> list[VideoSource]:
    """List every video in a file or under a folder, in natural path order."""
    if path.is_file() and path.suffix.lower() not in ARRAY_SUFFIXES:
        return [video_source(path)]  # a file that the user names is tried whatever its suffix
    unknown_files: list[Path] = []
    sources = list(_sources_under(path, time_axis, unknown_files))
    if sources and unknown_files:
        count = counted(len(unknown_files), "file")
        log.info(f"ignored {count} of other kinds, such as {unknown_files[0]}")
    return sources


def single_source(path: Path) -> VideoSource:
    """Return the only video at `path`. It is an error if there are none or several."""
    sources = sources_at(path)
    if len(sources) != 1:
        raise UserError(
            f"{path} holds {counted(len(sources), 'clip')}. Name one video, one folder of "
            "numbered frames, or an array of one clip; you can pass several such inputs."
            + ("" if sources else wrong_type_hint(path))
        )
    return sources[0]


def _find_in_single_file(
    path: Path, time_axis: int | None
) -> tuple[SplitLoader, SplitLoader | None]:
    """Find the splits of one file. The keys of an array file may name them, as in `x_train`."""
    if is_idx_images(path):
        return partial(_load_digits, path), None
    if path.suffix.lower() not in ARRAY_SUFFIXES:
        return partial(_collect_videos, [path], time_axis), None
    clips = array_sources(path, time_axis)
    split = declared_split((split_word(key), source) for key, source in clips)
    train, val = split or ([source for _, source in clips], [])
    collection = partial(VideoCollection, str(path))
    return partial(collection, train), partial(collection, val) if val else None


def _load_digits(path: Path) -> DigitPool:
    return DigitPool(str(path), read_idx_images(path))


def _collect_videos(
    paths: list[Path], time_axis: int | None, cityscapes: bool = False
) -> VideoCollection:
    """Collect the videos at `paths`, with the settings of Cityscapes or BAIR if recognised."""
    sources = [source for path in paths for source in sources_at(path, time_axis)]
    if not sources:
        files = (file for file in paths[0].rglob("*") if file.is_file())
        example = next(files, None)
        found = f"only has other files, such as {example.name}" if example else "is empty"
        raise UserError(
            f"{paths[0]} holds no clips: it {found}. Expected videos, folders of numbered frames, "
            f".npy, .npz or HDF5 arrays, or MNIST's idx files.{wrong_type_hint(paths[0])}"
        )
    first = Path(sources[0].name)
    if cityscapes or _CITYSCAPES_FRAME.fullmatch(first.stem):
        origin = f"Cityscapes at {paths[0]}"
        return VideoCollection(origin, sources, antialias=False, epoch=_CITYSCAPES_EPOCH)
    if _BAIR_FOLDER.fullmatch(first.parent.name):
        return VideoCollection(f"BAIR at {paths[0]}", sources, antialias=False)
    return VideoCollection(str(paths[0]), sources)


def _sources_under(
    root: Path, time_axis: int | None, unknown_files: list[Path]
) -> Iterator[VideoSource]:
    """Yield the videos under `root`, and append files of other kinds to `unknown_files`."""
    for path, entries in walk(root, _is_image, once=True):
        suffix = path.suffix.lower()
        if entries is not None:
            if {path / "config.yaml", path / "train.log"} <= set(entries):
                entries.clear()  # a run folder, whose images are not data
            sequences = _frame_sequences(entries)
            for files in sequences:
                alone = len(sequences) == 1 and not _CITYSCAPES_FRAME.fullmatch(files[0].stem)
                yield frames_source(str(path if alone else files[0]), files)
        elif suffix in VIDEO_SUFFIXES:
            yield video_source(path)
        elif suffix in ARRAY_SUFFIXES:
            try:
                yield from (source for _, source in array_sources(path, time_axis))
            except UserError as error:
                # Defer the error, so that this file is reported with the other unreadable videos.
                unreadable = partial(_raise, error)
                yield VideoSource(str(path), file_stamp(path), unreadable, grey=True)
        elif suffix not in IMAGE_SUFFIXES:  # images were handled with their folder
            unknown_files.append(path)


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def _raise(error: UserError) -> NoReturn:
    raise error


def _frame_sequences(entries: list[Path]) -> list[list[Path]]:
    """Group a folder's images into videos: names that differ only in their numbers form one."""
    groups: dict[str, list[Path]] = {}
    snippets: list[list[Path]] = []
    expected = None
    for file in entries:
        if file.suffix.lower() not in IMAGE_SUFFIXES:
            continue
        match = _CITYSCAPES_FRAME.fullmatch(file.stem)
        if match:
            sequence, number = match[1], int(match[2])
            # A Cityscapes sequence can hold several snippets, so a jump in the numbers starts one.
            if (sequence, number) != expected or len(snippets[-1]) == _CITYSCAPES_SNIPPET:
                snippets.append([])
            snippets[-1].append(file)
            expected = (sequence, number + 1)
        elif re.search(r"\d", file.stem):
            groups.setdefault(re.sub(r"\d+", "#", file.stem), []).append(file)
    return snippets + [files for files in groups.values() if len(files) > 1]
