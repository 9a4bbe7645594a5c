"""Training and held-out pairs, from whatever `--data` names."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.epipolar import homogeneous
from common.errors import UserError, did_you_mean
from common.files import atomic_write, natural_key, require_unused
from common.logging import log, progress_bar
from data.colmap import reconstruction_around
from data.pairs.base import Pair, PairDataset, PairSubset, label_pair
from data.pairs.discover import PairScene, find_pair_scenes, sibling_split_files
from data.pairs.pairing import PairSelection
from data.pairs.sift import SiftConfig
from data.pairs.synthetic import SyntheticPairs
from data.splits import Divided, SplitPolicy, Splits, as_splits, every_ninth, split_by_name

_BUILT_IN = {"train": 100_000, "val": 256}

_CLEARLY_WRONG = 1e-3  # a squared epipolar distance
_TRIES = 1000


@dataclass
class PairData(SplitPolicy[list[PairScene], PairDataset]):
    """Opens `train` and `val` on first use."""

    data: str | None
    """A file, a folder or `hf:NAME`; without one, the built-in pairs."""
    val_data: str | None = None
    val_scenes: Sequence[str] = ()
    """Scenes of `data` that are not trained on and, without `val_data`, are scored."""
    choice: PairSelection = PairSelection(10_000)
    val_choice: PairSelection = PairSelection(100)
    sift: SiftConfig = SiftConfig()
    built_in_matches: int = 2000
    columns: Sequence[str] = ()
    needs: Sequence[str] = ()
    """Which of `ratios` and `mutuals` the pairs must have."""

    def export(self, folder: Path) -> None:
        """Write both sets in OANet's layout, as `pairs-train.hdf5` and `pairs-val.hdf5`."""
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
                write_pairs(staged / f"pairs-{split}.hdf5", map(pairs.sample, rows))
        log.info(f"wrote {self.train}, and {self.val}, to {folder}")

    def _find_data(self) -> Splits[list[PairScene]]:
        if self.data is None:
            return partial(self._built_in, "train"), partial(self._built_in, "val")
        scenes = find_pair_scenes(self.data, self.columns)
        if Path(self.data).is_file():
            scenes += sibling_split_files(Path(self.data))
        named = [scene for name in self.val_scenes for scene in self._called(name, scenes)]
        names = {scene.name for scene in named}
        places = {scene.place for scene in self._val_data()} if self._val_data else set()
        train, declared = split_by_name(scenes)
        train = [scene for scene in train if scene.name not in names and scene.place not in places]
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
        parts = (scene.open(selection, self.sift) for scene in source)
        return self._checked(parts, "train on" if training else "hold out")

    def _divide(self, source: list[PairScene]) -> Divided[PairDataset]:
        if len(source) == 1:
            kept, held_out = _split_one_scene(source[0].open(self.choice, self.sift))
            return (
                partial(self._checked, [kept], "train on"),
                partial(self._checked, [held_out], "hold out"),
            )
        train, val = ([source[i] for i in indices] for indices in every_ninth(len(source)))
        return partial(self._open, train, training=True), partial(self._open, val, training=False)

    def _built_in(self, split: str) -> list[PairScene]:
        if self.val_scenes:
            raise UserError("--val-scenes goes with --data: the built-in pairs have no scenes.")
        source = SyntheticPairs(split, _BUILT_IN[split], self.built_in_matches)
        pairs = PairSubset("the built-in surfaces", source, range(len(source)))
        return [PairScene(pairs.label, split, split, lambda *_: pairs)]

    def _checked(self, parts: Iterable[PairSubset], purpose: str) -> PairDataset:
        if not (filled := [part for part in parts if len(part.rows)]):
            raise UserError(f"there is no usable pair to {purpose}.")
        for label, source, rows in filled:
            first = source.pair(rows[0])
            if lacks := [name for name in self.needs if getattr(first, name) is None]:
                raise UserError(
                    f"the pairs of {label} have no {lacks[0]}, which a model with "
                    f"--{lacks[0][:-1]} other than none needs."
                )
        return PairDataset(filled)

    def _called(self, name: str, scenes: list[PairScene]) -> list[PairScene]:
        """Of a scene that is in several splits, only the last: test, else val."""
        name = name.strip("/")
        if not (found := [scene for scene in scenes if f"/{scene.name}".endswith(f"/{name}")]):
            names = sorted({scene.name for scene in scenes}, key=natural_key)
            raise UserError(
                f"--val-scenes {name} is not in {self.data}, which has {', '.join(names[:20])}"
                f"{' and more' if len(names) > 20 else ''}.{did_you_mean(name, names)}"
            )
        found.sort(key=lambda scene: {"train": 0, "test": 2}.get(scene.split, 1))
        return list({scene.name: scene for scene in found}.values())


