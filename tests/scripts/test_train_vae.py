import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from common.errors import UserError
from common.sampling import Batch
from evaluation import MAX_PSNR, psnr, ssim
from evaluation.vae import RolloutScorer
from models import VRNN, VRNNConfig
from models.vae.convert import import_vrnn
from tests.support.forks import fork
from tests.support.media import drifting, save_frames, save_video
from tests.support.parity_cases import Case
from tests.support.running import call, metrics, options, series, weights
from train_vae import kl_weight, learning_rate


def at(number, total=10_000):
    return SimpleNamespace(number=number, total=total, per_epoch=100)


def test_the_paper_rate_ramps_over_five_epochs_to_the_scaled_rate():
    cfg = options("train_vae", "--preset", "paper", "--batch-size", 64)
    rates = [learning_rate(at(step), cfg) for step in (1, 250, 500, 10_000)]
    assert rates == pytest.approx([1.006e-4, 2.5e-4, 4e-4, 4e-4])


def test_beta_ramps_over_steps_or_epochs():
    paper = options("train_vae", "--preset", "paper", "--beta", 2, "--beta-warmup", 20)
    assert [kl_weight(at(step), paper) for step in (1, 1000, 3000)] == [0.001, 1, 2]
    assert kl_weight(at(50), options("train_vae", "--beta-warmup", 200)) == 0.25
    assert kl_weight(at(1), options("train_vae", "--preset", "paper")) == 1


def test_the_rate_falls_over_the_closing_share():
    cfg = options("train_vae", "--lr", 1, "--lr-decay", 0.5)
    assert [learning_rate(at(s, 100), cfg) for s in (1, 51, 76, 100)] == pytest.approx(
        [1, 1, 0.5, 0.02]
    )


def test_it_learns_digits(tmp_path):
    call("train_vae", "--steps", 60, "--lr", 0.01, "--size", 16, "--out", tmp_path)
    last = metrics(tmp_path)[-1]
    assert last["val/nats_per_frame"] < 0.5 * series(tmp_path, "train/loss")[0] / 2  # 2 frames
    assert last["val/mse"] < 0.75 * last["baseline/mse"]


def test_it_learns_to_beat_a_copy_on_moving_video(tmp_path):
    for seed in range(4):
        save_frames(tmp_path / "clips" / str(seed), drifting(24, (16, 16), seed))
    out = tmp_path / "run"
    call("train_vae", "--data", tmp_path / "clips", "--steps", 40, "--size", 16, "--out", out)
    last = metrics(out)[-1]
    assert last["val/psnr"] > last["baseline/psnr"] + 1


SMALL = ("--preset", "small", "--steps", 2, "--batch-size", 2, "--val-samples", 1, "--samples", 2)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", (4, 4, 2, False)),
        ("--size 32 96 --digits 3 --width 4", (2, 4, 3, False)),
        ("--size 48 --context 1", (1, 4, 0, False)),
        ("--predict-change", (4, 0, 0, True)),
        ("--warp 0", (4, 0, 0, False)),
    ],
)
def test_the_small_presets_output_follows_the_other_flags(flags, expected, tmp_path):
    call("train_vae", *SMALL, *flags.split(), "--out", tmp_path)
    config = VRNN.from_pretrained(tmp_path).config
    assert (config.patch, config.warp, config.sprites, config.predict_change) == expected


def test_videos_are_warped_by_patches_and_scored_at_another_horizon(tmp_path):
    video, run = save_frames(tmp_path / "clip", drifting(80)), tmp_path / "run"
    call("train_vae", *SMALL, "--data", video, "--val-horizon", 6, "--out", run)
    assert VRNN.from_pretrained(run).config.sprites == 0
    assert {"val/ssim_at_1", "val/ssim_at_3", "val/ssim_at_6"} <= metrics(run)[-1].keys()
    call("train_vae", "--eval-only", "--out", run, "--horizon", 8, "--val-samples", 1)
    assert "val/ssim_at_8" in json.loads((run / "eval" / "001.json").read_text())["scores"]


@pytest.mark.slow
@pytest.mark.parametrize("sprites", [0, 2])
def test_a_warp_gives_one_result_for_any_processes_and_resumes_exactly(sprites, tmp_path):
    flags = (*SMALL, "--steps", 4, "--sprites", sprites, "--size", 32, "--log-every", 1)
    fork("train_vae", *flags, "--out", tmp_path / "one")
    fork("train_vae", *flags, "--out", tmp_path / "two", processes=2)
    for stop in (("--stop-at", 2), ()):
        fork("train_vae", *flags, *stop, "--out", tmp_path / "resumed")
    one, two = (series(tmp_path / name, "train/loss") for name in ("one", "two"))
    assert two == pytest.approx(one, rel=1e-3)
    assert weights(tmp_path / "resumed") == weights(tmp_path / "one")


def test_without_a_kl_weight_the_kl_is_still_logged(tmp_path):
    call(
        "train_vae",
        "--beta",
        0,
        "--epochs",
        0.008,
        "--levels",
        1,
        "--loss",
        "l2",
        "--out",
        tmp_path,
    )
    assert series(tmp_path, "train/loss") == series(tmp_path, "train/reconstruction")
    assert [kl > 0 for kl in series(tmp_path, "train/kl")] == [True, True]


