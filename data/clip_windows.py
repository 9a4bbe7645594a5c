"""Windows of a few frames, cut from decoded videos."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from common.errors import UserError
from common.messages import counted, log
from data.clip_cache import FrameStore, Video
from data.footage import Footage

_ONE_SAMPLE = 30  # frames: BAIR, Cityscapes and Moving MNIST count such a clip as one sample
_NAMED = 10  # of the videos that are too short


class Windows:
    """A sample for each short clip, and for each window's length of a long video.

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
        self._videos = _long_enough(footage.origin, videos, span, training)

        shares = []  # rows of (video, first start, last start + 1)
        for number, video in enumerate(self._videos):
            for piece in _pieces(video):
                starts = len(piece) - span + 1
                if starts < 1:
                    continue
                count = 1 if len(piece) <= _ONE_SAMPLE else len(piece) // span
                edges = [i * starts // count if training else i * span for i in range(count + 1)]
                shares += [(number, piece.start + a, piece.start + b) for a, b in pairwise(edges)]
        self._shares = np.array(shares)
        self._length = max(len(shares), footage.epoch or 0) if training else len(shares)

    def __len__(self) -> int:
        return self._length

    def __str__(self) -> str:
        frames = sum(len(video.frames) for video in self._videos)
        return (
            f"{counted(len(self), 'clip')} from {counted(len(self._videos), 'video')} "
            f"({frames:,} frames) of {self._origin}"
        )

    def name(self, index: int) -> str:
        """A held-out clip's video and first frame."""
        number, start, _ = self._shares[index]
        video = self._videos[number]
        return f"{video.name} at frame {start - video.origin}"

    def sample(self, index: int, rng: np.random.Generator) -> Tensor:
        """A uint8 clip of shape (time, channels, height, width)."""
        _, first, stop = self._shares[index % len(self._shares)]
        start = rng.integers(first, stop) if self._training else first
        window = np.array(self._store.frames[start : start + self._span : self._stride])
        return torch.from_numpy(window).permute(0, 3, 1, 2)


def hold_out_end(video: Video) -> tuple[Video, Video]:
    """Cut off the last ninth, but at least 30 frames and at most half.

    The cut ignores the window's length, so that no later evaluation can reach training frames.
    """
    count = len(video.frames)
    cut = count - max(count // 9, min(_ONE_SAMPLE, count // 2))
    return video._replace(frames=video.frames[:cut]), video._replace(frames=video.frames[cut:])


def _pieces(video: Video) -> list[range]:
    edges = [video.frames.start, *(g for g in video.gaps if g in video.frames), video.frames.stop]
    return [range(start, stop) for start, stop in pairwise(edges)]


def _long_enough(origin: str, videos: list[Video], span: int, training: bool) -> list[Video]:
    lengths = [max(map(len, _pieces(video))) for video in videos]
    if max(lengths) < span:
        raise UserError(
            f"the {'training' if training else 'held-out'} clips of {origin} are too short: the "
            f"longest has {counted(max(lengths), 'frame')}, and context + horizon need {span}. "
            "Lower --context, --horizon or --frame-stride, or bring longer clips."
        )
    short = [video.name for video, length in zip(videos, lengths, strict=True) if length < span]
    if short:
        names = ", ".join(short[:_NAMED]) + (", and more" if len(short) > _NAMED else "")
        log.warning(f"skipped {counted(len(short), 'video')} of under {span} frames: {names}")
    return [video for video, length in zip(videos, lengths, strict=True) if length >= span]
