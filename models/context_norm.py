"""The norms of SGA-Net, on (points, ..., batch, channels)."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from common.precision import is_eager_cpu
from models.batch_norm import SyncedBatchNorm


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
        if self.training and is_eager_cpu(x) and not self.is_shared:
            return self._both_at_once(x)
        context = F.batch_norm(_columns(x), None, None, training=True, eps=self.context_eps)
        return super().forward(context.view_as(x))

    def _both_at_once(self, x: Tensor) -> Tensor:
        """The second norm's mean is 0, and its variance follows from the first's."""
        with torch.no_grad():
            moments = torch.batch_norm_update_stats(_columns(x), None, None, 0.0)
            mean, variance = (moment.view(x.shape[-2:]) for moment in moments)
            first = (variance + self.context_eps).rsqrt()
            left = variance * first.square()
            count = x.numel() // x.shape[-1]
            self._remember(torch.zeros_like(left[0]), left.mean(0) * count / (count - 1))
            second = (left.mean(0) + self.eps).rsqrt()
        result: Tensor = _BothNorms.apply(x, self.weight, self.bias, mean, first, left, second)
        return result


class _BothNorms(torch.autograd.Function):
    """`first` and `second` are each norm's factor, and `left` the variance after the first."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, *statistics: Tensor) -> Tensor:
        mean, first, _, second = statistics
        scale = first * second * weight
        ctx.save_for_backward(x, scale, *statistics)
        return torch.addcmul(bias - mean * scale, x, scale)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, scale, mean, first, left, second = ctx.saved_tensors
        # Over each pair's points: the sums of the gradient times the standardised x, and alone.
        _, along, total = torch.ops.aten.native_batch_norm_backward(
            *(_columns(gradient), _columns(x), None, None, None, mean.flatten(), first.flatten()),
            *(True, 0.0, [False, True, True]),
        )
        along, total, points = along.view_as(mean), total.view_as(mean), x.numel() // mean.numel()
        slope = -scale * first * (along + (1 - left) * second.square() * along.mean(0)) / points
        to_x = torch.addcmul(-scale * total / points - slope * mean, x, slope)
        return to_x.addcmul_(gradient, scale), second * along.sum(0), total.sum(0), *[None] * 4


def _columns(x: Tensor) -> Tensor:
    """One for each channel of each pair."""
    return x.flatten(-2).flatten(0, -2).contiguous()
