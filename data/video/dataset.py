"""Datasets of short, low-resolution clips for video prediction.

Videos are decoded once, at the model's resolution, into a cache entry that is then memory-mapped.
An entry is a folder: `frames.u8` holds every readable frame as raw (height, width, channels) bytes,
and `index.json` holds each source's `VideoScan`.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from common.errors import UserError
from common.files import cache_root
from common.flags import reading_options
from common.logging import counted, log, progress_bar
from common.safe_load import read_json
from common.sampling import keyed_seed
from data.cache import load_or_build
from data.images import crop_and_resize
from data.splits import Divided, SplitPolicy, Splits, every_ninth
from data.video.discover import find_videos
from data.video.sources import (
    UsableVideo,
    VideoCollection,
    VideoScan,
    describe_videos,
    drop_short_segments,
    middle_files,
    readable_videos,
    split_videos,
)
from data.video.synthetic import DigitPool, MovingDigits, font_digits

_VERSION = 4  # part of the cache key: increase it when the same files would give a different entry
# A clip of up to this many frames is one sample, as in BAIR, Cityscapes and Moving MNIST.
_SHORT_CLIP_FRAMES = 30
_BUILT_IN = (partial(font_digits, 1000, "train"), partial(font_digits, 200, "val"))


@dataclass
class FrameStore:
    """The frames of a cache entry. Pickling the store for a loader worker does not copy them."""

    path: Path
    shape: tuple[int, int, int]
    """The (height, width, channels) of a frame."""
    surveys: list[VideoScan]
    """The scan of each source, which says which of its frames are stored."""

    @cached_property
    def frames(self) -> np.ndarray:
        """All frames as a memory-mapped uint8 array of shape (frames, height, width, channels)."""
        return np.memmap(self.path, np.uint8, "r").reshape(-1, *self.shape)

    @cached_property
    def starts(self) -> list[int]:
        """Index in `frames` of each source's first frame, followed by the total frame count."""
        counts = (sum(stop - start for start, stop, *_ in s.pieces) for s in self.surveys)
        return [0, *np.cumsum(list(counts)).tolist()]

    def position(self, source: int, frame: int) -> int:
        """Index in `frames` of a source's frame. Unreadable frames take up no space there."""
        pieces = self.surveys[source].pieces
        readable_before = sum(max(0, min(stop, frame) - start) for start, stop, *_ in pieces)
        return self.starts[source] + readable_before

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "frames"}


def _build(collection: VideoCollection, folder: Path, shape: tuple[int, int, int]) -> None:
    """Decode, centre-crop and resize every video into a new cache entry."""
    log.info(f"decoding {counted(len(collection.sources), 'video')} once, into {cache_root()}")
    folder.mkdir()
    scans = []
    with (folder / "frames.u8").open("wb") as file:
        for source in progress_bar(collection.sources, "decoding", len(collection.sources)):
            scan = VideoScan(caveats=source.caveats())
            scans.append(scan)
            for frame in scan.watch(source.frames()):
                file.write(
                    crop_and_resize(frame, shape[:2], shape[2], collection.antialias).tobytes()
                )
    index = {"origin": collection.origin, "sources": [asdict(scan) for scan in scans]}
    (folder / "index.json").write_text(json.dumps(index))


def _load(folder: Path, shape: tuple[int, int, int]) -> FrameStore:
    """Open a cache entry, raising an error if it is incomplete."""
    scans = [VideoScan(**scan) for scan in read_json(folder / "index.json")["sources"]]
    store = FrameStore(folder / "frames.u8", shape, scans)
    if store.path.stat().st_size != store.starts[-1] * math.prod(shape):
        raise OSError(f"{store.path} is truncated")
    return store


def decode_to_cache(
    footage: VideoCollection, size: tuple[int, int], channels: int
) -> tuple[FrameStore, list[UsableVideo]]:
    """Decode `footage` unless it is already cached. Return its frames and its readable videos."""
    stamps = (f"{source.name} {source.stamp}" for source in footage.sources)
    key = keyed_seed(_VERSION, *size, channels, footage.antialias, str(reading_options()), *stamps)
    folder = cache_root() / "clips" / f"{key:016x}"
    shape = (*size, channels)
    store = load_or_build(
        folder, partial(_load, shape=shape), lambda staged: _build(footage, staged, shape)
    )
    return store, readable_videos(footage, store.surveys)


