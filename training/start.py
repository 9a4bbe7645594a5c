"""Everything before a run's first step: setting up the process, checks, and resuming."""

import atexit
import linecache
import math
import multiprocessing
import os
import sys
import time
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from weakref import WeakKeyDictionary

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from common.allocator import keep_freed_memory
from common.errors import UserError, reason
from common.files import unused_path
from common.flags import ReadingOptions, set_reading_options
from common.logging import counted, log, start_logging
from common.model_folder import PlainModel, Storable, checkpoint_folder, load_weights
from common.private_apis import prepared_models, prepared_optimizers
from common.sampling import SeededDataset, seed_global_generators
from training.checkpoints import (
    NewestCheckpoint,
    Progress,
    find_newest_checkpoint,
    load_checkpoint,
    set_aside_path,
)
from training.distributed import (
    check_launch,
    default_threads,
    default_workers,
    match_local_rank_to_device,
    run_on_all_ranks,
    run_on_main_rank,
    run_while_others_wait,
)
from training.manifest import (
    CodeSnapshot,
    DataManifest,
    build_manifest,
    calling_script,
    describe_code_changes,
)
from training.optim import keep_edited_settings
from training.options import Options
from training.preemption import ProcessStart
from training.run_folder import (
    check_folder,
    check_reading,
    continues_legacy_run,
    display_path,
    init_from_path,
    name_earlier_runs,
    run_folder,
    write_config,
)

_EXIT_DELAY = 0.5  # seconds
_HARMLESS_STRIDES = (
    r"(?s)Grad strides do not match.*grad\.sizes\(\) = \[\d+, (\d+, 1, 1|1, \d+, \d+)\]"
)

# What `set_up` notes early, before the data is opened, for the `Run` of the same accelerator.
process_starts: WeakKeyDictionary[Accelerator, ProcessStart] = WeakKeyDictionary()
code_snapshots: WeakKeyDictionary[Accelerator, CodeSnapshot] = WeakKeyDictionary()
_preset_workers: WeakKeyDictionary[Accelerator, int] = WeakKeyDictionary()


def set_up(accelerator: Accelerator, cfg: Options) -> None:
    """Check the launch, and set the threads, workers and seed. Call it before building anything."""
    start_logging(accelerator.is_main_process)
    process_starts[accelerator] = ProcessStart.of(cfg)
    code_snapshots[accelerator] = CodeSnapshot(calling_script())
    check_launch(accelerator)
    match_local_rank_to_device(accelerator)
    _check_batch_size(accelerator.num_processes, cfg)
    is_legacy = continues_legacy_run(cfg)
    set_reading_options(ReadingOptions(is_legacy, cfg.bits))
    if is_legacy and cfg.data:
        log.info("an earlier release started this run, so its files are read as they were then")
    if accelerator.num_processes > 1:
        # gloo's threads outlive their group, and need Python to free the last tensors that they
        # exchanged. If Python is already shutting down by then, a finished run aborts.
        atexit.register(time.sleep, _EXIT_DELAY)
        # A kernel that is 1x1, or has one input channel, has the same bytes in any memory format.
        warnings.filterwarnings("ignore", _HARMLESS_STRIDES)
        # Accelerate's options for DDP do not have the argument that replaces this one.
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated", FutureWarning)

    torch.set_num_threads(cfg.threads or default_threads(accelerator))
    if accelerator.device.type == "cpu":
        keep_freed_memory()
    is_for_a_cpu = "workers" not in cfg.given and cfg.workers <= 1  # as a preset's value is
    if accelerator.device.type != "cpu" and is_for_a_cpu and (_forks() or _has_main_guard()):
        _preset_workers[accelerator], cfg.workers = cfg.workers, default_workers(accelerator)
    seed_global_generators("set-up", cfg.seed)  # for a script's own split of its data
    torch.manual_seed(cfg.seed % 2**64)  # for the initialisation; all later randomness is keyed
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
        f"global batch {cfg.batch_size}, {counted(cfg.workers, 'loader worker')}"
    )


def _forks() -> bool:
    """Whether loader workers are forked, unlike on macOS and Windows, or from Python 3.14."""
    methods = multiprocessing.get_all_start_methods()
    return (multiprocessing.get_start_method(allow_none=True) or methods[0]) == "fork"


def _has_main_guard() -> bool:
    """Whether a spawned worker, which imports the main script, would refrain from training."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    return not script or "__main__" in "".join(linecache.getlines(script))


def workers_for(accelerator: Accelerator, cfg: Options, dataset: SeededDataset) -> int:
    """`cfg.workers`, unless that is only our default, and would copy a user's dataset into each."""
    is_ours = type(dataset).__module__.startswith(__name__.replace("training.start", "data."))
    workers = cfg.workers if is_ours or _forks() else _preset_workers.get(accelerator, cfg.workers)
    if workers != cfg.workers:
        log.info(f"spawned workers would each copy your dataset, so --workers stays {workers}")
    return workers


def _check_batch_size(processes: int, cfg: Options) -> None:
    micro_batches = processes * cfg.grad_accum
    if cfg.batch_size % micro_batches and not cfg.eval_only:
        raise UserError(
            f"--batch-size {cfg.batch_size} cannot be shared evenly among "
            f"{counted(processes, 'process')} with --grad-accum {cfg.grad_accum}. "
            f"It is the global batch size: make it a multiple of {micro_batches}."
        )


