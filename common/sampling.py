"""Keyed randomness: seeds, noise and the order of the samples, and the types that use them.

Our random numbers depend only on a key, never on the rank, the worker or a global generator. For a
user's code that does draw from the global generators, those are seeded from keys too.
"""

import hashlib
import math
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from common.errors import UserError
from common.files import raise_if_fatal
from common.logging import warn_from_any_rank
from common.private_apis import uncompiled

_FEISTEL_ROUNDS = 6
_SMALL_NOISE = 2**14  # values for each sample that the host draws in a negligible time

Key = tuple[int | str, ...]

NoiseSource = Callable[[tuple[int, ...]], Tensor]
"""A function that samples standard normal noise of a given shape, whose first axis is the batch."""


def keyed_seed(*key: int | str) -> int:
    """A 63-bit seed that depends on every part of the key, and is the same on every machine."""
    text = "/".join(map(str, key)).encode(errors="surrogateescape")  # a name may not be UTF-8
    digest = hashlib.blake2b(text, digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def keyed_rng(*key: int | str) -> np.random.Generator:
    """A new NumPy generator, seeded from the key."""
    return np.random.default_rng(keyed_seed(*key))


def seed_global_generators(*key: int | str, device: torch.device | None = None) -> None:
    """Seed Python's, NumPy's and torch's global generators, and that of `device`, from a key."""
    seed = keyed_seed(*key)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed >> 31)  # or its stream would be NumPy's
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def fork_global_generators() -> Iterator[None]:
    """Restore the global generators on the CPU to their present states when the block ends."""
    python, numpy, pytorch = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(pytorch)


def upload(x: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to a device. Unlike a plain `to`, it does not wait for a GPU's queued work."""
    if x.is_cpu and device.type == "cuda":
        return x.pin_memory().to(device, non_blocking=True)
    return x.to(device)


class Noise:
    """A `NoiseSource` that gives a sample the same noise, whichever batch or rank it lands in.

    On an accelerator, the number of kernels does not grow with the batch: small noise is drawn on
    the host, and is the same as a CPU run's, and large noise is hashed on the device. Without
    `batched`, each sample has a generator on the device, and so a kernel of its own.
    """

    def __init__(self, keys: Iterable[Key], device: torch.device, batched: bool = True) -> None:
        self._seeds, self._device = [keyed_seed(*key) for key in keys], device
        self._batched = batched and device.type != "cpu"
        self._generators: list[torch.Generator] = []
        self._words_used = 0

    @uncompiled
    def __call__(self, shape: tuple[int, ...]) -> Tensor:
        """Sample noise. With k times as many rows as samples, each gets k consecutive rows."""
        count = math.prod(shape) // len(self._seeds)
        if self._batched and count > _SMALL_NOISE:
            return self._hashed(count).reshape(shape)
        device = torch.device("cpu") if self._batched else self._device
        if not self._generators:
            self._generators = [torch.Generator(device).manual_seed(x) for x in self._seeds]
        noise = torch.empty(shape, device=device)
        per_sample = noise.unflatten(0, (len(self._seeds), -1))
        for rows, generator in zip(per_sample, self._generators, strict=True):
            rows.normal_(generator=generator)
        return upload(noise, self._device)

    def _hashed(self, count: int) -> Tensor:
        """The next `count` values of each sample's stream, as (samples, count)."""
        first = self._words_used + 1
        self._words_used += (count + 1) // 2
        counters = torch.arange(first, self._words_used + 1, device=self._device)
        words = _split_mix(upload(torch.tensor(self._seeds), self._device)[:, None], counters)
        # Each half of a word gives 24 bits: a uniform value in (-1, 1), and from that a normal one.
        uniform = (words.view(torch.int32)[:, :count] >> 8).add(0.5).mul_(2**-23)
        return uniform.erfinv_().mul_(math.sqrt(2))


def _split_mix(seeds: Tensor, counters: Tensor) -> Tensor:
    """The outputs with these numbers of SplitMix64 (Steele et al., 2014), as signed integers."""
    x = seeds + counters * (0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, None)]:
        mask = torch.tensor(2 ** (64 - shift) - 1)  # it makes the shift a logical one
        x ^= (x >> shift).bitwise_and_(mask)
        if factor:
            x *= factor - 2**64
    return x


def noise_or_default(noise: NoiseSource | None, like: Tensor) -> NoiseSource:
    """Return `noise`, or if it is None, a source that uses torch's global generator."""
    return noise or (lambda shape: torch.randn(shape, device=like.device))


class SeededDataset(Protocol):
    """A dataset whose samples take an explicit generator. Its `str` describes the data."""

    def __len__(self) -> int: ...

    def sample(self, index: int, rng: np.random.Generator) -> Any:
        """Load a sample, which depends only on the arguments: crops and flips must use `rng`.

        A corrupt sample raises a `UserError`, and a run then takes another in its place.
        """

    def name(self, index: int) -> str:
        """The name of a validation sample in a table of per-sample scores."""


_problems: ContextVar[list[str] | None] = ContextVar("problems", default=None)


def report_bad_sample(problem: UserError) -> None:
    """Name a sample that is passed over: to the run that is reading it, or else in a warning."""
    raise_if_fatal(problem)
    problems = _problems.get()
    if problems is None:
        warn_from_any_rank(f"{problem} The sample is skipped.")
    else:
        problems.append(str(problem))


@contextmanager
def recorded_bad_samples() -> Iterator[list[str]]:
    """Yield a list that receives what `report_bad_sample` is told within the `with` block."""
    problems: list[str] = []
    token = _problems.set(problems)
    try:
        yield problems
    finally:
        _problems.reset(token)


class BlockShuffle(NamedTuple):
    """Shuffling in blocks, for readers that decode sequentially. A dataset sets it as `runs`."""

    length: int = 1
    """Number of consecutive samples in a block."""
    lanes: int = 1
    """Number of blocks that are interleaved, with one sample taken from each in turn."""


class Batch(NamedTuple):
    """A batch of samples on the device, with their noise source and dataset indices."""

    data: Any
    noise: Noise
    indices: list[int]


def to_float_images(images: Tensor) -> Tensor:
    """Images as floats in 0..1. Integers are divided by 255, and floats are already in range."""
    return images.float() if images.is_floating_point() else images / 255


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
