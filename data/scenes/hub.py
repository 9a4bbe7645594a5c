"""Scenes in an `hf:` dataset: one scene per row, with `images` and `cameras` columns."""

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

# The usual column names of each role, in order of preference: for posed scenes, and plain images.
_SCENE_COLUMNS = {
    "images": ("images", "frames"),
    "cameras": ("cameras", "viewpoints", "poses"),
    "context_images": ("context_images",),
    "masks": ("masks",),
}
_IMAGE_COLUMNS = {"image": ("image", "img"), "mask": ("mask", "annotation", "label")}


def _is_image_list(feature: Any) -> bool:
    return isinstance(getattr(feature, "feature", None), datasets.Image)


def _decode(scene: str, cell: Any) -> np.ndarray:
    return read_image(cell_file(cell), f"an image of {scene}", over=255)


class HubScenes(SceneSource):
    """The posed scenes of one split of an `hf:` dataset.

    A row's images are an array, or a list of encoded images that are decoded only when used.
    """

    def __init__(self, origin: str, split: datasets.Dataset, roles: dict[str, str]) -> None:
        self._origin, self._roles = origin, roles
        split = split.select_columns(list(set(roles.values())))
        arrays, undecoded = [], datasets.Image(decode=False)
        for name, feature in split.features.items():
            if _is_image_list(feature):
                split = split.cast_column(name, datasets.List(undecoded))
            elif isinstance(feature, datasets.Image):
                split = split.cast_column(name, undecoded)
            else:
                arrays.append(name)
        self._split = split.with_format("numpy", columns=arrays, output_all_columns=True)

    def __len__(self) -> int:
        return len(self._split)

    def scene(self, index: int) -> PosedScene:
        row, name = self._split[index], self.name(index)
        cells = {role: row[column] for role, column in self._roles.items()}
        masks = cells.get("masks")
        if isinstance(masks, list):
            labels = [read_labels(cell_file(cell), f"a mask of {name}") for cell in masks]
            if len({mask.shape for mask in labels}) != 1:
                raise UserError(f"the masks of {name} are not all of one size.")
            cells["masks"] = renumber_labels(np.stack(labels), f"a mask of {name}")
        return scene_from_arrays(name, read=partial(_decode, name), **cells)

    def name(self, index: int) -> str:
        return f"{self._origin}, row {index}"


class HubImages(HubScenes):
    """One split of an `hf:` dataset that has one image per row, with or without a mask."""

    def scene(self, index: int) -> PosedScene:
        row = self._split[index]
        files = {
            role: cell_file(row[n]) for role, n in self._roles.items() if row[n] or role == "image"
        }
        return image_scene(self.name(index), files["image"], files.get("mask"))


def _assign_columns(
    spec: str,
    features: Mapping[str, Any],
    usual: Mapping[str, tuple[str, ...]],
    columns: Sequence[str],
    needed: int,
) -> dict[str, str]:
    """Map each role to a column, by `--columns` or else by the column's usual name.

    The first `needed` roles of `usual` are required.
    """
    listing, required = f"its columns are {', '.join(features)}", [*usual][:needed]
    roles = {role: n for role, names in usual.items() for n in names[::-1] if n in features}
    roles.update(parse_columns(columns, spec, usual, features))
    # If only one column of images is left, it is used whatever its name.
    unassigned = [
        name
        for name, feature in features.items()
        if name not in roles.values() and (needed == 1 or _is_image_list(feature))
    ]
    if len(unassigned) == 1:
        roles.setdefault(required[0], unassigned[0])
    missing = [role for role in required if role not in roles]
    if missing:
        raise UserError(
            f"{spec} has no {missing[0]} column; {listing}. Name one with --columns "
            f"{missing[0]}=NAME. For video, use train_views.py --arch narratives."
        )
    return roles


def open_hub(spec: str, reading: ReadConfig) -> tuple[SceneSource, SceneSource | None]:
    """Open the training split of an `hf:` dataset, and its validation split if it has one."""
    train, val = load_splits(spec)
    image_columns = {name: f for name, f in train.features.items() if isinstance(f, datasets.Image)}
    if image_columns and not reading.posed:
        reader: type[HubScenes] = HubImages
        roles = _assign_columns(spec, image_columns, _IMAGE_COLUMNS, reading.columns, needed=1)
    else:
        reader = HubScenes
        roles = _assign_columns(spec, train.features, _SCENE_COLUMNS, reading.columns, needed=2)
    if val is None:
        return reader(spec, train, roles), None
    missing = [name for name in roles.values() if name not in val.features]
    if missing:
        raise UserError(f"the validation split of {spec} has no column {missing[0]}.")
    return reader(f"{spec}, train", train, roles), reader(f"{spec}, held out", val, roles)
