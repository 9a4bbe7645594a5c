"""How much a file may ask for. Each limit is far above real data."""

import os
import re
import zipfile
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from common.errors import UserError, reason

_EXPANDS_FREELY = 2**29  # bytes
_TIMES = 200

_LFS = b"version https://git-lfs."
_HTML = re.compile(rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?<(!doctype html|html|head|error>)", re.I)
_ARCHIVES = {
    "zip": rb"PK\x03\x04",
    "tar": rb"(?s).{257}ustar",
    "gzip": rb"\x1f\x8b\x08",
    "bzip2": rb"BZh\d1AY&SY",
    "xz": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "7z": rb"7z\xbc\xaf\x27\x1c",
    "RAR": rb"Rar!\x1a\x07",
}
_READ_GZIPPED = (".pt.gz", ".pth.gz", "ubyte.gz")
_LOOKED_AT = 500  # files of a folder

_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found"}


class Limit(NamedTuple):
    """The most of something."""

    most: int
    what: str

    def check(self, found: int, where: str | Path, at_least: bool = False) -> None:
        """Refuse more. `at_least` says that the counting stopped there."""
        if found > self.most:
            count = "more" if at_least else f"{found:,}"
            raise UserError(f"{where}: the limit is {self.most:,} {self.what}, and it has {count}.")


FRAME_LIMIT = Limit(2**27, "pixels in a picture or a frame")
RASTER_LIMIT = Limit(2**35, "pixels in a raster")
MATCHES_LIMIT = Limit(100_000, "matches in a pair")
MATCH_FILE_LIMIT = Limit(2_000_000, "matches in a file")
SCENE_LIMIT = Limit(2**31, "bytes in a scene")
RECORD_LIMIT = Limit(2**28, "bytes in a record or a line")
JSON_LIMIT = Limit(2**30, "bytes in a JSON file")
YAML_LIMIT = Limit(2**20, "bytes in a YAML file")
YAML_VALUES_LIMIT = Limit(100_000, "values in a YAML file, with its aliases written out")
NESTING_LIMIT = Limit(200, "levels of nesting")


def expansion_limit(path: Path) -> Limit:
    """Of what a compressed file holds."""
    most = max(_EXPANDS_FREELY, _TIMES * path.stat().st_size)
    return Limit(most, "bytes that a file of this size may expand to")


def describe_wrong_type(file: object) -> str | None:
    """For the path of a Git LFS pointer, a web page or an archive, a message that says so."""
    try:
        if not (isinstance(file, Path) and file.is_file()):
            return None
        with file.open("rb") as opened:
            start = opened.read(512)
    except OSError:
        return None
    if start.startswith(_LFS):
        return (
            f"{file} is a Git LFS pointer, not the file itself. Run `git lfs pull` where it lies."
        )
    if _HTML.match(start):
        return (
            f"{file} is an HTML page, not the file itself: the download met an error or a login. "
            "Download it again."
        )
    kind = next((kind for kind, mark in _ARCHIVES.items() if re.match(mark, start)), None)
    if kind is None or _is_read_packed(file, kind):
        return None
    return f"{file} is an unopened {kind} archive. Unpack it, and name what it holds."


def check_file_type(path: Path) -> None:
    """For a reader that might make some sense of one."""
    if message := describe_wrong_type(path):
        raise UserError(message)


def read_error(file: object, error: BaseException, form: str = "") -> UserError:
    """The error for a file that a library could not read, as `form` if that is given."""
    how = f" as {form}" if form else ""
    return UserError(describe_wrong_type(file) or f"cannot read {file}{how}: {reason(error)}.")


def wrong_type_hint(path: Path) -> str:
    """For a place in which nothing was found: a further sentence, if such a file may be why."""
    files = (
        Path(folder, name)
        for folder, _, names in os.walk(path)
        if not any(map(is_hidden, Path(folder).relative_to(path).parts))
        for name in sorted(names)
        if not is_hidden(name) and not name.lower().endswith((".html", ".htm", ".docx", ".xlsx"))
    )
    message = next(filter(None, map(describe_wrong_type, [path, *islice(files, _LOOKED_AT)])), None)
    return f" {message}" if message else ""


def _is_read_packed(path: Path, kind: str) -> bool:
    """NumPy's and torch's own files are zip archives, and a few formats are read gzipped."""
    if kind != "zip":
        return kind == "gzip" and path.name.lower().endswith(_READ_GZIPPED)
    with suppress(Exception), zipfile.ZipFile(path) as archive:  # it may be damaged in any way
        names = archive.namelist()
        arrays = all(name.endswith(".npy") for name in names) and path.suffix.lower() != ".zip"
        return arrays or any(name.endswith("/data.pkl") for name in names)
    return path.suffix.lower() != ".zip"


def is_hidden(name: str) -> bool:
    """Whether a file is hidden, or one that the system leaves in folders."""
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES
