"""Optical or radar imagery from land cover and heights, with a SPADE GAN. See docs/gan.md.

accelerate launch train_gan.py                   # built-in landscapes
accelerate launch train_gan.py --data my_tiles/  # images/ and masks/, paired by name
"""

from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from data.land import LandData, Layer, SceneOptions, Sensor, as_floats
from evaluation.gan import LPIPS, GeneratorScorer, PretrainedFeatures
from models.gan import SPADE, VGG16, Discriminator, DiscriminatorOutput, SPADEConfig, VGGFeatures
from models.gan import load_discriminator, load_spade, update_ema, use_channels_last
from models.segment import load_unet
from training import MayChangeOnResume, NonNegativeFloat, NonNegativeInt, Options, PositiveInt
from training import adopt_options, init_from_path, load_init_from, parse, pick_options, set_up
from training import Metrics, Run, Step, fused_adam, linear_decay, mean_metrics, skip_if_nonfinite
from training import Best, evaluate, evaluate_saved_model, print_next_command
from training import UserError, exit_on_user_error, log


@dataclass
class ModelOptions:
    """The architecture. With --init-from, these options come from that model."""

    inputs: tuple[Layer, ...] = ("labels",)
    """The layers that the generator is conditioned on.
    Giving labels and a raster together selects the paper's fusion model."""
    output: Sensor = "image"
    """What the generator produces: an optical image with any number of bands, or SAR."""
    concat: bool = False
    """Concatenate the labels with the input rasters, instead of using SPADE layers."""
    width: PositiveInt = 16
    """Number of generator channels at full resolution. It doubles at each level."""
    levels: PositiveInt = 2
    """Number of times that the generator halves the resolution."""
    label_width: PositiveInt = 32
    """Number of hidden channels in a SPADE layer, between the labels and the scale and shift."""
    body_blocks: PositiveInt = 2
    """Number of residual blocks after the raster encoder."""
    noise: NonNegativeInt = 2
    """Number of per-pixel noise channels.
    With none, as in the paper, a large area of one class comes out flat."""
    original_padding: bool = False
    """Use the original's padding, which shifts the labels and leaves a frame around each crop.
    Imported weights need it."""
    original_range: bool = False
    """Let the output span -1..1, as in the original, although images lie in 0..1.
    Imported weights need it."""
    d_width: PositiveInt = 16
    """Number of channels in the discriminator's first layer."""
    d_scales: PositiveInt = 2
    """Number of discriminator scales, each at half the resolution of the one before."""


@dataclass
class OptimiserOptions:
    """Hinge loss and feature matching. Adam updates the generator, then the discriminator."""

    d_lr: NonNegativeFloat = 4e-4
    """The discriminator's learning rate. --lr is the generator's."""
    lr_decay: NonNegativeFloat = 0.5
    """Fraction of the run, at its end, over which both learning rates decay linearly to 0.
    The original has no decay."""
    feature_weight: NonNegativeFloat = 5.0
    """Weight of the feature-matching loss, an L1 distance in the discriminator's features."""
    colour_weight: NonNegativeFloat = 100.0
    """Weight of the colour loss, the squared error of each 8x8 block's mean.
    The original has no such term."""
    average: NonNegativeFloat = 0.995
    """Decay of an EMA of the generator's weights, which is what is evaluated and saved.
    0 turns the EMA off."""
    reuse_fake: bool = True
    """Train the discriminator on the fakes from before the generator's update.
    This saves a quarter of the compute."""
    perceptual_weight: NonNegativeFloat = field(default=0.0, kw_only=True)
    """Weight of SPADE's perceptual loss, an L1 distance in VGG-16's features, which it downloads.
    Park et al. use 10. The original has no such term."""
    perceptual_stages: PositiveInt = field(default=5, kw_only=True)
    """Number of VGG's five stages that the perceptual loss compares. Fewer are faster."""


