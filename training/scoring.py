"""Exact evaluation: each sample counts once, with the same noise, whatever the process count."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor, nn

from common.batch import Batch, Samples
from common.errors import UserError
from common.messages import progress
from common.pictures import Picture
from common.randomness import Key
from training.batches import read_batch
from training.options import Options
from training.stopping import leave_if_stopping

_PICTURED = 4  # samples in a panel, at most

Table = dict[str, np.ndarray]
"""Columns of float64, with a row a sample. `--eval-only` writes all but those named `_...`."""


class Scorer(Protocol):
    """What a module of `evaluation/` offers."""

    @property
    def model(self) -> nn.Module:
        """The model itself, not its distributed wrapper."""

    def score(self, batch: Batch) -> Mapping[str, Tensor]:
        """The model's and the baseline's figures, with a row a sample."""

    def summarise(self, table: Table) -> dict[str, float]:
        """The `val/` and `baseline/` scores of all the samples."""

    def panel(self, batch: Batch) -> Picture:
        """Shows a few samples."""

    def plots(self, table: Table) -> dict[str, Picture]:
        """Shows the scores."""


class Report(NamedTuple):
    """One evaluation. Only the main process has the pictures."""

    scores: dict[str, float]
    pictures: dict[str, Picture]
    indices: list[int]
    table: Table


def evenly_spaced(size: int, count: int) -> list[int]:
    """`count` positions in `range(size)`; all of them for 0, or if there are no more."""
    count = min(count or size, size)
    return [(2 * i + 1) * size // (2 * count) for i in range(count)]


def evaluate(
    accelerator: Accelerator,
    cfg: Options,
    scorer: Scorer,
    held_out: Samples,
    also_shown: Samples | None = None,
) -> Report:
    """Score `held_out` and draw it, and draw the training set `also_shown`. All ranks call it.

    A data set too large to be checked at the start brings `usable(index)`, which leaves one out.
    """

    def batch_of(samples: Samples, indices: Sequence[int]) -> Batch:
        # No seed and no step in the key: every evaluation of every run sees the same samples.
        keys: list[Key] = [("held out", index) for index in indices]
        return read_batch(samples, indices, keys).to_device(accelerator.device)

    wanted = 10 * cfg.batch_size if cfg.val_samples is None else cfg.val_samples
    indices = evenly_spaced(len(held_out), wanted)
    share = indices[accelerator.process_index :: accelerator.num_processes]  # no padding; may be []
    longest = math.ceil(len(indices) / accelerator.num_processes)
    starts = range(0, longest, cfg.eval_batch_size)  # as many on every process
    usable = getattr(held_out, "usable", lambda index: True)

    with _evaluating(accelerator, scorer.model):
        rows = {}
        for start in progress(starts, "scoring", len(starts), show=accelerator.is_main_process):
            leave_if_stopping(accelerator)
            if not (chosen := [*filter(usable, share[start : start + cfg.eval_batch_size])]):
                continue
            batch = batch_of(held_out, chosen)
            columns = {name: x.cpu().double().numpy() for name, x in scorer.score(batch).items()}
            for row, index in enumerate(batch.indices):
                rows[index] = {name: column[row] for name, column in columns.items()}
        rows = dict(gather_object(list(rows.items())))
        if not (indices := sorted(rows)):
            raise UserError(f"none of the samples chosen from {held_out} can be scored.")
        table = {name: np.stack([rows[i][name] for i in indices]) for name in rows[indices[0]]}

        pictures = {}
        if accelerator.is_main_process:
            for name, samples in [("val", held_out), ("train", also_shown)]:
                if samples is not None:
                    shown = evenly_spaced(len(samples), min(_PICTURED, cfg.batch_size))
                    pictures[name] = scorer.panel(batch_of(samples, shown))
            pictures |= scorer.plots(table)
    return Report({"val/count": len(indices), **scorer.summarise(table)}, pictures, indices, table)


@contextmanager
def _evaluating(accelerator: Accelerator, model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]  # frozen parts differ
    model.eval()
    try:
        with torch.no_grad(), accelerator.autocast():
            yield
    finally:
        for module, training in modes:
            module.training = training
