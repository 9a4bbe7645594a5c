"""Small rasters and label maps, in the layouts that we read."""

import numpy as np
from PIL import Image

from data.land.raster import gdal_env

PLACE = {"crs": "EPSG:32633", "transform": (10, 0, 465000, 0, -10, 5080000)}
COLOURS = np.array([(226, 169, 41), (132, 41, 246), (155, 155, 155)], np.uint8)


def classes(seed=0, height=48, width=64):
    """Blocks of the numbers 0, 1 and 2."""
    blocks = np.random.default_rng(seed).integers(3, size=(height // 8 + 1, width // 8 + 1))
    return blocks.repeat(8, 0).repeat(8, 1)[:height, :width].astype(np.uint8)


def looks(numbers, bands=3):
    """An 8-bit image of a map, as (bands, height, width)."""
    levels = (40 + 80 * np.arange(3)[:, None] + 11 * np.arange(bands)) % 256
    return np.moveaxis(levels[numbers], -1, 0).astype(np.uint8)


def write(path, values, colours=None, driver=None, **profile):
    path.parent.mkdir(parents=True, exist_ok=True)
    values = values[None] if values.ndim == 2 else values
    count, height, width = values.shape
    with gdal_env() as rasterio:
        if "transform" in profile:
            profile["transform"] = rasterio.Affine(*profile["transform"])
        with rasterio.open(
            path, "w", driver, width, height, count, dtype=values.dtype, **profile
        ) as file:
            if colours:
                file.write_colormap(1, colours)
            file.write(values)
    return path


def read(path):
    with gdal_env() as rasterio, rasterio.open(path) as file:
        return file.read(), file.dataset_mask() > 0, file.profile


def write_palette(path, numbers, order=(0, 1, 2)):
    """`COLOURS[numbers]`, with the palette in this order."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(np.argsort(order).astype(np.uint8)[numbers], "P")
    image.putpalette(COLOURS[list(order)].ravel().tolist())
    image.save(path)
    return path


def folders(root, count=3, values=(0, 4, 8), **size):
    """`images/` and `masks/`."""
    for i in range(count):
        numbers = classes(i, **size)
        write(root / f"images/{i}.tif", looks(numbers))
        write(root / f"masks/{i}.tif", np.array(values, np.uint8)[numbers])
    return root
