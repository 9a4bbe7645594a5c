"""Scenes in an `hf:` data set: a row a scene, with its `images` and its `cameras`."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import datasets
import numpy as np

from common.errors import UserError
from data.hub import cell_file, load_splits, parse_columns
from data.images import read_image
from data.scenes.base import PosedScene, ReadConfig, SceneSource, scene_from_arrays
from data.scenes.images import image_scene, read_labels, renumber_labels

_NAMES = {
    "images": ("images", "frames"),
    "cameras": ("cameras", "viewpoints", "poses"),
    "context_images": ("context_images",),
    "masks": ("masks",),
}
_PICTURE_NAMES = {"image": ("image", "img"), "mask": ("mask", "annotation", "label")}


class HubScenes(SceneSource):
    """One split. Pictures are a list of images, of which only those used are decoded, or arrays."""

    def __init__(self, origin: str, split: datasets.Dataset, roles: dict[str, str]) -> None:
        self._origin, self._roles = origin, roles
        split = split.select_columns(list(set(roles.values())))
        arrays, raw = [], datasets.Image(decode=False)
        for name, feature in split.features.items():
            if _is_pictures(feature):
                split = split.cast_column(name, datasets.List(raw))
            elif isinstance(feature, datasets.Image):
                split = split.cast_column(name, raw)
            else:
                arrays.append(name)
        self._split = split.with_format("numpy", columns=arrays, output_all_columns=True)

    def __len__(self) -> int:
        return len(self._split)

    def scene(self, index: int) -> PosedScene:
        row, name = self._split[index], self.name(index)
        cells = {role: row[column] for role, column in self._roles.items()}
        if isinstance(masks := cells.get("masks"), list):
            labels = [read_labels(cell_file(cell), f"a mask of {name}") for cell in masks]
            if len({mask.shape for mask in labels}) != 1:
                raise UserError(f"the masks of {name} are not all of one size.")
            cells["masks"] = renumber_labels(np.stack(labels), f"a mask of {name}")
        return scene_from_arrays(name, read=partial(_decode, name), **cells)

    def name(self, index: int) -> str:
        return f"{self._origin}, row {index}"


class HubImages(HubScenes):
    """A picture a row, with or without a mask."""

    def scene(self, index: int) -> PosedScene:
        row = self._split[index]
        files = {
            role: cell_file(row[n]) for role, n in self._roles.items() if row[n] or role == "image"
        }
        return image_scene(self.name(index), files["image"], files.get("mask"))


def open_hub(spec: str, reading: ReadConfig) -> tuple[SceneSource, SceneSource | None]:
    """The training split, and the held-out one if there is one."""
    train, val = load_splits(spec)
    single = {name: f for name, f in train.features.items() if isinstance(f, datasets.Image)}
    if single and not reading.posed:
        kind, roles = HubImages, _roles(spec, single, _PICTURE_NAMES, reading.columns, 1)
    else:
        kind, roles = HubScenes, _roles(spec, train.features, _NAMES, reading.columns, 2)  # type: ignore[assignment]
    if val is None:
        return kind(spec, train, roles), None
    if missing := [name for name in roles.values() if name not in val.features]:
        raise UserError(f"the held-out split of {spec} has no column {missing[0]}.")
    return kind(f"{spec}, train", train, roles), kind(f"{spec}, held out", val, roles)


def _roles(
    spec: str,
    features: Mapping[str, Any],
    usual: Mapping[str, tuple[str, ...]],
    columns: Sequence[str],
    needed: int,
) -> dict[str, str]:
    """The column of each role, of which the first `needed` must have one."""
    listing, required = f"its columns are {', '.join(features)}", [*usual][:needed]
    roles = {role: n for role, names in usual.items() for n in names[::-1] if n in features}
    roles.update(parse_columns(columns, spec, usual, features))
    free = [
        n
        for n, f in features.items()
        if n not in roles.values() and (needed == 1 or _is_pictures(f))
    ]
    if len(free) == 1:
        roles.setdefault(required[0], free[0])
    if missing := [role for role in required if role not in roles]:
        raise UserError(
            f"{spec} has no {missing[0]} column; {listing}. Name one with --columns "
            f"{missing[0]}=NAME. Video takes train_views.py --arch narratives."
        )
    return roles


def _is_pictures(feature: Any) -> bool:
    return isinstance(getattr(feature, "feature", None), datasets.Image)


def _decode(scene: str, cell: Any) -> np.ndarray:
    return read_image(cell_file(cell), f"a picture of {scene}", over=255)
