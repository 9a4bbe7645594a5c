"""What a data set offers, and what a model is handed."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from common.randomness import Noise


class Samples(Protocol):
    """A data set. Its `str` says what was found."""

    def __len__(self) -> int: ...

    def sample(self, index: int, rng: np.random.Generator) -> Any:
        """Tensors that depend on the arguments alone: crops and flips must come from `rng`."""

    def name(self, index: int) -> str:
        """What to call a held-out sample in a table of scores."""


class Runs(NamedTuple):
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
