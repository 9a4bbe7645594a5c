"""Tests of `predict.py` with a VRNN."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import predict
from common.errors import UserError
from common.panels import CONTEXT_COLOUR
from data.video.codec import read_video
from models import VRNN, VRNNConfig
from tests.support.media import ramp, save_frames, save_video
from tests.support.parity_cases import Case
from tests.support.running import ROOT, snapshot


@pytest.fixture
def run(tmp_path):
    """Return a run folder with only a best/ model. It is untrained, so it copies the last frame."""
    config = VRNNConfig(size=(16, 32), width=4, predict_change=True, frame_stride=2)
    VRNN(config).save_pretrained(tmp_path / "run" / "best")
    return tmp_path / "run"


@pytest.fixture
def clip(tmp_path):
    return save_frames(tmp_path / "clip", ramp(12, (40, 50)))


def main(*args):
    predict.main([str(arg) for arg in args])


def first_pixels(folder):
    """Return the first pixel value of each frame in `folder`, which identifies a ramp's frame."""
    return [np.asarray(Image.open(path))[0, 0, 0] for path in sorted(folder.iterdir())]


def test_a_video_becomes_a_gif_with_its_context_marked(run, tmp_path):
    video, out = save_video(tmp_path / "my clip.mp4", ramp(9)), tmp_path / "future.gif"
    flags = ["--out", out, "--horizon", "4", "--samples", "2"]
    subprocess.run([sys.executable, ROOT / "predict.py", run, video, *flags], check=True)
    gif, marked = Image.open(out), []
    for number in range(gif.n_frames):
        gif.seek(number)
        marked.append(gif.convert("RGB").getpixel((5, 40)) == CONTEXT_COLOUR)
    assert marked == [True] * 2 + [False] * 4


def test_a_clip_is_continued_from_its_end_at_the_trained_stride(run, clip, tmp_path):
    main(run, clip, "--out", tmp_path / "out", "--horizon", 2, "--samples", 1)
    found = {folder.name: first_pixels(folder) for folder in (tmp_path / "out").iterdir()}
    assert found == {"context": [36, 44], "future-1": [44, 44]}


def test_start_also_writes_the_available_ground_truth(run, clip, tmp_path):
    main(run, clip, "--out", tmp_path / "out", "--start", 5, "--horizon", 4)
    assert first_pixels(tmp_path / "out" / "context") == [20, 28]
    assert first_pixels(tmp_path / "out" / "truth") == [36, 44]


def test_several_clips_become_one_video(run, clip, tmp_path):
    np.save(tmp_path / "clip.npy", ramp(7))
    main(run, clip, tmp_path / "clip.npy", "--out", tmp_path / "out.mp4", "--start", 0)
    frames = list(read_video(tmp_path / "out.mp4"))
    assert len(frames) == 12
    assert np.abs(frames[1][50, 60].astype(int) - 8).max() <= 2


def test_the_seed_decides_the_futures(clip, tmp_path):
    VRNN(VRNNConfig(size=(16, 16), width=4)).save_pretrained(tmp_path / "model")
    for name, seed in [("a", 0), ("b", 0), ("c", 1)]:
        main(tmp_path / "model", clip, "--out", tmp_path / f"{name}.gif", "--seed", seed)
    a, b, c = ((tmp_path / f"{name}.gif").read_bytes() for name in "abc")
    assert a == b != c


def test_a_file_is_replaced_only_when_asked(run, clip, tmp_path):
    out = tmp_path / "out.gif"
    out.write_text("mine")
    with pytest.raises(UserError, match="add --overwrite"):
        main(run, clip, "--out", out)
    assert out.read_text() == "mine"
    main(run, clip, "--out", out, "--overwrite")
    assert out.read_bytes().startswith(b"GIF")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("nowhere clip --out a.gif", "nowhere does not exist"),
        ("clip clip --out a.gif", "holds no trained model"),
        ("run nowhere.mp4 --out a.gif", "nowhere.mp4 does not exist"),
        ("run run --out a.gif", "holds 0 clips"),
        ("run run/best/config.json --out a.gif", "cannot be read as a video"),
        ("run clip --out a.txt", "should end in .gif"),
        ("run clip --out clip --overwrite", "also an input"),
        ("run clip --out run --overwrite", "already exists"),
        ("run clip --out a.gif --start 11", "has 1 frame from --start 11 on"),
        ("run clip --out a.gif --horizon 0", "--horizon is 0"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(args, message, run, clip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match=message):
        main(*args.split())
    assert snapshot(tmp_path) == before


def test_one_bad_input_costs_no_other_result(run, clip, tmp_path):
    (tmp_path / "bad.mp4").write_bytes(b"no video")
    with pytest.raises(UserError, match="1 of 2 inputs could not be used"):
        main(run, tmp_path / "bad.mp4", clip, "--out", tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["2-clip"]


def test_an_originals_checkpoint_gets_a_conversion_that_works(clip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="checkpoint of an original") as error:
        main(Case("vrnn").checkpoint(tmp_path), clip, "--out", "a.gif")
    [line] = (x.strip() for x in str(error.value).splitlines() if "load_vrnn" in x)
    exec(f"from pathlib import Path; {line}", {})
    main("model", clip, "--out", "a.gif", "--horizon", 1, "--samples", 1)
    assert (tmp_path / "a.gif").is_file()
