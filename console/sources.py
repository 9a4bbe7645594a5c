"""Finds the files that one task needs, by following its imports."""

import ast
import re
from collections.abc import Collection, Iterator
from importlib.util import resolve_name
from pathlib import PurePosixPath

from console.prefix import with_prefix
from console.tasks import ROOT

# A copy has no old names to keep working. If the import stands alone, its blank line goes too.
_OLD_NAMES = re.compile(
    r"\nfrom common import _compat .*\n(?!from)|from common import _compat .*\n"
)
# A package that loads its modules lazily has a table of them, and imports for type checkers.
_LAZY_ENTRY = re.compile(r'^    "(\w+)": "(\.[.\w]+)",\n', re.MULTILINE)
_LPIPS_HEADS = ("evaluation/lpips_heads.json", "evaluation/lpips_heads.license")
_IMPORTED_AS = {
    "opencv-python-headless": "cv2",
    "pillow": "PIL",
    "PyYAML": "yaml",
    "scikit-learn": "sklearn",
}


def task_sources(task: str) -> tuple[dict[str, str], set[str]]:
    """The text of each file that a task needs, by its path, and the libraries that they import."""
    files, libraries = _modules(f"train_{task}.py", "predict.py", f"inference/{task}.py")
    files = {name: _without_absent_exports(name, text, files) for name, text in files.items()}
    if "evaluation/lpips.py" in files:
        files |= {name: _text(name) for name in _LPIPS_HEADS}
    configs = (path.relative_to(ROOT).as_posix() for path in ROOT.glob("accelerate_configs/*.yaml"))
    for name in [*configs, "slurm/job.sh", "LICENSE"]:  # their examples name a script
        files[name] = _text(name).replace("train_vae.py", f"train_{task}.py")
    files["requirements.txt"] = _requirements(libraries)
    return files, libraries


def _text(name: str) -> str:
    return (ROOT / name).read_text(encoding="utf-8")


def _source(name: str) -> str:
    """A module's text as it stands in a flat copy."""
    return _OLD_NAMES.sub("", with_prefix(_text(name), ""))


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
