"""Writes a picture's frames as a GIF or a video."""

from pathlib import Path

import numpy as np

from common.pictures import Picture, encode

ANIMATIONS = (".gif", ".mp4", ".mov", ".mkv")


def write_animation(path: Path, picture: Picture, fps: int) -> None:
    """In the format that the suffix names, which is one of `ANIMATIONS`."""
    if path.suffix.lower() != ".gif":
        from data.video.codec import write_video

        write_video(path, map(np.asarray, picture), fps)
    elif len(picture) == 1:
        picture[0].save(path)
    else:
        path.write_bytes(encode(picture, fps)[0])
