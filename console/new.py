"""`visionloops new`: copies one task out, as a project that does not need visionloops."""

import ast
import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from importlib.util import resolve_name
from pathlib import Path, PurePosixPath

from common.errors import UserError, reason
from console.tasks import ROOT, tasks

_PREFIXED = re.compile(r"^(\s*from )visionloops\.", re.MULTILINE)
# A copy has no old names to keep working. If the import stands alone, its blank line goes too.
_OLD_NAMES = re.compile(
    r"\nfrom common import _compat .*\n(?!from)|from common import _compat .*\n"
)
# A package that loads its modules lazily has a table of them, and imports for type checkers.
_LAZY_ENTRY = re.compile(r'^    "(\w+)": "(\.[.\w]+)",\n', re.MULTILINE)
_IMPORTED_AS = {
    "opencv-python-headless": "cv2",
    "pillow": "PIL",
    "PyYAML": "yaml",
    "scikit-learn": "sklearn",
}
_README = """\
# {title}

A copy of the `{task}` task of visionloops, which it does not need. Python 3.11 or newer.

```bash
python3 -m venv .venv && source .venv/bin/activate
pip install -r requirements.txt  # on Linux, with CUDA; or install torch's CPU build first
accelerate launch train_{task}.py                  # built-in data; ends with a predict.py command
accelerate launch train_{task}.py --data my_data/  # the same command again resumes
```

`train_{task}.py` has the options, the loss and the update: start at `train_step`. `--help` lists
flags, and `--preset tiny` runs in seconds. `predict.py` applies a trained model to your files.
`accelerate_configs/` and `slurm/job.sh` are for several processes.

The pages under `docs/` that the code names are in the visionloops repository. MIT licence.
"""


def files_of(task: str) -> dict[str, str]:
    """The text of each file of the copy, by its path."""
    files, libraries = _modules(f"train_{task}.py", "predict.py", f"inference/{task}.py")
    files = {name: _without_absent_exports(name, text, files) for name, text in files.items()}
    configs = (path.relative_to(ROOT).as_posix() for path in ROOT.glob("accelerate_configs/*.yaml"))
    for name in [*configs, "slurm/job.sh", "LICENSE"]:  # their examples name a script
        files[name] = _text(name).replace("train_vae.py", f"train_{task}.py")
    files["requirements.txt"] = _requirements(libraries)
    files["README.md"] = _README.format(title=tasks()[task], task=task)
    return dict(sorted(files.items()))


def copy_task(task: str, folder: Path) -> int:
    """Write all of a copy's files or none, beside whatever else is there. Returns their number."""
    files = files_of(task)
    taken = [name for name in files if os.path.lexists(folder / name)]
    if taken:
        more = f" and {len(taken) - 3} more" if len(taken) > 3 else ""
        raise UserError(
            f"{folder} already has {', '.join(taken[:3])}{more}, and nothing is overwritten. "
            "Choose another folder, or move those away."
        )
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
    return len(files)


def _text(name: str) -> str:
    return (ROOT / name).read_text(encoding="utf-8")


def _source(name: str) -> str:
    """A module's text as it stands in a copy."""
    return _OLD_NAMES.sub("", _PREFIXED.sub(r"\1", _text(name)))


def _modules(*starts: str) -> tuple[dict[str, str], set[str]]:
    """These files and every module of ours that they import, and the libraries that they import."""
    files: dict[str, str] = {}
    libraries, waiting = set(), list(starts)
    while waiting:
        name = waiting.pop()
        if name in files:
            continue
        files[name] = _source(name)
        if _lazy_exports(name):
            continue  # its modules are copied only for those who import their names
        for module, names in _imports(files[name]):
            package = module.partition(".")[0]
            if not (ROOT / package / "__init__.py").is_file():
                libraries.add(package)
                continue
            lazy = _lazy_exports(_file_of(module))
            needed = [_file_of(module), *(lazy[name] for name in names if name in lazy)]
            waiting += needed
            waiting += [f"{up}/__init__.py" for x in needed for up in PurePosixPath(x).parents[:-1]]
    return files, libraries


def _imports(source: str) -> Iterator[tuple[str, list[str]]]:
    """Each module that is imported anywhere in `source`, with the names taken from it."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from ((alias.name, []) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module, [alias.name for alias in node.names]


def _file_of(module: str) -> str:
    path = module.replace(".", "/")
    return f"{path}/__init__.py" if (ROOT / path).is_dir() else f"{path}.py"


def _lazy_exports(name: str) -> dict[str, str]:
    """The file behind each name that the package with this `__init__.py` loads on first use."""
    if not name.endswith("/__init__.py"):
        return {}
    package = name.removesuffix("/__init__.py").replace("/", ".")
    entries = _LAZY_ENTRY.findall(_text(name))
    return {export: _file_of(resolve_name(module, package)) for export, module in entries}


def _without_absent_exports(name: str, text: str, present: Collection[str]) -> str:
    """Drop a lazy package's lines for the modules that are not in the copy."""
    for export, file in _lazy_exports(name).items():
        if file not in present:
            text = re.sub(rf'(?m)^    ("{export}": .*|from \S+ import {export} as .*)\n', "", text)
    return text


def _requirements(libraries: Collection[str]) -> str:
    lines = ["# The versions that this code was tested with."]
    for line in _text("requirements.txt").splitlines():
        name = line.partition("==")[0]
        if _IMPORTED_AS.get(name, name.replace("-", "_")) in libraries:
            lines.append(line)
    return "\n".join(
        [*lines, *["# --features also needs transformers"] * ("transformers" in libraries), ""]
    )
