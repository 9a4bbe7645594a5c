"""Selects which images of a scene to pair: those that a list names, or those that overlap."""

import csv
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common.errors import UserError, did_you_mean
from common.flags import reading_options
from common.logging import counted, log
from common.safe_load import text_lines
from common.sampling import keyed_rng
from data.cameras import View
from data.colmap import image_folder, read_reconstruction, scene_folder
from data.pairs.stored import StoredMatches, find_stored_matches
from data.transforms import read_views

_MIN_SHARED_POINTS = 15  # two images overlap if they see this many of the same 3D points
_NUM_NEIGHBOURS = 50  # nearest cameras to try each image with, if there are no 3D points


class PairSelection(NamedTuple):
    """Settings for selecting the image pairs of a scene."""

    limit: int
    """Maximum number of pairs to select by overlap. A pair list is always used in full."""
    ignore_list: bool = False
    """Select pairs by overlap even if the scene has a pair list."""
    ignore_match_files: bool = False
    """Match with SIFT even if the scene has another matcher's files."""


class Pairing(NamedTuple):
    """A scene's views, and the selected pairs as indices into them."""

    views: list[View]
    pairs: Sequence[tuple[int, int]]
    wanted: int | None = None
    """If set, `pairs` are only candidates: matching keeps the first `wanted` that overlap."""
    stored: StoredMatches | None = None
    """Another matcher's matches, to use in place of SIFT's."""


def read_pair_list(path: Path, images: Mapping[str, Path], owner: str) -> list[tuple[int, int]]:
    """Read a text file with two image names per line, as pairs of indices into `images`.

    `images` maps each name to its file, and `owner` says in a message what holds them.
    """
    numbers = {name: number for number, name in enumerate(images)}
    numbers = {f"{images[name].parent.name}/{name}": n for name, n in numbers.items()} | numbers
    pairs: dict[tuple[int, int], None] = {}  # an ordered set
    unknown = []
    for number, line in text_lines(path):
        words = line.replace("\\", "/").split()
        if not line.strip(",; \t"):
            continue
        # A name may contain spaces, so try every way to split the line in two. Then try the first
        # two words alone, which ignores extra columns such as those of SuperGlue's lists.
        candidates = [(words[:i], words[i:]) for i in range(1, len(words))]
        candidates.append((words[:1], words[1:2]))
        names = [(" ".join(first), " ".join(second)) for first, second in candidates]
        for separator in ",;\t ":  # as a spreadsheet saves them
            cells = next(csv.reader([line.replace("\\", "/")[:10_000]], delimiter=separator))
            cells = [cell.strip() for cell in cells if cell.strip()]
            names += [(cells[0], cells[1])] if cells[1:] else []
        known = [(numbers[a], numbers[b]) for a, b in names if {a, b} <= numbers.keys()]
        if known:
            pairs[known[0]] = None
        else:
            words = re.split(r"[\s,;]+", " ".join(words).strip(",;"))
            if len(words) < 2 and words[0] in numbers:  # any other word may be a title
                raise UserError(f"{path}, line {number}: expected two names.")
            unknown_name = next((word for word in words if word not in numbers), line)
            unknown.append((number, unknown_name))
    if unknown:  # such lists often name images that COLMAP could not register
        number, unknown_name = unknown[0]
        hint = did_you_mean(unknown_name, numbers)
        problem = f"{path}, line {number}: {owner} has no {unknown_name}.{hint}"
        if not pairs:
            raise UserError(problem)
        log.warning(f"{problem} Skipped {counted(len(unknown), 'such line')}.")
    if not pairs:
        raise UserError(f"{path} lists no pairs. Add some, or remove it to have them chosen.")
    return list(pairs)


def _shared_points(views: list[View]) -> np.ndarray:
    """Count the 3D points that each two views share, as a (views, views) matrix."""
    from scipy.sparse import csr_array

    points = np.unique(np.concatenate([view.points for view in views]), return_inverse=True)[1]
    starts = np.cumsum([0, *(len(view.points) for view in views)])
    visibility = csr_array((np.ones(len(points), np.int32), points, starts))
    return (visibility @ visibility.T).toarray()


def _nearest_cameras(views: list[View]) -> np.ndarray:
    """Mark each camera and its nearest neighbours in its row of a (views, views) mask."""
    centres = np.array([view.centre for view in views])
    near = np.zeros((len(views), len(views)), bool)
    for row, centre in zip(near, centres, strict=True):
        distances = np.linalg.norm(centres - centre, axis=1)
        row[distances.argsort(kind="stable")[: _NUM_NEIGHBOURS + 1]] = True
    return near


def colmap_pairing(reconstruction: Path, choice: PairSelection) -> Pairing:
    """Select the image pairs of a COLMAP scene.

    The pairs come from `pairs.txt` if it exists, and otherwise from the 3D points that images
    share. If there are no points either, each image's nearest cameras are the candidates.
    """
    views, images = read_reconstruction(reconstruction), image_folder(reconstruction)
    folders = [scene_folder(reconstruction), reconstruction]
    stored = _stored_matches([*folders, reconstruction.parent], choice)
    if not (stored or any(view.path.exists() for view in views)):
        raise UserError(
            f"the images of {reconstruction}, such as {views[0].name}, are not in {images}. "
            "They belong in a folder called images, beside sparse. A symbolic link also works."
        )
    return _select_pairs(views, folders, choice, stored)


def transforms_pairing(folder: Path, choice: PairSelection) -> Pairing:
    """Select the image pairs of a `transforms.json` scene: from `pairs.txt`, or nearby cameras."""
    views = read_views(folder)
    # Name the images as COLMAP and its pair lists do: without the folder that holds them all.
    top = os.path.commonpath([view.name.rpartition("/")[0] for view in views])
    for view in views if top else ():
        view.name = view.name[len(top) + 1 :]
    return _select_pairs(views, [folder], choice, _stored_matches([folder], choice))


def _stored_matches(folders: list[Path], choice: PairSelection) -> StoredMatches | None:
    """Another matcher's files in a scene, which are never looked for in a folder of scenes."""
    if choice.ignore_match_files or reading_options().legacy:
        return None
    own = (folder for folder in folders if folder.is_relative_to(folders[0]))
    return next(filter(None, map(find_stored_matches, own)), None)


def _select_pairs(
    views: list[View], folders: list[Path], choice: PairSelection, stored: StoredMatches | None
) -> Pairing:
    lists = [folder / "pairs.txt" for folder in folders]
    if not choice.ignore_list:
        for file in lists:
            if file.exists():
                images = {view.name: view.path for view in views}
                views = list({view.name: view for view in views}.values())
                listed = read_pair_list(file, images, "the reconstruction")
                return Pairing(views, listed, stored=stored)
    if stored:
        pairs = keyed_rng("pairs").permutation(stored.pairs([view.name for view in views]))
        return Pairing(views, [(a, b) for a, b in pairs.tolist()], choice.limit, stored)

    has_points = any(len(view.points) for view in views)
    overlap = _shared_points(views) >= _MIN_SHARED_POINTS if has_points else _nearest_cameras(views)
    np.fill_diagonal(overlap, False)
    pairs = keyed_rng("pairs").permutation(np.argwhere(overlap))
    if has_points:
        return Pairing(views, [(a, b) for a, b in pairs[: choice.limit].tolist()])
    # Nearby cameras may not overlap, so list spare candidates for matching to choose from.
    return Pairing(views, [(a, b) for a, b in pairs[: 20 * choice.limit].tolist()], choice.limit)
