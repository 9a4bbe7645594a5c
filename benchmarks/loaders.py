"""Times a script's loader on one core, with the work that it has when a GPU trains.

    python -m benchmarks.loaders superres --preset paper --data my_videos/

Everything after the task goes to its script. With `--epochs 2`, the timing starts after the first
epoch, which fills the caches.
"""

import os
import sys
import time
from contextlib import closing, suppress
from importlib import import_module
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from accelerate import Accelerator

import train_superres
from common.errors import exit_on_user_error
from console.tasks import check_task
from training import Options, as_seeded, parse
from training.loader import load_steps

_WARM_UP_STEPS = 4  # they open the files, and seek to the start of each video's lanes
_SECONDS = 15


class _Timed(Exception):
    """Leaves the script once its loader has been timed."""


def _time_loader(accelerator: Accelerator, cfg: Options, model: Any, samples: Any, *_: Any) -> None:
    """Stands in for the script's `Run`."""
    transform = None
    if isinstance(cfg, train_superres.Config):
        transform = train_superres.flow_in_loader(cfg, train_superres.open_windows(cfg, 1))
    steps = load_steps(accelerator, cfg, as_seeded(samples), range(1, 10**6), 10**6, transform)
    earlier = max(0, (cfg.epochs or 1) - 1) if "epochs" in cfg.given else 0
    with closing(steps):
        for _step in range(_WARM_UP_STEPS + int(earlier * len(samples) / cfg.batch_size)):
            next(steps)
        count, start = 0, time.perf_counter()
        while time.perf_counter() - start < _SECONDS:
            next(steps)
            count += 1
        seconds = (time.perf_counter() - start) / count
    print(f"{1000 * seconds:,.0f} ms a step, {cfg.batch_size / seconds:,.1f} samples a second")
    raise _Timed


def main(task: str = "", *flags: str) -> None:
    """Run the script up to its training loop, and time the loader in its place."""
    script = import_module(f"train_{check_task(task)}")
    os.environ["VISIONLOOPS_KEEP_MEMORY"] = "0"  # a run on a GPU leaves the allocator as it is
    with TemporaryDirectory() as out, patch.object(script, "Run", _time_loader), suppress(_Timed):
        script.main(
            parse(script.PRESETS, ["--threads", "1", "--workers", "0", "--out", out, *flags])
        )


if __name__ == "__main__":
    with exit_on_user_error():
        main(*sys.argv[1:])
