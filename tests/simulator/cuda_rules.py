"""What CUDA refuses and a CPU allows, and which operators make the host wait for the device."""

import collections
import os
import sys
from pathlib import Path

import torch

ROOT, PID = str(Path(__file__).parents[2]), os.getpid()
LIKE_MPS = bool(os.getenv("SIMULATE_MPS"))

kernels = collections.Counter()
"""How often each operator has run on the device."""
waits = collections.Counter()
"""How often the host has waited for the device, by operator and by the line of ours that did."""
device_generators = set()

PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot"}
PRODUCTS |= {"convolution", "convolution_backward"}
INDEXING = {"index", "_index_put_impl_", "index_put_"}
TAKE_CPU_SCALARS = ("fill_", "masked_fill", "index_fill", "_index_put_impl_", "index_put", "where")
# They return a Python value, size their result by the data, or check a solver's status.
WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_dim"}
WAITING |= {"unique_consecutive", "bincount", "_linalg_eigh", "_linalg_svd"}
# From the documentation of torch.use_deterministic_algorithms.
NOT_DETERMINISTIC = {
    *("histc", "put_", "grid_sampler_2d_backward", "avg_pool3d_backward"),
    *("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward"),
    *("adaptive_max_pool2d_backward", "fractional_max_pool2d_backward"),
    *("upsample_linear1d_backward", "upsample_bilinear2d_backward", "upsample_bicubic2d_backward"),
    *("_upsample_bilinear2d_aa_backward", "_upsample_bicubic2d_aa_backward"),
    *("upsample_trilinear3d_backward", "reflection_pad1d_backward", "reflection_pad3d_backward"),
}


def note_wait(name):
    frame, place = sys._getframe(), "a library"
    while frame:
        path = os.path.abspath(frame.f_code.co_filename)
        ours = path.startswith(ROOT) and path.endswith(".py")
        if ours and "simulator" not in path and "site-packages" not in path:
            place = f"{path.removeprefix(ROOT + os.sep)}:{frame.f_lineno}"
            break
        frame = frame.f_back
    waits[f"{name} {place}"] += 1


def check(op, name, args, kwargs, tensors):
    """Raise where CUDA would, and count the call."""
    if os.getpid() != PID:
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
    kernels[name] += 1
    if name == "copy_":
        target, source, *non_blocking = args
        if target.is_cpu:
            note_wait("read-back")
        elif source.is_cpu and not any(non_blocking):
            note_wait("blocking upload")
        return
    _check_devices(op, name, args, kwargs, tensors)
    _check_dtypes(op, name, args, tensors)
    _check_determinism(op, name, args, tensors)
    if name in WAITING:
        note_wait(name)


def check_result(op, tensor):
    if LIKE_MPS and tensor.is_cuda and tensor.dtype == torch.float64:
        raise TypeError(f"{op} gave float64, which the MPS framework doesn't support")


def _check_devices(op, name, args, kwargs, tensors):
    on_host = [x for x in tensors if x.is_cpu]
    if name in INDEXING:
        if args[0].is_cpu:
            raise RuntimeError("indices should be on the same device as the indexed tensor (cpu)")
        indices = [x for x in args[1] if x is not None]
        on_host = [x for x in on_host if not any(x is index for index in indices)]
        if any(x.is_cpu or x.dtype == torch.bool for x in indices):
            note_wait(name)
    if torch.Tag.pointwise in op.tags or name.startswith(TAKE_CPU_SCALARS):
        written = kwargs.get("out", args[0] if name.endswith("_") else None)
        on_host = [x for x in on_host if x.ndim or x is written]
    if on_host or len({x.device for x in tensors if x.is_cuda}) > 1:
        found = [str(x.device) for x in tensors]
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {found}")
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch._C.Generator) and value._cdata not in device_generators:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")


def _check_dtypes(op, name, args, tensors):
    if name in PRODUCTS or name.startswith("upsample_b"):
        dtypes = {x.dtype for x in tensors}
        if len(dtypes) > 1 or not tensors[0].is_floating_point():
            raise RuntimeError(f"{op} is not implemented on CUDA for {dtypes}")
    if name == "_fused_adam_":
        for four in zip(*args[:4], strict=True):
            if len({(x.dtype, *x.squeeze().stride()) for x in four}) > 1:
                raise RuntimeError("params, grads and moments must have the same dtype and layout")


def _check_determinism(op, name, args, tensors):
    if torch.are_deterministic_algorithms_enabled() and (
        name in NOT_DETERMINISTIC
        or (name == "bincount" and len(tensors) > 1)  # with weights
        or (name == "nll_loss2d_forward" and args[3])  # with a reduction
        or (name == "median" and len(args) > 1)  # with indices
    ):
        raise RuntimeError(f"{name} does not have a deterministic implementation on CUDA")
