"""The built-in scenes: rooms, Shepard-Metzler shapes, blocks, Tetrominoes and a stand-in for CLEVR.

Each kind has a function that samples a random layout and a function that shades it.
`RenderedScenes` renders a split once and reads it from the cache.
"""

import colorsys
import math
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from common.files import cache_root
from common.logging import progress_bar
from common.sampling import keyed_rng
from common.viewpoints import camera_axes, look_along
from data.cache import load_or_build
from data.scenes.base import PosedScene, SceneSource
from data.scenes.ray_caster import (
    ABSENT,
    CUBE,
    SPHERE,
    SceneLayout,
    Solids,
    camera_rays,
    cast_rays,
    hit_surface,
    in_shadow,
    scatter_discs,
    solids_on_floor,
)
from data.scenes.tetrominoes import lay_out_tetrominoes, paint_tetrominoes

CLEVR_COLOURS = {
    "gray": (87, 87, 87),
    "red": (173, 35, 35),
    "blue": (42, 75, 215),
    "green": (29, 105, 20),
    "brown": (129, 74, 25),
    "purple": (129, 38, 192),
    "cyan": (41, 208, 208),
    "yellow": (255, 238, 51),
}
_BLOCK_COLOURS = np.array(
    [(1, 0.1, 0.1), (0.1, 1, 0.1), (0.15, 0.25, 1), (1, 1, 0.1), (1, 0.1, 1), (0.1, 1, 1)]
)
_CLEVR_LENS = 32 / 70  # half the sensor width divided by the focal length
_CLEVR_LIGHT = np.array([6.4, -2.9, 8.0])
_MIN_VISIBLE_PIXELS = 48  # every CLEVR object covers at least this many in the first view, at 64x64

SceneKindName = Literal[
    "rooms",
    "shepard-metzler-5",
    "shepard-metzler-7",
    "blocks",
    "blocks-ring",
    "clevr",
    "tetrominoes",
]

_VERSION = 2  # part of the cache key: raise it whenever a layout or its shading changes
_RAYS_PER_BATCH = 100_000  # few enough that the arrays stay in the CPU's cache


class SceneKind(NamedTuple):
    """How to generate one kind of scene."""

    lay_out: Callable[[np.random.Generator], SceneLayout]
    """Samples the layout of one scene."""
    paint: Callable[[SceneLayout, tuple[int, int]], tuple[np.ndarray, np.ndarray]]
    """Shades layouts to colours (3, scenes, views, pixels) and labels (scenes, views, pixels)."""
    in_sequence: bool = False
    """Whether the views lie along a path, so that consecutive ones have nearby cameras."""


