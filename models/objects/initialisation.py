"""First weights with which a small MulMON or IODINE finds objects within minutes."""

import torch
from torch import Tensor, nn

from models.objects.iodine import IODINE
from models.objects.mulmon import MulMON


@torch.no_grad()
def init_slot_weights(model: MulMON | IODINE) -> None:
    """He's rule, a decoder that starts with edges all over the picture, and quiet outputs."""
    decoder, refiner = model.decoder, model.refiner
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            if layer not in (decoder.layers[-1], refiner.update):
                _draw(layer.weight, (2 / layer.weight[0].numel()) ** 0.5)
            if layer.bias is not None:
                layer.bias.zero_()
    if isinstance(model, MulMON):
        for network in (model.view_encoder, model.projector, refiner.mlp):
            [*network.parameters()][-2].mul_(0.5**0.5)  # no ReLU follows the last layer

    _draw(decoder.from_latent.weight, 0.25 / model.config.kernel)
    weight, bias = decoder.from_coordinates.parameters()
    _draw(weight, 1 / model.config.kernel)
    bias.uniform_(-1, 1)
    weight, bias = decoder.layers[-1].parameters()
    weight[:3] *= 0.3
    bias[:3] = 0.3 if isinstance(model, MulMON) else -1  # before IODINE's sigmoid

    mean, log_variance = model.start.chunk(2, dim=1)
    mean.zero_()
    log_variance.fill_(-2)


def _draw(weight: Tensor, std: float) -> None:
    """The same values for a seed, however the weight is laid out."""
    weight.copy_(torch.empty(weight.shape).normal_(std=std))
