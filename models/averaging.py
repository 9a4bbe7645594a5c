"""A running average of a model's weights."""

import torch
from torch import nn


@torch.no_grad()
def update_average(average: nn.Module, model: nn.Module, decay: float, step: int) -> None:
    """Move `average` towards `model`, buffers too. Early on it forgets faster (step from 1).

    It keeps no count of its own, so that its weights are all there is to save.
    """
    share = 1 - min(decay, (step - 1) / (step + 9))
    ours, theirs = ([*m.parameters(), *m.buffers()] for m in (average, model))
    for old, new in zip(ours, theirs, strict=True):
        if old.is_floating_point():
            old.lerp_(new, share)
        else:
            old.copy_(new)
