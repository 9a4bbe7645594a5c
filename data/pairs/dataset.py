"""Training and validation datasets of image pairs for match filtering, and their augmentation."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.epipolar import homogeneous
from common.errors import FatalError, UserError, did_you_mean
from common.files import atomic_write, natural_key, raise_if_fatal, require_unused
from common.logging import counted, log, progress_bar, warn_from_any_rank
from common.sampling import recorded_bad_samples, report_bad_sample
from data.colmap import reconstruction_containing
from data.files import report_skipped
from data.pairs.base import Pair, PairDataset, PairSubset, label_pair
from data.pairs.discover import PairScene, find_pair_scenes, sibling_split_files
from data.pairs.pairing import PairSelection
from data.pairs.sift import SiftConfig
from data.pairs.synthetic import Generator, RealisticPairs, SyntheticPairs
from data.splits import Divided, SplitPolicy, Splits, as_splits, every_ninth, split_by_name
from data.transforms import transforms_view

_BUILT_IN = {"train": 100_000, "val": 256}  # number of synthetic pairs in each split
_MIXED_IN = RealisticPairs("train", 10**9, SiftConfig().keypoints)
_OUTLIER_DISTANCE = 1e-3  # a match with a larger squared epipolar distance is clearly an outlier
_MAX_TRIES = 1000  # pairs to try in search of one with enough matches


def _add_outliers(pair: Pair, fraction: float, rng: np.random.Generator) -> Pair:
    """Turn a fraction of the matches into outliers, as if the two views overlapped less.

    The corrupted matches are those on one side of a random line in the first image.
    """
    outliers = (pair.distances > _OUTLIER_DISTANCE).nonzero()[:, 0]
    count = len(pair.matches)
    if not (fraction and len(outliers)):
        return pair
    projection = pair.matches[:, :2] @ torch.from_numpy(rng.normal(size=2)).float()
    corrupted = projection.argsort(stable=True)[: int(fraction * count)]
    # Each corrupted match keeps its first point, and takes all else from a random outlier.
    rows = torch.arange(count)
    rows[corrupted] = outliers[rng.integers(len(outliers), size=len(corrupted))]
    donors = pair.select(rows)
    return donors._replace(matches=torch.cat([pair.matches[:, :2], donors.matches[:, 2:]], dim=1))


class Augmentation(NamedTuple):
    """Random augmentations of a pair whose effect on the ground-truth pose is known exactly."""

    flip: bool = False
    """Flip both images horizontally with probability 0.5."""
    roll: float = 0.0
    """Maximum rotation of each camera about its optical axis, in degrees."""
    tilt: float = 0.0
    """Maximum rotation of each camera about its x and y axes, in degrees."""
    spoil: float = 0.0
    """Maximum fraction of the matches to replace with outliers, as if the views overlapped less."""
    drop_ratios: float = 0.0
    """Probability of hiding a pair's ratios. Half of those pairs lose their mutual flags too."""

    def apply(self, pair: Pair, rng: np.random.Generator) -> Pair:
        """Return the augmented pair, with its pose and epipolar distances recomputed."""
        if not any(self):
            return pair
        pair = _add_outliers(pair, self.spoil * rng.random(), rng)
        if self.drop_ratios and rng.random() < self.drop_ratios:
            pair = pair._replace(ratios=None, mutuals=pair.mutuals if rng.random() < 0.5 else None)
        mirror = torch.tensor([-1.0 if self.flip and rng.random() < 0.5 else 1.0, 1, 1])
        # One transform per camera. The matches and the pose are both mapped through them.
        first, second = (self._random_rotation(rng) * mirror for _ in range(2))
        points = homogeneous(pair.matches.unflatten(1, (2, 2)).double())
        rays = torch.einsum("vij,nvj->nvi", torch.stack([first, second]), points)
        # Points that are rotated out of view become NaN, so `label_pair` drops their matches.
        depth = rays[..., 2:].where(rays[..., 2:] > 0.1, torch.nan)
        return label_pair(
            (rays[..., :2] / depth).flatten(1),
            second @ pair.rotation.double() @ first.T,
            second @ pair.translation.double(),
            ratios=pair.ratios,
            mutuals=pair.mutuals,
            intrinsics=pair.intrinsics,
        )

    def _random_rotation(self, rng: np.random.Generator) -> Tensor:
        """Sample a (3, 3) camera rotation: a roll, followed by a tilt."""
        angles = np.radians(rng.uniform(-1, 1, 3) * (self.tilt, self.tilt, self.roll))
        axes = (angles * (1, 1, 0), angles * (0, 0, 1))
        tilt, roll = (torch.from_numpy(np.cross(np.eye(3), axis)).matrix_exp() for axis in axes)
        return tilt @ roll


