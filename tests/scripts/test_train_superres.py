import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from common.errors import UserError
from common.sampling import Batch
from data.video.sources import Window
from evaluation.superres import SuperResScorer
from models import VSRNet, VSRNetConfig
from tests.support.forks import fork
from tests.support.media import drifting, save_frames, save_video
from tests.support.parity_cases import Case
from tests.support.running import call, metrics, options, series, weights
from train_superres import flow_learning_rate, learning_rate


def train(out, *flags):
    call("train_superres", "--out", out, *flags)


def at(number, total=1000):
    return SimpleNamespace(number=number, total=total, per_epoch=100)


def test_the_rate_is_triangular():
    paper = options("train_superres", "--preset", "paper")
    rates = [learning_rate(at(i + 1), paper) for i in (0, 50, 200, 300, 400)]
    assert rates == pytest.approx([1e-4, 3.25e-4, 1e-3, 5.5e-4, 1e-4])
    small = options("train_superres")
    assert [learning_rate(at(i), small) for i in (1, 501)] == pytest.approx(
        [small.min_lr, small.lr]
    )


def test_the_flows_rate_rises_falls_and_ends():
    cfg = options(
        "train_superres", "--flow", "self-supervised", "--flow-steps", 400, "--flow-lr", 1
    )
    assert [flow_learning_rate(at(i), cfg) for i in (25, 100, 301, 401)] == [0.5, 1, 0.5, 0]


def test_it_learns_to_beat_bicubic(tmp_path):
    train(
        tmp_path, "--steps", 150, "--lr", 0.01, "--widths", 8, 8, "--flow", "none", "--log-every", 0
    )
    last = metrics(tmp_path)[-1]
    assert last["val/psnr"] > last["baseline/psnr"] + 0.3
    assert last["val/ssim"] > last["baseline/ssim"]


@pytest.mark.parametrize("flow", ["none", "dis", "self-supervised"])
def test_the_model_sees_nothing_of_the_sharp_frames_but_their_block_means(
    flow, tmp_path, monkeypatch
):
    plain = drifting(3, (48, 48)) // 2 + 50
    checks = 30 * (-1) ** np.indices((3, 48, 48, 1)).sum(axis=0)  # each block sums to 0
    outputs, forward = [], VSRNet.forward

    def watched(self, *inputs):
        self.to_luma.weight.data.fill_(0.1)  # or the output would be bicubic whatever went in
        outputs.append(forward(self, *inputs))
        return outputs[-1]

    monkeypatch.setattr(VSRNet, "forward", watched)
    seen = []
    for name, frames in [("plain", plain), ("checked", (plain + checks).astype(np.uint8))]:
        clip = save_frames(tmp_path / name, frames)
        outputs.clear()
        flags = ("--data", clip, "--val-data", clip, "--crop", 48, "--flow", flow)
        train(
            tmp_path / f"{name}-run",
            *flags,
            "--steps",
            1,
            "--lr",
            0,
            "--min-lr",
            0,
            "--flow-lr",
            1e-12,
        )
        seen.append([out.luma.detach() for out in outputs])
    torch.testing.assert_close(seen[0], seen[1], atol=2e-3 if flow == "dis" else 1e-5, rtol=0)
    # The target, though, is the sharp frame.
    errors = [series(tmp_path / f"{name}-run", "train/mse")[0] for name in ("plain", "checked")]
    assert errors[1] - errors[0] == pytest.approx((30 / 255) ** 2, rel=0.05)


def test_a_self_supervised_flow_learns_until_it_is_frozen(tmp_path):
    flags = ("--flow", "self-supervised", "--flow-steps", 2, "--steps", 3)
    train(tmp_path, *flags, "--save-every", 1, "--keep", 3)
    stored = [load_file(path) for path in sorted(tmp_path.glob("checkpoints/*/model.safetensors"))]
    first, second, third = (s["flow.network.decoder.3.predict.weight"] for s in stored)
    assert not torch.equal(first, second)
    assert torch.equal(second, third)
    assert len(series(tmp_path, "train/flow_loss")) == 2
    assert {"val/warp_error", "baseline/warp_error", "val/flow_epe"} <= metrics(tmp_path)[-1].keys()


