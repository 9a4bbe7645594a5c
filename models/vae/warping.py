"""Outputs that move the previous frame's pixels, so that shapes survive a long rollout.

They are not in the original VRNN. A kernel is a distribution over the S * S integer shifts within a
radius, as in dynamic neural advection (Finn et al., 2016). (h, w) is the grid of patches.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from models.vae.blocks import Pointwise, activation, conv3x3

_MARGIN = 1e-3  # keeps the logits of black and white finite
_WINDOWS = (3, 7)  # sides, in patches, of the neighbourhoods over which the matching cost is summed


def shift_grid(radius: int, device: torch.device) -> Tensor:
    """Every integer shift of up to `radius` pixels along each axis, as (S * S, 2) in -1..1."""
    steps = torch.linspace(-1, 1, 2 * radius + 1, device=device)
    return torch.cartesian_prod(steps, steps)


def window_mean(maps: Tensor, side: int) -> Tensor:
    """Box-filter the last two axes with zero padding, as two products with banded matrices."""
    positions = (torch.arange(n, device=maps.device) for n in maps.shape[-2:])
    rows, columns = (((x[:, None] - x).abs() <= side // 2) / side for x in positions)
    return ((maps @ columns).mT @ rows).mT


def to_logits(frames: Tensor) -> Tensor:
    """The logits of frames in 0..1, which are squeezed a little so that the result is finite."""
    return (_MARGIN + (1 - 2 * _MARGIN) * frames).logit()


class Warp(nn.Module):
    """Base class of the outputs that shift pixels by up to `radius`.

    It also holds two shortcuts, from the observed motion to the posteriors and from the latents to
    the output. Without them, the LSTMs in between learn too slowly, and the posterior collapses.
    Calling it on the decoder's features and a state gives the next frames' logits, (N, C, H, W).
    """

    def __init__(self, width: int, latents: Sequence[int], patch: int, radius: int) -> None:
        super().__init__()
        self.patch, self.radius = patch, radius
        self.to_latents = nn.ModuleList(Pointwise(width, n, bias=False) for n in latents)
        self.from_latents = nn.ModuleList(Pointwise(n, width, bias=False) for n in latents)

    def observe(self, frames: Tensor) -> tuple[Any, Tensor]:
        """Measure the motion in (T, B, C, H, W) frames.

        For the N = (T - 1) * B frames after the first, it returns a state, which is a named tuple
        of tensors with N rows, and (N, width, h, w) features that describe the motion.
        """
        raise NotImplementedError

    def advance(self, decoded: Tensor, state: Any) -> tuple[Tensor, Any, Tensor]:
        """One step of a rollout. Returns the next frames, their state and their motion features."""
        raise NotImplementedError

    def posterior_shortcut(self, level: int, motion: Tensor, size: Sequence[int]) -> Tensor:
        """The term that the `motion` features add to the posterior's mean, on a map of `size`."""
        pooled = F.avg_pool2d(motion, [a // b for a, b in zip(motion.shape[2:], size, strict=True)])
        return 4 * self.to_latents[level](pooled)

    def add_latents(self, decoded: Tensor, latents: Sequence[Tensor]) -> Tensor:
        """Add a projection of each level's sample to the decoder's last features."""
        for project, z in zip(self.from_latents, latents, strict=True):
            decoded = decoded + F.interpolate(project(z), size=decoded.shape[2:])
        return decoded


class Matched(NamedTuple):
    """N frames, and the motion that led to them."""

    frames: Tensor
    scores: Tensor
    """How well each shift of the frame before explains each patch, (N, windows, S * S, h, w).
    They are log scores whose maximum is 0."""


def _shifted_pixels(frames: Tensor, patch: int, radius: int) -> Iterator[Tensor]:
    """For each pixel of a patch, yield what every shift would bring there: (S, S, C, N, h, w).

    With the shifts outermost these are views of one small tensor, and every sum is vectorised.
    """
    side, shifts = patch + 2 * radius, 2 * radius + 1
    regions = F.pad(frames, [radius] * 4, "replicate").unfold(2, side, patch).unfold(3, side, patch)
    regions = rearrange(regions, "n c h w y x -> y x c n h w").contiguous()
    for y, x in product(range(patch), repeat=2):
        yield regions[y : y + shifts, x : x + shifts]


class PatchWarp(Warp):
    """Predicts each patch as a blend of shifted copies of the previous frame, plus a correction.

    It is initialised to continue the motion between the last two frames.
    """

    def __init__(
        self, width: int, latents: Sequence[int], patch: int, radius: int, channels: int
    ) -> None:
        super().__init__(width, latents, patch, radius)
        values = channels * patch**2
        self.from_motion = Pointwise(4 * len(_WINDOWS), width, bias=False)
        self.to_kernel = Pointwise(width, len(_WINDOWS) + 3)
        self.correct = nn.Sequential(
            conv3x3(width + values, width), activation(), Pointwise(width, values)
        )
        for parameter in [*self.to_kernel.parameters(), *self.correct[-1].parameters()]:
            nn.init.zeros_(parameter)

    def observe(self, frames: Tensor) -> tuple[Matched, Tensor]:
        before, after = frames[:-1].flatten(0, 1), frames[1:].flatten(0, 1)
        with torch.no_grad(), torch.autocast(after.device.type, enabled=False):
            scores = self._match(before, after)
            # The encoder gets the mean shift, and two measures of its certainty.
            weights = (8 * scores).clamp_(min=-30).exp_()
            total = weights.sum(dim=1, keepdim=True)
            mean = torch.einsum("ksnhw,sa->kanhw", weights, shift_grid(self.radius, after.device))
            motion = torch.cat([2 * mean / total, 1 / total, scores.mean(1, keepdim=True) / 2], 1)
        features = self.from_motion(rearrange(motion, "k a n h w -> n (k a) h w"))
        return Matched(after, scores.movedim(2, 0)), features

    def forward(self, decoded: Tensor, state: Matched) -> Tensor:
        raw = self.to_kernel(decoded).float().movedim(1, 0).contiguous()  # (windows + 3, N, h, w)
        trust, centre, precision = raw.split([len(_WINDOWS), 2, 1])

        # The kernel is a product of experts: a Gaussian around a new shift, and the last motion.
        shifts, precision = shift_grid(self.radius, raw.device), (2 * precision).clamp(max=6).exp()
        powers = torch.cat([2 * shifts, -shifts.square().sum(dim=1, keepdim=True)], dim=1)
        with torch.autocast(raw.device.type, enabled=False):
            logits = torch.tensordot(powers, torch.cat([precision * centre, precision]), dims=1)
        weights, scores = (2 * trust + 0.5).clamp(max=4).exp(), state.scores.movedim(0, 2)
        for weight, score in zip(weights, scores, strict=True):
            logits = torch.addcmul(logits, weight, score)  # (S * S, N, h, w)
        logits = (logits - logits.detach().amax(dim=0)).clamp(min=-30)  # denormals are slow
        kernel = logits.softmax(dim=0).unflatten(0, (2 * self.radius + 1, -1, 1))

        shifted = _shifted_pixels(state.frames, self.patch, self.radius)
        warped = torch.stack([(kernel * pixels).sum(dim=(0, 1)) for pixels in shifted])
        warped = rearrange(warped, "p c n h w -> n h w (c p)").movedim(-1, 1)
        correction = self.correct(torch.cat([decoded, 4 * warped - 2], dim=1)).float()
        return F.pixel_shuffle(to_logits(warped) + correction, self.patch)

    def advance(self, decoded: Tensor, state: Matched) -> tuple[Tensor, Matched, Tensor]:
        frames = (self(decoded, state).sigmoid() - _MARGIN) / (1 - 2 * _MARGIN)
        # Changes below one 8-bit level are dropped, so static regions stay exact.
        frames = (state.frames + F.hardshrink(frames - state.frames, 1 / 255)).clamp(0, 1)
        return frames, *self.observe(torch.stack([state.frames, frames]))

    def _match(self, before: Tensor, after: Tensor) -> Tensor:
        """Block matching by squared differences, giving (windows, S * S, N, h, w) log scores."""
        pixels = rearrange(after, "n c (h y) (w x) -> (y x) c n h w", y=self.patch, x=self.patch)
        shifted, side = _shifted_pixels(before, self.patch, self.radius), 2 * self.radius + 1
        cost = after.new_zeros(side, side, *pixels.shape[1:])
        for source, target in zip(shifted, pixels.contiguous(), strict=True):
            difference = source - target
            cost.addcmul_(difference, difference)
        cost = cost.mean(dim=2).flatten(0, 1) / self.patch**2  # (S * S, N, h, w)
        # Where nothing tells the shifts apart, the smallest is the likeliest.
        floor = 1e-5 * (1 + 4 * shift_grid(self.radius, after.device).square().sum(dim=1))
        costs = torch.stack([window_mean(cost, x) for x in _WINDOWS]) + floor[:, None, None, None]
        return (costs.amin(dim=1, keepdim=True) / costs).log_()
