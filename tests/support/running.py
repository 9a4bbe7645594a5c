"""Runs the scripts: as real processes, or in this one where that proves as much."""

import hashlib
import importlib
import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
CONFIGS = {1: "cpu.yaml", 2: "cpu_2_processes.yaml"}
ACCELERATE = [sys.executable, "-m", "accelerate.commands.accelerate_cli"]


def script_words(script, *flags, faulty=False):
    """The tiny preset; if `faulty`, with the fault that $FAULT names."""
    wrapper = [ROOT / "tests" / "support" / "faulty.py"] if faulty else []
    return [
        *map(str, [*wrapper, ROOT / f"{script}.py", "--preset", "tiny", "--threads", 1, *flags])
    ]


def command(script, *flags, processes=1, launcher=(), config=None, faulty=False):
    config = ROOT / "accelerate_configs" / (config or CONFIGS[processes])
    words = [*ACCELERATE, "launch", "--quiet", "--config_file", config, *launcher]
    return [*map(str, words), *script_words(script, *flags, faulty=faulty)]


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
    from training.cli import parse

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


def outcome(run):
    """What no fault may change: the models, the pictures, and the log but for its speed."""
    files = [*run.glob("final/*"), *run.glob("best/*"), *run.glob("samples/step-*")]
    assert (run / "final" / "model.safetensors") in files
    digests = {str(p.relative_to(run)): hashlib.sha256(p.read_bytes()).hexdigest() for p in files}
    lines = [{k: v for k, v in line.items() if "perf/" not in k} for line in metrics(run)]
    return digests, lines


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
