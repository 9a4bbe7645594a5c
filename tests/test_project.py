"""The layout's rules, and the wheel."""

import ast
import subprocess
import sys
import zipfile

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


def test_the_wheel_holds_one_package_that_works(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, cwd=tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        tops = {name.split("/")[0] for name in wheel.namelist()}
        wheel.extractall(tmp_path)
    assert {top for top in tops if not top.endswith(".dist-info")} == {"visionloops"}
    subprocess.run([sys.executable, "-c", USE_THE_WHEEL], check=True, cwd=tmp_path)
    assert (tmp_path / "future.gif").exists()
