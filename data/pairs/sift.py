"""SIFT keypoints of calibrated images, and nearest-neighbour matches between two images."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.errors import UserError
from common.flags import PositiveInt
from data.cameras import Camera, View
from data.images import read_image, resize


class Photograph(NamedTuple):
    """An image's pixels, and its camera at the same resolution."""

    pixels: np.ndarray
    camera: Camera


class SiftConfig(NamedTuple):
    """Settings for SIFT keypoint detection."""

    keypoints: PositiveInt = 2000
    """Maximum number of keypoints in an image."""
    max_side: PositiveInt = 2048
    """Larger images are downsampled to this side first: at 24 megapixels, SIFT takes gigabytes."""


class Features(NamedTuple):
    """The SIFT keypoints and descriptors of one image."""

    pixels: np.ndarray
    """Keypoint positions as (x, y) in the full-resolution image, of shape (n, 2)."""
    descriptors: np.ndarray
    """Descriptors as uint8, of shape (n, 128)."""


class Matches(NamedTuple):
    """Putative matches: each keypoint of one image and its nearest neighbour in another."""

    pixels: np.ndarray
    """Pixel coordinates as x1, y1, x2, y2, of shape (n, 4)."""
    ratios: Tensor | None = None
    """Lowe's ratio: the descriptor distance to the nearest neighbour over that to the second."""
    mutuals: Tensor | None = None
    """1 where the two keypoints are mutual nearest neighbours, and 0 elsewhere."""


def read_photograph(view: View) -> Photograph:
    """Read a view's image, which may be a resized copy, and scale its camera to match.

    COLMAP calibrates the pixels as stored, so the EXIF orientation is applied only if the image
    does not fit the camera without it.
    """
    for upright in (False, True):
        pixels = read_image(view.path, upright=upright)
        camera = view.camera.resized(pixels.shape[1], pixels.shape[0])
        if camera:
            return Photograph(pixels, camera)
    raise UserError(
        f"{view.path} is {pixels.shape[1]}x{pixels.shape[0]}, but its camera is "
        f"{view.camera.width}x{view.camera.height}."
    )


def find_features(pixels: np.ndarray, sift: SiftConfig = SiftConfig()) -> Features:
    """Detect SIFT keypoints with almost no contrast threshold, as in OANet's data."""
    import cv2

    size = np.array(pixels.shape[:2])
    resized = np.maximum(1, np.round(size * min(1, sift.max_side / size.max()))).astype(int)
    pixels = resize(pixels, (int(resized[0]), int(resized[1])), pixels.shape[2])
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if pixels.shape[2] == 3 else pixels
    detector = cv2.SIFT.create(nfeatures=sift.keypoints, contrastThreshold=1e-5)
    keypoints, descriptors = detector.detectAndCompute(grey, None)
    if not keypoints:
        return Features(np.empty((0, 2)), np.empty((0, 128), np.uint8))
    positions = np.array([keypoint.pt for keypoint in keypoints])
    positions = (positions + 0.5) * (size / resized)[::-1] - 0.5  # back to full resolution
    # On ties, OpenCV returns a few extra keypoints. Its descriptors are integers up to 255.
    return Features(positions[: sift.keypoints], descriptors[: sift.keypoints].astype(np.uint8))


def match_features(first: Features, second: Features) -> Matches:
    """Match each keypoint of `first` to its nearest neighbour in `second`.

    No ratio test or mutual check is applied, so many matches share a keypoint of `second`.
    """
    if not len(first.pixels) or len(second.pixels) < 2:
        return Matches(np.empty((0, 4)), torch.empty(0), torch.empty(0))
    a, b = (torch.from_numpy(features.descriptors).float() for features in (first, second))
    # Squared distances are integers below 2^24, so float32 is exact and all machines agree.
    squared = torch.addmm(b.square().sum(1), a, b.T, alpha=-2).add_(a.square().sum(1)[:, None])
    best, nearest = squared.min(dim=1)
    mutual = squared.min(dim=0).indices[nearest] == torch.arange(len(a))
    second_best = squared.scatter_(1, nearest[:, None], torch.inf).amin(dim=1)
    ratios = best.sqrt() / second_best.sqrt().clamp(min=1e-10)
    return Matches(
        np.hstack([first.pixels, second.pixels[nearest.numpy()]]), ratios, mutual.float()
    )


def normalise_matches(pixels: np.ndarray, first: Camera, second: Camera) -> Tensor:
    """Convert (n, 4) matches from pixels to normalised camera coordinates, in float64."""
    points = first.normalise(pixels[:, :2]), second.normalise(pixels[:, 2:])
    return torch.from_numpy(np.hstack(points))