@dataclass
class MetricOptions(MayChangeOnResume):
    """Validation crops, and optional metrics beyond pixel distance and texture."""

    val_stride: NonNegativeInt | None = None
    """Distance in pixels between validation crops.
    None means twice the crop size, and 0 takes only each scene's centre."""
    scorer: Path | None = None
    """A run of train_segment.py, whose U-Net gives the paper's mIoU, pixel accuracy and FID."""
    features: str | None = None
    """A pretrained feature extractor, such as facebook/dinov2-small, for a Fréchet distance."""
    lpips: bool = field(default=False, kw_only=True)
    """Also report LPIPS, a perceptual distance. It is slow on a CPU, and downloads VGG-16."""
    lpips_weights: str = field(default=VGG16, kw_only=True)
    """VGG-16 for --lpips and the perceptual loss: its name on the Hugging Face Hub, or a folder."""
    panel_bands: tuple[PositiveInt, ...] = field(default=(), kw_only=True)
    """Bands of the image files that panels show as red, green and blue, counted from 1.
    By default, the first three that the model has. LPIPS and --features see the same."""


@dataclass
class Config(Options, SceneOptions, ModelOptions, OptimiserOptions, MetricOptions):
    """Train a GAN to make imagery from land-cover maps and other rasters."""

    task = "gan"


# fmt: off
SMALL = Config(steps=1400, batch_size=16, lr=4e-4, val_samples=256, eval_batch_size=16,
               eval_every=280, save_every=280)
TINY = replace(SMALL, steps=8, batch_size=4, val_crop=0, width=4, label_width=4, d_width=4,
               val_samples=5, log_every=1)
MEDIUM = replace(SMALL, steps=2500, batch_size=4, crop=(64,), levels=3, noise=4, lr=1e-3, d_lr=1e-3,
                 lr_decay=0, feature_weight=2, perceptual_weight=16, perceptual_stages=4,
                 log_every=250, eval_every=1250, save_every=500)
PAPER = Config(epochs=200, batch_size=32, lr=1e-4, crop=(256,), inputs=("dem", "labels"), width=64,
               levels=4, label_width=128, body_blocks=9, noise=0, d_width=64, lr_decay=0,
               colour_weight=0, average=0, reuse_fake=False, val_samples=0, val_stride=0)
# fmt: on
PRESETS = {"tiny": TINY, "small": SMALL, "medium": MEDIUM, "paper": PAPER}
BEST = Best(
    "val/l1",
    also_shown=("*_ratio", "*_miou", "*_fid", "val/frechet_*"),
    baseline="baseline/class_colour_l1",
)
# Far above the usual gradient norm. A batch of one class has no variance, and gives a norm of 1e8.
MAX_GRAD_NORM = 1000.0
PERCEPTUAL_WEIGHTS = 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1.0


def generator_losses(
    fake: DiscriminatorOutput, real: DiscriminatorOutput | None
) -> dict[str, Tensor]:
    """The adversarial and feature-matching losses, summed over scales and layers."""
    terms = {"adversarial": -torch.stack([logits.mean() for logits in fake.logits]).sum()}
    if real:
        terms["feature"] = torch.stack([*map(F.l1_loss, fake.features, real.features)]).sum()
    return terms


def colour_loss(fake: Tensor, real: Tensor, valid: Tensor) -> Tensor:
    """Match the mean colour of each 8x8 block, which instance norm hides from the discriminator."""
    return F.avg_pool2d((fake - real) * valid[:, None], 8, ceil_mode=True).square().mean()


def perceptual_loss(vgg: VGGFeatures, fake: Tensor, real: Tensor, stages: int) -> Tensor:
    """L1 at the first layer of each VGG stage, with the weights of Park et al. (2019)."""
    rgb = [x.repeat(1, 3, 1, 1)[:, :3] for x in (fake, real)]  # the first three bands, or repeats
    layers = zip(*(vgg.features(x, layer=0) for x in rgb), PERCEPTUAL_WEIGHTS, strict=True)
    return torch.stack([weight * F.l1_loss(a, b) for a, b, weight in islice(layers, stages)]).sum()


