"""Rendering label maps and rasters as RGB images, with a legend of the classes."""

from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from common.errors import UserError
from common.land import NO_CLASS, LandClass, LandEncoding, hex_to_rgb

_LINE_HEIGHT = 20
_GAP = 6


def panel_channels(bands: Sequence[int], encoding: LandEncoding) -> list[int]:
    """Return the channels of the `image` layer that hold the bands of `--panel-bands`."""
    if not bands:
        return []
    scaling = encoding.by_layer.get("image")
    if scaling is None:
        raise UserError(
            "--panel-bands chooses among an image's bands, but this model has no image."
        )
    known = scaling.bands or range(1, len(scaling.low) + 1)
    if len(bands) not in (1, 3) or not set(bands) <= set(known):
        raise UserError(
            "--panel-bands takes one band, or three for red, green and blue, of those that the "
            f"model has: {' '.join(map(str, known))}."
        )
    return [known.index(band) for band in bands]


def layer_to_rgb(
    layer: str, x: Tensor, encoding: LandEncoding, bands: Sequence[int] = ()
) -> Tensor:
    """Render a batch of one layer as RGB: (batch, 3, height, width) in 0..1.

    Of an image, it shows the `bands` of the files, counted from 1, or else the first three.
    """
    if layer == "labels":
        colours = torch.ones(NO_CLASS + 1, 3)
        colours[: len(encoding.classes)] = (
            torch.tensor([hex_to_rgb(c.colour) for c in encoding.classes]) / 255
        )
        return colours[x.cpu().long()].permute(0, 3, 1, 2)
    x = x.cpu().float()
    if layer == "image" and bands:
        x = x[:, panel_channels(bands, encoding)]
    if layer == "dem":
        x = x - x.amin((1, 2, 3), keepdim=True)
        x = x / x.amax((1, 2, 3), keepdim=True).clamp(min=1e-6)
    if x.shape[1] == 2:  # radar's VV and VH polarisations; VH is much weaker, so it is brightened
        x = torch.stack([x[:, 1] + 0.25, x[:, 0], x[:, 1] + 0.25], dim=1)
    return x[:, :3].expand(-1, 3, -1, -1).clamp(0, 1)


def add_legend(picture: Image.Image, classes: Sequence[LandClass]) -> Image.Image:
    """Return the image with a legend of class colours and names below it."""
    from matplotlib import get_data_path

    # Pillow's own font has no letters beyond ASCII.
    font = ImageFont.truetype(Path(get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), 12)
    positions, x, y = [], _GAP, picture.height
    for land in classes:
        width = _LINE_HEIGHT + int(font.getlength(land.name)) + 2 * _GAP
        if x > _GAP and x + width > picture.width:
            x, y = _GAP, y + _LINE_HEIGHT
        positions.append((x, y))
        x += width
    canvas = Image.new("RGB", (picture.width, y + _LINE_HEIGHT * bool(classes)), "white")
    canvas.paste(picture)
    draw = ImageDraw.Draw(canvas)
    for land, (x, y) in zip(classes, positions, strict=True):
        draw.rectangle((x, y, x + 14, y + 14), fill=land.colour, outline="grey")
        draw.text((x + _LINE_HEIGHT, y), land.name, fill="black", font=font)
    return canvas
