"""How land-cover label maps and rasters are converted to tensors and back.

Each model stores its own `LandEncoding`, so that prediction converts files just as training did.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from operator import eq
from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor

Sensor = Literal["image", "sar"]
Raster = Literal["image", "sar", "dem"]
Layer = Literal["labels", "image", "sar", "dem"]

_COLOUR = "#[0-9A-Fa-f]{6}"

NO_CLASS = 255
"""Class index of a pixel that has no class. Its one-hot vector is all zeros."""
UNLABELLED = "unlabelled"
"""Name of the void class. A generator takes it as an input like any other; metrics ignore it."""


@dataclass(frozen=True)
class LandClass:
    """One class of a label map."""

    name: str
    values: tuple[str, ...]
    """Values that denote the class in a file: numbers such as `12`, or colours like `#E2A929`."""
    colour: str
    """Colour in which the class is drawn, and in which a user may paint it."""
    share: float = 0.0
    """Fraction of the training pixels that belong to the class."""

    def check(self) -> None:
        """Raise a `ValueError` if the colour or a value of this class is malformed."""
        if not re.fullmatch(_COLOUR, self.colour):
            raise ValueError(f"the colour of {self.name} is {self.colour}, and not like #E2A929")
        if not (self.values and all(re.fullmatch(rf"-?\d+|{_COLOUR}", x) for x in self.values)):
            raise ValueError(f"the values of {self.name} must be whole numbers, or like #E2A929")


@dataclass(frozen=True)
class Scaling:
    """The normalisation that maps a raster's stored values to a network's inputs."""

    layer: Raster
    low: tuple[float, ...]
    """For each channel, the value that maps to 0."""
    high: tuple[float, ...]
    """For each channel, the value that maps to 1."""
    dtype: str = "uint8"
    kind: Literal["clipped", "amplitude", "unclipped", "relief"] = "clipped"
    """How values are transformed. An amplitude is first converted to decibels, and 0 means no data.
    Relief is the height above the local mean, so that it is the same in any crop or tile."""
    window: int = 0
    """Side, in pixels, of the window over which relief's local mean is taken."""
    bands: tuple[int, ...] = ()
    """Bands to read from the file, counted from 1. Empty means all bands."""
    mean: tuple[float, ...] = ()
    """For each channel, the mean of the training pixels after scaling."""
    file_bands: int = 0
    """Number of bands in the training files, or 0 if that varied or is not known."""
    names: tuple[str, ...] = ()
    """Each channel's band name in the training files, if they named their bands."""
    scales: tuple[float, ...] = ()
    """Each channel's scale tag in the training files: 1 if they had none, empty if not known."""
    offsets: tuple[float, ...] = ()
    """Each channel's offset tag. A physical value is the stored value times scale, plus offset."""
    nodata: tuple[float, ...] = ()
    """Stored values that mark no-data where every band has them, even without a tag."""
    by_class: tuple[tuple[float, ...], ...] = ()
    """For a generator's output, each class's median training pixel after scaling."""

    def check(self) -> None:
        """Raise a `ValueError` if this scaling has uneven lists, or an invalid range or dtype."""
        optional = self.bands, self.mean, self.names, self.scales, *self.by_class
        counts = {len(self.low), len(self.high), *map(len, filter(None, optional))}
        if len(counts) > 1 or len(self.scales) != len(self.offsets):
            raise ValueError(f"the lists of the {self.layer} scaling need a value for each channel")
        if any(map(eq, self.low, self.high)) or min(self.bands, default=1) < 1 or self.window < 0:
            raise ValueError(
                f"the {self.layer} scaling has an empty range, or a bad band or window"
            )
        if not re.fullmatch(r"u?int(8|16|32|64)|float(16|32|64)", self.dtype):
            raise ValueError(f"the dtype of the {self.layer} scaling is {self.dtype}")

    @property
    def span(self) -> str:
        """The range of values that maps to 0..1, as text for messages."""
        return f"{min(self.low):.4g} to {max(self.high):.4g}"

    @property
    def is_bytes(self) -> bool:
        """Whether this scaling only divides 8-bit values by 255."""
        whole_range = {*self.low} == {0} and {*self.high} == {255}
        return whole_range and (self.dtype, self.kind) == ("uint8", "clipped")

    def encode(self, values: np.ndarray, valid: np.ndarray) -> np.ndarray:
        """Scale (channels, height, width) values to float32, with 0 outside the mask `valid`."""
        values = np.where(valid, values, 0).astype(np.float32)
        if self.kind == "amplitude":
            values = 20 * np.log10(np.maximum(values, 1e-6))
        elif self.kind == "relief":
            values = values - _local_mean(values, valid, self.window)
        low, span = self._low_and_span()
        scaled = (values - low) / span
        return valid * (scaled.clip(0, 1) if self.kind in ("clipped", "amplitude") else scaled)

    def decode(self, scaled: np.ndarray) -> np.ndarray:
        """Convert a scaled image back to the units and dtype of the training files."""
        low, span = self._low_and_span()
        values = low + span * scaled.clip(0, 1)
        values = 10 ** (values / 20) if self.kind == "amplitude" else values
        return (values.round() if np.dtype(self.dtype).kind in "iu" else values).astype(self.dtype)

    def rescale(self, scaled: Tensor, other: "Scaling") -> Tensor:
        """Convert (..., channels, height, width) values from this scaling to `other`."""
        low, span = map(scaled.new_tensor, self._low_and_span())
        new_low, new_span = map(scaled.new_tensor, other._low_and_span())
        return (low + span * scaled - new_low) / new_span

    def _low_and_span(self) -> tuple[np.ndarray, np.ndarray]:
        low, high = (np.array(x, np.float32)[:, None, None] for x in (self.low, self.high))
        return low, high - low


