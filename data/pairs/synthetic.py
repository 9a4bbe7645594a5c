"""The built-in synthetic pairs: imitations of SIFT's matches, or simple views of one surface."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from common.sampling import keyed_rng
from data.pairs.base import Pair, label_pair

Generator = Literal["simple", "realistic"]

_SURFACE_CENTRE = np.array([0, 0, 4.0])  # in the first camera's coordinates
_NOISE_STD = 1e-3  # keypoint noise, in normalised camera coordinates
_CLUSTERS = 24  # of keypoints, in a realistic image
_MIN_INLIER_RATIO = 0.01  # of a realistic pair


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
    rotation = _rotation(axis)
    translation = _SURFACE_CENTRE - rotation @ _SURFACE_CENTRE + rng.normal(0, 0.4, 3)
    in_second = points @ rotation.T + translation
    second = in_second[:, :2] / in_second[:, 2:]
    visible = (np.abs(second) < 0.5).all(axis=1) & (in_second[:, 2] > 0)
    return np.hstack([first, second])[visible], rotation, translation


@dataclass
class SyntheticPairs:
    """Simple pairs, generated on demand: uniform keypoints on a rippled slope, and no ratios.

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


class RealisticPairs(SyntheticPairs):
    """Pairs that imitate SIFT's nearest-neighbour matches between photographs.

    The distributions of the ratios and mutual flags follow those of Strecha's courtyard scenes.
    """

    def pair(self, index: int) -> Pair:
        rng, count = keyed_rng("realistic pair", self.split, index), self.matches
        while True:  # resample the scene until the views have enough in common
            half_size = rng.uniform(0.25, 0.75) * np.array([1, rng.uniform(0.55, 1)])
            first, clusters = _clustered_keypoints(rng, count, half_size)
            scene = _Scene(rng, first, half_size)
            second = scene.project(first)
            repeatability = scene.repeatability(first, second)
            repeatability *= rng.uniform(0.1, 1, _CLUSTERS)[clusters] * rng.uniform(0.2, 1)
            is_inlier = rng.random(count) < repeatability
            if is_inlier.mean() > _MIN_INLIER_RATIO:
                break

        # An outlier ends at any keypoint of the second image, or in a cluster of similar texture.
        others, other_clusters = _clustered_keypoints(rng, count, half_size)
        is_seen = _is_inside(second, half_size) & (rng.random(count) < rng.random())
        others[is_seen], other_clusters[is_seen] = second[is_seen], clusters[is_seen]
        likeness = np.clip(rng.random(_CLUSTERS)[clusters] + rng.normal(0, 0.03, count), 0, 0.999)
        ranks = np.where(rng.random(count) < rng.uniform(0, 0.5), likeness, rng.random(count))
        wrong = others[other_clusters.argsort(kind="stable")[(ranks * count).astype(int)]]
        ends = np.where(is_inlier[:, None], second, wrong)

        # Repeated structure, such as a row of windows, makes outliers that move alike.
        is_alike = is_inlier.copy()
        for _ in range(rng.integers(6)):
            rows = np.flatnonzero((clusters == rng.choice(clusters)) & ~is_alike)
            rows = rows[: int(rng.uniform(0, 0.3) * is_inlier.sum())]
            copies = scene.project(first[rows] + rng.normal(0, 0.4, 2) * half_size)
            is_seen = _is_inside(copies, half_size)
            ends[rows[is_seen]], is_alike[rows[is_seen]] = copies[is_seen], True

        # The fewer the inliers, the less distinctive each is. A low ratio is more often mutual.
        mean = np.clip(0.5 - 0.085 * np.log(is_inlier.mean()) + rng.normal(0, 0.05), 0.4, 0.88)
        mean = np.where(is_inlier, mean, mean + 0.06)
        ratios = np.where(
            is_alike,
            rng.beta(5 * mean, 5 * (1 - mean)),
            rng.beta(rng.uniform(12, 26), 1, count),
        )
        mutuals = rng.random(count) < np.where(is_alike, 0.5, 0.08) + 2 * (1 - ratios)

        noise = np.exp(rng.uniform(np.log(1e-4), np.log(6e-4))) * rng.standard_t(3, (count, 4))
        matches = np.hstack([first, ends]) + noise
        # SIFT gives some keypoints two orientations, and so their matches occur twice.
        twice = np.flatnonzero(rng.random(count) < np.where(is_alike, 0.15, 0.02))
        rows = rng.permutation(np.concatenate([twice, np.arange(count)])[:count])
        return label_pair(
            *map(torch.from_numpy, (matches[rows], scene.rotation, scene.translation)),
            ratios=torch.from_numpy(ratios[rows]).float(),
            mutuals=torch.from_numpy(mutuals[rows]).float(),
            intrinsics=torch.tensor([[1.0, 1, 0, 0]] * 2),
        )


