"""Readies a process for a run: checks of the launch, threads, seed and messages."""

import atexit
import math
import os
import re
import socket
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import NoReturn, Self

import torch
from accelerate import Accelerator
from torch import Tensor
from torch.distributed import DistNetworkError

from common.errors import UserError, reason
from common.files import is_disk_full, write_error
from common.logging import counted, log, progress_bar
from common.model_folder import Storable, checkpoint_folder
from common.private_apis import prepared_models
from common.sampling import SeededDataset
from training.checkpoints import abort_diverged, prune_checkpoints, resume_or_start, save_checkpoint
from training.distributed import any_across_ranks, check_launch, cores_per_process, run_on_main_rank
from training.loader import Step, load_steps
from training.logs import RunLogger, append_traceback, check_trackers, log_to_file, start_logging
from training.metrics import Metrics, MetricTracker, StepTimer
from training.optim import NonFiniteGuard
from training.options import Options
from training.preemption import OUT_OF_TIME, Preempted, PreemptionHandler
from training.run_folder import display_path, run_folder, run_lock
from training.validation import Best, EvalReport

_TO_SETTLE = 0.5  # seconds
_ONE_BY_ONE = r"(?s)Grad strides do not match.*grad\.sizes\(\) = \[\d+, \d+, 1, 1\]"

_STOPPED = 75  # EX_TEMPFAIL: it has moved on and saved, so slurm/job.sh requeues it
_PATIENCE = 10  # skipped steps in a row that end a run
_PATIENCE_IN_FP16 = 40  # its scale may have to halve many times before the first step fits
_SLOW_DISK = 50e6  # bytes a second, until a checkpoint has been timed

_NO_MEMORY = re.compile(r"can't allocate memory|out of memory|not enough memory")
_NO_PEER = re.compile(
    r"Connection (closed|reset) by peer|gloo.*(Broken pipe|Timed out)|remote process exited"
)


def set_up(accelerator: Accelerator, cfg: Options) -> None:
    """Call this first, before the data is opened or the model built."""
    start_logging(accelerator.is_main_process)
    PreemptionHandler.start_clock(cfg)
    check_launch(accelerator)
    _check_batch(accelerator.num_processes, cfg)
    if accelerator.num_processes > 1:
        # gloo's threads outlive their group, and need Python to free the last tensors that they
        # exchanged. One that asks for it once it is shutting down aborts a finished run.
        atexit.register(time.sleep, _TO_SETTLE)
        warnings.filterwarnings("ignore", _ONE_BY_ONE)  # such a kernel lies alike in either layout

    torch.set_num_threads(cfg.threads or cores_per_process(accelerator))
    torch.manual_seed(cfg.seed % 2**64)  # for the first weights; every later draw is keyed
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
        f"global batch {cfg.batch_size}"
    )


def _check_batch(processes: int, cfg: Options) -> None:
    parts = processes * cfg.grad_accum
    if cfg.batch_size % parts and not cfg.eval_only:
        raise UserError(
            f"--batch-size {cfg.batch_size} cannot be shared evenly among "
            f"{counted(processes, 'process')} with --grad-accum {cfg.grad_accum}. "
            f"It is the global batch: make it a multiple of {parts}."
        )


