"""Training and held-out scenes, from whatever `--data` names."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from operator import add
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.errors import UserError
from common.flags import PositiveInt
from common.logging import counted, progress_bar
from common.sampling import keyed_rng, keyed_seed
from data.files import report_skipped
from data.scenes.base import (
    PosedScene,
    ReadConfig,
    SceneSource,
    SceneSubset,
    first_readable,
    gather_images,
)
from data.scenes.discover import FoundScenes, OnlyVideoError, find_scenes, shared_nerf_scene
from data.scenes.synthetic import RenderedScenes, SceneKindName
from data.splits import Divided, SplitPolicy, Splits, every_ninth

_READ_THROUGH = 256  # scenes: a set of no more is checked whole before the run starts
_DECODED = 32  # views of each of those
_PROBED = 16
_AVERAGED = 256
_BUILT_IN_HELD_OUT = 512


@dataclass
class BuiltInOptions:
    """The scenes that are ray-cast when there is no --data."""

    generated: SceneKindName = "rooms"
    """Their kind."""
    scenes: PositiveInt = 20_000
    """How many are trained on. They are rendered once, into the cache."""


class SceneSplit(NamedTuple):
    """Scenes, and what to call them."""

    scenes: SceneSource
    description: str


class SceneSummary(NamedTuple):
    """What a few evenly spaced scenes are like."""

    views: int
    """The most that one has."""
    cameras: np.ndarray
    channels: int
    context_channels: int
    """0 if there are no context images of their own."""
    factors: int
    """Of an object; 0 if none are known."""
    fingerprint: str

    @property
    def scale(self) -> float:
        """One over the cameras' usual distance from the origin, to two digits."""
        distance = np.sqrt(np.square(self.cameras[:, :3]).sum(axis=1).mean())
        return float(f"{1 / distance:.2g}") if distance else 1.0


class SceneData(SplitPolicy[SceneSplit, SceneSplit]):
    """Opens `train` and `val` on first use."""

    def __init__(
        self,
        data: str | None,
        val_data: str | None,
        reading: ReadConfig,
        built_in: BuiltInOptions,
        clip: tuple[int, int] | None = None,
        as_video: bool = False,
    ) -> None:
        """With `clip`, a number of frames and their stride, the data may be video."""
        self.reading = reading
        self.clip: tuple[int, int] | None = None
        """As given, if the data is video."""
        try:
            if not as_video:
                self._found, self._found_val = _find(data, val_data, reading, built_in)
                return
        except OnlyVideoError:
            if clip is None:
                raise
        from data.scenes.video import find_clips

        assert clip is not None
        self.clip = clip
        self._found, self._found_val = (
            find_clips(data, val_data, reading, *clip),
            None,
        )  # split there

    @cached_property
    def others(self) -> SceneSource | None:
        """Where to find another scene than a held-out one, if there is any."""
        if isinstance(self.val.scenes, _ViewsOfOne):
            return None
        return self.val.scenes if len(self.val.scenes) > 1 else self.train.scenes

    @cached_property
    def survey(self) -> SceneSummary:
        """Of the training scenes."""
        return summarise_scenes(self.train.scenes)

    @property
    def channels(self) -> int:
        """As asked for, else the data's."""
        return _channels(self.reading.channels, self.survey.channels, "--channels")

    @property
    def context_channels(self) -> int:
        """As asked for, else the data's, else as many as the targets have."""
        own, asked = self.survey.context_channels, self.reading.context_channels
        asked = asked or (None if own else self.channels)
        return _channels(asked, own or self.survey.channels, "--context-channels")

    @cached_property
    def mean_images(self) -> tuple[Tensor, Tensor]:
        """The mean training image and context image in 0..1, of evenly spaced scenes and views."""
        channels, context_channels = self.channels, self.context_channels

        def means(index: int) -> tuple[np.ndarray, np.ndarray]:
            scene = self.train.scenes.draw(index, keyed_rng("mean image", index))
            views, size = spaced_indices(len(scene.cameras), 16), self.reading.size
            images = gather_images(scene.images, views, size, channels)
            if scene.context_images is None:
                return (mean := images.mean(axis=0)), mean
            context = gather_images(scene.context_images, views, size, context_channels)
            return images.mean(axis=0), context.mean(axis=0)

        images, context = zip(*_probe(self.train.scenes, _AVERAGED, means), strict=True)
        image, given = (torch.tensor(np.mean(x, axis=0) / 255).float() for x in (images, context))
        return image.movedim(-1, 0), given.movedim(-1, 0)

    def _find_data(self) -> Splits[SceneSplit]:
        return _checked_splits(self._found)

    def _find_val_data(self) -> Splits[SceneSplit] | None:
        return _checked_splits(self._found_val) if self._found_val else None

    def _open(self, source: SceneSplit, training: bool) -> SceneSplit:
        return source

    def _divide(self, source: SceneSplit) -> Divided[SceneSplit]:
        train, val = _split_scenes(source.scenes, self._found.origin)
        return lambda: train, lambda: val


