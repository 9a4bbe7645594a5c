"""Taking up a run folder: its lock, its checks, and the checkpoint to go on from."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from common.batch import Samples
from common.errors import UserError, reason
from common.files import cannot_write, unused
from common.messages import log
from common.model_folder import checkpoint_folder
from training.checkpoints import Progress, aside, find_newest
from training.config_file import write_config
from training.inventory import take_inventory
from training.options import Options
from training.run_folder import check_folder, shown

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


def take_up(folder: Path, cfg: Options, train_set: Samples, total: int) -> Progress:
    """Where the run stands, with the folder made ready to go on. A refusal changes nothing."""
    check_folder(folder, cfg)
    stored, damaged = find_newest(folder)
    progress, final = stored or Progress(), folder / "final"
    if total <= progress.step and not total == progress.step == progress.total:
        raise UserError(
            f"{folder} has reached step {progress.step}, and --steps or --epochs now asks "
            f"for {total}. Ask for more, or choose another --out."
        )
    if final.exists() and not stored:
        raise UserError(
            f"{folder} holds a finished run without checkpoints that are whole, so it cannot be "
            "continued. To train on from its weights, give it as --init-from, with another --out."
        )
    inventory = take_inventory(cfg, folder, train_set, resuming=bool(stored))
    if progress.step == total and progress.open_line is None and not damaged:
        return progress

    write_config(folder, cfg)
    inventory.write(folder)
    for step, damage in damaged.items():
        checkpoint = checkpoint_folder(folder, step)
        moved = checkpoint.rename(aside(folder, step, "damaged"))
        log.warning(f"{shown(checkpoint)} is damaged: {damage}. It is set aside as {moved.name}")
    if damaged and not stored:
        log.warning("no checkpoint is whole, so the run starts again")
    if final.exists():  # a finished run is being extended, or its end is taken again
        final.rename(unused(final.with_name(f"final-step-{progress.total:08d}")))
    progress.total = total
    return progress