def _clustered_keypoints(
    rng: np.random.Generator, count: int, half_size: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Sample (count, 2) keypoints in blobs and along edges, and the number of each's cluster."""
    centres = rng.uniform(-1, 1, (_CLUSTERS, 2)) * rng.uniform(0.3, 1) + rng.normal(0, 0.15, 2)
    spreads = np.exp(rng.normal(rng.uniform(-2.8, -1.4), 0.7, (_CLUSTERS, 1, 1)))
    shapes = spreads * rng.normal(size=(_CLUSTERS, 2, 2))
    clusters = rng.choice(_CLUSTERS, count, p=rng.dirichlet(np.full(_CLUSTERS, 2)))
    offsets = rng.normal(size=(count, 2))
    points = centres[clusters] + np.einsum("nij,nj->ni", shapes[clusters], offsets)
    is_stray = ~_is_inside(points, np.ones(2)) | (rng.random(count) < rng.uniform(0, 0.3))
    points[is_stray] = rng.uniform(-1, 1, (is_stray.sum(), 2))
    return points * half_size, clusters


class _Scene:
    """A few planes with ripples in front of the first camera, and a second camera facing them."""

    def __init__(
        self, rng: np.random.Generator, keypoints: np.ndarray, half_size: np.ndarray
    ) -> None:
        planes = rng.integers(1, 7)
        self.half_size = half_size
        self.anchors = rng.choice(keypoints, planes)  # a point lies on the nearest anchor's plane
        self.inverse_depths = np.exp(rng.normal(0, rng.uniform(0, 0.25), planes))
        self.slopes = rng.normal(0, 0.5, 2) + rng.normal(0, rng.uniform(0, 0.7), (planes, 2))
        self.waves, self.phases = rng.normal(0, 12, (2, 2)), rng.uniform(0, 2 * np.pi, (2, 1))
        self.ripple = 0.05 * rng.random() ** 2

        # The second camera orbits a point of the scene, often about a nearly vertical axis.
        target = self._points(rng.choice(keypoints, 20)).mean(axis=0)
        direction = rng.choice([0, np.pi]) + rng.normal(0, rng.choice([0.15, 2]))
        orbit = _rotation(
            rng.uniform(0.03, 1.3) * np.array([np.sin(direction), np.cos(direction), 0])
        )
        centre = target - orbit.T @ target * np.exp(rng.normal(0, 0.25))
        self.rotation = _rotation(rng.normal(0, (*(0.3 * half_size[::-1]), 0.1))) @ orbit
        self.translation = -self.rotation @ centre

    def project(self, keypoints: np.ndarray) -> np.ndarray:
        """Map (n, 2) keypoints of the first image into the second; NaN if behind its camera."""
        points = self._points(keypoints) @ self.rotation.T + self.translation
        return points[:, :2] / np.where(points[:, 2:] > 0.05, points[:, 2:], np.nan)

    def repeatability(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The chance of finding each true match, which falls with foreshortening and with scale."""
        (a, c), (b, d) = ((self.project(first + e) - second).T / 1e-6 for e in 1e-6 * np.eye(2))
        area = a * d - b * c  # negative where the second camera sees the back of the surface
        is_seen = (area > 1e-3) & _is_inside(second, self.half_size)
        area = np.where(is_seen, area, 1)
        distortion = (a * a + b * b + c * c + d * d) / (2 * area) - 1  # 0 for a similarity
        return np.where(is_seen, np.exp(-5 * distortion - 0.4 * np.abs(np.log(area))), 0)

    def _points(self, keypoints: np.ndarray) -> np.ndarray:
        """The (n, 3) points that the first camera sees at (n, 2) keypoints."""
        plane = ((self.anchors**2).sum(axis=1) - 2 * keypoints @ self.anchors.T).argmin(axis=1)
        tilt = np.einsum("ni,ni->n", keypoints - self.anchors[plane], self.slopes[plane])
        ripples = self.ripple * np.sin(self.waves @ keypoints.T + self.phases).sum(axis=0)
        inverse_depth = np.maximum(self.inverse_depths[plane] * (1 + tilt + ripples), 0.1)
        return np.column_stack([keypoints, np.ones(len(keypoints))]) / inverse_depth[:, None]


def _is_inside(points: np.ndarray, half_size: np.ndarray) -> np.ndarray:
    return (np.abs(points[:, 0]) < half_size[0]) & (np.abs(points[:, 1]) < half_size[1])


def _rotation(axis: np.ndarray) -> np.ndarray:
    """The matrix of the rotation about `axis`, by as many radians as it is long."""
    return torch.from_numpy(np.cross(np.eye(3), axis)).matrix_exp().numpy()
