"""What earlier releases wrote still opens whole. Never rewrite `stored/` to make this pass."""

import json
import shutil

import pytest

from common import model_folder
from common.errors import UserError
from console.tasks import tasks
from tests.stored_runs import STORED, figures
from tests.support.running import call, snapshot
from training import checkpoints, run_folder

RUNS = sorted(path.parent for path in STORED.glob("v*/*/config.yaml"))


@pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run.parent.name}-{run.name}")
def test_a_stored_run_resumes_and_its_model_computes_as_it_did(run, tmp_path):
    expected = json.loads((run / "expected.json").read_text())
    found = figures(run, tmp_path)
    # Processors round differently, which in SGA-Net can choose another neighbour.
    near = {"rel": 1e-2 if run.name == "matching" else 1e-3}
    assert found == {name: pytest.approx(values, **near) for name, values in expected.items()}
    assert "resuming after step 2" in (tmp_path / "run/train.log").read_text()


def test_every_task_is_stored_in_the_newest_format():
    newest = f"v{max(run_folder.FORMAT_VERSION, model_folder.FORMAT_VERSION)}"
    assert {run.name.split("-")[0] for run in RUNS if run.parent.name == newest} == set(tasks())


@pytest.mark.parametrize("part", ["config.yaml", "checkpoint"])
def test_a_newer_run_is_refused_and_left_alone(part, tmp_path, monkeypatch):
    run = shutil.copytree(STORED / "v1/segment", tmp_path / "run")
    config, checkpoint = run / "config.yaml", run / "checkpoints/step-00000002"
    if part == "checkpoint":
        with monkeypatch.context() as later:
            later.setattr(checkpoints, "FORMAT_VERSION", 99)
            checkpoints._write_progress(checkpoint, checkpoints.Progress(2, 4), {})
    else:
        config.write_text(config.read_text().replace("format_version: 1", "format_version: 99"))
    (run / ".lock").touch()
    before = snapshot(run)
    with pytest.raises(UserError, match=r"format version 99.*Upgrade"):
        call("train_segment", "--config", STORED / "v1/segment/config.yaml", "--out", run)
    assert snapshot(run) == before
