"""Land cover from imagery, with the U-Net that scores train_gan.py. See docs/segment.md.

accelerate launch train_segment.py                   # built-in landscapes
accelerate launch train_segment.py --data my_tiles/  # images/ and masks/, paired by name
"""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from common.errors import UserError, exit_on_user_error
from common.flags import Amount, Count, Whole
from common.land import Raster, as_floats
from common.messages import log
from data.land_data import LandData, SceneOptions
from evaluation.segment import ClassScorer
from models.spade_import import load_unet
from models.unet import UNet, UNetConfig
from training.adam import fused_adam
from training.batches import Step
from training.best import Best
from training.command_line import parse
from training.eval_only import score_stored_model
from training.figures import Figures, mean_of
from training.guard import guarded
from training.options import LeavesTrainingAlone, Options, adopt, pick
from training.process import set_up
from training.run import Run
from training.run_folder import print_next_command, starting_model
from training.schedules import closing_fall
from training.scoring import evaluate


@dataclass
class ModelOptions:
    """With --init-from, these are that model's."""

    inputs: tuple[Raster, ...] = ("image",)
    """What the U-Net is given. To score a generator, its output alone."""
    width: Count = 16
    """Channels at full size. Each level has twice those of the one above."""
    levels: Count = 3
    """Halvings of the size."""
    batch_norm: bool = True
    """After each convolution. The original has none, and takes far more steps."""


@dataclass
class UpdateOptions:
    """Cross entropy on every pixel that has data, and Adam."""

    loss: Literal["softmax", "sigmoid"] = "softmax"
    """Over the classes, or for each class alone, as in the original."""
    weight_decay: Amount = 0.0
    """Added to the gradient."""
    lr_decay: Amount = 0.5
    """The closing share of the run, over which the rate falls to 0. The original has none."""


@dataclass
class ScoreOptions(LeavesTrainingAlone):
    """Where the held-out scenes are scored."""

    val_stride: Whole | None = None
    """Pixels between held-out crops. None for two crops; 0 for each scene's centre alone."""


@dataclass
class Config(Options, SceneOptions, ModelOptions, UpdateOptions, ScoreOptions):
    """Train a U-Net to read land cover from optical or radar imagery."""

    task = "segment"


# fmt: off
SMALL = Config(steps=1400, workers=1, crop=(64,), batch_size=16, lr=2e-3, val_samples=256,
               eval_batch_size=16, log_every=200, eval_every=350, save_every=350)
TINY = replace(SMALL, steps=8, workers=0, crop=(32,), val_crop=0, width=4, levels=2, val_samples=5,
               log_every=1)
PAPER = Config(epochs=100, batch_size=32, lr=2e-4, crop=(256,), width=64, levels=4,
               batch_norm=False, loss="sigmoid", weight_decay=5e-4, lr_decay=0, val_samples=0,
               val_stride=0)
# fmt: on
PRESETS = {"tiny": TINY, "small": SMALL, "paper": PAPER}
BEST = Best("val/miou", higher_is_better=True, also_shown=("val/iou/*",))


def segmentation_loss(logits: Tensor, labels: Tensor, valid: Tensor, kind: str) -> Tensor:
    """A pixel without data counts as 0, so the mean is the same however the batch is shared."""
    labels = labels.long().where(valid, 0)
    if kind == "softmax":
        return (F.cross_entropy(logits, labels, reduction="none") * valid).mean()
    one_hot = torch.zeros_like(logits).scatter_(1, labels[:, None], 1)
    return F.binary_cross_entropy_with_logits(logits, one_hot, valid[:, None].float())


def train_step(
    accelerator: Accelerator, model: nn.Module, optimizer: Optimizer, step: Step, cfg: Config
) -> Figures:
    """One update on the step's batch. Returns what is logged."""
    lr = cfg.lr * closing_fall(step, cfg.lr_decay)
    for group in optimizer.param_groups:
        group["lr"] = lr

    figures: list[dict[str, Tensor]] = []
    for batch in step.micro_batches:
        with accelerator.accumulate(model):
            logits, labels = model(as_floats(batch.data)).logits, batch.data["labels"]
            loss = segmentation_loss(logits, labels, batch.data["valid"], cfg.loss)
            accelerator.backward(guarded(loss))
            optimizer.step()
            optimizer.zero_grad()
        figures.append({"loss": loss, "accuracy": (logits.max(1).indices == labels).float().mean()})
    return {**mean_of(figures), "lr": lr}


def build(cfg: Config) -> tuple[Config, LandData, UNet]:
    """Settle the options that depend on --init-from, survey the data, and make the model."""
    start = load_unet(path) if (path := starting_model(cfg)) else None
    if start:
        cfg = adopt(cfg, {k: v for k, v in vars(start.config).items() if k != "encoding"})
    if not 0 < len(cfg.inputs) == len(set(cfg.inputs)):
        raise UserError("--inputs takes one layer or more, each once.")
    layers = (*cfg.inputs, "labels")
    data = LandData(cfg.data, cfg.val_data, layers, pick(SceneOptions, cfg), cfg.columns)
    data.check_size(2**cfg.levels)
    encoding = data.encoding(start.config.encoding if start else None, keep=cfg.eval_only)
    model = UNet(pick(UNetConfig, cfg, encoding=encoding))
    if start:
        model.load_state_dict(start.state_dict())
    log.info(f"U-Net with {model.parameter_count:,} parameters")
    return cfg, data, model


def main(cfg: Config) -> None:
    """Train, or with --eval-only, score."""
    accelerator = Accelerator(
        cpu=not torch.accelerator.is_available(),  # without it, CPU processes never connect
        gradient_accumulation_steps=cfg.grad_accum,
    )
    set_up(accelerator, cfg)
    cfg, data, unet = build(cfg)
    scorer, val = ClassScorer(unet), data.val(unet.config.encoding, cfg.val_stride)
    if cfg.eval_only:
        score_stored_model(accelerator, cfg, scorer, val, BEST)
        return

    optimizer = fused_adam(unet.parameters(), weight_decay=cfg.weight_decay)
    model, optimizer = accelerator.prepare(unet, optimizer)

    with Run(accelerator, cfg, unet, data.train(unet.config.encoding), val, BEST) as run:
        for step in run.steps():
            run.record(train_step(accelerator, model, optimizer, step, cfg))
            if run.due(cfg.eval_every):
                run.report(evaluate(accelerator, cfg, scorer, val))
        if run.finished and accelerator.is_main_process:
            print_next_command(run.folder, val.example(cfg.inputs), "labels.tif")


if __name__ == "__main__":
    with exit_on_user_error():
        main(parse(PRESETS))
