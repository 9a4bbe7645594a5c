"""Model folders: `config.json`, `model.safetensors` and a model card."""

import dataclasses
import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar, get_args, get_type_hints

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from common.errors import UserError, reason
from common.file_checks import check_file_type
from common.files import atomic_write, write_text
from common.model_folder import (
    CONFIG,
    FORMAT_VERSION,
    WEIGHTS,
    find_model_folder,
    locate_model,
    read_model_config,
)
from common.safe_load import read_torch_file
from common.sampling import keyed_seed

_DAMAGE = (
    LookupError,
    TypeError,
    ValueError,
    ArithmeticError,
    AttributeError,
    OSError,
    RuntimeError,
    SafetensorError,
)

CARD = "README.md"

# JSON keeps a string on one line, so no name in the config can close the block that holds it.
_TEXT = """\
---
library_name: visionloops
tags:
- visionloops
- {task}
---

# {model}

{summary}

`MODEL` below is this folder, or its name on the Hub.

```python
from {package}.models import {model}

model = {model}.from_pretrained("MODEL")
```

`visionloops predict MODEL --help` lists the ways to apply it to your own files.

## Configuration

```json
{config}
```

## Training

A model folder does not record its data or its scores. Before you share it, add them here from the
run's `config.yaml` and `metrics.jsonl`, with the licence that the data allows.

"""
_MARK = "<!-- {:x}: saving the model again keeps this card, once it has been edited. -->\n"

Importer = TypeVar("Importer", bound=Callable[..., Any])

_MISFITS = (LookupError, ValueError, TypeError, ArithmeticError, RuntimeError)
_USUAL_NAMES = ("state_dict", "model_state_dict", "model")


class Pretrained(nn.Module):
    """A model that is built from one dataclass, `config`, and stored as a model folder."""

    task: ClassVar[str]
    """The module of `inference/` that applies this model."""
    config_class: ClassVar[type]
    config: Any

    @property
    def parameter_count(self) -> int:
        """Frozen ones included."""
        return sum(parameter.numel() for parameter in self.parameters())

    @classmethod
    def from_pretrained(cls, path: str | Path, *, revision: str | None = None) -> Self:
        """Load a model folder, or a run folder's `final/`, `best/` or newest checkpoint.

        A string `OWNER/NAME` that is no path is a model on the Hub, which has revisions.
        """
        folder = locate_model(f"{path}@{revision}" if revision else path)
        stored = read_model_config(folder)
        if stored.get("model") != cls.__name__:
            raise UserError(f"{folder} holds a {stored.get('model')}, not a {cls.__name__}.")
        check_file_type(folder / WEIGHTS)
        try:
            config = _rebuilt(cls.config_class, stored["config"])
            return cls.from_weights(config, load_file(folder / WEIGHTS))
        except _DAMAGE as error:
            raise UserError(f"the model in {folder} is damaged: {reason(error)}.") from error

    @classmethod
    def from_weights(cls, config: Any, weights: dict[str, Tensor]) -> Self:
        """Build the model around a complete state dict, in evaluation mode."""
        with torch.device("meta"):  # no time or random numbers go to weights that are replaced
            model = cls(config)
        shapes = {name: x.shape for name, x in model.state_dict().items()}
        if odd := [k for k, shape in shapes.items() if k in weights and weights[k].shape != shape]:
            raise RuntimeError(f"{odd[0]} does not have the config's shape")  # before any memory
        model.to_empty(device="cpu").load_state_dict(weights)
        return model.eval()

    def save_pretrained(self, path: str | Path) -> None:
        """Write a model folder. A model that is already there is replaced; other files stay."""
        folder = Path(path).expanduser()
        if not folder.exists():
            with atomic_write(folder) as staged:
                staged.mkdir()
                self.save_pretrained(staged)
            return
        _check_room(folder)
        weights = {name: tensor.contiguous() for name, tensor in self.state_dict().items()}
        with atomic_write(folder / WEIGHTS) as staged:
            save_file(weights, staged)
        self.save_config(folder)
        write_card(folder, type(self), self._described())

    def save_config(self, folder: Path) -> None:
        """Write `config.json` alone, which makes a model folder of a folder of weights."""
        write_text(folder / CONFIG, json.dumps(self._described(), indent=2) + "\n")

    def _described(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "task": self.task,
            "model": type(self).__name__,
            "config": dataclasses.asdict(self.config),
        }


def stored_class(path: Path) -> str:
    """The name of the model that a model folder or a run folder holds."""
    return str(read_model_config(find_model_folder(path)).get("model"))


def _check_room(folder: Path) -> None:
    if (folder / "progress.json").exists() or (folder / "metrics.jsonl").exists():
        raise UserError(f"{folder} is a run folder or a checkpoint. Save to a folder of its own.")
    if taken := [name for name in (CONFIG, WEIGHTS) if (folder / name).exists()]:
        try:
            read_model_config(folder)
        except UserError as error:
            raise UserError(
                f"{folder} has a {taken[0]} that is not of a model which this release can "
                "replace. Save to another folder."
            ) from error


def _rebuilt(hint: Any, value: Any) -> Any:
    """From JSON: an object becomes the dataclass that `hint` names, and a list a tuple."""
    if isinstance(value, dict):
        hints = get_type_hints(hint)
        return hint(**{name: _rebuilt(hints[name], item) for name, item in value.items()})
    if isinstance(value, list):
        return tuple(_rebuilt(next(iter(get_args(hint)), Any), item) for item in value)
    return value


def write_card(folder: Path, kind: type, stored: dict[str, Any]) -> None:
    """From the content of `config.json`. A card that someone else wrote or changed stays."""
    path = folder / CARD
    if path.exists():
        text, start, rest = path.read_text("utf-8", "replace").rpartition("<!--")
        if start + rest != _MARK.format(keyed_seed(text)):
            return
    text = _TEXT.format(
        package="visionloops",  # spelt out above, it would be taken for an import of ours
        task=stored["task"],
        model=stored["model"],
        summary=(inspect.getdoc(inspect.getmodule(kind)) or "").partition("\n")[0],
        config=json.dumps(stored["config"], indent=2),
    )
    write_text(path, text + _MARK.format(keyed_seed(text)))


def checkpoint_importer(expected: str) -> Callable[[Importer], Importer]:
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


def rename_keys(
    weights: Mapping[str, Tensor], rules: Sequence[tuple[str, Any]]
) -> dict[str, Tensor]:
    """`weights`, with each (pattern, replacement) of `rules` applied in turn to every name."""
    result = {}
    for name, tensor in weights.items():
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        result[name] = tensor
    return result


def check_state_dict(
    path: Path, weights: Mapping[str, Tensor], model: nn.Module, expected: str
) -> None:
    """Refuse weights that are not, name for name and shape for shape, those of `model`."""
    ours, found = ({k: v.shape for k, v in d.items()} for d in (model.state_dict(), weights))
    if odd := sorted(name for name in ours | found if ours.get(name) != found.get(name)):
        raise UserError(
            f"{path} does not fit {expected}: {len(odd)} tensors are missing, extra or of "
            f"another shape, such as the one that we call {odd[0]}."
        )
