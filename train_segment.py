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

from data.land import LandData, Raster, SceneOptions, as_floats
from evaluation.segment import SegmentationScorer
from models.segment import UNet, UNetConfig, load_unet
from training import MayChangeOnResume, NonNegativeFloat, NonNegativeInt, Options, PositiveInt
from training import adopt_options, load_init_from, parse, pick_options, set_up
from training import Metrics, Run, Step, fused_adam, linear_decay, mean_metrics, skip_if_nonfinite
from training import Best, evaluate, evaluate_saved_model, print_next_command
from training import UserError, exit_on_user_error, log


@dataclass
class ModelOptions:
    """The architecture. With --init-from, these options come from that model."""

    inputs: tuple[Raster, ...] = ("image",)
    """The U-Net's input layers. To score a GAN, name only the layer that the GAN generates."""
    width: PositiveInt = 16
    """Number of channels at full resolution. It doubles at each level."""
    levels: PositiveInt = 3
    """Number of times that the U-Net halves the resolution."""
    batch_norm: bool = True
    """Use batch norm after each convolution. The original has none, and needs far more steps."""


@dataclass
class OptimiserOptions:
    """Cross entropy on every pixel that has data and a label, and Adam."""

    loss: Literal["softmax", "sigmoid"] = "softmax"
    """softmax is cross entropy over the classes.
    sigmoid is binary cross entropy for each class, as in the original."""
    weight_decay: NonNegativeFloat = 0.0
    """Adam's weight decay, an L2 penalty."""
    lr_decay: NonNegativeFloat = 0.5
    """Fraction of the run, at its end, over which the learning rate decays linearly to 0.
    The original has no decay."""


@dataclass
class MetricOptions(MayChangeOnResume):
    """Where the validation scenes are evaluated."""

    val_stride: NonNegativeInt | None = None
    """Distance in pixels between validation crops.
    None means twice the crop size, and 0 takes only each scene's centre."""


@dataclass
class Config(Options, SceneOptions, ModelOptions, OptimiserOptions, MetricOptions):
    """Train a U-Net to segment land cover in optical or radar imagery."""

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
    """Cross entropy. No-data and void count as 0, so the mean does not depend on the sharding."""
    labels = labels.long().where(valid, 0)
    if kind == "softmax":
        return (F.cross_entropy(logits, labels, reduction="none") * valid).mean()
    one_hot = torch.zeros_like(logits).scatter_(1, labels[:, None], 1)
    return F.binary_cross_entropy_with_logits(logits, one_hot, valid[:, None].float())


def train_step(
    accelerator: Accelerator, model: nn.Module, optimizer: Optimizer, step: Step, cfg: Config
) -> Metrics:
    """One optimiser step on the step's batch. Returns the metrics to log."""
    lr = cfg.lr * linear_decay(step, cfg.lr_decay)
    for group in optimizer.param_groups:
        group["lr"] = lr

    metrics: list[dict[str, Tensor]] = []
    for batch in step.micro_batches:
        with accelerator.accumulate(model):
            logits = model(as_floats(batch.data)).logits  # (B, classes, H, W)
            labels, valid = batch.data["labels"], batch.data["valid"]  # each (B, H, W)
            loss = segmentation_loss(logits, labels, valid, cfg.loss)
            accelerator.backward(skip_if_nonfinite(loss))
            optimizer.step()  # a no-op until the last micro-batch
            optimizer.zero_grad()
        right = (logits.max(1).indices == labels) & valid
        metrics.append({"loss": loss, "accuracy": right.sum() / valid.sum().clamp(min=1)})
    return {**mean_metrics(metrics), "lr": lr}


def build(cfg: Config) -> tuple[Config, LandData, UNet]:
    """Resolve the options that depend on --init-from, scan the data, and build a U-Net."""
    initial = load_init_from(cfg, load_unet)
    if initial:
        cfg = adopt_options(cfg, {k: v for k, v in vars(initial.config).items() if k != "encoding"})
    if not 0 < len(cfg.inputs) == len(set(cfg.inputs)):
        raise UserError("--inputs takes one layer or more, each once.")
    layers = (*cfg.inputs, "labels")
    data = LandData(cfg.data, cfg.val_data, layers, pick_options(SceneOptions, cfg), cfg.columns)
    data.check_size(2**cfg.levels)
    encoding = data.encoding(initial.config.encoding if initial else None, keep=cfg.eval_only)
    model = UNet(pick_options(UNetConfig, cfg, encoding=encoding))
    if initial:
        model.load_state_dict(initial.state_dict())
    log.info(f"U-Net with {model.parameter_count:,} parameters")
    return cfg, data, model


def main(cfg: Config) -> None:
    """Train the model or, with --eval-only, evaluate it."""
    accelerator = Accelerator(
        cpu=not torch.accelerator.is_available(),  # without it, CPU processes never connect
        gradient_accumulation_steps=cfg.grad_accum,
    )
    set_up(accelerator, cfg)
    cfg, data, unet = build(cfg)
    scorer, val = SegmentationScorer(unet), data.val(unet.config.encoding, cfg.val_stride)
    if cfg.eval_only:
        evaluate_saved_model(accelerator, cfg, scorer, val, BEST)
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
