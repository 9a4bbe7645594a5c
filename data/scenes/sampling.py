"""Training and validation samples for the scene models.

GQN, JUMP and MulMON take some views of a scene as context and predict others, the targets. IODINE
takes single images. The functions at the end build these datasets from a `SceneData`.
"""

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
from common.sampling import BlockShuffle, keyed_rng, report_bad_sample
from common.viewpoints import POSE_ENTRIES, Views
from data.scenes.base import (
    PosedScene,
    SceneSource,
    first_readable,
    gather_images,
    gather_masks,
)
from data.scenes.dataset import (
    SceneData,
    SceneSplit,
    SceneSummary,
    spaced_indices,
    summarise_scenes,
)
from data.scenes.masks import VOID

_MAX_TARGETS = 10  # views of a validation scene that are scored
_MAX_EXAMPLE_VIEWS = 16  # views in the example that is saved for predict.py
_MAX_SAMPLED_VIEWS = 20  # the original code samples this many of a maze's 300 views
_MAX_OBJECTS = 12  # objects per scene whose factors are scored

Sample = dict[str, Any]


class ViewFormat(NamedTuple):
    """The image size, channel counts and camera length that a model takes."""

    size: tuple[int, int]
    channels: int
    context_channels: int
    camera_entries: int
    """Number of entries per camera, or 0 for a single-image model, which accepts any scene."""

    @classmethod
    def of(cls, config: Any) -> Self:
        """Read the format from a model's config. Missing fields default to RGB and no cameras."""
        return cls(
            config.size,
            getattr(config, "channels", 3),
            getattr(config, "context_channels", 3),
            getattr(config, "camera_entries", 0),
        )

    def views(self, scene: PosedScene, chosen: Any, context: bool = False) -> Any:
        """Decode only the `chosen` views of a scene, as `Views` of channels-last NumPy arrays."""
        images = scene.images
        if context and scene.context_images is not None:
            images = scene.context_images
        channels = self.context_channels if context else self.channels
        cameras: Any = scene.cameras[chosen, : self.camera_entries]
        return Views(gather_images(images, chosen, self.size, channels), cameras)

    def check_cameras(self, scene: PosedScene, name: str) -> None:
        """Raise a `UserError` if the scene's cameras differ in length from the model's."""
        entries = scene.cameras.shape[1]
        if self.camera_entries not in (0, entries):
            raise UserError(
                f"the cameras of {name} have {entries} entries, but the model takes "
                f"{self.camera_entries}."
            )

    def check(self, scene: PosedScene, name: str) -> PosedScene:
        """Return `scene`, or raise a `UserError` if the model cannot be trained or scored on it."""
        self.check_cameras(scene, name)
        if self.camera_entries and len(scene.cameras) < 2:
            raise UserError(f"{name} has only one view, but a prediction needs at least two.")
        return scene


def collate(rows: list[Sample]) -> dict[str, Any]:
    """Stack samples into a batch. Images become (scenes, views, channels, height, width)."""

    def stack(items: Any) -> Any:
        if isinstance(items[0], Views):
            images, cameras = map(stack, zip(*items, strict=True))
            return Views(images.movedim(-1, 2), cameras)
        return torch.from_numpy(np.array(items))

    return {name: stack([row[name] for row in rows]) for name in rows[0]}


def _take_cyclic(views: np.ndarray, count: int) -> np.ndarray:
    """The first `count` of `views`, repeating them if there are too few."""
    return views[:count] if len(views) >= count else np.resize(views, count)


@dataclass(frozen=True)
class _SceneSamples:
    """Base class of the datasets below, which have one sample per scene of a split."""

    split: SceneSplit
    format: ViewFormat

    collate = staticmethod(collate)

    def __len__(self) -> int:
        return len(self.split.scenes)

    def __str__(self) -> str:
        return self.split.description

    def name(self, index: int) -> str:
        """Where a sample's scene is stored."""
        return self.split.scenes.name(index)


