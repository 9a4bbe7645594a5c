"""Built-in scenes of a few objects on a grey floor: small blocks, and a stand-in for CLEVR."""

import math

import numpy as np

from common.viewpoints import looking
from data.ray_caster import (
    ABSENT,
    CUBE,
    SPHERE,
    Layout,
    camera_rays,
    cast,
    scatter,
    shadowed,
    standing,
    surface,
)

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
_CLEVR_LENS = 32 / 70  # half the width over the focal length
_CLEVR_LAMP = np.array([6.4, -2.9, 8.0])
_LEAST_PIXELS = 48  # of an object, in the first view at 64x64


def blocks(rng: np.random.Generator, azimuths: np.ndarray) -> Layout:
    """Two or three spheres and cubes of different bright colours, seen from above."""
    radii, shapes = rng.uniform(0.9, 1.2, 3), rng.choice([SPHERE, CUBE], 3)
    shapes[rng.integers(2, 4) :] = ABSENT
    sizes, yaws = np.where(shapes == CUBE, 0.75, 1) * radii, rng.uniform(0, 2 * np.pi, 3)
    colours = rng.permutation(_BLOCK_COLOURS)[:3]
    solids = standing(shapes, scatter(rng, radii, 2, 0.1), sizes, yaws, colours)
    elevation = math.radians(55)
    cameras = _ring(azimuths, 10 * math.cos(elevation), 10 * math.sin(elevation), 0.7)
    return Layout(solids, cameras, np.zeros((2, 3), np.float32))


def paint_blocks(layout: Layout, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """One light, no shadows, and a flat floor."""
    origin, direction = camera_rays(layout.cameras, size, 12 / 36)
    hits = cast(layout.solids, origin, direction)
    met, light = surface(layout.solids, hits, origin, direction), np.array([0.4, 0.3, 1])
    facing = (light[:, None] * met.normal).sum(axis=0) / np.linalg.norm(light)
    colours = np.full_like(direction, 0.4)
    colours[:, hits.label > 0] = met.colour * (0.6 + 0.4 * np.maximum(0, facing))
    return colours, hits.label


def clevr(rng: np.random.Generator) -> Layout:
    """Three to six spheres, cylinders and cubes in CLEVR's colours, and CLEVR-MV's ten cameras."""
    cameras, count = _ring(-41.02 + 36 * np.arange(10), 9.9155, 3.5076, 0), rng.integers(3, 7)
    rays = camera_rays(cameras[None, :1], (64, 64), _CLEVR_LENS)
    while True:
        shapes, sizes = rng.integers(SPHERE, CUBE + 1, 6), rng.choice([0.7, 0.9], 6)
        shapes[count:] = ABSENT
        places = np.resize(scatter(rng, sizes[:count], 3, 0.075), (6, 2))
        colours = rng.choice(np.array([*CLEVR_COLOURS.values()]) / 255, 6)
        solids = standing(shapes, places, sizes, rng.uniform(0, 2 * np.pi, 6), colours)
        labels = cast(type(solids)(*(field[None] for field in solids)), *rays).label
        if np.bincount(labels.ravel(), minlength=7)[1 : count + 1].min() >= _LEAST_PIXELS:
            lamp = _CLEVR_LAMP + rng.uniform(-1, 1, 3)
            return Layout(solids, cameras, np.array([lamp, lamp * 0], np.float32))


def paint_clevr(layout: Layout, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Matte surfaces under one distant lamp, whose shadows count as floor."""
    origin, direction = camera_rays(layout.cameras, size, _CLEVR_LENS)
    hits = cast(layout.solids, origin, direction)
    met, where = surface(layout.solids, hits, origin, direction), hits.label > 0
    lamp = layout.setting[:, 0] / np.linalg.norm(layout.setting[:, 0], axis=1, keepdims=True)

    points = origin + origin[2] / np.maximum(-direction[2], 1e-3) * direction
    normals, colours = np.zeros_like(points), np.full_like(points, 0.68)
    normals[2] = 1
    points[:, where], normals[:, where], colours[:, where] = met
    to_lamp = lamp.T[..., None, None]
    lit = ~shadowed(layout.solids, points, normals, to_lamp)
    return colours * (0.65 + 0.35 * lit * np.maximum(0, (normals * to_lamp).sum(0))), hits.label


def _ring(degrees: np.ndarray, radius: float, height: float, aim: float) -> np.ndarray:
    angles = np.radians(degrees)
    position = np.c_[radius * np.cos(angles), radius * np.sin(angles), np.full(len(angles), height)]
    return looking(position, (0, 0, aim) - position)
