"""A run's metrics and images: collected, printed, and written to its folder and its trackers."""

import fnmatch
import json
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
import torch
from accelerate import Accelerator
from accelerate.tracking import TensorBoardTracker, filter_trackers, get_available_trackers
from torch import Tensor

from common.errors import UserError
from common.files import atomic_write
from common.logging import counted, log
from common.panels import ImageFrames, curves_plot, encode_image
from common.sampling import upload
from training.checkpoints import Progress
from training.distributed import cores_per_process
from training.options import Options, options_as_dict
from training.run_folder import CONFIG_FILE, CURVES_FILE

Metrics = Mapping[str, Tensor | float]
"""A step's metrics. Tensors are averaged over steps and ranks; a float's last value is logged."""

_COMPUTE, _DATA, _REST = "in steps", "waiting for data", "logging, evaluating and saving"


def mean_metrics(micro_batches: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Each metric's mean over a step's micro-batches, detached and still on the device."""
    return {
        name: torch.stack([metrics[name].detach() for metrics in micro_batches]).mean()
        for name in micro_batches[0]
    }


class MetricTracker:
    """Keeps metrics on the device until they are logged, so that no step waits to read them."""

    def __init__(self, accelerator: Accelerator, rows: list[dict[str, float]]) -> None:
        self._accelerator = accelerator
        self._on_device: list[dict[str | None, Tensor]] = []  # None is the key of `skipped`
        self._latest: dict[str, float] = {}
        self.rows = rows
        """Each step's metrics, averaged over the ranks, once they have been read back."""

    def add(self, figures: Metrics, skipped: bool | Tensor = False) -> None:
        """Add a step's metrics, named alike on every rank. A skipped step joins no mean."""
        device, row = self._accelerator.device, dict[str | None, Tensor]()
        for name, value in [*figures.items(), (None, skipped)]:
            if isinstance(value, Tensor) and value.ndim:
                shape = tuple(value.shape)
                raise UserError(f"the metric {name} has shape {shape}. Record its mean instead.")
            if isinstance(value, Tensor):
                row[name] = upload(value.detach().float(), device)
        if isinstance(skipped, Tensor) or not skipped:
            self._on_device.append(row)
        self._latest = {k: float(v) for k, v in figures.items() if k not in row}

    def read_back(self) -> None:
        """Move the metrics into `rows`, with one all-reduce. All ranks call it."""
        tensors = [value for row in self._on_device for value in row.values()]
        if tensors:
            values = iter(self._accelerator.reduce(torch.stack(tensors), "mean").tolist())
            for row in ({name: next(values) for name in row} for row in self._on_device):
                if not row.get(None):
                    self.rows.append({k: v for k, v in row.items() if k is not None})
        self._on_device.clear()

    def take(self) -> dict[str, float]:
        """Return the means of `rows`, and clear them."""
        names = dict.fromkeys(name for row in self.rows for name in row)
        means = {name: fmean(row[name] for row in self.rows if name in row) for name in names}
        self.rows.clear()
        return means | self._latest


class StepTimer:
    """Times data loading and compute. Its `str` says where all the time so far has gone.

    The host runs ahead of a GPU, so there a wait for data counts only while the GPU is idle.
    """

    def __init__(self, accelerator: Accelerator, batch_size: int) -> None:
        self._accelerator, self._batch_size = accelerator, batch_size
        self._data = self._compute = 0.0
        self._steps = 0
        self._totals = dict.fromkeys([_COMPUTE, _DATA, _REST], 0.0)
        self._first_step: tuple[float, float] | None = None  # its data and compute seconds
        self._since = time.perf_counter()
        self._warned = False
        self._idle_from: torch.Event | None = None
        self._waits: list[tuple[float, torch.Event, torch.Event]] = []

    def __str__(self) -> str:
        total = sum(self._totals.values())
        parts = (f"{seconds / total:.1%} {what}" for what, seconds in self._totals.items())
        return f"{total:.0f} s: {'; '.join(parts)}"

    def restart(self) -> None:
        """Count the time since the last call as neither data loading nor compute."""
        self._lap(_REST)
        self._idle_from = self._event() if self._accelerator.device.type == "cuda" else None

    def loaded(self) -> None:
        """Mark that a step's batch has arrived."""
        waited = self._lap(_DATA)
        self._data += waited
        if self._idle_from is not None:
            self._waits.append((waited, self._idle_from, self._event()))

    def computed(self) -> None:
        """Mark that the host has finished the step."""
        self._compute += self._lap(_COMPUTE)
        self._steps += 1
        self._first_step = self._first_step or (self._data, self._compute)

    def caught_up(self) -> None:
        """Once the device is known to be idle, count the waits that it was busy in as compute."""
        busy = 0.0
        with suppress(RuntimeError):  # events that cannot be timed leave the host's figures
            busy = sum(max(0, x - start.elapsed_time(end) / 1000) for x, start, end in self._waits)
        self._waits.clear()
        self._data, self._compute = self._data - busy, self._compute + busy
        self._totals[_DATA] -= busy
        self._totals[_COMPUTE] += busy

    def warn_of_waiting(self, workers: int, is_last_step: bool) -> None:
        """Warn once if, after the first step, over a quarter of the time was a wait for data."""
        first_data, first_compute = self._first_step or (0.0, 0.0)
        waited = self._totals[_DATA] - first_data
        total = waited + self._totals[_COMPUTE] - first_compute
        is_settled = total > 30 or (is_last_step and waited > 1)
        if self._warned or not is_settled or waited < total / 4:
            return
        self._warned, cores = True, cores_per_process(self._accelerator)
        advice = "Raise" if workers < cores - 1 else "Give it more cores, and raise"
        log.warning(
            f"the run waits for data {waited / total:.0%} of the time. {advice} --workers, which "
            f"is {workers} with {counted(cores, 'core')}, or put the data on a faster disk."
        )

    def take(self) -> dict[str, float]:
        """Return the `perf/` metrics since the last call, averaged over ranks. All call it."""
        device = self._accelerator.device
        own = [self._data / self._steps, self._compute / self._steps, peak_memory(device) / 2**20]
        means = self._accelerator.reduce(torch.tensor(own, device=device), "mean")
        data, compute, memory = means.tolist()
        self._data, self._compute, self._steps = 0.0, 0.0, 0
        return {
            "perf/samples_per_s": self._batch_size / (data + compute),
            "perf/data_s": data,
            "perf/compute_s": compute,
            "perf/peak_memory_mib": round(memory),
        }

    def _event(self) -> torch.Event:
        event = torch.Event(self._accelerator.device, enable_timing=True)
        event.record()
        return event

    def _lap(self, what: str) -> float:
        before, self._since = self._since, time.perf_counter()
        self._totals[what] += self._since - before
        return self._since - before


def peak_memory(device: torch.device) -> int:
    """Peak memory in bytes: allocated by tensors on a CUDA device, or else the process's RSS."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


@dataclass(frozen=True)
class ScoreTable:
    """An evaluation's metrics as they are printed, each beside its strongest baseline."""

    scores: Mapping[str, float]
    first: str = ""
    """The main metric. With one, only it, those with a baseline, and `also_shown` are printed."""
    baseline_of_first: str = ""
    also_shown: tuple[str, ...] = ()

    def as_line(self) -> str:
        """All the metrics in one line, for the log."""
        return ", ".join(map(self._describe, self._names()))

    def as_table(self, title: str) -> str:
        """`title` and the first metric, and then a row for each metric."""
        names = self._names()
        if not names:
            return title
        cells = [("metric", "model", "baseline")]
        for name in names:
            value = self.scores[name]
            pair = (None, value) if name.startswith("baseline/") else (value, self._baseline(name))
            ours, theirs = ("" if x is None else f"{x:.5g}" for x in pair)
            cells.append((name, ours, theirs))
        width = max(len(name) for name, _, _ in cells)
        lines = (f"  {name:<{width}} {a:>11} {b:>11}".rstrip() for name, a, b in cells)
        return "\n".join([f"{title}: {self._describe(names[0])}", *lines])

    def _names(self) -> list[str]:
        scores = self.scores
        paired = [x.replace("baseline/", "val/", 1) for x in scores if x.startswith("baseline/")]
        if self.first:
            names = [self.first, *(name for name in paired if name in scores)]
            names += [x for pattern in self.also_shown for x in fnmatch.filter(scores, pattern)]
        else:
            names = [name for name in scores if name.startswith("val/") and name != "val/count"]
            names += [name.replace("val/", "baseline/", 1) for name in paired if name not in scores]
        return list(dict.fromkeys(names))

    def _baseline(self, name: str) -> float | None:
        """`baseline/strongest_x` goes before `baseline/x`, which `val/x_ransac` shares too."""
        own = name.replace("val/", "baseline/", 1)
        if own == name:
            return None
        keys = [self.baseline_of_first] if name == self.first else []
        keys += [own.replace("/", "/strongest_", 1), own]
        keys += [own.rpartition("_")[0]] if self.first else []
        return next((self.scores[key] for key in keys if key in self.scores), None)

    def _describe(self, name: str) -> str:
        value, baseline = self.scores[name], self._baseline(name)
        if baseline is None:
            return f"{name} {value:.5g}"
        return f"{name} {value:.4g} (baseline {baseline:.4g})"


def check_trackers(names: Sequence[str]) -> None:
    """Refuse a tracker that is not installed, which Accelerate would silently drop."""
    available = [str(tracker) for tracker in get_available_trackers()]
    for name in names:
        if name not in (*available, "none"):
            raise UserError(
                f"--log-with {name}: no such tracker is installed. "
                f"Install it, or choose from {', '.join(available)} and none."
            )


def finite_or_null(values: Mapping[str, float]) -> dict[str, float | None]:
    """Replace NaN and infinity, which JSON does not have, by None."""
    return {key: value if math.isfinite(value) else None for key, value in values.items()}


def save_image(stem: Path, picture: ImageFrames) -> Path:
    """Write an animation as a GIF, or a still image as a PNG, and return its path."""
    content, suffix = encode_image(picture)
    path = stem.with_name(stem.name + suffix)
    with atomic_write(path) as staged:
        staged.write_bytes(content)
    return path


class RunLogger:
    """Logs metrics and images on the main process. A resume drops what followed the checkpoint."""

    def __init__(
        self, accelerator: Accelerator, cfg: Options, folder: Path, progress: Progress
    ) -> None:
        self._accelerator, self._folder = accelerator, folder
        self._metrics = (folder / "metrics.jsonl").open("ab")
        self._metrics.truncate(min(progress.metrics_bytes, self._metrics.tell()))

        self._thread_hook, threading.excepthook = threading.excepthook, self._thread_failed

        # The folder is named after options that depend on the data, so the trackers start here.
        accelerator.project_configuration.logging_dir = str(folder)
        others = [name for name in cfg.log_with if name not in ("tensorboard", "none")]
        accelerator.log_with = filter_trackers([*others], folder)
        self._board: TensorBoardTracker | None = None
        if "tensorboard" in cfg.log_with:
            self._board = TensorBoardTracker("tensorboard", folder, purge_step=progress.step + 1)
            accelerator.log_with.append(self._board)
        accelerator.init_trackers("visionloops")
        for tracker in accelerator.trackers:
            if isinstance(tracker, TensorBoardTracker):
                # As text, because its table of hyperparameters takes no lists, and adds folders.
                text = (folder / CONFIG_FILE).read_text(encoding="utf-8")
                indented = "".join(f"    {line}" for line in text.splitlines(keepends=True))
                tracker.writer.add_text("config", indented, progress.step)
            else:
                tracker.store_init_configuration(options_as_dict(cfg))

    def figures(self, step: int, values: Mapping[str, float]) -> None:
        """Write a step's metrics to `metrics.jsonl`, as one line, and to the trackers."""
        self._metrics.write(json.dumps({"step": step, **finite_or_null(values)}).encode() + b"\n")
        self._metrics.flush()
        self._track(step, lambda: self._accelerator.log(dict(values), step=step))

    def picture(self, step: int, name: str, picture: ImageFrames) -> Path:
        """Write an image to `samples/` and to TensorBoard."""
        path = save_image(self._folder / "samples" / f"step-{step:08d}-{name}", picture)
        if self._board:
            from tensorboard.compat.proto.summary_pb2 import Summary

            # `add_video` needs moviepy; TensorBoard plays a GIF that is stored as an image.
            width, height = picture[0].size
            image = Summary.Image(
                height=height, width=width, encoded_image_string=path.read_bytes()
            )
            summary = Summary(value=[Summary.Value(tag=name, image=image)])
            self._track(step, lambda: self._add_summary(summary, step))
        return path

    def curves(self, score: str | None) -> None:
        """Plot the training loss and the validation metric `score` from `metrics.jsonl`."""
        curves: dict[str, dict[int, float]] = {name: {} for name in ("train/loss", score) if name}
        with suppress(FileNotFoundError), (self._folder / "metrics.jsonl").open("rb") as lines:
            for line in lines:
                with suppress(ValueError):  # a line that a crash has cut short
                    row = json.loads(line)
                    for name in (name for name in curves if row.get(name) is not None):
                        curves[name][row["step"]] = row[name]
        if any(curves.values()):
            plot = curves_plot({name: points for name, points in curves.items() if points})
            save_image((self._folder / CURVES_FILE).with_suffix(""), plot)

    def sync(self) -> int:
        """Flush `metrics.jsonl` to the disk, and return its length in bytes."""
        os.fsync(self._metrics.fileno())
        return os.fstat(self._metrics.fileno()).st_size

    def close(self) -> None:
        """Close the file and the trackers."""
        with suppress(OSError):  # each line was flushed, so such an error has been raised before
            self._metrics.close()
        while self._accelerator.trackers:
            with suppress(OSError):
                self._accelerator.trackers.pop().finish()
        threading.excepthook = self._thread_hook

    def _add_summary(self, summary: Any, step: int) -> None:
        assert self._board is not None
        self._board.writer.file_writer.add_summary(summary, step)

    def _track(self, step: int, write: Callable[[], None]) -> None:
        """Write to the trackers. If TensorBoard's file has been deleted, start a new one."""
        try:
            write()
        except FileNotFoundError as error:
            if not self._board or "tfevents" not in str(error):
                raise
            log.warning(f"tensorboard/ was deleted, and starts again at step {step}")
            with suppress(OSError):
                self._board.finish()
            self._board.start()
            with suppress(FileNotFoundError):  # the next write notices it again
                write()

    def _thread_failed(self, failure: threading.ExceptHookArgs) -> None:
        # TensorBoard raises its writer's error again, in the thread that logs.
        if not type(failure.thread).__module__.startswith("tensorboard"):
            self._thread_hook(failure)