@dataclass
class TrainingPairs(PairDataset):
    """A dataset that augments pairs and applies the model's match filters to them.

    A batch is truncated to its shortest pair, so a pair with too few matches is replaced by the
    next one.
    """

    admitted: Callable[[Tensor, Tensor | None, Tensor | None], Tensor]
    """Maps matches, ratios and mutual flags to the indices that pass the model's filters."""
    fewest: int
    """Minimum number of matches that the model needs."""
    augmentation: Augmentation = Augmentation()
    _skipped: set[int] = field(default_factory=set)
    synthetic_fraction: float = 0.0
    """Probability that a realistic built-in pair takes a sample's place."""

    def sample(self, index: int, rng: np.random.Generator | None = None) -> Pair:
        for tried in range(index, index + min(_MAX_TRIES, len(self))):
            tried %= len(self)
            if self.synthetic_fraction and rng and rng.random() < self.synthetic_fraction:
                pair = _MIXED_IN.pair(int(rng.integers(len(_MIXED_IN))))
            else:
                pair = super().sample(tried)
            augmented = pair if rng is None else self.augmentation.apply(pair, rng)
            for candidate in (augmented, pair):  # augmentation may have dropped too many matches
                rows = self.admitted(*candidate.inputs[:3])
                if len(rows) >= self.fewest:
                    all_kept = len(rows) == len(candidate.matches)
                    return candidate if all_kept else candidate.select(rows)
            if tried not in self._skipped:
                self._skipped.add(tried)
                warn_from_any_rank(
                    f"skipping {self.name(tried)}: {len(rows)} usable matches, and "
                    f"the model needs {self.fewest} ({len(self._skipped)} skipped so far)"
                )
        raise FatalError(
            f"no pair from {self.name(index)} on has the {self.fewest} matches that the model "
            "needs. If --ratio or --mutual filters them, relax that filter."
        )


def _readable(read: Callable[[int], Pair], rows: Iterable[int]) -> Iterator[Pair]:
    """Yield the pairs that can be read, and name the others."""
    for row in rows:
        try:
            yield read(row)
        except UserError as error:
            report_bad_sample(error)


def example_inputs(pairs: PairDataset, run: Path) -> list[str | Path]:
    """Return arguments with which `predict.py` can be tried on one of `pairs`.

    They are the pair's two images, if `predict.py` will be able to find their cameras. Otherwise
    the pair's matches are saved in the run's `samples/` folder and passed as a file.
    """
    index = len(pairs) // 2
    views = pairs.views(index)
    if views and (reconstruction_containing(views[0].path) or transforms_view(views[0].path)):
        return [view.path for view in views]
    path = run / "samples" / "matches.npz"
    if not path.exists():
        pair = next(_readable(pairs.sample, chain(range(index, len(pairs)), range(index))))
        arrays = {"matches": pair.matches, "ratios": pair.ratios, "mutuals": pair.mutuals}
        present = {key: values for key, values in arrays.items() if values is not None}
        with atomic_write(path) as staged:
            np.savez(staged, allow_pickle=False, **present)
    return [path, "--normalised"]


