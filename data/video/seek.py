"""Random access to the frames of compressed videos, through a cached index of their key frames.

Building the index decodes the whole video once, which costs less than an epoch. Counting packets
would be quicker, but is wrong for damaged files and for frames that an edit list hides.
"""

import json
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
import torch

from common.errors import UserError
from common.files import cache_root, raise_if_fatal
from common.flags import reading_options
from common.logging import progress_bar
from common.safe_load import read_json
from common.sampling import keyed_seed
from data.cache import load_or_build
from data.video.shots import ShotDetector
from data.video.sources import FrameReader, VideoCollection, VideoScan, VideoSource

if TYPE_CHECKING:
    from data.video.codec import NumberedFrame, VideoFile

_INDEX_VERSION = 3  # part of the cache key: increase it when a file would give a different index


@dataclass
class KeyFrameIndex(VideoScan):
    """A video's scan, together with the key frames from which decoding can start."""

    keys: list[list[int]] = field(default_factory=list)
    """[frame number, timestamp] of each key frame that can be identified by its timestamp."""
    cuts: list[int] = field(default_factory=list, kw_only=True)
    """The number of the first frame of each shot but the first."""


def _build_index(source: VideoSource) -> KeyFrameIndex:
    """Decode a source to its end, and record its readable frames, key frames and cuts."""
    index, shots = KeyFrameIndex(caveats=source.caveats()), ShotDetector()
    try:
        content = source.content()
        if isinstance(content, list):
            for pixels in index.watch(source.frames()):
                shots.add(index.pieces[-1][1] - 1, pixels)
            return replace(index, cuts=shots.cuts())

        from data.video.codec import VideoFile, quarter_turns

        with closing(VideoFile(content, source.name)) as video:
            for number, frame in enumerate(video.frames()):
                if isinstance(frame, UserError):
                    index.problems.append(str(frame))
                    continue
                size = (frame.height, frame.width)
                index.note(number, size[::-1] if quarter_turns(frame) % 2 else size)
                shots.add(number, video.pixels(frame))
                if frame.key_frame and frame.pts is not None:
                    index.keys.append([number, frame.pts])
    except UserError as error:
        raise_if_fatal(error)
        index.problems.append(str(error))
    if len({timestamp for _, timestamp in index.keys}) < len(index.keys):
        index.keys = []  # timestamps repeat, as in concatenated recordings, so seeking is unsafe
    return replace(index, cuts=shots.cuts())


def key_frame_index(source: VideoSource) -> KeyFrameIndex:
    """Load a source's index from the cache. If it is not there, one process builds it first."""
    key = keyed_seed(_INDEX_VERSION, source.name, source.stamp, str(reading_options()))
    return load_or_build(
        cache_root() / "indexes" / f"{key:016x}.json",
        lambda entry: KeyFrameIndex(**read_json(entry)),
        lambda staged: staged.write_text(json.dumps(asdict(_build_index(source)))),
    )


def scan_videos(footage: VideoCollection) -> list[KeyFrameIndex]:
    """Index the sources in parallel and return their scans.

    The key frames stay on disk, so that memory use does not grow with them.
    """

    def scan(source: VideoSource) -> KeyFrameIndex:
        return replace(key_frame_index(source), keys=[])

    pool = ThreadPoolExecutor(torch.get_num_threads())
    try:
        return list(progress_bar(pool.map(scan, footage.sources), "indexing", len(footage.sources)))
    finally:
        pool.shutdown(cancel_futures=True)


class VideoCursor:
    """A read position in one source, which keeps only the frames that its last window spans.

    `prepare` is applied to each frame once, however many overlapping windows use it.
    """

    def __init__(self, source: VideoSource, prepare: Callable[[np.ndarray], np.ndarray]) -> None:
        self.source, self._prepare = source, prepare
        content = source.content()
        self._frame_readers: list[FrameReader] | None = (
            content if isinstance(content, list) else None
        )
        self._keys = [] if self._frame_readers else key_frame_index(source).keys
        self._video: VideoFile | None = None
        self._decoded: Iterator[NumberedFrame] = iter(())
        self._next = 0  # number of the frame that the decoder will yield next
        self._kept: dict[int, np.ndarray] = {}
        self.first = 0
        """Number of the first frame of the most recent window."""

    def window(self, numbers: Sequence[int], step: int = 1) -> list[np.ndarray]:
        """Read the frames `numbers`, in ascending order.

        The next window is expected to start `step` frames later.
        """
        self.first, last = numbers[0], numbers[-1]
        self._kept = {n: frame for n, frame in self._kept.items() if self.first <= n <= last}
        needed = set(numbers)
        if self._frame_readers is None:
            # A decoder cannot go back, so also keep the skipped frames that later windows need.
            offsets = [number - self.first for number in numbers]
            for start in range(self.first, last, step):
                needed.update(start + offset for offset in offsets)
        for number in sorted(needed):
            if number <= last and number not in self._kept:
                self._kept[number] = self._prepare(self._read(number))
        return [self._kept[number] for number in numbers]

    def close(self) -> None:
        """Release the file and the decoder."""
        if self._video:
            self._video.close()

    def _read(self, wanted: int) -> np.ndarray:
        if self._frame_readers is not None:
            return self._frame_readers[wanted]()
        # Seek if the frame is behind the decoder, or if a key frame on the way is a shortcut.
        count = bisect_right(self._keys, wanted, key=lambda key: key[0])
        key_ahead = count and self._keys[count - 1][0] > self._next
        if self._video is None or wanted < self._next or key_ahead:
            self._seek(self._keys[:count])
        assert self._video is not None
        self._next = sys.maxsize  # after an error, the next read starts with a seek
        for number, frame in self._decoded:
            if number == wanted and not isinstance(frame, UserError):
                self._next = number + 1
                return self._video.pixels(frame)
        raise UserError(f"{self.source.name} has changed: it no longer has frame {wanted}.")

    def _seek(self, keys: list[list[int]]) -> None:
        """Seek to the last of `keys` or an earlier one. Failing that, reopen the file."""
        if keys and keys[-1][0] > 0:
            self._video = self._video or self._open()
            decoded = self._video.frames_from(keys)
            first = next(decoded, None)
            if first is not None:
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
