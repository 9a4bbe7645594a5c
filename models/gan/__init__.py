"""Imagery from land cover: the SPADE generator and its discriminator."""

from models.fast_paths import use_channels_last
from models.gan.convert import import_spade, load_discriminator, load_spade
from models.gan.discriminator import Discriminator, DiscriminatorOutput
from models.gan.spade import SPADE, SPADEConfig
from models.layers import update_ema
from models.vgg import VGG16, VGGFeatures

__all__ = [
    "SPADE",
    "VGG16",
    "Discriminator",
    "DiscriminatorOutput",
    "SPADEConfig",
    "VGGFeatures",
    "import_spade",
    "load_discriminator",
    "load_spade",
    "update_ema",
    "use_channels_last",
]
