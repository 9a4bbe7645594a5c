"""Full-resolution windows, read straight from compressed videos or from frame folders."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from common.errors import UserError
from common.sampling import BlockShuffle
from data.images import resize
from data.video.discover import Places
from data.video.seek import VideoCursor, scan_videos
from data.video.sources import (
    UsableVideo,
    VideoCollection,
    Window,
    WindowSpec,
    describe_videos,
    drop_empty_videos,
    drop_short_segments,
    readable_videos,
    split_videos,
)
from data.video.synthetic import DigitPool, MovingTextures

_SMALLEST = (36, 36)  # frames that leave an SSIM window once a border of 12 is dropped

_BUILT_IN_FRAME = (128, 128)


class Windows:
    """Every window of some videos. However long they are, memory holds `cursors` windows.

    Any index gives the same sample at any time. Indices that come in runs, as `runs` asks of the
    training order, cost one decoded frame each.
    """

    def __init__(
        self,
        footage: VideoCollection,
        videos: list[UsableVideo],
        cut: WindowSpec,
        runs: BlockShuffle,
        cursors: int = 1,
    ) -> None:
        self._footage, self._cut, self._most_cursors = footage, cut, cursors
        self.runs = runs
        self._span = (cut.frames - 1) * cut.stride + 1
        what, advice = f"clips of {footage.origin}", "Lower --frames or --frame-stride"
        self.videos = self._large_enough(drop_short_segments(videos, self._span, what, advice))

        self._pieces = [
            (number, frames[: len(frames) - self._span + 1 : cut.step])
            for number, video in enumerate(self.videos)
            for frames, _ in video.pieces
        ]
        self._ends = np.cumsum([len(starts) for _, starts in self._pieces])
        self._cursors: list[VideoCursor] = []  # the most recently used comes last
        self._process = os.getpid()

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __str__(self) -> str:
        return describe_videos(len(self), "window", self.videos, self._footage.origin)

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

    def _cursor(self, video: int, first: int) -> VideoCursor:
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
        self._cursors.append(cursor or VideoCursor(source, self._prepare))
        return self._cursors[-1]

    def _prepare(self, frame: np.ndarray) -> np.ndarray:
        return resize(frame, self._cut.resized((frame.shape[0], frame.shape[1])), 3)

    def _large_enough(self, videos: list[UsableVideo]) -> list[UsableVideo]:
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
        return drop_empty_videos(kept, f"smaller than {width}x{height}")


class FullFrameWindows(Windows):
    """Windows that differ in size, so that a batch of them is a list."""

    def collate(self, samples: list[Window]) -> list[Window]:
        """Leave them as they are."""
        return samples


class FullFrameTextures(MovingTextures):
    """The built-in windows, batched as `FullFrameWindows` are."""

    collate = FullFrameWindows.collate


@dataclass
class WindowData:
    """Opens `train` and `val` on first use. Held-out windows are never cropped or flipped."""

    data: str | None
    """A file, a folder or `hf:NAME`; without one, the built-in textures."""
    val_data: str | None
    cut: WindowSpec
    runs: BlockShuffle
    cursors: int
    """Runs that one loader process reads side by side."""
    columns: Sequence[str] = ()

    @cached_property
    def train(self) -> Windows | MovingTextures:
        """The windows to train on."""
        if self.data is None:
            return MovingTextures("train", 4096, self.cut, self.cut.crop or _BUILT_IN_FRAME)
        footage, videos = self._training
        videos = videos if self._places.is_split else split_videos(videos)[0]
        windows = Windows(footage, videos, self.cut, self.runs, self.cursors)
        if len(sizes := windows.sizes()) > 1:
            listed = ", ".join(f"{width}x{height}" for height, width in sorted(sizes)[:5])
            raise UserError(
                f"{footage.origin} has frames of {listed}. Give a --crop or a --resize."
            )
        return windows

    @cached_property
    def val(self) -> Windows | MovingTextures:
        """The windows that are held out."""
        whole = replace(self.cut, crop=None, flip=False, reverse=False)
        if self.data is None and self.val_data is None:
            return FullFrameTextures("val", 240, whole, _BUILT_IN_FRAME)
        if self._places.is_split:
            return FullFrameWindows(*_surveyed(self._places.held_out()), whole, BlockShuffle())
        footage, videos = self._training
        return FullFrameWindows(footage, split_videos(videos)[1], whole, BlockShuffle())

    @cached_property
    def _places(self) -> Places:
        return Places(self.data or "", self.val_data, side=128, columns=self.columns)

    @cached_property
    def _training(self) -> tuple[VideoCollection, list[UsableVideo]]:
        return _surveyed(self._places.training)


def _surveyed(found: VideoCollection | DigitPool) -> tuple[VideoCollection, list[UsableVideo]]:
    if isinstance(found, DigitPool):
        raise UserError(f"{found.origin} holds digits. Super-resolution needs videos or frames.")
    return found, readable_videos(found, scan_videos(found))
