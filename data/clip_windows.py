"""Small clips for video prediction, cut from decoded videos."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from data.clip_cache import FrameStore
from data.footage import Footage
from data.videos import Video, long_enough, summary

_ONE_SAMPLE = 30  # frames: BAIR, Cityscapes and Moving MNIST count such a clip as one sample


class CachedClips:
    """A sample for each short clip, and for each sample's length of a long video.

    In training a sample starts anywhere in its share of the video; held out, at the share's start.
    """

    def __init__(
        self,
        footage: Footage,
        store: FrameStore,
        videos: list[Video],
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
        self._videos = long_enough(videos, span, what, advice)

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
        return summary(len(self), "clip", self._videos, self._origin)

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
