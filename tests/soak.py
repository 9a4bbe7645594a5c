"""Kills two-process runs of every script at random moments, and compares how they end.

    python -m tests.soak [--kills 100] [--seed 0] [--scripts train_vae ...]

It also times a resume at step 10 and at step 1,000,000.
"""

import json
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import tyro

from common.model_folder import checkpoint_folder, saved_steps
from tests.support.jobs import Job, kill, wait_until
from tests.support.running import ROOT, command, launch, metrics, outcome, script_words
from training import checkpoints

SCRIPTS = tuple(sorted(path.stem for path in ROOT.glob("train_*.py")))
STEPS_A_KILL = 8
FLAGS = ("--save-every", 2, "--keep", 1, "--eval-every", 5, "--log-every", 3, "--workers", 1)

# With how often each is drawn.
BLOWS = {
    "SIGKILL to every process": (5, lambda job, all_: kill(all_) or kill(job.processes())),
    "SIGKILL to rank 0": (1, lambda job, _: kill([job.wait_for(lambda: job.rank(0))])),
    "SIGKILL to rank 1": (1, lambda job, _: kill([job.wait_for(lambda: job.rank(1))])),
    "SIGTERM to the launcher": (1, lambda job, _: kill([job.process], signal.SIGTERM)),
    "SIGUSR1 to rank 1": (
        1,
        lambda job, _: kill([job.wait_for(lambda: job.rank(1))], signal.SIGUSR1),
    ),
    "Ctrl-C": (1, lambda job, _: job.press_ctrl_c()),
}


def newest(run):
    return max(saved_steps(run), default=0)


def strike(job, run, blow, target, rng, startup, pace):
    """While it starts, or after checkpoint `target`: within a few steps, or in the next save."""
    (when,) = rng.choices(["while starting", "while training", "while saving"], [2, 5, 3])
    if when == "while starting":
        time.sleep(rng.uniform(0.1, 1) * startup)
    else:
        job.wait_for(lambda: "run folder" in job.output and newest(run) >= target)
    if when == "while training":
        time.sleep(rng.uniform(0, 3) * pace)
    victims = job.processes()  # found beforehand, since a save is over in milliseconds
    if when == "while saving":
        job.wait_for(lambda: any(run.glob("checkpoints/.partial*")))
    BLOWS[blow][1](job, victims)
    return when


def soak(script, kills, rng, folder, counts):
    steps = STEPS_A_KILL * kills + 40  # room for the steps that a run takes before it stops
    flags = (*FLAGS, "--steps", steps, "--out")
    began = time.monotonic()
    with Job(command(script, *flags, folder / "unbroken", processes=2)) as job:
        job.wait_for("run folder")
        startup = time.monotonic() - began
        job.wait_for("finished")
        pace = (time.monotonic() - began - startup) / steps
        assert job.end() == 0

    run = folder / "killed"
    words = command(script, *flags, run, processes=2)
    cache = {"VISIONLOOPS_CACHE": folder / "cache"}  # so that kills may meet one being built
    for target in sorted(rng.randrange(STEPS_A_KILL * kills) for _ in range(kills)):
        (blow,) = rng.choices([*BLOWS], [weight for weight, _ in BLOWS.values()])
        with Job(words, **cache) as job:
            when = strike(job, run, blow, target, rng, startup, pace)
            if job.process.wait(120):  # or the run had finished, and it was no kill
                counts.update(["kills", blow, when])
            try:
                wait_until(lambda job=job: not job.processes(), 20)
            except AssertionError:
                counts["processes left"] += len(job.processes())
            counts["half-written checkpoints"] += any(run.glob("checkpoints/.partial*"))
    with Job(words, **cache) as job:
        assert job.end() == 0
    counts["runs that differ"] += outcome(run) != outcome(folder / "unbroken")


def jump_to(run, step):
    """Make a stopped run look as if it had come to `step`, with a line of log each 100 steps."""
    progress = checkpoints.find_newest_checkpoint(run).progress
    folder = checkpoint_folder(run, progress.step).rename(checkpoint_folder(run, step))
    metrics_line = metrics(run)[-1]
    with (run / "metrics.jsonl").open("a") as file:
        for number in range(100, step + 1, 100):
            file.write(json.dumps(metrics_line | {"step": number}) + "\n")
    progress = replace(progress, step=step, metrics_bytes=(run / "metrics.jsonl").stat().st_size)
    checkpoints._write_progress(folder, progress, checkpoints._read_progress(folder)["files"])


def seconds_to_resume(run, step):
    """From the command to the end of the first step."""
    words = script_words("train_vae", "--steps", 2 * 10**6, "--out", run, "--stop-at", step + 1)
    began = time.monotonic()
    with Job([sys.executable, *words]) as job:
        job.wait_for(f"step {step + 1}: loss")
        seconds = time.monotonic() - began
        assert job.end() == 0
    return seconds


def time_resumes(folder):
    seconds = {10: [], 10**6: []}
    for step in seconds:
        launch("train_vae", "--steps", 2 * 10**6, "--out", folder / str(step), "--stop-at", 5)
        jump_to(folder / str(step), step)
    for turn in range(5):
        for step, times in seconds.items():
            times.append(seconds_to_resume(folder / str(step), step + turn))
    for step, times in seconds.items():
        spread = f"{min(times):.2f} to {max(times):.2f}"
        print(f"resuming at step {step:,}: {statistics.median(times):.2f} s ({spread})")


def main(kills: int = 100, seed: int = 0, scripts: tuple[str, ...] = SCRIPTS):
    """Share `kills` among `scripts`. Exits with 1 if a run differs or a process is left."""
    os.environ["ACCELERATE_USE_CPU"] = "1"
    counts = Counter(dict.fromkeys(["kills", "runs that differ", "processes left"], 0))
    with tempfile.TemporaryDirectory() as folder:
        os.environ["VISIONLOOPS_CACHE"] = f"{folder}/cache"
        for number, script in enumerate(scripts):
            share = len(range(number, kills, len(scripts)))
            soak(script, share, random.Random(f"{seed} {script}"), Path(folder, script), counts)
            print(f"after {script}: {dict(counts)}", flush=True)
        time_resumes(Path(folder))
    sys.exit(1 if counts["runs that differ"] or counts["processes left"] else 0)


if __name__ == "__main__":
    tyro.cli(main)
