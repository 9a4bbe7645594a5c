"""An edited script never passes off the old run as its result."""

import importlib
import json
import os
import runpy
import shutil
import subprocess
import sys

import pytest
import torch

from common.errors import UserError
from tests.support.media import drifting, save_frames
from tests.support.running import call, series, snapshot

SCRIPT = """
from dataclasses import dataclass

import torch
from accelerate import Accelerator

import my_losses
from training import Options, Run, evaluate_saved_model, parse, set_up

@dataclass
class Config(Options):
    task = "mine"
    steps: int = 2
    log_every: int = 1
    log_with: tuple[str, ...] = ("none",)

cfg, data = parse(Config), [torch.ones(1)]
accelerator = Accelerator(cpu=True)
set_up(accelerator, cfg)
net = torch.nn.Linear(1, 1)
if cfg.eval_only:
    evaluate_saved_model(accelerator, cfg, lambda batch: {"y": net(batch.data)}, data, model=net)
else:
    model, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0.1))
    with Run(accelerator, cfg, net, data) as run:
        for step in run.steps():
            import my_late_module
            loss = my_losses.loss(model(step.micro_batches[0].data))
            accelerator.backward(loss)
            optimizer.step()
            run.record({"loss": loss})
"""
FILES = {
    "mine.py": SCRIPT,
    "my_losses.py": "def loss(y):\n    return y.square().mean()\n",
    "my_late_module.py": "X = 1\n",
}


@pytest.fixture
def train(tmp_path, monkeypatch, capsys):
    """Runs a script in a project of its own, and returns what it printed."""
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def train(*flags, script="mine.py"):
        monkeypatch.setattr(sys, "argv", [script, "--threads", "1", *map(str, flags)])
        importlib.invalidate_caches()
        try:
            runpy.run_path(os.path.abspath(script), run_name="__main__")
        finally:
            for name in ("my_losses", "my_late_module"):
                sys.modules.pop(name, None)
        return "".join(capsys.readouterr())

    return train


def edit(path):
    path.write_text(path.read_text() + "# edited\n")


def test_a_run_keeps_its_script_and_commit_and_says_when_it_has_finished(train, tmp_path):
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=0"]
    for words in (["init", "-q"], ["commit", "-qm", "all", "--allow-empty"]):
        subprocess.run([*git, *words], check=True)
    assert "already finished" not in train("--out", "run")
    code = tmp_path / "run/code/step-00000000"
    assert (code / "mine.py").read_text() == SCRIPT
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    assert json.loads((code / "code.json").read_text())["git_commit"] == commit
    (tmp_path / "mine.py").write_bytes(SCRIPT.replace("\n", "\r\n").encode())
    again = train("--out", "run")
    assert (
        "nothing was trained, as the run had already finished" in again and "warning" not in again
    )


@pytest.mark.parametrize("name", FILES)
def test_a_finished_run_is_refused_after_an_edit_until_it_is_lengthened(name, train, tmp_path):
    train("--out", "run")
    edit(tmp_path / name)
    before = snapshot(tmp_path / "run")
    with pytest.raises(UserError, match=rf"was trained: {name}\. That run has finished"):
        train("--out", "run")
    assert snapshot(tmp_path / "run") == before
    assert f"was trained: {name}. Its weights are evaluated" in train("--out", "run", "--eval-only")
    assert f"was trained: {name}. The run goes on" in train("--out", "run", "--steps", 3)
    assert sorted(os.listdir(tmp_path / "run/code")) == ["step-00000000", "step-00000002"]
    assert "already finished" in train("--out", "run", "--steps", 3)


def test_an_unfinished_run_goes_on_with_a_warning(train, tmp_path):
    train("--stop-at", 1)
    edit(tmp_path / "mine.py")
    assert "warning: the code has changed" in train()
    (run,) = tmp_path.glob("runs/*")
    assert series(run, "step") == [1, 2]


