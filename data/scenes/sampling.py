"""Samples for the scene models: some views of a scene as context, and others as targets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from common.errors import UserError
from common.files import atomic_write
from common.logging import log
from common.panels import to_image
from common.sampling import BlockShuffle, keyed_rng
from common.viewpoints import POSE_ENTRIES, Views
from data.scenes.base import (
    PosedScene,
    SceneSource,
    first_readable,
    gather_images,
    gather_masks,
    report_damage,
)
from data.scenes.dataset import (
    SceneData,
    SceneSplit,
    SceneSummary,
    spaced_indices,
    summarise_scenes,
)

_MOST_TARGETS = 10  # views of a held-out scene that are scored
_MOST_WRITTEN = 16
_MOST_DRAWN = 20  # by the originals, from a maze's 300

Sample = dict[str, Any]

_MOST_OBJECTS = 12  # of a scene, whose factors are scored


class ViewFormat(NamedTuple):
    """What a model takes."""

    size: tuple[int, int]
    channels: int
    context_channels: int
    camera_entries: int
    """0 for a model of single pictures, which takes any scene."""

    @classmethod
    def of(cls, config: Any) -> Self:
        """From a model's config. One that does not say takes RGB, and no cameras."""
        return cls(
            config.size,
            getattr(config, "channels", 3),
            getattr(config, "context_channels", 3),
            getattr(config, "camera_entries", 0),
        )

    def views(self, scene: PosedScene, chosen: Any, context: bool = False) -> Any:
        """`Views` of arrays, for one scene, with the channels last. Only these are decoded."""
        pictures = scene.context_images if context else None
        pictures = scene.images if pictures is None else pictures
        channels = self.context_channels if context else self.channels
        cameras: Any = scene.cameras[chosen, : self.camera_entries]
        return Views(gather_images(pictures, chosen, self.size, channels), cameras)

    def check_cameras(self, scene: PosedScene, name: str) -> None:
        """Refuse cameras of another length than the model's."""
        if self.camera_entries not in (0, entries := scene.cameras.shape[1]):
            raise UserError(
                f"the cameras of {name} have {entries} entries, but the model takes "
                f"{self.camera_entries}."
            )

    def check(self, scene: PosedScene, name: str) -> PosedScene:
        """Refuse a scene that the model cannot be trained or scored on."""
        self.check_cameras(scene, name)
        if self.camera_entries and len(scene.cameras) < 2:
            raise UserError(f"{name} has one view, and a prediction takes two.")
        return scene


def collate(rows: list[Sample]) -> dict[str, Any]:
    """A batch of tensors. Images become (scenes, views, channels, height, width)."""

    def stack(items: Any) -> Any:
        if isinstance(items[0], Views):
            images, cameras = map(stack, zip(*items, strict=True))
            return Views(images.movedim(-1, 2), cameras)
        return torch.from_numpy(np.array(items))

    return {name: stack([row[name] for row in rows]) for name in rows[0]}


@dataclass(frozen=True)
class _SceneSamples:
    split: SceneSplit
    format: ViewFormat

    collate = staticmethod(collate)

    def __len__(self) -> int:
        return len(self.split.scenes)

    def __str__(self) -> str:
        return self.split.description

    def name(self, index: int) -> str:
        """Where a scene lies."""
        return self.split.scenes.name(index)


@dataclass(frozen=True)
class TrainingViews(_SceneSamples):
    """Random views of each scene. No target is ever among the context."""

    context: tuple[int, int]
    """The fewest and the most context views."""
    targets: int | None
    """None for those that the context leaves of `drawn`."""
    drawn: int = 0
    widen: tuple[int, int] | None = None
    """The steps between which the cameras that are used widen from a quarter circle to all."""
    reach: float = np.pi
    """How far round from the x axis a camera may stand."""
    fingerprint: str = ""

    @property
    def runs(self) -> BlockShuffle:
        """The order that suits the reader."""
        return self.split.scenes.runs

    def for_step(self, number: int, rng: np.random.Generator) -> Self:
        """With the numbers of views settled, since they hold for a whole batch."""
        fewest, most = self.context
        count = int(rng.integers(fewest, most + 1))
        reach = float(np.interp(number, self.widen, (np.pi / 4, np.pi))) if self.widen else np.pi
        targets = self.targets or self.drawn - count
        return replace(self, context=(count, count), targets=targets, reach=reach)

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        """`context` and `targets`. A scene with too few views shows some of them twice."""
        scenes, given, wanted = self.split.scenes, self.context[1], self.targets or 1

        def read(index: int) -> Sample:
            scene = self.format.check(scenes.draw(index, rng), scenes.name(index))
            order = rng.permutation(len(scene.cameras))
            if self.reach < np.pi:  # those out of reach are taken only if the others are too few
                beyond = np.abs(np.arctan2(*scene.cameras[order, 1::-1].T)) - self.reach
                order = order[np.argsort(np.maximum(beyond, 1e-3), kind="stable")][: given + wanted]
            cut = min(wanted, max(1, len(order) - given))
            return {
                "context": self.format.views(scene, _cycled(order[cut:], given), context=True),
                "targets": self.format.views(scene, _cycled(order[:cut], wanted)),
            }

        return first_readable(scenes, index, read)


