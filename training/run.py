"""A run: it resumes, hands out steps, logs and saves. The training stays in the script."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from accelerate import Accelerator

from common.batch import Samples
from common.errors import UserError
from common.messages import log, progress
from common.model_folder import Storable, saved_steps
from training.batches import Step, load_steps
from training.best import Best
from training.checkpoints import Progress, load_checkpoint, save_checkpoint
from training.config_file import write_config
from training.figures import Figures, Tally
from training.logs import Logs, check_trackers
from training.options import Options
from training.run_folder import check_folder, run_folder, shown
from training.scoring import Report
from training.transcript import transcript_in


class Run:
    """Enter it once the models and optimisers are prepared: it restores the newest checkpoint.

    `model` is the unwrapped model that goes into `best/` and `final/`. All processes make the
    same calls.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        cfg: Options,
        model: Storable,
        train_set: Samples,
        held_out: Samples,
        best: Best,
    ) -> None:
        self.folder = run_folder(cfg)
        self._accelerator, self._cfg = accelerator, replace(cfg, out=self.folder)
        self._model, self._train_set, self._held_out, self._best = model, train_set, held_out, best
        self._per_epoch = math.ceil(len(train_set) / cfg.batch_size)
        self._total = cfg.steps or max(
            1, math.ceil((cfg.epochs or 0) * len(train_set) / cfg.batch_size)
        )
        self._last = min(cfg.stop_at or self._total, self._total)
        self._logs: Logs | None = None  # on the main process
        self._line: dict[str, float] = {}
        self._seconds: list[tuple[float, float]] = []  # for data and for compute, a step
        self._cleanup = ExitStack()

    @property
    def finished(self) -> bool:
        """Whether the run has taken all of its steps."""
        return self._progress.step == self._total

    def __enter__(self) -> Self:
        accelerator, cfg = self._accelerator, self._cfg
        check_trackers(cfg.log_with)
        check_folder(self.folder, cfg)
        fingerprint = getattr(self._train_set, "fingerprint", "")
        fresh = Progress(train_samples=len(self._train_set), fingerprint=fingerprint)
        self._progress = (
            load_checkpoint(accelerator, self.folder, partial(self._check, fresh)) or fresh
        )
        self._progress.total = self._total
        self._tally = Tally(accelerator, self._progress.unlogged)
        accelerator.wait_for_everyone()  # all have read the folder before one writes to it

        if accelerator.is_main_process:
            step, final = self._progress.step, self.folder / "final"
            if final.exists() and not self.finished:  # a finished run is being extended
                final.rename(_unused(final.with_name(f"final-step-{step:08d}")))
            if not self.finished:
                write_config(self.folder, cfg)
            self._cleanup.enter_context(transcript_in(self.folder / "train.log"))
            logs = Logs(accelerator, cfg, self.folder, self._progress)
            self._logs = self._cleanup.enter_context(closing(logs))
            log.info(f"training on {self._train_set}")
            log.info(f"holding out {self._held_out}")
            start = f"resuming after step {step} of" if step else "steps 1 to"
            log.info(f"run folder {shown(self.folder)}: {start} {self._total}")
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        if kind is KeyboardInterrupt:
            log.info("the same command continues from the last checkpoint")
        self._cleanup.__exit__(kind, *details)
        if kind is None:
            self._accelerator.wait_for_everyone()
            self._accelerator.end_training()

    def steps(self) -> Iterator[Step]:
        """The steps that remain. Logs and saves after each as due, and then writes `final/`."""
        accelerator, cfg, done = self._accelerator, self._cfg, self._progress.step
        steps = load_steps(
            accelerator, cfg, self._train_set, range(done + 1, self._last + 1), self._total
        )
        with progress(
            steps, "training", self._total, initial=done, show=accelerator.is_main_process
        ) as bar:
            self._asked = time.perf_counter()
            for step in bar:
                self._given = time.perf_counter()
                self._progress.step = step.number
                yield step
                if self._line:
                    self._write_line()
                if self.due(cfg.save_every) or step.number == self._last:
                    self._save()
                self._asked = time.perf_counter()
        if accelerator.is_main_process:
            self._conclude()

    def due(self, every: int | None) -> bool:
        """Whether this step ends an interval of `every` steps (None: an epoch), or the run."""
        every = self._per_epoch if every is None else every
        return self.finished or (every > 0 and self._progress.step % every == 0)

    def record(self, figures: Figures) -> None:
        """Take a step's figures, which are logged under `train/`."""
        self._tally.add(figures)
        if logging := self.due(self._cfg.log_every):
            self._read_back()  # waits for the device, so it belongs to the compute time
        elif self._cfg.timing and self._accelerator.device.type != "cpu":
            torch.accelerator.synchronize()
        self._seconds.append((self._given - self._asked, time.perf_counter() - self._given))
        if logging:
            self._line |= {f"train/{name}": value for name, value in self._tally.take().items()}
            self._line |= {"train/epoch": self._epochs_done(), **self._speed()}

    def report(self, report: Report) -> None:
        """Log an evaluation, and keep the model as `best/` if it has earned that."""
        step = self._progress.step
        if not math.isfinite(report.scores[self._best.score]):
            raise self._diverged(self._best.score)
        self._line |= report.scores
        self._progress.scores = report.scores
        if self._logs:
            paths = [self._logs.picture(step, *named) for named in report.pictures.items()]
            self._progress.pictures = [path.name for path in paths]
            test = f"{len(report.indices)} of {self._held_out}"
            self._best.offer(self.folder, self._model, step, report.scores[self._best.score], test)

    def _epochs_done(self) -> float:
        return self._progress.step * self._cfg.batch_size / len(self._train_set)

    def _check(self, fresh: Progress, progress: Progress) -> None:
        if self._total <= progress.step and not self._total == progress.step == progress.total:
            raise UserError(
                f"{self.folder} has reached step {progress.step}, and --steps or --epochs now asks "
                f"for {self._total}. Ask for more, or choose another --out."
            )
        same_count = progress.train_samples == fresh.train_samples
        if not same_count or progress.fingerprint != fresh.fingerprint:
            now = "others" if same_count else fresh.train_samples
            raise UserError(
                f"{self.folder} was trained on {progress.train_samples} samples, and there are now "
                f"{now}: the files of --data have changed, or --val-data has "
                "changed what is held out of them. Undo that, or start a new run with another "
                "--out and this one as --init-from."
            )

    def _read_back(self) -> None:
        self._tally.read_back()
        # A scaler skips such steps by design. Without one, they have spoilt the weights.
        losses = (row.get("loss", 0.0) for row in self._tally.rows)
        if self._accelerator.scaler is None and not all(map(math.isfinite, losses)):
            raise self._diverged("the loss")

    def _diverged(self, what: str) -> UserError:
        saved = saved_steps(self.folder)
        advice = f"Go on from step {saved[-1]} with --out {self.folder} and" if saved else "Try"
        step = self._progress.step
        return UserError(f"{what} is no longer finite by step {step}. {advice} a lower --lr.")

    def _speed(self) -> dict[str, float]:
        seconds = torch.tensor(self._seconds, device=self._accelerator.device).mean(dim=0)
        data, compute = self._accelerator.reduce(seconds, "mean").tolist()
        self._seconds.clear()
        rate = self._cfg.batch_size / (data + compute)
        return {"perf/samples_per_s": rate, "perf/data_s": data, "perf/compute_s": compute}

    def _write_line(self) -> None:
        line, self._line, step = self._line, {}, self._progress.step
        if self._logs:
            self._logs.figures(step, line)
            if "train/loss" in line:
                speed = line["perf/samples_per_s"]
                log.info(f"step {step}: loss {line['train/loss']:.5g}, {speed:.4g} samples/s")
            if "val/count" in line and not self.finished:
                log.info(f"step {step}: {self._best.summary(line)}")

    def _save(self) -> None:
        self._read_back()
        if self._logs:
            self._progress.metrics_bytes = self._logs.sync()
        save_checkpoint(self._accelerator, self.folder, self._model, self._progress, self._cfg.keep)

    def _conclude(self) -> None:
        progress, final = self._progress, self.folder / "final"
        if not self.finished:
            log.info(f"stopped after step {progress.step}: run it without --stop-at to go on")
            return
        if not final.exists():
            self._model.save_pretrained(final)
        log.info(f"finished: {self._best.summary(progress.scores)}")
        for name in progress.pictures:
            log.info(f"picture: {shown(self.folder / 'samples' / name)}")
        log.info(f"model: {shown(final)}")


def _unused(path: Path) -> Path:
    while path.exists():
        path = path.with_name(f"{path.name}+")
    return path
