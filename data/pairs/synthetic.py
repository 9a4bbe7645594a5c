"""The built-in pairs: two views of a rippled slope, with most of the matches made wrong."""

from dataclasses import dataclass

import numpy as np
import torch

from common.sampling import keyed_rng
from data.pairs.base import Pair, label_pair

_MIDDLE = np.array([0, 0, 4.0])  # of the surface, in the first camera
_NOISE = 1e-3


@dataclass
class SyntheticPairs:
    """The surface is smooth because the network goes by neighbours that move alike."""

    split: str
    count: int
    matches: int
    right: tuple[float, float] = (0.15, 0.5)
    """The range of the share of matches that stay right."""

    def __len__(self) -> int:
        return self.count

    def pair(self, index: int) -> Pair:
        rng = keyed_rng("synthetic pair", self.split, index)
        while True:
            matches, rotation, translation = _two_views(rng, 4 * self.matches)
            if len(matches) >= self.matches:
                break
        matches = matches[: self.matches] + rng.normal(0, _NOISE, (self.matches, 4))
        right = round(rng.uniform(*self.right) * self.matches)
        matches[right:, 2:] = rng.uniform(-0.5, 0.5, (self.matches - right, 2))
        return label_pair(*map(torch.from_numpy, (rng.permutation(matches), rotation, translation)))

    def name(self, index: int) -> str:
        return f"built-in {self.split} pair {index}"

    def views(self, index: int) -> None:
        """There are no photographs."""


def _two_views(rng: np.random.Generator, tries: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The exact matches that both cameras see, and the pose."""
    first = rng.uniform(-0.5, 0.5, (tries, 2))
    ripple = 0.5 * np.sin(first @ rng.normal(0, 6, 2) + rng.uniform(0, 2 * np.pi))
    depth = _MIDDLE[2] + first @ rng.uniform(-2, 2, 2) + ripple
    points = np.column_stack([first, np.ones(tries)]) * depth[:, None]

    axis = rng.normal((0, rng.choice([-1, 1]), 0), 0.2)
    axis *= np.radians(rng.uniform(5, 45)) / np.linalg.norm(axis)
    rotation = torch.from_numpy(np.cross(np.eye(3), axis)).matrix_exp().numpy()
    translation = _MIDDLE - rotation @ _MIDDLE + rng.normal(0, 0.4, 3)
    moved = points @ rotation.T + translation
    second = moved[:, :2] / moved[:, 2:]
    seen = (np.abs(second) < 0.5).all(axis=1) & (moved[:, 2] > 0)
    return np.hstack([first, second])[seen], rotation, translation
