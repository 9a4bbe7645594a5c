"""Videos before they are decoded, however they are stored."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

import numpy as np

from common.errors import UserError
from common.messages import log
from common.randomness import keyed_seed
from data.cache import file_stamp
from data.images import read_image

VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts", ".mpg", ".mpeg"),
    *(".wmv", ".flv", ".ogv", ".3gp", ".mxf", ".y4m", ".gif", ".vob", ".h264", ".h265", ".hevc"),
}
_READ_AHEAD = 8  # pictures that are decoded at once

T = TypeVar("T")

Reader = Callable[[], np.ndarray]
"""Gives one uint8 frame, (height, width, channels), or raises a `UserError`."""

Content = Path | BinaryIO | list[Reader]
"""A compressed video, or frames that can each be read on their own."""

Frames = Iterator[np.ndarray | UserError]
"""Frames in order, with an error in place of a part that is unreadable."""


@dataclass(frozen=True)
class Source:
    """One video: a file, a folder of frames, a row of an array or of a data set."""

    name: str
    stamp: str
    """Changes whenever the frames do."""
    content: Callable[[], Content]
    grey: bool = False

    def frames(self) -> Frames:
        """Every frame, as far as they decode."""
        try:
            content = self.content()
            if isinstance(content, list):
                yield from _read_ahead(content)
            else:
                from data.video import read_video  # PyAV loads only when a video is opened

                yield from read_video(content, self.name)
        except UserError as error:
            yield error


@dataclass(frozen=True)
class Footage:
    """The videos of one split."""

    origin: str
    sources: list[Source]
    antialias: bool = True
    """Off for the benchmarks whose published preparation resizes without it."""
    epoch: int | None = None
    """Training samples an epoch, where a benchmark fixes that."""


def video_source(path: Path) -> Source:
    """A video file."""
    return Source(str(path), file_stamp(path), partial(Path, path))


def frames_source(name: str, files: Sequence[Path]) -> Source:
    """A video that is stored as a picture a frame."""
    return Source(name, f"{keyed_seed(*map(file_stamp, files)):x}", partial(_readers, files))


def _readers(files: Sequence[Path]) -> list[Reader]:
    return [partial(read_image, file) for file in files]


def _read_ahead(readers: list[Reader]) -> Frames:
    def attempt(read: Reader) -> np.ndarray | UserError:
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


def past_damage(frames: Iterable[T | UserError]) -> Iterator[T]:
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
