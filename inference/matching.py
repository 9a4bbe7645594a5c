"""Estimate the relative pose of two images, from SIFT matches or those of any other matcher."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tyro.conf import Positional

from common.epipolar import epipolar_distance
from common.errors import UserError
from common.files import atomic_write
from common.flags import NonNegativeFloat, PositiveInt
from common.logging import log, recorded_warnings
from data.cameras import Camera
from data.pairs.drawing import blank_views, draw_matches
from data.pairs.match_files import MATCH_SUFFIXES, matches_from_table, read_matches
from data.pairs.sift import Matches, SiftConfig, find_features, match_features, normalise_matches
from inference import (
    DeviceOptions,
    Input,
    as_array,
    as_image,
    as_keywords,
    as_model,
    as_options,
    as_path,
    check_paths,
    evaluating,
    on_chosen_device,
)
from inference.intrinsics import CalibratedImage, calibrate_array, calibrate_image, camera_from_flag
from inference.two_views import Motion, best_pose, find_motion
from models.matching.pose import PoseRecovery, robust_pose, rotation_angle
from models.matching.sganet import Estimate, SGANet


@dataclass(kw_only=True)
class Options(PoseRecovery, DeviceOptions):
    """Estimate the relative camera pose of two images with SGA-Net."""

    inputs: Positional[tuple[Path, ...]]
    """Two images, a file of matches (.npy, .npz, .txt, .csv), or both."""
    out: Path
    """Output .json file. A plot of the matches is written next to it as a .png."""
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
    inlier_threshold: NonNegativeFloat = 1e-4
    """Inlier threshold on the squared symmetric epipolar distance, in normalised coordinates."""
    keypoints: PositiveInt = 2000
    """Number of SIFT keypoints to detect in each image."""
    max_side: PositiveInt = 2048
    """Downsample an image before SIFT if its longer side exceeds this many pixels."""
    max_matches: PositiveInt = 8000
    """Maximum number of matches given to the network, whose memory use is quadratic in them.
    Larger sets are subsampled evenly."""
    overwrite: bool = False
    """Overwrite the output .json and .png files if they exist."""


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


def estimate_pose(
    model: SGANet | str | Path,
    *images: Input,
    matches: Input | None = None,
    colmap: str | Path | None = None,
    **options: Any,
) -> RelativePose:
    """Estimate the relative pose of two views, with an SGA-Net or the folder or Hub name of one.

    Give two images, or another matcher's `matches`, or both. An image is a path, or an array
    (height, width, channels) or (channels, height, width) of uint8 or of floats in 0..1. `matches`
    is a path, or an array with rows of x1 y1 x2 y2, then optionally the ratio and the mutual flag.
    The options are described in `Options`; an array has no EXIF, so give it `intrinsics`.
    """
    settings, given = as_options(Options, options), matches is not None
    if len(images) != 2 and (images or not given):
        raise UserError("give two images, or matches=, or both.")
    if settings.normalised and not given:
        raise UserError("normalised=True needs matches=.")
    with recorded_warnings() as warnings:
        pose = _find_pose(as_model(model, SGANet), images, matches, colmap, settings)
    return pose._replace(warnings=warnings)


def _find_pose(
    model: SGANet,
    images: Sequence[Input],
    matches: Input | None,
    colmap: str | Path | None,
    settings: Options,
) -> RelativePose:
    given = matches is not None
    views = _calibrate_views([as_image(x, "the image") for x in images], colmap, settings)
    name = str(matches) if isinstance(matches, str | Path) else "the array"
    if matches is None:
        found = _sift_matches(views, settings)
    elif isinstance(matches, str | Path):
        found = read_matches(as_path(matches))
    else:
        found = matches_from_table(np.array(as_array(matches, "matches"), float), "matches")
    pixels = found.pixels  # (n, 4)
    normalised = normalise_matches(pixels, views[0].camera, views[1].camera)  # (n, 4)
    if settings.normalised:
        normalised = torch.from_numpy(pixels)
        pixels = np.hstack(
            [v.camera.project(x) for v, x in zip(views, np.hsplit(pixels, 2), strict=True)]
        )
    rows = _usable_rows(model, normalised, found)
    if given and images:
        _check_inside_images(name, pixels[rows], views)

    points = normalised[rows].numpy()
    with evaluating(model):
        estimate = _estimate(model, normalised[rows], found, rows, views, settings.max_matches)
    recover_pose = settings.pose_refined if settings.robust else settings.pose_alone
    poses = [recover_pose(points, estimate)]
    if given and settings.robust:
        # Pruning can hurt when another matcher gives few, clean matches, so try them all too.
        poses.append(robust_pose(points, settings.estimator))
    survivors = estimate.logits.isfinite().cpu().numpy()
    motion = find_motion(points, best_pose(points, poses), survivors, settings.inlier_threshold)
    for warning in motion.warnings:
        log.warning(warning)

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
        warnings=motion.warnings,
    )


def predict(folder: Path, options: Options) -> None:
    """Write the pose and its inliers as JSON, and a plot of the matches as a PNG."""
    with recorded_warnings() as warnings:  # even those about the device go into the file
        on_chosen_device(partial(_write_pose, warnings))(folder, options)


def _write_pose(warnings: list[str], folder: Path, options: Options) -> None:
    out = options.out.expanduser().resolve()
    inputs = [path.expanduser() for path in options.inputs]
    if out.suffix.lower() != ".json":
        raise UserError(f"--out {out} should end in .json.")
    plot_path = out.with_suffix(".png")
    if any(plot_path.exists() and path.exists() and plot_path.samefile(path) for path in inputs):
        raise UserError(
            f"the plot written next to --out would replace the input {plot_path}. "
            "Choose another name."
        )
    for path in (out, plot_path):
        check_paths(inputs, path, [path.suffix.lower()], options.overwrite)
    match_files = [path for path in inputs if path.suffix.lower() in MATCH_SUFFIXES]
    image_paths = [path for path in inputs if path not in match_files]
    if (len(image_paths), len(match_files)) not in [(2, 0), (2, 1), (0, 1)]:
        raise UserError("give two images, or one file of matches, or all three.")
    if options.normalised and not match_files:
        raise UserError("--normalised needs a file of matches.")

    matches = match_files[0] if match_files else None
    keywords = as_keywords(options)
    pose = estimate_pose(folder, *image_paths, matches=matches, colmap=options.colmap, **keywords)
    summary = f"{len(pose.inliers)} inliers of {len(pose.matches)} matches"
    with atomic_write(out) as staged_json, atomic_write(plot_path) as staged_plot:
        _write_json(staged_json, pose._replace(warnings=warnings))
        _write_plot(staged_plot, pose, summary)
    log.info(f"{summary}; the camera turns by {rotation_angle(pose.R):.1f} degrees")
    log.info(f"wrote {out} and {plot_path}")


def _write_json(path: Path, pose: RelativePose) -> None:
    matrices = {"R": pose.R, "t": pose.t, "E": pose.E, "F": pose.F}
    result = {
        **{name: None if x is None else x.tolist() for name, x in matrices.items()},
        "warnings": pose.warnings,
        "cameras": [asdict(view.camera) | {"source": view.source} for view in pose.views],
        "matches": len(pose.matches),
        "inliers": pose.inliers.tolist(),
        "inlier_points": pose.matches[pose.inliers].tolist(),
    }
    # Write one key per line: `indent` would put every number on a line of its own.
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in result.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def _write_plot(path: Path, pose: RelativePose, summary: str) -> None:
    images = [view.pixels for view in pose.views if view.pixels is not None]
    coordinates = pose.matches.copy()
    if not images:
        used = np.isfinite(pose.normalised).all(axis=1)
        images, coordinates[used] = blank_views(pose.normalised[used])
    shown = np.union1d(pose.candidates, pose.inliers)
    title = f"{summary} (green); kept by the network, but off the pose (red)"
    draw_matches(images, coordinates[shown], np.isin(shown, pose.inliers), title, 480).save(path)


def _calibrate_views(
    images: list[Path | np.ndarray], colmap: str | Path | None, options: Options
) -> list[CalibratedImage]:
    """Return the two cameras, with their images if any were given."""
    first = options.intrinsics, "--intrinsics"
    flags = [first, (options.intrinsics2, "--intrinsics2") if options.intrinsics2 else first]
    if images:
        folder = Path(colmap).expanduser().absolute() if colmap else None
        views = []
        for image, flag in zip(images, flags, strict=True):
            if isinstance(image, Path):
                view = calibrate_image(image, *flag, folder)
                log.info(f"{image}: focal length {view.camera.fx:.0f} pixels ({view.source})")
            elif colmap:
                raise UserError("colmap= finds an image by its path. Give an array intrinsics=.")
            else:
                view = calibrate_array(image, *flag)
            views.append(view)
        return views
    if options.intrinsics:
        return [camera_from_flag(*flag, None) for flag in flags]
    if not options.normalised:
        raise UserError(
            "matches in pixels need their cameras: give the two images too, or --intrinsics "
            "f cx cy. If they are in normalised camera coordinates, add --normalised."
        )
    return [CalibratedImage(Camera(0, 0, 1, 1, 0, 0), "normalised")] * 2


def _sift_matches(views: list[CalibratedImage], options: Options) -> Matches:
    sift = SiftConfig(options.keypoints, options.max_side)
    return match_features(*(find_features(v.pixels, sift) for v in views if v.pixels is not None))


def _usable_rows(model: SGANet, matches: torch.Tensor, found: Matches) -> np.ndarray:
    """Check the matches, and return the indices of those whose model inputs are all finite."""
    usable = matches.float().isfinite().all(dim=1)
    for name in model.config.needs:
        values = getattr(found, name)
        if values is None or (len(values) and values.isnan().all()):
            raise UserError(
                f"this model was trained with --{name[:-1]}, and the matches have no {name}: the "
                "fifth column is the ratio, the sixth the mutual flag. Add them, or use a model "
                "without."
            )
        usable &= values.isfinite()
        if name == "ratios" and len(values) and values.nan_to_num().max() > 1:
            raise UserError(
                "the ratios go above 1. Lowe's ratio is lower for a more confident match."
            )
    if not usable.all():
        log.warning(f"left out {int((~usable).sum())} matches that are not finite")
    median_offset = float(matches[usable].abs().median()) if usable.any() else 0.0
    if median_offset > 5:
        raise UserError(
            f"the matches lie {median_offset:.0f} focal lengths from the principal point. "
            "Check --intrinsics, which are in pixels, and --normalised."
        )
    return np.flatnonzero(usable.numpy())


def _check_inside_images(name: str, pixels: np.ndarray, views: list[CalibratedImage]) -> None:
    """Check that the matches fit the images, as matchers often work on resized copies."""
    sizes = np.array([(view.camera.width, view.camera.height) for view in views]).ravel()
    relative = (pixels + 0.5) / sizes
    if len(relative) and (np.mean(abs(relative - 0.5) > 0.52) > 0.01 or relative.max() < 0.05):
        raise UserError(
            f"the matches in {name} run from {pixels.min():.4g} to {pixels.max():.4g}, which does "
            f"not fit images of {sizes[0]}x{sizes[1]} and {sizes[2]}x{sizes[3]}. They should be "
            "in pixels of the upright images, or come with --normalised."
        )
    reach = relative.max(axis=0, initial=0).reshape(2, 2)  # by image, and then by x and y
    if (sizes[:2] == sizes[2:]).all():  # both were resized alike, and one may be cut by the overlap
        reach = reach.max(axis=0, keepdims=True)
    for fraction, size in zip(reach if len(relative) else (), sizes.reshape(2, 2), strict=False):
        if fraction.max() < 0.9 or fraction.min() < 0.7:
            width, height = fraction * size
            log.warning(
                f"the matches in {name} cover only the top left {width:.0f}x{height:.0f} of a "
                f"{size[0]}x{size[1]} image. If they were found in smaller, resized copies, scale "
                "them to the full size, or give those copies as the images."
            )


def _estimate(
    model: SGANet,
    matches: torch.Tensor,
    found: Matches,
    rows: np.ndarray,
    views: list[CalibratedImage],
    max_matches: int,
) -> Estimate:
    """Run the network on at most `max_matches` of `matches`, which are the `rows` of `found`.

    Matches that the network does not see get a logit of -inf.
    """
    device = next(model.parameters()).device
    matches = matches.float().to(device)
    subset = np.linspace(0, len(rows) - 1, min(len(rows), max_matches), dtype=int)
    if len(subset) < len(rows):
        log.info(f"the network sees {max_matches:,} of the {len(rows):,} matches (--max-matches)")
    ratios, mutuals = (
        x if x is None else x[rows[subset]].to(device) for x in (found.ratios, found.mutuals)
    )
    focals = torch.tensor([[view.camera.fx, view.camera.fy] for view in views], device=device)
    essential, _, subset_logits = model.estimate(matches[subset], ratios, mutuals, focals)
    logits = torch.full_like(matches[:, 0], -torch.inf)
    logits[subset] = subset_logits
    return Estimate(essential, epipolar_distance(matches, essential), logits)


def _fundamental(
    motion: Motion, views: list[CalibratedImage], model: SGANet, estimate: Estimate
) -> np.ndarray | None:
    """Return the fundamental matrix with unit norm, or None for a pure rotation."""
    essential = motion.essential
    if essential is None:
        return None
    if model.config.fundamental:
        # The network's own fit is valid even if the intrinsics are wrong. Project it to rank 2.
        left, values, right = np.linalg.svd(estimate.essential.cpu().double().numpy())
        essential = left * (values * (1, 1, 0)) @ right
    first, second = (np.linalg.inv(view.camera.matrix) for view in views)
    fundamental = second.T @ essential @ first
    return fundamental / np.linalg.norm(fundamental)
