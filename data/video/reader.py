"""Reads crops of nearby frames from a collection's videos: from the cache, or else by decoding."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.errors import UserError
from common.flags import reading_options
from common.sampling import keyed_seed
from data.array_cache import ArrayCache
from data.files import OpenFiles
from data.images import resize
from data.video.seek import VideoCursor
from data.video.sources import VideoSource, WindowSpec

_VERSION = 1  # part of the cache key: increase it when the same files would give other frames


class Box(NamedTuple):
    """A rectangle of pixels."""

    top: int
    left: int
    height: int
    width: int


class WindowReader:
    """Reads frames as `spec` resizes them, with up to `cursors` decoders open.

    Decoded frames are kept on the disk, up to `cache_bytes`. That changes only the speed.
    """

    def __init__(
        self, sources: list[VideoSource], spec: WindowSpec, cursors: int, cache_bytes: float = 0
    ) -> None:
        self._sources, self._spec = sources, spec
        self._cursors = OpenFiles(cursors, VideoCursor.close)
        stamps = (f"{source.name} {source.stamp}" for source in sources)
        key = keyed_seed(_VERSION, str(spec.resize), str(reading_options()), *stamps)
        self._cache = ArrayCache(key, cache_bytes)

    def read(self, source: int, numbers: range, size: tuple[int, int], box: Box) -> Tensor:
        """Return `box` of the frames `numbers`, whose resized size is `size`, as (T, 3, H, W)."""
        names = [f"{source}-{number}" for number in numbers]
        columns = slice(box.left, box.left + box.width)
        rows = np.empty((len(numbers), 3, box.height, size[1]), np.uint8)
        if all(self._cache.read(x, rows[t], size[0], box.top) for t, x in enumerate(names)):
            is_narrow = 2 * box.width < size[1]  # a view of it would keep much memory in use
            return torch.from_numpy(rows[..., columns].copy() if is_narrow else rows[..., columns])

        frames = self._cursor(source, numbers[0]).window(numbers, self._spec.step)
        window = np.empty((len(numbers), 3, box.height, box.width), np.uint8)
        for name, frame, crop in zip(names, frames, window, strict=True):
            if frame.shape[:2] != size:
                raise UserError(f"{self._sources[source].name} has changed its frame size.")
            planes = frame.transpose(2, 0, 1)
            self._cache.write(name, planes)
            crop[:] = planes[:, box.top : box.top + box.height, columns]
        return torch.from_numpy(window)

    def _cursor(self, number: int, first: int) -> VideoCursor:
        """Return a cursor that this window continues, or else replace the least recently used."""
        source, cursors = self._sources[number], list(self._cursors)  # the least recent is first
        reusable = [
            c for c in cursors if c.source is source and 0 <= first - c.first <= self._spec.step
        ]
        if len(cursors) == self._cursors.limit and cursors[0].source is source:
            reusable.append(cursors[0])  # it is next to be evicted, and has the right file open
        cursor = reusable[0] if reusable else VideoCursor(source, self._prepare)
        return self._cursors.get(cursor, lambda: cursor)

    def _prepare(self, frame: np.ndarray) -> np.ndarray:
        return resize(frame, self._spec.resized((frame.shape[0], frame.shape[1])), 3)
