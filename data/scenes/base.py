"""Posed scenes, however they are stored."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from common.errors import UserError, reason
from common.logging import counted, log
from common.sampling import BlockShuffle
from common.viewpoints import focus_point, look_along
from data.images import as_bytes, centre_crop, channels_last, crop_and_resize
from data.splits import ConcatIndex

T = TypeVar("T")

_TRIES = 200  # unreadable scenes in a row, at which the data itself is to blame


_reported: set[str] = set()

_DISTANCE = 10 / 3  # of the cameras from the origin, as in DeepMind's Shepard-Metzler scenes


class ViewImages(Protocol):
    """A picture a view, as uint8. Taking one may decode it, and so may raise a `UserError`."""

    def __getitem__(self, view: int, /) -> np.ndarray: ...


@dataclass(frozen=True)
class LazyImages:
    """Pictures that are read when they are taken."""

    read: Callable[[Any], np.ndarray]
    items: Sequence[Any]

    def __getitem__(self, view: int) -> np.ndarray:
        return self.read(self.items[view])


@dataclass(frozen=True)
class PosedScene:
    """The views of one scene."""

    cameras: np.ndarray
    """float32 (views, entries): see common/viewpoints.py. Fewer than five are not a pose."""
    images: ViewImages
    """Each (height, width, channels)."""
    context_images: ViewImages | None = None
    """What a model is given of each view, if that is not its image: a sketch, say."""
    masks: ViewImages | None = None
    """Each (height, width): 0 for the background, and an object's number, the same in all views."""
    factors: np.ndarray | None = None
    """(objects, factors): what made each object, in the order of their numbers."""
    in_sequence: bool = False
    """Whether neighbouring views are neighbouring cameras."""
    held_out: tuple[int, ...] = ()
    """The views that are for testing, if the scene names any."""

    @property
    def kept(self) -> list[int]:
        """The views that are not held out."""
        return [view for view in range(len(self.cameras)) if view not in self.held_out]

    def take(self, views: Sequence[int], held_out: tuple[int, ...] = ()) -> "PosedScene":
        """The scene with only these views."""
        layers = {name: getattr(self, name) for name in ("images", "context_images", "masks")}
        taken: dict[str, Any] = {
            name: LazyImages(layer.__getitem__, views)
            for name, layer in layers.items()
            if layer is not None
        }
        return replace(self, cameras=self.cameras[list(views)], held_out=held_out, **taken)


@dataclass(frozen=True)
class ReadConfig:
    """What is wanted of the files, for the readers that need to know."""

    size: tuple[int, int]
    channels: int | None = None
    context_channels: int | None = None
    columns: Sequence[str] = ()
    posed: bool = True
    """If not, pictures without cameras will do."""


class SceneSource:
    """Numbered scenes. Reading one raises a `UserError` that names it, if it is damaged."""

    runs = BlockShuffle()

    def __len__(self) -> int:
        raise NotImplementedError

    def scene(self, index: int) -> PosedScene:
        """The same scene at every call."""
        raise NotImplementedError

    def draw(self, index: int, rng: np.random.Generator) -> PosedScene:
        """The scene for training, which may vary, without any test views of its own."""
        scene = self.scene(index)
        return scene.take(scene.kept) if scene.held_out else scene

    def name(self, index: int) -> str:
        """Where the scene lies."""
        raise NotImplementedError


class ShardedScenes(SceneSource):
    """Scenes in several files, each of which holds its own number of them."""

    def __init__(self, counts: Sequence[int]) -> None:
        self._index = ConcatIndex(counts)

    def __len__(self) -> int:
        return len(self._index)

    def locate(self, index: int) -> tuple[int, int]:
        """The file that holds a scene, and the scene's index within that file."""
        return self._index.locate(index)


class SceneSubset(SceneSource):
    """`count` of the scenes of `whole`; `place` says which each is."""

    def __init__(self, whole: SceneSource, count: int, place: Callable[[int], int]) -> None:
        self._whole, self._count, self._place, self.runs = whole, count, place, whole.runs

    def __len__(self) -> int:
        return self._count

    def scene(self, index: int) -> PosedScene:
        return self._whole.scene(self._place(index))

    def name(self, index: int) -> str:
        return self._whole.name(self._place(index))


def first_readable(scenes: SceneSource, index: int, read: Callable[[int], T]) -> T:
    """`read(index)`; for a damaged scene, which is named, that of the next one that is not."""
    for step in range(min(len(scenes), _TRIES)):
        try:
            return read((index + step) % len(scenes))
        except UserError as error:
            report_damage(problem := error)
    raise UserError(f"{counted(step + 1, 'scene')} in a row cannot be used. The last: {problem}")


