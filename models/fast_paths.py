"""Hand-written CPU fast paths, kept apart so that each network reads like its paper.

Each equals a plain PyTorch form up to rounding, which `tests/models/test_fast_paths.py` checks.
You can skip this file unless you are working on speed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import Function, once_differentiable
from torch.nn import functional as F

from common.private_apis import conv2d_forward
from models.layers import SyncedBatchNorm, sum_across_ranks

_MATMUL_MIN_WEIGHTS = 2**18  # a convolution with fewer weights is left to torch's own kernel
_CACHED = 5 * 2**18  # values in a chunk that stays in the CPU's cache


def is_eager_cpu(x: Tensor) -> bool:
    """Whether the fast paths apply: `x` is on the CPU, with no autocast and no `torch.compile`.

    Everywhere else the plain form is used, and left to cuDNN or to the compiler.
    """
    return x.is_cpu and not (torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"))


def cache_sized_chunks(rows: Tensor, values_per_row: int) -> Sequence[Tensor]:
    """Split independent rows into chunks: a CPU is fastest on maps that stay in its cache."""
    return rows.split(max(1, _CACHED // values_per_row)) if is_eager_cpu(rows) else [rows]


@dataclass
class _LoopCalls:
    """The calls of one convolution inside `batched_weight_gradient`."""

    max_calls: int
    inputs: list[Tensor] = field(default_factory=list)
    zeros: tuple[Tensor, ...] = ()


class Conv2d(nn.Conv2d):
    """`nn.Conv2d` with channels-last weights, like the feature maps, so that no call copies them.

    On the CPU, a large layer on a small input runs as matmuls. If `fan_in` is given, the
    initialisation uses it in place of the layer's own.
    """

    _calls: _LoopCalls | None = None

    def __init__(self, *sizes: Any, fan_in: int = 0, **options: Any) -> None:
        super().__init__(*sizes, **options)
        if fan_in:
            for parameter in self.parameters():
                nn.init.uniform_(parameter, -(fan_in**-0.5), fan_in**-0.5)
        self.weight = nn.Parameter(self.weight.contiguous(memory_format=torch.channels_last))

    def forward(self, x: Tensor) -> Tensor:
        calls = self._calls
        if not (self._uses_matmul(x, self.weight) and x.requires_grad and calls):
            return self.convolve(x, self.weight, self.bias)
        # Inside `batched_weight_gradient`, the weight gets its gradient through the added zeros.
        result = self.convolve(x, self.weight.detach(), self.bias)
        if not calls.inputs:
            shape = calls.max_calls, *result.shape
            calls.zeros = _Collector.apply(self.weight, calls.inputs, shape, self.padding).unbind()
        calls.inputs.append(x.detach())
        return result + calls.zeros[len(calls.inputs) - 1]

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Convolve with this layer's stride and padding, but with the given weight and bias."""
        if not self._uses_matmul(x, weight):
            return conv2d_forward(self, x, weight, bias)
        result: Tensor = _MatmulConv.apply(x, weight, self.padding)
        return result if bias is None else result + bias[:, None, None]

    def _uses_matmul(self, x: Tensor, weight: Tensor) -> bool:
        if not is_eager_cpu(x) or weight.numel() < _MATMUL_MIN_WEIGHTS:
            return False
        plain = (self.stride, self.dilation, self.groups) == ((1, 1), (1, 1), 1)
        pixels = x.numel() // self.in_channels
        return plain and pixels <= 4 * len(weight)


@contextmanager
def batched_weight_gradient(steps: int, *layers: nn.Module) -> Iterator[None]:
    """Wrap a loop that calls each convolution up to `steps` times, on inputs of one shape.

    A weight's gradient is a sum over the calls, so it is computed for all of them at once.
    """
    enabled = steps > 1 and torch.is_grad_enabled() and not torch.compiler.is_compiling()
    convolutions = [x for x in layers if enabled and isinstance(x, Conv2d)]
    for layer in convolutions:
        layer._calls = _LoopCalls(steps)
    try:
        yield
    finally:
        for layer in convolutions:
            layer._calls = None


class _MatmulConv(Function):
    """A convolution as a sum, over the kernel's rows, of matmuls with strips of the input.

    With the height axis outermost, each kernel row reads one slice and needs no padding rows.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, padding: tuple[int, int]) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.padding = padding
        strips = _strips(x, weight, padding)
        height = len(strips) + 2 * padding[0] - weight.shape[2] + 1
        result = x.new_zeros(height, *strips.shape[1:3], len(weight))  # (H', B, W', C')
        for taps, read, written in _kernel_rows(weight, len(strips), padding):
            _add_matmul(result[written], strips[read], taps.T)
        return _to_bchw(result)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        operands = x, weight, _to_hbwc(grad).contiguous(), ctx.padding
        grad_x = _input_grad(*operands) if ctx.needs_input_grad[0] else None
        grad_weight = _weight_grad(*operands) if ctx.needs_input_grad[1] else None
        return grad_x, grad_weight, None


class _Collector(Function):
    """Zeros to add to each call's output, so that all the calls' gradients arrive here together."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, inputs: list[Tensor], shape: Any, padding: Any) -> Tensor:
        ctx.weight, ctx.inputs, ctx.padding = weight, inputs, padding
        return weight.new_zeros(()).expand(shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor, None, None, None]:
        grad = _to_hbwc(grads[: len(ctx.inputs)].flatten(0, 1)).contiguous()
        return _weight_grad(torch.cat(ctx.inputs), ctx.weight, grad, ctx.padding), None, None, None


