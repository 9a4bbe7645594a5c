"""What a cluster does to a run, done to real processes. Every script shares these mechanisms."""

import os
import re
import shutil
import signal
import sys

import pytest

from models import VRNN
from tests.support import limits
from tests.support.forks import fork
from tests.support.jobs import Job, kill, wait_until
from tests.support.media import drifting, save_frames
from tests.support.running import call, command, launch, metrics, outcome, script_words, snapshot

SCRIPT = "train_vae"
RUN = ("--steps", 6, "--size", 16, "--eval-every", 3, "--val-samples", 20, "--eval-batch-size", 1)
ENDLESS = (*RUN, "--steps", 10**6, "--eval-every", 0, "--save-every", 0)
slow = pytest.mark.slow


def start(*flags, fault=None, processes=0, **environment):
    """By `accelerate launch` with so many processes, or by plain Python."""
    words = (
        command(SCRIPT, *flags, processes=processes, faulty=bool(fault))
        if processes
        else [sys.executable, *script_words(SCRIPT, *flags, faulty=bool(fault))]
    )
    return Job(words, FAULT=fault, **environment)


def finish(*flags, processes=0, **environment):
    return fork(SCRIPT, *flags, processes=max(1, processes), **environment)


def checkpoints(run):
    return sorted(os.listdir(run / "checkpoints"))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """For a number of processes, what a run without faults ends with."""
    outcomes = {}

    def of(processes):
        if processes not in outcomes:
            finish(*RUN, "--out", out := tmp_path_factory.mktemp("unbroken"), processes=processes)
            outcomes[processes] = outcome(out)
        return outcomes[processes]

    return of


@pytest.mark.parametrize(
    ("processes", "target", "number"),
    [
        (0, "launcher", signal.SIGTERM),
        (2, "rank 1", signal.SIGUSR1),
        pytest.param(0, "terminal", signal.SIGINT, marks=slow),
        pytest.param(0, "launcher", signal.SIGHUP, marks=slow),
        pytest.param(1, "terminal", signal.SIGINT, marks=slow),
        pytest.param(1, "launcher", signal.SIGTERM, marks=slow),
        pytest.param(1, "launcher", signal.SIGUSR1, marks=slow),  # of which the launcher dies
        pytest.param(2, "terminal", signal.SIGINT, marks=slow),
        pytest.param(2, "everyone", signal.SIGTERM, marks=slow),
        pytest.param(2, "launcher", signal.SIGUSR1, marks=slow),
    ],
)
def test_a_signal_saves_and_stops_every_process_and_worker(processes, target, number, tmp_path):
    with start(*ENDLESS, "--out", tmp_path, "--workers", 1, processes=processes) as job:
        job.wait_for("step 2:")
        if target == "terminal":
            job.press_ctrl_c()
        else:
            victims = {"launcher": [job.process], "rank 1": [job.rank(1)]}
            kill(victims.get(target, job.processes()), number)
        assert job.end(20) != 0
        told = re.findall(r"saved at step (\d+) of \d+: the same command goes on", job.output)
        assert "Traceback" not in job.output
    assert [int(step) for step in told] == [metrics(tmp_path)[-1]["step"]]
    (name,) = checkpoints(tmp_path)
    assert name == f"step-{int(told[0]):08d}"
    saved_by = list((tmp_path / "checkpoints" / name).glob("random_states_*"))
    assert len(saved_by) == max(1, processes)


@slow
def test_ranks_that_vote_through_a_store_save_after_their_launcher_has_died(tmp_path):
    with start(*ENDLESS, "--out", tmp_path, processes=2, fault="votes_as_on_gpus") as job:
        job.wait_for("step 2:")
        kill([job.process])
        job.end(20)
        assert "stopped by the end of its launcher, and saved" in job.output
        assert "Traceback" not in job.output
    assert checkpoints(tmp_path) == [f"step-{metrics(tmp_path)[-1]['step']:08d}"]


@slow
def test_a_run_under_nohup_trains_on_after_a_hang_up(tmp_path):
    with Job(["nohup", sys.executable, *script_words(SCRIPT, *ENDLESS, "--out", tmp_path)]) as job:
        job.wait_for("step 2:")
        kill([job.process], signal.SIGHUP)
        step = int(re.findall(r"step (\d+):", job.output)[-1])
        job.wait_for(f"step {step + 5}:")
        kill([job.process], signal.SIGTERM)
        assert job.end(20) != 0
        assert "stopped by SIGTERM" in job.output


