import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

# Set before any library reads them: no network, and none of the user's caches or configs.
_scratch = tempfile.TemporaryDirectory(prefix="visionloops-tests-")
os.environ.update(
    VISIONLOOPS_CACHE=f"{_scratch.name}/cache",
    HF_HOME=f"{_scratch.name}/hf",
    HF_HUB_OFFLINE="1",
    ACCELERATE_USE_CPU="1",
    OMP_NUM_THREADS="1",
)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # hundreds of processes import the same modules
if sys.platform != "win32":  # Linux's usual `ulimit -n`
    import resource

    _soft, _hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(_soft, 1024), _hard))
if Path("/sys/class/net/lo").exists():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"


def pytest_collection_modifyitems(items):
    """The longest test starts first, or it would end alone, with the other cores idle."""
    items.sort(key=lambda item: "test_the_gpu_report_passes" not in item.name)


@pytest.fixture(autouse=True)
def messages_reach_caplog():
    from common.logging import log, print_messages

    os.environ.pop("VISIONLOOPS_READING", None)  # an earlier test's run may have set it
    print_messages()  # this forgets what has been warned of once
    log.handlers, log.propagate = [], True
    log.setLevel("INFO")


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    folder, root = tmp_path_factory.mktemp("wheel"), Path(__file__).parents[1]
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, root]
    subprocess.run(build, check=True, cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.fixture
def wheel_files(wheel, tmp_path):
    """A folder into which the wheel is unpacked."""
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    return tmp_path


@pytest.fixture
def small_disk(tmp_path):
    """A file system of 64 MB, mounted where nothing but this test sees it."""
    from tests.support import limits

    with limits.small_disk(tmp_path / "disk") as disk:
        yield disk or pytest.skip("this system lets no user mount a small disk")


@pytest.fixture
def few_landscapes(monkeypatch):
    """For a test that makes the built-in tiles again and again, in a cache of its own."""
    monkeypatch.setattr("data.land.synthetic._COUNT", 3)


@pytest.fixture
def real_data():
    """Third-party data that is not in the repository."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("VISIONLOOPS_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip("no real data: set VISIONLOOPS_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def random_vgg(tmp_path_factory):
    """A folder with random weights in the shapes of VGG-16."""
    import torch
    from safetensors.torch import save_file

    folder, weights, channels = tmp_path_factory.mktemp("vgg"), {}, 3
    widths = [64] * 2 + [128] * 2 + [256] * 3 + [512] * 6
    torch.manual_seed(0)
    for number, width in zip([0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28], widths, strict=True):
        weights[f"features.{number}.weight"] = (
            torch.randn(width, channels, 3, 3) / channels**0.5 / 2
        )
        weights[f"features.{number}.bias"], channels = torch.zeros(width), width
    save_file(weights, folder / "model.safetensors")
    return folder
