"""Samples for the slot models: single pictures to train on, and held-out views with their masks."""

from dataclasses import dataclass

import numpy as np

from data.scene_arrays import gather_masks
from data.scene_data import SceneData, survey
from data.scene_views import HeldOutViews, Sample, TrainingViews, ViewFormat, held_out_views
from data.scenes import Scene, first_readable

_MOST_OBJECTS = 12  # of a scene, whose factors are scored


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

    def _further(self, scene: Scene, context: np.ndarray, targets: np.ndarray) -> Sample:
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
    found, views = survey(data.val.scenes), held_out_views(data, form, context)
    return HeldOutObjects(**vars(views), factors=found.factors)
