"""Land cover from imagery: the U-Net."""

from models.segment.convert import import_unet, load_unet
from models.segment.unet import Segmentation, UNet, UNetConfig

__all__ = ["Segmentation", "UNet", "UNetConfig", "import_unet", "load_unet"]
