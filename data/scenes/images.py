"""Images without cameras, with or without masks. Each is read as a scene of one view."""

from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ImageOps

from common.errors import UserError
from common.logging import counted, log
from data.images import open_image, read_image
from data.scenes.base import PosedScene, SceneSource
from data.soft_edges import (
    BLURRED_MASK_ADVICE,
    COLOUR_TOLERANCE,
    JPEG_MASK_ADVICE,
    count_values,
    edge_blends,
    is_blurred,
    sharpen_mask,
)

_MASK_WORDS = {
    word + end for word in ("mask", "label", "annotation", "segmentation") for end in ("", "s")
}
_IMAGE_WORDS = {"image", "images", "img", "imgs", "rgb"}


def read_labels(file: Path | BinaryIO, name: str) -> np.ndarray:
    """Read a mask as integers: palette indices, grey levels, or a code per colour. Black is 0."""
    with open_image(file, name) as stored:
        lossy, image = stored.format == "JPEG", ImageOps.exif_transpose(stored)
        if image.mode in ("RGBA", "LA") and image.convert("RGB").getcolors(1):
            image = image.getchannel("A")  # the colour is uniform, so alpha holds the mask
        image = image.convert("RGB") if len(image.getbands()) > 1 else image
        values = np.atleast_3d(np.asarray(image))
    if values.dtype == np.uint8 and image.mode != "P":
        # Repair edges that antialiasing or JPEG compression has blended.
        repaired = sharpen_mask(values, lossy)
        if repaired is None and lossy:
            raise UserError(f"{name} {JPEG_MASK_ADVICE}")
        values = values if repaired is None else repaired
        # In a JPEG, a colour that is nearly black is the background.
        near_black = values.max(axis=2, keepdims=True) < COLOUR_TOLERANCE * lossy
        values = np.where(near_black, 0, values)
    codes = values.astype(int) @ 256 ** np.arange(values.shape[2])[::-1]
    counts = count_values(codes)
    if is_blurred(counts, count_values(edge_blends(codes))):
        raise UserError(f"{name} has {len(counts)} values, {BLURRED_MASK_ADVICE}")
    return codes


def renumber_labels(values: np.ndarray, name: str) -> np.ndarray:
    """Renumber a mask's values consecutively, keeping 0 for the background."""
    found = np.union1d(values, 0)
    if len(found) > 64:
        raise UserError(f"{name} has {len(found)} values: a mask must not be smoothed or a JPEG.")
    return np.searchsorted(found, values).astype(np.uint8)


def image_scene(name: str, image: Path | BinaryIO, mask: Path | BinaryIO | None) -> PosedScene:
    """Read an image and its mask as a scene of one view, whose camera has no entries."""
    pixels, labels = read_image(image, name, over=255), None
    if mask is not None:
        mask_name = str(mask) if isinstance(mask, Path) else f"the mask of {name}"
        labels = renumber_labels(read_labels(mask, mask_name), mask_name)
        if labels.shape != pixels.shape[:2]:
            raise UserError(f"{name} is {pixels.shape[:2]}, but its mask is {labels.shape}.")
    masks = None if labels is None else labels[None]
    return PosedScene(np.zeros((1, 0), np.float32), pixels[None], masks=masks)


def _role_and_key(path: Path) -> tuple[bool, tuple[str, ...]]:
    """Whether a file is a mask, and a key that an image shares with its mask.

    The key is the path without words such as `images` and `mask`.
    """
    folders = [folder.lower() for folder in path.parent.parts]
    words = path.stem.replace("-", "_").split("_")
    is_mask = bool(_MASK_WORDS.intersection(folders)) or words[-1].lower() == "mask"
    kept = [w for w in [*folders, *words] if w.lower() not in _MASK_WORDS | _IMAGE_WORDS]
    return is_mask, tuple(kept)


class ImageScenes(SceneSource):
    """Image files, each paired with its mask if it has one.

    A mask has the name of its image, and either lies in a folder such as `masks` or ends in
    `_mask`.
    """

    def __init__(self, paths: Sequence[Path], root: Path) -> None:
        keyed = [(*_role_and_key(path.relative_to(root)), path) for path in paths]
        masks = {key: path for is_mask, key, path in keyed if is_mask}
        self._pairs = [(path, masks.get(key)) for is_mask, key, path in keyed if not is_mask]
        unpaired = [path for path, mask in self._pairs if mask is None]
        if masks and unpaired:
            log.warning(f"{counted(len(unpaired), 'image')} without a mask, such as {unpaired[0]}")

    def __len__(self) -> int:
        return len(self._pairs)

    def scene(self, index: int) -> PosedScene:
        return image_scene(self.name(index), *self._pairs[index])

    def name(self, index: int) -> str:
        return str(self._pairs[index][0])
