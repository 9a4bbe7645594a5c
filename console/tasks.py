"""Finds the tasks: each `train_*.py` beside this package is one."""

import ast
from functools import cache
from pathlib import Path

from common.errors import UserError, did_you_mean

ROOT = Path(__file__).parents[1]
PREFIX = __name__.removesuffix("console.tasks")
"""What our modules' names start with: `visionloops.` once installed, and nothing in a clone."""


@cache
def tasks() -> dict[str, str]:
    """Each task's name, with the first sentence of its script's docstring."""
    found = {}
    for script in sorted(ROOT.glob("train_*.py")):
        text = ast.get_docstring(ast.parse(script.read_bytes())) or ""
        found[script.stem.removeprefix("train_")] = text.partition(". See docs/")[0]
    return found


def task_name(word: str) -> str:
    """The task's name for `vae`, `train_vae` or `train_vae.py`."""
    return word.removeprefix("train_").removesuffix(".py")


def check_task(name: str) -> str:
    """The task that a user's word names. An unknown one is refused."""
    task, known = task_name(name), tasks()
    if task not in known:
        raise UserError(
            f"there is no task {name}: choose from {', '.join(known)}.{did_you_mean(task, known)}"
        )
    return task
