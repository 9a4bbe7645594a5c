"""LPIPS v0.1 with VGG (Zhang et al., CVPR 2018): a perceptual distance, for any task's images.

The linear heads are the authors' own. See lpips_heads.license.
"""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.nn import functional as F

from common.errors import UserError, reason
from common.files import raise_if_fatal
from common.safe_load import read_json

VGG16 = "timm/vgg16.tv_in1k"
"""The Hub's copy of torchvision's VGG-16, for which the heads were fitted."""

_STAGES = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))  # VGG-16's `features.N`
_WIDTHS = (64, 128, 256, 512, 512)
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's
_LEAST_SIDE = 16  # which VGG's four poolings leave a pixel of


class LPIPS(nn.Module):
    """The distance between images: 0 for equal ones, and higher the more they differ to the eye.

    `weights` is VGG-16's name on the Hugging Face Hub, or a folder with its `model.safetensors`.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, weights: str = VGG16) -> None:
        super().__init__()
        file, channels = _weights_file(weights), 3
        self.stages = nn.ModuleList()
        try:
            with safe_open(file, "pt") as stored:
                for numbers, width in zip(_STAGES, _WIDTHS, strict=True):
                    layers: list[nn.Module] = [nn.MaxPool2d(2)] if self.stages else []
                    for number in numbers:
                        conv = nn.Conv2d(channels, width, 3, padding=1, device="meta")
                        state = {
                            x: stored.get_tensor(f"features.{number}.{x}")
                            for x in conv.state_dict()
                        }
                        conv.load_state_dict({x: y.float() for x, y in state.items()}, assign=True)
                        layers, channels = [*layers, conv, nn.ReLU(inplace=True)], width
                    self.stages.append(nn.Sequential(*layers))
        except (OSError, RuntimeError, SafetensorError) as error:
            raise_if_fatal(error)
            raise UserError(f"{file} does not hold VGG-16's weights: {reason(error)}.") from error
        heads = read_json(Path(__file__).with_name("lpips_heads.json")).values()
        self.heads = nn.ParameterList(torch.tensor(head)[:, None, None] for head in heads)
        self.register_buffer("mean", torch.tensor(_MEAN)[:, None, None])
        self.register_buffer("std", torch.tensor(_STD)[:, None, None])
        self.requires_grad_(False)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        """Compare RGB or grey images (N, C, H, W) in 0..1. `second` may be a batch of one."""
        if min(first.shape[-2:]) < _LEAST_SIDE:
            raise UserError(f"--lpips needs images of at least {_LEAST_SIDE} pixels a side.")
        distances = []
        with torch.autocast(first.device.type, enabled=False):
            maps = [(x.float() - self.mean) / self.std for x in (first, second)]
            maps = [x.contiguous(memory_format=torch.channels_last) for x in maps]
            for stage, head in zip(self.stages, self.heads, strict=True):
                maps = [*map(stage, maps)]
                difference = torch.sub(*(F.normalize(x, dim=1, eps=1e-10) for x in maps))
                distances.append((head * difference.square()).sum(dim=1).mean(dim=(1, 2)))
        return torch.stack(distances).sum(dim=0)  # (N,)


def _weights_file(weights: str) -> Path:
    path = Path(weights).expanduser()
    if path.exists():
        return path if path.is_file() else path / "model.safetensors"
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(weights, "model.safetensors"))
    except Exception as error:  # the network and the Hub raise many types of error
        raise UserError(
            f"LPIPS needs VGG-16, but {weights} is no folder here, and cannot be downloaded from "
            f"the Hugging Face Hub: {reason(error)}. Without a network, copy {VGG16} to a folder "
            "and name that with --lpips-weights."
        ) from error
