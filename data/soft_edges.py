"""Label maps whose edges were anti-aliased, or blurred by JPEG: mended if that is safe."""

from collections.abc import Collection, Mapping

import numpy as np

NEAR = 24
"""Levels between a class's colour and one that is taken for it."""
BLURRED = (
    "most of them only on edges: anti-aliasing, smooth resizing and JPEG blur classes. "
    "Export label maps as PNG or GeoTIFF, and resize them by the nearest neighbour."
)
"""Follows a count of values in a message."""
JPEG_MASK = "is a JPEG, which has blurred its classes beyond mending. Export it as PNG or GeoTIFF."

_THIN = 3  # pixels from a solid class, within which another colour can be an edge
_BLENDS = 6  # fewer colours than this on the edges are taken for classes
_PLAUSIBLE = 16  # classes that are believed, whatever their shapes


def inside(codes: np.ndarray, side: int = 3) -> np.ndarray:
    """The code at the middle of each square of this side that has one code all over."""
    if min(codes.shape) < side:
        return codes.ravel()[:0]
    flat = np.ones(codes.shape, bool)
    for _ in range(2):  # along the rows, and then the columns
        count, middle = len(codes) - side + 1, side // 2
        steps = [slice(start, start + count) for start in range(side)]
        flat = np.all([flat[step] & (codes[step] == codes[steps[middle]]) for step in steps], 0).T
        codes = codes[steps[middle]].T
    return codes[flat]


def is_blurred(counts: Mapping[int, int], solid: Collection[int]) -> bool:
    """Whether many values, with few pixels in all, never fill a patch."""
    thin = [pixels for code, pixels in counts.items() if code not in solid]
    many = len(counts) > _PLAUSIBLE and 2 * len(thin) > len(counts)
    return many and 2 * sum(thin) < sum(counts.values())


def sharpened(pixels: np.ndarray, lossy: bool) -> np.ndarray | None:
    """uint8 (height, width, 1 or 3) with each blended pixel given to a class beside it.

    None unless the classes' colours are far apart, and all else lies on the edges between them.
    """
    codes = pixels.astype(np.int32) @ 256 ** np.arange(pixels.shape[2], dtype=np.int32)
    found, first = np.unique(codes, return_index=True)
    if len(found) < (2 if lossy else 2 + _BLENDS):
        return pixels if lossy else None
    colours = pixels.reshape(codes.size, -1)[first].astype(float)
    solid, areas = np.unique(inside(codes, 5 if lossy else 3), return_counts=True)
    palette = _palette(colours[found.searchsorted(solid)], areas, lossy)
    if palette is None or (len(found) < len(palette) + _BLENDS and not lossy):
        return None

    from scipy import ndimage
    from scipy.spatial import KDTree

    places, tree = found.searchsorted(codes), KDTree(palette)
    apart, nearest = (x[places] for x in tree.query(colours))
    near = tree.query(palette, 2)[0][:, 1].min() / 4
    known = apart <= near
    reach, sources = ndimage.distance_transform_edt(~known, return_indices=True)

    def around(side: int) -> tuple[np.ndarray, np.ndarray]:
        return (
            ndimage.minimum_filter(np.where(known, nearest, len(palette)), side),
            ndimage.maximum_filter(np.where(known, nearest, -1), side),
        )

    if reach.max() > _THIN:
        return None
    if not lossy:  # a thin class of a sharp map is no blend, or does not lie between two others
        blends = np.linspace(palette[:, None], palette, 32).reshape(-1, pixels.shape[2])
        is_blend = (KDTree(blends).query(colours)[0] <= near)[places]
        if (is_blend & np.less(*around(4 * _THIN - 1)))[apart > 0].mean() < 0.9:
            return None
    # Of the classes around a pixel, the one whose colour is the nearest to its own.
    choices = np.stack([x[~known] for x in (nearest[tuple(sources)], *around(2 * _THIN + 1))])
    misses = np.square(palette[choices] - pixels[~known]).sum(axis=-1)
    nearest[~known] = np.take_along_axis(choices, misses.argmin(axis=0)[None], axis=0)[0]
    return palette.astype(np.uint8)[nearest]


def _palette(colours: np.ndarray, areas: np.ndarray, lossy: bool) -> np.ndarray | None:
    """The classes among colours that fill patches. JPEG leaves a few patches slightly off."""
    kept: list[int] = []
    for number in np.argsort(-areas, kind="stable"):
        close = [k for k in kept if np.linalg.norm(colours[k] - colours[number]) <= NEAR]
        if close and not (lossy and 4 * areas[number] < areas[close[0]]):
            return None
        kept += [number] * (not close)
    return colours[kept] if 2 <= len(kept) <= 64 else None
