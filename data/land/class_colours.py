"""The typical colour of each land-cover class, which is a baseline for generated imagery."""

from dataclasses import replace

import numpy as np

from common.errors import UserError
from common.files import suppress_bad_input
from common.land import LandEncoding
from data.land.crops import Crops
from data.land.raster import spread_indices

_CROPS = 1000  # that are read, at most
_PIXELS = 256  # that are taken from each


def with_class_colours(crops: Crops, layer: str) -> LandEncoding:
    """Return the crops' encoding, with each class's median in `layer`, which minimises L1."""
    encoding, (height, width) = crops.encoding, crops.crop
    regions = [crops.places[i] for i in spread_indices(len(crops.places), _CROPS)]
    areas = np.array([region.box.height * region.box.width for region in regions])
    values, labels = [], []
    for region, count in zip(regions, np.ceil(_CROPS * areas / areas.sum()), strict=True):
        box = region.box
        rows, columns = box.height // height, box.width // width
        for cell in spread_indices(rows * columns, int(count)):
            top, left = box.top + cell // columns * height, box.left + cell % columns * width
            with suppress_bad_input(UserError):  # training names a damaged file when it meets it
                crop = {name: x.numpy() for name, x in crops.read(region, top, left).items()}
                chosen = spread_indices(int(crop["valid"].sum()), _PIXELS)
                values.append(crop[layer][:, crop["valid"]][:, chosen])  # (channels, pixels)
                labels.append(crop["labels"][crop["valid"]][chosen])
    if not values:
        return encoding
    scaling, pixels, classes = encoding.by_layer[layer], np.hstack(values), np.hstack(labels)
    medians = tuple(
        tuple(np.median(pixels[:, classes == i], axis=1).tolist()) if i in classes else scaling.mean
        for i in range(len(encoding.classes))
    )
    scalings = (replace(x, by_class=medians) if x is scaling else x for x in encoding.scalings)
    return replace(encoding, scalings=tuple(scalings))
