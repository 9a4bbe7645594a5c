"""Loads each step's batch: the same samples and noise for any number of ranks or workers."""

import math
import multiprocessing
import os
import signal
import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply, send_to_device
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate, get_worker_info

from common.errors import UserError, reason, stop_signals
from common.logging import counted, log
from common.private_apis import shut_down_workers
from common.sampling import (
    Batch,
    BlockShuffle,
    Key,
    Noise,
    SeededDataset,
    fork_global_generators,
    keyed_rng,
    sample_at,
    seed_global_generators,
)
from training.options import Options

_PREFETCH = 12  # steps that workers read ahead, which hides a slow read such as a seek
_MANY_TENSORS = 16  # a batch with more is packed, since each costs a file descriptor and a copy

Transform = Callable[[Any], Any]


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

    def to_device(self, device: torch.device, batched_noise: bool = True) -> Batch:
        """Move the samples to the device, and give each its own seeded stream of noise."""
        return _to_device([self], device, batched_noise)


def _to_device(parts: Sequence[HostBatch], device: torch.device, batched_noise: bool) -> Batch:
    """Start copying the parts of a batch to the device, and join them there."""
    moved = []
    for data in (part.data for part in parts):
        if device.type == "mps":  # it has no float64, into which Python's floats are collated
            data = recursively_apply(lambda x: x.float() if x.dtype == torch.float64 else x, data)
        if device.type == "cuda":  # only a copy from pinned memory leaves the host free
            data = recursively_apply(lambda x: x.pin_memory() if _is_plain(x) else x, data)
        data = send_to_device(data, device, non_blocking=device.type == "cuda")
        moved.append(data.unpack() if isinstance(data, _Packed) else data)
    noise = Noise([("noise", *key) for part in parts for key in part.keys], device, batched_noise)
    indices = [index for part in parts for index in part.indices]
    return Batch(_concatenate(moved) if len(moved) > 1 else moved[0], noise, indices)


def _is_plain(x: Tensor) -> bool:
    return x.is_cpu and x.layout == torch.strided


def _concatenate(parts: Sequence[Any]) -> Any:
    """Join the results of `default_collate` along the batch axis."""
    first = parts[0]
    if isinstance(first, Tensor):
        return torch.cat(list(parts))
    if isinstance(first, Mapping):
        return {key: _concatenate([part[key] for part in parts]) for key in first}
    if all(isinstance(item, str | bytes) for item in first):
        return [item for part in parts for item in part]
    fields = map(_concatenate, zip(*parts, strict=True))
    return getattr(first, "_make", type(first))(fields)


@dataclass
class _Slot:
    """Where one of a packed batch's tensors is."""

    buffer: str
    start: int
    shape: tuple[int, ...]


class _Packed(NamedTuple):
    """A batch of many tensors, such as a list of samples, with one flat buffer for each dtype."""

    layout: Any
    buffers: dict[str, Tensor]

    def unpack(self) -> Any:
        def view(slot: _Slot) -> Tensor:
            # With `data`, a write to one view does not make autograd distrust the others.
            flat = self.buffers[slot.buffer].narrow(0, slot.start, math.prod(slot.shape))
            return flat.view(slot.shape).data

        return recursively_apply(view, self.layout, test_type=lambda x: isinstance(x, _Slot))


def _pack(data: Any) -> Any:
    """`data` as a `_Packed` batch if it has many tensors, and otherwise as it is."""
    pieces: dict[str, list[Tensor]] = defaultdict(list)
    sizes: dict[str, int] = defaultdict(int)

    def place(x: Tensor) -> _Slot | Tensor:
        if not (_is_plain(x) and x.is_contiguous()):
            return x
        buffer = str(x.dtype)
        pieces[buffer].append(x.flatten())
        sizes[buffer] += x.numel()
        return _Slot(buffer, sizes[buffer] - x.numel(), tuple(x.shape))

    layout = recursively_apply(place, data)
    if sum(map(len, pieces.values())) <= _MANY_TENSORS:
        return data
    return _Packed(layout, {buffer: torch.cat(tensors) for buffer, tensors in pieces.items()})


