"""Video prediction: the hierarchical VRNN."""

from models.layers import checkpoint_activations
from models.vae.convert import import_vrnn, load_vrnn
from models.vae.vrnn import VRNN, PixelLoss, VRNNConfig

__all__ = ["VRNN", "PixelLoss", "VRNNConfig", "checkpoint_activations", "import_vrnn", "load_vrnn"]
