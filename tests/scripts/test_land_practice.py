"""Pretrained encoders, rare classes, scores of every pixel, and the GAN's baselines and losses."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

import train_segment
from common.errors import UserError
from common.land import LandClass, LandEncoding, Scaling
from common.sampling import keyed_rng
from data.land import LandData, SceneOptions, class_weights, jitter_colours
from data.land.drawing import layer_to_rgb
from inference.segment import segment_image
from models.segment import ResNetUNet, ResNetUNetConfig, with_pretrained_encoder
from models.segment.encoders import adapt_to_bands
from tests.support.forks import fork
from tests.support.rasters import classes, folders, looks, write
from tests.support.running import call, metrics, options, series, weights

LEGEND = tuple(
    LandClass(name, (str(i),), "#000000", share)
    for i, (name, share) in enumerate([("field", 0.64), ("Road", 0.16), ("unlabelled", 0.2)])
)
ENCODING = LandEncoding(LEGEND, (Scaling("image", (0,) * 3, (255,) * 3),), masks_void=True)


def save_resnet(folder, bottleneck=False):
    """Save a ResNet of transformers with random weights and statistics, and return it."""
    from transformers import ResNetConfig, ResNetForImageClassification

    torch.manual_seed(0)
    config = ResNetConfig(
        hidden_sizes=[256, 512] if bottleneck else [64, 128],
        depths=[1, 2],
        layer_type="bottleneck" if bottleneck else "basic",
    )
    model = ResNetForImageClassification(config)
    for _ in range(10):
        model(torch.randn(2, 3, 32, 32))
    model.save_pretrained(folder)
    return model.eval()


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resnet")
    save_resnet(folder)
    return folder


def scored(script, run, *flags):
    call(script, "--eval-only", "--out", run, *flags)
    return json.loads(max(run.glob("eval/*.json")).read_text())["scores"]


@pytest.mark.parametrize("bottleneck", [False, True])
def test_the_encoder_computes_what_the_pretrained_resnet_does(tmp_path, bottleneck):
    theirs, image = save_resnet(tmp_path, bottleneck), torch.rand(2, 3, 32, 48)
    mean, std = torch.tensor([(0.485, 0.456, 0.406), (0.229, 0.224, 0.225)])[..., None, None]
    expected = theirs.resnet((image - mean) / std).last_hidden_state

    def features(source):
        model = with_pretrained_encoder(ResNetUNetConfig(ENCODING, encoder=str(source)), 3)
        return model.eval().encoder(image)[-1]

    torch.testing.assert_close(features(tmp_path), expected, atol=1e-4, rtol=1e-4)

    def in_torchvision(name):
        *path, part, tensor = name.removeprefix("resnet.").split(".")
        kind = "conv" if part == "convolution" else "bn"
        if path[0] == "embedder":
            return f"{kind}1.{tensor}"
        block = f"layer{int(path[2]) + 1}.{path[4]}"
        if path[5] == "shortcut":
            return f"{block}.downsample.{int(kind == 'bn')}.{tensor}"
        return f"{block}.{kind}{int(path[6]) + 1}.{tensor}"

    state = {in_torchvision(k): x for k, x in theirs.state_dict().items() if "resnet" in k}
    state = {k: x for k, x in state.items() if "tracked" not in k}  # as in its older files
    torch.save(state | {"fc.bias": torch.zeros(9)}, tmp_path / "resnet.pth")
    assert torch.equal(features(tmp_path / "resnet.pth"), features(tmp_path))


@pytest.mark.parametrize("bands", [1, 2, 3, 4, 13])
def test_any_number_of_equal_bands_gives_the_response_to_grey(bands):
    kernel, grey = torch.randn(4, 3, 7, 7), torch.rand(1, 1, 9, 9)
    found = F.conv2d(grey.expand(1, bands, 9, 9), adapt_to_bands(kernel, bands))
    torch.testing.assert_close(found, F.conv2d(grey.expand(1, 3, 9, 9), kernel), atol=1e-4, rtol=0)


def test_a_model_with_an_encoder_learns_and_needs_the_encoders_files_no_more(resnet, tmp_path):
    encoder, run, data = shutil.copytree(resnet, tmp_path / "e"), tmp_path / "run", tmp_path / "d"
    for i in range(4):
        write(data / f"images/{i}.tif", looks(classes(i), bands=5).astype("uint16") * 30)
        write(data / f"masks/{i}.tif", classes(i))
    flags = ("--steps", 40, "--batch-size", 4, "--lr", 1e-2, "--width", 8, "--dice-weight", 1)
    call("train_segment", "--data", data, "--encoder", encoder, *flags, "--out", run)
    shutil.rmtree(encoder)
    assert metrics(run)[-1]["val/miou"] > 0.7
    assert scored("train_segment", run)["val/miou"] == metrics(run)[-1]["val/miou"]
    assert (segment_image(run, data / "images/3.tif").labels == classes(3)).mean() > 0.8
    call("train_segment", "--data", data, "--init-from", run, "--steps", 1, "--out", tmp_path / "b")
    assert ResNetUNet.from_pretrained(tmp_path / "b").config.blocks == (1,)


@pytest.mark.parametrize("lr", [0, 1e-3])
def test_the_encoder_has_its_own_learning_rate_or_is_frozen(resnet, tmp_path, lr):
    flags = ("--encoder", resnet, "--encoder-lr", lr, "--steps", 1, "--lr", 0.1)
    call("train_segment", *flags, "--out", tmp_path)
    after, before = (
        ResNetUNet.from_pretrained(tmp_path).encoder.stem,
        load_file(resnet / "model.safetensors"),
    )
    before = {
        name.rpartition(".")[2]: x for name, x in sorted(before.items())[::-1] if "embedder" in name
    }
    assert (after[0].weight - before["weight"]).abs().max().item() == pytest.approx(lr, rel=0.01)
    assert torch.equal(after[1].running_mean, before["running_mean"]) == (lr == 0)


@pytest.mark.parametrize(
    ("script", "flag"),
    [
        ("train_segment", "--encoder-lr"),
        ("train_gan", "--d-lr"),
        ("train_matching", "--muon-lr"),
        ("train_superres", "--flow-lr"),
    ],
)
def test_every_learning_rate_may_change_on_a_resume_but_not_to_zero(script, flag, resnet, tmp_path):
    needs = {"--encoder-lr": ("--encoder", resnet), "--flow-lr": ("--flow", "self-supervised")}
    flags = ("--steps", 2, *needs.get(flag, ()))
    same, lower = tmp_path / "same", tmp_path / "lower"
    call(script, *flags, flag, 1e-2, "--stop-at", 1, "--out", same)
    shutil.copytree(same, lower)
    with pytest.raises(UserError, match=f"{flag} (was 0.01 and is now 0|0 would freeze)"):
        call(script, *flags, flag, 0, "--out", lower)
    for run, lr in [(same, 1e-2), (lower, 1e-4)]:
        call(script, *flags, flag, lr, "--out", run)
    name = "optimizer_1.bin" if script == "train_gan" else "optimizer.bin"
    before, after = (
        [x["lr"] for x in torch.load(run / "checkpoints/step-00000002" / name)["param_groups"]]
        for run in (same, lower)
    )
    assert min(x / y for x, y in zip(after, before, strict=True)) == pytest.approx(0.01)


def practice(resnet):
    return (
        *("--encoder", resnet, "--levels", 3, "--dice-weight", 1, "--class-weights", "sqrt"),
        *("--crop-candidates", 3),
        *("--quarter-turns", "--colour-jitter", 0.2, "--steps", 4, "--batch-size", 4),
    )


def test_a_run_with_all_of_it_resumes_bit_for_bit(resnet, tmp_path):
    call("train_segment", *practice(resnet), "--out", tmp_path / "a")
    call("train_segment", *practice(resnet), "--out", tmp_path / "b", "--stop-at", 2)
    call("train_segment", *practice(resnet), "--out", tmp_path / "b")
    assert weights(tmp_path / "a") == weights(tmp_path / "b")


@pytest.mark.slow
def test_with_all_of_it_two_processes_match_one(resnet, tmp_path):
    call("train_segment", *practice(resnet), "--out", tmp_path / "a")
    fork("train_segment", *practice(resnet), "--out", tmp_path / "b", processes=2)
    one, two = (series(tmp_path / name, "train/loss") for name in "ab")
    assert two == pytest.approx(one, rel=1e-3)
    assert series(tmp_path / "a", "val/pixels") == series(tmp_path / "b", "val/pixels")


def test_an_encoder_selects_its_own_presets():
    assert options("train_segment", "--encoder", "x").levels == train_segment.SMALL_ENCODER.levels
    assert options("train_segment").levels == 3


def test_what_is_no_plain_resnet_is_refused(resnet, random_vgg, tmp_path):
    state = load_file(resnet / "model.safetensors")
    save_file(
        {k: x[:1] if x.ndim == 1 else x for k, x in state.items()}, tmp_path / "a.safetensors"
    )
    (tmp_path / "b.safetensors").write_text("<html>")
    for flags, message in [
        ([random_vgg], "does not hold a plain ResNet"),
        ([tmp_path / "a.safetensors"], "does not fit a plain ResNet"),
        ([tmp_path / "b.safetensors"], "cannot read"),
        ([tmp_path], "cannot read .*model.safetensors"),
        (["nobody/nothing"], "cannot be downloaded"),
        ([resnet, "--levels", 1], "2 to 5 times"),
    ]:
        with pytest.raises(UserError, match=message):
            call("train_segment", "--encoder", *flags, "--out", tmp_path / "run")


@pytest.mark.parametrize("flags", [(), ("--resize", 16)], ids=["native", "resized"])
def test_the_last_step_and_eval_only_score_every_pixel_once(tmp_path, flags):
    data, run = folders(tmp_path / "data/train").parent, tmp_path / "run"
    maps = [classes(7, 77, 1050), classes(8, 530, 41), classes(9, 5, 9)]  # one is under a crop
    for i, labels in enumerate(maps):
        write(data / f"val/images/{i}.tif", looks(labels))
        write(data / f"val/masks/{i}.tif", labels * 4)
    call("train_segment", "--data", data, "--lr", 1e-2, "--steps", 20, *flags, "--out", run)
    last, again = metrics(run)[-1], scored("train_segment", run)
    assert last["val/pixels"] == again["val/pixels"] == sum(x.size for x in maps)
    assert last["val/miou"] == again["val/miou"]
    assert not [*run.glob("best-step-*")]
    if not flags:
        found = (segment_image(run, data / f"val/images/{i}.tif").labels for i in range(2))
        right = sum((x == labels * 4).sum() for x, labels in zip(found, maps, strict=False))
        assert 0 <= round(last["val/accuracy"] * last["val/pixels"]) - right <= maps[2].size
        assert scored("train_segment", run, "--val-stride", 0)["val/pixels"] == 2 * 32 * 32
        assert scored("train_segment", run, "--val-samples", 3)["val/pixels"] == 3 * 32 * 32


@pytest.mark.parametrize(
    ("entries", "ratio"),
    [([], 1), (["inverse"], 4), (["sqrt"], 2), (["road=3"], 3), (["SQRT", "field=0.5"], 4)],
)
def test_class_weights_have_a_mean_of_one(entries, ratio):
    field, road, _ = class_weights(ENCODING, entries).tolist()
    assert (road / field, 0.8 * field + 0.2 * road) == pytest.approx((ratio, 1))


@pytest.mark.parametrize(
    "entries", [["3"], ["road=-1"], ["road=nan"], ["rod=2"], ["road=0", "field=0"]]
)
def test_bad_class_weights_are_refused(entries):
    with pytest.raises(UserError, match="--class-weights"):
        class_weights(ENCODING, entries)


def test_the_losses_equal_their_definitions():
    torch.manual_seed(0)
    logits, labels = torch.randn(2, 3, 4, 4), torch.randint(2, (2, 4, 4))
    valid, weight = torch.rand(2, 4, 4) < 0.7, torch.tensor([0.5, 2, 1])
    expected = F.cross_entropy(logits, labels.where(valid, -100), weight, reduction="sum") / 32
    found = train_segment.segmentation_loss(logits, labels, valid, "softmax", weight)
    torch.testing.assert_close(found, expected)
    pairs = [(logits.softmax(1)[:, c][valid], labels[valid] == c) for c in (0, 1)]  # 2 is absent
    dice = sum((2 * p[t].sum() + 1) / (p.sum() + t.sum() + 1) for p, t in pairs) / 2
    torch.testing.assert_close(
        train_segment.dice_loss(logits, labels.where(valid, 255), valid), 1 - dice
    )
    assert train_segment.dice_loss(logits, labels, valid & False) == 0


def test_quarter_turns_give_all_eight_views_with_their_labels(tmp_path):
    root = folders(tmp_path, height=32, width=32)
    settings = SceneOptions(val_crop=0, quarter_turns=True)
    data = LandData(str(root), None, ("image", "labels"), settings)
    train = data.train(data.encoding())
    samples = [train.sample(0, keyed_rng(i)) for i in range(60)]
    assert len({x["labels"].numpy().tobytes() for x in samples}) == 8
    assert all(np.array_equal(x["image"], looks(x["labels"].numpy())) for x in samples)
    with pytest.raises(UserError, match="square crops"):
        call("train_segment", "--quarter-turns", "--crop", 32, 64, "--out", tmp_path / "run")


def test_more_candidates_give_more_crops_of_a_rare_class(tmp_path):
    for i in range(5):
        labels = np.zeros((32, 32), np.uint8)
        labels[:8] = i == 0
        write(tmp_path / f"images/{i}.tif", looks(labels))
        write(tmp_path / f"masks/{i}.tif", labels)
    data = LandData(str(tmp_path), None, ("image", "labels"), SceneOptions(val_crop=0))
    plain, aware = (
        np.mean([train.sample(i % 4, keyed_rng(i))["labels"].any() for i in range(200)])
        for train in (data.train(data.encoding(), count) for count in (1, 4))
    )
    assert plain == 0.25 and aware > 0.45


def test_colour_jitter_changes_only_the_image_and_keeps_its_gaps():
    layers = {"image": 0.3 + 0.4 * torch.rand(4, 5, 8, 8), "dem": torch.randn(4, 1, 8, 8)}
    layers["image"][..., :2] = 0
    changed = jitter_colours(layers, torch.randn, 0.1)
    assert changed["dem"] is layers["dem"] and not changed["image"][..., :2].any()
    assert 0.005 < (changed["image"] - layers["image"]).abs().mean() < 0.2
    torch.testing.assert_close(jitter_colours(layers, torch.zeros, 0.1), layers)


def test_panels_show_the_chosen_bands_and_crops_with_several_classes(tmp_path):
    encoding = LandEncoding((), (Scaling("image", (0,) * 4, (1,) * 4, bands=(8, 4, 3, 2)),))
    x = torch.rand(1, 4, 2, 2)
    assert torch.equal(layer_to_rgb("image", x, encoding, (4, 3, 2)), x[:, 1:])
    with pytest.raises(UserError, match="that the model has: 1 2 3"):
        call("train_segment", "--panel-bands", 4, 3, 2, "--out", tmp_path / "run")

    root, labels = folders(tmp_path / "data"), np.zeros((32, 32 * 16), np.uint8)
    for column in (1, 7, 8, 14):
        labels[:9, 32 * column : 32 * column + 20] = 1
    write(root / "images/2.tif", looks(labels))
    write(root / "masks/2.tif", labels * 4)
    data = LandData(str(root), None, ("image", "labels"), SceneOptions(val_crop=0))
    shown = data.val(data.encoding(), 32).panel_samples
    assert [shown.name(i) for i in range(4)] == [f"2 at x={32 * x} y=0" for x in (1, 7, 8, 14)]


def test_the_gan_is_shown_against_one_colour_for_each_class(tmp_path, random_vgg):
    run, lpips = tmp_path / "run", ("--lpips", "--lpips-weights", random_vgg)
    call("train_gan", "--data", folders(tmp_path / "data"), "--steps", 1, *lpips, "--out", run)
    last = metrics(run)[-1]
    assert last["baseline/class_colour_l1"] == 0 and last["baseline/l1"] > 0.1
    assert last["baseline/lpips"] < 1e-6 < last["val/lpips"]
    assert f"val/l1 {last['val/l1']:.4g} (baseline 0)" in (run / "train.log").read_text()

    # A model that does not store those colours gets them from its training data.
    config = json.loads((run / "final/config.json").read_text())
    del config["config"]["encoding"]["scalings"][0]["by_class"]
    (run / "final/config.json").write_text(json.dumps(config))
    assert scored("train_gan", run)["baseline/class_colour_l1"] == 0


@pytest.mark.parametrize("output", ["image", "sar"])
def test_the_perceptual_loss_trains_the_generator(tmp_path, random_vgg, output):
    flags = ("--steps", 1, "--output", output, "--lpips-weights", random_vgg)
    call("train_gan", *flags, "--out", tmp_path / "a")
    call("train_gan", *flags, "--perceptual-weight", 10, "--out", tmp_path / "b")
    without, added = (metrics(tmp_path / name)[-1] for name in "ab")
    assert added["train/perceptual"] > 0 and weights(tmp_path / "a") != weights(tmp_path / "b")
    expected = without["train/g_loss"] + 10 * added["train/perceptual"]
    assert added["train/g_loss"] == pytest.approx(expected)
