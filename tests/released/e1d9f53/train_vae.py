"""Video prediction with a hierarchical VRNN. See docs/vae.md.

accelerate launch train_vae.py                    # built-in bouncing digits
accelerate launch train_vae.py --data my_videos/  # or a file, or hf:NAME
"""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer
from tyro.conf import DisallowNone

from common.errors import UserError, exit_on_user_error
from common.files import require_unused, whole_or_absent
from common.flags import Amount, Count, height_and_width
from common.messages import log
from common.randomness import keyed_rng
from data.clips import ClipData
from data.digits import MovingDigits
from data.images import write_frames
from evaluation.vae import FutureScorer
from models.recompute import checkpoint_activations
from models.vrnn import VRNN, PixelLoss, VRNNConfig
from models.vrnn_import import load_vrnn
from training.adam import fused_adam
from training.batches import Step
from training.best import Best
from training.command_line import parse
from training.eval_only import score_stored_model
from training.figures import Figures, mean_of
from training.guard import guarded
from training.options import LeavesTrainingAlone, MemoryOptions, Options, adopt, pick
from training.process import set_up
from training.run import Run
from training.run_folder import print_next_command, starting_model
from training.schedules import closing_fall
from training.scoring import evaluate


@dataclass
class ClipOptions:
    """What a sample is."""

    context: Count = 2
    """Frames that the model is given."""
    horizon: Count = 3
    """Frames that it predicts."""
    size: tuple[Count, ...] = (64,)
    """A frame's side, or its height and width, in multiples of 16. Videos are cropped to fit."""
    frame_stride: Count = 1
    """Take every n-th frame."""
    channels: Literal[1, 3] | None = None
    """By default 1 for digits and grey arrays, else 3."""
    digits: Count = 2
    """Digits a clip, where the data is digits."""
    time_axis: Literal[0, 1] | None = None
    """Which of an array's first two axes is time. By default judged from its content."""


@dataclass
class ModelOptions:
    """With --init-from, these are that model's."""

    levels: Literal[1, 3] = 3
    """Latent levels."""
    width: Count = 8
    """Channels of the first stage."""
    width_factors: tuple[Count, ...] = (1, 2, 4, 8, 8, 8)
    """Channels of the six stages, finest first, in units of --width."""
    top_latent: Count = 10
    """Channels of the coarsest latent."""
    fine_latents: tuple[Count, Count] | None = None
    """Channels of the two finer latents. By default those of their stages."""
    conditioned_prior: bool = True
    """The prior of a level sees the coarser latents. In the original it does not."""
    predict_change: DisallowNone[bool | None] = None
    """Predict the change from the previous frame. By default on, except for digits."""


@dataclass
class LossOptions:
    """Reconstruction + beta * KL, summed over a clip's predicted frames."""

    loss: PixelLoss | None = None
    """By default bce for digits, else l1."""
    beta: Amount = 1.0
    """Weight of the KL."""
    closed_form_kl: bool = True
    """The exact KL. The original estimates it from one draw."""
    weight_decay: Amount = 1e-4
    """Added to the gradient, on every parameter."""


@dataclass
class ScheduleOptions:
    """Straight ramps, from the first step."""

    beta_warmup: Amount = 200
    """Length of beta's ramp from 0."""
    lr_batch: Count | None = None
    """The batch size that --lr is meant for: the rate is scaled by --batch-size over this."""
    lr_warmup: Amount = 0
    """Length of the ramp from --lr to the scaled rate."""
    warmup_unit: Literal["steps", "epochs"] = "steps"
    """Of both lengths."""
    lr_decay: Amount = 0.5
    """The closing share of the run, over which the rate falls to 0. The original has none."""


@dataclass
class FuturesOptions(LeavesTrainingAlone):
    """The roll-outs of an evaluation."""

    samples: Count = 5
    """Roll-outs a clip: the N of best-of-N. Published results use 100."""
    temperature: Amount = 1.0
    """Scales the prior's standard deviation."""
    export: Path | None = None
    """With --eval-only: a new folder for every scored clip's roll-outs, as PNG files."""


@dataclass
class Config(
    Options, ClipOptions, ModelOptions, LossOptions, ScheduleOptions, FuturesOptions, MemoryOptions
):
    """Train a VRNN to continue video clips."""

    task = "vae"


# fmt: off
SMALL = Config(steps=600, batch_size=4, lr=2e-3, val_samples=128, log_every=50, eval_every=300,
               save_every=100)
TINY = replace(SMALL, steps=8, size=(32,), width=4, horizon=2, samples=2, val_samples=5,
               log_every=1)
PAPER = Config(epochs=500, batch_size=16, lr=1e-4, horizon=10, width=64, predict_change=False,
               beta_warmup=0, lr_batch=16, lr_warmup=5, warmup_unit="epochs", lr_decay=0, samples=2)
# fmt: on
PRESETS = {"tiny": TINY, "small": SMALL, "paper": PAPER}
BEST = Best("val/nats_per_frame")


