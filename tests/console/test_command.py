"""The `visionloops` command, as a clone runs it."""

import os
import re
import subprocess
import sys

import pytest

from common.errors import UserError
from console.main import main
from console.new import files_of
from console.tasks import tasks
from tests.support.running import ROOT


@pytest.mark.parametrize("task", tasks())
def test_a_copy_has_one_task_and_is_the_clones_own_files(task):
    files = files_of(task)
    by_task = {f"{part}{name}.py" for part in ("train_", "inference/") for name in tasks()}
    assert by_task & files.keys() == {f"train_{task}.py", f"inference/{task}.py"}
    made = {"README.md", "requirements.txt", "slurm/job.sh"}
    made |= {name for name in files if name.endswith((".yaml", "__init__.py"))}
    assert f"train_{task}.py" in files["slurm/job.sh"]
    assert all(
        text == (ROOT / name).read_text() for name, text in files.items() if name not in made
    )
    for name in (name for name in files if name.endswith("__init__.py")):  # they only lose lines
        assert set(files[name].splitlines()) <= set((ROOT / name).read_text().splitlines())
    offered = re.findall(r'": "\.(\w+)",', files["models/__init__.py"])
    assert offered and all(f"models/{name}/__init__.py" in files for name in offered)
    assert not [name for name, text in files.items() if "_compat" in name + text]


def test_a_copy_of_video_prediction_is_small():
    files = files_of("vae")
    assert len([name for name in files if name.endswith(".py")]) <= 60
    assert "windows" not in files["data/video/__init__.py"].partition("\n")[2]


def test_a_copy_leaves_out_what_other_tasks_need():
    files = files_of("matching")
    assert not [name for name in files if re.search("vrnn|spade|gqn|land|video|console", name)]
    names = re.findall(r"^([\w-]+)==", files["requirements.txt"], re.MULTILINE)
    assert {"torch", "opencv-python-headless", "PyYAML", "pillow"} <= set(names)
    assert not {"av", "rasterio", "scikit-learn", "google-crc32c"} & set(names)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("trian", "Did you mean train"),
        ("train superes", "Did you mean superres"),
        ("train --cpu", "name a task"),
        ("train --preset tiny vae", "before its own"),
        ("train --config_file none.yaml vae", "does not exist. Ours: cpu"),
        ("new here --task maching", "Did you mean matching"),
    ],
)
def test_a_slip_is_named(words, message):
    with pytest.raises(UserError, match=message):
        main(words.split())


@pytest.mark.parametrize("flag", [["--config_file", "cpu"], ["--config_file=cpu.yaml"]])
def test_words_before_the_task_are_the_launchers(flag, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    started = []
    monkeypatch.setattr(os, "execve", lambda _, words, __: started.extend(words))
    main(["train", *flag, "gan", "--data", "vae", "--out", "a b; $(c)"])
    config = str(ROOT / "accelerate_configs/cpu.yaml")
    assert started[1:6] == ["-m", "accelerate.commands.launch", "--quiet", "--config_file", config]
    assert started[6:] == ["--module", "train_gan", "--data", "vae", "--out", "a b; $(c)"]


def test_help_names_every_task_without_loading_torch():
    command = [sys.executable, "-X", "importtime", "-m", "console", "--help"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "vae" in tasks() and all(f"  {task} " in result.stdout for task in tasks())
    assert "torch" not in result.stderr