@dataclass(frozen=True)
class TrainingViews(_SceneSamples):
    """Training samples: random context and target views of each scene, which never overlap."""

    context: tuple[int, int]
    """Minimum and maximum number of context views."""
    targets: int | None
    """Number of target views. With None, it is `drawn` minus the number of context views."""
    drawn: int = 0
    """Total number of context and target views, used when `targets` is None."""
    widen: tuple[int, int] | None = None
    """The steps between which the range of cameras grows from a quarter circle to a full one."""
    reach: float = np.pi
    """Largest azimuth of a camera's position, in radians on either side of the x axis."""
    fingerprint: str = ""
    """A hash by which a run notices that its training scenes have changed."""

    @property
    def runs(self) -> BlockShuffle:
        """The shuffle that the underlying reader handles efficiently."""
        return self.split.scenes.runs

    def for_step(self, number: int, rng: np.random.Generator) -> Self:
        """A copy for step `number`, with the view counts fixed, since a batch must share them."""
        low, high = self.context
        count = int(rng.integers(low, high + 1))
        reach = float(np.interp(number, self.widen, (np.pi / 4, np.pi))) if self.widen else np.pi
        targets = self.targets or self.drawn - count
        return replace(self, context=(count, count), targets=targets, reach=reach)

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        """Sample `context` and `targets`. A scene with too few views repeats some of them."""
        scenes, n_context, n_targets = self.split.scenes, self.context[1], self.targets or 1

        def read(index: int) -> Sample:
            scene = self.format.check(scenes.draw(index, rng), scenes.name(index))
            order = rng.permutation(len(scene.cameras))
            if self.reach < np.pi:
                # Cameras within reach tie, so they come first and keep their random order. The
                # others follow, nearest first, and are used only if those are too few.
                azimuth = np.arctan2(*scene.cameras[order, 1::-1].T)  # arctan2(y, x)
                excess = np.maximum(np.abs(azimuth) - self.reach, 1e-3)
                order = order[np.argsort(excess, kind="stable")][: n_context + n_targets]
            cut = min(n_targets, max(1, len(order) - n_context))
            context, targets = (
                _take_cyclic(order[cut:], n_context),
                _take_cyclic(order[:cut], n_targets),
            )
            return {
                "context": self.format.views(scene, context, context=True),
                "targets": self.format.views(scene, targets),
            }

        return first_readable(scenes, index, read)


@dataclass(frozen=True)
class TrainingImages(TrainingViews):
    """Training samples for a single-image model: one random view of each scene."""

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        """Sample one view, which is returned as `targets`."""

        def read(index: int) -> Sample:
            scene = self.split.scenes.draw(index, rng)
            return {"targets": self.format.views(scene, [rng.integers(len(scene.cameras))])}

        return first_readable(self.split.scenes, index, read)


