"""The plain U-Net's forward pass for one tile of a large image, without the margin's decoding."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from models.segment.unet import UNet, stacked_inputs, without_void

_HALO = 4  # a decoder block spoils two cells at a cut, and the next level needs two more


def logits_within(model: UNet, layers: Mapping[str, Tensor], rows: slice, columns: slice) -> Tensor:
    """Return `model(layers).logits[..., rows, columns]`.

    The encoder needs a wide margin around that window, but the decoder, which costs twice as much,
    needs only a few cells at each level.
    """

    def window(level: int) -> list[slice]:
        starts = (max(0, (x.start >> level) - _HALO) for x in (rows, columns))
        stops = (-(-x.stop >> level) + _HALO for x in (rows, columns))
        return [*map(slice, starts, stops)]

    def cut(x: Tensor, origin: list[int], wanted: list[slice]) -> Tensor:
        """Cut a window out of a feature map whose first cell lies at `origin`."""
        down, across = (slice(w.start - o, w.stop - o) for w, o in zip(wanted, origin, strict=True))
        return x[..., down, across]

    x, skips = stacked_inputs(model, layers), []
    for block in model.encoder:
        skips.append(block(x))
        x = F.max_pool2d(skips[-1], 2)
    x, origin = model.body(x), [0, 0]
    for upsample, block in zip(model.enlarge, model.decoder, strict=True):
        skip = skips.pop()
        wanted = window(level=len(skips))
        x = cut(upsample(x), [2 * start for start in origin], wanted)
        x = block(torch.cat([x, cut(skip, [0, 0], wanted)], dim=1))
        origin = [part.start for part in wanted]
    return without_void(cut(model.to_classes(x), origin, [rows, columns]), model.config.encoding)
