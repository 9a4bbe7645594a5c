"""Bringing object masks to one form: 0 for the background, a label for each object, and `VOID`."""

import numpy as np

from common.logging import warn_once
from data.soft_edges import count_values

VOID = 255
"""The label of pixels that are not scored, such as the outlines in Pascal VOC's masks."""
MAX_LABELS = 64
"""A mask has fewer labels than this, so 255 beside such small numbers is no object."""

_VOID_CODES = (-1, 255, 65535)
_VOC_OUTLINE = 0xE0E0C0
_GREY = 0x010101


def find_void(codes: np.ndarray) -> np.ndarray:
    """Mark the void pixels of a mask. In one of only 0 and 255, or of spread greys, 255 is none."""
    is_marked = np.isin(codes, _VOID_CODES)
    has_small_labels = 0 < codes[~is_marked].max(initial=0) < MAX_LABELS
    return (codes < 0) | (codes == _VOC_OUTLINE) | (is_marked & has_small_labels)


def with_black_background(codes: np.ndarray, is_rgb: bool, name: str) -> np.ndarray:
    """In a mask that has no 0, give that code to a grey that lies along most of the border."""
    if (codes == 0).any():
        return codes
    border = np.concatenate([codes[..., [0, -1], :].ravel(), codes[..., [0, -1]].ravel()])
    code, pixels = count_values(border).most_common(1)[0]
    is_grey = code % _GREY == 0 if is_rgb else MAX_LABELS <= code < 256
    if is_grey and 2 * pixels > len(border):
        level = code // _GREY if is_rgb else code
        warn_once(f"{name} has no black, so its grey of {level} is the background", "grey mask")
        return np.where(codes == code, 0, codes)
    warn_once(f"{name} has no 0 or black for a background, so all of it counts as objects", "no 0")
    return codes


def merge_object_masks(masks: np.ndarray) -> np.ndarray:
    """Convert (objects, ...) binary masks to one label map.

    If they cover every pixel, the first is the background, as in DeepMind's multi-object datasets.
    """
    inside = masks > masks.max() / 2
    is_covered = inside.any(axis=0)
    if is_covered.all() and len(inside) > 1:
        inside, is_covered = inside[1:], inside[1:].any(axis=0)
    return np.where(is_covered, inside.argmax(axis=0) + 1, 0)


def as_label_maps(masks: np.ndarray, size: tuple[int, ...], name: str) -> np.ndarray:
    """Convert stored masks to uint8 (views, height, width), or raise a `ValueError`.

    A view has a label map, or a binary mask of `size` for each object, first or last in its axes.
    """
    shape = masks.shape
    masks = masks[..., 0] if masks.ndim == 5 and shape[4] == 1 else masks
    masks = masks[:, :, 0] if masks.ndim == 5 and shape[2] == 1 else masks
    if masks.ndim == 4 and masks.size:
        is_last = masks.shape[1:3] == size and (masks.shape[2:] != size or masks.shape[3] == 1)
        layers = np.moveaxis(masks, 3 if is_last or masks.shape[3] == 1 else 1, 0)
        is_binary = masks.max() <= 1 or np.isin(masks, (0, masks.max())).all()
        may_be_rgb = is_last and len(layers) == 3 and ((layers != 0).sum(axis=0) > 1).any()
        if len(layers) == 1:
            masks = layers[0]
        elif is_binary and not may_be_rgb:
            masks = merge_object_masks(layers)
    if masks.ndim != 3 or not -1 <= masks.min() <= masks.max() <= 255:
        raise ValueError(
            f"its masks are {shape}, not (views, height, width) labels in 0..255, or "
            "(views, objects, height, width) binary masks"
        )
    labels = with_black_background(masks.astype(np.int16), False, f"a mask of {name}")
    void = find_void(labels)
    if ((labels == VOID) & ~void).any():  # an object, which needs a label that none has
        labels[labels == VOID] = np.setdiff1d(np.arange(1, VOID), labels).max(initial=1)
    return np.where(void, VOID, labels).astype(np.uint8)
