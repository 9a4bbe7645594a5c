"""Robust estimators of a relative pose, from PoseLib and OpenCV, and the support for a pose.

Matches are (n, 4) arrays in normalised camera coordinates. So are thresholds: 1e-3 is one pixel at
a focal length of 1,000.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

Estimator = Literal["poselib", "ransac", "magsac", "prosac"]

SIFT_THRESHOLD = 7e-4
"""The Sampson distance within which most of SIFT's correct matches lie."""

_MIN_MATCHES = 5  # what the five-point solver needs
_MAX_WIDENING = 4  # of a threshold, for noisy matches
_UNIT_CAMERA = {"model": "SIMPLE_PINHOLE", "width": 0, "height": 0, "params": [1, 0, 0]}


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
    matches: np.ndarray, estimator: Estimator = "ransac", threshold: float = 1e-3, seed: int = 0
) -> Pose | None:
    """Estimate a pose with the five-point solver inside a robust estimator; None if that fails.

    PoseLib and PROSAC expect the likeliest inliers first. Only PoseLib takes a `seed`.
    """
    if len(matches) < _MIN_MATCHES:
        return None
    if estimator == "poselib":
        return _poselib_pose(_without_repeats(matches), threshold, seed)
    import cv2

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


def _poselib_pose(matches: np.ndarray, threshold: float, seed: int) -> Pose | None:
    """LO-RANSAC with progressive sampling."""
    import poselib

    options = {
        "max_epipolar_error": threshold,
        "seed": seed % 2**32,
        "progressive_sampling": True,
        # The sampling must have reached the last match by the time that it may stop.
        "max_prosac_iterations": 1000,
        "min_iterations": 1000,
        "max_iterations": 10_000,
    }
    if len(matches) < _MIN_MATCHES:
        return None
    pose, found = poselib.estimate_relative_pose(
        *_split_views(matches), _UNIT_CAMERA, _UNIT_CAMERA, options, {"loss_scale": threshold / 2}
    )
    return _from_poselib(pose) if found["num_inliers"] >= _MIN_MATCHES else None


def _from_poselib(pose: Any) -> Pose | None:
    length = np.linalg.norm(pose.t)
    is_valid = 0 < length < np.inf and np.isfinite(pose.R).all()
    return Pose(np.array(pose.R), pose.t / length) if is_valid else None


def _without_repeats(matches: np.ndarray) -> np.ndarray:
    """Keep the first of equal matches: SIFT gives some keypoints several orientations."""
    return matches[np.sort(np.unique(matches, axis=0, return_index=True)[1])]


def sampson_distances(matches: np.ndarray, pose: Pose) -> np.ndarray:
    """Return each match's Sampson distance, or infinity if its point lies behind a camera."""
    rotation, translation = pose
    first, second = (np.column_stack([x, np.ones(len(x))]) for x in _split_views(matches))
    essential = np.cross(translation, rotation, axis=0)
    in_second, in_first = first @ essential.T, second @ essential
    slopes = np.square(np.hstack([in_first[:, :2], in_second[:, :2]])).sum(axis=1)
    distances = np.abs((second * in_second).sum(axis=1)) / np.sqrt(slopes + 1e-30)

    rotated = first @ rotation.T
    parallax = np.cross(rotated, second)
    depths = [(np.cross(ray, translation) * parallax).sum(axis=1) for ray in (second, rotated)]
    is_far = np.linalg.norm(parallax, axis=1) < 3 * SIFT_THRESHOLD  # noise decides its depth's sign
    return np.where((np.minimum(*depths) > 0) | is_far, distances, np.inf)


def support(matches: np.ndarray, pose: Pose, threshold: float = SIFT_THRESHOLD) -> float:
    """MSAC's score: the number of inliers, each counted by how closely it fits the pose.

    Of the matches that share a keypoint, only the closest counts.
    """
    distances = sampson_distances(matches, pose)
    rows = distances.argsort(kind="stable")[: np.count_nonzero(distances < threshold)]
    for keypoints in _split_views(matches):
        rows = rows[np.sort(np.unique(keypoints[rows], axis=0, return_index=True)[1])]
    return float((1 - np.square(distances[rows] / threshold)).sum())


def best_pose(
    matches: np.ndarray, poses: Sequence[Pose | None], threshold: float = SIFT_THRESHOLD
) -> Pose | None:
    """Return the pose with the most support, or None if there is no pose."""
    return max(filter(None, poses), key=lambda x: support(matches, x, threshold), default=None)


def noise_threshold(matches: np.ndarray, pose: Pose, least: float = SIFT_THRESHOLD) -> float:
    """Return `least`, or up to four times as much if the matches near the pose are that noisy."""
    distances = sampson_distances(matches, pose)
    near = distances[distances < _MAX_WIDENING * least]
    deviation = 1.4826 * float(np.median(near)) if len(near) else 0.0  # if it is Gaussian
    return min(max(2.5 * deviation, least), _MAX_WIDENING * least)


def refine_pose(matches: np.ndarray, pose: Pose, least: float = SIFT_THRESHOLD) -> Pose:
    """Minimise a robust loss of the Sampson distances of all the matches that fit the pose."""
    import poselib

    for _ in range(2):  # a better pose brings in more matches
        threshold = noise_threshold(matches, pose, least)
        near = _without_repeats(matches[sampson_distances(matches, pose) < 2 * threshold])
        if len(near) <= _MIN_MATCHES:
            break
        start = poselib.CameraPose()
        start.R, start.t = pose
        options = {"loss_scale": threshold / 2, "max_iterations": 25}
        refined, _ = poselib.refine_relative_pose(
            *_split_views(near), start, _UNIT_CAMERA, _UNIT_CAMERA, options
        )
        pose = _from_poselib(refined) or pose
    return pose
