"""Checkpoints that appear whole or not at all."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from accelerate import Accelerator

from common.errors import UserError, reason
from common.files import discard, publish, staging_path
from common.loading import check_format, read_json
from common.model_folder import Storable, checkpoint_folder, saved_steps
from training.config_file import FORMAT_VERSION

_PROGRESS_FILE = "progress.json"


@dataclass
class Progress:
    """All that a run knows beyond its weights and optimisers."""

    step: int = 0
    total: int = 0
    train_samples: int = 0
    fingerprint: str = ""
    """Of the training set, if it has one."""
    metrics_bytes: int = 0
    """The length of `metrics.jsonl` at this step."""
    unlogged: list[dict[str, float]] = field(default_factory=list)
    """The figures of each step since the last line."""
    scores: dict[str, float] = field(default_factory=dict)
    """Of the last evaluation."""
    pictures: list[str] = field(default_factory=list)
    """Of the last evaluation, as names under `samples/`."""


def save_checkpoint(
    accelerator: Accelerator, run: Path, model: Storable, progress: Progress, keep: int
) -> None:
    """Save all that was prepared, then drop all but `keep` checkpoints. All ranks call it."""
    folder = checkpoint_folder(run, progress.step)
    staged = staging_path(folder)
    try:
        if accelerator.is_main_process:
            for leftover in folder.parent.glob(staging_path(folder.with_name("step-*")).name):
                discard(leftover)
        accelerator.wait_for_everyone()
        accelerator.save_state(str(staged))
        accelerator.wait_for_everyone()
        if accelerator.is_main_process:
            model.save_config(staged)  # so that a checkpoint is a model folder too
            content = {"format_version": FORMAT_VERSION, **asdict(progress)}
            (staged / _PROGRESS_FILE).write_text(json.dumps(content))
            publish(staged, folder)
            for step in saved_steps(run)[:-keep]:
                old = checkpoint_folder(run, step)
                discard(old.rename(staging_path(old)))  # no half-deleted folder keeps its name
    except OSError as error:
        raise UserError(f"cannot write {folder}: {reason(error)}.") from error


def load_checkpoint(
    accelerator: Accelerator, run: Path, check: Callable[[Progress], None]
) -> Progress | None:
    """Restore all that was prepared from the run's newest checkpoint, if it passes `check`."""
    steps = saved_steps(run)
    if not steps:
        return None
    folder = checkpoint_folder(run, steps[-1])
    content = read_json(folder / _PROGRESS_FILE)
    check_format(folder, content.pop("format_version", None), FORMAT_VERSION)
    check(progress := Progress(**content))
    try:
        accelerator.load_state(str(folder), map_location="cpu")
    except Exception as error:  # each of its files fails in its own way
        raise UserError(
            f"cannot resume from {folder}: {reason(error)}. "
            "Move that folder away to go on from the checkpoint before it."
        ) from error
    accelerator.step = 0  # its count of micro-batches is stale if --grad-accum has changed
    return progress
