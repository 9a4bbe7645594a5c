"""The five promises, held by every script: in this process, and slowly in others."""

import json
import os
import shutil
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load, load_file

from common.errors import UserError
from tests.support.forks import fork
from tests.support.jobs import free_port
from tests.support.running import ROOT, call, command, launch, metrics, series, snapshot, weights


class Script(NamedTuple):
    name: str
    batch_norm: bool = False


SCRIPTS = [
    Script("train_vae"),
    Script("train_superres", batch_norm=True),
    Script("train_matching", batch_norm=True),
    Script("train_gan", batch_norm=True),
    Script("train_segment", batch_norm=True),
    Script("train_views"),
    Script("train_objects"),
]

STEPS = 6
RUN = ("--steps", STEPS, "--batch-size", 4, "--log-every", 1, "--val-samples", 5)


@pytest.fixture(
    scope="module",
    params=[pytest.param(s, id=s.name, marks=pytest.mark.xdist_group(s.name)) for s in SCRIPTS],
)
def script(request):
    return request.param


@pytest.fixture(scope="module")
def one(script, tmp_path_factory):
    """An unbroken run on one process."""
    out = tmp_path_factory.mktemp("one")
    call(script.name, *RUN, "--out", out)
    return out


@pytest.fixture(scope="module")
def two(script, tmp_path_factory):
    """An unbroken run on two processes."""
    out = tmp_path_factory.mktemp("two")
    launch(script.name, *RUN, "--out", out, processes=2)
    return out


@pytest.fixture(scope="module")
def stopped_original(script, tmp_path_factory):
    out = tmp_path_factory.mktemp("stopped")
    fork(script.name, *RUN, "--out", out, "--stop-at", 3, "--eval-every", 2, processes=2)
    return out


@pytest.fixture
def stopped(stopped_original, tmp_path):
    """A run on two processes that evaluated at step 2 and stopped after step 3."""
    return shutil.copytree(stopped_original, tmp_path / "run")


def losses(run):
    assert [line["step"] for line in metrics(run)] == list(range(1, STEPS + 1))
    return series(run, "train/loss")


def scores(run):
    return {k: v for k, v in metrics(run)[-1].items() if k.startswith(("val/", "baseline/"))}


def test_a_run_resumes_bit_for_bit_in_this_process_and_another_is_refused(script, one, tmp_path):
    call(script.name, *RUN, "--out", tmp_path, "--stop-at", 3, "--eval-every", 2)
    assert not (tmp_path / "final").exists()
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match="--seed was 0 and is now 1"):
        call(script.name, *RUN, "--out", tmp_path, "--seed", 1)
    assert snapshot(tmp_path) == before
    call(script.name, *RUN, "--out", tmp_path, "--workers", 1)
    assert weights(tmp_path) == weights(one)
    assert losses(tmp_path) == losses(one)
    assert scores(tmp_path) == scores(one)
    assert scores(one)["val/count"] == 5 and any(key.startswith("baseline/") for key in scores(one))


@pytest.mark.slow
def test_two_processes_match_one(one, two):
    assert "2 processes" in (two / "train.log").read_text()
    assert losses(two) == pytest.approx(losses(one), rel=1e-3)


@pytest.mark.slow
def test_a_stopped_run_resumes_bit_for_bit_with_workers_and_evaluations(script, two, stopped):
    assert not (stopped / "final").exists()
    fork(script.name, *RUN, "--out", stopped, "--workers", 1, processes=2)
    assert weights(stopped) == weights(two)
    assert losses(stopped) == losses(two)
    assert scores(stopped) == scores(two)


@pytest.mark.slow
def test_a_run_resumes_on_another_process_count_and_accumulation(script, two, stopped):
    accumulation = 1 if script.batch_norm else 2
    call(script.name, *RUN, "--out", stopped, "--grad-accum", accumulation)
    assert losses(stopped) == pytest.approx(losses(two), rel=1e-3)


@pytest.mark.slow
def test_each_sample_is_scored_once_beside_a_baseline(one, two):
    baselines = {k: v for k, v in scores(one).items() if k.startswith("baseline/")}
    assert scores(one)["val/count"] == scores(two)["val/count"] == 5
    assert baselines
    assert {k: scores(two)[k] for k in baselines} == pytest.approx(baselines, rel=1e-6)


def test_a_run_folder_has_all_its_parts(one):
    parts = ["config.yaml", "train.log", "tensorboard/events*", "samples/step-00000006-*"]
    parts += [f"{m}/{f}" for m in ("best", "final") for f in ("config.json", "model.safetensors")]
    parts += ["checkpoints/step-00000006/optimizer.bin"]
    assert [part for part in parts if not any(one.glob(part))] == []
    assert {"perf/samples_per_s", "perf/data_s", "perf/compute_s"} <= metrics(one)[0].keys()
    text = (one / "train.log").read_text()
    told = ["device cpu", "1 process", "float32", "global batch 4", "parameters", "training on"]
    told += ["baseline", "image:", "predict.py"]
    assert [words for words in told if words not in text] == []


@pytest.mark.slow
def test_another_run_is_refused_by_name_and_nothing_is_touched(script, stopped):
    before = snapshot(stopped)
    output = fork(script.name, *RUN, "--out", stopped, "--seed", 1, succeeds=False)
    assert "--seed was 0 and is now 1" in output
    assert "Traceback" not in output
    assert snapshot(stopped) == before


