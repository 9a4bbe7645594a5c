"""train_objects.py, and predictions with its models."""

import json

import numpy as np
import pytest
from PIL import Image

import train_objects
from common.errors import UserError
from data.scenes.synthetic import RenderedScenes
from models import IODINE, MulMON
from tests.models.objects.test_objects_parity import original_file
from tests.scripts.test_train_views import at, run_predict
from tests.support import posed
from tests.support.forks import fork
from tests.support.parity_cases import Case
from tests.support.running import call, metrics, options, series
from training.optim import scheduled_lr


def scored(out, *flags, script="train_objects"):
    call(script, "--eval-only", "--out", out, *flags)
    return json.loads(max(out.glob("eval/*.json")).read_text())


@pytest.fixture(scope="module")
def mulmon(tmp_path_factory):
    call("train_objects", "--out", out := tmp_path_factory.mktemp("mulmon"))
    return out


@pytest.fixture(scope="module")
def iodine(tmp_path_factory):
    call("train_objects", "--arch", "iodine", "--out", out := tmp_path_factory.mktemp("iodine"))
    return out


@pytest.mark.parametrize("arch", ["mulmon", "iodine"])
def test_it_learns_from_what_it_observes(arch, tmp_path):
    """No model that ignores its input beats the mean image."""
    flags = ("--generated", "rooms", "--scenes", 300, "--steps", 200, "--decoder-width", 16)
    flags += ("--lr", 6e-3, "--sigma", 0.25, "--log-every", 0, "--val-samples", 32)
    call("train_objects", "--arch", arch, *flags, "--out", tmp_path)
    last = metrics(tmp_path)[-1]
    assert last["val/rmse"] < 0.96 * last["baseline/rmse"]


def test_the_paper_preset_has_the_originals_network_and_schedules():
    cfg = options("train_objects", "--preset", "paper", "--sigma-start", 0.5)
    original = vars(train_objects.MulMONConfig())
    assert {k for k in original.keys() & vars(cfg) if original[k] != vars(cfg)[k]} == {"size"}
    rates = [scheduled_lr(at(t), cfg.lr, cfg) for t in (0, 500_000, 1_500_000)]
    assert rates == pytest.approx([2e-4, 1.1e-4, 2e-5])
    sigmas = [train_objects.pixel_sigma(at(t), cfg).objects for t in (0, 10_000, 19_000)]
    assert sigmas == pytest.approx([0.5, 0.25, 0.1])
    cfg = options("train_objects", "--background-sigma", 0.15)
    sigmas = [train_objects.pixel_sigma(at(t - 1, 8), cfg).background for t in (1, 4, 5, 6, 8)]
    assert sigmas == pytest.approx([0.25, 0.25, 0.2, 0.15, 0.15])


@pytest.mark.parametrize(
    ("flags", "background"),
    [
        ("--preset small", 0.2),
        ("--preset small --sigma 0.1", 0.08),
        ("--preset medium --sigma 0.1 --background-sigma 0.05", 0.05),
        ("--preset medium --arch iodine", None),
    ],
)
def test_the_larger_presets_train_and_a_background_follows_sigma(flags, background, tmp_path):
    short = ("--steps", 2, "--scenes", 4, "--batch-size", 2, "--val-samples", 2, "--out", tmp_path)
    call("train_objects", *flags.split(), *short)
    config = (MulMON if background else IODINE).from_pretrained(tmp_path).config
    assert config.background_sigma == pytest.approx(background)


def test_all_the_scores_are_reported_and_other_slots_can_be_scored(mulmon):
    result = scored(mulmon, "--slots", 6, "--iterations", 2, "--val-context", 3)
    names = {
        f"{name}{end}"
        for name in ("fg_ari", "ari", "miou", "miou_original", "mbo", "rmse")
        for end in ("", "_observed")
    }
    names |= {"fg_ari_pooled", "ari_pooled", "disentanglement", "completeness", "informativeness"}
    assert {f"val/{name}" for name in names} | {"baseline/fg_ari"} <= result["scores"].keys()
    assert (result["options"]["slots"], result["scores"]["val/count"]) == (6, 24)


def test_both_scripts_score_the_same_views_of_mulmons_layout(tmp_path):
    pool = RenderedScenes("blocks", "val", 6, posed.SIZE)
    posed.clevr_lists(tmp_path / "data", [*map(pool.scene, range(4))], "train")
    posed.clevr_lists(tmp_path / "data", [*map(pool.scene, range(4, 6))], "test")
    flags = ("--data", tmp_path / "data", "--size", 16, "--val-context", 2, "--steps", 1)
    for script in ("train_objects", "train_views"):
        call(script, *flags, "--out", tmp_path / script)
    objects, views = (metrics(tmp_path / script)[-1] for script in ("train_objects", "train_views"))
    assert objects["val/count"] == views["val/count"] == 2
    for key in ("baseline/rmse", "baseline/nearest_rmse"):
        assert objects[key] == pytest.approx(views[key], rel=1e-6)


