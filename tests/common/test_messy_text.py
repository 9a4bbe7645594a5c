"""Text files in any encoding or style are read alike, and file names are never interpreted."""

import json
import os
import shlex
import subprocess
import sys

import numpy as np
import pytest
from tensorboard.plugin_util import markdown_to_safe_html

from common.errors import UserError
from data.colmap import read_reconstruction
from data.pairs.pairing import PairSelection, colmap_pairing
from data.scenes.photos import read_frames, stack_poses
from tests.support import media, scenes
from tests.support.running import ROOT, call, options

EDITS = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "a byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "tabs": lambda text: text.replace(" ", "\t").replace("\n", "\t\n").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n")).encode(),
    "comments": lambda text: ("# mine\n" + text.replace("\n", "  # why\n# more\n")).encode(),
}


@pytest.fixture(params=EDITS)
def edit(request):
    return lambda path: path.write_bytes(EDITS[request.param](path.read_text()))


def from_yaml(path, text, script="train_vae"):
    path.write_text(text)
    return options(script, "--config", path)


def test_an_edited_config_gives_the_same_options(edit, tmp_path):
    path = tmp_path / "a.yaml"
    clean = from_yaml(path, "lr: 1e-4\nbatch-size: 6\nsize:\n  - 32\n  - 48\n")
    assert (clean.lr, clean.batch_size, clean.size) == (0.0001, 6, (32, 48))
    edit(path)
    assert options("train_vae", "--config", path) == clean


def test_edited_colmap_files_and_pair_lists_give_the_same_pairs(edit, tmp_path):
    model = scenes.colmap_scene(tmp_path, points=[[1, 2], [2, 3], []]) / "sparse/0"
    (tmp_path / "pairs.txt").write_text("0.png 2.png\n1.png 0.png\n")
    clean = repr(read_reconstruction(model))
    for file in [*model.iterdir(), tmp_path / "pairs.txt"]:
        edit(file)
    assert repr(read_reconstruction(model)) == clean
    assert colmap_pairing(model, PairSelection(10)).pairs == [(0, 2), (1, 0)]


def test_edited_camera_json_gives_the_same_poses(edit, tmp_path):
    frames = [{"file_path": 'a//#"b.png', "transform_matrix": np.eye(4).tolist()}]
    text = "// cameras\n/* of\nmine */" + json.dumps({"frames": frames}, indent=1)
    path = tmp_path / "transforms.json"
    path.write_text(text)
    edit(path)
    assert read_frames(path)[0].path.name == '#"b.png'
    assert np.array_equal(stack_poses(read_frames(path)), np.eye(4)[None, :3])


def test_values_in_a_config_mean_what_they_would_as_flags(tmp_path):
    text = "steps: 2e3\nval_scenes: [0015, 1.10, no]\nneighbours: 6 3\nflip: Yes\nmatches: null\n"
    cfg = from_yaml(tmp_path / "a.yaml", text + "--batch_size: 012\n", "train_matching")
    assert (cfg.steps, cfg.val_scenes, cfg.neighbours) == (2000, ("0015", "1.10", "no"), (6, 3))
    assert (cfg.flip, cfg.matches, cfg.batch_size) == (True, None, 12)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bach_size: 4", "no option bach_size. Did you mean batch_size?"),
        ("data:", "data has no value"),
        ("lr: 1\nsteps: 4\nlr: 2", "line 3: lr is given twice"),
        ("size: {height: 4}", "nothing nested"),
        ("tf32: maybe", "takes true or false"),
        ("- lr", "should hold lines of"),
        ("lr: [1", "not valid YAML at line"),
        ("lr: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_a_config_that_is_wrong_says_why(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        from_yaml(tmp_path / "a.yaml", text)


def test_flags_may_be_spelt_with_underscores():
    assert options("train_vae", "--batch_size", 6, "--no_tf32") == options(
        "train_vae", "--batch-size", 6, "--no-tf32"
    )


HOSTILE = "a $(touch made) `touch made`; 'b' \"c\" <b>bold<b> ![x](y) {0} %s"


def test_a_name_stays_text_in_the_printed_command_and_in_tensorboard(tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.chdir(tmp_path)
    data = media.save_video(tmp_path / f"{HOSTILE}\n\n# x.mp4", media.drifting(20))
    call("train_vae", "--data", data, "--out", f"./-{HOSTILE}", "--steps", 1, "--size", 16)
    run = tmp_path / f"-{HOSTILE}"

    command = (run / "train.log").read_text().rpartition("try next: ")[2]
    assert shlex.split(command)[2:4] == [f"./-{HOSTILE}", f"./-{HOSTILE}/samples/clip"]
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    text = events.Tensors("config/text_summary")[0].tensor_proto.string_val[0]
    html = markdown_to_safe_html(text)
    assert "&lt;b&gt;bold" in html and html.count("<") == 4  # one block of code


def test_the_job_script_passes_its_arguments_on_unchanged(tmp_path):
    srun = tmp_path / "srun"
    srun.write_text('#!/bin/sh\nshift\nexec "$@"\n')
    srun.chmod(0o755)
    slurm = {f"SLURM_{name}": "1" for name in ("JOB_ID", "NTASKS", "NNODES")}
    words = ["-c", "import json, sys; print(json.dumps(sys.argv[1:]))", HOSTILE, "*", ""]
    printed = subprocess.check_output(
        ["bash", ROOT / "slurm/job.sh", *words],
        env={**slurm, "PATH": f"{tmp_path}:{os.defpath}", "MASTER_ADDR": "127.0.0.1"}
        | {"PYTHON": sys.executable},
        cwd=tmp_path,
    )
    assert json.loads(printed) == words[2:]
    assert os.listdir(tmp_path) == ["srun"]


def test_help_is_printed_where_the_locale_has_ascii_alone():
    plain = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    printed = subprocess.check_output([sys.executable, ROOT / "train_views.py", "-h"], env=plain)
    assert b"--pixel-noise" in printed
