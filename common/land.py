"""How land-cover maps and rasters become tensors, and back. Each model stores its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor

Sensor = Literal["image", "sar"]
Raster = Literal["image", "sar", "dem"]
Layer = Literal["labels", "image", "sar", "dem"]

NO_CLASS = 255
"""The class number of a pixel that has none. Its one-hot vector is all zeros."""
UNLABELLED = "unlabelled"
"""The name of a class that a network sees like any other, but that scores leave out."""


@dataclass(frozen=True)
class LandClass:
    """One class of a label map."""

    name: str
    values: tuple[str, ...]
    """What stands for it in a file: numbers such as `12`, or colours such as `#E2A929`."""
    colour: str
    """What it is drawn in, and may be painted in."""
    share: float = 0.0
    """Of the training pixels."""


@dataclass(frozen=True)
class Scaling:
    """From a raster's stored values to what a network sees."""

    layer: Raster
    low: tuple[float, ...]
    high: tuple[float, ...]
    """For each channel, what becomes 0 and 1."""
    dtype: str = "uint8"
    kind: Literal["clipped", "amplitude", "unclipped", "relief"] = "clipped"
    """An amplitude is first turned into decibels, and 0 is no data. Relief is the height above
    the mean of the `window` pixels around, so that it is the same in any crop or tile."""
    window: int = 0
    bands: tuple[int, ...] = ()
    """Of the file, counted from 1. Empty for all."""
    mean: tuple[float, ...] = ()
    """Of the training pixels, once scaled."""

    @property
    def span(self) -> str:
        """The stored values that it covers, for a message."""
        return f"{min(self.low):.4g} to {max(self.high):.4g}"

    @property
    def is_bytes(self) -> bool:
        """Whether all that it does is to divide 8-bit values by 255."""
        whole_range = {*self.low} == {0} and {*self.high} == {255}
        return whole_range and (self.dtype, self.kind) == ("uint8", "clipped")

    def encode(self, values: np.ndarray, valid: np.ndarray) -> np.ndarray:
        """(channels, height, width) as float32, with 0 where the (height, width) mask is false."""
        values = np.where(valid, values, 0).astype(np.float32)
        if self.kind == "amplitude":
            values = 20 * np.log10(np.maximum(values, 1e-6))
        elif self.kind == "relief":
            values = values - _mean_around(values, valid, self.window)
        low, span = self._line()
        scaled = (values - low) / span
        return valid * (scaled.clip(0, 1) if self.kind in ("clipped", "amplitude") else scaled)

    def decode(self, scaled: np.ndarray) -> np.ndarray:
        """An image in the units and the type of the training files."""
        low, span = self._line()
        values = low + span * scaled.clip(0, 1)
        values = 10 ** (values / 20) if self.kind == "amplitude" else values
        return (values.round() if np.dtype(self.dtype).kind in "iu" else values).astype(self.dtype)

    def rescale(self, scaled: Tensor, other: "Scaling") -> Tensor:
        """(..., channels, height, width), as `other` would have scaled the same values."""
        (low, span), (new_low, new_span) = (
            map(scaled.new_tensor, s._line()) for s in (self, other)
        )
        return (low + span * scaled - new_low) / new_span

    def _line(self) -> tuple[np.ndarray, np.ndarray]:
        low, high = (np.array(x, np.float32)[:, None, None] for x in (self.low, self.high))
        return low, high - low


@dataclass(frozen=True)
class LandEncoding:
    """The classes of the label maps, and the scaling of each other layer."""

    classes: tuple[LandClass, ...] = ()
    scalings: tuple[Scaling, ...] = ()
    zoom: float = 1.0
    """What the training crops were resized by."""

    @cached_property
    def by_layer(self) -> dict[str, Scaling]:
        """The scalings."""
        return {scaling.layer: scaling for scaling in self.scalings}

    def channels(self, *layers: str) -> int:
        """Of these layers together."""
        return sum(len(self.classes if x == "labels" else self.by_layer[x].low) for x in layers)

    def stack(self, batch: Mapping[str, Tensor], *layers: str) -> Tensor:
        """These layers as (batch, channels, height, width), with the labels one-hot."""
        return torch.cat([self.one_hot(batch[x]) if x == "labels" else batch[x] for x in layers], 1)

    def one_hot(self, labels: Tensor) -> Tensor:
        """From (batch, height, width) class numbers."""
        numbers = torch.arange(len(self.classes), device=labels.device)
        return (labels[..., None] == numbers).float().permute(0, 3, 1, 2)


def as_floats(batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A training batch as the networks take it. 8-bit rasters come to the device as bytes."""
    rasters = (layer for layer in get_args(Raster) if layer in batch)
    return {**batch, **{k: batch[k] / 255 for k in rasters if batch[k].dtype == torch.uint8}}


def hex_to_rgb(colour: str) -> tuple[int, ...]:
    """From `#RRGGBB`."""
    return tuple(bytes.fromhex(colour[1:]))


def _mean_around(values: np.ndarray, valid: np.ndarray, window: int) -> np.ndarray:
    from scipy.ndimage import uniform_filter

    total, count = (
        uniform_filter(x.astype(float), window, mode="constant", axes=(-2, -1))
        for x in (values, valid)
    )
    return (total / np.maximum(count, 1e-9)).astype(np.float32)


def numbered_classes(colours: dict[str, str]) -> tuple[LandClass, ...]:
    """From names and colours, for files that count the classes from 0."""
    return tuple(LandClass(name, (str(i),), c) for i, (name, c) in enumerate(colours.items()))


GEONRW = LandEncoding(
    numbered_classes(
        {
            UNLABELLED: "#000000",
            "forest": "#2CA02C",
            "water": "#1F77B4",
            "agricultural": "#8C564B",
            "urban": "#7F7F7F",
            "grassland": "#BCBD22",
            "railway": "#FF7F0E",
            "highway": "#9467BD",
            "airport_shipyard": "#17BECF",
            "roads": "#D62728",
            "buildings": "#E377C2",
        }
    ),
    (
        Scaling("image", (0,) * 3, (255,) * 3, bands=(1, 2, 3)),
        Scaling("sar", (0,), (100,), "float32", "amplitude"),
    ),
)
DFC2020 = LandEncoding(
    numbered_classes(
        {
            UNLABELLED: "#000000",
            "forest": "#009900",
            "shrubland": "#C6B044",
            "savanna": "#FBFF13",
            "grassland": "#B6FF05",
            "wetlands": "#27FF87",
            "croplands": "#C24F44",
            "urban": "#A5A5A5",
            "snow_ice": "#69FFF8",
            "barren": "#F9FFA4",
            "water": "#1C0DFF",
        }
    ),
    (
        Scaling("image", (0,) * 3, (3500,) * 3, "uint16", bands=(4, 3, 2)),
        Scaling("sar", (-20,) * 2, (5,) * 2, "float32"),
    ),
)
RAW_HEIGHTS = Scaling("dem", (0,), (1,), "float32", "unclipped")
"""Heights as the original feeds them: unchanged."""