def as_storable(accelerator: Accelerator, cfg: Options, model: Any) -> Storable:
    """Check, before any training, that `model` can be saved. A plain module gets `--init-from`."""
    unwrap = partial(accelerator.unwrap_model, keep_torch_compile=False)
    if isinstance(model, nn.Module):
        model = unwrap(model)
        _check_module(accelerator, model)
    if isinstance(model, Storable):
        _check_config(model)
        return model
    if not isinstance(model, nn.Module):
        raise UserError(f"the model must be an nn.Module, but is a {type(model).__name__}.")

    path = init_from_path(cfg)
    if path:
        # Its copies are initialised too, since it may be the EMA of the network that is trained.
        twins = [x for x in map(unwrap, prepared_models(accelerator)) if type(x) is type(model)]
        copies = [x for x in twins if all(map(torch.equal, x.parameters(), model.parameters()))]
        for each in copies or [model]:
            load_weights(each, path)
    return PlainModel(model, cfg.task)


def _check_module(accelerator: Accelerator, model: nn.Module) -> None:
    for name, value in model.state_dict().items():
        if not isinstance(value, Tensor) or value.layout != torch.strided or is_lazy(value):
            raise UserError(
                f"the model cannot be saved, as {name} in its state_dict is not a dense, "
                "initialised tensor. A lazy module needs one forward pass first."
            )
    prepared = {id(x) for each in prepared_models(accelerator) for x in each.parameters()}
    if not prepared_optimizers(accelerator) or {*map(id, model.parameters())} - prepared:
        problem = "to be resumed, the model and its optimiser must go through accelerator.prepare."
        if not isinstance(model, Storable):
            raise UserError(problem)
        log.warning(problem)  # scripts have been able to do this with our own models


def _check_config(model: Storable) -> None:
    try:
        with TemporaryDirectory() as folder:
            model.save_config(Path(folder))
    except (AttributeError, TypeError) as error:
        raise UserError(
            f"the {type(model).__name__} cannot be saved: {reason(error)}. A Pretrained model "
            "needs a `task`, and a `config` that is a dataclass of numbers, strings and tuples."
        ) from error


def choose_folder(cfg: Options, code: CodeSnapshot) -> Path:
    """The run folder. Without `--out`, a run that other code has finished is left as it is."""
    changed: dict[Path, list[str]] = {}

    def is_outdated(run: Path) -> bool:
        files = code.changes(run, math.inf) if (run / "final").exists() else []
        if files:
            changed[run] = files
        return run in changed

    folder = run_folder(cfg, is_outdated)
    if not (cfg.out or folder.exists()):
        name_earlier_runs(cfg)
    if changed and not folder.exists():
        log.warning(f"{describe_code_changes(*changed.popitem())} A new run starts.")
    return folder


def resume_or_start(
    accelerator: Accelerator,
    folder: Path,
    cfg: Options,
    train_set: SeededDataset,
    total: int,
    code: CodeSnapshot | None = None,
) -> Progress:
    """Restore the newest intact checkpoint, and prepare the folder. A refusal changes nothing."""
    manifest: DataManifest  # it may be large, and so stays on the main process

    def check() -> NewestCheckpoint:
        nonlocal manifest
        check_folder(folder, cfg)
        check_reading(folder, cfg)
        newest = find_newest_checkpoint(folder)
        _check_length(folder, newest.progress, total)
        if code and newest.progress:
            finished = not newest.damaged and _with_total(newest.progress, total).is_complete
            _check_code(folder, code.changes(folder, newest.progress.step), finished)
        manifest = build_manifest(cfg, folder, train_set, resuming=bool(newest.progress))
        return newest

    def write() -> None:
        write_config(folder, cfg)
        manifest.write(folder)
        if code:
            code.begin(folder, progress.step)
        for step, damage in damaged.items():
            bad = checkpoint_folder(folder, step)
            moved = bad.rename(set_aside_path(folder, step, "damaged"))
            log.warning(
                f"{display_path(bad)} is damaged: {damage}. It is set aside as {moved.name}"
            )
        if damaged and not stored:
            log.warning("no checkpoint is intact, so the run starts again")
        final = folder / "final"
        if final.exists():  # the run is being extended, or its last steps repeated
            end = progress.step if progress.stopped_early else progress.total
            final.rename(unused_path(final.with_name(f"final-step-{end:08d}")))

    stored, damaged = run_while_others_wait(accelerator, check)
    for prepared in prepared_optimizers(accelerator):
        keep_edited_settings(prepared.optimizer)
    progress = stored or Progress(batched_noise=accelerator.device.type != "cpu")
    if stored:
        run_on_all_ranks(
            lambda: load_checkpoint(accelerator, checkpoint_folder(folder, progress.step))
        )
    if damaged or not _with_total(progress, total).is_complete:
        run_on_main_rank(accelerator, write)
    return _with_total(progress, total)


def _with_total(progress: Progress, total: int) -> Progress:
    """A new length also continues a run that stopped early."""
    stopped_early = progress.stopped_early and total == progress.total
    return replace(progress, total=total, stopped_early=stopped_early)


def _check_code(folder: Path, changed: list[str], finished: bool) -> None:
    what = describe_code_changes(folder, changed)
    if changed and finished and (folder / "final").exists():
        raise UserError(
            f"{what} That run has finished, and its results are those of the old code. Choose "
            "another --out, or none, to train the new code; or raise --steps to train further."
        )
    if changed:
        log.warning(f"{what} The run goes on with the new code.")


def _check_length(folder: Path, stored: Progress | None, total: int) -> None:
    if stored and total <= stored.step and not total == stored.step == stored.total:
        raise UserError(
            f"{folder} has reached step {stored.step}, and --steps or --epochs now asks "
            f"for {total}. Ask for more, or choose another --out."
        )
    if not stored and (folder / "final").exists():
        raise UserError(
            f"{folder} holds a finished run without checkpoints that are intact, so it cannot be "
            "continued. To train on from its weights, give it as --init-from, with another --out."
        )
