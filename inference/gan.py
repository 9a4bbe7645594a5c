"""Generate imagery from a label map and rasters with a trained SPADE generator."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from common.flags import NonNegativeInt
from common.logging import log
from common.panels import to_pixels
from common.sampling import keyed_rng
from data.land.drawing import layer_to_rgb
from data.land.raster import Box, covering_boxes
from data.land.writer import write_raster
from inference import best_device
from inference.land_inputs import LandInputs, RasterOptions
from models.gan.spade import SPADE

_BLOCK = 64  # side, in pixels, of a block of noise that has its own seed


@dataclass(kw_only=True)
class Options(RasterOptions):
    """Generate an image from a label map, rasters or both, with a SPADE generator.

    The label map may be painted in the colours of the classes.
    """

    seed: NonNegativeInt = 0
    """Random seed of the texture noise. It has no effect on a model trained without noise."""


def predict(folder: Path, options: Options) -> None:
    """Write a GeoTIFF in the units of the training images, or a PNG coloured like the panels."""
    model = SPADE.from_pretrained(folder).to(best_device())
    encoding, layer = model.config.encoding, model.config.output

    def to_rgb(scaled: np.ndarray) -> np.ndarray:
        pixels = to_pixels(layer_to_rgb(layer, torch.from_numpy(scaled)[None], encoding))
        return np.moveaxis(pixels[0], -1, 0)

    def generate(layers: dict[str, Tensor], box: Box) -> Tensor:
        return model(layers, partial(_noise_at, options.seed, box.top, box.left))

    with ExitStack() as stack:
        inputs = LandInputs(stack, model.config, options)
        scaling = encoding.by_layer[layer]
        is_png = inputs.out.suffix.lower() == ".png"
        convert = to_rgb if is_png else scaling.decode
        windows = ((box, convert(x), valid) for box, x, valid in inputs.results(generate))
        is_float = not is_png and np.dtype(scaling.dtype).kind == "f"
        write_raster(inputs.out, inputs.reference, windows, nodata=np.nan if is_float else None)
    log.info(f"wrote {inputs.out}")


def _noise_at(seed: int, top: int, left: int, shape: tuple[int, ...]) -> Tensor:
    """Return a window of an unbounded noise field, so that overlapping tiles get the same noise."""
    row, y_offset = divmod(top, _BLOCK)
    column, x_offset = divmod(left, _BLOCK)
    field = np.empty((*shape[:2], y_offset + shape[2], x_offset + shape[3]), np.float32)
    for y, x, height, width in covering_boxes(field.shape[2], field.shape[3], _BLOCK):
        rng = keyed_rng("texture", seed, row + y // _BLOCK, column + x // _BLOCK)
        block = rng.standard_normal((*shape[:2], _BLOCK, _BLOCK), np.float32)
        field[..., y : y + height, x : x + width] = block[..., :height, :width]
    return torch.from_numpy(field[..., y_offset:, x_offset:])