@pytest.mark.slow
def test_bad_input_gets_one_message_from_two_processes(script, tmp_path):
    out = tmp_path / "run"
    output = fork(script.name, "--batch-size", 3, "--out", out, processes=2, succeeds=False)
    assert output.count("error: --batch-size 3 cannot be shared evenly among 2 processes") == 1
    assert "Traceback" not in output
    assert not out.exists()


def test_help_is_grouped_and_loads_no_format_library_and_no_other_task(script):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", ROOT / f"{script.name}.py", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "evaluation options" in result.stdout
    assert "--stop-at" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert not imported & {"av", "h5py", "datasets", "matplotlib", "tensorboard", "cv2", "rasterio"}
    assert "poselib" not in imported
    assert "torch._dynamo" not in imported  # it alone would take a third of the time
    task = script.name.removeprefix("train_")
    own = {task, *{"gan": ["segment"]}.get(task, [])}  # a U-Net scores the GAN
    others = {other.name.removeprefix("train_") for other in SCRIPTS} - own
    assert not imported & {f"{part}.{x}" for part in ("models", "evaluation") for x in others}
    assert ("data.video.windows" in imported) <= (task == "superres")


@pytest.mark.slow
def test_a_missing_path_gets_one_message(script, tmp_path):
    output = fork(script.name, "--data", tmp_path / "nowhere", succeeds=False)
    assert f"error: {tmp_path / 'nowhere'} does not exist" in output
    assert "Traceback" not in output


@pytest.mark.slow
def test_a_run_killed_while_it_saves_ends_as_an_unbroken_one(script, one, tmp_path):
    flags = (*RUN, "--out", tmp_path, "--save-every", 1, "--keep", 1)
    fork(script.name, *flags, succeeds=False, FAULT="killed_in a_save")
    assert not (tmp_path / "final").exists()

    assert "resuming after step 3" in fork(script.name, *flags)
    assert weights(tmp_path) == weights(one)
    assert losses(tmp_path) == losses(one)
    assert os.listdir(tmp_path / "checkpoints") == ["step-00000006"]


@pytest.mark.slow
def test_a_step_that_is_not_finite_on_one_process_changes_nothing(script, two, tmp_path):
    flags = (*RUN, "--out", tmp_path, "--save-every", 1, "--keep", STEPS)
    output = fork(script.name, *flags, processes=2, FAULT="nan 3")
    assert output.count("step 3 is skipped: its loss is not finite") == 1
    assert series(tmp_path, "train/skipped") == [1] * 4
    assert series(tmp_path, "train/loss")[:2] == losses(two)[:2]
    assert "train/loss" not in metrics(tmp_path)[2]
    # Step 3 is followed by no checkpoint, so it is step 4 that shows nothing was kept.
    stored = list(tmp_path.glob("checkpoints/step-00000004/*.safetensors"))
    assert stored and all(x.isfinite().all() for file in stored for x in load_file(file).values())
    adam = torch.load(tmp_path / "checkpoints/step-00000004/optimizer.bin")["state"]
    assert {int(state["step"]) for state in adam.values()} == {3}


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 5])  # with 1, a process has nothing to score
def test_one_model_scores_alike_on_any_process_count(script, one, count, tmp_path):
    flags = ("--eval-only", "--init-from", one, "--out", tmp_path, "--val-samples", count)
    for processes in (1, 2):
        fork(script.name, *flags, processes=processes)
    first, second = (json.loads(p.read_text()) for p in sorted(tmp_path.glob("eval/*.json")))
    assert len(second["samples"]) == second["scores"]["val/count"] == count
    assert second["scores"] == pytest.approx(first["scores"], rel=1e-3, abs=1e-5)


@pytest.mark.slow
def test_bf16_stays_near_float32(script, one, tmp_path, tmp_path_factory):
    flags = RUN
    if script.name == "train_matching":  # with 64 matches, pruning a few others moves a loss by 7%
        flags, one = (*RUN, "--matches", 1024), tmp_path_factory.mktemp("float32")
        call(script.name, *flags, "--out", one)
    output = fork(script.name, *flags, "--out", tmp_path, ACCELERATE_MIXED_PRECISION="bf16")
    assert "precision bf16" in output
    assert losses(tmp_path) == pytest.approx(losses(one), rel=0.05)
    assert all(torch.isfinite(tensor).all() for tensor in load(weights(tmp_path)).values())


@pytest.mark.slow
def test_two_nodes_match_two_processes(script, request, tmp_path):
    if script.name not in ("train_vae", "train_gan"):
        pytest.skip("nodes differ from processes only in the launch, which all scripts share")
    two = request.getfixturevalue("two")
    shared = ["--num_processes", 2, "--main_process_port", free_port(), "--mixed_precision", "no"]
    nodes = [
        subprocess.Popen(
            command(
                script.name,
                *(*RUN, "--out", tmp_path),
                config="multi_node.yaml",
                launcher=[*shared, "--machine_rank", rank],
            )
        )
        for rank in (0, 1)
    ]
    try:
        assert [node.wait(timeout=600) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert weights(tmp_path) == weights(two)