def test_without_out_an_edit_starts_a_new_run_and_undoing_it_finds_the_old(train, tmp_path):
    train()
    (first,) = tmp_path.glob("runs/*")
    edit(tmp_path / "mine.py")
    assert "warning: the code has changed" in train("--eval-only")
    assert "was trained: mine.py. A new run starts" in train("--stop-at", 1)
    assert "resuming after step 1" in train()
    assert f"{first.name}-2/final" in train("--eval-only")
    (tmp_path / "mine.py").write_text(SCRIPT)
    assert f"{first.name}/final" in train()
    assert sorted(os.listdir(tmp_path / "runs")) == [first.name, f"{first.name}-2"]


def test_an_edited_default_starts_a_new_run(train, tmp_path):
    script = SCRIPT.replace("    steps: int", "    margin: int = 1\n    steps: int")
    (tmp_path / "mine.py").write_text(script)
    train("--stop-at", 1)
    (tmp_path / "mine.py").write_text(script.replace("margin: int = 1", "margin: int = 2"))
    assert "-2: steps 1 to 2" in train()


def test_a_renamed_script_counts_by_its_text(train, tmp_path):
    train("--out", "run")
    other = shutil.copy(tmp_path / "mine.py", tmp_path / "other.py")
    assert "already finished" in train("--out", "run", script="other.py")
    edit(other)
    with pytest.raises(UserError, match=r"other\.py"):
        train("--out", "run", script="other.py")


def test_a_run_without_stored_code_goes_on_as_before(train, tmp_path):
    train("--out", "run")
    shutil.rmtree(tmp_path / "run/code")
    edit(tmp_path / "mine.py")
    assert "warning" not in train("--out", "run")


def test_pycache_is_not_data(tmp_path):
    for name in "ab":
        save_frames(tmp_path / "data" / name, drifting(6, (16, 16), 0))
    flags = ("--size", 16, "--steps", 2, "--data", tmp_path / "data", "--out", tmp_path / "run")
    call("train_vae", *flags, "--stop-at", 1)
    manifest = json.loads((tmp_path / "run/data.json").read_text())
    manifest["files"]["__pycache__/old.pyc"] = [1, 1, 1, ""]  # as an earlier release listed it
    (tmp_path / "run/data.json").write_text(json.dumps(manifest))
    (tmp_path / "data/__pycache__").mkdir()
    (tmp_path / "data/__pycache__/mine.cpython-311.pyc").write_bytes(b"new")
    call("train_vae", *flags)
    assert series(tmp_path / "run", "step") == [1, 2]


@pytest.mark.parametrize(
    "optimizer, settings, starts_anew",
    [
        ("SGD(net.parameters(), 0.1)", {"lr": 0.1 / 16}, False),
        (
            "SGD(net.parameters(), 0.1, weight_decay=0.5)",
            {"lr": 0.1 / 16, "weight_decay": 0.5},
            False,
        ),
        ("SGD(net.parameters(), 0.4)", {"lr": 0.4 / 4}, False),
        ("SGD(net.parameters(), 0.1, momentum=0.9)", {"momentum": 0.9}, True),
        ("AdamW(net.parameters(), 0.4)", {"lr": 0.4 / 4, "weight_decay": 0.01}, True),
    ],
)
def test_an_edited_optimiser_takes_effect(optimizer, settings, starts_anew, train, tmp_path):
    script = SCRIPT + '            optimizer.param_groups[0]["lr"] /= 2\n'
    (tmp_path / "mine.py").write_text(script)
    train("--out", "run")
    (tmp_path / "mine.py").write_text(script.replace("SGD(net.parameters(), 0.1)", optimizer))
    assert ("starts with no state" in train("--out", "run", "--steps", 4)) == starts_anew
    state = torch.load(tmp_path / "run/checkpoints/step-00000004/optimizer.bin")
    assert settings.items() <= state["param_groups"][0].items()


def test_a_model_added_to_a_run_is_refused_with_the_cause(train, tmp_path):
    train("--out", "run")
    added = "    accelerator.prepare(torch.nn.Linear(1, 1))\n    with Run("
    (tmp_path / "mine.py").write_text(SCRIPT.replace("    with Run(", added))
    with pytest.raises(UserError, match=r"prepares more models.*--init-from"):
        train("--out", "run", "--steps", 4)
