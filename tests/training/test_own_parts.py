"""A user's own Dataset, nn.Module, options and evaluation function."""

import random
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from accelerate import Accelerator
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

import train_vae
from common.errors import UserError
from tests.support.running import call, metrics, options, series, weights
from training import Best, MayChangeOnResume, Options, Run, evaluate, load_weights, parse, set_up
from training.optim import NonFiniteGuard
from training.run_folder import run_folder


@dataclass
class Config(Options):
    task = "mine"
    steps: int = 6
    hidden: int = 8
    """Number of hidden units."""
    leave_at: int = 0


class Points(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        x = torch.rand(2) + random.random() + float(np.random.rand())
        return x, x.sum(0, keepdim=True) ** 2


def mlp(cfg):
    return nn.Sequential(nn.Linear(2, cfg.hidden), nn.Dropout(0.2), nn.Linear(cfg.hidden, 1))


def train(out, *flags, build=mlp, data=None, val=None, best=None, score=None, leave="after"):
    words = ["--batch-size", 4, "--log-every", 1, "--threads", 1, "--log-with", "none", *flags]
    cfg = parse(Config, [*map(str, [*words, "--out", out])])
    accelerator = Accelerator(cpu=True)
    set_up(accelerator, cfg)
    net = build(cfg)
    model, optimizer = accelerator.prepare(net, torch.optim.AdamW(net.parameters(), lr=0.01))
    with Run(accelerator, cfg, model, Points() if data is None else data, val, best) as run:
        for step in run.steps():
            if leave == "before" and step.number == cfg.leave_at + 1:
                break
            ((x, y),) = (batch.data for batch in step.micro_batches)
            loss = (model(x) - y).square().mean()
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            run.record({"loss": loss, "x": x.mean()})
            if score and run.due(cfg.eval_every):
                run.report(evaluate(accelerator, cfg, lambda batch: score(net, batch), val))
            if leave == "after" and step.number == cfg.leave_at:
                break
        return run.finished


def errors(net, batch):
    x, y = batch.data
    return {
        "mse": (net(x) - y).square(),
        "baseline_mse": y.square().numpy(),
        "noise": torch.rand(len(x)),
    }


def test_global_draws_follow_the_seed_and_resume_exactly_with_any_workers(tmp_path):
    train(tmp_path / "whole", "--hidden", 5)
    assert load_file(tmp_path / "whole/final/model.safetensors")["0.weight"].shape == (5, 2)
    assert "hidden: 5" in (tmp_path / "whole/config.yaml").read_text()
    train(tmp_path / "cut", "--hidden", 5, "--workers", 1, "--stop-at", 3)
    train(tmp_path / "cut", "--hidden", 5, "--workers", 2)
    assert weights(tmp_path / "cut") == weights(tmp_path / "whole")
    train(tmp_path / "other", "--seed", 1, "--workers", 1)
    inputs = [series(tmp_path / name, "train/x") for name in ("whole", "other")]
    assert len({*inputs[0], *inputs[1]}) == 12


def test_a_function_evaluates_without_dropout_and_leaves_the_training_alone(tmp_path):
    train(tmp_path / "plain")
    for name, every in [("often", 1), ("once", 0)]:
        train(tmp_path / name, "--eval-every", every, val=Points(), score=errors)
        assert weights(tmp_path / name) == weights(tmp_path / "plain")
        assert not (tmp_path / name / "best").exists()
    often, once = (metrics(tmp_path / name)[-1] for name in ("often", "once"))
    keys = ["val/count", "val/mse", "baseline/mse", "val/noise"]
    assert [often[key] for key in keys] == [once[key] for key in keys] and once["val/count"] == 4


@pytest.mark.parametrize(
    ("how", "message"),
    [
        (
            {"score": lambda net, batch: {"mse": errors(net, batch)["mse"].mean()}},
            'reduction="none"',
        ),
        ({"score": errors, "best": Best("mse")}, "Did you mean val/mse"),
    ],
)
def test_a_slip_in_an_evaluation_is_named(how, message, tmp_path):
    with pytest.raises(UserError, match=message):
        train(tmp_path, val=Points(), **how)


@pytest.mark.parametrize("leave", ["after", "before"])
def test_break_saves_finishes_and_says_so(leave, tmp_path, capsys):
    train(tmp_path / "whole", "--stop-at", 4)
    run = tmp_path / "left"
    assert train(run, "--leave-at", 4, leave=leave)
    assert "stopped early, after step 4 of 6" in capsys.readouterr().out
    fourth = "checkpoints/step-00000004/model.safetensors"
    final, saved = load_file(run / "final/model.safetensors"), load_file(run / fourth)
    torch.testing.assert_close([final, saved], [load_file(tmp_path / "whole" / fourth)] * 2)

    assert train(run, "--leave-at", 4, leave=leave)
    assert "nothing was trained, as the run had already finished" in capsys.readouterr().out
    assert series(run, "step") == [1, 2, 3, 4]
    train(run, "--leave-at", 4, "--steps", 7)
    assert series(run, "step") == [*range(1, 8)] and (run / "final-step-00000004").exists()


def test_an_error_in_the_loop_is_no_early_stop(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, "--eval-every", 2, val=Points(), score=lambda *_: 1 / 0)
    assert not (tmp_path / "final").exists()


def tied(cfg):
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 1))
    net[1].weight = net[0].weight
    return net


