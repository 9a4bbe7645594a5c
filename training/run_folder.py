"""The run folder: its name, its `config.yaml`, and the checks and the lock that protect it."""

import json
import platform
import re
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager
from importlib.metadata import version
from itertools import chain, count
from pathlib import Path
from typing import Any, TypeVar

import yaml
from filelock import FileLock, Timeout

from common.errors import UserError, reason
from common.files import write_error, write_text
from common.flags import flag, reading_options
from common.logging import PREDICT, log, shell_command
from common.model_folder import WEIGHTS, check_format, checkpoint_folder, saved_steps
from common.safe_load import read_yaml
from common.sampling import keyed_seed
from training.options import Options, fields_by_group, options_as_dict, options_at_default

CONFIG_FILE = "config.yaml"
FORMAT_VERSION = 1
"""The format version of the run folder, including its checkpoints."""
_READING_VERSION = 2
"""The version of the rules by which files are read. The runs of version 1 do not record it."""
MANIFEST_FILE = "data.json"
CODE_FOLDER = "code"
CURVES_FILE = "curves.png"
_WRITTEN = (
    *(CONFIG_FILE, MANIFEST_FILE, CURVES_FILE, "metrics.jsonl", "train.log"),
    *("tensorboard", "samples", "checkpoints", "best", "final"),
)
_SET_ASIDE = ("final-step-", "best-step-", "damaged-best")
_MAY_CHANGE_WITH_OUT = ("steps", "epochs", "lr")  # they are part of the default name

_NOT_OPTIONS = ("format_version", "reading_version", "presets_version", "task", "versions")
_PER_LAUNCH = ("config", "out", "stop_at", "max_minutes", "accept_changed_data", "eval_only")
_LIBRARIES = ("torch", "accelerate", "numpy", "safetensors", "pillow")

# The options that were added to our groups after the names of earlier releases' runs were made.
_NEVER_IN_EARLIER_NAME = {"clip_grad_norm", "bits", "ignore", "palette", "nodata"} | {
    *("drop_ratios", "generator", "synthetic_fraction", "hartley", "consistency"),
    *("ignore_match_files", "quarter_turns", "perceptual_weight", "perceptual_stages"),
    *("encoder_lr", "class_weights", "dice_weight", "colour_jitter", "crop_candidates"),
    *("patch", "warp", "sprites", "skips", "muon_scale", "film", "joint_channels"),
}

_LOCK_WAIT = 3  # seconds, for a job that is just ending

# The options that are in a default name even at their default values. Never add to these lists, so
# that a new option leaves the names of existing runs as they are.
_ALWAYS_IN_NAME = {
    "": "data columns steps epochs batch_size lr seed init_from",
    "vae": """context horizon size frame_stride channels digits time_axis levels width width_factors
        top_latent fine_latents conditioned_prior predict_change loss beta closed_form_kl
        weight_decay beta_warmup lr_batch lr_warmup warmup_unit lr_decay""",
    "superres": """frames frame_stride window_step resize crop crop_at flip reverse shrink rounded
        run_length interleave widths head flow flow_width flow_divisor min_lr cycle_epochs
        weight_decay border flow_lr flow_steps""",
    "matching": """val_scenes pairs_per_scene ignore_pair_lists keypoints max_side matches flip roll
        tilt spoil width depth clusters heads neighbours keep_share ratio max_ratio mutual
        fundamental original_fusion reference_batch essential_after classification_weight
        essential_weight essential_margin inlier_threshold weight_decay lr_decay""",
    "gan": """crop val_crop resize flip bands classes val_scenes inputs output concat width levels
        label_width body_blocks noise original_padding original_range d_width d_scales d_lr lr_decay
        feature_weight colour_weight average reuse_fake""",
    "segment": """crop val_crop resize flip bands classes val_scenes inputs width levels batch_norm
        loss weight_decay lr_decay""",
    "views": """generated scenes context targets size channels context_channels frames frame_stride
        arch viewpoint position_scale encoder encoder_widths encoder_strides encoder_kernel layers
        shared_core tile stride kernel width inference_width canvas_width latent viewpoint_width
        scene_width read_width tuned_init pixel_noise noise_steps noise_ramps beta lr_warmup lr_hold
        lr_decay_steps lr_floor adam_beta2""",
    "objects": """generated scenes size context targets jitter widen arch slots iterations latent
        decoder_width decoder_layers kernel refiner_widths refiner_padding lstm_width viewpoint
        position_scale view_width projector_width tuned_init sigma background_sigma sigma_start
        sigma_steps nll_weight beta target_weight optimizer clip lr_warmup lr_hold lr_decay_steps
        lr_floor adam_beta2""",
}

