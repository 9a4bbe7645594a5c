"""`Run`: everything around a training loop. The loop itself stays in the script."""

import math
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from copy import deepcopy
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import Any, NoReturn, Self

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import Dataset

from common.errors import FatalError, UserError
from common.logging import append_traceback, counted, log, log_to_file, progress_bar
from common.model_folder import Storable, checkpoint_folder
from common.sampling import SeededDataset, seed_global_generators
from training.checkpoints import Checkpointer
from training.distributed import (
    any_across_ranks,
    gather_on_hosts,
    run_on_main_rank,
    run_while_others_wait,
)
from training.loader import Step, load_steps
from training.logs import (
    Metrics,
    MetricTracker,
    RunLogger,
    StepTimer,
    check_trackers,
)
from training.manifest import CodeSnapshot, calling_script
from training.optim import NonFiniteGuard
from training.options import Options
from training.preemption import (
    OUT_OF_TIME,
    LostRank,
    Preempted,
    PreemptionHandler,
    explain_failure,
)
from training.run_folder import CURVES_FILE, display_path, run_lock
from training.samples import BadSample, BadSampleLimit, LoadingFailed, Transform, as_seeded
from training.start import (
    as_storable,
    choose_folder,
    code_snapshots,
    process_starts,
    resume_or_start,
    workers_for,
)
from training.validation import Best, EvalReport, checksum_of, printed_scores

_EXIT_PREEMPTED = 75  # EX_TEMPFAIL: the run has made progress and saved, so job.sh requeues it
_MAX_UNREAD_STEPS = 1000  # a run that logs even less often still learns that it has diverged