def test_tied_weights_are_saved_resumed_and_loaded(tmp_path):
    train(tmp_path / "whole", build=tied)
    train(tmp_path / "cut", "--stop-at", 2, build=tied)
    train(tmp_path / "cut", build=tied)
    assert weights(tmp_path / "cut") == weights(tmp_path / "whole")
    load_weights(net := tied(None), tmp_path / "cut")
    assert torch.equal(
        net[1].weight, load_file(tmp_path / "cut/final/model.safetensors")["0.weight"]
    )
    with pytest.raises(UserError, match=r"cannot load .* into the Linear"):
        load_weights(nn.Linear(2, 2), tmp_path / "cut")


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield from Points()


class Extra(nn.Linear):
    def get_extra_state(self):
        return {"a": 1}


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"data": Stream()}, "must be a map-style dataset"),
        ({"data": DataLoader(Points())}, "Pass its `.dataset`"),
        ({"data": []}, "is empty"),
        ({"data": [Image.new("L", (2, 2))]}, "cannot be batched"),
        ({"val": [torch.ones(2), torch.ones(3)]}, "cannot be batched"),
        ({"build": lambda cfg: Extra(2, 1)}, "_extra_state"),
        ({"build": lambda cfg: nn.LazyLinear(1)}, "lazy module"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(how, message, tmp_path):
    with pytest.raises(UserError, match=message):
        train(tmp_path, **how)
    assert not (tmp_path / "metrics.jsonl").exists() or metrics(tmp_path) == []


def test_a_model_that_was_not_prepared_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"accelerator\.prepare"):
        Run(Accelerator(cpu=True), parse(Config, []), nn.Linear(2, 1), Points())


class Colour(Enum):
    RED, BLUE = 1, 2


@dataclass
class Augmentation:
    jitter: float = 0.1
    """Strength of the colour jitter."""
    no_bias: bool = False
    sizes: list[int] = field(default_factory=lambda: [1])
    colour: Colour = Colour.RED
    extras: tuple[Path, ...] = ()


@dataclass
class Display(MayChangeOnResume):
    zoom: int = 1


@dataclass
class Edited(train_vae.Config, Augmentation, Display):
    margin: float = 0.5
    """Margin of the hinge."""


def edited(*flags):
    return parse(Edited(**vars(train_vae.TINY)), [*map(str, flags)])


def test_a_new_field_of_any_group_is_a_flag_with_its_help(capsys):
    with pytest.raises(SystemExit):
        edited("--help")
    printed = capsys.readouterr().out
    assert "Margin of the hinge." in printed and "Strength of the colour" in printed
    assert printed.count("--batch-size INT") == 1


def test_new_fields_are_saved_and_read_back(tmp_path):
    flags = (
        "--margin 2 --no-bias --sizes 3 4 --colour BLUE --extras a b --zoom 2 --steps 1 --size 16"
    )
    cfg = edited(*flags.split(), "--width", 4, "--val-samples", 1, "--out", tmp_path / "run")
    train_vae.main(cfg)
    stored = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert (stored["margin"], stored["no_bias"], stored["sizes"]) == (2, True, [3, 4])
    again = edited("--config", tmp_path / "run/config.yaml")
    assert (again.sizes, again.colour, again.extras) == (
        [3, 4],
        Colour.BLUE,
        (Path("a"), Path("b")),
    )
    assert (again.margin, again.no_bias, again.zoom) == (2, True, 2)


