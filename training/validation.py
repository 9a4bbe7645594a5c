"""Validation, the choice of `best/`, and `--eval-only`.

Each sample counts exactly once, and gets the same noise, whatever the number of ranks.
"""

import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object, recursively_apply
from torch import Tensor, nn
from torch.utils.data import Dataset

from common.errors import UserError, did_you_mean
from common.files import atomic_write, raise_if_fatal, unused_path, write_text
from common.logging import counted, log, progress_bar, warn_once
from common.model_folder import (
    WEIGHTS,
    PlainModel,
    Storable,
    check_checksums,
    find_model_folder,
    load_weights,
    read_model_config,
    tensors_checksum,
)
from common.panels import ImageFrames
from common.private_apis import prepared_models
from common.safe_load import read_json
from common.sampling import (
    Batch,
    SeededDataset,
    fork_global_generators,
    recorded_bad_samples,
    seed_global_generators,
)
from training.distributed import run_while_others_wait
from training.logs import ScoreTable, finite_or_null, save_image
from training.manifest import CodeSnapshot, calling_script, describe_code_changes
from training.options import Options, options_as_dict
from training.preemption import raise_if_preempted
from training.run_folder import display_path, is_run_folder, run_folder
from training.samples import HostBatch, LoadingFailed, as_seeded, read_usable

_RECORD = "score.json"
_PANEL_ROWS = 4  # samples in a panel, at most
_CHECKED_SAMPLES = 4  # samples by which a validation set is recognised
_MAX_UNMERGED_BYTES = 2**25

MetricTable = dict[str, np.ndarray]
"""Per-sample metrics as float64 columns. `--eval-only` writes all but those named `_...`."""


class Scorer(Protocol):
    """What `evaluate` needs from a task. Each task has one in `evaluation/`.

    A scorer with large `_...` columns may also have `pooled`, which maps their names to functions
    that replace many rows by a few that `summarise` takes for the same, such as their sum.
    """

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


def _read_held_out(
    samples: SeededDataset, indices: Sequence[int]
) -> tuple[HostBatch | None, list[str]]:
    """Read those of the samples that can be read, and say what is wrong with the others."""
    with recorded_bad_samples() as problems:
        indices = [*filter(getattr(samples, "usable", lambda index: True), indices)]
    # No seed and no step in the key: every evaluation of every run sees the same samples.
    batch, bad = read_usable(samples, indices, [("held out", index) for index in indices])
    return batch, problems + [problem for sample in bad for problem in sample.problems]


def checksum_of(held_out: SeededDataset) -> str:
    """Identify a validation set wherever it is stored, by its length and a few of its samples.

    The result is empty if they hold no tensors, or differ from one reading to the next.
    """

    def read() -> str:
        batch, _ = _read_held_out(held_out, evenly_spaced(len(held_out), _CHECKED_SAMPLES))
        tensors: list[Tensor] = []
        recursively_apply(tensors.append, batch and batch.data)
        tensors = [x for x in tensors if x.layout == torch.strided]
        return f"{len(held_out)} {tensors_checksum(tensors)}" if tensors else ""

    checksum = read()
    return checksum if checksum == read() else ""


@dataclass
class _HeldOutReader:
    """Reads batches for an evaluation. What goes wrong waits until the ranks can share it."""

    device: torch.device
    problems: list[str] = field(default_factory=list)
    failure: str = ""

    def read(self, samples: SeededDataset, indices: Sequence[int]) -> Batch | None:
        try:
            batch, problems = _read_held_out(samples, [] if self.failure else indices)
        except UserError as error:
            batch, problems, self.failure = None, [], str(error)
        self.problems += problems
        # The noise is never batched, so that scores compare with those that runs have stored.
        return batch.to_device(self.device, batched_noise=False) if batch else None

    def read_panel(self, samples: SeededDataset, count: int) -> Batch | None:
        try:
            samples = getattr(samples, "panel_samples", samples)  # choosing them may read files
        except UserError as error:
            self.failure = str(error)
        return self.read(samples, evenly_spaced(len(samples), count))

    def settle(self) -> None:
        """Name the bad samples of every rank, or raise on all of them if one has failed."""
        for problems, failure in gather_object([(self.problems, self.failure)]):
            if failure:
                raise LoadingFailed(failure)
            for problem in problems:
                warn_once(f"{problem} The sample is skipped.")
        self.problems = []


