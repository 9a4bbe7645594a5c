"""Matches drawn over their two pictures."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from common.panels import to_image

_RIGHT, _WRONG = (0, 210, 130), (255, 60, 40)
_HEIGHT = 280
_LINE = 22
_GAP = 6
_MOST_LINES = 150


def draw_matches(
    pictures: Sequence[np.ndarray],
    matches: np.ndarray,
    right: np.ndarray,
    title: str,
    height: int = _HEIGHT,
) -> Image.Image:
    """(n, 4) matches in pixels, in one colour where `right` and another elsewhere.

    Of many matches, an evenly spaced sample is drawn.
    """
    zooms = [min(height / p.shape[0], 3 * height / p.shape[1]) for p in pictures]
    first, second = (
        to_image(p).resize([max(1, round(zoom * side)) for side in p.shape[1::-1]])
        for p, zoom in zip(pictures, zooms, strict=True)
    )
    left = first.width + _GAP
    canvas = Image.new("RGB", (left + second.width, _LINE + height), "white")
    canvas.paste(first, (0, _LINE))
    canvas.paste(second, (left, _LINE))
    draw = ImageDraw.Draw(canvas)
    lines = (matches + 0.5) * np.repeat(zooms, 2) + (0, _LINE, left, _LINE)
    for row in np.linspace(0, len(lines) - 1, min(len(lines), _MOST_LINES), dtype=int):
        draw.line(lines[row].clip(-1e4, 1e4).tolist(), fill=_RIGHT if right[row] else _WRONG)
    draw.text((2, 3), title, fill="black", font=ImageFont.load_default(14))
    return canvas


def blank_views(matches: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """For matches without photographs: two dark squares, and the matches in their pixels."""
    reach = np.abs(matches).max(initial=1e-6)
    pixels = (matches / reach + 1) * (_HEIGHT - 1) / 2
    return [np.full((_HEIGHT, _HEIGHT, 1), 40, np.uint8)] * 2, pixels


def image_grid(rows: Sequence[Sequence[Image.Image]]) -> Image.Image:
    """A grid of pictures that may differ in size."""
    width = max(image.width for row in rows for image in row) + 3 * _GAP
    height = max(image.height for row in rows for image in row) + _GAP
    canvas = Image.new("RGB", (len(rows[0]) * width - _GAP, len(rows) * height), "white")
    for y, row in enumerate(rows):
        for x, image in enumerate(row):
            canvas.paste(image, (_GAP + x * width, y * height))
    return canvas
