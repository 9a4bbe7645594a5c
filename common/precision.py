"""A context for the few matmuls that need full float32, whatever the run's precision."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Disable autocast and TF32 matmuls, which each keep at most three significant digits."""
    matmul = torch.backends.cuda.matmul
    uses_tf32 = device.type == "cuda" and matmul.fp32_precision == "tf32"
    if uses_tf32:
        matmul.allow_tf32 = False
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        if uses_tf32:
            matmul.allow_tf32 = True
