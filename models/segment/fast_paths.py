"""The plain U-Net's forward pass for one tile of a large image, with less arithmetic.

It equals the plain form up to rounding, which `tests/inference/test_land_folders.py` checks.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from models.segment.unet import UNet, stacked_inputs, without_void

_HALO = 2  # cells that a decoder block spoils at a cut, and so that the level below must add


def logits_within(model: UNet, layers: Mapping[str, Tensor], rows: slice, columns: slice) -> Tensor:
    """Return `model(layers).logits[..., rows, columns]`.

    The encoder needs a wide margin around that window, but the decoder, which costs twice as much,
    needs only a few cells at each level.
    """
    x, skips = stacked_inputs(model, layers), []
    for block in model.encoder:
        skips.append(block(x))
        x = F.max_pool2d(skips[-1], 2)
    x, top, left = model.body(x), 0, 0  # where the first cell of x lies, at its own level

    for upsample, block in zip(model.enlarge, model.decoder, strict=True):
        scale = 2 ** len(skips)
        y0, x0 = (max(0, part.start // scale - _HALO) for part in (rows, columns))
        y1, x1 = (-(-part.stop // scale) + _HALO for part in (rows, columns))
        x = x[..., y0 - top : y1 - top, x0 - left : x1 - left]
        skip, top, left = skips.pop()[..., 2 * y0 : 2 * y1, 2 * x0 : 2 * x1], 2 * y0, 2 * x0
        first, *others = block.children()
        x = _upsample_and_convolve(x, skip, upsample, first)
        for layer in others:
            x = layer(x)
    logits = without_void(model.to_classes(x), model.config.encoding)
    return logits[
        ..., rows.start - top : rows.stop - top, columns.start - left : columns.stop - left
    ]


def _upsample_and_convolve(x: Tensor, skip: Tensor, upsample: Any, conv: Any) -> Tensor:
    """`conv(cat([upsample(x), skip]))`. Two linear maps in a row are one, with a 4x4 kernel."""
    of_x, of_skip = conv.weight.chunk(2, dim=1)
    kernel = F.conv2d(upsample.weight, of_x, padding=2)
    # The upsampling's bias adds a constant, except at the edges, where `conv` pads with zeros.
    bias = F.conv2d(upsample.bias[None, :, None, None].expand(1, -1, 3, 3), of_x, padding=1)
    inner = bias[..., 1:2, 1:2]
    result = F.conv2d(skip, of_skip, conv.bias, padding=1)
    result += F.conv_transpose2d(x, kernel, inner.flatten(), stride=2, padding=1)
    parts = slice(0, 1), slice(1, -1), slice(-1, None)
    for down, across in [(a, b) for a in parts for b in parts if not a == b == parts[1]]:
        result[..., down, across] += bias[..., down, across] - inner
    return result
