"""Every reader, on a machine that fails: no good input is skipped, and no bad result is cached."""

import ast
import errno
import gc
import io
import os
import shutil
from functools import partial
from zipfile import ZipFile

import numpy as np
import pytest
import torch

from common.errors import FatalError, UserError, exit_on_user_error, machine_advice
from common.files import CACHE_FOLDERS, raise_if_fatal
from common.safe_load import read_arrays
from console.main import main
from data.land.raster import Box, open_raster
from data.video.codec import VideoFile
from tests.support import limits, media, rasters
from tests.support.readers import SMALL_CASES, first_batch, training_set, write_case
from tests.support.running import ROOT


@pytest.fixture(params=SMALL_CASES)
def read(request, tmp_path, monkeypatch, few_landscapes):
    """A function that opens a reader's data, with the cache in a folder, and reads a batch."""
    command = write_case(request.param, tmp_path)

    def read(cache):
        monkeypatch.setenv("VISIONLOOPS_CACHE", str(cache))
        return first_batch(training_set(monkeypatch, *command, "--out", tmp_path / "run"))

    return read


def files_under(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file() and path.stat().st_size)


def test_a_reader_survives_its_machine(read, small_disk, tmp_path, caplog, capfd, monkeypatch):
    monkeypatch.setattr("training.start.start_logging", lambda _: None)  # so that caplog sees all
    expected = read(whole := tmp_path / "cache")
    same = partial(torch.testing.assert_close, expected=expected, rtol=0, atol=0)
    files = files_under(whole)
    assert {file.relative_to(whole).parts[0] for file in files} <= CACHE_FOLDERS.keys()

    # The cache's disk is full: at once, half way, and at the very end.
    # Decoded frames are cached only where there is room, so a run does not need any for them.
    needed = [file for file in files if not file.is_relative_to(whole / "frames")]
    pages = sum(-(-file.stat().st_size // 4096) for file in needed)
    for left in sorted({0, pages // 2, pages - 1}) if needed else ():
        shutil.rmtree(cache := small_disk / "cache", ignore_errors=True)
        gc.collect()  # a file that is still mapped would free its space later
        limits.fill(small_disk, 4096 * left)
        with pytest.raises(FatalError, match="No space left"):
            read(cache)
        assert not [*cache.rglob(".partial*")]
    if needed:
        (small_disk / "ballast").unlink()
        same(read(cache))

    # The process runs out of file descriptors, at one place after another.
    for spare in range(3):
        try:
            with limits.spare_descriptors(spare):
                same(read(tmp_path / "other"))
        except (UserError, OSError) as error:
            assert "ulimit -n" in machine_advice(error)
    same(read(tmp_path / "other"))

    # Files of the cache are purged, one kind at a time.
    for suffix in {file.suffix for file in files}:
        for file in (file for file in files if file.suffix == suffix):
            file.unlink()
        same(read(whole))
    assert "skip" not in caplog.text and "No space" not in capfd.readouterr().err

    main(["cache", "--clear"])
    assert files_under(whole) == []


def test_no_handler_skips_an_input_without_asking_whether_it_is_to_blame():
    unchecked = []
    for path in [*ROOT.glob("data/**/*.py"), *ROOT.glob("inference/*.py")]:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ExceptHandler) and "UserError" in ast.unparse(node.type):
                body = "\n".join(map(ast.unparse, node.body))
                checked = body.startswith(("raise ", "raise_if_fatal(", "report_bad_sample("))
                unchecked += [] if checked else [(path.name, node.lineno)]
        assert "suppress(UserError" not in path.read_text(encoding="utf-8")
    assert unchecked == []


@pytest.mark.parametrize(
    ("cause", "advice"),
    [
        (OSError(errno.EIO, "any text"), "Check the disk"),
        (OSError(errno.ESTALE, "any text"), "Check the disk"),
        (RuntimeError(f"a.tif: {os.strerror(errno.EMFILE)}"), "ulimit -n"),
        (OSError(errno.EDQUOT, "any text"), "Make room"),
        (MemoryError(), "Free some memory"),
        (FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), "a.tif"), None),
        (PermissionError(errno.EACCES, "any text"), None),
        (ValueError("a bad header"), None),
    ],
)
def test_the_cause_of_an_error_says_who_is_to_blame(cause, advice):
    error = UserError("cannot read a.tif.")
    error.__cause__ = cause
    if advice is None:
        assert raise_if_fatal(error) is None
        return
    with pytest.raises(FatalError, match=f"cannot read a.tif. .*{advice}"):
        raise_if_fatal(error)
    with pytest.raises(SystemExit, match=f"error: .*{advice}"), exit_on_user_error():
        raise error if isinstance(cause, RuntimeError) else cause


def test_the_cache_command_shows_sizes_and_deletes_only_its_own(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("VISIONLOOPS_CACHE", str(tmp_path))
    ours = [tmp_path / "clips" / ("0f" * 8) / "frames.u8", tmp_path / f"rasters/0f/{'0f' * 8}.tif"]
    theirs = [tmp_path / "clips/holiday.mp4", tmp_path / "notes.txt"]
    for path in ours + theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(2**20))
    main(["cache"])
    printed = capsys.readouterr().out
    assert "1.0 MiB  clips" in printed and "2.0 MiB  in all" in printed
    assert len(files_under(tmp_path)) == 4
    main(["cache", "--clear"])
    assert files_under(tmp_path) == theirs
    main(["cache"])
    assert capsys.readouterr().out.endswith("it is empty\n")


def test_a_file_that_asks_for_absurd_memory_is_itself_to_blame(tmp_path):
    with ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("a.npy", "w") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (2**45,)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(UserError, match="Unable to allocate") as caught:
        read_arrays(tmp_path / "a.npz")
    assert machine_advice(caught.value) == ""


def read_tile(path):
    with open_raster(path) as file:
        file.read(Box(0, 0, *file.dataset.shape))


@pytest.mark.parametrize("suffix", ["mp4", "tif", "png"])
def test_gdal_and_ffmpeg_are_not_trusted_to_tell_damage_from_a_disk(suffix, tmp_path, monkeypatch):
    path, frames = tmp_path / f"a.{suffix}", media.drifting(9, (300, 300))
    if suffix == "mp4":
        read = partial(VideoFile, media.save_video(path, frames))
    else:
        read = partial(read_tile, rasters.write(path, frames[0].transpose(2, 0, 1)))
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(UserError, match=f"a.{suffix}") as caught:
        read()
    assert not isinstance(caught.value, FatalError)

    class Failing(io.FileIO):
        def read(self, size):
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(type(path), "open", lambda self, *_, **__: Failing(self))
    with pytest.raises(FatalError, match="Check the disk"):
        read()
