"""Land cover from imagery: the U-Net."""

from models.segment.convert import import_unet, load_unet
from models.segment.unet import UNet, UNetConfig

__all__ = ["UNet", "UNetConfig", "import_unet", "load_unet"]
