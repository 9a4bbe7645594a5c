"""Take a user's scene or photograph apart into objects, with a trained MulMON or IODINE."""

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
from inference.outputs import best_device, write_animation
from inference.scene_inputs import InputScene, SceneChoice, read_scene
from models.layers import Gaussian
from models.objects.convert import load_slot_model
from models.objects.iodine import IODINE
from models.objects.mixture import Slots
from models.objects.mulmon import MulMON

_SHIFTS = torch.linspace(-4, 4, 41)
_LONGEST_SIDE = 2048  # of the masks and cut-outs


@dataclass
class Options(SceneChoice):
    """Write masks, cut-outs, latents, an uncertainty map, a traversal and, for MulMON, an orbit."""

    input: Positional[Path]
    """A scene, as a file or folder that training reads; for IODINE, any photograph."""
    out: Path
    """A new folder."""
    slots: PositiveInt | None = None
    """By default as in training."""
    iterations: PositiveInt | None = None
    """Decodes of a view. By default as in training."""
    traverse: NonNegativeInt | None = None
    """The slot whose latent is moved, from 0. By default the one that stands out most."""
    draws: PositiveInt = 20
    """Of the latents, for the uncertainty map."""


class _Belief(NamedTuple):
    """What a model makes of a scene."""

    posterior: Gaussian
    """(slots, latent) each."""
    views: list[int]
    renderers: list[Callable[[Tensor], Slots]]
    """For each of those views: from (slots, latent) latents to slots."""


@torch.no_grad()
def predict(folder: Path, options: Options) -> None:
    """Write what the model in `folder` finds in `options.input`."""
    out, path = options.out.expanduser().resolve(), options.input.expanduser()
    if out.suffix.lower() in (".png", ".gif", ".jpg", ".npz"):
        raise UserError(f"--out {out} should name a folder: several files are written.")
    require_unused(out, "--out")
    model = load_slot_model(folder).to(best_device())
    count = options.slots or model.config.slots
    if count > len(PALETTE) or (options.traverse or 0) >= count:
        raise UserError(f"--slots is at most {len(PALETTE)}, and --traverse is below it ({count}).")
    if 1 in (options.draws, options.iterations):
        raise UserError("--draws and --iterations take 2 or more.")

    given = read_scene(path, options.scene, ViewFormat.of(model.config))
    noise = Noise([("predict", options.seed)], model.start.device)
    belief = _infer(model, given, options, noise)
    mean, render = belief.posterior.mean, belief.renderers[0]
    with atomic_write(out) as staged:
        staged.mkdir()
        found = _write_views(staged, belief, given, model.config.size)
        latents = {name: x.cpu().numpy() for name, x in belief.posterior._asdict().items()}
        np.savez(staged / "latents.npz", **latents)

        draws = belief.posterior.draw(noise((options.draws, *mean.shape)))
        variance = torch.stack([render(z).image for z in draws]).var(dim=0).sum(dim=0, keepdim=True)
        np.save(staged / "uncertainty.npy", variance[0].cpu().numpy())
        shown = {
            "rendering": render(mean).image[None],
            "variance": variance[None] / (variance.max() + 1e-12),
        }
        panel(shown, f"white: {variance.max():.2g}").save(staged / "uncertainty.png")

        slot = _most_striking(render(mean)) if options.traverse is None else options.traverse
        write_animation(staged / "traversal.gif", _traversal(render, mean, slot), options.fps)
        if isinstance(model, MulMON):
            frames = [_shown(model.render(mean, c)) for c in given.path(options).to(mean)]
            write_animation(staged / "orbit.gif", [*map(panel, frames)], options.fps)
    log.info(f"wrote {out}: {found} of {counted(count, 'slot')} are visible")


def _infer(model: MulMON | IODINE, given: InputScene, options: Options, noise: Noise) -> _Belief:
    form, device = ViewFormat.of(model.config), model.start.device
    how: dict[str, Any] = {"noise": noise, "slots": options.slots, "iterations": options.iterations}
    if isinstance(model, IODINE) and (len(options.views) > 1 or options.poses):
        raise UserError("IODINE explains one picture: it takes one of --views, and no --poses.")
    views = given.choose(options, model.config.context_views if isinstance(model, MulMON) else 1)
    context = Views(*(x.to(device) for x in given.context(views, form)))
    renderers: list[Callable[[Tensor], Slots]]
    if isinstance(model, IODINE):
        posterior, renderers = model.infer(context.pixels[0], **how).posterior, [model.render]
    else:
        posterior = model.infer(context, **how)[-1].posterior
        renderers = [partial(model.render, cameras=camera) for camera in context.cameras[0]]
    return _Belief(Gaussian(*(x[0] for x in posterior)), views, renderers)


def _write_views(folder: Path, belief: _Belief, given: InputScene, size: tuple[int, int]) -> int:
    """Each given view and its mask, and each slot cut from the view that shows most of it.

    They have the picture's own resolution. Returns how many slots are visible.
    """
    best: dict[int, tuple[float, np.ndarray]] = {}
    for view, render in zip(belief.views, belief.renderers, strict=True):
        pixels = centre_crop(given.scene.images[view][..., :3], size)
        zoom = min(1.0, _LONGEST_SIDE / max(pixels.shape))
        height, width = (round(zoom * side) for side in pixels.shape[:2])
        pixels, slots = resize(pixels, (height, width), 3), render(belief.posterior.mean)
        masks = F.interpolate(slots.masks.cpu(), (height, width), mode="bilinear")[:, 0]
        labels = masks.max(dim=0).indices.byte().numpy()

        indexed = to_image(labels[..., None])
        indexed.putpalette(to_pixels(PALETTE.T[..., None]).tobytes())
        indexed.save(folder / f"view-{view}-mask.png")
        to_image(pixels).save(folder / f"view-{view}.png")
        panel(_shown(slots)).save(folder / f"view-{view}-slots.png")
        for slot in np.unique(labels).tolist():
            if (share := (labels == slot).mean()) > best.get(slot, (0,))[0]:
                best[slot] = share, np.dstack([pixels, np.uint8(255) * (labels == slot)])
    for slot, (_, cut_out) in best.items():
        Image.fromarray(cut_out).save(folder / f"slot-{slot}.png")
    return len(best)


def _shown(slots: Slots) -> dict[str, Tensor]:
    columns = {"rendering": slots.image[None], "segmentation": colour_labels(slots.labels)[None]}
    return columns | slot_columns(slots.colours[None], slots.masks[None])


def _most_striking(slots: Slots) -> int:
    """The slot whose pixels differ most from the picture's usual colour."""
    usual = slots.image.flatten(1).median(dim=1).values[:, None, None]
    return int((slots.masks * (slots.colours - usual).abs()).sum(dim=(1, 2, 3)).argmax())


def _traversal(render: Callable[[Tensor], Slots], mean: Tensor, slot: int) -> ImageFrames:
    """A tile for each dimension of a slot's latent, as it is shifted."""
    dimensions, frames = mean.shape[1], []
    for shift in _SHIFTS.tolist():
        latents = mean.repeat(dimensions, 1, 1)
        latents[:, slot] += shift * torch.eye(dimensions).to(mean)
        tiles = F.pad(render(latents).image, (0, 0) * 3 + (0, -dimensions % 8), value=1.0)
        rows = "" if dimensions <= 8 else ", +8"
        columns = {f"z{n}{rows}": tiles[n::8] for n in range(min(8, dimensions))}
        frames.append(panel(columns, f"slot {slot}, shifted by {shift:+.1f}"))
    return frames
