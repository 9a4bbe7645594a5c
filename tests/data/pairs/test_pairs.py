"""Reading, splitting and augmenting datasets of image pairs."""

import pickle
import shutil

import datasets
import h5py
import numpy as np
import pytest
import torch
from PIL import Image

from common.errors import UserError
from data.pairs.base import PairDataset, PairSubset, stack_pairs, to_record
from data.pairs.dataset import Augmentation, PairData, TrainingPairs
from data.pairs.hdf5 import write_pairs
from data.pairs.pairing import PairSelection
from data.pairs.sift import SiftConfig, find_features
from data.pairs.synthetic import SyntheticPairs
from models.matching.sganet import SGANetConfig
from tests.support.scenes import colmap_scene, pose, raw_scene, render

SYNTHETIC = SyntheticPairs("test", 18, 100)


def opened(data, val_data=None, **settings):
    return PairData(
        data and str(data), val_data and str(val_data), sift=SiftConfig(300), **settings
    )


def names(pairs):
    return [pairs.name(i) for i in range(len(pairs))]


def labels(pairs):
    return [part.label for part in pairs.parts]


def confident_error(pair):
    """The median ground-truth epipolar distance of the most confident matches, in pixels."""
    return 300 * float(pair.distances[(pair.ratios < 0.6) & (pair.mutuals > 0)].median()) ** 0.5


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    root = tmp_path_factory.mktemp("scenes")
    colmap_scene(root / "scene2", k1=-0.25)
    colmap_scene(root / "scene10", seed=1, place="sparse", binary=True)
    colmap_scene(root / "train", seed=2)
    return root


@pytest.fixture
def scene(scenes, tmp_path):
    return shutil.copytree(scenes / "train", tmp_path / "scene")


def test_matches_of_colmap_scenes_lie_on_their_epipolar_lines(scenes):
    data = opened(scenes)
    assert (labels(data.train), labels(data.val)) == (["scene2", "scene10"], ["train"])
    assert len(data.train) == 12
    assert max(confident_error(data.train.sample(i)) for i in range(12)) < 0.5


def test_named_scenes_are_held_out_whole(scenes):
    data = opened(scenes, val_scenes=["scene2", "scene10/"])
    assert (labels(data.train), labels(data.val)) == (["train"], ["scene2", "scene10"])
    with pytest.raises(UserError, match=r"Did you mean scene2\?"):
        len(opened(scenes, val_scenes=["scen2"]).val)
    with pytest.raises(UserError, match="no scene is left"):
        len(opened(scenes, val_scenes=["scene2", "scene10", "train"]).train)


@pytest.mark.parametrize("place", ["scene2", "scene2/sparse", "scene2/sparse/0"])
def test_a_scene_that_is_given_as_val_data_is_not_trained_on(scenes, place):
    data = opened(scenes, scenes / place)
    assert (labels(data.train), labels(data.val)) == (["scene10", "train"], ["scene2"])


def test_no_second_copy_of_a_held_out_scene_is_trained_on(scenes, tmp_path, caplog):
    root = shutil.copytree(scenes, tmp_path / "data")
    shutil.copytree(root / "scene10", root / "scene2/dense")
    shutil.move(root / "train/sparse/0", root / "train/sfm")
    shutil.copytree(root / "train/sfm", root / "train/sfm_refined")
    h5py.File(root / "features.h5", "w").close()
    assert labels(opened(root).train) == ["scene2", "scene10"]
    assert "several reconstructions" in caplog.text and "features.h5" in caplog.text
    assert labels(opened(root, root / "scene2/dense").train) == ["scene10", "train"]
    with pytest.raises(UserError, match="inside --data"):
        opened(root).export(root / "exported")


def test_a_single_scene_is_split_by_image(scene, caplog):
    data = opened(scene)
    assert sorted(names(data.train)) == ["scene: 0.png 1.png", "scene: 1.png 0.png"]
    assert len(data.val) == 4
    assert "cannot be split by scene" in caplog.text


def test_a_pair_list_is_followed_unless_it_is_ignored(scene, scenes, caplog):
    (scene / "pairs.txt").write_text("# a comment\n2.png 0.png\n\n0.png 1.png 0 0 1.5\n")
    assert names(opened(None, scene).val) == ["scene: 2.png 0.png", "scene: 0.png 1.png"]
    assert (
        len(opened(scene, scenes / "scene2", choice=PairSelection(5, ignore_list=True)).train) == 5
    )
    (scene / "pairs.txt").write_text("0.png 1.png\n0.png 1.jpg\n")
    assert len(opened(None, scene).val) == 1
    assert "line 2: the reconstruction has no 1.jpg" in caplog.text
    (scene / "pairs.txt").write_text("0.jpg 1.jpg\n")
    with pytest.raises(UserError, match=r"Did you mean 0\.png"):
        len(opened(None, scene).val)


