"""Datasets of full-resolution windows for super-resolution.

A window is a few nearby frames of one video. Windows are read directly from compressed videos or
frame folders, with no cache of decoded frames.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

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
    middle_files,
    readable_videos,
    split_videos,
)
from data.video.synthetic import DigitPool, MovingTextures

_MIN_FRAME_SIZE = (36, 36)  # the smallest frame that fits an SSIM window inside a 12-pixel border
_BUILT_IN_SIZE = (128, 128)
_DECODER_BYTES = 18  # for each pixel of a frame, as measured for H.264
_CURSORS_BYTES = 2**28
_Source = VideoCollection | DigitPool | None  # None stands for the built-in textures


class WindowDataset:
    """A dataset of every window of some videos. At most `cursors` windows are held in memory.

    A sample does not depend on the order of access. Consecutive indices, which `runs` asks the
    training order to keep together, cost only one decoded frame each.
    """

    def __init__(
        self,
        footage: VideoCollection,
        videos: list[UsableVideo],
        cut: WindowSpec,
        runs: BlockShuffle,
        cursors: int = 1,
    ) -> None:
        self._collection, self._spec = footage, cut
        self.runs = runs
        self._span = (cut.frames - 1) * cut.stride + 1
        what, advice = f"clips of {footage.origin}", "Lower --frames or --frame-stride"
        self.videos = self._drop_small_segments(
            drop_short_segments(videos, self._span, what, advice)
        )

        self.files = middle_files(footage, self.videos)

        # For each segment: the index of its video, and the start frames of its windows.
        self._segments = [
            (number, frames[: len(frames) - self._span + 1 : cut.step])
            for number, video in enumerate(self.videos)
            for frames, _ in video.pieces
        ]
        self._index = ConcatIndex(len(starts) for _, starts in self._segments)
        self.whole_runs = self._prefers_whole_runs(cursors)
        """Whether the loader should read each run of windows at once, which takes one decoder."""
        self._cursors = OpenFiles(1 if self.whole_runs else cursors, VideoCursor.close)

    def __len__(self) -> int:
        return len(self._index)

    def __str__(self) -> str:
        return describe_videos(len(self), "window", self.videos, self._collection.origin)

    def sizes(self) -> set[tuple[int, int]]:
        """The set of (height, width) sizes that the samples have."""
        segments = (segment for video in self.videos for segment in video.pieces)
        return {self._spec.crop or self._spec.resized(segment.size) for segment in segments}

    def name(self, index: int) -> str:
        """Name a window by its video and first frame."""
        video, first = self._locate(index)
        return f"{self.videos[video].name} at frame {first}"

    def sample(self, index: int, rng: np.random.Generator) -> Window:
        """Read a window, with its random crop and flips sampled from `rng`."""
        spec = self._spec
        video, first = self._locate(index)
        numbers = range(first, first + self._span, spec.stride)
        frames = self._cursor(video, first).window(numbers, spec.step)
        if spec.crop:
            margin = np.subtract(frames[0].shape[:2], spec.crop)
            top, left = rng.integers(margin + 1) if spec.crop_at == "random" else margin // 2
            frames = [f[top : top + spec.crop[0], left : left + spec.crop[1]] for f in frames]
        flip, reverse = (rng.random(2) < 0.5) & [spec.flip, spec.reverse]
        if flip:
            frames = [frame[:, ::-1] for frame in frames]
        if reverse:
            frames = frames[::-1]
        window = np.stack(frames)
        return Window(torch.from_numpy(window).permute(0, 3, 1, 2), video, first)

    def _prefers_whole_runs(self, cursors: int) -> bool:
        """Whether a cursor for each run takes much memory, and more than a run's samples do."""
        pixels = max(math.prod(piece.size) for video in self.videos for piece in video.pieces)
        cursor_bytes = (_DECODER_BYTES + 3 * self._span) * pixels
        run_bytes = self.runs.length * self._spec.frames * 3 * max(map(math.prod, self.sizes()))
        return cursors > 1 and cursors * cursor_bytes > _CURSORS_BYTES and run_bytes < cursor_bytes

    def _locate(self, index: int) -> tuple[int, int]:
        """Map a sample index to the index of its video and the number of its first frame."""
        segment, offset = self._index.locate(index)
        video, starts = self._segments[segment]
        return video, starts[offset]

    def _cursor(self, video: int, first: int) -> VideoCursor:
        """Return a cursor that this window continues, or else replace the least recently used."""
        source = self._collection.sources[self.videos[video].source]
        cursors = list(self._cursors)  # the least recently used comes first
        reusable = [
            c for c in cursors if c.source is source and 0 <= first - c.first <= self._spec.step
        ]
        if len(cursors) == self._cursors.limit and cursors[0].source is source:
            reusable.append(cursors[0])  # it is next to be evicted, and has the right file open
        cursor = reusable[0] if reusable else VideoCursor(source, self._prepare)
        return self._cursors.get(cursor, lambda: cursor)

    def _prepare(self, frame: np.ndarray) -> np.ndarray:
        return resize(frame, self._spec.resized((frame.shape[0], frame.shape[1])), 3)

    def _drop_small_segments(self, videos: list[UsableVideo]) -> list[UsableVideo]:
        """Keep only the segments whose resized frames are large enough for a sample."""
        min_size = self._spec.crop or _MIN_FRAME_SIZE
        height, width = min_size

        def fits(size: tuple[int, int]) -> bool:
            return bool(np.greater_equal(self._spec.resized(size), min_size).all())

        kept = [v._replace(pieces=[p for p in v.pieces if fits(p.size)]) for v in videos]
        if not any(video.pieces for video in kept):
            rows, columns = self._spec.resized(videos[0].pieces[0].size)
            raise UserError(
                f"the frames of {self._collection.origin} are too small: {videos[0].name} has "
                f"{columns}x{rows}, and a sample needs {width}x{height}. "
                f"{'Lower --crop, or use' if self._spec.crop else 'Use'} the high-resolution "
                "originals: training downsamples them itself."
            )
        return drop_empty_videos(kept, f"smaller than {width}x{height}")


