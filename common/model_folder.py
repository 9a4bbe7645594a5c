"""Where a model lies: in a model folder, or in one of a run folder's."""

import re
from pathlib import Path
from typing import Protocol

from common.errors import UserError

FORMAT_VERSION = 1
CONFIG = "config.json"
WEIGHTS = "model.safetensors"


class Storable(Protocol):
    """A model that can be stored as a model folder."""

    def save_pretrained(self, path: str | Path) -> None:
        """Write both files."""

    def save_config(self, folder: Path) -> None:
        """Write `config.json` alone."""


def checkpoint_folder(run: Path, step: int) -> Path:
    """Where a run's checkpoint of this step belongs."""
    return run / "checkpoints" / f"step-{step:08d}"


def saved_steps(run: Path) -> list[int]:
    """The steps that a run has checkpoints of, oldest first."""
    names = (re.fullmatch(r"step-(\d{8,})", path.name) for path in run.glob("checkpoints/step-*"))
    return sorted(int(name[1]) for name in names if name)


def find_model_folder(path: Path) -> Path:
    """`path` if it holds a model, else its `final/`, its `best/` or its newest checkpoint."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Name a run folder or a model folder.")
    newest = [checkpoint_folder(path, step) for step in saved_steps(path)[-1:]]
    for folder in [path, path / "final", path / "best", *newest]:
        if (folder / CONFIG).is_file():
            return folder
    raise UserError(
        f"{path} holds no trained model: expected a folder with {CONFIG} and {WEIGHTS}, "
        "or a run folder that has reached its first evaluation or checkpoint."
    )
