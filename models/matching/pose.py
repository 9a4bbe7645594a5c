"""A relative pose from matches in normalised camera coordinates, with OpenCV."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from common.flags import NonNegativeFloat, PositiveInt
from models.matching.sganet import Estimate

Estimator = Literal["ransac", "magsac", "prosac"]

_FEWEST = 5


class Pose(NamedTuple):
    """X2 = rotation @ X1 + translation, which has unit length."""

    rotation: np.ndarray
    translation: np.ndarray


def recover_pose(essential: np.ndarray, voters: np.ndarray) -> Pose | None:
    """The one of a matrix's four poses that puts most of the (n, 4) voters before both cameras."""
    return _vote([essential], voters)


def robust_pose(
    matches: np.ndarray, estimator: Estimator = "ransac", threshold: float = 1e-3
) -> Pose | None:
    """The five-point solver in a robust estimator. PROSAC wants the likeliest matches first."""
    import cv2

    if len(matches) < _FEWEST:
        return None
    # Without this jitter, OpenCV 5 fails an assertion on matches that share an end point.
    matches = matches + 1e-6 * np.random.RandomState(0).randn(*matches.shape)
    method = {"ransac": cv2.RANSAC, "magsac": cv2.USAC_MAGSAC, "prosac": cv2.USAC_PROSAC}[estimator]
    try:
        found, inliers = cv2.findEssentialMat(
            *_ends(matches), np.eye(3), method=method, prob=0.99999, threshold=threshold
        )
    except cv2.error:  # matches so degenerate that the jitter is no help
        return None
    if found is None:
        return None
    return _vote(list(found.reshape(-1, 3, 3)), matches[inliers[:, 0] > 0])


def pose_errors(pose: Pose | None, truth: Pose) -> tuple[float, float]:
    """In degrees: of the rotation, and of the translation's line. Infinite without a pose."""
    if pose is None:
        return np.inf, np.inf
    lengths = np.linalg.norm(pose.translation) * np.linalg.norm(truth.translation)
    along = min(1.0, abs(pose.translation @ truth.translation) / lengths)
    return rotation_angle(pose.rotation.T @ truth.rotation), float(np.degrees(np.arccos(along)))


def rotation_angle(rotation: np.ndarray) -> float:
    """In degrees."""
    return float(np.degrees(np.arccos(np.clip((np.trace(rotation) - 1) / 2, -1, 1))))


def _vote(matrices: list[np.ndarray], voters: np.ndarray) -> Pose | None:
    import cv2

    best, most = None, 0
    for matrix in matrices if len(voters) else []:
        if np.isfinite(matrix).all():
            # Points further than 50 baselines do not vote, as in the published figures.
            votes, rotation, translation, _ = cv2.recoverPose(matrix.astype(float), *_ends(voters))
            if votes > most:
                best, most = Pose(rotation, translation[:, 0]), votes
    return best


def _ends(matches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.array(matches[:, :2], float, order="C"), np.array(matches[:, 2:], float, order="C")


@dataclass
class PoseRecovery:
    """How a pose is got from what the network says."""

    estimator: Estimator = "ransac"
    """The robust estimator that follows the network."""
    candidates: Literal["residual", "logit"] = "logit"
    """What it is given: all matches within --pose-threshold of the network's fit, as in the
    original, or the survivors with a positive logit."""
    top_k: PositiveInt | None = None
    """Give it only the best so many of those."""
    pose_threshold: NonNegativeFloat = 3e-5
    """The squared epipolar distance within which a match votes among the fit's four poses."""

    def pose_alone(self, matches: np.ndarray, estimate: Estimate) -> Pose | None:
        """The pose of the network's own fit to the (n, 4) matches."""
        voters = matches[estimate.residuals.cpu().numpy() < self.pose_threshold]
        return recover_pose(estimate.essential.cpu().numpy(), voters)

    def pose_refined(self, matches: np.ndarray, estimate: Estimate) -> Pose | None:
        """The robust estimator's pose."""
        return robust_pose(matches[self.chosen(estimate)], self.estimator)

    def chosen(self, estimate: Estimate) -> np.ndarray:
        """The indices of the candidates, best first, as PROSAC needs them."""
        by_logit = self.candidates == "logit"
        doubt = (-estimate.logits if by_logit else estimate.residuals).cpu().numpy()
        order = doubt.argsort(kind="stable")
        return order[doubt[order] < (0 if by_logit else self.pose_threshold)][: self.top_k]
