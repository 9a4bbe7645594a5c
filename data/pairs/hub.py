"""Pairs from `hf:` datasets: one row per pair, with OANet's field names as columns."""

from collections.abc import Sequence
from dataclasses import dataclass

import datasets

from common.errors import UserError
from data.hub import named_splits, parse_columns
from data.pairs.base import OANET_FIELDS, REQUIRED_FIELDS, Pair, PairSubset, from_record

_ROLES = (*OANET_FIELDS, "scene")


@dataclass
class _HubPairs:
    """The `PairSource` for one split. `columns` maps OANet's field names to column names."""

    origin: str
    rows: datasets.Dataset
    columns: dict[str, str]

    def __len__(self) -> int:
        return len(self.rows)

    def pair(self, index: int) -> Pair:
        row = self.rows[index]
        return from_record(
            {role: row[name] for role, name in self.columns.items()}, self.name(index)
        )

    def name(self, index: int) -> str:
        return f"{self.origin} row {index}"

    def views(self, index: int) -> None:
        return None


def hub_subsets(spec: str, choices: Sequence[str]) -> list[tuple[str, PairSubset]]:
    """List the (split name, subset) tuples of an `hf:` dataset.

    There is one subset per split or, if the dataset has a `scene` column, per scene of each split.
    """
    splits = named_splits(spec)
    train = next(iter(splits.values()))
    present = train.column_names
    columns = {role: role for role in _ROLES if role in present}
    columns.update(parse_columns(choices, spec, _ROLES, present))
    missing = [role for role in REQUIRED_FIELDS if role not in columns]
    if missing:
        raise UserError(
            f"{spec} has no column {missing[0]}; its columns are {', '.join(present)}. "
            f"Name it with --columns {missing[0]}=NAME."
        )

    scene_column = columns.pop("scene", None)
    parts = []
    for split, rows in splits.items():
        origin = f"{spec} ({split})" if split else spec
        selected = rows.select_columns(list(set(columns.values())))
        source = _HubPairs(origin, selected.with_format(None), columns)
        labels = rows.with_format(None)[scene_column] if scene_column else [origin] * len(rows)
        groups: dict[str, list[int]] = {}
        for row, label in enumerate(labels):
            groups.setdefault(str(label), []).append(row)
        parts += [(split, PairSubset(label, source, numbers)) for label, numbers in groups.items()]
    return parts
