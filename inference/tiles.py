"""Runs a network over a large raster in overlapping tiles, and blends their results."""

from collections.abc import Callable, Iterator

import numpy as np

from common.logging import progress_bar
from data.land.raster import Box, covering_boxes, with_context

FADE = 32
"""Width, in pixels, of the cross-fade between neighbouring tiles."""


def apply_in_tiles(
    run: Callable[[Box], np.ndarray],
    height: int,
    width: int,
    tile: int,
    margin: int,
    fade: int = FADE,
) -> Iterator[tuple[Box, np.ndarray]]:
    """Apply `run` tile by tile, and yield (channels, height, width) windows covering the raster.

    Each tile is run with `margin` pixels of context. If that covers the receptive field, the result
    equals that of the whole raster at once. Otherwise a cross-fade between tiles hides the seams.
    """
    fade = min(fade, tile)
    ramp = ((np.arange(fade) + 0.5) / fade).astype(np.float32)
    from_left = np.empty(0)  # the overlap that the previous tile in the row adds to this one
    from_above: dict[int, np.ndarray] = {}  # the overlap from the row above, by column

    def weights(start: int, length: int) -> np.ndarray:
        rising = ramp if start else np.ones_like(ramp)
        return np.concatenate([rising, np.ones(tile - fade, np.float32), 1 - ramp])[:length]

    windows = covering_boxes(height, width, tile)
    for box in progress_bar(windows, "tiles", len(windows)):
        bottom, right = min(height, box.top + tile + fade), min(width, box.left + tile + fade)
        context = with_context(box, height, width, margin, fade)
        result, (top, left) = run(context), context[:2]
        result = result[:, box.top - top : bottom - top, box.left - left : right - left]
        if not fade:
            yield box, result
            continue
        result = result * np.outer(
            weights(box.top, bottom - box.top), weights(box.left, right - box.left)
        )
        if box.left:
            result[:, :, :fade] += from_left
        if box.top:
            result[:, :fade, :tile] += from_above[box.left]
        from_left = result[:, :, tile:]
        from_above[box.left] = result[:, tile:, :tile].copy()
        yield box, result[:, :tile, :tile]
