"""The networks, with a package for each task, and the layers that tasks share."""

from importlib import import_module
from typing import Any

from common import _compat  # noqa: F401 (old names)

# Loaded on first use, so that importing one task's model loads no other task's.
_MODULES = {
    "VRNN": ".vae",
    "VRNNConfig": ".vae",
    "VSRNet": ".superres",
    "VSRNetConfig": ".superres",
    "RecurrentVSR": ".superres",
    "RecurrentVSRConfig": ".superres",
    "SGANet": ".matching",
    "SGANetConfig": ".matching",
    "SPADE": ".gan",
    "SPADEConfig": ".gan",
    "UNet": ".segment",
    "UNetConfig": ".segment",
    "ResNetUNet": ".segment",
    "ResNetUNetConfig": ".segment",
    "GQN": ".views",
    "GQNConfig": ".views",
    "JUMP": ".views",
    "JUMPConfig": ".views",
    "MulMON": ".objects",
    "MulMONConfig": ".objects",
    "IODINE": ".objects",
    "IODINEConfig": ".objects",
}

__all__ = list(_MODULES)


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)
