"""Which part of the data is trained on, and which is held out."""

import re
from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

T = TypeVar("T")

_TRAIN = ("train", "training")
_HELD_OUT = ("val", "valid", "validation", "test", "testing", "t10k")  # in order of preference


def declared_split(named: Iterable[tuple[str, T]]) -> tuple[list[T], list[T]] | None:
    """The training and held-out items, if the names have a split called `train`."""
    groups: dict[str, list[T]] = {}
    for name, item in named:
        groups.setdefault(name.lower(), []).append(item)
    train = next((groups[name] for name in _TRAIN if name in groups), None)
    held_out = next((groups[name] for name in _HELD_OUT if name in groups), [])
    return None if train is None else (train, held_out)


class _InSplit(Protocol):
    @property
    def split(self) -> str: ...


S = TypeVar("S", bound=_InSplit)


def split_by_name(items: Sequence[S]) -> tuple[list[S], list[S]]:
    """Training and held-out items, by each one's `split`. Those that name none are trained on."""
    present = {item.split for item in items}
    held_out = next((name for name in _HELD_OUT if name in present), None)
    train = [item for item in items if item.split in ("", *_TRAIN)]
    return train, [item for item in items if item.split == held_out]


def split_word(name: str) -> str:
    """The word in a name such as `x_train` or `test/0` that names a split, or nothing."""
    words = re.findall(r"[a-z0-9]+", name.lower())
    return next((word for word in words if word in _TRAIN + _HELD_OUT), "")


def split_of(names: Sequence[str]) -> str:
    """Of a path's parts: the first that is a split's name, or else the first with one as a word."""
    words = [(word != name.lower(), word) for name in names if (word := split_word(name))]
    return min(words, key=lambda pair: pair[0], default=(True, ""))[1]


def canonical_split(split: str) -> str:
    """`train`, `val` or `test` for any of their spellings."""
    return {"training": "train", "valid": "val", "validation": "val", "testing": "test"}.get(
        split, split
    )


def every_ninth(count: int) -> tuple[list[int], list[int]]:
    """Training and held-out positions: every ninth is held out, or the last of fewer than nine."""
    held_out = range(min(8, count - 1), count, 9)
    return [i for i in range(count) if i not in held_out], list(held_out)
