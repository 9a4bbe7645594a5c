"""Footage decoded once, at the model's size, into a file that is mapped into memory.

An entry is a folder: `frames.u8` holds every readable frame as raw (height, width, channels)
bytes, and `index.json` holds each source's survey.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from common.errors import UserError
from common.logging import counted, log, progress_bar
from common.safe_load import read_json
from common.sampling import keyed_seed
from data.cache import cache_root, load_or_build
from data.images import crop_and_resize
from data.splits import Divided, SplitPolicy, Splits, every_ninth
from data.video.discover import find_videos
from data.video.sources import (
    UsableVideo,
    VideoCollection,
    VideoScan,
    describe_videos,
    drop_short_segments,
    readable_videos,
    split_videos,
)
from data.video.synthetic import DigitPool, MovingDigits, font_digits

_VERSION = 3  # part of the key: raise it when the same files would give another entry

_ONE_SAMPLE = 30  # frames: BAIR, Cityscapes and Moving MNIST count such a clip as one sample

_BUILT_IN = (partial(font_digits, 1000, "train"), partial(font_digits, 200, "val"))


@dataclass
class FrameStore:
    """The frames of a cache entry. Pickling it, for a loader's worker, does not copy them."""

    path: Path
    shape: tuple[int, int, int]
    surveys: list[VideoScan]

    @cached_property
    def frames(self) -> np.ndarray:
        """uint8, of shape (frames, height, width, channels)."""
        return np.memmap(self.path, np.uint8, "r").reshape(-1, *self.shape)

    @cached_property
    def starts(self) -> list[int]:
        """Where each source's frames begin, and where the last one's end."""
        counts = (sum(stop - start for start, stop, *_ in s.pieces) for s in self.surveys)
        return [0, *np.cumsum(list(counts)).tolist()]

    def position(self, source: int, frame: int) -> int:
        """Where a source's frame lies in `frames`, which has no room for unreadable ones."""
        pieces = self.surveys[source].pieces
        return self.starts[source] + sum(max(0, min(b, frame) - a) for a, b, *_ in pieces)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "frames"}


def decode_to_cache(
    footage: VideoCollection, size: tuple[int, int], channels: int
) -> tuple[FrameStore, list[UsableVideo]]:
    """The frames of `footage`, from the cache, and its readable videos."""
    stamps = (f"{source.name} {source.stamp}" for source in footage.sources)
    key = keyed_seed(_VERSION, *size, channels, footage.antialias, *stamps)
    folder, shape = cache_root() / "clips" / f"{key:016x}", (*size, channels)
    store = load_or_build(
        folder, partial(_load, shape=shape), lambda staged: _build(footage, staged, shape)
    )
    return store, readable_videos(footage, store.surveys)


def _load(folder: Path, shape: tuple[int, int, int]) -> FrameStore:
    scans = [VideoScan(**scan) for scan in read_json(folder / "index.json")["sources"]]
    store = FrameStore(folder / "frames.u8", shape, scans)
    if store.path.stat().st_size != store.starts[-1] * math.prod(shape):
        raise OSError(f"{store.path} is truncated")
    return store


def _build(footage: VideoCollection, folder: Path, shape: tuple[int, int, int]) -> None:
    log.info(f"decoding {counted(len(footage.sources), 'video')} once, into {cache_root()}")
    folder.mkdir()
    surveys = []
    with (folder / "frames.u8").open("wb") as file:
        for source in progress_bar(footage.sources, "decoding", len(footage.sources)):
            surveys.append(survey := VideoScan())
            for frame in survey.watch(source.frames()):
                file.write(crop_and_resize(frame, shape[:2], shape[2], footage.antialias).tobytes())
    index = {"origin": footage.origin, "sources": [asdict(survey) for survey in surveys]}
    (folder / "index.json").write_text(json.dumps(index))


