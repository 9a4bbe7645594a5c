"""For the few products that must not be rounded, whatever the run's precision."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import Function, once_differentiable
from torch.nn import functional as F

from common.private_apis import conv2d_forward

_HEAVY = 2**18  # weights


def is_eager_cpu(x: torch.Tensor) -> bool:
    """Whether `x` is worked on by a CPU, in full precision and uncompiled.

    The faster forms that we write by hand are for this case. Elsewhere, the plain form is left to
    cuDNN or to the compiler.
    """
    return x.is_cpu and not (torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"))


@dataclass
class _Calls:
    most: int
    inputs: list[Tensor] = field(default_factory=list)
    zeros: tuple[Tensor, ...] = ()


class Conv2d(nn.Conv2d):
    """torch's, with the weights stored as the maps are, channels last, so that no call copies them.

    With `fan_in`, it is initialised as a layer with so many inputs to a neuron would be.
    """

    _calls: _Calls | None = None

    def __init__(self, *sizes: Any, fan_in: int = 0, **options: Any) -> None:
        super().__init__(*sizes, **options)
        if fan_in:
            for parameter in self.parameters():
                nn.init.uniform_(parameter, -(fan_in**-0.5), fan_in**-0.5)
        self.weight = nn.Parameter(self.weight.contiguous(memory_format=torch.channels_last))

    def forward(self, x: Tensor) -> Tensor:
        if not (self._by_products(x, self.weight) and x.requires_grad and (calls := self._calls)):
            return self.convolve(x, self.weight, self.bias)
        result = self.convolve(x, self.weight.detach(), self.bias)
        if not calls.inputs:
            shape = calls.most, *result.shape
            calls.zeros = _Zeros.apply(self.weight, calls.inputs, shape, self.padding).unbind()
        calls.inputs.append(x.detach())
        return result + calls.zeros[len(calls.inputs) - 1]

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """With this layer's stride and padding, and weights that were made of its own."""
        if not self._by_products(x, weight):
            return conv2d_forward(self, x, weight, bias)
        result: Tensor = _ByProducts.apply(x, weight, self.padding)
        return result if bias is None else result + bias[:, None, None]

    def _by_products(self, x: Tensor, weight: Tensor) -> bool:
        if not is_eager_cpu(x) or weight.numel() < _HEAVY:
            return False
        plain = (self.stride, self.dilation, self.groups) == ((1, 1), (1, 1), 1)
        return plain and x.numel() // self.in_channels <= 4 * len(weight)


@contextmanager
def batched_weight_gradient(steps: int, *layers: nn.Module) -> Iterator[None]:
    """For convolutions that a loop calls up to `steps` times, on inputs of one shape.

    The weights' gradient is a sum over the calls, so it can be one product over all of them.
    """
    wanted = steps > 1 and torch.is_grad_enabled() and not torch.compiler.is_compiling()
    convolutions = [x for x in layers if wanted and isinstance(x, Conv2d)]
    for layer in convolutions:
        layer._calls = _Calls(steps)
    try:
        yield
    finally:
        for layer in convolutions:
            layer._calls = None


class _ByProducts(Function):
    """A convolution is the sum, over the kernel's rows, of a product with strips of the input.

    With the map's rows outermost, what a kernel row meets is one slice, with no row of padding.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, padding: tuple[int, int]) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.padding = padding
        strips = _strips(x, weight, padding)
        height = len(strips) + 2 * padding[0] - weight.shape[2] + 1
        result = x.new_zeros(height, *strips.shape[1:3], len(weight))
        for taps, read, written in _rows(weight, len(strips), padding):
            _add_product(result[written], strips[read], taps.T)
        return _as_maps(result)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        operands = x, weight, _by_row(gradient).contiguous(), ctx.padding
        to_x = _to_input(*operands) if ctx.needs_input_grad[0] else None
        return to_x, _to_weight(*operands) if ctx.needs_input_grad[1] else None, None


class _Zeros(Function):
    """Added to each call's result, so that all the calls' gradients arrive here together."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, inputs: list[Tensor], shape: Any, padding: Any) -> Tensor:
        ctx.weight, ctx.inputs, ctx.padding = weight, inputs, padding
        return weight.new_zeros(()).expand(shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor, None, None, None]:
        gradient = _by_row(gradients[: len(ctx.inputs)].flatten(0, 1)).contiguous()
        to_weight = _to_weight(torch.cat(ctx.inputs), ctx.weight, gradient, ctx.padding)
        return to_weight, None, None, None


