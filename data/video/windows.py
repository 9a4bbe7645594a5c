"""Full-resolution windows, read straight from compressed videos or from frame folders."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from common.errors import UserError
from common.sampling import BlockShuffle
from data.files import OpenFiles
from data.images import resize
from data.splits import ConcatIndex, Divided, SplitPolicy, Splits
from data.video.discover import find_videos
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
_Source = VideoCollection | DigitPool | None  # None stands for the built-in textures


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
        self._footage, self._cut = footage, cut
        self.runs = runs
        self._span = (cut.frames - 1) * cut.stride + 1
        what, advice = f"clips of {footage.origin}", "Lower --frames or --frame-stride"
        self.videos = self._large_enough(drop_short_segments(videos, self._span, what, advice))

        self._pieces = [
            (number, frames[: len(frames) - self._span + 1 : cut.step])
            for number, video in enumerate(self.videos)
            for frames, _ in video.pieces
        ]
        self._index = ConcatIndex(len(starts) for _, starts in self._pieces)
        self._cursors = OpenFiles(cursors, VideoCursor.close)

    def __len__(self) -> int:
        return len(self._index)

    def __str__(self) -> str:
        return describe_videos(len(self), "window", self.videos, self._footage.origin)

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
        piece, offset = self._index.locate(index)
        video, starts = self._pieces[piece]
        return video, starts[offset]

    def _cursor(self, video: int, first: int) -> VideoCursor:
        """The cursor whose run this window continues, else the one that has rested longest."""
        source, cursors = self._footage.sources[self.videos[video].source], list(self._cursors)
        usable = [
            c for c in cursors if c.source is source and 0 <= first - c.first <= self._cut.step
        ]
        if len(cursors) == self._cursors.limit and cursors[0].source is source:
            usable.append(cursors[0])  # it would be evicted, and has the right file open
        cursor = usable[0] if usable else VideoCursor(source, self._prepare)
        return self._cursors.get(cursor, lambda: cursor)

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
class WindowData(SplitPolicy[_Source, Windows | MovingTextures]):
    """Opens `train` and `val` on first use. Held-out windows are never cropped or flipped."""

    data: str | None
    """A file, a folder or `hf:NAME`; without one, the built-in textures."""
    val_data: str | None
    cut: WindowSpec
    runs: BlockShuffle
    cursors: int
    """Runs that one loader process reads side by side."""
    columns: Sequence[str] = ()

    def _find_data(self) -> Splits[_Source]:
        return (lambda: None, lambda: None) if self.data is None else self._find(self.data)

    def _find_val_data(self) -> Splits[_Source] | None:
        return self._find(self.val_data) if self.val_data else None

    def _find(self, spec: str) -> Splits[_Source]:
        return find_videos(spec, side=128, columns=self.columns)

    def _open(self, source: _Source, training: bool) -> Windows | MovingTextures:
        if source is not None:
            return (self._training_windows if training else self._val_windows)(*_surveyed(source))
        if training:
            return MovingTextures("train", 4096, self.cut, self.cut.crop or _BUILT_IN_FRAME)
        return FullFrameTextures("val", 240, self._full_frames, _BUILT_IN_FRAME)

    def _divide(self, source: _Source) -> Divided[Windows | MovingTextures]:
        assert source is not None  # the built-in textures have both splits
        footage, videos = _surveyed(source)
        kept, held_out = split_videos(videos)
        return (
            partial(self._training_windows, footage, kept),
            partial(self._val_windows, footage, held_out),
        )

    def _training_windows(self, footage: VideoCollection, videos: list[UsableVideo]) -> Windows:
        windows = Windows(footage, videos, self.cut, self.runs, self.cursors)
        sizes = sorted(windows.sizes())
        if len(sizes) > 1:
            listed = ", ".join(f"{width}x{height}" for height, width in sizes[:5])
            raise UserError(
                f"{footage.origin} has frames of {listed}. Give a --crop or a --resize."
            )
        return windows

    def _val_windows(self, footage: VideoCollection, videos: list[UsableVideo]) -> Windows:
        return FullFrameWindows(footage, videos, self._full_frames, BlockShuffle())

    @property
    def _full_frames(self) -> WindowSpec:
        return replace(self.cut, crop=None, flip=False, reverse=False)


def _surveyed(found: VideoCollection | DigitPool) -> tuple[VideoCollection, list[UsableVideo]]:
    if isinstance(found, DigitPool):
        raise UserError(f"{found.origin} holds digits. Super-resolution needs videos or frames.")
    return found, readable_videos(found, scan_videos(found))