def _input_grad(x: Tensor, weight: Tensor, grad: Tensor, padding: tuple[int, int]) -> Tensor:
    batch, channels, height, width = x.shape
    kernel = weight.shape[3]
    grad_strips = x.new_zeros(height, *grad.shape[1:3], kernel * channels)
    for taps, read, written in _kernel_rows(weight, height, padding):
        _add_matmul(grad_strips[read], grad[written], taps)
    padded = x.new_zeros(height, batch, width + 2 * padding[1], channels)
    for column, part in enumerate(grad_strips.chunk(kernel, dim=-1)):  # the strips overlap
        padded.narrow(2, column, part.shape[2]).add_(part)
    return _to_bchw(padded.narrow(2, padding[1], width))


def _weight_grad(x: Tensor, weight: Tensor, grad: Tensor, padding: tuple[int, int]) -> Tensor:
    strips = _strips(x, weight, padding)
    result = torch.empty_like(weight, memory_format=torch.channels_last)
    for taps, read, written in _kernel_rows(result, len(strips), padding):
        torch.mm(grad[written].flatten(0, 2).T, strips[read].flatten(0, 2), out=taps)
    return result


def _strips(x: Tensor, weight: Tensor, padding: tuple[int, int]) -> Tensor:
    """Unfold (B, C, H, W) along the width only, to (H, B, output width, kernel width * C)."""
    padded = F.pad(_to_hbwc(x), (0, 0, padding[1], padding[1]))
    return padded.unfold(2, weight.shape[3], 1).mT.flatten(3).contiguous()


def _kernel_rows(
    weight: Tensor, height: int, padding: tuple[int, int]
) -> Iterator[tuple[Tensor, slice, slice]]:
    """Yield each kernel row as a matrix, with the input rows and the output rows it connects."""
    outputs = height + 2 * padding[0] - weight.shape[2] + 1
    for shift, row in enumerate(weight.unbind(2), start=-padding[0]):
        first = max(0, -shift)
        end = max(first, min(outputs, height - shift))
        yield row.mT.flatten(1), slice(first + shift, end + shift), slice(first, end)


def _add_matmul(total: Tensor, maps: Tensor, matrix: Tensor) -> None:
    total = total.flatten(0, 2)
    torch.addmm(total, maps.flatten(0, 2), matrix, out=total)  # torch counts no FLOPs for `addmm_`


def _to_hbwc(maps: Tensor) -> Tensor:
    return maps.permute(2, 0, 3, 1)


def _to_bchw(rows: Tensor) -> Tensor:
    return rows.permute(1, 3, 0, 2).clone(memory_format=torch.channels_last)


def spectral_convolve(layer: Conv2d, x: Tensor, sigma: Tensor, u: Tensor, v: Tensor) -> Tensor:
    """Convolve `x` with `layer.weight / sigma`, where `sigma = u @ W @ v`.

    A convolution is linear in its input and in its weight, so the CPU divides the smaller one.
    W is the weight as an (outputs, height * width * inputs) matrix.
    """
    weight: Tensor = layer.weight
    if is_eager_cpu(x):
        weight, sigma = _SigmaGradient.apply(weight, sigma.detach(), u, v)
        if x.numel() < weight.numel():
            return layer.convolve(x / sigma, weight, layer.bias)
    return layer.convolve(x, weight / sigma, layer.bias)


