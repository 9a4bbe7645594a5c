"""Estimates the poses of all the pairs of a folder of images, in one start."""

import json
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from common.errors import UserError
from common.files import atomic_write, raise_if_fatal
from common.logging import counted, log, progress_bar, recorded_warnings
from data.pairs.sift import (
    Features,
    Matches,
    match_features,
)
from inference import (
    check_paths,
)
from inference.intrinsics import CalibratedImage
from inference.pair_inputs import (
    open_pair_folder,
    read_stored,
)
from inference.pair_outputs import ColmapMatches, pose_record
from inference.relative_pose import (
    MatchingOptions,
    calibrate_file,
    find_pose,
    sift_features,
)
from models.matching.sganet import SGANet

_CACHED_IMAGES = 1024  # whose SIFT features are kept, at 0.3 MB each


def write_poses(model: SGANet, inputs: Sequence[Path], out: Path, options: MatchingOptions) -> None:
    """Write `poses.jsonl`, with a line for each pair, and the inliers for COLMAP."""
    scene, *files = sorted(inputs, key=lambda x: not x.is_dir())
    if out.suffix.lower() == ".json" or options.normalised or options.intrinsics2:
        raise UserError(
            "for a folder of images, --out names a new folder, and there is no --normalised or "
            "--intrinsics2."
        )
    check_paths([scene, *files], out, [out.suffix.lower()], overwrite=False)
    images, pairs, stored = open_pair_folder(scene, files, options.ignore_match_files)

    @lru_cache(_CACHED_IMAGES)
    def load(name: str) -> tuple[CalibratedImage, Features | None, list[str]]:
        with recorded_warnings() as warnings:
            view = calibrate_file(images[name], options.intrinsics, "--intrinsics", options.colmap)
        features = None if stored else sift_features(view, options)
        return view._replace(pixels=None), features, warnings

    def read(names: tuple[str, str]) -> tuple[list[CalibratedImage], Matches, list[str]]:
        (*views,), features, (first, second) = zip(*map(load, names), strict=True)
        with recorded_warnings() as warnings:
            paths = [images[name] for name in names]
            found = (
                read_stored(stored, names, paths, views) if stored else match_features(*features)
            )
        return views, found, first + second + warnings

    unread: list[UserError] = []
    doubtful = failed = 0
    with atomic_write(out) as staged:
        colmap = ColmapMatches(staged / "colmap", images)
        with (staged / "poses.jsonl").open("w", encoding="utf-8") as lines:
            for names in progress_bar(pairs, "matching", len(pairs)):
                was_read = False
                try:
                    views, found, warnings = read(names)
                    was_read = True
                    pose = find_pose(model, views, found, options)
                except UserError as error:  # one pair must not cost the results of the others
                    raise_if_fatal(error)
                    log.warning(f"{' and '.join(names)}: {error}")
                    unread += [] if was_read else [error]
                    record, failed = {"error": str(error)}, failed + 1
                else:
                    colmap.add(names, pose)
                    doubtful += bool(pose.warnings)
                    record = pose_record(pose._replace(warnings=warnings + pose.warnings))
                lines.write(json.dumps({"images": names, **record}) + "\n")
        if failed == len(pairs):
            raise UserError(f"no pair has a pose. The last: {record['error']}")
        colmap.finish()
    log.info(
        f"{counted(len(pairs), 'pair')}: {len(pairs) - failed} with a pose, of which {doubtful} "
        f"are in doubt; {len(colmap)} for COLMAP"
    )
    log.info(f"wrote {out / 'poses.jsonl'} and {out / 'colmap'}")
    if unread:
        raise UserError(
            f"{counted(len(unread), 'pair')} could not be read. The results of the others were "
            f"written. {unread[0]}"
        )
