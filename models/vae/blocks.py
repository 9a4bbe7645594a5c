"""The layers that the VRNN is built from.

A sequence is one tensor of shape (time * batch, channels, height, width), time outermost. Only
the LSTMs look at time, so every other layer runs once over all the steps.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from models.fast_paths import Conv2d, batched_weight_gradient
from models.layers import Checkpointable, Gaussian, log_softplus


class LSTMState(NamedTuple):
    """What an LSTM carries from one step to the next."""

    hidden: Tensor
    cell: Tensor


def activation() -> nn.Module:
    """The one non-linearity outside the LSTMs."""
    return nn.LeakyReLU(0.2)


def group_norm(groups: int, channels: int) -> nn.GroupNorm:
    """Group norm, with fewer groups where a narrow layer cannot be cut into that many."""
    return nn.GroupNorm(math.gcd(groups, channels), channels)


class Pointwise(Conv2d):
    """A 1x1 convolution, initialised as a layer with `fan_in` inputs would be."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True, fan_in: int = 0) -> None:
        super().__init__(inputs, outputs, 1, bias=bias, fan_in=fan_in or inputs)

    def forward(self, x: Tensor) -> Tensor:
        # A matrix product over the channels, which spares the convolution's copy of the weights.
        return F.linear(x.movedim(1, -1), self.weight.flatten(1), self.bias).movedim(-1, 1)


def conv3x3(inputs: int, outputs: int, *, top: bool = False, bias: bool = True) -> nn.Conv2d:
    """A padded 3x3 convolution. `top` says that it will only see 1x1 maps."""
    if top:  # there, every tap but the centre meets padding alone
        return Pointwise(inputs, outputs, bias, fan_in=9 * inputs)
    return Conv2d(inputs, outputs, 3, padding=1, bias=bias)


