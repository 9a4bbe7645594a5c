"""Log messages, on the console and in a run's `train.log`, and progress bars."""

import logging
import os
import re
import shlex
import shutil
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from logging.handlers import MemoryHandler
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm

from common.errors import UserError

T = TypeVar("T")

log = logging.getLogger("visionloops")

PREDICT = "visionloops predict" if __name__.startswith("visionloops.") else "python predict.py"
"""The command that runs `predict.py`, which differs between an installed package and a checkout."""


_warned: set[str] = set()
_held = MemoryHandler(capacity=1)  # buffers messages until the run folder is known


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


def start_logging(main_process: bool) -> None:
    """Print messages and Python's warnings, and buffer them for `train.log`."""
    print_messages(main_process)
    _held.buffer.clear()
    if main_process:
        log.addHandler(_held)
        logging.captureWarnings(True)
        logging.getLogger("py.warnings").handlers = list(log.handlers)


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    """Append to `path` the buffered messages, all later ones, and any error that ends the block."""
    file = _LogFile(path, encoding="utf-8", errors="backslashreplace")
    file.setFormatter(Formatter())
    command = f"$ {shell_command(sys.argv)}"
    file.handle(logging.makeLogRecord({"msg": command, "levelno": logging.INFO}))
    _held.setTarget(file)
    _held.flush()
    try:
        yield
    except Exception as error:
        trace = None if isinstance(error, UserError) else sys.exc_info()
        file.handle(log.makeRecord(log.name, logging.ERROR, "", 0, str(error), (), trace))
        raise
    finally:
        _held.setTarget(None)
        with suppress(OSError):
            file.close()


def append_traceback(path: Path, process: int) -> None:
    """Append the current exception to `train.log`, from a rank that does not otherwise log."""
    with suppress(OSError), path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(f"error in process {process}: {traceback.format_exc()}")


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Stay silent: a full disk is reported by the next write that the run depends on."""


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
