"""Both land-cover scripts."""

import json

import pytest
import torch
from safetensors.torch import load_file

from common.errors import UserError
from models import SPADE
from tests.models.gan.test_spade_parity import original_run
from tests.support.parity_cases import Case
from tests.support.rasters import classes, folders, write
from tests.support.running import call, metrics, snapshot


def scored(run, *flags):
    call("train_gan", "--eval-only", "--out", run, "--val-samples", 5, *flags)
    return json.loads(max(run.glob("eval/*.json")).read_text())


@pytest.fixture(scope="module")
def gan(tmp_path_factory):
    out = tmp_path_factory.mktemp("gan")
    call("train_gan", "--steps", 80, "--width", 8, "--lr", 2e-3, "--val-samples", 20, "--out", out)
    return out


@pytest.fixture(scope="module")
def unet(tmp_path_factory):
    out = tmp_path_factory.mktemp("unet")
    flags = ("--steps", 80, "--batch-size", 4, "--width", 8, "--lr", 1e-2, "--val-samples", 20)
    call("train_segment", *flags, "--out", out)
    return out


trained = pytest.mark.xdist_group("land cover")


@trained
def test_the_generator_learns(gan):
    last = metrics(gan)[-1]
    assert last["val/l1"] < 0.8 * last["baseline/l1"]
    assert last["train/loss"] == pytest.approx(last["train/g_loss"] + last["train/d_loss"])


@trained
def test_the_unet_learns(unet):
    last = metrics(unet)[-1]
    assert last["val/miou"] > 0.5 > 2 * last["baseline/miou"]
    assert last["val/iou/forest"] > 0.7
    assert "val/iou/forest" in (unet / "train.log").read_text()


@trained
def test_a_scorer_and_pretrained_features_add_their_scores(gan, unet, tmp_path):
    from transformers import Dinov2Config, Dinov2Model

    config = Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, patch_size=56)
    Dinov2Model(config).save_pretrained(tmp_path / "dino")
    result = scored(gan, "--scorer", unet, "--features", tmp_path / "dino", "--val-samples", 20)
    scores = result["scores"]
    on_the_same_crops = json.loads((unet / "best/score.json").read_text())["value"]
    assert scores["val/real_miou"] == pytest.approx(on_the_same_crops, abs=1e-3)
    assert 0.2 < scores["val/fake_accuracy"] <= 1 and 0.2 < scores["val/agreement_accuracy"] <= 1
    assert scores["val/unet_fid"] > 0 and scores["val/frechet_dino"] > 0
    assert not any(name.startswith("_") for name in result["samples"][0])
    assert "val/unet_fid" not in scored(gan, "--scorer", unet, "--val-samples", 1)["scores"]
    with pytest.raises(UserError, match="cannot use --features"):
        scored(gan, "--features", tmp_path / "nothing")


@trained
def test_a_scorer_serves_a_generator_without_labels_but_not_one_of_another_sensor(unet, tmp_path):
    call("train_gan", "--inputs", "sar", "--steps", 1, "--scorer", unet, "--out", tmp_path / "a")
    assert metrics(tmp_path / "a")[-1]["val/real_accuracy"] > 0.7
    with pytest.raises(UserError, match="reads image, not sar"):
        call("train_gan", "--output", "sar", "--scorer", unet, "--out", tmp_path / "b")


@trained
def test_the_average_is_what_is_stored_and_a_new_run_takes_the_discriminator_too(gan, tmp_path):
    checkpoint = gan / "checkpoints/step-00000080"
    final, average = (SPADE.from_pretrained(path).stem.weight for path in (gan, checkpoint))
    assert torch.equal(final, average)
    assert not torch.equal(final, load_file(checkpoint / "model_1.safetensors")["stem.weight"])

    call(
        "train_gan",
        "--init-from",
        gan,
        "--steps",
        1,
        "--d-lr",
        0,
        "--average",
        0,
        "--out",
        tmp_path,
    )
    before = load_file(checkpoint / "model_2.safetensors")
    after = load_file(tmp_path / "checkpoints/step-00000001/model_1.safetensors")
    assert torch.equal(before["scales.1.last.weight"], after["scales.1.last.weight"])


