"""Taking up a run folder: its lock, its checks, and the checkpoint to go on from."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from accelerate import Accelerator
from filelock import FileLock, Timeout

from common.batch import Samples
from common.errors import UserError, reason
from common.files import cannot_write, unused
from common.messages import log
from common.model_folder import checkpoint_folder
from training.checkpoints import Newest, Progress, aside, find_newest, load_checkpoint
from training.config_file import write_config
from training.inventory import Inventory, take_inventory
from training.options import Options
from training.run_folder import check_folder, shown
from training.together import on_each, on_main

_LOCK_WAIT = 3  # seconds, for a job that is just ending


@contextmanager
def locked(folder: Path, cfg: Options) -> Iterator[None]:
    """Keep other jobs out. The system holds the lock, and drops it however this process ends."""
    check_folder(folder, cfg)  # so that not even the lock is left in a folder that is not ours
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / ".lock").touch()
    except OSError as error:
        raise cannot_write(folder, error) from error
    lock = FileLock(folder / ".lock", _LOCK_WAIT, fallback_to_soft=False, preserve_lock_file=True)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(
            f"{folder} is in use by a run that is still alive; its train.log names the machine "
            "and the process. Wait for that one, stop it, or choose another --out. If one launch "
            "started both, its processes are not connected: see docs/clusters.md."
        ) from None
    except (OSError, NotImplementedError) as error:
        log.warning(f"{folder} cannot be locked ({reason(error)}): take care to start it only once")
    try:
        yield
    finally:
        lock.release()


def take_up(
    accelerator: Accelerator, folder: Path, cfg: Options, train_set: Samples, total: int
) -> Progress:
    """Restore the newest whole checkpoint, and ready the folder. A refusal changes nothing."""
    inventory: Inventory  # it may be large, and so stays on the main process

    def check() -> Newest:
        nonlocal inventory
        check_folder(folder, cfg)
        newest = find_newest(folder)
        _check_length(folder, newest.progress, total)
        inventory = take_inventory(cfg, folder, train_set, resuming=bool(newest.progress))
        return newest

    def write() -> None:
        write_config(folder, cfg)
        inventory.write(folder)
        for step, damage in damaged.items():
            bad = checkpoint_folder(folder, step)
            moved = bad.rename(aside(folder, step, "damaged"))
            log.warning(f"{shown(bad)} is damaged: {damage}. It is set aside as {moved.name}")
        if damaged and not stored:
            log.warning("no checkpoint is whole, so the run starts again")
        if (final := folder / "final").exists():  # the run is extended, or its end taken again
            final.rename(unused(final.with_name(f"final-step-{progress.total:08d}")))

    stored, damaged = on_main(accelerator, check)
    progress = stored or Progress()
    if stored:
        on_each(lambda: load_checkpoint(accelerator, checkpoint_folder(folder, progress.step)))
    if progress.step < total or progress.open_line is not None or damaged:
        on_main(accelerator, write)
    return replace(progress, total=total)


def _check_length(folder: Path, stored: Progress | None, total: int) -> None:
    if stored and total <= stored.step and not total == stored.step == stored.total:
        raise UserError(
            f"{folder} has reached step {stored.step}, and --steps or --epochs now asks "
            f"for {total}. Ask for more, or choose another --out."
        )
    if not stored and (folder / "final").exists():
        raise UserError(
            f"{folder} holds a finished run without checkpoints that are whole, so it cannot be "
            "continued. To train on from its weights, give it as --init-from, with another --out."
        )
