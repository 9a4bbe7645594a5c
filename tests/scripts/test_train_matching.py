import json
import runpy
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load

import train_matching
from common.errors import UserError
from data.pairs.hdf5 import write_pairs
from data.pairs.synthetic import SyntheticPairs
from models import SGANet
from tests.support.forks import fork
from tests.support.parity_cases import Case
from tests.support.running import ROOT, call, metrics, options, series, weights
from tests.support.scenes import colmap_scene
from training import parse
from training.loader import Step

SCRIPT = "train_matching"


def test_it_learns(tmp_path):
    flags = ("--steps", 120, "--width", 16, "--matches", 128, "--lr", 5e-3, "--val-samples", 16)
    call(SCRIPT, *flags, "--essential-after", 60, "--log-every", 20, "--out", tmp_path)
    losses, last = series(tmp_path, "train/classification"), metrics(tmp_path)[-1]
    assert losses[-1] < 0.5 * losses[0]
    assert last["val/f_score"] > 65
    assert last["val/auc20_ransac"] > last["baseline/auc20"]
    assert ["train/essential" in line for line in metrics(tmp_path)] == [False] * 3 + [True] * 3


def test_the_small_preset_learns_to_tell_inliers_and_resumes_exactly(tmp_path):
    flags = "--preset", "small", "--width", 16, "--keypoints", 600, "--val-samples", 4
    call(SCRIPT, *flags, "--steps", 30, "--log-every", 10, "--out", tmp_path / "long")
    losses = series(tmp_path / "long", "train/classification")
    assert losses[-1] < 0.85 * losses[0]
    flags += "--steps", 4, "--essential-after", 1, "--drop-ratios", 0.5, "--val-samples", 1
    call(SCRIPT, *flags, "--out", tmp_path / "whole")
    for stop in (["--stop-at", 2], []):
        call(SCRIPT, *flags, *stop, "--out", tmp_path / "parts")
    assert weights(tmp_path / "whole") == weights(tmp_path / "parts")