def test_training_starts_from_an_original_checkpoint(tmp_path):
    checkpoint, out = Case("vrnn-single").checkpoint(tmp_path), tmp_path / "run"
    flags = ("--init-from", checkpoint, "--steps", 1, "--batch-size", 1, "--val-samples", 1)
    with pytest.raises(UserError, match=r"--width is 8, but the model in .* was built with 16"):
        call("train_vae", *flags, "--width", 8, "--out", out)
    call("train_vae", *flags, "--lr", 1e-6, "--out", out)
    original, trained = import_vrnn(checkpoint), VRNN.from_pretrained(out)
    assert trained.config == original.config
    torch.testing.assert_close(trained.state_dict(), original.state_dict(), atol=2e-6, rtol=0)

    call("train_vae", *flags, "--out", out, "--eval-only")
    assert json.loads((out / "eval" / "001.json").read_text())["model"] == str(out / "final")


def test_the_best_roll_out_is_chosen_whole_and_for_each_metric():
    model = VRNN(VRNNConfig(channels=1, size=(16, 16), width=4))
    clips = torch.from_numpy(drifting(4, (16, 16))).permute(0, 3, 1, 2)[None, :, :1] // 2
    truth = clips[:, 2:] / 255
    grain = 0.1 * (torch.arange(16) % 2 - 0.5)
    first_frame_exact = (
        truth
        + torch.tensor([1e-3, 0.4]).view(2, 1, 1, 1)
        + grain * torch.tensor([0, 4]).view(2, 1, 1, 1)
    )
    futures = torch.stack([truth + grain * 3, first_frame_exact, truth + 0.03], dim=1)
    model.sample = lambda *_, **__: futures

    scorer = RolloutScorer(model, "l1", samples=3)
    with torch.no_grad():
        rows = scorer.score(Batch(clips, None, [0]))
    assert rows["psnr"] == psnr(futures[:, 1], truth).mean()
    assert rows["ssim"] == ssim(futures[:, 2], truth).mean()
    assert rows["psnr_mean"].item() == pytest.approx(psnr(futures, truth).mean().item())
    assert rows["mse"].item() == pytest.approx(0.15**2)
    torch.testing.assert_close(
        rows["baseline_mse"][0], (clips[:, 1:2] / 255 - truth).square().mean()
    )
    assert rows["nats_per_frame"] == (rows["reconstruction"] + rows["kl"]) / 2


def test_identical_frames_score_finitely():
    frame = torch.rand(16, 16)
    assert (psnr(frame, frame).item(), ssim(frame, frame).item()) == (MAX_PSNR, pytest.approx(1))


def test_export_writes_the_original_samplers_layout(tmp_path):
    video = save_frames(tmp_path / "clip", drifting(80))
    run, export = tmp_path / "run", tmp_path / "export"
    call("train_vae", "--data", video, "--steps", 1, "--out", run)
    flags = ("--eval-only", "--out", run, "--val-data", video, "--export", export)
    flags += ("--horizon", 24, "--samples", 3)
    call("train_vae", *flags)

    assert sorted(p.name for p in export.iterdir()) == ["0000", "0001", "0002"]
    counts = {p.name: len(list(p.glob("*.png"))) for p in (export / "0001").iterdir()}
    assert counts == {"ctx": 2, "gt": 24, "0000": 24, "0001": 24, "0002": 24}
    first_truth = np.asarray(Image.open(export / "0001" / "gt" / "0000.png"), float)
    np.testing.assert_array_equal(first_truth, drifting(80)[28])
    with pytest.raises(UserError, match=r"--export .* already exists"):
        call("train_vae", *flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--size 40", "multiples of 16"), ("--width 2", "too few"), ("--export x", "--eval-only")],
)
def test_impossible_options_are_refused(flags, message, tmp_path):
    with pytest.raises(UserError, match=message):
        call("train_vae", *flags.split(), "--out", tmp_path)


@pytest.mark.slow
def test_two_processes_decode_once_and_export_every_clip(tmp_path):
    for name in "abc":
        save_video(tmp_path / "clips" / f"{name}.mp4", drifting(40))
    run, export = tmp_path / "run", tmp_path / "export"
    fork("train_vae", "--data", tmp_path / "clips", "--steps", 2, "--out", run, processes=2)
    fork("train_vae", "--eval-only", "--out", run, "--export", export, processes=2)
    assert len(list(export.iterdir())) == 10
    assert len(list((tmp_path / "clips").iterdir())) == 3


@pytest.mark.slow
def test_the_small_preset_beats_every_baseline_on_real_digits(real_data, tmp_path):
    flags = ("--preset", "small", "--data", real_data / "mnist", "--steps", 200)
    fork("train_vae", *flags, "--beta-warmup", 100, "--out", tmp_path)
    last = metrics(tmp_path)[-1]
    assert last["val/nats_per_frame"] < 0.6 * 783  # the mean training image's bound
    assert last["val/mse_of_mean"] < last["baseline/strongest_mse"]
    assert last["val/ssim"] > last["baseline/strongest_ssim"]
    assert last["val/kl"] > 3
