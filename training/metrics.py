"""Training metrics and throughput, averaged over the steps between two lines of the log."""

import sys
import time
from collections.abc import Mapping, Sequence
from statistics import fmean

import psutil
import torch
from accelerate import Accelerator
from torch import Tensor

Metrics = Mapping[str, Tensor | float]
"""A step's metrics. Tensors are averaged over steps and ranks; a float's last value is logged."""

_COMPUTE, _DATA, _REST = "in steps", "waiting for data", "logging, evaluating and saving"


def mean_metrics(micro_batches: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Each metric's mean over a step's micro-batches, detached and still on the device."""
    return {
        name: torch.stack([metrics[name].detach() for metrics in micro_batches]).mean()
        for name in micro_batches[0]
    }


class MetricTracker:
    """Keeps metrics on the device until they are logged, so that no step waits to read them."""

    def __init__(self, accelerator: Accelerator, rows: list[dict[str, float]]) -> None:
        self._accelerator = accelerator
        self._on_device: list[dict[str, Tensor]] = []
        self._latest: dict[str, float] = {}
        self.rows = rows
        """Each step's metrics, averaged over the ranks, once they have been read back."""

    def add(self, figures: Metrics, skipped: bool = False) -> None:
        """Add a step's metrics, named alike on every rank. A skipped step joins no mean."""
        tensors = {k: v.detach().float() for k, v in figures.items() if isinstance(v, Tensor)}
        if not skipped:
            self._on_device.append(tensors)
        self._latest = {k: float(v) for k, v in figures.items() if k not in tensors}

    def read_back(self) -> None:
        """Move the metrics into `rows`, with one all-reduce. All ranks call it."""
        tensors = [value for row in self._on_device for value in row.values()]
        if tensors:
            values = iter(self._accelerator.reduce(torch.stack(tensors), "mean").tolist())
            self.rows += [{name: next(values) for name in row} for row in self._on_device]
        self._on_device.clear()

    def take(self) -> dict[str, float]:
        """Return the means of `rows`, and clear them."""
        names = dict.fromkeys(name for row in self.rows for name in row)
        means = {name: fmean(row[name] for row in self.rows if name in row) for name in names}
        self.rows.clear()
        return means | self._latest


class StepTimer:
    """Times data loading and compute. Its `str` says where all the time so far has gone."""

    def __init__(self, accelerator: Accelerator, batch_size: int) -> None:
        self._accelerator, self._batch_size = accelerator, batch_size
        self._data = self._compute = 0.0
        self._steps = 0
        self._totals = dict.fromkeys([_COMPUTE, _DATA, _REST], 0.0)
        self._since = time.perf_counter()

    def __str__(self) -> str:
        total = sum(self._totals.values())
        parts = (f"{seconds / total:.1%} {what}" for what, seconds in self._totals.items())
        return f"{total:.0f} s: {'; '.join(parts)}"

    def restart(self) -> None:
        """Count the time since the last call as neither data loading nor compute."""
        self._lap(_REST)

    def loaded(self) -> None:
        """Mark that a step's batch has arrived."""
        self._data += self._lap(_DATA)

    def computed(self) -> None:
        """Mark that the device has finished the step."""
        self._compute += self._lap(_COMPUTE)
        self._steps += 1

    def take(self) -> dict[str, float]:
        """Return the `perf/` metrics since the last call, averaged over ranks. All call it."""
        device = self._accelerator.device
        own = [self._data / self._steps, self._compute / self._steps, peak_memory(device) / 2**20]
        means = self._accelerator.reduce(torch.tensor(own, device=device), "mean")
        data, compute, memory = means.tolist()
        self._data, self._compute, self._steps = 0.0, 0.0, 0
        return {
            "perf/samples_per_s": self._batch_size / (data + compute),
            "perf/data_s": data,
            "perf/compute_s": compute,
            "perf/peak_memory_mib": round(memory),
        }

    def _lap(self, what: str) -> float:
        before, self._since = self._since, time.perf_counter()
        self._totals[what] += self._since - before
        return self._since - before


def peak_memory(device: torch.device) -> int:
    """Peak memory in bytes: allocated by tensors on a CUDA device, or else the process's RSS."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak
