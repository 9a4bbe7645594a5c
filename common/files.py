"""Atomic writes, failures of the file system, and listing folders in natural order."""

import errno
import io
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from safetensors import SafetensorError

from common.errors import FatalError, UserError, causes, machine_advice, reason
from common.file_checks import NESTING_LIMIT, is_hidden

_NUMBERS = re.compile(r"(\d+)")
_NOT_DATA = re.compile(
    r"^(readme|licen[cs]e|citation)(\.\w+)?$|\.(md|pdf|zip|tar|tgz|tar\.gz)$", re.I
)
_UMASK = os.umask(0o077)  # the only way to read the umask is to set it
os.umask(_UMASK)
_FILE_METHODS = ("write", "seek", "tell", "flush")
_STAGED = ".partial-"
_MIN_FREE_BYTES = 2**16  # with less free space than this, a disk counts as full

CACHE_FOLDERS = {
    "clips": "videos, decoded and resized",
    "arrays": "large .npz files, unpacked",
    "indexes": "the key frames and shot changes of videos",
    "frames": "decoded frames and their optical flow",
    "digits": "digit images",
    "pairs": "SIFT matches",
    "rasters": "land-cover scans, and tiled copies",
    "columns": "the images of hf: land-cover datasets",
    "plain-tiles": "built-in landscapes",
    "landscapes": "an earlier release's built-in landscapes",
    "records": "the indexes of scene files",
    "photographs": "posed photographs, resized",
    "scenes": "built-in scenes",
}
"""The folders of the cache, and what each holds."""


def cache_root() -> Path:
    """`$VISIONLOOPS_CACHE`, or `visionloops` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "visionloops"
    return Path(os.environ.get("VISIONLOOPS_CACHE") or default).expanduser()


def raise_if_fatal(error: BaseException) -> None:
    """Call this before an input is skipped for `error`. It raises if the input is not to blame."""
    if isinstance(error, FatalError):
        raise error
    advice, texts = machine_advice(error), [str(cause) for cause in causes(error)]
    if not advice and any(os.strerror(errno.ENOENT) in text for text in texts):
        folders = [os.path.join(cache_root(), name, "") for name in CACHE_FOLDERS]
        if any(folder in text.replace("\\\\", "\\") for folder in folders for text in texts):
            advice = "It was deleted from the cache. The same command makes it again."
    if advice:
        raise FatalError(f"{str(error).rstrip('.') or 'out of memory'}. {advice}") from error


def raise_if_unreadable(path: Path, spans: Iterable[tuple[int, int]] = ((0, 2**62),)) -> None:
    """Read a file's bytes again, at each (offset, length), and raise if the disk fails.

    GDAL and FFmpeg give the same error for a failing disk as for a damaged file.
    """
    try:
        with path.open("rb", buffering=0) as file:
            for offset, length in spans:
                file.seek(offset)
                while length > 0 and (chunk := file.read(min(length, 2**20))):
                    length -= len(chunk)
    except OSError as error:
        if machine_advice(error):
            raise FatalError(
                f"cannot read {path}: {reason(error)}. {machine_advice(error)}"
            ) from error


@contextmanager
def suppress_bad_input(*kinds: type[Exception]) -> Iterator[None]:
    """`contextlib.suppress`, but only of errors that the input is to blame for."""
    try:
        yield
    except kinds as error:
        raise_if_fatal(error)


def remove_path(path: Path) -> None:
    """Delete a file or folder, if it exists."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def is_disk_full(error: BaseException) -> bool:
    """Whether an error reports a full disk or quota, by its text: not all are `OSError`s."""
    return any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT))


def write_error(path: Path, error: BaseException) -> UserError:
    """The `UserError` to raise for a failed write."""
    folder = next(filter(os.path.exists, [path, *path.absolute().parents]))
    # torch's errors do not mention a full disk, so check the free space too.
    path = Path(*(part.removeprefix(_STAGED) for part in path.parts))
    if is_disk_full(error) or shutil.disk_usage(folder).free < _MIN_FREE_BYTES:
        is_cache = cache_root() in path.parents
        other = ", or set VISIONLOOPS_CACHE to a folder with room" if is_cache else ""
        return FatalError(
            f"cannot write {path}: No space left on the disk, or in your quota. "
            f"Make room{other}, and run the same command again."
        )
    return FatalError(f"cannot write {path}: {reason(error)}. {machine_advice(error)}".rstrip())


class GuardedFile(io.FileIO):
    """A file for HDF5 or GDAL to write to. After a failed write, the one crashes and the other
    reports success. So they are not told of it, and `check` raises it instead."""

    _failure: OSError | None = None

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while rest and not self._failure:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self._failure = error
        self.seek(len(rest), os.SEEK_CUR)
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._failure = self._failure or error
            return size or 0

    def close(self) -> None:
        try:
            super().close()
        except OSError as error:  # a network disk may report its quota only now
            self._failure = self._failure or error

    def check(self) -> None:
        """Raise the first failure, if there has been one."""
        if self._failure:
            raise self._failure


