"""Validation, the choice of `best/`, and `--eval-only`.

Each sample counts exactly once, and gets the same noise, whatever the number of ranks.
"""

import fnmatch
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.utils.data import Dataset

from common.errors import UserError, did_you_mean
from common.files import write_text
from common.logging import counted, log, progress_bar
from common.model_folder import Storable, find_model_folder, load_weights
from common.panels import ImageFrames
from common.private_apis import prepared_models
from common.safe_load import read_json
from common.sampling import (
    Batch,
    Key,
    SeededDataset,
    fork_global_generators,
    seed_global_generators,
)
from training.distributed import run_while_others_wait
from training.loader import as_seeded, read_batch
from training.logs import finite_or_null, save_image
from training.manifest import CodeSnapshot, calling_script, describe_code_changes
from training.options import Options, options_as_dict
from training.preemption import raise_if_preempted
from training.run_folder import display_path, is_run_folder, run_folder

_PANEL_ROWS = 4  # samples in a panel, at most

MetricTable = dict[str, np.ndarray]
"""Per-sample metrics as float64 columns. `--eval-only` writes all but those named `_...`."""


class Scorer(Protocol):
    """What `evaluate` needs from a task. Each task has one in `evaluation/`."""

    @property
    def model(self) -> nn.Module:
        """The model itself, not its distributed wrapper."""

    def score(self, batch: Batch) -> Mapping[str, Tensor]:
        """The model's and the baseline's metrics, each with one row for each sample."""

    def summarise(self, table: MetricTable) -> dict[str, float]:
        """Reduce the per-sample metrics to `val/` and `baseline/` metrics."""

    def panel(self, batch: Batch) -> ImageFrames:
        """Draw the model's output on a few samples."""

    def plots(self, table: MetricTable) -> dict[str, ImageFrames]:
        """Plot the metrics, and return each plot by name."""


ScoreFunction = Callable[[Batch], Mapping[str, Any]]
"""A scorer at its simplest: from a batch to metrics that have one row for each sample."""


@dataclass
class _FunctionScorer:
    """Logs the means of a function's metrics: `x` as `val/x`, and `baseline_x` as `baseline/x`."""

    function: ScoreFunction
    model: nn.Module

    def score(self, batch: Batch) -> dict[str, Tensor]:
        result, size = self.function(batch), len(batch.indices)
        columns = (
            {k: torch.as_tensor(v) for k, v in result.items()}
            if isinstance(result, Mapping)
            else {}
        )
        if not columns or any(column.shape[:1] != (size,) for column in columns.values()):
            found = {name: tuple(column.shape) for name, column in columns.items()}
            raise UserError(
                f"the evaluation function must return a dict with a row for each of the {size} "
                f"samples, but returned {found or type(result).__name__}. "
                'For a torch loss, pass reduction="none".'
            )
        return columns

    def summarise(self, table: MetricTable) -> dict[str, float]:
        keys = (
            re.sub(r"^(baseline)[_/]|^(val/)?", lambda m: f"{m[1] or 'val'}/", x) for x in table
        )
        return {key: float(column.mean()) for key, column in zip(keys, table.values(), strict=True)}

    def panel(self, batch: Batch) -> ImageFrames:
        return []

    def plots(self, table: MetricTable) -> dict[str, ImageFrames]:
        return {}


def _as_scorer(accelerator: Accelerator, scorer: Any, model: nn.Module | None = None) -> Scorer:
    if hasattr(scorer, "score"):
        return scorer
    return _FunctionScorer(scorer, model or nn.ModuleList(prepared_models(accelerator)))


class EvalReport(NamedTuple):
    """The result of one evaluation. Only the main process has the images."""

    scores: dict[str, float]
    pictures: dict[str, ImageFrames]
    indices: list[int]
    table: MetricTable


