"""Makes the files that the tests read."""

import gzip
import struct
from fractions import Fraction

import av
import numpy as np
from PIL import Image, ImageCms


def ramp(frames, size=(32, 32), start=0, step=4):
    """Flat RGB frames, each of whose value tells its number."""
    values = start + step * np.arange(frames)
    return np.broadcast_to(values[:, None, None, None], (frames, *size, 3)).astype(np.uint8)


def drifting(frames, size=(32, 32), seed=0):
    """A smooth colourful texture that moves a pixel a frame."""
    coarse = np.random.default_rng(seed).integers(256, size=(4, 4 + frames // 8, 3), dtype=np.uint8)
    wide = np.asarray(Image.fromarray(coarse).resize((size[1] + frames, size[0]), Image.BICUBIC))
    return np.stack([wide[:, t : t + size[1]] for t in range(frames)])


def tinted(frames, size=(32, 48)):
    """`drifting` in one tint, so that halving the chroma loses nothing."""
    return drifting(frames, size)[..., :1] // 2 + np.array([100, 20, 60], np.uint8)


def save_video(
    path,
    frames,
    codec="libx264",
    pix_fmt="yuv420p",
    rotation=0,
    mirrored=False,
    codec_options=None,
    times=None,  # in 25ths of a second
    full_709=False,
    sound=None,  # a codec
    language="und",
    **container_options,
):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=container_options) as container:
        stream = container.add_stream(codec, 25, options={"crf": "10", **(codec_options or {})})
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = pix_fmt
        if codec == "mpeg4":  # it has no crf
            stream.codec_context.qmax = 3
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        if full_709:
            stream.codec_context.colorspace, stream.codec_context.color_range = 1, 2
        if sound:
            track = container.add_stream(sound, 48_000, layout="mono")
            track.metadata["language"] = language
            tone = np.sin(np.arange(48_000 * len(frames) // 25, dtype=np.float32) / 20)[None] / 2
            samples = av.AudioFrame.from_ndarray(tone, format="flt", layout="mono")
            samples.sample_rate, samples.pts = 48_000, 0
            container.mux([*track.encode(samples), *track.encode()])
        for time, pixels in zip(times or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            if full_709:
                frame = frame.reformat(
                    format=pix_fmt, dst_colorspace="ITU709", dst_color_range="JPEG"
                )
            frame.pts, frame.time_base = time, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def swapped_profile():
    """An ICC profile whose red and blue primaries are exchanged."""
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return srgb.replace(b"rXYZ", b"####").replace(b"bXYZ", b"rXYZ").replace(b"####", b"bXYZ")


def spoil_packet(path, number):
    """Give a packet of an MP4 file a length that cannot be."""
    with av.open(str(path)) as container:
        position = list(container.demux(video=0))[number].pos
    content = bytearray(path.read_bytes())
    content[position : position + 4] = b"\xff" * 4
    path.write_bytes(content)
    return path


def save_frames(folder, frames, pattern="{}.png", first=0):
    folder.mkdir(parents=True, exist_ok=True)
    for number, pixels in enumerate(frames, start=first):
        Image.fromarray(pixels).save(folder / pattern.format(number))
    return folder


def save_idx(path, images):
    content = struct.pack(">4I", 2051, *images.shape) + images.tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path
