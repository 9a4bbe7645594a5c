"""Runs the scripts: as real processes, or in this one where that proves as much."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
CONFIGS = {1: "cpu.yaml", 2: "cpu_2_processes.yaml"}


def command(script, *flags, processes=1, launcher=(), config=None):
    config = ROOT / "accelerate_configs" / (config or CONFIGS[processes])
    accelerate = [sys.executable, "-m", "accelerate.commands.accelerate_cli", "launch", "--quiet"]
    script_words = [ROOT / f"{script}.py", "--preset", "tiny", "--threads", 1, *flags]
    return [*map(str, [*accelerate, "--config_file", config, *launcher, *script_words])]


def launch(script, *flags, succeeds=True, **how):
    """`accelerate launch` of the tiny preset. Returns all that was printed."""
    result = subprocess.run(
        command(script, *flags, **how),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    assert (result.returncode == 0) == succeeds, result.stdout
    return result.stdout


def options(script, *flags):
    from training.command_line import parse

    return parse(importlib.import_module(script).PRESETS, [*map(str, flags)])


def call(script, *flags):
    """The tiny preset, in this process."""
    importlib.import_module(script).main(
        options(script, "--preset", "tiny", "--threads", 1, *flags)
    )


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def series(run, key):
    return [line[key] for line in metrics(run) if key in line]


def weights(run):
    return (run / "final" / "model.safetensors").read_bytes()


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
