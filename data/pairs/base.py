"""An image pair as putative matches with the ground-truth pose, and datasets of such pairs."""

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
from common.sampling import keyed_seed, upload
from data.cameras import View
from data.splits import ConcatIndex

_PER_MATCH_FIELDS = ("matches", "distances", "ratios", "mutuals")

# OANet's field names: xs are the matches, ys their epipolar distances, and Rs and ts the pose.
REQUIRED_FIELDS = ("xs", "Rs", "ts")
_INTRINSICS = ("f1s", "cx1s", "cy1s", "f2s", "cx2s", "cy2s")
OANET_FIELDS = (*REQUIRED_FIELDS, "ys", "ratios", "mutuals", *_INTRINSICS)
# Values that replace non-finite ones, such as a ratio of 0/0. Each marks the match as unreliable.
_NON_FINITE_FILL = {"ys": 1, "ratios": 1, "mutuals": 0}


class Pair(NamedTuple):
    """The putative matches between two images, and their ground truth, in float32.

    `stack_pairs` returns a `Pair` whose fields all have a leading batch axis.
    """

    matches: Tensor
    """Matches as x1, y1, x2, y2 in normalised camera coordinates, of shape (n, 4)."""
    distances: Tensor
    """Squared symmetric epipolar distance of each match under the ground-truth pose, (n,)."""
    rotation: Tensor
    """Rotation from the first camera's coordinates to the second's, (3, 3)."""
    translation: Tensor
    """Translation from the first camera's coordinates to the second's, (3,)."""
    ratios: Tensor | None = None
    """Lowe's ratio of each match, (n,)."""
    mutuals: Tensor | None = None
    """Whether each match is a mutual nearest neighbour, as 1 or 0, (n,)."""
    intrinsics: Tensor | None = None
    """The fx, fy, cx and cy of each camera, (2, 4)."""

    @property
    def inputs(self) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        """The model's inputs: the matches, their ratios and mutual flags, and the focal lengths."""
        focals = None if self.intrinsics is None else self.intrinsics[..., :2]
        return self.matches, self.ratios, self.mutuals, focals

    def select(self, rows: Tensor) -> "Pair":
        """Return the pair with only the matches that `rows` selects, by index or boolean mask."""
        columns = {name: getattr(self, name) for name in _PER_MATCH_FIELDS}
        return self._replace(**{name: x[rows] for name, x in columns.items() if x is not None})


def label_pair(
    matches: Tensor, rotation: Tensor, translation: Tensor, **rest: Tensor | None
) -> Pair:
    """Make a pair, computing its epipolar distances from the pose. Drop non-finite matches."""
    matches, rotation, translation = matches.double(), rotation.double(), translation.double()
    translation = translation / translation.norm()
    distances = epipolar_distance(matches, essential_from_pose(rotation, translation))
    pair = Pair(matches.float(), distances.float(), rotation.float(), translation.float(), **rest)
    return pair.select(pair.matches.isfinite().all(dim=1))


def stack_pairs(pairs: Sequence[Pair], size: int, rng: Callable[[], np.random.Generator]) -> Pair:
    """Stack pairs into a batch with `size` matches each.

    A pair with more matches is randomly subsampled, with a generator from a new call to `rng()`.
    """
    rows, start = [], 0
    for count in (len(pair.matches) for pair in pairs):
        rows.append(start + (np.arange(size) if count == size else rng().permutation(count)[:size]))
        start += count
    is_cut = any(len(pair.matches) != size for pair in pairs)
    # One index into all the pairs' matches, so that the kernels do not grow with the batch.
    index = upload(torch.from_numpy(np.stack(rows)), pairs[0].matches.device)

    def stack(name: str, column: tuple[Any, ...]) -> Tensor | None:
        if name == "ratios" and any(x is not None for x in column):  # NaN stands for unknown
            unknown = (torch.full_like(pair.distances, torch.nan) for pair in pairs)
            column = tuple(nan if x is None else x for x, nan in zip(column, unknown, strict=True))
        if any(x is None for x in column):
            return None
        if is_cut and name in _PER_MATCH_FIELDS:
            return torch.cat(column)[index]
        return torch.stack(column)

    return Pair._make(map(stack, Pair._fields, zip(*pairs, strict=True)))


