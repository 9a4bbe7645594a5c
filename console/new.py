"""Copies one task out, as a project that needs nothing of ours to be installed."""

import ast
import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from common.errors import UserError, reason
from console.tasks import ROOT, tasks

_PREFIXED = re.compile(r"^(\s*from )visionloops\.", re.MULTILINE)
_LAZY_MODEL = re.compile(r'^    "\w+": "(\w+)",\n', re.MULTILINE)  # a line of models/__init__.py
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
    files["models/__init__.py"] = _LAZY_MODEL.sub(
        lambda line: line[0] * (f"models/{line[1]}.py" in files), files["models/__init__.py"]
    )
    configs = (path.relative_to(ROOT).as_posix() for path in ROOT.glob("accelerate_configs/*.yaml"))
    for name in [*configs, "slurm/job.sh", "LICENSE"]:  # their examples name a script
        files[name] = _text(name).replace("train_vae.py", f"train_{task}.py")
    files["requirements.txt"] = _requirements(libraries)
    files["README.md"] = _README.format(title=tasks()[task], task=task)
    return dict(sorted(files.items()))


def copy_task(task: str, folder: Path) -> int:
    """Write all of the files or none, beside whatever else is there. Returns their number."""
    files = files_of(task)
    if taken := [name for name in files if os.path.lexists(folder / name)]:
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


def _modules(*starts: str) -> tuple[dict[str, str], set[str]]:
    """These files and all of ours that they import, anywhere in them; and the other imports."""
    files: dict[str, str] = {}
    libraries, waiting = set(), list(starts)
    while waiting:
        if (name := waiting.pop()) in files:
            continue
        files[name] = _PREFIXED.sub(r"\1", _text(name))
        for module in _imports(files[name]):
            package, path = module.partition(".")[0], f"{module.replace('.', '/')}.py"
            if (ROOT / package / "__init__.py").is_file():
                waiting += [f"{package}/__init__.py", *[path] * (module != package)]
            else:
                libraries.add(package)
    return files, libraries


def _imports(source: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module


def _requirements(libraries: Collection[str]) -> str:
    lines = ["# The versions that this code was tested with."]
    for line in _text("requirements.txt").splitlines():
        name = line.partition("==")[0]
        if _IMPORTED_AS.get(name, name.replace("-", "_")) in libraries:
            lines.append(line)
    return "\n".join(
        [*lines, *["# --features also needs transformers"] * ("transformers" in libraries), ""]
    )
