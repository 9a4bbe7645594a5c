"""Decompose a scene or an image into objects with a trained MulMON or IODINE."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from tyro.conf import Positional

from common.errors import UserError
from common.files import atomic_write, require_unused, save_array
from common.flags import NonNegativeInt, PositiveInt
from common.logging import counted, log, progress_bar
from common.panels import ImageFrames, panel, to_image, to_pixels
from common.sampling import Noise
from common.viewpoints import Views
from data.images import centre_crop, resize
from data.scenes.base import PosedScene
from data.scenes.drawing import PALETTE, colour_labels, slot_columns
from data.scenes.sampling import ViewFormat
from inference import (
    Array,
    Input,
    as_image,
    as_keywords,
    as_model,
    as_options,
    best_device,
    evaluating,
    on_chosen_device,
    tiles_per_batch,
)
from inference.animation import write_animation
from inference.scene_inputs import InputScene, SceneChoice, as_scene, read_scene
from models.layers import Gaussian
from models.objects.convert import load_slot_model
from models.objects.iodine import IODINE
from models.objects.mixture import Slots
from models.objects.mulmon import MulMON

_SHIFTS = torch.linspace(-4, 4, 41)  # offsets added to a latent dimension in a traversal
_MAX_SIDE = 2048  # longest side, in pixels, of the masks and cut-outs that are written
_DRAWING_OPTIONS = ("traverse", "frames", "arc")  # of the animations, which only `predict` draws


@dataclass
class Options(SceneChoice):
    """Decompose a scene into objects with MulMON, or a single image with IODINE.

    Writes masks, cut-outs, latents, an uncertainty map and a latent traversal.

    For MulMON it also renders an orbit of novel views.
    """

    input: Positional[Path]
    """Input scene, as any file or folder that training can read. IODINE also takes any image."""
    out: Path
    """New folder for the output files."""
    slots: PositiveInt | None = None
    """Number of object slots. By default, the number used in training."""
    iterations: PositiveInt | None = None
    """Number of iterative inference steps per view, each of which decodes the slots once.
    At least 2. By default, the number used in training."""
    traverse: NonNegativeInt | None = None
    """Index, from 0, of the slot to show in the latent traversal.
    By default, the slot that differs most from the image's median colour."""
    draws: PositiveInt = 20
    """Number of posterior samples from which the uncertainty map is computed (at least 2)."""


class Decomposition(NamedTuple):
    """A scene's slots, and how they divide each observed view."""

    views: list[int]
    """Indices of the observed views."""
    images: list[np.ndarray]
    """Each view as uint8 (height, width, 3), cropped as the model saw it.
    It keeps the input's resolution, up to 2,048 pixels."""
    labels: list[np.ndarray]
    """For each of `images`, the slot of each pixel, (height, width)."""
    mean: np.ndarray
    """The mean of the slots' Gaussian posterior, (slots, latent)."""
    log_var: np.ndarray
    """The log variance of the slots' Gaussian posterior, (slots, latent)."""
    uncertainty: np.ndarray
    """The variance of the first view's rendering over posterior samples, at the model's size."""


def decompose_scene(
    model: MulMON | IODINE | str | Path,
    source: Input | InputScene,
    cameras: Array | None = None,
    **options: Any,
) -> Decomposition:
    """Find the objects of a scene, with a MulMON or IODINE or the folder or Hub name of one.

    `source` is a scene's path, or its images as (views, height, width, channels) or (views,
    channels, height, width), uint8 or floats in 0..1. Images need their `cameras`: rows of x y z
    yaw pitch, or camera-to-world matrices. IODINE takes one image, with no axis of views and no
    cameras. The options are described in `Options`: `scene`, `views`, `slots`, `iterations`,
    `draws` and `seed`.
    """
    settings = as_options(Options, options, without=_DRAWING_OPTIONS)
    model = as_model(model, MulMON, IODINE)
    _check_options(model, settings)
    scene = _as_scene(model, source, cameras, settings.scene)
    usual = model.config.context_views if isinstance(model, MulMON) else 1
    views = scene.choose(settings, usual)
    with evaluating(model) as device:
        noise = Noise([("predict", settings.seed)], device)
        posterior = _infer(model, scene, views, settings, noise)
        renderers = [_renderer(model, scene, view) for view in views]
        images = [_crop(scene.scene.images[view], model.config.size) for view in views]
        labels = [
            _upscaled_labels(render(posterior.mean), image.shape[:2])
            for render, image in zip(renderers, images, strict=True)
        ]
        samples = posterior.draw(noise((settings.draws, *posterior.mean.shape)))
        draws = _render_each(renderers[0], samples, model, "sampling")
        renderings = torch.stack([slots.image for slots in draws])  # (draws, C, H, W)
        variance = renderings.var(dim=0).sum(dim=0)  # (H, W)
    arrays = (x.float().numpy(force=True) for x in (posterior.mean, posterior.log_var, variance))
    return Decomposition(views, images, labels, *arrays)


