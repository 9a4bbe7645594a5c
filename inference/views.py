"""Draw a user's scene from new cameras, with a trained GQN or JUMP."""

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
from inference.outputs import ANIMATIONS, best_device, check_paths, write_animation
from inference.scene_inputs import InputScene, SceneChoice, read_scene
from models.views.base import ViewModel
from models.views.convert import load_view_model
from models.views.jump import JUMP

_AT_ONCE = 12  # cameras
_CONTEXT_SHOWN = 5


@dataclass
class Options(SceneChoice):
    """Draw an orbit of a scene, or given poses, from a few of its views."""

    input: Positional[Path]
    """A scene, as a file or folder that training reads; for a model of video, a clip."""
    out: Path
    """A .gif, .mp4, .mov or .mkv; or, with no suffix, a new folder of PNGs."""
    samples: PositiveInt = 1
    """Draws of the latent, side by side. With JUMP, each is one draw for the whole orbit."""
    temperature: NonNegativeFloat = 1.0
    """Scales the prior's standard deviation; 0 follows its mean."""
    overwrite: bool = False
    """Replace the file at --out. A folder is never replaced."""


def predict(folder: Path, options: Options) -> None:
    """Write views of `options.input` by the model in `folder`."""
    out, path = options.out.expanduser().resolve(), options.input.expanduser()
    check_paths([path], out, ANIMATIONS, options.overwrite)
    model = load_view_model(folder).to(best_device())
    config, form = model.config, ViewFormat.of(model.config)
    if config.clip and (path.is_dir() or path.suffix.lower() in {*VIDEO_SUFFIXES, ".npy"}):
        given = _read_clip(path, *config.clip)
    else:
        given = read_scene(path, options.scene, form)
    context = given.context(given.choose(options, config.context_views), form)
    cameras = given.path(options)
    drawn = {
        f"sample {n + 1}": _draw(model, context, cameras, n, options)
        for n in range(options.samples)
    }

    with atomic_write(out) as staged:
        if out.suffix:
            shown = context.pixels[0, :_CONTEXT_SHOWN, None]
            still = {f"context {n + 1}": image for n, image in enumerate(shown)}
            moments = ({k: x[t, None] for k, x in drawn.items()} for t in range(len(cameras)))
            write_animation(staged, [panel(still | moment) for moment in moments], options.fps)
        else:
            for name, images in {"context": context.pixels[0], **drawn}.items():
                write_frames(staged / name.replace(" ", "-"), images)
            np.savetxt(staged / "cameras.txt", cameras.numpy(), "%.6f")
    log.info(f"wrote {out}: {counted(len(cameras), 'view')}")


def _draw(
    model: ViewModel, context: Views, cameras: Tensor, sample: int, options: Options
) -> Tensor:
    device = next(model.parameters()).device
    context, pictures = Views(*(x.to(device) for x in context)), []
    for number, part in enumerate(cameras.to(device).split(_AT_ONCE)):
        # The same noise gives JUMP the same scene again. GQN draws for each query.
        key = ("predict", options.seed, sample, 0 if isinstance(model, JUMP) else number)
        noise = Noise([key], device)
        pictures.append(
            model.sample(context, part[None], noise=noise, temperature=options.temperature)[0].cpu()
        )
    return torch.cat(pictures)


def _read_clip(path: Path, frames: int, stride: int) -> InputScene:
    """The start of a video, as far as the model's time runs."""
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
