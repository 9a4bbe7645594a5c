"""The cameras of the scene models, and how a network is told of one.

A camera is x, y, z, yaw and pitch, and then any further entries. z is up, angles are in radians,
and there is no roll. At yaw 0 it looks along x; a rising yaw turns it to its right.
"""

from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.errors import UserError

POSE_ENTRIES = 5
"""Entries of a camera that are its pose."""

ViewpointEncoding = Literal["cos-sin", "sin-cos", "yaw-twice", "azimuth", "raw"]


class Views(NamedTuple):
    """Posed pictures of a batch of scenes."""

    images: Tensor
    """(scenes, views, channels, height, width), as uint8 or in 0..1."""
    cameras: Tensor
    """(scenes, views, entries)."""

    @property
    def pixels(self) -> Tensor:
        """The images in 0..1."""
        return self.images if self.images.is_floating_point() else self.images / 255

    def take(self, views: slice | list[int]) -> "Views":
        """Some views of each scene."""
        return Views(self.images[:, views], self.cameras[:, views])


def encode_cameras(
    cameras: Tensor, encoding: ViewpointEncoding, position_scale: float = 1.0
) -> Tensor:
    """The viewpoints that a network takes. Weights are tied to one encoding."""
    position, rest = cameras[..., :3] * position_scale, cameras[..., 3:]
    if encoding == "raw":
        return torch.cat([position, rest], dim=-1)
    if encoding == "azimuth":  # MulMON's: (cos - 1, sin, 0) of where the camera stands
        x, y, z = position.unbind(dim=-1)
        distance = torch.hypot(x, y) + 1e-5
        return torch.stack([x / distance - 1, y / distance, torch.zeros_like(z)], dim=-1)
    angles = rest[..., [0, 0] if encoding == "yaw-twice" else [0, 1]]
    pair = [angles.sin(), angles.cos()] if encoding == "sin-cos" else [angles.cos(), angles.sin()]
    return torch.cat([position, torch.stack(pair, dim=-1).flatten(-2), rest[..., 2:]], dim=-1)


def check_encoding(encoding: ViewpointEncoding, entries: int) -> None:
    """Refuse to encode cameras that are not poses."""
    if encoding != "raw" and entries < POSE_ENTRIES:
        raise UserError(
            f"--viewpoint {encoding} needs a position, a yaw and a pitch, but these cameras have "
            f"{entries} entries. Use --viewpoint raw."
        )


def viewpoint_size(entries: int, encoding: ViewpointEncoding) -> int:
    """How many numbers a camera of so many entries becomes."""
    return {"raw": entries, "azimuth": 3}.get(encoding, entries + 2)


def camera_axes(cameras: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Forward, right and up, each of shape (..., 3)."""
    yaw, pitch = cameras[..., 3], cameras[..., 4]
    level = np.cos(pitch)
    forward = np.stack([level * np.cos(yaw), -level * np.sin(yaw), np.sin(pitch)], axis=-1)
    right = np.stack([-np.sin(yaw), -np.cos(yaw), np.zeros_like(yaw)], axis=-1)
    return forward, right, np.cross(right, forward)


def look_along(position: np.ndarray, forward: np.ndarray) -> np.ndarray:
    """The cameras that stand at `position` and look along `forward`. Yaw is in 0..2π."""
    x, y, z = np.moveaxis(forward, -1, 0)
    angles = np.stack([np.arctan2(-y, x) % (2 * np.pi), np.arctan2(z, np.hypot(x, y))], axis=-1)
    return np.concatenate([position, angles], axis=-1).astype(np.float32)


def focus_point(position: np.ndarray, forward: np.ndarray, guess: np.ndarray) -> np.ndarray:
    """The point nearest to all lines of sight. Where they leave it open, it stays at `guess`."""
    across = np.eye(3) - forward[:, :, None] * forward[:, None, :]
    pull = np.einsum("nij,nj->i", across, position - guess)
    return guess + np.linalg.lstsq(across.sum(axis=0), pull, rcond=1e-3)[0]


def orbit_cameras(cameras: np.ndarray, start: np.ndarray, turns: np.ndarray) -> np.ndarray:
    """The camera `start`, carried by each of the angles `turns` around what `cameras` look at."""
    path = np.tile(start.astype(float), (len(turns), 1))
    path[:, 3] = (start[3] + turns) % (2 * np.pi)

    # On a ring or a sphere the position is linear in the line of sight, whichever axis is up.
    position, forward = cameras[:, :3].astype(float), camera_axes(cameras.astype(float))[0]
    known, wanted = (np.c_[f, np.ones(len(f))] for f in (forward, camera_axes(path)[0]))
    rule = np.linalg.lstsq(known, position, rcond=1e-4)[0]
    exact = np.abs(known @ rule - position).max() < 1e-3 * position.std(axis=0).max()
    if exact and len(np.unique(cameras[:, 3])) > 5:
        path[:, :3] = wanted @ rule
    else:
        centre = focus_point(position, forward, np.zeros(3))
        arm = complex(*(start[:2] - centre[:2])) * np.exp(-1j * turns)
        path[:, 0], path[:, 1] = centre[0] + arm.real, centre[1] + arm.imag
    return path.astype(np.float32)
