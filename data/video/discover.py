"""Recognises the layout of video data in a file or a folder tree, and lists its videos."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

from common.errors import UserError
from common.file_checks import wrong_type_hint
from common.files import list_folder, raise_if_fatal, walk
from common.flags import reading_options
from common.logging import counted, log
from common.safe_load import text_lines
from data.cache import file_stamp
from data.files import report_skipped
from data.images import IMAGE_SUFFIXES
from data.splits import declared_split, split_word
from data.video.arrays import ARRAY_SUFFIXES, array_sources
from data.video.sources import (
    VIDEO_SUFFIXES,
    VideoCollection,
    VideoSource,
    frames_source,
    video_source,
    warn_of_caveats,
)
from data.video.synthetic import DigitPool, is_idx_images, read_idx_images

SplitLoader = Callable[[], VideoCollection | DigitPool]
"""A function that lists one split of the data, so that an unused split is never listed."""

_BAIR_FOLDER = re.compile(r"traj_\d+_to_\d+")
_CITYSCAPES_FRAME = re.compile(r"(.+_\d{6})_(\d{6})_leftImg8bit")
_CITYSCAPES_SNIPPET = 30  # frames
_CITYSCAPES_EPOCH = 45_000  # training samples
_VIMEO_LISTS = ("sep_{}list.txt", "tri_{}list.txt")

# The words by which a folder's or a file's name says that it was derived from the one beside it,
# and those by which two such names may differ as well.
_DERIVED_WORD = re.compile(
    r"(matlab|bi|bd|lr)*x[2348]|[2348]x|lr|lq|low(res)?|bicubic|blur(red)?|comp(ressed)?|downs[a-z]+"
    r"|(mask|label|annotation|segmentation)s?|seg|depth|flow"
)
_NEUTRAL_WORD = re.compile(
    r"hr|hq|gt|sharp|high(res)?|res(olution)?|target|original|rgb|gamma|(jpeg)?images?|imgs?"
    r"|frames|videos?|sequences|sub"
)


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
    named = [(entry.stem, entry) for entry in usable]
    if not reading_options().legacy:
        for template in _VIMEO_LISTS:
            train_list, test_list = (path / template.format(x) for x in ("train", "test"))
            if train_list.is_file():
                load_val = partial(_listed_videos, test_list) if test_list.is_file() else None
                return partial(_listed_videos, train_list), load_val
        named = _split_names(usable)
    train, val = declared_split(named) or ([], [])
    if val:  # without a validation split, `train` is more likely to be videos of trains
        unused = [entry.name for entry in usable if entry not in train + val]
        if unused:
            log.info(f"{path} has its own split; not used as clips: {', '.join(unused)}")
        return partial(_collect_videos, train, time_axis), partial(_collect_videos, val, time_axis)
    if len(usable) == 1 and not _frame_sequences(entries):  # a folder that only wraps the data
        return find_in_files(usable[0], side, time_axis)
    return partial(_collect_videos, [path], time_axis), None


def _words(path: Path) -> list[str]:
    return re.findall(r"[^\W_]+", (path.stem if _is_data_file(path) else path.name).lower())


def content_words(path: Path) -> tuple[str, ...]:
    """The words of a name, less those such as `hr`, `bicubic` or `x4` that only say which copy."""
    return tuple(
        re.sub(r"(?<=\d)x[2348]$", "", word)  # as in 0001x4
        for word in _words(path)
        if not (_NEUTRAL_WORD.fullmatch(word) or _DERIVED_WORD.fullmatch(word))
    )


def _is_data_file(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES | ARRAY_SUFFIXES | IMAGE_SUFFIXES


def _derived_copies(siblings: list[Path]) -> set[Path]:
    """Those of a folder's entries whose names make them LR copies or masks of another one.

    Examples are `train_blur` beside `train_sharp`, `BIx4` beside `GT`, and `a_mask.mp4` beside
    `a.mp4`. A clip called `motion_blur` is none, since there is no `motion` beside it.
    """
    if reading_options().legacy:
        return set()
    originals, marked = set(), {}
    for path in siblings:
        words = [word for word in _words(path) if not _NEUTRAL_WORD.fullmatch(word)]
        rest = tuple(word for word in words if not _DERIVED_WORD.fullmatch(word))
        # Vimeo-90K's test set has its bicubic copies in `input`.
        if len(rest) < len(words) or (words == ["input"] and path.with_name("target") in siblings):
            marked[path] = () if words == ["input"] else rest
        else:
            originals.add(rest)
    return {path for path, rest in marked.items() if rest in originals or (originals and not rest)}


def _split_names(entries: list[Path]) -> list[tuple[str, Path]]:
    """Name each entry by its split, if two names differ only in that, as `train_a` and `val_a`."""
    derived = _derived_copies(entries)
    entries = [entry for entry in entries if entry not in derived]
    exact = [(entry.stem, entry) for entry in entries]
    if (declared_split(exact) or ([], []))[1]:
        return exact
    by_rest: dict[tuple[str, ...], list[tuple[str, Path]]] = {}
    for entry in entries:
        word = split_word(entry.stem)
        by_rest.setdefault(tuple(x for x in _words(entry) if x != word), []).append((word, entry))
    if any((declared_split(group) or ([], []))[1] for group in by_rest.values()):
        # What names no split is trained on, as it would be without the split.
        return [(split_word(entry.stem) or "train", entry) for entry in entries]
    return exact


def _listed_videos(file: Path) -> VideoCollection:
    """The clips that one of Vimeo-90K's lists names, which lie under `sequences` or `target`."""
    folders = (file.with_name(name) for name in ("sequences", "target", "GT"))
    root = next((folder for folder in folders if folder.is_dir()), file.parent)
    names = dict.fromkeys(line.replace("\\", "/") for _, line in text_lines(file) if line)
    sources, missing = [], []
    for folder in (root / name for name in names):
        sequences = _frame_sequences(list_folder(folder)) if folder.is_dir() else []
        sources += [frames_source(str(folder), files) for files in sequences[:1]]
        missing += [] if sequences else [f"{file} lists {folder}, which has no frames."]
    what = f"{counted(len(missing), 'clip')} of {file}"
    report_skipped(missing[:5], what, remaining=len(sources), failure=f"{file} names no clip.")
    return VideoCollection(str(file), sources)


