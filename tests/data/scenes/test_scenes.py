"""Tests of the readers of posed scenes, the sampling of their views, and the ray caster."""

import json
import os
import pickle
from io import BytesIO

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

from common.errors import UserError
from common.sampling import keyed_rng
from common.viewpoints import camera_axes, encode_cameras, look_along, orbit_cameras
from data.scenes import dataset, tfrecord
from data.scenes.base import ReadConfig
from data.scenes.dataset import BuiltInOptions, SceneData
from data.scenes.discover import find_scenes
from data.scenes.ray_caster import CUBE, CYLINDER, SPHERE, Solids, cast_rays, hit_surface
from data.scenes.sampling import ViewFormat, context_range, held_out_views, training_views
from data.scenes.synthetic import KINDS, render, shepard_metzler
from data.scenes.tfrecord import masked_crc, parse_example
from tests.support import posed
from tests.support.posed import SIZE, rooms
from tests.support.scenes import colmap_scene

VALID = {"images": np.zeros((3, 8, 8, 3), "u1"), "camera": np.zeros((3, 5))}
FORM = ViewFormat(SIZE, 3, 3, 5)


def open_data(path, val=None, **reading):
    """The `SceneData` for `--data path`, and for `--val-data val` if that is given."""
    return SceneData(str(path), val and str(val), ReadConfig(SIZE, **reading), BuiltInOptions())


def everything(path, size=SIZE):
    """Read all scenes of the training split at `path`, or of all the data if it has no split."""
    scenes = find_scenes(str(path), ReadConfig(size)).train()
    return [scenes.scene(index) for index in range(len(scenes))]


def pixels(scene):
    return np.stack([scene.images[view] for view in range(len(scene.cameras))])


LAYOUTS = [posed.tfrecords, posed.scene_files, posed.batches, posed.hdf5, posed.archives]
LAYOUTS += [posed.nerf_folders, posed.hub, posed.hub_arrays]


@pytest.mark.parametrize("write", LAYOUTS, ids=lambda write: write.__name__)
def test_every_layout_round_trips_and_can_be_pickled_for_a_worker(write, tmp_path):
    scenes = rooms(5)
    spec = write(tmp_path / "data", scenes) or tmp_path / "data"
    for ours, theirs in zip(everything(spec), scenes, strict=True):
        np.testing.assert_array_equal(pixels(ours), theirs.images)
        np.testing.assert_allclose(ours.cameras, theirs.cameras, atol=1e-5)
    samples = pickle.loads(pickle.dumps(training_views(open_data(spec), FORM, (2,), 1)))
    assert samples.sample(3, keyed_rng(0))["context"].images.shape == (2, *SIZE, 3)


def test_the_real_scenes_are_the_same_from_records_and_from_converted_files(real_data):
    records, files = (everything(real_data / "gqn" / form) for form in ("tfrecord", "scenes"))
    assert [pixels(scene).sum() for scene in records] == [1_734_621, 2_177_990]
    first = [-1.237325, 1.023605, -2.921022, 0.691150, 1.068141]
    np.testing.assert_allclose(records[0].cameras[0], first, atol=1e-6)
    for a, b in zip(records, files, strict=True):
        np.testing.assert_array_equal(pixels(a), pixels(b))
        np.testing.assert_array_equal(a.cameras, b.cameras)


def test_the_ray_caster_matches_the_real_scenes(real_data):
    cells = [[112, 111, 110, 100, 0], [100, 110, 111, 11, 1]]
    hues = [[0.908, 0.792, 0.779, 0.200, 0.896], [0.373, 0.749, 0.479, 0.362, 0.476]]
    for real, codes, colours in zip(everything(real_data / "gqn"), cells, hues, strict=True):
        grid = np.array([[*map(int, f"{code:03d}")] for code in codes])  # the digits are x, y, z
        layout = shepard_metzler(grid, np.array(colours), real.cameras)
        [ours], _ = render(KINDS["shepard-metzler-5"], [layout], (64, 64))
        stored = np.stack([Image.open(BytesIO(posed.encoded(x, "JPEG"))) for x in ours])
        psnr, psnr_as_jpeg = (
            -10 * np.log10(np.square(x / 255 - pixels(real) / 255).mean()) for x in (ours, stored)
        )
        assert psnr >= 29 and psnr_as_jpeg > 34.5


