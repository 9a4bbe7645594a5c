"""Reading and writing video files with PyAV."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from fractions import Fraction
from itertools import chain, count
from pathlib import Path
from typing import BinaryIO, NamedTuple

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter

from common.errors import UserError, reason
from common.file_checks import FRAME_LIMIT, check_file_type

_EXACT = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_BOUND = {"max_pixels": str(FRAME_LIMIT.most)}

KeyFrame = Sequence[int]
"""A key frame's number and its timestamp."""

NumberedFrame = tuple[int, av.VideoFrame | UserError]

_X264, _VP9 = ("libx264", {"preset": "fast"}), ("libvpx-vp9", {"b": "0", "cpu-used": "4"})
ENCODERS = {".mp4": _X264, ".mov": _X264, ".mkv": _X264, ".webm": _VP9}

# From a stream's tag (ITU-T H.273) to the matrix that converts it.
_MATRICES = {1: Colorspace.ITU709, 4: Colorspace.FCC, 7: Colorspace.SMPTE240M, 9: Colorspace.BT2020}
UNTAGGED = 2


class VideoFile:
    """An open video. Frames are numbered by decoding, never by the header or the frame rate."""

    def __init__(self, file: Path | BinaryIO, name: str | None = None) -> None:
        self.name = name or str(file)
        self._converter = VideoReformatter()  # a new one for each frame would take 6 times as long
        if isinstance(file, Path):
            check_file_type(file)  # FFmpeg might find a stream in an archive
        try:
            # The option keeps FFmpeg from decoding a huge frame to learn about the stream.
            self.container = av.open(
                ffmpeg_address(file), "r", options=_BOUND, metadata_errors="ignore"
            )
        except (av.FFmpegError, OSError) as error:
            raise UserError(f"{self.name} cannot be read as a video: {reason(error)}.") from error
        stream = self.container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            self.container.close()
            raise UserError(f"{self.name} has no video stream that can be decoded.")
        if (pixels := stream.codec_context.width * stream.codec_context.height) > FRAME_LIMIT.most:
            self.container.close()
            FRAME_LIMIT.check(pixels, self.name)
        stream.codec_context.options = dict(_BOUND)
        self.stream = stream
        self._mirrored: bool | None = None
        # Threads would make the frame at which a damaged file breaks off a matter of chance.
        stream.codec_context.thread_count = 1

    def close(self) -> None:
        """Release the file and the decoder."""
        self.container.close()

    def frames(self) -> Iterator[av.VideoFrame | UserError]:
        """Every frame in the order shown, with one error in place of each damaged stretch.

        Such a stretch lasts until the next key frame: the frames up to it build on the damage.
        """
        count, damaged = 0, False
        try:
            for packet in self.container.demux(self.stream):
                if damaged and not packet.is_keyframe:
                    continue
                damaged = False
                try:
                    decoded = self.stream.codec_context.decode(packet)
                except av.FFmpegError as error:
                    damaged, decoded = True, []
                    self.stream.codec_context.flush_buffers()
                    yield self._trouble(count, error)
                yield from decoded
                count += len(decoded)
        except (av.FFmpegError, OSError) as error:
            yield self._trouble(count, error)
        else:
            if not (count or damaged):
                yield UserError(f"{self.name} has no frames that decode.")

    def frames_from(self, keys: Sequence[KeyFrame]) -> Iterator[NumberedFrame]:
        """What `frames` gives from the last of `keys` on, or from an earlier one; or nothing.

        Seeks often land late, and frames that lead a key frame may be wrong after one. So
        counting starts only at a key frame that is known by its timestamp.
        """
        number_at = {timestamp: number for number, timestamp in keys}
        for _, timestamp in keys[:-4:-1]:
            try:
                self.container.seek(timestamp, stream=self.stream)
            except av.FFmpegError:
                continue
            decoded = self.frames()
            landed = next(
                (f for f in decoded if isinstance(f, av.VideoFrame) and f.key_frame), None
            )
            if landed is not None and landed.pts in number_at:
                yield from enumerate(chain([landed], decoded), start=number_at[landed.pts])
                return

    def pixels(self, frame: av.VideoFrame, exact: bool = False) -> np.ndarray:
        """Upright 8-bit RGB, (height, width, 3), converted as the frame's colour tags say.

        FFmpeg's usual, quick conversion is about one level too dark. `exact` is for frames that
        are to be encoded again.
        """
        how = _EXACT if exact else None
        rgb = self._converter.reformat(frame, format="rgb24", interpolation=how, threads=1)
        if self._mirrored is None:  # it holds for the whole stream, and is slow to look up
            self._mirrored = _is_mirrored(frame)
        return np.rot90(rgb.to_ndarray()[:: -1 if self._mirrored else 1], quarter_turns(frame))

    def _trouble(self, count: int, error: Exception) -> UserError:
        what = f"breaks off after {count} frames" if count else "is damaged at its start"
        return UserError(f"{self.name} {what}: {reason(error)}.")


