"""Applies trained models to a user's files, with a module for each task.

This file has what every task does first: check its paths, and choose a device.
"""

from collections.abc import Collection, Sequence
from pathlib import Path

import torch

from common import _compat  # noqa: F401 (old names)
from common.errors import UserError
from common.files import require_unused
from common.logging import PREDICT


def best_device() -> torch.device:
    """Return the machine's accelerator if it has one, and otherwise the CPU."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def check_paths(
    inputs: Sequence[Path], out: Path, suffixes: Collection[str], overwrite: bool
) -> None:
    """Raise a `UserError` if an input is missing or `out` cannot be used.

    `out` must end in one of `suffixes`, or have no suffix to name a folder. An existing file is
    accepted only with `overwrite`, and never if it is also an input.
    """
    if not inputs:
        raise UserError(f"name an input after the model: {PREDICT} MODEL INPUT --out PATH")
    for path in inputs:
        if not path.exists():
            raise UserError(f"{path} does not exist.")
        if out.exists() and out.samefile(path):
            raise UserError(f"--out {out} is also an input. Choose another name.")
    if out.suffix and out.suffix.lower() not in suffixes:
        raise UserError(
            f"--out {out} should end in {', '.join(suffixes)}, or have no suffix for a folder."
        )
    if not (out.suffix and out.is_file()):
        require_unused(out, "--out")
    elif not overwrite:
        raise UserError(f"--out {out} already exists. Choose another name, or add --overwrite.")
