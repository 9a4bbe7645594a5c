"""Novel view synthesis: GQN and JUMP."""

from models.fast_paths import use_channels_last
from models.layers import checkpoint_activations
from models.views.base import gaussian_nll
from models.views.convert import import_gqn, import_jump, load_view_model
from models.views.gqn import GQN, Encoder, GQNConfig
from models.views.initialisation import init_view_weights
from models.views.jump import JUMP, JUMPConfig

__all__ = [
    "GQN",
    "JUMP",
    "Encoder",
    "GQNConfig",
    "JUMPConfig",
    "checkpoint_activations",
    "gaussian_nll",
    "import_gqn",
    "import_jump",
    "init_view_weights",
    "load_view_model",
    "use_channels_last",
]
