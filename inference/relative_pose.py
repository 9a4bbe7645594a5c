"""From one pair's cameras and matches to its relative pose, inliers and confidence."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from common.epipolar import epipolar_distance
from common.flags import NonNegativeFloat, PositiveInt
from common.logging import log
from data.pairs.sift import (
    Features,
    Matches,
    SiftConfig,
    find_features,
    normalise_matches,
)
from inference import (
    DeviceOptions,
    evaluating,
)
from inference.intrinsics import CalibratedImage, calibrate_image
from inference.pair_inputs import (
    check_inside_images,
    usable_rows,
)
from inference.two_views import Motion, Trust, assess_pose, find_motion, find_rivals
from models.matching.estimators import best_pose, noise_threshold
from models.matching.pose import PoseRecovery, mutual_rows
from models.matching.sganet import Estimate, SGANet

_FEWEST_MATCHES = 8  # from which a pose is estimated without the network


@dataclass(kw_only=True)
class MatchingOptions(PoseRecovery, DeviceOptions):
    """How a pair of images is calibrated and matched, and how its pose is estimated."""

    intrinsics: tuple[float, ...] = ()
    """Camera intrinsics, in pixels of the upright image: fx fy cx cy, or f cx cy, or f.
    By default, they are read from COLMAP, transforms.json or EXIF, or else guessed."""
    intrinsics2: tuple[float, ...] = ()
    """Intrinsics of the second camera, if they differ from --intrinsics."""
    colmap: Path | None = None
    """COLMAP reconstruction to read the intrinsics from.
    By default, the one whose folder contains the images."""
    normalised: bool = False
    """Read the file of matches as normalised camera coordinates instead of pixels."""
    robust: bool = True
    """Run the robust estimator (--estimator) after the network.
    With --no-robust, the pose comes from the network's own weighted eight-point fit."""
    inlier_threshold: NonNegativeFloat = 0.0
    """List the matches within this squared symmetric epipolar distance, in normalised coordinates.
    0 stands for the estimator's threshold, widened if the matches are noisy."""
    ignore_match_files: bool = False
    """Match with SIFT even in a folder that has hloc's or LightGlue's files of matches."""
    keypoints: PositiveInt = 2000
    """Number of SIFT keypoints to detect in each image."""
    max_side: PositiveInt = 2048
    """Downsample an image before SIFT if its longer side exceeds this many pixels."""
    max_matches: PositiveInt = 8000
    """Maximum number of matches given to the network, whose memory use is quadratic in them.
    Larger sets are subsampled evenly."""


class RelativePose(NamedTuple):
    """The pose of the second camera, X₂ = R X₁ + t. A pure rotation has no `t`, `E` or `F`."""

    R: np.ndarray
    t: np.ndarray | None
    """The translation, of unit length."""
    E: np.ndarray | None
    F: np.ndarray | None
    """The fundamental matrix, for undistorted pixels."""
    matches: np.ndarray
    """All the matches in pixels, as rows of x1, y1, x2, y2."""
    normalised: np.ndarray
    """The same in normalised camera coordinates, with NaN for a match that was left out."""
    candidates: np.ndarray
    """Row numbers of the matches that the network selected."""
    inliers: np.ndarray
    """Row numbers of the matches that fit the pose."""
    views: list[CalibratedImage]
    """The two cameras, each with the source of its intrinsics and any image."""
    warnings: list[str]
    """Every warning that was logged on the way."""
    confidence: float
    """An estimate of the probability that the pose is within 10 degrees of the truth."""
    inlier_threshold: float
    """The squared symmetric epipolar distance within which the `inliers` lie."""


def sift_features(view: CalibratedImage, options: MatchingOptions) -> Features:
    """Detect the keypoints of a view that has an image."""
    assert view.pixels is not None
    return find_features(view.pixels, SiftConfig(options.keypoints, options.max_side))


def calibrate_file(
    path: Path, numbers: Sequence[float], option: str, colmap: str | Path | None
) -> CalibratedImage:
    """Read an image with its camera. `numbers` are the values of the flag `option`."""
    folder = Path(colmap).expanduser().absolute() if colmap else None
    return calibrate_image(path, numbers, option, folder)


