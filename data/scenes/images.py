"""Images without cameras, with or without masks. Each is read as a scene of one view."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ImageOps

from common.errors import UserError
from common.flags import reading_options
from common.logging import counted, log
from data.images import open_image, read_image
from data.scenes.base import PosedScene, SceneSource
from data.scenes.masks import MAX_LABELS, VOID, find_void, merge_object_masks, with_black_background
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
    is_rgb = values.shape[2] == 3
    if is_rgb and (values == values[..., :1]).all():  # numbers or greys, saved as RGB
        codes, is_rgb = values[..., 0].astype(int), False
    return with_black_background(codes, is_rgb, name)


def renumber_labels(values: np.ndarray, name: str) -> np.ndarray:
    """Renumber a mask's values consecutively, keeping 0 for the background and marking void."""
    void = find_void(values)
    found = np.union1d(values[~void], 0)
    if len(found) > MAX_LABELS:
        raise UserError(f"{name} has {len(found)} values: a mask must not be smoothed or a JPEG.")
    return np.where(void, VOID * (len(found) > 1), np.searchsorted(found, values)).astype(np.uint8)


def image_scene(
    name: str, image: Path | BinaryIO, mask: Path | BinaryIO | list[Path] | None
) -> PosedScene:
    """Read an image as a scene of one view, whose camera has no entries.

    `mask` is a label map, or a list with a binary mask for each object.
    """
    pixels, layers, masks = read_image(image, name, over=255), [], None
    for file in mask if isinstance(mask, list) else filter(None, [mask]):
        mask_name = str(file) if isinstance(file, Path) else f"the mask of {name}"
        layers.append(read_labels(file, mask_name))
        if layers[-1].shape != pixels.shape[:2]:
            raise UserError(f"{name} is {pixels.shape[:2]}, but its mask is {layers[-1].shape}.")
    if layers:
        labels = merge_object_masks(np.array(layers) != 0) if layers[1:] else layers[0]
        masks = renumber_labels(labels, mask_name)[None]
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
    `_mask`. The masks of single objects add a part to that name: `a_mask_1.png`, `masks/a/1.png`.
    """

    def __init__(self, paths: Sequence[Path], root: Path) -> None:
        keyed = [(*_role_and_key(path.relative_to(root)), path) for path in paths]
        images = {key for is_mask, key, _ in keyed if not is_mask}
        for number, (_, key, path) in enumerate(keyed):
            is_numbered = re.search(r"[_-]mask[_-]\d+$", path.stem.lower()) and key[:-1] in images
            if is_numbered and not reading_options().legacy:
                keyed[number] = True, key, path
                images.discard(key)
        parts = defaultdict(list)
        for is_mask, key, path in keyed:
            if is_mask and key not in images:
                parts[key[:-1]].append(path)
        masks = parts | {key: [path] for is_mask, key, path in keyed if is_mask and key in images}

        def mask_of(key: tuple[str, ...]) -> list[Path] | None:
            is_in_own_folder = key[-2:-1] == key[-1:]  # a/images/a.png, beside a/masks/
            return masks.get(key) or (masks.get(key[:-1]) if is_in_own_folder else None)

        self._pairs = [(path, mask_of(key)) for is_mask, key, path in keyed if not is_mask]
        unpaired = [path for path, mask in self._pairs if mask is None]
        if masks and unpaired:
            log.warning(f"{counted(len(unpaired), 'image')} without a mask, such as {unpaired[0]}")

    def __len__(self) -> int:
        return len(self._pairs)

    def scene(self, index: int) -> PosedScene:
        return image_scene(self.name(index), *self._pairs[index])

    def name(self, index: int) -> str:
        return str(self._pairs[index][0])
