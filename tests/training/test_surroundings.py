"""What happens around a run costs no result: moved data, a damaged `best/`, deleted folders."""

import json
import os
import shutil
import time

import numpy as np
import pytest
import torch

from common.errors import UserError
from tests.support import media, rasters
from tests.support.running import call, metrics, snapshot
from training import Run, as_seeded, validation

RUN = ("--steps", 4, "--eval-every", 1)


def unbeatable(run):
    """Give `best/` a score that no later step reaches, and return its files."""
    record = json.loads((run / "best/score.json").read_text())
    value = -1e9 if "nats" in record["score"] else 1e9
    (run / "best/score.json").write_text(json.dumps(record | {"value": value}))
    return {path.name: content for path, content in snapshot(run / "best").items()}


def clips(folder):
    for seed in range(3):
        media.save_frames(folder / str(seed), media.drifting(8, (64, 64), seed))
    return folder


@pytest.mark.parametrize(
    ("script", "write"),
    [("train_segment", rasters.folders), ("train_superres", clips), ("train_vae", clips)],
)
@pytest.mark.parametrize("flag", ["--data", "--val-data"])
def test_best_stays_when_the_data_moves(script, write, flag, tmp_path):
    flags = (*RUN, "--out", run := tmp_path / "run")
    flags += ("--data", write(tmp_path / "train")) * (flag == "--val-data")
    call(script, *flags, flag, write(tmp_path / "a"), "--stop-at", 1)
    before = unbeatable(run)
    moved = (tmp_path / "a").rename(tmp_path / "another job")
    call(script, *flags, flag, moved, "--accept-changed-data", "--stop-at", 2)
    assert {path.name: content for path, content in snapshot(run / "best").items()} == before


def test_best_is_kept_aside_when_other_samples_are_held_out(tmp_path):
    flags = (*RUN, "--data", rasters.folders(tmp_path / "a"), "--out", run := tmp_path / "run")
    call("train_segment", *flags, "--val-data", rasters.folders(tmp_path / "c", 2), "--stop-at", 1)
    before = unbeatable(run)
    call("train_segment", *flags, "--val-data", rasters.folders(tmp_path / "b", 1))
    assert {x.name: y for x, y in snapshot(run / "best-step-00000001").items()} == before
    assert json.loads((run / "best/score.json").read_text())["value"] <= 1
    assert "is kept as best-step-00000001" in (run / "train.log").read_text()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *(("score.json", x) for x in (None, b"", b"[]", b'{"step": 1, "value": "high"}')),
        ("score.json", b'{"step": 1, "value": NaN}'),
        ("config.json", b"{}"),
        ("model.safetensors", b"cut"),
        ("model.safetensors", None),
    ],
)
def test_a_damaged_best_is_set_aside(name, content, tmp_path):
    call("train_segment", *RUN, "--out", tmp_path, "--stop-at", 1)
    path = tmp_path / "best" / name
    path.unlink() if content is None else path.write_bytes(content)
    before = sorted(snapshot(tmp_path / "best").values())
    call("train_segment", *RUN, "--out", tmp_path, "--stop-at", 2)
    assert sorted(snapshot(tmp_path / "damaged-best").values()) == before
    assert json.loads((tmp_path / "best/score.json").read_text())["step"] == 2
    assert "set aside as damaged-best" in (tmp_path / "train.log").read_text()


def test_a_run_goes_on_when_its_tensorboard_and_samples_are_deleted(tmp_path, monkeypatch):
    record = Run.record

    def tidy(run, figures):
        if len(metrics(tmp_path)) == 1:
            time.sleep(0.1)  # for TensorBoard's thread
            shutil.rmtree(tmp_path / "tensorboard")
            shutil.rmtree(tmp_path / "samples")
        record(run, figures)

    monkeypatch.setattr(Run, "record", tidy)
    call("train_segment", *RUN, "--steps", 8, "--log-every", 1, "--out", tmp_path)
    assert (tmp_path / "train.log").read_text().count("tensorboard/ was deleted") == 1
    assert max(path.stat().st_size for path in (tmp_path / "tensorboard").iterdir()) > 1000


def test_the_scores_of_a_read_only_run_go_under_runs(tmp_path, monkeypatch, capsys):
    call("train_segment", "--steps", 1, "--out", run := tmp_path / "theirs")
    before, access = snapshot(run), os.access
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "access", lambda path, mode: path != run and access(path, mode))
    call("train_segment", "--eval-only", "--init-from", run)
    assert snapshot(run) == before and "theirs is read-only" in capsys.readouterr().err
    assert (
        "val/miou" in json.loads((tmp_path / "runs/eval-of-theirs/001.json").read_text())["scores"]
    )

    shutil.rmtree("runs")
    (tmp_path / "runs").touch()  # so that nothing can be written at all
    with pytest.raises(UserError, match="cannot write"):
        call("train_segment", "--eval-only", "--init-from", run)
    assert "val/miou" in capsys.readouterr().out


def test_scores_are_the_same_when_the_columns_of_many_crops_are_pooled(tmp_path, monkeypatch):
    call("train_segment", "--steps", 1, "--out", unet := tmp_path / "unet")
    call("train_gan", "--steps", 1, "--out", gan := tmp_path / "gan")
    gather, rows = validation._Rows.gather, []

    def noting(self):
        indices, table = gather(self)
        rows.append(max(len(x) for name, x in table.items() if name[0] == "_") / len(indices))
        return indices, table

    monkeypatch.setattr(validation._Rows, "gather", noting)
    for limit in (2**40, 0):
        monkeypatch.setattr(validation, "_MAX_UNMERGED_BYTES", limit)
        flags = ("--eval-only", "--val-stride", 32, "--val-samples", 80, "--out")
        call("train_segment", *flags, unet)
        call("train_gan", *flags, gan, "--scorer", unet)
    assert rows[:2] == [1, 1] and max(rows[2:]) < 0.5
    for run in (unet, gan):
        plain, pooled = (json.loads((run / f"eval/00{n}.json").read_text()) for n in (1, 2))
        assert pooled["scores"] == pytest.approx(plain["scores"], rel=1e-9)
        assert pooled["samples"] == plain["samples"]


def test_a_model_with_a_format_of_its_own_is_not_taken_for_a_damaged_one(tmp_path):
    class Own:
        task = "mine"

        def save_pretrained(self, path):
            path.mkdir(exist_ok=True)
            (path / "config.json").write_text("not even JSON")

    for step in (1, 2):
        validation.Best("val/loss").offer(tmp_path, Own(), step, float(step), "a")
    assert os.listdir(tmp_path) == ["best"]
    assert json.loads((tmp_path / "best/score.json").read_text())["step"] == 1


def test_held_out_samples_that_are_random_have_no_checksum():
    class Random:
        def __len__(self):
            return 9

        def __getitem__(self, index):
            return np.random.default_rng().random(3)

    assert validation.checksum_of(as_seeded(Random())) == ""
    assert validation.checksum_of(as_seeded(torch.eye(9))).startswith("9 ")
