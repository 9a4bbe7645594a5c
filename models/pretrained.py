"""Model folders: `config.json` and `model.safetensors`."""

import dataclasses
import json
from pathlib import Path
from typing import Any, ClassVar, Self, get_args, get_type_hints

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from common.errors import UserError, reason
from common.files import whole_or_absent, write_text
from common.loading import check_format, read_json
from common.model_folder import CONFIG, FORMAT_VERSION, WEIGHTS, find_model_folder


class Pretrained(nn.Module):
    """A model that is built from one dataclass, `config`, and stored as a model folder."""

    task: ClassVar[str]
    """The module of `inference/` that applies this model."""
    config_class: ClassVar[type]
    config: Any

    @classmethod
    def from_pretrained(cls, path: str | Path) -> Self:
        """Load a model folder, or a run folder's `final/`, `best/` or newest checkpoint."""
        folder = find_model_folder(Path(path).expanduser())
        stored = read_json(folder / CONFIG)
        check_format(folder / CONFIG, stored.get("format_version"), FORMAT_VERSION)
        if stored.get("model") != cls.__name__:
            raise UserError(f"{folder} holds a {stored.get('model')}, not a {cls.__name__}.")
        try:
            config = _rebuilt(cls.config_class, stored["config"])
            return cls.from_weights(config, load_file(folder / WEIGHTS))
        except (KeyError, TypeError, OSError, RuntimeError, SafetensorError) as error:
            raise UserError(f"the model in {folder} is damaged: {reason(error)}.") from error

    @classmethod
    def from_weights(cls, config: Any, weights: dict[str, Tensor]) -> Self:
        """Build the model around a complete state dict, in evaluation mode."""
        with torch.device("meta"):  # no time or random numbers go to weights that are replaced
            model = cls(config)
        model.to_empty(device="cpu").load_state_dict(weights)
        return model.eval()

    def save_pretrained(self, path: str | Path) -> None:
        """Write a model folder. A model that is already there is replaced; other files stay."""
        folder = Path(path).expanduser()
        if not folder.exists():
            with whole_or_absent(folder) as staged:
                staged.mkdir()
                self.save_pretrained(staged)
            return
        weights = {name: tensor.contiguous() for name, tensor in self.state_dict().items()}
        with whole_or_absent(folder / WEIGHTS) as staged:
            save_file(weights, staged)
        self.save_config(folder)

    def save_config(self, folder: Path) -> None:
        """Write `config.json` alone, which makes a model folder of a folder of weights."""
        stored = {
            "format_version": FORMAT_VERSION,
            "task": self.task,
            "model": type(self).__name__,
            "config": dataclasses.asdict(self.config),
        }
        write_text(folder / CONFIG, json.dumps(stored, indent=2) + "\n")


def stored_class(path: Path) -> str:
    """The name of the model that a model folder or a run folder holds."""
    return str(read_json(find_model_folder(path) / CONFIG).get("model"))


def _rebuilt(hint: Any, value: Any) -> Any:
    """From JSON: an object becomes the dataclass that `hint` names, and a list a tuple."""
    if isinstance(value, dict):
        hints = get_type_hints(hint)
        return hint(**{name: _rebuilt(hints[name], item) for name, item in value.items()})
    if isinstance(value, list):
        return tuple(_rebuilt(next(iter(get_args(hint)), Any), item) for item in value)
    return value
