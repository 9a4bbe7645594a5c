"""Estimate the relative pose of two images, from SIFT matches or those of any other matcher."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tyro.conf import Positional

from common.errors import UserError
from common.files import atomic_write
from common.logging import log, recorded_warnings
from data.cameras import Camera
from data.pairs.match_files import MATCH_SUFFIXES, matches_from_table, read_matches
from data.pairs.sift import (
    match_features,
)
from data.pairs.stored import HDF5_SUFFIXES, open_stored_matches
from inference import (
    Input,
    as_array,
    as_image,
    as_keywords,
    as_model,
    as_options,
    as_path,
    check_paths,
    on_chosen_device,
)
from inference.intrinsics import CalibratedImage, calibrate_array, camera_from_flag
from inference.many_pairs import write_poses
from inference.pair_inputs import (
    read_stored,
    stored_names,
)
from inference.pair_outputs import write_json, write_plot
from inference.relative_pose import (
    MatchingOptions,
    RelativePose,
    calibrate_file,
    find_pose,
    sift_features,
)
from models.matching.pose import rotation_angle
from models.matching.sganet import SGANet


@dataclass(kw_only=True)
class Options(MatchingOptions):
    """Estimate the relative camera pose of two images, or of many pairs, with SGA-Net."""

    inputs: Positional[tuple[Path, ...]]
    """Two images, a file of matches (.npy, .npz, .txt, .csv), or both. Or a folder of images,
    with a list of pairs unless that is its pairs.txt. hloc's two .h5 files may go with either."""
    out: Path
    """Output .json file. A plot of the matches is written next to it as a .png.
    For a folder of images, a new folder."""
    overwrite: bool = False
    """Overwrite the output .json and .png files if they exist."""


def estimate_pose(
    model: SGANet | str | Path,
    *images: Input,
    matches: Input | list[Path] | None = None,
    colmap: str | Path | None = None,
    **options: Any,
) -> RelativePose:
    """Estimate the relative pose of two views, with an SGA-Net or the folder or Hub name of one.

    Give two images, or another matcher's `matches`, or both. An image is a path, or an array
    (height, width, channels) or (channels, height, width) of uint8 or of floats in 0..1. `matches`
    is a path, or an array with rows of x1 y1 x2 y2, then optionally the ratio and the mutual flag,
    or a list of the paths of hloc's two files.
    The options are described in `Options`; an array has no EXIF, so give it `intrinsics`.
    """
    settings, given = as_options(Options, options), matches is not None
    if len(images) != 2 and (images or not given):
        raise UserError("give two images, or matches=, or both.")
    if settings.normalised and not given:
        raise UserError("normalised=True needs matches=.")
    with recorded_warnings() as warnings:
        pose = _two_view_pose(as_model(model, SGANet), images, matches, colmap, settings)
    return pose._replace(warnings=warnings)


def _two_view_pose(
    model: SGANet,
    images: Sequence[Input],
    matches: Input | list[Path] | None,
    colmap: str | Path | None,
    settings: Options,
) -> RelativePose:
    """Read one pair's inputs, estimate its pose, and log the warnings."""
    sources = [as_image(x, "the image") for x in images]
    views, unchecked = _calibrate_views(sources, colmap, settings), ""
    if matches is None:
        found = match_features(*(sift_features(view, settings) for view in views))
    elif isinstance(matches, str | Path):
        found, unchecked = read_matches(as_path(matches)), str(matches)
    elif isinstance(matches, list | tuple) and matches and isinstance(matches[0], str | Path):
        paths = [x for x in sources if isinstance(x, Path)]
        if len(paths) != 2 or settings.normalised:
            raise UserError("hloc's files go with the paths of two images, and are in pixels.")
        stored = open_stored_matches([*map(as_path, matches)])
        found = read_stored(stored, stored_names(stored, paths), paths, views)
    else:
        table = np.array(as_array(matches, "matches"), float)
        found, unchecked = matches_from_table(table, "matches"), "the array"
    pose = find_pose(model, views, found, settings, unchecked if images else "")
    for warning in pose.warnings:
        log.warning(warning)
    return pose


def predict(folder: Path, options: Options) -> None:
    """Write one pair's pose as JSON with a plot, or the poses of a folder's pairs."""
    if any(path.expanduser().is_dir() for path in options.inputs):
        return on_chosen_device(_write_folder)(folder, options)
    with recorded_warnings() as warnings:  # even those about the device go into the file
        on_chosen_device(partial(_write_pose, warnings))(folder, options)


def _write_folder(folder: Path, options: Options) -> None:
    inputs, out = [path.expanduser() for path in options.inputs], options.out.expanduser().resolve()
    write_poses(as_model(folder, SGANet), inputs, out, options)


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
    hloc_files = [path for path in inputs if path.suffix.lower() in HDF5_SUFFIXES]
    match_files = [path for path in inputs if path.suffix.lower() in MATCH_SUFFIXES]
    image_paths = [path for path in inputs if path not in match_files + hloc_files]
    if (len(image_paths), len(match_files) + bool(hloc_files)) not in [(2, 0), (2, 1), (0, 1)]:
        raise UserError("give two images, or one file of matches, or all three; or a folder.")
    if options.normalised and not match_files:
        raise UserError("--normalised needs a file of matches.")

    matches = match_files[0] if match_files else hloc_files or None
    keywords = as_keywords(options)
    pose = estimate_pose(folder, *image_paths, matches=matches, colmap=options.colmap, **keywords)
    summary = f"{len(pose.inliers)} inliers of {len(pose.matches)} matches"
    with atomic_write(out) as staged_json, atomic_write(plot_path) as staged_plot:
        write_json(staged_json, pose._replace(warnings=warnings))
        write_plot(staged_plot, pose, summary)
    log.info(
        f"{summary}; the camera turns by {rotation_angle(pose.R):.1f} degrees; "
        f"confidence {pose.confidence:.2f}"
    )
    log.info(f"wrote {out} and {plot_path}")


def _calibrate_views(
    images: list[Path | np.ndarray], colmap: str | Path | None, options: Options
) -> list[CalibratedImage]:
    """Return the two cameras, with their images if any were given."""
    first = options.intrinsics, "--intrinsics"
    flags = [first, (options.intrinsics2, "--intrinsics2") if options.intrinsics2 else first]
    if images:
        views = []
        for image, flag in zip(images, flags, strict=True):
            if isinstance(image, Path):
                view = calibrate_file(image, *flag, colmap)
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
