"""Tests of `predict.py` with SGA-Net: intrinsics, match files and degenerate motion."""

import json
import shutil
from dataclasses import astuple

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from scipy.spatial.transform import Rotation

import predict
from common.errors import UserError
from data.colmap import read_reconstruction
from data.pairs.discover import find_pair_scenes
from data.pairs.match_files import read_matches
from data.pairs.synthetic import SyntheticPairs
from data.transforms import read_views
from inference.intrinsics import calibrate_image
from models import SGANet, SGANetConfig
from models.matching.pose import Pose, pose_errors, rotation_angle
from tests.support.scenes import (
    FOCAL,
    HEIGHT,
    WIDTH,
    colmap_scene,
    pose,
    render,
    write_model,
    write_photographs,
)

ROTATION = pose(2)[0] @ pose(0)[0].T
TRUTH = Pose(ROTATION, pose(2)[1] - ROTATION @ pose(0)[1])
PAIR = SyntheticPairs("test", 1, 400).pair(0)
INLIERS = PAIR.matches[PAIR.distances < 1e-5].double().numpy()


def save_accepting_model(folder, keep_share=1, **settings):
    """Save a model that accepts every match, so that tests exercise only the code around it."""
    torch.manual_seed(0)
    model = SGANet(SGANetConfig(8, 1, 4, keep_share=keep_share, **settings))
    model.head.weight.data.zero_()
    model.head.bias.data.fill_(1)
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Return a function that runs `predict.py` and reads the JSON that it writes."""
    monkeypatch.setattr(predict, "print_messages", lambda: None)

    def run(*args, **settings):
        model, out = save_accepting_model(tmp_path / "model", **settings), tmp_path / "pose.json"
        predict.main([*map(str, [model, *args, "--out", out, "--overwrite"])])
        return json.loads(out.read_text())

    return run


@pytest.fixture
def photographs(tmp_path):
    for number in (0, 2):
        render(*pose(number)).save(tmp_path / f"{number}.png")
    return tmp_path / "0.png", tmp_path / "2.png"


def pose_error(result, truth=TRUTH):
    """Return the larger of the rotation and translation errors, in degrees."""
    assert np.dot(result["t"], truth.translation) > 0
    return max(pose_errors(Pose(np.array(result["R"]), np.array(result["t"])), truth))


def test_two_photographs_give_their_pose_inliers_and_a_plot(run, photographs, tmp_path):
    result = run(*photographs, "--intrinsics", FOCAL)
    assert pose_error(result) < 2 and result["warnings"] == []
    assert np.array(result["E"]) == pytest.approx(np.cross(result["t"], result["R"], axis=0))
    points = np.array(result["inlier_points"])
    assert len(points) == len(result["inliers"]) > 200
    lines = np.column_stack([points[:, :2], np.ones(len(points))]) @ np.array(result["F"]).T
    residuals = (lines[:, :2] * points[:, 2:]).sum(1) + lines[:, 2]
    assert np.abs(residuals / np.hypot(*lines[:, :2].T)).max() < 3
    assert Image.open(tmp_path / "pose.png").width > 2 * WIDTH


def test_cameras_come_from_a_reconstruction_around_the_photographs_or_a_named_one(run, tmp_path):
    scene = colmap_scene(tmp_path / "scene", k1=-0.25, binary=True)
    inside = [scene / "images" / name for name in ("0.png", "2.png")]
    result = run(*inside)
    assert pose_error(result) < 2 and result["cameras"][0]["source"] == "COLMAP"
    copies = [shutil.copy(path, tmp_path) for path in inside]
    assert run(*copies, "--colmap", scene) == result


@pytest.mark.parametrize("plane", [False, True])
def test_exif_gives_the_focal_length_and_rotates_the_image(run, photographs, plane):
    tag, exif = ExifTags.Base, Image.Exif()
    exif[tag.Orientation] = 6
    exif[ExifTags.IFD.Exif] = (
        {tag.FocalLength: 6.0, tag.FocalPlaneXResolution: 2540.0, tag.ExifImageWidth: 2 * WIDTH}
        if plane
        else {tag.FocalLengthIn35mmFilm: 32}
    )
    Image.open(photographs[0]).transpose(Image.Transpose.ROTATE_90).save(photographs[0], exif=exif)
    exif[tag.Orientation] = 1
    Image.open(photographs[1]).copy().save(photographs[1], exif=exif)
    result = run(*photographs)
    camera = result["cameras"][0]
    assert (camera["source"], camera["width"], camera["height"]) == ("EXIF", WIDTH, HEIGHT)
    assert camera["fx"] == pytest.approx(FOCAL, rel=0.02)
    assert pose_error(result) < 3


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_colmap_camera_is_rotated_with_its_image(tmp_path, orientation):
    write_model(
        tmp_path / "sparse", ["a.png"], ("OPENCV", [300, 280, 150, 130, -0.1, 0.02, 0.01, -0.02])
    )
    pixels, exif = np.zeros((HEIGHT, WIDTH), np.uint8), Image.Exif()
    pixels[20, 290], exif[ExifTags.Base.Orientation] = 255, orientation
    Image.fromarray(pixels).save(tmp_path / "a.png", exif=exif)
    camera, _, upright = calibrate_image(tmp_path / "a.png", (), "", None)
    ray = camera.normalise(np.argwhere(upright[..., 0])[:, ::-1])[0]
    x, y = read_reconstruction(tmp_path / "sparse")[0].camera.normalise([[290, 20]])[0]
    turned = [(x, y), (-x, y), (-x, -y), (x, -y), (y, x), (-y, x), (-y, -x), (y, -x)]
    assert ray == pytest.approx(turned[orientation - 1])


def test_a_few_clean_matches_are_not_pruned_away_and_very_many_are_sampled(run, tmp_path, caplog):
    truth = Pose(PAIR.rotation.double().numpy(), PAIR.translation.double().numpy())
    np.save(tmp_path / "a.npy", INLIERS[:50])
    result = run(tmp_path / "a.npy", "--normalised", "--max-matches", 32, keep_share=0.5)
    assert pose_error(result, truth) < 3 and len(result["inliers"]) > 45
    assert "sees 32 of the 50" in caplog.text and "chance" not in caplog.text


def test_matches_and_intrinsics_that_do_not_fit_the_images_are_noticed(
    run, photographs, tmp_path, caplog
):
    for scale in (1, 2000):
        np.save(tmp_path / "a.npy", (INLIERS + 0.5) * scale)
        with pytest.raises(UserError, match="does not fit images of 320x240"):
            run(*photographs, tmp_path / "a.npy")
    run(*photographs, "--intrinsics", 600, 320, 240)
    assert "Are the intrinsics for another size" in caplog.text


def test_a_guessed_focal_length_gives_a_warning(run, photographs, caplog):
    assert run(*photographs)["cameras"][1]["source"] == "guess"
    assert "guessing 384 pixels" in caplog.text


@pytest.mark.parametrize("degrees", [0, 8])
def test_views_without_a_baseline_give_a_rotation_and_no_translation(run, photographs, degrees):
    turn = Rotation.from_euler("y", degrees, degrees=True).as_matrix()
    render(*(turn @ part for part in pose(0))).save(photographs[1])
    result = run(*photographs, "--intrinsics", FOCAL)
    assert (result["t"], result["E"]) == (None, None)
    assert rotation_angle(turn.T @ np.array(result["R"])) < 0.1
    assert ("a rotation alone" if degrees else "the same view") in result["warnings"][0]


def test_unrelated_images_give_a_warning_and_blank_ones_an_error(run, photographs):
    render(*pose(2), seed=5).save(photographs[1])
    assert "may be chance" in run(*photographs, "--keypoints", 300)["warnings"][-1]
    Image.new("RGB", (50, 40)).save(photographs[1])
    with pytest.raises(UserError, match="too few matches"):
        run(*photographs)


def test_matches_from_another_matcher_work_in_pixels_or_normalised(run, tmp_path):
    truth = Pose(PAIR.rotation.double().numpy(), PAIR.translation.double().numpy())
    np.save(tmp_path / "a.npy", np.vstack([np.full(4, np.nan), INLIERS]))
    np.savetxt(tmp_path / "b.csv", INLIERS * (500, 500, 700, 700) + 300, delimiter=",")
    first = run(tmp_path / "a.npy", "--normalised", "--no-robust")
    cameras = ("--intrinsics", 500, 300, 300, "--intrinsics2", 700, 700, 300, 300)
    second = run(tmp_path / "b.csv", *cameras, fundamental=True)
    assert pose_error(first, truth) < 3 and pose_error(second, truth) < 3
    assert first["inliers"][0] == 1
    for flags, message in [((), "need their cameras"), (["--normalised"], "focal lengths from")]:
        with pytest.raises(UserError, match=message):
            run(tmp_path / "b.csv", *flags)
    with pytest.raises(UserError, match="the matches have no ratios"):
        run(tmp_path / "a.npy", "--normalised", ratio="input")


def test_all_formats_of_match_files_give_the_same_matches(tmp_path):
    table, back = INLIERS[:5].round(3), np.arange(5)[::-1]
    first, second = np.vstack([table[:, :2], [[9, 9]]]), table[back, 2:]
    np.savez(tmp_path / "a.npz", keypoints0=first, keypoints1=second, matches=[*back, -1])
    np.savez(tmp_path / "b.npz", keypoints0=first, keypoints1=second, matches=np.c_[:5, back])
    np.savez(tmp_path / "c.npz", mkpts0=table[:, :2], mkpts1=table[:, 2:])
    np.save(tmp_path / "d.npy", table.reshape(5, 2, 2))
    np.savetxt(tmp_path / "e.txt", table, header="x1 y1 x2 y2", comments="", newline="\r\n")
    lines = (";".join(map(str, row)).replace(".", ",") for row in table)
    (tmp_path / "f.csv").write_text("\n".join(lines), encoding="utf-8-sig")
    lines = (f"{i},{x1},{x2},{y1},{y2},sure" for i, (x1, y1, x2, y2) in enumerate(table))
    (tmp_path / "g.csv").write_text("\n".join([",x_1,x_2,y_1,y_2,score", *lines]))
    for name, header, end in [
        ("empty-notes", "match id,x1,y1,x2,y2,my notes", ","),
        ("closing-comma", "id,x1,y1,x2,y2", ","),
        ("untitled-numbers", "x1,y1,x2,y2", ""),
    ]:
        lines = (",".join(map(str, [i, *row])) + end for i, row in enumerate(table))
        (tmp_path / f"{name}.csv").write_text("\n".join([header, *lines]))
    for path in tmp_path.iterdir():
        assert read_matches(path).ratios is None
        assert read_matches(path).pixels == pytest.approx(table), path


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.txt", "1 2 3 4\n1 2 x 4", "line 2"),
        ("m.txt", "1 2 3 4\n1 2 3", "line 2: 3 cells, where others have 4"),
        ("m.csv", "1,000,2,3,4\n1,2,3,4\n1,2,3,4", "line 1: 5 cells, where others have 4"),
        ("m.csv", "x1,y1,x2,y2,ratio\n1,2,3,4,", "line 2: a cell is empty"),
        ("m.txt", "id x1 y1 x2 y2 notes\n0 1 2 3 4", "6 titles, but 5 cells"),
        ("m.txt", "1 2 3", "Expected one row per match"),
        ("m.txt", "", "too few matches"),
        ("m.npz", "not an archive", "neither an array nor an archive"),
    ],
)
def test_a_bad_file_of_matches_is_named_and_leaves_nothing(run, tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        run(tmp_path / name, "--normalised")
    assert not list(tmp_path.glob("*pose*"))


def test_the_plot_needs_overwrite_to_replace_a_file_and_never_replaces_an_input(
    photographs, tmp_path
):
    args = [*map(str, [save_accepting_model(tmp_path / "model"), *photographs, "--out"])]
    with pytest.raises(UserError, match="would replace"):
        predict.main([*args, str(tmp_path / "0.json"), "--overwrite"])
    (tmp_path / "mine.png").write_text("mine")
    with pytest.raises(UserError, match="already exists"):
        predict.main([*args, str(tmp_path / "mine.json")])


def test_a_transforms_scene_gives_intrinsics_and_pairs(run, tmp_path):
    frames = []
    for name in write_photographs(tmp_path / "scene/images", 3):
        rotation, translation = pose(int(name[0]))
        to_world = np.c_[rotation.T * (1, -1, -1), -rotation.T @ translation]
        frames.append({"file_path": f"images/{name}", "transform_matrix": to_world.tolist()})
    content = {"camera_angle_x": 2 * np.arctan(WIDTH / 2 / FOCAL), "frames": frames}
    (tmp_path / "scene/transforms.json").write_text(json.dumps(content))
    expected = read_reconstruction(write_model(tmp_path / "sparse", ["0.png", "1.png", "2.png"]))
    for view, other in zip(read_views(tmp_path / "scene"), expected, strict=True):
        assert np.allclose(astuple(view.camera)[:6], astuple(other.camera)[:6])
        assert np.allclose(view.rotation, other.rotation) and np.allclose(view.centre, other.centre)
    result = run(tmp_path / "scene/images/0.png", tmp_path / "scene/images/2.png")
    assert pose_error(result) < 3 and not result["warnings"]
    [scene] = find_pair_scenes(str(tmp_path / "scene"))
    assert scene.name == "scene"


def test_matches_from_smaller_copies_are_warned_of_in_the_result(run, photographs, tmp_path):
    points = run(*photographs, "--intrinsics", FOCAL)["inlier_points"]
    for factor in 1, 0.8:
        np.save(tmp_path / "m.npy", np.array(points) * factor)
        warnings = run(*photographs, tmp_path / "m.npy", "--intrinsics", FOCAL)["warnings"]
        assert any("cover only the top left" in x for x in warnings) == (factor < 1)


@pytest.mark.parametrize(("millimetres", "is_odd"), [(35, False), (300, True), (4, True)])
def test_an_implausible_exif_focal_length_is_warned_of_in_the_result(
    run, photographs, millimetres, is_odd
):
    tags = Image.Exif()
    tags[ExifTags.IFD.Exif] = {ExifTags.Base.FocalLengthIn35mmFilm: millimetres}
    for path in photographs:
        Image.open(path).copy().save(path, exif=tags)
    assert any("unusual field of view" in x for x in run(*photographs)["warnings"]) == is_odd
