"""Recovers a relative pose from SGA-Net's estimate, or without it, and measures a pose's error.

Matches are (n, 4) arrays in normalised camera coordinates.
"""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from torch import Tensor

from common.flags import NonNegativeFloat, NonNegativeInt, PositiveInt
from models.matching.estimators import (
    SIFT_THRESHOLD,
    Estimator,
    Pose,
    best_pose,
    recover_pose,
    refine_pose,
    robust_pose,
)
from models.matching.sganet import Estimate

_MAX_RATIO = 0.8  # Lowe's ratio test without the network, whatever the model's settings
_OPENCV_THRESHOLD = 1e-3  # as in the published results


def pose_errors(pose: Pose | None, truth: Pose) -> tuple[float, float]:
    """Return the rotation error and the translation's angular error, in degrees.

    The translation's sign is ignored. Both errors are infinite if there is no pose.
    """
    if pose is None:
        return np.inf, np.inf
    lengths = np.linalg.norm(pose.translation) * np.linalg.norm(truth.translation)
    cosine = min(1.0, abs(pose.translation @ truth.translation) / lengths)
    return rotation_angle(pose.rotation.T @ truth.rotation), float(np.degrees(np.arccos(cosine)))


def rotation_angle(rotation: np.ndarray) -> float:
    """Return the angle of a (3, 3) rotation matrix, in degrees."""
    return float(np.degrees(np.arccos(np.clip((np.trace(rotation) - 1) / 2, -1, 1))))


def mutual_rows(count: int, mutuals: Tensor | None) -> np.ndarray:
    """Return the indices of the matches that pass the mutual check, or all without the flags."""
    return np.arange(count) if mutuals is None else np.flatnonzero(mutuals.cpu().numpy())


def plain_rows(count: int, ratios: Tensor | None, mutuals: Tensor | None) -> np.ndarray:
    """Return the indices of the matches that pass the ratio test and the mutual check, best first.

    A test is left out where its values are missing or NaN.
    """
    rows = mutual_rows(count, mutuals)
    if ratios is None:
        return rows
    values = ratios.cpu().numpy()
    rows = rows[~(values[rows] >= _MAX_RATIO)]
    return rows[values[rows].argsort(kind="stable")]


@dataclass
class PoseRecovery:
    """Options for recovering a relative pose from SGA-Net's estimate."""

    estimator: Estimator = "poselib"
    """Robust estimator. poselib samples the most confident matches first, and its pose is refined
    on all the matches that fit it. The others are OpenCV's, and are not refined."""
    candidates: Literal["survivors", "logit", "residual"] = "survivors"
    """Matches to give the robust estimator. survivors: all those that survive pruning. logit: those
    of them with a positive logit. residual: all those within --pose-threshold of the network's fit,
    as in the original."""
    top_k: PositiveInt | None = None
    """Give the robust estimator at most this many of the best candidate matches."""
    pose_threshold: NonNegativeFloat = 3e-5
    """Squared epipolar distance below which a match counts as an inlier of the network's fit, and
    so helps to choose among its four possible poses."""
    compete: bool = field(default=True, kw_only=True)
    """Also estimate a pose without the network, after the ratio test and the mutual check,
    and keep whichever of the two poses more matches fit."""
    estimator_threshold: NonNegativeFloat = field(default=0.0, kw_only=True)
    """Inlier threshold of the robust estimator, in pixels divided by the focal length.
    0 stands for 7e-4 with PoseLib, and for 1e-3 with OpenCV."""
    estimator_seed: NonNegativeInt = field(default=0, kw_only=True)
    """Random seed of PoseLib's sampling."""

    @property
    def threshold(self) -> float:
        """The robust estimator's threshold."""
        default = SIFT_THRESHOLD if self.estimator == "poselib" else _OPENCV_THRESHOLD
        return self.estimator_threshold or default

    def pose_alone(self, matches: np.ndarray, estimate: Estimate) -> Pose | None:
        """Recover the pose from the network's own essential matrix, with no robust estimator."""
        inliers = matches[estimate.residuals.cpu().numpy() < self.pose_threshold]
        return recover_pose(estimate.essential.cpu().numpy(), inliers)

    def pose_refined(
        self, matches: np.ndarray, estimate: Estimate, mutuals: Tensor | None = None
    ) -> Pose | None:
        """Recover the pose by running the robust estimator on the candidate matches."""
        return self.pose_from_rows(matches, self.chosen(estimate), mutuals)

    def pose_plain(
        self, matches: np.ndarray, ratios: Tensor | None, mutuals: Tensor | None
    ) -> Pose | None:
        """Recover the pose without the network: the baseline, and the competitor."""
        return self.pose_from_rows(matches, plain_rows(len(matches), ratios, mutuals), mutuals)

    def pose_from_rows(
        self, matches: np.ndarray, rows: np.ndarray, mutuals: Tensor | None = None
    ) -> Pose | None:
        """Run the estimator on some rows. PoseLib's pose is refined on all the mutual matches."""
        pose = robust_pose(matches[rows], self.estimator, self.threshold, self.estimator_seed)
        if pose and self.estimator == "poselib":
            return refine_pose(matches[mutual_rows(len(matches), mutuals)], pose, self.threshold)
        return pose

    def winner(
        self, matches: np.ndarray, mutuals: Tensor | None, network: Pose | None, plain: Pose | None
    ) -> Pose | None:
        """Return the network's pose or, if they `compete`, the one with more support."""
        poses = [network, plain] if self.compete else [network]
        return best_pose(matches[mutual_rows(len(matches), mutuals)], poses, self.threshold)

    def chosen(self, estimate: Estimate) -> np.ndarray:
        """Return the indices of the candidate matches, best first."""
        if self.candidates == "residual":
            cost, threshold = estimate.residuals.cpu().numpy(), self.pose_threshold
        else:  # a match that was pruned has an infinite cost
            cost = -estimate.logits.cpu().numpy()
            threshold = 0.0 if self.candidates == "logit" else np.inf
        order = cost.argsort(kind="stable")
        return order[cost[order] < threshold][: self.top_k]
