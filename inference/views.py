"""Render novel views of a scene with a trained GQN or JUMP."""

from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from tyro.conf import Positional

from common.errors import UserError
from common.files import atomic_write
from common.flags import NonNegativeFloat, PositiveInt
from common.logging import counted, log, progress_bar
from common.panels import panel, to_pixels
from common.sampling import Noise
from common.viewpoints import Views
from data.images import write_frames
from data.scenes.base import LazyImages, PosedScene
from data.scenes.sampling import ViewFormat
from data.scenes.video import frame_times
from data.video.discover import single_source
from data.video.sources import VIDEO_SUFFIXES
from inference import (
    Array,
    Input,
    as_frames,
    as_keywords,
    as_model,
    as_options,
    best_device,
    check_paths,
    evaluating,
    from_pixels,
    on_chosen_device,
)
from inference.animation import ANIMATIONS, write_animation
from inference.scene_inputs import InputScene, SceneChoice, as_scene
from models.views.base import ViewModel
from models.views.convert import load_view_model
from models.views.gqn import GQN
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


class NovelViews(NamedTuple):
    """Renderings of a scene, as uint8 at the model's size."""

    images: np.ndarray
    """The renderings, (samples, cameras, height, width, channels)."""
    cameras: np.ndarray
    """The cameras that were rendered, (cameras, entries)."""
    context: np.ndarray
    """The views that the model observed, (views, height, width, channels)."""


def render_views(
    model: ViewModel | str | Path,
    source: Input,
    cameras: Array | None = None,
    *,
    poses: Input | None = None,
    **options: Any,
) -> NovelViews:
    """Render novel views of a scene, with a GQN or JUMP or the folder or Hub name of one.

    `source` is a scene's path, or its images as (views, height, width, channels) or (views,
    channels, height, width), uint8 or floats in 0..1. Images need their `cameras`: rows of x y z
    yaw pitch, or camera-to-world matrices. A model of video takes a clip, and no cameras.

    An orbit is rendered, or else `poses`: a path, or rows of x y z yaw pitch. The options are
    described in `Options`: `scene`, `views`, `frames`, `arc`, `samples`, `temperature` and `seed`.
    """
    settings, model = as_options(Options, options), as_model(model, GQN, JUMP)
    config, view_format = model.config, ViewFormat.of(model.config)
    if config.clip and cameras is None and _may_be_clip(source):
        scene = _read_clip(as_frames(source, "the clip"), *config.clip)
    else:
        scene = as_scene(source, cameras, settings.scene, view_format)
    context = scene.context(scene.choose(settings, config.context_views), view_format)
    queries = scene.path(settings, poses)
    with evaluating(model):
        batches = [*product(range(settings.samples), enumerate(queries.split(_CAMERAS_PER_BATCH)))]
        rendered = [
            to_pixels(_render(model, context, batch, sample, number, settings))
            for sample, (number, batch) in progress_bar(batches, "rendering", len(batches))
        ]
    images = np.concatenate(rendered).reshape(settings.samples, -1, *rendered[0].shape[1:])
    return NovelViews(images, queries.numpy(), to_pixels(context.pixels[0]))


@on_chosen_device
def predict(folder: Path, options: Options) -> None:
    """Render novel views of `options.input` with the model in `folder`, and write them."""
    out, path = options.out.expanduser().resolve(), options.input.expanduser()
    check_paths([path], out, ANIMATIONS, options.overwrite)
    model = load_view_model(folder).to(best_device())
    result = render_views(model, path, poses=options.poses, **as_keywords(options))
    context, count = from_pixels(result.context), len(result.cameras)
    renderings = {f"sample {n + 1}": from_pixels(x) for n, x in enumerate(result.images)}

    with atomic_write(out) as staged:
        if out.suffix:
            shown = context[:_CONTEXT_SHOWN, None]
            still = {f"context {n + 1}": image for n, image in enumerate(shown)}
            frames = ({k: x[t, None] for k, x in renderings.items()} for t in range(count))
            write_animation(staged, [panel(still | frame) for frame in frames], options.fps)
        else:
            for name, images in {"context": context, **renderings}.items():
                write_frames(staged / name.replace(" ", "-"), images)
            np.savetxt(staged / "cameras.txt", result.cameras, "%.6f")
    log.info(f"wrote {out}: {counted(count, 'view')}")


def _render(
    model: ViewModel, context: Views, cameras: Tensor, sample: int, batch: int, options: Options
) -> Tensor:
    """Render one sample at a batch of cameras, as (cameras, channels, height, width)."""
    device = next(model.parameters()).device
    context, queries = Views(*(x.to(device) for x in context)), cameras[None].to(device)
    # JUMP reuses its noise, so that every batch shows the same scene. GQN samples per query.
    noise = Noise(
        [("predict", options.seed, sample, 0 if isinstance(model, JUMP) else batch)], device
    )
    return model.sample(context, queries, noise=noise, temperature=options.temperature)[0]


def _may_be_clip(source: Input) -> bool:
    if not isinstance(source, str | Path):
        return True
    path = Path(source).expanduser()
    return path.is_dir() or path.suffix.lower() in {*VIDEO_SUFFIXES, ".npy"}


def _read_clip(clip: Path | np.ndarray, frames: int, stride: int) -> InputScene:
    """Read the start of a video as a scene, up to the clip length that the model was trained on."""
    name = str(clip) if isinstance(clip, Path) else "the clip"
    stream = single_source(clip).frames() if isinstance(clip, Path) else iter(clip)
    kept = []
    for frame in islice(stream, 0, (frames - 1) * stride + 1, stride):
        if isinstance(frame, UserError):
            raise frame
        kept.append(frame)
    if not kept:
        raise UserError(f"{name} has no frames.")
    return InputScene(
        name, PosedScene(frame_times(frames)[: len(kept)], LazyImages(np.asarray, kept))
    )
