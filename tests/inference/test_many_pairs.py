"""Folders of pairs, other matchers' files, the export for COLMAP, and doubtful poses."""

import json
import shutil

import h5py
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from scipy.spatial.transform import Rotation

import predict
from common.epipolar import epipolar_distance
from common.errors import UserError
from data.pairs import PairData
from data.pairs.pairing import PairSelection
from inference.matching import estimate_pose
from models.matching.estimators import Pose
from models.matching.pose import pose_errors
from tests.inference.test_matching import TRUTH, pose_error, save_accepting_model
from tests.support.running import call, metrics
from tests.support.scenes import FOCAL, HEIGHT, TRUE_POSE, WIDTH, colmap_scene, exact_matches, pose

LAYOUTS = ["hloc", "old hloc", "challenge", "superglue"]
POINTS = np.random.default_rng(0).uniform(-1, 1, (120, 3))


def keypoints(number):
    """Where a camera of the test scene sees POINTS, in an order of its own."""
    rotation, translation = pose(number)
    seen = np.roll(POINTS, number, axis=0) @ rotation.T + translation
    return FOCAL * seen[:, :2] / seen[:, 2:] + ((WIDTH - 1) / 2, (HEIGHT - 1) / 2)


def store_matches(scene, layout="hloc", prefix="", scale=1.0, pairs=((2, 0), (0, 1), (1, 2))):
    """Write the true matches of some pairs. The first ten keypoints are left unmatched."""
    with h5py.File(scene / "feats.h5", "w") as features, h5py.File(scene / "m.h5", "w") as matches:
        for number in range(3):
            name, points = f"{prefix}{number}.png", (keypoints(number) + 0.5) * scale - 0.5
            if layout == "challenge":
                features[name] = points
            else:
                features[f"{name}/keypoints"] = points.astype(np.float32)
                features[f"{name}/image_size"] = [round(WIDTH * scale), round(HEIGHT * scale)]
        for a, b in pairs:
            rows = np.arange(len(POINTS))
            partners = np.where(rows < 10, -1, (rows - a + b) % len(POINTS)).astype(np.int16)
            names = (f"{prefix}{x}.png".replace("/", "-") for x in (a, b))
            key = ("_" if layout == "old hloc" else "/").join(names)
            if layout == "superglue":
                arrays = {"keypoints0": keypoints(a), "keypoints1": keypoints(b)}
                np.savez(scene / f"{a}_{b}_matches.npz", **arrays, matches=partners)
            elif layout == "challenge":
                matches[key] = np.c_[rows, partners][10:]
            else:
                matches[f"{key}/matches0"] = partners
                matches[f"{key}/matching_scores0"] = np.full(len(rows), 0.75, np.float16)


@pytest.fixture
def scene(tmp_path):
    return colmap_scene(tmp_path / "scene")


@pytest.fixture
def model(tmp_path):
    return save_accepting_model(tmp_path / "model", ratio="auto", mutual="auto")


@pytest.fixture
def run(model, tmp_path, monkeypatch):
    """Return a function that runs `predict.py` on a folder, and reads the poses by their images."""
    monkeypatch.setattr(predict, "print_messages", lambda: None)

    def run(*args):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        predict.main([*map(str, [model, *args, "--out", tmp_path / "out"])])
        return read_poses(tmp_path)

    return run


def read_poses(tmp_path):
    lines = map(json.loads, (tmp_path / "out/poses.jsonl").read_text().splitlines())
    return {" ".join(line["images"]): line for line in lines}


def exported_matches(folder):
    """COLMAP's matches as pixels, by the line that names their images."""
    found = {}
    for block in (folder / "matches.txt").read_text().strip().split("\n\n"):
        names, *rows = block.splitlines()
        halves = []
        for name, indices in zip(names.split(), np.loadtxt(rows, int).T, strict=True):
            header, *lines = (folder / f"features/{name}.txt").read_text().splitlines()
            table = np.loadtxt(lines)
            assert header == f"{len(table)} 128" and table.shape[1] == 132
            assert len(set(indices)) == len(indices)
            halves.append(table[indices, :2])
        found[names] = np.hstack(halves)
    return found