def render(
    kind: SceneKind, layouts: list[SceneLayout], size: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Render uint8 images (scenes, views, height, width, 3) and masks without the last axis."""
    solids, cameras, settings = zip(*layouts, strict=True)
    fields = (np.stack(field) for field in zip(*solids, strict=True))
    batch = SceneLayout(Solids(*fields), np.stack(cameras), np.stack(settings))
    colours, labels = kind.paint(batch, size)
    pixels = (255 * colours.clip(0, 1) + 0.5).astype(np.uint8)
    shape = (*labels.shape[:2], *size)
    return np.moveaxis(pixels, 0, -1).reshape(*shape, 3), labels.reshape(shape)


def _lay_out_room(rng: np.random.Generator) -> SceneLayout:
    """Sample one or two solids in a square room, seen by six random cameras on a ring."""
    radii, shapes = rng.uniform(0.5, 0.7, 2), rng.integers(SPHERE, CUBE + 1, 2)
    count = rng.integers(1, 3)
    shapes[count:] = ABSENT
    places = np.resize(scatter_discs(rng, radii[:count], 1.1, 0.0), (2, 2))
    colours = np.array([colorsys.hsv_to_rgb(hue, 1, 1) for hue in rng.random(2)])
    solids = solids_on_floor(
        shapes, places, np.where(shapes == CUBE, 0.8, 1) * radii, np.zeros(2), colours
    )

    tints = rng.uniform((0, 0.2, 0.3), (1, 0.6, 0.6), (2, 3))  # HSV of the floor and walls
    yaw = rng.uniform(0, 2 * np.pi, 6)
    pitch = -math.atan(1.8 / 3.2)
    cameras = np.array([(-3.2 * math.cos(a), 3.2 * math.sin(a), 2.2, a, pitch) for a in yaw], "f4")
    return SceneLayout(
        solids, cameras, np.array([colorsys.hsv_to_rgb(*x) for x in tints], np.float32)
    )


def _shade_room(layout: SceneLayout, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Shade a room's floor, walls and solids with one directional light and no shadows."""
    origin, direction = camera_rays(layout.cameras, size, math.tan(math.radians(27.5)))
    light = np.array([1, 2, 3], np.float32) / math.sqrt(14)

    # Find the depth of the walls at x, y = ±3.5. A ray that is below z = 0 by then hits the floor.
    with np.errstate(divide="ignore"):
        to_x, to_y = (np.copysign(np.float32(3.5), direction[:2]) - origin[:2]) / direction[:2]
    on_floor = origin[2] + np.minimum(to_x, to_y) * direction[2] < 0
    facing = np.where(to_x < to_y, *(np.copysign(light[i], -direction[i]) for i in (0, 1)))
    floor, walls = np.moveaxis(layout.setting, 0, -1)[..., None, None]
    colours = np.where(on_floor, floor * (0.7 + 0.3 * light[2]), walls * (0.7 + 0.3 * facing))

    hits = cast_rays(layout.solids, origin, direction)
    surface = hit_surface(layout.solids, hits, origin, direction)
    colours[:, hits.label > 0] = surface.colour * (
        0.7 + 0.3 * (light[:, None] * surface.normal).sum(0)
    )
    return colours, hits.label


def shepard_metzler(cells: np.ndarray, hues: np.ndarray, cameras: np.ndarray) -> SceneLayout:
    """Lay out cubes in the (cubes, 3) grid `cells`, centred and scaled as in DeepMind's scenes."""
    centres = (cells - (cells.min(axis=0) + cells.max(axis=0)) / 2) / 6 - (0, 0, 1 / 48)
    colours = [colorsys.hsv_to_rgb(hue, 1, 1) for hue in hues]
    fields = (centres, np.full(len(cells), 1 / 12), np.zeros(len(cells)), colours)
    solids = Solids(np.full(len(cells), CUBE), *(np.asarray(x, np.float32) for x in fields))
    return SceneLayout(solids, cameras.astype(np.float32), np.zeros((2, 3), np.float32))


def _lay_out_shepard_metzler(rng: np.random.Generator, cubes: int) -> SceneLayout:
    """Sample a self-avoiding random walk of cubes, seen by 15 random cameras on a sphere."""
    cells, moves = [(0, 0, 0)], np.r_[np.eye(3, dtype=int), -np.eye(3, dtype=int)]
    while len(cells) < cubes:
        free = [cell for cell in map(tuple, (moves + cells[-1]).tolist()) if cell not in cells]
        cells.append(free[rng.integers(len(free))])
    cameras = np.zeros((15, 5))
    cameras[:, 3] = rng.integers(0, 100, 15) * np.pi / 50
    cameras[:, 4] = rng.integers(-50, 51, 15) * np.pi / 100
    cameras[:, :3] = -10 / 3 * camera_axes(cameras)[0]  # so that each looks at the origin
    return shepard_metzler(np.array(cells), rng.random(cubes), cameras)


def _shade_shepard_metzler(
    layout: SceneLayout, size: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Shade cubes on black, with a light that casts shadows and a weaker one at the camera."""
    origin, direction = camera_rays(layout.cameras, size, math.tan(math.radians(10)))
    hits = cast_rays(layout.solids, origin, direction)
    surface, is_hit = hit_surface(layout.solids, hits, origin, direction), hits.label > 0

    points, normals = np.zeros_like(direction), np.zeros_like(direction)
    points[:, is_hit], normals[:, is_hit] = surface.point, surface.normal
    shadowed = in_shadow(layout.solids, points, normals, np.ones_like(origin))[is_hit]
    lit = (surface.normal.sum(axis=0) > 0) & ~shadowed
    forward = camera_axes(layout.cameras)[0][np.nonzero(is_hit)[:2]].T
    fill_light = 0.4 + 0.2 * np.maximum(0, -(surface.normal * forward).sum(axis=0))
    colours = np.zeros_like(direction)
    colours[:, is_hit] = np.where(lit, 0.843 * surface.colour + 0.157, surface.colour * fill_light)
    return colours, hits.label


def _camera_ring(degrees: np.ndarray, radius: float, height: float, aim: float) -> np.ndarray:
    """Cameras on a horizontal circle at these azimuths, which look at the point (0, 0, `aim`)."""
    angles = np.radians(degrees)
    position = np.c_[radius * np.cos(angles), radius * np.sin(angles), np.full(len(angles), height)]
    return look_along(position, (0, 0, aim) - position)


def lay_out_blocks(rng: np.random.Generator, azimuths: np.ndarray) -> SceneLayout:
    """Sample two or three spheres and cubes in distinct bright colours, seen from above.

    There is one camera at each of `azimuths`, which are in degrees.
    """
    radii, shapes = rng.uniform(0.9, 1.2, 3), rng.choice([SPHERE, CUBE], 3)
    shapes[rng.integers(2, 4) :] = ABSENT
    sizes, yaws = np.where(shapes == CUBE, 0.75, 1) * radii, rng.uniform(0, 2 * np.pi, 3)
    colours = rng.permutation(_BLOCK_COLOURS)[:3]
    solids = solids_on_floor(shapes, scatter_discs(rng, radii, 2, 0.1), sizes, yaws, colours)
    elevation = math.radians(55)
    cameras = _camera_ring(azimuths, 10 * math.cos(elevation), 10 * math.sin(elevation), 0.7)
    return SceneLayout(solids, cameras, np.zeros((2, 3), np.float32))


def shade_blocks(layout: SceneLayout, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Shade blocks with one directional light and no shadows, on a uniform grey floor."""
    origin, direction = camera_rays(layout.cameras, size, 12 / 36)
    hits = cast_rays(layout.solids, origin, direction)
    surface, light = hit_surface(layout.solids, hits, origin, direction), np.array([0.4, 0.3, 1])
    facing = (light[:, None] * surface.normal).sum(axis=0) / np.linalg.norm(light)
    colours = np.full_like(direction, 0.4)
    colours[:, hits.label > 0] = surface.colour * (0.6 + 0.4 * np.maximum(0, facing))
    return colours, hits.label


def lay_out_clevr(rng: np.random.Generator) -> SceneLayout:
    """Sample three to six solids in CLEVR's colours, seen by CLEVR-MV's ten cameras."""
    cameras, count = (
        _camera_ring(-41.02 + 36 * np.arange(10), 9.9155, 3.5076, 0),
        rng.integers(3, 7),
    )
    rays = camera_rays(cameras[None, :1], (64, 64), _CLEVR_LENS)
    while True:  # resample until every object is visible enough
        shapes, sizes = rng.integers(SPHERE, CUBE + 1, 6), rng.choice([0.7, 0.9], 6)
        shapes[count:] = ABSENT
        places = np.resize(scatter_discs(rng, sizes[:count], 3, 0.075), (6, 2))
        colours = rng.choice(np.array([*CLEVR_COLOURS.values()]) / 255, 6)
        solids = solids_on_floor(shapes, places, sizes, rng.uniform(0, 2 * np.pi, 6), colours)
        labels = cast_rays(Solids(*(field[None] for field in solids)), *rays).label
        if np.bincount(labels.ravel(), minlength=7)[1 : count + 1].min() >= _MIN_VISIBLE_PIXELS:
            light = _CLEVR_LIGHT + rng.uniform(-1, 1, 3)
            return SceneLayout(solids, cameras, np.array([light, light * 0], np.float32))


def shade_clevr(layout: SceneLayout, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Shade matte surfaces under one directional light. Shadows on the floor are background."""
    origin, direction = camera_rays(layout.cameras, size, _CLEVR_LENS)
    hits = cast_rays(layout.solids, origin, direction)
    surface, is_hit = hit_surface(layout.solids, hits, origin, direction), hits.label > 0
    light = layout.setting[:, 0] / np.linalg.norm(layout.setting[:, 0], axis=1, keepdims=True)

    # Intersect every ray with the floor, and then overwrite those that hit a solid.
    points = origin + origin[2] / np.maximum(-direction[2], 1e-3) * direction
    normals, colours = np.zeros_like(points), np.full_like(points, 0.68)
    normals[2] = 1
    points[:, is_hit], normals[:, is_hit], colours[:, is_hit] = surface
    to_light = light.T[..., None, None]
    lit = ~in_shadow(layout.solids, points, normals, to_light)
    return colours * (0.65 + 0.35 * lit * np.maximum(0, (normals * to_light).sum(0))), hits.label


KINDS: dict[SceneKindName, SceneKind] = {
    "rooms": SceneKind(_lay_out_room, _shade_room),
    "shepard-metzler-5": SceneKind(
        partial(_lay_out_shepard_metzler, cubes=5), _shade_shepard_metzler
    ),
    "shepard-metzler-7": SceneKind(
        partial(_lay_out_shepard_metzler, cubes=7), _shade_shepard_metzler
    ),
    "blocks": SceneKind(
        partial(lay_out_blocks, azimuths=np.linspace(-45, 45, 8)), shade_blocks, True
    ),
    "blocks-ring": SceneKind(
        partial(lay_out_blocks, azimuths=np.arange(16) * 22.5), shade_blocks, True
    ),
    "clevr": SceneKind(lay_out_clevr, shade_clevr, True),
    "tetrominoes": SceneKind(lay_out_tetrominoes, paint_tetrominoes),
}


def _factors(layout: SceneLayout) -> np.ndarray:
    """Each solid's x, y, size, shape, red, green and blue. Absent solids come last."""
    solids = layout.solids
    return np.c_[solids.centre[:, :2], solids.size, solids.shape, solids.colour]


@lru_cache(maxsize=8)
def _map_fields(path: Path, record: np.dtype) -> list[np.ndarray]:
    """Memory-map a cache file, and return one array for each field of `record`."""
    records = np.asarray(np.memmap(path, record, mode="r"))  # a plain array is quicker to index
    return [records[name] for name in record.names or ()]


class RenderedScenes(SceneSource):
    """The first `count` built-in scenes of a kind and split, rendered once and cached.

    A scene's layout does not depend on `count` or on the image size.
    """

    def __init__(self, kind: SceneKindName, split: str, count: int, size: tuple[int, int]) -> None:
        self._kind, self._split, self._count, self._size = kind, split, count, size
        first = self._lay_out(0)
        views = len(first.cameras)
        self._record = np.dtype(
            [
                ("cameras", "<f4", (views, 5)),
                ("images", "u1", (views, *size, 3)),
                ("masks", "u1", (views, *size)),
                ("factors", "<f4", _factors(first).shape),
                ("objects", "u1"),
            ]
        )
        name = f"{kind}-{split}-{count}-{size[0]}x{size[1]}-v{_VERSION}.bin"
        self._path = cache_root() / "scenes" / name
        load_or_build(self._path, self._check_size, self._write)

    def __len__(self) -> int:
        return self._count

    def scene(self, index: int) -> PosedScene:
        cameras, images, masks, factors, objects = _map_fields(self._path, self._record)
        return PosedScene(
            cameras[index],
            images[index],
            masks=masks[index],
            factors=factors[index, : objects[index]],
            in_sequence=KINDS[self._kind].in_sequence,
        )

    def name(self, index: int) -> str:
        return f"{self._kind} {self._split} {index}"

    def _lay_out(self, index: int) -> SceneLayout:
        return KINDS[self._kind].lay_out(keyed_rng("scene", self._kind, self._split, index))

    def _check_size(self, path: Path) -> None:
        if path.stat().st_size != self._count * self._record.itemsize:
            raise OSError(f"{path} is truncated")

    def _write(self, path: Path) -> None:
        batch_size = max(1, _RAYS_PER_BATCH // math.prod(self._record["masks"].shape))
        starts = range(0, self._count, batch_size)
        with path.open("wb") as file:
            for start in progress_bar(starts, "rendering", len(starts)):
                layouts = [*map(self._lay_out, range(start, min(start + batch_size, self._count)))]
                records = np.empty(len(layouts), self._record)
                records["cameras"] = [layout.cameras for layout in layouts]
                records["images"], records["masks"] = render(KINDS[self._kind], layouts, self._size)
                records["factors"] = [*map(_factors, layouts)]
                records["objects"] = [(x.solids.shape != ABSENT).sum() for x in layouts]
                file.write(records.tobytes())
