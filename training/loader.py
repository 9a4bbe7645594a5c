"""Loads each step's batch: the same samples and noise for any number of ranks or workers."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from inspect import signature
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from common.errors import UserError, reason, stop_signals
from common.logging import counted
from common.private_apis import shut_down_workers
from common.sampling import (
    Batch,
    BlockShuffle,
    Key,
    Noise,
    SeededDataset,
    fork_global_generators,
    keyed_rng,
    keyed_seed,
    seed_global_generators,
)
from training.options import Options

_PREFETCH = 12  # steps that workers read ahead, which hides a slow read such as a seek
_FEISTEL_ROUNDS = 6


@dataclass(frozen=True)
class Step:
    """One optimiser step: its position in the run, and this rank's shard of its batch."""

    number: int
    """The step's number, counted from 1."""
    total: int
    """The number of steps in the whole run."""
    per_epoch: float
    """The number of steps in an epoch."""
    seed: int
    micro_batches: list[Batch]

    def rng(self, purpose: str) -> np.random.Generator:
        """A generator for choices that apply to the whole batch. It is the same on every rank."""
        return keyed_rng("step", self.seed, self.number, purpose)


class HostBatch(NamedTuple):
    """Samples that have been read, but are not yet on the device."""

    data: Any
    keys: list[Key]
    indices: list[int]

    def to_device(self, device: torch.device) -> Batch:
        """Move the samples to the device, and give each its own seeded stream of noise."""
        data = send_to_device(self.data, device, non_blocking=device.type == "cuda")
        return Batch(data, Noise((("noise", *key) for key in self.keys), device), self.indices)


def read_batch(samples: SeededDataset, indices: Sequence[int], keys: list[Key]) -> HostBatch:
    """Read and collate samples, each with its own `rng` and global generators seeded by its key.

    A dataset whose samples differ in size supplies its own `collate` method.
    """
    rows = []
    with fork_global_generators():
        for index, key in zip(indices, keys, strict=True):
            seed_global_generators("sample", *key)
            rows.append(samples.sample(index, keyed_rng("sample", *key)))
        return HostBatch(getattr(samples, "collate", default_collate)(rows), keys, list(indices))


@dataclass
class _MapStyle:
    """A torch `Dataset`, or anything else with `__len__` and `__getitem__`."""

    dataset: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def __str__(self) -> str:
        return f"{counted(len(self), 'sample')} of {type(self.dataset).__name__}"

    def sample(self, index: int, rng: np.random.Generator) -> Any:
        return self.dataset[index]

    def name(self, index: int) -> str:
        return f"sample {index}"

    def collate(self, rows: list[Any]) -> Any:
        if hasattr(self.dataset, "collate"):
            return self.dataset.collate(rows)
        try:
            return default_collate(rows)
        except (TypeError, RuntimeError) as error:
            raise UserError(
                f"the {self} cannot be batched: {reason(error)}. Return tensors of one shape, or "
                "give the dataset a method `collate(samples)`."
            ) from error


def as_seeded(dataset: Any) -> SeededDataset:
    """A dataset of ours as it is, or a map-style one behind the same interface."""
    sample = getattr(dataset, "sample", None)
    if callable(sample) and (
        not hasattr(dataset, "__getitem__") or "rng" in signature(sample).parameters
    ):
        return dataset
    name = type(dataset).__name__
    if isinstance(dataset, IterableDataset) or not all(
        hasattr(dataset, method) for method in ("__len__", "__getitem__")
    ):
        hint = " Pass its `.dataset`." if isinstance(dataset, DataLoader) else ""
        raise UserError(
            f"a {name} cannot be resumed exactly: the data must be a map-style dataset, with "
            f"`__len__` and `__getitem__`.{hint}"
        )
    if not len(dataset):
        raise UserError(f"the {name} is empty.")
    return _MapStyle(dataset)


