"""What two views say of their motion, including when they say less than a whole pose."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from common.epipolar import epipolar_distance, essential_from_pose
from common.errors import UserError
from models.matching.pose import Pose, rotation_angle

_CLOSE = 2e-3  # in normalised coordinates: about two pixels
_MOST = 0.9  # of the matches that a pose explains: what a simpler motion must explain to replace it
_BY_CHANCE = 20  # distinct matches that unrelated pictures can have close to a pose


class Motion(NamedTuple):
    """Without a baseline, there is no translation and no essential matrix."""

    rotation: np.ndarray
    translation: np.ndarray | None
    essential: np.ndarray | None
    inliers: np.ndarray
    """A mask over all the matches."""
    warnings: list[str]


def best_pose(matches: np.ndarray, poses: Sequence[Pose | None]) -> Pose | None:
    """The one that most of the matches lie close to."""

    def support(pose: Pose) -> int:
        return _distinct(matches[_distances(matches, pose)[0] < 2 * _CLOSE**2])

    return max(filter(None, poses), key=support, default=None)


def find_motion(
    matches: np.ndarray, pose: Pose | None, survivors: np.ndarray, threshold: float
) -> Motion:
    """From (n, 4) matches in normalised coordinates, their pose, and the network's survivors."""
    distances, essential = (
        _distances(matches, pose) if pose else (np.full(len(matches), np.inf), None)
    )
    # Of thousands of matches, many lie on a line by chance. Of few, the survivors are too few.
    judged = survivors | (survivors.sum() < 5 * _BY_CHANCE)
    explained = _distinct(matches[judged & (distances < 2 * _CLOSE**2)])
    planar = _on_one_plane(matches, judged)

    if _distinct(matches[planar]) >= max(8, _MOST * explained):
        rotation = _best_rotation(matches[planar])
        misses = np.linalg.norm(_rays(matches[:, :2]) @ rotation.T - _rays(matches[:, 2:]), axis=1)
        if np.median(misses[planar]) < _CLOSE / 2:
            same = rotation_angle(rotation) < 0.01
            what = "show the same view" if same else "differ by a rotation alone, or nearly"
            warning = f"the pictures {what}: there is no translation to find, and t and E are null"
            return Motion(rotation, None, None, 2 * misses**2 < threshold, [warning])
    if pose is None or essential is None:
        raise UserError(
            f"found no pose: too few of the {len(matches)} matches agree. "
            "Do the two pictures show the same thing?"
        )
    warnings = []
    if explained < _BY_CHANCE:
        warnings.append(f"only {explained} distinct matches fit closely: the pose may be chance")
    elif _distinct(matches[planar]) >= _MOST * explained:
        warnings.append(
            "one homography explains the matches: the scene is flat, or the camera only turned "
            "and the intrinsics are off. Another pose may fit as well"
        )
    return Motion(*pose, essential, distances < threshold, warnings)


def _distances(matches: np.ndarray, pose: Pose) -> tuple[np.ndarray, np.ndarray]:
    """And the pose's essential matrix."""
    essential = essential_from_pose(*map(torch.from_numpy, pose))
    return epipolar_distance(torch.from_numpy(matches), essential).numpy(), essential.numpy()


def _distinct(matches: np.ndarray) -> int:
    """Matches that share an end are one piece of evidence."""
    return min(len(np.unique(ends, axis=0)) for ends in (matches[:, :2], matches[:, 2:]))


def _on_one_plane(matches: np.ndarray, among: np.ndarray) -> np.ndarray:
    import cv2

    first, second = np.array(matches[among, :2]), np.array(matches[among, 2:])
    homography, inliers = cv2.findHomography(first, second, cv2.USAC_DEFAULT, _CLOSE)
    mask = np.zeros(len(matches), bool)
    if homography is not None:
        mask[among] = inliers.ravel() > 0
    return mask


def _rays(points: np.ndarray) -> np.ndarray:
    rays = np.column_stack([points, np.ones(len(points))])
    return rays / np.linalg.norm(rays, axis=1, keepdims=True)


def _best_rotation(matches: np.ndarray) -> np.ndarray:
    """Kabsch's: it turns the first rays onto the second with the least squared error."""
    left, _, right = np.linalg.svd(_rays(matches[:, 2:]).T @ _rays(matches[:, :2]))
    return left @ np.diag([1, 1, np.linalg.det(left @ right)]) @ right
