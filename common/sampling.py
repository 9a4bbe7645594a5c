"""Keyed randomness, and the dataset and batch types that use it.

Our random numbers depend only on a key, never on the rank, the worker or a global generator. For a
user's code that does draw from the global generators, those are seeded from keys too.
"""

import hashlib
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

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


class Noise:
    """A `NoiseSource` with one generator per sample, on the device.

    A sample gets the same noise whichever batch or rank it lands in.
    """

    def __init__(self, keys: Iterable[Key], device: torch.device) -> None:
        self._device = device
        self._generators = [torch.Generator(device).manual_seed(keyed_seed(*key)) for key in keys]

    def __call__(self, shape: tuple[int, ...]) -> Tensor:
        """Sample noise. With k times as many rows as samples, each gets k consecutive rows."""
        noise = torch.empty(shape, device=self._device)
        per_sample = noise.unflatten(0, (len(self._generators), -1))
        for rows, generator in zip(per_sample, self._generators, strict=True):
            rows.normal_(generator=generator)
        return noise


def noise_or_default(noise: NoiseSource | None, like: Tensor) -> NoiseSource:
    """Return `noise`, or if it is None, a source that uses torch's global generator."""
    return noise or (lambda shape: torch.randn(shape, device=like.device))


class SeededDataset(Protocol):
    """A dataset whose samples take an explicit generator. Its `str` describes the data."""

    def __len__(self) -> int: ...

    def sample(self, index: int, rng: np.random.Generator) -> Any:
        """Load a sample, which depends only on the arguments: crops and flips must use `rng`."""

    def name(self, index: int) -> str:
        """The name of a validation sample in a table of per-sample scores."""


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
