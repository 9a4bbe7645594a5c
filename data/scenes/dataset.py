"""The training and validation scenes, from `--data` or from the built-in generator.

Scripts use `SceneData`, which finds the scenes, splits them and computes their statistics.
"""

import os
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
from common.files import raise_if_fatal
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

_MAX_CHECKED_SCENES = 256  # a split of up to this many scenes is checked before the run starts
_MAX_COMPARED_SCENES = 100_000  # a larger split is not searched for copies of the other
_CHECKED_VIEWS = 32  # views of each scene that this check decodes
_SUMMARY_SCENES = 16  # scenes that are read for a `SceneSummary`
_MEAN_IMAGE_SCENES = 256  # scenes that are averaged for the mean image
_BUILT_IN_VAL_SCENES = 512  # at most; never more than there are training scenes


@dataclass
class BuiltInOptions:
    """Options for the built-in ray-cast scenes, which are used when there is no --data."""

    generated: SceneKindName = "rooms"
    """Kind of built-in scene to generate."""
    scenes: PositiveInt = 20_000
    """Number of built-in training scenes. They are rendered once and cached."""


class SceneSplit(NamedTuple):
    """The scenes of one split, and a description of them for logs and the run folder."""

    scenes: SceneSource
    description: str


class SceneSummary(NamedTuple):
    """Statistics of a dataset, estimated from a few evenly spaced scenes."""

    views: int
    """Largest number of views in a scene."""
    cameras: np.ndarray
    """The cameras of the inspected scenes, concatenated to (cameras, entries)."""
    channels: int
    """Number of image channels."""
    context_channels: int
    """Number of channels of the context images, or 0 if the scenes have no separate ones."""
    factors: int
    """Number of generative factors per object, or 0 if none are known."""
    fingerprint: str
    """A hash of the inspected scenes' names and cameras, by which a run notices changed data."""

    @property
    def scale(self) -> float:
        """The reciprocal of the cameras' RMS distance from the origin, to two digits."""
        distance = np.sqrt(np.square(self.cameras[:, :3]).sum(axis=1).mean())
        return float(f"{1 / distance:.2g}") if distance else 1.0


