"""`visionloops new`: copies one task out, and harms nothing that is already in the folder."""

import keyword
import os
import re
import site
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from common.errors import UserError, reason
from common.logging import shell_command
from console.destination import Destination, with_folders
from console.prefix import PACKAGES, with_prefix
from console.sources import task_sources
from console.tasks import PREFIX, ROOT, tasks

_SUPPORT_FOLDERS = ("accelerate_configs", "slurm")
# Each document's usual spellings, and the name that ours takes beside one of the user's.
_DOCUMENTS = {
    "LICENSE": ("(un)?licen[cs]es?|copying", "LICENSE-visionloops{number}"),
    "requirements.txt": ("requirements", "requirements-visionloops-{task}{number}.txt"),
    "README.md": ("readme", "README-visionloops-{task}{number}.md"),
}
_README = """\
# {title}

A copy of the `{task}` task of visionloops, which it does not need. Python 3.11 or newer.

```bash
python3 -m venv .venv && source .venv/bin/activate
pip install -r {requirements}  # on Linux, with CUDA; or install torch's CPU build first
accelerate launch train_{task}.py                  # built-in data; ends with a command to predict
accelerate launch train_{task}.py --data my_data/  # the same command again resumes
```

`train_{task}.py` has the options, the loss and the update: start at `train_step`. `--help` lists
flags, and `--preset tiny` runs in seconds. The modules that it imports are in {modules}.
`python predict.py` applies a trained model to your files.
`accelerate_configs/` and `slurm/job.sh` are for several processes.

The pages under `docs/` that the code names are in the visionloops repository.
The copied files are under the MIT licence in `{licence}`.
"""


class _Plan(NamedTuple):
    files: dict[str, str]  # the text of each, by its path
    notes: list[str]  # for the user, once the files are written


def files_of(
    task: str, folder: Path | None = None, *, script: bool = False, package: str | None = None
) -> dict[str, str]:
    """The text of each file that `copy_task` would write, by its path."""
    if folder is None:
        with TemporaryDirectory() as empty:
            Path(empty, ".git").touch()  # so that no .gitignore above it counts
            return files_of(task, Path(empty), script=script, package=package)
    return (_plan_script(task, folder) if script else _plan_copy(task, folder, package)).files


def copy_task(task: str, folder: Path, *, script: bool = False, package: str | None = None) -> int:
    """Write all of a copy's files or none, and say how to use them. Returns their number.

    With `script`, the copy is the training script alone. With `package`, or where one of our names
    would clash with the user's, the modules go into one package.
    """
    folder = folder if folder.name else folder.absolute()  # a message reads badly with `.`
    if os.path.lexists(folder / f"train_{task}.py"):
        raise UserError(
            f"{folder} already has train_{task}.py, and nothing is overwritten. "
            "Choose another folder, or move that file away."
        )
    files, notes = _plan_script(task, folder) if script else _plan_copy(task, folder, package)
    _write(files, folder)
    print("\n".join(notes))
    return len(files)


def _plan_script(task: str, folder: Path) -> _Plan:
    name = f"train_{task}.py"
    source = with_prefix((ROOT / name).read_text(encoding="utf-8"), "visionloops.")
    notes = [f"wrote {folder / name}, which imports from visionloops."]
    if not PREFIX:
        notes.append(f"That package must be installed: pip install {shell_command([ROOT])}")
    notes.append(f"To train: accelerate launch {shell_command([folder / name])}")
    return _Plan({name: source}, notes)


def _plan_copy(task: str, folder: Path, package: str | None) -> _Plan:
    there = Destination(folder)
    files, libraries = task_sources(task)
    clashes, notes = _find_clashes(files, there), []
    if package is not None:
        _check_package_name(package, libraries, there)
    elif clashes:
        names = (f"visionloops_{task}{number}" for number in _numbers())
        package = next(name for name in names if not there.name_clash(name))
        notes.append(
            f"The modules are in the package {package}, because {next(iter(clashes.values()))}. "
            "--package NAME chooses another name."
        )

    licence = _place_document("LICENSE", files, task, there)
    requirements = _place_document("requirements.txt", files, task, there)
    modules = f"`{package}/`" if package else "the folders beside it"
    files["README.md"] = _README.format(
        title=tasks()[task], task=task, requirements=requirements, licence=licence, modules=modules
    )
    if package:
        moved = [top for top in clashes if top not in PACKAGES]
        files = _into_package(files, package, moved)
        notes += [f"Our {top} is {package}/{top}, because {clashes[top]}." for top in moved]
    readme = _place_document("README.md", files, task, there)
    beside = [name for name in (readme, licence, requirements) if name not in _DOCUMENTS]
    if beside:
        notes.append(f"Your documents are kept, and ours are {', '.join(beside)}.")

    files = {name: text for name, text in sorted(files.items()) if not there.has_same(name, text)}
    return _Plan(
        files, [f"wrote {len(files)} files to {folder}. Its {readme} says how to train.", *notes]
    )


