"""Segment imagery into land-cover classes with a trained U-Net."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.land import LandClass, hex_to_rgb
from common.logging import log
from data.land.writer import write_raster
from inference import best_device
from inference.land_inputs import LandInputs, RasterOptions
from models.segment.unet import UNet


@dataclass(kw_only=True)
class Options(RasterOptions):
    """Predict a land-cover label map from an optical or radar image with a U-Net."""


def predict(folder: Path, options: Options) -> None:
    """Write a single-band raster of class values, with a colour table."""
    model = UNet.from_pretrained(folder).to(best_device())
    classes = model.config.encoding.classes
    with ExitStack() as stack:
        inputs = LandInputs(stack, model.config, options)
        values = _class_values(
            classes, max_value=255 if inputs.out.suffix.lower() == ".png" else 65535
        )
        results = inputs.results(lambda layers, _: model(layers).logits)
        windows = (
            (box, values[logits.argmax(axis=0)][None], valid) for box, logits, valid in results
        )
        colours = {
            int(value): hex_to_rgb(land.colour) for value, land in zip(values, classes, strict=True)
        }
        # The no-data value is the largest one that no class uses.
        nodata = next(x for x in range(np.iinfo(values.dtype).max, -1, -1) if x not in colours)
        write_raster(inputs.out, inputs.reference, windows, colours, nodata)
    log.info(
        ", ".join(f"{value}: {land.name}" for value, land in zip(values, classes, strict=True))
    )
    log.info(f"wrote {inputs.out}")


def _class_values(classes: Sequence[LandClass], max_value: int) -> np.ndarray:
    """Return the pixel value to write for each class.

    These are the values of the training label maps if they are integers that fit in a colour table,
    and otherwise the class indices.
    """
    values = [land.values[0] for land in classes]
    if not all(value.isdigit() and int(value) <= max_value for value in values):
        return np.arange(len(classes), dtype=np.uint8)
    return np.array([*map(int, values)], np.min_scalar_type(max(map(int, values))))
