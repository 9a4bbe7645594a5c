"""JUMP (Kumar et al., 2018) renders mutually consistent views of a scene from new cameras.

Unlike in GQN, the latents belong to the scene, so all views rendered from one sample agree. The
paper is "Consistent Generative Query Networks". Shapes use the letters of models/views/base.py.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from common.errors import UserError
from common.private_apis import has_hooks
from common.sampling import NoiseSource
from common.viewpoints import ViewpointEncoding, Views
from models.fast_paths import batched_weight_gradient, weights_copied_once
from models.grid_layers import Conv, Upsample, gaussian_head, lstm_step, up_down_matrix
from models.layers import Checkpointable, Gaussian, check_inputs, view_inputs
from models.views.base import Rendering, ViewModel, ViewModelConfig, mix_palette
from models.views.encoders import PyramidEncoder

_CANVAS_STRIDE = 4  # downsampling factor from the image to the canvas


@dataclass(frozen=True, kw_only=True)
class JUMPConfig(ViewModelConfig):
    """JUMP's architecture. The defaults are the original's."""

    viewpoint: ViewpointEncoding = "raw"
    layers: int = 6
    stride: int = 8
    encoder_widths: tuple[int, ...] = (8, 16, 32, 32)
    encoder_strides: tuple[int, ...] = (2, 2)
    encoder_kernel: int = 3
    """Kernel size of the encoder's layers that have no stride."""
    scene_width: int = 128
    """Channels to which the prior and the posterior project the scene representation."""
    read_width: int = 128
    """Channels to which the renderer projects the canvas when it reads it back."""

    def __post_init__(self) -> None:
        super().__post_init__()
        factor = math.lcm(_CANVAS_STRIDE, math.prod(self.encoder_strides))
        if self.stride % factor:
            raise UserError(
                f"--stride is {self.stride}, but JUMP needs a multiple of {factor}, so that "
                f"both {_CANVAS_STRIDE} and the product of --encoder-strides divide it."
            )
        if self.layers < 2 or self.encoder_kernel % 2 == 0:
            raise UserError("JUMP needs --layers of at least 2, and an odd --encoder-kernel.")


class LatentCore(nn.Module):
    """The prior or the posterior: a convolutional LSTM that gives each layer's latent in turn."""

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
        """Return each layer's distribution and latent, all of shape (B, h, w, Z).

        The latents are sampled with the standard normal noise `draws`. If `latents` is given, the
        LSTM is conditioned on those instead, as the prior is on the posterior's samples.
        """
        # The scene's gate term is the same in every layer.
        fixed = self.from_scene(self.read_scene(scene))  # (B, h, w, 4*inference_width)
        hidden, cell = lstm_step(fixed, None)  # (B, h, w, inference_width) each
        distributions: list[Gaussian] = []
        samples: list[Tensor] = []
        with (
            batched_weight_gradient(len(draws) - 1, self.from_state),
            weights_copied_once(self.head),
        ):
            for layer, eps in enumerate(draws):
                if layer:  # autoregressive: each latent depends on the previous one
                    state = torch.cat([hidden, samples[-1]], dim=-1)
                    hidden, cell = lstm_step(fixed + self.from_state(state), cell)
                distributions.append(gaussian_head(self.head, hidden))
                samples.append(latents[layer] if latents else distributions[-1].draw(eps))
        return distributions, samples


