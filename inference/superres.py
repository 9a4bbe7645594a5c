"""Enlarge a user's videos, frame folders and pictures with a trained VSRNet."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from tyro.conf import Positional

from common.errors import UserError
from common.files import atomic_write
from common.flags import NonNegativeInt, PositiveInt
from common.logging import log, progress_bar
from common.panels import to_image, to_pixels
from data.images import IMAGE_SUFFIXES, read_image
from data.video.discover import single_source
from data.video.sources import Frames, skip_damaged
from inference.outputs import best_device, check_paths
from models.superres.vsrnet import VSRNet

_VIDEO_OUTPUTS = (".mp4", ".mov", ".mkv", ".webm")
_PICTURE_OUTPUTS = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff")

Filter = Callable[[Iterator[np.ndarray]], Iterator[np.ndarray]]


@dataclass
class Options:
    """Enlarge 4 times with a VSRNet."""

    inputs: Positional[tuple[Path, ...]]
    """Videos, folders of numbered frames, or single pictures."""
    out: Path
    """A video (.mp4, .mov, .mkv, .webm), a picture, or a new folder: for the frames as PNGs, or
    for the results of several inputs."""
    tile: PositiveInt = 256
    """Input pixels a side that are enlarged at once. Smaller takes less memory."""
    crf: NonNegativeInt = 16
    """Quality of a video: lower is better and larger."""
    fps: PositiveInt = 25
    """Frames a second, for a video that is made from pictures."""
    overwrite: bool = False
    """Replace the file at --out. A folder is never replaced."""


def predict(folder: Path, options: Options) -> None:
    """Write `options.inputs`, enlarged by the model in `folder`."""
    out, inputs = options.out.expanduser().resolve(), [path.expanduser() for path in options.inputs]
    check_paths(inputs, out, _VIDEO_OUTPUTS + _PICTURE_OUTPUTS, options.overwrite)
    if options.crf > 51:
        raise UserError(f"--crf is {options.crf}, but goes up to 51.")
    names = [_result_name(path) for path in inputs]
    if len(inputs) > 1 and (out.suffix or len(set(names)) < len(names)):
        raise UserError("several inputs need different names, and a folder as --out.")
    model = VSRNet.from_pretrained(folder).to(best_device())

    with atomic_write(out) as staged:
        for path, name in zip(inputs, names, strict=True):
            target = staged if len(inputs) == 1 else staged / name
            target.parent.mkdir(exist_ok=True)
            _convert(path, target, partial(_enlarged, model, options.tile, path), options)
    log.info(f"wrote {out}")


def _result_name(path: Path) -> str:
    if path.is_dir():
        return path.resolve().name.replace(".", "-")
    return path.stem + (".png" if path.suffix.lower() in IMAGE_SUFFIXES else ".mp4")


def _convert(path: Path, out: Path, enlarge: Filter, options: Options) -> None:
    to_video = out.suffix.lower() in _VIDEO_OUTPUTS
    frames: Frames
    if path.is_file() and path.suffix.lower() in IMAGE_SUFFIXES:
        frames = iter([read_image(path)])
    elif out.suffix and not to_video:
        raise UserError(f"{path} is not a single picture: --out should be a video or a folder.")
    else:
        source = single_source(path)
        if to_video and isinstance(source.content(), Path):
            from data.video.transcode import rewrite_video

            rewrite_video(path, out, enlarge, options.crf)
            return
        frames = source.frames()

    numbers: deque[int] = deque()  # in the input, where an unreadable frame leaves a gap

    def numbered() -> Frames:
        for number, frame in enumerate(frames):
            if not isinstance(frame, UserError):
                numbers.append(number)
            yield frame

    large = enlarge(skip_damaged(numbered()))
    if to_video:
        from data.video.codec import write_video

        write_video(out, large, options.fps, options.crf, iter(numbers.popleft, None))
    elif out.suffix:
        to_image(next(large)).save(out, quality=95)
    else:
        out.mkdir()
        for pixels in large:
            to_image(pixels).save(out / f"{numbers.popleft():06d}.png")


def _enlarged(
    model: VSRNet, tile: int, path: Path, frames: Iterator[np.ndarray]
) -> Iterator[np.ndarray]:
    """A frame out for each frame in. At the ends of the clip, the outer frame is repeated."""
    length, device = model.config.frames, next(model.parameters()).device
    window: deque[np.ndarray] = deque(maxlen=length)

    def padded() -> Iterator[np.ndarray]:
        first = last = next(frames)
        yield from [first] * (length // 2)
        for number, last in enumerate(
            progress_bar(chain([first], frames), "enlarging", _guess(path))
        ):
            if last.shape[:2] != first.shape[:2]:
                raise UserError(f"{path} changes its size at frame {number}. Cut it there.")
            yield last
        yield from [last] * (length // 2)

    for frame in padded():
        window.append(np.broadcast_to(frame, (*frame.shape[:2], 3)))
        if len(window) == length:
            small = torch.from_numpy(np.stack(window)).to(device).permute(0, 3, 1, 2) / 255
            yield to_pixels(model.upscale(small[None], tile)[0])


def _guess(path: Path) -> int | None:
    """About how many frames there are, for the progress bar alone."""
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return 1
    content = single_source(path).content()
    if isinstance(content, list):
        return len(content)
    from data.video.codec import VideoFile

    with closing(VideoFile(content)) as video:
        seconds = (video.container.duration or 0) / 1e6
        return video.stream.frames or round(seconds * (video.stream.guessed_rate or 0)) or None
