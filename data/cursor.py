"""Frames by number, quickly where the numbers mostly rise."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from common.errors import UserError
from data.footage import Reader, Source
from data.video_index import index_of

if TYPE_CHECKING:
    from data.video import Numbered, VideoFile


class Cursor:
    """A place in one source. It keeps the frames of its last window, and nothing more.

    `prepare` is applied to each frame once, however many windows share it.
    """

    def __init__(self, source: Source, prepare: Callable[[np.ndarray], np.ndarray]) -> None:
        self.source, self._prepare = source, prepare
        content = source.content()
        self._pictures: list[Reader] | None = content if isinstance(content, list) else None
        self._keys = [] if self._pictures else index_of(source).keys
        self._video: VideoFile | None = None
        self._decoded: Iterator[Numbered] = iter(())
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
        from data.video import VideoFile

        content = self.source.content()
        assert not isinstance(content, list)
        return VideoFile(content, self.source.name)


def _offsets(numbers: Sequence[int]) -> list[int]:
    return [number - numbers[0] for number in numbers]
