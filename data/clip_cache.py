"""Footage decoded once, at the model's size, into a file that is mapped into memory.

An entry is a folder: `frames.u8` holds every frame as raw (height, width, channels) bytes, and
`index.json` says, for each source, how many frames it gave and what went wrong with it.
"""

import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from common.errors import UserError, reason
from common.files import discard, whole_or_absent
from common.loading import read_json
from common.messages import counted, log, progress
from common.randomness import keyed_seed
from data.footage import Footage
from data.images import fit

_VERSION = 1  # part of the key: raise it when the same files would give other frames


class Video(NamedTuple):
    """A source's frames in the cache."""

    name: str
    origin: int
    """Where the source's first frame lies in the cache."""
    frames: range
    gaps: list[int]
    """Positions in the cache that follow an unreadable frame, which no window may cross."""


@dataclass
class FrameStore:
    """The frames of a cache entry. Pickling it, for a loader's worker, does not copy them."""

    path: Path
    shape: tuple[int, int, int]

    @cached_property
    def frames(self) -> np.ndarray:
        """uint8, of shape (frames, height, width, channels)."""
        return np.memmap(self.path, np.uint8, "r").reshape(-1, *self.shape)

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path, "shape": self.shape}


def cache_root() -> Path:
    """`$VISIONLOOPS_CACHE`, or `visionloops` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "visionloops"
    return Path(os.environ.get("VISIONLOOPS_CACHE") or default).expanduser()


def decode(
    footage: Footage, size: tuple[int, int], channels: int
) -> tuple[FrameStore, list[Video]]:
    """The readable videos of `footage`, from the cache; the others are named and counted."""
    stamps = (f"{source.name} {source.stamp}" for source in footage.sources)
    key = keyed_seed(_VERSION, *size, channels, footage.antialias, *stamps)
    folder = cache_root() / "clips" / f"{key:016x}"
    store = FrameStore(folder / "frames.u8", (*size, channels))
    index = _read_index(store) or _build_once(footage, store)

    videos, start = [], 0
    for source, entry in zip(footage.sources, index, strict=True):
        frames = range(start, start + entry["frames"])
        if frames:
            videos.append(Video(source.name, start, frames, [start + g for g in entry["gaps"]]))
        start = frames.stop
    problems = [problem for entry in index for problem in entry["problems"]]
    if not videos:
        raise UserError(problems[0] if problems else f"{footage.origin} has no frames.")
    for problem in problems:
        log.warning(problem)
    if problems:
        skipped, damaged = len(index) - len(videos), sum(bool(video.gaps) for video in videos)
        log.warning(
            f"{footage.origin}: skipped {skipped} of {counted(len(index), 'video')} as unreadable"
            + (f", and kept what decodes of {damaged} more" if damaged else "")
        )
    return store, videos


def _read_index(store: FrameStore) -> list[dict[str, Any]]:
    """The entry's index, or nothing if the entry is absent or a clean-up took part of it."""
    try:
        index: list[dict[str, Any]] = read_json(store.path.with_name("index.json"))["sources"]
        expected = sum(entry["frames"] for entry in index) * np.prod(store.shape)
        return index if store.path.stat().st_size == expected else []
    except (UserError, OSError):
        return []


def _build_once(footage: Footage, store: FrameStore) -> list[dict[str, Any]]:
    folder = store.path.parent
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        # A lock, not a barrier: it also serves separate jobs, and has no collective's time limit.
        with FileLock(folder.with_suffix(".lock")):
            if not _read_index(store):
                discard(folder)
                with whole_or_absent(folder) as staged:
                    staged.mkdir()
                    _build(footage, staged, store.shape)
    except OSError as error:
        raise UserError(
            f"cannot write the cache {folder}: {reason(error)}. "
            "Set VISIONLOOPS_CACHE to a folder with room."
        ) from error
    return _read_index(store)


def _build(footage: Footage, folder: Path, shape: tuple[int, int, int]) -> None:
    log.info(f"decoding {counted(len(footage.sources), 'video')} once, into {cache_root()}")
    index = []
    with (folder / "frames.u8").open("wb") as file:
        for source in progress(footage.sources, "decoding", len(footage.sources)):
            count, gaps, problems = 0, [], []
            for frame in source.frames():
                if isinstance(frame, UserError):
                    gaps.append(count)
                    problems.append(str(frame))
                else:
                    file.write(fit(frame, shape[:2], shape[2], footage.antialias).tobytes())
                    count += 1
            index.append({"frames": count, "gaps": gaps, "problems": problems})
    (folder / "index.json").write_text(json.dumps({"origin": footage.origin, "sources": index}))