def find_pose(
    model: SGANet,
    views: list[CalibratedImage],
    found: Matches,
    settings: MatchingOptions,
    unchecked: str = "",
) -> RelativePose:
    """Estimate a pose. `unchecked` names matches that may not fit the images."""
    pixels = found.pixels  # (n, 4)
    normalised = normalise_matches(pixels, views[0].camera, views[1].camera)  # (n, 4)
    if settings.normalised:
        normalised = torch.from_numpy(pixels)
        pixels = np.hstack(
            [v.camera.project(x) for v, x in zip(views, np.hsplit(pixels, 2), strict=True)]
        )
    rows = usable_rows(model, normalised, found)
    if unchecked:
        check_inside_images(unchecked, pixels[rows], views)
    points = normalised[rows].numpy()
    ratios, mutuals = (x if x is None else x[rows] for x in (found.ratios, found.mutuals))
    with evaluating(model):
        estimate = _estimate(model, normalised[rows], ratios, mutuals, views, settings)

    plain = settings.pose_plain(points, ratios, mutuals)
    if settings.robust:
        network = settings.pose_refined(points, estimate, mutuals)
        pose = settings.winner(points, mutuals, network, plain)
    else:
        pose = network = settings.pose_alone(points, estimate)
    mutual = mutual_rows(len(points), mutuals)
    survivors = estimate.logits.isfinite().cpu().numpy()
    survivors |= not survivors.any()  # if the network was left out
    beliefs = np.where(survivors, estimate.logits.nan_to_num(neginf=0).sigmoid().cpu(), 0)[mutual]
    rivals = find_rivals(points[mutual], beliefs, pose) if pose else []
    if settings.robust and settings.compete and settings.estimator == "poselib":
        pose = best_pose(points[mutual], [pose, *rivals], settings.threshold)

    noise = (
        noise_threshold(points[mutual], pose, settings.threshold) if pose else settings.threshold
    )
    threshold = settings.inlier_threshold or 4 * noise**2  # Sampson's is then within `noise`
    motion = find_motion(points, pose, survivors, threshold)
    trust = Trust(1.0, [])  # in a pure rotation, whose own warning says what is unknown
    if pose and motion.translation is not None:
        trust = assess_pose(points[mutual], beliefs, pose, [network, plain, *rivals])

    all_points = np.full_like(pixels, np.nan)
    all_points[rows] = points
    return RelativePose(
        R=motion.rotation,
        t=motion.translation,
        E=motion.essential,
        F=_fundamental(motion, views, model, estimate),
        matches=pixels,
        normalised=all_points,
        candidates=rows[settings.chosen(estimate)],
        inliers=rows[motion.inliers],
        views=views,
        warnings=trust.warnings + motion.warnings,
        confidence=trust.confidence,
        inlier_threshold=threshold,
    )


def _estimate(
    model: SGANet,
    matches: torch.Tensor,
    ratios: torch.Tensor | None,
    mutuals: torch.Tensor | None,
    views: list[CalibratedImage],
    settings: MatchingOptions,
) -> Estimate:
    """Run the network on at most `--max-matches` of those matches that its filters admit.

    Matches that the network does not see get a logit of -inf.
    """
    device = next(model.parameters()).device
    admitted = model.config.admitted(matches, ratios, mutuals).numpy()
    matches = matches.float().to(device)
    logits = torch.full_like(matches[:, 0], -torch.inf)
    subset = np.arange(len(matches))
    if len(admitted) > settings.max_matches:
        subset = admitted[np.linspace(0, len(admitted) - 1, settings.max_matches, dtype=int)]
        log.info(
            f"the network sees {len(subset):,} of the {len(matches):,} matches (--max-matches)"
        )
    has_plain_pose = settings.robust and settings.compete and len(matches) >= _FEWEST_MATCHES
    if len(admitted) < model.config.fewest_matches and has_plain_pose:
        log.info(f"{len(admitted)} matches are too few for the network, so it is left out")
        return Estimate(torch.zeros(3, 3), -logits, logits)
    ratios, mutuals = (x if x is None else x[subset].to(device) for x in (ratios, mutuals))
    focals = torch.tensor([[view.camera.fx, view.camera.fy] for view in views], device=device)
    essential, _, logits[subset] = model.estimate(matches[subset], ratios, mutuals, focals)
    return Estimate(essential, epipolar_distance(matches, essential), logits)


def _fundamental(
    motion: Motion, views: list[CalibratedImage], model: SGANet, estimate: Estimate
) -> np.ndarray | None:
    """Return the fundamental matrix with unit norm, or None for a pure rotation."""
    essential = motion.essential
    if essential is None:
        return None
    if model.config.fundamental and estimate.essential.any():
        # The network's own fit is valid even if the intrinsics are wrong. Project it to rank 2.
        left, values, right = np.linalg.svd(estimate.essential.cpu().double().numpy())
        essential = left * (values * (1, 1, 0)) @ right
    first, second = (np.linalg.inv(view.camera.matrix) for view in views)
    fundamental = second.T @ essential @ first
    return fundamental / np.linalg.norm(fundamental)
