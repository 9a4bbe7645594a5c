"""`predict.py`'s device, precision, threads, batches and progress."""

import numpy as np
import pytest
import torch
from tqdm import tqdm

import inference
from common.errors import UserError
from inference.gan import generate_image
from inference.segment import segment_image
from inference.superres import upscale_video
from models import VSRNet, VSRNetConfig
from tests.scripts.test_promises import SCRIPTS
from tests.support.devices import predict_as_suggested
from tests.support.running import call


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    runs = {}

    def trained(script):
        if script not in runs:
            runs[script] = tmp_path_factory.mktemp(script)
            call(script, "--steps", 1, "--val-samples", 1, "--out", runs[script])
        return runs[script]

    return trained


@pytest.fixture
def calls():
    """The input shape, thread count and autocast state of each call of a convolution or linear."""
    seen = []

    def note(module, inputs):
        if isinstance(module, torch.nn.Conv2d | torch.nn.Linear):
            seen.append(
                (inputs[0].shape, torch.get_num_threads(), torch.is_autocast_enabled("cpu"))
            )

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield seen


@pytest.mark.parametrize("script", [script.name for script in SCRIPTS])
def test_every_task_takes_a_device_a_precision_and_threads(
    script, trained, tmp_path, calls, capsys
):
    run, threads = trained(script), torch.get_num_threads()
    calls.clear()
    flags = ("--device", "cpu", "--precision", "bf16", "--threads", 3)
    assert predict_as_suggested(run, tmp_path, *flags).exists()
    assert "device cpu, 3 threads, precision bf16" in capsys.readouterr().out
    assert {x[1] for x in calls} == {3} and any(x[2] for x in calls)
    assert torch.get_num_threads() == threads


def test_a_device_that_is_not_there_is_refused_and_fp16_on_a_cpu_is_named(
    trained, tmp_path, capsys
):
    with pytest.raises(UserError, match=r"--device cuda:99 is not available.*can use cpu"):
        predict_as_suggested(trained("train_vae"), tmp_path, "--device", "cuda:99")
    predict_as_suggested(trained("train_vae"), tmp_path, "--precision", "fp16")
    assert "fp16 needs a GPU" in capsys.readouterr().err


def test_accelerate_use_cpu_keeps_a_prediction_off_the_accelerator(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    for value, device in [("1", "cpu"), ("True", "cpu"), ("false", "cuda")]:
        monkeypatch.setenv("ACCELERATE_USE_CPU", value)
        assert inference.best_device().type == device


def test_a_lack_of_memory_names_the_flags_that_help(trained, tmp_path, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    run = trained("train_segment")
    monkeypatch.setattr(torch.nn.Conv2d, "forward", fail)
    with pytest.raises(UserError, match=r"out of memory\. Lower --batch-size or --tile"):
        predict_as_suggested(run, tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(("tile", "largest"), [(64, 6), (8, 4)], ids=["frames", "tiles"])
def test_frames_and_their_tiles_give_the_same_in_batches(tile, largest, calls):
    torch.manual_seed(0)
    model = VSRNet(VSRNetConfig(widths=(4, 4), head="sigmoid"))
    video = np.random.default_rng(0).integers(256, size=(7, 28, 28, 3), dtype=np.uint8)
    alone = np.stack([*upscale_video(model, video, tile=tile, batch_size=1)]).astype(int)
    assert {x[0][0] for x in calls} == {1}
    batched = np.stack([*upscale_video(model, video, tile=tile, batch_size=6)])
    assert max(x[0][0] for x in calls) == largest
    assert batched.shape == (7, 112, 112, 3) and np.abs(batched - alone).max() <= 1


@pytest.mark.parametrize("task", ["gan", "segment"])
def test_land_tiles_give_the_same_in_batches(task, trained, calls):
    rng, run = np.random.default_rng(0), trained(f"train_{task}")
    if task == "gan":
        apply, given = generate_image, rng.integers(5, size=(70, 330), dtype=np.uint8)
    else:
        apply, given = segment_image, rng.integers(256, size=(70, 330, 3), dtype=np.uint8)
    calls.clear()
    alone = apply(run, given, tile=32, margin=8, batch_size=1)[0].astype(int)
    assert {x[0][0] for x in calls} == {1}
    batched = apply(run, given, tile=32, margin=8, batch_size=5)[0]
    assert max(x[0][0] for x in calls) == 5
    assert np.abs(batched - alone).mean() < 1e-3


@pytest.mark.parametrize("task", ["vae", "superres", "gan", "segment", "views", "objects"])
def test_progress_is_shown_with_a_total(task, trained, tmp_path, monkeypatch):
    run, totals = trained(f"train_{task}"), []

    def noting(items, label, total, **style):
        totals.append(total)
        return tqdm(items, label, total, **style)

    noting.external_write_mode = tqdm.external_write_mode
    monkeypatch.setattr("common.logging.tqdm", noting)
    predict_as_suggested(run, tmp_path)
    assert totals and all(totals)
