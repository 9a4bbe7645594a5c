"""Land cover from imagery: the plain U-Net, and one with a pretrained ResNet as its encoder."""

from models.layers import sum_across_ranks
from models.segment.convert import import_unet, load_unet
from models.segment.encoders import with_pretrained_encoder
from models.segment.resnet import ResNetUNet, ResNetUNetConfig
from models.segment.unet import Segmentation, UNet, UNetConfig

__all__ = [
    "ResNetUNet",
    "ResNetUNetConfig",
    "Segmentation",
    "UNet",
    "UNetConfig",
    "import_unet",
    "load_unet",
    "sum_across_ranks",
    "with_pretrained_encoder",
]
