"""Segment imagery into land-cover classes with a trained U-Net."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common.errors import UserError
from common.land import LandClass, LandEncoding, hex_to_rgb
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
    in `Options`: `tile`, `margin`, `batch_size` and `bands`.
    """
    settings, model = as_options(Options, options), as_model(model, UNet)
    classes = _predicted_classes(model.config.encoding)
    sources = {"image": image, "dem": dem, "sar": sar}
    with ExitStack() as stack, evaluating(model):
        inputs = LandRasters(stack, model.config, settings, sources)
        labels, valid = inputs.stitch(_segment(model, inputs), _nodata(classes))
    names = {int(value): land.name for value, land in classes.items()}
    return LabelMap(labels[..., 0], valid, names)


@on_chosen_device
def predict(folder: Path, options: Options) -> None:
    """Write a single-band raster of class values, with a colour table if its type can have one."""
    model = as_model(folder, UNet)
    classes = _predicted_classes(model.config.encoding)
    dtype = next(iter(classes)).dtype
    with ExitStack() as stack:
        inputs = LandInputs(stack, model.config, options)
        is_png = inputs.out.suffix.lower() == ".png"
        if is_png and dtype not in (np.uint8, np.uint16):
            raise UserError(
                f"a PNG cannot hold the class values {min(classes)} to {max(classes)}. "
                "Give --out a name that ends in .tif."
            )
        has_table = dtype == np.uint8 or (dtype == np.uint16 and not is_png)
        colours = {int(value): hex_to_rgb(land.colour) for value, land in classes.items()}
        windows = _segment(model, inputs)
        table = colours if has_table else None
        write_raster(inputs.out, inputs.reference, windows, table, _nodata(classes))
    log.info(", ".join(f"{value}: {land.name}" for value, land in classes.items()))
    log.info(f"wrote {inputs.out}")


def _segment(model: UNet, inputs: LandRasters) -> Iterator[OutputWindow]:
    """Yield the class values tile by tile, so that they can be written in bounded memory."""
    device, values = next(model.parameters()).device, _class_values(model.config.encoding)
    for box, logits, valid in inputs.batched_results(lambda x, _: model(x).logits, device):
        yield box, values[logits.argmax(axis=0)][None], valid


def _class_values(encoding: LandEncoding) -> np.ndarray:
    """Return each class's value in the training label maps or, if those had colours, its index."""
    texts = [land.values[0] for land in encoding.classes]
    if any(text.startswith("#") for text in texts):
        return np.arange(len(texts), dtype=np.uint8)
    values = np.array([*map(int, texts)])
    values[encoding.void_classes] = 0  # never written, so they must not widen the type
    dtypes = (np.uint8, np.uint16, np.int16, np.int32, np.int64)
    return next(values.astype(x) for x in dtypes if (values.astype(x) == values).all())


def _predicted_classes(encoding: LandEncoding) -> dict[np.integer, LandClass]:
    """Return the classes that can be predicted, by their values."""
    pairs = enumerate(zip(_class_values(encoding), encoding.classes, strict=True))
    return {value: land for index, (value, land) in pairs if index not in encoding.void_classes}


def _nodata(classes: dict[np.integer, LandClass]) -> int:
    """Return the largest value of the classes' type that no class uses."""
    highest = np.iinfo(next(iter(classes)).dtype).max
    return next(x for x in range(highest, -1, -1) if x not in classes)