@dataclass(frozen=True)
class HeldOutViews(_SceneSamples):
    """Validation samples: a scene's first views are the context, and its last view is the query.

    Views that lie along a path are first shuffled, in an order that depends only on the index.
    """

    context: int
    """Number of context views."""
    targets: int
    """Number of target views, including the query."""
    others: SceneSource | None = None
    """The scenes from which `wrong_context` is taken, or None to leave it out."""

    def usable(self, index: int) -> bool:
        """Whether a scene can be scored. If it cannot, a warning names it."""
        try:
            self._read(index)
        except UserError as error:
            report_bad_sample(error)
            return False
        return True

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        """Read `context`, and `targets`, which end with the query.

        `counts` is False for each target that only pads a scene with too few views. `wrong_camera`
        and `wrong_context` serve to check that a model uses its query camera and its context.
        """
        sample = first_readable(self.split.scenes, index, self._read)
        others = self.others
        if others:

            def context(index: int) -> Any:
                scene = self.format.check(others.scene(index), others.name(index))
                return self.format.views(scene, self.choose(scene, index)[0], context=True)

            sample["wrong_context"] = first_readable(others, index + len(others) // 2, context)
        return sample

    def write_example(self, folder: Path) -> Path:
        """Save an example input for predict.py, as a NumPy archive or a PNG, unless it exists."""
        path = folder / ("scene.npz" if self.context else "picture.png")

        def arrays(index: int) -> dict[str, Any]:
            scene = self.split.scenes.scene(index)
            views = spaced_indices(len(scene.cameras), _MAX_EXAMPLE_VIEWS)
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
        """The indices of the context views, and of the candidate targets with the query last."""
        order = np.arange(len(scene.cameras))
        if scene.in_sequence:
            order = keyed_rng("held-out views", index).permutation(order)
        if scene.held_out:
            known = order[~np.isin(order, scene.held_out)]
            return _take_cyclic(known, self.context), np.array(scene.held_out)
        cut = min(self.context, len(order) - 1)
        return _take_cyclic(order[:cut], self.context), order[cut:]

    def _read(self, index: int) -> Sample:
        scenes = self.split.scenes
        scene = self.format.check(scenes.scene(index), scenes.name(index))
        context, rest = self.choose(scene, index)
        targets = rest[spaced_indices(len(rest), self.targets)]
        # Pad at the front, so that the query stays last.
        counts = np.arange(self.targets)[::-1] < len(targets)
        targets = _take_cyclic(targets[::-1], self.targets)[::-1]
        sample = {"targets": self.format.views(scene, targets), "counts": counts}
        if self.context:
            sample["context"] = self.format.views(scene, context, context=True)
        return sample | self._extras(scene, context, targets)

    def _extras(self, scene: PosedScene, context: np.ndarray, targets: np.ndarray) -> Sample:
        """Further entries of a sample: here a camera other than the query's, unseen if possible."""
        unseen = np.setdiff1d(np.arange(len(scene.cameras)), [*context, targets[-1]])
        return {
            "wrong_camera": scene.cameras[unseen[len(unseen) // 2] if len(unseen) else context[0]]
        }


@dataclass(frozen=True)
class HeldOutObjects(HeldOutViews):
    """Validation samples with the ground truth for segmentation.

    `masks` covers the context views and then the targets. `objects` is the number of objects, or -1
    if the scene has no masks. `factors` has a row per object, and is padded with rows of NaN.
    """

    factors: int = 0
    """Number of generative factors per object, or 0 if none are known."""

    def _extras(self, scene: PosedScene, context: np.ndarray, targets: np.ndarray) -> Sample:
        views, size = [*context, *targets], self.format.size
        sample: Sample = {"masks": np.zeros((len(views), *size), np.uint8), "objects": -1}
        factors = np.full((_MAX_OBJECTS, self.factors), np.nan, np.float32)
        if scene.masks is not None:
            masks = gather_masks(scene.masks, views, size)
            void = masks == VOID
            if scene.factors is None:  # only visible objects are known, so renumber those
                numbers = np.searchsorted(np.union1d(masks, 0), masks)
                masks = np.where(void, VOID, numbers).astype(np.uint8)
            elif scene.factors.shape[1] == self.factors:
                factors[: len(scene.factors)] = scene.factors[:_MAX_OBJECTS]
            known = 0 if scene.factors is None else len(scene.factors)
            sample = {"masks": masks, "objects": max(known, int(masks[~void].max(initial=0)))}
        return sample | ({"factors": factors} if self.factors else {})


def context_range(views: int, arch: str) -> tuple[int, int]:
    """The minimum and maximum number of context views that the original GQN or JUMP code uses.

    Those depend on the dataset, which is recognised by its number of `views` per scene.
    """
    drawn = {10: 5 if arch == "gqn" else 10, 11: 7}.get(views, min(views, _MAX_SAMPLED_VIEWS))
    return 1, min(drawn if arch == "gqn" else drawn - 1, views - 1)


def _check_summary(summary: SceneSummary, split: SceneSplit, form: ViewFormat) -> None:
    """Raise a `UserError` if a split's cameras do not fit the model, or it has too few views."""
    entries = summary.cameras.shape[1]
    if entries != form.camera_entries:
        raise UserError(
            f"the model takes cameras of {form.camera_entries} entries, but those of "
            f"{split.description} have {entries}."
        )
    if summary.views < 2:
        raise UserError(f"a prediction needs two views, but {split.description} have one each.")


def training_views(
    data: SceneData,
    form: ViewFormat,
    context: Sequence[int],
    targets: int | None,
    drawn: int | None = None,
    widen: tuple[int, int] | None = None,
) -> TrainingViews:
    """Build the training set of a model that predicts target views from context views.

    `context` is one number, or a minimum and a maximum. It and `targets` are reduced if the scenes
    have too few views. Without `targets`, a sample has `drawn` views in all, which by default is
    one more than the largest context.
    """
    if widen and (widen[0] >= widen[1] or form.camera_entries < POSE_ENTRIES):
        raise UserError("--widen takes two increasing steps, and needs cameras that are poses.")
    if len(context) not in (1, 2) or context[0] > context[-1]:
        raise UserError("--context takes one number, or a minimum and a maximum.")
    _check_summary(data.survey, data.train, form)
    views = data.survey.views
    high = min(context[-1], views - 1)
    low = min(context[0], high)
    n_targets = targets and min(targets, views - high)
    if (low, high, n_targets) != (context[0], context[-1], targets):
        log.warning(
            f"the scenes have {views} views, so a step takes at most {high} as context and "
            f"{views - high} as targets"
        )
    drawn = max(high + 1, min(drawn or 0, _MAX_SAMPLED_VIEWS))
    return TrainingViews(
        data.train, form, (low, high), n_targets, drawn, widen, np.pi, data.survey.fingerprint
    )


def training_images(data: SceneData, form: ViewFormat) -> TrainingImages:
    """Build the training set of a single-image model."""
    return TrainingImages(data.train, form, (0, 0), 1, fingerprint=data.survey.fingerprint)


def held_out_views(
    data: SceneData, form: ViewFormat, context: int, others: SceneSource | None = None
) -> HeldOutViews:
    """Build the validation set. `context` is reduced if it would leave no view to predict."""
    summary = summarise_scenes(data.val.scenes)
    if context:
        _check_summary(summary, data.val, form)
    if context >= summary.views:
        context = summary.views - 1
        log.warning(
            f"the validation scenes have {summary.views} views, so the context is {context}"
        )
    return HeldOutViews(data.val, form, context, min(summary.views - context, _MAX_TARGETS), others)


def held_out_objects(data: SceneData, form: ViewFormat, context: int) -> HeldOutObjects:
    """Build the validation set of an object-centric model, on the views that train_views.py uses.

    With a `context` of 0, any view of a scene can be a target.
    """
    summary, views = summarise_scenes(data.val.scenes), held_out_views(data, form, context)
    return HeldOutObjects(**vars(views), factors=summary.factors)
