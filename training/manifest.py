"""`data.json`: a manifest of the training data, so that a resume can say what has changed.

A file is identified by its name, its size and a checksum, so a copy of the data is the same data.
The checksums read 512 MiB at most. Of larger data, they read evenly spaced files and blocks.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import xxhash

from common.errors import UserError
from common.file_checks import is_hidden
from common.files import natural_key, walk, write_text
from common.logging import counted, log
from common.safe_load import read_json
from common.sampling import SeededDataset
from training.options import Options
from training.run_folder import MANIFEST_FILE, is_written_by_runs

_BUDGET = 2**29  # bytes that all checksums together may read
_BLOCK = 2**16
_NAMED = 3  # changed files that a message lists
# Notes, and what other programs leave beside the data that they open.
_NOT_DATA = re.compile(
    r"(?i)(readme|licen[cs]e)(\.txt|\.rst)?|cache-.*\.arrow|.*\.(md|log|out|lock|py|aux\.xml|ovr)"
)


class _File(NamedTuple):
    size: int
    modified: int
    blocks: int
    """The maximum number of blocks that its checksum covers."""
    checksum: str


@dataclass
class DataManifest:
    """A description of the training set, and of the files under `--data`."""

    samples: int
    description: str
    fingerprint: str
    files: dict[str, _File]

    def write(self, run: Path) -> None:
        """Store the manifest in a run folder, for later resumes to compare with."""
        write_text(run / MANIFEST_FILE, json.dumps(vars(self)))


def build_manifest(
    cfg: Options, run: Path, train_set: SeededDataset, resuming: bool
) -> DataManifest:
    """Describe the data. On a resume, refuse changed data unless the user has accepted it."""
    root = _root(cfg.data)
    found = dict(_data_files(root, run)) if root else {}
    facts = len(train_set), str(train_set), getattr(train_set, "fingerprint", "")
    if resuming and (run / MANIFEST_FILE).exists():
        before = _read(run / MANIFEST_FILE)
        shared = (name for name in found if name in before.files)
        files = {name: _describe_file(found[name], before.files[name]) for name in shared}
        now = DataManifest(*facts, files)
        changes = _changes(before, now, found.keys(), _exempt(cfg, root))
        if not changes:
            return now
        what = f"the data has changed since the checkpoint in {run}: {'; '.join(changes)}."
        if not cfg.accept_changed_data:
            raise UserError(
                f"{what} Put it back as it was; or add --accept-changed-data, and the run goes on "
                "with other samples than it would have seen."
            )
        log.warning(f"{what} The run goes on with the new data.")

    # Spread the budget evenly. If there are too many files for a block each, checksum every n-th.
    every = 1 + len(found) * _BLOCK // _BUDGET
    blocks = _BUDGET // _BLOCK * every // max(1, len(found))
    fresh = (_File(-1, -1, 0 if i % every else blocks, "") for i in range(len(found)))
    return DataManifest(
        *facts, dict(zip(found, map(_describe_file, found.values(), fresh), strict=True))
    )


def _changes(
    before: DataManifest, now: DataManifest, found: Set[str], exempt: list[Path]
) -> list[str]:
    def content(file: _File) -> tuple[int, str]:
        return file.size, file.checksum

    names = {
        "added": found - before.files.keys(),
        "removed": before.files.keys() - found,
        "altered": {k for k, v in now.files.items() if content(v) != content(before.files[k])},
    }
    changes = []
    for how, some in names.items():
        relevant = [name for name in some if not any(map(Path(name).is_relative_to, exempt))]
        if relevant:
            changes.append(f"{_listed(relevant)} {how}")
    if now.samples != before.samples:
        changes.append(f"it trained on {before.samples} samples, and there are now {now.samples}")
    elif now.fingerprint != before.fingerprint and now.description != before.description:
        changes.append(f"it trained on {before.description}, and there are now {now.description}")
    elif now.fingerprint != before.fingerprint and not changes:
        changes.append("its scenes, or their cameras, classes or scalings, are different")
    return changes


def _listed(names: Sequence[str]) -> str:
    first = ", ".join(sorted(names, key=natural_key)[:_NAMED])
    return f"{counted(len(names), 'file')} ({first}{', ...' if len(names) > _NAMED else ''})"


def _root(data: str | None) -> Path | None:
    """The file or folder of `--data`. Built-in data has none, nor has a dataset on the Hub."""
    spec = (data or "").removeprefix("hf:")
    places = (spec, spec.rpartition(":")[0])  # hf:FOLDER:CONFIG
    return next((Path(place) for place in places if os.path.exists(place)), None)


def _exempt(cfg: Options, root: Path | None) -> list[Path]:
    """The paths that may change although they lie under `--data`."""
    places = [Path(place) for place in (cfg.val_data, cfg.init_from) if place]
    return [place.relative_to(root) for place in places if root and root in place.parents]


def _data_files(root: Path, run: Path) -> Iterator[tuple[str, Path]]:
    """Each file under `--data`, with its name in the manifest."""
    files: set[Path] = set()

    def list_entries(folder: Path) -> list[Path]:
        # `os.walk` passes over what it cannot read, which is for the dataset's reader to report.
        _, subfolders, names = next(os.walk(folder), ("", [], []))
        is_run = folder == run or "train.log" in names

        def paths(names: Iterable[str]) -> list[Path]:
            visible = (name for name in sorted(names) if not is_hidden(name))
            return [folder / name for name in visible if not (is_run and is_written_by_runs(name))]

        here = paths(name for name in names if not _NOT_DATA.fullmatch(name))
        files.update(here)
        return here + paths(subfolders)

    for path, entries in walk(root, files.__contains__, once=True, list_entries=list_entries):
        if entries is None:
            yield (path.name if path == root else path.relative_to(root).as_posix()), path


def _describe_file(path: Path, before: _File) -> _File:
    """Checksum the same blocks as `before` did, unless the file's size and time are unchanged."""
    try:
        status = path.stat()
        size, digest = status.st_size, xxhash.xxh3_64()
        if (size, status.st_mtime_ns) == before[:2]:
            return before
        if not (before.blocks and size):
            return _File(size, status.st_mtime_ns, before.blocks, "")
        whole = -(-size // _BLOCK)
        count = min(whole, before.blocks)
        with path.open("rb", buffering=0) as file:
            for block in range(count):
                file.seek((2 * block + 1) * whole // (2 * count) * _BLOCK)
                digest.update(file.read(_BLOCK))
    except OSError:  # the dataset's reader has reported it
        return _File(-1, -1, before.blocks, "")
    return _File(size, status.st_mtime_ns, before.blocks, digest.hexdigest())


def _read(path: Path) -> DataManifest:
    try:
        content = read_json(path)
        content["files"] = {name: _File(*file) for name, file in content["files"].items()}
        return DataManifest(**content)
    except (UserError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} is damaged, so a change in the data would go unnoticed. Delete it to go on."
        ) from error
