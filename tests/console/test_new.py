"""`visionloops new` in a folder that already holds a project."""

import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

from common.errors import UserError
from console import new, sources
from console.main import main
from console.new import copy_task, files_of
from console.prefix import PACKAGES
from tests.support.running import ROOT, snapshot

task_sources = cache(sources.task_sources)


@pytest.fixture(autouse=True)
def sources_are_parsed_once(monkeypatch):
    def copied(task):
        files, libraries = task_sources(task)
        return dict(files), libraries

    monkeypatch.setattr(new, "task_sources", copied)


def make(folder, *names):
    """The user's files. A name that ends in / is a folder, and one in @ a broken link."""
    for name in names:
        path = folder / name.rstrip("@")
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith("@"):
            path.symlink_to(folder / "nowhere")
        else:
            path.mkdir() if name.endswith("/") else path.write_text("mine")


def copy(folder, *flags, task="vae"):
    """The text of each new file. The old ones must be unchanged."""
    before = snapshot(folder)
    main(["new", str(folder), "--task", task, *flags])
    after = snapshot(folder)
    assert before.items() <= after.items()
    return {str(p.relative_to(folder)): after[p].decode() for p in after.keys() - before.keys()}


def tops(files):
    return {name.partition("/")[0] for name in files}


def test_a_script_is_one_file_that_imports_from_the_package(tmp_path, capsys):
    make(tmp_path, "models.py", "data/", "README.md")
    ((name, text),) = copy(tmp_path, "--script", task="train_vae.py").items()
    assert "from visionloops.training import" in text
    assert text.replace("from visionloops.", "from ") == (ROOT / name).read_text()
    printed = capsys.readouterr().out
    assert f"accelerate launch {tmp_path / name}" in printed and "must be installed" in printed


def test_a_script_has_no_package(tmp_path, capsys):
    with pytest.raises(SystemExit):
        copy(tmp_path, "--script", "--package", "lab")
    assert "not allowed with" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [[], ["--script"], ["--package", "lab"]])
def test_the_list_names_what_is_then_written(flags, tmp_path, capsys):
    main(["new", "--task", "vae", "--list", *flags])
    assert capsys.readouterr().out.split() == sorted(copy(tmp_path / "empty", *flags))
    make(tmp_path, "project/predict.py", "project/README")
    capsys.readouterr()
    main(["new", str(tmp_path / "project"), "--task", "vae", "--list", *flags])
    assert capsys.readouterr().out.split() == sorted(copy(tmp_path / "project", *flags))


@pytest.mark.parametrize("package", ["lab", "models"])
def test_a_package_holds_all_modules_and_is_all_that_they_import(package, tmp_path):
    files = copy(tmp_path, "--package", package)
    assert tops(files) == tops(files_of("vae")) - {*PACKAGES} | {package}
    code = "\n".join(text for name, text in files.items() if name.endswith(".py"))
    for module in re.findall(r"(?m)^\s*from ([\w.]+) import", code):
        if module.partition(".")[0] in {*PACKAGES, package, "visionloops"}:
            path = module.replace(".", "/")
            assert {f"{path}.py", f"{path}/__init__.py"} & files.keys(), module


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("my-lab", "identifier"),
        ("", "identifier"),
        ("class", "reserves"),
        ("__main__", "reserves"),
        ("json", "standard library"),
        ("yaml", "hide the library"),
        ("sympy", "hide the library"),
        ("visionloops", "uses that name"),
        ("train_vae", "uses that name"),
        ("mine", "already has mine.py"),
        ("lib", "ignores lib/"),
    ],
)
def test_a_package_name_that_cannot_work_is_refused(name, message, tmp_path):
    make(tmp_path, "mine.py")
    (tmp_path / ".gitignore").write_text("lib/\n")
    with pytest.raises(UserError, match=message):
        copy(tmp_path, "--package", name)
    assert len(list(tmp_path.iterdir())) == 2


def test_a_copy_stays_flat_beside_files_that_do_not_clash(tmp_path):
    make(tmp_path, "data.csv", "train.py", "slurm/mine.sh", "accelerate_configs/")
    shutil.copy(ROOT / "accelerate_configs/cpu.yaml", tmp_path / "accelerate_configs")
    assert copy_task("vae", tmp_path) == len(files_of("vae")) - 1
    assert all((tmp_path / name).read_text() == text for name, text in files_of("vae").items())


@pytest.mark.parametrize("taken", ["data/", "Data/", "models.py", "training", "common@"])
def test_a_copy_goes_into_a_package_where_a_name_would_clash(taken, tmp_path, capsys):
    make(tmp_path, taken)
    assert copy(tmp_path) == files_of("vae", package="visionloops_vae")
    why = f"package visionloops_vae, because {tmp_path} already has {taken.rstrip('/@')}"
    assert why in capsys.readouterr().out


