"""A pair of views as matches with their true pose, and data sets of those."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from common.epipolar import epipolar_distance, essential_from_pose
from common.errors import UserError
from common.file_checks import MATCHES_LIMIT
from common.logging import counted
from common.sampling import keyed_seed
from data.cameras import View
from data.splits import ConcatIndex

_BY_MATCH = ("matches", "distances", "ratios", "mutuals")

REQUIRED_FIELDS = ("xs", "Rs", "ts")
_INTRINSICS = ("f1s", "cx1s", "cy1s", "f2s", "cx2s", "cy2s")
OANET_FIELDS = (*REQUIRED_FIELDS, "ys", "ratios", "mutuals", *_INTRINSICS)
_FOR_NO_NUMBER = {"ys": 1, "ratios": 1, "mutuals": 0}  # 0 over 0 says nothing for a match


class Pair(NamedTuple):
    """In float32. `stack_pairs` gives the same with a batch axis in front."""

    matches: Tensor
    """(n, 4), in normalised camera coordinates."""
    distances: Tensor
    """(n,): the squared symmetric epipolar distance under the true pose."""
    rotation: Tensor
    translation: Tensor
    ratios: Tensor | None = None
    mutuals: Tensor | None = None
    intrinsics: Tensor | None = None
    """(2, 4): fx, fy, cx and cy of each camera."""

    @property
    def inputs(self) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        """What a model may see: the matches, their ratios and mutual flags, and focal lengths."""
        focals = None if self.intrinsics is None else self.intrinsics[..., :2]
        return self.matches, self.ratios, self.mutuals, focals

    def select(self, rows: Tensor) -> "Pair":
        """Some of the matches, by indices or by a mask."""
        columns = {name: getattr(self, name) for name in _BY_MATCH}
        return self._replace(**{name: x[rows] for name, x in columns.items() if x is not None})


def label_pair(
    matches: Tensor, rotation: Tensor, translation: Tensor, **rest: Tensor | None
) -> Pair:
    """A pair whose distances are worked out from its pose. Matches that are not finite go."""
    matches, rotation, translation = matches.double(), rotation.double(), translation.double()
    translation = translation / translation.norm()
    distances = epipolar_distance(matches, essential_from_pose(rotation, translation))
    pair = Pair(matches.float(), distances.float(), rotation.float(), translation.float(), **rest)
    return pair.select(pair.matches.isfinite().all(dim=1))


def stack_pairs(pairs: Sequence[Pair], size: int, rng: Callable[[], np.random.Generator]) -> Pair:
    """A batch. A longer pair is cut to a random `size` of its matches, by a new `rng()`."""

    def cut(pair: Pair) -> Pair:
        if len(pair.matches) == size:
            return pair
        return pair.select(torch.from_numpy(rng().permutation(len(pair.matches))[:size]))

    columns = zip(*map(cut, pairs), strict=True)
    return Pair._make(None if any(x is None for x in xs) else torch.stack(xs) for xs in columns)


class PairSource(Protocol):
    """Pairs as they are stored."""

    def __len__(self) -> int: ...

    def pair(self, index: int) -> Pair:
        """Read one."""

    def name(self, index: int) -> str:
        """What to call it."""

    def views(self, index: int) -> tuple[View, View] | None:
        """Its photographs, if they are known."""


class PairSubset(NamedTuple):
    """Some of a source's pairs."""

    label: str
    source: PairSource
    rows: Sequence[int]


@dataclass
class PairDataset:
    """The pairs of several parts, one after another and as they are stored."""

    parts: list[PairSubset]

    def __len__(self) -> int:
        return len(self._index)

    def __str__(self) -> str:
        labels = [part.label for part in self.parts]
        more = f" and {len(labels) - 5} more" if len(labels) > 5 else ""
        return f"{counted(len(self), 'pair')} of {', '.join(labels[:5])}{more}"

    @property
    def fingerprint(self) -> str:
        """Tells apart two choices of scenes that have as many pairs."""
        return f"{keyed_seed(*(f'{part.label} {len(part.rows)}' for part in self.parts)):x}"

    def sample(self, index: int, rng: np.random.Generator | None = None) -> Pair:
        source, row = self._locate(index)
        return source.pair(row)

    def name(self, index: int) -> str:
        source, row = self._locate(index)
        return source.name(row)

    def views(self, index: int) -> tuple[View, View] | None:
        """A pair's photographs, if they are known."""
        source, row = self._locate(index)
        return source.views(row)

    def collate(self, samples: list[Pair]) -> list[Pair]:
        """Pairs differ in length, so a batch is a list."""
        return samples

    @cached_property
    def _index(self) -> ConcatIndex:
        return ConcatIndex(len(part.rows) for part in self.parts)

    def _locate(self, index: int) -> tuple[PairSource, int]:
        number, offset = self._index.locate(index)
        part = self.parts[number]
        return part.source, int(part.rows[offset])