def test_a_new_field_is_in_the_name_only_away_from_its_default():
    released = "vae-tiny-builtin-1f5c114c"
    assert run_folder(options("train_vae", "--preset", "tiny")).name == released
    assert (
        run_folder(options("train_vae", "--preset", "paper")).name == "vae-paper-builtin-124585ed"
    )
    same = released.replace("tiny", "small")  # `edited` has tiny's values as its only preset
    assert run_folder(edited()).name == run_folder(edited("--zoom", 3)).name == same
    flags = [("--margin", 1), ("--jitter", 1), ("--clip-grad-norm", 1), ("--no-bias",), ()]
    assert len({run_folder(edited(*each)).name for each in flags}) == 5


def test_a_new_option_cannot_be_turned_on_in_an_older_run(tmp_path):
    train(tmp_path, "--stop-at", 1)
    config = tmp_path / "config.yaml"
    config.write_text(config.read_text().replace("clip_grad_norm: 0.0\n", ""))
    with pytest.raises(UserError, match="--clip-grad-norm was not set"):
        train(tmp_path, "--clip-grad-norm", 1)
    assert train(tmp_path)


def test_parse_takes_a_dataclass_that_knows_nothing_of_options():
    cfg = parse(Augmentation, ["--jitter", "2", "--steps", "3"])
    assert (cfg.jitter, cfg.steps, cfg.batch_size) == (2, 3, 16) and cfg.task


def test_slips_in_a_config_are_named():
    class Undecorated(Options):
        hidden: int = 1

    @dataclass
    class Unannotated(Options):
        lr = 0.1

    for config, message in [(Undecorated, "@dataclass"), (Unannotated, "lr needs a type")]:
        with pytest.raises(UserError, match=message):
            parse(config, [])
    with pytest.raises(UserError, match="no --preset tiny"):
        parse(Config, ["--preset", "tiny"])


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_the_gradient_is_clipped_in_its_own_units(fused, scaled):
    accelerator = Accelerator(cpu=True)
    if scaled:  # what fp16 brings on a GPU
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
    net = nn.Linear(2, 1, bias=False)
    model, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 1, fused=fused))
    guard, before = NonFiniteGuard(accelerator, max_norm=0.5), net.weight.detach().clone()
    guard.begin()
    accelerator.backward(model(torch.tensor([3.0, 4.0])).sum())
    optimizer.step()
    assert guard.metrics() == {"grad_norm": pytest.approx(5)}
    torch.testing.assert_close(before - net.weight, torch.tensor([[0.3, 0.4]]))


@pytest.mark.parametrize(
    "task", ["vae", "superres", "matching", "gan", "segment", "views", "objects"]
)
def test_every_script_clips_and_logs_the_gradient_norm(task, tmp_path):
    flags = ("--steps", 2, "--stop-at", 1, "--log-with", "none")
    call(f"train_{task}", *flags, "--clip-grad-norm", 1e-3, "--out", tmp_path)
    (line,) = metrics(tmp_path)
    assert line["train/grad_norm"] > 1e-3 and ("train/grad_norm_2" in line) == (task == "gan")
    adam = torch.load(tmp_path / "checkpoints/step-00000001/optimizer.bin")
    (beta, _), decay = (adam["param_groups"][0][key] for key in ("betas", "weight_decay"))
    moment = nn.utils.get_total_norm(state["exp_avg"] for state in adam["state"].values())
    assert moment / (1 - beta) == pytest.approx(1e-3, rel=1e-2, abs=100 * decay)


@pytest.mark.parametrize("task", ["vae", "superres"])
def test_float_images_train_and_score_as_bytes_do(task, tmp_path, monkeypatch):
    from data.video.synthetic import MovingDigits, MovingTextures

    flags = ("--steps", 2, "--val-samples", 2, "--log-with", "none")
    call(f"train_{task}", *flags, "--out", tmp_path / "bytes")
    digits, textures = MovingDigits.sample, MovingTextures.sample
    monkeypatch.setattr(MovingDigits, "sample", lambda *a: digits(*a) / 255)
    monkeypatch.setattr(
        MovingTextures, "sample", lambda *a: (w := textures(*a))._replace(frames=w.frames / 255)
    )
    call(f"train_{task}", *flags, "--out", tmp_path / "floats")
    for key in ("train/loss", "val/psnr"):
        assert series(tmp_path / "floats", key) == pytest.approx(series(tmp_path / "bytes", key))