class Run:
    """Enter it once the models and optimisers are prepared: it restores the newest checkpoint.

    `model` is the unwrapped model that goes into `best/` and `final/`. All processes make the
    same calls, and `record` is one of them in every step.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        cfg: Options,
        model: Storable,
        train_set: SeededDataset,
        held_out: SeededDataset,
        best: Best,
    ) -> None:
        self.folder = run_folder(cfg)
        self.skipped = False
        """Whether the recorded step left the model alone. State of your own should stay too."""
        self._accelerator, self._cfg = accelerator, replace(cfg, out=self.folder)
        self._model, self._train_set, self._held_out, self._best = model, train_set, held_out, best
        self._per_epoch = math.ceil(len(train_set) / cfg.batch_size)
        self._total = cfg.steps or max(
            1, math.ceil((cfg.epochs or 0) * len(train_set) / cfg.batch_size)
        )
        self._last = min(cfg.stop_at or self._total, self._total)
        self._logs: RunLogger | None = None  # on the main process
        self._line: dict[str, float] = {}
        self._raised: set[str] = set()  # the flags of this step, from all processes
        self._recorded = self._save_due = self._unpruned = False
        self._cleanup = ExitStack()

    @property
    def finished(self) -> bool:
        """Whether the run has taken all of its steps, and evaluated the last."""
        return self._progress.step == self._total and self._progress.open_line is None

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
                    self._put_off_evaluation()
                elif error:
                    raise error
            except Exception as failure:
                told = explain_failure(failure, self._cfg, self.folder, scoring=self._recorded)
                if told or isinstance(failure, UserError):
                    raise told or failure from failure.__cause__
                if not accelerator.is_main_process:
                    append_traceback(self.folder / "train.log", accelerator.process_index)
                raise
            except KeyboardInterrupt:
                log.info("the same command goes on from the last checkpoint")
                raise
            accelerator.wait_for_everyone()
        accelerator.end_training()
        if self._stops.reason not in (None, OUT_OF_TIME) and not self.finished:
            sys.exit(_STOPPED)
        return True

    def steps(self) -> Iterator[Step]:
        """The steps that remain. Logs and saves after each as due, and then writes `final/`.

        A step whose evaluation a stop cut short comes again, and is skipped but for that.
        """
        accelerator, state = self._accelerator, self._progress
        done = state.step - (state.open_line is not None)
        numbers = range(done + 1, self._last + 1)
        steps = load_steps(accelerator, self._cfg, self._train_set, numbers, self._total)
        self._cleanup.callback(steps.close)
        self._speed = StepTimer(accelerator, self._cfg.batch_size)
        with progress_bar(
            steps, "training", self._total, initial=done, show=accelerator.is_main_process
        ) as bar:
            for step in bar:
                self._speed.loaded()
                self._guard.begin(void=state.open_line is not None)
                state.step = step.number
                yield step
                self._end_step()
                if self._stops.reason:
                    break
                self._speed.restart()
        self._conclude()

    def due(self, every: int | None) -> bool:
        """Whether this step ends an interval of `every` steps (None: an epoch), or the run."""
        every, step = self._per_epoch if every is None else every, self._progress.step
        return step == self._total or (every > 0 and step % every == 0)

    def record(self, figures: Metrics) -> None:
        """Take a step's figures, which are logged under `train/`, and learn how the step went."""
        state, minutes, loss = self._progress, self._cfg.save_minutes, figures.get("loss")
        flags = {
            "loss": isinstance(loss, Tensor) and ~loss.isfinite(),
            "save": 0 < 60 * minutes < time.monotonic() - self._saved_at,
        }
        self._raised = any_across_ranks(
            self._accelerator, flags | self._guard.flags() | self._stops.flags()
        )
        self._stops.settle(self._raised)
        self._speed.computed()
        self._recorded, self.skipped = True, "gradient" in self._raised
        if self.skipped or "statistic" in self._raised:
            self._guard.undo()
        if state.open_line is not None:
            self._line = state.open_line
            return

        self._tally.add(figures, self.skipped)
        if self.skipped:
            self._note_skip("loss" if "loss" in self._raised else "gradient")
        else:
            self._note_update()
        if self.due(self._cfg.log_every):
            self._tally.read_back()
            means = self._tally.take() | ({"skipped": state.skipped} if state.skipped else {})
            means["epoch"] = state.step * self._cfg.batch_size / len(self._train_set)
            self._line = {f"train/{name}": x for name, x in means.items()} | self._speed.take()

    def report(self, report: EvalReport) -> None:
        """Log an evaluation, and keep the model as `best/` if it has earned that."""
        step = self._progress.step
        if not math.isfinite(report.scores[self._best.score]):
            self._give_up(f"{self._best.score} is not finite at step {step}")
        self._line |= report.scores
        self._progress.scores = report.scores
        if self._logs:
            paths = [self._logs.picture(step, *named) for named in report.pictures.items()]
            self._progress.pictures = [path.name for path in paths]
            test = f"{len(report.indices)} of {self._held_out}"
            self._best.offer(self.folder, self._model, step, report.scores[self._best.score], test)

    def _open(self) -> None:
        accelerator, cfg, keep = self._accelerator, self._cfg, self._cleanup.enter_context
        check_trackers(cfg.log_with)
        run_on_main_rank(accelerator, lambda: keep(run_lock(self.folder, cfg)))
        state = resume_or_start(accelerator, self.folder, cfg, self._train_set, self._total)
        self._progress = state
        self._tally = MetricTracker(accelerator, state.unlogged)
        self._guard = keep(closing(NonFiniteGuard(accelerator)))
        # Weights, and Adam's two moments.
        size = 3 * sum(
            p.nbytes for model in prepared_models(accelerator) for p in model.parameters()
        )
        self._stops = keep(closing(PreemptionHandler(cfg.max_minutes, size / _SLOW_DISK).listen()))
        self._saved_at, self._unpruned = time.monotonic(), True

        if accelerator.is_main_process:
            keep(log_to_file(self.folder / "train.log"))
            self._logs = keep(closing(RunLogger(accelerator, cfg, self.folder, state)))
            log.info(f"training on {self._train_set}")
            log.info(f"holding out {self._held_out}")
            log.info(f"main process: {os.getpid()} on {socket.gethostname()}")
            start = f"resuming after step {state.step} of" if state.step else "steps 1 to"
            log.info(f"run folder {display_path(self.folder)}: {start} {self._total}")

    def _note_update(self) -> None:
        self._progress.skipped_in_a_row = 0
        if "statistic" in self._raised:
            log.warning(f"step {self._progress.step}: a running statistic overflowed: all put back")
        if self._unpruned:  # only now is it known that the newest checkpoint can be trained on
            self._prune()

    def _note_skip(self, what: str) -> None:
        state = self._progress
        state.skipped += 1
        state.skipped_in_a_row += 1
        log.warning(f"step {state.step} is skipped: its {what} is not finite")
        patience = _PATIENCE_IN_FP16 if self._accelerator.scaler else _PATIENCE
        if state.skipped_in_a_row >= min(patience, self._total):
            steps = counted(state.skipped_in_a_row, "step")
            self._give_up(f"the {what} is not finite at step {state.step}, for {steps} in a row")

    def _give_up(self, why: str) -> NoReturn:
        abort_diverged(self._accelerator, self.folder, self._model, self._progress, why)

    def _end_step(self) -> None:
        state, line = self._progress, self._line
        repeated, state.open_line, self._line = state.open_line is not None, None, {}
        self._recorded = False
        if self._logs and line:
            self._logs.figures(state.step, line)
            if "train/loss" in line:
                speed = line["perf/samples_per_s"]
                log.info(f"step {state.step}: loss {line['train/loss']:.5g}, {speed:.4g} samples/s")
            if "val/count" in line and not self.finished:
                log.info(f"step {state.step}: {self._best.summary(line)}")
        self._save_due |= self.due(self._cfg.save_every) or "save" in self._raised or repeated
        ends = self._stops.reason or state.step == self._last
        if ends or (self._save_due and not state.skipped_in_a_row):
            self._save()

    def _put_off_evaluation(self) -> None:
        if self._progress.open_line is not None and self._stops.reason in (OUT_OF_TIME, "SIGUSR1"):
            raise UserError(  # or a job that requeues itself would do so for ever
                f"the evaluation of step {self._progress.step} was cut short again, so the run has "
                "not moved. Allow it more time, or lower --val-samples."
            )
        self._progress.open_line = self._line
        self._save()
        self._conclude()

    def _save(self) -> None:
        began, state = time.monotonic(), self._progress
        self._tally.read_back()
        if self._logs:
            state.metrics_bytes = self._logs.sync()
        folder = checkpoint_folder(self.folder, state.step)
        save_checkpoint(self._accelerator, folder, self._model, state)
        self._saved_at, self._save_due, self._unpruned = time.monotonic(), False, True
        self._stops.save_seconds = self._saved_at - began

    def _prune(self) -> None:
        if self._accelerator.is_main_process:
            prune_checkpoints(self.folder, self._cfg.keep)
        self._unpruned = False

    def _conclude(self) -> None:
        state, final = self._progress, self.folder / "final"
        if self.finished or not state.skipped_in_a_row:
            self._prune()
        if not self._accelerator.is_main_process:
            return
        if not self.finished:
            why, where = self._stops.reason, f"step {state.step} of {self._total}"
            how = "the same command goes on" if why else "run it without --stop-at to go on"
            log.info(f"stopped by {why or '--stop-at'}, and saved at {where}: {how}")
            return
        if not final.exists():
            self._model.save_pretrained(final)
        if state.skipped:
            log.warning(f"skipped {counted(state.skipped, 'step')} in all")
        self._speed.restart()
        log.info(f"time, {self._speed}")
        log.info(f"finished: {self._best.summary(state.scores)}")
        for name in state.pictures:
            log.info(f"picture: {display_path(self.folder / 'samples' / name)}")
        log.info(f"model: {display_path(final)}")


