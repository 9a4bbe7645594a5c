"""Random draws that depend on a key alone: never on the rank, the worker or a global generator."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

Key = tuple[int | str, ...]

NoiseSource = Callable[[tuple[int, ...]], Tensor]
"""Gives standard normal draws of a shape whose first axis is the batch."""


def keyed_seed(*key: int | str) -> int:
    """63 bits that depend on every part of the key, and are the same on every machine."""
    text = "/".join(map(str, key)).encode(errors="surrogateescape")  # a name may not be UTF-8
    digest = hashlib.blake2b(text, digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def keyed_rng(*key: int | str) -> np.random.Generator:
    """A NumPy generator of its own for this key."""
    return np.random.default_rng(keyed_seed(*key))


class Noise:
    """A `NoiseSource` with one stream a sample, drawn on the device.

    A sample gets the same numbers whichever batch or process it lands in.
    """

    def __init__(self, keys: Iterable[Key], device: torch.device) -> None:
        self._device = device
        self._streams = [torch.Generator(device).manual_seed(keyed_seed(*key)) for key in keys]

    def __call__(self, shape: tuple[int, ...]) -> Tensor:
        """The next draws. With k times as many rows as samples, each sample gets k in a run."""
        noise = torch.empty(shape, device=self._device)
        shares = noise.unflatten(0, (len(self._streams), -1))
        for share, stream in zip(shares, self._streams, strict=True):
            share.normal_(generator=stream)
        return noise


def noise_or_default(noise: NoiseSource | None, like: Tensor) -> NoiseSource:
    """`noise`; or, for a user who gives none, draws from torch's own generator."""
    return noise or (lambda shape: torch.randn(shape, device=like.device))


class SeededDataset(Protocol):
    """A data set. Its `str` says what was found."""

    def __len__(self) -> int: ...

    def sample(self, index: int, rng: np.random.Generator) -> Any:
        """Tensors that depend on the arguments alone: crops and flips must come from `rng`."""

    def name(self, index: int) -> str:
        """What to call a held-out sample in a table of scores."""


class BlockShuffle(NamedTuple):
    """An order that suits a reader which decodes in sequence. A data set may have it as `runs`."""

    length: int = 1
    """Neighbouring samples that stay together."""
    lanes: int = 1
    """Runs that are read side by side, a sample from each in turn."""


class Batch(NamedTuple):
    """Samples on the device, with the noise that belongs to them."""

    data: Any
    noise: Noise
    indices: list[int]
