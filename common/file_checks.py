"""Checks on input files: size limits, and detection of files that are not what they claim to be.

The limits are far above any real data, and stop a corrupt or malicious file from exhausting memory.
The file-type checks recognise Git LFS pointers, HTML error pages and unopened archives.
"""

import mmap
import os
import re
import zipfile
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from common.errors import DamagedFile, UserError, reason

_MIN_EXPANSION_LIMIT = 2**29  # bytes that any file may expand to
_MAX_COMPRESSION_RATIO = 200

_LFS = b"version https://git-lfs."
_HTML = re.compile(rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?<(!doctype html|html|head|error>)", re.I)
_ARCHIVE_MAGIC = {
    "zip": rb"PK\x03\x04",
    "tar": rb"(?s).{257}ustar",
    "gzip": rb"\x1f\x8b\x08",
    "bzip2": rb"BZh\d1AY&SY",
    "xz": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "7z": rb"7z\xbc\xaf\x27\x1c",
    "RAR": rb"Rar!\x1a\x07",
}
_GZIPPED_SUFFIXES = (".pt.gz", ".pth.gz", "ubyte.gz")
_MAX_FILES_CHECKED = 500  # files that `wrong_type_hint` looks at

_SYSTEM_NAMES = {
    *("__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found"),
    "__pycache__",
}


class Limit(NamedTuple):
    """An upper limit, `most`, on the quantity that `what` names in error messages."""

    most: int
    what: str

    def check(self, found: int, where: str | Path, at_least: bool = False) -> None:
        """Raise if `found` is over the limit. `at_least` means that counting stopped early."""
        if found > self.most:
            count = "more" if at_least else f"{found:,}"
            raise UserError(f"{where}: the limit is {self.most:,} {self.what}, and it has {count}.")


FRAME_LIMIT = Limit(2**27, "pixels in an image or a frame")
RASTER_LIMIT = Limit(2**35, "pixels in a raster")
MATCHES_LIMIT = Limit(100_000, "matches in a pair")
MATCH_FILE_LIMIT = Limit(2_000_000, "matches in a file")
CAMERAS_LIMIT = Limit(2_000_000, "cameras in a table")
SCENE_LIMIT = Limit(2**31, "bytes in a scene")
RECORD_LIMIT = Limit(2**28, "bytes in a record or a line")
JSON_LIMIT = Limit(2**30, "bytes in a JSON file")
YAML_LIMIT = Limit(2**20, "bytes in a YAML file")
YAML_VALUES_LIMIT = Limit(100_000, "values in a YAML file, with its aliases written out")
NESTING_LIMIT = Limit(200, "levels of nesting")


def expansion_limit(path: Path) -> Limit:
    """The limit on a compressed file's decompressed size, against decompression bombs."""
    most = max(_MIN_EXPANSION_LIMIT, _MAX_COMPRESSION_RATIO * path.stat().st_size)
    return Limit(most, "bytes that a file of this size may expand to")


def is_hidden(name: str) -> bool:
    """Whether a name is that of a hidden file or a system file such as `Thumbs.db`."""
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def _is_supported_archive(path: Path, kind: str) -> bool:
    """Whether an archive is read as it is: NumPy's and torch's zips, and a few gzipped formats."""
    if kind != "zip":
        return kind == "gzip" and path.name.lower().endswith(_GZIPPED_SUFFIXES)
    with suppress(Exception), zipfile.ZipFile(path) as archive:  # it may be corrupt in any way
        names = archive.namelist()
        arrays = all(name.endswith(".npy") for name in names) and path.suffix.lower() != ".zip"
        return arrays or any(name.endswith("/data.pkl") for name in names)
    return path.suffix.lower() != ".zip"


def describe_wrong_type(file: object) -> str | None:
    """An error message if `file` is a Git LFS pointer, an HTML page or an archive, or else None."""
    try:
        if not (isinstance(file, Path) and file.is_file()):
            return None
        with file.open("rb") as opened:
            start = opened.read(512)
    except OSError:
        return None
    if start.startswith(_LFS):
        return (
            f"{file} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."
        )
    if _HTML.match(start):
        return (
            f"{file} is an HTML page, not the file itself: the download hit an error or a "
            "login page. Download it again."
        )
    kind = next((kind for kind, magic in _ARCHIVE_MAGIC.items() if re.match(magic, start)), None)
    if kind is None or _is_supported_archive(file, kind):
        return None
    return f"{file} is an unopened {kind} archive. Unpack it, and give the path of its contents."


def check_file_type(path: Path) -> None:
    """Reject an LFS pointer, an HTML page or an archive before a lenient reader misreads it."""
    message = describe_wrong_type(path)
    if message:
        raise UserError(message)


def read_error(file: object, error: BaseException, form: str = "") -> UserError:
    """The error for a file that a library could not read. `form` names the expected format."""
    how = f" as {form}" if form else ""
    kind = DamagedFile if isinstance(error, MemoryError) and _fits_in_memory(file) else UserError
    return kind(describe_wrong_type(file) or f"cannot read {file}{how}: {reason(error)}.")


def _fits_in_memory(file: object) -> bool:
    """Whether there is room for all that a sound file of this size could hold."""
    with suppress(OSError, OverflowError):
        if isinstance(file, Path):
            mmap.mmap(-1, expansion_limit(file).most).close()
            return True
    return False


def wrong_type_hint(path: Path) -> str:
    """A sentence to add to a "nothing found" error if a file under `path` has the wrong type."""
    files = (
        Path(folder, name)
        for folder, _, names in os.walk(path)
        if not any(map(is_hidden, Path(folder).relative_to(path).parts))
        for name in sorted(names)
        if not is_hidden(name) and not name.lower().endswith((".html", ".htm", ".docx", ".xlsx"))
    )
    message = next(
        filter(None, map(describe_wrong_type, [path, *islice(files, _MAX_FILES_CHECKED)])), None
    )
    return f" {message}" if message else ""
