"""Reading and writing video files with PyAV."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import BinaryIO

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace

from common.errors import UserError, reason


def read_video(file: Path | BinaryIO, name: str | None = None) -> Iterator[np.ndarray]:
    """Every frame in the order shown, as upright 8-bit RGB of shape (height, width, 3).

    Frames are counted by decoding them, never from the header or the frame rate, and colours
    follow the stream's tags. A file that breaks off yields what decodes, then raises.
    """
    name = name or str(file)
    count = 0
    try:
        with av.open(_address(file), "r", metadata_errors="ignore") as container:
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream):
                raise UserError(f"{name} has no video stream.")
            for frame in container.decode(stream):
                # The tag counts degrees counter-clockwise, as rot90 does.
                yield np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
                count += 1
    except (av.FFmpegError, OSError) as error:
        trouble = f"breaks off after {count} frames" if count else "cannot be read as a video"
        raise UserError(f"{name} {trouble}: {reason(error)}.") from error
    if not count:
        raise UserError(f"{name} has no frames that decode.")


def write_video(path: Path, frames: Iterable[np.ndarray], fps: float) -> None:
    """Write RGB frames of one size as H.264 that common players open, tagged BT.709."""
    with av.open(_address(path), "w") as container:
        rate = Fraction(fps).limit_denominator(1001)
        stream = container.add_stream("libx264", rate, options={"crf": "14"})
        stream.pix_fmt = "yuv420p"
        codec = stream.codec_context
        codec.colorspace, codec.color_range = Colorspace.ITU709, ColorRange.MPEG
        for index, pixels in enumerate(frames):
            height, width = pixels.shape[:2]
            even = np.pad(pixels, [(0, height % 2), (0, width % 2), (0, 0)], mode="edge")
            if index == 0:
                stream.height, stream.width = even.shape[:2]
            frame = av.VideoFrame.from_ndarray(even, format="rgb24").reformat(
                format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def _address(file: Path | BinaryIO) -> str | BinaryIO:
    # FFmpeg would take the start of a relative name such as `12:30.mp4` for a protocol.
    return str(file.absolute()) if isinstance(file, Path) else file
