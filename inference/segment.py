"""Segment imagery into land-cover classes with a trained U-Net."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common.land import LandClass, hex_to_rgb
from common.logging import log
from data.land.writer import OutputWindow, write_raster
from inference import Input, as_model, as_options, evaluating, on_chosen_device
from inference.land_inputs import LandInputs, LandRasters, RasterOptions
from models.segment.unet import UNet


@dataclass(kw_only=True)
class Options(RasterOptions):
    """Predict a land-cover label map from an optical or radar image with a U-Net."""


class LabelMap(NamedTuple):
    """A predicted label map, on the pixel grid of the inputs."""

    labels: np.ndarray
    """The class value of each pixel, (height, width). No-data is the highest free value."""
    valid: np.ndarray
    """The (height, width) mask of pixels that every input has."""
    classes: dict[int, str]
    """The name of each class, by its value."""


def segment_image(
    model: UNet | str | Path,
    image: Input | None = None,
    *,
    dem: Input | None = None,
    sar: Input | None = None,
    **options: Any,
) -> LabelMap:
    """Predict land cover with a U-Net, or the folder or Hub name of one.

    Give the layers that the model takes, each as a path or as an array (height, width), (height,
    width, bands) or (bands, height, width). A raster is in its stored units; 8-bit imagery may also
    be floats in 0..1. NaN, or the mask of a masked array, marks no-data. The options are described
    in `Options`: `tile`, `margin` and `batch_size`.
    """
    settings, model = as_options(Options, options), as_model(model, UNet)
    classes = model.config.encoding.classes
    values = _class_values(classes, max_value=65535)
    sources = {"image": image, "dem": dem, "sar": sar}
    with ExitStack() as stack, evaluating(model):
        inputs = LandRasters(stack, model.config, settings, sources)
        labels, valid = inputs.stitch(_segment(model, inputs, values), _nodata(values))
    names = {int(value): land.name for value, land in zip(values, classes, strict=True)}
    return LabelMap(labels[..., 0], valid, names)


@on_chosen_device
def predict(folder: Path, options: Options) -> None:
    """Write a single-band raster of class values, with a colour table."""
    model = as_model(folder, UNet)
    classes = model.config.encoding.classes
    with ExitStack() as stack:
        inputs = LandInputs(stack, model.config, options)
        values = _class_values(
            classes, max_value=255 if inputs.out.suffix.lower() == ".png" else 65535
        )
        colours = {
            int(value): hex_to_rgb(land.colour) for value, land in zip(values, classes, strict=True)
        }
        windows = _segment(model, inputs, values)
        write_raster(inputs.out, inputs.reference, windows, colours, _nodata(values))
    log.info(
        ", ".join(f"{value}: {land.name}" for value, land in zip(values, classes, strict=True))
    )
    log.info(f"wrote {inputs.out}")


def _segment(model: UNet, inputs: LandRasters, values: np.ndarray) -> Iterator[OutputWindow]:
    """Yield the class values tile by tile, so that they can be written in bounded memory."""
    device = next(model.parameters()).device
    for box, logits, valid in inputs.batched_results(lambda x, _: model(x).logits, device):
        yield box, values[logits.argmax(axis=0)][None], valid


def _nodata(values: np.ndarray) -> int:
    """Return the largest value that no class uses."""
    return next(x for x in range(np.iinfo(values.dtype).max, -1, -1) if x not in values)


def _class_values(classes: Sequence[LandClass], max_value: int) -> np.ndarray:
    """Return the pixel value to write for each class.

    These are the values of the training label maps if they are integers that fit in a colour table,
    and otherwise the class indices.
    """
    values = [land.values[0] for land in classes]
    if not all(value.isdigit() and int(value) <= max_value for value in values):
        return np.arange(len(classes), dtype=np.uint8)
    return np.array([*map(int, values)], np.min_scalar_type(max(map(int, values))))
