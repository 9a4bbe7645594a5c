"""What every reader of posed scenes shares.

A `PosedScene` holds the cameras and images of one scene, and a `SceneSource` is a sequence of them.
The functions here validate stored arrays, convert camera matrices, resize views for a model and
skip corrupt scenes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from common.errors import FatalError, UserError, reason
from common.flags import reading_options
from common.logging import counted, warn_once
from common.sampling import BlockShuffle, keyed_seed, report_bad_sample
from common.viewpoints import focus_point, look_along
from data.conventions import TRANSPOSED, convention_problem, is_transposed
from data.images import centre_crop, channels_last, crop_and_resize, to_uint8
from data.scenes.masks import as_label_maps
from data.splits import ConcatIndex

T = TypeVar("T")

_MAX_FAILURES = 200  # unreadable neighbours that are tried
_MAX_JUMPS = 50  # scenes that are then tried elsewhere, before the whole dataset is refused
_CAMERA_DISTANCE = 10 / 3  # from the origin, as in DeepMind's Shepard-Metzler scenes

NO_CAMERAS = object()
"""Stands for the cameras of images that have none, in `scene_from_arrays`."""


class ViewImages(Protocol):
    """One uint8 image per view. Indexing may decode the image, and so may raise a `UserError`."""

    def __getitem__(self, view: int, /) -> np.ndarray: ...


@dataclass(frozen=True)
class LazyImages:
    """Images that are read on access: image `i` is `read(items[i])`."""

    read: Callable[[Any], np.ndarray]
    items: Sequence[Any]

    def __getitem__(self, view: int) -> np.ndarray:
        return self.read(self.items[view])


@dataclass(frozen=True)
class PosedScene:
    """The views of one scene: a camera and an image for each, and any ground truth."""

    cameras: np.ndarray
    """float32 (views, entries), as in common/viewpoints.py. A pose needs at least five entries."""
    images: ViewImages
    """The image of each view, (height, width, channels)."""
    context_images: ViewImages | None = None
    """The model's input for each view, such as a sketch, if that differs from the view's image."""
    masks: ViewImages | None = None
    """Labels of each view, (height, width). 0 is background, and `VOID` is not scored."""
    factors: np.ndarray | None = None
    """The generative factors of each object, (objects, factors), in the order of their labels."""
    in_sequence: bool = False
    """Whether the views lie along a path, so that consecutive ones have nearby cameras."""
    held_out: tuple[int, ...] = ()
    """Indices of the views that the scene reserves for validation, if any."""

    @property
    def kept(self) -> list[int]:
        """Indices of the views that are not held out for validation."""
        return [view for view in range(len(self.cameras)) if view not in self.held_out]

    def take(self, views: Sequence[int], held_out: tuple[int, ...] = ()) -> "PosedScene":
        """A copy of the scene with only `views`. `held_out` indexes the views of the copy."""
        layers = {name: getattr(self, name) for name in ("images", "context_images", "masks")}
        taken: dict[str, Any] = {
            name: LazyImages(layer.__getitem__, views)
            for name, layer in layers.items()
            if layer is not None
        }
        return replace(self, cameras=self.cameras[list(views)], held_out=held_out, **taken)


@dataclass(frozen=True)
class ReadConfig:
    """The options that tell a reader what to load from a dataset's files."""

    size: tuple[int, int]
    """Height and width of the images that the model takes."""
    channels: int | None = None
    """Number of image channels, or None to let the data decide."""
    context_channels: int | None = None
    """Number of channels of the context images, or None to let the data decide."""
    columns: Sequence[str] = ()
    """The `role=name` pairs of `--columns`, for an `hf:` dataset."""
    posed: bool = True
    """Whether cameras are required. If not, plain images are accepted too."""


class SceneSource:
    """A sequence of scenes. Reading a corrupt scene raises a `UserError` that names it."""

    runs = BlockShuffle()
    """The shuffle that this source reads efficiently. The default is a full shuffle."""

    def __len__(self) -> int:
        raise NotImplementedError

    def scene(self, index: int) -> PosedScene:
        """Read a scene. The result is the same at every call."""
        raise NotImplementedError

    def draw(self, index: int, rng: np.random.Generator) -> PosedScene:
        """Read a scene for training, without its validation views. It may depend on `rng`."""
        scene = self.scene(index)
        return scene.take(scene.kept) if scene.held_out else scene

    def name(self, index: int) -> str:
        """Where a scene is stored, such as its path and its index within that file."""
        raise NotImplementedError


