"""Moves our packages under one name, by prefixing the imports in their source.

The build and an editable install load this file as it is, so it imports nothing of ours.
"""

import re
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType

PACKAGES = ("common", "console", "data", "evaluation", "inference", "models", "training")
_OUR_IMPORT = re.compile(
    rf"^(\s*from )(?:visionloops\.)?((?:{'|'.join(PACKAGES)})(?:\.\w+)* import )", re.MULTILINE
)


def with_prefix(source: str, prefix: str) -> str:
    """A module of a clone or of the wheel, with `prefix` before our packages in its imports."""
    return _OUR_IMPORT.sub(rf"\g<1>{prefix}\2", source)


class EditableImporter(SourceFileLoader):
    """Imports a clone's files as `visionloops.*`, and adds the prefix as it does so."""

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith("visionloops.") else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = cls(name, spec.loader.path)
        return spec

    def get_code(self, fullname: str) -> CodeType:
        # __pycache__ is neither read nor written: its bytecode has the clone's own imports.
        source = with_prefix(self.get_source(fullname) or "", "visionloops.")
        return compile(source, self.path, "exec", dont_inherit=True)
