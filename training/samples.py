"""From a dataset to a batch on the device: reading samples, replacing bad ones, and packing."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import signature
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import recursively_apply, send_to_device
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from common.errors import FatalError, UserError, reason
from common.files import raise_if_fatal
from common.flags import reading_options
from common.logging import counted, warn_once
from common.sampling import (
    Batch,
    Key,
    Noise,
    SeededDataset,
    fork_global_generators,
    keyed_rng,
    recorded_bad_samples,
    report_bad_sample,
    seed_global_generators,
)

_MANY_TENSORS = 16  # a batch with more is packed, since each costs a copy to the device
_MAX_TRIES = 100  # bad samples in a row, after which the data as a whole is taken to be unreadable
_RECENT_SAMPLES = 1000  # over which the fraction of bad samples is measured
_FEW_BAD_SAMPLES = 10  # so many different ones never stop a run, however small the dataset is

Transform = Callable[[Any], Any]


class LoadingFailed(FatalError):
    """The data cannot be read any longer. Every rank raises it together, so the run can save."""


class BadSample(NamedTuple):
    """A sample that could not be read, and the faults of it and of any that were tried next."""

    number: int
    """Its index in the dataset."""
    problems: list[str]


class HostBatch(NamedTuple):
    """Samples that have been read, but are not yet on the device."""

    data: Any
    keys: list[Key]
    indices: list[int]

    def to_device(self, device: torch.device, batched_noise: bool = True) -> Batch:
        """Move the samples to the device, and give each its own seeded stream of noise."""
        return join_on_device([self], device, batched_noise)


def join_on_device(parts: Sequence[HostBatch], device: torch.device, batched_noise: bool) -> Batch:
    """Start copying the parts of a batch to the device, and join them there."""
    moved = []
    for data in (part.data for part in parts):
        if device.type == "mps":  # it has no float64, into which Python's floats are collated
            data = recursively_apply(lambda x: x.float() if x.dtype == torch.float64 else x, data)
        if device.type == "cuda":  # only a copy from pinned memory leaves the host free
            data = recursively_apply(lambda x: x.pin_memory() if is_plain(x) else x, data)
        data = send_to_device(data, device, non_blocking=device.type == "cuda")
        moved.append(unpack(data))
    noise = Noise([("noise", *key) for part in parts for key in part.keys], device, batched_noise)
    indices = [index for part in parts for index in part.indices]
    return Batch(_concatenate(moved) if len(moved) > 1 else moved[0], noise, indices)


def is_plain(x: Tensor) -> bool:
    """Whether a tensor is dense and on the CPU."""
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


def unpack(data: Any) -> Any:
    """Undo `pack`."""
    if not isinstance(data, _Packed):
        return data

    def view(slot: _Slot) -> Tensor | _Slot:
        if slot.buffer not in data.buffers:  # it belongs to a packed batch within this one
            return slot
        # With `data`, a write to one view does not make autograd distrust the others.
        flat = data.buffers[slot.buffer].narrow(0, slot.start, math.prod(slot.shape))
        return flat.view(slot.shape).data

    return recursively_apply(view, data.layout, test_type=lambda x: isinstance(x, _Slot))


def pack(data: Any, most: int = _MANY_TENSORS, name: str = "") -> Any:
    """`data` as a `_Packed` batch if it has over `most` tensors, and otherwise as it is.

    To pack what is packed already, give the outer one a `name`.
    """
    pieces: dict[str, list[Tensor]] = defaultdict(list)
    sizes: dict[str, int] = defaultdict(int)

    def place(x: Tensor) -> _Slot | Tensor:
        if not (is_plain(x) and x.is_contiguous()):
            return x
        buffer = f"{name}{x.dtype}"
        pieces[buffer].append(x.flatten())
        sizes[buffer] += x.numel()
        return _Slot(buffer, sizes[buffer] - x.numel(), tuple(x.shape))

    layout = recursively_apply(place, data)
    if sum(map(len, pieces.values())) <= most:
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
    with fork_global_generators():
        rows = [_read(samples, *each, transform) for each in zip(indices, keys, strict=True)]
        return _collate(samples, rows, keys, indices)


def read_usable(
    samples: SeededDataset,
    indices: Sequence[int],
    keys: list[Key],
    transform: Transform | None = None,
    replace: bool = False,
    ready: dict[Key, Any] | None = None,
) -> tuple[HostBatch | None, list[BadSample]]:
    """`read_batch`, but a sample that raises a `UserError` is left out or else replaced.

    The replacement follows from the sample's key alone, so it is the same on any number of ranks.
    Samples that have been read ahead are taken out of `ready`. Returns the batch, which is None if
    no sample is left, and the bad samples.
    """

    def read(index: int, key: Key) -> tuple[Any, Key, int] | None:
        own_key = key
        for attempt in count(1):
            try:
                return _read(samples, index, own_key, transform, ready), key, index
            except UserError as error:
                report_bad_sample(error)
                if replace and attempt == _MAX_TRIES:
                    raise FatalError(
                        f"{attempt} samples in a row cannot be read. The last: {error}"
                    ) from error
            except OSError as error:
                raise_if_fatal(error)
                raise
            if not replace:
                break
            own_key = (*key, "replacement", attempt)
            index = int(keyed_rng(*own_key).integers(len(samples)))
        return None

    found, bad = [], []
    with fork_global_generators():
        for index, key in zip(indices, keys, strict=True):
            with recorded_bad_samples() as problems:
                result = read(index, key)
            found += [result] if result else []
            bad += [BadSample(index, problems)] if problems else []
        return _collate(samples, *zip(*found, strict=True)) if found else None, bad


def _read(
    samples: SeededDataset,
    index: int,
    key: Key,
    transform: Transform | None,
    ready: dict[Key, Any] | None = None,
) -> Any:
    seed_global_generators("sample", *key)
    if ready and key in ready:
        row = ready.pop(key)
    else:
        row = samples.sample(index, keyed_rng("sample", *key))
    return transform(row) if transform else row


def _collate(
    samples: SeededDataset, rows: Sequence[Any], keys: Sequence[Key], indices: Sequence[int]
) -> HostBatch:
    return HostBatch(getattr(samples, "collate", default_collate)([*rows]), [*keys], [*indices])


def example_sample(dataset: Any) -> Any:
    """The middle sample of a dataset or, if that is bad, the next that can be read."""
    samples = as_seeded(dataset)
    for step in range(len(samples)):
        try:
            return samples.sample((len(samples) // 2 + step) % len(samples), keyed_rng("example"))
        except UserError as error:
            report_bad_sample(error)
    raise UserError(f"none of the {samples} can be read.")


class BadSampleLimit:
    """Names a run's bad samples, and tells when there are too many for it to go on."""

    def __init__(self, batch_size: int, max_fraction: float) -> None:
        self._batch_size, self._max_fraction = batch_size, max_fraction
        self._recent: deque[list[int]] = deque(maxlen=math.ceil(_RECENT_SAMPLES / batch_size))

    def check(self, bad: Sequence[BadSample]) -> None:
        """Take a step's bad samples, those of every rank, and raise if they are too many."""
        self._recent.append([sample.number for sample in bad])
        if not bad:
            return
        for problem in (problem for sample in bad for problem in sample.problems):
            warn_once(f"{problem} Another sample takes its place.")
        numbers = [number for step in self._recent for number in step]
        read = len(self._recent) * self._batch_size
        # Until there are enough samples, allow for four standard deviations of bad luck.
        allowed = self._max_fraction * read
        allowed += 4 * math.sqrt(allowed * max(0, 1 - read / _RECENT_SAMPLES))
        are_many = len({*numbers}) > _FEW_BAD_SAMPLES and len(numbers) > allowed
        if are_many and not reading_options().legacy:  # such a run began without this limit
            raise LoadingFailed(
                f"{len(numbers)} of the last {read:,} samples cannot be read. Repair or remove "
                f"their files, or raise --max-bad-fraction, which is {self._max_fraction:g}. "
                f"The last: {bad[-1].problems[0]}"
            )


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