Model = TypeVar("Model")


def run_folder(cfg: Options, is_outdated: Callable[[Path], bool] = lambda folder: False) -> Path:
    """`--out`, or a default name with a hash of the options that define the run.

    If that folder holds another run, or one that `is_outdated`, the name gets `-2`, `-3` and so on.
    """
    if cfg.out:
        return cfg.out
    options = options_as_dict(cfg, shaping_only=True)
    always = {*_ALWAYS_IN_NAME[""].split(), *_ALWAYS_IN_NAME.get(cfg.task, "").split()}
    first = _default_folder(cfg, options.keys() - (options_at_default(cfg) - always))
    # Runs of earlier releases are named after all options of the groups called `...Options`.
    groups = fields_by_group(type(cfg))
    named = {x.name for cls in groups if cls.__name__.endswith("Options") for x in groups[cls]}
    earlier = _default_folder(cfg, (options.keys() & named) - _NEVER_IN_EARLIER_NAME)
    numbered = (first.with_name(f"{first.name}-{number}") for number in count(2))

    outdated = None
    for folder in chain([earlier] if earlier.exists() else [], [first], numbered):
        if not folder.exists():
            break
        if not _changed_options(folder, cfg):
            if not is_outdated(folder):
                return folder
            outdated = folder
    return outdated if outdated and cfg.eval_only else folder


def _default_folder(cfg: Options, names: Set[str]) -> Path:
    options = {name: value for name, value in options_as_dict(cfg).items() if name in names}
    digest = keyed_seed(json.dumps(options, sort_keys=True)) % 16**8
    return Path("runs", f"{_default_prefix(cfg)}{digest:08x}").absolute()


def _default_prefix(cfg: Options) -> str:
    data = re.sub(r"\W+", "-", Path(cfg.data).stem).strip("-")[:40] if cfg.data else "builtin"
    kind = "eval" if cfg.eval_only and cfg.init_from else cfg.preset
    return f"{cfg.task}-{kind}-{data}-"


def _has_saved(folder: Path) -> bool:
    return bool(saved_steps(folder)) or (folder / "final").exists() or (folder / "best").exists()


def _is_legacy_run(folder: Path) -> bool:
    """Whether a folder has a model that was trained under version 1 of the rules for reading."""
    return (
        is_run_folder(folder)
        and _has_saved(folder)
        and "reading_version" not in read_yaml(folder / CONFIG_FILE)
    )


def presets_version_of(path: Path, cfg: Options) -> int:
    """The `presets_version` in a run's `config.yaml`. For a user's own file, it is `cfg`'s."""
    content = read_yaml(path)
    stored = content.get("presets_version", 1 if "format_version" in content else None)
    return stored if isinstance(stored, int) else cfg.presets_version


def stored_presets_version(folder: Path, cfg: Options) -> int:
    """The `presets_version` under which the run in `folder` started, or else that of `cfg`."""
    has_run = is_run_folder(folder) and _has_saved(folder)
    return presets_version_of(folder / CONFIG_FILE, cfg) if has_run else cfg.presets_version