def evenly_spaced(size: int, count: int) -> list[int]:
    """Up to `count` evenly spaced indices in `range(size)`. A `count` of 0 gives all of them."""
    count = min(count or size, size)
    return [(2 * i + 1) * size // (2 * count) for i in range(count)]


def evaluate(
    accelerator: Accelerator,
    cfg: Options,
    scorer: Scorer | ScoreFunction,
    held_out: SeededDataset | Dataset[Any],
    also_shown: SeededDataset | Dataset[Any] | None = None,
) -> EvalReport:
    """Score the validation set `held_out`, and draw panels of it and of `also_shown`.

    All ranks call it. A dataset that is too large to check up front may have a method
    `usable(index)`, by which it leaves corrupt samples out. If `scorer` is a function, every
    prepared model is in evaluation mode while it runs.
    """
    scorer, held_out = _as_scorer(accelerator, scorer), as_seeded(held_out)

    def batch_of(samples: SeededDataset, indices: Sequence[int]) -> Batch:
        # No seed and no step in the key: every evaluation of every run sees the same samples.
        # The noise is never batched, so that scores compare with those that runs have stored.
        keys: list[Key] = [("held out", index) for index in indices]
        return read_batch(samples, indices, keys).to_device(accelerator.device, batched_noise=False)

    wanted = 10 * cfg.batch_size if cfg.val_samples is None else cfg.val_samples
    indices = evenly_spaced(len(held_out), wanted)
    shard = indices[accelerator.process_index :: accelerator.num_processes]  # no padding; may be []
    longest = math.ceil(len(indices) / accelerator.num_processes)
    starts = range(0, longest, cfg.eval_batch_size)  # the same number of batches on every rank
    usable = getattr(held_out, "usable", lambda index: True)

    with _evaluating(accelerator, scorer.model):
        rows = {}
        for start in progress_bar(starts, "scoring", len(starts), show=accelerator.is_main_process):
            raise_if_preempted(accelerator)
            chosen = [*filter(usable, shard[start : start + cfg.eval_batch_size])]
            if not chosen:
                continue
            batch = batch_of(held_out, chosen)
            seed_global_generators("held out", chosen[0], device=accelerator.device)
            columns = {name: x.cpu().double().numpy() for name, x in scorer.score(batch).items()}
            for row, index in enumerate(batch.indices):
                rows[index] = {name: column[row] for name, column in columns.items()}
        rows = dict(gather_object(list(rows.items())))
        indices = sorted(rows)
        if not indices:
            raise UserError(f"none of the samples chosen from {held_out} can be scored.")
        table = {name: np.stack([rows[i][name] for i in indices]) for name in rows[indices[0]]}

        images = {}
        if accelerator.is_main_process and not isinstance(scorer, _FunctionScorer):
            for name, dataset in [("val", held_out), ("train", also_shown)]:
                if dataset is not None:
                    samples = as_seeded(dataset)
                    shown = evenly_spaced(len(samples), min(_PANEL_ROWS, cfg.batch_size))
                    images[name] = scorer.panel(batch_of(samples, shown))
            images |= scorer.plots(table)
    scores = {"val/count": len(indices), **scorer.summarise(table)}
    return EvalReport(scores, images, indices, table)


@contextmanager
def _evaluating(accelerator: Accelerator, model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]  # frozen parts differ
    model.eval()
    try:
        with torch.no_grad(), accelerator.autocast(), fork_global_generators():
            yield
    finally:
        for module, training in modes:
            module.training = training


@dataclass(frozen=True)
class Best:
    """The validation metric that selects `best/`, and that a run prints first."""

    score: str
    higher_is_better: bool = False
    also_shown: tuple[str, ...] = ()
    """Glob patterns of further metrics to print, such as `val/iou/*`."""

    def value(self, scores: Mapping[str, float]) -> float:
        """This metric's value in the result of an evaluation."""
        if self.score not in scores:
            raise UserError(
                f"Best names {self.score}, but the evaluation has {', '.join(scores)}."
                + did_you_mean(self.score, scores)
            )
        return scores[self.score]

    def summary(self, scores: Mapping[str, float]) -> str:
        """One line with this metric, every metric that has a baseline, and `also_shown`.

        A metric such as `val/auc20_ransac` shares the baseline of `val/auc20`.
        """
        self.value(scores)
        own = self.score.replace("val/", "baseline/")
        parts = [] if own in scores else [f"{self.score} {scores[self.score]:.5g}"]
        shared = own.rpartition("_")[0]
        if parts and shared in scores:
            parts[0] += f" (baseline {scores[shared]:.4g})"
        for name, baseline in scores.items():
            ours = name.replace("baseline/", "val/")
            if name.startswith("baseline/") and ours in scores:
                parts.append(f"{ours} {scores[ours]:.4g} (baseline {baseline:.4g})")
        further = (name for pattern in self.also_shown for name in fnmatch.filter(scores, pattern))
        return ", ".join([*parts, *(f"{name} {scores[name]:.4g}" for name in further)])

    def offer(self, run: Path, model: Storable, step: int, value: float, test: Any) -> None:
        """Save the model as `best/` if `value` is the best so far on the same `test` data."""
        record_file = run / "best" / "score.json"
        record = read_json(record_file) if record_file.exists() else {}
        sign = -1 if self.higher_is_better else 1
        to_beat = sign * record["value"] if record.get("test") == test else math.inf
        if sign * value < to_beat:
            model.save_pretrained(run / "best")
            record = {"step": step, "score": self.score, "value": value, "test": test}
            write_text(record_file, json.dumps(record, indent=2) + "\n")


def describe_scores(scores: Mapping[str, float], best: Best | None) -> str:
    """One line for the log: `best`'s summary, or without one, every metric."""
    if best:
        return best.summary(scores)
    shown = (name for name in scores if name.startswith(("val/", "baseline/")))
    return ", ".join(f"{name} {scores[name]:.4g}" for name in shown if name != "val/count")


def baseline_data(cfg: Options) -> str | None:
    """The data to fit a baseline on: `--data` or, if `--eval-only` lacks that, `--val-data`."""
    if not (cfg.eval_only and cfg.init_from and cfg.val_data):
        return cfg.data
    if cfg.data:
        available = cfg.data.startswith("hf:") or "data" in cfg.given or Path(cfg.data).exists()
    else:
        available = any(map(is_run_folder, cfg.init_from.parents[:2]))
    if not available:
        log.warning("the training data is not available, so the baseline comes from --val-data")
    return cfg.data if available else cfg.val_data


def evaluate_saved_model(
    accelerator: Accelerator,
    cfg: Options,
    scorer: Scorer | ScoreFunction,
    held_out: SeededDataset | Dataset[Any],
    best: Best | None = None,
    model: nn.Module | None = None,
) -> None:
    """Carry out `--eval-only`, and write the result to a numbered file under `eval/`.

    With a function as `scorer`, pass the `model` that it calls, into which the weights are loaded.
    One of our models must already have been built from `--init-from`, if that is given.
    """
    if model is None and not hasattr(scorer, "score"):
        raise UserError("evaluate_saved_model needs `model=`, to load the weights into.")
    scorer, held_out = _as_scorer(accelerator, scorer, model), as_seeded(held_out)
    code = CodeSnapshot(calling_script())
    folder, source = run_folder(cfg, lambda run: bool(code.changes(run, math.inf))), cfg.init_from
    if source is None and not folder.exists():
        raise UserError(
            f"--eval-only found no run with these options at {display_path(folder)}. "
            "Name a run folder with --out, or a model with --init-from."
        )
    if source is None or model is not None or not isinstance(scorer.model, Storable):
        source = source or find_model_folder(folder)
        load_weights(scorer.model, source)
    for run in filter(is_run_folder, source.parents[:2]):
        changed = code.changes(run, math.inf)
        if changed:
            log.warning(
                f"{describe_code_changes(run, changed)} Its weights are evaluated as they are."
            )
    log.info(f"scoring {display_path(source)} on {held_out}")
    scorer.model.to(accelerator.device)
    report = evaluate(accelerator, cfg, scorer, held_out)

    def write() -> None:
        candidates = (folder / "eval" / f"{number:03d}.json" for number in count(1))
        path = next(p for p in candidates if not any(p.parent.glob(f"{p.stem}[.-]*")))
        samples = [
            {"index": index, "name": held_out.name(index)}
            | {
                name: np.where(np.isfinite(column[row]), column[row], np.array(None)).tolist()
                for name, column in report.table.items()
                if name[0] != "_"
            }
            for row, index in enumerate(report.indices)
        ]
        result = {
            "model": str(source),
            "scores": finite_or_null(report.scores),
            "options": options_as_dict(cfg),
            "samples": samples,
        }
        write_text(path, json.dumps(result, indent=1) + "\n")
        log.info(f"{counted(len(samples), 'sample')}: {describe_scores(report.scores, best)}")
        log.info(f"scores: {display_path(path)}")
        for name, frames in report.pictures.items():
            written = save_image(path.with_name(f"{path.stem}-{name}"), frames)
            log.info(f"image: {display_path(written)}")

    run_while_others_wait(accelerator, write)
    accelerator.end_training()