@contextmanager
def checked_writer(path: Path) -> Iterator[Any]:
    """Open a file for `np.save` or `Image.save`, without the descriptor that they would write to.

    Through a descriptor, both can take a short write on a full disk for a whole one.
    """
    with path.open("wb") as file:
        yield SimpleNamespace(name=file.name, **{x: getattr(file, x) for x in _FILE_METHODS})


def save_array(path: Path, array: Any) -> None:
    """Write a `.npy` file, and raise if the disk is full."""
    with checked_writer(path) as file:
        np.save(file, array)


def staging_path(path: Path) -> Path:
    """The temporary name under which `path` is written. It keeps the suffix, which writers use."""
    return path.with_name(_STAGED + path.name)


def _fsync(path: Path) -> None:
    if os.name == "nt":  # Windows flushes neither folders nor files opened for reading
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def commit_staged(staged: Path, path: Path) -> None:
    """Flush a staged file or folder to disk, then rename it atomically to `path`."""
    for written in [*staged.rglob("*"), staged]:
        if written.suffix == ".safetensors":  # safetensors makes it readable by the owner only
            with suppress(OSError):  # some file systems have no permissions
                written.chmod(0o666 & ~_UMASK)
        _fsync(written)
    if staged.is_dir() and path.is_dir():  # Windows replaces no folder, not even an empty one
        path.rmdir()
    staged.replace(path)
    _fsync(path.parent)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a path at which to write a file or folder; it becomes `path` only on success."""
    staged = staging_path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        remove_path(staged)  # left by a process that was killed
        try:
            yield staged
            commit_staged(staged, path)
        except (OSError, SafetensorError) as error:  # described while the disk is still full
            raise write_error(path, error) from error
        finally:
            remove_path(staged)
    except OSError as error:
        raise write_error(path, error) from error


def write_text(path: Path, text: str) -> None:
    """Write or replace a UTF-8 file atomically."""
    with atomic_write(path) as staged:
        staged.write_text(text, encoding="utf-8")


def require_unused(path: Path, option: str) -> None:
    """Raise unless `path`, the value of the flag `option`, is absent or an empty folder."""
    if path.is_file() or (path.is_dir() and any(path.iterdir())):
        raise UserError(f"{option} {path} already exists. Choose another name, or move it away.")


def unused_path(path: Path) -> Path:
    """`path`, with as many `+` appended as it takes to make a name that is not in use."""
    while path.exists():
        path = path.with_name(f"{path.name}+")
    return path


def _name_key(name: str) -> tuple[list[str | int], str]:
    pieces = _NUMBERS.split(name.casefold())
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], name


def natural_key(path: str | Path) -> list[tuple[list[str | int], str]]:
    """A sort key under which `2.png` comes before `10.png`, in every part of a path."""
    return [_name_key(part) for part in Path(path).parts]


def list_folder(folder: Path) -> list[Path]:
    """A folder's entries in natural order, without hidden and system files."""
    NESTING_LIMIT.check(len(folder.parts), folder, at_least=True)
    try:
        names = os.listdir(folder)
    except OSError as error:
        raise UserError(f"cannot list {folder}: {reason(error)}.") from error
    visible = (name for name in names if not is_hidden(name))
    return [folder / name for name in sorted(visible, key=_name_key)]


def walk(
    root: Path,
    is_leaf: Callable[[Path], bool] = lambda path: False,
    *,
    once: bool = False,
    list_entries: Callable[[Path], list[Path]] = list_folder,
) -> Iterator[tuple[Path, list[Path] | None]]:
    """Yield `root` and everything under it, depth first, following links but never round a loop.

    A folder comes with its entries, which the caller may edit to prune the walk, as in `os.walk`.
    A file comes with None, as does any path that `is_leaf` accepts, which saves a `stat` call.
    With `once`, a folder that several links lead to is visited only the first time.
    """
    visited: set[Path] = set()
    stack: list[tuple[Path, tuple[Path, ...]]] = [(root, ())]
    while stack:
        path, ancestors = stack.pop()
        if is_leaf(path) or not path.is_dir():
            yield path, None
            continue
        real = path.resolve()
        if real in (visited if once else ancestors):
            continue
        visited.add(real)
        entries, ancestors = list_entries(path), (*ancestors, real)
        yield path, entries
        stack += [(entry, ancestors) for entry in reversed(entries)]


def skip_wrapper_folders(folder: Path) -> Path:
    """Descend through folders that hold only one subfolder, as unpacking an archive leaves them.

    READMEs, licences, other documents and archives beside the subfolder are ignored.
    """
    while folder.is_dir():
        entries = [e for e in list_folder(folder) if not _NOT_DATA.search(e.name) or e.is_dir()]
        if len(entries) != 1 or not entries[0].is_dir():
            break
        folder = entries[0]
    return folder
