"""Console output: log messages and progress bars."""

import logging
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")

log = logging.getLogger("visionloops")

PREDICT = "visionloops predict" if __name__.startswith("visionloops.") else "python predict.py"
"""The command that runs `predict.py`, which differs between an installed package and a checkout."""


_warned: set[str] = set()


def warn_once(message: str, kind: str = "") -> None:
    """Warn, unless this process has already given this message, or another of its `kind`."""
    if (kind or message) not in _warned:
        _warned.add(kind or message)
        log.warning(message)


def warn_from_any_rank(message: str) -> None:
    """Warn once of what only this process knows. `log` is silent on every rank but rank 0."""
    if os.environ.get("RANK", "0") == "0":
        warn_once(message)
    elif message not in _warned:
        _warned.add(message)
        print(f"warning: {message}", file=sys.stderr)


@contextmanager
def recorded_warnings() -> Iterator[list[str]]:
    """Yield a list that receives every warning of the `with` block. They are logged as usual."""
    messages: list[str] = []

    def record(entry: logging.LogRecord) -> bool:
        if entry.levelno == logging.WARNING and entry.getMessage() not in messages:
            messages.append(entry.getMessage())
        return True

    _warned.clear()
    log.addFilter(record)
    try:
        yield messages
    finally:
        log.removeFilter(record)


def _is_terminal() -> bool:
    return sys.stdout.isatty()  # not stderr, which `accelerate launch` turns into a pipe


class Formatter(logging.Formatter):
    """Formats the message alone, with the level as a prefix only for warnings and errors."""

    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return prefix + super().format(record).rstrip()


class _ConsoleHandler(logging.Handler):
    """Prints warnings and errors to stderr and the rest to stdout, around any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        clear_of_bar = tqdm.external_write_mode() if _is_terminal() else nullcontext()
        with suppress(OSError), clear_of_bar:  # a closed pipe must not keep a run from saving
            print(self.format(record), file=stream, flush=True)


def print_messages(enabled: bool = True) -> None:
    """Send `log` to the terminal, or silence it, as every rank but rank 0 does."""
    _warned.clear()
    console = _ConsoleHandler()
    console.setFormatter(Formatter())
    log.handlers = [console if enabled else logging.NullHandler()]
    log.setLevel(logging.INFO)
    log.propagate = False


def progress_bar(
    items: Iterable[T], label: str, total: int | None, *, initial: int = 0, show: bool = True
) -> "tqdm[T]":
    """A progress bar that appears after a second. Redirected, it prints an occasional line."""
    columns, rows = shutil.get_terminal_size()  # tqdm hides in a terminal that reports no size
    style: dict[str, Any] = {
        "file": sys.stdout,
        "ncols": columns - 1,
        "nrows": rows,
        "leave": False,
    }
    if not _is_terminal():
        line = "{l_bar}{bar}{r_bar}\n"
        style = {"bar_format": line, "position": 0, "mininterval": 30, "maxinterval": 300}
    return tqdm(items, label, total, initial=initial, disable=not show, delay=1, **style)


def shell_command(words: Iterable[object]) -> str:
    """A command line to print, quoted for this system's shell."""
    if sys.platform != "win32":
        return shlex.join(map(str, words))
    # Both cmd and PowerShell take double quotes. Backslashes before the closing one are doubled.
    return " ".join(
        word
        if re.fullmatch(r"[\w.:/\\+-]+", word)
        else '"' + re.sub(r'(\\*)("|$)', lambda m: 2 * m[1] + 2 * m[2], word) + '"'
        for word in map(str, words)
    )


def counted(count: int, noun: str) -> str:
    """A count with its noun in the right number: `1 clip`, `1,200 clips`, `2 processes`."""
    plural = "" if count == 1 else "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{plural}"
