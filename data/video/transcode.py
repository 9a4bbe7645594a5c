"""A video with new pictures, and the old one's timing, colour tags and sound."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from fractions import Fraction
from itertools import chain
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer, OutputContainer

from common.errors import UserError, reason
from common.logging import log
from data.video.codec import (
    UNTAGGED,
    ColourTags,
    VideoFile,
    VideoWriter,
    ffmpeg_address,
    quarter_turns,
)
from data.video.sources import skip_damaged

FrameFilter = Callable[[Iterator[np.ndarray]], Iterator[np.ndarray]]
"""Gives an RGB frame for each that it takes, in order. It may read ahead."""

# Sound that a container takes as it is, and that players expect there. The first is the fallback.
_SOUND = {
    ".mp4": ("aac", "mp3", "ac3", "eac3", "alac", "opus"),
    ".mov": ("aac", "mp3", "ac3", "alac", "pcm_s16le", "pcm_s24le"),
    ".mkv": ("aac", "mp3", "ac3", "eac3", "dts", "flac", "opus", "vorbis", "pcm_s16le"),
    ".webm": ("libopus", "opus", "vorbis"),
}
_BT601 = 6
_TALLEST_SD = 576


def rewrite_video(source: Path, out: Path, change: FrameFilter, crf: int) -> None:
    """Stream the upright frames of `source` through `change`. Of a damaged file, what decodes."""
    with ExitStack() as stack:
        video = stack.enter_context(closing(VideoFile(source)))
        frames = skip_damaged(video.frames())
        first = next(frames)
        rate = video.stream.guessed_rate or video.stream.average_rate or Fraction(25)
        time_base = video.stream.time_base or 1 / rate
        times: deque[tuple[int, int]] = deque()

        def pictures() -> Iterator[np.ndarray]:
            usual, latest = max(1, round(1 / (rate * time_base))), None
            # AVI stores no times, and FFmpeg's guesses are out of order where there are B-frames.
            timed = (
                video.container.format.name != "avi" or not video.stream.codec_context.has_b_frames
            )
            for frame in chain([first], frames):
                # A timestamp that is missing, or runs backwards, follows on from the last.
                if latest is None or (timed and frame.pts is not None and frame.pts > latest):
                    latest = frame.pts or 0
                else:
                    latest += usual
                times.append((latest, frame.duration or usual))
                yield video.pixels(frame, exact=True)

        changed = change(pictures())
        opening = next(changed)
        try:
            size = (opening.shape[0], opening.shape[1])
            writer = VideoWriter(out, size, rate, time_base, _colours(first), crf)
            stack.enter_context(closing(writer))
            if aspect := video.stream.sample_aspect_ratio:
                turned = quarter_turns(first) % 2
                writer.stream.codec_context.sample_aspect_ratio = 1 / aspect if turned else aspect
            # Opened again, so that the sound keeps pace with the writing, not the reading.
            again = stack.enter_context(
                av.open(ffmpeg_address(source), "r", metadata_errors="ignore")
            )
            sound = _Sound(again, writer.container, _SOUND[out.suffix.lower()])
            for pixels in chain([opening], changed):
                timestamp, duration = times.popleft()
                writer.write(pixels, timestamp, duration)
                sound.copy_until((timestamp + duration) * time_base)
            sound.finish()
            writer.finish()
        except av.FFmpegError as error:
            raise UserError(f"cannot write a copy of {source}: {reason(error)}.") from error


def _colours(frame: av.VideoFrame) -> ColourTags:
    """The input's tags. Players guess a missing matrix from the size, which is about to change."""
    matrix = int(frame.colorspace)
    if frame.format.is_rgb or frame.format.has_palette:
        matrix = ColourTags().matrix
    elif matrix == UNTAGGED and min(frame.height, frame.width) <= _TALLEST_SD:
        matrix = _BT601
    return ColourTags(matrix, int(frame.color_primaries), int(frame.color_trc))


class _Sound:
    """Copies every sound track, and encodes anew those that the container cannot hold."""

    def __init__(
        self, source: InputContainer, out: OutputContainer, codecs: tuple[str, ...]
    ) -> None:
        self._out = out
        self._tracks: dict[int, av.AudioStream] = {}
        self._recoded: set[int] = set()
        for track in source.streams.audio:
            if track.codec_context is None:
                log.warning(f"{source.name}: left out a sound track of an unknown codec")
                continue
            # MP4 takes no MP3 below 16 kHz.
            if track.codec_context.codec.canonical_name in codecs and track.sample_rate >= 16_000:
                self._tracks[track.index] = out.add_stream_from_template(track)
                continue
            layout = "mono" if track.channels == 1 else "stereo"
            recoded = out.add_stream(codecs[0], 48_000, layout=layout)
            assert isinstance(recoded, av.AudioStream)
            self._tracks[track.index] = recoded
            self._recoded.add(track.index)
        self._packets = self._read(source)

    def copy_until(self, seconds: Fraction | float) -> None:
        for packet in self._packets:
            reached = (packet.dts or 0) * (packet.time_base or 0) >= seconds
            track = self._tracks[packet.stream.index]
            if packet.stream.index in self._recoded:
                for frame in self._decode(packet):
                    self._out.mux(track.encode(frame))
            elif packet.size:
                packet.stream = track
                self._out.mux(packet)
            if reached:
                return

    def finish(self) -> None:
        self.copy_until(float("inf"))
        for index in self._recoded:
            self._out.mux(self._tracks[index].encode())

    def _read(self, source: InputContainer) -> Iterator[av.Packet]:
        offsets = dict.fromkeys(self._tracks, 0)
        last: dict[int, tuple[int, int]] = {}  # each track's latest start and end
        try:
            for packet in source.demux(*self._tracks) if self._tracks else ():
                track = packet.stream.index
                if packet.dts is not None:
                    # Where time starts again, as in joined recordings, the sound follows on.
                    if track in last and packet.dts + offsets[track] <= last[track][0]:
                        offsets[track] = last[track][1] - packet.dts
                    packet.pts = packet.dts = start = packet.dts + offsets[track]
                    last[track] = start, start + (packet.duration or 1)
                yield packet
        except av.FFmpegError as error:
            log.warning(f"the sound of {source.name} breaks off: {reason(error)}")

    @staticmethod
    def _decode(packet: av.Packet) -> list[av.AudioFrame]:
        try:
            return [frame for frame in packet.decode() if isinstance(frame, av.AudioFrame)]
        except av.FFmpegError:  # a damaged packet costs a moment of sound, not the whole video
            return []
