"""Clips from `hf:` data sets: a column of videos, of frame lists, or of digits to set moving."""

from collections.abc import Callable, Sequence
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

import datasets
import numpy as np

from common.errors import UserError
from data.clip_files import Part
from data.digits import Digits
from data.footage import Footage, Frames, Source, picture_frames, video_frames
from data.hub import find_column, load_splits
from data.images import fit, read_image

_LARGEST_DIGIT = 64  # pixels a side
_ROLES: dict[str, Callable[[Any], bool]] = {
    "video": lambda feature: isinstance(feature, datasets.Video),
    "frames": lambda feature: isinstance(getattr(feature, "feature", None), datasets.Image),
    "image": lambda feature: isinstance(feature, datasets.Image),
}


def find_in_hub(spec: str, columns: Sequence[str]) -> tuple[Part, Part | None]:
    """The training split and, if the data set has one, the held-out split."""
    train, val = load_splits(spec)
    role, column = find_column(spec, train.features, _ROLES, columns)

    def part(rows: datasets.Dataset, origin: str) -> Footage | Digits:
        if not len(rows):
            raise UserError(f"{origin} has no rows.")
        # Undecoded, so that our own readers get the bytes and torchcodec is not needed.
        image = datasets.Image(decode=False)
        raw = {
            "video": datasets.Video(decode=False),
            "frames": datasets.List(image),
            "image": image,
        }
        stamp = rows._fingerprint
        rows = rows.select_columns([column]).cast_column(column, raw[role])
        if role == "image":
            return _digits(origin, [row[column] for row in rows])
        names = [f"{origin} row {i}" for i in range(len(rows))]
        read = partial(_frames, rows, column)
        return Footage(origin, [Source(n, stamp, partial(read, i, n)) for i, n in enumerate(names)])

    held_out = None if val is None else partial(part, val, f"{spec} (held-out split)")
    return partial(part, train, spec), held_out


def _frames(rows: datasets.Dataset, column: str, index: int, name: str) -> Frames:
    cell = rows[index][column]
    if isinstance(cell, list):
        return picture_frames([partial(read_image, _file(frame), name) for frame in cell])
    return video_frames(_file(cell), name)


def _digits(origin: str, cells: list[dict[str, Any]]) -> Digits:
    first = read_image(_file(cells[0]), f"{origin} row 0")
    height, width = first.shape[:2]
    if max(height, width) > _LARGEST_DIGIT:
        raise UserError(
            f"{origin} holds still pictures of {width}x{height}. Video prediction needs a video "
            f"column, or digits of up to {_LARGEST_DIGIT} pixels a side to set moving."
        )
    images = (read_image(_file(cell), f"{origin} row {i}") for i, cell in enumerate(cells))
    return Digits(origin, np.stack([fit(image, (height, width), 1)[..., 0] for image in images]))


def _file(cell: dict[str, Any] | None) -> Path | BinaryIO:
    """A cell holds the file's bytes, or names a local file, or one in a repository or archive."""
    if cell is None or cell["bytes"] is not None:
        return BytesIO(cell["bytes"] if cell else b"")
    if "://" not in cell["path"]:
        return Path(cell["path"])
    try:
        with datasets.utils.file_utils.xopen(cell["path"], "rb") as file:
            return BytesIO(file.read())
    except OSError as error:
        raise UserError(f"cannot fetch {cell['path']}: {error}") from error
