"""Validation on whole clips, as papers do it. A clip is decoded while it is being scored."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from torch import Tensor

from common.errors import UserError
from common.logging import counted
from common.sampling import keyed_rng
from data.video.degrade import Degradation
from data.video.paired import PairedCollection
from data.video.reader import Box, WindowReader
from data.video.sources import (
    Segment,
    UsableVideo,
    VideoCollection,
    VideoSource,
    WindowSpec,
    drop_empty_videos,
    middle_files,
)
from data.video.synthetic import MovingTextures

_VIMEO_LIST = re.compile(r"sep_\w+list\.txt")
_SEPTUPLET = 7
_LEAST_SIDE = 20  # for an SSIM window inside a still image's border

FrameStream = Callable[[], Iterator[Tensor]]
"""A function that decodes a clip from its start, as uint8 frames of shape (3, height, width)."""


@dataclass(frozen=True)
class WholeClip:
    """One validation clip. A still image is a clip of one frame."""

    name: str
    high_res: FrameStream
    low_res: FrameStream
    length: int
    scored: range
    """The frames that count: all of them, or only the middle one of Vimeo-90K's seven."""


@dataclass
class WholeClips:
    """A dataset of `WholeClip`s."""

    clips: list[WholeClip]
    origin: str
    files: list[Path]

    def __len__(self) -> int:
        return len(self.clips)

    def __str__(self) -> str:
        frames = counted(sum(len(clip.scored) for clip in self.clips), "scored frame")
        return f"{counted(len(self), 'whole clip')} ({frames}) of {self.origin}"

    def name(self, index: int) -> str:
        """Name a clip by its file or folder."""
        return self.clips[index].name

    def sample(self, index: int, rng: np.random.Generator) -> WholeClip:
        """Return a clip, which has not been decoded yet."""
        return self.clips[index]

    def collate(self, samples: list[WholeClip]) -> list[WholeClip]:
        """Return the clips as a list."""
        return samples


def clips_of_videos(
    collection: VideoCollection, videos: list[UsableVideo], spec: WindowSpec, made: Degradation
) -> WholeClips:
    """A clip for each readable stretch of each video. LR frames without copies are `made`."""
    kept = [
        video._replace(pieces=[x for x in video.pieces if min(spec.resized(x.size)) >= _LEAST_SIDE])
        for video in videos
    ]
    videos, clips = drop_empty_videos(kept, f"of under {_LEAST_SIDE} pixels a side"), []
    if not videos:
        raise UserError(f"the frames of {collection.origin} are too small. Name the HR videos.")
    for video in videos:
        source = collection.sources[video.source]
        for name, (frames, size) in _named_segments(source, video):
            high_res = partial(_decode, source, spec, frames, spec.resized(size))
            low_res = partial(_degraded, high_res, made)
            if isinstance(collection, PairedCollection):
                small = size[0] // made.scale, size[1] // made.scale
                low_res = partial(_decode, collection.low_res[video.source], spec, frames, small)
            is_vimeo = len(frames) == _SEPTUPLET and _VIMEO_LIST.search(collection.origin)
            scored = range(3, 4) if is_vimeo else range(len(frames))
            clips.append(WholeClip(name, high_res, low_res, len(frames), scored))
    made_as = "" if isinstance(collection, PairedCollection) else f", with {made}"
    return WholeClips(clips, collection.origin + made_as, middle_files(collection, videos))


def clips_of_textures(textures: MovingTextures, made: Degradation) -> WholeClips:
    """A clip for each of the built-in windows."""
    clips, length = [], textures.cut.frames
    for index in range(len(textures)):
        high_res = partial(_generated, textures, index)
        low_res = partial(_degraded, high_res, made)
        clips.append(WholeClip(textures.name(index), high_res, low_res, length, range(length)))
    return WholeClips(clips, f"built-in moving textures, with {made}", [])


def are_stills(source: VideoSource, video: UsableVideo) -> bool:
    """Whether a source is one image, or numbered images of several sizes such as Set5's."""
    sizes = {piece.size for piece in video.pieces}
    return video.length == 1 or (len(source.files) > 1 and len(sizes) > 1)


def _named_segments(source: VideoSource, video: UsableVideo) -> Iterator[tuple[str, Segment]]:
    """A video's segments, or else each of its still images."""
    for frames, size in video.pieces:
        if len(source.files) > 1 and are_stills(source, video):
            yield from ((str(source.files[n]), Segment(range(n, n + 1), size)) for n in frames)
        else:
            yield (
                video.name + f" from frame {frames.start}" * bool(frames.start),
                Segment(frames, size),
            )


def _decode(
    source: VideoSource, spec: WindowSpec, frames: range, size: tuple[int, int]
) -> Iterator[Tensor]:
    reader = WindowReader([source], WindowSpec(1, resize=spec.resize), cursors=1)
    for number in frames:
        yield reader.read(0, range(number, number + 1), size, Box(0, 0, *size))[0]


def _generated(textures: MovingTextures, index: int) -> Iterator[Tensor]:
    return iter(textures.sample(index, keyed_rng("clip", index)).frames)


def _degraded(high_res: FrameStream, made: Degradation) -> Iterator[Tensor]:
    return made.stream(high_res())
