"""A simulated CUDA device for a CPU-only torch. See docs/devices.md.

    PYTHONPATH=tests/simulator python train_vae.py --preset tiny

Tensors really carry the CUDA dispatch key, so torch's CUDA autocast, GradScaler and foreach paths
run, and so do Accelerate's CUDA branches. Their memory is the host's: a kernel checks CUDA's rules,
and then runs the CPU's kernel. "nccl" is gloo that refuses CPU tensors. With SIMULATE_MPS=1 the
device also has no float64, and its tensors claim to be on MPS.
"""

from cuda_shim import shim

# isort: split
import os
import warnings

import cuda_rules as rules
import torch
import torch._dynamo  # it takes note of torch.cuda's functions, so before they are replaced
from torch import Tensor, distributed

CPU = -1
# These have no kernel of the CPU's own, but decide by the device what to call.
ALSO_WRAPPED = {"copy_", "convolution", "convolution_backward", "resize_", "set_"}
_libraries = {space: torch.library.Library(space, "IMPL") for space in ("aten", "c10d")}


def install():
    warnings.filterwarnings("ignore", "Warning only once for all operators|barrier")
    _install_kernels()
    _install_cuda_module()
    _install_nccl()
    torch.autograd.set_multithreading_enabled(False)
    if rules.LIKE_MPS:
        Tensor.is_mps = property(lambda x: x.is_cuda)


def _tensors_in(values):
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors_in(value)
        elif isinstance(value, Tensor):
            yield value


def _install_kernels():
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, name = full_name.partition("::")
        if space not in _libraries or "barrier" in name:
            continue
        if torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CPU") or name in ALSO_WRAPPED:
            base, _, overload = name.partition(".")
            op = getattr(getattr(getattr(torch.ops, space), base), overload or "default")
            _libraries[space].m.impl(name, "CUDA", _kernel(op, base), False)
    _libraries["aten"].impl("_thnn_fused_lstm_cell", _lstm_cell, "CUDA")
    _libraries["aten"].impl("_thnn_fused_lstm_cell_backward_impl", _lstm_cell_backward, "CUDA")


def _kernel(op, name):
    """`op` for the device: its arguments are relabelled as the CPU's while it runs."""

    def run(*args, **kwargs):
        tensors = [*_tensors_in([*args, *kwargs.values()])]
        rules.check(op, name, args, kwargs, tensors)
        moved = {x._cdata: x.device.index for x in tensors if x.is_cuda}
        storages = [x for x in args if isinstance(x, torch.UntypedStorage) and x.is_cuda]
        index = next(iter(moved.values()), shim.get_current())
        asked = kwargs.get("device")
        if asked:
            index = index if asked.index is None else asked.index
            kwargs["device"] = torch.device("cpu")
        for pointer in moved:
            shim.move(pointer, CPU)
        for storage in storages:
            shim.move_storage(storage._cdata, CPU)
        try:
            with torch._C._AutoDispatchBelowADInplaceOrView():
                result = _compute(op, name, args, kwargs, tensors)
        finally:
            for pointer, old in moved.items():
                shim.move(pointer, old)
            for storage in storages:
                shim.move_storage(storage._cdata, index)
        for x in _tensors_in([result]):
            if not any(x is given for given in tensors):
                shim.move(x._cdata, index)
            rules.check_result(op, x)
        return result

    return run


def _compute(op, name, args, kwargs, tensors):
    if name in rules.PRODUCTS and tensors[0].element_size() == 2 and not op._schema.is_mutable:
        # Tensor cores accumulate 16-bit products in float32.
        wide = op(*(x.float() if isinstance(x, Tensor) else x for x in args), **kwargs)
        if isinstance(wide, Tensor):
            return wide.to(tensors[0].dtype)
        return tuple(x if x is None else x.to(tensors[0].dtype) for x in wide)
    if name in ("_softmax", "_log_softmax") and args[2]:  # from 16 bits to 32, which a CPU lacks
        return op(args[0].float(), args[1], False)
    if name.endswith("softmax_backward_data") and args[3] != args[0].dtype:
        return op(*args[:3], args[0].dtype).to(args[3])
    result = op(*args, **kwargs)
    if op.namespace == "c10d":  # gloo's threads must be done before the tensors are relabelled
        distributed.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
    return result


