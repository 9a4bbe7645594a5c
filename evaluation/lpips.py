"""LPIPS v0.1 with VGG (Zhang et al., CVPR 2018): a perceptual distance, for any task's images.

The linear heads are the authors' own. See lpips_heads.license.
"""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.errors import UserError
from common.safe_load import read_json
from models.vgg import VGG16, VGGFeatures

_LEAST_SIDE = 16  # which VGG's four poolings leave a pixel of


class LPIPS(nn.Module):
    """The distance between images: 0 for equal ones, and higher the more they differ to the eye.

    `weights` is VGG-16's name on the Hugging Face Hub, or a folder with its `model.safetensors`.
    """

    def __init__(self, weights: str = VGG16) -> None:
        super().__init__()
        self.vgg = VGGFeatures(weights)
        heads = read_json(Path(__file__).with_name("lpips_heads.json")).values()
        self.heads = nn.ParameterList(torch.tensor(head)[:, None, None] for head in heads)
        self.requires_grad_(False)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        """Compare RGB or grey images (N, C, H, W) in 0..1. Either may be a batch of one."""
        return self.distance(self.embed(first), self.embed(second))

    def embed(self, images: Tensor) -> list[Tensor]:
        """Compute the feature maps that `distance` takes, for images that are compared often."""
        if min(images.shape[-2:]) < _LEAST_SIDE:
            raise UserError(f"--lpips needs images of at least {_LEAST_SIDE} pixels a side.")
        with torch.autocast(images.device.type, enabled=False):
            stages = self.vgg.features(images.float(), layer=-1)
            return [F.normalize(x, dim=1, eps=1e-10) for x in stages]

    def distance(self, first: list[Tensor], second: list[Tensor]) -> Tensor:
        """Return the (N,) distances between two results of `embed`."""
        stages = zip(self.heads, first, second, strict=True)
        terms = [(head * (a - b).square()).sum(dim=1).mean(dim=(1, 2)) for head, a, b in stages]
        return torch.stack(terms).sum(dim=0)
