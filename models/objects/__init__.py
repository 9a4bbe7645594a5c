"""Object-centric scene models: MulMON and IODINE."""

from models.layers import checkpoint_activations
from models.objects.base import Refinement, Sigma
from models.objects.convert import import_iodine, import_mulmon, load_slot_model
from models.objects.initialisation import init_slot_weights
from models.objects.iodine import IODINE, IODINEConfig
from models.objects.mulmon import MulMON, MulMONConfig, MulMONOutput

__all__ = [
    "IODINE",
    "IODINEConfig",
    "MulMON",
    "MulMONConfig",
    "MulMONOutput",
    "Refinement",
    "Sigma",
    "checkpoint_activations",
    "import_iodine",
    "import_mulmon",
    "init_slot_weights",
    "load_slot_model",
]
