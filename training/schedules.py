"""Learning rates that several scripts share, as functions of the step."""

from dataclasses import dataclass

from common.errors import UserError
from common.flags import Amount, Count, Whole
from training.batches import Step


@dataclass
class RateOptions:
    """The rate rises to --lr, holds, and falls in a straight line."""

    lr_warmup: Whole = 200
    """Steps over which it rises."""
    lr_hold: Amount = 0.5
    """The share of --lr-decay-steps that passes before it starts to fall."""
    lr_decay_steps: Count | None = None
    """The step at which it reaches its floor. None for the end of the run."""
    lr_floor: Amount = 0.05
    """As a share of --lr. With 1, the rate does not fall."""
    adam_beta2: Amount = 0.99
    """Adam's decay of the squared gradient."""

    def __post_init__(self) -> None:
        if max(self.lr_hold, self.adam_beta2) >= 1:
            raise UserError("--lr-hold and --adam-beta2 must be below 1.")


def closing_fall(step: Step, share: float) -> float:
    """1, and then a straight fall to 0 over this share of the run."""
    return min(1.0, (1 - (step.number - 1) / step.total) / share) if share else 1.0


def learning_rate(step: Step, peak: float, options: RateOptions) -> float:
    """Without warm-up and hold, this is the originals' AnnealingStepLR."""
    done = (step.number - 1) / (options.lr_decay_steps or step.total)
    fallen = min(1.0, max(0.0, done - options.lr_hold) / (1 - options.lr_hold))
    risen = min(1.0, step.number / max(1, options.lr_warmup))
    return peak * risen * (1 - fallen * (1 - options.lr_floor))
