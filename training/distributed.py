"""Running on several processes: collectives that keep ranks in step, and checks of the launch."""

import json
import os
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import count
from typing import TypeVar, cast

import psutil
import torch
from accelerate import Accelerator, DistributedType, PartialState
from accelerate.utils import gather_object
from torch import Tensor, distributed

from common.errors import UserError
from common.logging import log

T = TypeVar("T")

_MAX_DEFAULT_WORKERS = 32  # each holds two batches in shared memory
_POLL_SECONDS = 0.02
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
    """The names of the flags that are true on any rank. Only a tensor waits for its device."""
    raised = gather_on_hosts([name for name, flag in flags.items() if flag])
    return {name for names in raised for name in names}


def min_across_ranks(number: int) -> int:
    """The minimum over the ranks, found without waiting for a device."""
    return min(gather_on_hosts(int(number)))


def gather_on_hosts(value: T) -> list[T]:
    """Every rank's value, which is a small one that JSON can hold.

    NCCL would wait for the GPU, and a gloo group beside it may bind to loopback, where other nodes
    cannot reach it. So GPU ranks use a key-value store.
    """
    if not distributed.is_initialized():
        return [value]
    rank, ranks = distributed.get_rank(), range(distributed.get_world_size())
    if distributed.get_backend() in ("gloo", "mpi"):  # these also notice at once if a rank has died
        values = [value for _ in ranks]
        distributed.all_gather_object(values, value)
        return values
    store, turns = _store("gather", distributed.group.WORLD)
    turn = next(turns)
    store.set(f"{turn}/{rank}", json.dumps(value))
    texts = store.multi_get([f"{turn}/{each}" for each in ranks])  # it waits for all of them
    store.delete_key(f"{turn - 1}/{rank}")  # every rank has read that one by now
    return [json.loads(text) for text in texts]


@cache
def _store(use: str, world: distributed.ProcessGroup) -> tuple[distributed.Store, Iterator[int]]:
    """A new key-value store that the ranks share, and a counter.

    Rank 0 hosts it. torchrun's store is not used, since it ends with the launcher, which is just
    when the ranks must agree to save and stop.
    """
    group_store = world.get_group_store()
    if os.getenv("TORCHELASTIC_USE_AGENT_STORE") != "True":  # then rank 0 hosts the group's own
        name = run_on_all_ranks(secrets.token_hex)  # a file store may outlive a restart
        return distributed.PrefixStore(f"{use}-{name}", group_store), count()
    host, timeout = os.environ["MASTER_ADDR"], group_store.timeout  # type: ignore[attr-defined]
    connect = partial(distributed.TCPStore, host, timeout=timeout, wait_for_workers=False)
    server = connect(0, is_master=True) if world.rank() == 0 else None  # on any free port
    port = run_on_all_ranks(lambda: server.port if server else 0)
    return server or connect(port), count()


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


def run_while_others_wait(accelerator: Accelerator, action: Callable[[], T]) -> T:
    """`run_on_main_rank` for slow work, such as an export: the others wait with no time limit.

    They must wait even if nothing is left for them to do, since Slurm ends a job's last tasks soon
    after its first has exited.
    """
    if not distributed.is_initialized() or distributed.get_backend() == "mpi":  # MPI has no limit
        return run_on_main_rank(accelerator, action)
    store, turns = _store("wait", distributed.group.WORLD)
    done = str(next(turns))

    def act() -> T:
        try:
            return action()
        finally:
            store.set(done, "")

    while not (accelerator.is_main_process or store.check([done])):
        time.sleep(_POLL_SECONDS)
    return run_on_main_rank(accelerator, act)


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


def match_local_rank_to_device(accelerator: Accelerator) -> None:
    """Make the local rank name this process's GPU, as Accelerate's barrier and DDP assume.

    The two differ if each process sees only its own GPU, as with Slurm's `--gpus-per-task=1`.
    """
    if accelerator.multi_device and accelerator.device.index is not None:
        for state in (PartialState(), accelerator.state):
            state.local_process_index = accelerator.device.index


def cores_per_process(accelerator: Accelerator) -> int:
    """This process's share of the cores that its affinity, container and Slurm job allow."""
    from joblib import cpu_count

    cores, sharing = cpu_count(), int(os.getenv("LOCAL_WORLD_SIZE", accelerator.num_processes))
    if "SLURM_STEP_NUM_TASKS" in os.environ and "SLURM_CPUS_PER_TASK" in os.environ:
        cores = min(cores, int(os.environ["SLURM_CPUS_PER_TASK"]))
        sharing = sharing if _by_torchrun() else 1  # else each process is a task
    return max(1, cores // sharing)


def default_threads(accelerator: Accelerator) -> int:
    """One thread for each of this process's cores, or fewer if the user set `OMP_NUM_THREADS`."""
    asked = os.getenv("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked == "1" and has_launcher():  # their default, which leaves cores idle; or the user's?
        asked = ""
        with suppress(psutil.Error):
            asked = psutil.Process(os.getppid()).environ().get("OMP_NUM_THREADS", "")
    cores = cores_per_process(accelerator)
    return min(cores, int(asked) or cores) if asked.isdecimal() else cores


def default_workers(accelerator: Accelerator) -> int:
    """Loader workers for an accelerator: all of this process's cores but the one that drives it."""
    return max(1, min(cores_per_process(accelerator) - 1, _MAX_DEFAULT_WORKERS))


def _by_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ
