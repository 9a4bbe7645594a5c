"""Files beyond the size limits are rejected by a process with little memory and CPU time."""

import gzip
import io
import json
import os
import resource
import struct
import subprocess
import sys
import zipfile
import zlib

import h5py
import numpy as np
import psutil
import pytest

from common.safe_load import read_json, read_torch_file, read_yaml, text_lines
from data.colmap import read_reconstruction
from data.images import read_image
from data.land.scan import scan_raster
from data.pairs.hdf5 import PairFile
from data.pairs.match_files import read_matches
from data.scenes.base import ReadConfig
from data.scenes.discover import find_scenes
from data.scenes.hdf5 import HDF5Scenes
from data.scenes.images import read_labels
from data.scenes.npz import read_npz_scene
from data.scenes.tfrecord import TFRecordScenes, masked_crc
from data.video.arrays import array_sources
from data.video.codec import VideoFile
from data.video.synthetic import read_idx_images
from models import VRNN, VRNNConfig
from tests.support import rasters, scenes
from tests.support.running import ROOT

SPARE_MEMORY, SPARE_SECONDS = 2**30, 60  # CPU time, so a busy machine does not count
CASES = {}


def case(name, read, message):
    """Register a test file: the decorated function writes it, and `read` must raise `message`."""

    def add(write):
        CASES[name] = write, read, message
        return write

    return add


def sparse(path, size, start=b""):
    path.write_bytes(start)
    os.truncate(path, size)


def png(side):
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    chunks = map(chunk, [header, b"IDAT" + zlib.compress(bytes(999)), b"IEND"])
    return lambda path: path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


case("large.png", read_image, "pixels in an image")(png(12_000))
case("huge.png", read_image, "pixels in an image")(png(90_000))
case("mask.png", lambda path: read_labels(path, "mask"), "pixels in an image")(png(90_000))
case("tile.png", lambda path: scan_raster(path, False), "may expand to")(png(90_000))


@case("wide.tif", lambda path: scan_raster(path, True), "pixels in a raster")
def _(path):
    with rasters.gdal_env() as rasterio:
        blocks = {"tiled": True, "blockxsize": 8192, "blockysize": 8192, "sparse_ok": True}
        rasterio.open(path, "w", "GTiff", 10**6, 10**6, 1, dtype="uint8", **blocks).close()


@case("large.y4m", VideoFile, "pixels in an image or a frame")
def _(path):
    path.write_bytes(b"YUV4MPEG2 W12000 H12000 F25:1 C420\nFRAME\n")


@case("frames.npy", array_sources, "pixels in an image or a frame")
def _(path):
    np.lib.format.open_memmap(path, "w+", "u1", (2, 20_000, 20_000))


@case("matches.npy", read_matches, "matches in a file")
def _(path):
    np.lib.format.open_memmap(path, "w+", "f4", (10**8, 4))


@case("pairs.hdf5", lambda path: PairFile(path).pair(0), "matches in a pair")
def _(path):
    with h5py.File(path, "w") as file:
        for key in ("xs", "Rs", "ts"):
            file.create_dataset(f"{key}/0", (1, 10**9, 4), "f4")


@case("scenes.h5", lambda path: HDF5Scenes([path]), "bytes in a scene")
@case("clips.h5", array_sources, "may expand to")
def _(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("images", (2, 10**6, 64, 64, 3), "f4")
        file.create_dataset("viewpoints", (2, 10**6, 5), "f4")


@case("digits-idx3-ubyte.gz", read_idx_images, "may expand to")
@case("scene.pt.gz", read_torch_file, "may expand to")
def _(path):
    path.write_bytes(gzip.compress(bytes(2**24)) * 100)


@case("scene.npz", read_npz_scene, "may expand to")
@case("weights.pth", read_torch_file, "may expand to")
def _(path):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("images.npy", bytes(1000))
        archive.filelist[0].file_size = 2**34
    path.write_bytes(content.getvalue())


@case("a.tfrecord", lambda path: TFRecordScenes([path]), "over the limit")
def _(path):
    length = struct.pack("<Q", 2**31)
    sparse(path, 2**31 + 16, length + masked_crc(length))


@case("zeros.tfrecord", lambda path: TFRecordScenes([path]), "corrupt")
def _(path):
    sparse(path, 2**26)


@case("colmap", read_reconstruction, "cut short")
def _(path):
    images = scenes.write_model(path, ["a"], binary=True) / "images.bin"
    sparse(images, 2**32, images.read_bytes()[:-8] + struct.pack("<Q", 2**27))


case("long.txt", lambda path: [*text_lines(path)], "in a record or a line")(
    lambda path: sparse(path, 2**33)
)
case("long.yaml", read_yaml, "bytes in a YAML file")(lambda path: sparse(path, 2**33))
case("long.json", read_json, "bytes in a JSON file")(lambda path: sparse(path, 2**33))
for depth in (300, 100_000):
    text = '{"a": ' + "[" * depth + "]" * depth + "}"
    for suffix, read in [("yaml", read_yaml), ("json", read_json)]:
        case(f"{depth}.{suffix}", read, "nesting")(lambda path, text=text: path.write_text(text))


@case("aliases.yaml", read_yaml, "with its aliases written out")
def _(path):
    levels = (f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20))
    path.write_text("a0: &a0 [x, x]\n" + "".join(levels))


@case("folders", lambda path: find_scenes(str(path), ReadConfig((8, 8))), "nesting")
def _(path):
    path.joinpath(*"a" * 300).mkdir(parents=True)


@case("model", VRNN.from_pretrained, "damaged")
def _(path):
    VRNN(VRNNConfig(size=(16, 16), width=4)).save_pretrained(path)
    stored = read_json(path / "config.json")
    stored["config"]["width"] = 4096
    (path / "config.json").write_text(json.dumps(stored))


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    for name, (write, _, _) in CASES.items():
        write(folder / name)
    command = [sys.executable, "-m", "tests.common.test_limits", folder]
    printed = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, timeout=600).stdout
    return dict(map(json.loads, printed.splitlines()))


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
@pytest.mark.xdist_group("limits")
@pytest.mark.parametrize("name", CASES)
def test_a_file_beyond_a_limit_is_refused_within_the_caps(name, refusals):
    assert refusals[name].startswith("UserError") and CASES[name][2] in refusals[name]


if __name__ == "__main__":
    import pathlib

    with rasters.gdal_env():  # so that its libraries are loaded
        process = psutil.Process()
    # Unlike the address space, this does not count memory-mapped files.
    caps = {resource.RLIMIT_DATA: process.memory_info().data + SPARE_MEMORY}
    caps[resource.RLIMIT_CPU] = int(sum(process.cpu_times()[:2])) + SPARE_SECONDS
    for kind, cap in caps.items():
        resource.setrlimit(kind, (cap, cap))
    for name, (_, read, _) in CASES.items():
        try:
            read(pathlib.Path(sys.argv[1], name))
        except Exception as error:
            print(json.dumps([name, repr(error)]), flush=True)
