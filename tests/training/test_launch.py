"""The ways of starting a run, and those that Accelerate would let go wrong in silence."""

import contextlib
import io
import os
import select
import subprocess
import sys
from types import SimpleNamespace

import joblib
import psutil
import pytest
import yaml

from common.errors import UserError
from tests.support.jobs import Job
from tests.support.running import (
    ACCELERATE,
    ROOT,
    call,
    command,
    launch,
    outcome,
    script_words,
    series,
)
from training.distributed import cores_per_process, default_threads, default_workers

RUN = ("--steps", 3, "--size", 16)
WORKING_CONFIG = "accelerate_configs/cpu_2_processes.yaml"


def train(launcher, out, **environment):
    with Job([*launcher, *script_words("train_vae", *RUN, "--out", out)], **environment) as job:
        return job.end(), job.output


@pytest.fixture(autouse=True)
def a_new_users_environment(monkeypatch, tmp_path):
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.mark.slow
def test_torchrun_and_plain_python_give_what_accelerate_launch_does(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    assert train([*torchrun, "--local-addr", "127.0.0.1"], tmp_path / "torchrun")[0] == 0
    assert train([sys.executable], tmp_path / "python")[0] == 0
    for name, processes in [("python", 1), ("torchrun", 2)]:
        out = tmp_path / str(processes)
        assert "warning" not in launch("train_vae", *RUN, "--out", out, processes=processes)
        assert outcome(tmp_path / name) == outcome(out)


def answer_accelerate_config(answers):
    """In a terminal. Any question without an answer here gets Enter, and so its default."""
    ours, theirs = os.openpty()
    terminal = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    with subprocess.Popen([*ACCELERATE, "config"], **terminal) as process:
        os.close(theirs)
        shown = ""
        with contextlib.suppress(OSError):  # once it has closed the terminal
            while True:
                if select.select([ours], [], [], 1)[0]:
                    shown += os.read(ours, 4096).decode(errors="replace")
                elif "➔" in shown or shown.rstrip().endswith(":"):  # a menu or a question waits
                    asked = [question for question in answers if question in shown]
                    os.write(ours, (answers.pop(asked[0]) if asked else "").encode() + b"\r")
                    shown = ""
    os.close(ours)
    assert (process.returncode, answers) == (0, {})
    with open(f"{os.environ['HF_HOME']}/accelerate/default_config.yaml") as file:
        return yaml.safe_load(file)


@pytest.mark.slow
def test_what_accelerate_config_writes_for_one_cpu_trains(tmp_path):
    config = answer_accelerate_config({"on CPU only": "yes"})
    assert (config["distributed_type"], config["use_cpu"]) == ("NO", True)
    code, output = train([*ACCELERATE, "launch"], tmp_path / "run")
    assert code == 0
    assert "device cpu, 1 process" in output
    assert "warning" not in output


@pytest.mark.slow
def test_what_it_writes_for_several_cpus_trains_as_one_and_names_the_config_that_works(tmp_path):
    down = "\x1b[B"
    config = answer_accelerate_config({"Which type of machine": down, "How many processes": "2"})
    assert (config["distributed_type"], config["num_processes"]) == ("MULTI_CPU", 2)
    code, output = train([*ACCELERATE, "launch"], tmp_path / "run")
    assert code == 0
    assert "asked for several processes, but has started one" in output
    assert WORKING_CONFIG in (tmp_path / "run" / "train.log").read_text()
    assert (ROOT / WORKING_CONFIG).exists()


@pytest.mark.slow
def test_fsdp_is_refused_although_accelerate_would_ignore_it(tmp_path):
    launcher = [*ACCELERATE, "launch", "--quiet", "--use_fsdp", "--num_processes", 2]
    code, output = train([*launcher, "--main_process_port", 0], tmp_path / "run")
    assert code != 0
    assert output.count("error: FSDP is not supported") == 1
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("variable", "value", "told"),
    [
        ("ACCELERATE_USE_DEEPSPEED", "true", "DeepSpeed is not supported"),
        ("ACCELERATE_USE_MEGATRON_LM", "true", "Megatron-LM is not supported"),
        ("ACCELERATE_USE_FSDP", "true", "FSDP is not supported"),
        ("SLURM_STEP_NUM_TASKS", "2", "did not connect.*slurm/job.sh"),
        ("WORLD_SIZE", "2", f"did not connect.*{WORKING_CONFIG}"),
    ],
)
def test_sharding_and_unconnected_copies_are_refused(variable, value, told, monkeypatch, tmp_path):
    call("train_vae", *RUN, "--out", tmp_path / "alone", "--stop-at", 1)  # Accelerate has settled
    monkeypatch.setenv(variable, value)
    with pytest.raises(UserError, match=told):
        call("train_vae", *RUN, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_slurm_tasks_may_be_separate_runs(monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    monkeypatch.setenv("WORLD_SIZE", "1")
    call("train_vae", *RUN, "--out", tmp_path)
    assert series(tmp_path, "step") == [1, 2, 3]


def test_a_job_that_forgot_srun_is_told(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("SLURM_NTASKS", "8")
    call("train_vae", *RUN, "--out", tmp_path, "--stop-at", 1)
    assert "this job has 8 tasks, but one process trains" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("visible", "environment", "cores"),
    [
        (16, {}, 4),
        (4, {"SLURM_STEP_NUM_TASKS": 4, "SLURM_CPUS_PER_TASK": 4}, 4),  # bound to its own
        (16, {"SLURM_STEP_NUM_TASKS": 4, "SLURM_CPUS_PER_TASK": 2}, 2),
        (16, {"SLURM_STEP_NUM_TASKS": 1, "SLURM_CPUS_PER_TASK": 8, "TORCHELASTIC_RUN_ID": 0}, 2),
    ],
)
def test_four_processes_share_the_cores(visible, environment, cores, monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: visible)
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))
    assert cores_per_process(SimpleNamespace(num_processes=4)) == cores


