"""The types and steps that the video datasets share.

A `VideoSource` is a video that has not been decoded yet. Scanning it gives a `VideoScan`, and from
that a `UsableVideo`: the segments of readable frames from which windows can be sampled.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from common.errors import UserError
from common.files import raise_if_fatal, suppress_bad_input
from common.flags import reading_options
from common.logging import counted, log
from common.sampling import keyed_seed
from data.cache import file_stamp
from data.files import report_skipped
from data.images import read_picture, shared_bit_depth
from data.splits import every_ninth

VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts", ".mpg", ".mpeg"),
    *(".wmv", ".flv", ".ogv", ".3gp", ".mxf", ".y4m", ".gif", ".vob", ".h264", ".h265", ".hevc"),
}
_READ_AHEAD = 8  # images that are decoded in parallel
_MIN_VAL_FRAMES = 30  # when the validation split is cut from a single video
_SHORT_VIDEO_FRAMES = 12  # a video with fewer frames than this counts as very short

T = TypeVar("T")

FrameReader = Callable[[], np.ndarray]
"""A function that returns one uint8 frame, (height, width, channels), or raises a `UserError`."""

VideoContent = Path | BinaryIO | list[FrameReader]
"""A compressed video, or a list with a reader for each frame."""

Frames = Iterator[np.ndarray | UserError]
"""A video's frames in order, with an error in place of each unreadable part."""


def _read_ahead(readers: list[FrameReader]) -> Frames:
    """Yield the frames in order, while a thread pool decodes the next few."""

    def try_read(read: FrameReader) -> np.ndarray | UserError:
        try:
            return read()
        except UserError as error:
            raise_if_fatal(error)
            return error

    with ThreadPoolExecutor(_READ_AHEAD) as pool:
        pending: deque[Future[np.ndarray | UserError]] = deque()
        for read in readers:
            pending.append(pool.submit(try_read, read))
            if len(pending) > _READ_AHEAD:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def skip_damaged(frames: Iterable[T | UserError]) -> Iterator[T]:
    """Yield the readable frames and warn of each unreadable part. Raise if no frame is readable."""
    problems, any_frame = [], False
    for frame in frames:
        if isinstance(frame, UserError):
            problems.append(frame)
            continue
        any_frame = True
        # Warnings wait for a readable frame, so that an unreadable video gives just one error.
        while problems:
            log.warning(problems.pop(0))
        yield frame
    if problems and not any_frame:
        raise problems[0]
    for problem in problems:
        log.warning(problem)


@dataclass(frozen=True)
class VideoSource:
    """One undecoded video: a file, a folder of frames, or a row of an array or a dataset."""

    name: str
    stamp: str
    """A string for cache keys that changes whenever the frames do."""
    content: Callable[[], VideoContent]
    """A function that returns the compressed video or the frame readers."""
    grey: bool = False
    """Whether the frames are known to be greyscale without decoding them."""
    files: Sequence[Path] = ()
    """The file of each frame, or the one file that holds all frames. Empty for a dataset's row."""

    def caveats(self) -> list[str]:
        """What is lost or left uncorrected in reading the video, each completing "it is ..."."""
        with suppress_bad_input(UserError):  # `frames` reports it
            content = self.content()
            if not isinstance(content, list):
                from data.video.codec import VideoFile

                with closing(VideoFile(content, self.name)) as video:
                    return video.caveats()
        return []

    def frames(self) -> Frames:
        """Decode the frames in order. An unreadable part is yielded as an error, not raised."""
        try:
            content = self.content()
            if isinstance(content, list):
                yield from _read_ahead(content)
            else:
                from data.video.codec import read_video  # PyAV loads only when a video is opened

                yield from read_video(content, self.name)
        except UserError as error:
            raise_if_fatal(error)
            yield error


@dataclass(frozen=True)
class VideoCollection:
    """The videos of one split."""

    origin: str
    """Where the videos come from, as shown in messages and stored with the run."""
    sources: list[VideoSource]
    antialias: bool = True
    """Antialias when resizing. Off for benchmarks whose published preprocessing does not."""
    epoch: int | None = None
    """Number of training samples in an epoch, for benchmarks that fix it."""


def video_source(path: Path) -> VideoSource:
    """Make the source for a video file."""
    return VideoSource(str(path), file_stamp(path), partial(Path, path), files=[path])


def read_frame(
    file: Path | BinaryIO, name: str | None = None, bits: int | None = None
) -> np.ndarray:
    """Read an image as a frame, over white where it is transparent."""
    picture = read_picture(file, name, bits=bits)
    return picture.pixels if reading_options().legacy else picture.over(255)


