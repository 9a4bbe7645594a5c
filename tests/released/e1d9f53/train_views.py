"""Novel views of a scene from a few posed pictures, with GQN or JUMP. See docs/views.md.

accelerate launch train_views.py                                # GQN on built-in rooms
accelerate launch train_views.py --arch jump --data my_scenes/  # or a file, or hf:NAME
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer

from common.errors import UserError, exit_on_user_error
from common.flags import Amount, Count, height_and_width
from common.messages import log
from common.viewpoints import POSE, Encoding
from data.scene_data import BuiltInOptions, SceneData
from data.scene_views import ViewFormat, context_range, held_out_views, training_views
from data.scenes import Reading
from evaluation.views import ViewScorer
from models.gqn import GQN, Encoder, GQNConfig
from models.jump import JUMP, JUMPConfig
from models.recompute import checkpoint_activations
from models.view_model import gaussian_nll
from models.views_import import load_view_model
from models.views_init import tune_weights
from training.adam import fused_adam
from training.batches import Step
from training.best import Best
from training.command_line import for_arch, parse
from training.eval_only import baseline_data, score_stored_model
from training.figures import Figures, mean_of
from training.guard import guarded
from training.options import LeavesTrainingAlone, MemoryOptions, Options, adopt, pick
from training.process import set_up
from training.run import Run
from training.run_folder import print_next_command, starting_model
from training.schedules import RateOptions, learning_rate
from training.scoring import evaluate


@dataclass
class ViewOptions:
    """What a sample is."""

    context: tuple[Count, ...] | None = (3,)
    """Views given: a number, or a range for each step to draw from. None as in the original."""
    targets: Count | None = 1
    """Other views to predict. None for the rest of one more than the most context views."""
    size: tuple[Count, ...] = (32,)
    """A picture's side, or its height and width. Pictures are cropped to fit."""
    channels: Count | None = None
    """Of a target. By default the data's."""
    context_channels: Count | None = None
    """Of a context picture. By default the data's."""
    frames: Count = 6
    """Of a clip, where the data is video."""
    frame_stride: Count = 1
    """Take every n-th frame of it."""


@dataclass
class ModelOptions:
    """Each --arch has presets of its own. With --init-from, these are that model's."""

    arch: Literal["gqn", "jump", "narratives"] = "gqn"
    """narratives is JUMP on video, with time as the viewpoint."""
    viewpoint: Encoding = "cos-sin"
    """How a camera is encoded. Cameras that are not poses are always raw."""
    position_scale: Amount | None = None
    """Multiplies a camera's position. None for one over the cameras' distance from the origin."""
    encoder: Encoder = "pyramid"
    """GQN's. Tower and pool have the last of --encoder-widths."""
    encoder_widths: tuple[Count, ...] = (32, 64, 128, 256)
    """Channels of the encoder's layers."""
    encoder_strides: tuple[Count, ...] = (4, 2, 2)
    """Of its first layers. GQN's next layer takes in the whole map."""
    encoder_kernel: Count = 1
    """Of its layers without a stride, in JUMP."""
    layers: Count = 3
    """Steps of the recurrent latent model."""
    shared_core: bool = True
    """GQN's layers share one pair of cores."""
    tile: bool = True
    """GQN tiles the scene's vector over the grid. The original learns an upsampling."""
    stride: Count = 8
    """Pixels to a side of one position of the cells' grid."""
    kernel: Count = 1
    """Of the cells and the heads."""
    width: Count = 96
    """Channels of the generator's cell."""
    inference_width: Count = 8
    """Of GQN's inference cell, or of JUMP's prior and posterior cells."""
    canvas_width: Count = 16
    """Of the canvas."""
    latent: Count = 3
    """Of a layer's latent."""
    viewpoint_width: Count | None = 32
    """Of the upsampled viewpoint, in GQN. None for its own."""
    scene_width: Count = 128
    """Of the scene as JUMP's prior and posterior read it."""
    read_width: Count = 64
    """Of the canvas as JUMP's renderer reads it."""
    tuned_init: bool = True
    """First weights that learn quickly, in place of PyTorch's."""


@dataclass
class LossOptions:
    """GQN: KL + SSE / 2σ² + the Gaussian's constant, for each query. JUMP: KL + SSE / s."""

    pixel_noise: tuple[Amount, ...] = (2.0, 0.3)
    """The values that GQN's σ, or JUMP's s, goes through."""
    noise_steps: tuple[Count, ...] = ()
    """The steps at which it reaches the second and later ones. By default spread over the run."""
    noise_ramps: bool = True
    """It moves in straight lines, not in jumps."""
    beta: Amount = 1.0
    """Weight of the KL."""


