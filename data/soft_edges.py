"""Detecting label maps with anti-aliased or JPEG-blurred edges, and repairing them if it is safe.

A "code" is a pixel's value or colour as one integer. A "blend" is a mixture of two class colours.
"""

from collections import Counter
from collections.abc import Mapping

import numpy as np

COLOUR_TOLERANCE = 24
"""Largest distance, in 8-bit levels, at which a colour still counts as a class's colour."""
BLURRED_MASK_ADVICE = (
    "many of them only on edges: anti-aliasing, smooth resizing and JPEG blur classes. "
    "Export label maps as PNG or GeoTIFF, and resize them with nearest-neighbour interpolation."
)
"""The end of an error message, which follows the number of values in a blurred label map."""
JPEG_MASK_ADVICE = (
    "is a JPEG, which has blurred its classes beyond repair. Export it as PNG or GeoTIFF."
)
"""The end of an error message, which follows the name of a JPEG label map."""

_EDGE_RADIUS = 3  # a blend lies within this many pixels of the classes on either side
_MIN_BLENDS = 6  # if the edges have fewer colours than this, those colours are classes
_JPEG_BLOCK = 8  # JPEG's block size, which is how far ringing spreads from an edge


def count_values(codes: np.ndarray) -> Counter[int]:
    """Count how often each code occurs."""
    found, counts = np.unique(codes, return_counts=True)
    return Counter(dict(zip(found.tolist(), counts.tolist(), strict=True)))


def patch_interiors(codes: np.ndarray, side: int = 3) -> np.ndarray:
    """The code at the centre of every `side` x `side` patch that has a single code."""
    if min(codes.shape) < side:
        return codes.ravel()[:0]
    uniform = np.ones(codes.shape, bool)
    for _ in range(2):  # along the rows, and then the columns
        count, middle = len(codes) - side + 1, side // 2
        steps = [slice(start, start + count) for start in range(side)]
        uniform = np.all(
            [uniform[step] & (codes[step] == codes[steps[middle]]) for step in steps], 0
        ).T
        codes = codes[steps[middle]].T
    return codes[uniform]


def edge_blends(codes: np.ndarray) -> np.ndarray:
    """The codes of pixels that lie strictly between their two neighbours in a row or a column."""
    padded = np.pad(codes, 1, "edge")
    left, right, above, below = (
        np.sign(padded[y:, x:][: len(codes), : codes.shape[1]] - codes)
        for y, x in [(1, 0), (1, 2), (0, 1), (2, 1)]
    )
    return codes[(left * right < 0) | (above * below < 0)]


def is_blurred(counts: Mapping[int, int], sloping: Mapping[int, int]) -> bool:
    """Whether at least three of the values, and a third of them, occur almost only as blends.

    `counts` has each value's number of pixels, and `sloping` the number that `edge_blends` found.
    """
    blends = [code for code, pixels in counts.items() if sloping.get(code, 0) > 0.8 * pixels]
    return len(blends) >= max(3, len(counts) / 3)


def _find_palette(colours: np.ndarray, areas: np.ndarray, certain: np.ndarray) -> np.ndarray | None:
    """Choose the class colours among those that fill patches, or None if they are ambiguous.

    A colour close to a more common one is taken for noise, unless it is `certain` to be a class.
    """
    all_grey = np.ptp(colours, axis=1).max(initial=0) <= COLOUR_TOLERANCE
    kept: list[int] = []
    for index in np.argsort(-areas, kind="stable"):
        distance = np.linalg.norm(colours[kept] - colours[index], axis=1).min(initial=np.inf)
        if distance > COLOUR_TOLERANCE:
            kept.append(index)
        elif certain[index] or (distance > _JPEG_BLOCK and all_grey):
            return None
    return colours[kept] if 2 <= len(kept) <= 64 else None