def warn_of_caveats(videos: Iterable[tuple[str, Sequence[str]]]) -> None:
    """Warn once for each kind of caveat, given each video's name and `VideoSource.caveats`."""
    names: dict[str, list[str]] = {}
    for name, caveats in videos:
        for caveat in caveats:
            names.setdefault(caveat, []).append(name)
    for caveat, (first, *others) in names.items():
        more = f" So {'is' if len(others) == 1 else 'are'} {len(others):,} more." if others else ""
        log.warning(f"{first} is {caveat}.{more}")


def _image_readers(files: Sequence[Path]) -> list[FrameReader]:
    bits = shared_bit_depth(files)  # one for all frames, or their brightness would jump
    return [partial(read_frame, file, bits=bits) for file in files]


def frames_source(name: str, files: Sequence[Path]) -> VideoSource:
    """Make the source for a video that is stored as one image file per frame."""
    stamp = f"{keyed_seed(*map(file_stamp, files)):x}"
    return VideoSource(name, stamp, partial(_image_readers, files), files=files)


def middle_files(footage: VideoCollection, videos: Iterable["UsableVideo"]) -> list[Path]:
    """The file of each video, or that of its middle frame. First frames are often all black."""
    lists = (footage.sources[video.source].files for video in videos)
    return [files[len(files) // 2] for files in lists if files]


@dataclass
class VideoScan:
    """The result of reading a source to its end: its readable frames and its errors."""

    pieces: list[list[int]] = field(default_factory=list)
    """[start, stop, height, width] of each segment of consecutive readable frames of one size."""
    problems: list[str] = field(default_factory=list)
    """The error message for each unreadable part."""
    caveats: list[str] = field(default_factory=list, kw_only=True)
    """The result of `VideoSource.caveats`."""

    def note(self, number: int, size: Sequence[int]) -> None:
        """Record that frame `number` is readable and has `size`, as (height, width)."""
        if self.pieces and self.pieces[-1][1:] == [number, *size]:
            self.pieces[-1][1] += 1
        else:
            self.pieces.append([number, number + 1, *size])

    def watch(self, frames: Frames) -> Iterable[np.ndarray]:
        """Yield the readable frames, while recording them and any errors in this scan."""
        for number, frame in enumerate(frames):
            if isinstance(frame, UserError):
                self.problems.append(str(frame))
            else:
                self.note(number, frame.shape[:2])
                yield frame


class Segment(NamedTuple):
    """Consecutive readable frames of one (height, width). A window lies within one segment."""

    frames: range
    size: tuple[int, int]


class UsableVideo(NamedTuple):
    """The segments of a source from which samples can be taken."""

    name: str
    source: int
    """Index of the source in `VideoCollection.sources`."""
    pieces: list[Segment]

    @property
    def length(self) -> int:
        """Total number of frames in the segments."""
        return sum(len(piece.frames) for piece in self.pieces)


def readable_videos(footage: VideoCollection, surveys: Sequence[VideoScan]) -> list[UsableVideo]:
    """Return the videos whose scans found readable frames, and report any damage."""
    videos = []
    for number, (source, scan) in enumerate(zip(footage.sources, surveys, strict=True)):
        segments = [Segment(range(start, stop), (h, w)) for start, stop, h, w in scan.pieces]
        if segments:
            videos.append(UsableVideo(source.name, number, segments))

    problems = [problem for scan in surveys for problem in scan.problems]
    damaged = sum(bool(scan.pieces and scan.problems) for scan in surveys)
    what = f"{len(surveys) - len(videos)} of {counted(len(surveys), 'video')} of {footage.origin}"
    what += " as unreadable"
    if damaged:
        what += f", and kept the readable frames of {damaged} more"
    failure = "" if problems else f"{footage.origin} has no frames."
    report_skipped(problems, what, remaining=len(videos), failure=failure)
    warn_of_caveats((video.name, surveys[video.source].caveats) for video in videos)
    return videos


def split_videos(videos: list[UsableVideo]) -> tuple[list[UsableVideo], list[UsableVideo]]:
    """Split videos into training and validation, holding out every ninth one.

    A single video is split in time: validation gets the last ninth, but at least 30 frames and at
    most half. The boundary does not depend on the window length, so that a later evaluation with
    other settings cannot reach training frames.
    """
    # Very short videos always go to training, or one might be the whole validation split.
    min_length = min(_SHORT_VIDEO_FRAMES, max(video.length for video in videos) // 2 + 1)
    short = [video for video in videos if video.length < min_length]
    videos = [video for video in videos if video.length >= min_length]
    if len(videos) > 1:
        train, val = every_ninth(len(videos))
        return [videos[i] for i in train] + short, [videos[i] for i in val]

    (video,) = videos
    count = video.pieces[-1].frames.stop
    boundary = count - max(count // 9, min(_MIN_VAL_FRAMES, count // 2))

    def trimmed(start: int, stop: int) -> UsableVideo:
        segments = [
            Segment(range(max(frames.start, start), min(frames.stop, stop)), size)
            for frames, size in video.pieces
        ]
        return video._replace(pieces=[segment for segment in segments if segment.frames])

    return [trimmed(0, boundary), *short], [trimmed(boundary, count)]


def drop_empty_videos(videos: list[UsableVideo], why: str) -> list[UsableVideo]:
    """Drop the videos that have no segments left, with a warning that names them and says `why`."""
    problems = [f"{video.name} is a video {why}." for video in videos if not video.pieces]
    report_skipped(problems, f"{counted(len(problems), 'video')} {why}", remaining=None)
    return [video for video in videos if video.pieces]


def drop_short_segments(
    videos: list[UsableVideo], span: int, what: str, advice: str
) -> list[UsableVideo]:
    """Keep only the segments of at least `span` frames.

    If there are none, the error calls the videos `what` and suggests `advice`.
    """
    lengths = ((len(piece.frames), video.name) for video in videos for piece in video.pieces)
    longest, name = max(lengths, default=(0, videos[0].name))
    if longest < span:
        raise UserError(
            f"the {what} are too short: the longest has {counted(longest, 'frame')} ({name}), and "
            f"a sample spans {span}. {advice}, or use longer clips."
        )
    kept = [v._replace(pieces=[p for p in v.pieces if len(p.frames) >= span]) for v in videos]
    return drop_empty_videos(kept, f"of under {span} frames")


def describe_videos(samples: int, noun: str, videos: list[UsableVideo], origin: str) -> str:
    """Summarise a video dataset in one line, for the start of a run's log."""
    frames = sum(video.length for video in videos)
    return (
        f"{counted(samples, noun)} from {counted(len(videos), 'video')} "
        f"({frames:,} frames) of {origin}"
    )


@dataclass(frozen=True)
class WindowSpec:
    """How windows are sampled from videos. All frames of a window share its crop and flips."""

    frames: int
    """Number of frames in a window."""
    stride: int = 1
    """Distance in frames between consecutive frames of a window."""
    step: int = 1
    """Distance in frames between the starts of consecutive windows."""
    resize: tuple[int, ...] = ()
    """Resize before cropping, to (height,) with the aspect ratio kept, or to (height, width)."""
    crop: tuple[int, int] | None = None
    """The crop's (height, width), or None for full frames."""
    crop_at: Literal["random", "centre"] = "random"
    flip: bool = False
    """Flip a window horizontally with probability 0.5."""
    reverse: bool = False
    """Reverse a window in time with probability 0.5."""
    turn: bool = field(default=False, kw_only=True)
    """Flip a window vertically with probability 0.5, and likewise transpose a square one."""
    zoom: tuple[float, ...] = field(default=(), kw_only=True)
    """Rescale a window by a log-uniform factor in this range, as far as the crop still fits."""
    pan: float = field(default=0.0, kw_only=True)
    """The standard deviation of a crop's constant velocity, in its own pixels a frame."""
    within_shots: bool = field(default=False, kw_only=True)
    """Leave out the windows that span a shot change."""

    def resized(self, size: tuple[int, int]) -> tuple[int, int]:
        """The (height, width) that frames of `size` have after resizing."""
        if len(self.resize) == 1:
            return self.resize[0], round(size[1] * self.resize[0] / size[0])
        return (self.resize[0], self.resize[1]) if self.resize else size


class Window(NamedTuple):
    """One sample: a few frames of a video, and where they come from."""

    frames: Tensor
    """RGB frames as uint8, of shape (time, 3, height, width)."""
    video: int
    """Index of the video in the dataset's `videos`."""
    first: int
    """Number of the window's first frame in that video."""


class PairedWindow(NamedTuple):
    """A `Window` that brings its own LR frames: read from files, or degraded by the loader."""

    frames: Tensor
    low_res: Tensor
    """RGB frames as uint8, of shape (time, 3, height // scale, width // scale)."""
    video: int
    first: int