def sources_at(path: Path, time_axis: int | None = None) -> list[VideoSource]:
    """List every video in a file or under a folder, in natural path order."""
    if path.is_file() and path.suffix.lower() not in ARRAY_SUFFIXES:
        return [video_source(path)]  # a file that the user names is tried whatever its suffix
    unknown_files: list[Path] = []
    derived: list[Path] = []
    sources = list(_sources_under(path, time_axis, unknown_files, derived))
    if derived:
        more = f" and {len(derived) - 3:,} more" if len(derived) > 3 else ""
        log.warning(
            "not used as clips, being named like low-resolution copies or masks of the videos "
            f"beside them: {', '.join(map(str, derived[:3]))}{more}. "
            "To use one, name it or rename it."
        )
    if sources and unknown_files:
        count = counted(len(unknown_files), "file")
        log.info(f"ignored {count} of other kinds, such as {unknown_files[0]}")
    return sources


def still_images(path: Path) -> list[VideoSource]:
    """A source for each image, if `path` is one, or a folder of them with no numbered sequence."""
    entries = list_folder(path) if path.is_dir() else [path] * path.is_file()
    images = [entry for entry in entries if _is_image(entry)]
    others = [entry for entry in entries if entry.is_dir() or _is_data_file(entry)]
    if len(others) > len(images) or _frame_sequences(images):
        return []
    copies = _derived_copies(images)
    return [frames_source(str(file), [file]) for file in images if file not in copies]


def single_source(path: Path) -> VideoSource:
    """Return the only video at `path`. It is an error if there are none or several."""
    sources = sources_at(path)
    if len(sources) != 1:
        raise UserError(
            f"{path} holds {counted(len(sources), 'clip')}. Name one video, one folder of "
            "numbered frames, or an array of one clip; you can pass several such inputs."
            + ("" if sources else wrong_type_hint(path))
        )
    warn_of_caveats([(sources[0].name, sources[0].caveats())])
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
    root: Path, time_axis: int | None, unknown_files: list[Path], derived: list[Path]
) -> Iterator[VideoSource]:
    """Yield the videos under `root`. What is passed over goes to `unknown_files` and `derived`."""
    for path, entries in walk(root, _is_image, once=True):
        suffix = path.suffix.lower()
        if entries is not None:
            if {path / "config.yaml", path / "train.log"} <= set(entries):
                entries.clear()  # a run folder, whose images are not data
            sequences = _frame_sequences(entries)
            videos = [e for e in entries if not _is_image(e) and (_is_data_file(e) or e.is_dir())]
            copies = _derived_copies([*videos, *(files[0] for files in sequences)])
            derived += sorted(copies)
            entries[:] = [entry for entry in entries if entry not in copies]
            sequences = [files for files in sequences if files[0] not in copies]
            for files in sequences:
                alone = len(sequences) == 1 and not _CITYSCAPES_FRAME.fullmatch(files[0].stem)
                yield frames_source(str(path if alone else files[0]), files)
        elif suffix in VIDEO_SUFFIXES:
            yield video_source(path)
        elif suffix in ARRAY_SUFFIXES:
            try:
                yield from (source for _, source in array_sources(path, time_axis))
            except UserError as error:
                raise_if_fatal(error)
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
