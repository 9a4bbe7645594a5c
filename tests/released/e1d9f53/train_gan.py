"""Optical or radar imagery from land cover and heights, with a SPADE GAN. See docs/gan.md.

accelerate launch train_gan.py                   # built-in landscapes
accelerate launch train_gan.py --data my_tiles/  # images/ and masks/, paired by name
"""

from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from common.errors import UserError, exit_on_user_error
from common.flags import Amount, Count, Whole
from common.land import Layer, Sensor, as_floats
from common.messages import log
from data.land_data import LandData, SceneOptions
from evaluation.frechet import PretrainedFeatures
from evaluation.gan import ImageScorer
from models.averaging import update_average
from models.spade import SPADE, SPADEConfig
from models.spade_discriminator import Discriminator, Judgement
from models.spade_import import load_discriminator, load_spade, load_unet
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

    inputs: tuple[Layer, ...] = ("labels",)
    """What the generator is given. Labels with a raster is the paper's fusion."""
    output: Sensor = "image"
    """What it makes: an optical image of any bands, or radar."""
    concat: bool = False
    """Feed the labels in beside the rasters, and not through the norms."""
    width: Count = 16
    """Channels at full size. Each level has twice those of the one above."""
    levels: Count = 2
    """Halvings of the size."""
    label_width: Count = 32
    """Hidden channels between the labels and each norm's scale and shift."""
    body_blocks: Count = 2
    """Residual blocks after the encoder of the rasters."""
    noise: Whole = 2
    """Channels of noise for each pixel. With none, as in the paper, a wide area is flat."""
    original_padding: bool = False
    """Pad in a way that shifts the labels and frames each crop. Imported weights need it."""
    original_range: bool = False
    """Let the output span -1..1, though images lie in 0..1. Imported weights need it."""
    d_width: Count = 16
    """Channels of the discriminator's first layer."""
    d_scales: Count = 2
    """Discriminators, each at half the size of the last."""


@dataclass
class UpdateOptions:
    """Hinge loss and feature matching. Adam updates the generator, at --lr, and then its judge."""

    d_lr: Amount = 4e-4
    """The discriminator's learning rate."""
    lr_decay: Amount = 0.5
    """The closing share of the run, over which both rates fall to 0. The original has none."""
    feature_weight: Amount = 5.0
    """Of the distance between the discriminator's features of the fake and of the real image."""
    colour_weight: Amount = 100.0
    """Of the squared error of each 8x8 block's mean. The original has no such term."""
    average: Amount = 0.995
    """Score and store an average of the generator's weights, with this decay; 0 for none."""
    reuse_fake: bool = True
    """Show the discriminator the fake from before the generator's update: a quarter less work."""


@dataclass
class ScoreOptions(LeavesTrainingAlone):
    """What is measured beside the pixels' distance and texture."""

    val_stride: Whole | None = None
    """Pixels between held-out crops. None for two crops; 0 for each scene's centre alone."""
    scorer: Path | None = None
    """A run of train_segment.py, for the paper's mIoU, accuracy and U-Net FID."""
    features: str | None = None
    """A model such as facebook/dinov2-small, for the Fréchet distance in its features."""


@dataclass
class Config(Options, SceneOptions, ModelOptions, UpdateOptions, ScoreOptions):
    """Train a GAN to make imagery from land-cover maps and other rasters."""

    task = "gan"


# fmt: off
SMALL = Config(steps=1400, batch_size=16, lr=4e-4, val_samples=256, eval_batch_size=16,
               eval_every=280, save_every=280)
TINY = replace(SMALL, steps=8, batch_size=4, val_crop=0, width=4, label_width=4, d_width=4,
               val_samples=5, log_every=1)
PAPER = Config(epochs=200, batch_size=32, lr=1e-4, crop=(256,), inputs=("dem", "labels"), width=64,
               levels=4, label_width=128, body_blocks=9, noise=0, d_width=64, lr_decay=0,
               colour_weight=0, average=0, reuse_fake=False, val_samples=0, val_stride=0)
