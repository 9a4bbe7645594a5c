"""Keeps a step whose loss or gradient is not finite from changing the model.

The decision is made on the device, from gradients that all processes share. So they all decide
alike, and none has to wait for a number before its optimiser steps.
"""

from collections.abc import Iterable
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer


def guarded(loss: Tensor) -> Tensor:
    """`loss`, for `backward`. If it is not finite, then neither is its gradient, on any process."""
    return loss * (1 + 0 * loss.detach())


def not_finite(tensors: Iterable[Tensor]) -> Tensor:
    """Whether their norm is. One that overflows would spoil Adam's second moment too."""
    return ~nn.utils.get_total_norm(tensors).isfinite()


class Guard:
    """Watches every optimiser and model that Accelerate has prepared."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._optimizers = accelerator._optimizers
        self._buffers = [buffer for model in accelerator._models for buffer in model.buffers()]
        self._before = [buffer.clone() for buffer in self._buffers]
        self._hooks = [o.optimizer.register_step_pre_hook(self._veto) for o in self._optimizers]
        self._scaler_state: dict[str, Any] | None = None

    def begin(self, void: bool = False) -> None:
        """A step begins. A `void` one changes nothing, whatever its gradient."""
        scaler = self._accelerator.scaler
        self._scaler_state = scaler.state_dict() if void and scaler else None
        self._vetoed = torch.full((), void, device=self._accelerator.device)
        if self._buffers:
            torch._foreach_copy_(self._before, self._buffers)

    def flags(self) -> dict[str, Tensor | bool]:
        """Whether an update was left out, and whether a running statistic is spoilt."""
        # Under fp16, the scaler does not call an optimiser that it cannot ask to skip.
        uncalled = any(optimizer.step_was_skipped for optimizer in self._optimizers)
        statistics = [buffer for buffer in self._buffers if buffer.is_floating_point()]
        spoilt = not_finite(statistics) if statistics else False
        return {"gradient": uncalled or self._vetoed, "statistic": spoilt}

    def undo(self) -> None:
        """Put the running statistics back as the step found them."""
        if self._buffers:
            torch._foreach_copy_(self._buffers, self._before)
        if self._scaler_state:
            self._accelerator.scaler.load_state_dict(self._scaler_state)

    def close(self) -> None:
        """Leave the optimisers as they were."""
        for hook in self._hooks:
            hook.remove()
        for optimizer in self._optimizers:
            vars(optimizer.optimizer).pop("found_inf", None)

    def _veto(self, optimizer: Optimizer, *_: Any) -> None:
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        # Once one update of a step is left out, so are those after it.
        self._vetoed = self._vetoed | not_finite(p.grad for p in parameters if p.grad is not None)
        if optimizer.defaults.get("fused"):
            vars(optimizer)["found_inf"] = self._vetoed.float()  # as a GradScaler tells it to skip
        elif self._vetoed:
            optimizer.zero_grad()  # it passes over a parameter without a gradient