def report_damage(problem: UserError) -> None:
    """Warn once of a scene that is skipped, from whichever process met it."""
    if str(problem) not in _reported:
        _reported.add(str(problem))
        message = f"{problem} The scene is skipped ({len(_reported)} so far)."
        if int(os.environ.get("RANK", "0")):  # where the log is silent
            print(f"warning: {message}", file=sys.stderr)
        else:
            log.warning(message)


def scene_from_arrays(
    name: str,
    cameras: Any,
    images: Any,
    read: Callable[[Any], np.ndarray] | None = None,
    **others: Any,
) -> PosedScene:
    """A scene, checked. Pictures are an array, or a list for `read`."""
    try:
        cameras = _as_cameras(np.asarray(cameras, np.float32), len(images))
        layers = {"images": images, **{k: v for k, v in others.items() if v is not None}}
        for role, layer in layers.items():
            if len(layer) != len(cameras):
                raise ValueError(f"it has {len(cameras)} cameras, but {len(layer)} {role}")
            if read and isinstance(layer, list):
                layers[role] = LazyImages(read, layer)
            else:
                layers[role] = (_as_masks if role == "masks" else _as_pixels)(np.asarray(layer))
        if "masks" in layers and layers["masks"][0].shape != layers["images"][0].shape[:2]:
            raise ValueError("its masks are not of its images' size")
    except (TypeError, ValueError) as error:
        raise UserError(f"{name} is not a posed scene: {reason(error)}.") from error
    return PosedScene(cameras, **layers)


def gather_images(
    pictures: ViewImages, views: Sequence[int], size: tuple[int, int], channels: int
) -> Any:
    """(views, height, width, channels) of uint8, cropped to the shape of `size` and resized."""
    if isinstance(pictures, np.ndarray) and pictures.shape[1:] == (*size, channels):
        return pictures[views]
    return np.stack([_fitted(pictures[view], size, channels) for view in views])


def gather_masks(masks: ViewImages, views: Sequence[int], size: tuple[int, int]) -> np.ndarray:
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
        return crop_and_resize(pixels, size, channels)
    if pixels.shape[2] < channels:
        raise UserError(f"the pictures have {pixels.shape[2]} channels, and {channels} are wanted.")
    return np.concatenate(
        [crop_and_resize(pixels[..., c : c + 1], size, 1) for c in range(channels)], axis=2
    )


def _as_cameras(stored: np.ndarray, views: int) -> np.ndarray:
    if not (views and stored.size and np.isfinite(stored).all()):
        raise ValueError("it has no views, or a camera that is not finite")
    if stored.shape[1:] == (16,) and (stored[:, 12:] == (0, 0, 0, 1)).all():
        stored = stored.reshape(-1, 4, 4)
    if stored.shape[1:] in ((3, 4), (4, 4)):  # from camera to world, looking along -z
        if not np.linalg.det(stored[:, :3, :3]).all():
            raise ValueError("a camera's matrix holds no rotation")
        return fit_world_frame(stored[:, :3]).cameras(stored[:, :3])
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


class WorldFrame(NamedTuple):
    """A pose is (3, 4): the columns are right, up, backward and the position."""

    rotation: np.ndarray = np.eye(3)
    centre: np.ndarray = np.zeros(3)
    scale: float = 1.0

    def cameras(self, poses: np.ndarray) -> np.ndarray:
        """(poses, 5). A camera's roll is lost."""
        position = self.scale * (poses[:, :, 3] - self.centre) @ self.rotation.T
        return look_along(position, -poses[:, :, 2] @ self.rotation.T)


def fit_world_frame(poses: np.ndarray) -> WorldFrame:
    """As it is, if the cameras are level and near the origin; else upright, centred and scaled."""
    right, up, backward = (
        poses[..., :3] / np.linalg.norm(poses[..., :3], axis=1)[:, None]
    ).transpose(2, 0, 1)
    position = poses[..., 3]
    level = np.abs(right[:, 2]).max() < 0.02 and up[:, 2].min() > -0.02
    if level and 0.1 < np.linalg.norm(position, axis=1).max() < 20:
        return WorldFrame()

    # Up is across every camera's right. Where they all face one way, their own up decides.
    mean_up = up.mean(axis=0)
    z = np.linalg.eigh(right.T @ right / len(right) - 0.02 * np.outer(mean_up, mean_up))[1][:, 0]
    z = z if z @ mean_up >= 0 else -z
    x = np.cross(z, right[np.abs(right @ z).argmin()])
    x /= np.linalg.norm(x)
    spread = np.linalg.norm(position - position.mean(axis=0), axis=1).max() or 1.0
    centre = focus_point(
        position, -backward, position.mean(axis=0) - 2 * spread * backward.mean(axis=0)
    )
    distance = np.linalg.norm(position - centre, axis=1).mean()
    scale = _DISTANCE / distance if distance > 1e-6 * spread else 1.0
    return WorldFrame(np.stack([x, np.cross(z, x), z]), centre, scale)
