"""The Generative Query Network (Eslami et al., Science 2018). Each query has its own latent."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.sampling import NoiseSource
from common.viewpoints import Views
from models.grid_layers import Conv, Upsample, gaussian_head, lstm_step, up_down_matrix, upsample
from models.views.base import Rendering, ViewModel, ViewModelConfig
from models.views.encoders import Pyramid, Tower

Encoder = Literal["pyramid", "tower", "pool"]
LazyTensor = Callable[[], Tensor]
"""Gives a tensor, which until then need not exist."""


@dataclass(frozen=True, kw_only=True)
class GQNConfig(ViewModelConfig):
    """The defaults are the original's."""

    encoder: Encoder = "pool"
    shared_core: bool = False
    tile: bool = False
    viewpoint_width: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        shrinks = math.prod(self.encoder_strides) if self.encoder == "pyramid" else 4
        self.require_multiple(shrinks, "the encoder")


class Core(nn.Module):
    """A convolutional LSTM that is told of the query's viewpoint and of the scene.

    Its gates are one convolution on all of its inputs, kept as a term for each. The terms that
    are the same in every layer are then worked out once by a core that the layers share.
    """

    def __init__(self, config: GQNConfig, width: int, own: int, state: int, first: bool) -> None:
        super().__init__()
        self.config = config
        entries, scene = config.viewpoint_size, config.encoder_widths[-1]
        spread = config.viewpoint_width or entries
        joined = own + state + spread + scene

        def term(inputs: int, bias: bool = False) -> Conv:
            return Conv(inputs, 4 * width, config.kernel, bias=bias, joined=joined)

        self.spread_viewpoint = Upsample(entries, spread, config.grid, bias=False)
        if not (config.tile or config.encoder == "tower"):
            self.spread_scene = Upsample(scene, scene, config.grid, bias=False)
        self.from_viewpoint, self.from_scene = term(spread, bias=True), term(scene)
        self.from_own = term(own)
        if not first:  # the first layer's states are zero, so these weights would never count
            self.from_state = term(state)

    def fixed_gates(self, viewpoint: Tensor, scene: Tensor) -> Tensor:
        """The terms of the viewpoint and of the scene."""
        gates: Tensor = self.from_viewpoint(self.spread_viewpoint(viewpoint))
        if self.config.encoder == "tower":
            return gates + self.from_scene(scene)
        if self.config.tile:
            return gates + self.from_scene.tiled(scene.flatten(1), self.config.grid)
        return gates + self.from_scene(self.spread_scene(scene))


class InferenceCore(Core):
    """Its own input is the query's picture. It also sees the generator's state and canvas."""

    def __init__(self, config: GQNConfig, first: bool) -> None:
        width, canvas, stride = config.inference_width, config.canvas_width, config.stride
        super().__init__(config, width, config.channels, width + config.width + canvas, first)
        self.read_image = Conv(config.channels, config.channels, stride=stride, bias=False)
        if not first:
            self.read_canvas = Conv(canvas, canvas, stride=stride, bias=False)

    def shown_gates(self, viewpoint: Tensor, scene: Tensor, image: Tensor) -> Tensor:
        """The terms that no layer changes."""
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
        """The next hidden and cell states. The first layer has no canvas, and reads no state."""
        if canvas is None:
            return lstm_step(shown(), None)
        state = torch.cat([hidden, generator, canvas()], dim=-1)
        return lstm_step(shown() + self.from_state(state), cell)


