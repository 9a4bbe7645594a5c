"""Turned photographs, other pose conventions, and object masks as datasets store them."""

import json

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from common.errors import UserError
from data.colmap import find_reconstruction
from data.scenes.base import ReadConfig
from data.scenes.discover import find_scenes
from data.scenes.masks import VOID
from data.scenes.photos import world_frame_at
from data.scenes.sampling import ViewFormat, held_out_objects
from evaluation.object_metrics import ari, matched_miou, overlap_table
from tests.data.scenes.test_scenes import everything, open_data, pixels
from tests.support import posed
from tests.support.posed import SIZE, rooms
from tests.support.scenes import colmap_scene, write_model

QUARTER_TURN = np.array([[0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])


def rewrite_poses(folder, change):
    content = json.loads((folder / "transforms.json").read_text())
    for view, frame in enumerate(content["frames"]):
        frame["transform_matrix"] = change(np.array(frame["transform_matrix"]), view).tolist()
    (folder / "transforms.json").write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("turns", "exif"),
    [
        ([1] * 6, True),
        ([2] * 6, True),
        ([3, 0, 1, 2, 3, 3], True),
        ([0, 0, 2, 0, 0, 1], False),
        ([1] * 6, False),
        ([3] * 6, False),
    ],
)
def test_turned_photographs_give_upright_views(tmp_path, turns, exif):
    scene = rooms(1)[0]
    posed.transforms(tmp_path, scene)
    for view, turn in enumerate(turns):
        image = Image.fromarray(np.rot90(scene.images[view], turn))
        tags = image.getexif()
        tags[ExifTags.Base.Orientation] = [1, 6, 3, 8][turn * exif]
        image.save(tmp_path / f"images/r_{view}.png", exif=tags)
    rewrite_poses(tmp_path, lambda x, view: x @ np.linalg.matrix_power(QUARTER_TURN, turns[view]))
    [read] = everything(tmp_path)
    assert np.array_equal(pixels(read), scene.images)
    assert np.allclose(np.cos(read.cameras - scene.cameras), 1, atol=1e-4)


def test_steep_views_of_which_half_are_sideways_find_the_vertical(real_data):
    vertical = world_frame_at(real_data / "twoview" / "buddha").rotation[2]
    assert vertical == pytest.approx([0, -0.98, 0.17], abs=0.07)  # the statue then stands upright


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x, _: x, None),
        (lambda x, _: x * (1, -1, -1, 1), "OpenCV"),
        (lambda x, _: x * (-1, 1, 1, 1), "mirrored"),
        (lambda x, _: np.linalg.inv(x), "world-to-camera"),
        (lambda x, _: x[:, [2, 0, 1, 3]], "another convention"),
        (lambda x, _: x[:, [1, 2, 0, 3]], "another convention"),
    ],
)
def test_another_pose_convention_is_named(tmp_path, caplog, change, words):
    rewrite_poses(posed.transforms(tmp_path, rooms(1)[0]), change)
    everything(tmp_path)
    assert words in caplog.text if words else not caplog.text


def test_a_transposed_matrix_is_refused(tmp_path):
    rewrite_poses(posed.transforms(tmp_path, rooms(1)[0]), lambda x, _: x.T)
    with pytest.raises(UserError, match="frame 0 is transposed"):
        everything(tmp_path)


@pytest.mark.parametrize("binary", [False, True])
def test_the_largest_colmap_model_is_taken_and_the_others_are_named(tmp_path, caplog, binary):
    colmap_scene(tmp_path, 4, place="sparse/1", binary=binary)
    write_model(tmp_path / "sparse/0", ["0.png", "1.png"], binary=binary)
    assert len(everything(tmp_path)[0].cameras) == 4
    assert f"not {tmp_path / 'sparse/0'} (2 images)" in caplog.text
    assert find_reconstruction(tmp_path / "sparse/0") == tmp_path / "sparse/0"


LABELS = np.zeros(SIZE, np.uint8)
LABELS[2:6, 2:6], LABELS[8:12, 8:13] = 1, 2
OUTLINED = LABELS.copy()
OUTLINED[6, 2:6] = VOID
ONE_HOT = np.arange(3)[:, None, None] == LABELS


def validation_masks(path):
    data = open_data(path, posed=False)
    sample = held_out_objects(data, ViewFormat(SIZE, 3, 3, 0), 0).sample(0, None)
    assert sample["objects"] == 2
    return sample["masks"][-1]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"masks/{}.png": np.uint8([[64] * 3, [0, 9, 200], [200, 9, 0]])[LABELS]}, LABELS),
        ({"masks/{}.png": np.uint8([128, 170, 255])[LABELS]}, LABELS),
        ({"masks/{}.png": np.uint8([0, 128, 255])[LABELS]}, LABELS),
        ({"masks/{}.png": OUTLINED}, OUTLINED),
        ({"masks/{}/1.png": ONE_HOT[1], "masks/{}/2.png": ONE_HOT[2]}, LABELS),
        ({"images/{}_mask_1.png": ONE_HOT[1], "images/{}_mask_2.png": ONE_HOT[2]}, LABELS),
    ],
)
def test_mask_images_give_a_background_objects_and_void(tmp_path, files, expected):
    for i in range(3):
        for name, values in {"images/{}.png": LABELS + i, **files}.items():
            posed.write(tmp_path / name.format(f"scene{i}"), posed.encoded(values))
    assert np.array_equal(validation_masks(tmp_path), expected)


@pytest.mark.parametrize(
    ("masks", "expected"),
    [
        (ONE_HOT, LABELS),
        (ONE_HOT[1:, ..., None] * np.uint8(255), LABELS),
        (np.moveaxis(ONE_HOT[1:], 0, -1).astype("float32"), LABELS),
        (np.uint8([0, 128, 255])[LABELS], LABELS),
        (OUTLINED.astype("int8"), OUTLINED),
    ],
)
@pytest.mark.parametrize("files", [1, 3])
def test_archives_need_no_camera_and_may_have_a_mask_for_each_object(
    tmp_path, masks, expected, files
):
    for i in range(files):
        images = np.full((4, *SIZE, 3), i, np.uint8)
        np.savez(tmp_path / f"{i}.npz", images=images, masks=np.stack([masks] * 4))
    assert np.array_equal(validation_masks(tmp_path), expected)
    with pytest.raises(UserError, match="should have images and camera"):
        find_scenes(str(tmp_path), ReadConfig(SIZE)).train().scene(0)


def test_void_pixels_are_not_scored():
    table = overlap_table(torch.tensor(OUTLINED[None]), torch.tensor(LABELS[None]), 3, 3)
    assert table.sum() == LABELS.size - 4
    assert ari(table) == matched_miou(table) == 1
