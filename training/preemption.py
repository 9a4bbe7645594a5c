"""How a run ends early: by a signal, a time limit or a lost launcher, or by a machine's failure.

A signal handler only takes note. The ranks compare notes after each step and between the batches
of an evaluation, so they all save and stop at the same place, whichever of them was signalled.
"""

import math
import os
import re
import signal
import sys
import time
from contextvars import ContextVar
from pathlib import Path
from types import FrameType
from typing import NamedTuple, Self

import psutil
import torch
from accelerate import Accelerator
from torch.distributed import DistNetworkError, DistStoreError

from common.errors import UserError, reason, signal_handlers, stop_signals
from common.files import is_disk_full, write_error
from training.distributed import any_across_ranks, has_launcher
from training.options import Options

OUT_OF_TIME = "--max-minutes"
_ORPHANED = "the end of its launcher"
_START_AND_EXIT = 5.0  # seconds for a launcher to start, and for the processes to end
_OUT_OF_MEMORY = re.compile(r"can't allocate memory|out of memory|not enough memory")
_LOST_RANK = re.compile(
    r"Connection (closed|reset) by peer|gloo.*(Broken pipe|Timed out)|remote process exited"
)


class Preempted(Exception):
    """Leaves an evaluation because the run has to stop. `Run` catches it and saves."""


class LostRank(UserError):
    """Another rank has ended, and has probably said why."""


class ProcessStart(NamedTuple):
    """When the clock of `--max-minutes` started, and the id of the launcher, if there is one."""

    time: float
    launcher: int | None

    @classmethod
    def of(cls, cfg: Options) -> Self:
        """Now; or, if the script is the main program, the moment before its slow imports."""
        is_program = type(cfg).__module__ == "__main__"
        age = time.time() - psutil.Process().create_time() if is_program else 0
        return cls(time.monotonic() - max(0, age), os.getppid() if has_launcher() else None)


class PreemptionHandler:
    """Collects this process's reasons to stop, between calls of `listen` and `close`."""

    def __init__(
        self, max_minutes: float | None, save_seconds: float, start: ProcessStart | None = None
    ) -> None:
        self.save_seconds = save_seconds
        """How long saving a checkpoint is expected to take."""
        self.reason: str | None = None
        """Why the run stops, once the ranks have agreed that it does."""
        start = start or ProcessStart(time.monotonic(), None)
        self._launcher = start.launcher
        self._deadline = start.time + 60 * (max_minutes or math.inf)
        self._signals: set[int] = set()
        self._last_check, self._longest_gap, self._warmed_up = time.monotonic(), 0.0, False

    def listen(self) -> Self:
        """Take over the stop signals, so that the run can save before it ends."""
        self._handlers = signal_handlers(stop_signals(), self._note_signal)
        self._handlers.__enter__()
        _listening.set(self)
        return self

    def close(self) -> None:
        """Restore the previous signal handlers."""
        _listening.set(None)
        self._handlers.__exit__(None, None, None)

    def exit_if_terminated(self) -> None:
        """Exit silently after a SIGTERM, which a launcher sends once another rank has failed."""
        if signal.SIGTERM in self._signals:
            sys.exit(128 + signal.SIGTERM)

    def flags(self) -> dict[str, bool]:
        """This process's votes for `any_across_ranks`, whose result goes to `settle`."""
        now = time.monotonic()
        gap = max(self._longest_gap, now - self._last_check)
        self._longest_gap = gap if self._warmed_up else 0.0  # the first step may include compiling
        self._last_check, self._warmed_up = now, True
        return {
            **{number.name: number in self._signals for number in stop_signals()},
            _ORPHANED: self._launcher not in (None, os.getppid()),
            OUT_OF_TIME: now + 2 * (gap + self.save_seconds) + _START_AND_EXIT > self._deadline,
        }

    def settle(self, raised: set[str]) -> None:
        """Set `reason` to the first reason to stop that any rank raised."""
        reasons = [*(number.name for number in stop_signals()), _ORPHANED, OUT_OF_TIME]
        self.reason = self.reason or next((name for name in reasons if name in raised), None)

    def _note_signal(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in self._signals:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the checkpoint
        self._signals.add(number)


# The handler of the `Run` whose `with` block is executing.
_listening: ContextVar[PreemptionHandler | None] = ContextVar("listening", default=None)


def raise_if_preempted(accelerator: Accelerator) -> None:
    """Call this regularly in long work inside a `Run`, equally often on every rank."""
    handler = _listening.get()
    if handler:
        handler.settle(any_across_ranks(accelerator, handler.flags()))
        if handler.reason:
            raise Preempted


def explain_failure(
    error: BaseException, cfg: Options, folder: Path, scoring: bool
) -> UserError | None:
    """A message to replace the traceback of a full disk, a lack of memory or a lost rank."""
    text = str(error) if isinstance(error, RuntimeError) else ""
    if isinstance(error, OSError) and is_disk_full(error):
        return write_error(Path(error.filename or folder), error)
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(text):
        return UserError(f"out of memory. {_memory_advice(cfg, scoring)} ({reason(error)}.)")
    if isinstance(error, DistNetworkError | DistStoreError) or _LOST_RANK.search(text):
        return LostRank(
            "another process of this run has ended, or does not answer: look for its error. "
            "The same command goes on from the last checkpoint."
        )
    return None


def _memory_advice(cfg: Options, evaluating: bool) -> str:
    if evaluating:
        return (
            f"An evaluation was running: lower --eval-batch-size, which is {cfg.eval_batch_size}."
        )
    can_checkpoint = getattr(cfg, "activation_checkpointing", None) is False
    also = ", or add --activation-checkpointing, which gives the same gradients"
    return (
        f"Raise --grad-accum, which is {cfg.grad_accum}, to split the same batch into smaller "
        f"micro-batches{also if can_checkpoint else ''}. The run can be resumed with that."
    )
