"""Each video's usable frames and key frames, found once and kept in the cache.

Finding them decodes the video, which costs less than an epoch. Counting packets would be quicker,
but is wrong for damaged files and for frames that an edit list hides.
"""

import json
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass, field
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
import torch

from common.errors import UserError
from common.logging import progress_bar
from common.safe_load import read_json
from common.sampling import keyed_seed
from data.cache import cache_root, load_or_build
from data.video.sources import FrameReader, VideoCollection, VideoScan, VideoSource

_INDEX_VERSION = 1  # part of the key: raise it when the same file would give another index

if TYPE_CHECKING:
    from data.video.codec import NumberedFrame, VideoFile


@dataclass
class KeyFrameIndex(VideoScan):
    """A survey, with the places that decoding can start from."""

    keys: list[list[int]] = field(default_factory=list)
    """[number, timestamp] of each key frame that its timestamp identifies."""


def scan_videos(footage: VideoCollection) -> list[VideoScan]:
    """The sources' surveys. Their key frames stay on the disk, so that memory does not grow."""

    def survey(source: VideoSource) -> VideoScan:
        index = key_frame_index(source)
        return VideoScan(index.pieces, index.problems)

    pool = ThreadPoolExecutor(torch.get_num_threads())
    try:
        return list(
            progress_bar(pool.map(survey, footage.sources), "indexing", len(footage.sources))
        )
    finally:
        pool.shutdown(cancel_futures=True)


def key_frame_index(source: VideoSource) -> KeyFrameIndex:
    """From the cache, where one process puts it."""
    key = keyed_seed(_INDEX_VERSION, source.name, source.stamp)
    return load_or_build(
        cache_root() / "indexes" / f"{key:016x}.json",
        lambda entry: KeyFrameIndex(**read_json(entry)),
        lambda staged: staged.write_text(json.dumps(asdict(_scan(source)))),
    )


def _scan(source: VideoSource) -> KeyFrameIndex:
    index = KeyFrameIndex()
    try:
        content = source.content()
        if isinstance(content, list):
            for _ in index.watch(source.frames()):
                pass
            return index

        from data.video.codec import VideoFile, quarter_turns

        with closing(VideoFile(content, source.name)) as video:
            for number, frame in enumerate(video.frames()):
                if isinstance(frame, UserError):
                    index.problems.append(str(frame))
                    continue
                size = (frame.height, frame.width)
                index.note(number, size[::-1] if quarter_turns(frame) % 2 else size)
                if frame.key_frame and frame.pts is not None:
                    index.keys.append([number, frame.pts])
    except UserError as error:
        index.problems.append(str(error))
    if len({timestamp for _, timestamp in index.keys}) < len(index.keys):
        index.keys = []  # time starts again, as in joined recordings: no seek can be trusted
    return index


class VideoCursor:
    """A place in one source. It keeps the frames of its last window, and nothing more.

    `prepare` is applied to each frame once, however many windows share it.
    """

    def __init__(self, source: VideoSource, prepare: Callable[[np.ndarray], np.ndarray]) -> None:
        self.source, self._prepare = source, prepare
        content = source.content()
        self._pictures: list[FrameReader] | None = content if isinstance(content, list) else None
        self._keys = [] if self._pictures else key_frame_index(source).keys
        self._video: VideoFile | None = None
        self._decoded: Iterator[NumberedFrame] = iter(())
        self._next = 0
        self._kept: dict[int, np.ndarray] = {}
        self.first = 0
        """Of the last window."""

    def window(self, numbers: Sequence[int], step: int = 1) -> list[np.ndarray]:
        """These frames, in rising order. The next window is expected `step` frames on."""
        self.first, last = numbers[0], numbers[-1]
        self._kept = {n: frame for n, frame in self._kept.items() if self.first <= n <= last}
        # A decoder cannot go back, so the frames that a stride passes over are kept for later.
        ahead = range(self.first, last, step) if self._pictures is None else ()
        for number in sorted({*numbers, *(n + k for n in ahead for k in _offsets(numbers))}):
            if number <= last and number not in self._kept:
                self._kept[number] = self._prepare(self._read(number))
        return [self._kept[number] for number in numbers]

    def close(self) -> None:
        """Release the file and the decoder."""
        if self._video:
            self._video.close()

    def _read(self, wanted: int) -> np.ndarray:
        if self._pictures is not None:
            return self._pictures[wanted]()
        count = bisect_right(self._keys, wanted, key=lambda key: key[0])
        key_ahead = count and self._keys[count - 1][0] > self._next
        if self._video is None or wanted < self._next or key_ahead:
            self._restart(self._keys[:count])
        assert self._video is not None
        for number, frame in self._decoded:
            if number == wanted and not isinstance(frame, UserError):
                self._next = number + 1
                return self._video.pixels(frame)
        raise UserError(f"{self.source.name} has no frame {wanted} any more: it has changed.")

    def _restart(self, keys: list[list[int]]) -> None:
        """Go to the last of `keys` or to an earlier one; at worst, to the start of the file."""
        if keys and keys[-1][0] > 0:
            self._video = self._video or self._open()
            decoded = self._video.frames_from(keys)
            if (first := next(decoded, None)) is not None:
                self._decoded = chain([first], decoded)
                return
        self.close()
        self._video = self._open()
        self._decoded = enumerate(self._video.frames())

    def _open(self) -> "VideoFile":
        from data.video.codec import VideoFile

        content = self.source.content()
        assert not isinstance(content, list)
        return VideoFile(content, self.source.name)


def _offsets(numbers: Sequence[int]) -> list[int]:
    return [number - numbers[0] for number in numbers]
