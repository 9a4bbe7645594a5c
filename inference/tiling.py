"""Runs a network over a raster of any size, a tile at a time."""

from collections.abc import Callable, Iterator

import numpy as np

from common.messages import progress
from data.land.raster import Box, boxes

_FADE = 32  # pixels over which a tile gives way to the next


def tiled(
    run: Callable[[Box], np.ndarray], height: int, width: int, tile: int, margin: int
) -> Iterator[tuple[Box, np.ndarray]]:
    """The (channels, height, width) results of `run`, as windows that cover the raster.

    Each tile is run with `margin` pixels around it. If the network sees no further, the result is
    that of the whole raster at once. If it does, the tiles still fade into each other.
    """
    fade = min(_FADE, tile)
    ramp = ((np.arange(fade) + 0.5) / fade).astype(np.float32)
    from_left = np.empty(0)  # what a tile adds to the next one in its row,
    from_above: dict[int, np.ndarray] = {}  # and, by column, to the one below

    def weights(start: int, length: int) -> np.ndarray:
        rising = ramp if start else np.ones_like(ramp)
        return np.concatenate([rising, np.ones(tile - fade, np.float32), 1 - ramp])[:length]

    windows = boxes(height, width, tile)
    for box in progress(windows, "tiles", len(windows)):
        bottom, right = min(height, box.top + tile + fade), min(width, box.left + tile + fade)
        top, left = max(0, box.top - margin), max(0, box.left - margin)
        seen = Box(top, left, min(height, bottom + margin) - top, min(width, right + margin) - left)
        result = run(seen)[:, box.top - top : bottom - top, box.left - left : right - left]
        result = result * np.outer(
            weights(box.top, bottom - box.top), weights(box.left, right - box.left)
        )
        if box.left:
            result[:, :, :fade] += from_left
        if box.top:
            result[:, :fade, :tile] += from_above[box.left]
        from_left, from_above[box.left] = result[:, :, tile:], result[:, tile:, :tile].copy()
        yield box, result[:, :tile, :tile]
