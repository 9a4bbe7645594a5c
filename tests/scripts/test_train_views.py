"""train_views.py, and predictions with its models."""

import json
import math

import numpy as np
import pytest
import torch
from PIL import Image

import predict
import train_views
from common.errors import UserError
from common.viewpoints import Views, nearest_views
from evaluation import ssim
from models import GQN, JUMP
from models.views.base import mix_palette
from tests.support import posed
from tests.support.forks import fork
from tests.support.media import drifting, save_video
from tests.support.parity_cases import Case
from tests.support.running import call, metrics, options, series, weights
from training.loader import Step
from training.optim import scheduled_lr


def at(done, total=2_000_000):
    return Step(done + 1, total, 1, 0, [])


def scored(out, *flags):
    call("train_views", "--eval-only", "--out", out, *flags)
    return json.loads(max(out.glob("eval/*.json")).read_text())


def run_predict(*words):
    predict.main([*map(str, words)])


@pytest.fixture(scope="module")
def jump(tmp_path_factory):
    call("train_views", "--arch", "jump", "--out", out := tmp_path_factory.mktemp("jump"))
    return out


@pytest.mark.parametrize("arch", ["gqn", "jump"])
def test_it_learns_from_the_context(arch, tmp_path):
    flags = (
        "--steps",
        250,
        "--batch-size",
        16,
        "--scenes",
        300,
        "--width",
        32,
        "--encoder-widths",
        16,
        16,
        32,
        32,
    )
    flags += (
        "--context",
        3,
        "--targets",
        2,
        "--latent",
        16,
        "--inference-width",
        16,
        "--canvas-width",
        12,
    )
    flags += ("--log-every", 0, "--eval-every", 0, "--val-samples", 64, "--lr-warmup", 20)
    call("train_views", "--arch", arch, *flags, "--out", tmp_path)
    last = metrics(tmp_path)[-1]
    assert last["val/mse"] < 0.85 * min(last["baseline/mse"], last["val/mse_wrong_context"])


def test_the_paper_presets_have_the_originals_schedules():
    gqn, jump, video = (
        options("train_views", "--preset", "paper", "--arch", arch)
        for arch in ("gqn", "jump", "narratives")
    )
    rates = [scheduled_lr(at(t), gqn.lr, gqn) for t in (0, 800_000, 1_600_000, 1_900_000)]
    assert rates == pytest.approx([5e-4, 2.75e-4, 5e-5, 5e-5])
    times = (0, 99_999, 100_000, 150_000, 200_000, 300_000)
    noise = [[train_views.pixel_noise(at(t), cfg) for t in times] for cfg in (gqn, jump, video)]
    assert noise[0] == pytest.approx([2, 1.35, 1.35, 1.025, 0.7, 0.7], abs=1e-4)
    assert noise[1] == [2, 2, 0.2, 0.4, 0.9, 0.9]
    assert noise[2] == pytest.approx([2, 0.5, 0.5, 0.5, 0.5, 0.5], abs=1e-4)


def test_the_small_schedules_stretch_over_the_run():
    cfg = options("train_views", "--lr-warmup", 200, "--lr-hold", 0.5)
    rates = [scheduled_lr(at(t, 1000), 1, cfg) for t in (0, 199, 500, 750, 1000)]
    assert rates == pytest.approx([1 / 200, 1, 1, 0.525, 0.05])
    assert train_views.pixel_noise(at(500, 1000), cfg) == pytest.approx(1.15)


def test_the_paper_presets_build_the_originals_networks():
    for arch, model, config in [("gqn", GQN, "GQNConfig"), ("jump", JUMP, "JUMPConfig")]:
        cfg = vars(options("train_views", "--preset", "paper", "--arch", arch))
        original = vars(getattr(train_views, config)())
        differing = {name for name in original.keys() & cfg.keys() if original[name] != cfg[name]}
        assert differing == {"size", "channels", "context_channels"}, (
            model
        )  # the data settles these