class ShardedScenes(SceneSource):
    """Scenes that are stored in several files, where file `i` holds `counts[i]` of them."""

    def __init__(self, counts: Sequence[int]) -> None:
        self._index = ConcatIndex(counts)

    def __len__(self) -> int:
        return len(self._index)

    def locate(self, index: int) -> tuple[int, int]:
        """The file that holds a scene, and the scene's index within that file."""
        return self._index.locate(index)


class SceneSubset(SceneSource):
    """A subset of `count` scenes, of which scene `i` is scene `place(i)` of `whole`."""

    def __init__(self, whole: SceneSource, count: int, place: Callable[[int], int]) -> None:
        self._whole, self._count, self._place, self.runs = whole, count, place, whole.runs

    def __len__(self) -> int:
        return self._count

    def scene(self, index: int) -> PosedScene:
        return self._whole.scene(self._place(index))

    def name(self, index: int) -> str:
        return self._whole.name(self._place(index))


def first_readable(scenes: SceneSource, index: int, read: Callable[[int], T]) -> T:
    """Return `read(index)`. If that scene is corrupt, name it and try the next ones in turn.

    After a long stretch of them, such as a damaged shard, some are tried elsewhere.
    """
    following = ((index + step) % len(scenes) for step in range(min(len(scenes), _MAX_FAILURES)))
    jumps = range(_MAX_JUMPS if len(scenes) > _MAX_FAILURES else 0)
    elsewhere = (keyed_seed("jump", index, jump) % len(scenes) for jump in jumps)
    failures = 0
    for other in chain(following, elsewhere):
        try:
            return read(other)
        except UserError as error:
            report_bad_sample(error)
            problem, failures = error, failures + 1
    raise FatalError(f"{counted(failures, 'scene')} in a row cannot be used. The last: {problem}")


class WorldFrame(NamedTuple):
    """A similarity transform from a dataset's world coordinates to ours, in which z is up.

    It applies to poses: (3, 4) camera-to-world matrices, whose columns are the camera's right, up
    and backward axes and its position.
    """

    rotation: np.ndarray = np.eye(3)
    centre: np.ndarray = np.zeros(3)
    scale: float = 1.0

    def cameras(self, poses: np.ndarray) -> np.ndarray:
        """Convert (views, 3, 4) poses to (views, 5) cameras. Any roll is discarded."""
        position = self.scale * (poses[:, :, 3] - self.centre) @ self.rotation.T
        return look_along(position, -poses[:, :, 2] @ self.rotation.T)


def fit_world_frame(poses: np.ndarray) -> WorldFrame:
    """Find the transform that makes a scene upright, centred and of a standard scale.

    It is the identity if the cameras are already level and near the origin.
    """
    axes = poses[..., :3] / np.linalg.norm(poses[..., :3], axis=1)[:, None]
    right, up, backward = axes.transpose(2, 0, 1)
    position = poses[..., 3]
    level = np.abs(right[:, 2]).max() < 0.02 and up[:, 2].min() > -0.02
    if level and 0.1 < np.linalg.norm(position, axis=1).max() < 20:
        return WorldFrame()

    # The world's up axis is the direction most nearly perpendicular to every camera's right axis.
    # That is ambiguous if all cameras face the same way, so their mean up axis breaks the tie.
    mean_up = up.mean(axis=0)
    z = np.linalg.eigh(right.T @ right / len(right) - 0.02 * np.outer(mean_up, mean_up))[1][:, 0]
    z = z if z @ mean_up >= 0 else -z
    x = np.cross(z, right[np.abs(right @ z).argmin()])
    x /= np.linalg.norm(x)

    # The origin is the point that the cameras look at, or a point ahead of them if there is none.
    spread = np.linalg.norm(position - position.mean(axis=0), axis=1).max() or 1.0
    ahead = position.mean(axis=0) - 2 * spread * backward.mean(axis=0)
    centre = focus_point(position, -backward, ahead)
    distance = np.linalg.norm(position - centre, axis=1).mean()
    scale = _CAMERA_DISTANCE / distance if distance > 1e-6 * spread else 1.0
    return WorldFrame(np.stack([x, np.cross(z, x), z]), centre, scale)