@slow
@pytest.mark.parametrize("processes", [0, 2])
def test_a_signal_cuts_evaluations_short_and_the_resume_makes_them_up(
    processes, unbroken, tmp_path
):
    flags = (*RUN, "--out", tmp_path, "--workers", 1, "--keep", 1)
    for step, evaluations in [(3, 0), (6, 1)]:  # the second is the run's last
        every = ("--eval-every", 0) if evaluations else ()
        if evaluations:
            finish(*flags, "--stop-at", 4, processes=processes)
        with start(*flags, *every, fault="slow_evaluation", processes=processes) as job:
            job.wait_for("evaluating")
            kill([job.rank(1) or job.process], signal.SIGTERM)
            assert job.end(20) != 0  # the whole evaluation would take 30 s or more
            assert f"stopped by SIGTERM, and saved at step {step}" in job.output
        assert not (tmp_path / "final").exists()
    finish(*flags, processes=processes)
    assert outcome(tmp_path) == unbroken(processes)
    before = snapshot(tmp_path / "checkpoints")
    call(SCRIPT, *flags)
    assert snapshot(tmp_path / "checkpoints") == before


@slow
def test_a_second_ctrl_c_does_not_wait(tmp_path):
    with start(*RUN, "--out", tmp_path, fault=f"wait_in_step 2 {tmp_path}/never") as job:
        job.wait_for("waiting")
        wait_until(lambda: job.press_ctrl_c() or "same command" in job.output, 20)
        assert job.end(20) != 0


@slow
@pytest.mark.parametrize("place", ["a_save", "pruning", "a_log_line", "best", "final"])
def test_after_sigkill_the_same_command_ends_as_an_unbroken_run(place, unbroken, tmp_path):
    flags = (*RUN, "--out", tmp_path, "--save-every", 1, "--keep", 1, "--workers", 1)
    with start(*flags, fault=f"killed_in {place}") as job:
        assert job.end() == -signal.SIGKILL
    finish(*flags)  # the dead job's lock does not block
    assert outcome(tmp_path) == unbroken(0)
    assert checkpoints(tmp_path) == ["step-00000006"]
    assert not list(tmp_path.rglob(".partial*"))


@slow
def test_after_sigkill_in_a_cache_it_is_built_again(tmp_path):
    for name in "abc":
        save_frames(tmp_path / "clips" / name, drifting(6 + ord(name) % 3))
    flags = (*RUN, "--data", tmp_path / "clips", "--out")
    cache = {"VISIONLOOPS_CACHE": tmp_path / "cache"}
    with start(*flags, tmp_path / "run", fault="killed_in a_cache", **cache) as job:
        assert job.end() == -signal.SIGKILL
    assert list(tmp_path.glob("cache/clips/.partial*"))
    finish(*flags, tmp_path / "run", **cache)
    finish(*flags, tmp_path / "unbroken")
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")
    assert not list(tmp_path.glob("cache/clips/.partial*"))


@pytest.mark.parametrize(
    ("how", "told"),
    [
        ("raises", "ZeroDivisionError: the last rank's own error"),
        pytest.param("dies", "SIGKILL", marks=slow),
        pytest.param("runs_out_of_memory", "error: out of memory. Raise --grad-accum", marks=slow),
    ],
)
def test_one_failing_process_ends_the_job_with_its_error(how, told, tmp_path):
    flags = (*ENDLESS, "--out", tmp_path, "--workers", 1)
    with start(*flags, fault=f"last_rank {how} 3", processes=2) as job:
        job.wait_for("step 2:")
        assert job.end(60) != 0
        assert told in job.output
        assert job.output.count("Traceback") == (how == "raises")
    if how == "raises":
        assert told in (tmp_path / "train.log").read_text()


@slow
def test_a_second_start_is_refused_while_the_first_lives(unbroken, tmp_path):
    flags = (*RUN, "--out", tmp_path / "run", "--save-every", 1)
    with start(*flags, fault=f"wait_in_step 3 {tmp_path / 'go'}") as first:
        first.wait_for("waiting")
        before = snapshot(tmp_path / "run" / "checkpoints"), metrics(tmp_path / "run")
        with start(*flags) as second:
            assert second.end() == 1
            assert "is in use by a run that is still alive" in second.output
        assert (snapshot(tmp_path / "run" / "checkpoints"), metrics(tmp_path / "run")) == before
        assert f"main process: {first.process.pid} on" in (tmp_path / "run/train.log").read_text()
        (tmp_path / "go").touch()
        assert first.end() == 0
    assert outcome(tmp_path / "run") == unbroken(0)


