"""For the few products that must not be rounded, whatever the run's precision."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Neither autocast nor TF32, each of which keeps three digits or fewer."""
    matmul = torch.backends.cuda.matmul
    if rounding := device.type == "cuda" and matmul.fp32_precision == "tf32":
        matmul.allow_tf32 = False
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        if rounding:
            matmul.allow_tf32 = True
