"""Video super-resolution: VSRNet, its optical flow, and resampling."""

from models.superres.convert import check_flow_unit, import_flownet, import_vsrnet, load_vsrnet
from models.superres.flow import dis_flow
from models.superres.resampling import (
    SCALE,
    Downsampling,
    crop_border,
    downsample,
    luma,
    upscale,
    warp,
)
from models.superres.vsrnet import Flow, Head, VSRNet, VSRNetConfig

__all__ = [
    "SCALE",
    "Downsampling",
    "Flow",
    "Head",
    "VSRNet",
    "VSRNetConfig",
    "check_flow_unit",
    "crop_border",
    "dis_flow",
    "downsample",
    "import_flownet",
    "import_vsrnet",
    "load_vsrnet",
    "luma",
    "upscale",
    "warp",
]