@pytest.mark.parametrize(
    ("taken", "ours", "mention"),
    [
        ("predict.py", "predict.py", "python -m visionloops_vae.predict"),
        ("predict/", "predict.py", "python -m visionloops_vae.predict"),
        ("slurm/job.sh", "slurm/job.sh", "visionloops_vae/slurm/job.sh"),
        ("slurm", "slurm/job.sh", "visionloops_vae/slurm/job.sh"),
        ("accelerate_configs/gpu.yaml@", "accelerate_configs/cpu.yaml", "_vae/accelerate_configs/"),
    ],
)
def test_a_support_file_whose_path_is_taken_goes_into_the_package(taken, ours, mention, tmp_path):
    make(tmp_path, taken)
    files = copy(tmp_path)
    assert f"visionloops_vae/{ours}" in files and ours not in files
    assert mention in files["README.md"]
    assert any(mention in text for name, text in files.items() if name.endswith(".py"))


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
@pytest.mark.parametrize(
    ("patterns", "flat"),
    [
        ("data/\nmodels/\n.*", False),
        ("/project/data/*\n!/project/data/.gitkeep", False),
        ("**/[Dd]ata/**", False),
        ("video  \r\nslurm*", False),
        ("# data/\n/data/\ncache*/\n*.py[cod]\nmodels/\n!models/", True),
        ("*\n!*/\n!*.*\n!LICENSE", True),
    ],
)
def test_git_ignores_no_file_of_a_copy(patterns, flat, tmp_path):
    def git(*words):
        command = ["git", "-c", "core.excludesFile=", *words]
        return subprocess.check_output(command, cwd=tmp_path, text=True).split()

    git("init", "-q")
    (tmp_path / ".gitignore").write_text(f"{patterns}\n__pycache__/\n")
    files = copy(tmp_path / "project")
    assert ("data" in tops(files)) == flat
    make(tmp_path, "project/visionloops_vae/data/__pycache__/cache.pyc")
    seen = git("ls-files", "--others", "--exclude-standard", "project")
    assert set(seen) == {f"project/{name}" for name in files}


@pytest.mark.parametrize(("repository", "flat"), [("project/.git/", True), (".git/", False)])
def test_a_gitignore_counts_only_within_its_repository(repository, flat, tmp_path, capsys):
    make(tmp_path, repository)
    (tmp_path / ".gitignore").write_text("data/")
    assert ("data" in tops(copy(tmp_path / "project"))) == flat
    assert (f"{tmp_path / '.gitignore'} ignores data/" in capsys.readouterr().out) != flat


@pytest.mark.parametrize(
    "theirs",
    [("README.md", "LICENSE", "requirements.txt"), ("readme.rst", "COPYING", "requirements/")],
)
def test_a_users_readme_licence_and_requirements_are_kept(theirs, tmp_path, capsys):
    make(tmp_path, *theirs)
    files = copy(tmp_path)
    readme, *others = ours = [
        "README-visionloops-vae.md",
        "LICENSE-visionloops",
        "requirements-visionloops-vae.txt",
    ]
    assert sorted(files.keys() - files_of("vae").keys()) == sorted(ours)
    assert all(name in files[readme] for name in others)
    assert f"Its {readme} says" in capsys.readouterr().out


def test_a_second_task_and_a_second_copy_go_into_the_same_folder(tmp_path):
    copy(tmp_path)
    assert tops(copy(tmp_path, task="gan")) == {
        "train_gan.py",
        "visionloops_gan",
        "README-visionloops-gan.md",
        "requirements-visionloops-gan.txt",
    }
    (tmp_path / "train_gan.py").rename(tmp_path / "mine.py")
    again = copy(tmp_path, task="gan")
    assert tops(again) == {"train_gan.py", "visionloops_gan_2", "README-visionloops-gan_2.md"}


@pytest.mark.parametrize("flags", [[], ["--script"], ["--package", "lab"]])
@pytest.mark.parametrize("taken", ["train_vae.py", "train_vae.py@"])
def test_a_taken_script_is_refused(taken, flags, tmp_path):
    make(tmp_path, taken)
    with pytest.raises(UserError, match=r"already has train_vae\.py"):
        copy(tmp_path, *flags)
    assert [path.name for path in tmp_path.iterdir()] == ["train_vae.py"]


@pytest.mark.parametrize("flags", [[], ["--script"]])
def test_a_file_is_no_folder_to_copy_into(flags, tmp_path):
    make(tmp_path, "file")
    with pytest.raises(UserError, match=r"cannot .*file"):
        main(["new", str(tmp_path / "file"), "--task", "vae", *flags])


def test_a_copy_is_whole_or_absent(tmp_path, monkeypatch):
    def full_disk(path, mode="r", *args, real=Path.open, **kwargs):
        if mode == "x" and path.name == "run.py":
            raise OSError(28, "No space left on device")
        return real(path, mode, *args, **kwargs)

    make(tmp_path, "data/")
    monkeypatch.setattr(Path, "open", full_disk)
    with pytest.raises(UserError, match=r"run\.py: No space left"):
        copy(tmp_path)
    assert list(tmp_path.rglob("*")) == [tmp_path / "data"]
