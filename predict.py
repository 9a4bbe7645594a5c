"""Apply a trained model to your own files.

    python predict.py MODEL INPUT... --out PATH

MODEL is a model folder, a run folder (its final/ if it has one, otherwise its best/), or the name
of a model on the Hugging Face Hub. The model determines the task, and
`python predict.py MODEL --help` lists that task's options.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec

import tyro

from common.errors import UserError, exit_on_user_error
from common.flags import check_bounds
from common.logging import PREDICT, print_messages
from common.model_folder import CONFIG, locate_model, read_model_config


def main(argv: Sequence[str]) -> None:
    """Find the model's task, and run its `inference/` module on the remaining arguments."""
    if not argv or argv[0] in ("-h", "--help"):
        print(__doc__.replace("python predict.py", PREDICT))
        return
    if argv[0].startswith("-"):
        raise UserError(f"the model comes first: {PREDICT} MODEL INPUT... --out PATH")
    from inference import __name__ as inference  # only now, since it loads torch

    print_messages()
    folder = locate_model(argv[0])
    name = str(read_model_config(folder).get("task"))
    if not (name.isidentifier() and find_spec(f"{inference}.{name}")):
        raise UserError(f"{folder / CONFIG} names the task {name}, which inference/ does not have.")
    task = import_module(f"{inference}.{name}")
    options = tyro.cli(task.Options, prog=f"{PREDICT} MODEL", args=argv[1:])
    check_bounds(options)
    task.predict(folder, options)


if __name__ == "__main__":
    with exit_on_user_error():
        main(sys.argv[1:])
