"""Videos before they are decoded, however they are stored."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from common.errors import UserError
from common.randomness import keyed_seed
from data.images import read_image

VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts", ".mpg", ".mpeg"),
    *(".wmv", ".flv", ".ogv", ".3gp", ".mxf", ".y4m", ".gif"),
}
_READ_AHEAD = 8  # pictures that are decoded at once

Frames = Iterator[np.ndarray | UserError]
"""uint8 frames, (height, width, channels), with an error in place of a part that is unreadable."""


@dataclass(frozen=True)
class Source:
    """One video: a file, a folder of frames, a row of an array or of a data set."""

    name: str
    stamp: str
    """Changes whenever the frames do."""
    frames: Callable[[], Frames]
    grey: bool = False


@dataclass(frozen=True)
class Footage:
    """The videos of one split."""

    origin: str
    sources: list[Source]
    antialias: bool = True
    """Off for the benchmarks whose published preparation resizes without it."""
    epoch: int | None = None
    """Training samples an epoch, where a benchmark fixes that."""


def file_stamp(path: Path) -> str:
    """A file's identity, as far as it can be told without reading it."""
    try:
        status = path.stat()
    except OSError:  # a broken link, say: reading it will give the message
        return f"{path} unreadable"
    return f"{path.absolute()} {status.st_size} {status.st_mtime_ns}"


def video_frames(file: Path | BinaryIO, name: str | None = None) -> Frames:
    """The frames of a video file, as far as they decode."""
    from data.video import read_video  # PyAV loads only when a video is opened

    try:
        yield from read_video(file, name)
    except UserError as error:
        yield error


def picture_frames(readers: Sequence[Callable[[], np.ndarray]]) -> Frames:
    """The frames that `readers` give, in order, decoded a few at a time."""

    def attempt(read: Callable[[], np.ndarray]) -> np.ndarray | UserError:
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


def video_source(path: Path) -> Source:
    """A video file."""
    return Source(str(path), file_stamp(path), partial(video_frames, path))


def frames_source(name: str, files: Sequence[Path]) -> Source:
    """A video that is stored as a picture a frame."""
    stamp = f"{keyed_seed(*map(file_stamp, files)):x}"
    return Source(name, stamp, lambda: picture_frames([partial(read_image, f) for f in files]))