class CachedClips:
    """A sample for each short clip, and for each sample's length of a long video.

    In training a sample starts anywhere in its share of the video; held out, at the share's start.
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
        what = f"{'training' if training else 'held-out'} clips of {footage.origin}"
        advice = "Lower --context, --horizon or --frame-stride"
        self._videos = drop_short_segments(videos, span, what, advice)

        shares = []  # rows of (video, first start, last start + 1)
        for number, video in enumerate(self._videos):
            for piece, _ in video.pieces:
                starts = len(piece) - span + 1
                count = 1 if len(piece) <= _ONE_SAMPLE else len(piece) // span
                edges = [i * starts // count if training else i * span for i in range(count + 1)]
                shares += [(number, piece.start + a, piece.start + b) for a, b in pairwise(edges)]
        self._shares = np.array(shares)
        self._length = max(len(shares), footage.epoch or 0) if training else len(shares)

    def __len__(self) -> int:
        return self._length

    def __str__(self) -> str:
        return describe_videos(len(self), "clip", self._videos, self._origin)

    def name(self, index: int) -> str:
        """A held-out clip's video and first frame."""
        number, first, _ = self._shares[index]
        return f"{self._videos[number].name} at frame {first}"

    def sample(self, index: int, rng: np.random.Generator) -> Tensor:
        """A uint8 clip of shape (time, channels, height, width)."""
        number, first, stop = self._shares[index % len(self._shares)]
        frame = rng.integers(first, stop) if self._training else first
        start = self._store.position(self._videos[number].source, frame)
        clip = np.array(self._store.frames[start : start + self._span : self._stride])
        return torch.from_numpy(clip).permute(0, 3, 1, 2)


Clips = MovingDigits | CachedClips


@dataclass
class ClipData(SplitPolicy[VideoCollection | DigitPool, Clips]):
    """Opens `train` and `val` on first use."""

    data: str | None
    """A file, a folder or `hf:NAME`; without one, the built-in digits."""
    val_data: str | None
    frames: int
    size: tuple[int, int] = (64, 64)
    stride: int = 1
    force_channels: Literal[1, 3] | None = None
    digits: int = 2
    """Digits a clip, where the data is digits."""
    time_axis: int | None = None
    columns: Sequence[str] = ()

    @cached_property
    def channels(self) -> Literal[1, 3]:
        """As forced; else one for digits and grey arrays, and three for the rest."""
        if self.force_channels:
            return self.force_channels
        found = self._training_source
        return 1 if isinstance(found, DigitPool) or all(s.grey for s in found.sources) else 3

    def _find_data(self) -> Splits[VideoCollection | DigitPool]:
        return self._find(self.data) if self.data else _BUILT_IN

    def _find_val_data(self) -> Splits[VideoCollection | DigitPool] | None:
        return self._find(self.val_data) if self.val_data else None

    def _find(self, spec: str) -> Splits[VideoCollection | DigitPool]:
        return find_videos(spec, max(self.size), self.time_axis, self.columns)

    def _open(self, source: VideoCollection | DigitPool, training: bool) -> Clips:
        if isinstance(source, DigitPool):
            return self._moving(source)
        store, videos = decode_to_cache(source, self.size, self.channels)
        return CachedClips(
            source, store, videos, frames=self.frames, stride=self.stride, training=training
        )

    def _divide(self, source: VideoCollection | DigitPool) -> Divided[Clips]:
        if isinstance(source, DigitPool):
            if len(source.images) < 2:
                raise UserError(f"{source.origin} has one digit: too few to hold any out.")
            train, val = (
                DigitPool(source.origin, source.images[i]) for i in every_ninth(len(source.images))
            )
            return partial(self._moving, train), partial(self._moving, val)
        store, videos = decode_to_cache(source, self.size, self.channels)
        kept, held_out = split_videos(videos)
        clips = partial(CachedClips, source, store, frames=self.frames, stride=self.stride)
        return partial(clips, kept, training=True), partial(clips, held_out, training=False)

    def _moving(self, pool: DigitPool) -> MovingDigits:
        return MovingDigits(pool, self.frames, self.size, self.digits, self.stride, self.channels)
