"""Posed scenes, however they are stored."""

import os
import sys
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Protocol, TypeVar

import numpy as np

from common.batch import Runs
from common.errors import UserError
from common.messages import counted, log

T = TypeVar("T")

_TRIES = 200  # unreadable scenes in a row, at which the data itself is to blame


class Pictures(Protocol):
    """A picture a view, as uint8. Taking one may decode it, and so may raise a `UserError`."""

    def __getitem__(self, view: int, /) -> np.ndarray: ...


@dataclass(frozen=True)
class Lazy:
    """Pictures that are read when they are taken."""

    read: Callable[[Any], np.ndarray]
    items: Sequence[Any]

    def __getitem__(self, view: int) -> np.ndarray:
        return self.read(self.items[view])


@dataclass(frozen=True)
class Scene:
    """The views of one scene."""

    cameras: np.ndarray
    """float32 (views, entries): see common/viewpoints.py. Fewer than five are not a pose."""
    images: Pictures
    """Each (height, width, channels)."""
    context_images: Pictures | None = None
    """What a model is given of each view, if that is not its image: a sketch, say."""
    masks: Pictures | None = None
    """Each (height, width): 0 for the background, and an object's number, the same in all views."""
    factors: np.ndarray | None = None
    """(objects, factors): what made each object, in the order of their numbers."""
    in_sequence: bool = False
    """Whether neighbouring views are neighbouring cameras."""
    held_out: tuple[int, ...] = ()
    """The views that are for testing, if the scene names any."""

    @property
    def kept(self) -> list[int]:
        """The views that are not held out."""
        return [view for view in range(len(self.cameras)) if view not in self.held_out]

    def take(self, views: Sequence[int], held_out: tuple[int, ...] = ()) -> "Scene":
        """The scene with only these views."""
        layers = {name: getattr(self, name) for name in ("images", "context_images", "masks")}
        taken: dict[str, Any] = {
            name: Lazy(layer.__getitem__, views)
            for name, layer in layers.items()
            if layer is not None
        }
        return replace(self, cameras=self.cameras[list(views)], held_out=held_out, **taken)


@dataclass(frozen=True)
class Reading:
    """What is wanted of the files, for the readers that need to know."""

    size: tuple[int, int]
    channels: int | None = None
    context_channels: int | None = None
    columns: Sequence[str] = ()
    posed: bool = True
    """If not, pictures without cameras will do."""


class Scenes:
    """Numbered scenes. Reading one raises a `UserError` that names it, if it is damaged."""

    runs = Runs()

    def __len__(self) -> int:
        raise NotImplementedError

    def scene(self, index: int) -> Scene:
        """The same scene at every call."""
        raise NotImplementedError

    def draw(self, index: int, rng: np.random.Generator) -> Scene:
        """The scene for training, which may vary, without any test views of its own."""
        scene = self.scene(index)
        return scene.take(scene.kept) if scene.held_out else scene

    def name(self, index: int) -> str:
        """Where the scene lies."""
        raise NotImplementedError


class Shards(Scenes):
    """Scenes in several files, each with its own number of them."""

    def __init__(self, counts: Sequence[int]) -> None:
        self._starts = list(accumulate(counts, initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def locate(self, index: int) -> tuple[int, int]:
        """Which file a scene is in, and its number there."""
        shard = bisect_right(self._starts, index) - 1
        return shard, index - self._starts[shard]


class Part(Scenes):
    """`count` of the scenes of `whole`; `place` says which each is."""

    def __init__(self, whole: Scenes, count: int, place: Callable[[int], int]) -> None:
        self._whole, self._count, self._place, self.runs = whole, count, place, whole.runs

    def __len__(self) -> int:
        return self._count

    def scene(self, index: int) -> Scene:
        return self._whole.scene(self._place(index))

    def name(self, index: int) -> str:
        return self._whole.name(self._place(index))


def first_readable(scenes: Scenes, index: int, read: Callable[[int], T]) -> T:
    """`read(index)`; for a damaged scene, which is named, that of the next one that is not."""
    for step in range(min(len(scenes), _TRIES)):
        try:
            return read((index + step) % len(scenes))
        except UserError as error:
            report_damage(problem := error)
    raise UserError(f"{counted(step + 1, 'scene')} in a row cannot be used. The last: {problem}")


_reported: set[str] = set()


def report_damage(problem: UserError) -> None:
    """Warn once of a scene that is skipped, from whichever process met it."""
    if str(problem) not in _reported:
        _reported.add(str(problem))
        message = f"{problem} The scene is skipped ({len(_reported)} so far)."
        if int(os.environ.get("RANK", "0")):  # where the log is silent
            print(f"warning: {message}", file=sys.stderr)
        else:
            log.warning(message)
