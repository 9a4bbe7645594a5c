"""Two-view matching: SGA-Net, and relative pose from its output."""

from common.epipolar import epipolar_distance
from common.precision import full_precision
from models.matching.convert import import_sganet, load_sganet
from models.matching.pose import PoseRecovery
from models.matching.sganet import (
    ExtendedConfig,
    InlierLogits,
    SGANet,
    SGANetConfig,
    SGANetOutput,
    SideInputUse,
)

__all__ = [
    "ExtendedConfig",
    "InlierLogits",
    "PoseRecovery",
    "SGANet",
    "SGANetConfig",
    "SGANetOutput",
    "SideInputUse",
    "epipolar_distance",
    "full_precision",
    "import_sganet",
    "load_sganet",
]
