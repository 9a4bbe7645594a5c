"""Ray-cast scenes, written in each of the layouts that we read."""

import gzip
import json
import struct
import sys
from collections import namedtuple
from io import BytesIO
from unittest import mock

import h5py
import numpy as np
import torch
from PIL import Image

from common.viewpoints import camera_axes
from data.scenes.synthetic import RenderedScenes
from data.scenes.tfrecord import masked_crc

SIZE = (16, 16)
Scene = namedtuple("Scene", ["frames", "cameras"], module="__main__")


def rooms(count, size=SIZE):
    pool = RenderedScenes("rooms", "train", count, size)
    return [pool.scene(index) for index in range(count)]


def encoded(pixels, kind="PNG"):
    Image.fromarray(pixels).save(buffer := BytesIO(), kind, quality=95)
    return buffer.getvalue()


def field(number, content):
    length, head = len(content), [number << 3 | 2]
    while length > 127:
        head, length = [*head, length & 127 | 128], length >> 7
    return bytes([*head, length]) + content


def example(frames, cameras, packed=True):
    values = np.asarray(cameras, "<f4").ravel()
    floats = field(1, values.tobytes()) if packed else b"".join(b"\r" + v.tobytes() for v in values)
    features = {b"cameras": field(2, floats)}
    features[b"frames"] = field(1, b"".join(field(1, frame) for frame in frames))
    return field(1, b"".join(field(1, field(1, k) + field(2, v)) for k, v in features.items()))


def record(payload):
    length = struct.pack("<Q", len(payload))
    return length + masked_crc(length) + payload + masked_crc(payload)


def records_of(scenes):
    return [record(example([*map(encoded, s.images)], s.cameras)) for s in scenes]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def saved(stored, **how):
    with mock.patch.object(sys.modules["__main__"], "Scene", Scene, create=True):
        torch.save(stored, buffer := BytesIO(), **how)
    return buffer.getvalue()


def tfrecords(folder, scenes):
    for number, part in enumerate([scenes[:2], scenes[2:]], 1):
        write(folder / f"{number}-of-2.tfrecord", b"".join(records_of(part)))


def scene_files(folder, scenes):
    for number, scene in enumerate(scenes):
        frames = np.array([*map(encoded, scene.images)], object)
        old = number % 2  # torch's container before 1.6, gzipped
        content = saved(Scene(frames, scene.cameras[None]), _use_new_zipfile_serialization=not old)
        write(folder / f"{number}.pt{'.gz' * old}", gzip.compress(content) if old else content)


def batches(folder, scenes):
    for number, part in enumerate([scenes[:3], scenes[3:]]):
        stored = [(np.array(s.images), np.array(s.cameras)) for s in part]
        write(folder / f"1-of-1-{number:02d}.pt.gz", gzip.compress(saved(stored)))


def sketches(folder, scenes):
    for number, scene in enumerate(scenes):
        renders = torch.tensor(scene.images).permute(0, 3, 1, 2)[:, None] / 255
        cameras = torch.tensor(np.c_[scene.cameras, [3001627] * 6]).float()[:, None]
        stored = [[[*map(list, zip(x, cameras, strict=True))]] for x in (1 - renders, renders)]
        write(folder / f"{number}.pt", saved(stored))


def seven(cameras):
    yaw, pitch = cameras[:, 3], cameras[:, 4]
    return np.c_[cameras[:, :3], np.cos(yaw), np.sin(yaw), np.cos(pitch), np.sin(pitch)]


def hdf5(folder, scenes, name="0001.h5"):
    folder.mkdir(parents=True, exist_ok=True)
    with h5py.File(folder / name, "w") as file:
        file["images"] = [scene.images for scene in scenes]
        file["viewpoints"] = [seven(scene.cameras) for scene in scenes]


def archives(folder, scenes):
    folder.mkdir(parents=True, exist_ok=True)
    for number, scene in enumerate(scenes):
        np.savez(folder / f"{number}.npz", images=scene.images / 255, camera=scene.cameras)


def matrices(cameras):
    forward, right, up = camera_axes(cameras.astype(float))
    top = np.stack([right, up, -forward, cameras[:, :3]], axis=2)
    return np.concatenate([top, np.tile([0, 0, 0, 1], (len(top), 1, 1))], axis=1)


def transforms(folder, scene, world=None, name="transforms.json", views=range(6)):
    frames = []
    for view in views:
        write(folder / "images" / f"r_{view}.png", encoded(scene.images[view]))
        matrix = (np.eye(4) if world is None else world) @ matrices(scene.cameras)[view]
        frames.append({"file_path": f"./images/r_{view}", "transform_matrix": matrix.tolist()})
    (folder / name).write_text(json.dumps({"camera_angle_x": 0.96, "frames": frames}))
    return folder


def nerf_folders(folder, scenes):
    for number, scene in enumerate(scenes):
        transforms(folder / f"scene {number}", scene)


def hub(folder, scenes):
    import datasets

    images = [[{"bytes": encoded(x), "path": None} for x in scene.images] for scene in scenes]
    rows = {"images": images, "cameras": [scene.cameras.tolist() for scene in scenes]}
    table = datasets.Dataset.from_dict(rows).cast_column("images", datasets.List(datasets.Image()))
    folder.mkdir(parents=True, exist_ok=True)
    table.to_parquet(folder / "train.parquet")
    return f"hf:{folder}"


def hub_arrays(folder, scenes):
    import datasets

    rows = {"frames": [np.array(scene.images) for scene in scenes]}
    rows["poses"] = [matrices(scene.cameras) for scene in scenes]
    datasets.Dataset.from_dict(rows).save_to_disk(folder)
    return f"hf:{folder}"


def clevr_lists(root, scenes, split):
    """MulMON's layout, in which a view's labels count the objects from the nearest."""
    records = []
    for number, scene in enumerate(scenes):
        objects = len(scene.factors)
        orders = [np.roll(np.arange(objects), view) for view in range(len(scene.cameras))]
        labels = [np.r_[0, np.argsort(o) + 1][m] for o, m in zip(orders, scene.masks, strict=True)]
        path = f"clevr_mv/data/{split}_{number}.npy"  # an archive, whatever its name says
        images = np.pad(scene.images, [(0, 0)] * 3 + [(0, 1)], constant_values=255)
        np.savez(buffer := BytesIO(), images=images, masks=np.float32(labels)[..., None])
        write(root / path, buffer.getvalue())
        plain = {"shape": "cube", "color": "red", "material": "metal", "size": "large"}
        records.append(
            {
                "data_path": path,
                "camera": {"location": scene.cameras[:, :3].tolist()},
                "depth_orders": [order.tolist() for order in orders],
                "objects": [plain | {"3d_coords": row[:3].tolist()} for row in scene.factors],
            }
        )
    content = {"info": {}, "num_views": len(scenes[0].cameras), "scenes": records}
    (root / "clevr_mv" / f"clevr_mv_{split}.json").write_text(json.dumps(content))