# fmt: on
PRESETS = {"tiny": TINY, "small": SMALL, "paper": PAPER}
BEST = Best("val/l1", also_shown=("*_ratio", "*_miou", "*_fid", "val/frechet_*"))
# Far above the usual norm. A batch of one class leaves batch norm no variance, and gives 1e8.
GRADIENT_LIMIT = 1000.0


def generator_losses(fake: Judgement, real: Judgement | None) -> dict[str, Tensor]:
    """Sums over the scales and the layers, of means over each tensor."""
    terms = {"adversarial": -torch.stack([logits.mean() for logits in fake.logits]).sum()}
    if real:
        terms["feature"] = torch.stack([*map(F.l1_loss, fake.features, real.features)]).sum()
    return terms


def colour_loss(fake: Tensor, real: Tensor, valid: Tensor) -> Tensor:
    """Instance norm hides mean colour from the discriminator. This holds it, and spares texture."""
    return F.avg_pool2d((fake - real) * valid[:, None], 8, ceil_mode=True).square().mean()


def hinge_loss(real: Judgement, fake: Judgement) -> Tensor:
    """The discriminator's, summed over the scales."""
    pairs = zip(real.logits, fake.logits, strict=True)
    return torch.stack([(1 - r).relu().mean() + (1 + f).relu().mean() for r, f in pairs]).sum()


def train_step(
    accelerator: Accelerator,
    generator: nn.Module,
    discriminator: nn.Module,
    optimizers: tuple[Optimizer, Optimizer],
    step: Step,
    cfg: Config,
) -> Figures:
    """One update of each network on the step's batch. Returns what is logged.

    Under fp16 both share one scaler, so the first update ends before the second's backward pass.
    """
    fall = closing_fall(step, cfg.lr_decay)
    g_optimizer, d_optimizer = optimizers
    g_optimizer.param_groups[0]["lr"] = cfg.lr * fall
    d_optimizer.param_groups[0]["lr"] = cfg.d_lr * fall
    weights = {"adversarial": 1.0, "feature": cfg.feature_weight, "colour": cfg.colour_weight}

    batches = [(as_floats(batch.data), batch.noise) for batch in step.micro_batches]
    figures, fakes = [], []
    discriminator.requires_grad_(False)  # its gradients would be computed, exchanged and dropped
    for layers, noise in batches:
        with accelerator.accumulate(generator), accelerator.no_sync(discriminator):
            real, fake = layers[cfg.output], generator(layers, noise)
            on_fake = discriminator(layers, fake)
            with torch.no_grad():
                on_real = discriminator(layers, real) if cfg.feature_weight else None
            terms = generator_losses(on_fake, on_real)
            terms["colour"] = colour_loss(fake, real, layers["valid"])
            g_loss = torch.stack([weights[name] * term for name, term in terms.items()]).sum()
            accelerator.backward(guarded(g_loss))
            if accelerator.sync_gradients:  # Accelerate's own clipping would unscale both networks
                accelerator.unscale_gradients(g_optimizer)
                nn.utils.clip_grad_norm_(generator.parameters(), GRADIENT_LIMIT)
            g_optimizer.step()
            g_optimizer.zero_grad()
        figures.append({"g_loss": g_loss, **terms})
        fakes.append(fake.detach())

    discriminator.requires_grad_(True)
    for (layers, noise), fake, row in zip(batches, fakes, figures, strict=True):
        with accelerator.accumulate(discriminator):
            with torch.no_grad():
                fake = fake if cfg.reuse_fake else generator(layers, noise)
            d_loss = hinge_loss(
                discriminator(layers, layers[cfg.output]), discriminator(layers, fake)
            )
            accelerator.backward(guarded(d_loss))
            d_optimizer.step()
            d_optimizer.zero_grad()
        row |= {"d_loss": d_loss, "loss": row["g_loss"] + d_loss}
    return {**mean_of(figures), "lr": cfg.lr * fall}


