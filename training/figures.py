"""The figures of the training steps between two lines of the log."""

from collections.abc import Mapping, Sequence
from statistics import fmean

import torch
from accelerate import Accelerator
from torch import Tensor

Figures = Mapping[str, Tensor | float]
"""Tensors are averaged over steps and processes; of a plain number, the last is logged."""


def mean_of(micro_batches: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Each figure's mean over a step's micro-batches, detached and still on the device."""
    return {
        name: torch.stack([figures[name].detach() for figures in micro_batches]).mean()
        for name in micro_batches[0]
    }


class Tally:
    """Keeps figures on the device until they are needed, so that a step waits for no read-back."""

    def __init__(self, accelerator: Accelerator, rows: list[dict[str, float]]) -> None:
        self._accelerator = accelerator
        self._on_device: list[dict[str, Tensor]] = []
        self._latest: dict[str, float] = {}
        self.rows = rows
        """Each step's figures, as means over the processes, once they have been read back."""

    def add(self, figures: Figures, skipped: bool = False) -> None:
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
