"""Runs the code of docs/your-own.md, as it is written there."""

import importlib.util
import json
import re
import shutil
import sys

import pytest
import torch

from inference.segment import segment_image
from tests.support.jobs import Job, free_port
from tests.support.running import ACCELERATE, ROOT, metrics, series, weights
from training import UserError, load_weights

PAGE = (ROOT / "docs/your-own.md").read_text().replace("visionloops.", "")  # as in a clone
SCRIPT, *SNIPPETS = re.findall(r"(?s)```python\n(.*?)```", PAGE)
RECIPES = dict(re.findall(r"(?s)### ([^\n]*)\n.*?```diff\n(.*?)```", PAGE))
QUIET = ("--log-with", "none", "--threads", 1, "--log-every", 1)


def patched(text, recipe):
    for hunk in RECIPES[recipe].split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return text


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Saves a script and imports it."""
    monkeypatch.chdir(tmp_path)

    def load(text):
        (tmp_path / "mine.py").write_text(text)
        spec = importlib.util.spec_from_file_location("mine", tmp_path / "mine.py")
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "mine", module)
        spec.loader.exec_module(module)
        presets = getattr(module, "PRESETS", module.Config)
        module.run = lambda *flags: module.main(
            module.parse(presets, [*map(str, (*QUIET, *flags))])
        )
        return module

    return load


def test_the_script_is_short_learns_and_evaluates(load, tmp_path):
    assert SCRIPT.count("\n") <= 60
    mine = load(SCRIPT)
    mine.run("--hidden", 64, "--lr", 0.01, "--steps", 100)
    (run,) = tmp_path.glob("runs/stripes-*")
    assert series(run, "val/accuracy")[-1] > 0.8
    assert json.loads((run / "best/score.json").read_text())["score"] == "val/loss"
    mine.run("--eval-only", "--out", run, "--val-samples", 160)
    scores = json.loads((run / "eval/001.json").read_text())["scores"]
    assert scores["val/loss"] == series(run, "val/loss")[-1]

    net = torch.nn.Sequential(
        *(torch.nn.Linear(64, n) if n else torch.nn.Identity() for n in (0, 64, 0, 2))
    )
    load_weights(net, run)
    mine.run("--hidden", 64, "--init-from", run, "--steps", 1, "--lr", 0, "--out", "more")
    assert weights(tmp_path / "more") == weights(run)


@pytest.mark.parametrize(
    "recipe", ["An extra loss", "AdamW and a schedule", "An EMA of the weights"]
)
def test_a_recipe_changes_the_result_and_resumes_exactly(recipe, load, tmp_path):
    load(SCRIPT).run("--steps", 6, "--out", "plain")
    mine = load(patched(SCRIPT, recipe))
    mine.run("--steps", 6, "--out", "whole")
    mine.run("--steps", 6, "--out", "cut", "--stop-at", 3)
    mine.run("--steps", 6, "--out", "cut")
    assert weights(tmp_path / "cut") == weights(tmp_path / "whole") != weights(tmp_path / "plain")
    mine.run("--eval-only", "--out", "whole", "--val-samples", 160)
    scores = json.loads((tmp_path / "whole/eval/001.json").read_text())["scores"]
    assert scores["val/loss"] == series(tmp_path / "whole", "val/loss")[-1]
    assert bool(series(tmp_path / "whole", "train/l1")) == (recipe == "An extra loss")


def test_a_scripts_own_learning_rate_may_change_on_a_resume(load, tmp_path):
    options = "head_lr: float = 0.1\n    size_lr: int = 8\n    hidden: int = 32"
    mine = load(SCRIPT.replace("hidden: int = 32", options).replace("cfg.lr", "cfg.head_lr"))
    flags = "--steps", 2, "--out", "run"
    mine.run(*flags, "--stop-at", 1)
    for flag, value in [("--head-lr", 0), ("--size-lr", 4)]:
        with pytest.raises(UserError, match=f"{flag} was"):
            mine.run(*flags, flag, value)
    mine.run(*flags, "--head-lr", 1e-5)
    state = torch.load(tmp_path / "run/checkpoints/step-00000002/optimizer.bin")
    assert state["param_groups"][0]["lr"] == 1e-5


def test_the_early_stopping_recipe_finishes_the_run(load, tmp_path):
    load(patched(SCRIPT, "Early stopping")).run("--out", "run", "--log-every", 100)
    last = metrics(tmp_path / "run")[-1]
    assert last["step"] < 300 and last["val/accuracy"] > 0.6 and "train/loss" in last
    assert weights(tmp_path / "run")


def test_another_model_trains_in_an_existing_task(load, tmp_path):
    mine = load(
        patched((ROOT / "train_segment.py").read_text(), "Another model in an existing task")
    )
    mine.run("--preset", "tiny", "--steps", 2, "--out", "run")
    mine.run("--eval-only", "--out", "run", "--val-samples", 2)
    assert (tmp_path / "run/eval/001.json").exists()
    found = segment_image(mine.ShallowNet.from_pretrained("run"), torch.rand(40, 50, 3).numpy())
    assert found.labels.shape == (40, 50) and len(found.classes) == 5


def test_a_plain_dataset_trains_in_an_existing_task(load, tmp_path):
    mine = load(
        patched((ROOT / "train_vae.py").read_text(), "Your own dataset in an existing task")
    )
    mine.MyClips = lambda split: torch.rand(4, 4, 1, 32, 32).unbind()
    mine.run("--preset", "tiny", "--steps", 1, "--out", "run")
    assert series(tmp_path / "run", "val/count") == [4]
    assert 5 < series(tmp_path / "run", "val/psnr")[0] < 15


def test_the_notebook_cell_trains(load, tmp_path):
    exec(SNIPPETS[-1], vars(load(SCRIPT)))
    assert metrics(tmp_path / "runs/notebook")[-1]["step"] == 20


@pytest.mark.slow
def test_the_script_agrees_on_two_processes_and_they_stop_early_together(load, tmp_path):
    load(patched(SCRIPT, "Early stopping")).run("--out", "one")
    config = shutil.copy(ROOT / "accelerate_configs/cpu_2_processes.yaml", tmp_path)
    launcher = ["launch", "--quiet", "--config_file", config, "--main_process_port", free_port()]
    with Job([*ACCELERATE, *launcher, "mine.py", *QUIET, "--out", "two"]) as job:
        assert job.end() == 0
        assert job.output.count("stopped early") == 1
    one, two = (series(tmp_path / name, "train/loss") for name in ("one", "two"))
    assert two == pytest.approx(one, rel=1e-3) and weights(tmp_path / "two")
