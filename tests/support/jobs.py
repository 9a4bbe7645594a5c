"""A launched command that can be watched, signalled and counted afterwards."""

import contextlib
import os
import signal
import socket
import subprocess
import tempfile
import time
import uuid

import psutil

from tests.support.running import ROOT


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, seconds=300, alive=lambda: True):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline and (alive() or condition()), "it never happened"
        time.sleep(0.005)
    return result


def marked(mark):
    """The living processes that inherited this mark, whoever their parent is now."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("VISIONLOOPS_TEST_JOB") == mark:
                found.append(process)
    return found


def kill(processes, number=signal.SIGKILL):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def hear_the_terminal():
    """Tests run in the background inherit deafness to Ctrl-C, and under nohup to a hang-up."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


class Job:
    """Use it in a `with`, which ends whatever is left of it."""

    def __init__(self, command, **environment):
        self._mark, self._output = uuid.uuid4().hex, tempfile.TemporaryFile()  # noqa: SIM115
        own = {"VISIONLOOPS_TEST_JOB": self._mark, "PYTHONPATH": ROOT, **environment}
        self.process = subprocess.Popen(
            [*map(str, command)],
            env=os.environ | {name: str(value) for name, value in own.items()},
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=hear_the_terminal,
        )

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind:
            print(self.output)
        kill(self.processes())
        self.process.wait()
        self._output.close()

    @property
    def output(self):
        return os.pread(self._output.fileno(), 2**24, 0).decode(errors="replace")

    def processes(self):
        return marked(self._mark)

    def rank(self, number):
        """That training process, if it has started; not its loader's workers, which came later."""
        for process in sorted(self.processes(), key=lambda p: (p.create_time(), p.pid)):
            with contextlib.suppress(psutil.Error):
                if process.environ().get("RANK") == str(number):
                    return process
        return None

    def wait_for(self, what):
        """Until this is printed or, for a function, is true."""
        condition = what if callable(what) else lambda: what in self.output
        return wait_until(condition, alive=lambda: self.process.poll() is None)

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def end(self, seconds=300):
        """The exit code. By then, or moments later, no process may be left."""
        code = self.process.wait(seconds)
        wait_until(lambda: not self.processes(), 20)
        return code
