"""Every task's reader gives the same data from a messy folder as from a clean one."""

import gzip
import os
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
import torch

import predict
from common.errors import UserError
from data.land.dataset import LandData, SceneOptions
from data.pairs.dataset import PairData
from data.pairs.hdf5 import write_pairs
from data.pairs.synthetic import SyntheticPairs
from data.scenes.base import ReadConfig
from data.scenes.discover import find_scenes
from data.video.discover import find_videos
from data.video.sources import skip_damaged
from models import VRNN, VRNNConfig
from tests.support import media, posed, rasters, scenes
from tests.support.running import call, options, snapshot

NUMBERS = (1, 2, 10)
ROOMS = 6


def clips(data):
    train, val = find_videos(data, 32)
    parts = train(), (val or train)()
    return [
        [[f.tolist() for f in skip_damaged(x.frames())] for x in part.sources] for part in parts
    ]


def pairs(data):
    found = PairData(data)
    return [[x.sample(i).matches.tolist() for i in range(len(x))] for x in (found.train, found.val)]


def tiles(data):
    found = LandData(data, None, ("labels", "image"), SceneOptions((16,), val_crop=0))
    encoding = found.encoding()
    parts = found.train(encoding), found.val(encoding, None)
    rng = np.random.default_rng(0)
    return [
        [{k: v.tolist() for k, v in x.sample(i, rng).items()} for i in range(len(x))] for x in parts
    ]


def views(data, posed=True):
    found = find_scenes(data, ReadConfig((16, 16), posed=posed))
    parts = found.train(), found.val()
    return [[x.scene(i).images[0].tolist() for i in range(len(x))] for x in parts]


def write_videos(folder, first):
    for n in NUMBERS:
        media.save_video(folder / f"clip {n}.mp4", media.drifting(4, seed=first + n))


def write_frames(folder, first):
    for n in NUMBERS:
        media.save_frames(folder / str(n), media.drifting(11, seed=first + n))


def write_pair_files(folder, first):
    for n in NUMBERS:
        write_pairs(folder / f"{n}.hdf5", [SyntheticPairs("messy", 99, 16).pair(first + n)])


def write_tiles(folder, first):
    for n in NUMBERS:
        numbers = rasters.classes(first + n)
        posed.write(folder / f"images/{n}.png", posed.encoded(rasters.COLOURS[numbers]))
        rasters.write(folder / f"masks/{n}.tif", numbers)


def with_rooms(write):
    return lambda folder, first: write(folder, posed.rooms(ROOMS)[3 * bool(first) :][:3])


LAYOUTS = {
    "videos": (write_videos, clips),
    "frames": (write_frames, clips),
    "pair files": (write_pair_files, pairs),
    "COLMAP": (lambda folder, first: scenes.colmap_scene(folder / "a", 2, seed=first), pairs),
    "tiles": (write_tiles, tiles),
    "TFRecords": (with_rooms(posed.tfrecords), views),
    "scene files": (with_rooms(posed.scene_files), views),
    "scene archives": (with_rooms(posed.archives), views),
    "NeRF": (with_rooms(posed.nerf_folders), views),
    "images": (write_frames, lambda data: views(data, posed=False)),
}


@pytest.fixture(scope="module", params=LAYOUTS)
def clean(request, tmp_path_factory):
    write, read = LAYOUTS[request.param]
    root = tmp_path_factory.mktemp("clean")
    for split, first in [("train", 0), ("val", 20)]:
        (root / split).mkdir()
        write(root / split, first)
    train, val = read(str(root))
    assert train and val and train != val
    return root, read, [train, val], request.param


def files(root):
    return sorted(path for path in root.rglob("*") if path.is_file())


def unusual_characters(root):
    return root.rename(root.with_name("мои данные [v2] (копия) 数据 100% $HOME"))


def not_utf8(root):
    return root.rename(root.with_name(os.fsdecode(b"caf\xe9")))


def upper_case(root):
    for file in files(root):
        if not {"sparse", "a"} & set(file.relative_to(root).parts):  # COLMAP lists these by name
            suffixes = "".join(file.suffixes)
            file.rename(file.with_name(file.name.removesuffix(suffixes) + suffixes.upper()))


def padded(root):
    for path in sorted(root.rglob("*"), reverse=True):
        if path.stem.isdigit() and not {"a"} & set(path.relative_to(root).parts):
            listed = (path.parent / "transforms.json").exists() or any(root.rglob("*.json"))
            path.rename(path if listed else path.with_stem(path.stem.zfill(4)))


def hidden_files(root):
    for file in files(root):
        for name in (f"._{file.name}", ".DS_Store", "Thumbs.db", "desktop.ini"):
            file.with_name(name).write_bytes(b"\0\5\26\7")
    for name in ("__MACOSX", ".ipynb_checkpoints", "@eaDir"):
        shutil.copytree(root / "val", root / "train" / name)


def links(root):
    for number, file in enumerate(files(root)):
        file.symlink_to(file.rename(root.with_name(f"blob{number}")))
    (root / "train").symlink_to((root / "train").rename(root.with_name("elsewhere")))
    (root / "val" / "again").symlink_to(root / "val")


def wrapped(name, beside="README.md"):
    def wrap(root):
        outer = root.with_name("download")
        outer.mkdir()
        (outer / beside).write_text("A data set.")
        root.rename(outer / name)
        return outer

    return wrap


