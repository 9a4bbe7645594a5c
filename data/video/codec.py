"""Reading and writing video files with PyAV."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from fractions import Fraction
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import BinaryIO, NamedTuple

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter

from common.errors import UserError, reason
from common.file_checks import FRAME_LIMIT, check_file_type
from common.files import raise_if_fatal, raise_if_unreadable

_EXACT_CONVERSION = (
    Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
)
_SIZE_LIMIT = {"max_pixels": str(FRAME_LIMIT.most)}

KeyFrame = Sequence[int]
"""A key frame's number and its timestamp."""

NumberedFrame = tuple[int, av.VideoFrame | UserError]
"""A frame's number, and the frame or the error that takes its place."""

# Each frame of x264's look-ahead, which is 30 by default, takes 15 MB at 1080p.
_X264 = "libx264", {"preset": "fast", "rc-lookahead": "8"}
_VP9 = "libvpx-vp9", {"b": "0", "cpu-used": "4"}
ENCODERS = {".mp4": _X264, ".mov": _X264, ".mkv": _X264, ".webm": _VP9}

# The YUV conversion matrix for each value of a stream's colour tag (ITU-T H.273).
_MATRICES = {1: Colorspace.ITU709, 4: Colorspace.FCC, 7: Colorspace.SMPTE240M, 9: Colorspace.BT2020}
UNTAGGED = 2  # the tag's value for an unspecified matrix
_HDR_TRANSFERS = {16: "PQ", 18: "HLG"}


def ffmpeg_address(file: Path | BinaryIO) -> str | BinaryIO:
    """Make a path absolute, since FFmpeg takes the `12:` of `12:30.mp4` for a protocol."""
    return str(file.absolute()) if isinstance(file, Path) else file


def quarter_turns(frame: av.VideoFrame) -> int:
    """Number of counter-clockwise quarter turns (as in `np.rot90`) that set a frame upright."""
    return round(frame.rotation / 90)


def _is_mirrored(frame: av.VideoFrame) -> bool:
    """Whether the display matrix flips the frame vertically before rotating it."""
    tag = frame.side_data.get("DISPLAYMATRIX")
    if tag is None:
        return False
    matrix = np.frombuffer(bytes(tag), np.int32).reshape(3, 3)
    return bool(np.linalg.det(matrix[:2, :2]) < 0)


