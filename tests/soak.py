"""Strikes two-process runs of every script with faults at random moments, and compares their ends.

    python -m tests.soak [--faults 200] [--seed 0] [--scripts train_vae ...]

It also times a resume at step 10 and at step 1,000,000.
"""

import json
import os
import random
import shutil
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import tyro

from common.model_folder import checkpoint_folder, saved_steps
from tests.support import limits
from tests.support.jobs import Job, kill, wait_until
from tests.support.running import ROOT, command, launch, metrics, outcome, script_words
from training import checkpoints

SCRIPTS = tuple(sorted(path.stem for path in ROOT.glob("train_*.py")))
STEPS_A_FAULT = 8
KILL, FULL_DISK, DEAD_WORKER = "kills", "full disks", "killed workers"
MIX = (KILL, DEAD_WORKER, KILL, FULL_DISK)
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


def kill_a_worker(job, run, target, rng, pace):
    """After checkpoint `target`. The job must go on by itself, to two checkpoints further."""
    job.wait_for(lambda: "step " in job.output.partition("run folder")[2] and newest(run) >= target)
    time.sleep(rng.uniform(0, 3) * pace)
    rank, before = job.rank(rng.randrange(2)), job.output.count("worker")
    kill(rng.sample(job.wait_for(rank.children), 1))
    job.wait_for(lambda: job.output.count("worker") > before)
    step = newest(run)
    job.wait_for(lambda: newest(run) > step)


def fill_the_disk(job, run, target, rng, pace):
    """After checkpoint `target`, leave less room than a few files need. The job must then fail."""
    job.wait_for(lambda: "run folder" in job.output and newest(run) >= target)
    time.sleep(rng.uniform(0, 3) * pace)
    left = 4096 * int(2 ** rng.uniform(-1, 5))
    while job.process.poll() is None:  # again and again, since pruning makes room
        limits.keep_full(run.parent, left)
        time.sleep(0.002)
    (run.parent / "ballast").unlink()
    return job.output.count("error: ") == 1 and "No space left" in job.output


def soak(script, faults, rng, folder, disk, counts):
    steps = STEPS_A_FAULT * len(faults) + 80  # room for the steps that a run takes before it stops
    flags = (*FLAGS, "--steps", steps, "--out")
    began = time.monotonic()
    with Job(command(script, *flags, folder / "unbroken", processes=2)) as job:
        job.wait_for("run folder")
        startup = time.monotonic() - began
        job.wait_for("finished")
        pace = (time.monotonic() - began - startup) / steps
        assert job.end() == 0

    run = disk / script
    words = command(script, *flags, run, processes=2)
    cache = {"VISIONLOOPS_CACHE": folder / "cache"}  # so that kills may meet one being built
    targets = sorted(rng.randrange(STEPS_A_FAULT * len(faults)) for _ in faults)
    plan = [*zip(faults, targets, strict=True)]
    while plan or not (run / "final").exists():
        with Job(words, **cache) as job:
            while plan and plan[0][0] == DEAD_WORKER:
                kill_a_worker(job, run, plan.pop(0)[1], rng, pace)
                counts[DEAD_WORKER] += 1
                if "--workers 0" in job.output:  # a rank may have no worker left to kill
                    break
            kind, target = plan.pop(0) if plan and plan[0][0] != DEAD_WORKER else (None, 0)
            if kind == KILL:
                (blow,) = rng.choices([*BLOWS], [weight for weight, _ in BLOWS.values()])
                when = strike(job, run, blow, target, rng, startup, pace)
                if job.process.wait(120):  # or the run had finished, and it was no kill
                    counts.update([KILL, blow, when])
            elif kind == FULL_DISK:
                is_clear = fill_the_disk(job, run, target, rng, pace)
                counts[FULL_DISK] += job.process.returncode != 0
                counts["unclear messages"] += not is_clear or "Traceback" in job.output
                if not is_clear or "Traceback" in job.output:
                    print(job.output[-3000:])
            elif plan:
                kill(job.processes())
            else:
                assert job.end() == 0
            try:
                wait_until(lambda job=job: not job.processes(), 20)
            except AssertionError:
                counts["processes left"] += len(job.processes())
            counts["half-written checkpoints"] += any(run.glob("checkpoints/.partial*"))
    counts["runs that differ"] += outcome(run) != outcome(folder / "unbroken")
    shutil.rmtree(run)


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


def main(faults: int = 200, seed: int = 0, scripts: tuple[str, ...] = SCRIPTS):
    """Share `faults` among `scripts`. Exits with 1 if a run differs or a process is left."""
    os.environ["ACCELERATE_USE_CPU"] = "1"
    failures = ("runs that differ", "processes left", "unclear messages")
    counts, kinds = Counter(dict.fromkeys([*MIX, *failures], 0)), [*islice(cycle(MIX), faults)]
    with (
        tempfile.TemporaryDirectory() as folder,
        limits.small_disk(Path(folder, "disk"), megabytes=512) as disk,
    ):
        if disk is None:
            sys.exit("a full disk takes Linux's `unshare -rm`, which this system does not allow")
        os.environ["VISIONLOOPS_CACHE"] = f"{folder}/cache"
        for number, script in enumerate(scripts):
            rng, own = random.Random(f"{seed} {script}"), kinds[number :: len(scripts)]
            rng.shuffle(own)
            soak(script, own, rng, Path(folder, script), disk, counts)
            print(f"after {script}: {dict(counts)}", flush=True)
        time_resumes(Path(folder))
    sys.exit(any(counts[name] for name in failures))


if __name__ == "__main__":
    tyro.cli(main)