def spaced_indices(size: int, count: int) -> list[int]:
    """Up to `count` evenly spaced indices in `range(size)`, ending with the last."""
    count = min(count, size)
    return [(i + 1) * size // count - 1 for i in range(count)]


def _probe(scenes: SceneSource, count: int, read: Callable[[int], tuple]) -> list[tuple]:
    """Call `read` on about `count` evenly spaced scenes, skipping corrupt ones."""
    # A source that reads in blocks loads a whole block for any one scene. So visit fewer places,
    # and take several neighbouring scenes at each.
    count = max(1, count // scenes.runs.length)
    starts = spaced_indices(len(scenes), count)
    offsets = range(min(scenes.runs.length, _SUMMARY_SCENES, len(scenes) // len(starts)))
    return [first_readable(scenes, start - offset, read) for start in starts for offset in offsets]


def summarise_scenes(scenes: SceneSource) -> SceneSummary:
    """Compute the statistics of a dataset from a few evenly spaced scenes."""

    def inspect_scene(index: int) -> tuple[np.ndarray, str, int, int, int]:
        scene = scenes.scene(index)
        context = 0 if scene.context_images is None else scene.context_images[0].shape[2]
        factors = 0 if scene.factors is None else scene.factors.shape[1]
        name = Path(scenes.name(index)).name
        return scene.cameras, name, scene.images[0].shape[2], context, factors

    cameras, names, *counts = zip(*_probe(scenes, _SUMMARY_SCENES, inspect_scene), strict=True)
    channels, context_channels, factors = map(max, counts)
    views = max(map(len, cameras))
    # Only cameras with as many entries as the first scene's can be concatenated.
    joined = np.concatenate([c for c in cameras if c.shape[1] == cameras[0].shape[1]])
    fingerprint = keyed_seed(*names, joined.round(2).tobytes().hex())
    return SceneSummary(views, joined, channels, context_channels, factors, f"{fingerprint:x}")


def _resolve_channels(requested: int | None, stored: int, option: str) -> int:
    """The requested number of channels, or else the stored one. Only grey to RGB can add any."""
    if requested and requested > stored and (requested, stored) != (3, 1):
        raise UserError(f"{option} is {requested}, but the images have {stored}.")
    return requested or stored


def _find_sources(
    data: str | None, val_data: str | None, reading: ReadConfig, built_in: BuiltInOptions
) -> tuple[FoundScenes, FoundScenes | None]:
    """Find `--data` and `--val-data`. Two splits of one NeRF scene are read as that one scene."""
    scene = shared_nerf_scene(data, val_data) if data and val_data else None
    if scene:
        return find_scenes(str(scene), reading), None
    if data:
        found = find_scenes(data, reading)
    else:
        render = partial(RenderedScenes, built_in.generated, size=reading.size)
        train = partial(render, "train", built_in.scenes)
        val = partial(render, "val", min(built_in.scenes, _BUILT_IN_VAL_SCENES))
        found = FoundScenes(f"built-in {built_in.generated}", train, val)
    return found, find_scenes(val_data, reading) if val_data else None


def _describe(scenes: SceneSource, origin: str) -> str:
    return f"{counted(len(scenes), 'scene')} of {origin}"


def _drop_corrupt(scenes: SceneSource, origin: str) -> SceneSplit:
    """Make a split of `scenes`. If they are few enough to check now, leave out the corrupt ones."""
    if len(scenes) <= _MAX_CHECKED_SCENES:
        kept, problems = [], []
        for index in progress_bar(range(len(scenes)), "reading scenes", len(scenes)):
            try:
                scene = scenes.scene(index)
                for view in spaced_indices(len(scene.cameras), _CHECKED_VIEWS):
                    scene.images[view]  # decodes the image, which raises if it is corrupt
                kept.append(index)
            except UserError as error:
                raise_if_fatal(error)
                problems.append(error)
        what = f"{counted(len(problems), 'scene')} of {origin}"
        failure = "" if problems else f"{origin} holds no usable scene."
        report_skipped(problems, what, remaining=len(kept), failure=failure)
        if problems:
            scenes = SceneSubset(scenes, len(kept), kept.__getitem__)
    return SceneSplit(scenes, _describe(scenes, origin))


def _checked_splits(found: FoundScenes) -> Splits[SceneSplit]:
    """Functions that open the splits of `found` and drop their corrupt scenes."""

    def load(scenes: Callable[[], SceneSource], origin: str) -> SceneSplit:
        return _drop_corrupt(scenes(), origin)

    val = partial(load, found.val, found.val_origin or found.origin) if found.val else None
    return partial(load, found.train, found.origin), val


class _SingleSceneViews(SceneSource):
    """A single scene that stands in for a dataset, with one item per view.

    Without `held_out`, every item is the scene's `kept` views. With it, item `i` also has view
    `held_out[i]`, which comes last.
    """

    def __init__(self, source: SceneSource, kept: list[int], held_out: list[int]) -> None:
        self._source, self._kept, self._held_out = source, kept, held_out

    def __len__(self) -> int:
        return len(self._held_out or self._kept)

    def scene(self, index: int) -> PosedScene:
        if not self._held_out:
            return self._source.scene(0).take(self._kept)
        return self._source.scene(0).take([*self._kept, self._held_out[index]], (len(self._kept),))

    def name(self, index: int) -> str:
        return f"{self._source.name(0)}, view {(self._held_out or self._kept)[index]}"


def _split_views(source: SceneSource) -> tuple[SceneSplit, SceneSplit]:
    """Split a single scene into training and validation views: its own split, or every ninth."""
    scene, name = source.scene(0), source.name(0)
    views = len(scene.cameras)
    held_out = list(scene.held_out) or every_ninth(views)[1]
    kept = [view for view in range(views) if view not in held_out]
    if len(kept) < 2:
        raise UserError(
            f"{name} is the only scene, and has {counted(views, 'view')}: too few to train on "
            "two and hold out another."
        )
    train, val = _SingleSceneViews(source, kept, []), _SingleSceneViews(source, kept, held_out)
    return (
        SceneSplit(train, f"{counted(len(kept), 'view')} of {name}"),
        SceneSplit(val, f"{counted(len(held_out), 'view')} of {name}"),
    )


def _train_index(index: int) -> int:
    """The index among all scenes of a training scene, when every ninth scene is held out."""
    return index + index // 8


def _val_index(index: int) -> int:
    """The index among all scenes of a validation scene, when every ninth scene is held out."""
    return 9 * index + 8


def _split_scenes(scenes: SceneSource, origin: str) -> tuple[SceneSplit, SceneSplit]:
    """Hold out every ninth scene, or the last of fewer, or some views of a single scene.

    Indices are computed and not listed, since a dataset may have millions of scenes.
    """
    if len(scenes) == 1:
        return _split_views(scenes)
    val_count = max(1, len(scenes) // 9)
    val_index = partial(add, len(scenes) - 1) if len(scenes) < 9 else _val_index
    train = SceneSubset(scenes, len(scenes) - val_count, _train_index)
    val = SceneSubset(scenes, val_count, val_index)
    return SceneSplit(train, _describe(train, origin)), SceneSplit(val, _describe(val, origin))


class SceneData(SplitPolicy[SceneSplit, SceneSplit]):
    """The `train` and `val` scenes of a run, each of which is opened on first use."""

    def __init__(
        self,
        data: str | None,
        val_data: str | None,
        reading: ReadConfig,
        built_in: BuiltInOptions,
        clip: tuple[int, int] | None = None,
        as_video: bool = False,
    ) -> None:
        """Find the data. With `clip`, a number of frames and their stride, it may be video.

        Video is used if the data holds no posed scenes, or always with `as_video`.
        """
        self.reading = reading
        self.clip: tuple[int, int] | None = None
        """Number of frames in a clip and their stride, or None if the data is not video."""
        try:
            if not as_video:
                self._found, self._found_val = _find_sources(data, val_data, reading, built_in)
                return
        except OnlyVideoError:
            if clip is None:
                raise
        from data.scenes.video import find_clips

        assert clip is not None
        self.clip = clip
        self._found = find_clips(data, val_data, reading, *clip)
        self._found_val = None  # `find_clips` has already applied --val-data

    @cached_property
    def others(self) -> SceneSource | None:
        """Scenes that can supply a wrong context in validation. None if there is only one."""
        if isinstance(self.val.scenes, _SingleSceneViews):
            return None
        return self.val.scenes if len(self.val.scenes) > 1 else self.train.scenes

    @cached_property
    def survey(self) -> SceneSummary:
        """Statistics of the training scenes."""
        return summarise_scenes(self.train.scenes)

    @property
    def channels(self) -> int:
        """Number of image channels: `--channels`, or else the data's own."""
        return _resolve_channels(self.reading.channels, self.survey.channels, "--channels")

    @property
    def context_channels(self) -> int:
        """Number of context channels: `--context-channels`, the data's own, or `channels`."""
        stored = self.survey.context_channels
        requested = self.reading.context_channels or (None if stored else self.channels)
        return _resolve_channels(requested, stored or self.survey.channels, "--context-channels")

    @cached_property
    def mean_images(self) -> tuple[Tensor, Tensor]:
        """The mean training image and mean context image, each (channels, height, width) in 0..1.

        They are estimated from evenly spaced scenes and views.
        """
        channels, context_channels = self.channels, self.context_channels

        def means(index: int) -> tuple[np.ndarray, np.ndarray]:
            scene = self.train.scenes.draw(index, keyed_rng("mean image", index))
            views, size = spaced_indices(len(scene.cameras), 16), self.reading.size
            images = gather_images(scene.images, views, size, channels)
            if scene.context_images is None:
                mean = images.mean(axis=0)
                return mean, mean
            context = gather_images(scene.context_images, views, size, context_channels)
            return images.mean(axis=0), context.mean(axis=0)

        per_scene = zip(*_probe(self.train.scenes, _MEAN_IMAGE_SCENES, means), strict=True)
        image, context = (torch.tensor(np.mean(x, axis=0) / 255).float() for x in per_scene)
        return image.movedim(-1, 0), context.movedim(-1, 0)

    def _find_data(self) -> Splits[SceneSplit]:
        return _checked_splits(self._found)

    def _find_val_data(self) -> Splits[SceneSplit] | None:
        return _checked_splits(self._found_val) if self._found_val else None

    def _open(self, source: SceneSplit, training: bool) -> SceneSplit:
        return source

    def _files(self, dataset: SceneSplit) -> list[Path]:
        scenes = dataset.scenes
        names = map(scenes.name, range(len(scenes)) if len(scenes) <= _MAX_COMPARED_SCENES else ())
        return [Path(name) for name in names if os.path.isfile(name)]  # a shard's scene has none

    def _divide(self, source: SceneSplit) -> Divided[SceneSplit]:
        train, val = _split_scenes(source.scenes, self._found.origin)
        return lambda: train, lambda: val