class VideoFile:
    """An open video file. Frames are counted by decoding, never from the header or frame rate."""

    def __init__(self, file: Path | BinaryIO, name: str | None = None) -> None:
        self.name = name or str(file)
        self._file, self._is_disk_checked = file, False
        self._converter = VideoReformatter()  # reused, as a new one per frame is 6 times slower
        if isinstance(file, Path):
            check_file_type(file)  # otherwise FFmpeg might find a stream inside an archive
        try:
            # The size limit keeps FFmpeg from decoding a huge frame while it probes the stream.
            self.container = av.open(
                ffmpeg_address(file), "r", options=_SIZE_LIMIT, metadata_errors="ignore"
            )
        except (av.FFmpegError, OSError) as error:
            self._raise_if_disk_fails()
            raise UserError(f"{self.name} cannot be read as a video: {reason(error)}.") from error
        stream = self.container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            self.container.close()
            raise UserError(f"{self.name} has no video stream that can be decoded.")
        pixels = stream.codec_context.width * stream.codec_context.height
        if pixels > FRAME_LIMIT.most:
            self.container.close()
            FRAME_LIMIT.check(pixels, self.name)
        stream.codec_context.options = dict(_SIZE_LIMIT)
        self.stream = stream
        self._mirrored: bool | None = None
        self._convertible: set[tuple[str, int, int, int]] = set()
        # With several threads, the frame at which a damaged file fails would not be deterministic.
        stream.codec_context.thread_count = 1

    def close(self) -> None:
        """Release the file and the decoder."""
        self.container.close()

    def frames(self) -> Iterator[av.VideoFrame | UserError]:
        """Yield the frames in display order, with one error in place of each damaged stretch.

        A damaged stretch lasts until the next key frame, since the frames before that are predicted
        from the damaged one.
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
                    yield self._damage_error(count, error)
                for frame in decoded:
                    problem = self._colour_problem(frame)
                    if problem:
                        yield problem
                        return
                    yield frame
                count += len(decoded)
        except (av.FFmpegError, OSError) as error:
            yield self._damage_error(count, error)
        else:
            if not (count or damaged):
                yield UserError(f"{self.name} has no frames that decode.")

    def frames_from(self, keys: Sequence[KeyFrame]) -> Iterator[NumberedFrame]:
        """Seek to the last of `keys`, or to an earlier one, and yield numbered frames from there.

        Seeks often land late, and the frames that precede a key frame may be wrong after a seek. So
        counting starts only at a key frame whose timestamp is in `keys`. If no seek finds one,
        nothing is yielded.
        """
        number_at = {timestamp: number for number, timestamp in keys}
        for _, timestamp in reversed(keys[-3:]):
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
        """Convert a frame to upright uint8 RGB, (height, width, 3), following its colour tags.

        FFmpeg's default fast conversion is about one level too dark. Use `exact` for frames that
        will be re-encoded.
        """
        interpolation = _EXACT_CONVERSION if exact else None
        rgb = self._converter.reformat(
            frame, format="rgb24", interpolation=interpolation, threads=1
        )
        if self._mirrored is None:  # slow to look up, and the same for the whole stream
            self._mirrored = _is_mirrored(frame)
        pixels = rgb.to_ndarray()
        if self._mirrored:
            pixels = pixels[::-1]
        return np.rot90(pixels, quarter_turns(frame))

    def caveats(self) -> list[str]:
        """What the first frame declares that `pixels` does not honour, each after "it is"."""
        frame = next((x for x in self.frames() if isinstance(x, av.VideoFrame)), None)
        if frame is None:
            return []
        found = []
        if frame.interlaced_frame:
            found.append(
                "interlaced, and its two fields are read as one frame. To remove the combs, "
                "deinterlace it first, as with `ffmpeg -vf bwdif`"
            )
        if frame.color_trc in _HDR_TRANSFERS:
            found.append(
                f"HDR ({_HDR_TRANSFERS[frame.color_trc]}), and is read as 8 bits without tone "
                "mapping, so it looks pale to a model. Convert it to SDR first"
            )
        has_alpha = frame.format.has_palette or any(x.is_alpha for x in frame.format.components)
        if has_alpha and frame.to_ndarray(format="rgba")[..., 3].min() < 255:
            found.append("partly transparent, and its alpha channel is dropped")
        return found

    def _colour_problem(self, frame: av.VideoFrame) -> UserError | None:
        """An error if FFmpeg cannot convert a frame to RGB. Each set of tags is tried once."""
        tags = frame.format.name, frame.colorspace, frame.color_primaries, frame.color_trc
        if tags not in self._convertible:
            try:
                self.pixels(frame)
            except (av.FFmpegError, OSError, ValueError):
                return UserError(
                    f"{self.name} cannot be converted to RGB from its colour matrix ({tags[1]} in "
                    f"ITU-T H.273, with primaries {tags[2]} and transfer {tags[3]}). Convert it to "
                    "BT.709 first, as with FFmpeg's zscale filter."
                )
            self._convertible.add(tags)
        return None

    def _raise_if_disk_fails(self) -> None:
        """Tell a failing disk from a damaged file, by reading it once more."""
        if isinstance(self._file, Path) and not self._is_disk_checked:
            self._is_disk_checked = True
            raise_if_unreadable(self._file)

    def _damage_error(self, count: int, error: Exception) -> UserError:
        raise_if_fatal(error)
        self._raise_if_disk_fails()
        what = f"breaks off after {count} frames" if count else "is damaged at its start"
        return UserError(f"{self.name} {what}: {reason(error)}.")


def read_video(file: Path | BinaryIO, name: str | None = None) -> Iterator[np.ndarray | UserError]:
    """Yield a video's frames as upright uint8 RGB, with an error for each damaged stretch."""
    with closing(VideoFile(file, name)) as video:
        for frame in video.frames():
            yield frame if isinstance(frame, UserError) else video.pixels(frame)


class ColourTags(NamedTuple):
    """A stream's colour tags, by their numbers in ITU-T H.273. The default is BT.709."""

    matrix: int = 1
    primaries: int = 1
    transfer: int = 1


