"""An initialisation with which a small GQN or JUMP learns a scene's layout within minutes.

From PyTorch's default initialisation, both learn a scene's colours and then stall for a long time.
"""

import torch
from torch import Tensor, nn

from models.grid_layers import Conv
from models.views.encoders import PyramidEncoder, TowerEncoder
from models.views.gqn import GQN, GeneratorCore, InferenceCore
from models.views.jump import JUMP


@torch.no_grad()
def init_view_weights(model: GQN | JUMP, grey: float, context_grey: float, cameras: Tensor) -> None:
    """Reinitialise `model` in place, using statistics of the data.

    `grey` and `context_grey` are the mean pixel values of the target and context images, and
    `cameras` is an (N, entries) sample of the dataset's cameras.
    """
    viewpoint = model.viewpoints(cameras).mean(dim=0)
    _init_encoder(model.encoder, context_grey, viewpoint)
    _bias(model.to_image).fill_(grey)
    if isinstance(model, GQN):
        _init_gqn(model)
        return
    if model.target_encoder:
        _init_encoder(model.target_encoder, grey, viewpoint)
    _init_jump(model)


def _init_encoder(encoder: PyramidEncoder | TowerEncoder, grey: float, viewpoint: Tensor) -> None:
    """He initialisation, with a first-layer bias that cancels the mean input."""
    for layer in encoder.modules():
        if isinstance(layer, Conv):
            _normal([layer], 2**0.5)
            if layer.bias is not None:
                layer.bias.zero_()
    first = encoder.from_image
    if isinstance(encoder, PyramidEncoder):
        _normal([first, encoder.from_viewpoint], 2**0.5)
        _bias(first).sub_(encoder.from_viewpoint.channels_last_weight().sum(dim=(2, 3)) @ viewpoint)
        first.weight.mul_(4)
    _bias(first).sub_(grey * first.channels_last_weight().sum(dim=(1, 2, 3)))


def _init_gqn(model: GQN) -> None:
    """Start with a strong viewpoint input, a weak scene input, a small canvas and a KL of 0."""
    for core in [*model.inference, *model.generator]:
        assert isinstance(core, InferenceCore | GeneratorCore)
        state = [core.from_state] if hasattr(core, "from_state") else []
        if isinstance(core, GeneratorCore):
            _normal([core.from_viewpoint])
            _normal([core.from_own, *state], fan_in=model.config.latent + model.config.width)
            core.paint.weight.mul_(0.3)
        else:
            _normal([core.from_own, core.from_viewpoint])
            _normal(state)
        _normal([core.from_scene], 0.1)
        core.spread_viewpoint.weight.normal_()
    for parameter in [*model.prior.parameters(), *model.posterior.parameters()]:
        parameter.zero_()


def _init_jump(model: JUMP) -> None:
    """Start with latents that are a nearly noiseless code of the context, and a KL of 0."""
    prior, renderer = model.prior, model.renderer
    _uniform([prior.from_scene])
    _uniform([prior.from_state])
    _uniform([renderer.from_hidden, renderer.from_canvas])
    _normal([renderer.from_latent], 0.35, fan_in=1)
    _normal([renderer.from_viewpoint], 0.5, fan_in=1)
    _bias(renderer.paint).zero_()

    means, log_variances = prior.head.weight.chunk(2)
    means.mul_(4)
    log_variances.zero_()
    _bias(prior.head).zero_()[model.config.latent :] = -5

    # The posterior starts as a copy of the prior that ignores the targets.
    weights = prior.state_dict()
    scene = weights["read_scene.weight"]
    weights["read_scene.weight"] = torch.cat([scene, torch.zeros_like(scene)], dim=1)
    model.posterior.load_state_dict(weights)


def _normal(group: list[Conv], gain: float = 1.0, fan_in: int = 0) -> None:
    """Sample normal weights for layers whose outputs are summed, scaled by their joint fan-in."""
    for layer in group:
        std = gain * _scale(layer, fan_in or sum(x.in_channels for x in group))
        layer.weight.copy_(torch.empty(layer.weight.shape).normal_(std=std))


def _uniform(group: list[Conv]) -> None:
    """Sample uniform weights for layers whose outputs are summed, scaled by their joint fan-in."""
    for layer in group:
        bound = _scale(layer, sum(x.in_channels for x in group))
        layer.weight.copy_(torch.empty(layer.weight.shape).uniform_(-bound, bound))


def _scale(layer: Conv, channels: int) -> float:
    """1 / sqrt(fan-in), for `channels` input channels and the kernel size of `layer`."""
    return float(channels * layer.weight[0, 0].numel()) ** -0.5


def _bias(layer: nn.Conv2d | nn.ConvTranspose2d) -> Tensor:
    assert layer.bias is not None
    return layer.bias
