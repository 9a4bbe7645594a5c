"""Running on several processes: collectives that keep ranks in step, and checks of the launch."""

import os
from collections.abc import Callable, Mapping
from functools import cache
from typing import TypeVar, cast

import torch
from accelerate import Accelerator, DistributedType
from accelerate.utils import gather_object
from torch import Tensor, distributed

from common.errors import UserError
from common.logging import log

T = TypeVar("T")

_SEVERAL_CPUS = (
    "`accelerate launch --config_file accelerate_configs/cpu_2_processes.yaml --num_processes N`"
)
_SHARDING = {
    "ACCELERATE_USE_FSDP": "FSDP",  # on a CPU, Accelerate ignores it without a word
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "A parallelism config",
}
# Each variable that holds a process count, and what to do if those processes did not connect.
_ADVICE = {
    "WORLD_SIZE": f"For several on a CPU, set ACCELERATE_USE_CPU=1 and use {_SEVERAL_CPUS}",
    "SLURM_STEP_NUM_TASKS": "Submit slurm/job.sh, which tells srun's tasks of each other",
    "OMPI_COMM_WORLD_SIZE": "Use `accelerate launch` with a file from accelerate_configs/",
}


def any_across_ranks(accelerator: Accelerator, flags: Mapping[str, Tensor | bool]) -> set[str]:
    """The names of the flags that are true on any rank, with one all-reduce and one read-back."""
    device = accelerator.device
    votes = torch.zeros(len(flags), device=device)
    for index, flag in enumerate(flags.values()):
        if flag is not False:
            votes[index] = flag
    counts = accelerator.reduce(votes, "sum").tolist()
    return {name for name, count in zip(flags, counts, strict=True) if count}


def min_across_ranks(number: int) -> int:
    """The minimum over the ranks. It is reduced on the CPUs, so nothing waits for a device."""
    if not distributed.is_initialized():
        return number
    value = torch.tensor(number)
    distributed.all_reduce(value, distributed.ReduceOp.MIN, _cpu_group(distributed.group.WORLD))
    return int(value)


@cache
def _cpu_group(world: distributed.ProcessGroup) -> distributed.ProcessGroup:
    on_cpu = distributed.get_backend(world) in ("gloo", "mpi")
    return world if on_cpu else distributed.new_group(backend="gloo")


def run_on_all_ranks(action: Callable[[], T]) -> T:
    """Call `action` on every rank, and return rank 0's result. Any `UserError` is raised on all."""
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


def run_on_main_rank(accelerator: Accelerator, action: Callable[[], T]) -> T:
    """Call `action` on rank 0 while the others wait. All get its result, or its `UserError`."""
    return run_on_all_ranks(action if accelerator.is_main_process else lambda: cast(T, None))


def has_launcher() -> bool:
    """Whether torchrun or `accelerate launch` started this process."""
    return _by_torchrun() or "ACCELERATE_DYNAMO_MODE" in os.environ  # Accelerate always sets it


def refuse_sharding(kind: str | None = None) -> None:
    """Refuse sharded training: `kind`, or else any that the launcher's environment asks for."""
    asked = (kind for name, kind in _SHARDING.items() if os.getenv(name, "").lower() == "true")
    kind = kind or next(asked, None)
    if kind:
        raise UserError(
            f"{kind} is not supported: checkpoints and evaluation need the whole model in each "
            "process. Launch with a file from accelerate_configs/. --grad-accum saves memory."
        )


def check_launch(accelerator: Accelerator) -> None:
    """Refuse sharding and unconnected processes, and warn if one runs instead of several."""
    plain = (DistributedType.NO, DistributedType.MULTI_CPU)
    if accelerator.distributed_type not in plain and not accelerator.multi_device:
        refuse_sharding(accelerator.distributed_type.value)

    counter = next((name for name in _ADVICE if name in os.environ), None)
    started = int(os.environ[counter]) if counter else accelerator.num_processes
    if counter and started != accelerator.num_processes:
        raise UserError(
            f"{started} processes were started, but they did not connect, so each would train "
            f"alone. {_ADVICE[counter]}. If they are meant as separate runs, set WORLD_SIZE=1."
        )
    if counter == "WORLD_SIZE" or accelerator.num_processes > 1:
        return
    tasks = 1 if counter else int(os.getenv("SLURM_NTASKS", "1"))
    devices = 1 if accelerator.device.type == "cpu" else torch.accelerator.device_count()
    # Accelerate sets a port only when it is asked for several.
    if has_launcher() and "MASTER_PORT" in os.environ:
        log.warning(
            "Accelerate was asked for several processes, but has started one: --cpu and MULTI_CPU "
            f"need mpirun for more. Use {_SEVERAL_CPUS}."
        )
    elif tasks > 1:
        log.warning(f"this job has {tasks} tasks, but one process trains. Submit slurm/job.sh.")
    elif devices > 1:
        log.warning(
            f"one of {devices} GPUs is in use. For all, use `accelerate launch --config_file "
            f"accelerate_configs/multi_gpu_bf16.yaml --num_processes {devices}`."
        )


def cores_per_process(accelerator: Accelerator) -> int:
    """The CPU cores available to this process. Launchers set one thread, leaving cores idle."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    sharing = int(os.getenv("LOCAL_WORLD_SIZE", accelerator.num_processes))
    if "SLURM_STEP_NUM_TASKS" in os.environ and "SLURM_CPUS_PER_TASK" in os.environ:
        cores = min(cores or 1, int(os.environ["SLURM_CPUS_PER_TASK"]))
        sharing = sharing if _by_torchrun() else 1  # else each process is a task
    return max(1, (cores or 1) // sharing)


def _by_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ
