"""Rendered photographs of a textured corner, and their poses in the layouts that we read."""

import struct
from functools import cache

import cv2
import h5py
import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

from models.matching.estimators import Pose

WIDTH, HEIGHT, FOCAL = 320, 240, 300.0
PINHOLE = ("PINHOLE", [FOCAL, FOCAL, WIDTH / 2, HEIGHT / 2])
NUMBERS = {"SIMPLE_PINHOLE": 0, "PINHOLE": 1, "SIMPLE_RADIAL": 2, "RADIAL": 3, "OPENCV": 4}
NUMBERS |= {"OPENCV_FISHEYE": 5, "FULL_OPENCV": 6, "FOV": 7, "RADIAL_FISHEYE": 9}


def pose(number):
    """World to camera, on an arc about the corner."""
    rotation = Rotation.from_euler("yxz", [7 * number - 10, 3 * (-1) ** number, number], True)
    return rotation.as_matrix(), np.array([0.05 * number, 0, 4])


@cache
def _texture(seed):
    rng = np.random.default_rng(seed)
    layers = [cv2.resize(rng.random((n, n)), (768, 768), interpolation=2) for n in (40, 110)]
    return (255 * sum(layers) / 2).clip(0, 255).astype(np.uint8)


def render(rotation, translation, k1=0.0, seed=0):
    """The surface is z = -0.8 |x|, a corner that opens towards the cameras."""
    x, y = np.meshgrid(np.arange(WIDTH) + 0.5 - WIDTH / 2, np.arange(HEIGHT) + 0.5 - HEIGHT / 2)
    points = distorted = np.stack([x, y], axis=-1) / FOCAL
    for _ in range(30 if k1 else 0):
        points = distorted / (1 + k1 * np.square(points).sum(-1, keepdims=True))
    rays, eye = np.dstack([points, np.ones_like(x)]) @ rotation, -rotation.T @ translation
    reaches = [-(eye @ normal) / (rays @ normal) for normal in ([0.8, 0, 1], [-0.8, 0, 1])]
    hits = eye + rays * np.min([np.where(r > 0, r, 1e3) for r in reaches], axis=0)[..., None]
    places = (hits[..., :2] * 110 + 384).astype(np.float32)
    return Image.fromarray(cv2.remap(_texture(seed), places, None, 1, None, cv2.BORDER_REFLECT))


def write_model(folder, names, camera=PINHOLE, binary=False, points=None):
    """COLMAP's files. `points` has the numbers of the points that each image shows."""
    folder.mkdir(parents=True, exist_ok=True)
    (model, parameters), lines, records = camera, ["# images"], []
    for i, name in enumerate(names):
        rotation, translation = pose(i)
        values = [*np.roll(Rotation.from_matrix(rotation).as_quat(), 1), *translation]
        seen = [*points[i], -1] if points else []
        lines += [f"{i + 5} {' '.join(map(str, values))} 3 {name}"]
        lines += [" ".join(f"1.5 2.5 {point}" for point in seen)]
        records += [struct.pack("<I7dI", i + 5, *values, 3), name.encode(), b"\0"]
        records += [struct.pack("<Q", len(seen)), *(struct.pack("<2dq", 1, 2, p) for p in seen)]
    if binary:
        head = struct.pack("<QIiQQ", 1, 3, NUMBERS[model], WIDTH, HEIGHT)
        (folder / "cameras.bin").write_bytes(head + np.array(parameters, "<f8").tobytes())
        (folder / "images.bin").write_bytes(struct.pack("<Q", len(names)) + b"".join(records))
    else:
        numbers = " ".join(map(str, parameters))
        (folder / "cameras.txt").write_text(f"# cameras\n3 {model} {WIDTH} {HEIGHT} {numbers}\n")
        (folder / "images.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return folder


def write_photographs(folder, count, k1=0.0, seed=0):
    folder.mkdir(parents=True)
    for i in range(count):
        render(*pose(i), k1, seed).save(folder / f"{i}.png")
    return [f"{i}.png" for i in range(count)]


def colmap_scene(folder, count=3, k1=0.0, seed=0, place="sparse/0", **model):
    names = write_photographs(folder / "images", count, k1, seed)
    camera = ("SIMPLE_RADIAL", [FOCAL, WIDTH / 2, HEIGHT / 2, k1]) if k1 else PINHOLE
    write_model(folder / place, names, camera, **model)
    return folder


def raw_scene(folder, visibility):
    """One split of a scene in OANet's raw layout."""
    names = write_photographs(folder / "images", len(visibility))
    for i, row in enumerate(visibility):
        with h5py.File(folder / f"calibration_{i}.h5", "w") as file:
            rotation, translation = pose(i)
            file["K"], file["imsize"] = np.diag([FOCAL, FOCAL, 1]), [[WIDTH, HEIGHT]]
            file["R"], file["T"] = rotation, translation[None]
        np.savetxt(folder / f"vis_{i}.txt", row)
    lists = {
        "images": "images/{}.png",
        "calibration": "calibration_{}.h5",
        "visibility": "vis_{}.txt",
    }
    for name, pattern in lists.items():
        (folder / f"{name}.txt").write_text("\n".join(map(pattern.format, range(len(names)))))
    return folder


TRUE_POSE = Pose(Rotation.from_rotvec([0, 0.3, 0]).as_matrix(), np.array([-0.96, 0, 0.28]))


def exact_matches(count, relief=1.0, noise=0.0, pose=TRUE_POSE, seed=0):
    """Normalised matches of points near a plane, with Gaussian noise."""
    rng = np.random.default_rng(seed)
    points = rng.uniform(-1, 1, (count, 3)) * (1.5, 1.5, relief) + (0, 0, 4)
    views = points, points @ pose.rotation.T + pose.translation
    return np.hstack([x[:, :2] / x[:, 2:] for x in views]) + rng.normal(0, noise, (count, 4))