def explain_failure(
    error: BaseException, cfg: Options, folder: Path, scoring: bool
) -> UserError | None:
    """A message in place of a traceback, for a full disk, a lack of memory or a lost process."""
    text = str(error) if isinstance(error, RuntimeError) else ""
    if isinstance(error, OSError) and is_disk_full(error):
        return write_error(Path(error.filename or folder), error)
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or _NO_MEMORY.search(text):
        advice = _scoring_advice(cfg) if scoring else _training_advice(cfg)
        return UserError(f"out of memory. {advice} ({reason(error)}.)")
    if isinstance(error, DistNetworkError) or _NO_PEER.search(text):
        return UserError(
            "another process of this run has ended, or does not answer: look for its error. "
            "The same command goes on from the last checkpoint."
        )
    return None


def _scoring_advice(cfg: Options) -> str:
    return f"An evaluation was running: lower --eval-batch-size, which is {cfg.eval_batch_size}."


def _training_advice(cfg: Options) -> str:
    unused = getattr(cfg, "activation_checkpointing", None) is False
    also = ", or add --activation-checkpointing, which gives the same gradients" if unused else ""
    return (
        f"Raise --grad-accum, which is {cfg.grad_accum}: the batch stays, and is taken in "
        f"smaller parts{also}. The run may be resumed with that."
    )
