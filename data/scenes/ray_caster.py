"""Casts rays at spheres, upright cylinders and cubes, for many scenes at once.

A vector has its three components first: rays are (3, scenes, views, pixels), or broadcast to it.
"""

import math
from itertools import combinations
from typing import NamedTuple

import numpy as np

from common.viewpoints import camera_axes

ABSENT, SPHERE, CYLINDER, CUBE = range(4)


class Solids(NamedTuple):
    """Each field is (scenes, objects, ...)."""

    shape: np.ndarray
    centre: np.ndarray
    size: np.ndarray
    """A radius, which is also half a cylinder's height; or half a cube's side."""
    yaw: np.ndarray
    colour: np.ndarray


class SceneLayout(NamedTuple):
    """One scene; or many, with a further first axis."""

    solids: Solids
    cameras: np.ndarray
    setting: np.ndarray
    """(2, 3): colours or lights, as the kind has them."""


class Hits(NamedTuple):
    """Where each ray first meets a solid."""

    depth: np.ndarray
    """In lengths of the ray's direction; infinite where it meets none."""
    label: np.ndarray
    """The solid's number, from 1; or 0."""


class Surface(NamedTuple):
    """The rays that meet a solid, in the order of `label > 0`. Vectors are (3, rays)."""

    point: np.ndarray
    normal: np.ndarray
    colour: np.ndarray


def scatter_discs(
    rng: np.random.Generator, radii: np.ndarray, reach: float, gap: float
) -> np.ndarray:
    """(objects, 2) places within ±`reach`, all redrawn until the discs are `gap` apart."""
    while True:
        places = rng.uniform(-reach, reach, (len(radii), 2))
        pairs = combinations(zip(places, radii, strict=True), 2)
        if all(math.dist(a, b) >= r + s + gap for (a, r), (b, s) in pairs):
            return places


def solids_on_floor(
    shapes: np.ndarray, places: np.ndarray, sizes: np.ndarray, yaws: np.ndarray, colours: np.ndarray
) -> Solids:
    """Solids that rest on the floor."""
    fields = (np.c_[places, sizes], sizes, yaws, colours)
    return Solids(shapes, *(np.asarray(field, np.float32) for field in fields))


def camera_rays(
    cameras: np.ndarray, size: tuple[int, int], half_width: float
) -> tuple[np.ndarray, np.ndarray]:
    """Origins and directions of a ray through each pixel's centre, for (scenes, views, 5) cameras.

    `half_width` is the tangent of half the field of view along the picture's shorter side.
    """
    rows, columns = np.meshgrid(*(np.arange(n) + (1 - n) / 2 for n in size), indexing="ij")
    down, across = (np.float32(2 * half_width / min(size) * x.ravel()) for x in (rows, columns))
    origin, forward, right, up = (
        np.moveaxis(x, -1, 0)[..., None].astype(np.float32, order="C")
        for x in (cameras[..., :3], *camera_axes(cameras))
    )
    return origin, forward + across * right - down * up


def cast_rays(solids: Solids, origin: np.ndarray, direction: np.ndarray) -> Hits:
    """The nearest solid in front of each origin."""
    rays = np.broadcast_shapes(origin.shape, direction.shape)[1:]
    depth, label = np.full(rays, np.inf, np.float32), np.zeros(rays, np.uint8)
    for number in range(solids.shape.shape[1]):
        for shape in (SPHERE, CYLINDER, CUBE):
            if len(scenes := np.flatnonzero(solids.shape[:, number] == shape)):
                centre, size, yaw = (
                    x[scenes, number].T[..., None, None].astype(np.float32) for x in solids[1:4]
                )
                start, along = origin[:, scenes] - centre, direction[:, scenes]
                if shape == CUBE and yaw.any():
                    start, along = _turned(start, -yaw), _turned(along, -yaw)
                enters, leaves = _span(shape, start, along, size)
                nearer = (enters > 0) & (enters <= leaves) & (enters < depth[scenes])
                depth[scenes] = np.where(nearer, enters, depth[scenes])
                label[scenes] = np.where(nearer, number + 1, label[scenes])
    return Hits(depth, label)


def hit_surface(solids: Solids, hits: Hits, origin: np.ndarray, direction: np.ndarray) -> Surface:
    """What the rays of `hits` meet."""
    scene, view, pixel = where = np.nonzero(hits.label)
    shape, centre, size, yaw, colour = (x[scene, hits.label[where] - 1].T for x in solids)
    point = origin[:, scene, view, 0] + hits.depth[where] * direction[:, scene, view, pixel]
    local = _turned(point - centre, -yaw) / size

    face = np.abs(local).argmax(axis=0) == np.arange(3)[:, None]
    on_lid = np.abs(local[2]) > np.hypot(local[0], local[1])
    flat = (shape == CUBE) | ((shape == CYLINDER) & on_lid)
    local[2] *= flat | (shape == SPHERE)
    return Surface(point, _turned(np.where(flat, face * np.sign(local), local), yaw), colour)


def in_shadow(
    solids: Solids, points: np.ndarray, normals: np.ndarray, to_light: np.ndarray
) -> np.ndarray:
    """Whether a solid stands between each point of a surface and a distant light."""
    return cast_rays(solids, points + 1e-4 * normals, to_light).label > 0


def _span(
    shape: int, start: np.ndarray, along: np.ndarray, size: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Where rays enter and leave a solid at the origin: round in its first axes, flat in the rest.

    A miss gives NaN, or an entry beyond the exit.
    """
    round_axes = {SPHERE: 3, CYLINDER: 2, CUBE: 0}[shape]
    enters, leaves = np.array(-np.inf, np.float32), np.array(np.inf, np.float32)
    along = np.where(along == 0, np.float32(1e-9), along)  # no ray is quite parallel to a face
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


def _turned(vector: np.ndarray, angle: np.ndarray) -> np.ndarray:
    x, y, z = vector
    cos, sin = np.cos(angle), np.sin(angle)
    return np.stack(np.broadcast_arrays(cos * x - sin * y, sin * x + cos * y, z))
