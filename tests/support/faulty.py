"""Runs a script with a fault built in: `FAULT="NAME ARGUMENT..." python faulty.py SCRIPT ...`."""

import atexit
import errno
import itertools
import os
import runpy
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch

from common import files
from training import checkpoints, distributed, logs, preemption, run, start, validation

FAULTS = {}
now = {"step": 0}


def fault(function):
    FAULTS[function.__name__] = function
    return function


def before(owner, name, action):
    original = getattr(owner, name)

    def patched(*args, **kwargs):
        action(*args)
        return original(*args, **kwargs)

    setattr(owner, name, patched)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def is_last_rank():
    return int(os.getenv("RANK", "0")) == int(os.getenv("WORLD_SIZE", "1")) - 1


def follow_steps(action=lambda number: None):
    original = run.Run.steps

    def steps(self):
        for step in original(self):
            now["step"] = step.number
            action(step.number)
            yield step

    run.Run.steps = steps


@fault
def nan(*steps):
    """In these steps, the last process's first layer with weights gives NaN."""
    spoilt = set()

    def spoil(module, inputs, output):
        if str(now["step"]) not in steps or now["step"] in spoilt or not is_last_rank():
            return None
        if isinstance(output, torch.Tensor) and output.requires_grad:
            spoilt.add(now["step"])
            return output * torch.nan

    follow_steps()
    torch.nn.modules.module.register_module_forward_hook(spoil)


@fault
def wait_in_step(number, gate):
    """Says so, and stays until a file appears."""

    def wait(step):
        if step == int(number):
            print("waiting", flush=True)
            while not Path(gate).exists():
                time.sleep(0.01)

    follow_steps(wait)


@fault
def wait_for_a_signal(number):
    def wait(step):
        if step == int(number):
            print("waiting", flush=True)
            while not preemption._listening.get()._signals:
                time.sleep(0.01)

    follow_steps(wait)


@fault
def slow_evaluation():
    def linger(*_):
        print("evaluating", flush=True)
        time.sleep(3)

    before(validation._HeldOutReader, "read", linger)


@fault
def slow_export(gate):
    """The main process says so, and stays until a file appears."""
    from data.pairs import dataset

    def wait(*_):
        print("exporting", flush=True)
        while not Path(gate).exists():
            time.sleep(0.01)

    before(dataset.PairData, "export", wait)
    dataset._BUILT_IN.update(train=4, val=2)


@fault
def last_rank(how, number):
    def fail(step):
        if step == int(number) and is_last_rank():
            if how == "dies":
                die()
            if how == "runs_out_of_memory":
                torch.empty(2**60, dtype=torch.uint8)
            raise ZeroDivisionError("the last rank's own error")

    follow_steps(fail)


@fault
def disk_fails_after(number):
    """From the end of that step's update on, the last process cannot read its land-cover tiles."""
    from data.land.crops import Crops

    def fail(*_):
        if len(recorded) >= int(number) and is_last_rank():
            raise OSError(errno.EIO, "Input/output error")

    recorded = []
    before(run.Run, "record", lambda *_: recorded.append(True))
    before(Crops, "read_box", fail)


@fault
def no_room_for_an_image():
    """The main process fails alone, and the other is still in its run when the launcher ends it."""

    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def wait_for_the_launcher(*_):
        while is_last_rank() and not preemption._listening.get()._signals:
            time.sleep(0.01)

    before(logs, "save_image", fail)
    before(run, "explain_failure", wait_for_the_launcher)


@fault
def votes_as_on_gpus():
    names = vars(torch.distributed) | {"get_backend": lambda: "nccl"}
    distributed.distributed = SimpleNamespace(**names)


@fault
def busy_at_exit():
    """A thread of gloo still has a tensor to free, and nothing but the run's own wait lets it."""
    groups, handlers = [], []

    def exchange():
        sys.setswitchinterval(60)
        groups[0].allreduce([torch.ones(2**20)])
        until = time.monotonic() + 0.5
        while time.monotonic() < until:
            pass

    def ours_alone(*_):
        groups.append(torch.distributed.group.WORLD)
        atexit._clear()
        for handler in [*handlers, [exchange]]:
            atexit.register(*handler)

    start.atexit = SimpleNamespace(register=lambda *handler: handlers.append(handler))
    before(run.Run, "__exit__", ours_alone)


@fault
def killed_in(place):
    def in_save(staged, folder):
        if folder.name == "step-00000004":
            os.truncate(staged / "optimizer.bin", 100)
            die()

    def in_pruning(folder):
        if folder.name.endswith("step-00000005") and folder.exists():
            (folder / "model.safetensors").unlink()
            die()

    def in_line(self, step, values):
        if step == 4:
            self._metrics.write(b'{"step": 4, "train/lo')
            self._metrics.flush()
            die()

    def in_folder(name):
        return lambda staged, path: path.name == name and die()

    if place == "a_save":
        before(checkpoints, "commit_staged", in_save)
    elif place == "pruning":
        before(checkpoints, "remove_path", in_pruning)
    elif place == "a_log_line":
        before(logs.RunLogger, "figures", in_line)
    elif place == "a_cache":
        from data.video import dataset

        frames = itertools.count()
        before(dataset, "crop_and_resize", lambda *_: next(frames) == 9 and die())
    else:
        before(files, "commit_staged", in_folder(place))


if __name__ == "__main__":
    name, *arguments = os.environ["FAULT"].split()
    FAULTS[name](*arguments)
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
