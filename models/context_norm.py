"""The norms of SGA-Net, on (points, ..., batch, channels)."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from common.precision import is_eager_cpu
from models.batch_norm import SyncedBatchNorm, sum_over_processes


class BatchNorm(SyncedBatchNorm):
    """Over every axis but the last."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(0, -2)).view_as(x)


class ContextNorm(BatchNorm):
    """Standardises each channel over the points of one pair (Yi et al., 2018). Then batch norm."""

    def __init__(self, channels: int, context_eps: float = 1e-5) -> None:
        super().__init__(channels)
        self.context_eps = context_eps

    def forward(self, x: Tensor) -> Tensor:
        if self.training and is_eager_cpu(x):
            return self._both_at_once([x])[0]
        context = F.batch_norm(_columns(x), None, None, training=True, eps=self.context_eps)
        return super().forward(context.view_as(x))

    def together(self, pieces: list[Tensor]) -> Sequence[Tensor]:
        """As if `pieces`, which have one shape, were stacked."""
        if self.training and is_eager_cpu(pieces[0]):
            return self._both_at_once(pieces)
        return [x.clone() for x in self.forward(torch.stack(pieces))]  # to be changed in place

    def _both_at_once(self, pieces: Sequence[Tensor]) -> Sequence[Tensor]:
        """The second norm's mean is 0, and its variance follows from the first's."""
        add_up = sum_over_processes if self.is_shared else torch.clone
        with torch.no_grad():
            mean, variance = _moments(pieces)
            first = (variance + self.context_eps).rsqrt()
            left = variance * first.square()
            points = len(pieces) * pieces[0].numel() // mean.numel()
            totals = add_up(points * F.pad(left, (0, 1), value=1).sum(0))
            pooled, count = totals[:-1] / totals[-1], totals[-1]
            self._remember(torch.zeros_like(pooled), pooled * count / (count - 1))
            second = (pooled + self.eps).rsqrt()
        found = _Statistics(mean, first, left, second, points, lambda x: add_up(x) / count)
        result: Sequence[Tensor] = _BothNorms.apply(found, self.weight, self.bias, *pieces)
        return result


class _Statistics(NamedTuple):
    mean: Tensor
    first: Tensor
    """The first norm's factor."""
    left: Tensor
    """The variance after it."""
    second: Tensor
    points: int
    """Of a pair."""
    averaged: Callable[[Tensor], Tensor]
    """From this process's sum to the mean over every process's points."""


class _BothNorms(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, found: _Statistics, weight: Tensor, bias: Tensor, *pieces: Tensor
    ) -> tuple[Tensor, ...]:
        scale = found.first * found.second * weight
        shift = bias - found.mean * scale
        ctx.found = found
        ctx.save_for_backward(scale, *pieces)
        return tuple(torch.addcmul(shift, x, scale) for x in pieces)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        scale, *pieces = ctx.saved_tensors
        mean, first, left, second, points, averaged = ctx.found
        pairs = list(zip(gradients, pieces, strict=True))
        along, total = torch.stack([_sums(*pair, mean, first) for pair in pairs]).sum(0)
        to_weight = along.sum(0)
        through_second = (1 - left) * second.square() * averaged(to_weight)
        slope = -scale * first * (along / points + through_second)
        shift = -scale * total / points - slope * mean
        to_pieces = (torch.addcmul(shift, x, slope).addcmul_(g, scale) for g, x in pairs)
        return None, second * to_weight, total.sum(0), *to_pieces


def _moments(pieces: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Each pair's means and variances, from those of the pieces."""
    each = [torch.stack(torch.batch_norm_update_stats(_columns(x), None, None, 0)) for x in pieces]
    means, variances = torch.stack(each, dim=1).unflatten(-1, pieces[0].shape[-2:])
    mean = means.mean(0)
    return mean, (variances + (means - mean).square()).mean(0)


def _sums(gradient: Tensor, x: Tensor, mean: Tensor, first: Tensor) -> Tensor:
    """Over each pair's points: of the gradient times the standardised x, and of it alone."""
    _, *sums = torch.ops.aten.native_batch_norm_backward(
        *(_columns(gradient), _columns(x), None, None, None, mean.flatten(), first.flatten()),
        *(True, 0.0, [False, True, True]),
    )
    return torch.stack(sums).unflatten(-1, mean.shape)


def _columns(x: Tensor) -> Tensor:
    """One for each channel of each pair."""
    return x.flatten(-2).flatten(0, -2).contiguous()