def test_the_scores_are_what_their_names_say(jump):
    result = scored(jump, "--val-samples", 1, "--val-sigma", 2)
    scores, [sample] = result["scores"], result["samples"]
    assert sample["name"] == "rooms val 16"
    assert scores["val/psnr"] == pytest.approx(-10 * math.log10(scores["val/mse"]))
    assert scores["val/rmse_255"] == pytest.approx(255 * scores["val/mse"] ** 0.5)
    assert scores["val/nats_per_dim"] == pytest.approx(19809.3 / 12288, abs=0.02)

    from data.scenes.synthetic import RenderedScenes

    mean = np.mean([scene.images for scene in posed.rooms(32)], axis=(0, 1)) / 255
    errors = np.square(RenderedScenes("rooms", "val", 32, posed.SIZE).scene(16).images / 255 - mean)
    assert scores["baseline/mse"] == pytest.approx(errors[-1].mean(), rel=1e-4)
    assert scores["baseline/rmse"] == pytest.approx((3 * errors[3:].mean()) ** 0.5, rel=1e-4)

    scene = RenderedScenes("rooms", "val", 32, posed.SIZE).scene(16)
    images, positions = scene.images / 255, scene.cameras[:, :3]
    nearest = images[np.linalg.norm(positions[:3] - positions[-1], axis=1).argmin()]
    expected = [np.square(x - images[-1]).mean() for x in (nearest, images[:3].mean(axis=0), mean)]
    found = [scores[f"baseline/{kind}_mse"] for kind in ("nearest", "average", "strongest")]
    assert found == pytest.approx([*expected[:2], min(expected)], rel=1e-4)
    pair = (torch.tensor(x).movedim(-1, 0) for x in (nearest, images[-1]))
    assert scores["baseline/nearest_ssim"] == pytest.approx(ssim(*pair).mean().item(), abs=1e-4)


def test_the_nearest_view_is_found_across_the_yaws_wrap_and_in_time():
    cameras = torch.tensor([[[7, 7, 7, yaw, 0] for yaw in (1.0, 6.2, 3.0, 0.1, 2.5)]])
    assert nearest_views(cameras[:, :3], cameras[:, 3:]).tolist() == [[1, 2]]
    times = torch.tensor([0, 0.4, 1, 0.6, 0.8]).view(1, 5, 1)
    assert nearest_views(times[:, :3], times[:, 3:]).tolist() == [[1, 2]]


def test_lpips_is_reported_on_request_and_refused_for_tiny_images(jump, random_vgg, tmp_path):
    flags = ("--lpips", "--lpips-weights", random_vgg, "--val-samples", 2)
    scores = scored(jump, *flags)["scores"]
    assert 0 < scores["baseline/strongest_lpips"] <= scores["baseline/nearest_lpips"]
    assert scores["val/lpips"] > 0
    tiny = ("--size", 8, "--encoder-strides", 2, "--steps", 1, "--out", tmp_path / "run")
    with pytest.raises(UserError, match="--lpips needs"):
        call("train_views", *tiny, *flags)
    call("train_views", *tiny)
    assert "val/ssim" not in metrics(tmp_path / "run")[-1]