class Run:
    """Resumes a run, hands out its steps, and logs, saves and stops it.

    Enter it after `accelerator.prepare`, since entering restores the newest checkpoint. `model` is
    the unwrapped model that goes into `best/` and `final/`. It may be any `nn.Module`, and the data
    any map-style `Dataset`. Every rank makes the same calls, including `record` in every step.
    `transform` is applied to each training sample in the loader, and so in its workers.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        cfg: Options,
        model: Storable | nn.Module,
        train_set: SeededDataset | Dataset[Any],
        held_out: SeededDataset | Dataset[Any] | None = None,
        best: Best | None = None,
        transform: Transform | None = None,
    ) -> None:
        if cfg.eval_only:
            raise UserError("for --eval-only, the script must call evaluate_saved_model, not Run.")
        self._code = code_snapshots.get(accelerator) or CodeSnapshot(calling_script())
        self.folder = run_on_main_rank(accelerator, lambda: choose_folder(cfg, self._code))
        self.updated = torch.ones((), dtype=torch.bool, device=accelerator.device)
        """`not skipped`, as a tensor on the device. Give it to `update_ema` as `when`."""
        self._transform = transform
        self._accelerator, self._cfg = accelerator, replace(cfg, out=self.folder)
        self._model, self._best = as_storable(accelerator, cfg, model), best
        self._train_set = train_set = as_seeded(train_set)
        self._cfg.workers = workers_for(accelerator, cfg, train_set)
        self._val_set = None if held_out is None else as_seeded(held_out)
        self._val_checksum = ""
        if self._val_set is not None and (best or self._val_set is not held_out):
            # This also finds the faults of a user's own dataset early.
            self._val_checksum = run_on_main_rank(accelerator, partial(checksum_of, self._val_set))
        self._steps_per_epoch = math.ceil(len(train_set) / cfg.batch_size)
        self._total = cfg.steps or max(
            1, math.ceil((cfg.epochs or 0) * len(train_set) / cfg.batch_size)
        )
        self._last = min(cfg.stop_at or self._total, self._total)
        self._logger: RunLogger | None = None  # only the main process has one
        self._line: dict[str, float] = {}  # this step's line of metrics.jsonl
        self._in_step = False  # true while the loop's body runs, and so also after a `break`
        self._evaluating = False  # true from `record` to the end of the step
        self._left_loop = False
        self._overflowed = False  # true if this step will be tried again, at a lower loss scale
        self._cleanup = ExitStack()

    @property
    def finished(self) -> bool:
        """Whether the last step has been taken and evaluated, or the script has left the loop."""
        return self._progress.is_complete or self._left_loop

    @property
    def skipped(self) -> bool:
        """Whether the recorded step was skipped as not finite. Asking waits for the device."""
        return not self.updated

    def steps(self) -> Iterator[Step]:
        """Yield the remaining steps, logging and saving after each as due. Then write `final/`.

        Leaving the loop with `break` is early stopping: the run then saves and finishes when its
        `with` block ends. Every rank must leave at the same step.

        A step whose evaluation was interrupted is yielded again, with its update suppressed. In
        fp16, the first step is yielded again for as long as its gradient overflows the loss scale.
        """
        accelerator, progress = self._accelerator, self._progress
        done = progress.step - self._evaluation_pending
        numbers = range(done + 1, 0 if progress.stopped_early else self._last + 1)
        loading = self._train_set, numbers, self._total, self._transform, progress.batched_noise
        steps = load_steps(accelerator, self._cfg, *loading)
        self._cleanup.callback(steps.close)
        self._timer = StepTimer(accelerator, self._cfg.batch_size)
        show = accelerator.is_main_process
        loaded = self._loaded_on_all_ranks(steps, len(numbers))
        with progress_bar(loaded, "training", self._total, initial=done, show=show) as bar:
            for step in bar:
                self._timer.loaded()
                progress.step = step.number
                # An attempt that may be repeated gets a copy, with its own stream of noise.
                yield from self._hand_out(step if self._scale_fits else deepcopy(step))
                while self._overflowed:
                    yield from self._hand_out(deepcopy(step))
                self._end_step()
                if self._preemption.reason:
                    break
                self._timer.restart()
        self._conclude()

    def due(self, every: int | None) -> bool:
        """Whether this step ends the run, or an interval of `every` steps (None means an epoch)."""
        every, step = self._steps_per_epoch if every is None else every, self._progress.step
        return not self._overflowed and (step == self._total or (every > 0 and step % every == 0))

    def record(self, figures: Metrics) -> None:
        """Take the metrics of a training step, which are logged under `train/`."""
        if not (self._scale_fits or self._evaluation_pending):
            self._overflowed = self._guard.lower_loss_scale(figures.get("loss"))
        if self._overflowed:
            self.updated = torch.zeros_like(self.updated)
            return
        skipped = self._guard.end(figures.get("loss"))
        self.updated, self._evaluating = ~skipped, True
        # One exchange between the hosts tells every rank whether to save, and to stop.
        flags = {"save": self._checkpointer.is_overdue(), **self._preemption.flags()}
        raised = any_across_ranks(self._accelerator, flags)
        self._preemption.settle(raised)
        if "save" in raised or self._evaluation_pending or self.due(self._cfg.save_every):
            self._checkpointer.request()
        if self._progress.open_line is not None:  # the step was counted before the interruption
            self._line = self._progress.open_line
            self._timer.restart()
            return

        self._metrics.add({**figures, **self._guard.metrics()}, skipped)
        waits = self._must_wait_for_device()
        if waits:
            self._read_back()
        self._timer.computed()
        if waits:
            self._timer.warn_of_waiting(self._cfg.workers, self._progress.step == self._last)
        if self.due(self._cfg.log_every):
            self._line = self._training_metrics()

    def report(self, report: EvalReport, fuller: EvalReport | None = None) -> None:
        """Log an evaluation, and save the model as `best/` if its score is the best so far.

        The scores of a `fuller` evaluation are logged in its place, but do not pick `best/`.
        """
        if self._overflowed:
            return
        self._read_back()
        step, best = self._progress.step, self._best
        if best and not math.isfinite(best.value(report.scores)):
            self._checkpointer.abort(f"{best.score} is not finite at step {step}")
        self._progress.scores = (fuller or report).scores
        self._line |= self._progress.scores
        if self._logger:
            paths = [self._logger.picture(step, *named) for named in report.pictures.items()]
            self._progress.pictures = [path.name for path in paths]
        if self._logger and best:
            test = f"{len(report.indices)} of {self._val_set}"
            checksum = self._val_checksum and f"{len(report.indices)} of {self._val_checksum}"
            best.offer(self.folder, self._model, step, best.value(report.scores), test, checksum)

    def __enter__(self) -> Self:
        try:
            self._open()
        except BaseException:
            self.__exit__(*sys.exc_info())
            raise
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> bool:
        accelerator = self._accelerator
        with self._cleanup:
            try:
                if kind is Preempted:
                    self._postpone_evaluation()
                elif isinstance(error, LoadingFailed):
                    self._save_and_fail(error)
                elif error:
                    raise error
                elif self._in_step:
                    self._stop_early()
            except Exception as failure:
                message = explain_failure(failure, self._cfg, self.folder, self._evaluating)
                listens = hasattr(self, "_preemption")  # not if the run has failed to open
                if isinstance(message, LostRank) and accelerator.process_index and listens:
                    self._cleanup.close()  # from here on, a SIGTERM ends this process by itself
                    self._preemption.exit_if_terminated()
                if message or isinstance(failure, UserError):
                    raise message or failure from failure.__cause__
                if not accelerator.is_main_process:
                    append_traceback(self.folder / "train.log", accelerator.process_index)
                raise
            except KeyboardInterrupt:
                log.info("the same command goes on from the last checkpoint")
                raise
            accelerator.wait_for_everyone()
        run_while_others_wait(accelerator, lambda: None)  # for the main process's trackers
        accelerator.end_training()
        if self._preemption.reason not in (None, OUT_OF_TIME) and not self._progress.is_complete:
            sys.exit(_EXIT_PREEMPTED)
        return True

    @property
    def _evaluation_pending(self) -> bool:
        """Whether a stop interrupted the current step's evaluation."""
        return self._progress.open_line is not None

    def _open(self) -> None:
        accelerator, cfg, enter = self._accelerator, self._cfg, self._cleanup.enter_context
        check_trackers(cfg.log_with)
        run_on_main_rank(accelerator, lambda: enter(run_lock(self.folder, cfg)))
        progress = resume_or_start(
            accelerator, self.folder, cfg, self._train_set, self._total, self._code
        )
        self._progress, self._was_finished = progress, progress.is_complete
        self._metrics = MetricTracker(accelerator, progress.unlogged)
        self._guard = enter(closing(NonFiniteGuard(accelerator, cfg.clip_grad_norm, progress)))
        has_scale = (checkpoint_folder(self.folder, progress.step) / "scaler.pt").exists()
        self._scale_fits = not accelerator.scaler or (
            has_scale and progress.skipped < progress.step
        )
        self._checkpointer = Checkpointer(accelerator, cfg, self.folder, self._model, progress)
        self._preemption = PreemptionHandler(
            cfg.max_minutes, self._checkpointer.save_seconds, process_starts.get(accelerator)
        )
        enter(closing(self._preemption.listen()))
        if accelerator.is_main_process:
            enter(log_to_file(self.folder / "train.log"))
            self._logger = enter(closing(RunLogger(accelerator, cfg, self.folder, progress)))
            log.info(f"training on {self._train_set}")
            if self._val_set is not None:
                log.info(f"holding out {self._val_set}")
            log.info(f"main process: {os.getpid()} on {socket.gethostname()}")
            start = f"resuming after step {progress.step} of" if progress.step else "steps 1 to"
            log.info(f"run folder {display_path(self.folder)}: {start} {self._total}")

    def _loaded_on_all_ranks(self, steps: Iterator[Step], count: int) -> Iterator[Step]:
        """Yield each step once every rank has loaded it, and count the replaced samples."""
        limit = BadSampleLimit(self._cfg.batch_size, self._cfg.max_bad_fraction)
        for _ in range(count):
            own: str | list[BadSample]
            try:
                step = next(steps)
                own = step.bad_samples
            except UserError as error:
                own = str(error)
            bad: list[BadSample] = []
            for outcome in gather_on_hosts(own):
                if isinstance(outcome, str):
                    raise LoadingFailed(outcome)
                bad += map(BadSample._make, outcome)
            limit.check(bad)
            self._progress.bad_samples += 0 if self._evaluation_pending else len(bad)
            yield step
        next(steps, None)  # which ends the workers

    def _save_and_fail(self, error: LoadingFailed) -> NoReturn:
        """Save a run whose data has failed between two steps, or during an evaluation."""
        step = self._progress.step
        if not step or (self._in_step and not self._evaluating) or self._overflowed:
            raise error
        if self._evaluating:
            self._progress.open_line = self._line
        self._save()
        raise FatalError(f"{error} The run is saved at step {step}.")

    def _hand_out(self, step: Step) -> Iterator[Step]:
        self._guard.begin(void=self._evaluation_pending)
        # For dropout and the like, which must differ between the ranks' samples.
        key = self._cfg.seed, step.number, self._accelerator.process_index
        seed_global_generators("step", *key, device=self._accelerator.device)
        self._in_step, self._left_loop, self._overflowed = True, False, False
        try:
            yield step
        except GeneratorExit:  # by a `break` or an error, which `__exit__` can tell apart
            self._left_loop = True
            raise

    def _must_wait_for_device(self) -> bool:
        """Whether the host needs this step's outcome now. A CPU has it at no cost."""
        return (
            self._accelerator.device.type == "cpu"
            or not self._scale_fits
            or any(map(self.due, (self._cfg.log_every, self._cfg.eval_every)))
            or self._checkpointer.is_requested
            or self._preemption.reason is not None
            or self._progress.step == self._last
            or len(self._guard.unread) >= _MAX_UNREAD_STEPS
        )

    def _read_back(self) -> None:
        """Learn which of the latest steps were skipped, and end a run that has diverged."""
        steps, skipped_before = len(self._guard.unread), self._progress.skipped
        if not steps:
            return
        divergence = self._guard.read_back()
        self._timer.caught_up()
        if self._progress.skipped - skipped_before < steps and not divergence:
            self._scale_fits = True
            self._checkpointer.prune()  # only now is it known that the newest can be trained on
        if divergence:
            self._checkpointer.abort(divergence)

    def _training_metrics(self) -> dict[str, float]:
        """The `train/` and `perf/` metrics, averaged since the last line of the log."""
        progress = self._progress
        self._read_back()
        self._metrics.read_back()
        counts = {"skipped": progress.skipped, "bad_samples": progress.bad_samples}
        means = self._metrics.take() | {name: count for name, count in counts.items() if count}
        means["epoch"] = progress.step * self._cfg.batch_size / len(self._train_set)
        return {f"train/{name}": value for name, value in means.items()} | self._timer.take()

    def _end_step(self) -> None:
        step, line = self._progress.step, self._line
        self._progress.open_line, self._line = None, {}
        self._in_step = self._evaluating = False
        if self._logger and line:
            self._logger.figures(step, line)
            if "train/loss" in line:
                speed = line["perf/samples_per_s"]
                log.info(f"step {step}: loss {line['train/loss']:.5g}, {speed:.4g} samples/s")
            if "val/count" in line and not self._progress.is_complete:
                log.info(f"step {step}: {printed_scores(line, self._best).as_line()}")
        ends = self._preemption.reason or step == self._last or self._progress.stopped_early
        if ends or self._checkpointer.is_due():
            self._save()
        if "val/count" in line and not (self._progress.is_complete or self._preemption.reason):
            self._plot_curves()

    def _plot_curves(self) -> None:
        if self._logger:
            self._logger.curves(self._best.score if self._best else None)

    def _stop_early(self) -> None:
        """Finish a run whose script has left the loop."""
        progress = self._progress
        self._read_back()
        if not (self._evaluating or self._guard.norms or self._evaluation_pending):
            progress.step -= 1  # it left before this step's update
        elif (
            self._evaluating and not self._evaluation_pending and not self.due(self._cfg.log_every)
        ):
            self._line = self._training_metrics() | self._line  # the last step is always logged
        progress.stopped_early = progress.step < self._total
        self._end_step()
        self._conclude()

    def _postpone_evaluation(self) -> None:
        """Save a run that was stopped during an evaluation, so that a resume evaluates again."""
        if self._evaluation_pending and self._preemption.reason in (OUT_OF_TIME, "SIGUSR1"):
            raise UserError(  # or a job that requeues itself would do so for ever
                f"the evaluation of step {self._progress.step} was cut short again, so the run has "
                "made no progress. Allow it more time, or lower --val-samples."
            )
        self._progress.open_line = self._line
        self._save()
        self._conclude()

    def _save(self) -> None:
        self._read_back()
        self._metrics.read_back()
        if self._logger:
            self._progress.metrics_bytes = self._logger.sync()
            self._code.update()
        self._checkpointer.save()
        self._preemption.save_seconds = self._checkpointer.save_seconds

    def _conclude(self) -> None:
        progress, final = self._progress, self.folder / "final"
        if progress.is_complete or not progress.skipped_in_a_row:
            self._checkpointer.prune()
        if not self._accelerator.is_main_process:
            return
        if not progress.is_complete:
            why, where = self._preemption.reason, f"step {progress.step} of {self._total}"
            how = "the same command goes on" if why else "run it without --stop-at to go on"
            log.info(f"stopped by {why or '--stop-at'}, and saved at {where}: {how}")
            return
        if not final.exists():
            self._model.save_pretrained(final)
        if not self._was_finished:
            self._plot_curves()
        if progress.skipped:
            log.warning(f"skipped {counted(progress.skipped, 'step')} in all")
        if progress.bad_samples:
            log.warning(f"replaced {counted(progress.bad_samples, 'bad sample')} in all")
        if progress.stopped_early:
            log.info(f"the script stopped early, after step {progress.step} of {self._total}")
        self._timer.restart()
        if not self._was_finished:
            log.info(f"time, {self._timer}")
        outcome = (
            "nothing was trained, as the run had already finished"
            if self._was_finished
            else "finished"
        )
        log.info(printed_scores(progress.scores, self._best).as_table(outcome))
        for name in progress.pictures:
            log.info(f"image: {display_path(self.folder / 'samples' / name)}")
        if (self.folder / CURVES_FILE).exists():
            log.info(f"curves: {display_path(self.folder / CURVES_FILE)}")
        log.info(f"model: {display_path(final)}")
