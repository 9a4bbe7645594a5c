"""Writing video files with PyAV."""

from collections.abc import Iterable
from contextlib import closing
from fractions import Fraction
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from data.video import address

_X264, _VP9 = ("libx264", {"preset": "fast"}), ("libvpx-vp9", {"b": "0", "cpu-used": "4"})
ENCODERS = {".mp4": _X264, ".mov": _X264, ".mkv": _X264, ".webm": _VP9}

# From a stream's tag (ITU-T H.273) to the matrix that converts it.
_MATRICES = {1: Colorspace.ITU709, 4: Colorspace.FCC, 7: Colorspace.SMPTE240M, 9: Colorspace.BT2020}
UNTAGGED = 2


class Colours(NamedTuple):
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
        colours: Colours,
        crf: int,
    ) -> None:
        encoder, options = ENCODERS[path.suffix.lower()]
        self.container = av.open(address(path), "w")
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
    with closing(VideoWriter(path, size, rate, 1 / rate, Colours(), crf)) as writer:
        for pixels, number in zip(chain([first], frames), numbers or count(), strict=False):
            writer.write(pixels, number)
        writer.finish()
