"""Readies a process for a run: checks of the launch, threads, seed and messages."""

import atexit
import os
import time
import warnings

import torch
from accelerate import Accelerator

from common.errors import UserError
from common.messages import counted, log
from training.launch import check_launch, own_cores
from training.options import Options
from training.stopping import Stops
from training.transcript import start_transcript

_TO_SETTLE = 0.5  # seconds
_ONE_BY_ONE = r"(?s)Grad strides do not match.*grad\.sizes\(\) = \[\d+, \d+, 1, 1\]"


def set_up(accelerator: Accelerator, cfg: Options) -> None:
    """Call this first, before the data is opened or the model built."""
    start_transcript(accelerator.is_main_process)
    Stops.start_clock(cfg)
    check_launch(accelerator)
    _check_batch(accelerator.num_processes, cfg)
    if accelerator.num_processes > 1:
        # gloo's threads outlive their group, and need Python to free the last tensors that they
        # exchanged. One that asks for it once it is shutting down aborts a finished run.
        atexit.register(time.sleep, _TO_SETTLE)
        warnings.filterwarnings("ignore", _ONE_BY_ONE)  # such a kernel lies alike in either layout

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
