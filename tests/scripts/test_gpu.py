"""Every script and prediction on CUDA. test_simulated_gpu.py runs these on the simulated device."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from PIL import Image
from safetensors.torch import load, load_file

import train_gan
import train_vae
from common.errors import UserError
from common.sampling import Noise
from models.superres import flow
from tests.scripts.test_promises import SCRIPTS
from tests.scripts.test_speed import watch_steps
from tests.support.devices import IS_SIMULATED, counting_waits, predict_as_suggested
from tests.support.running import call, launch, metrics, series, weights
from training import Options, Run, checkpoints, set_up


@dataclass
class Config(Options):
    task = "mine"


pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
]

NAMES = [script.name for script in SCRIPTS]
MODELS = [*NAMES, "train_views --arch jump", "train_objects --arch iodine"]
# The options of the small and medium presets that the tiny ones lack.
RECIPES = [
    "train_vae --patch 2 --warp 2 --skips --muon-scale 1",
    "train_vae --patch 2 --warp 2 --sprites 2",
    "train_views --film --palette 4",
    "train_objects --arch iodine --joint-channels --generated tetrominoes",
]
RUN = ("--steps", 4, "--batch-size", 4, "--val-samples", 2, "--log-with", "none", "--no-tf32")
QUIET = ("--log-every", 0, "--eval-every", 0, "--save-every", 0)


@pytest.fixture
def train(monkeypatch, tmp_path):
    """Trains in this process, on the GPU in a precision or else on the CPU, and returns the run."""

    def forget_the_last_accelerator():
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        torch.use_deterministic_algorithms(False)

    def train(command, name, *flags, precision="no"):
        forget_the_last_accelerator()
        monkeypatch.setenv("ACCELERATE_USE_CPU", str(int(precision == "cpu")))
        monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", precision.replace("cpu", "no"))
        call(*command.split(), *RUN, *flags, "--out", tmp_path / name)
        device = (tmp_path / name / "train.log").read_text().rpartition("device ")[2].split(",")[0]
        assert device == ("cpu" if precision == "cpu" else "cuda")
        return tmp_path / name

    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # before this process's first matmul
    yield train
    forget_the_last_accelerator()


@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
@pytest.mark.parametrize("command", [*MODELS, *RECIPES, "train_superres --arch recurrent"])
def test_it_trains_as_on_a_cpu_resumes_and_predicts(command, precision, train, tmp_path, capsys):
    if command == "train_matching":  # with 64 matches, pruning a few others moves a loss by 7%
        command += " --matches 1024"
    cpu = train(command, "cpu", "--stop-at", 2, precision="cpu")
    train(command, "run", "--stop-at", 2, "--eval-every", 1, precision=precision)
    run = train(command, "run", precision=precision)

    name, log = precision.replace("no", "float32"), (run / "train.log").read_text()
    assert "resuming after step 2" in log and f"precision {name}" in log
    assert ", 0 loader workers" not in log and "workers failed" not in log
    assert series(run, "step") == [1, 2, 3, 4]
    assert "train/loss" in metrics(run)[0]  # even in fp16, the first step is taken
    losses = series(run, "train/loss")[: 2 if precision == "no" else 1]
    tolerance = 5e-3 if precision == "no" else 0.05
    assert losses == pytest.approx(series(cpu, "train/loss")[: len(losses)], rel=tolerance)
    assert all(x.isfinite().all() for x in load(weights(run)).values())

    capsys.readouterr()
    assert predict_as_suggested(run, tmp_path, "--precision", name).exists()
    printed = capsys.readouterr().out
    assert "device cuda" in printed and f"precision {name}" in printed


@pytest.mark.parametrize(
    ("command", "suffix"), [("train_superres", ""), ("train_gan", ".png"), ("train_vae", "")]
)
def test_a_prediction_in_batches_is_that_of_the_cpu(command, suffix, train, tmp_path):
    run, images = train(command, "run", "--steps", 1), {}
    flags = {"train_vae": ("--horizon", 2), "train_superres": ("--tile", 12)}.get(
        command, ("--tile", 96)
    )
    for device in ("cpu", "cuda"):
        out = predict_as_suggested(
            run, tmp_path / device, "--device", device, *flags, suffix=suffix
        )
        files = sorted(out.parent.rglob("*.png"))
        images[device] = np.stack([np.asarray(Image.open(file), int) for file in files])
    assert np.abs(images["cuda"] - images["cpu"]).mean() < 0.1


@pytest.mark.parametrize(
    "command",
    [
        *MODELS,
        *RECIPES,
        "train_superres --flow self-supervised",
        "train_superres --arch recurrent",
        "train_views --encoder tower",
        "train_views --encoder pool",
        "train_gan --inputs dem labels --original-padding",
        "train_segment --loss sigmoid",
        "train_matching --fundamental",
        "train_matching --preset small --width 16 --keypoints 400",
    ],
)
def test_a_deterministic_run_resumes_bit_for_bit(command, train):
    flags = ("--deterministic", "--steps", 2, "--workers", 0)
    train(command, "resumed", *flags, "--stop-at", 1)
    assert weights(train(command, "resumed", *flags)) == weights(train(command, "whole", *flags))


@pytest.mark.parametrize(
    ("command", "precision"),
    [
        *((command, precision) for command in MODELS for precision in ("no", "fp16")),
        ("train_superres --flow self-supervised", "no"),
        ("train_superres --flow lucas-kanade", "no"),
        ("train_superres --arch recurrent --muon-lr 0", "no"),
        ("train_vae --grad-accum 2 --clip-grad-norm 1 --activation-checkpointing", "bf16"),
    ],
)
def test_between_lines_of_the_log_a_step_does_not_wait(command, precision, train, monkeypatch):
    counts = {}

    class Watch:
        def __init__(self, step):
            self.number, self.context = step.number, counting_waits()

        def __enter__(self):
            counts[self.number] = self.context.__enter__()

        def __exit__(self, *error):
            self.context.__exit__(*error)

    watch_steps(monkeypatch, Watch)
    train(command, "run", *QUIET, "--steps", 5, "--stop-at", 4, precision=precision)
    assert counts[4]  # the last step is saved
    waits = [*counts[3].elements()]
    if command == "train_matching":  # the solvers check their status
        assert waits and all("epipolar.py" in place for place in waits)
        assert len(waits) == 2 or not IS_SIMULATED
    else:
        assert waits == []


def test_the_loader_computes_the_flow_and_sends_it_along(train, monkeypatch):
    devices, forward = [], flow.DISFlow.forward
    monkeypatch.setattr(
        flow.DISFlow, "forward", lambda self, x: devices.append(x.device) or forward(self, x)
    )
    train("train_superres", "run", *QUIET, "--stop-at", 2)
    assert devices == []  # it ran in the workers alone


def spoil(monkeypatch, numbers):
    weight = lambda step, cfg: torch.nan if step.number in numbers else 1.0  # noqa: E731
    monkeypatch.setattr(train_vae, "kl_weight", weight)


def test_steps_are_skipped_alike_however_late_the_host_learns_of_it(train, monkeypatch):
    spoil(monkeypatch, {2, 3})
    flags = ("--size", 16, "--deterministic", "--steps", 5)
    early, late = train("train_vae", "early", *flags), train("train_vae", "late", *flags, *QUIET)
    assert weights(late) == weights(early)
    assert series(late, "train/skipped") == [2]
    assert series(late, "train/loss") == pytest.approx([np.mean(series(early, "train/loss"))])
    assert "step 3 is skipped: its loss is not finite" in (late / "train.log").read_text()


def test_a_run_that_diverged_between_lines_ends_with_the_weights_from_before(
    train, monkeypatch, tmp_path
):
    spoil(monkeypatch, range(3, 13))
    flags = ("--size", 16, "--deterministic", "--steps", 15, *QUIET)
    with pytest.raises(UserError, match=r"step 12, for 10 steps in a row.*diverged-step-00000002"):
        train("train_vae", "run", *flags)
    good = train("train_vae", "good", *flags, "--stop-at", 2) / "checkpoints/step-00000002"
    kept = tmp_path / "run/checkpoints/diverged-step-00000002"
    torch.testing.assert_close(
        *(load_file(x / "model.safetensors") for x in (kept, good)), rtol=0, atol=0
    )


def test_a_bad_gan_step_changes_neither_network_nor_the_average(train, monkeypatch):
    train("train_gan", "run", "--stop-at", 2)
    monkeypatch.setattr(train_gan, "colour_loss", lambda fake, *_: fake.mean() * torch.inf)
    run = train("train_gan", "run", "--stop-at", 3)
    before, after = (
        [load_file(file) for file in sorted(folder.glob("model*.safetensors"))]
        for folder in sorted(run.glob("checkpoints/*"))
    )
    assert len(before) == 3
    torch.testing.assert_close(before, after, rtol=0, atol=0)


@pytest.mark.parametrize("first", ["fp16", "no"])
def test_fp16_finds_its_loss_scale_without_spending_steps_and_resumes_exactly(first, train):
    flags = ("--size", 16, "--deterministic", "--steps", 3)
    train("train_vae", "run", *flags, "--stop-at", 1, precision=first)
    run = train("train_vae", "run", *flags, precision="fp16")
    assert len(series(run, "train/loss")) == 3 and not series(run, "train/skipped")
    assert torch.load(run / "checkpoints/step-00000003/scaler.pt")["scale"] < 65536
    if first == "fp16":
        assert weights(run) == weights(train("train_vae", "whole", *flags, precision="fp16"))


def test_an_fp16_step_is_repeated_only_for_the_optimiser_that_overflowed(train, monkeypatch):
    numbers, step, hinge = [], train_gan.train_step, train_gan.hinge_loss
    monkeypatch.setattr(train_gan, "train_step", lambda *x: numbers.append(x[4].number) or step(*x))
    monkeypatch.setattr(train_gan, "hinge_loss", lambda *x: 1e6 * hinge(*x))
    checkpoint = train("train_gan", "run", "--stop-at", 1, precision="fp16") / "checkpoints"
    files = [*checkpoint.glob("*/optimizer*.bin")]
    assert numbers.count(1) > 2 and len(files) == 2
    steps = {int(x["step"]) for file in files for x in torch.load(file, "cpu")["state"].values()}
    assert steps == {1}


class OnTheDevice(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.full((2,), index / 8, device="cuda")


@pytest.mark.parametrize(("factor", "is_repeated"), [(1e-2, False), (1e3, True)])
def test_a_users_own_parts_train_in_fp16(factor, is_repeated, train, tmp_path, monkeypatch):
    """A dataset that no worker can read, an expanded buffer, and fused SGD with momentum."""
    train("train_views", "other", "--stop-at", 1, precision="fp16")  # it sets Accelerate up
    accelerator, numbers = Accelerator(), []
    cfg = Config(steps=3, batch_size=4, out=tmp_path / "run", log_with=("none",))
    set_up(accelerator, cfg)
    net = torch.nn.Linear(2, 1)
    net.register_buffer("grid", torch.ones(1, device="cuda").expand(4, 2), persistent=False)
    sgd = torch.optim.SGD(net.cuda().parameters(), 1e-6, momentum=0.9, fused=True)
    model, optimizer = accelerator.prepare(net, sgd)
    with Run(accelerator, cfg, net, OnTheDevice()) as run:
        for step in run.steps():
            numbers.append(step.number)
            loss = factor * model(step.micro_batches[0].data).mean()
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            run.record({"loss": loss})
    assert (numbers != [1, 2, 3]) == is_repeated
    assert sgd.state[net.bias]["momentum_buffer"].item() == pytest.approx(2.71 * factor, rel=1e-2)
    assert "workers failed" in (tmp_path / "run/train.log").read_text()


def test_a_run_keeps_the_kind_of_noise_with_which_it_began(train, monkeypatch):
    kinds, start = [], Noise.__init__

    def noting(self, keys, device, batched=True):
        kinds.append(batched)
        start(self, keys, device, batched)

    monkeypatch.setattr(Noise, "__init__", noting)
    for name, precision, batched in [("new", "no", True), ("old", "cpu", False)]:
        run = train("train_views", name, *QUIET, "--stop-at", 1, precision=precision)
        progress = run / "checkpoints/step-00000001" / checkpoints._PROGRESS_FILE
        assert ("batched_noise" in json.loads(progress.read_text())) == batched
        kinds.clear()
        train("train_views", name, *QUIET, "--stop-at", 2)
        assert kinds == [batched]


@pytest.mark.parametrize("size", [5, 2**14 + 1])
def test_a_sample_has_the_same_noise_in_any_batch_and_no_draw_waits(size):
    device, keys = torch.device("cuda"), [(number,) for number in range(6)]
    with counting_waits() as waits:
        noise = Noise(keys, device)
        first, second = noise((6, size)), noise((6, size))
    assert not waits
    assert torch.equal(first[2:4], Noise(keys[2:4], device)((2, size)))
    assert not torch.equal(first, second)


@pytest.mark.skipif(
    not IS_SIMULATED and torch.cuda.device_count() < 2, reason="there are not two CUDA devices"
)
@pytest.mark.parametrize("script", NAMES)
def test_two_gpus_match_one(script, train, tmp_path, monkeypatch):
    one = train(script, "one", "--stop-at", 2)
    # On the simulator, each rank sees one GPU, as it does with Slurm's --gpus-per-task=1.
    flags, how = (*RUN, "--steps", 4, "--out", tmp_path / "two"), ["--mixed_precision", "no"]
    output = launch(
        script,
        *flags,
        config="multi_gpu_bf16.yaml",
        launcher=how,
    )
    assert "device cuda, 2 processes" in output and "arning" not in output
    assert series(tmp_path / "two", "train/loss")[:2] == pytest.approx(
        series(one, "train/loss"), rel=5e-3
    )
