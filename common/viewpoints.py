"""Camera poses of the scene models, their encoding as viewpoint vectors, and orbits.

A camera is a vector of x, y, z, yaw and pitch, followed by any further entries. z is up, angles are
in radians, and there is no roll. At yaw 0 the camera looks along x; increasing the yaw turns it to
its right.
"""

from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.errors import UserError

POSE_ENTRIES = 5
"""Number of leading entries of a camera vector that hold its pose."""

ViewpointEncoding = Literal["cos-sin", "sin-cos", "yaw-twice", "azimuth", "raw"]


class Views(NamedTuple):
    """Images and their cameras, for a batch of scenes."""

    images: Tensor
    """Images as uint8 or as floats in 0..1, (scenes, views, channels, height, width)."""
    cameras: Tensor
    """Camera vectors, (scenes, views, entries)."""

    @property
    def pixels(self) -> Tensor:
        """The images as floats in 0..1."""
        return self.images if self.images.is_floating_point() else self.images / 255

    def nearest_pixels(self, queries: Tensor) -> Tensor:
        """For each of the (scenes, Q, entries) cameras, the `pixels` of the nearest view."""
        scenes = torch.arange(len(queries), device=queries.device)[:, None]
        return self.pixels[scenes, nearest_views(self.cameras, queries)]

    def take(self, views: slice | list[int]) -> "Views":
        """Select the same views from every scene."""
        return Views(self.images[:, views], self.cameras[:, views])


def encode_cameras(
    cameras: Tensor, encoding: ViewpointEncoding, position_scale: float = 1.0
) -> Tensor:
    """Encode cameras as a network's viewpoint vectors. Trained weights suit only one encoding."""
    position, rest = cameras[..., :3] * position_scale, cameras[..., 3:]
    if encoding == "raw":
        return torch.cat([position, rest], dim=-1)
    if encoding == "azimuth":  # MulMON's encoding: (cos - 1, sin, 0) of the position's azimuth
        x, y, z = position.unbind(dim=-1)
        distance = torch.hypot(x, y) + 1e-5
        return torch.stack([x / distance - 1, y / distance, torch.zeros_like(z)], dim=-1)
    angles = torch.stack([rest[..., 0], rest[..., 0 if encoding == "yaw-twice" else 1]], dim=-1)
    pair = [angles.sin(), angles.cos()] if encoding == "sin-cos" else [angles.cos(), angles.sin()]
    return torch.cat([position, torch.stack(pair, dim=-1).flatten(-2), rest[..., 2:]], dim=-1)


def nearest_views(cameras: Tensor, queries: Tensor) -> Tensor:
    """For each of the (B, Q, entries) `queries`, the index of the nearest of a scene's `cameras`.

    Poses are compared by direction, and by position in units of the scene's spread of cameras.
    """
    both = torch.cat([cameras, queries], dim=1)
    if both.shape[2] >= POSE_ENTRIES:
        positions = both[..., :3] - both[..., :3].mean(dim=1, keepdim=True)
        spread = positions.square().sum(dim=2, keepdim=True).mean(dim=1, keepdim=True).sqrt()
        scaled = torch.cat([positions / (spread + 1e-6), both[..., 3:]], dim=2)
        both = encode_cameras(scaled, "cos-sin")
    known, asked = both.tensor_split([cameras.shape[1]], dim=1)
    return (asked[:, :, None] - known[:, None]).square().sum(dim=3).argmin(dim=2)  # (B, Q)


def check_encoding(encoding: ViewpointEncoding, entries: int) -> None:
    """Raise a `UserError` if `encoding` needs a pose and the cameras have too few entries."""
    if encoding != "raw" and entries < POSE_ENTRIES:
        raise UserError(
            f"--viewpoint {encoding} needs a position, a yaw and a pitch, but these cameras have "
            f"{entries} entries. Use --viewpoint raw."
        )


def viewpoint_size(entries: int, encoding: ViewpointEncoding) -> int:
    """Return the length of the viewpoint vector for a camera with `entries` entries."""
    return {"raw": entries, "azimuth": 3}.get(encoding, entries + 2)


def camera_axes(cameras: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the cameras' forward, right and up unit vectors, each (..., 3)."""
    yaw, pitch = cameras[..., 3], cameras[..., 4]
    cos_pitch = np.cos(pitch)
    forward = np.stack([cos_pitch * np.cos(yaw), -cos_pitch * np.sin(yaw), np.sin(pitch)], axis=-1)
    right = np.stack([-np.sin(yaw), -np.cos(yaw), np.zeros_like(yaw)], axis=-1)
    return forward, right, np.cross(right, forward)


def look_along(position: np.ndarray, forward: np.ndarray) -> np.ndarray:
    """Return cameras at `position` that look along `forward`, with yaw in 0..2π."""
    x, y, z = np.moveaxis(forward, -1, 0)
    angles = np.stack([np.arctan2(-y, x) % (2 * np.pi), np.arctan2(z, np.hypot(x, y))], axis=-1)
    return np.concatenate([position, angles], axis=-1).astype(np.float32)


def focus_point(position: np.ndarray, forward: np.ndarray, guess: np.ndarray) -> np.ndarray:
    """Return the point nearest to all the cameras' optical axes, by least squares.

    In any direction that the axes do not constrain, the point stays at `guess`.
    """
    projectors = np.eye(3) - forward[:, :, None] * forward[:, None, :]
    right_side = np.einsum("nij,nj->i", projectors, position - guess)
    return guess + np.linalg.lstsq(projectors.sum(axis=0), right_side, rcond=1e-3)[0]


def orbit_cameras(cameras: np.ndarray, start: np.ndarray, turns: np.ndarray) -> np.ndarray:
    """Rotate the camera `start` by each angle in `turns` about the point that `cameras` face."""
    path = np.tile(start.astype(float), (len(turns), 1))
    path[:, 3] = (start[3] + turns) % (2 * np.pi)

    # For cameras on a ring or a sphere, the position is an affine function of the viewing
    # direction, whichever axis is up. Use that function if it fits exactly.
    position, forward = cameras[:, :3].astype(float), camera_axes(cameras.astype(float))[0]
    design, path_design = (np.c_[f, np.ones(len(f))] for f in (forward, camera_axes(path)[0]))
    coefficients = np.linalg.lstsq(design, position, rcond=1e-4)[0]
    exact = np.abs(design @ coefficients - position).max() < 1e-3 * position.std(axis=0).max()
    if exact and len(np.unique(cameras[:, 3])) > 5:
        path[:, :3] = path_design @ coefficients
    else:  # rotate about the vertical axis through the focus point
        centre = focus_point(position, forward, np.zeros(3))
        offset = complex(*(start[:2] - centre[:2])) * np.exp(-1j * turns)
        path[:, 0], path[:, 1] = centre[0] + offset.real, centre[1] + offset.imag
    return path.astype(np.float32)
