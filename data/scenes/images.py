"""Pictures without cameras, each a scene of one view, with or without masks."""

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


class ImageScenes(SceneSource):
    """A mask has its picture's name, in a folder such as `masks`, or with `_mask` added."""

    def __init__(self, paths: Sequence[Path], root: Path) -> None:
        keyed = [(*_role_and_key(path.relative_to(root)), path) for path in paths]
        masks = {key: path for is_mask, key, path in keyed if is_mask}
        self._pairs = [(path, masks.get(key)) for is_mask, key, path in keyed if not is_mask]
        if masks and (bare := [path for path, mask in self._pairs if mask is None]):
            log.warning(f"{counted(len(bare), 'picture')} without a mask, such as {bare[0]}")

    def __len__(self) -> int:
        return len(self._pairs)

    def scene(self, index: int) -> PosedScene:
        return image_scene(self.name(index), *self._pairs[index])

    def name(self, index: int) -> str:
        return str(self._pairs[index][0])


def image_scene(name: str, image: Path | BinaryIO, mask: Path | BinaryIO | None) -> PosedScene:
    """A scene whose one camera has no entries."""
    pixels, labels = read_image(image, name, over=255), None
    if mask is not None:
        called = str(mask) if isinstance(mask, Path) else f"the mask of {name}"
        labels = renumber_labels(read_labels(mask, called), called)
        if labels.shape != pixels.shape[:2]:
            raise UserError(f"{name} is {pixels.shape[:2]}, but its mask is {labels.shape}.")
    masks = None if labels is None else labels[None]
    return PosedScene(np.zeros((1, 0), np.float32), pixels[None], masks=masks)


def read_labels(file: Path | BinaryIO, name: str) -> np.ndarray:
    """A mask's indices or grey levels, or a number for each colour; black is 0."""
    with open_image(file, name) as stored:
        lossy, image = stored.format == "JPEG", ImageOps.exif_transpose(stored)
        if image.mode in ("RGBA", "LA") and image.convert("RGB").getcolors(1):
            image = image.getchannel("A")  # one colour: the shape is in the transparency
        image = image.convert("RGB") if len(image.getbands()) > 1 else image
        values = np.atleast_3d(np.asarray(image))
    if values.dtype == np.uint8 and image.mode != "P":
        mended = sharpen_mask(values, lossy)
        if mended is None and lossy:
            raise UserError(f"{name} {JPEG_MASK_ADVICE}")
        values = values if mended is None else mended
        values = np.where(
            values.max(axis=2, keepdims=True) < COLOUR_TOLERANCE * lossy, 0, values
        )  # black
    codes = values.astype(int) @ 256 ** np.arange(values.shape[2])[::-1]
    if is_blurred(counts := count_values(codes), count_values(edge_blends(codes))):
        raise UserError(f"{name} has {len(counts)} values, {BLURRED_MASK_ADVICE}")
    return codes


def renumber_labels(values: np.ndarray, name: str) -> np.ndarray:
    """A mask's values as 0 for the background, and then 1, 2 and so on."""
    if len(found := np.union1d(values, 0)) > 64:
        raise UserError(f"{name} has {len(found)} values: a mask must not be smoothed or a JPEG.")
    return np.searchsorted(found, values).astype(np.uint8)


def _role_and_key(path: Path) -> tuple[bool, tuple[str, ...]]:
    """Whether a file is a mask, and its path without the words for the two roles."""
    folders = [folder.lower() for folder in path.parent.parts]
    words = path.stem.replace("-", "_").split("_")
    is_mask = bool(_MASK_WORDS.intersection(folders)) or words[-1].lower() == "mask"
    kept = [w for w in [*folders, *words] if w.lower() not in _MASK_WORDS | _IMAGE_WORDS]
    return is_mask, tuple(kept)