def build_generator(cfg: Config) -> tuple[Config, LandData, SPADE]:
    """Settle the options that depend on --init-from, survey the data, and make the model."""
    start = load_spade(path) if (path := starting_model(cfg)) else None
    if start:
        cfg = adopt(cfg, {k: v for k, v in vars(start.config).items() if k != "encoding"})
    layers = (*cfg.inputs, cfg.output)
    if not cfg.inputs or len(set(layers)) < len(layers) or cfg.average >= 1:
        raise UserError("--inputs and --output must all differ, and --average must be below 1.")
    data = LandData(cfg.data, cfg.val_data, layers, pick(SceneOptions, cfg), cfg.columns)
    data.check_size(2**cfg.levels, least=2 ** (cfg.d_scales + 1))
    encoding = data.encoding(start.config.encoding if start else None, keep=cfg.eval_only)
    generator = SPADE(pick(SPADEConfig, cfg, encoding=encoding))
    if start:
        generator.load_state_dict(start.state_dict())
    log.info(f"{generator.config.variant} generator with {generator.parameter_count:,} parameters")
    return cfg, data, generator


def build_discriminator(cfg: Config, generator: SPADEConfig) -> tuple[Config, Discriminator]:
    """That of --init-from, if its folder still has one."""
    if (path := starting_model(cfg)) and (start := load_discriminator(path, generator)):
        return adopt(cfg, {"d_width": start.width, "d_scales": len(start.scales)}), start
    if path:
        log.warning(f"{path} has no discriminator, so a new one is trained")
    return cfg, Discriminator(generator, cfg.d_width, cfg.d_scales)


def main(cfg: Config) -> None:
    """Train, or with --eval-only, score."""
    accelerator = Accelerator(
        cpu=not torch.accelerator.is_available(),  # without it, CPU processes never connect
        gradient_accumulation_steps=cfg.grad_accum,
        # The norms' statistics and vectors are the same in every process as it is.
        kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False)],
    )
    set_up(accelerator, cfg)
    cfg, data, trained = build_generator(cfg)
    cfg, discriminator = (cfg, None) if cfg.eval_only else build_discriminator(cfg, trained.config)
    kept = deepcopy(trained) if cfg.average and not cfg.eval_only else trained  # scored and stored
    unet = load_unet(cfg.scorer.expanduser()) if cfg.scorer else None
    scorer = ImageScorer(kept, unet, PretrainedFeatures(cfg.features) if cfg.features else None)
    data.check_size(unet.config.multiple if unet else 1)
    val = data.val(scorer.encoding, cfg.val_stride)
    if discriminator is None:
        score_stored_model(accelerator, cfg, scorer, val, BEST)
        return

    if cfg.average:  # the first model that is prepared is a checkpoint's model.safetensors
        accelerator.prepare_model(kept, evaluation_mode=True)
    adams = [fused_adam(x.parameters(), betas=(0.0, 0.9)) for x in (trained, discriminator)]
    generator, judge, g_optimizer, d_optimizer = accelerator.prepare(trained, discriminator, *adams)

    with Run(accelerator, cfg, kept, data.train(kept.config.encoding), val, BEST) as run:
        for step in run.steps():
            run.record(
                train_step(accelerator, generator, judge, (g_optimizer, d_optimizer), step, cfg)
            )
            if cfg.average and not run.skipped:
                update_average(kept, trained, cfg.average, step.number)
            if run.due(cfg.eval_every):
                run.report(evaluate(accelerator, cfg, scorer, val))
        if run.finished and accelerator.is_main_process:
            print_next_command(run.folder, val.example(cfg.inputs), "image.tif")


if __name__ == "__main__":
    with exit_on_user_error():
        main(parse(PRESETS))
