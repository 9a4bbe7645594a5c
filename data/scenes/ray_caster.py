"""A NumPy ray caster for spheres, upright cylinders and cubes, batched over scenes.

Vectors have their three components on the first axis: rays are (3, scenes, views, pixels), or
broadcast to that shape.
"""

import math
from itertools import combinations
from typing import NamedTuple

import numpy as np

from common.viewpoints import camera_axes

ABSENT, SPHERE, CYLINDER, CUBE = range(4)


class Solids(NamedTuple):
    """The objects of a batch of scenes. Each field is (scenes, objects, ...)."""

    shape: np.ndarray
    """One of `SPHERE`, `CYLINDER` and `CUBE`, or `ABSENT` for padding."""
    centre: np.ndarray
    size: np.ndarray
    """A sphere's radius, a cylinder's radius and half-height, or half of a cube's side."""
    yaw: np.ndarray
    colour: np.ndarray


class SceneLayout(NamedTuple):
    """Everything needed to render a scene. A batch of scenes has an extra leading axis."""

    solids: Solids
    cameras: np.ndarray
    setting: np.ndarray
    """(2, 3) values whose meaning depends on the kind of scene: colours, or a light's position."""


class Hits(NamedTuple):
    """The first intersection of each ray with a solid."""

    depth: np.ndarray
    """Distance to the hit, in units of the ray's direction vector. It is infinite for a miss."""
    label: np.ndarray
    """The number of the solid that is hit, counting from 1, or 0 for a miss."""


class Surface(NamedTuple):
    """The surface at each hit, in the order of the mask `label > 0`. Each field is (3, hits)."""

    point: np.ndarray
    normal: np.ndarray
    colour: np.ndarray


def scatter_discs(
    rng: np.random.Generator, radii: np.ndarray, reach: float, gap: float
) -> np.ndarray:
    """Sample (objects, 2) centres within ±`reach`, retrying until all discs are `gap` apart."""
    while True:
        places = rng.uniform(-reach, reach, (len(radii), 2))
        pairs = combinations(zip(places, radii, strict=True), 2)
        if all(math.dist(a, b) >= r + s + gap for (a, r), (b, s) in pairs):
            return places


def solids_on_floor(
    shapes: np.ndarray, places: np.ndarray, sizes: np.ndarray, yaws: np.ndarray, colours: np.ndarray
) -> Solids:
    """Make solids that rest on the floor z = 0, at the (objects, 2) positions `places`."""
    fields = (np.c_[places, sizes], sizes, yaws, colours)
    return Solids(shapes, *(np.asarray(field, np.float32) for field in fields))


def camera_rays(
    cameras: np.ndarray, size: tuple[int, int], half_width: float
) -> tuple[np.ndarray, np.ndarray]:
    """Origins and directions of a ray through each pixel's centre, for (scenes, views, 5) cameras.

    `half_width` is the tangent of half the field of view along the image's shorter side.
    """
    rows, columns = np.meshgrid(*(np.arange(n) + (1 - n) / 2 for n in size), indexing="ij")
    down, across = (np.float32(2 * half_width / min(size) * x.ravel()) for x in (rows, columns))
    origin, forward, right, up = (
        np.moveaxis(x, -1, 0)[..., None].astype(np.float32, order="C")
        for x in (cameras[..., :3], *camera_axes(cameras))
    )
    return origin, forward + across * right - down * up


def _rotate_z(vector: np.ndarray, angle: np.ndarray) -> np.ndarray:
    """Rotate vectors about the vertical axis by `angle` radians."""
    x, y, z = vector
    cos, sin = np.cos(angle), np.sin(angle)
    return np.stack(np.broadcast_arrays(cos * x - sin * y, sin * x + cos * y, z))


def _intersect(
    shape: int, start: np.ndarray, along: np.ndarray, size: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The depths at which rays enter and leave a solid that is centred on the origin.

    The solid is the intersection of a ball in its first axes with a slab in each of the others. A
    miss gives NaN, or an entry beyond the exit.
    """
    round_axes = {SPHERE: 3, CYLINDER: 2, CUBE: 0}[shape]
    enters, leaves = np.array(-np.inf, np.float32), np.array(np.inf, np.float32)
    along = np.where(along == 0, np.float32(1e-9), along)  # avoids dividing by zero below
    with np.errstate(invalid="ignore"):
        if round_axes:
            s, d = start[:round_axes], along[:round_axes]
            a, b, c = (d * d).sum(axis=0), (s * d).sum(axis=0), (s * s).sum(axis=0) - size * size
            root = np.sqrt(b * b - a * c)
            enters, leaves = (-b - root) / a, (-b + root) / a
        for s, d in zip(start[round_axes:], along[round_axes:], strict=True):
            middle, half = -s / d, size / np.abs(d)
            enters, leaves = np.maximum(enters, middle - half), np.minimum(leaves, middle + half)
    return enters, leaves


def cast_rays(solids: Solids, origin: np.ndarray, direction: np.ndarray) -> Hits:
    """Intersect each ray with the nearest solid in front of its origin."""
    rays = np.broadcast_shapes(origin.shape, direction.shape)[1:]
    depth, label = np.full(rays, np.inf, np.float32), np.zeros(rays, np.uint8)
    for number in range(solids.shape.shape[1]):
        for shape in (SPHERE, CYLINDER, CUBE):
            scenes = np.flatnonzero(solids.shape[:, number] == shape)
            if len(scenes):
                centre, size, yaw = (
                    x[scenes, number].T[..., None, None].astype(np.float32) for x in solids[1:4]
                )
                # Move the rays into the solid's own coordinates.
                start, along = origin[:, scenes] - centre, direction[:, scenes]
                if shape == CUBE and yaw.any():
                    start, along = _rotate_z(start, -yaw), _rotate_z(along, -yaw)
                enters, leaves = _intersect(shape, start, along, size)
                nearer = (enters > 0) & (enters <= leaves) & (enters < depth[scenes])
                depth[scenes] = np.where(nearer, enters, depth[scenes])
                label[scenes] = np.where(nearer, number + 1, label[scenes])
    return Hits(depth, label)


def hit_surface(solids: Solids, hits: Hits, origin: np.ndarray, direction: np.ndarray) -> Surface:
    """Compute the position, normal and colour of the surface at each of `hits`."""
    scene, view, pixel = where = np.nonzero(hits.label)
    shape, centre, size, yaw, colour = (x[scene, hits.label[where] - 1].T for x in solids)
    point = origin[:, scene, view, 0] + hits.depth[where] * direction[:, scene, view, pixel]
    local = _rotate_z(point - centre, -yaw) / size

    # The normal of a flat face lies along the largest local coordinate. On a curved surface it is
    # the local position itself, without the vertical component for a cylinder.
    face = np.abs(local).argmax(axis=0) == np.arange(3)[:, None]
    on_cap = np.abs(local[2]) > np.hypot(local[0], local[1])
    flat = (shape == CUBE) | ((shape == CYLINDER) & on_cap)
    local[2] *= flat | (shape == SPHERE)
    return Surface(point, _rotate_z(np.where(flat, face * np.sign(local), local), yaw), colour)


def in_shadow(
    solids: Solids, points: np.ndarray, normals: np.ndarray, to_light: np.ndarray
) -> np.ndarray:
    """Whether a solid blocks the path from each surface point to a directional light."""
    # Start just off the surface, so that it does not shadow itself.
    return cast_rays(solids, points + 1e-4 * normals, to_light).label > 0
