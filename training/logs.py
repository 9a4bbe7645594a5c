"""What a run logs: `metrics.jsonl`, `samples/`, `train.log` and Accelerate's trackers."""

import json
import logging
import math
import os
import shlex
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from logging.handlers import MemoryHandler
from pathlib import Path

from accelerate import Accelerator
from accelerate.tracking import TensorBoardTracker, filter_trackers, get_available_trackers

from common.errors import UserError
from common.files import atomic_write
from common.logging import Formatter, log, print_messages
from common.panels import ImageFrames, encode_image
from training.checkpoints import Progress
from training.options import Options, options_as_dict
from training.run_folder import CONFIG_FILE

_held = MemoryHandler(capacity=1)  # buffers messages until the run folder is known


def check_trackers(names: Sequence[str]) -> None:
    """Refuse a tracker that is not installed, which Accelerate would silently drop."""
    available = [str(tracker) for tracker in get_available_trackers()]
    for name in names:
        if name not in (*available, "none"):
            raise UserError(
                f"--log-with {name}: no such tracker is installed. "
                f"Install it, or choose from {', '.join(available)} and none."
            )


def finite_or_null(values: Mapping[str, float]) -> dict[str, float | None]:
    """Replace NaN and infinity, which JSON does not have, by None."""
    return {key: value if math.isfinite(value) else None for key, value in values.items()}


def save_image(stem: Path, picture: ImageFrames) -> Path:
    """Write an animation as a GIF, or a still image as a PNG, and return its path."""
    content, suffix = encode_image(picture)
    path = stem.with_name(stem.name + suffix)
    with atomic_write(path) as staged:
        staged.write_bytes(content)
    return path


class RunLogger:
    """Logs metrics and images on the main process. A resume drops what followed the checkpoint."""

    def __init__(
        self, accelerator: Accelerator, cfg: Options, folder: Path, progress: Progress
    ) -> None:
        self._accelerator, self._folder = accelerator, folder
        self._metrics = (folder / "metrics.jsonl").open("ab")
        self._metrics.truncate(min(progress.metrics_bytes, self._metrics.tell()))

        self._thread_hook, threading.excepthook = threading.excepthook, self._thread_failed

        # The folder is named after options that depend on the data, so the trackers start here.
        accelerator.project_configuration.logging_dir = str(folder)
        others = [name for name in cfg.log_with if name not in ("tensorboard", "none")]
        accelerator.log_with = filter_trackers([*others], folder)
        self._board: TensorBoardTracker | None = None
        if "tensorboard" in cfg.log_with:
            self._board = TensorBoardTracker("tensorboard", folder, purge_step=progress.step + 1)
            accelerator.log_with.append(self._board)
        accelerator.init_trackers("visionloops")
        for tracker in accelerator.trackers:
            if isinstance(tracker, TensorBoardTracker):
                # As text, because its table of hyperparameters takes no lists, and adds folders.
                text = (folder / CONFIG_FILE).read_text(encoding="utf-8")
                indented = "".join(f"    {line}" for line in text.splitlines(keepends=True))
                tracker.writer.add_text("config", indented, progress.step)
            else:
                tracker.store_init_configuration(options_as_dict(cfg))

    def figures(self, step: int, values: Mapping[str, float]) -> None:
        """Write a step's metrics to `metrics.jsonl`, as one line, and to the trackers."""
        self._metrics.write(json.dumps({"step": step, **finite_or_null(values)}).encode() + b"\n")
        self._metrics.flush()
        self._accelerator.log(dict(values), step=step)

    def picture(self, step: int, name: str, picture: ImageFrames) -> Path:
        """Write an image to `samples/` and to TensorBoard."""
        path = save_image(self._folder / "samples" / f"step-{step:08d}-{name}", picture)
        if self._board:
            from tensorboard.compat.proto.summary_pb2 import Summary

            # `add_video` needs moviepy; TensorBoard plays a GIF that is stored as an image.
            width, height = picture[0].size
            image = Summary.Image(
                height=height, width=width, encoded_image_string=path.read_bytes()
            )
            summary = Summary(value=[Summary.Value(tag=name, image=image)])
            self._board.writer.file_writer.add_summary(summary, step)
        return path

    def sync(self) -> int:
        """Flush `metrics.jsonl` to the disk, and return its length in bytes."""
        os.fsync(self._metrics.fileno())
        return os.fstat(self._metrics.fileno()).st_size

    def close(self) -> None:
        """Close the file and the trackers."""
        with suppress(OSError):  # each line was flushed, so such an error has been raised before
            self._metrics.close()
        while self._accelerator.trackers:
            with suppress(OSError):
                self._accelerator.trackers.pop().finish()
        threading.excepthook = self._thread_hook

    def _thread_failed(self, failure: threading.ExceptHookArgs) -> None:
        # TensorBoard raises its writer's error again, in the thread that logs.
        if not type(failure.thread).__module__.startswith("tensorboard"):
            self._thread_hook(failure)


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


def append_traceback(path: Path, process: int) -> None:
    """Append the current exception to `train.log`, from a rank that does not otherwise log."""
    with suppress(OSError), path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(f"error in process {process}: {traceback.format_exc()}")


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Stay silent: a full disk is reported by the next write that the run depends on."""
