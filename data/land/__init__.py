"""Land-cover maps, imagery and other rasters. Start at `LandData` in dataset.py."""

from common.land import Layer, Raster, Sensor, as_floats
from data.land.dataset import LandData, SceneOptions

__all__ = ["LandData", "Layer", "Raster", "SceneOptions", "Sensor", "as_floats"]