@pytest.mark.parametrize(
    ("flags", "variant"),
    [
        (("--inputs", "image", "--output", "sar", "--feature-weight", 0), "rasters"),
        (("--inputs", "labels", "dem", "--concat", "--no-reuse-fake"), "concatenated"),
        (("--inputs", "sar", "labels", "dem", "--reuse-fake", "--grad-accum", 2), "fusion"),
    ],
)
def test_every_generator_trains(tmp_path, flags, variant):
    call("train_gan", *flags, "--steps", 2, "--out", tmp_path)
    assert SPADE.from_pretrained(tmp_path).config.variant == variant
    assert 0 < metrics(tmp_path)[-1]["val/l1"] < 1


def test_a_batch_of_one_class_does_not_swamp_adams_estimates(tmp_path):
    folders(tmp_path / "data", values=(7, 7, 7))
    call("train_gan", "--data", tmp_path / "data", "--noise", 0, "--steps", 1, "--out", tmp_path)
    state = torch.load(tmp_path / "checkpoints/step-00000001/optimizer.bin")["state"]
    assert sum(entry["exp_avg"].square().sum() for entry in state.values()) ** 0.5 < 1001


def test_a_resume_refuses_other_classes(tmp_path):
    flags = ("--data", folders(tmp_path / "data"), "--out", tmp_path / "run")
    call("train_segment", *flags, "--stop-at", 1)
    folders(tmp_path / "data", values=(8, 8, 20))
    with pytest.raises(UserError, match="the data has changed"):
        call("train_segment", *flags)
    before = snapshot(tmp_path / "run" / "checkpoints")
    with pytest.raises(UserError, match="does not fit the model"):
        call("train_segment", *flags, "--accept-changed-data")
    assert snapshot(tmp_path / "run" / "checkpoints") == before


def test_a_unet_trains_on_radar_with_the_originals_loss(tmp_path):
    flags = ("--inputs", "sar", "--loss", "sigmoid", "--no-batch-norm", "--steps", 2)
    call("train_segment", *flags, "--out", tmp_path)
    assert 0.5 < metrics(tmp_path)[-1]["train/loss"] < 1


def test_what_lies_under_no_data_changes_nothing(tmp_path):
    for name, filler in [("a", float("nan")), ("b", -9999)]:
        for i in range(3):
            image = classes(i).astype("float32")
            image[:, 20:30] = filler
            write(tmp_path / name / f"images/{i}.tif", image, nodata=-9999)
            write(tmp_path / name / f"masks/{i}.tif", classes(i))
        call(
            "train_gan", "--data", tmp_path / name, "--steps", 2, "--out", tmp_path / f"run-{name}"
        )
    a, b = (metrics(tmp_path / f"run-{name}")[-1] for name in "ab")
    assert (a["train/loss"], a["val/l1"]) == (b["train/loss"], b["val/l1"])


def test_an_original_run_is_scored_and_trained_on_with_its_own_conventions(tmp_path):
    for i in range(3):
        write(folders(tmp_path / "data") / f"dem/{i}.tif", classes(i).astype("float32") + 80)
    flags = ("--init-from", original_run(tmp_path, Case("spade-step")), "--data", tmp_path / "data")
    assert scored(tmp_path / "scores", *flags)["scores"]["baseline/l1"] > 0
    call("train_gan", *flags, "--steps", 1, "--batch-size", 2, "--out", tmp_path / "run")
    config = SPADE.from_pretrained(tmp_path / "run").config
    assert config.original_padding and config.original_range
    assert config.encoding.by_layer["dem"].kind == "unclipped"
    assert "d_width: 64" in (tmp_path / "run/config.yaml").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--crop", 30), "multiples of 4"),
        (("--inputs", "image"), "must all differ"),
        (("--bands", 4), "names band 4"),
        (("--classes", "a=1"), "leave --classes out"),
    ],
)
def test_options_that_cannot_work_are_refused(flags, message, tmp_path):
    with pytest.raises(UserError, match=message):
        call("train_gan", *flags, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()
