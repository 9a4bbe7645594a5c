"""Clean virtual environments that need no network: each has links to the packages it asks for."""

import os
import subprocess
import sys
import venv
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement


def needed(requirements, found=None):
    """The installed distributions that these requirements lead to."""
    found = {} if found is None else found
    for requirement in requirements:
        package = distribution(requirement.name)
        assert requirement.specifier.contains(package.version, prereleases=True), requirement
        if (key := (package.name, *sorted(requirement.extras))) not in found:
            found[key] = package
            further = map(Requirement, package.requires or [])
            extras = [{"extra": extra} for extra in ["", *requirement.extras]]
            wanted = [r for r in further if not r.marker or any(map(r.marker.evaluate, extras))]
            needed(wanted, found)
    return found.values()


class Environment:
    def __init__(self, folder, requirements):
        venv.create(folder, symlinks=True)
        self.bin = folder / "bin"
        (self.site,) = folder.glob("lib/python*/site-packages")
        lines = (line for line in requirements if line and not line.startswith("#"))
        for package in needed(map(Requirement, lines)):
            for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                if not (self.site / top).exists():
                    (self.site / top).symlink_to(package.locate_file(top))

    def run(self, *words, cwd, status=0, **settings):
        """With this environment active. Returns all that was printed."""
        inherited = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
        path = os.pathsep.join([str(self.bin), os.defpath])
        result = subprocess.run(
            [*map(str, words)],
            cwd=cwd,
            env=inherited | {"PATH": path, **settings},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=600,
        )
        assert result.returncode == status, result.stdout
        return result.stdout

    def install(self, *what):
        """pip also checks that the packages here satisfy the ranges."""
        python = Path(self.bin, "python")
        pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet"]
        subprocess.run([*pip, "--no-index", "--no-build-isolation", *what], check=True)
