"""The Generative Query Network (Eslami et al., Science 2018) renders a scene from new cameras.

Each query has its own latents. In the paper's notation, r is the scene representation, v the query
viewpoint, x the query image, z a latent, u the canvas, and h_g and h_e the hidden states of the
generator and inference cores. Shapes use the letters of models/views/base.py, and N = B*Q.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.private_apis import has_hooks
from common.sampling import NoiseSource
from common.viewpoints import Views
from models.fast_paths import weights_copied_once
from models.grid_layers import (
    Conv,
    Size2d,
    Upsample,
    adaptive_average,
    gaussian_head,
    lstm_step,
    up_down_matrix,
    upsample,
)
from models.layers import check_inputs, view_inputs
from models.views.base import Rendering, ViewModel, ViewModelConfig, mix_palette
from models.views.encoders import PyramidEncoder, TowerEncoder

Encoder = Literal["pyramid", "tower", "pool"]
LazyTensor = Callable[[], Tensor]
"""A function that returns a tensor, so that computing the tensor can be deferred."""


@dataclass(frozen=True, kw_only=True)
class GQNConfig(ViewModelConfig):
    """GQN's architecture. The defaults are the original's."""

    encoder: Encoder = "pool"
    """The representation network. `pool` is `tower` followed by global average pooling."""
    shared_core: bool = False
    """Whether all layers share one generator core and one inference core."""
    tile: bool = False
    """Tile a 1x1 scene representation over the grid. The original learns an upsampling instead."""
    viewpoint_width: int | None = None
    """Channels of the upsampled query viewpoint. None keeps the size of the viewpoint vector."""

    def __post_init__(self) -> None:
        super().__post_init__()
        downsampling = math.prod(self.encoder_strides) if self.encoder == "pyramid" else 4
        self.require_multiple(downsampling, "the encoder")


class Core(nn.Module):
    """Base class of GQN's two convolutional LSTMs, which are both conditioned on v and r.

    The gates are one convolution on the concatenated inputs, stored as a separate term for each
    input. A core that all layers share can then compute the terms that never change only once.

    `own` is the number of channels of the core's own input (x or z), and `state` that of its
    recurrent inputs. `first` marks a core that only the first layer uses.
    """

    def __init__(self, config: GQNConfig, width: int, own: int, state: int, first: bool) -> None:
        super().__init__()
        self.config = config
        entries, scene = config.viewpoint_size, config.encoder_widths[-1]
        upsampled = config.viewpoint_width or entries
        joined = own + state + upsampled + scene

        def term(inputs: int, bias: bool = False) -> Conv:
            return Conv(inputs, 4 * width, config.kernel, bias=bias, joined=joined)

        self.spread_viewpoint = Upsample(entries, upsampled, config.grid, bias=False)
        if not (config.tile or config.encoder == "tower"):
            self.spread_scene = Upsample(scene, scene, config.grid, bias=False)
        self.from_viewpoint, self.from_scene = term(upsampled, bias=True), term(scene)
        self.from_own = term(own)
        if not first:  # the first layer's states are zero, so these weights would have no effect
            self.from_state = term(state)

    def fixed_gates(self, viewpoint: Tensor, scene: Tensor) -> Tensor:
        """The gate terms of the (N, 1, 1, P) viewpoint and of the scene: (N, h, w, 4*width)."""
        gates: Tensor = self.from_viewpoint(self.spread_viewpoint(viewpoint))
        if self.config.encoder == "tower":  # r is already (N, h, w, R); otherwise it is 1x1
            return gates + self.from_scene(scene)
        if self.config.tile:
            return gates + self.from_scene.tiled(scene.flatten(1), self.config.grid)
        return gates + self.from_scene(self.spread_scene(scene))


class InferenceCore(Core):
    """The posterior's LSTM. It sees the query image, the generator's state and the canvas."""

    def __init__(self, config: GQNConfig, first: bool) -> None:
        width, canvas, stride = config.inference_width, config.canvas_width, config.stride
        super().__init__(config, width, config.channels, width + config.width + canvas, first)
        self.read_image = Conv(config.channels, config.channels, stride=stride, bias=False)
        if not first:
            self.read_canvas = Conv(canvas, canvas, stride=stride, bias=False)

    def shown_gates(self, viewpoint: Tensor, scene: Tensor, image: Tensor) -> Tensor:
        """The gate terms of x, v and r, which are the same in every layer."""
        gates: Tensor = self.from_own(self.read_image(image))
        return gates + self.fixed_gates(viewpoint, scene)

    def forward(
        self,
        shown: LazyTensor,
        canvas: LazyTensor | None,
        generator: Tensor,
        hidden: Tensor,
        cell: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Return the next hidden and cell states, each (N, h, w, inference_width).

        `shown` gives `shown_gates`, `canvas` gives the downsampled u, and `generator` is h_g. In
        the first layer `canvas` is None, and the states are zero and are not read.
        """
        if canvas is None:
            return lstm_step(shown(), None)
        state = torch.cat([hidden, generator, canvas()], dim=-1)  # [h_e, h_g, u]
        return lstm_step(shown() + self.from_state(state), cell)


