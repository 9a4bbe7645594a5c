"""Photographs with their cameras, and SIFT matches between two of them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.errors import UserError
from common.flags import PositiveInt
from data.cameras import Camera, View
from data.images import read_image, resize


class Photograph(NamedTuple):
    """Pixels, and the camera that fits them."""

    pixels: np.ndarray
    camera: Camera


class SiftConfig(NamedTuple):
    """How keypoints are found."""

    keypoints: PositiveInt = 2000
    max_side: PositiveInt = 2048
    """A larger picture is shrunk first: at 24 megapixels, SIFT takes gigabytes."""


class Features(NamedTuple):
    """A picture's keypoints."""

    pixels: np.ndarray
    """(n, 2), in the full-size picture."""
    descriptors: np.ndarray
    """(n, 128) of uint8."""


class Matches(NamedTuple):
    """For each keypoint of the first picture, the most similar one of the second."""

    pixels: np.ndarray
    """(n, 4): x1, y1, x2, y2."""
    ratios: Tensor | None = None
    """Descriptor distance to the nearest over that to the second nearest."""
    mutuals: Tensor | None = None
    """1 where the match is also the nearest from the second picture to the first, else 0."""


def read_photograph(view: View) -> Photograph:
    """A view's picture, which may be a resized copy of the one that was calibrated.

    COLMAP calibrates the pixels as stored, so EXIF turns them only if that fits the camera.
    """
    for upright in (False, True):
        pixels = read_image(view.path, upright=upright)
        if camera := view.camera.resized(pixels.shape[1], pixels.shape[0]):
            return Photograph(pixels, camera)
    raise UserError(
        f"{view.path} is {pixels.shape[1]}x{pixels.shape[0]}, but its camera is "
        f"{view.camera.width}x{view.camera.height}."
    )


def find_features(pixels: np.ndarray, sift: SiftConfig = SiftConfig()) -> Features:
    """Plain SIFT with almost no contrast threshold, as in OANet's data."""
    import cv2

    size = np.array(pixels.shape[:2])
    small = np.maximum(1, np.round(size * min(1, sift.max_side / size.max()))).astype(int)
    pixels = resize(pixels, (int(small[0]), int(small[1])), pixels.shape[2])
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if pixels.shape[2] == 3 else pixels
    detector = cv2.SIFT.create(nfeatures=sift.keypoints, contrastThreshold=1e-5)
    keypoints, descriptors = detector.detectAndCompute(grey, None)
    if not keypoints:
        return Features(np.empty((0, 2)), np.empty((0, 128), np.uint8))
    places = (np.array([keypoint.pt for keypoint in keypoints]) + 0.5) * (size / small)[::-1] - 0.5
    # Ties make OpenCV return a few more. Its descriptors are whole numbers up to 255.
    return Features(places[: sift.keypoints], descriptors[: sift.keypoints].astype(np.uint8))


def match_features(first: Features, second: Features) -> Matches:
    """Nothing is filtered, so many matches share an end."""
    if not len(first.pixels) or len(second.pixels) < 2:
        return Matches(np.empty((0, 4)), torch.empty(0), torch.empty(0))
    a, b = (torch.from_numpy(features.descriptors).float() for features in (first, second))
    # Whole numbers below 2^24, so float32 is exact, and every machine finds the same matches.
    squared = torch.addmm(b.square().sum(1), a, b.T, alpha=-2).add_(a.square().sum(1)[:, None])
    least, nearest = squared.min(dim=1)
    mutual = squared.min(dim=0).indices[nearest] == torch.arange(len(a))
    next_least = squared.scatter_(1, nearest[:, None], torch.inf).amin(dim=1)
    ratios = least.sqrt() / next_least.sqrt().clamp(min=1e-10)
    return Matches(
        np.hstack([first.pixels, second.pixels[nearest.numpy()]]), ratios, mutual.float()
    )


def normalise_matches(pixels: np.ndarray, first: Camera, second: Camera) -> Tensor:
    """(n, 4) matches in normalised camera coordinates, as float64."""
    ends = first.normalise(pixels[:, :2]), second.normalise(pixels[:, 2:])
    return torch.from_numpy(np.hstack(ends))
