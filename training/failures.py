"""How a run ends that cannot go on: what is kept, and what the user is told."""

import re
from pathlib import Path
from typing import NoReturn

import torch
from accelerate import Accelerator
from torch.distributed import DistNetworkError

from common.errors import UserError, reason
from common.files import cannot_write, says_disk_is_full
from common.model_folder import Storable, checkpoint_folder, saved_steps
from training.checkpoints import Progress, aside, save_checkpoint
from training.options import Options
from training.run_folder import shown
from training.together import on_main

_NO_MEMORY = re.compile(r"can't allocate memory|out of memory|not enough memory")
_NO_PEER = re.compile(
    r"Connection (closed|reset) by peer|gloo.*(Broken pipe|Timed out)|remote process exited"
)


def explained(error: BaseException, cfg: Options, folder: Path, scoring: bool) -> UserError | None:
    """A message in place of a traceback, for a full disk, a lack of memory or a lost process."""
    text = str(error) if isinstance(error, RuntimeError) else ""
    if isinstance(error, OSError) and says_disk_is_full(error):
        return cannot_write(Path(error.filename or folder), error)
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or _NO_MEMORY.search(text):
        advice = _scoring_advice(cfg) if scoring else _training_advice(cfg)
        return UserError(f"out of memory. {advice} ({reason(error)}.)")
    if isinstance(error, DistNetworkError) or _NO_PEER.search(text):
        return UserError(
            "another process of this run has ended, or does not answer: look for its error. "
            "The same command goes on from the last checkpoint."
        )
    return None


def give_up(
    accelerator: Accelerator, run: Path, model: Storable, progress: Progress, why: str
) -> NoReturn:
    """Set the failing weights aside, so that a resume starts from those before them."""
    updated = progress.step - progress.skipped_in_a_row

    def set_aside() -> tuple[Path, bool, list[int]]:
        folder, failing = None, [step for step in saved_steps(run) if step >= updated]
        for step in failing:
            folder = checkpoint_folder(run, step).rename(aside(run, step, "diverged"))
        return folder or aside(run, updated, "diverged"), bool(failing), saved_steps(run)

    folder, saved, good = on_main(accelerator, set_aside)
    if not saved:
        save_checkpoint(accelerator, folder, model, progress)
    then = f"goes on from the checkpoint of step {good[-1]}" if good else "starts again"
    raise UserError(
        f"{why}. The weights of the last update are in {shown(folder)}. Check the data, or "
        f"lower --lr: with --out {shown(run)}, the run {then}."
    )


def _scoring_advice(cfg: Options) -> str:
    return f"An evaluation was running: lower --eval-batch-size, which is {cfg.eval_batch_size}."


def _training_advice(cfg: Options) -> str:
    unused = getattr(cfg, "activation_checkpointing", None) is False
    also = ", or add --activation-checkpointing, which gives the same gradients" if unused else ""
    return (
        f"Raise --grad-accum, which is {cfg.grad_accum}: the batch stays, and is taken in "
        f"smaller parts{also}. The run may be resumed with that."
    )
