"""Clips from `hf:` data sets: a column of videos, of frame lists, or of digits to set moving."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import datasets
import numpy as np

from common.errors import UserError
from common.logging import log
from common.private_apis import dataset_fingerprint
from data.hub import cell_file, find_column, load_splits
from data.images import crop_and_resize, read_image
from data.video.discover import SplitLoader
from data.video.sources import FrameReader, VideoCollection, VideoContent, VideoSource, skip_damaged
from data.video.synthetic import DigitPool

_LARGEST_DIGIT = 64  # pixels a side
_ROLES: dict[str, Callable[[Any], bool]] = {
    "video": lambda feature: isinstance(feature, datasets.Video),
    "frames": lambda feature: isinstance(getattr(feature, "feature", None), datasets.Image),
    "image": lambda feature: isinstance(feature, datasets.Image),
}


def find_in_hub(spec: str, columns: Sequence[str]) -> tuple[SplitLoader, SplitLoader | None]:
    """The training split and, if the data set has one, the held-out split."""
    train, val = load_splits(spec)
    role, column = find_column(spec, train.features, _ROLES, columns)

    def part(rows: datasets.Dataset, origin: str) -> VideoCollection | DigitPool:
        if not len(rows):
            raise UserError(f"{origin} has no rows.")
        stamp = dataset_fingerprint(rows)
        # As stored, so that our own readers get the bytes and torchcodec is not needed.
        rows = rows.select_columns([column]).with_format("arrow")
        if role == "image":
            return _digits(origin, rows[:][column].to_pylist())
        names = [f"{origin} row {i}" for i in range(len(rows))]
        read = partial(_content, rows, column)
        return VideoCollection(
            origin, [VideoSource(n, stamp, partial(read, i, n)) for i, n in enumerate(names)]
        )

    held_out = None if val is None else partial(part, val, f"{spec} (held-out split)")
    return partial(part, train, spec), held_out


def _content(rows: datasets.Dataset, column: str, index: int, name: str) -> VideoContent:
    cell = rows[index][column][0].as_py()
    if isinstance(cell, list):
        return [partial(_picture, frame, name) for frame in cell]
    return cell_file(cell)


def _picture(cell: dict[str, Any], name: str) -> np.ndarray:
    return read_image(cell_file(cell), name)


def _digits(origin: str, cells: list[dict[str, Any]]) -> DigitPool:
    readers: list[FrameReader] = [
        partial(_picture, c, f"{origin} row {i}") for i, c in enumerate(cells)
    ]
    pictures = skip_damaged(VideoSource(origin, "", lambda: readers).frames())
    first = next(pictures)
    height, width = first.shape[:2]
    if max(height, width) > _LARGEST_DIGIT:
        raise UserError(
            f"{origin} holds still pictures of {width}x{height}. Expected a video column, or, for "
            f"video prediction, digits of up to {_LARGEST_DIGIT} pixels a side to set moving."
        )
    images = [
        crop_and_resize(picture, (height, width), 1)[..., 0] for picture in [first, *pictures]
    ]
    if skipped := len(cells) - len(images):
        log.warning(f"{origin}: skipped {skipped} of {len(cells)} rows as unreadable")
    return DigitPool(origin, np.stack(images))
