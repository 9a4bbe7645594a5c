"""A step's batch: the same samples and noise for any process count, worker count or start."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, Dataset, default_collate

from common.errors import UserError, stop_signals
from common.private_apis import shut_down_workers
from common.sampling import Batch, BlockShuffle, Key, Noise, SeededDataset, keyed_rng, keyed_seed
from training.options import Options

_AHEAD = 12  # steps that workers read in advance, so that a slow one, such as a seek, is hidden

_ROUNDS = 6


@dataclass(frozen=True)
class Step:
    """One optimiser step: where it stands in the run, and this process's share of its batch."""

    number: int
    """Counted from 1."""
    total: int
    per_epoch: float
    seed: int
    micro_batches: list[Batch]

    def rng(self, purpose: str) -> np.random.Generator:
        """For a choice that holds for the whole batch: every process draws the same."""
        return keyed_rng("step", self.seed, self.number, purpose)


class HostBatch(NamedTuple):
    """Samples that have been read, but are not yet on the device."""

    data: Any
    keys: list[Key]
    indices: list[int]

    def to_device(self, device: torch.device) -> Batch:
        """Move the samples, and give each its stream of noise."""
        data = send_to_device(self.data, device, non_blocking=device.type == "cuda")
        return Batch(data, Noise((("noise", *key) for key in self.keys), device), self.indices)


def read_batch(samples: SeededDataset, indices: Sequence[int], keys: list[Key]) -> HostBatch:
    """Read samples, each with the random draws of its key.

    A data set whose samples differ in size brings a `collate` method.
    """
    rows = [samples.sample(i, keyed_rng("sample", *k)) for i, k in zip(indices, keys, strict=True)]
    return HostBatch(getattr(samples, "collate", default_collate)(rows), keys, list(indices))


@dataclass
class _Shares(Dataset[list[HostBatch] | UserError]):
    """For a step number, the micro-batches of one process."""

    samples: SeededDataset
    seed: int
    batch_size: int
    places: list[list[int]]  # in the global batch, by micro-batch

    def __getitem__(self, step: int) -> list[HostBatch] | UserError:
        try:
            return self._read(step)
        except UserError as error:  # raised in a worker, it would get a traceback in its message
            return error

    def _read(self, step: int) -> list[HostBatch]:
        size, runs = len(self.samples), getattr(self.samples, "runs", BlockShuffle())
        first, samples = (step - 1) * self.batch_size, self.samples
        if hasattr(samples, "for_step"):  # it has choices that hold for the whole batch
            samples = samples.for_step(step, keyed_rng("batch", self.seed, step))
        return [
            read_batch(
                samples,
                [sample_at(first + place, size, self.seed, runs) for place in places],
                [(self.seed, step, place) for place in places],
            )
            for places in self.places
        ]


def load_steps(
    accelerator: Accelerator, cfg: Options, samples: SeededDataset, numbers: range, total: int
) -> Generator[Step, None, None]:
    """The steps with these numbers. Close it, or its workers stay.

    The loader is not prepared: Accelerate's would tie the order to the process count, and
    could only resume by replaying.
    """
    places = np.arange(cfg.batch_size).reshape(accelerator.num_processes, cfg.grad_accum, -1)
    loader = DataLoader(
        _Shares(samples, cfg.seed, cfg.batch_size, places[accelerator.process_index].tolist()),
        batch_size=None,
        sampler=numbers,
        collate_fn=_as_it_is,
        num_workers=cfg.workers,
        prefetch_factor=max(2, _AHEAD // cfg.workers) if cfg.workers else None,
        worker_init_fn=_tie_to_parent,
        pin_memory=accelerator.device.type == "cuda",
        generator=torch.Generator(),  # or the loader would draw from the global one
    )
    shares: Any = iter(loader)
    try:
        for number, share in zip(numbers, shares, strict=True):
            if isinstance(share, UserError):
                raise share
            batches = [batch.to_device(accelerator.device) for batch in share]
            yield Step(number, total, len(samples) / cfg.batch_size, cfg.seed, batches)
    finally:
        if cfg.workers:  # a traceback may hold on to the loader, and no SIGTERM ends its workers
            shut_down_workers(shares)


def _as_it_is(share: Any) -> Any:
    return share  # the default would look at every key for an array to convert


def _tie_to_parent(worker: int) -> None:
    """A worker outlives a signal, since its parent has yet to save; but never that parent."""
    for number in stop_signals():
        signal.signal(number, signal.SIG_IGN)

    def follow() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=follow, daemon=True).start()


def sample_at(position: int, size: int, seed: int, runs: BlockShuffle = BlockShuffle()) -> int:
    """The sample at a position in a run's endless stream of shuffled epochs.

    Each epoch holds every sample once. It is shuffled as whole runs of neighbours, and then cut
    into as many lanes as are read side by side.
    """
    epoch, offset = divmod(position, size)
    shift, rounds = _hashes(seed, epoch)
    turn, lane = divmod(offset, runs.lanes)
    offset = lane * (size // runs.lanes) + min(lane, size % runs.lanes) + turn
    run, within = divmod(offset, runs.length)
    if run < size // runs.length:  # a shorter run is left over, and comes last
        offset = _shuffled(run, size // runs.length, rounds) * runs.length + within
    # Turning the whole order gives the runs other ends in each epoch.
    return (offset + shift) % size


@lru_cache(2)
def _hashes(seed: int, epoch: int) -> tuple[int, list[Callable[[int], int]]]:
    """An epoch's shift and rounds. A round keeps its results: about the root of the size."""
    rounds = (partial(keyed_seed, "order", seed, epoch, turn) for turn in range(_ROUNDS))
    return keyed_seed("turn", seed, epoch), [*map(cache, rounds)]


def _shuffled(index: int, size: int, rounds: list[Callable[[int], int]]) -> int:
    """Where a keyed permutation of `range(size)` sends `index`, without building the permutation.

    A Feistel network permutes the next power of four; results outside the range are fed in again.
    """
    half = ((size - 1).bit_length() + 1) // 2
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for hashed in rounds:
            left, right = right, left ^ (hashed(right) & mask)
        index = left << half | right
        if index < size:
            return index
