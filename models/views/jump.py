"""JUMP (Kumar et al., 2018). The latent belongs to the scene, so one draw's views agree."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from common.errors import UserError
from common.sampling import NoiseSource
from common.viewpoints import ViewpointEncoding, Views
from models.fast_paths import batched_weight_gradient
from models.grid_layers import Conv, Upsample, gaussian_head, lstm_step, up_down_matrix
from models.layers import Checkpointable, Gaussian
from models.views.base import Rendering, ViewModel, ViewModelConfig
from models.views.encoders import Pyramid

_PATCH = 4  # pixels to a side of one position of the canvas


@dataclass(frozen=True, kw_only=True)
class JUMPConfig(ViewModelConfig):
    """The defaults are the original's."""

    viewpoint: ViewpointEncoding = "raw"
    layers: int = 6
    stride: int = 8
    encoder_widths: tuple[int, ...] = (8, 16, 32, 32)
    encoder_strides: tuple[int, ...] = (2, 2)
    encoder_kernel: int = 3
    scene_width: int = 128
    read_width: int = 128

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stride % (factor := math.lcm(_PATCH, math.prod(self.encoder_strides))):
            raise UserError(
                f"--stride is {self.stride}, but JUMP needs a multiple of {factor}: of {_PATCH}, "
                "and of the product of --encoder-strides."
            )
        if self.layers < 2 or self.encoder_kernel % 2 == 0:
            raise UserError("JUMP takes 2 --layers or more, and an odd --encoder-kernel.")


class LatentCore(nn.Module):
    """A convolutional LSTM that proposes each layer's latent, from encodings of views."""

    def __init__(self, config: JUMPConfig, inputs: int) -> None:
        super().__init__()
        width, kernel = config.inference_width, config.kernel
        stride = config.stride // math.prod(config.encoder_strides)
        joined = width + config.scene_width + config.latent
        self.read_scene = Conv(inputs, config.scene_width, stride=stride)
        self.from_scene = Conv(config.scene_width, 4 * width, kernel, joined=joined)
        self.from_state = Conv(width + config.latent, 4 * width, kernel, bias=False, joined=joined)
        self.head = Conv(width, 2 * config.latent, kernel)

    def forward(
        self, scene: Tensor, draws: tuple[Tensor, ...], latents: list[Tensor] | None = None
    ) -> tuple[list[Gaussian], list[Tensor]]:
        """Each layer's distribution and its draw; or it follows another core's `latents`."""
        fixed = self.from_scene(self.read_scene(scene))  # the same in every layer
        hidden, cell = lstm_step(fixed, None)
        proposals: list[Gaussian] = []
        drawn: list[Tensor] = []
        with batched_weight_gradient(len(draws) - 1, self.from_state):
            for layer, draw in enumerate(draws):
                if layer:
                    state = torch.cat([hidden, drawn[-1]], dim=-1)
                    hidden, cell = lstm_step(fixed + self.from_state(state), cell)
                proposals.append(gaussian_head(self.head, hidden))
                drawn.append(latents[layer] if latents else proposals[-1].draw(draw))
        return proposals, drawn


class Renderer(Checkpointable):
    """A convolutional LSTM that paints a canvas for each target, and reads it back."""

    def __init__(self, config: JUMPConfig) -> None:
        super().__init__()
        self.grid, width, stride = config.grid, config.width, config.stride // _PATCH
        joined = width + config.latent + config.viewpoint_size + config.read_width

        def term(inputs: int, bias: bool = False) -> Conv:
            return Conv(inputs, 4 * width, config.kernel, bias=bias, joined=joined)

        self.from_hidden, self.from_latent = term(width), term(config.latent)
        self.from_viewpoint = term(config.viewpoint_size, bias=True)
        self.from_canvas = term(config.read_width)
        self.paint = Upsample(width, config.canvas_width, stride)
        self.read = Conv(config.canvas_width, config.read_width, stride=stride)

    def forward(self, latents: list[Tensor], viewpoints: Tensor) -> Tensor:
        """The canvases of (scenes, targets, entries) `viewpoints`, with a row a target."""
        targets = viewpoints.shape[1]
        fixed = self.from_viewpoint.tiled(viewpoints.flatten(0, 1), self.grid)
        fixed = fixed.unflatten(0, (-1, targets))

        def given(latent: Tensor) -> Tensor:  # a latent's term is the same for all targets
            return (fixed + self.from_latent(latent)[:, None]).flatten(0, 1)

        # The canvas is linear in the sum of the hidden states, and holds the bias once for each
        # layer. So it is read without being formed, and is formed once, at the end.
        assert self.paint.bias is not None and self.read.bias is not None
        matrix = up_down_matrix(self.paint, self.read)
        coat, bias = self.read.weight.sum(dim=(2, 3)) @ self.paint.bias, self.read.bias
        blank = self.from_canvas.tiled(self.read.bias[None], self.grid)

        def step(
            layer: int, latent: Tensor, total: Tensor, hidden: Tensor, cell: Tensor
        ) -> tuple[Tensor, Tensor]:
            canvas = total @ matrix + (layer * coat + bias)
            return lstm_step(
                given(latent) + self.from_hidden(hidden) + self.from_canvas(canvas), cell
            )

        hidden, cell = lstm_step(given(latents[0]) + blank, None)
        total = hidden
        with batched_weight_gradient(len(latents) - 1, self.from_hidden, self.from_canvas):
            for layer, latent in enumerate(latents[1:], 1):
                hidden, cell = self.part(step, layer, latent, total, hidden, cell)
                total = total + hidden
        return self.paint(total) + (len(latents) - 1) * self.paint.bias


class JUMP(ViewModel):
    """A prior from the context, a posterior that also sees the targets, and a renderer."""

    config_class = JUMPConfig
    config: JUMPConfig

    def __init__(self, config: JUMPConfig) -> None:
        super().__init__()
        self.config = config
        layers = (config.encoder_widths, config.encoder_strides, config.encoder_kernel)
        self.encoder = Pyramid(config.context_channels, config.viewpoint_size, *layers)
        self.target_encoder = None
        if config.channels != config.context_channels:
            self.target_encoder = Pyramid(config.channels, config.viewpoint_size, *layers)
        self.prior = LatentCore(config, config.encoder_widths[-1])
        self.posterior = LatentCore(config, 2 * config.encoder_widths[-1])
        self.renderer = Renderer(config)
        self.to_image = Upsample(config.canvas_width, config.channels, _PATCH)

    def represent(self, context: Views) -> Tensor:
        return self._encode(self.encoder, context).sum(dim=1)

    def _render(
        self, scene: Tensor, cameras: Tensor, noise: NoiseSource, targets: Views | None
    ) -> Rendering:
        # No latent depends on the renderer, so each of the three LSTMs runs through on its own.
        draws, posteriors, latents = self._draws(noise, len(scene)), [], None
        if targets is not None:
            shown = self._encode(self.target_encoder or self.encoder, targets).sum(dim=1)
            posteriors, latents = self.posterior(torch.cat([scene, shown], dim=-1), draws)
        priors, latents = self.prior(scene, draws, latents)
        images = self.to_image(self.renderer(latents, self.viewpoints(cameras))).float()
        return Rendering(images.movedim(-1, 1).unflatten(0, cameras.shape[:2]), priors, posteriors)
