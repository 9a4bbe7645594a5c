"""Camera intrinsics with lens distortion, and posed photographs."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np


@dataclass(frozen=True)
class Camera:
    """Camera intrinsics in pixels. The top-left pixel is centred on (0, 0), as in OpenCV."""

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    distortion: tuple[float, ...] = ()
    """OpenCV's 4 or 8 distortion coefficients, or empty for no distortion."""
    fisheye: bool = False

    @property
    def matrix(self) -> np.ndarray:
        """The 3x3 intrinsic matrix K."""
        return np.array([[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1]])

    def resized(self, width: int, height: int) -> Self | None:
        """The intrinsics for a resized copy of the image, or None if the aspect ratio differs."""
        scale_x, scale_y = width / self.width, height / self.height
        if abs(scale_x - scale_y) > 1 / self.width + 1 / self.height:  # beyond rounding
            return None
        cx, cy = (self.cx + 0.5) * scale_x - 0.5, (self.cy + 0.5) * scale_y - 0.5
        return replace(
            self,
            width=width,
            height=height,
            fx=self.fx * scale_x,
            fy=self.fy * scale_y,
            cx=cx,
            cy=cy,
        )

    def turned(self, swap: int, mirror_x: int, mirror_y: int) -> "Camera":
        """The intrinsics after optionally transposing the image, and then mirroring x or y."""
        distortion = list(self.distortion)
        has_tangential = bool(distortion) and not self.fisheye
        # Each row is an (x, y) pair. The tangential coefficient of x is p2, and that of y is p1.
        p2_p1 = distortion[3:1:-1] if has_tangential else [0, 0]
        axes = np.array([(self.width, self.height), (self.fx, self.fy), (self.cx, self.cy), p2_p1])
        size, focal, centre, tangential = axes[:, ::-1] if swap else axes
        centre = np.where((mirror_x, mirror_y), size - 1 - centre, centre)
        if has_tangential:
            distortion[3:1:-1] = np.where((mirror_x, mirror_y), -tangential, tangential).tolist()
        width, height = size.astype(int).tolist()
        fx, fy = focal.tolist()
        cx, cy = centre.tolist()
        return Camera(width, height, fx, fy, cx, cy, tuple(distortion), self.fisheye)

    def normalise(self, pixels: np.ndarray) -> np.ndarray:
        """Convert (n, 2) pixels to undistorted (x/z, y/z). NaN where undistortion fails."""
        pixels = np.array(pixels, float)
        if not (self.distortion and len(pixels)):
            return (pixels - (self.cx, self.cy)) / (self.fx, self.fy)
        import cv2

        # OpenCV's default of 5 iterations is pixels off in the corners of a wide lens.
        # The variant that takes `criteria` has one name in OpenCV 4 and another in OpenCV 5.
        pinhole = getattr(cv2, "undistortPointsIter", cv2.undistortPoints)
        undistort = cv2.fisheye.undistortPoints if self.fisheye else pinhole
        points = undistort(
            pixels[:, None],
            self.matrix,
            np.array(self.distortion),
            R=np.eye(3),
            P=np.eye(3),
            criteria=(cv2.TERM_CRITERIA_COUNT + cv2.TERM_CRITERIA_EPS, 100, 1e-8),
        ).reshape(-1, 2)
        converged = np.abs(self.project(points) - pixels).max(axis=1, keepdims=True) < 0.1
        return np.where(converged, points, np.nan)

    def project(self, points: np.ndarray) -> np.ndarray:
        """Convert (n, 2) normalised coordinates to distorted pixels: the inverse of `normalise`."""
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
    """A photograph with its world-to-camera pose: X_camera = rotation @ X + translation."""

    name: str
    path: Path
    camera: Camera
    rotation: np.ndarray
    translation: np.ndarray
    points: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    """IDs of the reconstructed 3D points that the photograph sees, if any."""

    @property
    def centre(self) -> np.ndarray:
        """The camera's position in world coordinates."""
        return -self.rotation.T @ self.translation