@on_chosen_device
@torch.no_grad()
def predict(folder: Path, options: Options) -> None:
    """Decompose `options.input` with the model in `folder`, and write the results."""
    out, path = options.out.expanduser().resolve(), options.input.expanduser()
    if out.suffix.lower() in (".png", ".gif", ".jpg", ".npz"):
        raise UserError(f"--out {out} should name a folder: several files are written.")
    require_unused(out, "--out")
    model = load_slot_model(folder).to(best_device())
    _check_options(model, options)
    scene = read_scene(path, options.scene, ViewFormat.of(model.config))
    found = decompose_scene(model, scene, **as_keywords(options, without=_DRAWING_OPTIONS))

    mean = torch.from_numpy(found.mean).to(model.start.device)
    renderers = [_renderer(model, scene, view) for view in found.views]
    render = renderers[0]
    with atomic_write(out) as staged:
        staged.mkdir()
        num_visible = _write_views(staged, found)
        for view, render_view in zip(found.views, renderers, strict=True):
            panel(_panel_columns(render_view(mean))).save(staged / f"view-{view}-slots.png")
        np.savez(staged / "latents.npz", mean=found.mean, log_var=found.log_var)

        save_array(staged / "uncertainty.npy", found.uncertainty)
        variance = torch.from_numpy(found.uncertainty)[None, None]
        columns = {
            "rendering": render(mean).image[None],
            "variance": variance / (variance.max() + 1e-12),
        }
        panel(columns, f"white: {variance.max():.2g}").save(staged / "uncertainty.png")

        slot = _most_salient_slot(render(mean)) if options.traverse is None else options.traverse
        write_animation(staged / "traversal.gif", _traversal(render, mean, slot), options.fps)
        if isinstance(model, MulMON):
            cameras = scene.path(options).to(mean)
            orbit = _render_each(
                lambda x: model.render(mean.expand(len(x), -1, -1), x), cameras, model, "orbit"
            )
            frames = [panel(_panel_columns(slots)) for slots in orbit]
            write_animation(staged / "orbit.gif", frames, options.fps)
    log.info(f"wrote {out}: {num_visible} of {counted(len(mean), 'slot')} are visible")


def _check_options(model: MulMON | IODINE, options: Options) -> None:
    num_slots = options.slots or model.config.slots
    if num_slots > len(PALETTE):
        raise UserError(f"--slots must be at most {len(PALETTE)}.")
    if (options.traverse or 0) >= num_slots:
        raise UserError(f"--traverse must be below the number of slots ({num_slots}).")
    if 1 in (options.draws, options.iterations):
        raise UserError("--draws and --iterations must be at least 2.")
    if isinstance(model, IODINE) and (len(options.views) > 1 or options.poses):
        raise UserError("IODINE takes a single image: give at most one of --views, and no --poses.")


def _as_scene(
    model: MulMON | IODINE, source: Input | InputScene, cameras: Array | None, number: int
) -> InputScene:
    if isinstance(source, InputScene):
        return source
    if isinstance(model, IODINE) and cameras is None and not isinstance(source, str | Path):
        image = np.asarray(as_image(source, "the image"))
        return InputScene("the image", PosedScene(np.zeros((1, 0), np.float32), image[None]))
    return as_scene(source, cameras, number, ViewFormat.of(model.config))


def _infer(
    model: MulMON | IODINE, scene: InputScene, views: list[int], options: Options, noise: Noise
) -> Gaussian:
    """Return the slots' posterior given `views`. Its parameters are each (slots, latent)."""
    kwargs: dict[str, Any] = {
        "noise": noise,
        "slots": options.slots,
        "iterations": options.iterations,
    }
    context = scene.context(views, ViewFormat.of(model.config))
    context = Views(*(x.to(model.start.device) for x in context))
    if isinstance(model, IODINE):
        posterior = model.infer(context.pixels[0], **kwargs).posterior
    else:
        posterior = model.infer(context, **kwargs)[-1].posterior
    return Gaussian(*(x[0] for x in posterior))