def ramp(step: Step, length: float, cfg: Config) -> float:
    """Rises to 1 over `length` steps or epochs."""
    steps = length * step.per_epoch if cfg.warmup_unit == "epochs" else length
    return min(1.0, step.number / steps) if steps else 1.0


def learning_rate(step: Step, cfg: Config) -> float:
    """Ramps from `lr` to a rate in proportion to the global batch, and may fall at the end."""
    scaled = cfg.lr * cfg.batch_size / (cfg.lr_batch or cfg.batch_size)
    rate = cfg.lr + (scaled - cfg.lr) * ramp(step, cfg.lr_warmup, cfg)
    return rate * closing_fall(step, cfg.lr_decay)


def kl_weight(step: Step, cfg: Config) -> float:
    """Beta starts at 0, so that the latents carry something before they are charged for it."""
    return cfg.beta * ramp(step, cfg.beta_warmup, cfg)


def train_step(
    accelerator: Accelerator, model: nn.Module, optimizer: Optimizer, step: Step, cfg: Config
) -> Figures:
    """One update on the step's batch. Returns what is logged."""
    lr, beta = learning_rate(step, cfg), kl_weight(step, cfg)
    for group in optimizer.param_groups:
        group["lr"] = lr

    figures: list[dict[str, Tensor]] = []
    for batch in step.micro_batches:
        with accelerator.accumulate(model):
            clips = batch.data / 255
            out = model(clips, batch.noise)
            reconstruction = out.error(clips[:, cfg.context :], cfg.loss).mean()
            kl_by_level = out.kl(cfg.closed_form_kl).mean(dim=0)
            loss = reconstruction + beta * kl_by_level.sum()
            accelerator.backward(guarded(loss))
            optimizer.step()
            optimizer.zero_grad()
        levels = {f"kl_level{level}": kl for level, kl in enumerate(kl_by_level)}
        figures.append(
            {"loss": loss, "reconstruction": reconstruction, "kl": kl_by_level.sum(), **levels}
        )
    return {**mean_of(figures), "lr": lr, "beta": beta}


def build(cfg: Config) -> tuple[Config, ClipData, VRNN]:
    """Open the data, settle the options that depend on it or on --init-from, and make the model."""
    cfg = replace(cfg, size=height_and_width(cfg.size, "size"))
    start = load_vrnn(path) if (path := starting_model(cfg)) else None
    if start:
        cfg = adopt(cfg, asdict(start.config), may_differ=["frame_stride"])

    data = ClipData(
        cfg.data,
        cfg.val_data,
        frames=cfg.context + cfg.horizon,
        size=pick(VRNNConfig, cfg).size,  # checks the sizes before any time goes to decoding
        stride=cfg.frame_stride,
        force_channels=cfg.channels,
        digits=cfg.digits,
        time_axis=cfg.time_axis,
        columns=cfg.columns,
    )
    digits = isinstance(data.val if cfg.eval_only else data.train, MovingDigits)
    cfg = replace(cfg, channels=data.channels, loss=cfg.loss or ("bce" if digits else "l1"))
    if cfg.predict_change is None:
        cfg = replace(cfg, predict_change=not digits)

    model = VRNN(pick(VRNNConfig, cfg))
    if start:
        model.load_state_dict(start.state_dict())
    log.info(f"VRNN with {model.parameter_count:,} parameters, {cfg.loss} loss")
    return cfg, data, model


def suggest_prediction(run: Run, data: ClipData, cfg: Config) -> None:
    """Leave a held-out clip in the run folder, and print the command that continues it."""
    clip = run.folder / "samples" / "clip"
    if not clip.exists():
        with whole_or_absent(clip) as staged:
            write_frames(staged, data.val.sample(len(data.val) // 2, keyed_rng("example")) / 255)
    stride = ["--frame-stride", "1"] if cfg.frame_stride > 1 else []  # the clip is strided already
    print_next_command(run.folder, [clip, *stride], "future.gif")


def main(cfg: Config) -> None:
    """Train, or with --eval-only, score."""
    accelerator = Accelerator(
        cpu=not torch.accelerator.is_available(),  # without it, CPU processes never connect
        gradient_accumulation_steps=cfg.grad_accum,
    )
    set_up(accelerator, cfg)
    if cfg.export:
        if not cfg.eval_only:
            raise UserError("--export goes with --eval-only.")
        require_unused(cfg.export.expanduser(), "--export")
        accelerator.wait_for_everyone()  # all have looked before one writes

    cfg, data, vrnn = build(cfg)
    assert cfg.loss is not None
    export = cfg.export and cfg.export.expanduser()
    scorer = FutureScorer(vrnn, cfg.loss, cfg.samples, cfg.temperature, export, cfg.beta)
    if cfg.eval_only:
        score_stored_model(accelerator, cfg, scorer, data.val, BEST)
        return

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
