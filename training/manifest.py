"""What a run was trained with, so that a resume can say what has changed: its data and its code.

`data.json` identifies a file by its name, its size and a checksum, so a copy of the data is the
same data. The checksums read 512 MiB at most. Of larger data, they read evenly spaced blocks.

`code/step-N/` has the script that trained from step N on, its git commit, and checksums of the
user's other modules.
"""

import inspect
import json
import linecache
import os
import re
import subprocess
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import xxhash

from common.errors import UserError
from common.file_checks import is_hidden
from common.files import atomic_write, natural_key, remove_path, walk, write_text
from common.logging import counted, log
from common.safe_load import read_json
from common.sampling import SeededDataset
from training.options import Options
from training.run_folder import CODE_FOLDER, MANIFEST_FILE, display_path, is_written_by_runs

_BUDGET = 2**29  # bytes that all checksums together may read
_BLOCK = 2**16
_CODE_FILE = "code.json"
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
    copies = _root(getattr(cfg, "lr_data", None))  # super-resolution's LR videos
    if root and copies and copies.is_absolute() and not copies.is_relative_to(root):
        found |= {f"--lr-data/{name}": path for name, path in _data_files(copies, run)}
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
    named = cfg.val_data, getattr(cfg, "val_lr_data", None), cfg.init_from
    places = [Path(place) for place in named if place]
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
        files = content["files"].items()
        content["files"] = {k: _File(*v) for k, v in files if not any(map(is_hidden, k.split("/")))}
        return DataManifest(**content)
    except (UserError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} is damaged, so a change in the data would go unnoticed. Delete it to go on."
        ) from error


class CodeSnapshot:
    """The running script's text, and checksums of the modules that are not installed libraries.

    Files are read as soon as they are seen, so that a later edit is not taken for the running code.
    """

    def __init__(self, script: str) -> None:
        self._script = Path(script)
        # A notebook's cell has no file, but is in the line cache.
        self._text = _read_code(self._script) or "".join(linecache.getlines(script)).encode()
        self._name = self._script.name if self._script.is_file() else "cell.py"
        self._modules: dict[str, str] = {}
        self._folder: Path | None = None
        self._add_imported_modules()

    def changes(self, run: Path, step: float) -> list[str]:
        """The files that differ from those that trained `run` up to `step`, if that is known."""
        folder = _code_before(run, step)
        if folder is None or not self._text:
            return []
        try:
            stored = read_json(folder / _CODE_FILE)
            script, modules = _read_code(folder / stored["script"]), dict(stored["modules"])
        except (UserError, KeyError, TypeError, ValueError):
            log.warning(f"{folder} is damaged, so a change in the code would go unnoticed")
            return []
        changed = [self._name] if script and script != self._text else []
        return changed + [
            name for name, was in modules.items() if self._now(name) not in (was, None)
        ]

    def begin(self, run: Path, step: int) -> None:
        """Record that this code trains `run` from `step` on."""
        for later in (folder for start, folder in _code_folders(run) if start >= step):
            remove_path(later)  # no checkpoint has anything of its training
        self._folder = _code_before(run, step)
        if self._text and (self._folder is None or self.changes(run, step)):
            self._folder = run / CODE_FOLDER / f"step-{step:08d}"
            content: dict[str, Any] = {
                "script": self._name,
                "git_commit": self._git_commit(),
                "modules": {},
            }
            with atomic_write(self._folder) as staged:
                write_text(staged / _CODE_FILE, json.dumps(content))
                (staged / self._name).write_bytes(self._text)
        self.update()

    def update(self) -> None:
        """Add to the record any modules that have been imported since it was written."""
        self._add_imported_modules()
        if self._folder:
            with suppress(UserError, KeyError, TypeError):  # a damaged record has been reported
                stored = read_json(self._folder / _CODE_FILE)
                if self._modules.keys() - stored["modules"]:
                    stored["modules"] = self._modules | stored["modules"]
                    write_text(self._folder / _CODE_FILE, json.dumps(stored, indent=1) + "\n")

    def _add_imported_modules(self) -> None:
        installed = [entry for entry in sys.path if entry and any(Path(entry).glob("*.dist-info"))]
        installed = [entry for entry in installed if Path(entry) != self._script.parent]
        libraries = tuple(os.path.join(x, "") for x in [*installed, sysconfig.get_path("stdlib")])
        for name, module in list(sys.modules.items()):
            file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
            if not isinstance(file, str) or not file.endswith(".py") or file.startswith(libraries):
                continue
            # Known by its import path, so that the project can move.
            key = name.replace(".", "/") + (
                "/__init__.py" if file.endswith("__init__.py") else ".py"
            )
            key = Path(file).name if name in ("__main__", "__mp_main__") else key
            if key not in self._modules and Path(file) != self._script and os.path.isfile(file):
                self._modules[key] = xxhash.xxh3_64_hexdigest(_read_code(Path(file)))

    def _now(self, name: str) -> str | None:
        """A module's checksum. It may be one that is only imported later in the run."""
        files = (Path(entry, name) for entry in sys.path)
        on_disk = (xxhash.xxh3_64_hexdigest(_read_code(x)) for x in files if os.path.isfile(x))
        return self._modules.get(name) or next(on_disk, None)

    def _git_commit(self) -> str | None:
        command = ["git", "-C", str(self._script.parent), "rev-parse", "HEAD"]
        with suppress(OSError, subprocess.SubprocessError):
            return subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True).strip()
        return None


def calling_script() -> str:
    """The file of the innermost function on the stack that is not one of this package's."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next(file for file in files if Path(file).parent != Path(__file__).parent)


def describe_code_changes(run: Path, changed: Sequence[str]) -> str:
    """A sentence that names the files which `CodeSnapshot.changes` found."""
    return f"the code has changed since {display_path(run)} was trained: {', '.join(changed)}."


def _read_code(file: Path) -> bytes:
    try:
        return file.read_bytes().replace(b"\r\n", b"\n")
    except OSError:
        return b""


def _code_folders(run: Path) -> list[tuple[int, Path]]:
    folders = run.glob(f"{CODE_FOLDER}/step-{'[0-9]' * 8}*/{_CODE_FILE}")
    return sorted(
        (int(x.parent.name[5:]), x.parent) for x in folders if x.parent.name[5:].isdigit()
    )


def _code_before(run: Path, step: float) -> Path | None:
    """The record of the code that trained `step`."""
    return next((folder for start, folder in reversed(_code_folders(run)) if start < step), None)
