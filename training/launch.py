"""How this process was started, and the ways of starting it that would silently go wrong."""

import os

import torch
from accelerate import Accelerator, DistributedType

from common.errors import UserError
from common.messages import log

_SEVERAL_CPUS = (
    "`accelerate launch --config_file accelerate_configs/cpu_2_processes.yaml --num_processes N`"
)
_SHARDING = {
    "ACCELERATE_USE_FSDP": "FSDP",  # on a CPU, Accelerate ignores it without a word
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "A parallelism config",
}
_COPIES = {
    "WORLD_SIZE": f"For several on a CPU, set ACCELERATE_USE_CPU=1 and use {_SEVERAL_CPUS}",
    "SLURM_STEP_NUM_TASKS": "Submit slurm/job.sh, which tells srun's tasks of each other",
    "OMPI_COMM_WORLD_SIZE": "Use `accelerate launch` with a file from accelerate_configs/",
}


def has_launcher() -> bool:
    """Whether torchrun or `accelerate launch` started this process."""
    return _by_torchrun() or "ACCELERATE_DYNAMO_MODE" in os.environ  # which the latter always sets


def refuse_sharding(kind: str | None = None) -> None:
    """Refuse `kind`, or what the launcher asks for. That is known before an `Accelerator` is."""
    asked = (kind for name, kind in _SHARDING.items() if os.getenv(name, "").lower() == "true")
    if kind := kind or next(asked, None):
        raise UserError(
            f"{kind} is not supported: checkpoints and evaluation need the whole model in each "
            "process. Launch with a file from accelerate_configs/. --grad-accum saves memory."
        )


def check_launch(accelerator: Accelerator) -> None:
    """Refuse unconnected copies and sharding, and warn of one process in place of several."""
    plain = (DistributedType.NO, DistributedType.MULTI_CPU)
    if accelerator.distributed_type not in plain and not accelerator.multi_device:
        refuse_sharding(accelerator.distributed_type.value)

    counter = next((name for name in _COPIES if name in os.environ), None)
    if counter and (started := int(os.environ[counter])) != accelerator.num_processes:
        raise UserError(
            f"{started} processes were started, but they did not connect, so each would train "
            f"alone. {_COPIES[counter]}. If they are meant as separate runs, set WORLD_SIZE=1."
        )
    if counter == "WORLD_SIZE" or accelerator.num_processes > 1:
        return
    # Accelerate sets a port only when it is asked for several.
    if has_launcher() and "MASTER_PORT" in os.environ:
        log.warning(
            "Accelerate was asked for several processes, but has started one: --cpu and MULTI_CPU "
            f"need mpirun for more. Use {_SEVERAL_CPUS}."
        )
    elif not counter and (tasks := int(os.getenv("SLURM_NTASKS", "1"))) > 1:
        log.warning(f"this job has {tasks} tasks, but one process trains. Submit slurm/job.sh.")
    elif accelerator.device.type != "cpu" and (devices := torch.accelerator.device_count()) > 1:
        log.warning(
            f"one of {devices} GPUs is in use. For all, use `accelerate launch --config_file "
            f"accelerate_configs/multi_gpu_bf16.yaml --num_processes {devices}`."
        )


def own_cores(accelerator: Accelerator) -> int:
    """This process's share of the cores. Launchers set one thread, even if that idles some."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    sharing = int(os.getenv("LOCAL_WORLD_SIZE", accelerator.num_processes))
    if "SLURM_STEP_NUM_TASKS" in os.environ and "SLURM_CPUS_PER_TASK" in os.environ:
        cores = min(cores or 1, int(os.environ["SLURM_CPUS_PER_TASK"]))
        sharing = sharing if _by_torchrun() else 1  # else each process is a task
    return max(1, (cores or 1) // sharing)


def _by_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ
