"""Building blocks of the VRNN.

A sequence of T steps and B clips is one tensor of shape (T * B, C, H, W), with time outermost.
Only the LSTMs step through time, so every other layer runs once over all the steps.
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
    """The hidden and cell states of a ConvLSTM, each (B, C, H, W)."""

    hidden: Tensor
    cell: Tensor


def activation() -> nn.Module:
    """Build the non-linearity that is used everywhere outside the LSTMs."""
    return nn.LeakyReLU(0.2)


class _GroupNorm(nn.GroupNorm):
    def forward(self, x: Tensor) -> Tensor:
        # `F.group_norm` refuses a batch of one if each group has one value, as in a narrow model.
        return torch.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


def group_norm(groups: int, channels: int) -> nn.GroupNorm:
    """Build a group norm, with fewer groups if `channels` is not divisible by `groups`."""
    return _GroupNorm(math.gcd(groups, channels), channels)


class Pointwise(Conv2d):
    """A 1x1 convolution. If `fan_in` is given, the initialisation uses it in place of `inputs`."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True, fan_in: int = 0) -> None:
        super().__init__(inputs, outputs, 1, bias=bias, fan_in=fan_in or inputs)

    def forward(self, x: Tensor) -> Tensor:
        # A matmul over the channels, which avoids the convolution kernel's copy of the weights.
        return F.linear(x.movedim(1, -1), self.weight.flatten(1), self.bias).movedim(-1, 1)


def conv3x3(inputs: int, outputs: int, *, top: bool = False, bias: bool = True) -> nn.Conv2d:
    """Build a padded 3x3 convolution. `top` means that it will only see 1x1 feature maps."""
    if top:  # on a 1x1 map, every tap but the centre sees only zero padding
        return Pointwise(inputs, outputs, bias, fan_in=9 * inputs)
    return Conv2d(inputs, outputs, 3, padding=1, bias=bias)


class ResBlock(Checkpointable):
    """A pre-activation residual block of two convolutions, with the residual scaled by 0.1."""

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
        return torch.add(self.skip(x), self.part(self.body, x), alpha=0.1)  # (T * B, outputs, H, W)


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
        # On a 1x1 map, groups of fewer than 8 values would amplify rounding errors, so a narrow
        # model gets fewer groups. The original's widths always get 16.
        self.cell_norm = group_norm(min(16, width // 8) if top else 16, width)

    def forward(self, sequence: Tensor, state: LSTMState) -> tuple[Tensor, LSTMState]:
        """Run over a sequence. Returns the sequence of hidden states, and the final state."""
        # The input's contribution to the gates does not depend on the state, so one call computes
        # it for all steps. With activation checkpointing each step computes its own instead,
        # because the result is about four times as wide as the input and would have to be stored.
        inputs = sequence if self.recomputes else self.from_input(sequence)
        steps = inputs.split(len(state.hidden))  # T tensors of (B, channels, H, W)
        outputs = []
        with batched_weight_gradient(len(steps), self.from_hidden[0]):
            for x in steps:
                state = self.part(self._step, x, *state)
                outputs.append(state.hidden)
        return torch.cat(outputs), state  # (T * B, width, H, W)

    def _step(self, x: Tensor, hidden: Tensor, cell: Tensor) -> LSTMState:
        gates = self.from_input(x) if self.recomputes else x  # (B, 4 * width, H, W)
        # The input, forget and output gates, and the candidate cell: (B, width, H, W) each.
        i, f, o, g = (gates + self.from_hidden(hidden)).chunk(4, dim=1)
        cell = self.cell_norm(torch.addcmul(f.sigmoid() * cell, i.sigmoid(), g.tanh()))
        return LSTMState(o.sigmoid() * cell.tanh(), cell)


class InitialState(nn.Module):
    """Computes an LSTM's initial state from the features of the context frames."""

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
        # Stack the context frames along the channels, which stay last in memory.
        stacked = rearrange(features, "(t b) c h w -> b h w (t c)", t=self.context).movedim(-1, 1)
        hidden, cell = self.layers(stacked).chunk(2, dim=1)  # (B, width, H, W) each
        return LSTMState(hidden, cell)


class LatentBranch(nn.Module):
    """The prior or the posterior of one latent level: a ConvLSTM and a Gaussian head.

    The head is also conditioned on the coarser levels' samples, whose channel counts are `coarser`.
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

    def start_narrow(self) -> None:
        """Initialise with a small variance, so that the first samples carry their means."""
        nn.init.constant_(self.head_norm.bias[len(self.head_norm.bias) // 2 :], -2)

    def forward(
        self, features: Tensor, coarser: Sequence[Tensor], state: LSTMState
    ) -> tuple[Gaussian, LSTMState]:
        hidden, state = self.lstm(self.stem(features), state)  # (T * B, width, H, W)
        x = self.head(hidden)  # (T * B, 2 * latent, H, W)
        # A 1x1 convolution commutes with nearest-neighbour upsampling, so each z is projected at
        # its own size. The sum equals one convolution over the upsampled, concatenated inputs.
        # An unconditioned prior has no projections, and so ignores `coarser`.
        for project, z in zip(self.head_coarser, coarser, strict=False):
            term = project(z)  # (T * B, 2 * latent, h, w); a 1x1 map is broadcast
            x = x + (term if term.shape[2:] == (1, 1) else F.interpolate(term, size=x.shape[2:]))
        mean, raw_variance = self.head_norm(x).float().chunk(2, dim=1)  # (T * B, latent, H, W)
        return Gaussian(mean, log_softplus(raw_variance)), state


class DecoderBlock(nn.Module):
    """One decoder stage: a ConvLSTM, then `layer`, which gives the next stage's size and width."""

    def __init__(
        self, width: int, latent: int, layer: nn.Conv2d | nn.ConvTranspose2d, top: bool
    ) -> None:
        super().__init__()
        self.lstm = ConvLSTM(width + latent, width, top)
        self.onward = nn.Sequential(layer, group_norm(4, layer.out_channels), activation())

    def forward(self, x: Tensor, z: Tensor | None, state: LSTMState) -> tuple[Tensor, LSTMState]:
        if z is not None:
            x = torch.cat([x, z], dim=1)  # (T * B, width + latent, H, W)
        x, state = self.lstm(x, state)  # (T * B, width, H, W)
        return self.onward(x.contiguous(memory_format=torch.channels_last)), state


class ChangeHead(nn.Module):
    """Predicts the difference from the previous frame. It is initialised to predict zero.

    An unconstrained difference adds noise to static regions, and then scores worse than copying
    the last frame. So the prediction is a multiple of the last difference, plus a new term that is
    gated by how much the neighbourhood has just moved, or by `onset` where motion begins.
    """

    def __init__(self, width: int, channels: int) -> None:
        super().__init__()
        self.conv = conv3x3(width, channels + 2)
        for parameter in self.conv.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor, last_change: Tensor) -> Tensor:
        # `new` is (T * B, C, H, W); `momentum`, `onset` and `moved` are (T * B, 1, H, W).
        new, momentum, onset = self.conv(x).float().split([last_change.shape[1], 1, 1], dim=1)
        moved = F.avg_pool2d(last_change.abs().mean(dim=1, keepdim=True), 5, stride=1, padding=2)
        return momentum * last_change + new * (moved + F.softplus(onset - 7))  # softplus(-7) < 1e-3