def test_a_run_of_the_released_small_preset_goes_on_as_it_began(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    released = runpy.run_path(ROOT / "tests/released/e1d9f53/train_matching.py")
    flags = ["--preset", "small", "--steps", "3", "--val-samples", "1", "--threads", "1"]
    cfg = parse(released["PRESETS"], flags)
    released["main"](replace(cfg, stop_at=1))
    [run] = (tmp_path / "runs").iterdir()
    released["main"](replace(cfg, out=tmp_path / "whole"))

    call(SCRIPT, *flags, "--stop-at", 1)
    assert f"To continue that one, add --out runs/{run.name}." in capsys.readouterr().err
    with pytest.raises(UserError, match="--width was 32 and is now 16"):
        call(SCRIPT, *flags, "--width", 16, "--out", run)
    for stop in (["--stop-at", 2], []):  # the second time, config.yaml has the new options too
        call(SCRIPT, *flags, *stop, "--out", run)
    assert weights(run) == weights(tmp_path / "whole")
    for how in (["--config", tmp_path / "whole/config.yaml"], ["--eval-only", "--out", run]):
        again = options(SCRIPT, *how)
        assert (again.generator, again.consistency, again.muon_lr) == ("simple", False, 0)


@pytest.mark.parametrize(("batch", "rate", "switch"), [(32, 1e-3, 20_000), (128, 4e-3, 5000)])
def test_rate_and_switch_follow_the_global_batch(batch, rate, switch):
    cfg = options(SCRIPT, "--preset", "paper", "--batch-size", batch)
    steps = [Step(number, 10**6, 17_000, 0, []) for number in (1, switch, switch + 1, 10**6)]
    assert [train_matching.essential_weight(step, cfg) for step in steps] == [0, 0, 0.5, 0.5]
    assert {train_matching.learning_rate(step, cfg) for step in steps} == {rate}


@pytest.fixture
def uneven(tmp_path):
    """Pairs of many lengths, and a held-out one that is too short for the network."""
    pairs = [SyntheticPairs("test", 16, 50 + 3 * i).pair(i) for i in range(16)]
    write_pairs(tmp_path / "x-train.h5", pairs)
    write_pairs(tmp_path / "x-val.h5", [pairs[0], pairs[1].select(torch.arange(0))])
    return ("--data", tmp_path / "x-train.h5", "--matches", "None", "--batch-size", 4, "--steps", 5)


def test_pairs_of_many_lengths_train_alike_on_two_processes(uneven, tmp_path):
    call(SCRIPT, *uneven, "--out", tmp_path / "one")
    fork(SCRIPT, *uneven, "--workers", 1, "--out", tmp_path / "two", processes=2)
    sizes = series(tmp_path / "one", "train/matches")
    assert series(tmp_path / "two", "train/matches") == sizes and len(set(sizes)) > 2
    losses = series(tmp_path / "one", "train/loss")
    assert series(tmp_path / "two", "train/loss") == pytest.approx(losses, rel=1e-3)


def test_a_held_out_pair_without_matches_counts_as_a_failure(uneven, tmp_path):
    call(SCRIPT, *uneven, "--out", tmp_path / "run")
    call(SCRIPT, "--eval-only", "--out", tmp_path / "run", "--estimator", "magsac")
    result = json.loads((tmp_path / "run/eval/001.json").read_text())
    empty = result["samples"][1]
    assert (empty["error"], empty["error_ransac"], empty["baseline_error"]) == (180, 180, 180)
    assert None not in result["scores"].values()


def test_a_step_whose_gradient_is_not_finite_changes_no_weight(tmp_path, monkeypatch, capsys):
    call(SCRIPT, "--steps", 1, "--lr-decay", 0, "--out", tmp_path / "before")
    # 0, with a gradient that is not finite. It is first used in step 2.
    monkeypatch.setattr(
        train_matching, "essential_loss", lambda out, *_: (0 * out.matrix).sum().sqrt()
    )
    call(SCRIPT, "--steps", 2, "--lr-decay", 0, "--out", tmp_path / "after")
    assert "step 2 is skipped" in capsys.readouterr().err
    before, after = (SGANet.from_pretrained(tmp_path / name) for name in ("before", "after"))
    assert all(map(torch.equal, before.parameters(), after.parameters()))


def test_every_option_that_the_original_breaks_trains_on_photographs(tmp_path, capsys):
    for name in "ab":
        colmap_scene(tmp_path / "data" / name)
    flags = ["--ratio", "both", "--max-ratio", 0.95, "--mutual", "input", "--fundamental"]
    flags += ["--keep-share", 0.6, "--flip", "--roll", 20, "--tilt", 5, "--spoil", 0.5]
    flags += ["--data", tmp_path / "data", "--val-scenes", "a", "--keypoints", 300]
    call(SCRIPT, *flags, "--out", tmp_path / "run")
    assert metrics(tmp_path / "run")[-1]["baseline/auc20"] > 80
    assert all(x.isfinite().all() for x in load(weights(tmp_path / "run")).values())
    assert f"predict.py {tmp_path / 'run'} {tmp_path / 'data/a/images'}" in capsys.readouterr().out
    # The names that were held out belong to that data, and do not follow the model to other data.
    call(SCRIPT, "--eval-only", "--out", tmp_path / "run", "--data", tmp_path / "data/b")
    assert "pairs of b" in capsys.readouterr().out


def test_a_resume_cannot_swap_a_training_scene_for_the_held_out_one(tmp_path):
    for name in "ab":
        write_pairs(tmp_path / f"{name}.h5", map(SyntheticPairs(name, 4, 64).pair, range(4)))
    flags = ("--data", tmp_path, "--out", tmp_path / "run", "--val-data")
    call(SCRIPT, *flags, tmp_path / "a.h5", "--stop-at", 1)
    with pytest.raises(UserError, match=r"pairs of b\S*, and there are now 4 pairs of a"):
        call(SCRIPT, *flags, tmp_path / "b.h5")


def test_an_original_checkpoint_trains_on_with_its_own_fusion(tmp_path):
    start = Case("sganet").checkpoint(tmp_path)
    call(SCRIPT, "--init-from", start, "--steps", 1, "--batch-size", 2, "--out", tmp_path / "run")
    config = SGANet.from_pretrained(tmp_path / "run").config
    assert (config.width, config.depth, config.original_fusion) == (128, 4, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--matches", 20), "this model needs 32"),
        (("--neighbours", 8, 6), "multiples of 3"),
        (("--clusters", 6), "multiple of --heads"),
        (("--keep-share", 0), "from 0.05 to 1"),
        (("--ratio", "input"), "have no ratios"),
        (("--val-scenes", "a"), "goes with --data"),
    ],
)
def test_options_that_cannot_work_are_refused(flags, message, tmp_path):
    with pytest.raises(UserError, match=message):
        call(SCRIPT, *flags, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_baseline_on_real_photographs_is_as_strong_as_poselib_is_known_to_be(
    real_data, tmp_path
):
    call(SCRIPT, "--steps", 1, "--out", tmp_path)
    scene = real_data / "twoview/herz-jesus-p25"
    call(SCRIPT, "--eval-only", "--out", tmp_path, "--val-data", scene, "--top-k", 5)
    scores = json.loads((tmp_path / "eval/001.json").read_text())["scores"]
    assert scores["val/count"] == 50
    found = [scores[f"baseline/auc{limit}"] for limit in (5, 10, 20)]
    assert found == pytest.approx([82.8, 86.4, 90.0], abs=4)
