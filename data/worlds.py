"""From camera matrices in a scene's own coordinates to cameras in a world with z up."""

from typing import NamedTuple

import numpy as np

from common.viewpoints import focus, looking

_DISTANCE = 10 / 3  # of the cameras from the origin, as in DeepMind's Shepard-Metzler scenes


class World(NamedTuple):
    """A pose is (3, 4): the columns are right, up, backward and the position."""

    rotation: np.ndarray = np.eye(3)
    centre: np.ndarray = np.zeros(3)
    scale: float = 1.0

    def cameras(self, poses: np.ndarray) -> np.ndarray:
        """(poses, 5). A camera's roll is lost."""
        position = self.scale * (poses[:, :, 3] - self.centre) @ self.rotation.T
        return looking(position, -poses[:, :, 2] @ self.rotation.T)


def world_of(poses: np.ndarray) -> World:
    """As it is, if the cameras are level and near the origin; else upright, centred and scaled."""
    right, up, backward = (
        poses[..., :3] / np.linalg.norm(poses[..., :3], axis=1)[:, None]
    ).transpose(2, 0, 1)
    position = poses[..., 3]
    level = np.abs(right[:, 2]).max() < 0.02 and up[:, 2].min() > -0.02
    if level and 0.1 < np.linalg.norm(position, axis=1).max() < 20:
        return World()

    # Up is across every camera's right. Where they all face one way, their own up decides.
    mean_up = up.mean(axis=0)
    z = np.linalg.eigh(right.T @ right / len(right) - 0.02 * np.outer(mean_up, mean_up))[1][:, 0]
    z = z if z @ mean_up >= 0 else -z
    x = np.cross(z, right[np.abs(right @ z).argmin()])
    x /= np.linalg.norm(x)
    spread = np.linalg.norm(position - position.mean(axis=0), axis=1).max() or 1.0
    centre = focus(position, -backward, position.mean(axis=0) - 2 * spread * backward.mean(axis=0))
    distance = np.linalg.norm(position - centre, axis=1).mean()
    scale = _DISTANCE / distance if distance > 1e-6 * spread else 1.0
    return World(np.stack([x, np.cross(z, x), z]), centre, scale)
