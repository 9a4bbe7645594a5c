"""Hand-written CPU fast paths, kept apart so that each network reads like its paper.

Each equals a plain PyTorch form up to rounding, which `tests/models/test_fast_paths.py` checks.
A backward pass that is itself to be differentiated runs with gradients enabled, and then uses the
plain form. You can skip this file unless you are working on speed.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import Function
from torch.nn import functional as F
from torch.nn.grad import conv2d_input, conv2d_weight

from common.private_apis import conv2d_forward, has_hooks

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


class _ChannelsLast(nn.Module):
    """A convolution that computes with a channels-last weight, which is how its input is laid out.

    The parameter itself is contiguous, as `parameters_to_vector` and safetensors need it to be.
    """

    weight: Tensor
    _copy: Tensor | None = None

    def channels_last_weight(self) -> Tensor:
        """The weight, or a differentiable copy of it if it is not stored channels-last."""
        copy = self._copy
        return self.weight.contiguous(memory_format=torch.channels_last) if copy is None else copy


def use_channels_last(model: nn.Module) -> None:
    """Store convolution weights channels-last, which saves a large model's time and memory.

    Call it before you build the optimiser. The results do not change, but `parameters_to_vector`
    and `safetensors.torch.save` refuse such weights. `save_pretrained` takes them.
    """
    for layer in model.modules():
        if isinstance(layer, _ChannelsLast):
            layer.weight.data = layer.channels_last_weight().data


@contextmanager
def weights_copied_once(*modules: nn.Module) -> Iterator[None]:
    """Wrap a loop over `modules`, so that a convolution's calls share one channels-last weight."""
    inside = [] if torch.compiler.is_compiling() else [x for m in modules for x in m.modules()]
    layers = [x for x in inside if isinstance(x, _ChannelsLast) and x._copy is None]
    try:
        for layer in layers:
            if not has_hooks(layer):  # a hook may set the weight, as pruning does
                vars(layer)["_copy"] = layer.channels_last_weight()  # never a new parameter
        yield
    finally:
        for layer in layers:
            layer._copy = None


class ConvTranspose2d(nn.ConvTranspose2d, _ChannelsLast):
    """`nn.ConvTranspose2d` for channels-last feature maps."""

    def forward(self, x: Tensor, output_size: list[int] | None = None) -> Tensor:
        if output_size is not None:
            return super().forward(x, output_size)
        options: Any = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return F.conv_transpose2d(x, self.channels_last_weight(), self.bias, *options)


@dataclass
class _LoopCalls:
    """The calls of one convolution inside `batched_weight_gradient`."""

    max_calls: int
    inputs: list[Tensor] = field(default_factory=list)
    zeros: tuple[Tensor, ...] = ()


class Conv2d(nn.Conv2d, _ChannelsLast):
    """`nn.Conv2d` for channels-last feature maps.

    On the CPU, a large layer on a small input runs as matmuls. If `fan_in` is given, the
    initialisation uses it in place of the layer's own.
    """

    _calls: _LoopCalls | None = None

    def __init__(self, *sizes: Any, fan_in: int = 0, **options: Any) -> None:
        super().__init__(*sizes, **options)
        if fan_in:
            for parameter in self.parameters():
                nn.init.uniform_(parameter, -(fan_in**-0.5), fan_in**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        calls, weight = self._calls, self.channels_last_weight()
        if not (self._uses_matmul(x, weight) and x.requires_grad and calls):
            return self.convolve(x, weight, self.bias)
        # Inside `batched_weight_gradient`, the weight gets its gradient through the added zeros.
        result = self._matmul(x, weight, self.bias, collected=True)
        if not calls.inputs:
            shape = calls.max_calls, *result.shape
            calls.zeros = _Collector.apply(weight, calls.inputs, shape, self.padding).unbind()
        calls.inputs.append(x.detach())
        return result + calls.zeros[len(calls.inputs) - 1]

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Convolve with this layer's stride and padding, but with the given weight and bias."""
        if not self._uses_matmul(x, weight):
            return conv2d_forward(self, x, weight, bias)
        return self._matmul(x, weight, bias, collected=False)

    def _matmul(self, x: Tensor, weight: Tensor, bias: Tensor | None, collected: bool) -> Tensor:
        result: Tensor = _MatmulConv.apply(x, weight, self.padding, collected)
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
    convolutions = [x for x in layers if enabled and isinstance(x, Conv2d) and not has_hooks(x)]
    for layer in convolutions:
        layer._calls = _LoopCalls(steps)
    try:
        with weights_copied_once(*layers):
            yield
    finally:
        for layer in convolutions:
            layer._calls = None


class _MatmulConv(Function):
    """A convolution as a sum, over the kernel's rows, of matmuls with strips of the input.

    With the height axis outermost, each kernel row reads one slice and needs no padding rows.
    If `collected`, the weight's gradient is left to a `_Collector`.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, padding: Any, collected: bool) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.padding, ctx.collected = padding, collected
        strips = _strips(x, weight, padding)
        height = len(strips) + 2 * padding[0] - weight.shape[2] + 1
        result = x.new_zeros(height, *strips.shape[1:3], len(weight))  # (H', B, W', C')
        for taps, read, written in _kernel_rows(weight, len(strips), padding):
            _add_matmul(result[written], strips[read], taps.T)
        return _to_bchw(result)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        x, weight = ctx.saved_tensors
        for_x, for_weight = ctx.needs_input_grad[:2]
        if torch.is_grad_enabled():
            grad_x = conv2d_input(x.shape, weight, grad, padding=ctx.padding)
            grad_weight = conv2d_weight(x, weight.shape, grad, padding=ctx.padding)
            return grad_x, grad_weight, None, None
        operands = x, weight, _to_hbwc(grad).contiguous(), ctx.padding
        grad_x = _input_grad(*operands) if for_x else None
        grad_weight = _weight_grad(*operands) if for_weight and not ctx.collected else None
        return grad_x, grad_weight, None, None


class _Collector(Function):
    """Zeros to add to each call's output, so that all the calls' gradients arrive here together."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, inputs: list[Tensor], shape: Any, padding: Any) -> Tensor:
        ctx.weight, ctx.inputs, ctx.padding = weight, inputs, padding
        return weight.new_zeros(()).expand(shape)

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor | None, None, None, None]:
        if torch.is_grad_enabled():  # each call has returned its own, differentiable term
            return None, None, None, None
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


def spectral_convolve(
    layer: Conv2d, x: Tensor, weight: Tensor, sigma: Tensor, u: Tensor, v: Tensor
) -> Tensor:
    """Apply `layer` to `x` with `weight / sigma`, where `sigma = u @ W @ v`.

    A convolution is linear in its input and in its weight, so the CPU divides the smaller one.
    W is the weight as an (outputs, height * width * inputs) matrix.
    """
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
    def backward(ctx: Any, grad: Tensor, grad_sigma: Tensor) -> tuple[Tensor, None, None, None]:
        u, v = ctx.saved_tensors
        if torch.is_grad_enabled():
            outer = torch.outer(grad_sigma * u, v).view_as(grad.movedim(1, -1))
            return grad + outer.movedim(-1, 1), None, None, None
        grad = grad.contiguous(memory_format=torch.channels_last)
        grad.movedim(1, -1).view(len(u), len(v)).addr_(grad_sigma * u, v)
        return grad, None, None, None
