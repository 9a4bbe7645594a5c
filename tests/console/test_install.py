"""The installed command, and the copies that it makes, in clean virtual environments."""

import shlex
import shutil
import subprocess
import tomllib

import pytest

from console.new import files_of
from console.tasks import tasks
from tests.support import media, posed, rasters, scenes
from tests.support.environments import Environment
from tests.support.running import ROOT, metrics

pytestmark = pytest.mark.slow
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
TINY = ("--preset", "tiny", "--steps", 2, "--threads", 1)
MODELS = """
import sys, visionloops.models as models
for name in (name for name in models.__all__ if not name.endswith("Config")):
    assert getattr(models, name).from_pretrained and getattr(models, name).save_pretrained
models.VRNN.from_pretrained("run").save_pretrained("model")
assert not {"models", "data", "common", "training", "console"} & sys.modules.keys()
"""


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("venv"), PROJECT["dependencies"])
    environment.install(wheel)
    return environment


@pytest.fixture
def from_git(tmp_path_factory):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    ignored = shutil.ignore_patterns(".*", "__pycache__", "runs", "dist", "tests", "docs")
    clone = shutil.copytree(ROOT, tmp_path_factory.mktemp("git") / "clone", ignore=ignored)
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=0"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "all"]):
        subprocess.run([*git, *words], check=True, cwd=clone)
    needs = [*PROJECT["dependencies"], "hatchling"]
    environment = Environment(tmp_path_factory.mktemp("venv"), needs)
    environment.install(f"git+{clone.as_uri()}")
    shutil.rmtree(clone)
    return environment


def next_command(printed):
    return shlex.split(printed.rpartition("try next: ")[2].splitlines()[0])


@pytest.mark.parametrize("source", ["installed", "from_git"])
def test_the_command_works_from_any_folder_with_the_users_config(source, request, tmp_path):
    run = request.getfixturevalue(source).run
    for name in ("random.py", "data/__init__.py", "models/__init__.py"):  # the user's own
        posed.write(tmp_path / "work" / name, b"raise SystemExit('the wrong module')")
    config = (ROOT / "accelerate_configs/cpu_2_processes.yaml").read_bytes()
    posed.write(tmp_path / "home/accelerate/default_config.yaml", config)
    here = {"cwd": tmp_path / "work", "HF_HOME": str(tmp_path / "home")}

    assert run("visionloops", "--version", **here) == f"visionloops {PROJECT['version']}\n"
    assert all(task in run("visionloops", "--help", **here) for task in tasks())
    assert "visionloops train gan" in run("visionloops", "train", "gan", "--help", **here)
    printed = run("visionloops", "train", "vae", *TINY, "--out", tmp_path / "run", **here)
    assert "2 processes" in printed
    assert next_command(printed)[:2] == ["visionloops", "predict"]
    run(*next_command(printed), **here)
    assert (tmp_path / "work/future.gif").exists()
    run("python", "-c", MODELS, cwd=tmp_path)
    assert (tmp_path / "model/README.md").exists()
    run("visionloops", "new", "copy", "--task", "gan", **here)
    assert (tmp_path / "work/copy/train_gan.py").read_text() == (ROOT / "train_gan.py").read_text()


def videos(folder):
    for number in range(2):
        media.save_video(folder / f"{number}.mp4", media.drifting(6, (64, 64), number))


def tiles(folder):
    rasters.folders(folder, height=64)


DATA = {
    "vae": videos,
    "superres": videos,
    "matching": lambda folder: [scenes.colmap_scene(folder / f"{n}", seed=n) for n in range(2)],
    "gan": tiles,
    "segment": tiles,
    "views": lambda folder: posed.tfrecords(folder, posed.rooms(10)),
    "objects": lambda folder: posed.clevr_lists(folder, posed.rooms(10), "train"),
}


@pytest.mark.parametrize("task", tasks())
def test_a_copy_trains_and_predicts_with_its_own_requirements_alone(task, installed, tmp_path):
    copy = tmp_path / "my project"
    installed.run("visionloops", "new", copy, "--task", task, cwd=tmp_path)
    files = (path for path in copy.rglob("*") if path.is_file())
    assert {str(path.relative_to(copy)): path.read_text() for path in files} == files_of(task)

    own = Environment(tmp_path / "venv", (copy / "requirements.txt").read_text().splitlines())
    absent = "from importlib.util import find_spec; assert not find_spec('visionloops')"
    own.run("python", "-c", absent, cwd=copy)
    DATA[task](tmp_path / "data")
    launch = ["python", "-m", "accelerate.commands.launch", "--config_file"]
    script = ["accelerate_configs/cpu.yaml", f"train_{task}.py", *TINY, "--out", "run"]
    printed = own.run(*launch, *script, "--data", tmp_path / "data", cwd=copy)
    assert metrics(copy / "run")[-1]["step"] == 2
    own.run(*next_command(printed), cwd=copy)
    assert (copy / next_command(printed)[-1]).exists()