class GeneratorCore(Core):
    """Its own input is the latent. It adds to the canvas, and never reads it."""

    def __init__(self, config: GQNConfig, first: bool) -> None:
        super().__init__(config, config.width, config.latent, config.width, first)
        self.paint = Upsample(config.width, config.canvas_width, config.stride, bias=False)

    def forward(
        self, fixed: LazyTensor, latent: Tensor, hidden: Tensor, cell: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The next hidden and cell states."""
        gates = fixed() + self.from_own(latent)
        return lstm_step(gates if cell is None else gates + self.from_state(hidden), cell)


class Canvas:
    """The sum of what the generators paint, which is never formed.

    It is linear in their hidden states, so each reading of it is a product of those with small
    matrices. A core that paints several times is linear in the sum of its states.
    """

    def __init__(self) -> None:
        self._hidden: dict[Upsample, Tensor] = {}
        self._matrices: dict[tuple[Upsample, Conv], Tensor] = {}

    def add(self, paint: Upsample, hidden: Tensor) -> None:
        """Add `paint(hidden)`."""
        self._hidden[paint] = self._hidden[paint] + hidden if paint in self._hidden else hidden

    def reading(self, reader: Conv) -> LazyTensor:
        """`reader(canvas)` as it is now, for a reader with the painting's stride and no bias."""
        for paint in self._hidden:
            if (paint, reader) not in self._matrices:
                self._matrices[paint, reader] = up_down_matrix(paint, reader)
        matrices = [self._matrices[paint, reader] for paint in self._hidden]
        states = [*self._hidden.values()]
        return lambda: torch.cat(states, dim=-1) @ torch.cat(matrices)

    def image(self, head: Conv) -> Tensor:
        """`head(canvas)`, for a 1x1 convolution."""
        colours = head.weight.flatten(1)
        weight = torch.cat([torch.einsum("icpq,oc->iopq", p.weight, colours) for p in self._hidden])
        assert head.bias is not None
        return upsample(torch.cat([*self._hidden.values()], dim=-1), weight).float() + head.bias


class GQN(ViewModel):
    """An encoder of posed pictures, and a recurrent latent model of the picture at a query."""

    config_class = GQNConfig
    config: GQNConfig

    def __init__(self, config: GQNConfig) -> None:
        super().__init__()
        self.config = config
        given, widths = (config.context_channels, config.viewpoint_size), config.encoder_widths
        self.encoder: Pyramid | Tower
        if config.encoder == "pyramid":  # the layer after the strides takes in all that is left
            height, width = (side // math.prod(config.encoder_strides) for side in config.size)
            self.encoder = Pyramid(*given, widths, [*config.encoder_strides, (height, width)])
        else:
            self.encoder = Tower(*given, widths[-1])

        shared = config.shared_core and config.layers > 1
        firsts = [False] if shared else [layer == 0 for layer in range(config.layers)]
        self.inference = nn.ModuleList(InferenceCore(config, first) for first in firsts)
        self.generator = nn.ModuleList(GeneratorCore(config, first) for first in firsts)
        self.prior = Conv(config.width, 2 * config.latent, config.kernel)
        self.posterior = Conv(config.inference_width, 2 * config.latent, config.kernel)
        self.to_image = Conv(config.canvas_width, config.channels)

    def represent(self, context: Views) -> Tensor:
        scene = F.relu(self._encode(self.encoder, context)).sum(dim=1)
        size = self.config.grid if self.config.encoder == "tower" else (1, 1)
        if scene.shape[1:3] == size:
            return scene
        return F.adaptive_avg_pool2d(scene.movedim(-1, 1), size).movedim(1, -1)

    def _render(
        self, scene: Tensor, cameras: Tensor, noise: NoiseSource, targets: Views | None
    ) -> Rendering:
        scene = scene.repeat_interleave(cameras.shape[1], dim=0)  # a row a query, from here on
        viewpoint = self.viewpoints(cameras).flatten(0, 1)[:, None, None]
        image = None if targets is None else targets.pixels.flatten(0, 1).movedim(1, -1)

        hidden, cell = scene.new_zeros(len(scene), *self.config.grid, self.config.width), None
        seen, seen_cell = hidden, None  # the inference core's states, unread in the first layer
        canvas, priors, posteriors = Canvas(), [], []
        for layer, draw in enumerate(self._draws(noise, len(scene))):
            if layer < len(self.generator):  # a new pair of cores
                generator = cast(GeneratorCore, self.generator[layer])
                inference = cast(InferenceCore, self.inference[layer])
                fixed = self._term(generator.fixed_gates, viewpoint, scene)
                if image is not None:
                    shown = self._term(inference.shown_gates, viewpoint, scene, image)

            priors.append(latent := gaussian_head(self.prior, hidden))
            if image is not None:
                read = canvas.reading(inference.read_canvas) if layer else None
                seen, seen_cell = self.part(inference, shown, read, hidden, seen, seen_cell)
                posteriors.append(latent := gaussian_head(self.posterior, seen))

            hidden, cell = self.part(generator, fixed, latent.draw(draw), hidden, cell)
            canvas.add(generator.paint, hidden)

        images = canvas.image(self.to_image).movedim(-1, 1).unflatten(0, cameras.shape[:2])
        return Rendering(images, priors, posteriors)

    def _term(self, gates: Callable[..., Tensor], *inputs: Tensor) -> LazyTensor:
        """Worked out now, if the layers share it. Else its one layer does so, and keeps nothing."""
        if not self.config.shared_core:
            return partial(gates, *inputs)
        shared = gates(*inputs)
        return lambda: shared
