"""Video prediction: the hierarchical VRNN."""

from models.fast_paths import use_channels_last
from models.layers import checkpoint_activations
from models.vae.convert import import_vrnn, load_vrnn
from models.vae.vrnn import VRNN, PixelLoss, VRNNConfig

__all__ = [
    "VRNN",
    "PixelLoss",
    "VRNNConfig",
    "checkpoint_activations",
    "import_vrnn",
    "load_vrnn",
    "use_channels_last",
]