def _split_one_scene(scene: PairSubset) -> tuple[PairSubset, PairSubset]:
    """The training and validation pairs of data that has only one scene."""
    label, source, rows = scene
    if len(rows) and source.views(rows[0]):
        names = [{view.name for view in source.views(row) or ()} for row in rows]
        everyone = sorted(set().union(*names), key=natural_key)
        apart = {everyone[i] for i in every_ninth(len(everyone))[1]}
        val = [row for row, pair in zip(rows, names, strict=True) if pair & apart]
        how = "the pairs of every ninth photograph"
    else:  # such files go scene by scene, so the end shares the least with the rest
        val, how = list(rows[-max(1, len(rows) // 9) :]), "the last ninth of its pairs"
    log.warning(
        f"{label} cannot be split by scene, so {how} are held out. For scores on unseen "
        "scenes, give more scenes or --val-data."
    )
    return PairSubset(label, source, sorted(set(rows) - set(val))), PairSubset(label, source, val)


class Augmentation(NamedTuple):
    """Changes to a pair whose effect on the pose is known exactly."""

    flip: bool = False
    roll: float = 0.0
    tilt: float = 0.0
    spoil: float = 0.0

    def apply(self, pair: Pair, rng: np.random.Generator) -> Pair:
        """The changed pair, labelled anew."""
        if not any(self):
            return pair
        pair = _spoilt(pair, self.spoil * rng.random(), rng)
        mirror = torch.tensor([-1.0 if self.flip and rng.random() < 0.5 else 1.0, 1, 1])
        first, second = (self._turn(rng) * mirror for _ in range(2))
        ends = homogeneous(pair.matches.unflatten(1, (2, 2)).double())
        rays = torch.einsum("vij,nvj->nvi", torch.stack([first, second]), ends)
        depth = rays[..., 2:].where(rays[..., 2:] > 0.1, torch.nan)  # turned out of sight
        return label_pair(
            (rays[..., :2] / depth).flatten(1),
            second @ pair.rotation.double() @ first.T,
            second @ pair.translation.double(),
            ratios=pair.ratios,
            mutuals=pair.mutuals,
            intrinsics=pair.intrinsics,
        )

    def _turn(self, rng: np.random.Generator) -> Tensor:
        angles = np.radians(rng.uniform(-1, 1, 3) * (self.tilt, self.tilt, self.roll))
        axes = (angles * (1, 1, 0), angles * (0, 0, 1))
        tilt, roll = (torch.from_numpy(np.cross(np.eye(3), axis)).matrix_exp() for axis in axes)
        return tilt @ roll


def _spoilt(pair: Pair, share: float, rng: np.random.Generator) -> Pair:
    """As if the views overlapped less: beyond a random line, every match is a wrong one."""
    wrong, count = (pair.distances > _CLEARLY_WRONG).nonzero()[:, 0], len(pair.matches)
    if not (share and len(wrong)):
        return pair
    along = pair.matches[:, :2] @ torch.from_numpy(rng.normal(size=2)).float()
    spoilt = along.argsort(stable=True)[: int(share * count)]
    rows = torch.arange(count)
    rows[spoilt] = wrong[rng.integers(len(wrong), size=len(spoilt))]
    other = pair.select(rows)
    return other._replace(matches=torch.cat([pair.matches[:, :2], other.matches[:, 2:]], dim=1))


@dataclass
class TrainingPairs(PairDataset):
    """One pair with too few matches would cut its whole batch short, so the next stands in."""

    admitted: Callable[[Tensor, Tensor | None, Tensor | None], Tensor]
    """From matches, ratios and mutual flags to the rows that pass the model's filters."""
    fewest: int
    augmentation: Augmentation = Augmentation()
    _skipped: set[int] = field(default_factory=set)

    def sample(self, index: int, rng: np.random.Generator | None = None) -> Pair:
        for tried in range(index, index + min(_TRIES, len(self))):
            tried %= len(self)
            pair = super().sample(tried)
            changed = pair if rng is None else self.augmentation.apply(pair, rng)
            for candidate in (changed, pair):
                rows = self.admitted(*candidate.inputs[:3])
                if len(rows) >= self.fewest:
                    whole = len(rows) == len(candidate.matches)
                    return candidate if whole else candidate.select(rows)
            if tried not in self._skipped:
                self._skipped.add(tried)
                log.warning(
                    f"skipping {self.name(tried)}: {len(rows)} usable matches, and "
                    f"the model needs {self.fewest} ({len(self._skipped)} skipped so far)"
                )
        raise UserError(
            f"no pair from {self.name(index)} on has the {self.fewest} matches that the model "
            "needs. If --ratio or --mutual filters them, loosen that."
        )


def example_inputs(pairs: PairDataset, run: Path) -> list[str | Path]:
    """Its photographs, if their cameras will be found; else its matches, left in `samples/`."""
    index = len(pairs) // 2
    if (views := pairs.views(index)) and reconstruction_around(views[0].path):
        return [view.path for view in views]
    pair, path = pairs.sample(index), run / "samples" / "matches.npz"
    if not path.exists():
        arrays = {"matches": pair.matches, "ratios": pair.ratios, "mutuals": pair.mutuals}
        with atomic_write(path) as staged:
            np.savez(
                staged, allow_pickle=False, **{k: x for k, x in arrays.items() if x is not None}
            )
    return [path, "--normalised"]
