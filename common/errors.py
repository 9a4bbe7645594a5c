"""Errors that a user can act on, and how a command exits on an error or a signal."""

import difflib
import errno
import io
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType

# Libraries that built-in data does without: the files that need each, and its name for pip.
_FORMAT_LIBRARIES = {
    "av": ("video files", "av"),
    "rasterio": ("land-cover files", "rasterio"),
    "h5py": ("HDF5 files", "h5py"),
    "datasets": ("hf: datasets", "datasets"),
    "google_crc32c": ("TFRecord files", "google-crc32c"),
}
_MAKE_ROOM = "Make room, and run the same command again."
_RAISE_LIMIT = "Raise `ulimit -n` or lower --workers, and run the same command again."
_CHECK_DISK = "Check the disk or its mount, and run the same command again."
# The errors that say nothing about the file at which they occur, and what to do about each.
_MACHINE_FAILURES = {
    errno.ENOSPC: _MAKE_ROOM,
    errno.EDQUOT: _MAKE_ROOM,
    errno.EMFILE: _RAISE_LIMIT,
    errno.ENFILE: _RAISE_LIMIT,
    errno.ENOMEM: "Free some memory, and run the same command again.",
    **dict.fromkeys([errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT], _CHECK_DISK),
}


class UserError(Exception):
    """Bad input. The message names the file or flag, what was found, and what to do."""


class FatalError(UserError):
    """An error that skipping one input must not hide, such as a full disk."""


class DamagedFile(UserError):
    """A file is known to be at fault, whatever error it has provoked."""


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error, and then each one that it was raised from."""
    while error is not None:
        yield error
        error = error.__cause__


def machine_advice(error: BaseException) -> str:
    """What to do if the machine caused an error, and not its input. Otherwise an empty string."""
    for cause in causes(error):
        if isinstance(cause, DamagedFile):
            break
        if isinstance(cause, MemoryError):
            return _MACHINE_FAILURES[errno.ENOMEM]
        is_ffmpeg = type(cause).__module__.startswith("av.")
        for number, advice in _MACHINE_FAILURES.items():
            if is_ffmpeg and number in (errno.EIO, errno.ENOMEM):  # see `raise_if_unreadable`
                continue
            # GDAL and torch give only the system's text.
            in_text = not isinstance(cause, UserError) and os.strerror(number) in str(cause)
            if in_text or getattr(cause, "errno", None) == number:
                return advice
    return ""


def reason(error: BaseException) -> str:
    """The first line of a library's error message, for quoting in a `UserError`."""
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return text.splitlines()[0].rstrip(".")


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the closest of `choices`, or an empty string if none is close."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def stop_signals() -> list[signal.Signals]:
    """The signals with which a user or a scheduler stops a command, if this system has them."""
    names = ("SIGINT", "SIGUSR1", "SIGHUP", "SIGTERM")
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


@contextmanager
def signal_handlers(
    signals: Iterable[signal.Signals], handler: Callable[[int, FrameType | None], None]
) -> Iterator[None]:
    """Install `handler` for `signals` within a `with` block. Under nohup, SIGHUP stays ignored."""
    previous = {
        number: signal.signal(number, handler)
        for number in signals
        if threading.current_thread() is threading.main_thread()
        and (number.name, signal.getsignal(number)) != ("SIGHUP", signal.SIG_IGN)
    }
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


def _exit_on_signal(number: int, frame: FrameType | None) -> None:
    if os.environ.get("RANK", "0") == "0":
        name = signal.Signals(number).name
        print(f"stopped by {name}: run the same command again to continue", file=sys.stderr)
    sys.exit(128 + number)


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Exit with one message and no traceback on bad input, Ctrl-C or a stop signal."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may not be able to encode a file name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with signal_handlers(set(stop_signals()) - {signal.SIGINT}, _exit_on_signal):
            yield
    except UserError as error:
        if int(os.environ.get("RANK", "0")) > 0:
            # Usually every rank hits the same error. The launcher ends this process once
            # rank 0 has reported it; an error that only this rank hit is still printed.
            time.sleep(5)
        advice = "" if isinstance(error, FatalError) else machine_advice(error)
        sys.exit(f"error: {error} {advice}".rstrip())
    except ModuleNotFoundError as error:
        if error.name not in _FORMAT_LIBRARIES:
            raise
        needs, package = _FORMAT_LIBRARIES[error.name]
        sys.exit(f"error: {needs} need a library that is not installed: pip install {package}")
    except BrokenPipeError:
        if not {"-h", "--help"}.intersection(sys.argv):
            raise
        os._exit(0)  # as in `--help | head`; a normal exit would try to flush the rest
    except (OSError, MemoryError) as error:
        if not machine_advice(error):
            raise
        sys.exit(f"error: {str(error) or 'out of memory'}. {machine_advice(error)}")
    except KeyboardInterrupt:
        print("interrupted: run the same command again to continue", file=sys.stderr)
        sys.exit(130)
