"""What the importers of the originals' checkpoints share."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor, nn

from common.errors import UserError, reason
from common.loading import read_torch_file

Importer = TypeVar("Importer", bound=Callable[..., Any])

_MISFITS = (LookupError, ValueError, TypeError, ArithmeticError, RuntimeError)
_USUAL_NAMES = ("state_dict", "model_state_dict", "model")


def importer(expected: str) -> Callable[[Importer], Importer]:
    """For a function of a checkpoint's path: tensors that it cannot work with get a message."""

    def guard(function: Any) -> Any:
        @wraps(function)
        def guarded(path: str | Path, *args: Any, **options: Any) -> Any:
            try:
                return function(path, *args, **options)
            except (UserError, *_MISFITS) as error:
                folder = Path(path).expanduser().parent
                if isinstance(error, UserError) and str(folder) in str(error):
                    raise  # one that names no file is a config's, made from the tensors' shapes
                raise UserError(
                    f"{path} is not a checkpoint of {expected}: it fails at {reason(error)}."
                ) from error

        return guarded

    return guard


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """The tensors of a `torch.save` file, bare or under a usual name, without DDP's prefix."""
    if path.suffix == ".safetensors":
        raise UserError(f"{path} is only part of a model. Name its folder, {path.parent}.")
    stored = read_torch_file(path)
    if isinstance(stored, dict):
        stored = next((stored[name] for name in _USUAL_NAMES if name in stored), stored)
    if not (isinstance(stored, dict) and all(isinstance(v, Tensor) for v in stored.values())):
        raise UserError(f"{path} is not a state dict: it should hold named tensors only.")
    return {str(name).removeprefix("module."): tensor for name, tensor in stored.items()}


def renamed(weights: Mapping[str, Tensor], rules: Sequence[tuple[str, Any]]) -> dict[str, Tensor]:
    """`weights`, with each (pattern, replacement) of `rules` applied in turn to every name."""
    result = {}
    for name, tensor in weights.items():
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        result[name] = tensor
    return result


def check_fit(path: Path, weights: Mapping[str, Tensor], model: nn.Module, expected: str) -> None:
    """Refuse weights that are not, name for name and shape for shape, those of `model`."""
    ours, found = ({k: v.shape for k, v in d.items()} for d in (model.state_dict(), weights))
    if odd := sorted(name for name in ours | found if ours.get(name) != found.get(name)):
        raise UserError(
            f"{path} does not fit {expected}: {len(odd)} tensors are missing, extra or of "
            f"another shape, such as the one that we call {odd[0]}."
        )
