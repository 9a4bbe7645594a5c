"""From the arrays that files hold to a scene, and from a scene to the arrays that a model takes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from common.errors import UserError, reason
from data.images import centre_crop, fit
from data.levels import as_bytes, channels_last
from data.scenes import Lazy, Pictures, Scene
from data.worlds import world_of


def scene_of(
    name: str,
    cameras: Any,
    images: Any,
    read: Callable[[Any], np.ndarray] | None = None,
    **others: Any,
) -> Scene:
    """A scene, checked. Pictures are an array, or a list for `read`."""
    try:
        cameras = _as_cameras(np.asarray(cameras, np.float32), len(images))
        layers = {"images": images, **{k: v for k, v in others.items() if v is not None}}
        for role, layer in layers.items():
            if len(layer) != len(cameras):
                raise ValueError(f"it has {len(cameras)} cameras, but {len(layer)} {role}")
            if read and isinstance(layer, list):
                layers[role] = Lazy(read, layer)
            else:
                layers[role] = (_as_masks if role == "masks" else _as_pixels)(np.asarray(layer))
        if "masks" in layers and layers["masks"][0].shape != layers["images"][0].shape[:2]:
            raise ValueError("its masks are not of its images' size")
    except (TypeError, ValueError) as error:
        raise UserError(f"{name} is not a posed scene: {reason(error)}.") from error
    return Scene(cameras, **layers)


def gather(pictures: Pictures, views: Sequence[int], size: tuple[int, int], channels: int) -> Any:
    """(views, height, width, channels) of uint8, cropped to the shape of `size` and resized."""
    if isinstance(pictures, np.ndarray) and pictures.shape[1:] == (*size, channels):
        return pictures[views]
    return np.stack([_fitted(pictures[view], size, channels) for view in views])


def gather_masks(masks: Pictures, views: Sequence[int], size: tuple[int, int]) -> np.ndarray:
    """(views, height, width), cropped as pictures are, with the label at each pixel's centre."""

    def fitted(mask: np.ndarray) -> np.ndarray:
        mask = centre_crop(mask, size)
        steps = (
            (2 * np.arange(n) + 1) * old // (2 * n) for n, old in zip(size, mask.shape, strict=True)
        )
        return mask[np.ix_(*steps)]

    return np.stack([fitted(masks[view]) for view in views])


def _fitted(pixels: np.ndarray, size: tuple[int, int], channels: int) -> np.ndarray:
    if {pixels.shape[2], channels} <= {1, 3}:
        return fit(pixels, size, channels)
    if pixels.shape[2] < channels:
        raise UserError(f"the pictures have {pixels.shape[2]} channels, and {channels} are wanted.")
    return np.concatenate([fit(pixels[..., c : c + 1], size, 1) for c in range(channels)], axis=2)


def _as_cameras(stored: np.ndarray, views: int) -> np.ndarray:
    if not (views and stored.size and np.isfinite(stored).all()):
        raise ValueError("it has no views, or a camera that is not finite")
    if stored.shape[1:] == (16,) and (stored[:, 12:] == (0, 0, 0, 1)).all():
        stored = stored.reshape(-1, 4, 4)
    if stored.shape[1:] in ((3, 4), (4, 4)):  # from camera to world, looking along -z
        if not np.linalg.det(stored[:, :3, :3]).all():
            raise ValueError("a camera's matrix holds no rotation")
        return world_of(stored[:, :3]).cameras(stored[:, :3])
    if stored.size % views or (stored.ndim > 1 and stored.shape[-2] != views):
        raise ValueError(f"it has {views} images, but cameras of shape {stored.shape}")
    cameras = stored.reshape(views, -1)
    if cameras.shape[1] == 7:  # a position, then the cosine and sine of the yaw and of the pitch
        cos, sin = cameras[:, 3::2], cameras[:, 4::2]
        if np.allclose(np.hypot(cos, sin), 1, atol=1e-3):
            yaw, pitch = np.arctan2(sin, cos).T
            return np.c_[cameras[:, :3], yaw % np.float32(2 * np.pi), pitch]
    return cameras


def _as_pixels(images: np.ndarray) -> np.ndarray:
    images = images[..., None] if images.ndim == 3 else channels_last(images)
    if images.ndim != 4 or not images.size or images.shape[3] > max(4, min(images.shape[1:3]) - 1):
        raise ValueError(f"its images are {images.shape}, not (views, height, width, channels)")
    try:
        return as_bytes(images)
    except ValueError as error:
        raise ValueError(f"its images have {error}") from error


def _as_masks(masks: np.ndarray) -> np.ndarray:
    masks = channels_last(masks)
    masks = masks[..., 0] if masks.shape[3:] == (1,) else masks
    if masks.ndim != 3 or not 0 <= masks.min() <= masks.max() <= 255:
        raise ValueError(
            f"its masks are {masks.shape}, not (views, height, width) labels in 0..255"
        )
    return masks.astype(np.uint8)
