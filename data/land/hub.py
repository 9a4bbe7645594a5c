"""Land-cover tiles from `hf:` datasets. Cells are written to the cache once and read as files."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import datasets
import numpy as np

from common.errors import UserError
from common.files import cache_root, save_array
from common.logging import progress_bar
from common.private_apis import dataset_fingerprint
from common.safe_load import read_json
from common.sampling import keyed_seed
from data.cache import load_or_build, require_files
from data.hub import cell_file, named_splits, parse_columns
from data.land.discover import LAYER_OF, Tile, TileCollection

_INDEX = "files.json"
_IMAGE_FEATURES = (datasets.Image, datasets.Array2D, datasets.Array3D)
_ROLES = LAYER_OF | {"pixel_values": "image"}


def _cell_path(path: Path, cell: Any, feature: Any) -> Path:
    """The file that has a cell's content: the dataset's own, or else `path`, which is written."""
    if not isinstance(feature, datasets.Image):
        save_array(path, np.array([] if cell is None else cell, feature.dtype))
        return path
    file = cell_file(cell)
    if isinstance(file, Path):
        return file.absolute()
    path.write_bytes(file.read())
    return path


def _cache_column(rows: datasets.Dataset, column: str) -> list[Path]:
    """The file of each cell of a column. Cells that are no files are written to the cache, once."""
    folder = cache_root() / "columns" / f"{keyed_seed(dataset_fingerprint(rows), column):016x}"
    feature = rows.features[column]
    suffix = "" if isinstance(feature, datasets.Image) else ".npy"  # GDAL needs no suffix
    stem = re.sub(r"[^\w.-]", "_", column)  # Windows refuses several characters in a file's name

    def build(staged: Path) -> None:
        cells, names = rows.select_columns([column]).with_format("arrow"), []
        staged.mkdir()
        for row in progress_bar(range(len(rows)), f"unpacking {column}", len(rows)):
            cached = staged / f"{stem}-row-{row}{suffix}"
            path = _cell_path(cached, cells[row][column].to_pylist()[0], feature)
            names.append(path.name if path == cached else str(path))
        (staged / _INDEX).write_text(json.dumps({"files": names}))

    def load(folder: Path) -> list[Path]:
        names = read_json(folder / _INDEX)["files"]
        require_files(folder, [name for name in names if not Path(name).is_absolute()])
        return [folder / name for name in names]

    return load_or_build(folder, load, build)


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
