"""Every script on CUDA, in each precision, with a resume."""

import pytest
import torch
from safetensors.torch import load

from tests.scripts.test_promises import SCRIPTS
from tests.support.running import launch, metrics, series, weights

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
]

STEPS = 48  # fp16 may skip its first steps while it finds its scale
RUN = ("--steps", STEPS, "--batch-size", 4, "--log-every", 1, "--val-samples", 5, "--workers", 1)


def on_gpu(script, precision, *flags, config="gpu.yaml"):
    output = launch(script, *RUN, *flags, config=config, launcher=["--mixed_precision", precision])
    assert "device cuda" in output
    assert f"precision {'float32' if precision == 'no' else precision}" in output
    return output


def losses(run):
    return {line["step"]: line["train/loss"] for line in metrics(run) if "train/loss" in line}


@pytest.fixture(scope="module", params=[script.name for script in SCRIPTS])
def script(request):
    return request.param


@pytest.fixture(scope="module")
def float32(script, tmp_path_factory):
    on_gpu(script, "no", "--out", out := tmp_path_factory.mktemp("float32"), "--stop-at", 2)
    return losses(out)


@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
def test_it_trains_and_resumes(script, precision, float32, tmp_path):
    on_gpu(script, precision, "--out", tmp_path / "unbroken", "--stop-at", 26)
    on_gpu(script, precision, "--out", tmp_path / "run", "--stop-at", 24)
    assert "resuming after step 24" in on_gpu(script, precision, "--out", tmp_path / "run")

    resumed, unbroken = losses(tmp_path / "run"), losses(tmp_path / "unbroken")
    assert series(tmp_path / "run", "step") == list(range(1, STEPS + 1))
    assert len(resumed) >= (STEPS // 2 if precision == "fp16" else STEPS)
    if precision != "fp16":
        assert {step: resumed[step] for step in float32} == pytest.approx(float32, rel=0.05)
    # cuDNN's fastest kernels do not repeat bit for bit.
    shared = sorted(resumed.keys() & unbroken.keys())[-2:]
    assert [resumed[s] for s in shared] == pytest.approx([unbroken[s] for s in shared], rel=0.1)
    assert all(x.isfinite().all() for x in load(weights(tmp_path / "run")).values())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are not two CUDA devices")
def test_two_gpus_match_one(script, float32, tmp_path, monkeypatch):
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    on_gpu(script, "no", "--out", tmp_path, "--stop-at", 2, config="multi_gpu_bf16.yaml")
    assert losses(tmp_path) == pytest.approx(float32, rel=1e-2)  # convolutions use TF32
