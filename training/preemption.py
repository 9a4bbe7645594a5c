"""When a run should save and stop: on a signal, when its time is up, or when its launcher dies.

A handler only takes note. The processes compare notes after each step and between the batches of
an evaluation, so they stop at the same place whichever of them was told.
"""

import math
import os
import signal
import time
from types import FrameType
from typing import ClassVar, Self

import psutil
from accelerate import Accelerator

from common.errors import signal_handlers, stop_signals
from training.distributed import any_across_ranks, has_launcher
from training.options import Options

OUT_OF_TIME = "--max-minutes"
_ORPHANED = "the end of its launcher"
_TO_EXIT = 5.0  # seconds for a launcher to start, and for the processes to end


class Preempted(Exception):
    """Leaves an evaluation, because the run is to stop."""


class PreemptionHandler:
    """The reasons to stop that this process knows of. It listens from `listen` to `close`."""

    _began: ClassVar[float] = time.monotonic()
    _launcher: ClassVar[int | None] = None
    _listening: ClassVar["PreemptionHandler | None"] = None

    @classmethod
    def start_clock(cls, cfg: Options) -> None:
        """Time counts from now or, for a script that is the program, from before its imports."""
        is_program = type(cfg).__module__ == "__main__"
        age = time.time() - psutil.Process().create_time() if is_program else 0
        cls._began = time.monotonic() - max(0, age)
        cls._launcher = os.getppid() if has_launcher() else None

    def __init__(self, max_minutes: float | None, save_seconds: float) -> None:
        self.save_seconds = save_seconds
        """What a checkpoint is expected to take."""
        self.reason: str | None = None
        """Once the processes have agreed on one."""
        self._deadline = self._began + 60 * (max_minutes or math.inf)
        self._signals: set[int] = set()
        self._asked, self._longest, self._warm = time.monotonic(), 0.0, False

    def listen(self) -> Self:
        """From now on, a signal waits for the run to save."""
        self._handling = signal_handlers(stop_signals(), self._note)
        self._handling.__enter__()
        PreemptionHandler._listening = self
        return self

    def close(self) -> None:
        """Give the signals back."""
        PreemptionHandler._listening = None
        self._handling.__exit__(None, None, None)

    def flags(self) -> dict[str, bool]:
        """For `agree`, whose answer goes to `settle`."""
        now = time.monotonic()
        longest = max(self._longest, now - self._asked)
        self._longest = longest if self._warm else 0.0  # the first step may have been compiled
        self._asked, self._warm = now, True
        return {
            **{number.name: number in self._signals for number in stop_signals()},
            _ORPHANED: self._launcher not in (None, os.getppid()),
            OUT_OF_TIME: now + 2 * (longest + self.save_seconds) + _TO_EXIT > self._deadline,
        }

    def settle(self, raised: set[str]) -> None:
        """Take the first reason among the flags that were raised."""
        reasons = [*(number.name for number in stop_signals()), _ORPHANED, OUT_OF_TIME]
        self.reason = self.reason or next((name for name in reasons if name in raised), None)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in self._signals:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self._signals.add(number)


def raise_if_preempted(accelerator: Accelerator) -> None:
    """For a long stretch inside a run. All processes call it, equally often."""
    if stops := PreemptionHandler._listening:
        stops.settle(any_across_ranks(accelerator, stops.flags()))
        if stops.reason:
            raise Preempted