ALONE = SimpleNamespace(num_processes=1)


def test_a_containers_quota_limits_the_threads_and_workers(monkeypatch):
    quota, exists, opened = "/sys/fs/cgroup/cpu.max", os.path.exists, open
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(os.path, "exists", lambda path: path == quota or exists(path))
    for limit, threads, workers in [("600000", 6, 5), ("100000", 1, 1), ("max", 64, 32)]:
        text = f"{limit} 100000"
        monkeypatch.setattr(
            "builtins.open",
            lambda path, *a, text=text, **k: (
                io.StringIO(text) if path == quota else opened(path, *a, **k)
            ),
        )
        assert (default_threads(ALONE), default_workers(ALONE)) == (threads, workers)


@pytest.mark.parametrize(
    ("value", "launchers", "threads"),
    [
        *[("3", None, 3), ("1", None, 1), ("99", None, 8), ("4,2", None, 4), ("", None, 8)],
        *[("3", {}, 3), ("1", {}, 8), ("1", {"OMP_NUM_THREADS": "1"}, 1)],
    ],
)
def test_omp_num_threads_counts_unless_it_is_a_launchers_default(
    value, launchers, threads, monkeypatch
):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    if launchers is not None:
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", "0")
        monkeypatch.setattr(psutil.Process, "environ", lambda _: launchers)
    assert default_threads(ALONE) == threads


@pytest.mark.slow
def test_fp16_on_a_cpu_says_that_it_is_float32(tmp_path):
    output = launch("train_vae", *RUN, "--out", tmp_path, launcher=["--mixed_precision", "fp16"])
    assert "warning: fp16 needs a GPU: this run is in float32" in output
    assert "precision float32" in output


@pytest.mark.slow
def test_no_process_exits_while_the_main_one_exports(tmp_path):
    words = command("train_matching", "--export", tmp_path / "pairs", processes=2, faulty=True)
    with Job(words, FAULT=f"slow_export {tmp_path / 'gate'}") as job:
        job.wait_for("exporting")
        with pytest.raises(psutil.TimeoutExpired):  # Slurm would end the job soon after it left
            job.rank(1).wait(5)
        (tmp_path / "gate").touch()
        assert job.end() == 0
    assert (tmp_path / "pairs" / "pairs-train.hdf5").exists()
