"""The relative motion of two views, with checks for pure rotation, planar scenes and chance."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from common.epipolar import epipolar_distance, essential_from_pose
from common.errors import UserError
from models.matching.pose import Pose, rotation_angle

_TOLERANCE = 2e-3  # inlier distance in normalised coordinates: about two pixels
_DEGENERATE_FRACTION = 0.9  # fraction of a pose's inliers that a rival homography must explain
_CHANCE_INLIERS = 20  # distinct inliers that a pose can have between unrelated images


class Motion(NamedTuple):
    """The motion between two cameras. A pure rotation has no translation or essential matrix."""

    rotation: np.ndarray
    translation: np.ndarray | None
    essential: np.ndarray | None
    inliers: np.ndarray
    """Boolean inlier mask over all the matches."""
    warnings: list[str]


def best_pose(matches: np.ndarray, poses: Sequence[Pose | None]) -> Pose | None:
    """Return the pose with the most distinct inliers, or None if there is no pose."""

    def support(pose: Pose) -> int:
        distances, _ = _distances_and_essential(matches, pose)
        return _count_distinct(matches[distances < 2 * _TOLERANCE**2])

    return max(filter(None, poses), key=support, default=None)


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
    # Among thousands of matches, many lie near an epipolar line by chance, so count only those
    # that survived the network's pruning. If too few survived, count all of them.
    considered = survivors | (survivors.sum() < 5 * _CHANCE_INLIERS)
    explained = _count_distinct(matches[considered & (distances < 2 * _TOLERANCE**2)])
    planar = _homography_inliers(matches, considered)

    # If a homography explains the matches, test whether it is a pure rotation.
    if _count_distinct(matches[planar]) >= max(8, _DEGENERATE_FRACTION * explained):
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
    elif _count_distinct(matches[planar]) >= _DEGENERATE_FRACTION * explained:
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
    """Fit a homography to the matches in the mask `among`, and return its inlier mask."""
    import cv2

    first, second = np.array(matches[among, :2]), np.array(matches[among, 2:])
    homography, inliers = cv2.findHomography(first, second, cv2.USAC_DEFAULT, _TOLERANCE)
    mask = np.zeros(len(matches), bool)
    if homography is not None:
        mask[among] = inliers.ravel() > 0
    return mask


def _rays(points: np.ndarray) -> np.ndarray:
    """Convert (n, 2) points in normalised coordinates to (n, 3) unit bearing vectors."""
    rays = np.column_stack([points, np.ones(len(points))])
    return rays / np.linalg.norm(rays, axis=1, keepdims=True)


def _best_rotation(matches: np.ndarray) -> np.ndarray:
    """Return the least-squares rotation from the first view's rays to the second's (Kabsch)."""
    left, _, right = np.linalg.svd(_rays(matches[:, 2:]).T @ _rays(matches[:, :2]))
    return left @ np.diag([1, 1, np.linalg.det(left @ right)]) @ right
