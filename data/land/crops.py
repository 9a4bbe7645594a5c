"""Crops of scenes. A sample maps each layer's name to its tensor, and `valid` to a mask."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from common.land import NO_CLASS, LandEncoding
from common.logging import counted
from common.sampling import keyed_seed
from data.land.classes import ClassLegend
from data.land.raster import Box, gdal_env
from data.land.scaling import read_scaled
from data.land.scan import RasterInfo, RasterPool
from data.splits import ConcatIndex

_AREA = 1000 * 1000  # pixels that give one crop an epoch, as a tile of GeoNRW does
_CROP_TRIES = 20  # for a crop that is mostly data


class TileRegion(NamedTuple):
    """A scene's files, and the part of them that may be used."""

    name: str
    files: dict[str, RasterInfo]
    box: Box


@dataclass
class Crops:
    """What training and held-out crops share."""

    origin: str
    places: Sequence[TileRegion]
    encoding: LandEncoding
    crop: tuple[int, int]
    size: tuple[int, int]
    """What a crop is resized to."""

    def read(self, place: TileRegion, top: int, left: int) -> dict[str, Tensor]:
        """`labels` is (height, width) of uint8, and the other layers (channels, height, width)."""
        box, sample, masks = Box(top, left, *self.crop), {}, []
        with gdal_env():
            for layer, surveyed in place.files.items():
                file = self._pool[surveyed]
                if layer == "labels":
                    values = self._legend.read(file, box)[0]
                    valid = values != NO_CLASS
                else:
                    values, valid = read_scaled(file, box, self.encoding.by_layer[layer])
                sample[layer] = torch.from_numpy(np.ascontiguousarray(values))
                masks.append(valid)
        sample["valid"] = torch.from_numpy(np.all(masks, axis=0))
        return (
            sample if self.size == self.crop else {k: self._resized(x) for k, x in sample.items()}
        )

    @cached_property
    def _pool(self) -> RasterPool:
        return RasterPool()

    @cached_property
    def _legend(self) -> ClassLegend:
        return ClassLegend(self.encoding.classes)

    def _resized(self, x: Tensor) -> Tensor:
        if x.dtype == torch.uint8:
            return F.interpolate(x[None, None], self.size, mode="nearest-exact")[0, 0]
        if x.dtype == torch.bool:  # a pixel that no-data has bled into has none either
            return self._resized((~x).float()[None])[0] == 0
        return F.interpolate(x[None], self.size, mode="bilinear", antialias=True)[0]


@dataclass
class RandomCrops(Crops):
    """An epoch has a crop of each scene, and more of a large one."""

    flip: bool

    def __len__(self) -> int:
        return len(self._index)

    def __str__(self) -> str:
        scenes = counted(len(self.places), "scene")
        return f"random crops of {self.crop[1]}x{self.crop[0]} from {scenes} of {self.origin}"

    @property
    def fingerprint(self) -> str:
        """Changes with the scenes, the classes or a scaling."""
        ranges = (f"{x:.3g}" for s in self.encoding.scalings for x in (*s.low, *s.high))
        values = (value for land in self.encoding.classes for value in land.values)
        return f"{keyed_seed(*(place.name for place in self.places), *values, *ranges):x}"

    def sample(self, index: int, rng: np.random.Generator) -> dict[str, Tensor]:
        """Layers of 8 bits stay so unless they are resized: see `as_floats`."""
        place, tried = self._place(index), []
        for _ in range(_CROP_TRIES):
            top = place.box.top + rng.integers(place.box.height - self.crop[0] + 1)
            left = place.box.left + rng.integers(place.box.width - self.crop[1] + 1)
            tried.append(self.read(place, int(top), int(left)))
            if tried[-1]["valid"].numpy().mean() >= 0.5:
                break
        sample = max(tried, key=lambda crop: np.count_nonzero(crop["valid"].numpy()))
        for layer, scaling in self.encoding.by_layer.items():
            if layer in sample and scaling.is_bytes and self.size == self.crop:
                sample[layer] = torch.from_numpy(np.rint(255 * sample[layer].numpy()).astype("u1"))
        return (
            {k: x.flip(-1) for k, x in sample.items()}
            if self.flip and rng.random() < 0.5
            else sample
        )

    def name(self, index: int) -> str:
        return self._place(index).name

    def _place(self, index: int) -> TileRegion:
        return self.places[self._index.locate(index)[0]]

    @cached_property
    def _index(self) -> ConcatIndex:
        counts = (
            max(1, round(place.box.height * place.box.width / _AREA)) for place in self.places
        )
        return ConcatIndex(counts)


@dataclass
class GridCrops(Crops):
    """Fixed crops, for scoring."""

    stride: tuple[int, int] | None
    """None for the centre of each scene."""

    def __len__(self) -> int:
        return len(self._corners)

    def __str__(self) -> str:
        crops, scenes = counted(len(self), "crop"), counted(len(self.places), "scene")
        return f"{crops} of {self.crop[1]}x{self.crop[0]} from {scenes} of {self.origin}"

    def sample(self, index: int, rng: np.random.Generator | None = None) -> dict[str, Tensor]:
        return self.read(*self._corners[index])

    def name(self, index: int) -> str:
        place, top, left = self._corners[index]
        return f"{place.name} at x={left} y={top}"

    def example(self, layers: Sequence[str]) -> list[str | Path]:
        """A scene's files, as `predict.py` takes them."""
        first, *others = sorted(layers, key=lambda layer: layer != "labels")
        files = self.places[0].files
        return [files[first].path, *(x for k in others for x in (f"--{k}", files[k].path))]

    @cached_property
    def _corners(self) -> list[tuple[TileRegion, int, int]]:
        def offsets(box: Box, axis: int) -> Sequence[int]:
            start, room = box[axis], box[2 + axis] - self.crop[axis]
            if self.stride is None:
                return [start + round(room / 2)]
            return range(start, start + room + 1, self.stride[axis])

        return [
            (p, y, x) for p in self.places for y in offsets(p.box, 0) for x in offsets(p.box, 1)
        ]