def test_a_folder_gives_each_pair_the_pose_that_it_has_alone(run, model, scene, tmp_path):
    poses = run(scene, "--keypoints", 300)
    assert list(poses) == ["0.png 1.png", "0.png 2.png", "1.png 2.png"]
    alone = estimate_pose(model, scene / "images/0.png", scene / "images/2.png", keypoints=300)
    assert poses["0.png 2.png"]["R"] == alone.R.tolist()
    assert pose_error(poses["0.png 2.png"]) < 2 and alone.confidence > 0.9
    exported = exported_matches(tmp_path / "out/colmap")
    assert list(exported) == list(poses) and len(exported["0.png 2.png"]) > 50
    offsets = exported["0.png 2.png"][:, None] - 0.5 - alone.matches[alone.inliers]
    assert np.abs(offsets).max(axis=2).min(axis=1).max() < 1e-3
    with pytest.raises(UserError, match="already exists"):
        predict.main([*map(str, [model, scene, "--out", tmp_path / "out"])])


@pytest.mark.parametrize(
    "text",
    [
        "2.png 0.png\n",
        "first,second\r\n2.png,0.png\r\n,\r\n",
        'pairs\n"2.png";;"0.png"',
        "images/2.png\timages/0.png\t0.9",
    ],
)
def test_a_list_of_pairs_is_read_as_people_save_it(run, scene, tmp_path, text):
    store_matches(scene)
    (tmp_path / "list.csv").write_text(text)
    assert list(run(tmp_path / "list.csv", scene)) == ["2.png 0.png"]


def test_an_unreadable_image_costs_only_its_own_pairs(run, scene, tmp_path):
    (scene / "images/1.png").write_text("no image")
    with pytest.raises(UserError, match=r"2 pairs could not be read.*1\.png"):
        run(scene, "--keypoints", 300)
    assert ["error" in line for line in read_poses(tmp_path).values()] == [True, False, True]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_stored_matches_serve_prediction_and_training(run, scene, layout):
    store_matches(scene, layout, scale=0.5 if layout == "hloc" else 1)
    assert len(run(scene)) == 3
    (scene / "pairs.txt").write_text("0.png 2.png")  # stored the other way round
    [result] = run(scene).values()
    assert pose_error(result) < 0.01 and len(result["inliers"]) == result["matches"] == 110
    assert run(scene, "--ignore-match-files", "--keypoints", 300)["0.png 2.png"]["matches"] == 300

    def training_pairs(**choice):
        return PairData(None, str(scene), val_choice=PairSelection(9, **choice)).val

    assert len(training_pairs(ignore_match_files=True).sample(0).matches) > 200
    shutil.rmtree(scene / "images")  # training needs only the cameras
    assert len(training_pairs(ignore_list=True)) == 3
    pair = training_pairs().sample(0)
    assert len(pair.matches) == 110 and pair.distances.max() < 1e-10
    assert (pair.ratios is not None and (pair.ratios == 0.25).all()) == ("hloc" in layout)


def test_the_default_recipe_trains_on_scenes_that_have_only_stored_matches(tmp_path):
    for name, layout in zip("abc", ["hloc", "superglue", "challenge"], strict=True):
        store_matches(colmap_scene(tmp_path / "data" / name), layout)
        shutil.rmtree(tmp_path / "data" / name / "images")
    flags = "--preset", "small", "--steps", 2, "--width", 16, "--data", tmp_path / "data"
    call("train_matching", *flags, "--out", tmp_path / "run")
    assert metrics(tmp_path / "run")[-1]["val/auc5_ransac"] > 99