@pytest.mark.parametrize("cubes", [5, 7])
def test_a_shepard_metzler_shape_is_a_walk_seen_from_a_sphere(cubes):
    for seed in range(20):
        solids, cameras, _ = KINDS[f"shepard-metzler-{cubes}"].lay_out(keyed_rng(seed))
        assert len(np.unique(solids.centre.round(3), axis=0)) == cubes
        np.testing.assert_allclose(np.abs(np.diff(solids.centre, axis=0)).sum(1), 1 / 6, atol=1e-6)
        np.testing.assert_allclose(cameras[:, :3], -10 / 3 * camera_axes(cameras)[0], atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "side_depth", "side_normal", "top_depth"),
    [
        (SPHERE, 5 - 0.8, (-0.8, 0.6, 0), 5 - 0.8),
        (CYLINDER, 5 - 0.8, (-0.8, 0.6, 0), 4),
        (CUBE, 5 - 2**0.5 + 0.6, (-(0.5**0.5), 0.5**0.5, 0), 4),
    ],
)
def test_rays_hit_each_solid_at_the_analytic_depth_and_normal(
    shape, side_depth, side_normal, top_depth
):
    fields = (shape, (0, 0, 0), 1, np.pi / 4, (1, 0, 0))
    solids = Solids(*(np.array([[x]]) for x in fields))
    origin = np.float32([(-5, 0.6, 0), (0, 0.6, 5), (-5, 2, 0), (5, 0, 0)]).T[:, None, :, None]
    along = np.float32([(1, 0, 0), (0, 0, -1), (1, 0, 0), (1, 0, 0)]).T[:, None, :, None]
    hits = cast_rays(solids, origin, along)
    np.testing.assert_allclose(hits.depth.ravel(), [side_depth, top_depth, np.inf, np.inf], 1e-5)
    normals = hit_surface(solids, hits, origin, along).normal.T
    top_normal = (0, 0.6, 0.8) if shape == SPHERE else (0, 0, 1)
    np.testing.assert_allclose(normals, [side_normal, top_normal], atol=1e-5)


def test_rooms_have_the_expected_fraction_of_object_pixels():
    assert np.mean([scene.masks > 0 for scene in rooms(300)]) == pytest.approx(0.18, abs=0.015)


def test_checksums_and_examples_are_those_of_tensorflow():
    assert masked_crc(b"123456789") == (0xC78AB0E5).to_bytes(4, "little")
    for packed in (True, False):
        features = parse_example(posed.example([b"a" * 300, b""], [1.5, -2], packed))
        assert [*map(bytes, features["frames"])] == [b"a" * 300, b""]
        assert features["cameras"].tolist() == [1.5, -2]


def damaged_records(folder):
    """Write six scenes, of which 1 and 3 are corrupt and 5 is truncated, and return all six."""
    scenes = rooms(6)
    records = [*map(bytearray, posed.records_of(scenes))]
    records[1][100] ^= 1  # in the payload
    records[3][1] ^= 1  # in the length
    posed.write(folder / "1-of-1.tfrecord", b"".join(records)[:-10])
    return scenes


def test_truncated_and_corrupt_records_are_named_and_skipped_at_every_start(tmp_path, caplog):
    scenes = damaged_records(tmp_path)
    for _ in range(2):
        caplog.clear()
        for ours, index in zip(everything(tmp_path), [0, 2, 4], strict=True):
            np.testing.assert_array_equal(ours.cameras, scenes[index].cameras)
        for words in ["fails its checksum", "is corrupt", "is cut short", "3 damaged records"]:
            assert words in caplog.text
        assert "1-of-1.tfrecord: the record at byte" in caplog.text


def test_a_large_dataset_skips_corrupt_scenes_on_reading(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(tfrecord, "_MAX_CHECKED_BYTES", 0)
    monkeypatch.setattr(dataset, "_MAX_CHECKED_SCENES", 0)
    scenes = damaged_records(tmp_path)
    data = open_data(tmp_path, tmp_path)
    sample = training_views(data, FORM, (2,), 1).sample(1, keyed_rng(0))
    assert sample["targets"].cameras[0].tolist() in scenes[2].cameras.tolist()
    assert [*map(held_out_views(data, FORM, 3).usable, range(4))] == [True, False, True, True]
    assert caplog.text.count("fails its checksum") == 1


def test_the_index_is_made_once_and_again_when_a_file_changes(tmp_path, monkeypatch):
    posed.tfrecords(tmp_path, rooms(5))
    assert len(everything(tmp_path)) == 5
    scanned, scan = [], tfrecord.scan_records
    monkeypatch.setattr(tfrecord, "scan_records", lambda p, w: scanned.append(p.name) or scan(p, w))
    posed.write(tmp_path / "2-of-2.tfrecord", posed.records_of(rooms(1))[0])
    assert len(everything(tmp_path)) == 3
    assert scanned == ["2-of-2.tfrecord"]


def test_only_the_sampled_images_are_decoded(tmp_path, monkeypatch):
    posed.tfrecords(tmp_path, rooms(5))
    samples, decoded, read = training_views(open_data(tmp_path), FORM, (2,), 1), [], Image.open
    monkeypatch.setattr(Image, "open", lambda file: decoded.append(1) or read(file))
    samples.sample(0, keyed_rng(0))
    assert len(decoded) == 3


class Hostile:
    """An object that creates a folder if it is unpickled without restrictions."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_stray_and_hostile_files_are_skipped_and_run_nothing(tmp_path, caplog):
    folder = tmp_path / "data"
    posed.scene_files(folder, rooms(3))
    posed.write(folder / "notes.txt", b"hello")
    posed.write(folder / "7.pt", posed.saved(Hostile(tmp_path / "made")))
    posed.write(folder / "8.pt", posed.saved({"weight": torch.zeros(1)}))
    posed.write(folder / "9.pt.gz", (folder / "1.pt.gz").read_bytes()[:-50])
    posed.write(folder / "0.pt.gz", b"the gunzipped copy is the one that is read")
    data = open_data(folder)
    assert (len(data.train.scenes), len(data.val.scenes)) == (2, 1)
    assert all(words in caplog.text for words in ("7.pt", "8.pt", "9.pt.gz", "skipped 3 scenes"))
    assert not (tmp_path / "made").exists()


def test_the_sketch_forks_files_give_sketches_as_context_and_a_class(tmp_path):
    scenes = rooms(3)
    posed.sketches(tmp_path, scenes)
    scene = everything(tmp_path)[2]
    np.testing.assert_array_equal(scene.images, scenes[2].images[..., :1])
    np.testing.assert_array_equal(scene.context_images, 255 - scenes[2].images[..., :1])
    np.testing.assert_allclose(scene.cameras[:, 5], 3.001627)
    data = open_data(tmp_path, channels=3, context_channels=2)
    sample = training_views(data, ViewFormat(SIZE, 3, 2, 6), (1,), 1).sample(0, keyed_rng(0))
    assert (sample["context"].images.shape[3], sample["targets"].images.shape[3]) == (2, 3)


def test_a_split_is_the_datas_own_or_every_ninth_scene(tmp_path):
    scenes = rooms(20)
    posed.archives(tmp_path / "plain", scenes)
    data = open_data(tmp_path / "plain")
    names = [[s.name(i).split("/")[-1] for i in range(len(s))] for s, _ in (data.train, data.val)]
    assert names == [[f"{i}.npz" for i in range(20) if i not in (8, 17)], ["8.npz", "17.npz"]]

    posed.tfrecords(tmp_path / "deepmind" / "jaco" / "train", scenes[:7])
    posed.tfrecords(tmp_path / "deepmind" / "jaco" / "test", scenes[7:10])
    posed.hdf5(tmp_path / "mulmon" / "gqn-jaco", scenes[:7], "gqn_jaco_train.h5")
    posed.hdf5(tmp_path / "mulmon" / "gqn-jaco", scenes[7:10], "gqn_jaco_test.h5")
    posed.archives(tmp_path / "own" / "rooms_train", scenes[:7])
    posed.archives(tmp_path / "own" / "rooms_test", scenes[7:10])
    for data in (open_data(tmp_path / name) for name in ("deepmind", "mulmon", "own")):
        assert (len(data.train.scenes), len(data.val.scenes)) == (7, 3)


@pytest.mark.parametrize("own_split", [False, True])
def test_one_scene_is_held_out_by_views(own_split, tmp_path):
    [scene] = rooms(1)
    if own_split:
        posed.transforms(tmp_path, scene, name="transforms_train.json", views=range(4))
        posed.transforms(tmp_path, scene, name="transforms_test.json", views=[4, 5])
    else:
        posed.transforms(tmp_path, scene)
    data, held_out = open_data(tmp_path), {4, 5} if own_split else {5}

    def view_indices(views):
        return {np.abs(scene.cameras - camera).sum(1).argmin() for camera in views.cameras}

    train, val = training_views(data, FORM, (2,), 1), held_out_views(data, FORM, 3, data.others)
    train_samples = [train.sample(0, keyed_rng(seed)) for seed in range(30)]
    seen = set().union(
        *(view_indices(views) for sample in train_samples for views in sample.values())
    )
    assert seen == set(range(6)) - held_out
    samples = [val.sample(index, keyed_rng(0)) for index in range(len(val))]
    assert set().union(*(view_indices(s["targets"]) for s in samples)) == held_out
    assert all(view_indices(s["context"]) <= seen and "wrong_context" not in s for s in samples)


def test_no_target_is_ever_among_the_context_even_in_a_small_scene(tmp_path):
    scenes = rooms(4)
    posed.archives(tmp_path, scenes)
    np.savez(tmp_path / "1.npz", images=scenes[1].images[:2], camera=scenes[1].cameras[:2])
    samples, counts = training_views(open_data(tmp_path), FORM, (1, 9), None), set()
    for step in range(60):
        sample = samples.for_step(step, keyed_rng(step)).sample(step % 3, keyed_rng("sample", step))
        context, targets = (sample[role].cameras[:, 3].tolist() for role in ("context", "targets"))
        assert not set(context) & set(targets)
        assert step % 3 == 1 or len({*context, *targets}) == 6
        counts.add((len(context), len(targets)))
    assert counts == {(context, 6 - context) for context in range(1, 6)}


def test_validation_views_follow_the_protocol(tmp_path):
    scenes = rooms(4)
    posed.archives(tmp_path, scenes)
    data = open_data(tmp_path, tmp_path)
    sample = held_out_views(data, FORM, 3, data.others).sample(1, keyed_rng(0))
    np.testing.assert_array_equal(sample["context"].cameras, scenes[1].cameras[:3])
    np.testing.assert_array_equal(sample["targets"].cameras, scenes[1].cameras[3:])
    np.testing.assert_array_equal(sample["wrong_context"].cameras, scenes[3].cameras[:3])
    np.testing.assert_array_equal(sample["wrong_camera"], scenes[1].cameras[4])


def test_the_originals_context_sizes_are_inferred_from_the_views_per_scene():
    most = {
        arch: [context_range(n, arch)[1] for n in (10, 11, 300, 15)] for arch in ("gqn", "jump")
    }
    assert most == {"gqn": [5, 7, 20, 14], "jump": [9, 6, 19, 14]}


def test_a_tilted_and_distant_world_is_set_upright(tmp_path):
    [scene], world = rooms(1), np.eye(4)
    world[:3] = np.c_[50 * Rotation.from_rotvec([1, 2, 0.5]).as_matrix(), [900, -40, 7]]
    [ours] = everything(posed.transforms(tmp_path, scene, world))
    np.testing.assert_allclose(ours.cameras[:, 4], scene.cameras[:, 4], atol=0.01)
    np.testing.assert_allclose(
        np.ptp((ours.cameras - scene.cameras)[:, 3] % (2 * np.pi)), 0, 0, 0.01
    )
    np.testing.assert_allclose(ours.cameras[:, :3], -10 / 3 * camera_axes(ours.cameras)[0], 0, 1e-3)


def test_a_colmap_scene_looks_at_its_origin_and_loses_only_its_bad_image(tmp_path, caplog):
    colmap_scene(tmp_path, count=5)
    min((tmp_path / "images").iterdir()).write_bytes(b"cut")
    [scene] = everything(tmp_path)
    assert pixels(scene).shape == (4, *SIZE, 3)
    assert "skipped 1 view" in caplog.text
    np.testing.assert_allclose(
        scene.cameras[:, :3], -10 / 3 * camera_axes(scene.cameras)[0], 0, 0.4
    )


def test_transparent_images_are_composited_over_white(tmp_path):
    posed.transforms(tmp_path, rooms(1)[0])
    Image.new("RGBA", (40, 30), (9, 9, 9, 0)).save(tmp_path / "images" / "r_0.png")
    assert (everything(tmp_path)[0].images[0] == 255).all()


def test_the_real_clevr_scene_matches_the_original_loader(real_data):
    [scene] = everything(real_data / "mulmon")
    assert pixels(scene).mean() / 255 == pytest.approx(0.5681, abs=5e-5)
    poses = encode_cameras(torch.tensor(scene.cameras[:2]), "azimuth")
    np.testing.assert_allclose(poses, [(-0.2455, -0.6563, 0), (-0.0038, -0.0875, 0)], atol=5e-5)
    listed = json.loads((real_data / "mulmon/clevr_aug/clevr_aug_test.json").read_text())
    by_depth = [0, *np.add(listed["scenes"][0]["depth_orders"][0], 1)]
    assert np.bincount(scene.masks[0].ravel())[by_depth].tolist() == [3418, 237, 271, 106, 64]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": np.zeros((3, 8, 8, 3), "u1"), "camera": np.zeros((4, 5))}, "has 3 images, but"),
        ({"images": np.zeros((3, 8, 8, 9), "u1"), "camera": np.zeros((3, 5))}, r"not \(views, h"),
        ({"images": np.full((3, 8, 8, 3), 300.0), "camera": np.zeros((3, 5))}, "0..1 or 0..255"),
        ({"images": np.zeros((3, 8, 8, 3), "u1"), "camera": np.full((3, 5), np.nan)}, "not finite"),
        (VALID | {"masks": np.ones((3, 8, 8, 3))}, r"not \(views, height, width\) labels"),
        (VALID | {"masks": np.zeros((3, 4, 8))}, "not of its images' size"),
        (VALID | {"camera": np.zeros((3, 4, 4))}, "holds no rotation"),
        ({"pictures": np.zeros(3)}, "should have images and camera, but has pictures"),
        ({"images": np.array([None])}, "cannot read"),
    ],
)
def test_a_bad_scene_is_refused_with_its_name(arrays, message, tmp_path):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(UserError, match=message) as error:
        open_data(tmp_path).train  # noqa: B018
    assert "bad.npz" in str(error.value)


def test_deepminds_order_of_sine_and_cosine_is_a_choice():
    camera = torch.tensor([1, 2, 3, np.pi / 2, 0.0])
    for encoding, angles in [("cos-sin", [0, 1, 1, 0]), ("sin-cos", [1, 0, 0, 1])]:
        np.testing.assert_allclose(encode_cameras(camera, encoding, 2), [2, 4, 6, *angles], 0, 1e-6)


@pytest.mark.parametrize("views", [1, 3, 6])
def test_an_orbit_stays_on_the_ring_of_a_rooms_cameras(views):
    cameras = rooms(1)[0].cameras
    path = orbit_cameras(cameras[:views], cameras[0], cameras[:, 3] - cameras[0, 3])
    if views == 1:  # one line of sight: the orbit is about its nearest point to the origin
        np.testing.assert_allclose(path[:, 2:], cameras[:, 2:], atol=1e-4)
    else:
        np.testing.assert_allclose(path, cameras, atol=1e-4)


def test_an_orbit_follows_cameras_whose_world_has_y_up():
    cameras = KINDS["shepard-metzler-5"].lay_out(keyed_rng(0)).cameras
    np.testing.assert_allclose(
        look_along(cameras[:, :3], -cameras[:, :3])[:, 4], cameras[:, 4], 0, 1e-3
    )
    cameras[:, :3] = cameras[:, [1, 2, 0]]
    path = orbit_cameras(cameras, cameras[0], np.linspace(0, 6, 9))
    np.testing.assert_allclose(path[:, 1], cameras[0, 1], atol=1e-4)
    np.testing.assert_allclose(np.linalg.norm(path[:, :3], axis=1), 10 / 3, atol=1e-4)


def test_a_scenes_test_views_stay_out_of_training_and_in_its_world(tmp_path):
    [scene], y_up = rooms(1), np.eye(4)[[1, 2, 0, 3]]
    train, test = (tmp_path / "lego" / f"transforms_{split}.json" for split in ("train", "test"))
    posed.transforms(train.parent, scene, y_up, train.name, range(4))
    posed.transforms(test.parent, scene, y_up, test.name, [4, 5])
    posed.archives(tmp_path / "other", rooms(2))
    cameras = everything(train.parent)[0].cameras
    np.testing.assert_array_equal(everything(test)[0].cameras, cameras[4:])
    for paths in [(train.parent, test), (train, test), (train.parent, tmp_path / "other")]:
        sampled = open_data(*paths).train.scenes.draw(0, keyed_rng(0))
        np.testing.assert_array_equal(sampled.cameras, cameras[:4])
    assert len(open_data(train, test).val.scenes) == 2

    flat = (y_up @ posed.matrices(scene.cameras)).reshape(6, 16)
    np.savez(tmp_path / "flat.npz", images=scene.images, cameras=flat)
    np.testing.assert_allclose(everything(tmp_path / "flat.npz")[0].cameras, cameras, atol=1e-4)


def test_a_small_dataset_drops_a_scene_whose_images_do_not_decode(tmp_path, caplog):
    records = posed.records_of(rooms(3))
    records.append(posed.record(posed.example([b"junk"] * 2, np.zeros((2, 5)))))
    posed.write(tmp_path / "1-of-1.tfrecord", b"".join(records))
    assert open_data(tmp_path).val.scenes.name(0).endswith("scene 2")
    assert "scene 3 is not an image" in caplog.text
