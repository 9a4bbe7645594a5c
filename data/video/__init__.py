"""Video: small clips for prediction (dataset.py) and windows for super-resolution (windows.py)."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from data.images import write_frames as write_frames
    from data.video.dataset import ClipData as ClipData
    from data.video.options import AugmentationOptions as AugmentationOptions
    from data.video.options import LowResOptions as LowResOptions
    from data.video.sources import Window as Window
    from data.video.sources import WindowSpec as WindowSpec
    from data.video.synthetic import MovingDigits as MovingDigits
    from data.video.windows import WindowData as WindowData

# Loaded on first use, so that neither of the two tasks imports the other's modules.
_MODULES = {
    "write_frames": "..images",
    "ClipData": ".dataset",
    "AugmentationOptions": ".options",
    "LowResOptions": ".options",
    "Window": ".sources",
    "WindowSpec": ".sources",
    "MovingDigits": ".synthetic",
    "WindowData": ".windows",
}

__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)
