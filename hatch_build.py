"""Builds the wheel: the flat repository becomes one `visionloops` package.

A wheel must not claim names such as `models` or `data`, so our imports get a prefix.
"""

import re
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGES = ("common", "console", "data", "evaluation", "inference", "models", "training")
CARRIED = ("accelerate_configs", "slurm", "requirements.txt", "LICENSE")
_OUR_IMPORT = re.compile(rf"^(\s*from )((?:{'|'.join(PACKAGES)})(?:\.\w+)* import )", re.MULTILINE)


class PrefixImports(BuildHookInterface):
    """Copies the source under `visionloops/`, with its imports rewritten."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Make the copy, and hand it to the wheel."""
        if version == "editable":
            raise RuntimeError("an editable install cannot work: run the scripts in the clone.")
        root = Path(self.root)
        self._staging = TemporaryDirectory()
        package = Path(self._staging.name)
        modules = [file for name in PACKAGES for file in (root / name).rglob("*.py")]
        for file in [*root.glob("train_*.py"), root / "predict.py", *modules]:
            copy = package / file.relative_to(root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            source = _OUR_IMPORT.sub(r"\1visionloops.\2", file.read_text(encoding="utf-8"))
            copy.write_text(source, encoding="utf-8")
        for name in CARRIED:  # for `visionloops new`
            (shutil.copytree if (root / name).is_dir() else shutil.copy)(
                root / name, package / name
            )
        (package / "__main__.py").write_text("from visionloops.console.main import run\n\nrun()\n")
        (package / "py.typed").touch()
        (package / "__init__.py").write_text(f'__version__ = "{self.metadata.version}"\n')
        build_data["force_include"][str(package)] = "visionloops"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        """Remove the copy."""
        self._staging.cleanup()
