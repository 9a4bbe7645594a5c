"""What a resume checks and mends, through the video script in this process."""

import json
import os
import shutil
import time
from errno import ENOSYS
from types import SimpleNamespace

import numpy as np
import pytest
from accelerate import Accelerator
from filelock import FileLock

from common.errors import UserError
from data.video.synthetic import MovingDigits
from tests.soak import jump_to
from tests.support.media import drifting, save_frames
from tests.support.running import call, metrics, outcome, series, snapshot
from training import checkpoints as saving
from training import manifest, preemption, run

pytestmark = pytest.mark.xdist_group("resume")

SHORT = ("--steps", 4, "--size", 16, "--save-every", 1)


def train(out, *flags):
    call("train_vae", *SHORT, "--out", out, *flags)


def checkpoints(out):
    return sorted(os.listdir(out / "checkpoints"))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    train(out := tmp_path_factory.mktemp("unbroken"))
    return out


@pytest.fixture(scope="module")
def stopped_original(tmp_path_factory):
    train(out := tmp_path_factory.mktemp("stopped"), "--stop-at", 3)
    return out


@pytest.fixture
def stopped(stopped_original, tmp_path):
    return shutil.copytree(stopped_original, tmp_path / "run")


def flip(path, at=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if at is None else at] ^= 1
    path.write_bytes(content)


def cut(path):
    os.truncate(path, path.stat().st_size - 1)


@pytest.mark.parametrize("damage", [flip, cut, os.remove])
@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.bin", "progress.json"])
def test_a_damaged_checkpoint_is_named_and_set_aside(damage, name, stopped, unbroken, capsys):
    damage(stopped / "checkpoints" / "step-00000003" / name)
    train(stopped)
    printed = capsys.readouterr()
    assert f"step-00000003 is damaged: {name} is" in printed.err
    assert "resuming after step 2" in printed.out
    assert outcome(stopped) == outcome(unbroken)
    assert checkpoints(stopped) == ["damaged-step-00000003", "step-00000003", "step-00000004"]


def test_a_step_number_that_was_altered_is_damage_too(stopped, capsys):
    path = stopped / "checkpoints/step-00000003/progress.json"
    flip(path, path.read_text().index('"step": 3') + 8)
    assert json.loads(path.read_text())["step"] == 2
    train(stopped)
    assert "progress.json is cut short or altered" in capsys.readouterr().err


def test_with_no_whole_checkpoint_the_run_starts_again(stopped, unbroken, capsys):
    for weights in stopped.glob("checkpoints/*/model.safetensors"):
        flip(weights)
    train(stopped)
    assert "the run starts again" in capsys.readouterr().err
    assert outcome(stopped) == outcome(unbroken)


def test_a_finished_run_with_a_damaged_end_keeps_its_final(unbroken, tmp_path):
    out = shutil.copytree(unbroken, tmp_path / "run")
    flip(out / "checkpoints/step-00000004/optimizer.bin")
    train(out)
    assert (out / "final-step-00000004").exists()
    assert outcome(out) == outcome(unbroken)


def test_a_checkpoint_without_checksums_is_refused_and_not_taken_for_damaged(stopped):
    (stopped / "checkpoints/step-00000003/progress.json").write_text('{"step": 3}')
    before = snapshot(stopped)
    with pytest.raises(UserError, match="has no checksums"):
        train(stopped)
    assert snapshot(stopped) == before


def test_a_refused_start_sets_nothing_aside(stopped):
    flip(stopped / "checkpoints/step-00000003/optimizer.bin")
    before = snapshot(stopped)
    with pytest.raises(UserError, match="has reached step 2"):
        train(stopped, "--steps", 1)
    assert snapshot(stopped) == before


@pytest.fixture
def on_clips(tmp_path):
    """Resumes a run that was stopped on three arrays, and that lies among them."""
    for seed, name in enumerate("abc"):
        np.save(
            tmp_path / name,
            np.random.default_rng(seed).integers(255, size=(6, 16, 16, 3), dtype="u1"),
        )

    def resume(*flags):
        train(tmp_path / ".runs" / "mine", "--data", tmp_path, *flags)

    resume("--stop-at", 1)
    return resume


@pytest.mark.parametrize(
    ("change", "told"),
    [
        (lambda d: shutil.copy(d / "a.npy", d / "d.npy"), r"1 file \(d.npy\) added; .* now 3"),
        (lambda d: os.remove(d / "a.npy"), r"1 file \(a.npy\) removed; it trained on 2 samples"),
        (lambda d: os.rename(d / "a.npy", d / "bb.npy"), r"\(bb.npy\) added; .*\(a.npy\) removed"),
        (lambda d: shutil.copy(d / "a.npy", d / "licence_plate.npy"), r"plate.npy\) added"),
        (lambda d: flip(d / "b.npy"), r"1 file \(b.npy\) altered\. Put it back"),
    ],
)
def test_changed_data_is_named_and_trained_on_only_when_accepted(change, told, on_clips, tmp_path):
    change(tmp_path)
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match=told):
        on_clips()
    assert snapshot(tmp_path) == before
    on_clips("--accept-changed-data", "--stop-at", 2)
    on_clips()  # which is now the run's data
    assert [line["step"] for line in metrics(tmp_path / ".runs/mine")] == [1, 2, 3, 4]


def test_data_that_has_moved_is_accepted_when_told(on_clips, tmp_path):
    (moved := tmp_path / ".moved").mkdir()
    for path in tmp_path.glob("*.npy"):
        path.rename(moved / path.name)
    with pytest.raises(UserError, match="--data was"):
        on_clips("--data", moved)
    on_clips("--data", moved, "--accept-changed-data")
    assert (tmp_path / ".runs/mine/final").exists()