class GeneratorCore(Core):
    """The generator's LSTM. It takes the latent and adds to the canvas, which it never reads."""

    def __init__(self, config: GQNConfig, first: bool) -> None:
        super().__init__(config, config.width, config.latent, config.width, first)
        self.paint = Upsample(config.width, config.canvas_width, config.stride, bias=False)

    def forward(
        self, fixed: LazyTensor, latent: Tensor, hidden: Tensor, cell: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the next hidden and cell states, each (N, h, w, width).

        `fixed` gives `fixed_gates`. In the first layer `cell` is None, and `hidden` is not read.
        """
        gates = fixed() + self.from_own(latent)  # (N, h, w, 4*width)
        return lstm_step(gates if cell is None else gates + self.from_state(hidden), cell)


class Canvas:
    """The canvas u, which is the sum of the generator's upsampled hidden states, kept implicit.

    The canvas is linear in those states, so a convolution of it equals the states times a small
    matrix, and the full-resolution tensor is never formed. For a shared core, only the sum of its
    states is needed.
    """

    def __init__(self) -> None:
        self._hidden: dict[Upsample, Tensor] = {}  # the summed states of each generator core
        self._matrices: dict[tuple[Upsample, Conv], Tensor] = {}  # a cache of `up_down_matrix`

    def add(self, paint: Upsample, hidden: Tensor) -> None:
        """Add `paint(hidden)` to the canvas."""
        self._hidden[paint] = self._hidden[paint] + hidden if paint in self._hidden else hidden

    def reading(self, reader: Conv) -> LazyTensor:
        """Return a function that computes `reader(canvas)` for the canvas as it is now.

        `reader` must have no bias, and the same stride as the layers that painted the canvas.
        """
        for paint in self._hidden:
            if (paint, reader) not in self._matrices:
                self._matrices[paint, reader] = up_down_matrix(paint, reader)
        matrices = [self._matrices[paint, reader] for paint in self._hidden]
        states = [*self._hidden.values()]
        return lambda: torch.cat(states, dim=-1) @ torch.cat(matrices)  # (N, h, w, canvas_width)

    def image(self, head: Conv) -> Tensor:
        """Compute `head(canvas)` for a 1x1 convolution `head`, giving (N, H, W, C) images."""
        # Fold the head into each upsampling layer's weight.
        colours = head.weight.flatten(1)  # (C, canvas_width)
        weight = torch.cat([torch.einsum("icpq,oc->iopq", p.weight, colours) for p in self._hidden])
        states = torch.cat([*self._hidden.values()], dim=-1)  # (N, h, w, cores*width)
        assert head.bias is not None
        return upsample(states, weight).float() + head.bias


class PlainCanvas(Canvas):
    """The canvas u as a full-resolution tensor, so that hooks see its layers being called."""

    _u: Tensor | float = 0.0

    def add(self, paint: Upsample, hidden: Tensor) -> None:
        self._u = self._u + paint(hidden)

    def reading(self, reader: Conv) -> LazyTensor:
        return partial(reader, self._u)

    def image(self, head: Conv) -> Tensor:
        return head(self._u).float()


class GQN(ViewModel):
    """A representation network for posed images, and a recurrent latent model of a query image."""

    config_class = GQNConfig
    config: GQNConfig

    def __init__(self, config: GQNConfig) -> None:
        super().__init__()
        self.config = config
        inputs, widths = (config.context_channels, config.viewpoint_size), config.encoder_widths
        self.encoder: PyramidEncoder | TowerEncoder
        if config.encoder == "pyramid":  # the layer after the strides reduces the map to 1x1
            height, width = (side // math.prod(config.encoder_strides) for side in config.size)
            strides: list[Size2d] = [*config.encoder_strides, (height, width)]
            self.encoder = PyramidEncoder(*inputs, widths, strides, film=config.film)
        else:
            self.encoder = TowerEncoder(*inputs, widths[-1])

        shared = config.shared_core and config.layers > 1
        is_first = [False] if shared else [layer == 0 for layer in range(config.layers)]
        self.inference = nn.ModuleList(InferenceCore(config, first) for first in is_first)
        self.generator = nn.ModuleList(GeneratorCore(config, first) for first in is_first)
        self.prior = Conv(config.width, 2 * config.latent, config.kernel)
        self.posterior = Conv(config.inference_width, 2 * config.latent, config.kernel)
        self.to_image = Conv(config.canvas_width, config.channels + config.palette)
        if config.palette:
            self.to_palette = Conv(config.width, config.palette * config.channels)

    def represent(self, context: Views) -> Tensor:
        check_inputs(self, *view_inputs("context", context, self.config.context_channels))
        scene = F.relu(self._encode(self.encoder, context)).sum(dim=1)  # r: (B, H', W', R)
        # The tower keeps a map on the LSTMs' grid. The other encoders give one vector per scene.
        size = self.config.grid if self.config.encoder == "tower" else (1, 1)
        if scene.shape[1:3] == size:
            return scene
        return adaptive_average(scene, size)  # (B, *size, R)

    def _render(
        self, scene: Tensor, cameras: Tensor, noise: NoiseSource, targets: Views | None
    ) -> Rendering:
        # Queries are independent, so they are folded into the batch: N = B*Q.
        scene = scene.repeat_interleave(cameras.shape[1], dim=0)  # r: (N, h, w, R) or (N, 1, 1, R)
        viewpoint = self.viewpoints(cameras).flatten(0, 1)[:, None, None]  # v: (N, 1, 1, P)
        image = None
        if targets is not None:
            image = targets.pixels.flatten(0, 1).movedim(1, -1)  # x: (N, H, W, C)

        h_g = scene.new_zeros(len(scene), *self.config.grid, self.config.width)  # (N, h, w, width)
        h_e = h_g  # a placeholder, which the first layer does not read
        c_g, c_e = None, None
        canvas, priors, posteriors = self._new_canvas(), [], []
        shared = [self.generator, self.inference] if self.config.shared_core else []
        with weights_copied_once(self.prior, self.posterior, *shared):
            for layer, eps in enumerate(self._layer_noise(noise, len(scene))):
                if layer < len(self.generator):  # shared cores are set up in the first layer only
                    generator = cast(GeneratorCore, self.generator[layer])
                    inference = cast(InferenceCore, self.inference[layer])
                    fixed = self._lazy_gates(generator.fixed_gates, viewpoint, scene)
                    if image is not None:
                        shown = self._lazy_gates(inference.shown_gates, viewpoint, scene, image)

                # The prior, from the generator's state before this layer's update.
                distribution = gaussian_head(self.prior, h_g)  # (N, h, w, Z)
                priors.append(distribution)

                # In training, the inference core sees the query image and gives the posterior.
                if image is not None:
                    u = canvas.reading(inference.read_canvas) if layer else None
                    h_e, c_e = self.part(inference, shown, u, h_g, h_e, c_e)
                    distribution = gaussian_head(self.posterior, h_e)  # (N, h, w, Z)
                    posteriors.append(distribution)

                # Sample z, update the generator, and add its upsampled state to the canvas.
                z = distribution.draw(eps)
                h_g, c_g = self.part(generator, fixed, z, h_g, c_g)
                canvas.add(generator.paint, h_g)

        # The observation model: the image's mean is a 1x1 convolution of the final canvas.
        images = canvas.image(self.to_image)
        if self.config.palette:
            images = mix_palette(images, self.to_palette(h_g), self.config.channels)
        images = images.movedim(-1, 1).unflatten(0, cameras.shape[:2])  # (B, Q, C, H, W)
        return Rendering(images, priors, posteriors)

    def _new_canvas(self) -> Canvas:
        layers = [x for name, x in self.named_modules() if name.endswith(("paint", "read_canvas"))]
        return PlainCanvas() if has_hooks(self.to_image, *layers) else Canvas()

    def _lazy_gates(self, gates: Callable[..., Tensor], *inputs: Tensor) -> LazyTensor:
        """Wrap `gates(*inputs)`, the gate terms that do not depend on the recurrent state.

        Shared cores compute them once, here. An unshared core computes them inside its own layer,
        so that activation checkpointing need not store them.
        """
        if not self.config.shared_core:
            return partial(gates, *inputs)
        shared = gates(*inputs)
        return lambda: shared
