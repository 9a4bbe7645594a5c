"""What readers do with a dataset's files: keep a few of them open, check them, report bad ones."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

from common.errors import UserError
from common.file_checks import expansion_limit
from common.logging import log

Handle = TypeVar("Handle")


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


def check_stored_size(dataset: Any, path: Path) -> None:
    """Reject an HDF5 dataset that is far larger than its file, unless other files store it."""
    if not (dataset.is_virtual or dataset.external) and Path(dataset.file.filename) == path:
        expansion_limit(path).check(dataset.nbytes, path)
