"""Videos from `hf:` datasets: a column of videos, of frame lists, or of digit images to animate."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import datasets
import numpy as np

from common.errors import UserError
from common.logging import log
from common.private_apis import dataset_fingerprint
from data.hub import cell_file, find_column, load_splits
from data.images import crop_and_resize
from data.video.discover import SplitLoader
from data.video.sources import (
    FrameReader,
    VideoCollection,
    VideoContent,
    VideoSource,
    read_frame,
    skip_damaged,
)
from data.video.synthetic import DigitPool

_MAX_DIGIT_SIDE = 64  # pixels
_ROLES: dict[str, Callable[[Any], bool]] = {
    "video": lambda feature: isinstance(feature, datasets.Video),
    "frames": lambda feature: isinstance(getattr(feature, "feature", None), datasets.Image),
    "image": lambda feature: isinstance(feature, datasets.Image),
}


def find_in_hub(spec: str, columns: Sequence[str]) -> tuple[SplitLoader, SplitLoader | None]:
    """Find the training split of an `hf:` dataset, and its validation split if it has one."""
    train, val = load_splits(spec)
    role, column = find_column(spec, train.features, _ROLES, columns)

    def load_split(rows: datasets.Dataset, origin: str) -> VideoCollection | DigitPool:
        if not len(rows):
            raise UserError(f"{origin} has no rows.")
        stamp = dataset_fingerprint(rows)
        # The Arrow format leaves cells undecoded: our readers get the bytes, without torchcodec.
        rows = rows.select_columns([column]).with_format("arrow")
        if role == "image":
            return _digit_pool(origin, rows[:][column].to_pylist())
        names = [f"{origin} row {i}" for i in range(len(rows))]
        read = partial(_row_content, rows, column)
        return VideoCollection(
            origin, [VideoSource(n, stamp, partial(read, i, n)) for i, n in enumerate(names)]
        )

    load_val = None if val is None else partial(load_split, val, f"{spec} (held-out split)")
    return partial(load_split, train, spec), load_val


def _row_content(rows: datasets.Dataset, column: str, index: int, name: str) -> VideoContent:
    """The content of one row: a video file, or a reader for each image of a list."""
    cell = rows[index][column][0].as_py()
    if isinstance(cell, list):
        return [partial(_read_cell_image, frame, name) for frame in cell]
    return cell_file(cell)


def _read_cell_image(cell: dict[str, Any], name: str) -> np.ndarray:
    return read_frame(cell_file(cell), name)


def _digit_pool(origin: str, cells: list[dict[str, Any]]) -> DigitPool:
    """Decode an image column into greyscale digits, all of the first image's size."""
    readers: list[FrameReader] = [
        partial(_read_cell_image, c, f"{origin} row {i}") for i, c in enumerate(cells)
    ]
    decoded = skip_damaged(VideoSource(origin, "", lambda: readers).frames())
    first = next(decoded)
    height, width = first.shape[:2]
    if max(height, width) > _MAX_DIGIT_SIDE:
        raise UserError(
            f"{origin} holds still images of {width}x{height}. Expected a video column, or, for "
            f"video prediction, digit images of up to {_MAX_DIGIT_SIDE} pixels a side to animate."
        )
    images = [crop_and_resize(image, (height, width), 1)[..., 0] for image in [first, *decoded]]
    skipped = len(cells) - len(images)
    if skipped:
        log.warning(f"{origin}: skipped {skipped} of {len(cells)} rows as unreadable")
    return DigitPool(origin, np.stack(images))
