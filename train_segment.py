"""Land cover from imagery, with a U-Net. See docs/segment.md.

accelerate launch train_segment.py                   # built-in landscapes
accelerate launch train_segment.py --data my_tiles/  # images/ and masks/, paired by name
accelerate launch train_segment.py --data my_tiles/ --encoder timm/resnet18.a1_in1k
"""

from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from data.land import LandData, Raster, SceneOptions, WholeScenes
from data.land import as_floats, class_weights, jitter_colours
from evaluation.segment import SegmentationScorer
from models.segment import ResNetUNet, ResNetUNetConfig, UNet, UNetConfig, load_unet
from models.segment import sum_across_ranks, with_pretrained_encoder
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
    """Number of times that the U-Net halves the resolution. A whole ResNet has 5."""
    batch_norm: bool = True
    """Use batch norm after each convolution. The original has none, and needs far more steps."""
    encoder: str | None = field(default=None, kw_only=True)
    """A pretrained ResNet as the encoder: a name on the Hugging Face Hub such as
    timm/resnet18.a1_in1k, a folder or a file of weights. It has a small preset of its own."""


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
    encoder_lr: NonNegativeFloat = field(default=6e-4, kw_only=True)
    """Learning rate of a pretrained --encoder. 0 freezes it, with its batch norm statistics."""
    class_weights: tuple[str, ...] = field(default=(), kw_only=True)
    """Weights of the classes in the cross entropy: inverse (of each class's frequency),
    sqrt (of that), or NAME=WEIGHT for any of the classes. They are scaled to a mean of 1."""
    dice_weight: NonNegativeFloat = field(default=0.0, kw_only=True)
    """Weight of a soft Dice loss, in which a rare class counts as much as a common one."""
    crop_candidates: PositiveInt = field(default=1, kw_only=True)
    """Class-aware sampling: choose each training crop among this many random ones,
    favouring those that have several classes, or rare ones."""
    colour_jitter: NonNegativeFloat = field(default=0.0, kw_only=True)
    """Augmentation: the standard deviation of random changes to an image's brightness, contrast,
    saturation and colour balance, such as 0.1."""


@dataclass
class MetricOptions(MayChangeOnResume):
    """Where the validation scenes are evaluated, and how they are shown."""

    val_stride: NonNegativeInt | None = None
    """Distance in pixels between validation crops; 0 takes only each scene's centre. With None it
    is twice the crop size, but the last step, --eval-only and --val-samples 0 score every pixel."""
    panel_bands: tuple[PositiveInt, ...] = field(default=(), kw_only=True)
    """Bands of the image files that panels show as red, green and blue, counted from 1.
    By default, the first three that the model has."""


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
SMALL_ENCODER = replace(SMALL, steps=2500, crop=(96,), batch_size=8, levels=4, dice_weight=1,
                        crop_candidates=4, colour_jitter=0.1, eval_every=500, save_every=500)
MEDIUM = replace(SMALL_ENCODER, steps=4500, crop=(160,), lr=4e-3, crop_candidates=1,
                 class_weights=("sqrt",), val_samples=0, eval_every=1500)
# fmt: on
PRESETS = {"tiny": TINY, "small": SMALL, "medium": MEDIUM, "paper": PAPER}
PRESETS |= {"small/encoder": SMALL_ENCODER}  # in place of SMALL, if there is an --encoder
BEST = Best("val/miou", higher_is_better=True, also_shown=("val/iou/*",))


def segmentation_loss(
    logits: Tensor, labels: Tensor, valid: Tensor, kind: str, weights: Tensor | None = None
) -> Tensor:
    """Cross entropy. No-data and void count as 0, so the mean does not depend on the sharding."""
    labels = labels.long().where(valid, 0)
    pixel_weights = valid.float() if weights is None else weights[labels] * valid  # (B, H, W)
    if kind == "softmax":
        return (F.cross_entropy(logits, labels, reduction="none") * pixel_weights).mean()
    one_hot = torch.zeros_like(logits).scatter_(1, labels[:, None], 1)
    return F.binary_cross_entropy_with_logits(logits, one_hot, pixel_weights[:, None])


def dice_loss(logits: Tensor, labels: Tensor, valid: Tensor) -> Tensor:
    """One minus the soft Dice coefficient, averaged over the classes that the batch has.

    Like batch norm's statistics, its sums are over all processes.
    """
    labels = labels.long().where(valid, 0)[:, None]
    truth = torch.zeros_like(logits).scatter_(1, labels, 1) * valid[:, None]  # (B, classes, H, W)
    predicted = logits.softmax(dim=1) * valid[:, None]
    sums = torch.stack([x.sum((0, 2, 3)) for x in (predicted * truth, predicted, truth)])
    overlap, predicted_area, true_area = sum_across_ranks(sums)  # each (classes,)
    dice, is_present = (2 * overlap + 1) / (predicted_area + true_area + 1), true_area > 0
    return ((1 - dice) * is_present).sum() / is_present.sum().clamp(min=1)


