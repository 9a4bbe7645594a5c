"""Estimate the relative pose of two images, from SIFT matches or those of any other matcher."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tyro.conf import Positional

from common.epipolar import epipolar_distance
from common.errors import UserError
from common.files import atomic_write
from common.flags import NonNegativeFloat, PositiveInt
from common.logging import log
from data.cameras import Camera
from data.pairs.drawing import blank_views, draw_matches
from data.pairs.match_files import MATCH_SUFFIXES, read_matches
from data.pairs.sift import Matches, SiftConfig, find_features, match_features, normalise_matches
from inference import best_device, check_paths
from inference.intrinsics import CalibratedImage, calibrate_image, camera_from_flag
from inference.two_views import Motion, best_pose, find_motion
from models.matching.pose import PoseRecovery, robust_pose, rotation_angle
from models.matching.sganet import Estimate, SGANet


@dataclass(kw_only=True)
class Options(PoseRecovery):
    """Estimate the relative camera pose of two images with SGA-Net."""

    inputs: Positional[tuple[Path, ...]]
    """Two images, a file of matches (.npy, .npz, .txt, .csv), or both."""
    out: Path
    """Output .json file. A plot of the matches is written next to it as a .png."""
    intrinsics: tuple[float, ...] = ()
    """Camera intrinsics, in pixels of the upright image: fx fy cx cy, or f cx cy, or f.
    By default, they are read from COLMAP or EXIF, or else guessed."""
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


def predict(folder: Path, options: Options) -> None:
    """Write the pose and its inliers as JSON, and a plot of the matches as a PNG."""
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

    model = SGANet.from_pretrained(folder).to(best_device())
    views = _calibrate_views(image_paths, options)
    found = read_matches(match_files[0]) if match_files else _sift_matches(views, options)
    pixels = found.pixels  # (n, 4)
    matches = normalise_matches(pixels, views[0].camera, views[1].camera)  # (n, 4)
    if options.normalised:
        matches = torch.from_numpy(pixels)
        pixels = np.hstack(
            [v.camera.project(x) for v, x in zip(views, np.hsplit(pixels, 2), strict=True)]
        )
    rows = _usable_rows(model, matches, found)
    if match_files and image_paths:
        _check_inside_images(match_files[0], pixels[rows], views)

    points = matches[rows].numpy()
    estimate = _estimate(model, matches[rows], found, rows, views, options.max_matches)
    recover_pose = options.pose_refined if options.robust else options.pose_alone
    poses = [recover_pose(points, estimate)]
    if match_files and options.robust:
        # Pruning can hurt when another matcher gives few, clean matches, so try them all too.
        poses.append(robust_pose(points, options.estimator))
    survivors = estimate.logits.isfinite().cpu().numpy()
    motion = find_motion(points, best_pose(points, poses), survivors, options.inlier_threshold)

    result = _result(motion, views, model, estimate)
    result |= {"matches": len(pixels), "inliers": rows[motion.inliers].tolist()}
    result["inlier_points"] = pixels[rows[motion.inliers]].tolist()
    summary = f"{motion.inliers.sum()} inliers of {len(pixels)} matches"
    with atomic_write(out) as staged_json, atomic_write(plot_path) as staged_plot:
        # Write one key per line: `indent` would put every number on a line of its own.
        lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in result.items())
        staged_json.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        images = [view.pixels for view in views if view.pixels is not None]
        coordinates = pixels[rows]
        if not images:
            images, coordinates = blank_views(points)
        shown = np.union1d(options.chosen(estimate), np.flatnonzero(motion.inliers))
        title = f"{summary} (green); kept by the network, but off the pose (red)"
        plot = draw_matches(images, coordinates[shown], motion.inliers[shown], title, 480)
        plot.save(staged_plot)
    for warning in motion.warnings:
        log.warning(warning)
    log.info(f"{summary}; the camera turns by {rotation_angle(motion.rotation):.1f} degrees")
    log.info(f"wrote {out} and {plot_path}")


def _calibrate_views(image_paths: list[Path], options: Options) -> list[CalibratedImage]:
    """Return the two cameras, with their images if any were given."""
    first = options.intrinsics, "--intrinsics"
    flags = [first, (options.intrinsics2, "--intrinsics2") if options.intrinsics2 else first]
    if image_paths:
        colmap = options.colmap and options.colmap.expanduser().absolute()
        views = [
            calibrate_image(p, *flag, colmap) for p, flag in zip(image_paths, flags, strict=True)
        ]
        for path, (camera, source, _) in zip(image_paths, views, strict=True):
            log.info(f"{path}: focal length {camera.fx:.0f} pixels ({source})")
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
                f"this model was trained with --{name[:-1]}, and the file has no {name}: the fifth "
                "column is the ratio, the sixth the mutual flag. Add them, or use a model without."
            )
        usable &= values.isfinite()
        if name == "ratios" and len(values) and values.nan_to_num().max() > 1:
            raise UserError(
                "the file's ratios go above 1. Lowe's ratio is lower for a more confident match."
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


def _check_inside_images(path: Path, pixels: np.ndarray, views: list[CalibratedImage]) -> None:
    """Check that the matches fit the images, as matchers often work on resized copies."""
    sizes = np.array([(view.camera.width, view.camera.height) for view in views]).ravel()
    relative = (pixels + 0.5) / sizes
    if len(relative) and (np.mean(abs(relative - 0.5) > 0.52) > 0.01 or relative.max() < 0.05):
        raise UserError(
            f"the matches in {path} run from {pixels.min():.4g} to {pixels.max():.4g}, which does "
            f"not fit images of {sizes[0]}x{sizes[1]} and {sizes[2]}x{sizes[3]}. They should be "
            "in pixels of the upright images, or come with --normalised."
        )
    if len(relative) and relative[:, ::2].max() < 0.7:
        log.warning(f"all matches in {path} lie on the left. Are they from downsampled images?")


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


def _result(
    motion: Motion, views: list[CalibratedImage], model: SGANet, estimate: Estimate
) -> dict[str, Any]:
    """Return the JSON fields for the pose, its matrices, the warnings and the cameras."""
    fundamental = None
    essential = motion.essential
    if essential is not None:
        if model.config.fundamental:
            # The network's own fit is valid even if the intrinsics are wrong. Project it to rank 2.
            left, values, right = np.linalg.svd(estimate.essential.cpu().double().numpy())
            essential = left * (values * (1, 1, 0)) @ right
        first, second = (np.linalg.inv(view.camera.matrix) for view in views)
        fundamental = second.T @ essential @ first
        fundamental /= np.linalg.norm(fundamental)
    arrays = {
        "R": motion.rotation,
        "t": motion.translation,
        "E": motion.essential,
        "F": fundamental,
    }
    return {
        **{name: None if x is None else x.tolist() for name, x in arrays.items()},
        "warnings": motion.warnings,
        "cameras": [asdict(view.camera) | {"source": view.source} for view in views],
    }
