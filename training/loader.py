"""Loads each step's batch: the same samples and noise for any number of ranks or workers."""

import math
import multiprocessing
import os
import re
import signal
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply
from torch.utils.data import DataLoader, Dataset, get_worker_info

from common.errors import UserError, signal_handlers, stop_signals
from common.logging import warn_from_any_rank
from common.private_apis import raise_if_worker_died, shut_down_workers
from common.sampling import Batch, BlockShuffle, Key, SeededDataset, keyed_rng, sample_at
from training.options import Options
from training.samples import (
    BadSample,
    HostBatch,
    Transform,
    is_plain,
    join_on_device,
    pack,
    read_usable,
    unpack,
)

_PREFETCH = 12  # steps that workers read ahead, which hides a slow read such as a seek
_MAX_SHARED = 6  # tensors in which a worker sends a step, since each costs a file descriptor
_MAX_RESTARTS = 3  # of workers that die, before one of them has read `_SETTLED` items
_SETTLED = 100
_KILLED = re.compile(r"exited unexpectedly|killed by signal: (?!Bus)")  # Bus: no shared memory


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
    bad_samples: list[BadSample] = field(default_factory=list, kw_only=True)
    """The samples of this rank that could not be read. Others have taken their places."""

    def rng(self, purpose: str) -> np.random.Generator:
        """A generator for choices that apply to the whole batch. It is the same on every rank."""
        return keyed_rng("step", self.seed, self.number, purpose)


class _Shard(NamedTuple):
    """A part of each of a step's micro-batches, and the samples that were replaced in them."""

    batches: list[HostBatch]
    bad: list[BadSample]


