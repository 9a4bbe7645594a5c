"""Times one model's training step, in this process."""

import io
import shlex
import statistics
import time
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial

import torch
from accelerate import Accelerator
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.workloads import WORKLOADS
from training.cli import parse
from training.loader import Step
from training.logs import peak_memory
from training.optim import NonFiniteGuard
from training.samples import HostBatch
from training.start import set_up


def seconds(action: Callable[[], object], device: torch.device) -> float:
    """The time that `action` takes, including the work that it queues on the device."""

    def now() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    began = now()
    action()
    return now() - began


def yardsticks(device: torch.device) -> list[float]:
    """Some timings of a convolution of 9.66 GFLOP, which stands for the machine's speed."""
    x, weight = (
        torch.randn(shape, device=device).contiguous(memory_format=torch.channels_last)
        for shape in [(8, 256, 32, 32), (256, 256, 3, 3)]
    )
    return [seconds(lambda: F.conv2d(x, weight, padding=1), device) for _ in range(6)][1:]


def time_model(
    name: str, flags: str, steps: int, precision: str, backend: str, paper: bool = False
) -> dict[str, float]:
    """Medians of `steps` steps after one of warm-up. `flags` are the script's."""
    workload = WORKLOADS[name]
    sizes = workload.paper_flags if paper else workload.flags
    cfg = parse(workload.presets, shlex.split(f"--preset paper {sizes} {flags}"))
    accelerator = Accelerator(
        cpu=not torch.accelerator.is_available(), mixed_precision=precision, dynamo_backend=backend
    )
    with redirect_stdout(io.StringIO()):  # its line would stand among the table's
        set_up(accelerator, cfg)
    prepared, device = workload.prepare(accelerator, cfg), accelerator.device
    guard = NonFiniteGuard(accelerator)  # every real step pays for its look at the gradients

    def fresh_step(number: int) -> Callable[[], object]:
        places = torch.arange(cfg.batch_size).chunk(cfg.grad_accum)
        batches = [
            HostBatch(prepared.batch(len(x)), [(number, p) for p in x.tolist()], x.tolist())
            for x in places
        ]
        step = Step(number, 10**6, 1000, cfg.seed, [x.to_device(device) for x in batches])
        guard.begin()
        return partial(prepared.train_step, step)

    first, times, sticks = seconds(fresh_step(1), device), [], []
    for number in range(2, steps + 2):
        sticks += yardsticks(device)  # between the steps, since a machine's speed drifts
        times.append(seconds(fresh_step(number), device))
    memory = peak_memory(device)
    warnings.filterwarnings("ignore", ".*global hooks on modules")  # they are the counter's
    with torch.compiler.set_stance("force_eager"), FlopCounterMode(display=False) as counter:
        fresh_step(steps + 2)()

    step, stick = statistics.median(times), statistics.median(sticks)
    gflop = counter.get_total_flops() / 1e9
    return {
        "seconds": step,
        "yardsticks": step / stick,
        "gflop": gflop,
        "gflop_per_s": gflop / step,
        "peak_memory_mib": memory / 2**20,
        "first_step_seconds": first,
        "yardstick_seconds": stick,
        "batch_size": cfg.batch_size,
    }