def _renderer(model: MulMON | IODINE, scene: InputScene, view: int) -> Callable[[Tensor], Slots]:
    """Return a function that decodes (slots, latent) latents, as seen in one of a scene's views."""
    if isinstance(model, IODINE):
        return model.render
    camera = torch.tensor(scene.scene.cameras[view], device=model.start.device)
    return partial(model.render, cameras=camera)


def _render_each(
    render: Callable[[Tensor], Slots], rows: Tensor, model: MulMON | IODINE, label: str
) -> Iterator[Slots]:
    """Yield `render(row)` for each row, computed in batches."""
    pixels = model.config.slots * math.prod(model.config.size)
    batches = rows.split(tiles_per_batch(pixels, rows.device))
    for batch in progress_bar(batches, label, len(batches)):
        yield from map(Slots._make, zip(*render(batch), strict=True))


def _crop(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Crop an image to the aspect ratio of `size`. It keeps its resolution, up to `_MAX_SIDE`."""
    pixels = centre_crop(image[..., :3], size)
    zoom = min(1.0, _MAX_SIDE / max(pixels.shape))
    height, width = (round(zoom * side) for side in pixels.shape[:2])
    return resize(pixels, (height, width), 3).copy()  # never a view of the caller's array


def _upscaled_labels(slots: Slots, size: tuple[int, ...]) -> np.ndarray:
    masks = F.interpolate(slots.masks.cpu(), size, mode="bilinear")[:, 0]
    return masks.max(dim=0).indices.byte().numpy()


def _write_views(folder: Path, found: Decomposition) -> int:
    """Write each view with its mask, and each slot cut from the view where it is largest.

    Returns the number of visible slots.
    """
    best: dict[int, tuple[float, np.ndarray]] = {}  # each slot's largest area, and its RGBA cut-out
    for view, pixels, labels in zip(found.views, found.images, found.labels, strict=True):
        indexed = to_image(labels[..., None])
        indexed.putpalette(to_pixels(PALETTE.T[..., None]).tobytes())
        indexed.save(folder / f"view-{view}-mask.png")
        to_image(pixels).save(folder / f"view-{view}.png")
        for slot in np.unique(labels).tolist():
            mask = labels == slot
            area = mask.mean()
            if slot not in best or area > best[slot][0]:
                best[slot] = area, np.dstack([pixels, np.uint8(255) * mask])
    for slot, (_, cut_out) in best.items():
        Image.fromarray(cut_out).save(folder / f"slot-{slot}.png")
    return len(best)


def _panel_columns(slots: Slots) -> dict[str, Tensor]:
    columns = {"rendering": slots.image[None], "segmentation": colour_labels(slots.labels)[None]}
    return columns | slot_columns(slots.colours[None], slots.masks[None])


def _most_salient_slot(slots: Slots) -> int:
    """Return the slot whose pixels differ most from the image's median colour."""
    median_colour = slots.image.flatten(1).median(dim=1).values[:, None, None]
    return int((slots.masks * (slots.colours - median_colour).abs()).sum(dim=(1, 2, 3)).argmax())


def _traversal(render: Callable[[Tensor], Slots], mean: Tensor, slot: int) -> ImageFrames:
    """Animate a latent traversal of one slot, with one tile per latent dimension."""
    dimensions, frames = mean.shape[1], []
    for shift in progress_bar(_SHIFTS.tolist(), "traversal", len(_SHIFTS)):
        latents = mean.repeat(dimensions, 1, 1)
        latents[:, slot] += shift * torch.eye(dimensions).to(mean)
        # Pad with white tiles to fill rows of eight.
        tiles = F.pad(render(latents).image, (0, 0) * 3 + (0, -dimensions % 8), value=1.0)
        title_suffix = "" if dimensions <= 8 else ", +8"
        columns = {f"z{n}{title_suffix}": tiles[n::8] for n in range(min(8, dimensions))}
        frames.append(panel(columns, f"slot {slot}, shifted by {shift:+.1f}"))
    return frames