def _split_one_scene(scene: PairSubset) -> tuple[PairSubset, PairSubset]:
    """Split the pairs into training and validation when the data has only one scene."""
    label, source, rows = scene
    if len(rows) and source.views(rows[0]):
        pair_images = [{view.name for view in source.views(row) or ()} for row in rows]
        all_images = sorted(set().union(*pair_images), key=natural_key)
        val_images = {all_images[i] for i in every_ninth(len(all_images))[1]}
        val = [row for row, images in zip(rows, pair_images, strict=True) if images & val_images]
        how = "the pairs of every ninth image"
    else:  # files of pairs are ordered by scene, so the end overlaps least with the rest
        val = list(rows[-max(1, len(rows) // 9) :])
        how = "the last ninth of its pairs"
    log.warning(
        f"{label} cannot be split by scene, so {how} are held out. To evaluate on unseen "
        "scenes, give more scenes or --val-data."
    )
    return PairSubset(label, source, sorted(set(rows) - set(val))), PairSubset(label, source, val)


@dataclass
class PairData(SplitPolicy[list[PairScene], PairDataset]):
    """Training and validation pairs, split by scene. `train` and `val` open on first use."""

    data: str | None
    """A file, a folder or `hf:NAME`. None selects the built-in synthetic pairs."""
    val_data: str | None = None
    val_scenes: Sequence[str] = ()
    """Scenes of `data` to exclude from training. Without `val_data`, validation uses them."""
    choice: PairSelection = PairSelection(10_000)
    """How the pairs of each training scene are selected."""
    val_choice: PairSelection = PairSelection(100)
    """How the pairs of each validation scene are selected."""
    sift: SiftConfig = SiftConfig()
    built_in_matches: int = 2000
    """Number of matches in each simple built-in pair. A realistic one has one a keypoint."""
    columns: Sequence[str] = ()
    needs: Sequence[str] = ()
    """Which of `ratios` and `mutuals` the pairs must have."""
    generator: Generator = "simple"
    """Which kind of built-in pairs to use."""

    def export(self, folder: Path) -> None:
        """Write both splits in OANet's layout, as `pairs-train.hdf5` and `pairs-val.hdf5`."""
        from data.pairs.hdf5 import write_pairs

        require_unused(folder, "--export")
        if self.data and folder.resolve().is_relative_to(Path(self.data).resolve()):
            raise UserError(
                f"--export {folder} is inside --data, which would then hold its pairs twice."
            )
        with atomic_write(folder) as staged:
            staged.mkdir()
            for split, pairs in [("train", self.train), ("val", self.val)]:
                rows = progress_bar(range(len(pairs)), f"writing {split}", len(pairs))
                with recorded_bad_samples() as problems:
                    write_pairs(staged / f"pairs-{split}.hdf5", _readable(pairs.sample, rows))
                what = counted(len(problems), "pair")
                report_skipped(problems, what, remaining=len(pairs) - len(problems))
        log.info(f"wrote {self.train}, and {self.val}, to {folder}")

    def _find_data(self) -> Splits[list[PairScene]]:
        if self.data is None:
            return partial(self._built_in, "train"), partial(self._built_in, "val")
        scenes = find_pair_scenes(self.data, self.columns)
        if Path(self.data).is_file() and Path(self.data).suffix.lower() != ".json":
            scenes += sibling_split_files(Path(self.data))
        named = [scene for name in self.val_scenes for scene in self._scenes_named(name, scenes)]
        val_names = {scene.name for scene in named}
        val_places = {scene.place for scene in self._val_data()} if self._val_data else set()
        train, declared = split_by_name(scenes)
        # Never train on a scene that --val-scenes or --val-data names.
        train = [
            scene
            for scene in train
            if scene.name not in val_names and scene.place not in val_places
        ]
        return as_splits(train, named or declared)

    def _find_val_data(self) -> Splits[list[PairScene]] | None:
        if not self.val_data:
            return None
        scenes = find_pair_scenes(self.val_data, self.columns)
        return as_splits(scenes, split_by_name(scenes)[1])

    def _open(self, source: list[PairScene], training: bool) -> PairDataset:
        if training and not source:
            raise UserError(f"all of {self.data} is held out: no scene is left to train on.")
        selection = self.choice if training else self.val_choice
        parts, problems = [], []
        for scene in source:
            try:
                parts.append(scene.open(selection, self.sift))
            except UserError as error:
                raise_if_fatal(error)
                problems.append(error)
        remaining = len(parts) if problems else None
        report_skipped(problems, counted(len(problems), "scene"), remaining=remaining)
        return self._checked_dataset(parts, "train on" if training else "validate on")

    def _divide(self, source: list[PairScene]) -> Divided[PairDataset]:
        if len(source) == 1:
            train_pairs, val_pairs = _split_one_scene(source[0].open(self.choice, self.sift))
            return (
                partial(self._checked_dataset, [train_pairs], "train on"),
                partial(self._checked_dataset, [val_pairs], "validate on"),
            )
        train, val = ([source[i] for i in indices] for indices in every_ninth(len(source)))
        return partial(self._open, train, training=True), partial(self._open, val, training=False)

    def _files(self, dataset: PairDataset) -> Iterator[Path]:
        for _, source, rows in dataset.parts:
            if source.views(rows[0]):
                yield from (view.path for row in rows for view in source.views(row) or ())
            elif hasattr(source, "path"):
                yield source.path

    def _built_in(self, split: str) -> list[PairScene]:
        if self.val_scenes:
            raise UserError("--val-scenes goes with --data: the built-in pairs have no scenes.")
        source = SyntheticPairs(split, _BUILT_IN[split], self.built_in_matches)
        label = "the built-in surfaces"
        if self.generator == "realistic":
            source = RealisticPairs(split, _BUILT_IN[split], self.sift.keypoints)
            label = "the built-in scenes"
        pairs = PairSubset(label, source, range(len(source)))
        return [PairScene(pairs.label, split, split, lambda *_: pairs)]

    def _checked_dataset(self, parts: Iterable[PairSubset], purpose: str) -> PairDataset:
        """Make a dataset of the readable parts, checking that they have the fields in `needs`."""
        usable, problems = [], []
        for label, source, rows in parts:
            with recorded_bad_samples() as bad:  # the run names them, when it meets them
                first = next(_readable(source.pair, rows[:_MAX_TRIES]), None)
            if first is None:
                problems += bad[:1]
                continue
            usable.append(PairSubset(label, source, rows))
            missing = [name for name in self.needs if getattr(first, name) is None]
            if missing:
                raise UserError(
                    f"the pairs of {label} have no {missing[0]}, which the model needs unless "
                    f"--{missing[0].removesuffix('s')} is none."
                )
        what, failure = counted(len(problems), "scene"), f"there is no usable pair to {purpose}."
        report_skipped(problems, what, remaining=len(usable), failure=failure)
        return PairDataset(usable)

    def _scenes_named(self, name: str, scenes: list[PairScene]) -> list[PairScene]:
        """Find the scenes called `name`. For one in several splits, prefer test, then val."""
        name = name.strip("/")
        found = [scene for scene in scenes if f"/{scene.name}".endswith(f"/{name}")]
        if not found:
            names = sorted({scene.name for scene in scenes}, key=natural_key)
            raise UserError(
                f"--val-scenes {name} is not in {self.data}, which has {', '.join(names[:20])}"
                f"{' and more' if len(names) > 20 else ''}.{did_you_mean(name, names)}"
            )
        # Sort the preferred split last, since the dict keeps the last scene of each name.
        found.sort(key=lambda scene: {"train": 0, "test": 2}.get(scene.split, 1))
        return list({scene.name: scene for scene in found}.values())
