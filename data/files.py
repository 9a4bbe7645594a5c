"""What readers do with a dataset's files: keep a few of them open, check them, report bad ones."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from common.errors import UserError
from common.file_checks import expansion_limit
from common.logging import counted, log

Handle = TypeVar("Handle")

_MAX_COMPARED = 8  # validation files that one training file is compared with in full


class OpenFiles(Generic[Handle]):
    """A least-recently-used cache of open files, safe to use from a loader's workers.

    Each process has its own handles, since a forked worker must neither read nor close those of
    its parent. A pickled copy, which is what a spawned worker gets, starts empty.
    """

    def __init__(self, limit: int, close: Callable[[Handle], None] | None = None) -> None:
        """Keep `limit` handles at most. Without `close`, an evicted handle is simply dropped."""
        self.limit, self._close = limit, close
        self._by_process: dict[int, dict[Hashable, Handle]] = defaultdict(dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenFiles, (self.limit, self._close)

    def __iter__(self) -> Iterator[Handle]:
        """This process's handles, from the least to the most recently used."""
        return iter(self._by_process[os.getpid()].values())

    def get(self, key: Hashable, open_file: Callable[[], Handle]) -> Handle:
        """The handle that is stored under `key`. If there is none, `open_file()` makes it."""
        handles = self._by_process[os.getpid()]
        handles[key] = handles.pop(key) if key in handles else open_file()
        if len(handles) > self.limit:
            evicted = handles.pop(next(iter(handles)))
            if self._close:
                self._close(evicted)
        return handles[key]


def report_skipped(
    problems: Sequence[str | UserError], what: str, *, remaining: int | None, failure: str = ""
) -> None:
    """Name each bad input in a warning, and then count them as `skipped {what}`.

    If no input is `remaining`, raise `failure`, followed by the first problem. Pass None where an
    empty result is no error.
    """
    if remaining == 0:
        raise UserError(f"{failure} {problems[0] if problems else ''}".strip())
    for problem in problems:
        log.warning(problem)
    if problems:
        log.warning(f"skipped {what}")


def warn_of_copies(train: Iterable[Path], val: Iterable[Path]) -> None:
    """Warn of validation files that have the same bytes as another file of the training set."""

    def middle(path: Path, size: int) -> int:
        with path.open("rb") as file:
            file.seek(size // 2)
            return hash(file.read(4096))

    # Files are compared by size, then by one block, and only then in full.
    held_out: dict[int, dict[int, list[Path]]] = {}
    for path in dict.fromkeys(val):
        with suppress(OSError):  # the reader reports it
            size = path.stat().st_size
            held_out.setdefault(size, {}).setdefault(middle(path, size), []).append(path)
    copies: dict[Path, Path] = {}
    for path in dict.fromkeys(train) if held_out else ():
        with suppress(OSError):
            size = path.stat().st_size
            alike = held_out[size].get(middle(path, size), []) if size in held_out else []
            for other in alike[:_MAX_COMPARED]:
                if other != path and other not in copies and filecmp.cmp(path, other, False):
                    copies[other] = path
    if copies:
        copy, original = next(iter(copies.items()))
        log.warning(
            f"the validation set has {counted(len(copies), 'file')} identical to a training file, "
            f"which flatters the scores: {copy} is a copy of {original}."
        )


def check_stored_size(dataset: Any, path: Path) -> None:
    """Reject an HDF5 dataset that is far larger than its file, unless other files store it."""
    if not (dataset.is_virtual or dataset.external) and Path(dataset.file.filename) == path:
        expansion_limit(path).check(dataset.nbytes, path)
