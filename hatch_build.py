"""Builds the wheel: the flat repository becomes one `visionloops` package.

A wheel must not claim names such as `models` or `data`, so our imports get a prefix. For the same
reason an editable install does not put the clone on `sys.path`.
"""

import runpy
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

CARRIED = ("accelerate_configs", "slurm", "requirements.txt", "LICENSE")
_EDITABLE = """
import sys

__path__.insert(0, {clone!r})

from visionloops.console.prefix import EditableImporter

sys.meta_path.insert(0, EditableImporter)
"""


class PrefixImports(BuildHookInterface):
    """Makes the `visionloops` package: a copy of the source, or if editable a pointer to it."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Write the package into a temporary folder, and hand it to the wheel."""
        self._staging = TemporaryDirectory()
        package = Path(self._staging.name)
        init = f'__version__ = "{self.metadata.version}"\n'
        if version == "editable":
            init += _EDITABLE.format(clone=self.root)
        else:
            _copy_source(Path(self.root), package)
        (package / "__init__.py").write_text(init, encoding="utf-8")
        (package / "__main__.py").write_text("from visionloops.console.main import run\n\nrun()\n")
        build_data["force_include"][str(package)] = "visionloops"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        """Remove the temporary folder."""
        self._staging.cleanup()


def _copy_source(root: Path, package: Path) -> None:
    prefix = runpy.run_path(str(root / "console/prefix.py"))  # the clone is not on sys.path
    modules = [file for name in prefix["PACKAGES"] for file in (root / name).rglob("*.py")]
    for file in [*root.glob("train_*.py"), root / "predict.py", *modules]:
        copy = package / file.relative_to(root)
        copy.parent.mkdir(parents=True, exist_ok=True)
        source = prefix["with_prefix"](file.read_text(encoding="utf-8"), "visionloops.")
        copy.write_text(source, encoding="utf-8")
    for file in root.glob("evaluation/lpips_heads.*"):
        shutil.copy(file, package / "evaluation")
    for name in CARRIED:  # for `visionloops new`
        (shutil.copytree if (root / name).is_dir() else shutil.copy)(root / name, package / name)
    (package / "py.typed").touch()
