"""Every format of which a dataset may have many files trains under a low `ulimit -n`.

VISIONLOOPS_TEST_FILES=20000 pytest tests/data/test_many_files.py
"""

import os
import shutil
import tracemalloc

import h5py
import numpy as np
import psutil
import pytest
import torch
from accelerate import Accelerator

from data.pairs.hdf5 import write_pairs
from data.video import WindowData, WindowSpec, arrays, window_dataset
from data.video.seek import VideoCursor
from tests import scaling
from tests.support import limits, media, posed, rasters
from tests.support.readers import first_batch, training_set
from tests.support.running import call
from training import BlockShuffle, Options
from training.loader import load_steps

FILES = int(os.getenv("VISIONLOOPS_TEST_FILES", "150"))
LIMIT = min(256, FILES - 50)  # of descriptors, beyond those that pytest has open


def hdf5_clip(folder):
    with h5py.File(folder / "a.h5", "w") as file:
        file["frames"] = media.drifting(6, (64, 64))


CLIPS = {
    "npy": lambda folder: np.save(folder / "a.npy", media.drifting(6, (64, 64))),
    "npz": lambda folder: np.savez_compressed(folder / "a.npz", media.drifting(6, (64, 64))),
    "HDF5": hdf5_clip,
    "mp4": lambda folder: media.save_video(folder / "a.mp4", media.drifting(6, (64, 64))),
    "frames": lambda folder: media.save_frames(folder, media.drifting(6, (64, 64))),
}
FORMATS = {f"{task} {name}": CLIPS[name] for task in ("vae", "superres") for name in CLIPS}
FORMATS |= {
    "matching HDF5": lambda folder: write_pairs(folder / "a.h5", scaling.pairs(1)),
    "segment GeoTIFF": lambda folder: rasters.folders(folder, 1, height=64),
    "gan PNG": lambda folder: scaling.png_tiles(folder, 1),
    "views TFRecords": lambda folder: posed.write(
        folder / "a.tfrecord", b"".join(posed.records_of(posed.rooms(1)))
    ),
    "views HDF5": lambda folder: posed.hdf5(folder, posed.rooms(1)),
    "views npz": lambda folder: posed.archives(folder, posed.rooms(1)),
    "views torch": lambda folder: posed.scene_files(folder, posed.rooms(1)),
    "views NeRF": lambda folder: posed.nerf_folders(folder, posed.rooms(1)),
}


def copies(write, folder, count):
    (first := folder / "0").mkdir(parents=True)
    write(first)
    for number in range(1, count):
        shutil.copytree(first, folder / str(number))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_more_files_than_descriptors_train_with_workers(name, tmp_path):
    data = copies(FORMATS[name], tmp_path / "data", FILES)
    flags = ("--batch-size", 32, "--grad-accum", 4, "--steps", 6, "--val-samples", 32)
    flags += ("--workers", 2, "--eval-every", 3, "--data", data, "--out", tmp_path / "run")
    with limits.descriptor_limit(LIMIT + psutil.Process().num_fds() * (LIMIT < 256)):
        call(f"train_{name.split()[0]}", *flags)
    log = (tmp_path / "run/train.log").read_text()
    assert "finished" in log and "skip" not in log and "workers failed" not in log


class Wide:
    def __len__(self):
        return 100

    def sample(self, index, rng):
        return [torch.tensor([index, n]) for n in range(10)]


def test_a_step_leaves_a_worker_in_a_few_descriptors_however_many_tensors_it_has():
    def read(workers):
        cfg = Options(batch_size=32, grad_accum=32, workers=workers)
        steps = load_steps(Accelerator(cpu=True), cfg, Wide(), range(1, 15), 14)
        return [[x.clone() for x in batch.data] for step in steps for batch in step.micro_batches]

    with limits.descriptor_limit(psutil.Process().num_fds() + 60):
        torch.testing.assert_close(read(1), read(0), rtol=0, atol=0)


@pytest.mark.parametrize("task", ["vae", "superres"])
def test_archives_are_not_all_held_in_memory(task, tmp_path, monkeypatch):
    clip = np.zeros((8, 256, 256, 3), np.uint8)
    data = copies(lambda folder: np.savez_compressed(folder / "a.npz", clip), tmp_path / "a", 40)
    tracemalloc.start()
    try:
        samples = training_set(monkeypatch, task, "--data", data, "--out", tmp_path / "run")
        held = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
        )
    finally:
        tracemalloc.stop()
    assert len(samples) and sum(trace.size for trace in held.traces) < 6 * clip.nbytes


def test_a_large_archive_is_mapped_from_the_cache_and_gives_the_same_frames(tmp_path, monkeypatch):
    np.savez_compressed(path := tmp_path / "a.npz", **{"a/b": media.drifting(9), "n": np.ones(3)})
    monkeypatch.setattr(arrays, "_MAX_HELD", 100)
    ((key, source),) = arrays.array_sources(path)
    assert key == "a/b" and np.array_equal([*source.frames()], media.drifting(9))
    assert isinstance(arrays._unpacked(path)["a/b"], np.memmap)


@pytest.mark.parametrize("workers", [0, 2])
def test_large_frames_are_read_by_one_decoder_into_the_same_batches(workers, tmp_path, monkeypatch):
    video = media.save_video(tmp_path / "a.mp4", media.drifting(130, (96, 96)))
    decoded, read = [], VideoCursor._read
    monkeypatch.setattr(VideoCursor, "_read", lambda *x: decoded.append(x[1]) or read(*x))

    def batches(budget):
        monkeypatch.setattr(window_dataset, "_CURSORS_BYTES", budget)
        spec, order = WindowSpec(3, crop=(16, 16), flip=True), BlockShuffle(8, 8)
        samples, cfg = WindowData(str(video), None, spec, order, 9).train, Options(batch_size=4)
        cfg.workers = workers
        decoded.clear()
        steps = load_steps(Accelerator(cpu=True), cfg, samples, range(3, 60), 60)
        found = [step.micro_batches[0].data for step in steps]
        torch.testing.assert_close(first_batch(samples), first_batch(samples))
        return found, len([*samples._reader._cursors]), len(decoded)

    (expected, _, frames), (found, cursors, frames_now) = batches(2**40), batches(0)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert cursors == 1 and frames_now < 1.1 * frames + 6
