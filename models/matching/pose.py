"""Recovers the relative pose of two cameras with OpenCV, and measures its error.

Matches are (n, 4) arrays in normalised camera coordinates.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from common.flags import NonNegativeFloat, PositiveInt
from models.matching.sganet import Estimate

Estimator = Literal["ransac", "magsac", "prosac"]

_MIN_MATCHES = 5  # what the five-point solver needs


class Pose(NamedTuple):
    """A relative pose: X2 = rotation @ X1 + translation. The translation has unit length."""

    rotation: np.ndarray
    translation: np.ndarray


def _split_views(matches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split matches into each image's (n, 2) points, as contiguous float64 arrays for OpenCV."""
    return np.array(matches[:, :2], float, order="C"), np.array(matches[:, 2:], float, order="C")


def _best_pose(matrices: list[np.ndarray], matches: np.ndarray) -> Pose | None:
    """Among all the matrices' poses, find the one with most matches in front of both cameras."""
    import cv2

    if not len(matches):
        return None
    best, most_votes = None, 0
    for matrix in matrices:
        if np.isfinite(matrix).all():
            # Points more than 50 baselines away do not count, as in the published results.
            points = _split_views(matches)
            votes, rotation, translation, _ = cv2.recoverPose(matrix.astype(float), *points)
            if votes > most_votes:
                best, most_votes = Pose(rotation, translation[:, 0]), votes
    return best


def recover_pose(essential: np.ndarray, voters: np.ndarray) -> Pose | None:
    """Decompose an essential matrix into a pose, or return None if no match supports one.

    The cheirality check picks among the four solutions: the winner puts the most of the matches
    `voters` in front of both cameras.
    """
    return _best_pose([essential], voters)


def robust_pose(
    matches: np.ndarray, estimator: Estimator = "ransac", threshold: float = 1e-3
) -> Pose | None:
    """Estimate a pose with the five-point solver inside a robust estimator; None if that fails.

    PROSAC expects the matches to be sorted with the likeliest inliers first.
    """
    import cv2

    if len(matches) < _MIN_MATCHES:
        return None
    # Without this jitter, OpenCV 5 fails an assertion on matches that share a keypoint.
    matches = matches + 1e-6 * np.random.RandomState(0).randn(*matches.shape)
    method = {"ransac": cv2.RANSAC, "magsac": cv2.USAC_MAGSAC, "prosac": cv2.USAC_PROSAC}[estimator]
    try:
        essentials, inliers = cv2.findEssentialMat(
            *_split_views(matches), np.eye(3), method=method, prob=0.99999, threshold=threshold
        )
    except cv2.error:  # matches so degenerate that the jitter is no help
        return None
    if essentials is None:
        return None
    return _best_pose(list(essentials.reshape(-1, 3, 3)), matches[inliers[:, 0] > 0])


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


@dataclass
class PoseRecovery:
    """Options for recovering a relative pose from SGA-Net's estimate."""

    estimator: Estimator = "ransac"
    """Robust estimator to run on the matches that the network selects."""
    candidates: Literal["residual", "logit"] = "logit"
    """Matches to give the robust estimator. residual: all those within --pose-threshold of the
    network's fit, as in the original. logit: those that survive pruning with a positive logit."""
    top_k: PositiveInt | None = None
    """Give the robust estimator at most this many of the best candidate matches."""
    pose_threshold: NonNegativeFloat = 3e-5
    """Squared epipolar distance below which a match counts as an inlier of the network's fit, and
    so helps to choose among its four possible poses."""

    def pose_alone(self, matches: np.ndarray, estimate: Estimate) -> Pose | None:
        """Recover the pose from the network's own essential matrix, with no robust estimator."""
        inliers = matches[estimate.residuals.cpu().numpy() < self.pose_threshold]
        return recover_pose(estimate.essential.cpu().numpy(), inliers)

    def pose_refined(self, matches: np.ndarray, estimate: Estimate) -> Pose | None:
        """Recover the pose by running the robust estimator on the candidate matches."""
        return robust_pose(matches[self.chosen(estimate)], self.estimator)

    def chosen(self, estimate: Estimate) -> np.ndarray:
        """Return the indices of the candidate matches, best first, as PROSAC needs them."""
        if self.candidates == "logit":
            cost, threshold = -estimate.logits.cpu().numpy(), 0.0
        else:
            cost, threshold = estimate.residuals.cpu().numpy(), self.pose_threshold
        order = cost.argsort(kind="stable")
        return order[cost[order] < threshold][: self.top_k]
