"""Predict the future frames of video clips with a trained VRNN."""

from collections import deque
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tyro.conf import Positional

from common.errors import UserError
from common.files import atomic_write
from common.flags import NonNegativeFloat, NonNegativeInt, PositiveInt
from common.logging import counted, log
from common.panels import rollout_animation, to_pixels
from common.sampling import Noise
from data.images import crop_and_resize, write_frames
from data.video.discover import single_source
from inference import (
    DeviceOptions,
    Input,
    InputProblems,
    as_frames,
    as_model,
    as_options,
    check_paths,
    evaluating,
    from_pixels,
    on_chosen_device,
)
from inference.animation import ANIMATIONS, write_animation
from models.vae.vrnn import VRNN, VRNNConfig


@dataclass
class Options(DeviceOptions):
    """Predict the future frames of video clips with a VRNN."""

    inputs: Positional[tuple[Path, ...]]
    """Input clips: videos, folders of numbered frames, or array files that each hold one clip."""
    out: Path
    """Output .gif, .mp4, .mov or .mkv file, with one row per clip.
    A path without a suffix creates a new folder of PNGs."""
    horizon: PositiveInt = 10
    """Number of future frames to predict."""
    samples: PositiveInt = 3
    """Number of futures to sample for each clip."""
    start: NonNegativeInt | None = None
    """Index, from 0, of the first context frame. The ground-truth future is then shown too.
    By default, the context is the end of the clip."""
    frame_stride: PositiveInt | None = None
    """Use every n-th frame of the input. By default, the stride used in training."""
    temperature: NonNegativeFloat = 1.0
    """Sampling temperature, which scales the prior's standard deviation.
    0 uses the prior's mean."""
    seed: NonNegativeInt = 0
    """Random seed for sampling the futures."""
    fps: PositiveInt = 4
    """Frame rate of the output GIF or video."""
    overwrite: bool = False
    """Overwrite --out if it is an existing file. A folder is never overwritten."""


class Continuation(NamedTuple):
    """Clips and their sampled futures, as uint8 at the model's size."""

    futures: np.ndarray
    """The predicted frames, (clips, samples, horizon, height, width, channels)."""
    context: np.ndarray
    """The frames that the model saw, (clips, time, height, width, channels)."""
    truth: np.ndarray
    """With `start`, the frames that really follow, laid out like `context`. Otherwise empty."""


def continue_clip(model: VRNN | str | Path, *clips: Input, **options: Any) -> Continuation:
    """Sample futures of one or more clips, with a VRNN or the folder or Hub name of one.

    A clip is a path, or an array (time, height, width, channels) or (time, channels, height, width)
    of uint8 or of floats in 0..1. The options are described in `Options`: `horizon`, `samples`,
    `start`, `frame_stride`, `temperature` and `seed`.
    """
    settings = as_options(Options, options)
    if not clips:
        raise UserError("give a clip after the model.")
    model = as_model(model, VRNN)
    read = [_read_clip(as_frames(clip, "the clip"), model.config, settings) for clip in clips]
    return _sample(model, read, settings)


def _sample(model: VRNN, read: list[Tensor], settings: Options) -> Continuation:
    """Sample the futures of clips that `_read_clip` has read."""
    num_context, length = model.config.context, min(map(len, read))
    frames = torch.stack([clip[:length] for clip in read])  # (clips, length, C, H, W)
    context, truth = frames[:, :num_context], frames[:, num_context:]
    with evaluating(model) as device:
        futures = model.sample(
            context.to(device),
            settings.horizon,
            samples=settings.samples,
            temperature=settings.temperature,
            noise=Noise([("predict", settings.seed, row) for row in range(len(read))], device),
            **({"progress": True} if type(model).sample is VRNN.sample else {}),
        )  # (clips, samples, horizon, C, H, W)
    return Continuation(*map(to_pixels, (futures, context, truth)))


@on_chosen_device
def predict(folder: Path, options: Options) -> None:
    """Sample futures of `options.inputs` with the model in `folder`, and write them."""
    out = options.out.expanduser().resolve()
    inputs = [path.expanduser() for path in options.inputs]
    check_paths(inputs, out, ANIMATIONS, options.overwrite)
    model, problems, clips = as_model(folder, VRNN), InputProblems(inputs), []
    for path in inputs:
        with problems.skipping(path):
            clips.append(_read_clip(path, model.config, options))
    futures, context, truth = map(from_pixels, _sample(model, clips, options))
    with atomic_write(out) as staged:
        if out.suffix:
            _write_animation(staged, context, truth, futures, options.fps)
        else:
            names = [f"{n}-{x.stem}" for n, x in enumerate(inputs, 1) if x in problems.remaining]
            _write_folders(staged, names if len(inputs) > 1 else [""], context, truth, futures)
    log.info(
        f"wrote {out}: {counted(options.samples, 'future')} of {counted(options.horizon, 'frame')}"
    )
    problems.raise_if_any()


def _read_clip(clip: Path | np.ndarray, config: VRNNConfig, options: Options) -> Tensor:
    """Read the context frames and, with `--start`, as much of the true future as the clip has."""
    stride = options.frame_stride or config.frame_stride
    span = (config.context - 1) * stride + 1
    stream = single_source(clip).frames() if isinstance(clip, Path) else iter(clip)
    if options.start is not None:
        stream = islice(stream, options.start, options.start + span + options.horizon * stride)

    # Only the last frames are kept, so that memory does not grow with the video's length.
    kept: deque[np.ndarray] = deque(maxlen=span if options.start is None else None)
    error = None
    for frame in stream:
        if isinstance(frame, UserError):
            error = frame
            if len(kept) >= span:
                log.warning(error)
            if options.start is not None:
                break
        else:
            if error:  # the context must not span a missing frame
                kept.clear()
                error = None
            kept.append(frame)
    if len(kept) < span:
        name = clip if isinstance(clip, Path) else "the clip"
        where = "" if options.start is None else f" from --start {options.start} on"
        raise error or UserError(
            f"{name} has {counted(len(kept), 'frame')}{where}, but the context needs {span}."
        )
    pixels = np.stack(
        [crop_and_resize(frame, config.size, config.channels) for frame in list(kept)[::stride]]
    )
    return from_pixels(pixels)


def _write_animation(path: Path, context: Tensor, truth: Tensor, futures: Tensor, fps: int) -> None:
    columns = {"truth": truth} if truth.shape[1] else {}
    columns |= {f"future {n + 1}": future for n, future in enumerate(futures.unbind(dim=1))}
    write_animation(path, rollout_animation(context, columns), fps)


def _write_folders(
    root: Path, names: list[str], context: Tensor, truth: Tensor, futures: Tensor
) -> None:
    for row, name in enumerate(names):
        folder = root / name
        write_frames(folder / "context", context[row])
        if truth.shape[1]:
            write_frames(folder / "truth", truth[row])
        for number, future in enumerate(futures[row], start=1):
            write_frames(folder / f"future-{number}", future)
