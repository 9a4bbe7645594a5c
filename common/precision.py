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


def is_eager_cpu(x: torch.Tensor) -> bool:
    """Whether `x` is worked on by a CPU, in full precision and uncompiled.

    The faster forms that we write by hand are for this case. Elsewhere, the plain form is left to
    cuDNN or to the compiler.
    """
    return x.is_cpu and not (torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"))
