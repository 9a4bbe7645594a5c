"""Saving and loading model folders, and helpers that import the originals' checkpoints.

A model folder holds `config.json`, `model.safetensors` and a model card.
"""

import dataclasses
import inspect
import json
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar, get_args, get_type_hints

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from common.errors import UserError, reason
from common.files import atomic_write, write_text
from common.flags import check_bounds, describe_type, has_type, reading_options
from common.model_folder import (
    CONFIG,
    FORMAT_VERSION,
    TASKS,
    WEIGHTS,
    check_checksums,
    check_still_finite,
    find_model_folder,
    finite_tensors,
    locate_model,
    read_model_config,
    weights_metadata,
)
from common.safe_load import read_torch_file
from common.sampling import keyed_seed

CARD = "README.md"
"""File name of the model card."""

# JSON escapes newlines, so no string in the config can close the code block around it.
_CARD_TEMPLATE = """\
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
# The card's last line holds a hash of the rest, which shows whether anyone has edited it.
_CARD_FOOTER = "<!-- {:x}: saving the model again keeps this card, once it has been edited. -->\n"

# What loading a corrupt model folder can raise.
_LOAD_ERRORS = (
    LookupError,
    TypeError,
    ValueError,
    ArithmeticError,
    AttributeError,
    OSError,
    RuntimeError,
    SafetensorError,
)
# What an importer can raise on a checkpoint of some other model.
_IMPORT_ERRORS = (LookupError, ValueError, TypeError, ArithmeticError, RuntimeError)
# Keys under which training scripts commonly store the state dict.
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model")

_OUR_MODULES = tuple(
    __name__.removesuffix("models.pretrained") + name
    for name in ("common.land", *(f"models.{task}." for task in TASKS))
)

Importer = TypeVar("Importer", bound=Callable[..., Any])


class Pretrained(nn.Module):
    """Base class for models that are built from a `config` dataclass and saved as a folder."""

    task: ClassVar[str]
    """Name of the task, and of the module in `inference/` that applies this model."""
    config_class: ClassVar[type]
    config: Any

    @property
    def parameter_count(self) -> int:
        """Number of parameters, including frozen ones."""
        return sum(parameter.numel() for parameter in self.parameters())

    @classmethod
    def from_pretrained(cls, path: str | Path, *, revision: str | None = None) -> Self:
        """Load a model folder, or a run folder's `final/`, `best/` or newest checkpoint.

        A string `OWNER/NAME` that is not a local path names a model on the Hugging Face Hub, and
        `revision` selects its branch, tag or commit.
        """
        folder = locate_model(f"{path}@{revision}" if revision else path)
        stored = read_model_config(folder)
        if stored.get("model") != cls.__name__:
            raise UserError(f"{folder} holds a {stored.get('model')}, not a {cls.__name__}.")
        try:
            check_checksums(folder / WEIGHTS)
            config = _read_config(cls.config_class, stored, folder / CONFIG)
            return cls.from_weights(config, load_file(folder / WEIGHTS))
        except _LOAD_ERRORS as error:
            raise UserError(f"the model in {folder} is damaged: {reason(error)}.") from error

    @classmethod
    def from_weights(cls, config: Any, weights: dict[str, Tensor]) -> Self:
        """Build the model from a config and a state dict, in evaluation mode.

        Tied weights need only one of their names. The global random generators are left as found.
        """
        with _generators_restored():
            _check_sizes(cls, config, weights)
            with torch.device("cpu"):
                model = cls(config)
        finite = finite_tensors(model)
        missing, unexpected = model.load_state_dict(weights, strict=False)
        check_still_finite(model, finite)
        state = model.state_dict()
        whole = [x for name, x in state.items() if name in weights and x.nbytes == _held_bytes([x])]
        loaded = {x.untyped_storage() for x in whole}
        missing = [name for name in missing if state[name].untyped_storage() not in loaded]
        if missing or unexpected:
            problem = "is missing" if missing else "is not part of the model"
            raise RuntimeError(f"{(missing or unexpected)[0]} {problem}")
        return model.eval()

    def save_pretrained(self, path: str | Path) -> None:
        """Write a model folder, replacing any model already there and keeping other files."""
        folder = Path(path).expanduser()
        if not folder.exists():  # a new folder appears complete or not at all
            with atomic_write(folder) as staged:
                staged.mkdir()
                self.save_pretrained(staged)
            return
        _check_safe_to_overwrite(folder)
        weights, seen = {}, set()
        for name, tensor in self.state_dict().items():
            tied = tensor.untyped_storage() in seen  # safetensors refuses shared memory
            weights[name] = (tensor.clone() if tied else tensor).contiguous()
            seen.add(tensor.untyped_storage())
        with atomic_write(folder / WEIGHTS) as staged:
            save_file(weights, staged, weights_metadata(weights))
        self.save_config(folder)
        write_card(folder, type(self), self._config_json())

    def save_config(self, folder: Path) -> None:
        """Write only `config.json`, which turns a folder of weights into a model folder."""
        write_text(folder / CONFIG, json.dumps(self._config_json(), indent=2) + "\n")

    def _config_json(self) -> dict[str, Any]:
        bits = reading_options().bits  # prediction must scale files as training did
        return {
            "format_version": FORMAT_VERSION,
            "task": self.task,
            "model": type(self).__name__,
            "config": dataclasses.asdict(self.config),
            **({"bits": bits} if bits else {}),
        }


@contextmanager
def _generators_restored() -> Iterator[None]:
    """Undo what the block draws from the global generators of torch, NumPy and Python."""
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])


def _check_sizes(kind: type[nn.Module], config: Any, weights: Mapping[str, Tensor]) -> None:
    """Compare a model with its weights before it is allocated: a config can ask for any amount."""
    try:
        with torch.device("meta"):
            model = kind(config)
    except (RuntimeError, TypeError) as error:
        if re.search(r"\bmeta\b", str(error), re.IGNORECASE):
            return  # a constructor that reads a tensor's values cannot be tried without memory
        raise
    for name, expected in model.state_dict().items():
        if name in weights and weights[name].shape != expected.shape:
            raise RuntimeError(f"{name} does not have the shape that the config implies")
    attributes = [x for m in model.modules() for x in vars(m).values() if isinstance(x, Tensor)]
    needed = _held_bytes([*model.parameters(), *model.buffers(), *attributes])
    if needed > 4 * sum(x.nbytes for x in weights.values()) + 2**30:
        raise RuntimeError(
            f"the config implies {needed / 2**30:.1f} GiB, far more than the weights"
        )


def _held_bytes(tensors: Sequence[Tensor]) -> int:
    """The size of the memory behind `tensors`. What several of them share counts once."""
    return sum(storage.nbytes() for storage in {x.untyped_storage() for x in tensors})


def stored_model_name(path: Path) -> str:
    """Return the class name of the model in a model folder or a run folder."""
    return str(read_model_config(find_model_folder(path)).get("model"))


def _check_safe_to_overwrite(folder: Path) -> None:
    """Refuse to save over a run, a checkpoint, or another program's files of the same names."""
    if (folder / "progress.json").exists() or (folder / "metrics.jsonl").exists():
        raise UserError(f"{folder} is a run folder or a checkpoint. Save to a folder of its own.")
    existing = [name for name in (CONFIG, WEIGHTS) if (folder / name).exists()]
    if existing:
        try:
            read_model_config(folder)
        except UserError as error:
            raise UserError(
                f"{folder} has a {existing[0]} that does not belong to a model this release can "
                "replace. Save to another folder."
            ) from error