def test_two_images_are_looked_up_in_hlocs_files_by_the_ends_of_their_paths(model, scene):
    store_matches(scene, prefix="images/")
    images, files = (
        [scene / f"images/{x}.png" for x in (0, 2)],
        [scene / "m.h5", scene / "feats.h5"],
    )
    predict.main([*map(str, [model, *images, *files, "--out", scene / "pose.json"])])
    assert pose_error(json.loads((scene / "pose.json").read_text())) < 0.01
    with pytest.raises(UserError, match="needs one file with its keypoints"):
        estimate_pose(model, *images, matches=files[:1])
    store_matches(scene, prefix="images/", pairs=[(0, 1)])
    with pytest.raises(UserError, match="named after two of the images"):
        estimate_pose(model, *images, matches=files)


def test_ambiguous_or_mismatched_files_of_matches_are_named(run, scene):
    store_matches(scene)
    shutil.copy(scene / "m.h5", scene / "other.h5")
    with pytest.raises(UserError, match=r"m\.h5 and .*other\.h5 all hold matches"):
        run(scene)
    with h5py.File(scene / "other.h5", "r+") as file:
        file["0.png/1.png/matches0"][20] = 999
    with pytest.raises(UserError, match="counts more keypoints than"):
        run(scene, scene / "other.h5", scene / "feats.h5")


@pytest.mark.parametrize("orientation", [2, 3, 6, 7, 8])
def test_hloc_and_colmap_have_stored_pixels_whatever_the_exif(run, scene, tmp_path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    for path in (scene / "images").iterdir():
        Image.open(path).copy().save(path, exif=exif)
    store_matches(scene, pairs=[(0, 2)])
    [result] = run(scene).values()
    assert len(result["inliers"]) == 110
    assert np.trace(result["R"]) == pytest.approx(np.trace(TRUTH.rotation))
    exported = exported_matches(tmp_path / "out/colmap")["0.png 2.png"]
    assert np.sort(exported[:, 0]) == pytest.approx(np.sort(keypoints(0)[10:, 0]) + 0.5, abs=1e-3)


def with_outliers(matches, count=150):
    return np.vstack([matches, np.random.default_rng(1).uniform(-0.4, 0.4, (count, 4))])


def test_listed_inliers_lie_within_the_threshold_of_the_pose(model):
    matches = with_outliers(exact_matches(150, noise=2e-4))
    matches[:20, 3] += 0.005  # five pixels off
    found = estimate_pose(model, matches=matches, normalised=True)
    distances = epipolar_distance(torch.from_numpy(matches), torch.from_numpy(found.E)).numpy()
    assert found.inliers.tolist() == np.flatnonzero(distances < found.inlier_threshold).tolist()
    assert found.inlier_threshold < 4e-6 and found.inliers.min() >= 20 and len(found.inliers) > 120
    assert found.confidence > 0.9 and not found.warnings


def test_a_plane_a_rival_and_chance_are_each_warned_of(model):
    other = Pose(Rotation.from_rotvec([0.3, 0, 0.5]).as_matrix(), np.array([0, 0.96, 0.28]))
    rival = exact_matches(60, noise=1e-5, pose=other, seed=1)
    cases = {
        "the scene is flat": with_outliers(exact_matches(100, relief=0, noise=2e-4)),
        "fits the matches nearly as well": np.vstack([exact_matches(61, noise=1e-5), rival]),
        "may be chance": with_outliers(np.empty((0, 4))),
    }
    for warning, matches in cases.items():
        found = estimate_pose(model, matches=matches, normalised=True)
        assert any(warning in x for x in found.warnings), found.warnings
        assert "flat" in warning or found.confidence < 0.6


def test_matches_too_few_for_the_network_still_give_a_pose(tmp_path):
    model = save_accepting_model(tmp_path, keep_share=0.5)
    found = estimate_pose(model, matches=exact_matches(25), normalised=True)
    assert max(pose_errors(Pose(found.R, found.t), TRUE_POSE)) < 0.01
    with pytest.raises(UserError, match="too few matches"):
        estimate_pose(model, matches=exact_matches(25), normalised=True, robust=False)