def test_a_palette_gives_each_pixel_one_of_its_own_cells_colours():
    palettes, choice = torch.rand(1, 2, 3, 3, 4), torch.randint(4, (1, 4, 6))
    pixels = torch.cat([torch.ones(1, 4, 6, 3), 50 * torch.eye(4)[choice]], dim=3)
    images = mix_palette(pixels, palettes.flatten(3), 3)
    for y, x in np.ndindex(4, 6):
        expected = 1 + palettes[0, y // 2, x // 2, :, choice[0, y, x]]
        torch.testing.assert_close(images[0, y, x], expected)


@pytest.mark.parametrize("preset", ["small", "medium"])
@pytest.mark.parametrize("arch", ["gqn", "jump", "narratives"])
def test_the_larger_presets_train_and_predict(arch, preset, tmp_path):
    flags = ("--preset", preset, "--arch", arch, "--steps", 2, "--scenes", 8, "--batch-size", 2)
    call("train_views", *flags, "--val-samples", 2, "--out", run := tmp_path / "run")
    assert (GQN if arch == "gqn" else JUMP).from_pretrained(run).config.palette == 4
    run_predict(run, run / "samples" / "scene.npz", "--frames", 2, "--out", tmp_path / "orbit.gif")
    assert Image.open(tmp_path / "orbit.gif").n_frames == 2


def test_sketches_are_turned_into_renders(tmp_path):
    posed.sketches(tmp_path / "data", posed.rooms(5))
    call(
        "train_views", "--data", tmp_path / "data", "--channels", 3, "--out", run := tmp_path / "a"
    )
    config = GQN.from_pretrained(run).config
    assert (config.context_channels, config.channels, config.camera_entries) == (1, 3, 6)
    run_predict(run, tmp_path / "data" / "4.pt", "--out", tmp_path / "views", "--frames", 2)
    assert Image.open(tmp_path / "views" / "context" / "0000.png").mode == "L"
    assert Image.open(tmp_path / "views" / "sample-1" / "0001.png").mode == "RGB"


def test_video_is_recognised_and_its_time_is_the_viewpoint(tmp_path):
    (videos := tmp_path / "videos").mkdir()
    for seed in range(2):
        save_video(videos / f"{seed}.mp4", drifting(12, seed=seed))
    flags = ("--data", videos, "--frames", 5, "--frame-stride", 2)
    call("train_views", "--arch", "jump", *flags, "--out", run := tmp_path / "run")
    config = JUMP.from_pretrained(run).config
    assert (config.camera_entries, config.viewpoint, config.clip) == (1, "raw", (5, 2))
    assert scored(run)["scores"]["val/mse"] == pytest.approx(series(run, "val/mse")[-1])
    for number, clip in enumerate([videos / "0.mp4", run / "samples" / "scene.npz"]):
        run_predict(run, clip, "--views", 0, 1, "--frames", 9, "--out", tmp_path / f"{number}")
        times = np.loadtxt(tmp_path / f"{number}" / "cameras.txt")
        np.testing.assert_allclose(times, np.arange(9) / 8)


def test_a_stored_model_brings_its_arch_and_that_archs_preset(jump, tmp_path):
    call("train_views", "--init-from", jump, "--steps", 1, "--lr", 0, "--out", tmp_path / "on")
    assert weights(tmp_path / "on") == weights(jump)
    assert series(tmp_path / "on", "train/pixel_noise") == [0.2]
    with pytest.raises(UserError, match="--arch is gqn, but the model in"):
        call("train_views", "--init-from", jump, "--arch", "gqn", "--out", tmp_path / "other")


def test_an_originals_checkpoint_is_scored_on_the_real_scenes(real_data, tmp_path):
    flags = ("--init-from", Case("jump").checkpoint(tmp_path), "--data", real_data / "gqn")
    result = scored(tmp_path / "out", *flags)
    assert (result["options"]["arch"], result["options"]["size"]) == ("jump", [64, 64])
    assert result["samples"][0]["name"].endswith("1-of-1.tfrecord, scene 1")


@pytest.mark.slow
@pytest.mark.parametrize("flags", [("--arch", "jump"), ("--no-shared-core", "--encoder", "tower")])
def test_two_processes_match_one_for_the_other_networks(flags, tmp_path):
    for processes in (1, 2):
        fork("train_views", *flags, "--out", tmp_path / f"{processes}", processes=processes)
    one, two = (series(tmp_path / name, "train/loss") for name in "12")
    assert two == pytest.approx(one, rel=1e-3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--context", 4, 2), "--context takes one number, or a minimum and a maximum"),
        (("--pixel-noise", 1, 0), "must be above 0"),
        (("--noise-steps", 5, 9), "--noise-steps takes a step for each value"),
        (("--size", 20), "must be a multiple of 8"),
        (("--channels", 5), "--channels is 5, but the images have 3"),
        (("--lr-hold", 1), "must be below 1"),
    ],
)
def test_bad_options_are_refused(flags, message, tmp_path):
    with pytest.raises(UserError, match=message):
        call("train_views", *flags, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_orbit_is_a_gif_and_is_never_overwritten(jump, tmp_path):
    words = (jump, jump / "samples" / "scene.npz", "--out", out := tmp_path / "orbit.gif")
    run_predict(*words, "--frames", 5, "--samples", 2)
    assert Image.open(out).n_frames == 5
    with pytest.raises(UserError, match="already exists"):
        run_predict(*words)


def test_jump_draws_all_given_poses_from_one_draw(jump, tmp_path):
    [scene] = posed.rooms(1)
    np.savetxt(poses := tmp_path / "poses.csv", [scene.cameras[4]] * 30, delimiter=",")
    flags = ("--poses", poses, "--temperature", 200, "--samples", 2, "--out", tmp_path / "views")
    run_predict(jump, posed.transforms(tmp_path / "scene", scene), *flags)
    first, second = (
        np.stack([*map(Image.open, sorted(folder.iterdir()))]).astype(int)
        for folder in sorted(tmp_path.glob("views/sample-*"))
    )
    assert len(first) == 30
    assert np.abs(first - first[0]).max() <= 1 < np.abs(first - second).max()


def test_given_poses_are_in_the_scenes_own_coordinates(jump, tmp_path):
    tilted = np.eye(4)[[1, 2, 0, 3]] * [[90], [90], [90], [1]]
    folder = posed.transforms(tmp_path / "scene", posed.rooms(1)[0], tilted)
    posed.transforms(tmp_path, posed.rooms(1)[0], tilted, "path.json", views=[2])
    flags = ("--poses", tmp_path / "path.json", "--views", 2, "--temperature", 0)
    run_predict(jump, folder, *flags, "--out", tmp_path / "views")

    from data.scenes.base import ReadConfig
    from data.scenes.photos import PhotographedScenes

    scene = PhotographedScenes([folder], ReadConfig(posed.SIZE)).scene(0)
    np.testing.assert_allclose(
        np.loadtxt(tmp_path / "views/cameras.txt"), scene.cameras[2], 0, 1e-5
    )
    camera = torch.tensor(scene.cameras[None, 2:3])
    context = Views(torch.tensor(scene.images[None, 2:3]).movedim(-1, 2), camera)
    expected = JUMP.from_pretrained(jump).sample(context, camera, temperature=0)[0, 0]
    written = np.asarray(Image.open(tmp_path / "views/sample-1/0000.png")) / 255
    np.testing.assert_allclose(written, expected.movedim(0, -1), atol=1 / 255)


@pytest.mark.parametrize(
    ("flags", "poses", "message"),
    [
        (("--views", 6), None, "has views 0 to 5"),
        (("--scene", 1), None, "holds 1 scene"),
        ((), "1 2 3 4 5\n1 2 3\n", "line 2: 3 cells, where others have 5"),
        ((), '"1";"2";3;4;5\n#DIV/0!;2;3;4;5\n', "line 2: '#DIV/0!' is not a number"),
        ((), "# none\n", "holds no cameras"),
    ],
)
def test_bad_choices_of_a_prediction_are_refused(flags, poses, message, jump, tmp_path):
    if poses:
        flags = ("--poses", posed.write(tmp_path / "poses.txt", poses.encode()))
    with pytest.raises(UserError, match=message):
        run_predict(jump, jump / "samples" / "scene.npz", *flags, "--out", tmp_path / "orbit.gif")
    assert not (tmp_path / "orbit.gif").exists()


def test_a_bare_model_takes_its_baseline_from_the_held_out_data(jump, tmp_path, capsys):
    JUMP.from_pretrained(jump).save_pretrained(tmp_path / "model")
    np.savez(tmp_path / "0.npz", images=np.zeros((6, 16, 16, 3)), camera=np.ones((6, 5)))
    flags = ("--init-from", tmp_path / "model", "--val-data", tmp_path / "0.npz")
    assert scored(tmp_path / "out", *flags)["scores"]["baseline/mse"] == 0
    assert "the baseline comes from --val-data" in capsys.readouterr().err


def test_an_orbit_keeps_to_the_side_that_the_cameras_are_on(jump, tmp_path):
    from data.scenes.synthetic import RenderedScenes

    scene = RenderedScenes("blocks", "val", 1, posed.SIZE).scene(0)
    np.savez(file := tmp_path / "scene.npz", images=scene.images, cameras=scene.cameras)
    run_predict(jump, file, "--frames", 8, "--views", 3, "--out", tmp_path / "views")
    cameras = np.loadtxt(tmp_path / "views" / "cameras.txt")
    np.testing.assert_allclose(cameras, scene.cameras[::-1], atol=1e-3)