class _SigmaGradient(Function):
    """Adds d sigma / d W = outer(u, v) to the weight's gradient in place, without forming it."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, sigma: Tensor, *vectors: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*vectors)
        return weight.view_as(weight), sigma.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, grad_sigma: Tensor) -> tuple[Tensor, None, None, None]:
        u, v = ctx.saved_tensors
        grad = grad.contiguous(memory_format=torch.channels_last)
        grad.movedim(1, -1).view(len(u), len(v)).addr_(grad_sigma * u, v)
        return grad, None, None, None


def fused_context_batch_norm(
    pieces: Sequence[Tensor], norm: SyncedBatchNorm, context_eps: float
) -> Sequence[Tensor] | None:
    """Context norm, then the batch norm `norm`, as one scale and shift; None unless CPU training.

    After context norm the mean is 0 and the variance is known, so batch norm needs no second pass.
    `pieces` share one shape, (points, ..., B, C), and are normalised as if they were stacked.
    """
    if not (norm.training and is_eager_cpu(pieces[0])):
        return None
    all_reduce = sum_across_ranks if norm.is_shared else torch.clone
    with torch.no_grad():
        mean, var = _moments(pieces)  # (B, C)
        context_scale = (var + context_eps).rsqrt()
        normed_var = var * context_scale.square()
        points = len(pieces) * pieces[0].numel() // mean.numel()
        # A column of ones carries the number of points through the same all-reduce.
        totals = all_reduce(points * F.pad(normed_var, (0, 1), value=1).sum(0))  # (C + 1,)
        batch_var, count = totals[:-1] / totals[-1], totals[-1]
        norm.update_running_stats(torch.zeros_like(batch_var), batch_var * count / (count - 1))
        batch_scale = (batch_var + norm.eps).rsqrt()
    stats = _NormStats(
        mean, context_scale, normed_var, batch_scale, points, lambda x: all_reduce(x) / count
    )
    result: Sequence[Tensor] = _FusedNorm.apply(stats, norm.weight, norm.bias, *pieces)
    return result


class _NormStats(NamedTuple):
    mean: Tensor  # (B, C), over each image pair's points
    context_scale: Tensor  # (B, C), context norm's 1 / standard deviation
    normed_var: Tensor  # (B, C), the variance after context norm
    batch_scale: Tensor  # (C,), batch norm's 1 / standard deviation
    points: int  # per image pair
    global_mean: Callable[[Tensor], Tensor]  # from this rank's sum to the mean over all ranks


class _FusedNorm(Function):
    """The scale and shift of both norms, with a backward pass through both norms' statistics."""

    @staticmethod
    def forward(
        ctx: Any, stats: _NormStats, weight: Tensor, bias: Tensor, *pieces: Tensor
    ) -> tuple[Tensor, ...]:
        scale = stats.context_scale * stats.batch_scale * weight
        shift = bias - stats.mean * scale
        ctx.stats = stats
        ctx.save_for_backward(scale, *pieces)
        return tuple(torch.addcmul(shift, x, scale) for x in pieces)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        scale, *pieces = ctx.saved_tensors
        mean, context_scale, normed_var, batch_scale, points, global_mean = ctx.stats
        pairs = list(zip(grads, pieces, strict=True))
        sums = [_gradient_sums(grad, x, mean, context_scale) for grad, x in pairs]
        grad_dot_x, grad_sum = torch.stack(sums).sum(0)  # (B, C) each
        batch_dot = grad_dot_x.sum(0)
        via_batch_var = (1 - normed_var) * batch_scale.square() * global_mean(batch_dot)
        # The input's gradient is scale * grad + slope * x + shift.
        slope = -scale * context_scale * (grad_dot_x / points + via_batch_var)
        shift = -scale * grad_sum / points - slope * mean
        grad_pieces = (torch.addcmul(shift, x, slope).addcmul_(grad, scale) for grad, x in pairs)
        return None, batch_scale * batch_dot, grad_sum.sum(0), *grad_pieces


def _moments(pieces: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The (B, C) mean and variance over all the pieces' points, pooled from each piece's own."""
    each = [torch.stack(torch.batch_norm_update_stats(_columns(x), None, None, 0)) for x in pieces]
    means, variances = torch.stack(each, dim=1).unflatten(-1, pieces[0].shape[-2:])
    mean = means.mean(0)
    return mean, (variances + (means - mean).square()).mean(0)


def _gradient_sums(grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    """The sums over the points of `grad * (x - mean) * scale` and of `grad`, as (2, B, C)."""
    # Batch norm's kernel computes these as the gradients of its weight and bias.
    inputs = _columns(grad), _columns(x), None, None, None, mean.flatten(), scale.flatten()
    _, *sums = torch.ops.aten.native_batch_norm_backward(*inputs, True, 0.0, [False, True, True])
    return torch.stack(sums).unflatten(-1, mean.shape)


def _columns(x: Tensor) -> Tensor:
    """Reshape (points, ..., B, C) to (all points, B * C)."""
    return x.flatten(-2).flatten(0, -2).contiguous()


def embed_each(indices: Tensor, table: Tensor) -> Sequence[Tensor]:
    """`F.embedding(rows, table)` for each `rows` of (K, N, B) `indices`.

    The table's gradient is a sum over the K lookups, so the CPU accumulates it in one tensor.
    """
    if not is_eager_cpu(table):
        return [F.embedding(rows, table) for rows in indices]
    result: Sequence[Tensor] = _EmbedEach.apply(table, indices)
    return result


class _EmbedEach(Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, indices: Tensor) -> tuple[Tensor, ...]:
        ctx.indices, ctx.shape = indices, table.shape
        # Once detached, an output is not a view, so the caller may modify it in place.
        return tuple(F.embedding(rows, table).detach() for rows in indices)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        total = grads[0].new_zeros(ctx.shape)
        for rows, grad in zip(ctx.indices, grads, strict=True):
            total.index_add_(0, rows.flatten(), grad.flatten(0, 1))
        return total, None
