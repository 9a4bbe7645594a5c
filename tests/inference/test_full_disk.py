"""Every writer on a disk that fills: one error, nothing partial, and the old file is kept."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import predict
from common.errors import FatalError
from data.land.raster import Box, open_raster
from data.land.writer import write_raster
from tests.support import limits, media, rasters
from tests.support.devices import suggested_prediction
from tests.support.running import call, snapshot


def land(folder):
    return [rasters.write(folder / "a.tif", rasters.looks(rasters.classes(0, 300, 300)))]


def videos(folder):
    return [media.save_video(folder / f"{x}.mp4", media.drifting(9), sound="aac") for x in "ab"]


def photograph(folder):
    Image.fromarray(media.drifting(1, (64, 64))[0]).save(folder / "a.png")
    return [folder / "a.png"]


# For each script, the names to write to, with any other inputs than those that the run suggests.
OUTPUTS = {
    "train_vae": {"a.gif": None, "a.mp4": None, "frames": None},
    "train_superres": {
        **dict.fromkeys(["a.mp4", "a.mkv", "frames"]),
        **dict.fromkeys(["a.png", "a.jpg", "a.tif", "a.webp"], photograph),
        **dict.fromkeys(["b.mp4", "b.webm"], lambda folder: videos(folder)[:1]),
        "several": videos,
    },
    "train_matching": {"a.json": None},
    "train_gan": {"a.tif": None, "a.png": None},
    "train_segment": {"a.tif": land, "a.png": land},
    "train_views": {"a.gif": None, "frames": None},
    "train_objects": {"objects": None},
}


def fills_up(disk, write, out):
    """Write to a disk that is too small by more and more, beside any earlier result."""
    write(out)
    pages = sum(-(-len(content) // 4096) for content in snapshot(disk).values())
    if out.is_dir():
        shutil.rmtree(out)
    before = snapshot(disk)
    for left in sorted({0, pages // 2, pages - 1}):
        limits.fill(disk, 4096 * left)
        with pytest.raises(FatalError, match=r"^cannot write .*No space left") as caught:
            write(out)
        (disk / "ballast").unlink()
        assert snapshot(disk) == before and not [*disk.rglob(".partial*")]
        assert ".partial" not in str(caught.value)
    for path in before:
        path.unlink()


@pytest.fixture(autouse=True)
def links_stay(monkeypatch):
    monkeypatch.setattr(Path, "resolve", Path.absolute)  # the small disk is reached through /proc


@pytest.mark.parametrize("script", OUTPUTS)
def test_a_prediction(script, small_disk, tmp_path, capfd):
    call(script, "--steps", 1, "--out", run := tmp_path / "run")
    model, *inputs, _, _ = suggested_prediction(run)
    flags = ["--frames", 2] if script in ("train_views", "train_objects") else []
    for name, make in OUTPUTS[script].items():
        words = [model, *(make(tmp_path) if make else inputs), *flags]
        words += ["--overwrite"] * ("." in name)
        fills_up(
            small_disk,
            lambda out, words=words: predict.main([*map(str, [*words, "--out", out])]),
            small_disk / name,
        )
    printed = capfd.readouterr().err
    assert "No space" not in printed and "skipped" not in printed


def test_an_export_of_pairs(small_disk, tmp_path, monkeypatch):
    monkeypatch.setattr("data.pairs.dataset._BUILT_IN", {"train": 60, "val": 2})
    fills_up(small_disk, lambda out: call("train_matching", "--export", out), small_disk / "pairs")


@pytest.mark.parametrize("nodata", [0, None], ids=["nodata", "mask"])
def test_a_disk_that_fills_at_any_point_of_a_geotiff_with_overviews(small_disk, tmp_path, nodata):
    values = np.random.default_rng(0).integers(3, size=(1, 300, 600), dtype=np.uint8)
    windows = [(Box(0, 0, 300, 600), values, values[0] > 0)]
    with open_raster(rasters.write(tmp_path / "like.tif", values)) as like:
        write_raster(tmp_path / "whole.tif", like.dataset, windows, nodata=nodata)
        for pages in range((tmp_path / "whole.tif").stat().st_size // 4096 + 1):
            limits.fill(small_disk, 4096 * pages)
            with pytest.raises(FatalError, match="No space left"):
                write_raster(small_disk / "a.tif", like.dataset, windows, nodata=nodata)
            (small_disk / "ballast").unlink()
            assert not [*small_disk.iterdir()]
