"""Videos before they are decoded, and which of their frames can be used."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from common.errors import UserError
from common.logging import counted, log
from common.sampling import keyed_seed
from data.cache import file_stamp
from data.files import report_skipped
from data.images import read_image
from data.splits import every_ninth

VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts", ".mpg", ".mpeg"),
    *(".wmv", ".flv", ".ogv", ".3gp", ".mxf", ".y4m", ".gif", ".vob", ".h264", ".h265", ".hevc"),
}
_READ_AHEAD = 8  # pictures that are decoded at once

T = TypeVar("T")

FrameReader = Callable[[], np.ndarray]
"""Gives one uint8 frame, (height, width, channels), or raises a `UserError`."""

VideoContent = Path | BinaryIO | list[FrameReader]
"""A compressed video, or frames that can each be read on their own."""

Frames = Iterator[np.ndarray | UserError]
"""Frames in order, with an error in place of a part that is unreadable."""

_LEAST_HELD_OUT = 30  # frames, of a single video
_STRAY = 12  # frames
_NAMED = 10  # of the videos that are left out


@dataclass(frozen=True)
class VideoSource:
    """One video: a file, a folder of frames, a row of an array or of a data set."""

    name: str
    stamp: str
    """Changes whenever the frames do."""
    content: Callable[[], VideoContent]
    grey: bool = False

    def frames(self) -> Frames:
        """Every frame, as far as they decode."""
        try:
            content = self.content()
            if isinstance(content, list):
                yield from _read_ahead(content)
            else:
                from data.video.codec import read_video  # PyAV loads only when a video is opened

                yield from read_video(content, self.name)
        except UserError as error:
            yield error


@dataclass(frozen=True)
class VideoCollection:
    """The videos of one split."""

    origin: str
    sources: list[VideoSource]
    antialias: bool = True
    """Off for the benchmarks whose published preparation resizes without it."""
    epoch: int | None = None
    """Training samples an epoch, where a benchmark fixes that."""


def video_source(path: Path) -> VideoSource:
    """A video file."""
    return VideoSource(str(path), file_stamp(path), partial(Path, path))


def frames_source(name: str, files: Sequence[Path]) -> VideoSource:
    """A video that is stored as a picture a frame."""
    return VideoSource(name, f"{keyed_seed(*map(file_stamp, files)):x}", partial(_readers, files))


def _readers(files: Sequence[Path]) -> list[FrameReader]:
    return [partial(read_image, file) for file in files]


def _read_ahead(readers: list[FrameReader]) -> Frames:
    def attempt(read: FrameReader) -> np.ndarray | UserError:
        try:
            return read()
        except UserError as error:
            return error

    with ThreadPoolExecutor(_READ_AHEAD) as pool:
        waiting: deque[Future[np.ndarray | UserError]] = deque()
        for read in readers:
            waiting.append(pool.submit(attempt, read))
            if len(waiting) > _READ_AHEAD:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


def skip_damaged(frames: Iterable[T | UserError]) -> Iterator[T]:
    """The readable frames, with a warning for each unreadable part; an error if there are none."""
    problems, any_frame = [], False
    for frame in frames:
        if isinstance(frame, UserError):
            problems.append(frame)
            continue
        any_frame = True
        while problems:
            log.warning(problems.pop(0))
        yield frame
    if problems and not any_frame:
        raise problems[0]
    for problem in problems:
        log.warning(problem)


@dataclass
class VideoScan:
    """What reading a source to its end showed."""

    pieces: list[list[int]] = field(default_factory=list)
    """[start, stop, height, width] of each run of readable frames of one size."""
    problems: list[str] = field(default_factory=list)

    def note(self, number: int, size: Sequence[int]) -> None:
        """Take note of a readable frame."""
        if self.pieces and self.pieces[-1][1:] == [number, *size]:
            self.pieces[-1][1] += 1
        else:
            self.pieces.append([number, number + 1, *size])

    def watch(self, frames: Frames) -> Iterable[np.ndarray]:
        """Pass on the readable frames, and take note of all."""
        for number, frame in enumerate(frames):
            if isinstance(frame, UserError):
                self.problems.append(str(frame))
            else:
                self.note(number, frame.shape[:2])
                yield frame


class Segment(NamedTuple):
    """Frames that a window may span."""

    frames: range
    size: tuple[int, int]


class UsableVideo(NamedTuple):
    """The usable frames of a source."""

    name: str
    source: int
    """Its place in the footage."""
    pieces: list[Segment]

    @property
    def length(self) -> int:
        """Usable frames."""
        return sum(len(piece.frames) for piece in self.pieces)


def readable_videos(footage: VideoCollection, surveys: Sequence[VideoScan]) -> list[UsableVideo]:
    """The sources that have frames. What is wrong with any is named and counted."""
    videos = [
        UsableVideo(
            source.name, number, [Segment(range(a, b), (h, w)) for a, b, h, w in survey.pieces]
        )
        for number, (source, survey) in enumerate(zip(footage.sources, surveys, strict=True))
        if survey.pieces
    ]
    problems = [problem for survey in surveys for problem in survey.problems]
    damaged = sum(bool(survey.pieces and survey.problems) for survey in surveys)
    what = f"{len(surveys) - len(videos)} of {counted(len(surveys), 'video')} of {footage.origin}"
    what += " as unreadable" + (f", and kept what decodes of {damaged} more" if damaged else "")
    failure = "" if problems else f"{footage.origin} has no frames."
    report_skipped(problems, what, remaining=len(videos), failure=failure)
    return videos


def split_videos(videos: list[UsableVideo]) -> tuple[list[UsableVideo], list[UsableVideo]]:
    """Every ninth video; of a single one, the last ninth, but at least 30 frames and at most half.

    The cut ignores the window's length, so that no later evaluation can reach training frames.
    """
    # A stray of a few frames takes no turn, or it might be all that is held out.
    least = min(_STRAY, max(video.length for video in videos) // 2 + 1)
    strays = [video for video in videos if video.length < least]
    videos = [video for video in videos if video.length >= least]
    if len(videos) > 1:
        kept, held_out = every_ninth(len(videos))
        return [videos[i] for i in kept] + strays, [videos[i] for i in held_out]
    (video,) = videos
    count = video.pieces[-1].frames.stop
    cut = count - max(count // 9, min(_LEAST_HELD_OUT, count // 2))

    def between(start: int, stop: int) -> list[UsableVideo]:
        parts = [(range(max(f.start, start), min(f.stop, stop)), size) for f, size in video.pieces]
        return [video._replace(pieces=[Segment(*part) for part in parts if part[0]])]

    return between(0, cut) + strays, between(cut, count)


def drop_short_segments(
    videos: list[UsableVideo], span: int, what: str, advice: str
) -> list[UsableVideo]:
    """Only the pieces of `span` frames or more. `what` and `advice` go into the error."""
    lengths = ((len(piece.frames), video.name) for video in videos for piece in video.pieces)
    longest, name = max(lengths, default=(0, videos[0].name))
    if longest < span:
        raise UserError(
            f"the {what} are too short: the longest has {counted(longest, 'frame')} ({name}), and "
            f"a sample spans {span}. {advice}, or bring longer clips."
        )
    kept = [v._replace(pieces=[p for p in v.pieces if len(p.frames) >= span]) for v in videos]
    return drop_empty_videos(kept, f"of under {span} frames")


def drop_empty_videos(videos: list[UsableVideo], why: str) -> list[UsableVideo]:
    """The videos that have pieces left. The others are named, as videos `why`."""
    if names := [video.name for video in videos if not video.pieces]:
        listed = ", ".join(names[:_NAMED]) + (", and more" if len(names) > _NAMED else "")
        log.warning(f"skipped {counted(len(names), 'video')} {why}: {listed}")
    return [video for video in videos if video.pieces]


def describe_videos(samples: int, noun: str, videos: list[UsableVideo], origin: str) -> str:
    """What was found, for a run's first lines."""
    frames = sum(video.length for video in videos)
    return (
        f"{counted(samples, noun)} from {counted(len(videos), 'video')} "
        f"({frames:,} frames) of {origin}"
    )


@dataclass(frozen=True)
class WindowSpec:
    """How windows are cut from videos. A window's crop and flips hold for all of its frames."""

    frames: int
    stride: int = 1
    """From one frame of a window to the next."""
    step: int = 1
    """From one window's start to the next."""
    resize: tuple[int, ...] = ()
    """Before the crop: to this height, or to this height and width."""
    crop: tuple[int, int] | None = None
    crop_at: Literal["random", "centre"] = "random"
    flip: bool = False
    """Mirror half of the windows."""
    reverse: bool = False
    """Play half of the windows backwards."""

    def resized(self, size: tuple[int, int]) -> tuple[int, int]:
        """What frames of `size` become."""
        if len(self.resize) == 1:
            return self.resize[0], round(size[1] * self.resize[0] / size[0])
        return (self.resize[0], self.resize[1]) if self.resize else size


class Window(NamedTuple):
    """A sample: uint8 RGB of shape (time, 3, height, width), and where it is from."""

    frames: Tensor
    video: int
    """Its place in the data set's `videos`."""
    first: int