def _lstm_cell(inputs, hidden, cell, input_bias=None, hidden_bias=None):
    if cell.dtype != inputs.dtype:
        raise RuntimeError(f"expected scalar type {inputs.dtype} but found {cell.dtype}")
    gates = (inputs + hidden + (0 if input_bias is None else input_bias + hidden_bias)).float()
    i, f, g, o = gates.chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    new = f * cell + i * g
    return tuple(x.to(cell.dtype) for x in (o * new.tanh(), new, torch.cat([i, f, g, o], 1)))


def _lstm_cell_backward(to_h, to_c, cell, new, gates, has_bias):
    i, f, g, o = gates.float().chunk(4, 1)
    to_h, tanh = 0 if to_h is None else to_h.float(), new.float().tanh()
    to_c = to_h * o * (1 - tanh**2) + (0 if to_c is None else to_c)
    parts = [to_c * g * i * (1 - i), to_c * cell * f * (1 - f), to_c * i * (1 - g * g)]
    to_gates = torch.cat([*parts, to_h * tanh * o * (1 - o)], 1).to(cell.dtype)
    return to_gates, (to_c * f).to(cell.dtype), to_gates.sum(0) if has_bias else None


class _AnyGenerator(type(torch._C.Generator)):
    def __instancecheck__(cls, value):
        return isinstance(value, torch._C.Generator)


class _Generator(torch._C.Generator, metaclass=_AnyGenerator):
    """A generator of the CPU, of which the rules remember whether it was made for the device."""

    def __new__(cls, device="cpu"):
        generator = torch._C.Generator()
        rules.device_generators.discard(generator._cdata)
        if torch.device(device).type == "cuda":
            rules.device_generators.add(generator._cdata)
        return generator


def _device_count():
    return int(os.getenv("SIMULATED_GPUS", "1"))


def _set_device(device):
    shim.set_current(device if isinstance(device, int) else torch.device(device).index or 0)


def _install_cuda_module():
    def returning(value):
        return lambda *_, **__: value

    state, plain_clone = torch.zeros(16, dtype=torch.uint8), torch.UntypedStorage.clone
    do_nothing = ["_lazy_init", "init", "empty_cache", "manual_seed", "manual_seed_all"]
    do_nothing += ["set_rng_state", "set_rng_state_all", "reset_peak_memory_stats"]
    vars(torch.cuda).update(
        dict.fromkeys(do_nothing, returning(None)),
        is_available=returning(True),
        is_initialized=returning(True),
        is_bf16_supported=returning(True),
        is_current_stream_capturing=returning(False),
        device_count=_device_count,
        get_device_name=returning("simulated"),
        get_device_capability=returning((9, 0)),
        max_memory_allocated=returning(0),
        get_rng_state=returning(state),
        get_rng_state_all=lambda: [state] * _device_count(),
        set_device=_set_device,
        current_device=lambda: shim.get_current(),
        _exchange_device=lambda _: shim.get_current(),
        _maybe_exchange_device=lambda _: shim.get_current(),
        synchronize=lambda *_: rules.note_wait("synchronize"),
    )
    torch.accelerator.device_count = lambda: _device_count()
    torch.Generator = _Generator

    def clone(storage):
        if not storage.is_cuda:
            return plain_clone(storage)
        bytes_ = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return bytes_.clone().untyped_storage()

    torch.UntypedStorage.clone = clone


def _install_nccl():
    start, barrier = distributed.init_process_group, distributed.barrier

    def init_process_group(backend=None, device_id=None, **options):
        start("gloo", **options)

    def checked_barrier(*_, device_ids=(), **__):
        if max(device_ids, default=0) >= _device_count():
            raise RuntimeError("CUDA error: invalid device ordinal")
        return barrier()

    def refuse_group(*_, **__):
        raise RuntimeError("a gloo group beside NCCL binds to loopback across nodes")

    def on_device_only(collective):
        def checked(*args, **kwargs):
            if any(x.is_cpu for x in _tensors_in(args)):
                raise RuntimeError("No backend type associated with device type cpu")
            return collective(*args, **kwargs)

        return checked

    distributed.init_process_group, distributed.barrier = init_process_group, checked_barrier
    distributed.get_backend, distributed.new_group = lambda group=None: "nccl", refuse_group
    distributed.Logger.set_runtime_stats_and_log = lambda self: None  # it times with CUDA events
    distributed.distributed_c10d._get_object_coll_device = lambda *_: f"cuda:{shim.get_current()}"
    for name in ("all_reduce", "broadcast", "all_gather", "all_gather_into_tensor", "reduce"):
        setattr(distributed, name, on_device_only(getattr(distributed, name)))