def sharpen_mask(pixels: np.ndarray, lossy: bool) -> np.ndarray | None:
    """Repair a uint8 (height, width, 1 or 3) mask: give each blended pixel a neighbouring class.

    `lossy` means that the mask was a JPEG. Returns None unless the class colours are far apart and
    all other colours lie on the edges between them.
    """
    codes = pixels.astype(np.int32) @ 256 ** np.arange(pixels.shape[2], dtype=np.int32)
    unique_codes, first = np.unique(codes, return_index=True)
    if len(unique_codes) < (2 if lossy else 2 + _MIN_BLENDS):
        return pixels if lossy else None

    # The class colours are those that fill whole patches.
    colours = pixels.reshape(codes.size, -1)[first].astype(float)
    solid, areas = np.unique(patch_interiors(codes, 5 if lossy else 3), return_counts=True)
    certain = np.isin(solid, patch_interiors(codes, 2 * _JPEG_BLOCK + 1) if lossy else solid)
    palette = _find_palette(colours[unique_codes.searchsorted(solid)], areas, certain)
    if palette is None or (len(unique_codes) < len(palette) + _MIN_BLENDS and not lossy):
        return None

    from scipy import ndimage
    from scipy.spatial import KDTree

    # A pixel's class is known if its colour is close to that of a class.
    colour_index, tree = unique_codes.searchsorted(codes), KDTree(palette)
    distance, nearest = (x[colour_index] for x in tree.query(colours))
    tolerance = tree.query(palette, 2)[0][:, 1].min() / 4
    known = distance <= tolerance
    sources = ndimage.distance_transform_edt(~known, return_distances=False, return_indices=True)

    def class_range(side: int) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and the highest known class in the window around each pixel."""
        return (
            ndimage.minimum_filter(np.where(known, nearest, len(palette)), side),
            ndimage.maximum_filter(np.where(known, nearest, -1), side),
        )

    # Give up if there may be a class too thin to fill a patch. Its pixels are outliers: they are
    # not a blend of two other classes, or do not lie between them.
    blends = np.linspace(palette[:, None], palette, 32).reshape(-1, pixels.shape[2])
    blend_distance = KDTree(blends).query(colours)[0]
    is_blend = (blend_distance <= max(tolerance, 2 * COLOUR_TOLERANCE * lossy))[colour_index]
    between, near_edge = (np.less(*class_range(2 * x + 1)) for x in (_EDGE_RADIUS, _JPEG_BLOCK))
    outliers = (~known & ~between) | ((distance > COLOUR_TOLERANCE * lossy) & ~near_edge)
    if np.ptp(palette, axis=1).max() > COLOUR_TOLERANCE:  # among greys, any level is a blend
        outliers &= ~is_blend
    if outliers.sum() > max(_JPEG_BLOCK, codes.size // 5000):
        return None
    if not lossy and (len(np.unique(codes[~known])) < 3 or is_blend[distance > 0].mean() < 0.9):
        return None

    # Give each remaining pixel the neighbouring class whose colour is nearest to its own.
    closest_known = nearest[tuple(sources)]
    neighbours = (closest_known, *class_range(2 * _EDGE_RADIUS + 1))
    candidates = np.stack([np.where(between, x, closest_known)[~known] for x in neighbours])
    errors = np.square(palette[candidates] - pixels[~known]).sum(axis=-1)
    nearest[~known] = np.take_along_axis(candidates, errors.argmin(axis=0)[None], axis=0)[0]
    return palette.astype(np.uint8)[nearest]


def snap_to_colours(pixels: np.ndarray, palette: np.ndarray, lossy: bool) -> np.ndarray | None:
    """Give each pixel of a soft (height, width, 1 or 3) mask the nearest colour of `palette`.

    Returns None if the mask is sharp, or if it has a class that is not in `palette`.
    """
    if len(palette) < 2:
        return None
    from scipy.spatial import KDTree

    codes = pixels.astype(np.int64) @ 65536 ** np.arange(pixels.shape[2], dtype=np.int64)
    unique_codes, first, counts = np.unique(codes, return_index=True, return_counts=True)
    colours, tree = pixels.reshape(codes.size, -1)[first], KDTree(palette)
    distance, nearest = tree.query(colours)
    spacing = tree.query(palette, 2)[0][:, 1].min()
    others = unique_codes[distance > 0]
    if lossy:
        is_soft = spacing > COLOUR_TOLERANCE
    else:
        sloping = np.isin(edge_blends(codes), others).sum()
        is_soft = len(others) >= 3 and sloping > counts[distance > 0].sum() / 3
    in_patch = np.isin(unique_codes, patch_interiors(codes, _JPEG_BLOCK + 1))
    if not is_soft or (distance[in_patch] > min(COLOUR_TOLERANCE, spacing / 4)).any():
        return None
    return palette.astype(pixels.dtype)[nearest[unique_codes.searchsorted(codes)]]
