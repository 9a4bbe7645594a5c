"""A segmentation that needs no training: connected regions of clustered colours."""

import numpy as np
import torch
from torch import Tensor

_RADIUS = 0.2  # the distance from its cluster's centre that a pixel's features may have
_MAX_CLUSTERS = 16
_BRIGHTNESS_WEIGHT = 0.3  # shading changes the brightness within an object, but not its hue


def colour_regions(image: Tensor) -> Tensor:
    """Label the regions of a (3, H, W) image in 0..1, as (H, W) integers from 0."""
    from scipy.ndimage import label

    pixels = image.float().flatten(1).T.numpy()
    brightness = pixels.max(axis=1, keepdims=True)
    features = np.c_[(pixels + 0.02) / (brightness + 0.02), _BRIGHTNESS_WEIGHT * brightness]

    # Farthest-point clustering, which starts from the median colour: usually the background's.
    distances = [np.linalg.norm(features - np.median(features, axis=0), axis=1)]
    while len(distances) < _MAX_CLUSTERS and np.min(distances, axis=0).max() > _RADIUS:
        centre = features[np.min(distances, axis=0).argmax()]
        distances.append(np.linalg.norm(features - centre, axis=1))
    clusters = np.argmin(distances, axis=0).reshape(image.shape[1:])

    # The largest cluster stays whole, since objects cut a background into pieces.
    regions, background = np.zeros_like(clusters), np.bincount(clusters.ravel()).argmax()
    for cluster in np.setdiff1d(clusters, background):
        parts, _ = label(clusters == cluster)
        regions = np.where(parts > 0, parts + regions.max(), regions)
    return torch.from_numpy(regions)