def train_step(
    accelerator: Accelerator,
    model: nn.Module,
    optimizer: Optimizer,
    step: Step,
    cfg: Config,
    weights: Tensor | None = None,
) -> Metrics:
    """One optimiser step on the step's batch, with class `weights`. Returns the metrics to log."""
    decay = linear_decay(step, cfg.lr_decay)
    for group in optimizer.param_groups:
        group["lr"] = (cfg.encoder_lr if group.get("pretrained") else cfg.lr) * decay

    metrics: list[dict[str, Tensor]] = []
    for batch in step.micro_batches:
        with accelerator.accumulate(model):
            layers = jitter_colours(as_floats(batch.data), batch.noise, cfg.colour_jitter)
            logits = model(layers).logits  # (B, classes, H, W)
            labels, valid = batch.data["labels"], batch.data["valid"]  # each (B, H, W)
            loss = segmentation_loss(logits, labels, valid, cfg.loss, weights)
            if cfg.dice_weight:
                loss = loss + cfg.dice_weight * dice_loss(logits, labels, valid)
            accelerator.backward(skip_if_nonfinite(loss))
            optimizer.step()  # a no-op until the last micro-batch
            optimizer.zero_grad()
        right = (logits.max(1).indices == labels) & valid
        metrics.append({"loss": loss, "accuracy": right.sum() / valid.sum().clamp(min=1)})
    return {**mean_metrics(metrics), "lr": cfg.lr * decay}


def build(cfg: Config) -> tuple[Config, LandData, UNet | ResNetUNet]:
    """Resolve the options that depend on --init-from, scan the data, and build a U-Net."""
    initial = load_init_from(cfg, load_unet)
    if initial:
        stored = {"encoder": None, "levels": initial.config.levels, **vars(initial.config)}
        cfg = adopt_options(cfg, {k: v for k, v in stored.items() if k != "encoding"})
    if not 0 < len(cfg.inputs) == len(set(cfg.inputs)):
        raise UserError("--inputs takes one layer or more, each once.")
    layers = (*cfg.inputs, "labels")
    data = LandData(cfg.data, cfg.val_data, layers, pick_options(SceneOptions, cfg), cfg.columns)
    data.check_size(2**cfg.levels)
    encoding = data.encoding(initial.config.encoding if initial else None, keep=cfg.eval_only)
    if initial:
        model = initial.from_weights(
            replace(initial.config, encoding=encoding), initial.state_dict()
        )
    elif cfg.encoder:
        config = pick_options(ResNetUNetConfig, cfg, encoding=encoding)
        model = with_pretrained_encoder(config, cfg.levels)
    else:
        model = UNet(pick_options(UNetConfig, cfg, encoding=encoding))
    if cfg.encoder and not cfg.encoder_lr:
        model.encoder.requires_grad_(False)
    log.info(f"U-Net with {model.parameter_count:,} parameters")
    return cfg, data, model.train()


def make_optimizer(model: UNet | ResNetUNet, cfg: Config) -> Optimizer:
    """Adam, with a group of its own for a pretrained encoder."""
    pretrained = [*model.encoder.parameters()] if cfg.encoder else []
    in_encoder = set(pretrained)
    new = [x for x in model.parameters() if x not in in_encoder]
    optimizer = fused_adam(new, weight_decay=cfg.weight_decay)
    if pretrained and cfg.encoder_lr:
        optimizer.add_param_group({"params": pretrained, "pretrained": True})
    return optimizer


def main(cfg: Config) -> None:
    """Train the model or, with --eval-only, evaluate it."""
    accelerator = Accelerator(
        cpu=not torch.accelerator.is_available(),  # without it, CPU processes never connect
        gradient_accumulation_steps=cfg.grad_accum,
    )
    set_up(accelerator, cfg)
    cfg, data, unet = build(cfg)
    scorer, encoding = SegmentationScorer(unet, cfg.panel_bands), unet.config.encoding
    crops = data.val(encoding, cfg.val_stride, keep_small=cfg.val_stride is None)
    full = WholeScenes(crops, unet.config.reach) if cfg.val_stride is None else None
    val = full if full and cfg.val_samples == 0 else crops
    if cfg.eval_only:
        evaluate_saved_model(accelerator, cfg, scorer, val, BEST)
        return

    weights = class_weights(encoding, cfg.class_weights).to(accelerator.device)  # (classes,)
    model, optimizer = accelerator.prepare(unet, make_optimizer(unet, cfg))

    with Run(accelerator, cfg, unet, data.train(encoding, cfg.crop_candidates), val, BEST) as run:
        for step in run.steps():
            run.record(train_step(accelerator, model, optimizer, step, cfg, weights))
            if run.due(cfg.eval_every):
                report, fuller = evaluate(accelerator, cfg, scorer, val), None
                if full and val is crops and step.number == step.total:
                    fuller = evaluate(accelerator, replace(cfg, val_samples=0), scorer, full)
                run.report(report, fuller)
        if run.finished and accelerator.is_main_process:
            print_next_command(run.folder, crops.example(cfg.inputs), "labels.tif")


if __name__ == "__main__":
    with exit_on_user_error():
        main(parse(PRESETS))
