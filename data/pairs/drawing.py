"""Visualisation of matches as lines between two images."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from common.panels import to_image

_INLIER_COLOUR, _OUTLIER_COLOUR = (0, 210, 130), (255, 60, 40)
_HEIGHT = 280
_TITLE_HEIGHT = 22
_GAP = 6
_MAX_LINES = 150


def draw_matches(
    pictures: Sequence[np.ndarray],
    matches: np.ndarray,
    right: np.ndarray,
    title: str,
    height: int = _HEIGHT,
) -> Image.Image:
    """Draw two images side by side, with a line for each of the (n, 4) matches, given in pixels.

    A line is green where the mask `right` is true, and red elsewhere. If there are many matches, an
    evenly spaced subset is drawn.
    """
    scales = [min(height / image.shape[0], 3 * height / image.shape[1]) for image in pictures]
    first, second = (
        to_image(image).resize([max(1, round(scale * side)) for side in image.shape[1::-1]])
        for image, scale in zip(pictures, scales, strict=True)
    )
    left = first.width + _GAP
    canvas = Image.new("RGB", (left + second.width, _TITLE_HEIGHT + height), "white")
    canvas.paste(first, (0, _TITLE_HEIGHT))
    canvas.paste(second, (left, _TITLE_HEIGHT))
    draw = ImageDraw.Draw(canvas)
    lines = (matches + 0.5) * np.repeat(scales, 2) + (0, _TITLE_HEIGHT, left, _TITLE_HEIGHT)
    for row in np.linspace(0, len(lines) - 1, min(len(lines), _MAX_LINES), dtype=int):
        colour = _INLIER_COLOUR if right[row] else _OUTLIER_COLOUR
        draw.line(lines[row].clip(-1e4, 1e4).tolist(), fill=colour)
    draw.text((2, 3), title, fill="black", font=ImageFont.load_default(14))
    return canvas


def blank_views(matches: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """Make two dark placeholder images for matches that have none, and scale the matches to fit."""
    extent = np.abs(matches).max(initial=1e-6)
    pixels = (matches / extent + 1) * (_HEIGHT - 1) / 2
    return [np.full((_HEIGHT, _HEIGHT, 1), 40, np.uint8)] * 2, pixels


def image_grid(rows: Sequence[Sequence[Image.Image]]) -> Image.Image:
    """Arrange images, which may differ in size, in a grid."""
    width = max(image.width for row in rows for image in row) + 3 * _GAP
    height = max(image.height for row in rows for image in row) + _GAP
    canvas = Image.new("RGB", (len(rows[0]) * width - _GAP, len(rows) * height), "white")
    for y, row in enumerate(rows):
        for x, image in enumerate(row):
            canvas.paste(image, (_GAP + x * width, y * height))
    return canvas
