"""Networks, losses, and importers of the originals' checkpoints."""

from importlib import import_module
from typing import Any

from common import _compat  # noqa: F401 (old names)

# Loaded on first use, so that importing one task's model loads no other task's.
_MODULES = {
    "VRNN": "vrnn",
    "VRNNConfig": "vrnn",
    "VSRNet": "vsrnet",
    "VSRNetConfig": "vsrnet",
    "SGANet": "sganet",
    "SGANetConfig": "sganet",
    "SPADE": "spade",
    "SPADEConfig": "spade",
    "UNet": "unet",
    "UNetConfig": "unet",
    "GQN": "gqn",
    "GQNConfig": "gqn",
    "JUMP": "jump",
    "JUMPConfig": "jump",
    "MulMON": "mulmon",
    "MulMONConfig": "mulmon",
    "IODINE": "iodine",
    "IODINEConfig": "iodine",
}

__all__ = list(_MODULES)


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)
