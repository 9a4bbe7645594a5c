"""A dataset of windows for super-resolution: nearby frames of a video, cropped and flipped."""

import math
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from common.errors import UserError
from common.logging import counted, log
from common.sampling import BlockShuffle
from data.splits import ConcatIndex
from data.video.paired import PairedCollection
from data.video.reader import Box, WindowReader
from data.video.seek import key_frame_index
from data.video.sources import (
    PairedWindow,
    Segment,
    UsableVideo,
    VideoCollection,
    Window,
    WindowSpec,
    describe_videos,
    drop_empty_videos,
    drop_short_segments,
    middle_files,
)

_MIN_FRAME_SIZE = (36, 36)  # the smallest frame that fits an SSIM window inside a 12-pixel border
_DECODER_BYTES = 18  # for each pixel of a frame, as measured for H.264
_CURSORS_BYTES = 2**28


class WindowDataset:
    """A dataset of every window of some videos. At most `cursors` windows are held in memory.

    A sample does not depend on the order of access. Consecutive indices, which `runs` asks the
    training order to keep together, cost only one decoded frame each, and none once that frame is
    among the `cache_bytes` on the disk. A `PairedCollection` gives `PairedWindow`s.
    """

    def __init__(
        self,
        footage: VideoCollection,
        videos: list[UsableVideo],
        cut: WindowSpec,
        runs: BlockShuffle,
        cursors: int = 1,
        cache_bytes: float = 0,
    ) -> None:
        self._collection, self._spec = footage, cut
        self.runs = runs
        self._span = (cut.frames - 1) * cut.stride + 1
        what, advice = f"clips of {footage.origin}", "Lower --frames or --frame-stride"
        videos = drop_short_segments(videos, self._span, what, advice)
        if cut.within_shots and self._span > 1:
            shots = _split_into_shots(footage, videos)
            videos = drop_short_segments(shots, self._span, f"shots of {footage.origin}", advice)
        self.videos = self._drop_small_segments(videos)

        self.files = middle_files(footage, self.videos)

        # For each segment: the index of its video, its windows' start frames, and its frames' size.
        self._segments = [
            (number, frames[: len(frames) - self._span + 1 : cut.step], cut.resized(size))
            for number, video in enumerate(self.videos)
            for frames, size in video.pieces
        ]
        self._index = ConcatIndex(len(starts) for _, starts, _ in self._segments)
        self.whole_runs = self._prefers_whole_runs(cursors)
        """Whether the loader should read each run of windows at once, which takes one decoder."""
        cursors, self._low_res = 1 if self.whole_runs else cursors, None
        if isinstance(footage, PairedCollection):
            share = cache_bytes / (footage.scale**2 + 1)
            self._low_res = WindowReader(footage.low_res, cut, cursors, share), footage.scale
            cache_bytes -= share
        self._reader = WindowReader(footage.sources, cut, cursors, cache_bytes)

    def __len__(self) -> int:
        return len(self._index)

    def __str__(self) -> str:
        return describe_videos(len(self), "window", self.videos, self._collection.origin)

    def sizes(self) -> set[tuple[int, int]]:
        """The set of (height, width) sizes that the samples have."""
        return {self._spec.crop or size for _, _, size in self._segments}

    def name(self, index: int) -> str:
        """Name a window by its video and first frame."""
        video, first, _ = self._locate(index)
        return f"{self.videos[video].name} at frame {first}"

    def sample(self, index: int, rng: np.random.Generator) -> Window | PairedWindow:
        """Read a window, with its random crop and flips sampled from `rng`."""
        spec, (video, first, size) = self._spec, self._locate(index)
        source, numbers = self.videos[video].source, range(first, first + self._span, spec.stride)
        if self._low_res:  # an HR crop must start on an LR pixel
            reader, scale = self._low_res
            small = size[0] // scale, size[1] // scale
            box = self._place(small, np.floor_divide(spec.crop or size, scale), rng)
            high_res = self._reader.read(source, numbers, size, Box(*(scale * x for x in box)))
            clips = [high_res, reader.read(source, numbers, small, box)]
        elif spec.crop and (spec.zoom or spec.pan):
            clips = [self._read_with_camera(source, numbers, size, np.array(spec.crop), rng)]
        else:
            box = self._place(size, np.array(spec.crop or size), rng)
            clips = [self._reader.read(source, numbers, size, box)]

        flip, reverse = (rng.random(2) < 0.5) & [spec.flip, spec.reverse]
        upend, transpose = rng.random(2) < 0.5 if spec.turn else (False, False)
        axes = [axis for axis, chosen in [(0, reverse), (2, upend), (3, flip)] if chosen]
        clips = [x.flip(axes) if axes else x for x in clips]
        if transpose and clips[0].shape[2] == clips[0].shape[3]:
            clips = [x.transpose(2, 3).contiguous() for x in clips]
        if self._low_res:
            return PairedWindow(clips[0], clips[1], video, first)
        return Window(clips[0], video, first)

    def _place(self, size: tuple[int, int], crop: np.ndarray, rng: np.random.Generator) -> Box:
        """Choose where a crop of this (height, width) lies in the frame."""
        margin, is_random = size - crop, self._spec.crop and self._spec.crop_at == "random"
        corner = rng.integers(margin + 1) if is_random else margin // 2
        return Box(*corner.tolist(), *crop.tolist())

    def _read_with_camera(
        self,
        source: int,
        numbers: range,
        size: tuple[int, int],
        crop: np.ndarray,
        rng: np.random.Generator,
    ) -> Tensor:
        """Crop as a camera would that is zoomed out and pans, as far as the frame has room."""
        zoom = math.exp(rng.uniform(*np.log(self._spec.zoom or (1, 1))))
        zoom = max(zoom, *(crop / size))
        view = np.minimum(np.rint(crop / zoom).astype(int), size)
        velocity = rng.normal(size=2) * self._spec.pan / zoom
        path = np.rint(np.arange(len(numbers))[:, None] * velocity).astype(int)
        path = np.minimum(path - path.min(axis=0), size - view)  # (T, 2)
        box = self._place(size, view + path.max(axis=0), rng)
        covered = self._reader.read(source, numbers, size, box)
        views = [x[:, top:, left:] for x, (top, left) in zip(covered, path, strict=True)]
        frames = torch.stack([x[:, : view[0], : view[1]] for x in views])
        return F.interpolate(frames, crop.tolist(), mode="bicubic", antialias=True)

    def _prefers_whole_runs(self, cursors: int) -> bool:
        """Whether a cursor for each run takes much memory, and more than a run's samples do."""
        pixels = max(math.prod(piece.size) for video in self.videos for piece in video.pieces)
        cursor_bytes = (_DECODER_BYTES + 3 * self._span) * pixels
        run_bytes = self.runs.length * self._spec.frames * 3 * max(map(math.prod, self.sizes()))
        return cursors > 1 and cursors * cursor_bytes > _CURSORS_BYTES and run_bytes < cursor_bytes

    def _locate(self, index: int) -> tuple[int, int, tuple[int, int]]:
        """Map a sample index to the index of its video, its first frame's number and its size."""
        segment, offset = self._index.locate(index)
        video, starts, size = self._segments[segment]
        return video, starts[offset], size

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


def _split_into_shots(collection: VideoCollection, videos: list[UsableVideo]) -> list[UsableVideo]:
    """Divide the videos' segments at their cuts."""
    divided = []
    for video in videos:
        cuts, shots = key_frame_index(collection.sources[video.source]).cuts, []
        for frames, size in video.pieces:
            edges = [frames.start, *(cut for cut in cuts if cut in frames[1:]), frames.stop]
            shots += [Segment(range(*pair), size) for pair in pairwise(edges)]
        divided.append(video._replace(pieces=shots))
    count = sum(len(x.pieces) for x in divided) - sum(len(x.pieces) for x in videos)
    if count:
        log.info(f"no training window spans the {counted(count, 'shot change')} that were found")
    return divided
