"""Reading COLMAP reconstructions: camera models, poses, folder layouts and bad files."""

import numpy as np
import pytest

from common.errors import UserError
from data.colmap import find_reconstruction, image_folder, read_reconstruction
from tests.support.scenes import pose, write_model

NAMES = ["a 1.jpg", "sub/é.jpg", "z.jpg"]
LENSES = {
    "SIMPLE_PINHOLE": {"f": 300},
    "PINHOLE": {"fx": 300, "fy": 310},
    "SIMPLE_RADIAL": {"f": 300, "k1": -0.2},
    "RADIAL": {"f": 300, "k1": -0.2, "k2": 0.05},
    "OPENCV": {"fx": 300, "fy": 310, "k1": -0.3, "k2": 0.1, "p1": 0.01, "p2": -0.02},
    "FULL_OPENCV": {"fx": 300, "fy": 310, "k1": -0.3, "k2": 0.1, "p1": 0.01, "p2": -0.02}
    | {"k3": 0.02, "k4": 0.03, "k5": -0.01, "k6": 0.04},
    "OPENCV_FISHEYE": {"fx": 300, "fy": 310, "k1": -0.1, "k2": 0.02, "k3": 0.01, "k4": -0.01},
    "RADIAL_FISHEYE": {"f": 300, "k1": 0.0, "k2": 0.0},
}


def colmap_pixels(model, lens, points):
    """Project normalised points to pixels, straight from the equations of COLMAP's models."""
    k1, k2, k3, k4, k5, k6 = (lens.get(f"k{i}", 0) for i in range(1, 7))
    p1, p2 = lens.get("p1", 0), lens.get("p2", 0)
    (u, v), r2 = points.T, np.square(points).sum(1)
    if "FISHEYE" in model:
        angle = np.arctan(np.sqrt(r2))
        scale = angle * np.polyval([k4, k3, k2, k1, 1], angle**2) / np.sqrt(r2)
    else:
        scale = np.polyval([k3, k2, k1, 1], r2) / np.polyval([k6, k5, k4, 1], r2)
    x = u * scale + 2 * p1 * u * v + p2 * (r2 + 2 * u * u)
    y = v * scale + 2 * p2 * u * v + p1 * (r2 + 2 * v * v)
    return np.stack([lens.get("fx", 300) * x + 161, lens.get("fy", 300) * y + 118], axis=1)


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("model", LENSES)
def test_a_camera_model_is_undistorted(tmp_path, model, binary):
    values, focals = list(LENSES[model].values()), 1 if "f" in LENSES[model] else 2
    parameters = [*values[:focals], 161, 118, *values[focals:]]
    views = read_reconstruction(write_model(tmp_path, NAMES, (model, parameters), binary))
    camera = views[0].camera
    points = np.random.default_rng(0).uniform(-0.55, 0.55, (50, 2))
    pixels = colmap_pixels(model, LENSES[model], points) - 0.5
    assert camera.normalise(pixels) == pytest.approx(points, abs=1e-6)
    assert camera.project(points) == pytest.approx(pixels, abs=1e-6)


def test_a_pixel_that_the_lens_model_cannot_reach_is_nan(tmp_path):
    write_model(tmp_path, NAMES, ("SIMPLE_RADIAL", [100, 160, 120, -0.5]))
    points = read_reconstruction(tmp_path)[0].camera.normalise([[0, 0], [170, 120]])
    assert np.isnan(points).all(axis=1).tolist() == [True, False]


@pytest.mark.parametrize("binary", [False, True])
def test_poses_names_and_points_are_read(tmp_path, binary):
    views = read_reconstruction(
        write_model(tmp_path, NAMES, binary=binary, points=[[4, 2], [], [7]])
    )
    assert [view.name for view in views] == NAMES
    assert [view.points.tolist() for view in views] == [[2, 4], [], [7]]
    for number, view in enumerate(views):
        assert view.rotation == pytest.approx(pose(number)[0])
        assert view.translation == pytest.approx(pose(number)[1])


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n\n", "\n").rstrip().encode(),
        lambda text: text.replace("\n", " \n\n").encode(),
    ],
)
def test_text_that_an_editor_has_touched_reads_the_same(tmp_path, change):
    for file in write_model(tmp_path, NAMES).iterdir():
        file.write_bytes(change(file.read_text(encoding="utf-8")))
    assert [view.name for view in read_reconstruction(tmp_path)] == NAMES


@pytest.mark.parametrize("place", ["sparse", "sparse/0", "colmap/sparse/0", "."])
def test_the_reconstruction_and_its_images_are_found(tmp_path, place):
    (tmp_path / "images").mkdir()
    model = write_model(tmp_path / place, NAMES)
    assert find_reconstruction(tmp_path) == find_reconstruction(model) == model
    assert image_folder(model) == tmp_path / "images"


@pytest.mark.parametrize("binary", [False, True])
def test_an_unknown_camera_model_is_refused_with_advice(tmp_path, binary):
    with pytest.raises(UserError, match="image_undistorter"):
        read_reconstruction(write_model(tmp_path, NAMES, ("FOV", [1, 1, 1, 1, 1]), binary))


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("cameras.txt", " 120.0", "", "cameras.txt, line 2: PINHOLE takes 4 parameters"),
        ("cameras.txt", "300.0", "0", "focal length must be above 0"),
        ("cameras.txt", "3 PIN", "4 PIN", "has camera 3"),
        ("images.txt", " 3 z.jpg", "", "images.txt, line 6"),
        ("images.txt", " 4.0 3 z", " nan 3 z", "the pose of z.jpg is not valid"),
        ("images.txt", "z.jpg", "a 1.jpg", "lists a 1.jpg twice"),
    ],
)
def test_a_bad_line_is_named(tmp_path, file, old, new, message):
    path = write_model(tmp_path, NAMES) / file
    path.write_text(path.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
    with pytest.raises(UserError, match=message):
        read_reconstruction(tmp_path)


def test_a_truncated_binary_file_is_refused_wherever_it_ends(tmp_path):
    path = write_model(tmp_path, NAMES, binary=True, points=[[1], [2], [3]]) / "images.bin"
    whole = path.read_bytes()
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(UserError, match="cut short"):
            read_reconstruction(tmp_path)
