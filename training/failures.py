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
    """Keep the weights that fail, but not as the checkpoint to go on from: they may be to blame."""
    updated = progress.step - progress.skipped_in_a_row
    saved, kept = on_main(accelerator, lambda: (saved_steps(run), aside(run, updated, "diverged")))
    if saved and saved[-1] >= updated:
        kept = checkpoint_folder(run, saved[-1])
        then = "goes on from them or, if you move that folder away, from the checkpoint before"
    else:
        save_checkpoint(accelerator, kept, model, progress)
        then = f"goes on from the checkpoint of step {saved[-1]}" if saved else "starts again"
    raise UserError(
        f"{why}. The weights of the last update are in {shown(kept)}. Check the data, or "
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
