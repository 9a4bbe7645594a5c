"""The built-in synthetic pairs: two views of a rippled slope, with mostly outlier matches."""

from dataclasses import dataclass

import numpy as np
import torch

from common.sampling import keyed_rng
from data.pairs.base import Pair, label_pair

_SURFACE_CENTRE = np.array([0, 0, 4.0])  # in the first camera's coordinates
_NOISE_STD = 1e-3  # keypoint noise, in normalised camera coordinates


def _two_views(
    rng: np.random.Generator, num_points: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sample a scene. Return the noise-free matches that both cameras see, and the pose."""
    first = rng.uniform(-0.5, 0.5, (num_points, 2))
    ripple = 0.5 * np.sin(first @ rng.normal(0, 6, 2) + rng.uniform(0, 2 * np.pi))
    depth = _SURFACE_CENTRE[2] + first @ rng.uniform(-2, 2, 2) + ripple
    points = np.column_stack([first, np.ones(num_points)]) * depth[:, None]

    # The second camera orbits the surface by 5 to 45 degrees, about a roughly vertical axis.
    axis = rng.normal((0, rng.choice([-1, 1]), 0), 0.2)
    axis *= np.radians(rng.uniform(5, 45)) / np.linalg.norm(axis)
    rotation = torch.from_numpy(np.cross(np.eye(3), axis)).matrix_exp().numpy()
    translation = _SURFACE_CENTRE - rotation @ _SURFACE_CENTRE + rng.normal(0, 0.4, 3)
    in_second = points @ rotation.T + translation
    second = in_second[:, :2] / in_second[:, 2:]
    visible = (np.abs(second) < 0.5).all(axis=1) & (in_second[:, 2] > 0)
    return np.hstack([first, second])[visible], rotation, translation


@dataclass
class SyntheticPairs:
    """A source of pairs that are generated on demand from the split and the index.

    The surface is smooth because the network relies on neighbouring inliers moving alike.
    """

    split: str
    count: int
    matches: int
    right: tuple[float, float] = (0.15, 0.5)
    """The range from which each pair's inlier ratio is sampled."""

    def __len__(self) -> int:
        return self.count

    def pair(self, index: int) -> Pair:
        rng = keyed_rng("synthetic pair", self.split, index)
        while True:  # resample the scene until enough points are visible in both views
            matches, rotation, translation = _two_views(rng, 4 * self.matches)
            if len(matches) >= self.matches:
                break
        matches = matches[: self.matches] + rng.normal(0, _NOISE_STD, (self.matches, 4))
        num_inliers = round(rng.uniform(*self.right) * self.matches)
        matches[num_inliers:, 2:] = rng.uniform(-0.5, 0.5, (self.matches - num_inliers, 2))
        return label_pair(*map(torch.from_numpy, (rng.permutation(matches), rotation, translation)))

    def name(self, index: int) -> str:
        return f"built-in {self.split} pair {index}"

    def views(self, index: int) -> None:
        """Return None, since synthetic pairs have no images."""