class VideoWriter:
    """Encodes RGB frames of one size as 8-bit 4:2:0 video, which common players can open."""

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
        stream.height, stream.width = (side + side % 2 for side in size)  # 4:2:0 needs even sides
        stream.pix_fmt = "yuv420p"
        stream.time_base = codec.time_base = self._time_base = time_base
        codec.colorspace, codec.color_primaries, codec.color_trc = colours
        codec.color_range = ColorRange.MPEG
        self._matrix = _MATRICES.get(colours.matrix, Colorspace.ITU601)
        self._converter = VideoReformatter()
        self._durations: dict[int | None, int] = {}

    def write(self, pixels: np.ndarray, timestamp: int, duration: int = 1) -> None:
        """Encode a frame, with times in units of the time base. Odd sides are edge-padded."""
        frame = self._converter.reformat(
            _even_sided(pixels),
            format="yuv420p",
            dst_colorspace=self._matrix,
            dst_color_range=ColorRange.MPEG,
        )
        frame.pts, frame.time_base = timestamp, self._time_base
        self._durations[timestamp] = duration
        self._mux(self.stream.encode(frame))

    def finish(self) -> None:
        """Flush the frames that the encoder still holds."""
        self._mux(self.stream.encode())

    def close(self) -> None:
        """Close the file. It is complete only if `finish` was called first."""
        self.container.close()

    def _mux(self, packets: list[av.Packet]) -> None:
        for packet in packets:
            # Without explicit durations, the last frame would have zero length.
            packet.duration = self._durations.pop(packet.pts, 0)
            self.container.mux(packet)


def write_video(
    path: Path,
    frames: Iterable[np.ndarray],
    fps: int,
    crf: int = 14,
    numbers: Iterable[int] | None = None,
) -> None:
    """Write frames at a constant frame rate. `numbers` gives their positions if there are gaps."""
    frames, rate = iter(frames), Fraction(fps)
    first = next(frames)
    size = (first.shape[0], first.shape[1])
    with closing(VideoWriter(path, size, rate, 1 / rate, ColourTags(), crf)) as writer:
        for pixels, number in zip(chain([first], frames), numbers or count(), strict=False):
            writer.write(pixels, number)
        writer.finish()


def round_trip(frames: Iterable[np.ndarray], crf: int) -> Iterator[np.ndarray]:
    """Yield RGB frames as they decode after compression by x264, at FFmpeg's default settings."""
    frames = iter(frames)
    first = next(frames)
    height, width = first.shape[:2]
    encoder, decoder = av.CodecContext.create("libx264", "w"), av.CodecContext.create("h264", "r")
    assert isinstance(encoder, av.VideoCodecContext) and isinstance(decoder, av.VideoCodecContext)
    encoder.height, encoder.width = height + height % 2, width + width % 2
    encoder.pix_fmt, encoder.time_base, encoder.framerate = "yuv420p", Fraction(1, 25), Fraction(25)
    # The result must not depend on the number of cores, or on the processor.
    encoder.thread_count = decoder.thread_count = 1
    encoder.options = {"crf": str(crf), "x264-params": "cpu-independent=1"}
    to_yuv, to_rgb = (
        partial(VideoReformatter().reformat, format=x, interpolation=_EXACT_CONVERSION, threads=1)
        for x in ("yuv420p", "rgb24")
    )

    def packets() -> Iterator[av.Packet | None]:
        for number, pixels in enumerate(chain([first], frames)):
            frame = to_yuv(_even_sided(pixels))
            frame.pts = number
            yield from encoder.encode(frame)
        yield from [*encoder.encode(None), None]  # None flushes a codec

    for packet in packets():
        for frame in decoder.decode(packet):
            yield to_rgb(frame).to_ndarray()[:height, :width]


def _even_sided(pixels: np.ndarray) -> av.VideoFrame:
    """Make a frame of RGB pixels. An odd side is edge-padded, since 4:2:0 needs even ones."""
    odd = [side % 2 for side in pixels.shape[:2]]
    if any(odd):
        pixels = np.pad(pixels, [(0, odd[0]), (0, odd[1]), (0, 0)], mode="edge")
    return av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
