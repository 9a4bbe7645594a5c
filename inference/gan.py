"""Make imagery from a user's label map and rasters with a trained generator."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from common.land_pictures import visible
from common.messages import log
from common.pictures import to_pixels
from data.raster_writer import write_raster
from inference.land_inputs import LandInputs, RasterOptions
from inference.setting import best_device
from models.spade import SPADE


@dataclass(kw_only=True)
class Options(RasterOptions):
    """Make an image from a label map, which may be painted in the classes' colours, and rasters."""


def predict(folder: Path, options: Options) -> None:
    """Write a GeoTIFF in the units of the training images, or a PNG as the panels show it."""
    model = SPADE.from_pretrained(folder).to(best_device())
    encoding, layer = model.config.encoding, model.config.output

    def shown(scaled: np.ndarray) -> np.ndarray:
        pixels = to_pixels(visible(layer, torch.from_numpy(scaled)[None], encoding))
        return np.moveaxis(pixels[0], -1, 0)

    with ExitStack() as stack:
        inputs, scaling = LandInputs(stack, model.config, options), encoding.by_layer[layer]
        picture = inputs.out.suffix.lower() == ".png"
        convert = shown if picture else scaling.decode
        windows = ((box, convert(x), valid) for box, x, valid in inputs.results(model))
        floats = not picture and np.dtype(scaling.dtype).kind == "f"
        write_raster(inputs.out, inputs.reference, windows, nodata=np.nan if floats else None)
    log.info(f"wrote {inputs.out}")
