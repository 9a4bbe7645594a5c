"""Writes an animation as a GIF or a video."""

from pathlib import Path

import numpy as np

from common.files import checked_writer
from common.panels import ImageFrames, encode_image

ANIMATIONS = (".gif", ".mp4", ".mov", ".mkv")


def write_animation(path: Path, picture: ImageFrames, fps: int) -> None:
    """Write frames in the format given by the suffix of `path`, one of `ANIMATIONS`."""
    if path.suffix.lower() != ".gif":
        from data.video.codec import write_video

        write_video(path, map(np.asarray, picture), fps)
    elif len(picture) == 1:
        with checked_writer(path) as file:
            picture[0].save(file)
    else:
        path.write_bytes(encode_image(picture, fps)[0])
