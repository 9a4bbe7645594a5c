"""train_superres.py with the recurrent model, other scales, pairs, degradation and the protocol."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from common.errors import UserError
from inference.superres import upscale_video
from models import RecurrentVSR, VSRNet, VSRNetConfig
from tests.support.forks import fork
from tests.support.media import drifting, save_frames, save_video
from tests.support.running import call, metrics, series, weights
from training import Muon, set_lr

RECURRENT = ("--arch", "recurrent")


def train(out, *flags):
    call("train_superres", "--out", out, "--log-with", "none", *flags)
    return out


def scored(model, *flags):
    call("train_superres", "--eval-only", "--init-from", model, "--out", model / "scored", *flags)
    return json.loads(max(model.glob("scored/eval/*.json")).read_text())


def test_the_recurrent_model_learns_to_beat_bicubic(tmp_path):
    last = metrics(train(tmp_path, *RECURRENT, "--steps", 120, "--width", 8, "--log-every", 0))[-1]
    assert last["val/psnr"] > last["baseline/psnr"] + 0.3


@pytest.mark.parametrize("scale", [2, 3])
@pytest.mark.parametrize("arch", ["vsrnet", "recurrent"])
def test_the_scale_is_stored_with_the_model(arch, scale, tmp_path):
    data = "--data", save_frames(tmp_path / "clip", drifting(8, (70, 71)))
    run = train(tmp_path / "run", "--arch", arch, "--scale", scale, "--steps", 1, *data)
    frames = [*upscale_video(run, drifting(2, (9, 11)))]
    assert np.shape(frames) == (2, 9 * scale, 11 * scale, 3)
    again = scored(run / "final")
    assert again["scores"]["val/psnr"] == pytest.approx(metrics(run)[-1]["val/psnr"])
    tuned = train(tmp_path / "tuned", "--init-from", run, "--steps", 1, *data)
    assert (RecurrentVSR if arch == "recurrent" else VSRNet).from_pretrained(
        tuned
    ).config.scale == scale
    with pytest.raises(UserError, match="--scale is 4, but the model"):
        train(tmp_path / "other", "--init-from", run, "--scale", 4)


def test_the_protocol_is_that_of_an_independent_computation(tmp_path):
    run = train(tmp_path / "run", *RECURRENT, "--steps", 30, "--val-samples", 1, "--log-every", 0)
    clips = {"a": drifting(20, (32, 40), 1), "b": drifting(2, (24, 24), 2)}
    rows = []
    for name, frames in clips.items():
        save_frames(tmp_path / "big" / name, frames)
        low = frames[:, 1::4, 1::4]
        save_frames(tmp_path / "little" / name, low)
        error = (np.stack([*upscale_video(run, low)]) - frames.astype(float)) @ [
            65.481,
            128.553,
            24.966,
        ]
        rows.append(np.mean(-10 * np.log10(np.mean((error / 255**2) ** 2, axis=(1, 2)))))
    for flag in ("--lr-data", "--val-lr-data"):
        flags = "--val-data", tmp_path / "big", flag, tmp_path / "little", "--protocol", "paper"
        result = scored(run, *flags)
        assert [row["psnr"] for row in result["samples"]] == pytest.approx(rows, abs=1e-3)
        assert result["scores"]["val/psnr"] == pytest.approx(np.mean(rows), abs=1e-3)


def test_bicubic_on_set5_is_the_published_figure(real_data, tmp_path):
    VSRNet(VSRNetConfig(widths=(1, 1))).save_pretrained(tmp_path)
    scores = scored(tmp_path, "--data", real_data / "set5", "--protocol", "paper")["scores"]
    assert scores["val/count"] == 5
    assert scores["baseline/psnr"] == pytest.approx(28.42, abs=0.02)
    assert scores["baseline/ssim"] == pytest.approx(0.8104, abs=1e-3)


@pytest.mark.parametrize("protocol", ["windows", "paper"])
def test_a_degraded_run_is_scored_on_compressed_frames_beside_lanczos(protocol, tmp_path):
    flags = *RECURRENT, "--steps", 1, "--val-samples", 2, "--protocol", protocol
    clean, lossy = (
        metrics(train(tmp_path / x, *flags, x))[-1] for x in ("--no-degrade", "--degrade")
    )
    assert lossy["baseline/psnr"] < clean["baseline/psnr"] - 0.5
    assert lossy["baseline/psnr_lanczos"] == pytest.approx(lossy["baseline/psnr"], abs=0.5)
    assert len([*(tmp_path / "--degrade/samples/small").iterdir()]) > 1


@pytest.mark.parametrize("arch", ["vsrnet", "recurrent"])
def test_paired_frames_are_what_the_model_sees_and_a_resume_notices_their_change(arch, tmp_path):
    for name in "ab":
        save_frames(tmp_path / "big" / name, np.full((4, 64, 64, 3), 100, np.uint8))
        save_frames(tmp_path / "little" / name, np.full((4, 16, 16, 3), 151, np.uint8))
    flags = "--data", tmp_path / "big", "--lr-data", tmp_path / "little", "--loss", "mse"
    run = train(tmp_path / "run", *flags, "--arch", arch, "--stop-at", 1)
    assert series(run, "train/loss") == pytest.approx([0.2**2], rel=1e-3)
    Image.new("RGB", (16, 16)).save(tmp_path / "little/a/0.png")
    with pytest.raises(UserError, match=r"--lr-data/a/0.png\) altered"):
        train(run, *flags, "--arch", arch)


@pytest.fixture
def recipe(tmp_path):
    for seed in range(3):
        save_video(tmp_path / "videos" / f"{seed}.mp4", drifting(14, (96, 128), seed))
    return *RECURRENT, "--degrade", "--data", tmp_path / "videos", "--steps", 7, "--val-samples", 3


def test_a_degraded_recurrent_run_resumes_bit_for_bit_with_or_without_the_cache(recipe, tmp_path):
    whole = train(tmp_path / "whole", *recipe, "--cache-gb", 0)
    train(tmp_path / "resumed", *recipe, "--stop-at", 3)
    assert weights(train(tmp_path / "resumed", *recipe, "--workers", 2)) == weights(whole)
    accumulated = train(tmp_path / "accumulated", *recipe, "--grad-accum", 2)
    assert series(accumulated, "train/loss") == pytest.approx(series(whole, "train/loss"), rel=1e-3)


@pytest.mark.slow
def test_two_processes_train_and_score_clips_as_one_does(recipe, tmp_path):
    flags = *recipe, "--protocol", "paper", "--val-data", tmp_path / "videos"
    one, two = train(tmp_path / "one", *flags), tmp_path / "two"
    fork("train_superres", *flags, "--out", two, processes=2)
    for key in ("train/loss", "val/psnr", "val/count"):
        assert series(two, key) == pytest.approx(series(one, key), rel=1e-3)


def test_muon_orthogonalises_matrices_and_is_adam_elsewhere():
    torch.manual_seed(0)
    kernel, bias, twin = (torch.zeros(x, requires_grad=True) for x in [(4, 3, 3, 3), 5, 5])
    muon = Muon([{"params": [kernel], "matrices": True, "lr": 1.0}, {"params": [bias], "lr": 0.1}])
    adam = torch.optim.Adam([twin], 0.1, betas=(0.9, 0.99))
    kernel.grad = torch.randn_like(kernel) * torch.tensor([1, 3, 10, 30.0])[:, None, None, None]
    for _ in range(3):
        bias.grad = twin.grad = torch.randn(5)
        muon.step()
        adam.step()
    torch.testing.assert_close(bias, twin)
    assert (torch.linalg.svdvals(kernel.flatten(1) / 3) - 1).abs().max() < 0.35
    assert (kernel * kernel.grad).sum() < 0


def test_muon_takes_hidden_layers_at_a_scaled_rate_and_treats_tall_ones_alike():
    model = torch.nn.ParameterList(torch.zeros(x) for x in [(16, 40), (40, 16), (3, 40), (40,)])
    wide, tall, output, bias = model
    wide.grad, output.grad, bias.grad = torch.randn(16, 40), torch.ones(3, 40), torch.ones(40)
    tall.grad = wide.grad.T.contiguous()
    muon = Muon.for_hidden_layers(model, 0)
    set_lr(muon, 0.1, 10)
    muon.step()
    torch.testing.assert_close(tall, wide.T, atol=1e-4, rtol=0)
    assert (torch.linalg.svdvals(tall) - 1).abs().max() < 0.35
    assert [*output.unique().tolist(), *bias.unique().tolist()] == pytest.approx([-0.1, -0.1])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--arch recurrent --flow dis", "lucas-kanade or none"),
        ("--arch recurrent --widths 8 8", "--widths is no option of --arch recurrent"),
        ("--blocks 5", "--blocks is no option of --arch vsrnet"),
        ("--scale 3 --crop 32", "multiples of 3"),
        ("--degrade --crf 30 20", "lowest and then the highest"),
        ("--degrade --crf 60", "goes up to 51"),
        ("--val-crf 60", "goes up to 51"),
        ("--zoom 0.5", "--zoom takes"),
        ("--lr-data x", "needs the HR videos"),
        ("--data x --lr-data y --degrade", "does not go with --resize or --degrade"),
        ("--val-scenes a", "names clips of --data"),
        ("--arch recurrent --rgb-weight 2", "at most 1"),
    ],
)
def test_impossible_options_are_refused(flags, message, tmp_path):
    with pytest.raises(UserError, match=message):
        train(tmp_path, *flags.split())
