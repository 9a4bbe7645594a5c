"""Activation checkpointing: a model trades a second forward pass for memory."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

T = TypeVar("T")


class Recomputing(nn.Module):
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
        if isinstance(module, Recomputing):
            module.recomputes = enabled
