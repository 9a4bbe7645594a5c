"""An initialisation with which a small MulMON or IODINE finds objects within minutes."""

import torch
from torch import Tensor, nn

from models.objects.iodine import IODINE
from models.objects.mulmon import MulMON


@torch.no_grad()
def init_slot_weights(model: MulMON | IODINE) -> None:
    """Reinitialise `model` in place: He initialisation, with changes to the decoder and to λ."""
    decoder, refiner = model.decoder, model.refiner
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            if layer not in (decoder.layers[-1], refiner.update):
                _normal(layer.weight, (2 / layer.weight[0].numel()) ** 0.5)
            if layer.bias is not None:
                layer.bias.zero_()
    if isinstance(model, MulMON):
        for network in (model.view_encoder, model.projector, refiner.mlp):
            last_weight = [*network.parameters()][-2]
            last_weight.mul_(0.5**0.5)  # no ReLU follows the last layer, so undo He's gain

    # The decoder's first layer starts with edges spread all over the image.
    _normal(decoder.from_latent.weight, 0.25 / model.config.kernel)
    weight, bias = decoder.from_coordinates.parameters()
    _normal(weight, 1 / model.config.kernel)
    bias.uniform_(-1, 1)

    # The output layer starts with small colour weights and a dark grey bias.
    weight, bias = decoder.layers[-1].parameters()
    weight[:3] *= 0.3
    bias[:3] = 0.3 if isinstance(model, MulMON) else -1  # before IODINE's sigmoid

    mean, log_variance = model.start.chunk(2, dim=1)
    mean.zero_()
    log_variance.fill_(-2)


def _normal(weight: Tensor, std: float) -> None:
    """Fill `weight` with normal samples, which for a given seed do not depend on its layout."""
    weight.copy_(torch.empty(weight.shape).normal_(std=std))
