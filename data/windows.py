"""Full-resolution windows, read straight from compressed videos or from frame folders."""

import os
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.batch import Runs
from common.errors import UserError
from data.cursor import Cursor
from data.footage import Footage
from data.images import resize
from data.videos import Video, long_enough, summary, with_pieces

_SMALLEST = (36, 36)  # frames that leave an SSIM window once a border of 12 is dropped


@dataclass(frozen=True)
class Cut:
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


class Windows:
    """Every window of some videos. However long they are, memory holds `cursors` windows.

    Any index gives the same sample at any time. Indices that come in runs, as `runs` asks of the
    training order, cost one decoded frame each.
    """

    def __init__(
        self, footage: Footage, videos: list[Video], cut: Cut, runs: Runs, cursors: int = 1
    ) -> None:
        self._footage, self._cut, self._most_cursors = footage, cut, cursors
        self.runs = runs
        self._span = (cut.frames - 1) * cut.stride + 1
        what, advice = f"clips of {footage.origin}", "Lower --frames or --frame-stride"
        self.videos = self._large_enough(long_enough(videos, self._span, what, advice))

        self._pieces = [
            (number, frames[: len(frames) - self._span + 1 : cut.step])
            for number, video in enumerate(self.videos)
            for frames, _ in video.pieces
        ]
        self._ends = np.cumsum([len(starts) for _, starts in self._pieces])
        self._cursors: list[Cursor] = []  # the most recently used comes last
        self._process = os.getpid()

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __str__(self) -> str:
        return summary(len(self), "window", self.videos, self._footage.origin)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cursors": []}

    def sizes(self) -> set[tuple[int, int]]:
        """Those that the samples come in."""
        pieces = (piece for video in self.videos for piece in video.pieces)
        return {self._cut.crop or self._cut.resized(piece.size) for piece in pieces}

    def name(self, index: int) -> str:
        """A window's video and first frame."""
        video, first = self._locate(index)
        return f"{self.videos[video].name} at frame {first}"

    def sample(self, index: int, rng: np.random.Generator) -> Window:
        """The window, cropped and flipped as `rng` decides."""
        cut, (video, first) = self._cut, self._locate(index)
        numbers = range(first, first + self._span, cut.stride)
        frames = self._cursor(video, first).window(numbers, cut.step)
        if cut.crop:
            room = np.subtract(frames[0].shape[:2], cut.crop)
            top, left = rng.integers(room + 1) if cut.crop_at == "random" else room // 2
            frames = [f[top : top + cut.crop[0], left : left + cut.crop[1]] for f in frames]
        flip, reverse = (rng.random(2) < 0.5) & [cut.flip, cut.reverse]
        window = np.stack(
            [frame[:, ::-1] if flip else frame for frame in frames[:: -1 if reverse else 1]]
        )
        return Window(torch.from_numpy(window).permute(0, 3, 1, 2), video, first)

    def _locate(self, index: int) -> tuple[int, int]:
        piece = int(np.searchsorted(self._ends, index, side="right"))
        video, starts = self._pieces[piece]
        return video, starts[index - self._ends[piece]]

    def _cursor(self, video: int, first: int) -> Cursor:
        """The cursor whose run this window continues, else the one that has rested longest."""
        if self._process != os.getpid():  # a forked worker must not move its parent's files
            self._cursors, self._process = [], os.getpid()
        source = self._footage.sources[self.videos[video].source]
        here = (cursor for cursor in self._cursors if cursor.source is source)
        cursor = next((c for c in here if 0 <= first - c.first <= self._cut.step), None)
        if cursor is None and len(self._cursors) == self._most_cursors:
            cursor = self._cursors[0]
        if cursor is not None:
            self._cursors.remove(cursor)
            if cursor.source is not source:
                cursor.close()
                cursor = None
        self._cursors.append(cursor or Cursor(source, self._prepare))
        return self._cursors[-1]

    def _prepare(self, frame: np.ndarray) -> np.ndarray:
        return resize(frame, self._cut.resized((frame.shape[0], frame.shape[1])), 3)

    def _large_enough(self, videos: list[Video]) -> list[Video]:
        height, width = least = self._cut.crop or _SMALLEST

        def fits(size: tuple[int, int]) -> bool:
            return bool(np.greater_equal(self._cut.resized(size), least).all())

        kept = [v._replace(pieces=[p for p in v.pieces if fits(p.size)]) for v in videos]
        if not any(video.pieces for video in kept):
            rows, columns = self._cut.resized(videos[0].pieces[0].size)
            raise UserError(
                f"the frames of {self._footage.origin} are too small: {videos[0].name} has "
                f"{columns}x{rows}, and a sample needs {width}x{height}. "
                f"{'Lower --crop, or bring' if self._cut.crop else 'Bring'} the sharp originals: "
                "training shrinks them itself."
            )
        return with_pieces(kept, f"smaller than {width}x{height}")
