"""Makes the files that the tests read."""

import gzip
import struct

import av
import numpy as np
from PIL import Image


def ramp(frames, size=(32, 32), start=0, step=4):
    """Flat RGB frames, each of whose value tells its number."""
    values = start + step * np.arange(frames)
    return np.broadcast_to(values[:, None, None, None], (frames, *size, 3)).astype(np.uint8)


def drifting(frames, size=(32, 32), seed=0):
    """A smooth colourful texture that moves a pixel a frame."""
    coarse = np.random.default_rng(seed).integers(256, size=(4, 4 + frames // 8, 3), dtype=np.uint8)
    wide = np.asarray(Image.fromarray(coarse).resize((size[1] + frames, size[0]), Image.BICUBIC))
    return np.stack([wide[:, t : t + size[1]] for t in range(frames)])


def save_video(path, frames, codec="libx264", pix_fmt="yuv420p", rotation=0, **container_options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=container_options) as container:
        stream = container.add_stream(codec, 25, options={"crf": "10"})
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = pix_fmt
        if codec == "mpeg4":  # it has no crf
            stream.codec_context.qmax = 3
        if rotation:
            stream.set_display_rotation(rotation)
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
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