class CachedClips:
    """A dataset of fixed-length clips, read from a `FrameStore`.

    A short video gives one sample. A long one is divided into intervals of about one clip's length,
    and each gives one sample. A training clip starts at a random frame of its interval, and a
    validation clip at the first frame.
    """

    def __init__(
        self,
        footage: VideoCollection,
        store: FrameStore,
        videos: list[UsableVideo],
        *,
        frames: int,
        stride: int,
        training: bool,
    ) -> None:
        self._origin, self._store = footage.origin, store
        self._stride, self._training = stride, training
        self._span = span = (frames - 1) * stride + 1
        what = f"{'training' if training else 'validation'} clips of {footage.origin}"
        advice = "Lower --context, --horizon or --frame-stride"
        advice += "" if training else ", or any --val-horizon"
        self._videos = drop_short_segments(videos, span, what, advice)
        self.files = middle_files(footage, self._videos)

        # One row per sample: (video, first start frame, last start frame + 1).
        intervals = []
        for number, video in enumerate(self._videos):
            for segment, _ in video.pieces:
                num_starts = len(segment) - span + 1
                count = 1 if len(segment) <= _SHORT_CLIP_FRAMES else len(segment) // span
                if training:  # the intervals cover every possible start frame
                    edges = [i * num_starts // count for i in range(count + 1)]
                else:  # the clips follow one another without overlap
                    edges = [i * span for i in range(count + 1)]
                for first, stop in pairwise(edges):
                    intervals.append((number, segment.start + first, segment.start + stop))
        self._intervals = np.array(intervals)
        self._length = max(len(intervals), footage.epoch or 0) if training else len(intervals)

    def __len__(self) -> int:
        return self._length

    def __str__(self) -> str:
        return describe_videos(len(self), "clip", self._videos, self._origin)

    def name(self, index: int) -> str:
        """Name a validation clip by its video and first frame."""
        number, first, _ = self._intervals[index]
        return f"{self._videos[number].name} at frame {first}"

    def sample(self, index: int, rng: np.random.Generator) -> Tensor:
        """Read a uint8 clip of shape (time, channels, height, width)."""
        number, first, stop = self._intervals[index % len(self._intervals)]
        frame = rng.integers(first, stop) if self._training else first
        start = self._store.position(self._videos[number].source, frame)
        clip = np.array(self._store.frames[start : start + self._span : self._stride])
        return torch.from_numpy(clip).permute(0, 3, 1, 2)


Clips = MovingDigits | CachedClips
"""Any dataset that `ClipData` can return."""


@dataclass
class ClipData(SplitPolicy[VideoCollection | DigitPool, Clips]):
    """Training and validation clips for video prediction. `train` and `val` open on first use."""

    data: str | None
    """A file, a folder or `hf:NAME`. None selects the built-in moving digits."""
    val_data: str | None
    frames: int
    """Number of frames in a clip."""
    size: tuple[int, int] = (64, 64)
    """The (height, width) to which frames are cropped and resized."""
    stride: int = 1
    """Distance in frames between consecutive frames of a clip."""
    force_channels: Literal[1, 3] | None = None
    digits: int = 2
    """Number of digits in a clip, if the data is a set of digit images."""
    time_axis: int | None = None
    """Which axis of an array file is time. None infers it."""
    columns: Sequence[str] = ()
    val_frames: int | None = field(default=None, kw_only=True)
    """Number of frames in a validation clip, if that differs from `frames`."""

    @cached_property
    def channels(self) -> Literal[1, 3]:
        """`force_channels` if it is set; otherwise 1 for digits and greyscale arrays, else 3."""
        if self.force_channels:
            return self.force_channels
        found = self._training_source
        grey = isinstance(found, DigitPool) or all(source.grey for source in found.sources)
        return 1 if grey else 3

    def _find_data(self) -> Splits[VideoCollection | DigitPool]:
        return self._find(self.data) if self.data else _BUILT_IN

    def _find_val_data(self) -> Splits[VideoCollection | DigitPool] | None:
        return self._find(self.val_data) if self.val_data else None

    def _find(self, spec: str) -> Splits[VideoCollection | DigitPool]:
        return find_videos(spec, max(self.size), self.time_axis, self.columns)

    def _open(self, source: VideoCollection | DigitPool, training: bool) -> Clips:
        frames = self._frames(training)
        if isinstance(source, DigitPool):
            return MovingDigits(source, frames, self.size, self.digits, self.stride, self.channels)
        store, videos = decode_to_cache(source, self.size, self.channels)
        return CachedClips(
            source, store, videos, frames=frames, stride=self.stride, training=training
        )

    def _divide(self, source: VideoCollection | DigitPool) -> Divided[Clips]:
        if isinstance(source, DigitPool):
            if len(source.images) < 2:
                raise UserError(f"{source.origin} has one digit: too few for a validation split.")
            train, val = (
                DigitPool(source.origin, source.images[i]) for i in every_ninth(len(source.images))
            )
            return partial(self._open, train, True), partial(self._open, val, False)
        store, videos = decode_to_cache(source, self.size, self.channels)
        train_videos, val_videos = split_videos(videos)
        clips = partial(CachedClips, source, store, stride=self.stride)
        return (
            partial(clips, train_videos, frames=self._frames(True), training=True),
            partial(clips, val_videos, frames=self._frames(False), training=False),
        )

    def _files(self, dataset: Clips) -> list[Path]:
        return dataset.files if isinstance(dataset, CachedClips) else []

    def _frames(self, training: bool) -> int:
        return self.frames if training else self.val_frames or self.frames
