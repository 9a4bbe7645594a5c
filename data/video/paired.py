"""Pairs HR videos with LR copies, and knows where REDS, Vimeo-90K and Vid4 keep those."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from operator import eq
from pathlib import Path

from common.errors import UserError
from common.files import list_folder
from common.logging import counted
from data.files import report_skipped
from data.splits import canonical_split, split_word
from data.video.discover import content_words, sources_at
from data.video.seek import scan_videos
from data.video.sources import UsableVideo, VideoCollection, VideoSource, readable_videos

_VID4 = {"calendar", "city", "foliage", "walk"}
_DEEPEST = 5  # trailing parts of two paths that are compared


@dataclass(frozen=True)
class PairedCollection(VideoCollection):
    """HR videos, with the LR copy of each at the same index of `low_res`."""

    low_res: list[VideoSource] = field(default_factory=list)
    scale: int = 4
    high_res_origin: str = ""

    def without_copies(self) -> VideoCollection:
        """The same HR videos, in the same order."""
        return VideoCollection(self.high_res_origin, self.sources)


def is_vid4(sources: Sequence[VideoSource]) -> bool:
    """Whether these are the four clips of Vid4, which is a test set."""
    return sorted(Path(source.name).stem.lower() for source in sources) == sorted(_VID4)


def official_low_res(root: Path, high_res: VideoCollection, scale: int) -> Path | None:
    """The folder under `root` in which a benchmark keeps the bicubic LR copies of `high_res`."""
    known = rf"\w*_bicubic|bix{scale}|\w*lrx{scale}" + "|low_resolution" * (scale == 4)
    folders = [x for x in Path(high_res.sources[0].name).parents if x.is_relative_to(root)]
    for folder in folders[:-1]:  # each of these may lie beside its LR copy
        beside = folder.parent
        # REDS has train/train_sharp and train/train_sharp_bicubic/X4, beside train_blur_bicubic.
        for copy in list_folder(beside):
            name = copy.name.lower()
            is_copy = content_words(copy) == content_words(folder) and "blur" not in name
            if copy != folder and is_copy and re.fullmatch(known, name) and copy.is_dir():
                by_scale = {x.name.lower(): x for x in list_folder(copy)}
                if not by_scale.keys() & {"x2", "x3", "x4", "x8"}:
                    if str(scale) in name or scale == 4:
                        return copy
                elif f"x{scale}" in by_scale:
                    return by_scale[f"x{scale}"]
    return None


def pair_up(high_res: VideoCollection, folder: Path, scale: int) -> PairedCollection:
    """Find each video's LR copy under `folder`, by how their paths end.

    Suffixes, letter case and words such as `hr`, `bicubic` or `x4` are ignored.
    """
    if not folder.exists():
        raise UserError(f"{folder} does not exist. Name the folder of the LR videos.")
    other_scale = re.compile(rf"x(?!{scale})[2348]", re.IGNORECASE)
    copies = [
        source
        for source in sources_at(folder)
        if not any(map(other_scale.fullmatch, Path(os.path.relpath(source.name, folder)).parts))
    ]
    # The LR folder may lie inside the HR one.
    names = {source.name for source in copies}
    high_res = replace(high_res, sources=[x for x in high_res.sources if x.name not in names])
    partners = dict(_matches(high_res.sources, copies))
    alone = [
        f"{source.name} has no LR copy of the same name in {folder}."
        for number, source in enumerate(high_res.sources)
        if number not in partners
    ]
    failure = f"no video of {high_res.origin} is paired. Check --lr-data and --val-lr-data:"
    what = f"{counted(len(alone), 'video')} without an LR copy"
    report_skipped(alone[:5], what, remaining=len(partners), failure=failure)
    return PairedCollection(
        f"{high_res.origin}, paired with {folder}",
        [high_res.sources[number] for number in sorted(partners)],
        low_res=[copies[partners[number]] for number in sorted(partners)],
        scale=scale,
        high_res_origin=high_res.origin,
    )


def _matches(*sides: list[VideoSource]) -> Iterator[tuple[int, int]]:
    """Pairs of indices whose paths alone end alike. The longest common endings come first."""
    paths = [[Path(source.name) for source in side] for side in sides]
    keys = [
        [[*filter(None, map(content_words, map(Path, x.parts)))] for x in side] for side in paths
    ]
    left = [set(range(len(side))) for side in sides]
    for depth in range(_DEEPEST, 0, -1):
        by_ending: dict[tuple[object, ...], tuple[list[int], list[int]]] = defaultdict(
            lambda: ([], [])
        )
        for side, numbers in enumerate(left):
            for number in numbers:
                by_ending[tuple(keys[side][number][-depth:])][side].append(number)
        for high, low in by_ending.values():
            if len(high) == len(low) == 1 and _in_one_split(paths[0][high[0]], paths[1][low[0]]):
                left[0].remove(high[0])
                left[1].remove(low[0])
                yield high[0], low[0]
    if [*map(len, sides)] == [1, 1] and left[0] and _in_one_split(paths[0][0], paths[1][0]):
        yield 0, 0  # one video on each side needs no common name


def _in_one_split(first: Path, second: Path) -> bool:
    """Whether two paths do not name different splits, as REDS's `train/000` and `val/000` do."""
    shared = sum(takewhile(bool, map(eq, first.parts, second.parts)))
    named = ([*filter(None, map(split_word, path.parts[shared:]))] for path in (first, second))
    return len({canonical_split(words[-1]) for words in named if words}) < 2


def matching_pairs(collection: PairedCollection, videos: list[UsableVideo]) -> list[UsableVideo]:
    """Keep the videos whose LR copies have the same frames, `scale` times smaller."""
    low_res = VideoCollection(f"the LR copies of {collection.origin}", collection.low_res)
    copies = {copy.source: copy for copy in readable_videos(low_res, scan_videos(low_res))}
    kept, problems = [], []
    for video in (video for video in videos if video.source in copies):
        problem = _mismatch(video, copies[video.source], collection.scale)
        problems += [problem] if problem else []
        kept += [] if problem else [video]
    what = f"{counted(len(problems), 'video')} whose LR copy does not fit"
    report_skipped(problems, what, remaining=len(kept), failure="no LR copy fits its video:")
    return kept


def _mismatch(video: UsableVideo, copy: UsableVideo, scale: int) -> str:
    if [x.frames for x in video.pieces] != [x.frames for x in copy.pieces]:
        return (
            f"{video.name} has {counted(video.length, 'readable frame')} and {copy.name} has "
            f"{copy.length}, which are not the same ones."
        )
    for (_, high), (_, low) in zip(video.pieces, copy.pieces, strict=True):
        if low != (high[0] // scale, high[1] // scale):
            ratio = round(high[0] / low[0])
            return (
                f"{video.name} is {high[1]}x{high[0]}, so at --scale {scale} its LR copy must be "
                f"{high[1] // scale}x{high[0] // scale}, but {copy.name} is {low[1]}x{low[0]}."
            ) + f" Add --scale {ratio}." * (ratio != scale and ratio in (2, 3, 4))
    return ""
