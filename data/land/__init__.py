"""Land-cover maps, imagery and other rasters. Start at `LandData` in dataset.py."""

from common.land import Layer, Raster, Sensor, as_floats
from data.land.crops import jitter_colours
from data.land.dataset import LandData, SceneOptions
from data.land.weighting import class_weights
from data.land.whole import WholeScenes

__all__ = [
    "LandData",
    "Layer",
    "Raster",
    "SceneOptions",
    "Sensor",
    "WholeScenes",
    "as_floats",
    "class_weights",
    "jitter_colours",
]