def test_data_without_masks_gets_the_image_scores_and_rmsprop_trains(tmp_path):
    posed.hdf5(tmp_path / "gqn_jaco", posed.rooms(4), "gqn_jaco_train.h5")
    flags = ("--viewpoint", "cos-sin", "--optimizer", "rmsprop", "--lr", 1e-4, "--targets", "None")
    call("train_objects", "--data", tmp_path / "gqn_jaco", *flags, "--out", run := tmp_path / "run")
    scores = {name for name in metrics(run)[-1] if name.startswith(("val", "baseline"))}
    baselines = {f"baseline/{kind}rmse" for kind in ("", "nearest_", "strongest_")}
    assert scores == {"val/count", "val/rmse", "val/rmse_observed", *baselines}


def test_the_colour_baseline_gets_only_the_views_that_the_model_gets(mulmon, iodine):
    novel, given = (metrics(run)[-1] for run in (mulmon, iodine))
    assert min(given["baseline/colour_miou"], novel["baseline/colour_miou_observed"]) > 0.9
    assert novel["baseline/miou"] < novel["baseline/colour_miou"] < 0.9
    assert novel["baseline/strongest_miou"] == novel["baseline/colour_miou"]


def test_an_originals_checkpoint_is_scored_on_the_real_scene(real_data, tmp_path):
    file, data = original_file(Case("mulmon"), tmp_path), real_data / "mulmon"
    result = scored(tmp_path / "out", "--init-from", file, "--data", data, "--val-data", data)
    assert (result["options"]["slots"], result["options"]["size"]) == (7, [64, 64])
    assert 0 <= result["scores"]["val/miou_original"] <= 1


@pytest.mark.slow
def test_iodine_gives_one_result_for_any_processes_and_accumulation(tmp_path):
    fork("train_objects", "--arch", "iodine", "--out", tmp_path / "1")
    fork(
        "train_objects", "--arch", "iodine", "--grad-accum", 2, "--out", tmp_path / "2", processes=2
    )
    one, two = (series(tmp_path / name, "train/loss") for name in "12")
    assert two == pytest.approx(one, rel=1e-3)


def test_a_scene_is_taken_apart(mulmon, tmp_path):
    flags = ("--views", 1, 6, "--frames", 4, "--slots", 5, "--out", out := tmp_path / "objects")
    run_predict(mulmon, mulmon / "samples" / "scene.npz", *flags)
    masks = [Image.open(out / f"view-{view}-mask.png") for view in (1, 6)]
    assert [mask.mode for mask in masks] == ["P", "P"]
    cut_outs = {int(path.stem[5:]) for path in out.glob("slot-*.png")}
    assert cut_outs == set(np.unique(masks).tolist())
    assert np.load(out / "latents.npz")["mean"].shape == (
        5,
        MulMON.from_pretrained(mulmon).config.latent,
    )
    assert np.load(out / "uncertainty.npy").min() > 0
    assert [Image.open(out / f"{name}.gif").n_frames for name in ("orbit", "traversal")] == [4, 41]
    with pytest.raises(UserError, match="already exists"):
        run_predict(mulmon, mulmon / "samples" / "scene.npz", *flags)


def test_iodine_cuts_a_photograph_at_its_own_resolution(iodine, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 255, (90, 130, 3), np.uint8)
    photograph = posed.write(tmp_path / "photo.png", posed.encoded(pixels))
    run_predict(iodine, photograph, "--out", out := tmp_path / "objects")
    labels = np.asarray(Image.open(out / "view-0-mask.png"))
    assert labels.shape == (90, 90) and labels.max() < IODINE.from_pretrained(iodine).config.slots
    cut_out = np.asarray(Image.open(out / f"slot-{labels[0, 0]}.png"))
    np.testing.assert_array_equal(cut_out[..., :3], pixels[:, 20:110])
    np.testing.assert_array_equal(cut_out[..., 3] == 255, labels == labels[0, 0])


def test_mulmon_says_that_pictures_need_cameras(mulmon, iodine, tmp_path):
    picture = iodine / "samples" / "picture.png"
    with pytest.raises(UserError, match="Images without cameras suit IODINE"):
        run_predict(mulmon, picture, "--out", tmp_path / "objects")
    with pytest.raises(UserError, match="Images without cameras suit IODINE"):
        call("train_objects", "--data", picture, "--out", tmp_path / "run")
