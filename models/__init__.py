"""Networks, losses, and importers of the originals' checkpoints."""

from importlib import import_module
from typing import Any

from common import _compat  # noqa: F401 (old names)

# Loaded on first use, so that importing one task's model loads no other task's.
_MODULES = {
    "VRNN": "vae.vrnn",
    "VRNNConfig": "vae.vrnn",
    "VSRNet": "superres.vsrnet",
    "VSRNetConfig": "superres.vsrnet",
    "SGANet": "matching.sganet",
    "SGANetConfig": "matching.sganet",
    "SPADE": "gan.spade",
    "SPADEConfig": "gan.spade",
    "UNet": "segment.unet",
    "UNetConfig": "segment.unet",
    "GQN": "views.gqn",
    "GQNConfig": "views.gqn",
    "JUMP": "views.jump",
    "JUMPConfig": "views.jump",
    "MulMON": "objects.mulmon",
    "MulMONConfig": "objects.mulmon",
    "IODINE": "objects.iodine",
    "IODINEConfig": "objects.iodine",
}

__all__ = list(_MODULES)


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)
