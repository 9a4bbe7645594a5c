"""Scenes with posed views. Start at `SceneData` in dataset.py, and then sampling.py."""

from common.viewpoints import POSE_ENTRIES, ViewpointEncoding, Views
from data.scenes.base import ReadConfig
from data.scenes.dataset import BuiltInOptions, SceneData
from data.scenes.sampling import (
    ViewFormat,
    context_range,
    held_out_objects,
    held_out_views,
    training_images,
    training_views,
)

__all__ = [
    "POSE_ENTRIES",
    "BuiltInOptions",
    "ReadConfig",
    "SceneData",
    "ViewFormat",
    "ViewpointEncoding",
    "Views",
    "context_range",
    "held_out_objects",
    "held_out_views",
    "training_images",
    "training_views",
]
