"""Readies a process for a run: checks of the launch, threads, seed and messages."""

import os

import torch
from accelerate import Accelerator, DistributedType

from common.errors import UserError
from common.messages import counted, log
from training.options import Options
from training.transcript import start_transcript

_DATA_PARALLEL = (DistributedType.NO, DistributedType.MULTI_CPU)


def set_up(accelerator: Accelerator, cfg: Options) -> None:
    """Call this first, before the data is opened or the model built."""
    start_transcript(accelerator.is_main_process)
    _check_launch(accelerator, cfg)

    # Launchers set one thread a process, however many cores that leaves idle.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    local_processes = int(os.environ.get("LOCAL_WORLD_SIZE", accelerator.num_processes))
    torch.set_num_threads(cfg.threads or max(1, (cores or 1) // local_processes))

    torch.manual_seed(cfg.seed % 2**64)  # for the first weights; every later draw is keyed
    torch.backends.cudnn.benchmark = not cfg.deterministic
    if cfg.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    # An environment variable would otherwise override the constructor's argument.
    accelerator.gradient_accumulation_steps = cfg.grad_accum

    device = accelerator.device.type
    precision = "float32" if accelerator.mixed_precision == "no" else accelerator.mixed_precision
    if precision == "fp16" and device == "cpu":
        log.warning("fp16 needs a GPU: this run is in float32")
        precision = "float32"
    log.info(
        f"device {device}, {counted(accelerator.num_processes, 'process')} of "
        f"{counted(torch.get_num_threads(), 'thread')}, precision {precision}, "
        f"global batch {cfg.batch_size}"
    )


def _check_launch(accelerator: Accelerator, cfg: Options) -> None:
    processes = accelerator.num_processes
    if (started := int(os.environ.get("WORLD_SIZE", processes))) != processes:
        raise UserError(
            f"{started} processes were started, but they did not connect. For several CPU "
            "processes, set ACCELERATE_USE_CPU=1 and use accelerate_configs/cpu_2_processes.yaml."
        )
    if accelerator.distributed_type not in _DATA_PARALLEL and not accelerator.multi_device:
        raise UserError(
            f"{accelerator.distributed_type.value} is not supported: checkpoints and evaluation "
            "need the whole model in each process. Use a file from accelerate_configs/."
        )
    parts = processes * cfg.grad_accum
    if cfg.batch_size % parts and not cfg.eval_only:
        raise UserError(
            f"--batch-size {cfg.batch_size} cannot be shared evenly among "
            f"{counted(processes, 'process')} with --grad-accum {cfg.grad_accum}. "
            f"It is the global batch: make it a multiple of {parts}."
        )
