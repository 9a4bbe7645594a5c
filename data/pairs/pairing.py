"""Which photographs of a scene are paired: those that a list names, or those that overlap."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common.errors import UserError, did_you_mean
from common.logging import counted, log
from common.safe_load import text_lines
from common.sampling import keyed_rng
from data.cameras import View
from data.colmap import image_folder, read_reconstruction, scene_folder

_SHARED_POINTS = 15
_NEAREST = 50  # cameras that each is tried with, when nothing else tells of overlap


class PairSelection(NamedTuple):
    """How a scene is paired."""

    limit: int
    """Of the pairs that are chosen. Those of a list are all taken."""
    ignore_list: bool = False


class Pairing(NamedTuple):
    """A scene's views, and pairs of their indices."""

    views: list[View]
    pairs: Sequence[tuple[int, int]]
    wanted: int | None = None
    """If given, the pairs are only candidates: the first so many that prove to overlap are kept."""


def colmap_pairing(reconstruction: Path, choice: PairSelection) -> Pairing:
    """By `pairs.txt`; else by shared points; else by trying the nearest cameras."""
    views, images = read_reconstruction(reconstruction), image_folder(reconstruction)
    if not any(view.path.exists() for view in views):
        raise UserError(
            f"the photographs of {reconstruction}, such as {views[0].name}, are not in {images}. "
            "They belong in a folder called images, beside sparse. A link will do."
        )
    lists = [folder / "pairs.txt" for folder in (scene_folder(reconstruction), reconstruction)]
    if not choice.ignore_list and (file := next(filter(Path.exists, lists), None)):
        return Pairing(views, _listed(file, views))
    reconstructed = any(len(view.points) for view in views)
    overlap = _shared_points(views) >= _SHARED_POINTS if reconstructed else _near(views)
    np.fill_diagonal(overlap, False)
    pairs = keyed_rng("pairs").permutation(np.argwhere(overlap))
    if reconstructed:
        return Pairing(views, [(a, b) for a, b in pairs[: choice.limit].tolist()])
    return Pairing(views, [(a, b) for a, b in pairs[: 20 * choice.limit].tolist()], choice.limit)


def _listed(path: Path, views: list[View]) -> list[tuple[int, int]]:
    numbers = {view.name: number for number, view in enumerate(views)}
    pairs: dict[tuple[int, int], None] = {}  # in order, and each once
    unknown = []
    for number, line in text_lines(path):
        if not (words := line.replace("\\", "/").split()):
            continue
        # A name may hold spaces. Further columns, as in SuperGlue's lists, are passed over.
        cuts = [(words[:i], words[i:]) for i in range(1, len(words))] + [(words[:1], words[1:2])]
        names = [(" ".join(first), " ".join(second)) for first, second in cuts]
        if not (known := [(numbers[a], numbers[b]) for a, b in names if {a, b} <= numbers.keys()]):
            if len(words) < 2:
                raise UserError(f"{path}, line {number}: expected two names.")
            odd = next(word for word in words if word not in numbers)
            unknown.append((number, odd))
        pairs |= dict.fromkeys(known[:1])
    if unknown:  # such lists often name photographs that could not be registered
        number, odd = unknown[0]
        found = (
            f"{path}, line {number}: the reconstruction has no {odd}.{did_you_mean(odd, numbers)}"
        )
        if not pairs:
            raise UserError(found)
        log.warning(f"{found} Skipped {counted(len(unknown), 'such line')}.")
    if not pairs:
        raise UserError(f"{path} lists no pairs. Fill it, or remove it to have pairs chosen.")
    return list(pairs)


def _shared_points(views: list[View]) -> np.ndarray:
    from scipy.sparse import csr_array

    points = np.unique(np.concatenate([view.points for view in views]), return_inverse=True)[1]
    starts = np.cumsum([0, *(len(view.points) for view in views)])
    seen = csr_array((np.ones(len(points), np.int32), points, starts))
    return (seen @ seen.T).toarray()


def _near(views: list[View]) -> np.ndarray:
    centres, near = np.array([view.centre for view in views]), np.zeros((len(views),) * 2, bool)
    for row, centre in zip(near, centres, strict=True):
        row[np.linalg.norm(centres - centre, axis=1).argsort(kind="stable")[: _NEAREST + 1]] = True
    return near
