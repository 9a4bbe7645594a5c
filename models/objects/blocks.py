"""The two networks of a slot model: the decoder of one latent, and the refiner of one posterior."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn

from models.fast_paths import is_eager_cpu
from models.grid_layers import Conv

REFINER_CHANNELS = 17
"""Channels that the refiner is shown."""

_CACHED = 5 * 2**18  # values


def coordinates(size: Sequence[int], device: torch.device) -> Tensor:
    """(height, width, 2): the row and the column, each from -1 to 1."""
    steps = [torch.linspace(-1, 1, side, device=device) for side in size]
    return torch.stack(torch.meshgrid(*steps, indexing="ij"), dim=-1)


class BroadcastDecoder(nn.Module):
    """Convolutions on a latent that is tiled over a map of coordinates (Watters et al., 2019).

    The first is the sum of a term of the coordinates, which all slots share, and a term of the
    latent, which is a small product since the latent is the same everywhere.
    """

    def __init__(
        self, latent: int, width: int, kernels: Sequence[int], padded: bool, activation: nn.Module
    ) -> None:
        """`kernels` has one for each layer, and then the output's."""
        super().__init__()
        self.activation, self.margin = activation, 0 if padded else sum(k - 1 for k in kernels)
        first = partial(Conv, kernel=kernels[0], padded=padded, joined=latent + 2)
        self.from_latent, self.from_coordinates = first(latent, width, bias=False), first(2, width)
        outputs = [*[width] * (len(kernels) - 2), 4]
        self.layers = nn.ModuleList(
            Conv(width, n, kernel, padded=padded)
            for n, kernel in zip(outputs, kernels[1:], strict=True)
        )

    def forward(self, latents: Tensor, size: tuple[int, int]) -> Tensor:
        """From (..., latent) to (..., 4, height, width): three colours and a mask's logit."""
        larger = (size[0] + self.margin, size[1] + self.margin)
        shared = self.from_coordinates(coordinates(larger, latents.device)[None])
        rows = latents.flatten(0, -2)
        # No row depends on another, and a CPU is fastest on maps that stay in its cache.
        pieces = rows.split(max(1, _CACHED // shared.numel())) if is_eager_cpu(rows) else [rows]
        decoded = torch.cat([self._decode(piece, shared, larger) for piece in pieces])
        return decoded.contiguous().float().unflatten(0, latents.shape[:-1])

    def _decode(self, latents: Tensor, shared: Tensor, size: tuple[int, int]) -> Tensor:
        x = self.activation(self.from_latent.tiled(latents, size) + shared).movedim(-1, 1)
        *hidden, last = cast(Sequence[Conv], self.layers)
        for layer in hidden:
            x = self.activation(layer.convolve(x, layer.weight, layer.bias))
        return last(x.movedim(1, -1)).movedim(-1, 1)


class Refiner(nn.Module):
    """A learned optimiser: strided convolutions on a slot's evidence, an MLP, then an LSTM."""

    def __init__(
        self, convolutions: nn.Module, mlp: nn.Module, width: int, latent: int, read_cell: bool
    ) -> None:
        super().__init__()
        self.convolutions, self.mlp, self.read_cell = convolutions, mlp, read_cell
        self.lstm = nn.LSTMCell(4 * latent + width, width)
        self.update = nn.Linear(width, 2 * latent)

    def forward(
        self, evidence: Tensor, vector: Tensor, state: tuple[Tensor, Tensor] | None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """The change to (scenes, slots, 2 * latent) posteriors, and the next state."""
        maps = evidence.flatten(0, 1)
        grid = coordinates(maps.shape[2:], maps.device).movedim(-1, 0)
        maps = torch.cat([maps, grid.expand(len(maps), -1, -1, -1)], dim=1)
        features = self.mlp(self.convolutions(maps).flatten(1))
        hidden, cell = self.lstm(torch.cat([vector.flatten(0, 1), features], dim=1), state)
        change = self.update(cell if self.read_cell else hidden)
        return change.float().unflatten(0, vector.shape[:2]), (hidden, cell)


def strided_convs(widths: Sequence[int], padded: bool, activation: nn.Module) -> nn.Sequential:
    """The refiner's convolutions: 3x3, with a stride of 2."""
    pairs = pairwise([REFINER_CHANNELS, *widths])
    return nn.Sequential(
        *(x for pair in pairs for x in (nn.Conv2d(*pair, 3, 2, int(padded)), activation))
    )


def mlp(*widths: int) -> nn.Sequential:
    """Linear layers, with a ReLU between each two."""
    return nn.Sequential(*[x for p in pairwise(widths) for x in (nn.ReLU(), nn.Linear(*p))][1:])