def quarter_turns(frame: av.VideoFrame) -> int:
    """Counter-clockwise, as `np.rot90` counts them, that set a frame upright."""
    return round(frame.rotation / 90)


def read_video(file: Path | BinaryIO, name: str | None = None) -> Iterator[np.ndarray | UserError]:
    """The pixels of what `VideoFile.frames` gives."""
    with closing(VideoFile(file, name)) as video:
        for frame in video.frames():
            yield frame if isinstance(frame, UserError) else video.pixels(frame)


def ffmpeg_address(file: Path | BinaryIO) -> str | BinaryIO:
    """What to hand to FFmpeg, which takes the start of a name like `12:30.mp4` for a protocol."""
    return str(file.absolute()) if isinstance(file, Path) else file


def _is_mirrored(frame: av.VideoFrame) -> bool:
    """Whether the display matrix flips the picture, top to bottom, before it turns it."""
    tag = frame.side_data.get("DISPLAYMATRIX")
    if tag is None:
        return False
    matrix = np.frombuffer(bytes(tag), np.int32).reshape(3, 3)
    return bool(np.linalg.det(matrix[:2, :2]) < 0)


class ColourTags(NamedTuple):
    """A stream's colour tags, by their numbers in ITU-T H.273. The default is BT.709."""

    matrix: int = 1
    primaries: int = 1
    transfer: int = 1


class VideoWriter:
    """Takes RGB frames of one size, and writes 8-bit 4:2:0 video that common players open."""

    def __init__(
        self,
        path: Path,
        size: tuple[int, int],
        rate: Fraction,
        time_base: Fraction,
        colours: ColourTags,
        crf: int,
    ) -> None:
        encoder, options = ENCODERS[path.suffix.lower()]
        self.container = av.open(ffmpeg_address(path), "w")
        stream = self.container.add_stream(encoder, rate, options=options | {"crf": str(crf)})
        assert isinstance(stream, av.VideoStream)
        self.stream, codec = stream, stream.codec_context
        stream.height, stream.width = (side + side % 2 for side in size)
        stream.pix_fmt = "yuv420p"
        stream.time_base = codec.time_base = self._time_base = time_base
        codec.colorspace, codec.color_primaries, codec.color_trc = colours
        codec.color_range = ColorRange.MPEG
        self._matrix = _MATRICES.get(colours.matrix, Colorspace.ITU601)
        self._converter = VideoReformatter()
        self._durations: dict[int | None, int] = {}

    def write(self, pixels: np.ndarray, timestamp: int, duration: int = 1) -> None:
        """Add a frame, with times in the time base. An odd side has its last pixels repeated."""
        if any(odd := [side % 2 for side in pixels.shape[:2]]):
            pixels = np.pad(pixels, [(0, odd[0]), (0, odd[1]), (0, 0)], mode="edge")
        frame = self._converter.reformat(
            av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24"),
            format="yuv420p",
            dst_colorspace=self._matrix,
            dst_color_range=ColorRange.MPEG,
        )
        frame.pts, frame.time_base = timestamp, self._time_base
        self._durations[timestamp] = duration
        self._mux(self.stream.encode(frame))

    def finish(self) -> None:
        """Write the frames that the encoder still holds."""
        self._mux(self.stream.encode())

    def close(self) -> None:
        """Close the file, which is whole only after `finish`."""
        self.container.close()

    def _mux(self, packets: list[av.Packet]) -> None:
        for packet in packets:
            packet.duration = self._durations.pop(packet.pts, 0)  # or the last frame has no length
            self.container.mux(packet)


def write_video(
    path: Path,
    frames: Iterable[np.ndarray],
    fps: int,
    crf: int = 14,
    numbers: Iterable[int] | None = None,
) -> None:
    """Stream frames into a video of constant rate. `numbers` places them, if there are gaps."""
    frames, rate = iter(frames), Fraction(fps)
    first = next(frames)
    size = (first.shape[0], first.shape[1])
    with closing(VideoWriter(path, size, rate, 1 / rate, ColourTags(), crf)) as writer:
        for pixels, number in zip(chain([first], frames), numbers or count(), strict=False):
            writer.write(pixels, number)
        writer.finish()
