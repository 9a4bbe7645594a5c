"""Matches that another program has written."""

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
_TITLES = ("x1 y1 x2 y2", "x0 y0 x1 y1", "u1 v1 u2 v2")
_ENDS = [("keypoints0", "keypoints1"), ("mkpts0", "mkpts1")]


def read_matches(path: Path) -> Matches:
    """A table with a row a match, or an archive of named arrays."""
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
    if table.ndim == 3 and table.shape[1:] == (2, 2):
        table = table.reshape(-1, 4)
    table = table[0] if table.ndim == 3 and len(table) == 1 else table
    if table.ndim != 2 or not 4 <= table.shape[1] <= 6:
        raise UserError(f"{path} has the shape {table.shape}. Expected a row a match: {_COLUMNS}.")
    sides = [torch.from_numpy(column).float() for column in table[:, 4:].T]
    return Matches(table[:, :4], *sides)


def _from_archive(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """`matches` as coordinates, or two lists of keypoints, which `matches` may index."""
    kept: Any = slice(None)
    if ends := next((keys for keys in _ENDS if all(key in arrays for key in keys)), None):
        first, second = (arrays[key].reshape(-1, 2) for key in ends)
        if key := next((key for key in ("matches", "matches0") if key in arrays), None):
            indices = arrays[key].astype(int)
            if indices.size == len(first) and indices.shape[-1] == len(first):
                # SuperGlue's form: for each first keypoint its partner, or -1.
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
    return _with_sides(
        table, *(arrays[k][kept] if k in arrays else None for k in ("ratios", "mutuals"))
    )


def _with_sides(
    table: np.ndarray, ratios: np.ndarray | None, mutuals: np.ndarray | None
) -> np.ndarray:
    if ratios is not None or mutuals is not None:
        table = np.column_stack([table, np.full(len(table), np.nan) if ratios is None else ratios])
    return table if mutuals is None else np.column_stack([table, mutuals])


def _from_text(path: Path) -> np.ndarray:
    rows: dict[int, list[str]] = {}
    titles: list[str] = []
    for number, line in text_lines(path):
        if not (rows or titles) and (titles := _titles(line)):
            continue
        if ";" in line:  # a spreadsheet's, where a comma is the decimal mark
            line = line.replace(",", ".")
        if any(cells := re.split(r"\s*[,;]\s*|\s+", line.replace('"', ""))):
            while not cells[-1] and len(cells) > len(titles):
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
    # Counted from the right: a first column of row numbers may have no title.
    places = {title.removesuffix("s"): index - len(titles) for index, title in enumerate(titles)}
    sides = (column(places[name]) if name in places else None for name in ("ratio", "mutual"))
    return _with_sides(np.column_stack([column(places[name]) for name in _named(titles)]), *sides)


def _titles(line: str) -> list[str]:
    """A header's, or none if the line is not one. Between separators, a title may hold spaces."""
    for words in (re.split(r"[,;\t]", line.rstrip(",;")), line.split()):
        if _named(titles := [re.sub(r"[\W_]", "", word.lower()) for word in words]):
            return titles
    return []


def _named(titles: list[str]) -> list[str]:
    """The titles of the four coordinates, in our order."""
    return next((names for names in map(str.split, _TITLES) if set(names) <= set(titles)), [])
