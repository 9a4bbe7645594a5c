"""Land-cover tiles from `hf:` datasets. Cells are written to the cache once and read as files."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np

from common.errors import UserError
from common.logging import progress_bar
from common.private_apis import dataset_fingerprint
from common.sampling import keyed_seed
from data.cache import cache_root, load_or_build, require_files
from data.hub import cell_file, named_splits, parse_columns
from data.land.discover import LAYER_OF, Tile, TileCollection

_IMAGE_FEATURES = (datasets.Image, datasets.Array2D, datasets.Array3D)
_ROLES = LAYER_OF | {"pixel_values": "image"}


def _write_cell(path: Path, cell: Any, feature: Any) -> None:
    if not isinstance(feature, datasets.Image):
        np.save(path, np.array([] if cell is None else cell, feature.dtype))
        return
    file = cell_file(cell)
    if isinstance(file, Path):
        path.symlink_to(file.absolute())
    else:
        path.write_bytes(file.read())


def _cache_column(rows: datasets.Dataset, column: str) -> list[Path]:
    """Write each cell of a column to a file in the cache, once, and return the paths."""
    folder = cache_root() / "columns" / f"{keyed_seed(dataset_fingerprint(rows), column):016x}"
    feature = rows.features[column]
    suffix = "" if isinstance(feature, datasets.Image) else ".npy"  # GDAL needs no suffix
    files = [folder / f"{Path(column).name}-row-{row}{suffix}" for row in range(len(rows))]

    def build(staged: Path) -> None:
        cells = rows.select_columns([column]).with_format("arrow")
        staged.mkdir()
        for row in progress_bar(range(len(rows)), f"unpacking {column}", len(rows)):
            _write_cell(staged / files[row].name, cells[row][column].to_pylist()[0], feature)

    load_or_build(folder, partial(require_files, names=[file.name for file in files]), build)
    return files


def find_in_hub(spec: str, choices: Sequence[str]) -> TileCollection:
    """Find the tiles of a dataset: each row is a tile, and each image or array column a layer."""
    splits = named_splits(spec)
    train = next(iter(splits.values()))
    image_columns = [
        name for name, feature in train.features.items() if isinstance(feature, _IMAGE_FEATURES)
    ]
    # In reverse, so that the first column that names a layer wins.
    columns = {_ROLES[name.lower()]: name for name in image_columns[::-1] if name.lower() in _ROLES}
    for role, name in parse_columns(choices, spec, _ROLES, image_columns, "columns of images"):
        columns = {k: v for k, v in columns.items() if v != name} | {_ROLES[role]: name}
    if len(columns) < 2:
        raise UserError(
            f"{spec} needs two columns of images, such as image and mask; its columns are "
            f"{', '.join(train.features)}. Name them with --columns image=NAME labels=NAME."
        )
    scenes = []
    for split, rows in splits.items():
        files = {layer: _cache_column(rows, name) for layer, name in columns.items()}
        for row in range(len(rows)):
            name = f"{split} row {row}".strip()
            scenes.append(Tile(name, split, {k: [v[row]] for k, v in files.items()}))
    return TileCollection(spec, scenes)