def test_pairs_are_chosen_by_shared_points_or_else_by_matching(tmp_path, scene):
    points = [range(20), range(5, 40), range(26, 60)]
    chosen = opened(None, colmap_scene(tmp_path / "s", points=points)).val
    assert sorted(names(chosen)) == ["s: 0.png 1.png", "s: 1.png 0.png"]
    render(*pose(1), seed=9).save(scene / "images/1.png")  # of something else
    assert sorted(names(opened(None, scene).val)) == ["scene: 0.png 2.png", "scene: 2.png 0.png"]


def test_a_scene_is_matched_once_and_again_when_it_changes(scene, caplog):
    for _ in range(2):
        assert len(opened(None, scene).val) == 6
    assert caplog.text.count("matching scene once") == 1
    (scene / "images/1.png").write_bytes(b"broken")
    for _ in range(2):  # the warning also comes from the cache
        caplog.clear()
        assert len(opened(None, scene).val) == 2
        assert "1.png is not an image" in caplog.text


def test_resized_images_keep_their_calibration_and_others_are_skipped(scene, caplog):
    for name, size in [("0.png", (640, 480)), ("2.png", (300, 300))]:
        Image.open(scene / "images" / name).resize(size).save(scene / "images" / name)
    pairs = opened(None, scene).val
    assert len(pairs) == 2
    assert confident_error(pairs.sample(0)) < 0.5
    assert "2.png is 300x300, but its camera is 320x240" in caplog.text


def test_keypoints_of_a_downsampled_image_are_in_full_resolution_pixels():
    small = render(*pose(0))
    large = small.resize((960, 720), Image.Resampling.BICUBIC)
    a, b = (
        find_features(np.asarray(p)[..., None], SiftConfig(200, 320)).pixels for p in (small, large)
    )
    assert np.median(np.linalg.norm(3 * a[:, None] + 1 - b, axis=-1).min(axis=1)) < 0.3


def test_raw_scenes_keep_their_split_and_their_test_scenes_apart(tmp_path):
    root, everything = tmp_path / "yfcc100m", np.full((3, 3), 99)
    raw_scene(root / "a/train", [[99, 51, 50], [0, 99, 0], [70, 0, 99]])
    raw_scene(root / "a/val", everything / 100)
    raw_scene(root / "b/train", everything)
    raw_scene(root / "b/test", everything)
    (tmp_path / "pairs").mkdir()
    published = tmp_path / "pairs/b-te-1000-pairs.pkl"
    published.write_bytes(pickle.dumps([(np.int64(2), 1)], protocol=2))

    data = opened(root, val_choice=PairSelection(4))
    assert sorted(names(data.train)) == [
        f"a: images/{i}.png images/{j}.png" for i, j in ["01", "20"]
    ]
    assert (labels(data.val), len(data.val)) == (["a"], 4)
    assert confident_error(data.train.sample(0)) < 0.5
    assert names(opened(root, val_scenes=["b"]).val) == ["b: images/2.png images/1.png"]
    published.write_bytes(pickle.dumps([range(2)]))
    with pytest.raises(UserError, match="could run code"):
        len(opened(root, val_scenes=["b"]).val)


def test_exported_files_have_oanets_layout_and_read_back(scenes, tmp_path):
    data = opened(scenes)
    data.export(tmp_path / "out")
    shapes = {"xs": (1, 300, 4), "ys": (300, 1), "Rs": (3, 3), "ts": (3, 1), "ratios": (300,)}
    shapes |= {"mutuals": (300,), "f1s": (1, 2), "f2s": (1, 2)}
    shapes |= dict.fromkeys(["cx1s", "cy1s", "cx2s", "cy2s"], (1,))
    with h5py.File(tmp_path / "out/pairs-train.hdf5") as file:
        assert {key: file[key]["11"].shape for key in file} == shapes
        assert {file[key]["0"].dtype.name for key in file} == {"float32"}
    for place in ("out", "out/pairs-train.hdf5"):
        again = opened(tmp_path / place)
        assert (len(again.train), len(again.val)) == (12, 6)
        assert all(map(torch.equal, again.train.sample(10), data.train.sample(10)))
    with pytest.raises(UserError, match="already exists"):
        data.export(tmp_path / "out")


@pytest.fixture
def file(tmp_path):
    write_pairs(tmp_path / "mine.h5", map(SYNTHETIC.pair, range(18)))
    return tmp_path / "mine.h5"


