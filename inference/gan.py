"""Generate imagery from a label map and rasters with a trained SPADE generator."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.flags import NonNegativeInt
from common.panels import to_pixels
from common.sampling import keyed_rng
from data.land.drawing import layer_to_rgb
from data.land.raster import BandTags, Box, covering_boxes
from data.land.writer import OutputWindow, write_raster
from inference import Input, as_model, as_options, evaluating, on_chosen_device
from inference.land_files import write_each
from inference.land_inputs import LandInputs, LandRasters, RasterOptions
from models.gan.spade import SPADE

_BLOCK = 64  # side, in pixels, of a block of noise that has its own seed


@dataclass(kw_only=True)
class Options(RasterOptions):
    """Generate an image from a label map, rasters or both, with a SPADE generator.

    The label map may be painted in the colours of the classes.
    """

    seed: NonNegativeInt = 0
    """Random seed of the texture noise. It has no effect on a model trained without noise."""


class GeneratedImage(NamedTuple):
    """A generated raster, on the pixel grid of the inputs."""

    image: np.ndarray
    """The values, (height, width, bands), in the units and data type of the training images."""
    valid: np.ndarray
    """The (height, width) mask of pixels that every input has. The others are NaN, or else 0."""


def generate_image(
    model: SPADE | str | Path,
    labels: Input | None = None,
    *,
    dem: Input | None = None,
    image: Input | None = None,
    sar: Input | None = None,
    **options: Any,
) -> GeneratedImage:
    """Generate imagery with a SPADE generator, or the folder or Hub name of one.

    Give the layers that the model takes, each as a path or as an array (height, width), (height,
    width, bands) or (bands, height, width). `labels` holds the classes' values or colours, and a
    raster is in its stored units; 8-bit imagery may also be floats in 0..1. NaN, or the mask of a
    masked array, marks no-data. The options are described in `Options`: `tile`, `margin`,
    `batch_size`, `bands`, `palette` and `seed`.
    """
    settings, model = as_options(Options, options), as_model(model, SPADE)
    scaling = model.config.encoding.by_layer[model.config.output]
    sources = {"labels": labels, "dem": dem, "image": image, "sar": sar}
    with ExitStack() as stack, evaluating(model):
        inputs = LandRasters(stack, model.config, settings, sources)
        results = _generate(model, inputs, settings.seed)
        windows = ((box, scaling.decode(x), valid) for box, x, valid in results)
        is_float = np.dtype(scaling.dtype).kind == "f"
        return GeneratedImage(*inputs.stitch(windows, nodata=np.nan if is_float else 0))


@on_chosen_device
def predict(folder: Path, options: Options) -> None:
    """Write a GeoTIFF in the units of the training images, or a PNG coloured like the panels."""
    model = as_model(folder, SPADE)
    encoding, layer = model.config.encoding, model.config.output

    def to_rgb(scaled: np.ndarray) -> np.ndarray:
        pixels = to_pixels(layer_to_rgb(layer, torch.from_numpy(scaled)[None], encoding))
        return np.moveaxis(pixels[0], -1, 0)

    def write(inputs: LandInputs) -> None:
        scaling = encoding.by_layer[layer]
        is_png = inputs.out.suffix.lower() == ".png"
        convert = to_rgb if is_png else scaling.decode
        results = _generate(model, inputs, options.seed)
        windows = ((box, convert(x), valid) for box, x, valid in results)
        is_float = not is_png and np.dtype(scaling.dtype).kind == "f"
        tags = BandTags(scaling.names, scaling.scales, scaling.offsets)
        nodata = np.nan if is_float else None
        write_raster(inputs.out, inputs.reference, windows, nodata=nodata, tags=tags)

    write_each(model.config, options, write)


def _generate(model: SPADE, inputs: LandRasters, seed: int) -> Iterator[OutputWindow]:
    """Yield the scaled output tile by tile, so that it can be written in bounded memory."""

    def network(layers: dict[str, Tensor], boxes: list[Box]) -> Tensor:
        def noise(shape: tuple[int, ...]) -> Tensor:
            return torch.cat([_noise_at(seed, *box[:2], (1, *shape[1:])) for box in boxes])

        return model(layers, noise)

    return inputs.batched_results(network, next(model.parameters()).device)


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