def _split_scenes(whole: SceneSource, origin: str) -> tuple[SceneSplit, SceneSplit]:
    """Hold out every ninth scene, without listing them all; of a single scene, some views."""
    if len(whole) == 1:
        return _by_views(whole)
    held = max(1, len(whole) // 9)
    train = SceneSubset(whole, len(whole) - held, _kept)
    val = SceneSubset(whole, held, partial(add, len(whole) - 1) if len(whole) < 9 else _ninth)
    return SceneSplit(train, _count(train, origin)), SceneSplit(val, _count(val, origin))


def summarise_scenes(scenes: SceneSource) -> SceneSummary:
    """Look at a few of `scenes`."""

    def look(index: int) -> tuple[np.ndarray, str, int, int, int]:
        scene = scenes.scene(index)
        context = 0 if scene.context_images is None else scene.context_images[0].shape[2]
        factors = 0 if scene.factors is None else scene.factors.shape[1]
        return (
            scene.cameras,
            Path(scenes.name(index)).name,
            scene.images[0].shape[2],
            context,
            factors,
        )

    cameras, names, *others = zip(*_probe(scenes, _PROBED, look), strict=True)
    channels, context_channels, factors = map(max, others)
    alike = np.concatenate([c for c in cameras if c.shape[1] == cameras[0].shape[1]])
    views, fingerprint = max(map(len, cameras)), keyed_seed(*names, alike.round(2).tobytes().hex())
    return SceneSummary(views, alike, channels, context_channels, factors, f"{fingerprint:x}")


def spaced_indices(size: int, count: int) -> list[int]:
    """Up to `count` evenly spaced positions in `range(size)`, which end with the last."""
    count = min(count, size)
    return [(i + 1) * size // count - 1 for i in range(count)]


def _channels(asked: int | None, stored: int, option: str) -> int:
    if asked and asked > stored and (asked, stored) != (3, 1):
        raise UserError(f"{option} is {asked}, but the pictures have {stored}.")
    return asked or stored


def _probe(scenes: SceneSource, count: int, read: Callable[[int], tuple]) -> list[tuple]:
    count = max(1, count // scenes.runs.length)  # a reader of runs pays for a whole one each time
    starts = spaced_indices(len(scenes), count)
    near = range(min(scenes.runs.length, _PROBED, len(scenes) // len(starts)))
    return [first_readable(scenes, start - step, read) for start in starts for step in near]


def _find(
    data: str | None, val_data: str | None, reading: ReadConfig, own: BuiltInOptions
) -> tuple[FoundScenes, FoundScenes | None]:
    """What `--data` and `--val-data` name. Two parts of one NeRF scene are read as that scene."""
    if data and val_data and (scene := shared_nerf_scene(data, val_data)):
        return find_scenes(str(scene), reading), None
    if data:
        found = find_scenes(data, reading)
    else:
        pool = partial(RenderedScenes, own.generated, size=reading.size)
        held_out = partial(pool, "val", min(own.scenes, _BUILT_IN_HELD_OUT))
        found = FoundScenes(
            f"built-in {own.generated}", partial(pool, "train", own.scenes), held_out
        )
    return found, find_scenes(val_data, reading) if val_data else None


def _checked_splits(found: FoundScenes) -> Splits[SceneSplit]:
    def load(scenes: Callable[[], SceneSource], origin: str) -> SceneSplit:
        return _described(scenes(), origin)

    val = partial(load, found.val, found.val_origin or found.origin) if found.val else None
    return partial(load, found.train, found.origin), val


def _described(scenes: SceneSource, origin: str) -> SceneSplit:
    """Without those that are damaged, if they are few enough to find out now."""
    if len(scenes) <= _READ_THROUGH:
        kept, problems = [], []
        for index in progress_bar(range(len(scenes)), "reading scenes", len(scenes)):
            try:
                scene = scenes.scene(index)
                for view in spaced_indices(len(scene.cameras), _DECODED):
                    scene.images[view]
                kept.append(index)
            except UserError as error:
                problems.append(error)
        what = f"{counted(len(problems), 'scene')} of {origin}"
        failure = "" if problems else f"{origin} holds no usable scene."
        report_skipped(problems, what, remaining=len(kept), failure=failure)
        if problems:
            scenes = SceneSubset(scenes, len(kept), kept.__getitem__)
    return SceneSplit(scenes, _count(scenes, origin))


def _count(scenes: SceneSource, origin: str) -> str:
    return f"{counted(len(scenes), 'scene')} of {origin}"


def _kept(index: int) -> int:
    return index + index // 8


def _ninth(index: int) -> int:
    return 9 * index + 8


class _ViewsOfOne(SceneSource):
    """One scene, once for each view that is kept; or with each of `held_out` added as its last."""

    def __init__(self, whole: SceneSource, kept: list[int], held_out: list[int]) -> None:
        self._whole, self._kept, self._held_out = whole, kept, held_out

    def __len__(self) -> int:
        return len(self._held_out or self._kept)

    def scene(self, index: int) -> PosedScene:
        if not self._held_out:
            return self._whole.scene(0).take(self._kept)
        return self._whole.scene(0).take([*self._kept, self._held_out[index]], (len(self._kept),))

    def name(self, index: int) -> str:
        return f"{self._whole.name(0)}, view {(self._held_out or self._kept)[index]}"


def _by_views(whole: SceneSource) -> tuple[SceneSplit, SceneSplit]:
    scene, name = whole.scene(0), whole.name(0)
    views = len(scene.cameras)
    held_out = list(scene.held_out) or every_ninth(views)[1]
    if len(kept := [view for view in range(views) if view not in held_out]) < 2:
        raise UserError(
            f"{name} is the only scene, and has {counted(views, 'view')}: too few to train on "
            "two and hold out another."
        )
    return (
        SceneSplit(_ViewsOfOne(whole, kept, []), f"{counted(len(kept), 'view')} of {name}"),
        SceneSplit(
            _ViewsOfOne(whole, kept, held_out), f"{counted(len(held_out), 'view')} of {name}"
        ),
    )
