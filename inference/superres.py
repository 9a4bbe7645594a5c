"""Upscale videos, folders of frames and images with a trained VSRNet."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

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
from inference import (
    DeviceOptions,
    Input,
    as_frames,
    as_model,
    as_options,
    check_paths,
    evaluating,
    on_chosen_device,
    tiles_per_batch,
)
from models.superres.resampling import SCALE
from models.superres.vsrnet import VSRNet

_VIDEO_OUTPUTS = (".mp4", ".mov", ".mkv", ".webm")
_IMAGE_OUTPUTS = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff")

Filter = Callable[[Iterator[np.ndarray]], Iterator[np.ndarray]]


@dataclass
class Options(DeviceOptions):
    """Upscale videos or images by a factor of 4 with VSRNet."""

    inputs: Positional[tuple[Path, ...]]
    """Low-resolution inputs: videos, folders of numbered frames, or single images."""
    out: Path
    """Output video (.mp4, .mov, .mkv, .webm), image, or new folder.
    A folder receives the frames as PNGs, or one result per input if there are several."""
    tile: PositiveInt = 256
    """Side, in input pixels, of the tiles that are upscaled. Smaller uses less memory."""
    crf: NonNegativeInt = 16
    """Constant rate factor of an output video, 0 to 51. Lower is higher quality and larger."""
    fps: PositiveInt = 25
    """Frame rate of an output video made from images. A video input keeps its own timing."""
    overwrite: bool = False
    """Overwrite --out if it is an existing file. A folder is never overwritten."""
    batch_size: PositiveInt | None = None
    """Number of tiles, or of frames that are smaller than a tile, in a batch.
    By default a GPU takes as many as make 4 megapixels of output."""


def upscale_video(model: VSRNet | str | Path, video: Input, **options: Any) -> Iterator[np.ndarray]:
    """Upscale a video or an image by 4, with a VSRNet or the folder or Hub name of one.

    `video` is a path, or an array (time, height, width, channels) or (time, channels, height,
    width) of uint8 or of floats in 0..1. One image needs no time axis. The options `tile` and
    `batch_size` are described in `Options`.

    The HR frames are uint8 (height, width, 3). A batch is computed when the iterator needs it,
    so memory does not grow with the video's length.
    """
    settings = as_options(Options, options)
    model, source = as_model(model, VSRNet), as_frames(video, "the video")
    frames = skip_damaged(_read_frames(source)) if isinstance(source, Path) else iter(source)
    return _upscale_frames(model, settings, source, frames)


@on_chosen_device
def predict(folder: Path, options: Options) -> None:
    """Upscale `options.inputs` with the model in `folder`, and write the results."""
    out = options.out.expanduser().resolve()
    inputs = [path.expanduser() for path in options.inputs]
    check_paths(inputs, out, _VIDEO_OUTPUTS + _IMAGE_OUTPUTS, options.overwrite)
    if options.crf > 51:
        raise UserError(f"--crf is {options.crf}, but goes up to 51.")
    names = [_output_name(path) for path in inputs]
    if len(inputs) > 1 and (out.suffix or len(set(names)) < len(names)):
        raise UserError("several inputs need different names, and a folder as --out.")
    model = as_model(folder, VSRNet)

    with atomic_write(out) as staged:
        for path, name in zip(inputs, names, strict=True):
            target = staged if len(inputs) == 1 else staged / name
            target.parent.mkdir(exist_ok=True)
            _upscale_file(path, target, partial(_upscale_frames, model, options, path), options)
    log.info(f"wrote {out}")


def _output_name(path: Path) -> str:
    """Return the name of an input's result inside the output folder."""
    if path.is_dir():
        return path.resolve().name.replace(".", "-")
    return path.stem + (".png" if path.suffix.lower() in IMAGE_SUFFIXES else ".mp4")


def _is_image(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in IMAGE_SUFFIXES


def _read_frames(path: Path) -> Frames:
    return iter([read_image(path)]) if _is_image(path) else single_source(path).frames()


def _upscale_file(path: Path, out: Path, upscale: Filter, options: Options) -> None:
    """Upscale one input into a video, an image or a folder, according to the suffix of `out`."""
    to_video = out.suffix.lower() in _VIDEO_OUTPUTS
    if out.suffix and not _is_image(path):
        if not to_video:
            raise UserError(f"{path} is not a single image: --out should be a video or a folder.")
        if isinstance(single_source(path).content(), Path):
            # Video to video: keep the timestamps and the audio.
            from data.video.transcode import rewrite_video

            rewrite_video(path, out, upscale, options.crf)
            return

    numbers: deque[int] = deque()  # input frame indices; an unreadable frame leaves a gap

    def numbered() -> Frames:
        for number, frame in enumerate(_read_frames(path)):
            if not isinstance(frame, UserError):
                numbers.append(number)
            yield frame

    hr_frames = upscale(skip_damaged(numbered()))
    if to_video:
        from data.video.codec import write_video

        write_video(out, hr_frames, options.fps, options.crf, iter(numbers.popleft, None))
    elif out.suffix:
        to_image(next(hr_frames)).save(out, quality=95)
    else:
        out.mkdir()
        for pixels in hr_frames:
            to_image(pixels).save(out / f"{numbers.popleft():06d}.png")


def _upscale_frames(
    model: VSRNet, options: Options, source: Path | np.ndarray, frames: Iterator[np.ndarray]
) -> Iterator[np.ndarray]:
    """Yield one HR frame per LR frame. The first and last frames are repeated to fill windows."""
    length = model.config.frames
    window: deque[np.ndarray] = deque(maxlen=length)

    def padded() -> Iterator[np.ndarray]:
        first = last = next(frames)
        yield from [first] * (length // 2)
        total = _estimate_frame_count(source) if isinstance(source, Path) else len(source)
        progress = progress_bar(chain([first], frames), "upscaling", total)
        for number, last in enumerate(progress):
            if last.shape[:2] != first.shape[:2]:
                raise UserError(f"{source} changes its size at frame {number}. Cut it there.")
            yield last
        yield from [last] * (length // 2)

    def slide() -> Iterator[np.ndarray]:
        for frame in padded():
            window.append(np.broadcast_to(frame, (*frame.shape[:2], 3)))  # grey to RGB
            if len(window) == length:
                yield np.stack(window)

    windows, tile, device = slide(), options.tile, next(model.parameters()).device
    for first in windows:
        sides = first.shape[1:3]
        pixels = math.prod(SCALE * min(side, tile) for side in sides)
        batch_size = options.batch_size or tiles_per_batch(pixels, device)
        tiles_per_frame = math.prod(math.ceil(side / tile) for side in sides)
        batch = np.stack([first, *islice(windows, max(1, batch_size // tiles_per_frame) - 1)])
        with evaluating(model):  # not around the yield, where the caller's code runs
            lr = torch.from_numpy(batch).to(device).movedim(-1, 2) / 255  # (B, T, 3, h, w)
            at_once = min(batch_size, tiles_per_frame)
            hr = model.upscale(lr, tile, at_once) if at_once > 1 else model.upscale(lr, tile)
        yield from to_pixels(hr)


def _estimate_frame_count(path: Path) -> int | None:
    """Estimate the number of frames, for the progress bar only."""
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return 1
    content = single_source(path).content()
    if isinstance(content, list):
        return len(content)
    from data.video.codec import VideoFile

    with closing(VideoFile(content)) as video:
        seconds = (video.container.duration or 0) / 1e6
        return video.stream.frames or round(seconds * (video.stream.guessed_rate or 0)) or None
