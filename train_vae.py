"""Video prediction with a hierarchical VRNN. See docs/vae.md.

accelerate launch train_vae.py                    # built-in bouncing digits
accelerate launch train_vae.py --data my_videos/  # or a file, or hf:NAME
"""

import math
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer
from tyro.conf import DisallowNone

from data.video import ClipData, MovingDigits, write_frames
from evaluation.vae import LPIPS, VGG16, RolloutScorer
from models.vae import VRNN, PixelLoss, VRNNConfig
from models.vae import checkpoint_activations, load_vrnn, use_channels_last
from training import MayChangeOnResume, MemoryOptions, NonNegativeFloat, Options, PositiveInt
from training import adopt_options, height_and_width, load_init_from, parse, pick_options, set_up
from training import Metrics, Run, Step, fused_adam, linear_decay, mean_metrics, skip_if_nonfinite
from training import Best, evaluate, evaluate_saved_model, print_next_command
from training import Muon, NonNegativeInt, as_seeded, example_sample, set_lr, to_float_images
from training import UserError, atomic_write, exit_on_user_error, log, require_unused


@dataclass
class ClipOptions:
    """How clips are cut from the videos."""

    context: PositiveInt = 2
    """Number of context frames that the model is given."""
    horizon: PositiveInt = 3
    """Number of future frames that the model predicts."""
    size: tuple[PositiveInt, ...] = (64,)
    """Frame size: one side, or height and width, in multiples of 16.
    Frames are centre-cropped and resized to it."""
    frame_stride: PositiveInt = 1
    """Use every n-th frame of a video."""
    channels: Literal[1, 3] | None = None
    """Number of colour channels.
    By default it is 1 for digits and greyscale arrays, and otherwise 3."""
    digits: PositiveInt = 2
    """Number of moving digits in a clip, if the data is MNIST-like digits."""
    time_axis: Literal[0, 1] | None = None
    """Which of an array file's first two axes is time.
    By default it is inferred from the content."""


@dataclass
class ModelOptions:
    """The architecture. With --init-from, these options come from that model."""

    levels: Literal[1, 3] = 3
    """Number of levels in the latent hierarchy."""
    width: PositiveInt = 8
    """Number of channels in the first encoder stage."""
    width_factors: tuple[PositiveInt, ...] = (1, 2, 4, 8, 8, 8)
    """Channels of the six encoder stages, finest first, as multiples of --width."""
    top_latent: PositiveInt = 10
    """Number of channels in the coarsest latent."""
    fine_latents: tuple[PositiveInt, PositiveInt] | None = None
    """Number of channels in the two finer latents. By default they match their encoder stages."""
    conditioned_prior: bool = True
    """Condition each level's prior on the coarser latents. The original does not."""
    predict_change: DisallowNone[bool | None] = None
    """Predict the residual from the previous frame instead of the frame itself.
    By default this is on, except for digits and with --warp."""
    patch: PositiveInt | None = field(default=1, kw_only=True)
    """Side of the square of pixels that the finest stage takes as one position.
    None takes the largest of 4, 2 and 1 for which --size is a multiple of 16 patches."""
    warp: NonNegativeInt = field(default=0, kw_only=True)
    """Predict a frame by shifting the previous one by up to this many pixels. 0 draws it anew."""
    sprites: NonNegativeInt | None = field(default=0, kw_only=True)
    """Number of rigid sprites on black that --warp shifts. With 0 it shifts each patch on its own.
    None means --digits for digits, and otherwise 0."""
    skips: bool = field(default=False, kw_only=True)
    """Give each decoder stage the previous frame's features of its own resolution."""


@dataclass
class LossOptions:
    """The negative ELBO: reconstruction loss + beta * KL, summed over the predicted frames."""

    loss: PixelLoss | None = None
    """Reconstruction loss. By default it is bce for digits, and otherwise l1."""
    beta: NonNegativeFloat = 1.0
    """Weight of the KL term."""
    closed_form_kl: bool = True
    """Compute the KL in closed form. The original estimates it from one sample."""
    weight_decay: NonNegativeFloat = 1e-4
    """Adam's weight decay, an L2 penalty on every parameter.
    With --muon-scale, it is instead a decoupled decay of the weights that Muon trains."""
    muon_scale: NonNegativeFloat = field(default=0.0, kw_only=True)
    """Train the hidden layers with Muon, at this multiple of --lr. 0 leaves them to Adam."""


@dataclass
class ScheduleOptions:
    """Linear schedules for the KL weight and the learning rate."""

    beta_warmup: NonNegativeFloat = 200
    """KL annealing: the length of the ramp from 0 to --beta, in --warmup-unit."""
    lr_batch: PositiveInt | None = None
    """Linear scaling rule: the learning rate is --lr * --batch-size / --lr-batch.
    By default it is not scaled."""
    lr_warmup: NonNegativeFloat = 0
    """Length of the warm-up from --lr to the scaled learning rate, in --warmup-unit."""
    warmup_unit: Literal["steps", "epochs"] = "steps"
    """The unit of --beta-warmup and --lr-warmup."""
    lr_decay: NonNegativeFloat = 0.5
    """Fraction of the run, at its end, over which the learning rate decays linearly to 0.
    The original has no decay."""


