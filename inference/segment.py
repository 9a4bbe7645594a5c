"""Map the land cover of a user's imagery with a trained U-Net."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.land import LandClass, hex_to_rgb
from common.logging import log
from data.land.writer import write_raster
from inference.land_inputs import LandInputs, RasterOptions
from inference.outputs import best_device
from models.segment.unet import UNet


@dataclass(kw_only=True)
class Options(RasterOptions):
    """Make a label map from an optical or radar image."""


def predict(folder: Path, options: Options) -> None:
    """Write one band of classes, with their colour table."""
    model = UNet.from_pretrained(folder).to(best_device())
    classes = model.config.encoding.classes
    with ExitStack() as stack:
        inputs = LandInputs(stack, model.config, options)
        values = _values(classes, most=255 if inputs.out.suffix.lower() == ".png" else 65535)
        results = inputs.results(lambda layers, _: model(layers).logits)
        windows = (
            (box, values[logits.argmax(axis=0)][None], valid) for box, logits, valid in results
        )
        colours = {
            int(value): hex_to_rgb(land.colour) for value, land in zip(values, classes, strict=True)
        }
        nodata = next(x for x in range(np.iinfo(values.dtype).max, -1, -1) if x not in colours)
        write_raster(inputs.out, inputs.reference, windows, colours, nodata)
    log.info(
        ", ".join(f"{value}: {land.name}" for value, land in zip(values, classes, strict=True))
    )
    log.info(f"wrote {inputs.out}")


def _values(classes: Sequence[LandClass], most: int) -> np.ndarray:
    """Those of the training maps, if they were numbers that a colour table can hold."""
    values = [land.values[0] for land in classes]
    if not all(value.isdigit() and int(value) <= most for value in values):
        return np.arange(len(classes), dtype=np.uint8)
    return np.array([*map(int, values)], np.min_scalar_type(max(map(int, values))))
