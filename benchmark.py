"""Times each script's own training step against its original's. See docs/performance.md.

python benchmark.py                                                  # all seven models
python benchmark.py vrnn gqn --precision bf16 --batch-size 16 --compile
"""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro
from tyro.conf import Positional

from benchmarks.timing import time_model
from benchmarks.workloads import WORKLOADS
from common.errors import UserError, exit_on_user_error
from common.files import write_text
from common.flags import PositiveInt, check_bounds


@dataclass
class Options:
    """Time the forward pass, backward pass and update on random inputs, one process a model."""

    models: Positional[tuple[str, ...]] = tuple(WORKLOADS)
    json: Path | None = None
    """Also write the results to this JSON file."""
    steps: PositiveInt = 7
    """Number of timed steps, after one of warm-up. The median is reported."""
    threads: PositiveInt = 2
    """Number of CPU threads."""
    precision: Literal["float32", "bf16", "fp16"] = "float32"
    batch_size: PositiveInt | None = None
    """Batch size. By default it is that of each model's benchmark configuration."""
    compile: bool = False
    """Compile the model with inductor. The first step includes the compilation."""
    flags: str = ""
    """More options for the script, as in --flags='--activation-checkpointing --width 32'."""
    paper: bool = False
    """Use the papers' batch and image sizes, which are meant for a GPU."""


def measure(name: str, options: Options) -> dict[str, float]:
    """Time a model in a new process, so that peak memory and allocator state are its own."""
    batch = f"--batch-size {options.batch_size}" if options.batch_size else ""
    flags = f"--threads {options.threads} {batch} {options.flags}"
    precision = "no" if options.precision == "float32" else options.precision
    backend = "inductor" if options.compile else "no"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            settings = options.steps, precision, backend, options.paper
            return pool.submit(time_model, name, flags, *settings).result()
        except BrokenProcessPool as error:
            raise UserError(f"the process of {name} died. Is there enough memory?") from error


def main(options: Options) -> None:
    """Print a row for each model as it ends."""
    check_bounds(options)
    if unknown := [name for name in options.models if name not in WORKLOADS]:
        raise UserError(f"no model is called {unknown[0]}. Choose from {', '.join(WORKLOADS)}.")
    if options.json and (options.json.is_dir() or not options.json.absolute().parent.is_dir()):
        raise UserError(f"--json {options.json} must name a file in a folder that exists.")

    print("| model | s/step | yardsticks | GFLOP/s | peak MiB | first step, s | speed-up |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    results = {}
    for name in options.models:
        results[name] = row = measure(name, options)
        same_work = not (options.batch_size or options.flags or options.paper)
        gain = f"{WORKLOADS[name].original_yardsticks / row['yardsticks']:.2f}" if same_work else ""
        print(
            f"| {name} | {row['seconds']:.3f} | {row['yardsticks']:.1f} "
            f"| {row['gflop_per_s']:,.0f} | {row['peak_memory_mib']:,.0f} "
            f"| {row['first_step_seconds']:.1f} | {gain} |",
            flush=True,
        )
        if options.json:
            write_text(options.json, json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    with exit_on_user_error():
        main(tyro.cli(Options))
