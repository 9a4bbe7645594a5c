"""`train.log`: what was printed, from before the run folder was known."""

import logging
import shlex
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import MemoryHandler
from pathlib import Path

from common.errors import UserError
from common.messages import Formatter, log, print_messages

_held = MemoryHandler(capacity=1)  # keeps its records until it is given a target


def start_transcript(main_process: bool) -> None:
    """Print messages and Python's warnings, and hold them for the run's file."""
    print_messages(main_process)
    _held.buffer.clear()
    if main_process:
        log.addHandler(_held)
        logging.captureWarnings(True)
        logging.getLogger("py.warnings").handlers = list(log.handlers)


@contextmanager
def transcript_in(path: Path) -> Iterator[None]:
    """Append the held messages, the coming ones and any error that ends the block to `path`."""
    file = _File(path, encoding="utf-8", errors="backslashreplace")
    file.setFormatter(Formatter())
    command = f"$ {shlex.join(sys.argv)}"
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


def note_error(path: Path, process: int) -> None:
    """Append the error that is being handled, from a process that keeps no transcript."""
    with suppress(OSError), path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(f"error in process {process}: {traceback.format_exc()}")


class _File(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once, by the next write that the run depends on."""