def _read_config(kind: type, stored: dict[str, Any], path: Path) -> Any:
    """Rebuild a model's config from the content of `config.json`, which may have been edited."""
    try:
        return _from_json(kind, stored["config"])
    except (UserError, *_LOAD_ERRORS) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else reason(error)
        raise UserError(f"{path} is damaged: {problem}.") from error


def _from_json(hint: Any, value: Any) -> Any:
    """Rebuild a value of type `hint` from JSON: objects become dataclasses, and lists tuples."""
    if isinstance(value, list):
        return tuple(_from_json(next(iter(get_args(hint)), Any), item) for item in value)
    kind = next(filter(dataclasses.is_dataclass, [hint, *get_args(hint)]), None)
    if not (isinstance(value, dict) and isinstance(kind, type)):
        return value
    hints, fields = get_type_hints(kind), {}
    # A user's own config may hold other types than it declares.
    is_ours = kind.__module__.startswith(_OUR_MODULES)
    for name, item in value.items():
        if name not in hints:
            raise ValueError(f"it has the unknown key {name}")
        fields[name] = _from_json(hints[name], item)
        if is_ours and not has_type(fields[name], hints[name]):
            expected = describe_type(hints[name])
            raise ValueError(f"{name} is {json.dumps(item):.60}, but must be {expected}")
        if is_ours and "NaN" in map(json.dumps, item if isinstance(item, list) else [item]):
            raise ValueError(f"{name} has a NaN")
    config = kind(**fields)
    if is_ours:
        check_bounds(config, str)
        getattr(config, "check", lambda: None)()
    return config


