"""Calibrated cameras, and photographs with a pose."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np


@dataclass(frozen=True)
class Camera:
    """In pixels, with the centre of the top left one at (0, 0), as in OpenCV."""

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    distortion: tuple[float, ...] = ()
    """OpenCV's 4 or 8 coefficients, or none."""
    fisheye: bool = False

    @property
    def matrix(self) -> np.ndarray:
        """K."""
        return np.array([[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1]])

    def resized(self, width: int, height: int) -> Self | None:
        """The camera of a larger or smaller copy of its picture; None if the shape is another."""
        x, y = width / self.width, height / self.height
        if abs(x - y) > 1 / self.width + 1 / self.height:  # more than rounding explains
            return None
        cx, cy = (self.cx + 0.5) * x - 0.5, (self.cy + 0.5) * y - 0.5
        return replace(
            self, width=width, height=height, fx=self.fx * x, fy=self.fy * y, cx=cx, cy=cy
        )

    def turned(self, swap: int, mirror_x: int, mirror_y: int) -> "Camera":
        """The camera of its picture with x and y swapped, and then mirrored, as asked."""
        lens = list(self.distortion)
        tangential = lens[3:1:-1] if lens and not self.fisheye else [0, 0]
        axes = np.array(
            [(self.width, self.height), (self.fx, self.fy), (self.cx, self.cy), tangential]
        )
        size, focal, centre, skew = axes[:, ::-1] if swap else axes
        centre = np.where((mirror_x, mirror_y), size - 1 - centre, centre)
        if lens and not self.fisheye:
            lens[3:1:-1] = np.where((mirror_x, mirror_y), -skew, skew).tolist()
        (width, height), (fx, fy), (cx, cy) = (
            size.astype(int).tolist(),
            focal.tolist(),
            centre.tolist(),
        )
        return Camera(width, height, fx, fy, cx, cy, tuple(lens), self.fisheye)

    def normalise(self, pixels: np.ndarray) -> np.ndarray:
        """(n, 2) pixels as undistorted x/z and y/z. NaN where the lens model has no answer."""
        pixels = np.array(pixels, float)
        if not (self.distortion and len(pixels)):
            return (pixels - (self.cx, self.cy)) / (self.fx, self.fy)
        import cv2

        # OpenCV's default of 5 iterations is pixels off in the corners of a wide lens.
        plain = getattr(cv2, "undistortPointsIter", cv2.undistortPoints)  # in OpenCV 4, and in 5
        undistort = cv2.fisheye.undistortPoints if self.fisheye else plain
        points = undistort(
            pixels[:, None],
            self.matrix,
            np.array(self.distortion),
            R=np.eye(3),
            P=np.eye(3),
            criteria=(cv2.TERM_CRITERIA_COUNT + cv2.TERM_CRITERIA_EPS, 100, 1e-8),
        ).reshape(-1, 2)
        returns = np.abs(self.project(points) - pixels).max(axis=1, keepdims=True) < 0.1
        return np.where(returns, points, np.nan)

    def project(self, points: np.ndarray) -> np.ndarray:
        """The inverse of `normalise`."""
        points = np.array(points, float)
        if not (self.distortion and len(points)):
            return points * (self.fx, self.fy) + (self.cx, self.cy)
        import cv2

        lens = (self.matrix, np.array(self.distortion))
        if self.fisheye:
            return cv2.fisheye.distortPoints(points[:, None], *lens).reshape(-1, 2)
        rays = np.column_stack([points, np.ones(len(points))])
        return cv2.projectPoints(rays, np.zeros(3), np.zeros(3), *lens)[0].reshape(-1, 2)


@dataclass
class View:
    """A photograph and its pose, from world to camera: X_camera = rotation @ X + translation."""

    name: str
    path: Path
    camera: Camera
    rotation: np.ndarray
    translation: np.ndarray
    points: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    """The numbers of the reconstructed points that it shows, if there are any."""

    @property
    def centre(self) -> np.ndarray:
        """Where the camera stands."""
        return -self.rotation.T @ self.translation