class FullFrameWindows(WindowDataset):
    """Uncropped windows for validation. They may differ in size, so a batch is a list."""

    def collate(self, samples: list[Window]) -> list[Window]:
        """Return the samples as a list, without stacking them."""
        return samples


class FullFrameTextures(MovingTextures):
    """The built-in validation windows, batched as a list like `FullFrameWindows`."""

    collate = FullFrameWindows.collate


def _scan_collection(
    found: VideoCollection | DigitPool,
) -> tuple[VideoCollection, list[UsableVideo]]:
    """Scan a collection, and return it with its readable videos."""
    if isinstance(found, DigitPool):
        raise UserError(f"{found.origin} holds digits. Super-resolution needs videos or frames.")
    return found, readable_videos(found, scan_videos(found))


@dataclass
class WindowData(SplitPolicy[_Source, WindowDataset | MovingTextures]):
    """Training and validation windows for super-resolution. `train` and `val` open on first use.

    Validation windows are never cropped, flipped or reversed.
    """

    data: str | None
    """A file, a folder or `hf:NAME`. None selects the built-in moving textures."""
    val_data: str | None
    cut: WindowSpec
    runs: BlockShuffle
    """The training order, which keeps runs of consecutive windows together."""
    cursors: int
    """Number of runs of windows that one loader process reads side by side."""
    columns: Sequence[str] = ()

    def _find_data(self) -> Splits[_Source]:
        return (lambda: None, lambda: None) if self.data is None else self._find(self.data)

    def _find_val_data(self) -> Splits[_Source] | None:
        return self._find(self.val_data) if self.val_data else None

    def _find(self, spec: str) -> Splits[_Source]:
        return find_videos(spec, side=128, columns=self.columns)

    def _open(self, source: _Source, training: bool) -> WindowDataset | MovingTextures:
        if source is not None:
            make_windows = self._training_windows if training else self._val_windows
            return make_windows(*_scan_collection(source))
        if training:
            return MovingTextures("train", 4096, self.cut, self.cut.crop or _BUILT_IN_SIZE)
        return FullFrameTextures("val", 240, self._val_spec, _BUILT_IN_SIZE)

    def _divide(self, source: _Source) -> Divided[WindowDataset | MovingTextures]:
        assert source is not None  # the built-in textures have both splits
        collection, videos = _scan_collection(source)
        train_videos, val_videos = split_videos(videos)
        return (
            partial(self._training_windows, collection, train_videos),
            partial(self._val_windows, collection, val_videos),
        )

    def _files(self, dataset: WindowDataset | MovingTextures) -> list[Path]:
        return dataset.files if isinstance(dataset, WindowDataset) else []

    def _training_windows(
        self, collection: VideoCollection, videos: list[UsableVideo]
    ) -> WindowDataset:
        windows = WindowDataset(collection, videos, self.cut, self.runs, self.cursors)
        sizes = sorted(windows.sizes())
        if len(sizes) > 1:
            listed = ", ".join(f"{width}x{height}" for height, width in sizes[:5])
            raise UserError(
                f"{collection.origin} has frames of {listed}. Give a --crop or a --resize."
            )
        return windows

    def _val_windows(self, collection: VideoCollection, videos: list[UsableVideo]) -> WindowDataset:
        return FullFrameWindows(collection, videos, self._val_spec, BlockShuffle())

    @property
    def _val_spec(self) -> WindowSpec:
        return replace(self.cut, crop=None, flip=False, reverse=False)