@dataclass
class _Shards(Dataset[list[HostBatch] | UserError]):
    """Maps a step number to this rank's micro-batches."""

    samples: SeededDataset
    seed: int
    batch_size: int
    positions: list[list[int]]  # in the global batch, for each micro-batch

    def __getitem__(self, step: int) -> list[HostBatch] | UserError:
        try:
            return self._read(step)
        except UserError as error:  # raised in a worker, it would get a traceback in its message
            return error

    def _read(self, step: int) -> list[HostBatch]:
        size, runs = len(self.samples), getattr(self.samples, "runs", BlockShuffle())
        first, samples = (step - 1) * self.batch_size, self.samples
        if hasattr(samples, "for_step"):  # it makes choices that apply to the whole batch
            samples = samples.for_step(step, keyed_rng("batch", self.seed, step))
        return [
            read_batch(
                samples,
                [sample_at(first + i, size, self.seed, runs) for i in positions],
                [(self.seed, step, i) for i in positions],
            )
            for positions in self.positions
        ]


def load_steps(
    accelerator: Accelerator, cfg: Options, samples: SeededDataset, numbers: range, total: int
) -> Generator[Step, None, None]:
    """Yield the steps with these numbers. Close the generator to end its workers.

    The loader is not given to `accelerator.prepare`, which would tie the data order to the number
    of ranks, and could only resume by replaying batches.
    """
    # (rank, micro-batch, sample): the position of each sample in the global batch
    positions = np.arange(cfg.batch_size).reshape(accelerator.num_processes, cfg.grad_accum, -1)
    loader = DataLoader(
        _Shards(samples, cfg.seed, cfg.batch_size, positions[accelerator.process_index].tolist()),
        batch_size=None,
        sampler=numbers,
        collate_fn=_identity,
        num_workers=cfg.workers,
        prefetch_factor=max(2, _PREFETCH // cfg.workers) if cfg.workers else None,
        worker_init_fn=_tie_to_parent,
        pin_memory=accelerator.device.type == "cuda",
        generator=torch.Generator(),  # or the loader would draw from the global one
    )
    shards: Any = iter(loader)
    try:
        for number, shard in zip(numbers, shards, strict=True):
            if isinstance(shard, UserError):
                raise shard
            batches = [batch.to_device(accelerator.device) for batch in shard]
            yield Step(number, total, len(samples) / cfg.batch_size, cfg.seed, batches)
    finally:
        if cfg.workers:  # a traceback may hold on to the loader, and no SIGTERM ends its workers
            shut_down_workers(shards)


def _identity(shard: Any) -> Any:
    return shard  # the default collate would search every key for an array to convert


def _tie_to_parent(worker: int) -> None:
    """Make a worker ignore stop signals, since its parent has yet to save, but exit with it."""
    for number in stop_signals():
        signal.signal(number, signal.SIG_IGN)

    def follow() -> None:
        parent = multiprocessing.parent_process()
        if parent:
            parent.join()
            os._exit(1)

    threading.Thread(target=follow, daemon=True).start()


def sample_at(position: int, size: int, seed: int, runs: BlockShuffle = BlockShuffle()) -> int:
    """The index of the sample at a position in a run's endless stream of shuffled epochs.

    Each epoch holds every sample once. With a block shuffle, blocks of neighbouring samples are
    shuffled as wholes, and the epoch is cut into lanes that are read in turn.
    """
    epoch, offset = divmod(position, size)
    shift, rounds = _hashes(seed, epoch)
    turn, lane = divmod(offset, runs.lanes)
    offset = lane * (size // runs.lanes) + min(lane, size % runs.lanes) + turn
    block, within = divmod(offset, runs.length)
    if block < size // runs.length:  # a shorter block may be left over, and comes last
        offset = _shuffled(block, size // runs.length, rounds) * runs.length + within
    # Rotating the whole order moves the blocks' boundaries from epoch to epoch.
    return (offset + shift) % size


@lru_cache(2)
def _hashes(seed: int, epoch: int) -> tuple[int, list[Callable[[int], int]]]:
    """An epoch's rotation and Feistel round functions. Each caches about sqrt(size) values."""
    rounds = (partial(keyed_seed, "order", seed, epoch, turn) for turn in range(_FEISTEL_ROUNDS))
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
