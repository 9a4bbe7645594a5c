"""Decompose a scene or an image into objects with a trained MulMON or IODINE."""

from collections.abc import Callable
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
from common.files import atomic_write, require_unused
from common.flags import NonNegativeInt, PositiveInt
from common.logging import counted, log
from common.panels import ImageFrames, panel, to_image, to_pixels
from common.sampling import Noise
from common.viewpoints import Views
from data.images import centre_crop, resize
from data.scenes.drawing import PALETTE, colour_labels, slot_columns
from data.scenes.sampling import ViewFormat
from inference import best_device
from inference.animation import write_animation
from inference.scene_inputs import InputScene, SceneChoice, read_scene
from models.layers import Gaussian
from models.objects.convert import load_slot_model
from models.objects.iodine import IODINE
from models.objects.mixture import Slots
from models.objects.mulmon import MulMON

_SHIFTS = torch.linspace(-4, 4, 41)  # offsets added to a latent dimension in a traversal
_MAX_SIDE = 2048  # longest side, in pixels, of the masks and cut-outs that are written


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


class _ScenePosterior(NamedTuple):
    """The posterior over a scene's slots, and a renderer for each observed view."""

    posterior: Gaussian
    """The slots' Gaussian posterior, whose parameters are each (slots, latent)."""
    views: list[int]
    """Indices of the observed views."""
    renderers: list[Callable[[Tensor], Slots]]
    """For each observed view, a function that decodes (slots, latent) latents."""


@torch.no_grad()
def predict(folder: Path, options: Options) -> None:
    """Decompose `options.input` with the model in `folder`, and write the results."""
    out, path = options.out.expanduser().resolve(), options.input.expanduser()
    if out.suffix.lower() in (".png", ".gif", ".jpg", ".npz"):
        raise UserError(f"--out {out} should name a folder: several files are written.")
    require_unused(out, "--out")
    model = load_slot_model(folder).to(best_device())
    num_slots = options.slots or model.config.slots
    if num_slots > len(PALETTE) or (options.traverse or 0) >= num_slots:
        raise UserError(
            f"--slots must be at most {len(PALETTE)}, and --traverse must be below the number of "
            f"slots ({num_slots})."
        )
    if 1 in (options.draws, options.iterations):
        raise UserError("--draws and --iterations must be at least 2.")

    scene = read_scene(path, options.scene, ViewFormat.of(model.config))
    noise = Noise([("predict", options.seed)], model.start.device)
    inferred = _infer(model, scene, options, noise)
    mean, render = inferred.posterior.mean, inferred.renderers[0]
    with atomic_write(out) as staged:
        staged.mkdir()
        num_visible = _write_views(staged, inferred, scene, model.config.size)
        latents = {name: x.cpu().numpy() for name, x in inferred.posterior._asdict().items()}
        np.savez(staged / "latents.npz", **latents)

        # Uncertainty is the per-pixel variance of the rendering over posterior samples.
        samples = inferred.posterior.draw(noise((options.draws, *mean.shape)))
        renderings = torch.stack([render(z).image for z in samples])  # (draws, C, H, W)
        variance = renderings.var(dim=0).sum(dim=0, keepdim=True)  # (1, H, W)
        np.save(staged / "uncertainty.npy", variance[0].cpu().numpy())
        columns = {
            "rendering": render(mean).image[None],
            "variance": variance[None] / (variance.max() + 1e-12),
        }
        panel(columns, f"white: {variance.max():.2g}").save(staged / "uncertainty.png")

        slot = _most_salient_slot(render(mean)) if options.traverse is None else options.traverse
        write_animation(staged / "traversal.gif", _traversal(render, mean, slot), options.fps)
        if isinstance(model, MulMON):
            frames = [_panel_columns(model.render(mean, c)) for c in scene.path(options).to(mean)]
            write_animation(staged / "orbit.gif", [*map(panel, frames)], options.fps)
    log.info(f"wrote {out}: {num_visible} of {counted(num_slots, 'slot')} are visible")


def _infer(
    model: MulMON | IODINE, scene: InputScene, options: Options, noise: Noise
) -> _ScenePosterior:
    view_format, device = ViewFormat.of(model.config), model.start.device
    kwargs: dict[str, Any] = {
        "noise": noise,
        "slots": options.slots,
        "iterations": options.iterations,
    }
    if isinstance(model, IODINE) and (len(options.views) > 1 or options.poses):
        raise UserError("IODINE takes a single image: give at most one of --views, and no --poses.")
    default_views = model.config.context_views if isinstance(model, MulMON) else 1
    views = scene.choose(options, default_views)
    context = Views(*(x.to(device) for x in scene.context(views, view_format)))
    renderers: list[Callable[[Tensor], Slots]]
    if isinstance(model, IODINE):
        posterior, renderers = model.infer(context.pixels[0], **kwargs).posterior, [model.render]
    else:
        posterior = model.infer(context, **kwargs)[-1].posterior
        renderers = [partial(model.render, cameras=camera) for camera in context.cameras[0]]
    return _ScenePosterior(Gaussian(*(x[0] for x in posterior)), views, renderers)


def _write_views(
    folder: Path, inferred: _ScenePosterior, source: InputScene, size: tuple[int, int]
) -> int:
    """Write each view with its mask, and each slot cut from the view where it is largest.

    The files keep the input's resolution, up to `_MAX_SIDE`. Returns the number of visible slots.
    """
    best: dict[int, tuple[float, np.ndarray]] = {}  # each slot's largest area, and its RGBA cut-out
    for view, render in zip(inferred.views, inferred.renderers, strict=True):
        pixels = centre_crop(source.scene.images[view][..., :3], size)
        zoom = min(1.0, _MAX_SIDE / max(pixels.shape))
        height, width = (round(zoom * side) for side in pixels.shape[:2])
        pixels = resize(pixels, (height, width), 3)
        slots = render(inferred.posterior.mean)
        masks = F.interpolate(slots.masks.cpu(), (height, width), mode="bilinear")[:, 0]
        labels = masks.max(dim=0).indices.byte().numpy()

        indexed = to_image(labels[..., None])
        indexed.putpalette(to_pixels(PALETTE.T[..., None]).tobytes())
        indexed.save(folder / f"view-{view}-mask.png")
        to_image(pixels).save(folder / f"view-{view}.png")
        panel(_panel_columns(slots)).save(folder / f"view-{view}-slots.png")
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
    for shift in _SHIFTS.tolist():
        latents = mean.repeat(dimensions, 1, 1)
        latents[:, slot] += shift * torch.eye(dimensions).to(mean)
        # Pad with white tiles to fill rows of eight.
        tiles = F.pad(render(latents).image, (0, 0) * 3 + (0, -dimensions % 8), value=1.0)
        title_suffix = "" if dimensions <= 8 else ", +8"
        columns = {f"z{n}{title_suffix}": tiles[n::8] for n in range(min(8, dimensions))}
        frames.append(panel(columns, f"slot {slot}, shifted by {shift:+.1f}"))
    return frames
