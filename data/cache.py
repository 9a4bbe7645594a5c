"""The cache: whatever is computed once from a user's data, such as decoded frames or matches."""

import errno
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from common.errors import FatalError, UserError, machine_advice, reason
from common.files import atomic_write, is_disk_full, remove_path

T = TypeVar("T")

_INCOMPLETE = OSError, UserError, ValueError, EOFError, KeyError  # what a damaged entry raises


def load_or_build(entry: Path, load: Callable[[Path], T], build: Callable[[Path], object]) -> T:
    """Load a cache entry, which one process first builds if it is absent or incomplete.

    `load(entry)` raises an `OSError` or a `UserError` if any part is missing, as happens when a
    system purges old files. `build(path)` writes the file or folder, which appears atomically.
    """
    try:
        return load(entry)
    except _INCOMPLETE as error:
        _require_incomplete(entry, error)
    with cache_lock(entry):
        try:
            return load(entry)  # another process may have built it while we waited
        except _INCOMPLETE as error:
            _require_incomplete(entry, error)
        remove_path(entry)
        with atomic_write(entry) as staged:
            build(staged)
        try:
            return load(entry)
        except _INCOMPLETE as error:
            raise _unreadable(entry, error.__cause__ or error) from error


def _require_incomplete(entry: Path, error: BaseException) -> None:
    """An I/O error or a lack of file descriptors says nothing about an entry, which must stay."""
    cause = error.__cause__ or error
    is_missing = getattr(cause, "errno", None) in (None, errno.ENOENT, errno.ENOTDIR)
    if machine_advice(error) or not is_missing:
        raise _unreadable(entry, cause) from error


def _unreadable(entry: Path, cause: BaseException) -> FatalError:
    advice = machine_advice(cause) or "Try again, or set VISIONLOOPS_CACHE to another folder."
    return FatalError(f"cannot read the cache {entry}: {reason(cause)}. {advice}")


def require_files(folder: Path, names: Iterable[str]) -> Path:
    """Return `folder` if it has all these files. This is a `load` for an entry of plain files."""
    if set(names) - set(os.listdir(folder)):
        raise FileNotFoundError(f"{folder} is incomplete")
    return folder


@contextmanager
def cache_lock(entry: Path) -> Iterator[None]:
    """Hold the lock on a cache entry, waiting for any other process that has it."""
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        # A lock, not a barrier: it also serves separate jobs, and has no collective's time limit.
        with FileLock(entry.with_suffix(".lock")):
            yield
    except OSError as error:
        advice = "" if is_disk_full(error) else machine_advice(error)
        raise FatalError(
            f"cannot write the cache {entry}: {reason(error)}. "
            + (advice or "Set VISIONLOOPS_CACHE to a folder with room.")
        ) from error


def file_stamp(path: Path) -> str:
    """A string for cache keys that changes when the file does, made without reading the file."""
    try:
        status = path.stat()
    except OSError:  # a broken link, say: reading it will give the message
        return f"{path} unreadable"
    # Permissions count too, so that an unreadable file is tried again once they have been fixed.
    access = f"{status.st_mode} {status.st_uid} {status.st_gid}"
    return f"{path.absolute()} {status.st_size} {status.st_mtime_ns} {access}"
