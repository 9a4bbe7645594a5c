"""Finds the hard cuts between a video's shots. Fades and dissolves are not found."""

import numpy as np

from data.images import resize

_THUMBNAIL = (12, 16)  # so small that motion changes it little
_LEAST_CHANGE = np.array([12, 0.4])  # at a cut, by either of the measures of `_change`
_LEAST_RATIO = 2.25  # of the change at a cut to those of the frames around it
_RADIUS = 3  # frames on each side that count as around it


class ShotDetector:
    """Watches a video's frames in order. A cut is a change far larger than those around it."""

    def __init__(self) -> None:
        self._changes: dict[int, np.ndarray] = {}  # from the frame before, by frame number
        self._previous: np.ndarray | None = None

    def add(self, number: int, frame: np.ndarray) -> None:
        """Take the next readable frame, as uint8 (height, width, channels)."""
        stride = max(1, min(frame.shape[:2]) // 96)
        thumbnail = resize(frame[::stride, ::stride], _THUMBNAIL, 3).astype(float)
        if self._previous is not None:
            self._changes[number] = _change(self._previous, thumbnail)
        self._previous = thumbnail

    def cuts(self) -> list[int]:
        """The number of the first frame of each shot but the first."""
        return [*filter(self._is_cut, self._changes)]

    def _is_cut(self, number: int) -> bool:
        around = range(number - _RADIUS, number + _RADIUS + 1)
        others = [self._changes[n] for n in around if n != number and n in self._changes]
        if len(others) < 2:
            return False
        # The largest may be another cut. Near a video's ends, there are too few to leave it out.
        motion = np.sort(others, axis=0)[-2 if len(others) == 2 * _RADIUS else -1]
        return bool(
            (self._changes[number] > np.maximum(_LEAST_CHANGE, _LEAST_RATIO * motion)).any()
        )


def _change(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Two thumbnails' mean absolute difference in 8-bit levels, and 1 minus their correlation."""
    centred = (x - x.mean(axis=(0, 1)) for x in (first, second))
    a, b = (x / np.sqrt(x.var() + 4) for x in centred)  # flat frames do not count as uncorrelated
    return np.array([np.abs(first - second).mean(), np.square(a - b).mean() / 2])
