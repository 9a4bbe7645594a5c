"""`config.yaml`: a run's options as it writes them, or a user's own."""

import platform
from decimal import Decimal
from importlib.metadata import version
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml

from common.errors import UserError
from common.files import write_text
from common.flags import flag
from common.model_folder import check_format
from common.text_files import read_yaml
from training.options import Options, plain_values

CONFIG_FILE = "config.yaml"
FORMAT_VERSION = 1
"""Of the run folder, its checkpoints included."""

_OF_ONE_START = ("config", "out", "stop_at", "max_minutes", "accept_changed_data", "eval_only")
_NULLS = ("null", "Null", "NULL", "~", "None")
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_LIBRARIES = ("torch", "accelerate", "numpy", "safetensors", "pillow")


def write_config(folder: Path, cfg: Options) -> None:
    """Record every resolved option, the format version and the libraries' versions."""
    content = {
        "format_version": FORMAT_VERSION,
        "task": cfg.task,
        **plain_values(cfg),
        "versions": {"python": platform.python_version(), **{n: version(n) for n in _LIBRARIES}},
    }
    write_text(folder / CONFIG_FILE, yaml.safe_dump(content, sort_keys=False, allow_unicode=True))


def read_config(path: Path, task: str, as_text: bool = False) -> dict[str, Any]:
    """The options in a YAML file. A run's own file says what to train, not where or how far."""
    content = read_yaml(path)
    options = read_yaml(path, as_text) if as_text else content
    if "format_version" in content:
        check_format(path, content["format_version"], FORMAT_VERSION)
        if content.get("task") != task:
            raise UserError(f"{path} belongs to a {content.get('task')} run, not a {task} run.")
        for key in ("format_version", "task", "versions", *_OF_ONE_START):
            options.pop(key, None)
    return {str(key).lstrip("-").replace("-", "_"): value for key, value in options.items()}


def is_run_folder(folder: Path) -> bool:
    """Whether one of our scripts made this folder."""
    path = folder / CONFIG_FILE
    return path.is_file() and {"format_version", "task"} <= read_yaml(path).keys()


def as_flags(path: Path, name: str, value: Any, hint: Any) -> list[str] | None:
    """A value that was read as text, as it would be typed; or None, if it unsets its option."""
    kinds, words = _kinds(hint), value if isinstance(value, list) else [value]
    if not all(isinstance(word, str) for word in words):
        raise UserError(f"{path}: {name} takes a value or a list of them, and nothing nested.")
    if value == "" and tuple not in kinds:
        raise UserError(f"{path}: {name} has no value. Give one, or remove the line.")
    if value in _NULLS and type(None) in kinds:
        return None
    if bool in kinds and isinstance(value, str):
        if value.lower() not in _TRUTHS:
            raise UserError(f"{path}: {name} is {value}, but takes true or false.")
        return [flag(name if _TRUTHS[value.lower()] else f"no_{name}")]
    if not kinds & {str, Path}:  # so `64 64` is two numbers, and `1e4` a whole one
        words = [_whole(w) if int in kinds else w for w in " ".join(words).split()]
    if tuple in kinds:
        return [flag(name), *(word for word in words if word not in ("", *_NULLS))]
    return [f"{flag(name)}={' '.join(words)}"]


def _kinds(hint: Any) -> set[Any]:
    """The types that a hint is made of."""
    return {get_origin(hint) or hint}.union(*map(_kinds, get_args(hint)))


def _whole(word: str) -> str:
    try:
        number = Decimal(word)
        return str(int(number)) if abs(number) < 2**64 and number == int(number) else word
    except ArithmeticError:
        return word
