"""The built-in kinds of scene: how each is laid out, photographed and lit."""

import colorsys
import math
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from common.viewpoints import camera_axes
from data.ray_caster import (
    ABSENT,
    CUBE,
    SPHERE,
    Layout,
    Solids,
    camera_rays,
    cast,
    scatter,
    shadowed,
    standing,
    surface,
)
from data.scene_tabletops import blocks, clevr, paint_blocks, paint_clevr

Generated = Literal[
    "rooms", "shepard-metzler-5", "shepard-metzler-7", "blocks", "blocks-ring", "clevr"
]


class Kind(NamedTuple):
    """A rule for scenes."""

    lay_out: Callable[[np.random.Generator], Layout]
    paint: Callable[[Layout, tuple[int, int]], tuple[np.ndarray, np.ndarray]]
    """Colours (3, scenes, views, pixels) and labels (scenes, views, pixels)."""
    in_sequence: bool = False
    """Whether neighbouring views are neighbouring cameras."""


def render(
    kind: Kind, layouts: list[Layout], size: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """uint8 images (scenes, views, height, width, 3), and masks without the last axis."""
    solids, cameras, settings = zip(*layouts, strict=True)
    fields = (np.stack(field) for field in zip(*solids, strict=True))
    colours, labels = kind.paint(Layout(Solids(*fields), *map(np.stack, (cameras, settings))), size)
    pixels = (255 * colours.clip(0, 1) + 0.5).astype(np.uint8)
    shape = (*labels.shape[:2], *size)
    return np.moveaxis(pixels, 0, -1).reshape(*shape, 3), labels.reshape(shape)


def _room(rng: np.random.Generator) -> Layout:
    radii, shapes = rng.uniform(0.5, 0.7, 2), rng.integers(SPHERE, CUBE + 1, 2)
    count = rng.integers(1, 3)
    shapes[count:] = ABSENT
    places = np.resize(scatter(rng, radii[:count], 1.1, 0.0), (2, 2))
    colours = np.array([colorsys.hsv_to_rgb(hue, 1, 1) for hue in rng.random(2)])
    solids = standing(
        shapes, places, np.where(shapes == CUBE, 0.8, 1) * radii, np.zeros(2), colours
    )

    tints = rng.uniform((0, 0.2, 0.3), (1, 0.6, 0.6), (2, 3))  # of the floor and of the walls
    yaw = rng.uniform(0, 2 * np.pi, 6)
    pitch = -math.atan(1.8 / 3.2)
    cameras = np.array([(-3.2 * math.cos(a), 3.2 * math.sin(a), 2.2, a, pitch) for a in yaw], "f4")
    return Layout(solids, cameras, np.array([colorsys.hsv_to_rgb(*x) for x in tints], np.float32))


def _paint_rooms(layout: Layout, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    origin, direction = camera_rays(layout.cameras, size, math.tan(math.radians(27.5)))
    light = np.array([1, 2, 3], np.float32) / math.sqrt(14)

    with np.errstate(divide="ignore"):
        to_x, to_y = (np.copysign(np.float32(3.5), direction[:2]) - origin[:2]) / direction[:2]
    on_floor = origin[2] + np.minimum(to_x, to_y) * direction[2] < 0
    facing = np.where(to_x < to_y, *(np.copysign(light[i], -direction[i]) for i in (0, 1)))
    floor, walls = np.moveaxis(layout.setting, 0, -1)[..., None, None]
    colours = np.where(on_floor, floor * (0.7 + 0.3 * light[2]), walls * (0.7 + 0.3 * facing))

    hits = cast(layout.solids, origin, direction)
    met = surface(layout.solids, hits, origin, direction)
    colours[:, hits.label > 0] = met.colour * (0.7 + 0.3 * (light[:, None] * met.normal).sum(0))
    return colours, hits.label


def shepard_metzler(cells: np.ndarray, hues: np.ndarray, cameras: np.ndarray) -> Layout:
    """Cubes in these (cubes, 3) cells of a grid, placed as in DeepMind's scenes."""
    centres = (cells - (cells.min(axis=0) + cells.max(axis=0)) / 2) / 6 - (0, 0, 1 / 48)
    colours = [colorsys.hsv_to_rgb(hue, 1, 1) for hue in hues]
    fields = (centres, np.full(len(cells), 1 / 12), np.zeros(len(cells)), colours)
    solids = Solids(np.full(len(cells), CUBE), *(np.asarray(x, np.float32) for x in fields))
    return Layout(solids, cameras.astype(np.float32), np.zeros((2, 3), np.float32))


def _walk(rng: np.random.Generator, cubes: int) -> Layout:
    cells, moves = [(0, 0, 0)], np.r_[np.eye(3, dtype=int), -np.eye(3, dtype=int)]
    while len(cells) < cubes:
        free = [cell for cell in map(tuple, (moves + cells[-1]).tolist()) if cell not in cells]
        cells.append(free[rng.integers(len(free))])
    cameras = np.zeros((15, 5))
    cameras[:, 3] = rng.integers(0, 100, 15) * np.pi / 50
    cameras[:, 4] = rng.integers(-50, 51, 15) * np.pi / 100
    cameras[:, :3] = -10 / 3 * camera_axes(cameras)[0]
    return shepard_metzler(np.array(cells), rng.random(cubes), cameras)


def _paint_cubes(layout: Layout, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    origin, direction = camera_rays(layout.cameras, size, math.tan(math.radians(10)))
    hits = cast(layout.solids, origin, direction)
    met, where = surface(layout.solids, hits, origin, direction), hits.label > 0

    points, normals = np.zeros_like(direction), np.zeros_like(direction)
    points[:, where], normals[:, where] = met.point, met.normal
    dark = shadowed(layout.solids, points, normals, np.ones_like(origin))[where]
    lit = (met.normal.sum(axis=0) > 0) & ~dark
    forward = camera_axes(layout.cameras)[0][np.nonzero(where)[:2]].T
    glow = 0.4 + 0.2 * np.maximum(0, -(met.normal * forward).sum(axis=0))
    colours = np.zeros_like(direction)
    colours[:, where] = np.where(lit, 0.843 * met.colour + 0.157, met.colour * glow)
    return colours, hits.label


KINDS: dict[Generated, Kind] = {
    "rooms": Kind(_room, _paint_rooms),
    "shepard-metzler-5": Kind(partial(_walk, cubes=5), _paint_cubes),
    "shepard-metzler-7": Kind(partial(_walk, cubes=7), _paint_cubes),
    "blocks": Kind(partial(blocks, azimuths=np.linspace(-45, 45, 8)), paint_blocks, True),
    "blocks-ring": Kind(partial(blocks, azimuths=np.arange(16) * 22.5), paint_blocks, True),
    "clevr": Kind(clevr, paint_clevr, True),
}
