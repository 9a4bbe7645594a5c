"""Batch norm over the global batch, on any device."""

from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn.modules.batchnorm import _BatchNorm


class SyncedBatchNorm(_BatchNorm):
    """Normalises (batch, channels, ...) with the statistics of all processes' samples.

    torch's own `SyncBatchNorm` refuses the CPU. With one process this is plain batch norm, and it
    stores the same tensors. The processes' inputs may differ in size.
    """

    def _check_input_dim(self, x: Tensor) -> None:
        if x.ndim < 2:
            raise ValueError(f"expected (batch, channels, ...), but got {tuple(x.shape)}")

    @property
    def is_shared(self) -> bool:
        """Whether other processes' samples count."""
        return self.training and distributed.is_initialized() and distributed.get_world_size() > 1

    def forward(self, x: Tensor) -> Tensor:
        if not self.is_shared:
            return super().forward(x)
        return self._forward_together(x.float()).to(x.dtype)

    def _forward_together(self, x: Tensor) -> Tensor:
        axes = [0, *range(2, x.ndim)]
        by_channel = (-1, *[1] * (x.ndim - 2))
        here = x.new_full((1,), x.numel() // x.shape[1])
        totals = sum_over_processes(torch.cat([x.sum(axes), here]))
        count = totals[-1].detach()
        mean = totals[:-1] / count
        # Centred before squaring, which takes a second exchange but loses no digits.
        centred = x - mean.view(by_channel)
        variance = sum_over_processes(centred.square().sum(axes)) / count

        if self.track_running_stats:
            self._remember(mean.detach(), variance.detach() * count / (count - 1))
        scale = (variance + self.eps).rsqrt()
        if not self.affine:
            return centred * scale.view(by_channel)
        scale = scale * self.weight
        return torch.addcmul(self.bias.view(by_channel), centred, scale.view(by_channel))

    def _remember(self, mean: Tensor, variance: Tensor) -> None:
        assert self.running_mean is not None and self.running_var is not None
        assert self.num_batches_tracked is not None
        self.num_batches_tracked += 1
        share = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean, share)
        self.running_var.lerp_(variance, share)


def sum_over_processes(x: Tensor) -> Tensor:
    """Every process's loss depends on the sum, so its gradient is summed too."""
    total: Tensor = _SumOverProcesses.apply(x)
    return total


class _SumOverProcesses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return sum_over_processes(gradient)
