"""The figures of the training steps between two lines of the log."""

import sys
import time
from collections.abc import Mapping, Sequence
from statistics import fmean

import psutil
import torch
from accelerate import Accelerator
from torch import Tensor

Metrics = Mapping[str, Tensor | float]
"""Tensors are averaged over steps and processes; of a plain number, the last is logged."""

_COMPUTE, _DATA, _REST = "in steps", "waiting for data", "logging, evaluating and saving"


def mean_metrics(micro_batches: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Each figure's mean over a step's micro-batches, detached and still on the device."""
    return {
        name: torch.stack([figures[name].detach() for figures in micro_batches]).mean()
        for name in micro_batches[0]
    }


class MetricTracker:
    """Keeps figures on the device until they are needed, so that a step waits for no read-back."""

    def __init__(self, accelerator: Accelerator, rows: list[dict[str, float]]) -> None:
        self._accelerator = accelerator
        self._on_device: list[dict[str, Tensor]] = []
        self._latest: dict[str, float] = {}
        self.rows = rows
        """Each step's figures, as means over the processes, once they have been read back."""

    def add(self, figures: Metrics, skipped: bool = False) -> None:
        """Take a step's figures, by the same names in every process. Skipped ones join no mean."""
        tensors = {k: v.detach().float() for k, v in figures.items() if isinstance(v, Tensor)}
        if not skipped:
            self._on_device.append(tensors)
        self._latest = {k: float(v) for k, v in figures.items() if k not in tensors}

    def read_back(self) -> None:
        """Move the figures into `rows`, with one reduction. All processes call it."""
        tensors = [value for row in self._on_device for value in row.values()]
        if tensors:
            values = iter(self._accelerator.reduce(torch.stack(tensors), "mean").tolist())
            self.rows += [{name: next(values) for name in row} for row in self._on_device]
        self._on_device.clear()

    def take(self) -> dict[str, float]:
        """The means of `rows`, which then start again."""
        names = dict.fromkeys(name for row in self.rows for name in row)
        means = {name: fmean(row[name] for row in self.rows if name in row) for name in names}
        self.rows.clear()
        return means | self._latest


class StepTimer:
    """Times the steps between two lines of the log. As a string, it tells of all so far."""

    def __init__(self, accelerator: Accelerator, batch_size: int) -> None:
        self._accelerator, self._batch_size = accelerator, batch_size
        self._data = self._compute = 0.0
        self._steps = 0
        self._totals = dict.fromkeys([_COMPUTE, _DATA, _REST], 0.0)
        self._since = time.perf_counter()

    def __str__(self) -> str:
        whole = sum(self._totals.values())
        shares = (f"{seconds / whole:.1%} {what}" for what, seconds in self._totals.items())
        return f"{whole:.0f} s: {'; '.join(shares)}"

    def restart(self) -> None:
        """The time since the last call went to neither data nor compute."""
        self._lap(_REST)

    def loaded(self) -> None:
        """A step's batch has come."""
        self._data += self._lap(_DATA)

    def computed(self) -> None:
        """The device has finished the step."""
        self._compute += self._lap(_COMPUTE)
        self._steps += 1

    def take(self) -> dict[str, float]:
        """Means over the processes and over the steps, which then start again. All call it."""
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
    """The most bytes so far: of a CUDA device's tensors, or else of this process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak
