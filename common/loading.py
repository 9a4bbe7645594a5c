"""Reading stored files without running anything that they hold."""

import json
import pickle
from pathlib import Path
from typing import Any

import torch

from common.errors import UserError, reason


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {reason(error)}.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold a JSON object, but holds a {type(content).__name__}.")
    return content


def read_torch_file(path: Path) -> Any:
    """The tensors and plain values in a `torch.save` file, on the CPU."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is not a PyTorch file of tensors and plain values. "
            "Other pickles are not opened, since they can run code."
        ) from error
    except Exception as error:  # a damaged file can fail in any part of the unpickler
        raise UserError(f"cannot read {path} as a PyTorch file: {reason(error)}.") from error


def check_format(path: Path, found: object, newest: int) -> None:
    """Refuse a file whose format version this release does not know."""
    if not isinstance(found, int) or not 1 <= found <= newest:
        raise UserError(
            f"{path} has format version {found}, and this release of visionloops reads "
            f"up to version {newest}. Upgrade to open it."
        )
