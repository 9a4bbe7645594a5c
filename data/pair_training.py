"""Pairs as training sees them: augmented, filtered, and never too short."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.epipolar import homogeneous
from common.errors import UserError
from common.messages import log
from data.pairs import Pair, Pairs, labelled

_CLEARLY_WRONG = 1e-3  # a squared epipolar distance
_TRIES = 1000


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
        return labelled(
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
class TrainingPairs(Pairs):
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
