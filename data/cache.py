"""The folder for what is worked out once from a user's data."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from common.errors import UserError, reason


def cache_root() -> Path:
    """`$VISIONLOOPS_CACHE`, or `visionloops` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "visionloops"
    return Path(os.environ.get("VISIONLOOPS_CACHE") or default).expanduser()


@contextmanager
def cache_lock(entry: Path) -> Iterator[None]:
    """Hold an entry's lock. Look again once inside: another process may just have made it."""
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        # A lock, not a barrier: it also serves separate jobs, and has no collective's time limit.
        with FileLock(entry.with_suffix(".lock")):
            yield
    except OSError as error:
        raise UserError(
            f"cannot write the cache {entry}: {reason(error)}. "
            "Set VISIONLOOPS_CACHE to a folder with room."
        ) from error


def file_stamp(path: Path) -> str:
    """A file's identity, as far as it can be told without reading it."""
    try:
        status = path.stat()
    except OSError:  # a broken link, say: reading it will give the message
        return f"{path} unreadable"
    # With its permissions, so that a file is tried again once those have been mended.
    access = f"{status.st_mode} {status.st_uid} {status.st_gid}"
    return f"{path.absolute()} {status.st_size} {status.st_mtime_ns} {access}"