def from_record(record: Mapping[str, Any], name: str) -> Pair:
    """Validate a record with OANet's fields, and convert it to a pair.

    Non-finite matches are dropped. If the record has no `ys`, the epipolar distances are computed
    from the pose. `name` identifies the record in error messages.
    """

    def read_field(key: str, *shape: int) -> np.ndarray:
        try:
            values = np.array(record[key], np.float32)
            if values.size and shape[0] == -1 and values.shape[-1] != shape[-1]:
                raise ValueError(f"its shape is {values.shape}")
            return values.reshape(shape if values.size else (0, *shape[1:]))
        except (ValueError, TypeError, IndexError) as error:
            wanted = "x".join(map(str, shape)).replace("-1", "N")
            raise UserError(f"{name}: {key} should hold {wanted} numbers: {error}.") from error

    matches, rotation, translation = (
        read_field("xs", -1, 4),
        read_field("Rs", 3, 3),
        read_field("ts", 3),
    )
    with np.errstate(all="ignore"):
        if not (len(rotation) and np.abs(rotation @ rotation.T - np.eye(3)).max() < 1e-2):
            raise UserError(f"{name}: Rs is not a rotation: {rotation.tolist()}.")
        if not 0 < np.linalg.norm(translation) < np.inf:
            raise UserError(f"{name}: ts is {translation.tolist()}, which has no direction.")
    MATCHES_LIMIT.check(len(matches), name)
    magnitudes = np.abs(matches)
    usable = magnitudes < 1e4  # false for NaN, and for placeholders such as the largest float
    # Normalised coordinates are small. If most are above 5, they must be pixels.
    if 2 * np.count_nonzero(magnitudes[usable] > 5) > np.count_nonzero(usable):
        median = np.median(magnitudes[usable])
        raise UserError(
            f"{name}: xs are about {median:.0f}. They should be normalised, not pixels."
        )

    given = {key for key in OANET_FIELDS if record.get(key) is not None}
    columns = {"xs": matches}
    for key in given & _NON_FINITE_FILL.keys():
        values = read_field(key, len(matches))
        if len(values) != len(matches):
            raise UserError(f"{name}: ys, ratios and mutuals need one value per match.")
        columns[key] = np.where(np.isfinite(values), values, _NON_FINITE_FILL[key])
    rows = slice(None) if usable.all() else usable.all(axis=1)
    tensors = {key: torch.from_numpy(values[rows]) for key, values in columns.items()}
    optional: dict[str, Any] = {key: tensors.get(key) for key in ("ratios", "mutuals")}
    if given.issuperset(_INTRINSICS):
        intrinsics = np.concatenate([read_field(k, 2 if k[0] == "f" else 1) for k in _INTRINSICS])
        optional["intrinsics"] = torch.from_numpy(intrinsics.reshape(2, 4))

    pose = torch.from_numpy(rotation), torch.from_numpy(translation)
    if "ys" in tensors:
        return Pair(tensors["xs"], tensors["ys"], *pose, **optional)
    return label_pair(tensors["xs"], *pose, **optional)


def to_record(pair: Pair) -> dict[str, np.ndarray]:
    """Convert a pair to OANet's fields and shapes, omitting the fields that it lacks."""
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


class PairSource(Protocol):
    """Random access to stored or generated pairs, such as those of an HDF5 file."""

    def __len__(self) -> int: ...

    def pair(self, index: int) -> Pair:
        """Read one pair."""

    def name(self, index: int) -> str:
        """Name a pair, for messages and tables of per-sample metrics."""

    def views(self, index: int) -> tuple[View, View] | None:
        """Return a pair's two posed images, or None if they are not known."""


class PairSubset(NamedTuple):
    """The pairs of `source` at the indices `rows`, with a label such as the scene's name."""

    label: str
    source: PairSource
    rows: Sequence[int]


@dataclass
class PairDataset:
    """A dataset that concatenates several subsets of pairs, without filtering or augmentation."""

    parts: list[PairSubset]

    def __len__(self) -> int:
        return len(self._index)

    def __str__(self) -> str:
        labels = [part.label for part in self.parts]
        more = f" and {len(labels) - 5} more" if len(labels) > 5 else ""
        return f"{counted(len(self), 'pair')} of {', '.join(labels[:5])}{more}"

    @property
    def fingerprint(self) -> str:
        """A hash that tells apart two selections of scenes with the same number of pairs."""
        return f"{keyed_seed(*(f'{part.label} {len(part.rows)}' for part in self.parts)):x}"

    def sample(self, index: int, rng: np.random.Generator | None = None) -> Pair:
        source, row = self._locate(index)
        return source.pair(row)

    def name(self, index: int) -> str:
        source, row = self._locate(index)
        return source.name(row)

    def views(self, index: int) -> tuple[View, View] | None:
        """Return a pair's two posed images, or None if they are not known."""
        source, row = self._locate(index)
        return source.views(row)

    def collate(self, samples: list[Pair]) -> list[Pair]:
        """Return the samples as a list, since pairs differ in their number of matches."""
        return samples

    @cached_property
    def _index(self) -> ConcatIndex:
        return ConcatIndex(len(part.rows) for part in self.parts)

    def _locate(self, index: int) -> tuple[PairSource, int]:
        number, offset = self._index.locate(index)
        part = self.parts[number]
        return part.source, int(part.rows[offset])