class _Rows:
    """Collects a scorer's columns. Those in `pooled` are merged as they grow, and so stay small."""

    def __init__(self, pooled: Mapping[str, Callable[[np.ndarray], np.ndarray]]) -> None:
        self._pooled, self._unmerged_bytes = pooled, 0
        self._indices: list[int] = []
        self._parts: dict[str, list[np.ndarray]] = {}

    def add(self, indices: list[int], columns: Mapping[str, Tensor]) -> None:
        self._indices += indices
        for name, column in columns.items():
            self._parts.setdefault(name, []).append(column.cpu().double().numpy().copy())
            self._unmerged_bytes += 8 * column.numel() * (name in self._pooled)
        if self._unmerged_bytes > _MAX_UNMERGED_BYTES:
            self._unmerged_bytes = 0
            for name in self._pooled.keys() & self._parts.keys():
                self._parts[name] = [self._pooled[name](np.concatenate(self._parts[name]))]

    def gather(self) -> tuple[list[int], MetricTable]:
        """The samples of every rank in ascending order, and their table. All ranks call it."""
        own = {name: np.concatenate(parts) for name, parts in self._parts.items()}
        ranks = gather_object([(self._indices, own)] if own else [])
        indices = [index for each, _ in ranks for index in each]
        table = {}
        for name in ranks[0][1] if ranks else ():
            column = np.concatenate([columns[name] for _, columns in ranks])
            is_merged = name in self._pooled and len(column) != len(indices)
            table[name] = column if is_merged else column[np.argsort(indices)]
        return sorted(indices), table


def evaluate(
    accelerator: Accelerator,
    cfg: Options,
    scorer: Scorer | ScoreFunction,
    held_out: SeededDataset | Dataset[Any],
    also_shown: SeededDataset | Dataset[Any] | None = None,
) -> EvalReport:
    """Score the validation set `held_out`, and draw panels of it and of `also_shown`.

    All ranks call it. A sample that raises a `UserError` is named and left out, as is one that the
    dataset's method `usable(index)` refuses, if it has that. A dataset may name another,
    `panel_samples`, to be drawn in its place. If `scorer` is a function, every prepared model is in
    evaluation mode while it runs.
    """
    scorer, held_out = _as_scorer(accelerator, scorer), as_seeded(held_out)
    reader, rows = _HeldOutReader(accelerator.device), _Rows(getattr(scorer, "pooled", {}))
    wanted = 10 * cfg.batch_size if cfg.val_samples is None else cfg.val_samples
    indices = evenly_spaced(len(held_out), wanted)
    shard = indices[accelerator.process_index :: accelerator.num_processes]  # no padding; may be []
    longest = math.ceil(len(indices) / accelerator.num_processes)
    starts = range(0, longest, cfg.eval_batch_size)  # the same number of batches on every rank

    with _evaluating(accelerator, scorer.model):
        for start in progress_bar(starts, "scoring", len(starts), show=accelerator.is_main_process):
            raise_if_preempted(accelerator)
            batch = reader.read(held_out, shard[start : start + cfg.eval_batch_size])
            if batch:
                seed_global_generators("held out", batch.indices[0], device=accelerator.device)
                rows.add(batch.indices, scorer.score(batch))
        reader.settle()
        chosen, (indices, table) = len(indices), rows.gather()
        if not indices:
            raise LoadingFailed(
                f"none of the samples chosen from {held_out} can be scored. Repair them, or raise "
                "--val-samples."
            )
        if len(indices) < chosen:
            warn_once(f"{chosen - len(indices)} of {chosen} held-out samples are not scored")

        images: dict[str, ImageFrames] = {}
        if accelerator.is_main_process and not isinstance(scorer, _FunctionScorer):
            for name, dataset in [("val", held_out), ("train", also_shown)]:
                if dataset is not None:
                    shown = min(_PANEL_ROWS, cfg.batch_size)
                    batch = reader.read_panel(as_seeded(dataset), shown)
                    if batch is None and name == "val":
                        batch = reader.read(held_out, indices[:shown])
                    images |= {name: scorer.panel(batch)} if batch else {}
            images |= scorer.plots(table)
        reader.settle()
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
    baseline: str = ""
    """A stronger baseline to print beside `score`, wherever the evaluation has it."""

    def value(self, scores: Mapping[str, float]) -> float:
        """This metric's value in the result of an evaluation."""
        if self.score not in scores:
            raise UserError(
                f"Best names {self.score}, but the evaluation has {', '.join(scores)}."
                + did_you_mean(self.score, scores)
            )
        return scores[self.score]

    def summary(self, scores: Mapping[str, float]) -> str:
        """One line with this metric, every metric that has a baseline, and `also_shown`."""
        return printed_scores(scores, self).as_line()

    def offer(
        self, run: Path, model: Storable, step: int, value: float, test: Any, checksum: str = ""
    ) -> None:
        """Save the model as `best/` if `value` is the best so far.

        Scores compare if their data has the same `checksum` or, without one, description `test`.
        A model whose score does not compare is kept under another name.
        """
        folder, sign = run / "best", -1 if self.higher_is_better else 1
        if not math.isfinite(value):
            return
        is_ours = isinstance(model, PlainModel) or hasattr(model, "config_class")  # a Pretrained
        before = _read_record(folder, is_ours)
        record = {"step": step, "score": self.score, "value": value, "test": test}
        record |= {"checksum": checksum} if checksum else {}
        identity = ("score", "checksum" if checksum and "checksum" in before else "test")
        if before and any(before.get(key) != record[key] for key in identity):
            kept = _set_aside(folder, f"best-step-{before['step']:08d}")
            log.warning(
                f"the metric or the held-out samples have changed, so {display_path(folder)} "
                f"starts anew. The model that was there is kept as {kept.name}"
            )
        elif before and sign * value >= sign * before["value"]:
            return
        # A new folder appears with its record, so that one without a record is a damaged one.
        with nullcontext(folder) if folder.exists() else atomic_write(folder) as target:
            model.save_pretrained(target)
            write_text(target / _RECORD, json.dumps(record, indent=2) + "\n")


