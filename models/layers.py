"""Diagonal Gaussians for the latents of variational models."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from common.private_apis import BatchNormND

T = TypeVar("T")


class Gaussian(NamedTuple):
    """Independent normal distributions, one an element."""

    mean: Tensor
    log_var: Tensor

    def draw(self, noise: Tensor) -> Tensor:
        """A reparameterised draw from standard normal `noise`."""
        return torch.addcmul(self.mean, (0.5 * self.log_var).exp(), noise)


def log_softplus(x: Tensor) -> Tensor:
    """log(softplus(x)), finite where the softplus underflows."""
    # Below -15 the result equals x to float32's precision.
    floored = x.clamp(min=-15.0)
    return F.softplus(floored).log() + (x - floored)


def kl(q: Gaussian, p: Gaussian) -> Tensor:
    """KL(q ‖ p) for each element, in closed form."""
    log_ratio = q.log_var - p.log_var
    return 0.5 * (log_ratio.expm1() - log_ratio + (q.mean - p.mean).square() * (-p.log_var).exp())


def kl_at_sample(z: Tensor, q: Gaussian, p: Gaussian) -> Tensor:
    """log q(z) - log p(z) for each element: at a draw from q, an estimate of KL(q ‖ p)."""

    def energy(d: Gaussian) -> Tensor:
        return d.log_var + (z - d.mean).square() * (-d.log_var).exp()

    return 0.5 * (energy(p) - energy(q))


class SyncedBatchNorm(BatchNormND):
    """Normalises (batch, channels, ...) with the statistics of all processes' samples.

    torch's own `SyncBatchNorm` refuses the CPU. With one process this is plain batch norm, and it
    stores the same tensors. The processes' inputs may differ in size.
    """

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
        totals = sum_across_ranks(torch.cat([x.sum(axes), here]))
        count = totals[-1].detach()
        mean = totals[:-1] / count
        # Centred before squaring, which takes a second exchange but loses no digits.
        centred = x - mean.view(by_channel)
        variance = sum_across_ranks(centred.square().sum(axes)) / count

        if self.track_running_stats:
            self.update_running_stats(mean.detach(), variance.detach() * count / (count - 1))
        scale = (variance + self.eps).rsqrt()
        if not self.affine:
            return centred * scale.view(by_channel)
        scale = scale * self.weight
        return torch.addcmul(self.bias.view(by_channel), centred, scale.view(by_channel))

    def update_running_stats(self, mean: Tensor, variance: Tensor) -> None:
        """Fold one batch's mean and unbiased variance into the running statistics."""
        assert self.running_mean is not None and self.running_var is not None
        assert self.num_batches_tracked is not None
        self.num_batches_tracked += 1
        share = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean, share)
        self.running_var.lerp_(variance, share)


def sum_across_ranks(x: Tensor) -> Tensor:
    """Every process's loss depends on the sum, so its gradient is summed too."""
    total: Tensor = _SumAcrossRanks.apply(x)
    return total


class _SumAcrossRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return sum_across_ranks(gradient)


class Checkpointable(nn.Module):
    """A module with parts that may keep their inputs alone for the backward pass."""

    recomputes = False

    def part(self, function: Callable[..., T], *inputs: Any) -> T:
        """`function(*inputs)`. It may run again, so it must draw no noise and change no state."""
        if self.recomputes and torch.is_grad_enabled():
            result: T = checkpoint(function, *inputs, use_reentrant=False)
            return result
        return function(*inputs)

    def by_view(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """`function` of (scenes, views, ...) tensors: in one call, or else a part for each view."""
        if not self.recomputes:
            return function(*inputs)
        views = zip(*(x.split(1, dim=1) for x in inputs), strict=True)
        return torch.cat([self.part(function, *view) for view in views], dim=1)


def checkpoint_activations(model: nn.Module, enabled: bool = True) -> None:
    """Turn it on or off for every part of `model`. The gradients are the same either way."""
    for module in model.modules():
        if isinstance(module, Checkpointable):
            module.recomputes = enabled


@torch.no_grad()
def update_ema(average: nn.Module, model: nn.Module, decay: float, step: int) -> None:
    """Move `average` towards `model`, buffers too. Early on it forgets faster (step from 1).

    It keeps no count of its own, so that its weights are all there is to save.
    """
    share = 1 - min(decay, (step - 1) / (step + 9))
    ours, theirs = ([*m.parameters(), *m.buffers()] for m in (average, model))
    for old, new in zip(ours, theirs, strict=True):
        if old.is_floating_point():
            old.lerp_(new, share)
        else:
            old.copy_(new)
