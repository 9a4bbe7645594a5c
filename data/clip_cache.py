"""Footage decoded once, at the model's size, into a file that is mapped into memory.

An entry is a folder: `frames.u8` holds every readable frame as raw (height, width, channels)
bytes, and `index.json` holds each source's survey.
"""

import json
import math
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import UserError
from common.files import discard, whole_or_absent
from common.messages import counted, log, progress
from common.randomness import keyed_seed
from common.text_files import read_json
from data.cache import cache_root, one_at_a_time
from data.footage import Footage
from data.images import fit
from data.videos import Survey, Video, readable

_VERSION = 3  # part of the key: raise it when the same files would give another entry


@dataclass
class FrameStore:
    """The frames of a cache entry. Pickling it, for a loader's worker, does not copy them."""

    path: Path
    shape: tuple[int, int, int]
    surveys: list[Survey]

    @cached_property
    def frames(self) -> np.ndarray:
        """uint8, of shape (frames, height, width, channels)."""
        return np.memmap(self.path, np.uint8, "r").reshape(-1, *self.shape)

    @cached_property
    def starts(self) -> list[int]:
        """Where each source's frames begin, and where the last one's end."""
        counts = (sum(stop - start for start, stop, *_ in s.pieces) for s in self.surveys)
        return [0, *np.cumsum(list(counts)).tolist()]

    def position(self, source: int, frame: int) -> int:
        """Where a source's frame lies in `frames`, which has no room for unreadable ones."""
        pieces = self.surveys[source].pieces
        return self.starts[source] + sum(max(0, min(b, frame) - a) for a, b, *_ in pieces)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "frames"}


def decode(
    footage: Footage, size: tuple[int, int], channels: int
) -> tuple[FrameStore, list[Video]]:
    """The frames of `footage`, from the cache, and its readable videos."""
    stamps = (f"{source.name} {source.stamp}" for source in footage.sources)
    key = keyed_seed(_VERSION, *size, channels, footage.antialias, *stamps)
    folder, shape = cache_root() / "clips" / f"{key:016x}", (*size, channels)
    while (store := _open(folder, shape)) is None:
        with one_at_a_time(folder):
            if _open(folder, shape) is None:
                discard(folder)
                with whole_or_absent(folder) as staged:
                    _build(footage, staged, shape)
    return store, readable(footage, store.surveys)


def _open(folder: Path, shape: tuple[int, int, int]) -> FrameStore | None:
    """The entry, unless it is absent or a clean-up took part of it."""
    try:
        surveys = [Survey(**survey) for survey in read_json(folder / "index.json")["sources"]]
        store = FrameStore(folder / "frames.u8", shape, surveys)
        return store if store.path.stat().st_size == store.starts[-1] * math.prod(shape) else None
    except (UserError, OSError):
        return None


def _build(footage: Footage, folder: Path, shape: tuple[int, int, int]) -> None:
    log.info(f"decoding {counted(len(footage.sources), 'video')} once, into {cache_root()}")
    folder.mkdir()
    surveys = []
    with (folder / "frames.u8").open("wb") as file:
        for source in progress(footage.sources, "decoding", len(footage.sources)):
            surveys.append(survey := Survey())
            for frame in survey.watch(source.frames()):
                file.write(fit(frame, shape[:2], shape[2], footage.antialias).tobytes())
    index = {"origin": footage.origin, "sources": [asdict(survey) for survey in surveys]}
    (folder / "index.json").write_text(json.dumps(index))