@dataclass
class RolloutOptions(MayChangeOnResume):
    """How futures are sampled during evaluation."""

    samples: PositiveInt = 5
    """Number of rollouts for each clip: the N of best-of-N. Published results use 100."""
    val_horizon: PositiveInt | None = field(default=None, kw_only=True)
    """Number of frames to predict during evaluation. By default it is --horizon."""
    temperature: NonNegativeFloat = 1.0
    """Sampling temperature, which scales the prior's standard deviation."""
    export: Path | None = None
    """With --eval-only, write each evaluated clip's rollouts as PNG files into this new folder."""
    lpips: bool = field(default=False, kw_only=True)
    """Also report LPIPS, a perceptual distance. It is slow on a CPU, and downloads VGG-16."""
    lpips_weights: str = field(default=VGG16, kw_only=True)
    """VGG-16 for --lpips: its name on the Hugging Face Hub, or a folder."""


@dataclass
class Config(
    Options, ClipOptions, ModelOptions, LossOptions, ScheduleOptions, RolloutOptions, MemoryOptions
):
    """Train a VRNN to continue video clips."""

    task = "vae"
    presets_version = 2


# fmt: off
SMALL = Config(steps=1000, batch_size=10, lr=6e-3, muon_scale=1.5, beta_warmup=500, patch=None,
               warp=4, sprites=None, skips=True, width_factors=(2, 4, 4, 4, 4, 8), top_latent=8,
               fine_latents=(4, 3), samples=10, val_samples=64, log_every=100, eval_every=500,
               save_every=200)
MEDIUM = replace(SMALL, steps=2000, batch_size=8, horizon=5, val_horizon=10, samples=20,
                 log_every=250, eval_every=1000, save_every=500)
TINY = Config(steps=8, batch_size=4, lr=2e-3, size=(32,), width=4, horizon=2, samples=2,
              val_samples=5, log_every=1, eval_every=300, save_every=100)
PAPER = Config(epochs=500, batch_size=16, lr=1e-4, horizon=10, width=64, predict_change=False,
               beta_warmup=0, lr_batch=16, lr_warmup=5, warmup_unit="epochs", lr_decay=0, samples=2)
# fmt: on
PRESETS = {"tiny": TINY, "small": SMALL, "medium": MEDIUM, "paper": PAPER}
BEST = Best("val/nats_per_frame")


def ramp(step: Step, length: float, cfg: Config) -> float:
    """A factor that rises linearly to 1 over `length` steps or epochs."""
    steps = length * step.per_epoch if cfg.warmup_unit == "epochs" else length
    return min(1.0, step.number / steps) if steps else 1.0


def learning_rate(step: Step, cfg: Config) -> float:
    """Warm-up from `lr` to a rate that scales with the global batch size, then linear decay."""
    scaled = cfg.lr * cfg.batch_size / (cfg.lr_batch or cfg.batch_size)
    lr = cfg.lr + (scaled - cfg.lr) * ramp(step, cfg.lr_warmup, cfg)
    return lr * linear_decay(step, cfg.lr_decay)


def kl_weight(step: Step, cfg: Config) -> float:
    """KL annealing, against posterior collapse."""
    return cfg.beta * ramp(step, cfg.beta_warmup, cfg)


def train_step(
    accelerator: Accelerator, model: nn.Module, optimizer: Optimizer, step: Step, cfg: Config
) -> Metrics:
    """One optimiser step on the step's batch. Returns the metrics to log."""
    lr, beta = learning_rate(step, cfg), kl_weight(step, cfg)
    set_lr(optimizer, lr, cfg.muon_scale)

    metrics: list[dict[str, Tensor]] = []
    for batch in step.micro_batches:
        with accelerator.accumulate(model):
            clips = to_float_images(batch.data)  # (B, context + horizon, C, H, W)
            out = model(clips, batch.noise)  # teacher forcing; the noise is seeded per sample
            reconstruction = out.error(clips[:, cfg.context :], cfg.loss).mean()
            kl_by_level = out.kl(cfg.closed_form_kl).mean(dim=0)  # (levels,)
            loss = reconstruction + beta * kl_by_level.sum()  # the negative ELBO
            accelerator.backward(skip_if_nonfinite(loss))
            optimizer.step()  # a no-op until the last micro-batch
            optimizer.zero_grad()
        levels = {f"kl_level{level}": kl for level, kl in enumerate(kl_by_level)}
        metrics.append(
            {"loss": loss, "reconstruction": reconstruction, "kl": kl_by_level.sum(), **levels}
        )
    return {**mean_metrics(metrics), "lr": lr, "beta": beta}


