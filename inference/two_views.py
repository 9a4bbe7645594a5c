"""The relative motion of two views, with checks for pure rotation, planes, rivals and chance."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from common.epipolar import epipolar_distance, essential_from_pose
from common.errors import UserError
from models.matching.estimators import (
    Pose,
    noise_threshold,
    refine_pose,
    robust_pose,
    sampson_distances,
    support,
)
from models.matching.pose import pose_errors, rotation_angle

LOW_CONFIDENCE = 0.6
"""A pose with less confidence than this gets a warning."""

_TOLERANCE = 2e-3  # inlier distance in normalised coordinates: about two pixels
_DEGENERATE_FRACTION = 0.95  # fraction of a pose's inliers that a rival homography must explain
_CHANCE_INLIERS = 12  # distinct inliers that a pose can have between unrelated images
_CHANCE_FRACTION = 0.01  # of the outliers, which lie near their epipolar lines by chance
_RIVAL_DEGREES = 10  # a pose that differs by more than this is another solution


class Motion(NamedTuple):
    """The motion between two cameras. A pure rotation has no translation or essential matrix."""

    rotation: np.ndarray
    translation: np.ndarray | None
    essential: np.ndarray | None
    inliers: np.ndarray
    """Boolean inlier mask over all the matches."""
    warnings: list[str]


class Trust(NamedTuple):
    """How far a pose can be trusted."""

    confidence: float
    """An estimate of the probability that the pose is within 10 degrees of the truth."""
    warnings: list[str]


def find_rivals(matches: np.ndarray, beliefs: np.ndarray, pose: Pose) -> list[Pose]:
    """Search for other poses that the matches support.

    `beliefs` has the network's inlier probability for each match, and 0 where it was pruned.
    """
    threshold = noise_threshold(matches, pose)
    distances = sampson_distances(matches, pose)
    # The best pose for the matches that are left over shows how much support chance, or repeated
    # structure, can give. And two poses fit any plane.
    order = np.argsort(-beliefs, kind="stable")[: np.count_nonzero(beliefs)]
    left_over = robust_pose(matches[order[distances[order] > 2 * threshold]], "poselib", threshold)
    found = filter(None, [left_over, *_poses_of_plane(matches[distances < threshold])])
    return [refine_pose(matches, rival) for rival in found]


def assess_pose(
    matches: np.ndarray, beliefs: np.ndarray, pose: Pose, others: Sequence[Pose | None]
) -> Trust:
    """Weigh a pose against `others`, and by how many of the believed matches it explains."""
    angles = ((other, max(pose_errors(other, pose))) for other in others if other)
    rivals = [(support(matches, x), angle) for x, angle in angles if angle > _RIVAL_DEGREES]
    own, (second, angle) = support(matches, pose), max(rivals, default=(0.0, 0.0))
    lead = max(0.0, own - max(second, 5))  # any five matches fit some pose
    inliers = sampson_distances(matches, pose) < noise_threshold(matches, pose)
    believed = beliefs[inliers].sum() / max(beliefs.sum(), 1e-9)
    # A logistic regression, fitted to pairs of Strecha's courtyard scenes and to built-in ones.
    confidence = 1 / (1 + math.exp(3.56 - 1.12 * math.log1p(lead) - 5.06 * believed))

    if second >= _CHANCE_INLIERS and lead < 0.5 * math.sqrt(own):
        warning = (
            f"another pose, {angle:.0f} degrees away, fits the matches nearly as well: "
            "the scene may be flat, or have repeated structure"
        )
        return Trust(min(confidence, 0.5), [warning])
    if confidence < LOW_CONFIDENCE:
        warning = f"the confidence is only {confidence:.2f}: the pose may be chance"
        return Trust(confidence, [warning])
    return Trust(confidence, [])


def find_motion(
    matches: np.ndarray, pose: Pose | None, survivors: np.ndarray, threshold: float
) -> Motion:
    """Check a pose for degeneracy, and return the motion with its inliers and any warnings.

    `matches` is (n, 4), in normalised coordinates. `survivors` masks those that the network did not
    prune, and `threshold` is the squared symmetric epipolar distance of an inlier.
    """
    distances, essential = np.full(len(matches), np.inf), None
    if pose:
        distances, essential = _distances_and_essential(matches, pose)
    close = distances < 2 * _TOLERANCE**2
    explained = _count_distinct(matches[close])
    on_a_plane = (_homography_inliers(matches, among) for among in (close, survivors))
    planar = max(on_a_plane, key=lambda mask: _count_distinct(matches[mask]))
    flat = _DEGENERATE_FRACTION * (explained - _CHANCE_FRACTION * np.count_nonzero(~close))

    # If a homography explains the matches, test whether it is a pure rotation.
    if _count_distinct(matches[planar]) >= max(8, flat):
        rotation = _best_rotation(matches[planar])
        rotated = _rays(matches[:, :2]) @ rotation.T
        residuals = np.linalg.norm(rotated - _rays(matches[:, 2:]), axis=1)
        if np.median(residuals[planar]) < _TOLERANCE / 2:
            same = rotation_angle(rotation) < 0.01
            what = "show the same view" if same else "differ by a rotation alone, or nearly"
            warning = f"the images {what}: there is no translation to find, and t and E are null"
            return Motion(rotation, None, None, 2 * residuals**2 < threshold, [warning])
    if pose is None or essential is None:
        raise UserError(
            f"found no pose: too few of the {len(matches)} matches agree. "
            "Do the two images show the same scene?"
        )
    warnings = []
    if explained < _CHANCE_INLIERS:
        warnings.append(f"only {explained} distinct matches fit closely: the pose may be chance")
    elif _count_distinct(matches[planar]) >= max(_CHANCE_INLIERS, flat):
        warnings.append(
            "one homography explains the matches: the scene is flat, or the camera only turned "
            "and the intrinsics are off. Another pose may fit as well"
        )
    return Motion(*pose, essential, distances < threshold, warnings)


def _distances_and_essential(matches: np.ndarray, pose: Pose) -> tuple[np.ndarray, np.ndarray]:
    """Return the matches' epipolar distances under `pose`, and its essential matrix."""
    essential = essential_from_pose(*map(torch.from_numpy, pose))
    return epipolar_distance(torch.from_numpy(matches), essential).numpy(), essential.numpy()


