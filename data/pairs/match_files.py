"""Reads matches that another program has written, from NumPy or text files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.errors import UserError, reason
from common.file_checks import MATCH_FILE_LIMIT
from common.logging import log
from common.safe_load import read_arrays
from data.pairs.sift import Matches
from data.tables import read_table

MATCH_SUFFIXES = (".npy", ".npz", ".txt", ".csv", ".tsv")
_COLUMNS = "x1 y1 x2 y2, then optionally the ratio and the mutual flag"
_COORDINATE_TITLES = ("x1 y1 x2 y2", "x0 y0 x1 y1", "u1 v1 u2 v2")
_KEYPOINT_KEYS = ("keypoints0", "keypoints1")
_MATCHED_KEYS = [("mkpts0", "mkpts1"), ("mkpts0_f", "mkpts1_f"), ("mkeypoints0", "mkeypoints1")]
_MAX_COLUMNS = 7  # an array with more columns than this has one column for each match


def read_matches(path: Path) -> Matches:
    """Read matches from a table with one row per match, or from an archive of named arrays."""
    if path.suffix.lower() in (".npy", ".npz"):
        stored = read_arrays(path, mapped=True)
        try:
            table = stored if isinstance(stored, np.ndarray) else _from_archive(stored)
            MATCH_FILE_LIMIT.check(max(table.shape, default=0), path)
            table = np.array(table, float)
        except (ValueError, IndexError, TypeError) as error:
            raise UserError(f"cannot read matches from {path}: {reason(error)}.") from error
    else:
        table = _from_text(path)
    return matches_from_table(table, str(path))


def _is_pixels(column: np.ndarray) -> bool:
    """Whether a column's values are mostly too large to be ratios."""
    return bool(np.count_nonzero(column > 1.5) > len(column) / 2)


def _is_other_than_flags(column: np.ndarray) -> bool:
    return not np.isin(column[np.isfinite(column)], (0, 1)).all()


def _has_row_numbers(table: np.ndarray) -> bool:
    """Whether the first column is an index, even that of a table that was filtered or sorted."""
    if len(table) < 5 or table.shape[1] < 2:
        return False
    first, is_whole = np.sort(table[:, 0]), (table == table.round()).all(axis=0)
    if not (is_whole[0] and first[0] >= 0 and np.diff(first).all()):
        return False
    is_range = first[0] <= 1 and first[-1] - first[0] == len(first) - 1
    has_room = table.shape[1] not in (2, 4)
    is_ascending = len(table) >= 20 and (first == table[:, 0]).all()
    # An x in whole pixels comes with such a y, and is not sorted without repeats.
    is_filtered = not is_whole[1] or (is_ascending and _is_pixels(table[:, -1]))
    return bool(is_range or (has_room and is_filtered))


def matches_from_table(table: np.ndarray, name: str) -> Matches:
    """Split a float64 table with one row per match into coordinates, ratios and mutual flags."""
    # Also accept the shapes (n, 2, 2) and (1, n, columns).
    if table.ndim == 3 and table.shape[1:] == (2, 2):
        table = table.reshape(-1, 4)
    table = table[0] if table.ndim == 3 and len(table) == 1 else table
    if table.ndim == 2 and 4 <= len(table) <= _MAX_COLUMNS < table.shape[1]:
        table = table.T
    if table.ndim == 2 and _has_row_numbers(table):
        log.info(f"the first column of {name} numbers the rows, and is left out")
        table = table[:, 1:]
    if table.ndim == 2 and table.shape[1] == 6 and (table[:, [2, 5]] == 1).all():
        table = table[:, [0, 1, 3, 4]]  # homogeneous coordinates
    if table.ndim != 2 or not 4 <= table.shape[1] <= 6:
        raise UserError(
            f"{name} has the shape {table.shape}. Expected one row per match: {_COLUMNS}."
        )
    if table.shape[1] == 6 and _is_pixels(table[:, 4]) and _is_other_than_flags(table[:, 5]):
        raise UserError(
            f"the fifth and sixth columns of {name} are no ratio and mutual flag. If each point "
            "has a third value, such as a scale, remove it, or title the columns x1 y1 x2 y2."
        )
    side_inputs = [torch.from_numpy(column).float() for column in table[:, 4:].T]
    return Matches(table[:, :4], *side_inputs)


