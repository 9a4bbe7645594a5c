"""Which folder a run belongs in, and whether it may write there."""

import json
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from common.errors import UserError
from common.flags import flag
from common.messages import PREDICT, log
from common.model_folder import WEIGHTS, checkpoint_folder, saved_steps
from common.randomness import keyed_seed
from training.config_file import CONFIG_FILE, is_run_folder, read_config
from training.options import Options, plain_values

INVENTORY_FILE = "data.json"
_WRITTEN = (
    *(CONFIG_FILE, INVENTORY_FILE, "metrics.jsonl", "train.log"),
    *("tensorboard", "samples", "checkpoints", "best", "final"),
)
_MAY_BE_REVISED = ("steps", "epochs", "lr")  # in the folder's name, so this takes an --out


def run_folder(cfg: Options) -> Path:
    """`--out`, or a name that differs whenever an option that shapes the result does."""
    if cfg.out:
        return cfg.out
    options = plain_values(cfg, shaping_only=True)
    digest = keyed_seed(json.dumps(options, sort_keys=True)) % 16**8
    data = re.sub(r"\W+", "-", Path(cfg.data).stem).strip("-")[:40] if cfg.data else "builtin"
    kind = "eval" if cfg.eval_only and cfg.init_from else cfg.preset  # not a run that began there
    return Path("runs", f"{cfg.task}-{kind}-{data}-{digest:08x}").absolute()


def starting_model(cfg: Options) -> Path | None:
    """`--init-from`; or, once that has gone, the checkpoint in `--out` that has replaced it."""
    if cfg.init_from and cfg.out and not cfg.init_from.exists() and not cfg.eval_only:
        return next(
            (checkpoint_folder(cfg.out, s) for s in saved_steps(cfg.out)[-1:]), cfg.init_from
        )
    return cfg.init_from


def is_written_by_runs(name: str) -> bool:
    """Whether an entry of a run folder is the run's own."""
    return name in (*_WRITTEN, "eval") or name.startswith("final-step-")


def shown(path: Path) -> Path:
    """A path as short as it can be typed from the working folder."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def print_next_command(run: Path, inputs: Sequence[str | Path], out: str) -> None:
    """Print the `predict.py` command to try next."""
    words = [str(shown(word)) if isinstance(word, Path) else word for word in [run, *inputs]]
    words = [f"./{w}" if w[0] == "-" and Path(w).exists() else w for w in words]  # not a flag
    log.info(f"try next: {PREDICT} {shlex.join(words)} --out {out}")


def check_folder(folder: Path, cfg: Options) -> None:
    """Refuse a folder that holds another run, or files of the same names that are not ours."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"--out {folder} is a file. Name a folder.")
    if (folder / WEIGHTS).exists():
        raise UserError(f"--out {folder} is a model folder. A run needs a folder of its own.")
    if not is_run_folder(folder):
        if taken := [name for name in _WRITTEN if (folder / name).exists()]:
            raise UserError(
                f"{folder} is not a run folder, but already has {', '.join(taken)}, "
                "which a run would overwrite. Choose another --out."
            )
        return

    stored = read_config(folder / CONFIG_FILE, cfg.task)
    if not (saved_steps(folder) or (folder / "final").exists() or (folder / "best").exists()):
        return  # an attempt that never got as far as a model
    free = (*_MAY_BE_REVISED, "data") if cfg.accept_changed_data else _MAY_BE_REVISED
    changed = [
        f"{flag(name)} was {stored[name]} and is now {value}"
        for name, value in plain_values(cfg, shaping_only=True).items()
        if name not in free and stored.get(name, value) != value
    ]
    if changed:
        flags = shlex.join(["--config", str(folder / CONFIG_FILE), "--out", str(folder)])
        raise UserError(
            f"{folder} holds another run: {'; '.join(changed)}. Choose another --out for a new "
            f"run, or continue this one with {flags}."
        )
