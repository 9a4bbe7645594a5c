"""Finds the pairs of images to predict on and their stored matches, and checks matches."""

from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from common.errors import UserError
from common.files import walk
from common.logging import counted, log
from data.images import IMAGE_SUFFIXES
from data.pairs.pairing import read_pair_list
from data.pairs.sift import Matches
from data.pairs.stored import HDF5_SUFFIXES, StoredMatches, find_stored_matches, open_stored_matches
from inference.intrinsics import CalibratedImage, orientation_of, turn_pixels
from models.matching.sganet import SGANet

_MAX_UNLISTED_IMAGES = 100  # all their pairs take about ten minutes


class PairFolder(NamedTuple):
    """A folder of images, and the pairs of them to match."""

    images: dict[str, Path]
    """Each image, by its path from the folder, which is also COLMAP's name for it."""
    pairs: list[tuple[str, str]]
    stored: StoredMatches | None


def open_pair_folder(folder: Path, files: Sequence[Path], ignore_stored: bool) -> PairFolder:
    """Find a folder's images and pairs. `files` may name a list of pairs, and hloc's two files."""
    root = folder / "images" if (folder / "images").is_dir() else folder
    found = (path for path, entries in walk(root) if entries is None)
    images = {
        x.relative_to(root).as_posix(): x for x in found if x.suffix.lower() in IMAGE_SUFFIXES
    }
    if len(images) < 2:
        raise UserError(f"{root} holds {counted(len(images), 'image')}, and a pair needs two.")
    hdf5 = [path for path in files if path.suffix.lower() in HDF5_SUFFIXES]
    lists = [path for path in files if path not in hdf5]
    if len(lists) > 1 or any(x.is_dir() or x.suffix.lower() in IMAGE_SUFFIXES for x in lists):
        raise UserError("give one folder, with at most a list of pairs and hloc's two files.")
    lists += filter(Path.exists, [folder / "pairs.txt"])
    stored = open_stored_matches(hdf5) if hdf5 else None
    stored = stored or (None if ignore_stored else find_stored_matches(folder))
    if stored:
        log.info(f"the matches come from {stored}, and not from SIFT")

    names = list(images)
    if lists:
        pairs = read_pair_list(lists[0], images, str(root))
    elif stored:
        pairs = stored.pairs(names)
    elif len(images) <= _MAX_UNLISTED_IMAGES:
        log.info(f"{folder} has no pairs.txt, so every two of its {len(images)} images are matched")
        pairs = list(combinations(range(len(images)), 2))
    else:
        raise UserError(
            f"{root} holds {len(images)} images, which are too many to match every two. "
            f"List the pairs in {folder / 'pairs.txt'}, with two names on each line."
        )
    return PairFolder(images, [(names[a], names[b]) for a, b in pairs], stored)


def stored_names(stored: StoredMatches, paths: Sequence[Path]) -> list[str]:
    """Return the names under which two images' matches are stored: endings of their paths."""
    first, second = (
        ["/".join(parts[-count:]) for count in range(1, len(parts))]
        for parts in (path.absolute().parts for path in paths)
    )
    names = first + second
    for a, b in map(sorted, stored.pairs(names)):
        if names[a] in first and names[b] in second:
            return [names[a], names[b]]
    raise UserError(f"{stored} has no matches between {paths[0]} and {paths[1]}.")


def read_stored(
    stored: StoredMatches,
    names: Sequence[str],
    paths: Sequence[Path],
    views: Sequence[CalibratedImage],
) -> Matches:
    """Read a pair's matches, in pixels of the upright images."""
    found = stored.read(*names)
    sizes = [stored.image_size(name) for name in names]
    if not all(sizes):
        check_inside_images(str(stored), found.pixels[np.isfinite(found.pixels).all(axis=1)], views)
        return found
    halves = np.hsplit(found.pixels.copy(), 2)
    for points, size, path, view in zip(halves, np.array(sizes), paths, views, strict=True):
        # As COLMAP does, hloc works on the stored pixels, unless their size shows otherwise.
        is_swapped = orientation_of(path)[0]
        if not (is_swapped and view.camera.resized(*size)):
            size = size[::-1] if is_swapped else size
            points[:] = turn_pixels(path, points, size, upright=True)
        if not view.camera.resized(*size):
            raise UserError(
                f"the keypoints of {path} are for {size[0]}x{size[1]} pixels, but it is "
                f"{view.camera.width}x{view.camera.height}."
            )
        points[:] = (points + 0.5) * (view.camera.width, view.camera.height) / size - 0.5
    return found._replace(pixels=np.hstack(halves))


def usable_rows(model: SGANet, matches: torch.Tensor, found: Matches) -> np.ndarray:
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


def check_inside_images(name: str, pixels: np.ndarray, views: Sequence[CalibratedImage]) -> None:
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
