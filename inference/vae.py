"""Continue a user's clips with a trained VRNN."""

from collections import deque
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tyro.conf import Positional

from common.errors import UserError
from common.files import atomic_write
from common.flags import NonNegativeFloat, NonNegativeInt, PositiveInt
from common.logging import counted, log
from common.panels import rollout_animation
from common.sampling import Noise
from data.images import crop_and_resize, write_frames
from data.video.discover import single_source
from inference.outputs import ANIMATIONS, best_device, check_paths, write_animation
from models.vae.vrnn import VRNN, VRNNConfig


@dataclass
class Options:
    """Continue clips with a VRNN."""

    inputs: Positional[tuple[Path, ...]]
    """Videos, folders of numbered frames, or arrays that hold one clip."""
    out: Path
    """A .gif, .mp4, .mov or .mkv with a row a clip; or, with no suffix, a new folder of PNGs."""
    horizon: PositiveInt = 10
    """Frames to predict."""
    samples: PositiveInt = 3
    """Futures a clip."""
    start: NonNegativeInt | None = None
    """The first context frame, from 0; the true future is then shown too.
    By default the clip is continued from its end."""
    frame_stride: PositiveInt | None = None
    """Take every n-th frame. By default as in training."""
    temperature: NonNegativeFloat = 1.0
    """Scales the prior's standard deviation; 0 follows its mean."""
    seed: NonNegativeInt = 0
    """Decides the futures."""
    fps: PositiveInt = 4
    """Frames a second in a GIF or a video."""
    overwrite: bool = False
    """Replace the file at --out. A folder is never replaced."""


def predict(folder: Path, options: Options) -> None:
    """Write futures of `options.inputs` by the model in `folder`."""
    out, inputs = options.out.expanduser().resolve(), [path.expanduser() for path in options.inputs]
    check_paths(inputs, out, ANIMATIONS, options.overwrite)
    device = best_device()
    model = VRNN.from_pretrained(folder).to(device)

    clips = [_read_clip(path, model.config, options) for path in inputs]
    given, known = model.config.context, min(map(len, clips))
    frames = torch.stack([clip[:known] for clip in clips])
    context, truth = frames[:, :given], frames[:, given:]
    futures = model.sample(
        context.to(device),
        options.horizon,
        samples=options.samples,
        temperature=options.temperature,
        noise=Noise([("predict", options.seed, row) for row in range(len(clips))], device),
    ).cpu()

    with atomic_write(out) as staged:
        if out.suffix:
            _write_animation(staged, context, truth, futures, options.fps)
        else:
            _write_folders(staged, inputs, context, truth, futures)
    log.info(
        f"wrote {out}: {counted(options.samples, 'future')} of {counted(options.horizon, 'frame')}"
    )


def _read_clip(path: Path, config: VRNNConfig, options: Options) -> Tensor:
    """The context frames and, after a `start`, as much of the true future as there is."""
    stride = options.frame_stride or config.frame_stride
    span = (config.context - 1) * stride + 1
    stream = single_source(path).frames()
    if options.start is not None:
        stream = islice(stream, options.start, options.start + span + options.horizon * stride)

    # Only the last frames are kept, so that memory does not grow with the video's length.
    kept: deque[np.ndarray] = deque(maxlen=span if options.start is None else None)
    problem = None
    for frame in stream:
        if isinstance(frame, UserError):
            problem = frame
            if len(kept) >= span:
                log.warning(problem)
            if options.start is not None:
                break
        else:
            if problem:  # the context must not span a missing frame
                kept.clear()
                problem = None
            kept.append(frame)
    if len(kept) < span:
        where = "" if options.start is None else f" from --start {options.start} on"
        raise problem or UserError(
            f"{path} has {counted(len(kept), 'frame')}{where}, and the context takes {span}."
        )
    pixels = np.stack(
        [crop_and_resize(frame, config.size, config.channels) for frame in list(kept)[::stride]]
    )
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255


def _write_animation(path: Path, context: Tensor, truth: Tensor, futures: Tensor, fps: int) -> None:
    columns = {"truth": truth} if truth.shape[1] else {}
    columns |= {f"future {n + 1}": future for n, future in enumerate(futures.unbind(dim=1))}
    write_animation(path, rollout_animation(context, columns), fps)


def _write_folders(
    root: Path, inputs: list[Path], context: Tensor, truth: Tensor, futures: Tensor
) -> None:
    for row, path in enumerate(inputs):
        folder = root if len(inputs) == 1 else root / f"{row + 1}-{path.stem}"
        write_frames(folder / "context", context[row])
        if truth.shape[1]:
            write_frames(folder / "truth", truth[row])
        for number, future in enumerate(futures[row], start=1):
            write_frames(folder / f"future-{number}", future)