@pytest.mark.slow
def test_an_imported_flow_is_checked_frozen_and_stored_with_the_model(tmp_path):
    case, out = Case("flownetsd"), tmp_path / "run"
    flags = (
        "--flow",
        case.checkpoint(tmp_path),
        "--steps",
        1,
        "--batch-size",
        2,
        "--val-samples",
        1,
    )
    with pytest.raises(UserError, match="--flow-divisor"):  # these weights are random
        train(out, *flags)
    fork("train_superres", *flags, "--flow-divisor", 16, "--out", out, processes=2)
    flags[1].unlink()
    model = VSRNet.from_pretrained(out)
    assert (model.config.flow, model.flow.divisor) == ("flownet", 16)
    assert torch.equal(model.flow.network.stem[0].weight, case.state_dict()["conv0.0.weight"])
    call("train_superres", "--eval-only", "--out", out, "--val-samples", 1)
    scores = json.loads((out / "eval" / "001.json").read_text())["scores"]
    assert scores["val/psnr"] == pytest.approx(metrics(out)[-1]["val/psnr"])


def test_the_shrinking_is_recorded_and_can_differ_in_scoring(tmp_path):
    train(tmp_path, "--steps", 1, "--shrink", "bicubic", "--rounded", "--head", "sigmoid")
    config = VSRNet.from_pretrained(tmp_path).config
    assert (config.shrink, config.rounded, config.head) == ("bicubic", True, "sigmoid")
    for flags in [(), ("--shrink", "block")]:
        call("train_superres", "--eval-only", "--out", tmp_path, "--val-samples", 5, *flags)
    same, other = (
        json.loads(p.read_text())["scores"] for p in sorted(tmp_path.glob("eval/*.json"))
    )
    assert same["baseline/psnr"] == metrics(tmp_path)[-1]["baseline/psnr"] != other["baseline/psnr"]


def test_scores_drop_all_four_borders_and_weigh_videos_alike():
    scorer = SuperResScorer(VSRNet(VSRNetConfig(widths=(2, 2))).eval())
    flat = torch.full((3, 3, 50, 63), 100, dtype=torch.uint8)
    framed = torch.randint(256, flat.shape, dtype=torch.uint8)
    framed[..., 4:44, 4:56] = 100
    rows = scorer.score(Batch([Window(flat, 0, 0), Window(framed, 1, 0)], None, [0, 1]))
    assert rows["psnr"].tolist() == rows["baseline_psnr"].tolist() == [100, 100]

    table = {"video": np.array([0, 0, 0, 5]), "baseline_psnr": np.array([10, 20, 30, 40.0])}
    assert scorer.summarise(table) == {"baseline/psnr": 30}


def test_the_baseline_is_that_of_the_real_datas_readme(real_data, tmp_path):
    VSRNet(VSRNetConfig(frames=1, widths=(1, 1))).save_pretrained(tmp_path / "model")
    flags = ("--val-data", real_data / "video" / "val" / "friday.mp4", "--window-step", 10)
    train(tmp_path, "--eval-only", "--init-from", tmp_path / "model", *flags)
    scores = json.loads((tmp_path / "eval" / "001.json").read_text())["scores"]
    assert scores["baseline/psnr"] == pytest.approx(34.39, abs=0.006)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--frames 4", "make it odd"),
        ("--crop 30", "multiples of 4"),
        ("--flow raft", "expected none, dis"),
        ("--flow flownet", "expected none, dis"),
        ("--flow self-supervised --flow-steps 0", "untrained flow"),
        ("--flow self-supervised --flow-lr 0", "untrained flow"),
        ("--data x --resize 1 2 3", "--resize takes"),
    ],
)
def test_impossible_options_are_refused(flags, message, tmp_path):
    with pytest.raises(UserError, match=message):
        train(tmp_path, *flags.split())


@pytest.mark.slow
def test_the_promises_hold_on_videos_with_a_flow_that_freezes(tmp_path):
    for seed in range(3):
        save_video(
            tmp_path / "videos" / f"{seed}.mp4",
            drifting(40, (48, 64), seed),
            codec_options={"g": "16"},
        )
    flags = ("--data", tmp_path / "videos", "--flow", "self-supervised", "--flow-steps", 4)
    flags += ("--run-length", 3, "--interleave", 2, "--steps", 12)
    one, two, resumed = (tmp_path / name for name in ("one", "two", "resumed"))
    train(one, *flags)
    fork("train_superres", *flags, "--out", two, processes=2)
    fork("train_superres", *flags, "--out", resumed, "--stop-at", 5, "--workers", 2, processes=2)
    fork("train_superres", *flags, "--out", resumed, processes=2)
    assert series(two, "train/loss") == pytest.approx(series(one, "train/loss"), rel=1e-3)
    assert weights(resumed) == weights(two)
