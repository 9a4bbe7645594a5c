"""`visionloops train`, `predict`, `new` and `cache`. Only what a command needs is imported."""

import argparse
import os
import runpy
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from common.errors import UserError, did_you_mean, exit_on_user_error
from console.cache import show_cache
from console.new import copy_task, files_of
from console.tasks import PREFIX, ROOT, check_task, task_name, tasks

_HELP = """\
usage: visionloops train [LAUNCHER OPTIONS] TASK [OPTIONS]
       visionloops predict MODEL INPUT... --out PATH
       visionloops new DIR --task TASK [--script | --package NAME]
       visionloops cache [--clear]
       visionloops --version

train    Train or resume, through `accelerate launch` and your Accelerate config.
         Options before TASK are the launcher's, such as --config_file cpu_2_processes.yaml.
         `visionloops train TASK --help` lists the task's own.
predict  Apply a run folder, a model folder or a model on the Hub to your files.
new      Copy one task's script into a folder of your own, alone or with the modules that it needs.
cache    Show the size of what has been computed once from your data, or delete it.

tasks:
"""
_ASKS_FOR_HELP = {"-h", "--help"}
_USUAL_OPTIONS = {"--preset", "--config", "--data", "--out", "--steps", "--epochs", "--lr"}
_CONFIG_FLAGS = ("--config_file", "--config-file")


def run() -> None:
    """Run the `visionloops` command."""
    with exit_on_user_error():
        main(sys.argv[1:])


def main(argv: Sequence[str]) -> None:
    """Carry out the command that `argv` names."""
    commands = {"train": _train, "predict": _predict, "new": _new, "cache": _cache}
    if not argv or argv[0] in _ASKS_FOR_HELP:
        print(_HELP + "\n".join(f"  {name:9} {what}" for name, what in tasks().items()))
    elif argv[0] == "--version":
        print(f"visionloops {_version()}")
    elif argv[0] in commands:
        commands[argv[0]](list(argv[1:]))
    else:
        raise UserError(
            f"there is no command {argv[0]}: choose from {', '.join(commands)}."
            + did_you_mean(argv[0], commands)
        )


def _version() -> str:
    if PREFIX:
        return version("visionloops")
    import tomllib

    return str(tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"])


def _train(argv: list[str]) -> None:
    if not argv or argv[0] in _ASKS_FOR_HELP:
        return main([])
    named = (i for i, word in enumerate(argv) if task_name(word) in tasks())
    place = next(named, None) if argv[0].startswith("-") else 0
    if place is None or _USUAL_OPTIONS.intersection(w.split("=")[0] for w in argv[:place]):
        raise UserError(
            "name a task after the launcher's options, and before its own: "
            f"visionloops train {{{','.join(tasks())}}} --data PATH"
        )
    task, launcher, options = check_task(argv[place]), argv[:place], argv[place + 1 :]
    module = f"{PREFIX}train_{task}"
    if _ASKS_FOR_HELP.intersection(options):
        sys.argv[1:] = options
        runpy.run_module(module, run_name="__main__", alter_sys=True)
        return None

    words = ["-m", "accelerate.commands.launch", "--quiet", *_with_our_configs(launcher)]
    # Once we are installed, no file in the working directory may shadow a module.
    environment = os.environ | ({"PYTHONSAFEPATH": "1"} if PREFIX else {})
    command = [sys.executable, *words, "--module", module, *options]
    if os.name == "nt":  # whose exec would return to the shell at once
        import subprocess

        sys.exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)  # so signals reach the launcher itself


def _with_our_configs(launcher: list[str]) -> list[str]:
    """Look in our `accelerate_configs/` for a `--config_file` that does not exist as given."""
    words = [part for w in launcher for part in (w.split("=", 1) if w[:2] == "--" else [w])]
    for place, word in enumerate(words[1:], 1):
        if words[place - 1] in _CONFIG_FLAGS:
            ours = {path.stem: path for path in sorted(ROOT.glob("accelerate_configs/*.yaml"))}
            file = Path(word).expanduser()
            if not file.exists() and str(file.parent) in (".", "accelerate_configs"):
                file = ours.get(file.stem, file)
            if not file.is_file():
                raise UserError(f"--config_file {word} does not exist. Ours: {', '.join(ours)}.")
            words[place] = str(file)
    return words


def _predict(argv: list[str]) -> None:
    import_module(f"{PREFIX}predict").main(argv)


def _cache(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "visionloops cache", description="Show the size of the cache, at $VISIONLOOPS_CACHE."
    )
    parser.add_argument(
        "--clear", action="store_true", help="delete its entries, which runs then make again"
    )
    show_cache(parser.parse_args(argv).clear)


def _new(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "visionloops new", description="Copy one task out. No file is ever overwritten."
    )
    parser.add_argument(
        "folder",
        metavar="DIR",
        type=Path,
        nargs="?",
        help="the folder to copy into, which is created if need be",
    )
    parser.add_argument("--task", required=True, help=f"the task to copy: {', '.join(tasks())}")
    form = parser.add_mutually_exclusive_group()
    form.add_argument(
        "--script",
        action="store_true",
        help="write only the training script, which imports from the installed visionloops",
    )
    form.add_argument(
        "--package",
        metavar="NAME",
        help="put the copied modules in one package of this name, not at the top of DIR",
    )
    parser.add_argument(
        "--list", action="store_true", help="list the files instead of writing them"
    )
    given = parser.parse_args(argv)
    task = check_task(given.task)
    folder = given.folder and given.folder.expanduser()
    if given.list:
        print("\n".join(files_of(task, folder, script=given.script, package=given.package)))
    elif folder is None:
        parser.error("name a folder, or add --list")
    else:
        copy_task(task, folder, script=given.script, package=given.package)
