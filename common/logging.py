"""What a command tells its user: log lines and progress bars."""

import logging
import shutil
import sys
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")

log = logging.getLogger("visionloops")

PREDICT = "visionloops predict" if __name__.startswith("visionloops.") else "python predict.py"
"""How the user runs `predict.py`: installed, or in a clone or a copy."""


class Formatter(logging.Formatter):
    """The bare message, marked only if it is a warning or an error."""

    def format(self, record: logging.LogRecord) -> str:
        mark = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return mark + super().format(record).rstrip()


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        clear_of_bar = tqdm.external_write_mode() if _watched() else nullcontext()
        with suppress(OSError), clear_of_bar:  # a closed pipe must not keep a run from saving
            print(self.format(record), file=stream, flush=True)


def print_messages(enabled: bool = True) -> None:
    """Send `log` to the terminal, or silence it, as all processes but the first do."""
    console = _Console()
    console.setFormatter(Formatter())
    log.handlers = [console if enabled else logging.NullHandler()]
    log.setLevel(logging.INFO)
    log.propagate = False


def progress_bar(
    items: Iterable[T], label: str, total: int | None, *, initial: int = 0, show: bool = True
) -> "tqdm[T]":
    """A progress bar that appears after a second. In a file, it is a line now and then."""
    columns, rows = shutil.get_terminal_size()  # tqdm hides in a terminal that reports no size
    style: dict[str, Any] = {
        "file": sys.stdout,
        "ncols": columns - 1,
        "nrows": rows,
        "leave": False,
    }
    if not _watched():
        line = "{l_bar}{bar}{r_bar}\n"
        style = {"bar_format": line, "position": 0, "mininterval": 30, "maxinterval": 300}
    return tqdm(items, label, total, initial=initial, disable=not show, delay=1, **style)


def counted(count: int, noun: str) -> str:
    """`1 clip`, `1,200 clips`, `2 processes`."""
    plural = "" if count == 1 else "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{plural}"


def _watched() -> bool:
    return sys.stdout.isatty()  # not stderr, which `accelerate launch` turns into a pipe
