"""Recognising camera matrices that follow another convention than NeRF's.

That one is camera-to-world, with the columns right, up, backward and position.
"""

from typing import Any

import numpy as np

from common.viewpoints import focus_point

TRANSPOSED = "is transposed: the position is in its last row, and belongs in its last column"
"""The end of an error message, which follows the name of a matrix."""

_CONVERGING = 0.95  # the cosine of the angle within which cameras face a common point


def is_transposed(stored: Any) -> bool:
    """Whether 4x4 matrices have 0, 0, 0, 1 in their last column, and not in their last row."""
    try:
        matrices = np.array(stored, float).reshape(-1, 4, 4)
    except (TypeError, ValueError, OverflowError):
        return False
    column, row = (
        np.allclose(x, (0, 0, 0, 1), atol=1e-5) for x in (matrices[..., 3], matrices[:, 3])
    )
    return column and not row


def _convergence(position: np.ndarray, forward: np.ndarray) -> float:
    """1 if the cameras face a common point, -1 if they face away from one, and else about 0."""
    if np.linalg.eigvalsh(forward.T @ forward / len(forward))[-1] > 0.95:
        return 0.0  # nearly parallel lines of sight meet nowhere in particular
    offsets = focus_point(position, forward, position.mean(axis=0)) - position
    distances = np.linalg.norm(offsets, axis=1) + 1e-4 * np.abs(position).max() + 1e-12
    return float(np.median((offsets * forward).sum(axis=1) / distances))


def convention_problem(poses: np.ndarray) -> str:
    """Say which other convention (views, 3, 4) poses seem to follow, or return an empty string."""
    axes = poses[..., :3] / np.linalg.norm(poses[..., :3], axis=1)[:, None]
    position = poses[..., 3]
    if (np.linalg.det(axes) < 0).any():
        return (
            "a camera's matrix is mirrored: its determinant is negative. "
            "Its columns should be right, up and backward, in a right-handed world."
        )
    own = _convergence(position, -axes[..., 2]) if len(poses) > 3 else 1.0
    if own < -_CONVERGING:
        return (
            "the cameras look away from their common point. Unless they do face outward, their "
            "axes follow another convention. If it is OpenCV's or COLMAP's, negate the second and "
            "third columns of each matrix."
        )
    inverse_position = -np.einsum("nji,nj->ni", axes, position)
    others = {
        "the matrices are world-to-camera, and need inverting": (inverse_position, axes[:, 2]),
        "their rotations are transposed": (position, axes[:, 2]),
        "they look along their x axis, and not along -z": (position, axes[..., 0]),
        "they look along their y axis, and not along -z": (position, axes[..., 1]),
    }
    for cause, rays in others.items() if own < 0.7 else ():
        if abs(_convergence(*rays)) > 0.99:
            return (
                "the cameras face no common point, but would by another convention. "
                f"Check whether {cause}."
            )
    return ""