def _to_input(x: Tensor, weight: Tensor, gradient: Tensor, padding: tuple[int, int]) -> Tensor:
    (batch, channels, height, width), kernel = x.shape, weight.shape[3]
    to_strips = x.new_zeros(height, *gradient.shape[1:3], kernel * channels)
    for taps, read, written in _rows(weight, height, padding):
        _add_product(to_strips[read], gradient[written], taps)
    padded = x.new_zeros(height, batch, width + 2 * padding[1], channels)
    for column, part in enumerate(to_strips.chunk(kernel, dim=-1)):
        padded.narrow(2, column, part.shape[2]).add_(part)
    return _as_maps(padded.narrow(2, padding[1], width))


def _to_weight(x: Tensor, weight: Tensor, gradient: Tensor, padding: tuple[int, int]) -> Tensor:
    strips = _strips(x, weight, padding)
    result = torch.empty_like(weight, memory_format=torch.channels_last)
    for taps, read, written in _rows(result, len(strips), padding):
        torch.mm(gradient[written].flatten(0, 2).T, strips[read].flatten(0, 2), out=taps)
    return result


def _strips(x: Tensor, weight: Tensor, padding: tuple[int, int]) -> Tensor:
    """(height, batch, width, kernel * channels): what one row of the kernel meets."""
    padded = F.pad(_by_row(x), (0, 0, padding[1], padding[1]))
    return padded.unfold(2, weight.shape[3], 1).mT.flatten(3).contiguous()


def _rows(
    weight: Tensor, height: int, padding: tuple[int, int]
) -> Iterator[tuple[Tensor, slice, slice]]:
    """Each row of the kernel as a matrix, the rows that it reads, and those that it adds to."""
    outputs = height + 2 * padding[0] - weight.shape[2] + 1
    for shift, row in enumerate(weight.unbind(2), start=-padding[0]):
        first = max(0, -shift)
        end = max(first, min(outputs, height - shift))
        yield row.mT.flatten(1), slice(first + shift, end + shift), slice(first, end)


def _add_product(total: Tensor, maps: Tensor, matrix: Tensor) -> None:
    total = total.flatten(0, 2)
    torch.addmm(total, maps.flatten(0, 2), matrix, out=total)  # torch counts no FLOPs for `addmm_`


def _by_row(maps: Tensor) -> Tensor:
    return maps.permute(2, 0, 3, 1)


def _as_maps(rows: Tensor) -> Tensor:
    return rows.permute(1, 3, 0, 2).clone(memory_format=torch.channels_last)


class _AddsInPlace(Function):
    """Sigma's gradient to the weights is u times v. It joins theirs without ever being formed."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, sigma: Tensor, *vectors: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*vectors)
        return weight.view_as(weight), sigma.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, to_weight: Tensor, to_sigma: Tensor) -> tuple[Tensor, None, None, None]:
        u, v = ctx.saved_tensors
        to_weight = to_weight.contiguous(memory_format=torch.channels_last)
        to_weight.movedim(1, -1).view(len(u), len(v)).addr_(to_sigma * u, v)
        return to_weight, None, None, None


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
    each = [
        torch.stack(torch.batch_norm_update_stats(as_columns(x), None, None, 0)) for x in pieces
    ]
    means, variances = torch.stack(each, dim=1).unflatten(-1, pieces[0].shape[-2:])
    mean = means.mean(0)
    return mean, (variances + (means - mean).square()).mean(0)


def _sums(gradient: Tensor, x: Tensor, mean: Tensor, first: Tensor) -> Tensor:
    """Over each pair's points: of the gradient times the standardised x, and of it alone."""
    _, *sums = torch.ops.aten.native_batch_norm_backward(
        *(as_columns(gradient), as_columns(x), None, None, None, mean.flatten(), first.flatten()),
        *(True, 0.0, [False, True, True]),
    )
    return torch.stack(sums).unflatten(-1, mean.shape)


def as_columns(x: Tensor) -> Tensor:
    """One for each channel of each pair."""
    return x.flatten(-2).flatten(0, -2).contiguous()


def flat_rows(indices: Tensor) -> Tensor:
    batch = indices.shape[-1]
    return indices * batch + torch.arange(batch, device=indices.device)


class _TakeEach(torch.autograd.Function):
    """The ranks' gradients are a sum, so they are added into one tensor, not into one each."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, ranks: Tensor) -> tuple[Tensor, ...]:
        ctx.ranks, ctx.shape = ranks, table.shape
        # Detached, a result is no view, and so may be changed in place.
        return tuple(F.embedding(rows, table).detach() for rows in ranks)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        total = gradients[0].new_zeros(ctx.shape)
        for rows, gradient in zip(ctx.ranks, gradients, strict=True):
            total.index_add_(0, rows.flatten(), gradient.flatten(0, 1))
        return total, None