def printed_scores(scores: Mapping[str, float], best: Best | None) -> ScoreTable:
    """The metrics that `best` asks to print or, without one, all of them."""
    if not (best and scores):
        return ScoreTable(scores)
    best.value(scores)  # raises if the evaluation lacks that metric
    return ScoreTable(scores, best.score, best.baseline, best.also_shown)


def _read_record(folder: Path, is_model_folder: bool) -> dict[str, Any]:
    """The record of the model in `best/`, or an empty one. A damaged folder is set aside."""
    if not folder.exists():
        return {}
    try:
        record = read_json(folder / _RECORD)
        value = record.get("value")
        if not (isinstance(record.get("step"), int) and isinstance(value, int | float)):
            raise UserError(f"{folder / _RECORD} lacks its step or its value.")
        if not math.isfinite(value):
            raise UserError(f"the value in {folder / _RECORD} is not finite.")
        if is_model_folder:
            read_model_config(folder)
            check_checksums(folder / WEIGHTS)
        return record
    except UserError as error:
        raise_if_fatal(error)
        kept = _set_aside(folder, "damaged-best")
        log.warning(f"{error} The folder is set aside as {kept.name}, and best/ starts anew.")
        return {}


def _set_aside(folder: Path, name: str) -> Path:
    return folder.rename(unused_path(folder.with_name(name)))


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


def _writable(results: Path) -> Path:
    """A run's `eval/` or, if that is read-only, a folder for it under `runs/`."""
    nearest = next(filter(os.path.exists, [results, *results.absolute().parents]))
    if os.access(nearest, os.W_OK):
        return results
    other = Path("runs", f"eval-of-{results.absolute().parent.name}")
    log.warning(f"{display_path(nearest)} is read-only, so the results go to {other}")
    return other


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
        scored = counted(len(report.indices), "sample")
        log.info(printed_scores(report.scores, best).as_table(scored))  # even if no write succeeds
        results = _writable(folder / "eval")
        candidates = (results / f"{number:03d}.json" for number in count(1))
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
        log.info(f"scores: {display_path(path)}")
        for name, frames in report.pictures.items():
            written = save_image(path.with_name(f"{path.stem}-{name}"), frames)
            log.info(f"image: {display_path(written)}")

    run_while_others_wait(accelerator, write)
    accelerator.end_training()
