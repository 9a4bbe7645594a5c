"""Activation checkpointing: a model trades a second forward pass for memory."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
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


def checkpoint_activations(model: nn.Module, enabled: bool = True) -> None:
    """Turn it on or off for every part of `model`. The gradients are the same either way."""
    for module in model.modules():
        if isinstance(module, Recomputing):
            module.recomputes = enabled