def test_a_checkpoint_that_does_not_fit_the_new_data_leaves_the_old_on_record(
    on_clips, tmp_path, monkeypatch
):
    def fail(*_, **__):
        raise RuntimeError("Error(s) in loading state_dict:\n\tsize mismatch for head.weight")

    flip(tmp_path / "b.npy")
    before = snapshot(tmp_path)
    monkeypatch.setattr(Accelerator, "load_state", fail)
    with pytest.raises(UserError, match=r"does not fit the model.*size mismatch for head"):
        on_clips("--accept-changed-data")
    assert snapshot(tmp_path) == before


def test_accepting_is_not_taken_over_from_the_config(on_clips, tmp_path):
    out = tmp_path / ".runs/mine"
    on_clips("--accept-changed-data", "--stop-at", 2)
    flip(tmp_path / "b.npy")
    with pytest.raises(UserError, match="altered"):
        call("train_vae", "--config", out / "config.yaml", "--out", out)


def test_a_fresh_copy_of_the_data_with_notes_beside_it_is_the_same_data(on_clips, tmp_path):
    for path in tmp_path.glob("*.npy"):
        path.write_bytes(path.read_bytes())
    for name in ("README.txt", "notes.md", ".DS_Store", "slurm-7.out"):
        (tmp_path / name).write_text("about")
    on_clips()
    assert (tmp_path / ".runs/mine/final").exists()


def test_only_the_data_counts_in_a_folder_with_runs_loops_and_held_out_files(tmp_path):
    def take(resuming, val):
        cfg = SimpleNamespace(
            data=str(tmp_path), val_data=str(tmp_path / val), init_from=None, accept_changed_data=0
        )
        return manifest.build_manifest(cfg, tmp_path / "run", "samples", resuming)

    for name in ("train", "val", "test"):
        save_frames(tmp_path / name, drifting(1))
    (tmp_path / "train" / "loop").symlink_to(tmp_path)
    take(False, "val").write(tmp_path / "run")
    save_frames(tmp_path / "run" / "samples", drifting(1))
    save_frames(tmp_path / "test" / "more", drifting(1))
    assert len(take(True, "test").files) == 3
    with pytest.raises(UserError, match=r"test/more/.* added"):
        take(True, "val")


def test_of_much_data_only_a_part_is_read_and_every_size_is_known(tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "_BUDGET", 4 * manifest._BLOCK)
    for number in range(10):
        (tmp_path / f"{number}.bin").write_bytes(bytes(3 * manifest._BLOCK))
    cfg = SimpleNamespace(data=str(tmp_path), val_data=None, init_from=None, accept_changed_data=0)
    taken = manifest.build_manifest(cfg, tmp_path / ".run", "samples", False)
    assert sum(file.blocks for file in taken.files.values()) == 4
    taken.write(tmp_path / ".run")
    cut(tmp_path / "1.bin")
    with pytest.raises(UserError, match=r"1 file \(1.bin\) altered"):
        manifest.build_manifest(cfg, tmp_path / ".run", "samples", True)


def test_a_file_system_without_locks_gets_a_warning(stopped, monkeypatch, capsys):
    def unsupported(self):
        raise OSError(ENOSYS, "Function not implemented")

    monkeypatch.setattr(FileLock, "acquire", unsupported)
    train(stopped)
    assert "cannot be locked (Function not implemented)" in capsys.readouterr().err


@pytest.fixture
def minute_a_step(monkeypatch):
    """A clock that moves only when a batch is read."""
    clock = SimpleNamespace(now=0.0, time=time.time)
    clock.monotonic = lambda: clock.now
    original = run.load_steps

    def load_steps(*args):
        for step in original(*args):
            clock.now += 60
            yield step

    monkeypatch.setattr(run, "load_steps", load_steps)
    for module in (saving, preemption):
        monkeypatch.setattr(module, "time", clock)
    return clock


def test_checkpoints_are_also_written_by_the_clock(minute_a_step, tmp_path):
    train(tmp_path, "--steps", 8, "--save-every", 0, "--save-minutes", 2.5, "--keep", 9)
    assert checkpoints(tmp_path) == ["step-00000003", "step-00000006", "step-00000008"]


def test_max_minutes_ends_in_time_and_the_same_command_goes_on(minute_a_step, tmp_path):
    flags = ("--steps", 9, "--save-every", 0, "--max-minutes", 7)
    train(tmp_path, *flags)
    assert 4 * 60 < minute_a_step.now < 7 * 60
    assert checkpoints(tmp_path) == [f"step-{minute_a_step.now / 60:08.0f}"]
    train(tmp_path, *flags)
    assert (tmp_path / "final").exists()
    assert [line["step"] for line in metrics(tmp_path)] == list(range(1, 10))


def test_too_little_time_for_one_evaluation_is_an_error_and_loses_nothing(unbroken, stopped):
    train(stopped, "--max-minutes", 0.01)
    with pytest.raises(UserError, match="evaluation of step 4 was cut short again"):
        train(stopped, "--max-minutes", 0.01)
    train(stopped)
    assert outcome(stopped) == outcome(unbroken)


def test_a_resume_at_step_a_million_reads_only_the_steps_that_are_left(stopped, monkeypatch):
    jump_to(stopped, 10**6)
    read, original = [], MovingDigits.sample
    monkeypatch.setattr(MovingDigits, "sample", lambda *a: read.append(a) or original(*a))
    train(stopped, "--steps", 2 * 10**6, "--stop-at", 10**6 + 2)
    assert len(read) == 2 * 4 + 8  # and four held-out samples twice, for their checksum
    assert series(stopped, "step")[-2:] == [10**6 + 1, 10**6 + 2]
