"""`config.yaml`: a run's options as it writes them, or a user's own."""

import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from common.errors import UserError, reason
from common.files import write_text
from common.loading import check_format
from training.options import Options, plain_values

CONFIG_FILE = "config.yaml"
FORMAT_VERSION = 1
"""Of the run folder, its checkpoints included."""

_OF_ONE_START = ("config", "out", "stop_at", "max_minutes", "accept_changed_data", "eval_only")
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


def read_config(path: Path, task: str) -> dict[str, Any]:
    """The options in a YAML file. A run's own file says what to train, not where or how far."""
    content = _read(path)
    if "format_version" in content:
        check_format(path, content["format_version"], FORMAT_VERSION)
        if content.get("task") != task:
            raise UserError(f"{path} belongs to a {content.get('task')} run, not a {task} run.")
        for key in ("format_version", "task", "versions", *_OF_ONE_START):
            content.pop(key, None)
    return {str(key).replace("-", "_"): value for key, value in content.items()}


def is_run_folder(folder: Path) -> bool:
    """Whether one of our scripts made this folder."""
    path = folder / CONFIG_FILE
    return path.is_file() and {"format_version", "task"} <= _read(path).keys()


def _read(path: Path) -> dict[Any, Any]:
    try:
        content = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise UserError(f"cannot read {path}: {reason(error)}.") from error
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f" at line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or reason(error)
        raise UserError(f"{path} is not valid YAML{line}: {problem}.") from error
    if not isinstance(content, dict | None):
        raise UserError(f"{path} should hold lines of `option: value`.")
    return content or {}
