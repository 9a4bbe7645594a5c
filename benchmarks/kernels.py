"""Counts the kernels and the memory traffic of a training step at its paper's batch size.

    python -m benchmarks.kernels [MODEL...]

The step runs on the meta device, which takes a GPU's code paths and computes nothing. A kernel is
an operator that is not a view, and its traffic is the size of its inputs and outputs.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

import torch
import tyro
from accelerate import Accelerator
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode
from tyro.conf import Positional

from benchmarks.workloads import WORKLOADS
from common.private_apis import dispatch_mode_class, fused_adam_on_any_device
from training.cli import parse
from training.loader import Step
from training.samples import HostBatch

# An H100's rates, which give a lower bound for the time of a step.
_FLOP_PER_S, _BYTES_PER_S = 200e12, 2.5e12
_FREE = ("empty", "new_empty", "_unsafe_view", "detach", "lift_fresh", "unsafe_split")


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


class KernelCounter(dispatch_mode_class()):  # type: ignore[misc]
    """Counts kernels and bytes by operator, and adds up the least time that each could take."""

    def __init__(self, flops: FlopCounterMode) -> None:
        super().__init__()
        self._flops = flops
        self.kernels: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()
        self.seconds = 0.0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = self._flops.get_total_flops()
        result = op(*args, **kwargs or {})
        name, tensors = op.overloadpacket.__name__, [*_tensors([args, result])]
        if not (op.is_view or name.startswith(_FREE)) and any(x.is_meta for x in tensors):
            moved = sum(x.nbytes for x in tensors)
            self.kernels[name] += 1
            self.bytes[name] += moved
            flops = self._flops.get_total_flops() - before
            self.seconds += max(flops / _FLOP_PER_S, moved / _BYTES_PER_S)
        return result


def count_step(name: str) -> KernelCounter:
    """Count the second step of a model, since the first also creates the optimiser's state."""
    workload, meta = WORKLOADS[name], torch.device("meta")
    cfg = parse(workload.presets, f"--preset paper {workload.paper_flags}".split())
    accelerator = Accelerator(cpu=True, device_placement=False)
    with meta:
        prepared = workload.prepare(accelerator, cfg)
    rows = [*range(cfg.batch_size)]
    # The meta device has no autocast to turn off.
    with fused_adam_on_any_device(), patch("torch.autocast", lambda *_, **__: nullcontext()):
        for number in (1, 2):
            batch = HostBatch(prepared.batch(len(rows)), [(row,) for row in rows], rows)
            step = Step(number, 10**6, 1000, cfg.seed, [batch.to_device(meta)])
            with FlopCounterMode(display=False) as flops, KernelCounter(flops) as counter:
                prepared.train_step(step)
    return counter


def main(models: Positional[tuple[str, ...]] = tuple(WORKLOADS)) -> None:
    """Print a row for each model."""
    print("| model | kernels | GB moved | H100, ms |\n| --- | --- | --- | --- |")
    for name in models:
        step = count_step(name)
        cells = f"{step.kernels.total():,} | {step.bytes.total() / 1e9:.0f}"
        print(f"| {name} | {cells} | {1000 * step.seconds:.0f} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
