"""A convolution that stays fast where the weights are larger than the maps that they meet.

On a CPU, torch rearranges a convolution's weights for each of its three passes, and with few pixels
that takes longer than the arithmetic. A matrix product reads them where they lie.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import Function, once_differentiable
from torch.nn import functional as F

from common.precision import is_eager_cpu

_HEAVY = 2**18  # weights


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
            return self._conv_forward(x, weight, bias)
        result: Tensor = _ByProducts.apply(x, weight, self.padding)
        return result if bias is None else result + bias[:, None, None]

    def _by_products(self, x: Tensor, weight: Tensor) -> bool:
        if not is_eager_cpu(x) or weight.numel() < _HEAVY:
            return False
        plain = (self.stride, self.dilation, self.groups) == ((1, 1), (1, 1), 1)
        return plain and x.numel() // self.in_channels <= 4 * len(weight)


@contextmanager
def recurring(steps: int, *layers: nn.Module) -> Iterator[None]:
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