def hinge_loss(real: DiscriminatorOutput, fake: DiscriminatorOutput) -> Tensor:
    """The discriminator's hinge loss, summed over the scales."""
    pairs = zip(real.logits, fake.logits, strict=True)
    return torch.stack([(1 - r).relu().mean() + (1 + f).relu().mean() for r, f in pairs]).sum()


def train_step(
    accelerator: Accelerator,
    generator: nn.Module,
    discriminator: nn.Module,
    optimizers: tuple[Optimizer, Optimizer],
    step: Step,
    cfg: Config,
    vgg: VGGFeatures | None = None,
) -> Metrics:
    """Update the generator and then the discriminator. Returns the metrics to log.

    Under fp16 both share one scaler, so the first update ends before the second's backward pass.
    """
    decay = linear_decay(step, cfg.lr_decay)
    g_optimizer, d_optimizer = optimizers
    g_optimizer.param_groups[0]["lr"] = cfg.lr * decay
    d_optimizer.param_groups[0]["lr"] = cfg.d_lr * decay
    weights = {"adversarial": 1.0, "feature": cfg.feature_weight, "colour": cfg.colour_weight}
    weights["perceptual"] = cfg.perceptual_weight

    batches = [(as_floats(batch.data), batch.noise) for batch in step.micro_batches]
    metrics, fakes = [], []
    # The generator's update. The discriminator is frozen, since its gradients would be unused.
    discriminator.requires_grad_(False)
    for layers, noise in batches:
        with accelerator.accumulate(generator), accelerator.no_sync(discriminator):
            real, fake = layers[cfg.output], generator(layers, noise)  # both (B, C, H, W)
            on_fake = discriminator(layers, fake)
            with torch.no_grad():
                on_real = discriminator(layers, real) if cfg.feature_weight else None
            terms = generator_losses(on_fake, on_real)
            terms["colour"] = colour_loss(fake, real, layers["valid"])
            if vgg:
                valid, stages = layers["valid"][:, None], cfg.perceptual_stages
                with accelerator.autocast():
                    terms["perceptual"] = perceptual_loss(vgg, fake * valid, real * valid, stages)
            g_loss = torch.stack([weights[name] * term for name, term in terms.items()]).sum()
            accelerator.backward(skip_if_nonfinite(g_loss))
            if accelerator.sync_gradients and not cfg.clip_grad_norm:
                # By hand, since Accelerate's own clipping would unscale both networks.
                accelerator.unscale_gradients(g_optimizer)
                nn.utils.clip_grad_norm_(generator.parameters(), MAX_GRAD_NORM)
            g_optimizer.step()
            g_optimizer.zero_grad()
        metrics.append({"g_loss": g_loss, **terms})
        fakes.append(fake.detach())

    # The discriminator's update.
    discriminator.requires_grad_(True)
    for (layers, noise), fake, row in zip(batches, fakes, metrics, strict=True):
        with accelerator.accumulate(discriminator):
            with torch.no_grad():
                fake = fake if cfg.reuse_fake else generator(layers, noise)
            d_loss = hinge_loss(
                discriminator(layers, layers[cfg.output]), discriminator(layers, fake)
            )
            accelerator.backward(skip_if_nonfinite(d_loss))
            d_optimizer.step()
            d_optimizer.zero_grad()
        row |= {"d_loss": d_loss, "loss": row["g_loss"] + d_loss}
    return {**mean_metrics(metrics), "lr": cfg.lr * decay}