def build(cfg: Config) -> tuple[Config, ClipData, VRNN]:
    """Open the data, resolve the options that depend on it or on --init-from, and build a VRNN."""
    cfg = replace(cfg, size=height_and_width(cfg.size, "size"))
    initial = load_init_from(cfg, load_vrnn)
    if initial:
        cfg = adopt_options(cfg, asdict(initial.config), may_differ=["frame_stride"])

    if cfg.patch is None:
        cfg = replace(cfg, patch=math.gcd(4, *(side // 16 for side in cfg.size)))
    # A flag overrides the preset's or the stored run's value of the option that it competes with.
    if cfg.predict_change and "warp" not in cfg.given:
        cfg = replace(cfg, warp=0)
    if "horizon" in cfg.given and "val_horizon" not in cfg.given:
        cfg = replace(cfg, val_horizon=None)

    data = ClipData(
        cfg.data,
        cfg.val_data,
        frames=cfg.context + cfg.horizon,
        size=pick_options(VRNNConfig, cfg).size,  # the config checks it before any decoding
        stride=cfg.frame_stride,
        force_channels=cfg.channels,
        digits=cfg.digits,
        time_axis=cfg.time_axis,
        columns=cfg.columns,
        val_frames=cfg.val_horizon and cfg.context + cfg.val_horizon,
    )
    # Moving digits and natural video need different defaults.
    digits = isinstance(data.val if cfg.eval_only else data.train, MovingDigits)
    cfg = replace(cfg, channels=data.channels, loss=cfg.loss or ("bce" if digits else "l1"))
    if cfg.predict_change is None:
        cfg = replace(cfg, predict_change=not (digits or cfg.warp))
    if cfg.sprites is None:
        cfg = replace(cfg, sprites=cfg.digits if digits and cfg.warp and cfg.context > 1 else 0)

    model = VRNN(pick_options(VRNNConfig, cfg))
    if initial:
        model.load_state_dict(initial.state_dict())
    log.info(f"VRNN with {model.parameter_count:,} parameters, {cfg.loss} loss")
    return cfg, data, model


def suggest_prediction(run: Run, data: ClipData, cfg: Config) -> None:
    """Write a validation clip to the run folder, and print the command that continues it."""
    clip = run.folder / "samples" / "clip"
    if not clip.exists():
        frames = example_sample(data.val)
        with atomic_write(clip) as staged:
            write_frames(staged, to_float_images(frames))
    stride = ["--frame-stride", "1"] if cfg.frame_stride > 1 else []  # the clip is strided already
    print_next_command(run.folder, [clip, *stride], "future.gif")


def main(cfg: Config) -> None:
    """Train the model or, with --eval-only, evaluate it."""
    accelerator = Accelerator(
        cpu=not torch.accelerator.is_available(),  # without it, CPU processes never connect
        gradient_accumulation_steps=cfg.grad_accum,
    )
    set_up(accelerator, cfg)
    if cfg.export:
        if not cfg.eval_only:
            raise UserError("--export goes with --eval-only.")
        require_unused(cfg.export.expanduser(), "--export")
        accelerator.wait_for_everyone()  # every rank checks the folder before any writes to it

    cfg, data, vrnn = build(cfg)
    assert cfg.loss is not None
    export = cfg.export and cfg.export.expanduser()
    scorer = RolloutScorer(vrnn, cfg.loss, cfg.samples, cfg.temperature, export, cfg.beta)
    scorer.clips = as_seeded(data.val)
    scorer.lpips = LPIPS(cfg.lpips_weights) if cfg.lpips else None
    if cfg.eval_only:
        evaluate_saved_model(accelerator, cfg, scorer, data.val, BEST)
        return

    if cfg.preset == "paper":  # faster for a large model, but `parameters_to_vector` refuses it
        use_channels_last(vrnn)
    optimizer: Optimizer
    if cfg.muon_scale:
        optimizer = Muon.for_hidden_layers(vrnn, cfg.weight_decay)
    else:
        optimizer = fused_adam(vrnn.parameters(), lr=cfg.lr, weight_decay=cfg.weight_decay)
    checkpoint_activations(vrnn, cfg.activation_checkpointing)
    model, optimizer = accelerator.prepare(vrnn, optimizer)

    with Run(accelerator, cfg, vrnn, data.train, data.val, BEST) as run:  # resumes, if it can
        for step in run.steps():
            run.record(train_step(accelerator, model, optimizer, step, cfg))
            if run.due(cfg.eval_every):
                scorer.beta = kl_weight(step, cfg)
                run.report(evaluate(accelerator, cfg, scorer, data.val, also_shown=data.train))
        if run.finished and accelerator.is_main_process:
            suggest_prediction(run, data, cfg)


if __name__ == "__main__":
    with exit_on_user_error():
        main(parse(PRESETS))
