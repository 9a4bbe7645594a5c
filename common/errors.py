"""The error that a user can act on, and how a command reports it."""

import difflib
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Bad input. The message names the file or flag, what was found, and what to do."""


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """End the command with one message, and no traceback, on bad input or Ctrl-C."""
    try:
        yield
    except UserError as error:
        if int(os.environ.get("RANK", "0")) > 0:
            # Usually every rank meets the same error. The launcher ends this process once
            # rank 0 has reported it; an error that only this rank met is still printed.
            time.sleep(5)
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def reason(error: BaseException) -> str:
    """The first line of a library's error, to quote in a message of ours."""
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return text.splitlines()[0].rstrip(".")