def from_record(record: Mapping[str, Any], name: str) -> Pair:
    """Without `ys`, the distances come from the pose. Matches that are not finite go."""

    def field(key: str, *shape: int) -> np.ndarray:
        try:
            values = np.array(record[key], np.float32)
            if values.size and shape[0] == -1 and values.shape[-1] != shape[-1]:
                raise ValueError(f"its shape is {values.shape}")
            return values.reshape(shape if values.size else (0, *shape[1:]))
        except (ValueError, TypeError, IndexError) as error:
            wanted = "x".join(map(str, shape)).replace("-1", "N")
            raise UserError(f"{name}: {key} should hold {wanted} numbers: {error}.") from error

    matches, rotation, translation = field("xs", -1, 4), field("Rs", 3, 3), field("ts", 3)
    with np.errstate(all="ignore"):
        if not (len(rotation) and np.abs(rotation @ rotation.T - np.eye(3)).max() < 1e-2):
            raise UserError(f"{name}: Rs is not a rotation: {rotation.tolist()}.")
        if not 0 < np.linalg.norm(translation) < np.inf:
            raise UserError(f"{name}: ts is {translation.tolist()}, which has no direction.")
    MATCHES_LIMIT.check(len(matches), name)
    sizes = np.abs(matches)
    usable = sizes < 1e4  # unlike NaN, or the largest float
    if 2 * np.count_nonzero(sizes[usable] > 5) > np.count_nonzero(usable):
        reach = np.median(sizes[usable])
        raise UserError(f"{name}: xs are about {reach:.0f}. They should be normalised, not pixels.")

    given = {key for key in OANET_FIELDS if record.get(key) is not None}
    columns = {"xs": matches}
    for key in given & _FOR_NO_NUMBER.keys():
        values = field(key, len(matches))
        if len(values) != len(matches):
            raise UserError(f"{name}: ys, ratios and mutuals need a number for each match.")
        columns[key] = np.where(np.isfinite(values), values, _FOR_NO_NUMBER[key])
    rows = slice(None) if usable.all() else usable.all(axis=1)
    found = {key: torch.from_numpy(values[rows]) for key, values in columns.items()}
    rest: dict[str, Any] = {key: found.get(key) for key in ("ratios", "mutuals")}
    if given.issuperset(_INTRINSICS):
        intrinsics = np.concatenate([field(k, 2 if k[0] == "f" else 1) for k in _INTRINSICS])
        rest["intrinsics"] = torch.from_numpy(intrinsics.reshape(2, 4))

    pose = torch.from_numpy(rotation), torch.from_numpy(translation)
    if "ys" in found:
        return Pair(found["xs"], found["ys"], *pose, **rest)
    return label_pair(found["xs"], *pose, **rest)


def to_record(pair: Pair) -> dict[str, np.ndarray]:
    """With OANet's shapes. What the pair lacks is left out."""
    record = {
        "xs": pair.matches[None],
        "ys": pair.distances[:, None],
        "Rs": pair.rotation,
        "ts": pair.translation[:, None],
        "ratios": pair.ratios,
        "mutuals": pair.mutuals,
    }
    for view, camera in enumerate([] if pair.intrinsics is None else pair.intrinsics, 1):
        record |= {
            f"f{view}s": camera[None, :2],
            f"cx{view}s": camera[2:3],
            f"cy{view}s": camera[3:],
        }
    return {key: values.numpy() for key, values in record.items() if values is not None}
