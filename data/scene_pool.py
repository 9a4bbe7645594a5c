"""Built-in scenes: rendered once into a file in the cache, which all processes then share."""

from functools import lru_cache
from pathlib import Path

import numpy as np

from common.files import whole_or_absent
from common.messages import progress
from common.randomness import keyed_rng
from data.cache import cache_root, one_at_a_time
from data.ray_caster import ABSENT, Layout
from data.scene_kinds import KINDS, Generated, render
from data.scenes import Scene, Scenes

_VERSION = 2  # of the rules for scenes: a change to one must raise it
_RAYS = 100_000  # cast at once, so that the arrays stay in the CPU's cache


class ScenePool(Scenes):
    """The first `count` scenes of a kind's split, which are the same at any size."""

    def __init__(self, kind: Generated, split: str, count: int, size: tuple[int, int]) -> None:
        self._kind, self._split, self._count, self._size = kind, split, count, size
        first = self._lay_out(0)
        views = len(first.cameras)
        self._record = np.dtype(
            [
                ("cameras", "<f4", (views, 5)),
                ("images", "u1", (views, *size, 3)),
                ("masks", "u1", (views, *size)),
                ("factors", "<f4", _factors(first).shape),
                ("objects", "u1"),
            ]
        )
        name = f"{kind}-{split}-{count}-{size[0]}x{size[1]}-v{_VERSION}.bin"
        self._path = cache_root() / "scenes" / name
        if not self._is_whole():
            with one_at_a_time(self._path):
                if not self._is_whole():
                    self._write(max(1, _RAYS // (views * size[0] * size[1])))

    def __len__(self) -> int:
        return self._count

    def scene(self, index: int) -> Scene:
        cameras, images, masks, factors, objects = _fields(self._path, self._record)
        return Scene(
            cameras[index],
            images[index],
            masks=masks[index],
            factors=factors[index, : objects[index]],
            in_sequence=KINDS[self._kind].in_sequence,
        )

    def name(self, index: int) -> str:
        return f"{self._kind} {self._split} {index}"

    def _lay_out(self, index: int) -> Layout:
        return KINDS[self._kind].lay_out(keyed_rng("scene", self._kind, self._split, index))

    def _is_whole(self) -> bool:
        size = self._count * self._record.itemsize
        return self._path.is_file() and self._path.stat().st_size == size

    def _write(self, at_once: int) -> None:
        starts = range(0, self._count, at_once)
        with whole_or_absent(self._path) as staged, staged.open("wb") as file:
            for start in progress(starts, "rendering", len(starts)):
                layouts = [*map(self._lay_out, range(start, min(start + at_once, self._count)))]
                records = np.empty(len(layouts), self._record)
                records["cameras"] = [layout.cameras for layout in layouts]
                records["images"], records["masks"] = render(KINDS[self._kind], layouts, self._size)
                records["factors"] = [*map(_factors, layouts)]
                records["objects"] = [(x.solids.shape != ABSENT).sum() for x in layouts]
                file.write(records.tobytes())


def _factors(layout: Layout) -> np.ndarray:
    """Each solid's x, y, size, shape, red, green and blue. Those that are absent come last."""
    solids = layout.solids
    return np.c_[solids.centre[:, :2], solids.size, solids.shape, solids.colour]


@lru_cache(maxsize=8)
def _fields(path: Path, record: np.dtype) -> list[np.ndarray]:
    records = np.asarray(np.memmap(path, record, mode="r"))  # a plain array is quicker to index
    return [records[name] for name in record.names or ()]