@dataclass
class ScoreOptions(LeavesTrainingAlone):
    """A held-out scene's first views are the context, and its last is the query."""

    val_context: Count = 3
    """Views given."""
    val_sigma: Amount = 0.7
    """The pixel noise of the bound."""


@dataclass
class Config(
    Options,
    BuiltInOptions,
    ViewOptions,
    ModelOptions,
    LossOptions,
    RateOptions,
    ScoreOptions,
    MemoryOptions,
):
    """Train GQN or JUMP to draw a scene from a camera that it was not shown."""

    task = "views"


# fmt: off
SMALL = Config(steps=10_000, batch_size=32, lr=2e-3, val_samples=512, eval_batch_size=64,
               log_every=500, eval_every=2500, save_every=2500)
SMALL_JUMP = replace(SMALL, arch="jump", steps=9000, batch_size=24, lr=1e-3, targets=3, stride=32,
                     encoder_widths=(32, 64, 128, 64), width=192, inference_width=64, latent=32,
                     canvas_width=12, pixel_noise=(0.2,))
TINY = Config(steps=8, batch_size=8, lr=2e-3, lr_warmup=0, scenes=32, context=(1, 3), size=(16,),
              encoder_widths=(8, 8, 8, 16), width=8, canvas_width=4, val_samples=5, log_every=1)
TINY_JUMP = replace(TINY, arch="jump", targets=None, stride=16, pixel_noise=(0.2,))
PAPER = Config(steps=2_000_000, batch_size=36, lr=5e-4, lr_warmup=0, lr_hold=0, lr_floor=0.1,
               lr_decay_steps=1_600_000, adam_beta2=0.999, context=None, size=(64,), layers=12,
               position_scale=1, encoder="pool", encoder_strides=(2, 2, 2), shared_core=False,
               tile=False, stride=4, kernel=5, width=128, inference_width=128, canvas_width=128,
               viewpoint_width=None, tuned_init=False, pixel_noise=(2, 0.7), noise_steps=(200_000,),
               eval_every=1000, save_every=10_000)
PAPER_JUMP = replace(PAPER, arch="jump", steps=None, epochs=40, targets=None, viewpoint="raw",
                     encoder_widths=(8, 16, 32, 32), encoder_strides=(2, 2), encoder_kernel=3,
                     layers=6, stride=8, read_width=128, pixel_noise=(2, 0.2, 0.4, 0.9),
                     noise_steps=(100_000, 150_000, 200_000), noise_ramps=False)
PRESETS = {
    "tiny": TINY, "tiny/jump": TINY_JUMP, "tiny/narratives": replace(TINY_JUMP, arch="narratives"),
    "small": SMALL, "small/jump": SMALL_JUMP,
    "small/narratives": replace(SMALL_JUMP, arch="narratives", steps=6000),
    "paper": PAPER, "paper/jump": PAPER_JUMP,
    "paper/narratives": replace(PAPER_JUMP, arch="narratives", layers=4, width=64, read_width=64,
                                inference_width=64, pixel_noise=(2, 0.5), noise_steps=(100_000,),
                                noise_ramps=True),
}
# fmt: on
BEST = Best("val/mse", also_shown=("val/mse_wrong_*", "val/kl", "val/nats_per_dim"))


def pixel_noise(step: Step, cfg: Config) -> float:
    """GQN's σ or JUMP's s. Starting high, it has the model learn the outline before the detail."""
    done, values = step.number - 1, cfg.pixel_noise
    at = [0, *(cfg.noise_steps or np.linspace(0, step.total, len(values))[1:])][: len(values)]
    if cfg.noise_ramps:
        return float(np.interp(done, at, values))
    return values[np.searchsorted(at, done, side="right") - 1]


def train_step(
    accelerator: Accelerator, model: nn.Module, optimizer: Optimizer, step: Step, cfg: Config
) -> Figures:
    """One update on the step's batch. Returns what is logged."""
    lr, noise = learning_rate(step, cfg.lr, cfg), pixel_noise(step, cfg)
    for group in optimizer.param_groups:
        group["lr"] = lr

    figures: list[dict[str, Tensor]] = []
    for batch in step.micro_batches:
        with accelerator.accumulate(model):
            context, targets = batch.data["context"], batch.data["targets"]
            out = model(context, targets, batch.noise)
            kl, error = out.kl().mean(), out.squared_error(targets).mean()
            count, dimensions = targets.images.shape[1], targets.images[0].numel()
            if cfg.arch == "gqn":
                loss = (cfg.beta * kl + gaussian_nll(error, dimensions, noise)) / count
            else:
                loss = cfg.beta * kl + error / noise
            accelerator.backward(guarded(loss))
            optimizer.step()
            optimizer.zero_grad()
        figures.append({"loss": loss, "kl": kl, "sse": error / count, "mse": error / dimensions})
    return {**mean_of(figures), "lr": lr, "pixel_noise": noise}


