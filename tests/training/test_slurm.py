"""`slurm/job.sh` and `srun`, on a Slurm of one node that the tests start on loopback."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.jobs import Job, free_port, kill, marked, wait_until
from tests.support.running import ROOT, launch, metrics, outcome, script_words

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("slurm"),
    pytest.mark.skipif(
        not all(map(shutil.which, PROGRAMS)) or os.geteuid(),
        reason="takes root, and Debian's slurmctld, slurmd, slurm-client and munge",
    ),
]

CONFIG = """
ClusterName=tests
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller}
SlurmdPort={node}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
ReturnToService=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""
ENDLESS = ("--steps", 10**6, "--size", 16, "--eval-every", 0, "--save-every", 0)
MARK = f"slurm-{os.getpid()}"


def ask(*words):
    result = subprocess.run([*map(str, words)], capture_output=True, text=True, timeout=60)
    return result.stdout.strip()


@pytest.fixture(scope="module", autouse=True)
def slurm():
    with ExitStack() as stack:
        folder = Path(
            stack.enter_context(tempfile.TemporaryDirectory())
        )  # sockets take short paths
        host = socket.gethostname().partition(".")[0]
        ports = {"controller": free_port(), "node": free_port()}
        (folder / "slurm.conf").write_text(CONFIG.format(host=host, folder=folder, **ports))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (key := folder / "munge.key").write_bytes(os.urandom(128))
        key.chmod(0o600)
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))

        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        munge = ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files]
        stack.enter_context(Job(munge)).wait_for((folder / "munge.socket").exists)
        controller = stack.enter_context(Job(["slurmctld", "-D"]))
        node = stack.enter_context(Job(["slurmd", "-D"]))
        node.wait_for(lambda: ask("sinfo", "--noheader", "--format=%T") == "idle")
        yield
        print(controller.output, node.output)  # shown if a test has failed
        kill(marked(MARK))


class Submitted:
    def __init__(self, folder, *flags, sbatch=(), **environment):
        self._log = folder / "slurm.out"
        own = {"PYTHON": sys.executable, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        own |= {"VISIONLOOPS_TEST_JOB": MARK, "PYTHONPATH": ROOT, **environment}
        words = ["sbatch", "--parsable", "--ntasks=2", f"--output={self._log}", *sbatch]
        words += [ROOT / "slurm" / "job.sh"]
        words += script_words("train_vae", *flags, faulty="FAULT" in environment)
        environment = os.environ | {name: str(value) for name, value in own.items()}
        self.id = subprocess.check_output([*map(str, words)], env=environment, text=True).strip()

    @property
    def output(self):
        return self._log.read_text() if self._log.exists() else ""

    def field(self, name):
        return ask("squeue", "--states=all", "--noheader", f"--jobs={self.id}", f"--Format={name}")

    def wait_for(self, text):
        wait_until(lambda: text in self.output, alive=lambda: self.field("State") not in ENDS)

    def end(self, seconds=300):
        wait_until(lambda: self.field("State") in ENDS, seconds)
        wait_until(lambda: not marked(MARK), 20)
        return self.field("State")


ENDS = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")


def test_the_job_saves_on_the_time_warning_requeues_and_ends_as_an_unbroken_run(tmp_path):
    flags = ("--steps", 6, "--size", 16, "--workers", 1, "--out")
    run = tmp_path / "my run; $HOME"
    job = Submitted(tmp_path, *flags, run, sbatch=["--time=60"], FAULT="wait_for_a_signal 3")
    job.wait_for("waiting")
    ask("scontrol", "update", f"JobId={job.id}", "TimeLimit=3")  # the warning is now due
    job.wait_for("stopped by SIGUSR1, and saved at step 3 of 6")
    wait_until(lambda: job.field("State") == "PENDING")
    time.sleep(3)  # not Slurm's 2 minutes; but a start in the second of the end counts as revoked
    ask("scontrol", "update", f"JobId={job.id}", "TimeLimit=60", "StartTime=now")
    assert job.end() == "COMPLETED"
    assert job.field("RestartCnt") == "1"
    assert "2 processes" in job.output
    assert "resuming after step 3" in job.output
    launch("train_vae", *flags, tmp_path / "unbroken", processes=2)
    assert outcome(run) == outcome(tmp_path / "unbroken")


def test_a_cancelled_job_saves_and_stays_cancelled(tmp_path):
    job = Submitted(tmp_path, *ENDLESS, "--out", tmp_path / "run", "--workers", 1)
    job.wait_for("step 2:")
    ask("scancel", job.id)
    assert job.end(60) == "CANCELLED"
    step = metrics(tmp_path / "run")[-1]["step"]
    assert os.listdir(tmp_path / "run" / "checkpoints") == [f"step-{step:08d}"]


def test_a_task_that_raises_fails_the_job(tmp_path):
    job = Submitted(tmp_path, *ENDLESS, "--out", tmp_path / "run", FAULT="last_rank raises 3")
    job.wait_for("step 2:")
    assert job.end(60) == "FAILED"
    assert "the last rank's own error" in job.output


def test_bare_srun_is_refused_since_its_tasks_would_each_train_alone(tmp_path):
    words = script_words("train_vae", "--out", tmp_path / "run")
    with Job(["srun", "--ntasks=2", sys.executable, *words]) as job:
        assert job.end() != 0
        assert "2 processes were started, but they did not connect" in job.output
    assert not (tmp_path / "run").exists()
