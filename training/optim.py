"""Learning rates that several scripts share, as functions of the step."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer

from common.errors import UserError
from common.flags import NonNegativeFloat, NonNegativeInt, PositiveInt
from common.private_apis import copy_tensors, prepared_models, prepared_optimizers
from training.loader import Step


@dataclass
class ScheduleOptions:
    """The rate rises to --lr, holds, and falls in a straight line."""

    lr_warmup: NonNegativeInt = 200
    """Steps over which it rises."""
    lr_hold: NonNegativeFloat = 0.5
    """The share of --lr-decay-steps that passes before it starts to fall."""
    lr_decay_steps: PositiveInt | None = None
    """The step at which it reaches its floor. None for the end of the run."""
    lr_floor: NonNegativeFloat = 0.05
    """As a share of --lr. With 1, the rate does not fall."""
    adam_beta2: NonNegativeFloat = 0.99
    """Adam's decay of the squared gradient."""

    def __post_init__(self) -> None:
        if max(self.lr_hold, self.adam_beta2) >= 1:
            raise UserError("--lr-hold and --adam-beta2 must be below 1.")


def linear_decay(step: Step, share: float) -> float:
    """1, and then a straight fall to 0 over this share of the run."""
    return min(1.0, (1 - (step.number - 1) / step.total) / share) if share else 1.0


def scheduled_lr(step: Step, peak: float, options: ScheduleOptions) -> float:
    """Without warm-up and hold, this is the originals' AnnealingStepLR."""
    done = (step.number - 1) / (options.lr_decay_steps or step.total)
    fallen = min(1.0, max(0.0, done - options.lr_hold) / (1 - options.lr_hold))
    risen = min(1.0, step.number / max(1, options.lr_warmup))
    return peak * risen * (1 - fallen * (1 - options.lr_floor))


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
        turned[:] = _channels_last_weights(optimizer)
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


def _channels_last_weights(optimizer: Optimizer) -> Iterator[Tensor]:
    for group in optimizer.param_groups:
        yield from (x for x in group["params"] if x.is_cpu and not x.is_contiguous())


def skip_if_nonfinite(loss: Tensor) -> Tensor:
    """`loss`, for `backward`. If it is not finite, then neither is its gradient, on any process."""
    return loss * (1 + 0 * loss.detach())


def any_nonfinite(tensors: Iterable[Tensor]) -> Tensor:
    """Whether their norm is. One that overflows would spoil Adam's second moment too."""
    return ~nn.utils.get_total_norm(tensors).isfinite()


class NonFiniteGuard:
    """Watches every optimiser and model that Accelerate has prepared."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._optimizers = prepared_optimizers(accelerator)
        self._buffers = [
            buffer for model in prepared_models(accelerator) for buffer in model.buffers()
        ]
        self._before = [buffer.clone() for buffer in self._buffers]
        self._hooks = [o.optimizer.register_step_pre_hook(self._veto) for o in self._optimizers]
        self._scaler_state: dict[str, Any] | None = None

    def begin(self, void: bool = False) -> None:
        """A step begins. A `void` one changes nothing, whatever its gradient."""
        scaler = self._accelerator.scaler
        self._scaler_state = scaler.state_dict() if void and scaler else None
        self._vetoed = torch.full((), void, device=self._accelerator.device)
        copy_tensors(self._before, self._buffers)

    def flags(self) -> dict[str, Tensor | bool]:
        """Whether an update was left out, and whether a running statistic is spoilt."""
        # Under fp16, the scaler does not call an optimiser that it cannot ask to skip.
        uncalled = any(optimizer.step_was_skipped for optimizer in self._optimizers)
        statistics = [buffer for buffer in self._buffers if buffer.is_floating_point()]
        spoilt = any_nonfinite(statistics) if statistics else False
        return {"gradient": uncalled or self._vetoed, "statistic": spoilt}

    def undo(self) -> None:
        """Put the running statistics back as the step found them."""
        copy_tensors(self._buffers, self._before)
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
        self._vetoed = self._vetoed | any_nonfinite(
            p.grad for p in parameters if p.grad is not None
        )
        if optimizer.defaults.get("fused"):
            vars(optimizer)["found_inf"] = self._vetoed.float()  # as a GradScaler tells it to skip
        elif self._vetoed:
            optimizer.zero_grad()  # it passes over a parameter without a gradient
