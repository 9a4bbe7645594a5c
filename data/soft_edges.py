"""Label maps whose edges were anti-aliased, or blurred by JPEG: mended if that is safe."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

COLOUR_TOLERANCE = 24
"""Levels between a class's colour and one that is taken for it."""
BLURRED_MASK_ADVICE = (
    "many of them only on edges: anti-aliasing, smooth resizing and JPEG blur classes. "
    "Export label maps as PNG or GeoTIFF, and resize them by the nearest neighbour."
)
"""Follows a count of values in a message."""
JPEG_MASK_ADVICE = (
    "is a JPEG, which has blurred its classes beyond mending. Export it as PNG or GeoTIFF."
)

_THIN = 3  # pixels from a solid class, within which another colour can be an edge
_BLENDS = 6  # fewer colours than this on the edges are taken for classes
_BLOCK = 8  # of JPEG: so far does an edge ring


def patch_interiors(codes: np.ndarray, side: int = 3) -> np.ndarray:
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


def edge_blends(codes: np.ndarray) -> np.ndarray:
    """The codes that lie between their two neighbours' in a row or a column, as blends do."""
    padded = np.pad(codes, 1, "edge")
    left, right, above, below = (
        np.sign(padded[y:, x:][: len(codes), : codes.shape[1]] - codes)
        for y, x in [(1, 0), (1, 2), (0, 1), (2, 1)]
    )
    return codes[(left * right < 0) | (above * below < 0)]


def count_values(codes: np.ndarray) -> Counter[int]:
    """How often each occurs."""
    found, counts = np.unique(codes, return_counts=True)
    return Counter(dict(zip(found.tolist(), counts.tolist(), strict=True)))


def is_blurred(counts: Mapping[int, int], sloping: Mapping[int, int]) -> bool:
    """Whether several of the values, and a fair share of them, occur almost only on slopes."""
    blends = [code for code, pixels in counts.items() if sloping.get(code, 0) > 0.8 * pixels]
    return len(blends) >= max(3, len(counts) / 3)


def sharpen_mask(pixels: np.ndarray, lossy: bool) -> np.ndarray | None:
    """uint8 (height, width, 1 or 3) with each blended pixel given to a class beside it.

    None unless the classes' colours are far apart, and all else lies on the edges between them.
    """
    codes = pixels.astype(np.int32) @ 256 ** np.arange(pixels.shape[2], dtype=np.int32)
    found, first = np.unique(codes, return_index=True)
    if len(found) < (2 if lossy else 2 + _BLENDS):
        return pixels if lossy else None
    colours = pixels.reshape(codes.size, -1)[first].astype(float)
    solid, areas = np.unique(patch_interiors(codes, 5 if lossy else 3), return_counts=True)
    sure = np.isin(solid, patch_interiors(codes, 2 * _BLOCK + 1) if lossy else solid)
    palette = _palette(colours[found.searchsorted(solid)], areas, sure)
    if palette is None or (len(found) < len(palette) + _BLENDS and not lossy):
        return None

    from scipy import ndimage
    from scipy.spatial import KDTree

    places, tree = found.searchsorted(codes), KDTree(palette)
    apart, nearest = (x[places] for x in tree.query(colours))
    near = tree.query(palette, 2)[0][:, 1].min() / 4
    known = apart <= near
    sources = ndimage.distance_transform_edt(~known, return_distances=False, return_indices=True)

    def around(side: int) -> tuple[np.ndarray, np.ndarray]:
        return (
            ndimage.minimum_filter(np.where(known, nearest, len(palette)), side),
            ndimage.maximum_filter(np.where(known, nearest, -1), side),
        )

    # A class too thin to fill a patch is no blend of two others, or does not lie between them.
    blends = np.linspace(palette[:, None], palette, 32).reshape(-1, pixels.shape[2])
    is_blend = (KDTree(blends).query(colours)[0] <= max(near, 2 * COLOUR_TOLERANCE * lossy))[places]
    between, close_by = (np.less(*around(2 * x + 1)) for x in (_THIN, _BLOCK))
    strays = (~known & ~between) | ((apart > COLOUR_TOLERANCE * lossy) & ~close_by)
    if np.ptp(palette, axis=1).max() > COLOUR_TOLERANCE:  # among greys, any level is a blend
        strays &= ~is_blend
    if strays.sum() > max(_BLOCK, codes.size // 5000):
        return None
    if not lossy and (len(np.unique(codes[~known])) < 3 or is_blend[apart > 0].mean() < 0.9):
        return None
    # Of the classes around a pixel, the one whose colour is the nearest to its own.
    beside = nearest[tuple(sources)]
    choices = np.stack(
        [np.where(between, x, beside)[~known] for x in (beside, *around(2 * _THIN + 1))]
    )
    misses = np.square(palette[choices] - pixels[~known]).sum(axis=-1)
    nearest[~known] = np.take_along_axis(choices, misses.argmin(axis=0)[None], axis=0)[0]
    return palette.astype(np.uint8)[nearest]


def _palette(colours: np.ndarray, areas: np.ndarray, sure: np.ndarray) -> np.ndarray | None:
    """The classes among colours that fill patches. One that is not `sure` may be slightly off."""
    kept: list[int] = []
    for number in np.argsort(-areas, kind="stable"):
        apart = np.linalg.norm(colours[kept] - colours[number], axis=1).min(initial=np.inf)
        if apart > COLOUR_TOLERANCE:
            kept.append(number)
        elif sure[number] or (
            apart > _BLOCK and np.ptp(colours, axis=1).max() <= COLOUR_TOLERANCE
        ):  # greys
            return None
    return colours[kept] if 2 <= len(kept) <= 64 else None
