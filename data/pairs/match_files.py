"""Reads matches that another program has written, from NumPy or text files."""

import re
from collections.abc import Mapping
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np
import torch

from common.errors import UserError, reason
from common.file_checks import MATCH_FILE_LIMIT
from common.logging import counted
from common.safe_load import read_arrays, text_lines
from data.pairs.sift import Matches

MATCH_SUFFIXES = (".npy", ".npz", ".txt", ".csv", ".tsv")
_COLUMNS = "x1 y1 x2 y2, then optionally the ratio and the mutual flag"
_COORDINATE_TITLES = ("x1 y1 x2 y2", "x0 y0 x1 y1", "u1 v1 u2 v2")
_KEYPOINT_KEYS = [("keypoints0", "keypoints1"), ("mkpts0", "mkpts1")]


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


def matches_from_table(table: np.ndarray, name: str) -> Matches:
    """Split a float64 table with one row per match into coordinates, ratios and mutual flags."""
    # Also accept the shapes (n, 2, 2) and (1, n, columns).
    if table.ndim == 3 and table.shape[1:] == (2, 2):
        table = table.reshape(-1, 4)
    table = table[0] if table.ndim == 3 and len(table) == 1 else table
    if table.ndim != 2 or not 4 <= table.shape[1] <= 6:
        raise UserError(
            f"{name} has the shape {table.shape}. Expected one row per match: {_COLUMNS}."
        )
    side_inputs = [torch.from_numpy(column).float() for column in table[:, 4:].T]
    return Matches(table[:, :4], *side_inputs)


def _from_archive(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """Build the table of matches from an `.npz` archive.

    The archive holds either coordinates in `matches`, or two arrays of keypoints, which `matches`
    may then index.
    """
    kept: Any = slice(None)
    keypoint_keys = next(
        (keys for keys in _KEYPOINT_KEYS if all(key in arrays for key in keys)), None
    )
    if keypoint_keys:
        first, second = (arrays[key].reshape(-1, 2) for key in keypoint_keys)
        index_key = next((key for key in ("matches", "matches0") if key in arrays), None)
        if index_key:
            indices = arrays[index_key].astype(int)
            if indices.size == len(first) and indices.shape[-1] == len(first):
                # SuperGlue's format: for each keypoint of the first image, its match's index or -1.
                indices = np.column_stack([np.arange(len(first)), indices.ravel()])
            kept = (indices >= 0).all(axis=-1)
            first, second = first[indices[kept, 0]], second[indices[kept, 1]]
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
    """Parse a text table of matches, which may have a header line."""
    rows: dict[int, list[str]] = {}
    titles: list[str] = []
    for number, line in text_lines(path):
        if not (rows or titles):
            titles = _parse_header(line)
            if titles:
                continue
        if ";" in line:  # a spreadsheet export in which the comma is the decimal mark
            line = line.replace(",", ".")
        cells = re.split(r"\s*[,;]\s*|\s+", line.replace('"', ""))
        if any(cells):
            while not cells[-1] and len(cells) > len(titles):  # trailing separators
                cells.pop()
            rows[number] = cells
            MATCH_FILE_LIMIT.check(len(rows), path, at_least=True)
    width = mode(map(len, rows.values())) if rows else len(titles) or 4
    if titles and width - len(titles) not in (0, 1):
        raise UserError(f"{path} has {len(titles)} titles, but {width} cells in a line.")

    def column(index: int) -> np.ndarray:
        values = []
        for number, cells in rows.items():
            if len(cells) != width:
                found = counted(len(cells), "cell")
                raise UserError(f"{path}, line {number}: {found}, where others have {width}.")
            try:
                values.append(float(cells[index]))
            except ValueError as error:
                found = f"{cells[index]!r} is not a number" if cells[index] else "a cell is empty"
                raise UserError(f"{path}, line {number}: {found}. A line is {_COLUMNS}.") from error
        return np.array(values)

    if not titles:
        return np.column_stack([column(index) for index in range(width)])
    # Index from the right, because a first column of row numbers may have no title.
    positions = {title.removesuffix("s"): index - len(titles) for index, title in enumerate(titles)}
    side_inputs = (
        column(positions[name]) if name in positions else None for name in ("ratio", "mutual")
    )
    coordinates = np.column_stack([column(positions[name]) for name in _coordinate_titles(titles)])
    return _append_side_inputs(coordinates, *side_inputs)


def _parse_header(line: str) -> list[str]:
    """Return the normalised column titles of a line, or an empty list if it is not a header.

    A title may contain spaces if the columns are separated by commas, semicolons or tabs.
    """
    for words in (re.split(r"[,;\t]", line.rstrip(",;")), line.split()):
        titles = [re.sub(r"[\W_]", "", word.lower()) for word in words]
        if _coordinate_titles(titles):
            return titles
    return []


def _coordinate_titles(titles: list[str]) -> list[str]:
    """Return the column titles for x1, y1, x2 and y2, or an empty list if any is missing."""
    for names in map(str.split, _COORDINATE_TITLES):
        if set(names) <= set(titles):
            return names
    return []
