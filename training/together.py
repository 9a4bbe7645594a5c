"""What the processes of a run must settle among themselves, so that none is left waiting."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import TypeVar, cast

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor, distributed

from common.errors import UserError

T = TypeVar("T")


def agree(accelerator: Accelerator, flags: Mapping[str, Tensor | bool]) -> set[str]:
    """The flags that any process raises, for one exchange and one read-back."""
    device = accelerator.device
    votes = torch.zeros(len(flags), device=device)
    for place, flag in enumerate(flags.values()):
        if flag is not False:
            votes[place] = flag
    counts = accelerator.reduce(votes, "sum").tolist()
    return {name for name, count in zip(flags, counts, strict=True) if count}


def least(number: int) -> int:
    """The smallest of the processes' numbers. The hosts settle it, so no device is read."""
    if not distributed.is_initialized():
        return number
    value = torch.tensor(number)
    distributed.all_reduce(value, distributed.ReduceOp.MIN, _hosts(distributed.group.WORLD))
    return int(value)


@cache
def _hosts(world: distributed.ProcessGroup) -> distributed.ProcessGroup:
    on_hosts = distributed.get_backend(world) in ("gloo", "mpi")
    return world if on_hosts else distributed.new_group(backend="gloo")


def on_each(action: Callable[[], T]) -> T:
    """Every process acts, and gets the main one's result. A `UserError` in any is raised in all."""
    outcome: T | UserError
    try:
        outcome = action()
    except UserError as error:
        outcome = error
    outcomes = gather_object([outcome])
    for each in outcomes:
        if isinstance(each, UserError):
            raise each
    return cast(T, outcomes[0])


def on_main(accelerator: Accelerator, action: Callable[[], T]) -> T:
    """As `on_each`, but the main process alone acts, while the others wait."""
    return on_each(action if accelerator.is_main_process else lambda: cast(T, None))
