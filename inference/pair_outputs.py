"""The files that are written of a relative pose: JSON, a plot, and COLMAP's matches."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from common.logging import warn_once
from data.pairs.drawing import blank_views, draw_matches
from inference.intrinsics import turn_pixels
from inference.relative_pose import RelativePose
from inference.two_views import LOW_CONFIDENCE

_SAFE_INLIERS = 50  # this many matches are worth having, even if they fit more than one pose
_NO_DESCRIPTOR = " 0" * 128


def pose_record(pose: RelativePose) -> dict[str, Any]:
    """Return what is written of a pose as JSON."""
    matrices = {"R": pose.R, "t": pose.t, "E": pose.E, "F": pose.F}
    return {
        **{name: None if x is None else x.tolist() for name, x in matrices.items()},
        "confidence": round(pose.confidence, 3),
        "warnings": pose.warnings,
        "cameras": [asdict(view.camera) | {"source": view.source} for view in pose.views],
        "matches": len(pose.matches),
        "inlier_threshold": pose.inlier_threshold,
        "inliers": pose.inliers.tolist(),
        "inlier_points": pose.matches[pose.inliers].tolist(),
    }


def write_json(path: Path, pose: RelativePose) -> None:
    """Write one key on each line: `indent` would put every number on a line of its own."""
    lines = (f"  {json.dumps(key)}: {json.dumps(x)}" for key, x in pose_record(pose).items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def write_plot(path: Path, pose: RelativePose, summary: str) -> None:
    """Draw the inliers, and the other matches that the network kept."""
    images = [view.pixels for view in pose.views if view.pixels is not None]
    coordinates = pose.matches.copy()
    if not images:
        used = np.isfinite(pose.normalised).all(axis=1)
        images, coordinates[used] = blank_views(pose.normalised[used])
    shown = np.union1d(pose.candidates, pose.inliers)
    title = f"{summary} (green); kept by the network, but off the pose (red)"
    draw_matches(images, coordinates[shown], np.isin(shown, pose.inliers), title, 480).save(path)


class ColmapMatches:
    """Writes inliers for COLMAP's `feature_importer` and `matches_importer`.

    The folder gets `matches.txt` and, from `finish`, `features/NAME.txt` for each image.
    """

    def __init__(self, folder: Path, images: dict[str, Path]) -> None:
        self._folder, self._images = folder, images
        self._keypoints: dict[str, dict[tuple[float, float], int]] = {}  # each with its index
        self._pairs: set[frozenset[str]] = set()
        (folder / "features").mkdir(parents=True)
        (folder / "matches.txt").touch()

    def __len__(self) -> int:
        return len(self._pairs)

    def add(self, names: Sequence[str], pose: RelativePose) -> None:
        """Add a pair's inliers, unless they may be chance."""
        if pose.confidence < LOW_CONFIDENCE and len(pose.inliers) < _SAFE_INLIERS:
            return
        if any(len(name.split()) > 1 for name in names):
            problem = "COLMAP's list of matches cannot hold a name with a space"
            return warn_once(f"{problem}, as in {' and '.join(names)}: it is left out", problem)
        if frozenset(names) in self._pairs:  # COLMAP takes a pair in one order only
            return
        self._pairs.add(frozenset(names))
        matches = pose.matches[pose.inliers]
        for columns in (slice(2), slice(2, 4)):  # at most one match for each keypoint
            matches = matches[np.unique(matches[:, columns], axis=0, return_index=True)[1]]
        indices = []
        for name, view, points in zip(names, pose.views, np.hsplit(matches, 2), strict=True):
            # COLMAP ignores the EXIF orientation, and centres the first pixel on (0.5, 0.5).
            size = np.array([view.camera.width, view.camera.height])
            points = turn_pixels(self._images[name], points, size, upright=False) + 0.5
            known = self._keypoints.setdefault(name, {})
            indices.append([known.setdefault((x, y), len(known)) for x, y in points.tolist()])
        with (self._folder / "matches.txt").open("a", encoding="utf-8", newline="\n") as file:
            rows = "".join(f"{a} {b}\n" for a, b in zip(*indices, strict=True))
            file.write(f"{names[0]} {names[1]}\n{rows}\n")

    def finish(self) -> None:
        """Write the keypoints. The format requires descriptors, which nothing then reads."""
        for name, keypoints in self._keypoints.items():
            path = self._folder / "features" / f"{name}.txt"
            path.parent.mkdir(parents=True, exist_ok=True)
            rows = "".join(f"{x:.3f} {y:.3f} 1 0{_NO_DESCRIPTOR}\n" for x, y in keypoints)
            path.write_text(f"{len(keypoints)} 128\n{rows}", encoding="utf-8", newline="\n")