def write_card(folder: Path, kind: type, stored: dict[str, Any]) -> None:
    """Write the model card for class `kind`, given the content of `config.json` as `stored`.

    A card that someone else has written or edited is left alone.
    """
    path = folder / CARD
    if path.exists():
        text, start, rest = path.read_text("utf-8", "replace").rpartition("<!--")
        if start + rest != _CARD_FOOTER.format(keyed_seed(text)):
            return
    text = _CARD_TEMPLATE.format(
        package="visionloops",  # if the template spelt it out, it would look like our own import
        task=stored["task"],
        model=stored["model"],
        summary=(inspect.getdoc(inspect.getmodule(kind)) or "").partition("\n")[0],
        config=json.dumps(stored["config"], indent=2),
    )
    write_text(path, text + _CARD_FOOTER.format(keyed_seed(text)))


def checkpoint_importer(expected: str) -> Callable[[Importer], Importer]:
    """Decorate an importer, so that a checkpoint it cannot convert raises a `UserError`.

    The importer's first argument is the path. `expected` names the model for the message.
    """

    def decorate(function: Any) -> Any:
        @wraps(function)
        def wrapper(path: str | Path, *args: Any, **options: Any) -> Any:
            try:
                return function(path, *args, **options)
            except (UserError, *_IMPORT_ERRORS) as error:
                folder = Path(path).expanduser().parent
                # A UserError that names a file is clear already. Any other comes from validating
                # a config that was inferred from the tensors' shapes.
                if isinstance(error, UserError) and str(folder) in str(error):
                    raise
                raise UserError(
                    f"{path} is not a checkpoint of {expected}: "
                    f"the import failed with {reason(error)}."
                ) from error

        return wrapper

    return decorate


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """Read the state dict in a `torch.save` file, and strip DDP's `module.` prefix.

    The state dict may be the whole file, or be stored under a common key such as `state_dict`.
    """
    if path.suffix == ".safetensors":
        raise UserError(f"{path} is only part of a model. Name its folder, {path.parent}.")
    stored = read_torch_file(path)
    if isinstance(stored, dict):
        stored = next((stored[key] for key in _STATE_DICT_KEYS if key in stored), stored)
    if not (isinstance(stored, dict) and all(isinstance(v, Tensor) for v in stored.values())):
        raise UserError(f"{path} is not a state dict: it should hold named tensors only.")
    return {str(name).removeprefix("module."): tensor for name, tensor in stored.items()}


def rename_keys(
    weights: Mapping[str, Tensor], rules: Sequence[tuple[str, Any]]
) -> dict[str, Tensor]:
    """Rename a state dict's keys by applying each (regex, replacement) of `rules` in order."""
    result = {}
    for name, tensor in weights.items():
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        result[name] = tensor
    return result


def check_state_dict(
    path: Path, weights: Mapping[str, Tensor], model: nn.Module, expected: str
) -> None:
    """Raise a `UserError` unless `weights` has exactly the keys and shapes of `model`."""
    wanted = {name: tensor.shape for name, tensor in model.state_dict().items()}
    found = {name: tensor.shape for name, tensor in weights.items()}
    mismatched = sorted(name for name in wanted | found if wanted.get(name) != found.get(name))
    if mismatched:
        raise UserError(
            f"{path} does not fit {expected}: {len(mismatched)} tensors are missing, extra or of "
            f"another shape, such as the one that we call {mismatched[0]}."
        )