@dataclass
class _Shards(Dataset[Any]):
    """This rank's micro-batches for each step, each cut into `parts` that are read separately.

    Item `step * parts + part` is a `_Shard`, perhaps packed, or else the `UserError` of reading it.
    """

    samples: SeededDataset
    transform: Transform | None
    seed: int
    batch_size: int
    positions: list[list[int]]  # in the global batch, for each micro-batch
    packs: bool
    parts: int
    last_step: int = 0  # up to which runs of samples are read ahead
    _ahead: dict[Key, Any] = field(default_factory=dict)

    def __getitem__(self, item: int) -> Any:
        try:
            batches, bad = self._read(*divmod(item, self.parts))
        except UserError as error:  # raised in a worker, it would get a traceback in its message
            return error
        if self.packs:
            batches = [batch._replace(data=pack(batch.data)) for batch in batches]
        if not get_worker_info():
            return _Shard(batches, bad)
        packed = pack(_Shard(batches, bad), _MAX_SHARED, "shard ")
        # Left to the queue's thread, a failure would hang the loader.
        recursively_apply(lambda x: x.share_memory_() if is_plain(x) else x, packed)
        return packed

    def _index(self, step: int, position: int) -> int:
        runs = getattr(self.samples, "runs", BlockShuffle())
        first = (step - 1) * self.batch_size
        return sample_at(first + position, len(self.samples), self.seed, runs)

    def _read(self, step: int, part: int) -> _Shard:
        samples, shard = self.samples, _Shard([], [])
        if hasattr(samples, "for_step"):  # it makes choices that apply to the whole batch
            samples = samples.for_step(step, keyed_rng("batch", self.seed, step))
        for positions in (np.array_split(x, self.parts)[part].tolist() for x in self.positions):
            indices = [self._index(step, i) for i in positions]
            keys: list[Key] = [(self.seed, step, i) for i in positions]
            for position in positions if getattr(samples, "whole_runs", False) else ():
                self._read_run(step, position)
            batch, bad = read_usable(
                samples, indices, keys, self.transform, replace=True, ready=self._ahead
            )
            assert batch is not None
            shard.batches.append(batch)
            shard.bad.extend(bad)
        return shard

    def _read_run(self, step: int, position: int) -> None:
        """Read a sample and its neighbours, which later steps take at the same position."""
        runs = getattr(self.samples, "runs", BlockShuffle())
        if (self.seed, step, position) in self._ahead or runs.lanes % self.batch_size:
            return
        steps = range(step, self.last_step + 1, runs.lanes // self.batch_size)
        with suppress(UserError, OSError):  # it is raised again when that sample's turn comes
            for later, index in zip(steps[: runs.length], count(self._index(step, position))):
                if self._index(later, position) != index:
                    break
                key = self.seed, later, position
                self._ahead[key] = self.samples.sample(index, keyed_rng("sample", *key))


def _share_lanes(runs: BlockShuffle, cfg: Options, processes: int) -> tuple[int, int]:
    """How workers share a block shuffle's lanes, so that no two of them decode the same frames.

    A lane recurs at one position of the batch, every few steps. So `turns` teams take steps in
    turn, and a team's workers each read one of `parts` of the batch. Returns the fastest such pair.
    """
    period, size = runs.lanes // cfg.batch_size, cfg.batch_size // processes // cfg.grad_accum
    choices = [
        (turns, parts)
        for turns in range(period, 0, -1)
        for parts in range(1, min(size, cfg.workers // turns) + 1)
        if period % turns == 0
    ]
    return min(choices, key=lambda x: (math.ceil(size / x[1]) / x[0], x[0] * x[1]), default=(1, 1))


def lanes_per_worker(runs: BlockShuffle, cfg: Options, processes: int) -> int:
    """The most lanes of a block shuffle that one worker reads side by side."""
    turns, parts = _share_lanes(runs, cfg, processes)
    size = math.ceil(cfg.batch_size / processes / cfg.grad_accum / parts)
    return math.ceil(runs.lanes / cfg.batch_size / turns) * size * cfg.grad_accum


def load_steps(
    accelerator: Accelerator,
    cfg: Options,
    samples: SeededDataset,
    numbers: range,
    total: int,
    transform: Transform | None = None,
    batched_noise: bool = True,
) -> Generator[Step, None, None]:
    """Yield the steps with these numbers. Close the generator to end its workers.

    The loader is not given to `accelerator.prepare`, which would tie the data order to the number
    of ranks, and could only resume by replaying batches.
    """
    device, processes = accelerator.device, accelerator.num_processes
    # (rank, micro-batch, sample): the position of each sample in the global batch
    everyone = np.arange(cfg.batch_size).reshape(processes, cfg.grad_accum, -1)
    positions = everyone[accelerator.process_index].tolist()
    workers, parts, runs = cfg.workers, 1, getattr(samples, "runs", BlockShuffle())
    in_lanes = runs.lanes > 1 and runs.lanes % cfg.batch_size == 0
    if workers and in_lanes and numbers.step == 1 and not hasattr(samples, "collate"):
        turns, parts = _share_lanes(runs, cfg, processes)
        workers = turns * parts
    packs = bool(workers) or device.type != "cpu"
    shards = _Shards(samples, transform, cfg.seed, cfg.batch_size, positions, packs, parts)
    shards.last_step = numbers.stop - 1

    items = numbers if parts == 1 else range(numbers.start * parts, numbers.stop * parts)
    with closing(_read_or_fall_back(shards, items, workers, device.type == "cuda")) as results:
        for number in numbers:
            by_part = [next(results) for _ in range(parts)]
            by_batch = zip(*(shard.batches for shard in by_part), strict=True)
            batches = [join_on_device(each, device, batched_noise) for each in by_batch]
            bad = [sample for shard in by_part for sample in shard.bad]
            per_epoch = len(samples) / cfg.batch_size
            yield Step(number, total, per_epoch, cfg.seed, batches, bad_samples=bad)


def _read_or_fall_back(
    shards: _Shards, items: Sequence[int], workers: int, pin: bool
) -> Generator[_Shard, None, None]:
    """Yield the items, whatever happens to the workers, since anyone can read the same ones again.

    Workers that are killed start again. If they fail otherwise or often, this process reads on.
    """
    done, restarts, failure = 0, 0, ""
    while workers:
        began = done
        try:
            with closing(_read(shards, items[done:], workers, pin)) as results:
                for result in results:
                    yield result
                    done += 1
            return
        except UserError:
            raise
        except Exception as error:
            failure = str(error).strip().rpartition("\n")[2].rstrip(". ") or type(error).__name__
            is_killed = isinstance(error, ConnectionError | EOFError) or _KILLED.search(failure)
        restarts = 1 if done - began >= _SETTLED else restarts + 1
        if not is_killed or restarts > _MAX_RESTARTS:
            break
        warn_from_any_rank(
            f"a loader worker has died ({failure}), so the workers start again. If memory is "
            "short, lower --workers."
        )
    for result in _read(shards, items[done:], 0, pin):
        if failure:  # only now, since a fault of the dataset itself has just been raised again
            warn_from_any_rank(
                f"the loader's workers failed ({failure}), so the run goes on as with --workers 0. "
                "Workers need a dataset that pickles and stays off the GPU, and shared memory: in "
                "Docker, raise --shm-size."
            )
            failure = ""
        yield result


def _read(
    shards: _Shards, items: Sequence[int], workers: int, pin: bool
) -> Generator[_Shard, None, None]:
    loader = DataLoader(
        shards,
        batch_size=None,
        sampler=items,
        collate_fn=_identity,
        num_workers=workers,
        prefetch_factor=max(2, _PREFETCH * shards.parts // workers) if workers else None,
        worker_init_fn=_tie_to_parent,
        pin_memory=pin and workers > 0,  # in a thread of its own
        generator=torch.Generator(),  # or the loader would draw from the global one
    )
    with closing(_from_workers(iter(loader)) if workers else (x for x in loader)) as results:
        for result in results:
            if isinstance(result, UserError):
                raise result
            yield unpack(result)


def _from_workers(results: Iterator[Any]) -> Generator[Any, None, None]:
    """Yield a loader's results. A worker's death is raised here, not in the middle of a step."""
    is_waiting = False

    def check(*_: object) -> None:
        if is_waiting:
            raise_if_worker_died()

    with signal_handlers([signal.SIGCHLD] if hasattr(signal, "SIGCHLD") else [], check):
        try:
            while True:
                is_waiting = True
                check()
                result = next(results, None)
                is_waiting = False
                if result is None:
                    return
                yield result
        finally:  # a traceback may hold on to the loader, and no SIGTERM ends its workers
            is_waiting = False
            shut_down_workers(results)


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
