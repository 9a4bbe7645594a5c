"""The relative pose of a user's two photographs, or of matches from any matcher."""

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
from inference.intrinsics import CalibratedImage, calibrate_image, camera_from_flag
from inference.outputs import best_device, check_paths
from inference.two_views import Motion, best_pose, find_motion
from models.matching.pose import PoseRecovery, robust_pose, rotation_angle
from models.matching.sganet import Estimate, SGANet


@dataclass(kw_only=True)
class Options(PoseRecovery):
    """Find the relative pose of two photographs with an SGA-Net."""

    inputs: Positional[tuple[Path, ...]]
    """Two photographs; or a file of matches (.npy, .npz, .txt, .csv), with or without them."""
    out: Path
    """A .json file. The picture goes beside it, as .png."""
    intrinsics: tuple[float, ...] = ()
    """In pixels of the upright picture: fx fy cx cy, or f cx cy, or f."""
    intrinsics2: tuple[float, ...] = ()
    """Of the second camera, if it is another."""
    colmap: Path | None = None
    """A COLMAP reconstruction to take the cameras from. By default the one they lie in."""
    normalised: bool = False
    """The file's matches are in normalised camera coordinates, not pixels."""
    robust: bool = True
    """Follow the network with --estimator. Without, the pose is that of its own fit."""
    inlier_threshold: NonNegativeFloat = 1e-4
    """The squared symmetric epipolar distance within which a match is listed as an inlier."""
    keypoints: PositiveInt = 2000
    """SIFT keypoints in a photograph."""
    max_side: PositiveInt = 2048
    """Larger photographs are shrunk before SIFT."""
    max_matches: PositiveInt = 8000
    """Of more, the network sees an even sample: its memory grows with their square."""
    overwrite: bool = False
    """Replace --out and its picture."""


def predict(folder: Path, options: Options) -> None:
    """Write the pose, the inliers and a picture."""
    out, inputs = options.out.expanduser().resolve(), [path.expanduser() for path in options.inputs]
    if out.suffix.lower() != ".json":
        raise UserError(f"--out {out} should end in .json.")
    picture = out.with_suffix(".png")
    if any(picture.exists() and path.exists() and picture.samefile(path) for path in inputs):
        raise UserError(f"the picture beside --out would replace {picture}. Choose another name.")
    for path in (out, picture):
        check_paths(inputs, path, [path.suffix.lower()], options.overwrite)
    tables = [path for path in inputs if path.suffix.lower() in MATCH_SUFFIXES]
    photographs = [path for path in inputs if path not in tables]
    if (len(photographs), len(tables)) not in [(2, 0), (2, 1), (0, 1)]:
        raise UserError("give two photographs, or one file of matches, or all three.")
    if options.normalised and not tables:
        raise UserError("--normalised goes with a file of matches.")

    model = SGANet.from_pretrained(folder).to(best_device())
    views = _views(photographs, options)
    found = read_matches(tables[0]) if tables else _sift_matches(views, options)
    pixels, matches = (
        found.pixels,
        normalise_matches(found.pixels, views[0].camera, views[1].camera),
    )
    if options.normalised:
        matches = torch.from_numpy(pixels)
        pixels = np.hstack(
            [v.camera.project(x) for v, x in zip(views, np.hsplit(pixels, 2), strict=True)]
        )
    rows = _usable_rows(model, matches, found)
    if tables and photographs:
        _check_within(tables[0], pixels[rows], views)

    points = matches[rows].numpy()
    estimate = _estimate(model, matches[rows], found, rows, views, options.max_matches)
    poses = [(options.pose_refined if options.robust else options.pose_alone)(points, estimate)]
    if (
        tables and options.robust
    ):  # a matcher's few, clean matches lose more by pruning than they gain
        poses.append(robust_pose(points, options.estimator))
    survivors = estimate.logits.isfinite().cpu().numpy()
    motion = find_motion(points, best_pose(points, poses), survivors, options.inlier_threshold)

    result = _result(motion, views, model, estimate)
    result |= {"matches": len(pixels), "inliers": rows[motion.inliers].tolist()}
    result["inlier_points"] = pixels[rows[motion.inliers]].tolist()
    summary = f"{motion.inliers.sum()} inliers of {len(pixels)} matches"
    with atomic_write(out) as staged_json, atomic_write(picture) as staged_picture:
        lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in result.items())
        staged_json.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        pictures, drawn = [view.pixels for view in views if view.pixels is not None], pixels[rows]
        if not pictures:
            pictures, drawn = blank_views(points)
        shown = np.union1d(options.chosen(estimate), np.flatnonzero(motion.inliers))
        title = f"{summary} (green); kept by the network, but off the pose (red)"
        draw_matches(pictures, drawn[shown], motion.inliers[shown], title, 480).save(staged_picture)
    for warning in motion.warnings:
        log.warning(warning)
    log.info(f"{summary}; the camera turns by {rotation_angle(motion.rotation):.1f} degrees")
    log.info(f"wrote {out} and {picture}")


