"""`visionloops cache`: the size of the cache, and clearing it."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from common.errors import UserError, reason
from common.files import CACHE_FOLDERS, cache_root, remove_path

# The names of our entries. $VISIONLOOPS_CACHE may be a folder that holds other files too.
_ENTRY = re.compile(
    r"(\.partial-)*([0-9a-f]{16}|(landscapes-)?\d+-\d+|[\w-]+-\d+x\d+-v\d+)"
    r"(\.(json|tif|npy|bin|lock))?"
)


def show_cache(clear: bool) -> None:
    """Print the size of each kind of entry. With `clear`, delete them."""
    root, total = cache_root(), 0
    print(f"the cache is {root}")
    for name, what in CACHE_FOLDERS.items():
        try:
            entries = [*_entries(root / name)]
            size = sum(map(_size, entries))
            for entry in entries if clear else ():
                remove_path(entry)
        except OSError as error:
            verb = "clear" if clear else "read"
            raise UserError(f"cannot {verb} {root / name}: {reason(error)}.") from error
        if size:
            print(f"{_in_mebibytes(size):>14}  {name:11}  {what}")
        total += size
    if not total:
        print("it is empty")
    elif clear:
        print(f"{_in_mebibytes(total):>14}  deleted. Whatever a run needs is made again.")
    else:
        print(f"{_in_mebibytes(total):>14}  in all. `visionloops cache --clear` deletes it.")


def _entries(folder: Path) -> Iterator[Path]:
    shards = folder.glob("[0-9a-f][0-9a-f]/*") if folder.name == "rasters" else ()
    return (path for path in [*folder.glob("*"), *shards] if _ENTRY.fullmatch(path.name))


def _size(entry: Path) -> int:
    files = [Path(folder, name) for folder, _, names in os.walk(entry) for name in names]
    return sum(file.stat().st_size for file in files or [entry] if file.is_file())


def _in_mebibytes(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