def read_batch(
    samples: SeededDataset,
    indices: Sequence[int],
    keys: list[Key],
    transform: Transform | None = None,
) -> HostBatch:
    """Read and collate samples, each with its own `rng` and global generators seeded by its key.

    A dataset whose samples differ in size supplies its own `collate` method.
    """
    rows = []
    with fork_global_generators():
        for index, key in zip(indices, keys, strict=True):
            seed_global_generators("sample", *key)
            row = samples.sample(index, keyed_rng("sample", *key))
            rows.append(transform(row) if transform else row)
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
    """This rank's micro-batches for each step, each cut into `parts` that are read separately.

    Item `step * parts + part` has that part of every micro-batch.
    """

    samples: SeededDataset
    transform: Transform | None
    seed: int
    batch_size: int
    positions: list[list[int]]  # in the global batch, for each micro-batch
    packs: bool
    parts: int

    def __getitem__(self, item: int) -> list[HostBatch] | UserError:
        try:
            batches = self._read(*divmod(item, self.parts))
        except UserError as error:  # raised in a worker, it would get a traceback in its message
            return error
        if self.packs:
            batches = [batch._replace(data=_pack(batch.data)) for batch in batches]
        if get_worker_info():  # left to the queue's thread, a failure would hang the loader
            recursively_apply(lambda x: x.share_memory_() if _is_plain(x) else x, batches)
        return batches

    def _read(self, step: int, part: int) -> list[HostBatch]:
        size, runs = len(self.samples), getattr(self.samples, "runs", BlockShuffle())
        first, samples = (step - 1) * self.batch_size, self.samples
        if hasattr(samples, "for_step"):  # it makes choices that apply to the whole batch
            samples = samples.for_step(step, keyed_rng("batch", self.seed, step))
        return [
            read_batch(
                samples,
                [sample_at(first + i, size, self.seed, runs) for i in positions],
                [(self.seed, step, i) for i in positions],
                self.transform,
            )
            for positions in (np.array_split(x, self.parts)[part].tolist() for x in self.positions)
        ]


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

    items = numbers if parts == 1 else range(numbers.start * parts, numbers.stop * parts)
    with closing(_read_or_fall_back(shards, items, workers, device.type == "cuda")) as results:
        for number in numbers:
            by_part = [next(results) for _ in range(parts)]
            batches = [_to_device(x, device, batched_noise) for x in zip(*by_part, strict=True)]
            yield Step(number, total, len(samples) / cfg.batch_size, cfg.seed, batches)


def _read_or_fall_back(
    shards: _Shards, items: Sequence[int], workers: int, pin: bool
) -> Generator[list[HostBatch], None, None]:
    """Yield the items. If the workers fail, this process reads the rest, which are the same."""
    read, done = partial(_read, shards, pin=pin), 0
    try:
        with closing(read(items, workers)) as results:
            for result in results:
                yield result
                done += 1
        return
    except Exception as error:
        if isinstance(error, UserError) or not workers:
            raise
        failure = str(error).strip().rpartition("\n")[2].rstrip(".") or type(error).__name__
    for result in read(items[done:], 0):
        if failure:  # only now, since a fault of the dataset itself has just been raised again
            log.warning(
                f"the loader's workers failed ({failure}), so the run goes on as with --workers 0. "
                "Workers need a dataset that pickles and stays off the GPU, and shared memory: in "
                "Docker, raise --shm-size."
            )
            failure = ""
        yield result


def _read(
    shards: _Shards, items: Sequence[int], workers: int, pin: bool
) -> Generator[list[HostBatch], None, None]:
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
    results: Any = iter(loader)
    try:
        for result in results:
            if isinstance(result, UserError):
                raise result
            yield result
    finally:
        if workers:  # a traceback may hold on to the loader, and no SIGTERM ends its workers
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
