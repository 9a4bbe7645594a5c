"""torch's fused Adam, spared a copy of every convolution's weights."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


def fused_adam(parameters: Iterable[Tensor], **options: Any) -> Optimizer:
    """`torch.optim.Adam(parameters, fused=True, **options)`, with the same results and state.

    On a CPU its kernel makes a reordered copy for each weight whose channels are last. Adam treats
    every element alike, so during a step such a weight is shown with its axes in memory's order.
    """
    optimizer = torch.optim.Adam(parameters, fused=True, **options)
    turned: list[Tensor] = []

    def turn(source: int, destination: int) -> None:
        for weight in turned:
            for tensor in (weight, weight.grad, *optimizer.state.get(weight, {}).values()):
                if tensor is not None and tensor.ndim == 4:
                    tensor.data = tensor.data.movedim(source, destination)

    def before(*_: Any) -> None:
        turned[:] = _channels_last(optimizer)
        turn(1, -1)

    optimizer.register_load_state_dict_post_hook(_lay_out_state)
    optimizer.register_step_pre_hook(before)
    optimizer.register_step_post_hook(lambda *_: turn(-1, 1))
    return optimizer


def _lay_out_state(optimizer: Optimizer) -> None:
    """The fused kernel pairs elements by their place in memory, whatever layout was stored."""
    for weight, state in optimizer.state.items():
        for name, value in state.items():
            if value.ndim == 4 and value.stride() != weight.stride():
                state[name] = torch.empty_like(weight).copy_(value)


def _channels_last(optimizer: Optimizer) -> Iterator[Tensor]:
    for group in optimizer.param_groups:
        yield from (x for x in group["params"] if x.is_cpu and not x.is_contiguous())