@dataclass(frozen=True)
class HeldOutViews(_SceneSamples):
    """Fixed views of each scene: the first ones as context, and the last as the query.

    Where the views lie along a path, they are first put in an order that depends on the index.
    """

    context: int
    targets: int
    others: SceneSource | None = None
    """Where another scene's context is to come from."""

    def usable(self, index: int) -> bool:
        """Whether a scene can be scored. If not, it is named."""
        try:
            self._read(index)
        except UserError as error:
            report_damage(error)
            return False
        return True

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        """`context`; `targets`, which end with the query; and what the checks of a model need.

        `counts` is 0 for a target that only fills the place of one that the scene lacks.
        """
        sample = first_readable(self.split.scenes, index, self._read)
        if others := self.others:

            def context(index: int) -> Any:
                scene = self.format.check(others.scene(index), others.name(index))
                return self.format.views(scene, self.choose(scene, index)[0], context=True)

            sample["wrong_context"] = first_readable(others, index + len(others) // 2, context)
        return sample

    def write_example(self, folder: Path) -> Path:
        """Store a scene for predict.py, as a NumPy archive or a PNG, unless there is one."""
        path = folder / ("scene.npz" if self.context else "picture.png")

        def arrays(index: int) -> dict[str, Any]:
            scene = self.split.scenes.scene(index)
            views = spaced_indices(len(scene.cameras), _MOST_WRITTEN)
            stored = dict(zip(("images", "cameras"), self.format.views(scene, views), strict=True))
            if scene.context_images is not None:
                stored["context_images"] = self.format.views(scene, views, context=True).images
            return stored

        if not path.exists():
            with atomic_write(path) as staged:
                stored = first_readable(self.split.scenes, len(self) // 2, arrays)
                if self.context:
                    np.savez(staged, **stored)
                else:
                    to_image(stored["images"][-1]).save(staged)
        return path

    def choose(self, scene: PosedScene, index: int) -> tuple[np.ndarray, np.ndarray]:
        """The context views, and the others with the query last."""
        order = np.arange(len(scene.cameras))
        if scene.in_sequence:
            order = keyed_rng("held-out views", index).permutation(order)
        if scene.held_out:
            known = order[~np.isin(order, scene.held_out)]
            return _cycled(known, self.context), np.array(scene.held_out)
        cut = min(self.context, len(order) - 1)
        return _cycled(order[:cut], self.context), order[cut:]

    def _read(self, index: int) -> Sample:
        scenes = self.split.scenes
        scene = self.format.check(scenes.scene(index), scenes.name(index))
        context, rest = self.choose(scene, index)
        targets = rest[spaced_indices(len(rest), self.targets)]
        counts = np.arange(self.targets)[::-1] < len(targets)
        targets = _cycled(targets[::-1], self.targets)[::-1]
        sample = {"targets": self.format.views(scene, targets), "counts": counts}
        if self.context:
            sample["context"] = self.format.views(scene, context, context=True)
        return sample | self._further(scene, context, targets)

    def _further(self, scene: PosedScene, context: np.ndarray, targets: np.ndarray) -> Sample:
        unseen = np.setdiff1d(np.arange(len(scene.cameras)), [*context, targets[-1]])
        return {
            "wrong_camera": scene.cameras[unseen[len(unseen) // 2] if len(unseen) else context[0]]
        }


def context_range(views: int, arch: str) -> tuple[int, int]:
    """The originals' fewest and most context views. Their sets differ in the views of a scene."""
    drawn = {10: 5 if arch == "gqn" else 10, 11: 7}.get(views, min(views, _MOST_DRAWN))
    return 1, min(drawn if arch == "gqn" else drawn - 1, views - 1)


def training_views(
    data: SceneData,
    form: ViewFormat,
    context: Sequence[int],
    targets: int | None,
    drawn: int | None = None,
    widen: tuple[int, int] | None = None,
) -> TrainingViews:
    """`context` is a number or a range. It and `targets` shrink to fit the scenes' views.

    Without `targets`, `drawn` views are taken in all: by default one more than the most context.
    """
    if widen and (widen[0] >= widen[1] or form.camera_entries < POSE_ENTRIES):
        raise UserError("--widen takes two rising steps, and cameras that are poses.")
    if len(context) not in (1, 2) or context[0] > context[-1]:
        raise UserError("--context takes one number, or the fewest and the most.")
    _check_survey(data.survey, data.train, form)
    views = data.survey.views
    most = min(context[-1], views - 1)
    fitted = (min(context[0], most), most), targets and min(targets, views - most)
    if fitted != ((context[0], context[-1]), targets):
        log.warning(
            f"the scenes have {views} views, so a step takes at most {most} as context and "
            f"{views - most} as targets"
        )
    drawn = max(most + 1, min(drawn or 0, _MOST_DRAWN))
    return TrainingViews(data.train, form, *fitted, drawn, widen, np.pi, data.survey.fingerprint)


def held_out_views(
    data: SceneData, form: ViewFormat, context: int, others: SceneSource | None = None
) -> HeldOutViews:
    """With as many of `context` views as leave one to predict."""
    found = summarise_scenes(data.val.scenes)
    if context:
        _check_survey(found, data.val, form)
    if context >= found.views:
        log.warning(f"the held-out scenes have {found.views} views: {found.views - 1} are context")
        context = found.views - 1
    return HeldOutViews(data.val, form, context, min(found.views - context, _MOST_TARGETS), others)


def _check_survey(found: SceneSummary, split: SceneSplit, form: ViewFormat) -> None:
    if (entries := found.cameras.shape[1]) != form.camera_entries:
        raise UserError(
            f"the model takes cameras of {form.camera_entries} entries, but those of "
            f"{split.description} have {entries}."
        )
    if found.views < 2:
        raise UserError(f"a prediction takes two views, but {split.description} have one each.")


def _cycled(views: np.ndarray, count: int) -> np.ndarray:
    return views[:count] if len(views) >= count else np.resize(views, count)


@dataclass(frozen=True)
class TrainingImages(TrainingViews):
    """One random view of each scene."""

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        """`targets`, of one view."""

        def read(index: int) -> Sample:
            scene = self.split.scenes.draw(index, rng)
            return {"targets": self.format.views(scene, [rng.integers(len(scene.cameras))])}

        return first_readable(self.split.scenes, index, read)


@dataclass(frozen=True)
class HeldOutObjects(HeldOutViews):
    """With `masks` of the context and then the targets, and `objects`: their number, or -1."""

    factors: int = 0
    """How many an object has. A row of NaN is no object."""

    def _further(self, scene: PosedScene, context: np.ndarray, targets: np.ndarray) -> Sample:
        views, size = [*context, *targets], self.format.size
        sample: Sample = {"masks": np.zeros((len(views), *size), np.uint8), "objects": -1}
        factors = np.full((_MOST_OBJECTS, self.factors), np.nan, np.float32)
        if scene.masks is not None:
            masks = gather_masks(scene.masks, views, size)
            if scene.factors is None:  # only the objects that are seen are known
                masks = np.searchsorted(np.union1d(masks, 0), masks).astype(np.uint8)
            elif scene.factors.shape[1] == self.factors:
                factors[: len(scene.factors)] = scene.factors[:_MOST_OBJECTS]
            known = 0 if scene.factors is None else len(scene.factors)
            sample = {"masks": masks, "objects": max(known, int(masks.max()))}
        return sample | ({"factors": factors} if self.factors else {})


def training_images(data: SceneData, form: ViewFormat) -> TrainingImages:
    """For a model of single pictures."""
    return TrainingImages(data.train, form, (0, 0), 1, fingerprint=data.survey.fingerprint)


def held_out_objects(data: SceneData, form: ViewFormat, context: int) -> HeldOutObjects:
    """The views that train_views.py scores. With no `context`, all of a scene's are targets."""
    found, views = summarise_scenes(data.val.scenes), held_out_views(data, form, context)
    return HeldOutObjects(**vars(views), factors=found.factors)