@dataclass(frozen=True)
class LandEncoding:
    """The classes of the label maps, and the scaling of each other layer."""

    classes: tuple[LandClass, ...] = ()
    scalings: tuple[Scaling, ...] = ()
    zoom: float = 1.0
    """Factor by which the training crops were resized."""
    masks_void: bool = False
    """Whether void pixels are left out of the loss, and their class is never predicted."""
    by_index: bool = False
    """Whether an indexed PNG's classes are its palette indices, rather than their colours."""

    @property
    def void_classes(self) -> list[int]:
        """The indices of the classes that are never predicted."""
        is_void = (self.masks_void and land.name == UNLABELLED for land in self.classes)
        return [index for index, void in enumerate(is_void) if void]

    @cached_property
    def by_layer(self) -> dict[str, Scaling]:
        """The scalings, keyed by layer name."""
        return {scaling.layer: scaling for scaling in self.scalings}

    def channels(self, *layers: str) -> int:
        """Return the total number of channels of `layers`, with labels counted as one-hot."""
        return sum(len(self.classes if x == "labels" else self.by_layer[x].low) for x in layers)

    def stack(self, batch: Mapping[str, Tensor], *layers: str) -> Tensor:
        """Concatenate `layers` into (batch, channels, height, width), with labels one-hot."""
        return torch.cat([self.one_hot(batch[x]) if x == "labels" else batch[x] for x in layers], 1)

    def one_hot(self, labels: Tensor) -> Tensor:
        """Convert (batch, height, width) class indices to (batch, classes, height, width)."""
        indices = torch.arange(len(self.classes), device=labels.device)
        return (labels[..., None] == indices).float().permute(0, 3, 1, 2)


def as_floats(batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Scale a batch's uint8 rasters, which are sent to the device as bytes, to floats in 0..1."""
    rasters = (layer for layer in get_args(Raster) if layer in batch)
    return {**batch, **{k: batch[k] / 255 for k in rasters if batch[k].dtype == torch.uint8}}


def hex_to_rgb(colour: str) -> tuple[int, ...]:
    """Convert `#RRGGBB` to a tuple of three integers in 0..255."""
    return tuple(bytes.fromhex(colour[1:]))


def _local_mean(values: np.ndarray, valid: np.ndarray, window: int) -> np.ndarray:
    """Return the mean of the valid pixels in the square window around each pixel."""
    from scipy.ndimage import uniform_filter

    total, count = (
        uniform_filter(x.astype(float), window, mode="constant", axes=(-2, -1))
        for x in (values, valid)
    )
    return (total / np.maximum(count, 1e-9)).astype(np.float32)


def numbered_classes(colours: dict[str, str]) -> tuple[LandClass, ...]:
    """Build classes from a mapping of names to colours, for files that number them from 0."""
    return tuple(LandClass(name, (str(i),), c) for i, (name, c) in enumerate(colours.items()))


# The classes and scalings of the paper's two datasets.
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
"""The scaling that leaves elevations unchanged, as the original code does."""
