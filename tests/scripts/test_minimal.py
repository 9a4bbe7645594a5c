"""Every script on built-in data, without the file formats' libraries. `.ci/floors` runs it too."""

import subprocess
import sys

import pytest

from tests.scripts.test_promises import SCRIPTS
from tests.support.devices import predict_as_suggested
from tests.support.running import ROOT, launch, series

WITHOUT = """
import runpy, sys
sys.modules.update(dict.fromkeys(["av", "rasterio"]))
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_without_them(*words):
    command = [sys.executable, "-c", WITHOUT, *map(str, words)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("script", [script.name for script in SCRIPTS])
def test_built_in_data_needs_neither_av_nor_rasterio(script, tmp_path, monkeypatch):
    monkeypatch.setenv("VISIONLOOPS_CACHE", str(tmp_path / "cache"))
    run = tmp_path / "run"
    result = run_without_them(f"{script}.py", "--preset", "tiny", "--steps", 2, "--out", run)
    assert result.returncode == 0, result.stderr
    assert series(run, "val/count") == [5]
    assert predict_as_suggested(run, tmp_path).exists()


@pytest.mark.slow
def test_a_file_that_needs_one_gets_a_message_that_names_it(tmp_path):
    (tmp_path / "clip.mp4").write_bytes(b"not read")
    words = ["train_vae.py", "--data", tmp_path / "clip.mp4", "--out", tmp_path / "run"]
    result = run_without_them(*words)
    assert result.returncode == 1
    assert result.stderr.startswith("error: video files need") and "install av" in result.stderr


@pytest.mark.slow
def test_the_gan_on_two_processes_prints_no_warning(tmp_path):
    assert "arning" not in launch("train_gan", "--steps", 2, "--out", tmp_path, processes=2)
