"""Which part of the data is trained on and which is held out, and how parts are indexed."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from data.files import warn_of_copies

_TRAIN = ("train", "training")
_HELD_OUT = ("val", "valid", "validation", "test", "testing", "t10k")  # in order of preference


class _InSplit(Protocol):
    @property
    def split(self) -> str: ...


T = TypeVar("T")
S = TypeVar("S", bound=_InSplit)
Source = TypeVar("Source")
Dataset = TypeVar("Dataset")

Splits = tuple[Callable[[], T], Callable[[], T] | None]
"""Functions that load the training part of some data and, if it has one, the validation part."""
Divided = tuple[Callable[[], T], Callable[[], T]]
"""`Splits` that have both parts."""


class SplitPolicy(Generic[Source, Dataset]):
    """The one rule for splitting data, which a subclass applies to its own kind.

    The validation set is the first of these that exists:

    1. `--val-data`: its own validation split if it has one, and otherwise all of it.
    2. The scenes that `--val-scenes` names, or else the validation split that `--data` declares.
    3. Every ninth item of `--data`.

    Nothing is read until `train` or `val` is used, so scoring on `--val-data` needs no `--data`.
    """

    def _find_data(self) -> Splits[Source]:
        """Find `--data`, divided by `--val-scenes` or by its own split."""
        raise NotImplementedError

    def _find_val_data(self) -> Splits[Source] | None:
        """Find `--val-data`, if it was given."""
        raise NotImplementedError

    def _open(self, source: Source, training: bool) -> Dataset:
        """Make a dataset of all of `source`."""
        raise NotImplementedError

    def _divide(self, source: Source) -> Divided[Dataset]:
        """Hold out every ninth item of `source`, or a part of its only item."""
        raise NotImplementedError

    def _files(self, dataset: Dataset) -> Iterable[Path]:
        """A file of each item of a dataset, by which copies of it can be recognised."""
        return ()

    @cached_property
    def train(self) -> Dataset:
        """The training set."""
        if self._validation is None:
            return self._opened("train", self._divided[0]())
        return self._opened("train", self._open(self._training_source, training=True))

    @cached_property
    def val(self) -> Dataset:
        """The validation set."""
        if self._validation is None:
            return self._opened("val", self._divided[1]())
        return self._opened("val", self._open(self._validation(), training=False))

    def _opened(self, name: str, dataset: Dataset) -> Dataset:
        """Return the set called `name`. If the other one is open too, compare their files."""
        sets = vars(self) | {name: dataset}
        if "train" in sets and "val" in sets:
            warn_of_copies(self._files(sets["train"]), self._files(sets["val"]))
        return dataset

    @cached_property
    def _data(self) -> Splits[Source]:
        return self._find_data()

    @cached_property
    def _val_data(self) -> Callable[[], Source] | None:
        found = self._find_val_data()
        return None if found is None else found[1] or found[0]

    @property
    def _validation(self) -> Callable[[], Source] | None:
        return self._val_data or self._data[1]

    @cached_property
    def _training_source(self) -> Source:
        return self._data[0]()

    @cached_property
    def _divided(self) -> Divided[Dataset]:
        return self._divide(self._training_source)


def as_splits(train: list[T], val: list[T]) -> Splits[list[T]]:
    """`Splits` of items that are already listed. An empty `val` means no validation split."""
    return lambda: train, (lambda: val) if val else None


def every_ninth(count: int) -> tuple[list[int], list[int]]:
    """Training and validation indices: every ninth is held out, or the last of fewer than nine."""
    held_out = range(min(8, count - 1), count, 9)
    return [i for i in range(count) if i not in held_out], list(held_out)


def declared_split(named: Iterable[tuple[str, T]]) -> tuple[list[T], list[T]] | None:
    """Group (split name, item) pairs into training and validation items. None without `train`."""
    groups: dict[str, list[T]] = {}
    for name, item in named:
        groups.setdefault(name.lower(), []).append(item)
    train = next((groups[name] for name in _TRAIN if name in groups), None)
    held_out = next((groups[name] for name in _HELD_OUT if name in groups), [])
    return None if train is None else (train, held_out)


def split_by_name(items: Sequence[S]) -> tuple[list[S], list[S]]:
    """Training and validation items, by each one's `split`. Items without one are trained on."""
    present = {item.split for item in items}
    held_out = next((name for name in _HELD_OUT if name in present), None)
    train = [item for item in items if item.split in ("", *_TRAIN)]
    return train, [item for item in items if item.split == held_out]


def split_word(name: str) -> str:
    """The word in a name such as `x_train` or `test/0` that names a split, or an empty string."""
    words = re.findall(r"[a-z0-9]+", name.lower())
    return next((word for word in words if word in _TRAIN + _HELD_OUT), "")


def split_of(names: Sequence[str]) -> str:
    """The split that a path's parts name. A part called `val` outranks one called `val_images`."""
    words = [split_word(name) for name in names]
    exact = (word for word, name in zip(words, names, strict=True) if word == name.lower())
    return next(filter(None, exact), None) or next(filter(None, words), "")


def canonical_split(split: str) -> str:
    """`train`, `val` or `test`, for any of their spellings."""
    spellings = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
    return spellings.get(split, split)


class ConcatIndex:
    """Numbers the items of several parts one after another, as torch's `ConcatDataset` does."""

    def __init__(self, sizes: Iterable[int]) -> None:
        self._starts = list(accumulate(sizes, initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def locate(self, index: int) -> tuple[int, int]:
        """The part that holds an item, and the item's index within that part."""
        part = bisect_right(self._starts, index) - 1
        return part, index - self._starts[part]
