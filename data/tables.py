"""Text tables of numbers, as people and spreadsheets save them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import mode

import numpy as np

from common.errors import UserError
from common.file_checks import Limit
from common.logging import counted
from common.safe_load import text_lines

# One cell of words, as a spreadsheet saves a title, or Excel's line that names the separator.
_TITLE_LINE = re.compile(r'sep=.|("[^\W\d][^"]*"|[^\W\d][^,;\t]*)[,;\s]*')
_WITH_DECIMAL_COMMA = re.compile(r"[+-]?\d+(,\d+)?(e[+-]?\d+)?", re.IGNORECASE)


@dataclass
class Table:
    """The cells of a text table. `layout` is a sentence for errors, on what a line should hold."""

    path: Path
    layout: str
    rows: dict[int, list[str]]
    """The cells of each line, by its number."""
    titles: list[str]
    """The columns' names, in lower case and without punctuation. Empty without a known header."""
    numbered: int = 0
    """The number of columns in a header that only numbers them, if there is one."""

    @property
    def width(self) -> int:
        """The number of cells that most lines have."""
        return mode(map(len, self.rows.values())) if self.rows else len(self.titles)

    def column(self, which: int | str) -> np.ndarray:
        """The numbers of a column, given its index or its title."""
        # Titles count from the right, because a first column of row numbers may have none.
        index = which if isinstance(which, int) else self.titles.index(which) - len(self.titles)
        values, width = [], self.width
        for number, cells in self.rows.items():
            where = f"{self.path}, line {number}"
            if len(cells) != width:
                raise UserError(
                    f"{where}: {counted(len(cells), 'cell')}, where others have {width}."
                )
            try:
                values.append(float(cells[index]))
            except ValueError as error:
                found = f"{cells[index]!r} is not a number" if cells[index] else "a cell is empty"
                raise UserError(f"{where}: {found}. {self.layout}") from error
        return np.array(values)


def read_table(
    path: Path, layout: str, is_header: Callable[[list[str]], object], limit: Limit
) -> Table:
    """Split a table into cells. It may start with title lines, and a header that `is_header` knows.

    Cells are separated by commas, semicolons, tabs or spaces.
    """
    table = Table(path, layout, {}, [])
    unknown_header: dict[int, list[str]] = {}
    for number, line in text_lines(path):
        if not (table.rows or table.titles):
            table.titles, numbered = _parse_header(line, is_header), _numbered_columns(line)
            if table.titles or (numbered and not table.numbered):
                table.numbered, unknown_header = numbered, {}
                continue
            if _TITLE_LINE.fullmatch(line):
                unknown_header = {number: line.split()} if len(line.split()) >= 4 else {}
                continue
        if unknown_header and line and not re.search(r"[,;\t]", line):
            table.rows |= unknown_header  # where spaces separate cells, they may name the columns
        cells = _cells(line)
        if any(cells):
            while not cells[-1] and len(cells) > len(table.titles):  # trailing separators
                cells.pop()
            table.rows[number] = cells
            limit.check(len(table.rows), path, at_least=True)
    if table.titles and table.width - len(table.titles) not in (0, 1):
        raise UserError(
            f"{path} has {len(table.titles)} titles, but {table.width} cells in a line."
        )
    return table


def _cells(line: str) -> list[str]:
    """Split a line. Between semicolons, tabs or quotes, a comma is the decimal mark."""
    line = re.sub(r'"([+-]?\d+),(\d+(?:[eE][+-]?\d+)?)"', r"\1.\2", line).replace('"', "")
    tabbed = line.split("\t")
    if ";" in line or (len(tabbed) > 2 and all(map(_WITH_DECIMAL_COMMA.fullmatch, tabbed))):
        line = line.replace(",", ".")
    return re.split(r"\s*[,;]\s*|\s+", line)


def _numbered_columns(line: str) -> int:
    """How many columns a line numbers, as pandas (`,0,1,2,3`) and R (`"V1","V2"`) do. Else 0."""
    cells = re.findall(r'[^\s,;"]+', re.sub(r"Unnamed: \d+|index", "", line))
    forms = ([f"{x}{n + bool(x)}" for n in range(len(cells))] for x in ("", "V", "X", "Column"))
    return len(cells) if len(cells) >= 4 and cells in forms else 0


def _parse_header(line: str, is_header: Callable[[list[str]], object]) -> list[str]:
    """Return the normalised column titles of a line, or an empty list if it is not a header.

    A title may contain spaces if the columns are separated by commas, semicolons or tabs.
    """
    for words in (re.split(r"[,;\t]", line.rstrip(",;")), line.split()):
        titles = [re.sub(r"[\W_]", "", word.lower()) for word in words]
        if is_header(titles):
            return titles
    return []
