"""Datasets of crops from land-cover tiles: random for training, and on a grid for validation.

A sample maps each layer's name to its tensor, and `valid` to the mask of pixels that have data.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from common.errors import UserError
from common.files import suppress_bad_input
from common.land import NO_CLASS, LandEncoding
from common.logging import counted
from common.sampling import NoiseSource, keyed_seed
from data.land.classes import ClassLegend
from data.land.plain_tiff import is_plain_tiff
from data.land.raster import Box, gdal_env, spread_indices
from data.land.scaling import read_scaled
from data.land.scan import RasterInfo, RasterPool
from data.splits import ConcatIndex

_PIXELS_PER_CROP = 1000 * 1000  # an epoch has one crop per this area, that of a GeoNRW tile
_CROP_TRIES = 20  # attempts to find a crop that has data in half of its pixels, and some label
_RAREST = 0.005  # a class that is rarer counts as this frequent, when crops are chosen
_PANEL_CANDIDATES = 64  # validation crops that are compared, to choose those of a panel


class TileRegion(NamedTuple):
    """A tile's files, by layer, and the region of them that crops may come from."""

    name: str
    files: dict[str, RasterInfo]
    box: Box


def resize_layer(x: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize a raster, a label map or a mask of valid pixels."""
    if x.shape[-2:] == size:
        return x
    if x.dtype == torch.uint8:
        return F.interpolate(x[None, None], size, mode="nearest-exact")[0, 0]
    if x.dtype == torch.bool:  # a pixel is invalid if any invalid pixel contributes to it
        return resize_layer((~x).float()[None], size)[0] == 0
    return F.interpolate(x[None], size, mode="bilinear", antialias=True)[0]


def jitter_colours(
    layers: dict[str, Tensor], noise: NoiseSource, amount: float
) -> dict[str, Tensor]:
    """Change the brightness, contrast, saturation and colour balance of a batch's `image`."""
    if not amount or "image" not in layers:
        return layers
    image = layers["image"]  # (B, C, H, W), in 0..1
    factors = (amount * noise((len(image), 3 + image.shape[1], 1, 1))).exp()
    brightness, contrast, saturation, balance = factors.split([1, 1, 1, image.shape[1]], dim=1)
    grey = image.mean(dim=1, keepdim=True)
    has_data = grey > 0  # no-data is 0, and stays so
    mean = grey.sum((2, 3), keepdim=True) / has_data.sum((2, 3), keepdim=True).clamp(min=1)
    image = mean.lerp(grey.lerp(image, saturation), contrast) * brightness * balance**0.3
    return layers | {"image": image.clamp(0, 1) * has_data}


@dataclass
class Crops:
    """Base class that reads and resizes crops, for both training and validation."""

    origin: str
    places: Sequence[TileRegion]
    encoding: LandEncoding
    crop: tuple[int, int]
    size: tuple[int, int]
    """Height and width that each crop is resized to."""

    def read(self, place: TileRegion, top: int, left: int) -> dict[str, Tensor]:
        """Read a crop. `labels` is uint8 (height, width); others are (channels, height, width)."""
        sample = self.read_box(place, Box(top, left, *self.crop))
        return {k: resize_layer(x, self.size) for k, x in sample.items()}

    def read_box(self, place: TileRegion, box: Box) -> dict[str, Tensor]:
        """Read a window of any size, without resizing it."""
        sample, masks = {}, []
        with nullcontext() if self._is_built_in else gdal_env():
            for layer, info in place.files.items():
                file = self._pool[info]
                if layer == "labels":
                    values = self._legend.read(file, box)[0]
                    valid = values != NO_CLASS
                else:
                    values, valid = read_scaled(file, box, self.encoding.by_layer[layer])
                sample[layer] = torch.from_numpy(np.ascontiguousarray(values))
                masks.append(valid)
        sample["valid"] = torch.from_numpy(np.all(masks, axis=0))
        return sample

    @cached_property
    def _is_built_in(self) -> bool:
        return all(is_plain_tiff(x.readable) for place in self.places for x in place.files.values())

    @cached_property
    def _pool(self) -> RasterPool:
        return RasterPool()

    @cached_property
    def _legend(self) -> ClassLegend:
        return ClassLegend(self.encoding.classes)


@dataclass
class RandomCrops(Crops):
    """Random crops for training. An epoch has one from each tile, and more from a large one."""

    flip: bool
    quarter_turns: bool = False
    candidates: int = 1
    """Number of positions among which a crop is chosen, by the classes that they have."""

    def __len__(self) -> int:
        return len(self._index)

    def __str__(self) -> str:
        scenes = counted(len(self.places), "scene")
        return f"random crops of {self.crop[1]}x{self.crop[0]} from {scenes} of {self.origin}"

    @property
    def fingerprint(self) -> str:
        """A hash that changes with the tiles, the classes or the scalings."""
        ranges = (f"{x:.3g}" for s in self.encoding.scalings for x in (*s.low, *s.high))
        values = (value for land in self.encoding.classes for value in land.values)
        return f"{keyed_seed(*(region.name for region in self.places), *values, *ranges):x}"

    def sample(self, index: int, rng: np.random.Generator) -> dict[str, Tensor]:
        """Sample a crop. 8-bit layers stay uint8 unless they are resized: see `as_floats`."""
        attempts = []
        for _ in range(_CROP_TRIES):
            attempts.append(self.read(*self._choose_corner(index, rng)))
            has_data = attempts[-1]["valid"].numpy().mean() >= 0.5
            for void in self.encoding.void_classes:
                attempts[-1]["valid"] &= attempts[-1]["labels"] != void
            if has_data and attempts[-1]["valid"].any():
                break
        sample = max(attempts, key=lambda crop: np.count_nonzero(crop["valid"].numpy()))
        for layer, scaling in self.encoding.by_layer.items():
            if layer in sample and scaling.is_bytes and self.size == self.crop:
                sample[layer] = torch.from_numpy(np.rint(255 * sample[layer].numpy()).astype("u1"))
        if self.flip and rng.random() < 0.5:
            sample = {k: x.flip(-1) for k, x in sample.items()}
        if self.quarter_turns:
            turns = int(rng.integers(4))
            sample = {k: x.rot90(turns, (-2, -1)) for k, x in sample.items()}
        return sample

    def name(self, index: int) -> str:
        return self._region(index).name

    def _choose_corner(self, index: int, rng: np.random.Generator) -> tuple[TileRegion, int, int]:
        """Sample a crop's region, top and left, favouring candidates with several or rare classes.

        Further candidates come from any tile, by its area, as some tiles have only common classes.
        """
        corners = []
        for number in range(self.candidates):
            region = self._region(index)
            if number:
                region = self.places[self._pixels.locate(int(rng.integers(len(self._pixels))))[0]]
            top = region.box.top + rng.integers(region.box.height - self.crop[0] + 1)
            left = region.box.left + rng.integers(region.box.width - self.crop[1] + 1)
            corners.append((region, int(top), int(left)))
        if len(corners) == 1:
            return corners[0]
        odds = np.array([self._rarity(*corner) for corner in corners]) + 1e-9
        return corners[rng.choice(len(corners), p=odds / odds.sum())]

    def _rarity(self, region: TileRegion, top: int, left: int) -> float:
        """(Σ √(a class's pixels in the crop / its frequency))²: more for each further class."""
        only_labels = region._replace(files={"labels": region.files["labels"]})
        with suppress_bad_input(UserError):  # a damaged file is named when its own turn comes
            labels = self.read_box(only_labels, Box(top, left, *self.crop))["labels"].numpy()
            shares = np.array([max(land.share, _RAREST) for land in self.encoding.classes])
            counts = np.bincount(labels.ravel(), minlength=len(shares))[: len(shares)]
            counts[self.encoding.void_classes] = 0
            return float(np.sqrt(counts / shares).sum() ** 2)
        return 0.0

    def _region(self, index: int) -> TileRegion:
        return self.places[self._index.locate(index)[0]]

    @cached_property
    def _pixels(self) -> ConcatIndex:
        return ConcatIndex(region.box.height * region.box.width for region in self.places)

    @cached_property
    def _index(self) -> ConcatIndex:
        areas = (region.box.height * region.box.width for region in self.places)
        return ConcatIndex(max(1, round(area / _PIXELS_PER_CROP)) for area in areas)


@dataclass
class GridCrops(Crops):
    """Fixed crops on a grid, for validation."""

    stride: tuple[int, int] | None
    """Vertical and horizontal pixels between crops, or None for one centre crop per tile."""

    def __len__(self) -> int:
        return len(self._corners)

    def __str__(self) -> str:
        crops, scenes = counted(len(self), "crop"), counted(len(self.places), "scene")
        return f"{crops} of {self.crop[1]}x{self.crop[0]} from {scenes} of {self.origin}"

    def sample(self, index: int, rng: np.random.Generator | None = None) -> dict[str, Tensor]:
        return self.read(*self._corners[index])

    def name(self, index: int) -> str:
        region, top, left = self._corners[index]
        return f"{region.name} at x={left} y={top}"

    @cached_property
    def panel_samples(self) -> "GridCrops":
        """The crops for a panel: from each quarter of the set, one with a good mix of classes."""

        def entropy(index: int) -> float:
            with suppress_bad_input(UserError):  # the evaluation names a damaged file
                crop = self.sample(index)
                labels = crop.get("labels", crop["valid"])[crop["valid"]].numpy()
                fractions = np.unique(labels, return_counts=True)[1] / crop["valid"].numel()
                return float(fractions.sum() - fractions @ np.log(fractions))
            return 0.0

        quarters = np.array_split(spread_indices(len(self), _PANEL_CANDIDATES), 4)
        shown = replace(self)
        shown._corners = [self._corners[max(x, key=entropy)] for x in quarters if len(x)]
        return shown

    def example(self, layers: Sequence[str]) -> list[str | Path]:
        """The first tile's files, as command-line arguments for `predict.py`."""
        first, *others = sorted(layers, key=lambda layer: layer != "labels")
        files = self.places[0].files
        return [files[first].path, *(x for k in others for x in (f"--{k}", files[k].path))]

    @cached_property
    def _corners(self) -> list[tuple[TileRegion, int, int]]:
        """The region, top and left of every crop."""

        def offsets(box: Box, axis: int) -> Sequence[int]:
            start, slack = box[axis], box[2 + axis] - self.crop[axis]
            if self.stride is None:
                return [start + round(slack / 2)]
            return range(start, start + slack + 1, self.stride[axis])

        return [
            (region, y, x)
            for region in self.places
            if region.box.height >= self.crop[0] and region.box.width >= self.crop[1]
            for y in offsets(region.box, 0)
            for x in offsets(region.box, 1)
        ]
