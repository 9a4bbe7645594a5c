"""Readies a process for a run: checks of the launch, threads, seed and messages."""

import os

import torch
from accelerate import Accelerator

from common.errors import UserError
from common.messages import counted, log
from training.launch import check_launch, own_cores
from training.options import Options
from training.stopping import Stops
from training.transcript import start_transcript


def set_up(accelerator: Accelerator, cfg: Options) -> None:
    """Call this first, before the data is opened or the model built."""
    start_transcript(accelerator.is_main_process)
    Stops.start_clock(cfg)
    check_launch(accelerator)
    _check_batch(accelerator.num_processes, cfg)

    torch.set_num_threads(cfg.threads or own_cores(accelerator))
    torch.manual_seed(cfg.seed % 2**64)  # for the first weights; every later draw is keyed
    torch.backends.cudnn.benchmark = not cfg.deterministic
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = cfg.tf32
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


def _check_batch(processes: int, cfg: Options) -> None:
    parts = processes * cfg.grad_accum
    if cfg.batch_size % parts and not cfg.eval_only:
        raise UserError(
            f"--batch-size {cfg.batch_size} cannot be shared evenly among "
            f"{counted(processes, 'process')} with --grad-accum {cfg.grad_accum}. "
            f"It is the global batch: make it a multiple of {parts}."
        )