def build(cfg: Config) -> tuple[Config, SceneData, GQN | JUMP]:
    """Open the data, settle the options that depend on it or on --init-from, and make the model."""
    start, stored = None, {}
    if path := starting_model(cfg):
        named = {name: vars(cfg)[name] for name in cfg.given & {"encoder", "layers"}}
        start = load_view_model(path, **named)
        stored = start.options()
        cfg = for_arch(cfg, PRESETS, stored["arch"])
    cfg = replace(cfg, size=height_and_width(cfg.size, "size"))
    if start:
        cfg = adopt(cfg, stored, may_differ=["frames", "frame_stride"])
    check_noise(cfg)

    clip, as_video = (cfg.frames, cfg.frame_stride), cfg.arch == "narratives"
    data = SceneData(
        baseline_data(cfg), cfg.val_data, pick(Reading, cfg, posed=True), cfg, clip, as_video
    )
    entries = start.config.camera_entries if start else data.survey.cameras.shape[1]
    cfg = replace(
        cfg,
        channels=data.channels,
        context_channels=data.context_channels,
        position_scale=data.survey.scale if cfg.position_scale is None else cfg.position_scale,
        viewpoint=cfg.viewpoint if entries >= POSE else "raw",
    )
    settled = {"camera_entries": entries, "context_views": cfg.val_context, "clip": data.clip}
    model: GQN | JUMP
    if cfg.arch == "gqn":
        model = GQN(pick(GQNConfig, cfg, **settled))
    else:
        model = JUMP(pick(JUMPConfig, cfg, **settled))
    if start:
        model.load_state_dict(start.state_dict())
    elif cfg.tuned_init:
        grey, context_grey = (float(image.mean()) for image in data.mean_images)
        tune_weights(model, grey, context_grey, torch.from_numpy(data.survey.cameras))
    log.info(f"{type(model).__name__} with {model.parameter_count:,} parameters")
    return cfg, data, model


def check_noise(cfg: Config) -> None:
    """Refuse a schedule of the pixel noise that cannot be followed."""
    if not (cfg.pixel_noise and min(*cfg.pixel_noise, cfg.val_sigma) > 0):
        raise UserError("--pixel-noise and --val-sigma must be above 0.")
    if len(cfg.pixel_noise) > 1 and len(cfg.noise_steps) not in (0, len(cfg.pixel_noise) - 1):
        raise UserError("--noise-steps takes a step for each value of --pixel-noise but the first.")
    if sorted(set(cfg.noise_steps)) != list(cfg.noise_steps):
        raise UserError("--noise-steps must rise.")


def main(cfg: Config) -> None:
    """Train, or with --eval-only, score."""
    accelerator = Accelerator(
        cpu=not torch.accelerator.is_available(),  # without it, CPU processes never connect
        gradient_accumulation_steps=cfg.grad_accum,
    )
    set_up(accelerator, cfg)
    cfg, data, bare = build(cfg)
    form = ViewFormat.of(bare.config)
    val = held_out_views(data, form, cfg.val_context, data.others)
    at_once = 1 if cfg.arch == "gqn" else min(cfg.targets or val.targets, val.targets)
    scorer = ViewScorer(bare, data.mean_images[0], cfg.val_sigma, at_once)
    if cfg.eval_only:
        score_stored_model(accelerator, cfg, scorer, val, BEST)
        return

    context = cfg.context or context_range(data.survey.views, cfg.arch)
    train = training_views(data, form, context, cfg.targets)
    optimizer = fused_adam(bare.parameters(), betas=(0.9, cfg.adam_beta2))
    checkpoint_activations(bare, cfg.activation_checkpointing)
    model, optimizer = accelerator.prepare(bare, optimizer)

    with Run(accelerator, cfg, bare, train, val, BEST) as run:  # resumes, if it can
        for step in run.steps():
            run.record(train_step(accelerator, model, optimizer, step, cfg))
            if run.due(cfg.eval_every):
                run.report(evaluate(accelerator, cfg, scorer, val))
        if run.finished and accelerator.is_main_process:
            example = val.write_example(run.folder / "samples")
            print_next_command(run.folder, [example], "orbit.gif")


if __name__ == "__main__":
    with exit_on_user_error():
        main(parse(PRESETS))
