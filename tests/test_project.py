"""The layout's rules, and the wheel."""

import ast
import re
import subprocess
import sys
from collections import Counter
from importlib import import_module

import pytest
from accelerate.commands.config.config_args import load_config_from_file

from tests.support.running import ROOT

MAY_IMPORT = {
    "common": set(),
    "console": {"common"},
    "models": {"common"},
    "data": {"common"},
    "training": {"common"},
    "evaluation": {"common", "models", "data"},
    "inference": {"common", "models", "data"},
}
SCRIPTS = {path.stem for path in ROOT.glob("train_*.py")}


def our_imports(path):
    ours, found = MAY_IMPORT.keys() | SCRIPTS, set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):  # the wheel's build prefixes only `from` imports
            assert not {alias.name.split(".")[0] for alias in node.names} & ours, path
        elif isinstance(node, ast.ImportFrom):
            found.add(node.module.split(".")[0])
    return found & ours


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_a_package_imports_only_those_below_it(package):
    for path in (ROOT / package).rglob("*.py"):
        assert our_imports(path) <= MAY_IMPORT[package] | {package}, path


@pytest.mark.parametrize("script", sorted(SCRIPTS))
def test_a_script_imports_no_other_script_and_no_inference(script):
    assert not our_imports(ROOT / f"{script}.py") & (SCRIPTS | {"inference"})


@pytest.mark.parametrize("script", sorted(SCRIPTS))
def test_a_script_imports_from_front_doors_in_at_most_ten_lines(script):
    body = ast.parse((ROOT / f"{script}.py").read_bytes()).body
    imports = [node for node in body if isinstance(node, ast.ImportFrom)]
    ours = [node for node in imports if node.module.split(".")[0] in MAY_IMPORT]
    assert 0 < sum(node.end_lineno - node.lineno + 1 for node in ours) <= 10
    for node in ours:
        if node.module != f"evaluation.{script.removeprefix('train_')}":
            assert re.fullmatch(r"training|(models|data)\.\w+", node.module)
            assert {alias.name for alias in node.names} <= {*import_module(node.module).__all__}


@pytest.mark.parametrize("task", sorted(name.removeprefix("train_") for name in SCRIPTS))
def test_a_task_has_its_files(task):
    parts = ["models/{}/convert.py", "evaluation/{}.py", "inference/{}.py", "docs/{}.md"]
    assert [part for part in parts if not (ROOT / part.format(task)).is_file()] == []


@pytest.mark.parametrize("kind", ["video", "pairs", "land", "scenes"])
def test_each_kind_of_data_has_the_same_file_names(kind):
    names = {path.stem for path in (ROOT / "data" / kind).glob("*.py")}
    assert names >= {"discover", "dataset", "hub", "synthetic"}


def source_files():
    return [path for package in MAY_IMPORT for path in (ROOT / package).rglob("*.py")]


def test_no_source_folder_has_more_than_twenty_files():
    assert max(Counter(path.parent for path in source_files()).values()) <= 20


def test_no_module_imports_a_private_name():
    found = [
        (path.name, node.module, alias.name)
        for path in source_files()
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ImportFrom) and path.name != "private_apis.py"
        for alias in node.names
        if re.search(r"\._(?!_|compat)", f"{node.module}.{alias.name}")
    ]
    assert found == []


@pytest.mark.parametrize("path", sorted(ROOT.glob("accelerate_configs/*")), ids=lambda p: p.name)
def test_accelerate_accepts_the_config(path):
    config = load_config_from_file(str(path))
    assert (config.num_processes > 1) == (config.distributed_type == "MULTI_GPU")


USE_THE_WHEEL = """
import sys, torch
from visionloops.models import VRNN, VRNNConfig
from visionloops import predict, train_vae
import numpy

VRNN(VRNNConfig(size=(16, 16), width=4)).save_pretrained("model")
assert VRNN.from_pretrained("model").sample(torch.rand(1, 2, 3, 16, 16), 2).shape[2] == 2
numpy.save("clip.npy", numpy.zeros((5, 16, 16), "uint8"))
predict.main(["model", "clip.npy", "--out", "future.gif"])
assert not {"models", "data", "common", "training"} & sys.modules.keys()
"""


def test_the_wheel_holds_one_package_that_works(wheel_files):
    tops = {path.name for path in wheel_files.iterdir()}
    assert {top for top in tops if not top.endswith(".dist-info")} == {"visionloops"}
    subprocess.run([sys.executable, "-c", USE_THE_WHEEL], check=True, cwd=wheel_files)
    assert (wheel_files / "future.gif").exists()