def _as_cameras(stored: np.ndarray, views: int, name: str) -> np.ndarray:
    """Convert any supported camera format to (views, entries), or raise a `ValueError`."""
    if not (views and stored.size and np.isfinite(stored).all()):
        raise ValueError("it has no views, or a camera that is not finite")
    if (
        stored.shape[1:] in ((16,), (4, 4))
        and is_transposed(stored)
        and not reading_options().legacy
    ):
        raise ValueError(f"each camera's matrix {TRANSPOSED}")
    if stored.shape[1:] == (16,) and (stored[:, 12:] == (0, 0, 0, 1)).all():  # flattened 4x4
        stored = stored.reshape(-1, 4, 4)
    if stored.shape[1:] in ((3, 4), (4, 4)):  # camera-to-world matrices, looking along -z
        if not np.linalg.det(stored[:, :3, :3]).all():
            raise ValueError("a camera's matrix holds no rotation")
        problem = convention_problem(stored[:, :3])
        if problem:
            warn_once(f"{name}: {problem}", problem)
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
    """Convert stored images to uint8 (views, height, width, channels), or raise a `ValueError`."""
    images = images[..., None] if images.ndim == 3 else channels_last(images)
    if images.ndim != 4 or not images.size or images.shape[3] > max(4, min(images.shape[1:3]) - 1):
        raise ValueError(f"its images are {images.shape}, not (views, height, width, channels)")
    try:
        return to_uint8(images)
    except ValueError as error:
        raise ValueError(f"its images have {error}") from error


def scene_from_arrays(
    name: str,
    cameras: Any,
    images: Any,
    read: Callable[[Any], np.ndarray] | None = None,
    **others: Any,
) -> PosedScene:
    """Validate stored arrays and make a scene of them, or raise a `UserError` that gives `name`.

    `images`, and any `context_images` or `masks` in `others`, are each an array, or a list of items
    that `read` decodes on access.
    """
    try:
        if cameras is NO_CAMERAS:
            cameras = np.zeros((len(images), 0), np.float32)
        else:
            cameras = _as_cameras(np.asarray(cameras, np.float32), len(images), name)
        layers = {"images": images, **{k: v for k, v in others.items() if v is not None}}
        for role, layer in layers.items():
            if len(layer) != len(cameras):
                raise ValueError(f"it has {len(cameras)} cameras, but {len(layer)} {role}")
            if read and isinstance(layer, list):
                layers[role] = LazyImages(read, layer)
            elif role == "masks":
                layers[role] = as_label_maps(np.asarray(layer), layers["images"][0].shape[:2], name)
            else:
                layers[role] = _as_pixels(np.asarray(layer))
        if "masks" in layers and layers["masks"][0].shape != layers["images"][0].shape[:2]:
            raise ValueError("its masks are not of its images' size")
    except (TypeError, ValueError) as error:
        raise UserError(f"{name} is not a posed scene: {reason(error)}.") from error
    return PosedScene(cameras, **layers)


def _resize_image(pixels: np.ndarray, size: tuple[int, int], channels: int) -> np.ndarray:
    """Crop and resize an image. Convert between grey and RGB, or else keep the first `channels`."""
    if {pixels.shape[2], channels} <= {1, 3}:
        return crop_and_resize(pixels, size, channels)
    if pixels.shape[2] < channels:
        raise UserError(f"the images have {pixels.shape[2]} channels, but {channels} are needed.")
    return np.concatenate(
        [crop_and_resize(pixels[..., c : c + 1], size, 1) for c in range(channels)], axis=2
    )


def _resize_mask(mask: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Crop a mask as its image is cropped, and take the label at each output pixel's centre."""
    mask = centre_crop(mask, size)
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for new, old in zip(size, mask.shape, strict=True)
    )
    return mask[np.ix_(rows, columns)]


def gather_images(
    pictures: ViewImages, views: Sequence[int], size: tuple[int, int], channels: int
) -> Any:
    """Centre-crop and resize the images of `views`, to uint8 (views, height, width, channels)."""
    if isinstance(pictures, np.ndarray) and pictures.shape[1:] == (*size, channels):
        return pictures[views]
    return np.stack([_resize_image(pictures[view], size, channels) for view in views])


def gather_masks(masks: ViewImages, views: Sequence[int], size: tuple[int, int]) -> np.ndarray:
    """Centre-crop and resize masks by nearest neighbour, to (views, height, width)."""
    return np.stack([_resize_mask(masks[view], size) for view in views])