def build_generator(cfg: Config) -> tuple[Config, LandData, SPADE]:
    """Resolve the options that depend on --init-from, scan the data, and build the generator."""
    initial = load_init_from(cfg, load_spade)
    if initial:
        cfg = adopt_options(cfg, {k: v for k, v in vars(initial.config).items() if k != "encoding"})
    layers = (*cfg.inputs, cfg.output)
    if not cfg.inputs or len(set(layers)) < len(layers) or cfg.average >= 1:
        raise UserError("--inputs and --output must all differ, and --average must be below 1.")
    data = LandData(cfg.data, cfg.val_data, layers, pick_options(SceneOptions, cfg), cfg.columns)
    if cfg.perceptual_stages > len(PERCEPTUAL_WEIGHTS):
        raise UserError(f"--perceptual-stages is {cfg.perceptual_stages}, but VGG has only five.")
    uses_vgg = cfg.lpips or cfg.perceptual_weight  # which halves the resolution four times
    data.check_size(2**cfg.levels, least=max(2 ** (cfg.d_scales + 1), 16 if uses_vgg else 0))
    encoding = data.encoding(initial.config.encoding if initial else None, keep=cfg.eval_only)
    generator = SPADE(pick_options(SPADEConfig, cfg, encoding=encoding))
    if initial:
        generator.load_state_dict(initial.state_dict())
    log.info(f"{generator.config.variant} generator with {generator.parameter_count:,} parameters")
    return cfg, data, generator


def build_discriminator(cfg: Config, generator: SPADEConfig) -> tuple[Config, Discriminator]:
    """The discriminator of --init-from, if its folder still has one, and otherwise a new one."""
    path = init_from_path(cfg)
    initial = load_discriminator(path, generator) if path else None
    if initial:
        sizes = {"d_width": initial.width, "d_scales": len(initial.scales)}
        return adopt_options(cfg, sizes), initial
    if path:
        log.warning(f"{path} has no discriminator, so a new one is trained")
    return cfg, Discriminator(generator, cfg.d_width, cfg.d_scales)


def main(cfg: Config) -> None:
    """Train the model or, with --eval-only, evaluate it."""
    accelerator = Accelerator(
        cpu=not torch.accelerator.is_available(),  # without it, CPU processes never connect
        gradient_accumulation_steps=cfg.grad_accum,
        # Batch norm statistics and spectral norm vectors are already the same on every rank.
        kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False)],
    )
    set_up(accelerator, cfg)
    cfg, data, spade = build_generator(cfg)
    cfg, discriminator = (cfg, None) if cfg.eval_only else build_discriminator(cfg, spade.config)
    # The EMA is what is evaluated and saved. Without one, that is the generator itself.
    ema = deepcopy(spade) if cfg.average and not cfg.eval_only else spade
    unet = load_unet(cfg.scorer.expanduser()) if cfg.scorer else None
    features = PretrainedFeatures(cfg.features) if cfg.features else None
    lpips = LPIPS(cfg.lpips_weights) if cfg.lpips else None
    scorer = GeneratorScorer(ema, unet, features, lpips, cfg.panel_bands)
    data.check_size(unet.config.multiple if unet else 1)
    val = data.val(scorer.encoding, cfg.val_stride)
    if discriminator is None:
        evaluate_saved_model(accelerator, cfg, scorer, val, BEST)
        return

    if cfg.preset == "paper":  # faster for a large model, but `parameters_to_vector` refuses it
        for network in (spade, ema, discriminator):
            use_channels_last(network)
    if cfg.average:  # prepared first, so that it is a checkpoint's model.safetensors
        accelerator.prepare_model(ema, evaluation_mode=True)
    adams = [fused_adam(x.parameters(), betas=(0.0, 0.9)) for x in (spade, discriminator)]
    generator, discriminator, g_optimizer, d_optimizer = accelerator.prepare(
        spade, discriminator, *adams
    )
    optimizers = g_optimizer, d_optimizer
    vgg = VGGFeatures(cfg.lpips_weights).to(accelerator.device) if cfg.perceptual_weight else None

    with Run(accelerator, cfg, ema, data.train(ema.config.encoding), val, BEST) as run:
        for step in run.steps():
            run.record(
                train_step(accelerator, generator, discriminator, optimizers, step, cfg, vgg)
            )
            if cfg.average:
                update_ema(ema, spade, cfg.average, step.number, when=run.updated)
            if run.due(cfg.eval_every):
                run.report(evaluate(accelerator, cfg, scorer, val))
        if run.finished and accelerator.is_main_process:
            print_next_command(run.folder, val.example(cfg.inputs), "image.tif")


if __name__ == "__main__":
    with exit_on_user_error():
        main(parse(PRESETS))