def _find_clashes(files: dict[str, str], there: Destination) -> dict[str, str]:
    """Each of our top-level names that cannot be used in the user's folder, with the reason."""
    clashes = {}
    for top in [*PACKAGES, "predict.py", *_SUPPORT_FOLDERS]:
        ours = {name: text for name, text in files.items() if name.partition("/")[0] == top}
        taken = there.file_clash(ours) if top in _SUPPORT_FOLDERS else there.name_clash(top)
        clash = taken or there.ignore_clash(ours)
        if ours and clash:
            clashes[top] = clash
    return clashes


def _check_package_name(name: str, libraries: Collection[str], there: Destination) -> None:
    """Refuse a name that cannot be imported, or that would hide something else."""
    ours = {"visionloops", "predict", *_SUPPORT_FOLDERS, *(f"train_{task}" for task in tasks())}
    fault: str | None
    if not name.isidentifier():
        fault = "it is not a Python identifier, such as my_project"
    elif keyword.iskeyword(name) or name.startswith("__"):
        fault = "Python reserves that name"
    elif name in sys.stdlib_module_names:
        fault = "it would hide a module of the standard library"
    elif name in ours or name in _DOCUMENTS:
        fault = "visionloops uses that name itself"
    elif name in libraries or PathFinder.find_spec(name, site.getsitepackages()):
        fault = "it would hide the library of that name"  # which may be one that torch imports
    else:
        fault = there.name_clash(name) or there.ignore_clash([f"{name}/"])
    if fault:
        raise UserError(f"--package {name} cannot be used: {fault}. Choose another name.")


def _numbers() -> Iterator[str]:
    """Suffixes that make a name unique: none at first, then _2, _3 and so on."""
    return (f"_{number}" if number > 1 else "" for number in count(1))


def _place_document(name: str, files: dict[str, str], task: str, there: Destination) -> str:
    """Rename a document in `files` if the user has one of its kind. Returns its name."""
    spellings, template = _DOCUMENTS[name]
    theirs = (re.fullmatch(rf"({spellings})([._-].*)?", entry.lower()) for entry in there.names)
    if there.has_same(name, files[name]) or not any(theirs):
        return name
    text = files.pop(name)
    names = (template.format(task=task, number=number) for number in _numbers())
    name = next(name for name in names if there.has_same(name, text) or not there.name_clash(name))
    files[name] = text
    return name


def _into_package(files: dict[str, str], package: str, moved: Collection[str]) -> dict[str, str]:
    """Put our packages and the `moved` support files under `package`, and update their mentions."""
    mentions = {
        "predict.py": ("python predict.py", f"python -m {package}.predict"),
        "accelerate_configs": ("accelerate_configs/", f"{package}/accelerate_configs/"),
        "slurm": ("slurm/job.sh", f"{package}/slurm/job.sh"),
    }
    inside = {"__init__.py": '"""The modules that were copied from visionloops."""\n'}
    outside: dict[str, str] = {}
    for name, text in files.items():
        for top in moved:
            text = text.replace(*mentions[top])
        place = inside if name.partition("/")[0] in {*PACKAGES, *moved} else outside
        place[name] = with_prefix(text, f"{package}.")
    tracked = [name for name in with_folders([*inside, ".gitignore"]) if not name.endswith(".py")]
    inside[".gitignore"] = (
        "# This is source code, even if a .gitignore above has a pattern such as data/.\n!*.py\n"
        + "".join(f"!/{name}\n" for name in tracked)
    )
    return outside | {f"{package}/{name}": text for name, text in inside.items()}


def _write(files: dict[str, str], folder: Path) -> None:
    """Write all of the files or none, and overwrite nothing."""
    made: list[Path] = []
    try:
        for name, text in files.items():
            path = folder / name
            for parent in (p for p in reversed(path.parents) if not p.is_dir()):
                parent.mkdir()
                made.append(parent)
            with path.open("x", encoding="utf-8", newline="\n") as file:
                made.append(path)
                file.write(text)
    except BaseException as error:
        for ours in reversed(made):
            with suppress(OSError):
                ours.rmdir() if ours.is_dir() else ours.unlink()
        if isinstance(error, OSError):
            raise UserError(f"cannot write {error.filename or path}: {reason(error)}.") from error
        raise