def _count_distinct(matches: np.ndarray) -> int:
    """Count matches, treating those that share a keypoint as one."""
    return min(len(np.unique(keypoints, axis=0)) for keypoints in (matches[:, :2], matches[:, 2:]))


def _homography_inliers(matches: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Fit a homography to the matches in the mask `among`. Return its inlier mask over all."""
    homography = _fit_homography(matches[among])
    if homography is None:
        return np.zeros(len(matches), bool)
    mapped = _rays(matches[:, :2]) @ homography.T
    errors = np.linalg.norm(mapped[:, :2] - matches[:, 2:] * mapped[:, 2:], axis=1)
    return errors < _TOLERANCE * np.abs(mapped[:, 2])


def _fit_homography(matches: np.ndarray) -> np.ndarray | None:
    import cv2

    if len(matches) < 4:
        return None
    first, second = np.array(matches[:, :2], float), np.array(matches[:, 2:], float)
    return cv2.findHomography(first, second, cv2.USAC_DEFAULT, _TOLERANCE)[0]


def _poses_of_plane(matches: np.ndarray) -> list[Pose]:
    """Return the poses that fit the plane on which the most matches lie."""
    import cv2

    homography = _fit_homography(matches)
    if homography is None:
        return []
    _, rotations, translations, _ = cv2.decomposeHomographyMat(homography, np.eye(3))
    return [
        Pose(np.asarray(rotation), np.ravel(translation) / np.linalg.norm(translation))
        for rotation, translation in zip(rotations, translations, strict=True)
        if np.isfinite(rotation).all() and np.linalg.norm(translation) > 0
    ]


def _rays(points: np.ndarray) -> np.ndarray:
    """Convert (n, 2) points in normalised coordinates to (n, 3) unit bearing vectors."""
    rays = np.column_stack([points, np.ones(len(points))])
    return rays / np.linalg.norm(rays, axis=1, keepdims=True)


def _best_rotation(matches: np.ndarray) -> np.ndarray:
    """Return the least-squares rotation from the first view's rays to the second's (Kabsch)."""
    left, _, right = np.linalg.svd(_rays(matches[:, 2:]).T @ _rays(matches[:, :2]))
    return left @ np.diag([1, 1, np.linalg.det(left @ right)]) @ right
