"""Render novel views of a scene with a trained GQN or JUMP."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tyro.conf import Positional

from common.errors import UserError
from common.files import atomic_write
from common.flags import NonNegativeFloat, PositiveInt
from common.logging import counted, log
from common.panels import panel
from common.sampling import Noise
from common.viewpoints import Views
from data.images import write_frames
from data.scenes.base import LazyImages, PosedScene
from data.scenes.sampling import ViewFormat
from data.scenes.video import frame_times
from data.video.discover import single_source
from data.video.sources import VIDEO_SUFFIXES
from inference import best_device, check_paths
from inference.animation import ANIMATIONS, write_animation
from inference.scene_inputs import InputScene, SceneChoice, read_scene
from models.views.base import ViewModel
from models.views.convert import load_view_model
from models.views.jump import JUMP

_CAMERAS_PER_BATCH = 12
_CONTEXT_SHOWN = 5


@dataclass
class Options(SceneChoice):
    """Render a scene along an orbit or at given poses, from a few context views."""

    input: Positional[Path]
    """Input scene, as any file or folder that training can read.
    A model trained on video takes a video clip."""
    out: Path
    """Output .gif, .mp4, .mov or .mkv file.
    A path without a suffix creates a new folder of PNGs."""
    samples: PositiveInt = 1
    """Number of latent samples to render side by side.
    JUMP uses one sample for the whole orbit; GQN samples anew for each view."""
    temperature: NonNegativeFloat = 1.0
    """Sampling temperature, which scales the prior's standard deviation.
    0 uses the prior's mean."""
    overwrite: bool = False
    """Overwrite --out if it is an existing file. A folder is never overwritten."""


def predict(folder: Path, options: Options) -> None:
    """Render novel views of `options.input` with the model in `folder`, and write them."""
    out, path = options.out.expanduser().resolve(), options.input.expanduser()
    check_paths([path], out, ANIMATIONS, options.overwrite)
    model = load_view_model(folder).to(best_device())
    config, view_format = model.config, ViewFormat.of(model.config)
    if config.clip and (path.is_dir() or path.suffix.lower() in {*VIDEO_SUFFIXES, ".npy"}):
        scene = _read_clip(path, *config.clip)
    else:
        scene = read_scene(path, options.scene, view_format)
    context = scene.context(scene.choose(options, config.context_views), view_format)
    cameras = scene.path(options)
    renderings = {
        f"sample {n + 1}": _render(model, context, cameras, n, options)
        for n in range(options.samples)
    }

    with atomic_write(out) as staged:
        if out.suffix:
            shown = context.pixels[0, :_CONTEXT_SHOWN, None]
            still = {f"context {n + 1}": image for n, image in enumerate(shown)}
            frames = ({k: x[t, None] for k, x in renderings.items()} for t in range(len(cameras)))
            write_animation(staged, [panel(still | frame) for frame in frames], options.fps)
        else:
            for name, images in {"context": context.pixels[0], **renderings}.items():
                write_frames(staged / name.replace(" ", "-"), images)
            np.savetxt(staged / "cameras.txt", cameras.numpy(), "%.6f")
    log.info(f"wrote {out}: {counted(len(cameras), 'view')}")


def _render(
    model: ViewModel, context: Views, cameras: Tensor, sample: int, options: Options
) -> Tensor:
    """Render one sample at every camera, as (cameras, channels, height, width)."""
    device = next(model.parameters()).device
    context = Views(*(x.to(device) for x in context))
    images = []
    for number, queries in enumerate(cameras.to(device).split(_CAMERAS_PER_BATCH)):
        # JUMP reuses its noise, so that every batch shows the same scene. GQN samples per query.
        key = ("predict", options.seed, sample, 0 if isinstance(model, JUMP) else number)
        noise = Noise([key], device)
        images.append(
            model.sample(context, queries[None], noise=noise, temperature=options.temperature)[
                0
            ].cpu()
        )
    return torch.cat(images)


def _read_clip(path: Path, frames: int, stride: int) -> InputScene:
    """Read the start of a video as a scene, up to the clip length that the model was trained on."""
    kept = []
    for frame in islice(single_source(path).frames(), 0, (frames - 1) * stride + 1, stride):
        if isinstance(frame, UserError):
            raise frame
        kept.append(frame)
    if not kept:
        raise UserError(f"{path} has no frames.")
    return InputScene(
        str(path), PosedScene(frame_times(frames)[: len(kept)], LazyImages(np.asarray, kept))
    )