def keypoint_positions(arrays: Mapping[str, np.ndarray], key: str) -> np.ndarray:
    """The (n, 2) positions in an array of keypoints. Any scale or angle follows them."""
    stored = arrays[key]
    points = stored.squeeze() if stored.ndim > 2 and stored.size > _MAX_COLUMNS else stored
    if not points.size:
        return np.empty((0, 2))
    if points.ndim == 2 and 2 <= len(points) <= _MAX_COLUMNS < points.shape[1]:
        points = points.T
    if points.ndim != 2 or not 2 <= points.shape[1] <= _MAX_COLUMNS:
        raise ValueError(
            f"{key} has the shape {stored.shape}, and not a row of x, y for each point"
        )
    return points[:, 1:3] if points.shape[1] > 2 and _has_row_numbers(points) else points[:, :2]


def index_pairs(stored: np.ndarray, keypoints: int) -> np.ndarray:
    """The (n, 2) indices of the matched keypoints, of which the first image has `keypoints`."""
    indices = stored[0] if stored.ndim > 1 and len(stored) == 1 else stored
    if indices.shape in ((keypoints,), (keypoints, 1)):
        # SuperGlue's format: for each keypoint of the first image, its match's index or -1.
        indices = np.column_stack([np.arange(keypoints), indices])
    elif indices.ndim == 2 and len(indices) == 2 != indices.shape[1]:
        indices = indices.T
    if indices.ndim != 2 or indices.shape[1] != 2 or (indices != indices.round()).any():
        raise ValueError(
            f"its matches have the shape {stored.shape}, and are neither pairs of indices, nor an "
            f"index for each of the {keypoints} keypoints"
        )
    return indices.astype(int)


def _from_archive(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """Build the table of matches from an `.npz` archive.

    The archive holds keypoints and their indices in `matches`, or two arrays of matched points, or
    coordinates in `matches`.
    """
    kept: Any = slice(None)
    matched = next((keys for keys in _MATCHED_KEYS if {*keys} <= arrays.keys()), None)
    detected = _KEYPOINT_KEYS if {*_KEYPOINT_KEYS} <= arrays.keys() else None
    stored = next((arrays[key] for key in ("matches", "matches0") if key in arrays), None)
    has_coordinates = stored is not None and stored.ndim == 2 and 4 <= stored.shape[1] <= 6
    if detected and stored is not None and not has_coordinates:
        first, second = (keypoint_positions(arrays, key) for key in detected)
        indices = index_pairs(stored, len(first))
        kept = (indices >= 0).all(axis=-1)
        table = np.hstack([first[indices[kept, 0]], second[indices[kept, 1]]])
    elif matched or (detected and stored is None):
        keys = matched or _KEYPOINT_KEYS
        first, second = (keypoint_positions(arrays, key) for key in keys)
        if len(first) != len(second) or (not matched and "descriptors0" in arrays):
            raise ValueError(
                f"its {' and '.join(keys)} have {len(first)} and {len(second)} rows, and no array "
                "called matches says which belong together"
            )
        table = np.hstack([first, second])
    elif "matches" in arrays:
        table = arrays["matches"]
    else:
        raise ValueError(
            f"it holds {', '.join(arrays) or 'nothing'}, and not matches, keypoints0 and "
            "keypoints1, or mkpts0 and mkpts1"
        )
    return _append_side_inputs(
        table, *(arrays[k][kept] if k in arrays else None for k in ("ratios", "mutuals"))
    )


def _append_side_inputs(
    table: np.ndarray, ratios: np.ndarray | None, mutuals: np.ndarray | None
) -> np.ndarray:
    """Append the ratios and mutual flags as columns. With flags alone, the ratios are NaN."""
    if ratios is not None or mutuals is not None:
        table = np.column_stack([table, np.full(len(table), np.nan) if ratios is None else ratios])
    return table if mutuals is None else np.column_stack([table, mutuals])


def _from_text(path: Path) -> np.ndarray:
    """Parse a text table of matches, which may have title lines and a header line."""
    table = read_table(path, f"A line is {_COLUMNS}.", _coordinate_titles, MATCH_FILE_LIMIT)
    if not table.titles:
        return np.column_stack([table.column(index) for index in range(table.width or 4)])
    titles = {title.removesuffix("s"): title for title in table.titles}
    side_inputs = (table.column(titles[x]) if x in titles else None for x in ("ratio", "mutual"))
    coordinates = np.column_stack([*map(table.column, _coordinate_titles(table.titles))])
    return _append_side_inputs(coordinates, *side_inputs)


def _coordinate_titles(titles: list[str]) -> list[str]:
    """Return the column titles for x1, y1, x2 and y2, or an empty list if any is missing."""
    for names in map(str.split, _COORDINATE_TITLES):
        if set(names) <= set(titles):
            return names
    return []