def name_earlier_runs(cfg: Options) -> None:
    """Tell of unfinished runs that this command would have continued before its preset changed."""
    options = options_as_dict(cfg, shaping_only=True)
    chosen = options.keys() & {*cfg.given, "data", "init_from"}
    for folder in sorted(Path("runs").glob(f"{_default_prefix(cfg)}*")):
        if (folder / "final").exists():
            continue
        if stored_presets_version(folder, cfg) < cfg.presets_version:
            stored = read_yaml(folder / CONFIG_FILE)
            if all(name in stored and stored[name] == options[name] for name in chosen):
                log.warning(
                    f"--preset {cfg.preset} has changed since the unfinished run {folder} started, "
                    f"so this is another run. To continue that one, add "
                    f"{shell_command(['--out', folder])}."
                )


def continues_legacy_run(cfg: Options) -> bool:
    """Whether the options continue, or score on its own data, a run that needs legacy reading.

    This is asked before the data is read, when a script has yet to resolve the options from which
    the default folder is named. `check_reading` checks the answer once that folder is known.
    """
    options = options_as_dict(cfg, shaping_only=True)

    def may_resolve_to(name: str, stored: Any) -> bool:
        value = options[name]
        is_square = isinstance(value, list) and 2 * value == stored
        is_open = value in (None, []) or (cfg.init_from and name not in cfg.given)
        return bool(value == stored or is_square or is_open)

    folders = [cfg.out] if cfg.out else Path("runs").glob(f"{_default_prefix(cfg)}*")
    for folder in filter(_is_legacy_run, folders):
        stored = read_yaml(folder / CONFIG_FILE)
        if cfg.eval_only:
            return (stored.get("data"), stored.get("val_data")) == (cfg.data, cfg.val_data)
        is_new = (options.keys() - stored.keys()) & (cfg.given - options_at_default(cfg))
        shared = options.keys() & stored.keys()
        if cfg.out or (not is_new and all(may_resolve_to(name, stored[name]) for name in shared)):
            return True
    return False


def check_reading(folder: Path, cfg: Options) -> None:
    """Refuse to train in `folder` on data that was not read by the rules that its run needs."""
    if cfg.data and not cfg.out and reading_options().legacy != _is_legacy_run(folder):
        raise UserError(
            "runs/ has a similar run of an earlier release, which read files by other rules. "
            f"Say which run this is, by adding {shell_command(['--out', display_path(folder)])}."
        )


def _changed_options(folder: Path, cfg: Options) -> list[str]:
    """Describe each option that would make `cfg` another run than the one in `folder`."""
    if not is_run_folder(folder):
        return []
    stored = read_config(folder / CONFIG_FILE, cfg.task)
    if not _has_saved(folder):
        return []  # an attempt that never saved a model
    # An option that did not exist then may have any value that the script gives it.
    stored = dict.fromkeys(cfg.given - options_at_default(cfg), "not set") | stored
    free = [*_MAY_CHANGE_WITH_OUT, *(("data", "lr_data") if cfg.accept_changed_data else ())]
    free += [name for name in stored if _is_tunable_lr(name, stored[name], getattr(cfg, name, 0))]
    return [
        f"{flag(name)} was {stored[name]} and is now {value}"
        for name, value in options_as_dict(cfg, shaping_only=True).items()
        if name not in free and stored.get(name, value) != value
    ]


def _is_tunable_lr(name: str, *values: Any) -> bool:
    """Whether an option is a further learning rate. One of 0 turns a part of the training off."""
    return name.endswith("_lr") and all(type(x) is float and x > 0 for x in values)


def init_from_path(cfg: Options) -> Path | None:
    """`--init-from`. If that has since been deleted, the newest checkpoint in `--out` stands in."""
    if cfg.init_from and cfg.out and not cfg.init_from.exists() and not cfg.eval_only:
        return next(
            (checkpoint_folder(cfg.out, s) for s in saved_steps(cfg.out)[-1:]), cfg.init_from
        )
    return cfg.init_from