class ResBlock(Checkpointable):
    """Two pre-activated convolutions, added at a tenth of their size to the input."""

    def __init__(self, inputs: int, outputs: int, top: bool = False) -> None:
        super().__init__()
        middle = min(inputs, outputs)
        self.skip = nn.Identity() if inputs == outputs else Pointwise(inputs, outputs, bias=False)
        self.body = nn.Sequential(
            activation(),
            conv3x3(inputs, middle, top=top),
            group_norm(4, middle),
            activation(),
            conv3x3(middle, outputs, top=top, bias=False),
            group_norm(4, outputs),
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.add(self.skip(x), self.part(self.body, x), alpha=0.1)


class ConvLSTM(Checkpointable):
    """A convolutional LSTM whose gates and cell are group-normalised."""

    def __init__(self, inputs: int, width: int, top: bool = False) -> None:
        super().__init__()
        self.from_input = nn.Sequential(
            conv3x3(inputs, 4 * width, top=top), group_norm(16, 4 * width)
        )
        self.from_hidden = nn.Sequential(
            conv3x3(width, 4 * width, top=top), group_norm(16, 4 * width)
        )
        # On a 1x1 map, groups of under 8 values would amplify rounding errors. At the original's
        # widths there are none.
        self.cell_norm = group_norm(min(16, width // 8) if top else 16, width)

    def forward(self, sequence: Tensor, state: LSTMState) -> tuple[Tensor, LSTMState]:
        """The hidden state after each step, as a sequence, and the state after the last."""
        # The input's share of the gates does not depend on the state, so one call serves all
        # steps. But it is four times as wide as the input, and so not what a part should keep.
        inputs = sequence if self.recomputes else self.from_input(sequence)
        steps, outputs = inputs.split(len(state.hidden)), []
        with batched_weight_gradient(len(steps), self.from_hidden[0]):
            for x in steps:
                state = self.part(self._step, x, *state)
                outputs.append(state.hidden)
        return torch.cat(outputs), state

    def _step(self, x: Tensor, hidden: Tensor, cell: Tensor) -> LSTMState:
        gates = self.from_input(x) if self.recomputes else x
        i, f, o, g = (gates + self.from_hidden(hidden)).chunk(4, dim=1)
        cell = self.cell_norm(torch.addcmul(f.sigmoid() * cell, i.sigmoid(), g.tanh()))
        return LSTMState(o.sigmoid() * cell.tanh(), cell)


class InitialState(nn.Module):
    """Makes an LSTM's first state from the features of the context frames."""

    def __init__(self, width: int, context: int) -> None:
        super().__init__()
        self.context = context
        stacked = context * width
        self.layers = nn.Sequential(
            Pointwise(stacked, stacked),
            group_norm(4, stacked),
            activation(),
            Pointwise(stacked, 2 * width),
            group_norm(1, 2 * width),
        )

    def forward(self, features: Tensor) -> LSTMState:
        stacked = rearrange(features, "(t b) c h w -> b h w (t c)", t=self.context).movedim(-1, 1)
        return LSTMState(*self.layers(stacked).chunk(2, dim=1))


class LatentBranch(nn.Module):
    """The prior or the posterior of one level: an LSTM over features, and a Gaussian head.

    The head also reads the draws of the coarser levels, whose channel counts are `coarser`.
    """

    def __init__(self, width: int, latent: int, coarser: Sequence[int], top: bool) -> None:
        super().__init__()
        self.stem = nn.Sequential(Pointwise(width, width), group_norm(1, width))
        self.lstm = ConvLSTM(width, width, top)
        fan_in = width + sum(coarser)
        self.head = Pointwise(width, 2 * latent, fan_in=fan_in)
        self.head_coarser = nn.ModuleList(
            Pointwise(channels, 2 * latent, bias=False, fan_in=fan_in) for channels in coarser
        )
        self.head_norm = group_norm(1, 2 * latent)
        # Prior and posterior both start near N(0, ln 2), so the KL starts near 0.
        nn.init.zeros_(self.head_norm.weight)
        nn.init.normal_(self.head_norm.bias, std=1e-3)

    def forward(
        self, features: Tensor, coarser: Sequence[Tensor], state: LSTMState
    ) -> tuple[Gaussian, LSTMState]:
        hidden, state = self.lstm(self.stem(features), state)
        x = self.head(hidden)
        # A 1x1 convolution commutes with nearest-neighbour enlarging, so each draw is projected
        # at its own size: the sum equals one convolution over the enlarged, joined inputs.
        for project, z in zip(self.head_coarser, coarser, strict=False):
            term = project(z)
            x = x + (term if term.shape[2:] == (1, 1) else F.interpolate(term, size=x.shape[2:]))
        mean, raw_variance = self.head_norm(x).float().chunk(2, dim=1)
        return Gaussian(mean, log_softplus(raw_variance)), state


class DecoderBlock(nn.Module):
    """An LSTM, then `layer`, which leads to the next block's size and width."""

    def __init__(
        self, width: int, latent: int, layer: nn.Conv2d | nn.ConvTranspose2d, top: bool
    ) -> None:
        super().__init__()
        self.lstm = ConvLSTM(width + latent, width, top)
        layer.weight = nn.Parameter(layer.weight.contiguous(memory_format=torch.channels_last))
        self.onward = nn.Sequential(layer, group_norm(4, layer.out_channels), activation())

    def forward(self, x: Tensor, z: Tensor | None, state: LSTMState) -> tuple[Tensor, LSTMState]:
        x, state = self.lstm(x if z is None else torch.cat([x, z], dim=1), state)
        return self.onward(x.contiguous(memory_format=torch.channels_last)), state


class ChangeHead(nn.Module):
    """Gives the change from the previous frame, and starts at no change.

    A freely predicted change adds noise to whatever stands still, and then scores below a plain
    copy. So the change is a share of the last one, plus a new part in proportion to how much
    the neighbourhood moved, or to `onset` where motion begins.
    """

    def __init__(self, width: int, channels: int) -> None:
        super().__init__()
        self.conv = conv3x3(width, channels + 2)
        for parameter in self.conv.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor, last_change: Tensor) -> Tensor:
        new, momentum, onset = self.conv(x).float().split([last_change.shape[1], 1, 1], dim=1)
        moved = F.avg_pool2d(last_change.abs().mean(dim=1, keepdim=True), 5, stride=1, padding=2)
        return momentum * last_change + new * (moved + F.softplus(onset - 7))
