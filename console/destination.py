"""The user's folder that a copy goes into: what it holds, and what git ignores there."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from inspect import getmodulename
from pathlib import Path, PurePosixPath

from common.errors import UserError, reason


class Destination:
    """A folder, which need not exist yet. A method that finds a clash returns it in words."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.names = sorted(os.listdir(folder)) if folder.exists() else []
        except OSError as error:
            raise UserError(f"cannot copy into {folder}: {reason(error)}.") from error
        self._absolute = Path(os.path.realpath(folder))
        self._rules = list(_ignore_rules(self._absolute))

    def has_same(self, name: str, text: str) -> bool:
        """Whether the file `name` is there with this very text."""
        path = self.folder / name
        with suppress(OSError):
            return path.is_file() and path.read_bytes() == text.encode()
        return False

    def name_clash(self, name: str) -> str | None:
        """Say which file or folder has the name of this module or package, if one does."""
        for theirs in self.names:
            if _import_name(theirs) == _import_name(name):
                return f"{self.folder} already has {theirs}"
        return None

    def file_clash(self, files: dict[str, str]) -> str | None:
        """Say what is in the way of these files, which may join the user's in a folder."""
        for name, text in files.items():
            path = self.folder / name
            if path.parent.is_symlink() or path.parent.is_file():
                return f"{self.folder} already has {path.parent.name}"
            if os.path.lexists(path) and not self.has_same(name, text):
                return f"{self.folder} already has a different {name}"
        return None

    def ignore_clash(self, files: Iterable[str]) -> str | None:
        """Say which .gitignore would keep one of these files out of git, if one would."""
        names, ignored_by = with_folders(files), {}
        for file, pattern in self._rules:
            base = self._absolute.relative_to(file.parent).parts
            if _applies(pattern, base, "any name/") and pattern[0] != "!":
                continue  # a package would not escape a pattern such as `*` either
            for name in (name for name in names if _applies(pattern, base, name)):
                ignored_by[name] = None if pattern[0] == "!" else file  # the last match decides
        return next((f"{file} ignores {name}" for name, file in ignored_by.items() if file), None)


def with_folders(files: Iterable[str]) -> list[str]:
    """These relative paths and the folders that hold them, in order. A folder ends in a slash."""
    names = set(files)
    return sorted(names | {f"{up}/" for name in names for up in PurePosixPath(name).parents[:-1]})


def _import_name(entry: str) -> str:
    """The name that imports a file or folder, in lower case, since some disks ignore case."""
    return (getmodulename(entry) or entry).lower()


def _ignore_rules(folder: Path) -> Iterator[tuple[Path, str]]:
    """Each pattern of each .gitignore, from the top of the repository down to `folder`."""
    if folder != folder.parent and not os.path.exists(folder / ".git"):
        yield from _ignore_rules(folder.parent)
    file = folder / ".gitignore"
    with suppress(OSError):
        lines = file.read_text("utf-8-sig", "replace").splitlines()
        yield from ((file, line.rstrip()) for line in lines if line.strip() and line[0] != "#")


def _applies(pattern: str, base: Sequence[str], name: str) -> bool:
    """Whether a .gitignore's pattern matches the path `name`, which is `base` below that file."""
    if pattern.endswith("/") and not name.endswith("/"):
        return False
    pattern = pattern.removeprefix("!").rstrip("/")
    anchored = pattern.lstrip("/") if "/" in pattern else f"**/{pattern}"
    return _matches(anchored.split("/"), [*base, *name.rstrip("/").split("/")])


def _matches(globs: Sequence[str], parts: Sequence[str]) -> bool:
    """Whether a path's parts match a pattern's, in which `**` stands for any number of them."""
    if not (globs and parts):
        return not (globs or parts)
    if globs[0] == "**":
        return len(globs) == 1 or _matches(globs[1:], parts) or _matches(globs, parts[1:])
    return fnmatchcase(parts[0], globs[0]) and _matches(globs[1:], parts[1:])
