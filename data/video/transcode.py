"""Rewrites a video with new frames, keeping its timing, colour tags and audio."""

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
from common.files import is_disk_full, write_error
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
"""A function that yields one RGB frame for each input frame, in order. It may read ahead."""

# For each container, the audio codecs that it accepts and that players expect, which are copied
# as they are. Any other codec is re-encoded with the first one.
_AUDIO_CODECS = {
    ".mp4": ("aac", "mp3", "ac3", "eac3", "alac", "opus"),
    ".mov": ("aac", "mp3", "ac3", "alac", "pcm_s16le", "pcm_s24le"),
    ".mkv": ("aac", "mp3", "ac3", "eac3", "dts", "flac", "opus", "vorbis", "pcm_s16le"),
    ".webm": ("libopus", "opus", "vorbis"),
}
_TRACK_TAGS = ("language", "title", "handler_name")
_BT601 = 6  # its colour tag in ITU-T H.273
_MAX_SD_HEIGHT = 576  # of standard-definition video


def _output_colour_tags(frame: av.VideoFrame) -> ColourTags:
    """Copy the input's colour tags, and fill in a missing matrix where needed.

    Players guess a missing matrix from the frame size, which is about to change.
    """
    matrix = int(frame.colorspace)
    if frame.format.is_rgb or frame.format.has_palette:
        matrix = ColourTags().matrix
    elif matrix == UNTAGGED and min(frame.height, frame.width) <= _MAX_SD_HEIGHT:
        matrix = _BT601
    return ColourTags(matrix, int(frame.color_primaries), int(frame.color_trc))


class _AudioCopier:
    """Copies every audio track with its language, re-encoding those that `out` cannot hold."""

    def __init__(
        self, source: InputContainer, out: OutputContainer, codecs: tuple[str, ...]
    ) -> None:
        self._out = out
        self._tracks: dict[int, av.AudioStream] = {}
        self._reencoded: set[int] = set()
        for track in source.streams.audio:
            if track.codec_context is None:
                log.warning(f"{source.name}: skipped an audio track with an unknown codec")
                continue
            # MP4 does not accept MP3 below 16 kHz.
            if track.codec_context.codec.canonical_name in codecs and track.sample_rate >= 16_000:
                copy = out.add_stream_from_template(track)
            else:
                layout = "mono" if track.channels == 1 else "stereo"
                reencoded = out.add_stream(codecs[0], 48_000, layout=layout)
                assert isinstance(reencoded, av.AudioStream)
                copy = reencoded
                self._reencoded.add(track.index)
            copy.metadata.update({k: v for k, v in track.metadata.items() if k in _TRACK_TAGS})
            copy.disposition = track.disposition
            self._tracks[track.index] = copy
        self._packets = self._read(source)

    def copy_until(self, seconds: Fraction | float) -> None:
        """Copy packets up to and including the first one that starts at or after `seconds`."""
        for packet in self._packets:
            reached = (packet.dts or 0) * (packet.time_base or 0) >= seconds
            track = self._tracks[packet.stream.index]
            if packet.stream.index in self._reencoded:
                for frame in self._decode(packet):
                    self._out.mux(track.encode(frame))
            elif packet.size:
                packet.stream = track
                self._out.mux(packet)
            if reached:
                return

    def finish(self) -> None:
        """Copy the remaining packets and flush the encoders."""
        self.copy_until(float("inf"))
        for index in self._reencoded:
            self._out.mux(self._tracks[index].encode())

    def _read(self, source: InputContainer) -> Iterator[av.Packet]:
        """Yield the audio packets, with timestamps that increase within each track."""
        offsets = dict.fromkeys(self._tracks, 0)
        last: dict[int, tuple[int, int]] = {}  # start and end of each track's latest packet
        try:
            for packet in source.demux(*self._tracks) if self._tracks else ():
                track = packet.stream.index
                if packet.dts is not None:
                    # If timestamps restart, as in concatenated recordings, shift them to continue.
                    if track in last and packet.dts + offsets[track] <= last[track][0]:
                        offsets[track] = last[track][1] - packet.dts
                    packet.pts = packet.dts = start = packet.dts + offsets[track]
                    last[track] = start, start + (packet.duration or 1)
                yield packet
        except av.FFmpegError as error:
            log.warning(f"the audio of {source.name} breaks off: {reason(error)}")

    @staticmethod
    def _decode(packet: av.Packet) -> list[av.AudioFrame]:
        try:
            return [frame for frame in packet.decode() if isinstance(frame, av.AudioFrame)]
        except av.FFmpegError:  # a damaged packet costs a moment of audio, not the whole video
            return []


def rewrite_video(source: Path, out: Path, change: FrameFilter, crf: int) -> None:
    """Stream the upright frames of `source` through `change`, and encode the result to `out`.

    If `source` is damaged, the frames that decode are used.
    """
    with ExitStack() as stack:
        video = stack.enter_context(closing(VideoFile(source)))
        frames = skip_damaged(video.frames())
        first = next(frames)
        rate = video.stream.guessed_rate or video.stream.average_rate or Fraction(25)
        time_base = video.stream.time_base or 1 / rate
        # (timestamp, duration) of each frame that has been read but not yet written.
        times: deque[tuple[int, int]] = deque()

        def input_frames() -> Iterator[np.ndarray]:
            default_duration = max(1, round(1 / (rate * time_base)))
            timestamp = None
            # AVI stores no presentation times, and FFmpeg's guesses are out of order if there are
            # B-frames. The decoding times are in order, and have the gaps of dropped frames.
            by_decoding_time = (
                video.container.format.name == "avi" and video.stream.codec_context.has_b_frames
            )
            for frame in chain([first], frames):
                time = frame.pts
                if by_decoding_time:
                    time = None if frame.dts is None else frame.dts - (first.dts or 0)
                # If a timestamp is missing or goes backwards, continue from the previous one.
                if timestamp is None or (time is not None and time > timestamp):
                    timestamp = time or 0
                else:
                    timestamp += default_duration
                times.append((timestamp, frame.duration or default_duration))
                yield video.pixels(frame, exact=True)

        output_frames = change(input_frames())
        first_output = next(output_frames)
        try:
            size = (first_output.shape[0], first_output.shape[1])
            writer = VideoWriter(out, size, rate, time_base, _output_colour_tags(first), crf)
            stack.enter_context(closing(writer))
            aspect = video.stream.sample_aspect_ratio
            if aspect:
                rotated = quarter_turns(first) % 2
                writer.stream.codec_context.sample_aspect_ratio = 1 / aspect if rotated else aspect
            # Open the file again, so that the audio keeps pace with the writer, not the reader.
            audio_source = stack.enter_context(
                av.open(ffmpeg_address(source), "r", metadata_errors="ignore")
            )
            audio = _AudioCopier(audio_source, writer.container, _AUDIO_CODECS[out.suffix.lower()])
            for pixels in chain([first_output], output_frames):
                timestamp, duration = times.popleft()
                writer.write(pixels, timestamp, duration)
                audio.copy_until((timestamp + duration) * time_base)
            audio.finish()
            writer.finish()
        except av.FFmpegError as error:
            if is_disk_full(error):
                raise write_error(out, error) from error
            raise UserError(f"cannot write a copy of {source}: {reason(error)}.") from error
