"""Cuts LR frames into overlapping tiles, so that memory does not grow with a frame's size."""

from itertools import pairwise

from torch import Tensor

from common.sampling import to_float_images
from models.superres.resampling import pad_edges


def split_axis(length: int, tile: int, overlap: int, rim: int = 0) -> list[tuple[slice, slice]]:
    """Split an axis into nearly equal tiles. Each is (its slice, the slice that is read for it).

    What is read overlaps the next tiles, and reaches `rim` pixels beyond the frame.
    """
    padded = length + 2 * rim
    count = -(-padded // tile)  # rounded up
    edges = [i * padded // count - rim for i in range(count + 1)]
    return [
        (
            slice(max(0, a), min(length, b)),
            slice(max(-rim, a - overlap), min(length + rim, b + overlap)),
        )
        for a, b in pairwise(edges)
        if b > 0 and a < length
    ]


def crop_tile(frames: Tensor, rows: slice, columns: slice) -> Tensor:
    """Crop as floats. Edge pixels are replicated, as zero padding would leave a visible rim."""
    height, width = frames.shape[-2:]
    inside = frames[..., max(0, rows.start) : rows.stop, max(0, columns.start) : columns.stop]
    beyond = -columns.start, columns.stop - width, -rows.start, rows.stop - height
    return pad_edges(to_float_images(inside), *(max(0, x) for x in beyond))


def to_hr(part: slice, scale: int, origin: int = 0) -> slice:
    """Convert a slice of LR pixels to HR pixels, counted from the LR position `origin`."""
    return slice(scale * (part.start - origin), scale * (part.stop - origin))
