"""`train.log`: what was printed, from before the run folder was known."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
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
    file = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    file.setFormatter(Formatter())
    file.handle(logging.makeLogRecord({"msg": f"$ {' '.join(sys.argv)}", "levelno": logging.INFO}))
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
        file.close()