def load_init_from(cfg: Options, load: Callable[[Path], Model]) -> Model | None:
    """The model that `--init-from` names, read by `load`; or None, if there is no such flag."""
    path = init_from_path(cfg)
    return load(path) if path else None


def is_written_by_runs(name: str) -> bool:
    """Whether a name in a run folder is one that runs write."""
    return name in (*_WRITTEN, "eval", CODE_FOLDER) or name.startswith(_SET_ASIDE)


def display_path(path: Path) -> Path:
    """A path relative to the working directory, if it lies under it."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def print_next_command(run: Path, inputs: Sequence[str | Path], out: str) -> None:
    """Print the `predict.py` command to try next."""
    words = [str(display_path(word)) if isinstance(word, Path) else word for word in [run, *inputs]]
    words = [f"./{w}" if w[0] == "-" and Path(w).exists() else w for w in words]  # not a flag
    log.info(f"try next: {PREDICT} {shell_command(words)} --out {out}")


def check_folder(folder: Path, cfg: Options) -> None:
    """Refuse a folder that holds another run, or files of the same names that are not ours."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"--out {folder} is a file. Name a folder.")
    if (folder / WEIGHTS).exists():
        raise UserError(f"--out {folder} is a model folder. A run needs a folder of its own.")
    if not is_run_folder(folder):
        taken = [name for name in _WRITTEN if (folder / name).exists()]
        if taken:
            raise UserError(
                f"{folder} is not a run folder, but already has {', '.join(taken)}, "
                "which a run would overwrite. Choose another --out."
            )
        return

    changed = _changed_options(folder, cfg)
    if changed:
        flags = shell_command(["--config", folder / CONFIG_FILE, "--out", folder])
        raise UserError(
            f"{folder} holds another run: {'; '.join(changed)}. Choose another --out for a new "
            f"run, or continue this one with {flags}."
        )


def write_config(folder: Path, cfg: Options) -> None:
    """Record every resolved option, the format version and the libraries' versions."""
    presets = stored_presets_version(folder, cfg)
    content = {
        "format_version": FORMAT_VERSION,
        **({"presets_version": presets} if presets > 1 else {}),
        **({} if reading_options().legacy else {"reading_version": _READING_VERSION}),
        "task": cfg.task,
        **options_as_dict(cfg),
        "versions": {"python": platform.python_version(), **{n: version(n) for n in _LIBRARIES}},
    }
    write_text(folder / CONFIG_FILE, yaml.safe_dump(content, sort_keys=False, allow_unicode=True))


def read_config(path: Path, task: str, as_text: bool = False) -> dict[str, Any]:
    """The options in a YAML file. A run's own file omits those of one launch, such as `--out`."""
    content = read_yaml(path)
    options = read_yaml(path, as_text) if as_text else content
    if "format_version" in content:
        check_format(path, content["format_version"], FORMAT_VERSION)
        if content.get("task") != task:
            raise UserError(f"{path} belongs to a {content.get('task')} run, not a {task} run.")
        for key in (*_NOT_OPTIONS, *_PER_LAUNCH):
            options.pop(key, None)
    return {str(key).lstrip("-").replace("-", "_"): value for key, value in options.items()}


def is_run_folder(folder: Path) -> bool:
    """Whether one of our scripts made this folder."""
    path = folder / CONFIG_FILE
    return path.is_file() and {"format_version", "task"} <= read_yaml(path).keys()


@contextmanager
def run_lock(folder: Path, cfg: Options) -> Iterator[None]:
    """Keep other jobs out of a run folder. The system releases the lock if this process dies."""
    check_folder(folder, cfg)  # so that not even the lock is left in a folder that is not ours
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / ".lock").touch()
    except OSError as error:
        raise write_error(folder, error) from error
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