@pytest.mark.parametrize(
    ("processes", "step", "left"),
    [
        (0, 5, 2**22),  # the weights fit, and the optimiser does not
        pytest.param(2, 5, 2**20, marks=slow),
        pytest.param(0, 6, 2**20, marks=slow),  # in best/
        pytest.param(2, 5, 0, marks=slow),  # in the logs
    ],
)
def test_a_full_disk_gets_one_message_and_spoils_nothing(
    processes, step, left, small_disk, unbroken, tmp_path
):
    run = small_disk / "run"
    flags = (*RUN, "--out", run, "--save-every", 1, "--keep", 1)
    with start(*flags, fault=f"wait_in_step {step} {tmp_path / 'go'}", processes=processes) as job:
        job.wait_for(lambda: job.output.count("waiting") == max(1, processes))
        newest = run / "checkpoints" / f"step-{step - 1:08d}"
        before = snapshot(newest), snapshot(run / "best")
        shutil.rmtree(newest.with_name(f"step-{step - 2:08d}"))  # or pruning would make room
        limits.fill(small_disk, left)
        (tmp_path / "go").touch()
        assert job.end(60) != 0
        assert job.output.count("No space left on the disk") == 1
        assert "Traceback" not in job.output
    assert (snapshot(newest), snapshot(run / "best")) == before
    assert not list(run.rglob(".partial*"))
    (small_disk / "ballast").unlink()
    finish(*flags, processes=processes)
    assert outcome(run) == unbroken(processes)


@slow
def test_a_write_that_fails_on_the_main_process_alone_gets_one_message(tmp_path):
    with start(*RUN, "--out", tmp_path, processes=2, fault="no_room_for_an_image") as job:
        assert job.end() != 0
        assert job.output.count("error: ") == 1 and "No space left" in job.output


@slow
def test_two_processes_go_back_past_a_damaged_checkpoint(unbroken, tmp_path):
    flags = (*RUN, "--out", tmp_path, "--save-every", 2)
    finish(*flags, "--stop-at", 4, processes=2)
    os.truncate(tmp_path / "checkpoints/step-00000004/model.safetensors", 5000)
    output = finish(*flags, processes=2)
    assert output.count("step-00000004 is damaged: model.safetensors is cut short") == 1
    assert "resuming after step 2" in output
    assert outcome(tmp_path) == unbroken(2)


@slow
def test_two_processes_give_up_together_with_good_weights_on_disk(tmp_path):
    flags = (*ENDLESS, "--out", tmp_path, "--save-every", 1, "--keep", 1)
    with start(*flags, fault=f"nan {' '.join(map(str, range(4, 99)))}", processes=2) as job:
        assert job.end() != 0
        assert job.output.count("error: the loss is not finite at step 13, for 10 steps") == 1
    assert checkpoints(tmp_path) == ["step-00000002", "step-00000003"]
    assert all(x.isfinite().all() for x in VRNN.from_pretrained(tmp_path).state_dict().values())


@slow
def test_two_processes_refuse_changed_data_until_told(tmp_path):
    for name in "abc":
        save_frames(tmp_path / "clips" / name, drifting(6))
    flags = (*RUN, "--data", tmp_path / "clips", "--out", tmp_path / "run")
    finish(*flags, "--stop-at", 2)
    (tmp_path / "clips/a").rename(tmp_path / "clips/aa")
    with start(*flags, processes=2) as job:
        assert job.end() != 0
        assert job.output.count("error: the data has changed") == 1
    assert "resuming after step 2" in finish(*flags, "--accept-changed-data", processes=2)


@slow
def test_max_minutes_saves_and_ends_well(tmp_path):
    output = launch(SCRIPT, *ENDLESS, "--out", tmp_path, "--max-minutes", 0.3, processes=2)
    last = metrics(tmp_path)[-1]["step"]
    assert f"stopped by --max-minutes, and saved at step {last} of" in output
    assert checkpoints(tmp_path) == [f"step-{last:08d}"]


@slow
def test_a_finished_run_exits_cleanly_while_an_exchange_is_being_freed(tmp_path):
    with start(*RUN, "--out", tmp_path, processes=2, fault="busy_at_exit") as job:
        assert job.end() == 0
        assert "finished:" in job.output
