"""What readers do with a dataset's files: keep a few of them open, check them, report bad ones."""

import filecmp
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from common.errors import UserError
from common.file_checks import expansion_limit
from common.files import raise_if_fatal
from common.logging import counted, log

Handle = TypeVar("Handle")

_MAX_COMPARED = 8  # validation files that one training file is compared with in full
_DESCRIPTOR_SHARE = 8  # a process has a few caches of open files, and a worker its parent's too


def _descriptor_limit() -> int:
    """The number of files that this process may have open: `ulimit -n`."""
    if sys.platform == "win32":
        return 8192
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


class OpenFiles(Generic[Handle]):
    """A least-recently-used cache of open files, safe to use from a loader's workers.

    Each process has its own handles, since a forked worker must neither read nor close those of
    its parent. A pickled copy, which is what a spawned worker gets, starts empty.
    """

    def __init__(self, limit: int, close: Callable[[Handle], None] | None = None) -> None:
        """Keep `limit` handles at most. Without `close`, an evicted handle is simply dropped."""
        self._most, self._close = limit, close
        self._by_process: dict[int, dict[Hashable, Handle]] = defaultdict(dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenFiles, (self._most, self._close)

    @property
    def limit(self) -> int:
        """The number of handles that are kept, which is lower if `ulimit -n` is."""
        return max(1, min(self._most, _descriptor_limit() // _DESCRIPTOR_SHARE))

    def __iter__(self) -> Iterator[Handle]:
        """This process's handles, from the least to the most recently used."""
        return iter(self._by_process[os.getpid()].values())

    def get(self, key: Hashable, open_file: Callable[[], Handle]) -> Handle:
        """The handle that is stored under `key`. If there is none, `open_file()` makes it."""
        handles = self._by_process[os.getpid()]
        handle = handles.pop(key, None)  # in one step, since threads may share the cache
        if handle is None:
            handle = open_file()
            for old in list(handles)[: max(0, len(handles) + 1 - self.limit)]:
                self.discard(old)
        handles[key] = handle
        return handle

    def discard(self, key: Hashable) -> None:
        """Close the handle that is stored under `key`, if there is one."""
        handle = self._by_process[os.getpid()].pop(key, None)
        if handle is not None and self._close:
            self._close(handle)


class PooledFile(Generic[Handle]):
    """A file that opens on use, and stays open only while it is among a pool's most recent ones.

    A dataset may hold any number of these. A subclass has `_open`, and pickles without its handle.
    """

    pool: OpenFiles[Any] = OpenFiles(128)

    @property
    def handle(self) -> Handle:
        """What `_open` returned, just now or earlier."""
        return self.pool.get(id(self), self._open)

    def _open(self) -> Handle:
        raise NotImplementedError

    def __del__(self) -> None:
        with suppress(AttributeError, TypeError):  # while Python shuts down
            self.pool.discard(id(self))


def report_skipped(
    problems: Sequence[str | UserError], what: str, *, remaining: int | None, failure: str = ""
) -> None:
    """Name each bad input in a warning, and then count them as `skipped {what}`.

    If no input is `remaining`, raise `failure`, followed by the first problem. Pass None where an
    empty result is no error.
    """
    for problem in problems:
        if isinstance(problem, UserError):
            raise_if_fatal(problem)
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