def _views(photographs: list[Path], options: Options) -> list[CalibratedImage]:
    first = options.intrinsics, "--intrinsics"
    flags = [first, (options.intrinsics2, "--intrinsics2") if options.intrinsics2 else first]
    if photographs:
        colmap = options.colmap and options.colmap.expanduser().absolute()
        views = [
            calibrate_image(p, *flag, colmap) for p, flag in zip(photographs, flags, strict=True)
        ]
        for path, (camera, source, _) in zip(photographs, views, strict=True):
            log.info(f"{path}: focal length {camera.fx:.0f} pixels ({source})")
        return views
    if options.intrinsics:
        return [camera_from_flag(*flag, None) for flag in flags]
    if not options.normalised:
        raise UserError(
            "matches in pixels need their cameras: give the two photographs too, or --intrinsics "
            "f cx cy. If they are in normalised camera coordinates, add --normalised."
        )
    return [CalibratedImage(Camera(0, 0, 1, 1, 0, 0), "normalised")] * 2


def _sift_matches(views: list[CalibratedImage], options: Options) -> Matches:
    sift = SiftConfig(options.keypoints, options.max_side)
    return match_features(*(find_features(v.pixels, sift) for v in views if v.pixels is not None))


def _usable_rows(model: SGANet, matches: torch.Tensor, found: Matches) -> np.ndarray:
    """Those in which everything that the model reads is finite."""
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
                "the file's ratios go above 1. Lowe's ratio is lower for a surer match."
            )
    if not usable.all():
        log.warning(f"left out {int((~usable).sum())} matches that are not finite")
    if usable.any() and (reach := float(matches[usable].abs().median())) > 5:
        raise UserError(
            f"the matches lie {reach:.0f} focal lengths from the centre of their pictures. "
            "Check --intrinsics, which are in pixels, and --normalised."
        )
    return np.flatnonzero(usable.numpy())


def _check_within(path: Path, pixels: np.ndarray, views: list[CalibratedImage]) -> None:
    """Matchers often work on resized copies, and write those coordinates."""
    sizes = np.array([(view.camera.width, view.camera.height) for view in views]).ravel()
    shares = (pixels + 0.5) / sizes
    if len(shares) and (np.mean(abs(shares - 0.5) > 0.52) > 0.01 or shares.max() < 0.05):
        raise UserError(
            f"the matches in {path} run from {pixels.min():.4g} to {pixels.max():.4g}, which does "
            f"not fit pictures of {sizes[0]}x{sizes[1]} and {sizes[2]}x{sizes[3]}. They should be "
            "in pixels of the upright pictures, or come with --normalised."
        )
    if len(shares) and shares[:, ::2].max() < 0.7:
        log.warning(f"all matches in {path} lie on the left. Were they made on smaller copies?")


def _estimate(
    model: SGANet,
    matches: torch.Tensor,
    found: Matches,
    rows: np.ndarray,
    views: list[CalibratedImage],
    most: int,
) -> Estimate:
    """For `matches`, which are `rows` of what was found. The network sees at most `most`."""
    device = next(model.parameters()).device
    matches = matches.float().to(device)
    seen = np.linspace(0, len(rows) - 1, min(len(rows), most), dtype=int)
    if len(seen) < len(rows):
        log.info(f"the network sees {most:,} of the {len(rows):,} matches (--max-matches)")
    ratios, mutuals = (
        x if x is None else x[rows[seen]].to(device) for x in (found.ratios, found.mutuals)
    )
    focals = torch.tensor([[view.camera.fx, view.camera.fy] for view in views], device=device)
    essential, _, some = model.estimate(matches[seen], ratios, mutuals, focals)
    logits = torch.full_like(matches[:, 0], -torch.inf)
    logits[seen] = some
    return Estimate(essential, epipolar_distance(matches, essential), logits)


def _result(
    motion: Motion, views: list[CalibratedImage], model: SGANet, estimate: Estimate
) -> dict[str, Any]:
    fundamental = None
    if (essential := motion.essential) is not None:
        if model.config.fundamental:  # its own fit holds whatever the intrinsics are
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