def splits(train, val):
    def rename(root):
        (root / "train").rename(root / train)
        (root / "val").rename(root / val)

    return rename


def read_only(root):
    for path in [*root.rglob("*"), root]:
        path.chmod(0o555)


MESSES = {
    **{
        mess.__name__: mess
        for mess in (unusual_characters, upper_case, padded, hidden_files, links)
    },
    "read only": read_only,
    "wrapped in a misleading name": wrapped("test_landcover"),
    "wrapped beside notes": wrapped("train_data", "info.txt"),
    "wrapped as masks": wrapped("segmentation"),
    "Train and Valid": splits("Train", "Valid"),
    "training and validation": splits("training", "validation"),
    "TRAIN and test": splits("TRAIN", "test"),
}


@pytest.mark.parametrize("mess", MESSES)
def test_a_messy_folder_reads_as_the_clean_one_and_is_not_written_to(clean, mess, tmp_path):
    source, read, expected, _ = clean
    root = shutil.copytree(source, tmp_path / "data")
    root = MESSES[mess](root) or root
    before = snapshot(tmp_path)
    assert read(f"{root}/") == expected
    assert snapshot(tmp_path) == before


def test_a_tilde_and_a_trailing_slash_name_the_same_run(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    typed = options("train_vae", "--data=~/clips/", "--val_data", "~/more/", "--out", "~/run/")
    assert (typed.data, typed.val_data) == (str(tmp_path / "clips"), str(tmp_path / "more"))
    assert typed.out == tmp_path / "run"


@pytest.mark.parametrize("mess", [unusual_characters, not_utf8])
def test_a_run_on_oddly_named_data_resumes_and_predicts(mess, tmp_path):
    write_videos(tmp_path / "data", 0)
    data, out = mess(tmp_path / "data"), tmp_path / "my [run] №1"
    flags = ("--data", data, "--out", out, "--steps", 2, "--size", 16)
    call("train_vae", *flags, "--stop-at", 1)
    call("train_vae", *flags)
    predict.main([str(out), str(data / "clip 1.mp4"), "--out", str(tmp_path / "будущее [1].gif")])
    assert "resuming after step 1" in (out / "train.log").read_text()
    assert (tmp_path / "будущее [1].gif").exists()


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a21\nsize 12345\n"
PAGE = b"\n<!DOCTYPE html>\n<html><head><title>404 Not Found</title></head></html>\n"


def as_zip(file):
    content = file.read_bytes()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("folder/file.bin", content)


def as_tar(file):
    inner = file.rename(file.with_name(".inner"))
    with tarfile.open(file, "w") as archive:
        archive.add(inner, "file.bin")


WRONG_FILE_TYPES = {
    "Git LFS pointer": lambda file: file.write_bytes(POINTER),
    "HTML page": lambda file: file.write_bytes(PAGE),
    "unopened zip archive": as_zip,
    "unopened tar archive": as_tar,
}


@pytest.mark.parametrize("kind", WRONG_FILE_TYPES)
def test_files_that_are_not_the_data_are_called_what_they_are(clean, kind, tmp_path):
    source, read, _, _ = clean
    root = shutil.copytree(source, tmp_path / "data")
    for file in files(root):
        WRONG_FILE_TYPES[kind](file)
    with pytest.raises(UserError, match=kind):
        read(str(root))


@pytest.mark.parametrize("read", [clips, pairs, tiles, views])
@pytest.mark.parametrize(("form", "kind"), [("zip", "zip"), ("gztar", "gzip"), ("xztar", "xz")])
def test_an_archive_of_the_data_is_called_that(read, form, kind, tmp_path):
    write_videos(tmp_path / "data", 0)
    archive = shutil.make_archive(tmp_path / "download" / "data", form, tmp_path / "data")
    for named in (archive, tmp_path / "download"):
        with pytest.raises(UserError, match=f"unopened {kind} archive"):
            read(str(named))


@pytest.mark.parametrize("kind", WRONG_FILE_TYPES)
def test_files_that_are_not_the_weights_are_called_what_they_are(kind, tmp_path):
    VRNN(VRNNConfig(size=(16, 16), width=4)).save_pretrained(tmp_path / "model")
    torch.save({}, tmp_path / "00001.pth")
    digits = tmp_path / "train-images-idx3-ubyte.gz"
    media.save_idx(digits, np.ones((2, 4, 4), "u1"))
    for file in (tmp_path / "00001.pth", tmp_path / "model" / "model.safetensors", digits):
        WRONG_FILE_TYPES[kind](file)
    for flags in [("--init-from", "00001.pth"), ("--init-from", "model"), ("--data", digits.name)]:
        with pytest.raises(UserError, match=kind):
            call("train_vae", flags[0], tmp_path / flags[1], "--out", tmp_path / "run")
    with pytest.raises(UserError, match=kind):
        predict.main([str(tmp_path / "00001.pth")])


def test_a_corrupt_file_of_a_compressed_format_is_not_called_an_archive(tmp_path):
    content = posed.saved({"weight": torch.ones(100)})
    posed.write(tmp_path / "a.pth", content[:-50])
    posed.write(tmp_path / "b.pt.gz", gzip.compress(content)[:-50])
    for file in files(tmp_path):
        with pytest.raises(UserError, match=r"cannot read .* as a PyTorch file"):
            call("train_vae", "--init-from", file)