class Renderer(Checkpointable):
    """A convolutional LSTM that adds to each target's canvas, and reads it back at every layer."""

    def __init__(self, config: JUMPConfig) -> None:
        super().__init__()
        self.grid, width, stride = config.grid, config.width, config.stride // _CANVAS_STRIDE
        joined = width + config.latent + config.viewpoint_size + config.read_width

        def term(inputs: int, bias: bool = False) -> Conv:
            return Conv(inputs, 4 * width, config.kernel, bias=bias, joined=joined)

        self.from_hidden, self.from_latent = term(width), term(config.latent)
        self.from_viewpoint = term(config.viewpoint_size, bias=True)
        self.from_canvas = term(config.read_width)
        self.paint = Upsample(width, config.canvas_width, stride)
        self.read = Conv(config.canvas_width, config.read_width, stride=stride)

    def forward(self, latents: list[Tensor], viewpoints: Tensor) -> Tensor:
        """Render L latents at (B, Q, P) `viewpoints`, as (B*Q, H/4, W/4, canvas_width) canvases."""
        targets = viewpoints.shape[1]
        fixed = self.from_viewpoint.tiled(viewpoints.flatten(0, 1), self.grid)
        fixed = fixed.unflatten(0, (-1, targets))  # (B, Q, h, w, 4*width), or 1x1 if kernel is 1

        def input_gates(latent: Tensor) -> Tensor:
            """The gate terms of the viewpoints and of a latent, which all targets share."""
            return (fixed + self.from_latent(latent)[:, None]).flatten(0, 1)  # (B*Q, h, w, 4*width)

        if has_hooks(self.paint, self.read, self.from_canvas):
            return self._paint_plainly([input_gates(latent) for latent in latents])

        # After t layers the canvas is `paint` of the summed hidden states, with its bias t times.
        # So `read(canvas)` is a matrix product, and the canvas is formed only once, at the end.
        assert self.paint.bias is not None and self.read.bias is not None
        matrix = up_down_matrix(self.paint, self.read)  # (width, read_width)
        bias_per_layer = self.read.channels_last_weight().sum(dim=(2, 3)) @ self.paint.bias
        read_bias = self.read.bias
        empty_canvas_gates = self.from_canvas.tiled(self.read.bias[None], self.grid)

        def step(
            layer: int, latent: Tensor, total: Tensor, hidden: Tensor, cell: Tensor
        ) -> tuple[Tensor, Tensor]:
            read = total @ matrix + (layer * bias_per_layer + read_bias)  # (B*Q, h, w, read_width)
            gates = input_gates(latent) + self.from_hidden(hidden) + self.from_canvas(read)
            return lstm_step(gates, cell)

        hidden, cell = lstm_step(input_gates(latents[0]) + empty_canvas_gates, None)
        total = hidden  # the sum of the hidden states so far: (B*Q, h, w, width)
        with batched_weight_gradient(len(latents) - 1, self.from_hidden, self.from_canvas):
            for layer, latent in enumerate(latents[1:], 1):
                hidden, cell = self.part(step, layer, latent, total, hidden, cell)
                total = total + hidden
        return self.paint(total) + (len(latents) - 1) * self.paint.bias

    def _paint_plainly(self, input_gates: list[Tensor]) -> Tensor:
        """The same loop with the canvas formed in every layer, so that hooks see each call."""
        size = (side * stride for side, stride in zip(self.grid, self.paint.stride, strict=True))
        canvas = input_gates[0].new_zeros(len(input_gates[0]), *size, self.paint.out_channels)
        hidden, cell = None, None
        for gates in input_gates:
            gates = gates + self.from_canvas(self.read(canvas))
            if hidden is not None:
                gates = gates + self.from_hidden(hidden)
            hidden, cell = lstm_step(gates, cell)
            canvas = canvas + self.paint(hidden)
        return canvas


class JUMP(ViewModel):
    """A prior given the context, a posterior that also sees the targets, and a renderer."""

    config_class = JUMPConfig
    config: JUMPConfig

    def __init__(self, config: JUMPConfig) -> None:
        super().__init__()
        self.config = config
        layers = (config.encoder_widths, config.encoder_strides, config.encoder_kernel, config.film)
        self.encoder = PyramidEncoder(config.context_channels, config.viewpoint_size, *layers)
        self.target_encoder = None
        if config.channels != config.context_channels:  # one encoder cannot take both kinds
            self.target_encoder = PyramidEncoder(config.channels, config.viewpoint_size, *layers)
        self.prior = LatentCore(config, config.encoder_widths[-1])
        self.posterior = LatentCore(config, 2 * config.encoder_widths[-1])
        self.renderer = Renderer(config)
        outputs = config.channels + config.palette
        self.to_image = Upsample(config.canvas_width, outputs, _CANVAS_STRIDE)
        if config.palette:
            self.to_palette = Conv(config.canvas_width, config.palette * config.channels)

    def represent(self, context: Views) -> Tensor:
        check_inputs(self, *view_inputs("context", context, self.config.context_channels))
        return self._encode(self.encoder, context).sum(dim=1)  # (B, H', W', R)

    def _render(
        self, scene: Tensor, cameras: Tensor, noise: NoiseSource, targets: Views | None
    ) -> Rendering:
        # No latent depends on the renderer, so the three LSTMs run one after another.
        eps = self._layer_noise(noise, len(scene))  # L of (B, h, w, Z)
        posteriors, latents = [], None
        if targets is not None:
            # The posterior sees the representations of both the context and the targets.
            target_scene = self._encode(self.target_encoder or self.encoder, targets).sum(dim=1)
            both = torch.cat([scene, target_scene], dim=-1)  # (B, H', W', 2*R)
            posteriors, latents = self.posterior(both, eps)

        # The prior follows the posterior's latents in training, and otherwise samples its own.
        priors, latents = self.prior(scene, eps, latents)

        # Every target of a scene is rendered from the same latents.
        canvas = self.renderer(latents, self.viewpoints(cameras))  # (B*Q, H/4, W/4, canvas_width)
        images = self.to_image(canvas).float()  # (B*Q, H, W, C)
        if self.config.palette:
            images = mix_palette(images, self.to_palette(canvas), self.config.channels)
        images = images.movedim(-1, 1).unflatten(0, cameras.shape[:2])  # (B, Q, C, H, W)
        return Rendering(images, priors, posteriors)