def test_a_file_without_a_split_holds_out_its_end_and_drops_non_finite_matches(file):
    with h5py.File(file, "r+") as stored:
        stored["xs/16"][0, 3, 1] = np.nan
        del stored["ys"]
    data = opened(file)
    assert names(data.val) == ["mine.h5 pair 16", "mine.h5 pair 17"]
    assert len(data.val.sample(0).matches) == 99
    assert data.train.sample(2).distances == pytest.approx(SYNTHETIC.pair(2).distances, abs=1e-5)
    with pytest.raises(UserError, match="have no ratios"):
        len(opened(file, needs=["ratios"]).train)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("xs/0", np.zeros((4, 100)), "xs should hold Nx4"),
        ("xs/0", np.full((100, 4), 300), "not pixels"),
        ("ys/0", np.zeros(7), "ys should hold 100"),
        ("Rs/0", np.ones((3, 3)), "not a rotation"),
        ("ts/0", np.zeros(3), "has no direction"),
        ("ts/0", None, "cannot read pair 0"),
        ("Rs", None, "no group Rs"),
    ],
)
def test_a_bad_record_is_named(file, key, value, message):
    with h5py.File(file, "r+") as stored:
        del stored[key]
        if value is not None:
            stored[key] = value
    with pytest.raises(UserError, match=message):
        opened(file).train.sample(0)


def test_a_hub_dataset_is_held_out_by_its_scene_column(tmp_path):
    rows = [to_record(SYNTHETIC.pair(i)) | {"scene": "abc"[i % 3]} for i in range(9)]
    rows = [{k: np.asarray(v).tolist() for k, v in row.items()} for row in rows]
    table = datasets.Dataset.from_list(rows).rename_column("xs", "points")
    table.to_parquet(tmp_path / "train.parquet")
    with pytest.raises(UserError, match="--columns xs=NAME"):
        len(opened(f"hf:{tmp_path}").train)
    data = opened(f"hf:{tmp_path}", columns=["xs=points"], val_scenes=["b"])
    assert (labels(data.train), len(data.val)) == (["a", "c"], 3)
    assert torch.equal(data.val.sample(1).matches, SYNTHETIC.pair(4).matches)


def test_a_folder_of_images_without_poses_is_refused(scene):
    with pytest.raises(UserError, match="reconstruct them with COLMAP"):
        len(opened(scene / "images").train)


def test_augmentation_preserves_inliers():
    pair = SYNTHETIC.pair(0)
    inliers = pair.distances < 1e-5
    for seed in range(8):
        augmented = Augmentation(True, 180, 15).apply(pair, np.random.default_rng(seed))
        assert not torch.allclose(augmented.matches, pair.matches)
        assert augmented.distances[inliers].max() < 5e-5
        assert augmented.rotation.det() == pytest.approx(1, abs=1e-5)
    corrupted = [Augmentation(spoil=1).apply(pair, np.random.default_rng(s)) for s in range(20)]
    assert 0.3 < np.mean([(p.distances[inliers] < 1e-5).float().mean() for p in corrupted]) < 0.7


def test_filters_drop_matches_and_a_short_pair_is_replaced_by_the_next(file, caplog):
    ratios = [torch.linspace(0.7, 1.5, 100), torch.linspace(0, 1, 100)]
    mutuals = torch.arange(100.0) % 2
    write_pairs(file, [SYNTHETIC.pair(0)._replace(ratios=r, mutuals=mutuals) for r in ratios])
    parts = opened(None, file).val.parts
    pairs = TrainingPairs(parts, SGANetConfig(ratio="filter", mutual="both").admitted, 32)
    assert torch.equal(pairs.sample(0).distances, SYNTHETIC.pair(0).distances[1:80:2])
    assert "skipping mine.h5 pair 0: 6 usable matches" in caplog.text
    with pytest.raises(UserError, match="no pair"):
        TrainingPairs(parts, pairs.admitted, 41).sample(0)


def test_only_longer_pairs_are_subsampled_and_their_labels_stay_aligned():
    long = PairDataset([PairSubset("", SYNTHETIC, [0])]).sample(0)
    short = long.select(torch.arange(40))
    batch = stack_pairs([long, short], 40, lambda: np.random.default_rng(0))
    assert torch.equal(batch.matches[1], short.matches)
    rows = torch.cdist(batch.matches[0], long.matches).argmin(dim=1)
    assert len(rows.unique()) == 40 and rows.max() >= 40
    assert torch.equal(batch.distances[0], long.distances[rows])
