"""Scenes in an `hf:` data set: a row a scene, with its `images` and its `cameras`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import datasets
import numpy as np

from common.errors import UserError
from data.hub import cell_file, load_splits
from data.images import read_image
from data.scene_arrays import scene_of
from data.scenes import Scene, Scenes

_NAMES = {
    "images": ("images", "frames"),
    "cameras": ("cameras", "viewpoints", "poses"),
    "context_images": ("context_images",),
}


class HubScenes(Scenes):
    """One split. Pictures are a list of images, of which only those used are decoded, or arrays."""

    def __init__(self, origin: str, split: datasets.Dataset, roles: dict[str, str]) -> None:
        self._origin, self._roles = origin, roles
        split = split.select_columns(list(set(roles.values())))
        listed = [name for name, feature in split.features.items() if _is_pictures(feature)]
        for name in listed:
            split = split.cast_column(name, datasets.List(datasets.Image(decode=False)))
        arrays = [name for name in split.column_names if name not in listed]
        self._split = split.with_format("numpy", columns=arrays, output_all_columns=True)

    def __len__(self) -> int:
        return len(self._split)

    def scene(self, index: int) -> Scene:
        row, name = self._split[index], self.name(index)
        cells = {role: row[column] for role, column in self._roles.items()}
        return scene_of(name, read=partial(_decode, name), **cells)

    def name(self, index: int) -> str:
        return f"{self._origin}, row {index}"


def open_hub(spec: str, columns: Sequence[str]) -> tuple[HubScenes, HubScenes | None]:
    """The training split, and the held-out one if there is one."""
    train, val = load_splits(spec)
    features, listing = train.features, f"its columns are {', '.join(train.features)}"
    roles = {role: n for role, names in _NAMES.items() for n in names[::-1] if n in features}
    for role, _, name in (choice.partition("=") for choice in columns):
        if role not in _NAMES or name not in features:
            raise UserError(
                f"--columns {role}={name} does not fit {spec}. The roles are "
                f"{', '.join(_NAMES)}; {listing}."
            )
        roles[role] = name
    pictures = [n for n, f in features.items() if _is_pictures(f) and n not in roles.values()]
    if len(pictures) == 1:
        roles.setdefault("images", pictures[0])
    if missing := [role for role in ("images", "cameras") if role not in roles]:
        raise UserError(
            f"{spec} has no {missing[0]} column; {listing}. Name one with --columns "
            f"{missing[0]}=NAME. Video takes --arch narratives."
        )
    if val is None:
        return HubScenes(spec, train, roles), None
    return HubScenes(f"{spec}, train", train, roles), HubScenes(f"{spec}, held out", val, roles)


def _is_pictures(feature: Any) -> bool:
    return isinstance(getattr(feature, "feature", None), datasets.Image)


def _decode(scene: str, cell: Any) -> np.ndarray:
    return read_image(cell_file(cell), f"a picture of {scene}")
