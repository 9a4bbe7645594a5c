"""Novel views of a scene from a few posed images, with GQN or JUMP. See docs/views.md.

accelerate launch train_views.py                                # GQN on built-in rooms
accelerate launch train_views.py --arch jump --data my_scenes/  # or a file, or hf:NAME
"""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer

from data.scenes import POSE_ENTRIES, BuiltInOptions, ReadConfig, SceneData, ViewpointEncoding
from data.scenes import ViewFormat, context_range, held_out_views, training_views
from evaluation.views import LPIPS, VGG16, ViewScorer
from models.views import GQN, JUMP, Encoder, GQNConfig, JUMPConfig, gaussian_nll, init_view_weights
from models.views import checkpoint_activations, load_view_model, use_channels_last
from training import MayChangeOnResume, MemoryOptions, NonNegativeFloat, NonNegativeInt, PositiveInt
from training import Options, ScheduleOptions, adopt_options, for_arch, parse, pick_options, set_up
from training import Metrics, Run, Step, fused_adam, mean_metrics, scheduled_lr, skip_if_nonfinite
from training import Best, baseline_data, evaluate, evaluate_saved_model, print_next_command, log
from training import UserError, exit_on_user_error, height_and_width, init_from_path, Muon, set_lr


@dataclass
class ViewOptions:
    """Which views of a scene make up a training sample."""

    context: tuple[PositiveInt, ...] | None = (3,)
    """Number of context views: one number, or a range that is sampled at each step.
    None uses the original's range."""
    targets: PositiveInt | None = 1
    """Number of target views to predict.
    None takes one view more than the largest --context, and predicts all that are not context."""
    size: tuple[PositiveInt, ...] = (32,)
    """Image size: one side, or height and width. Images are centre-cropped and resized to it."""
    channels: PositiveInt | None = None
    """Number of channels in a target image. By default it is that of the data."""
    context_channels: PositiveInt | None = None
    """Number of channels in a context image. By default it is that of the data."""
    frames: PositiveInt = 6
    """Number of frames in a clip, if the data is video."""
    frame_stride: PositiveInt = 1
    """Use every n-th frame, if the data is video."""


@dataclass
class ModelOptions:
    """The architecture. Each --arch has its own presets, and --init-from sets these options."""

    arch: Literal["gqn", "jump", "narratives"] = "gqn"
    """The model. narratives is JUMP on video, with time as the viewpoint."""
    viewpoint: ViewpointEncoding = "cos-sin"
    """How a camera is encoded for the network. Cameras that are not poses are always raw."""
    position_scale: NonNegativeFloat | None = None
    """Factor applied to camera positions.
    None means one over the cameras' typical distance from the origin."""
    encoder: Encoder = "pyramid"
    """GQN's representation network. tower and pool use only the last of --encoder-widths."""
    encoder_widths: tuple[PositiveInt, ...] = (32, 64, 128, 256)
    """Number of channels in each layer of the encoder."""
    encoder_strides: tuple[PositiveInt, ...] = (4, 2, 2)
    """Strides of the first layers in JUMP's encoder, or in GQN's pyramid encoder.
    In the pyramid, the next layer spans the whole feature map."""
    encoder_kernel: PositiveInt = 1
    """Kernel size of the unstrided layers in JUMP's encoder."""
    film: bool = field(default=False, kw_only=True)
    """The viewpoint also scales the features of a pyramid encoder (FiLM). The originals' do not."""
    layers: PositiveInt = 3
    """Number of steps of the recurrent, DRAW-like latent model."""
    shared_core: bool = True
    """Share one inference core and one generator core among all of GQN's --layers."""
    tile: bool = True
    """Tile GQN's scene representation over the latent grid. The original learns an upsampling."""
    stride: PositiveInt = 8
    """Downsampling factor from the image to the ConvLSTM grid."""
    kernel: PositiveInt = 1
    """Kernel size of the ConvLSTMs and of the prior and posterior heads."""
    width: PositiveInt = 96
    """Number of hidden channels in the generator's ConvLSTM."""
    inference_width: PositiveInt = 8
    """Number of hidden channels in GQN's inference ConvLSTM, or in JUMP's prior and posterior."""
    canvas_width: PositiveInt = 16
    """Number of channels in the canvas."""
    latent: PositiveInt = 3
    """Number of latent channels in each layer."""
    viewpoint_width: PositiveInt | None = 32
    """Number of channels in GQN's upsampled viewpoint. None keeps the viewpoint's own size."""
    scene_width: PositiveInt = 128
    """Number of channels in the scene features that JUMP's prior and posterior read."""
    read_width: PositiveInt = 64
    """Number of channels in the canvas features that JUMP's renderer reads back."""
    palette: NonNegativeInt = field(default=0, kw_only=True)
    """Number of colours that each cell of the output mixes by a softmax, for sharper edges.
    With 0 the output is linear, as in the originals."""
    tuned_init: bool = True
    """Use an initialisation that is tuned to learn quickly, instead of PyTorch's default."""


@dataclass
class LossOptions:
    """The negative ELBO. GQN: KL + Gaussian NLL, for each query. JUMP: KL + SSE / s."""

    pixel_noise: tuple[NonNegativeFloat, ...] = (2.0, 0.3)
    """The values through which the pixel noise is annealed.
    For GQN it is the likelihood's σ, and for JUMP the s by which the squared error is divided."""
    noise_steps: tuple[PositiveInt, ...] = ()
    """The steps at which --pixel-noise reaches its second and later values.
    By default they are spread evenly over the run."""
    noise_ramps: bool = True
    """Interpolate --pixel-noise linearly between its values, instead of jumping."""
    beta: NonNegativeFloat = 1.0
    """Weight of the KL term."""
    muon_scale: NonNegativeFloat = field(default=0.0, kw_only=True)
    """Train the hidden layers with Muon, at this multiple of --lr. 0 leaves them to Adam."""


@dataclass
class MetricOptions(MayChangeOnResume):
    """A validation scene's first views are the context, and its last view is the query."""

    val_context: PositiveInt = 3
    """Number of context views during evaluation."""
    val_sigma: NonNegativeFloat = 0.7
    """Standard deviation of the pixel noise in the validation ELBO."""
    lpips: bool = field(default=False, kw_only=True)
    """Also report LPIPS, a perceptual distance. It is slow on a CPU, and downloads VGG-16."""
    lpips_weights: str = field(default=VGG16, kw_only=True)
    """VGG-16 for --lpips: its name on the Hugging Face Hub, or a folder."""


@dataclass
class Config(
    Options,
    BuiltInOptions,
    ViewOptions,
    ModelOptions,
    LossOptions,
    ScheduleOptions,
    MetricOptions,
    MemoryOptions,
):
    """Train GQN or JUMP to render a scene from a camera that it was not shown."""

    task = "views"
    presets_version = 2


# fmt: off
SMALL = Config(steps=3500, batch_size=48, lr=6e-3, muon_scale=6, lr_warmup=50, lr_hold=0.1,
               targets=2, width=64, film=True, palette=4, val_samples=512, eval_batch_size=64,
               log_every=250, eval_every=1750, save_every=1000)
MEDIUM = replace(SMALL, steps=12_000, scenes=40_000, width=96, lr_floor=0.02, eval_every=4000)
SMALL_JUMP = replace(SMALL, arch="jump", steps=2000, batch_size=64, lr=2e-3, muon_scale=10,
                     targets=3, stride=32, encoder_widths=(32, 64, 128, 64), layers=2, width=192,
                     inference_width=64, latent=32, canvas_width=24, pixel_noise=(0.05,),
                     lr_hold=0.2, eval_every=1000)
MEDIUM_JUMP = replace(SMALL_JUMP, steps=6500, scenes=40_000, lr_floor=0.02, eval_every=3250,
                      encoder_widths=(32, 64, 128, 256, 128), encoder_strides=(4, 2, 2, 2))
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
    "small/narratives": replace(SMALL_JUMP, arch="narratives", steps=1500),
    "medium": MEDIUM, "medium/jump": MEDIUM_JUMP,
    "medium/narratives": replace(MEDIUM_JUMP, arch="narratives"),
    "paper": PAPER, "paper/jump": PAPER_JUMP,
    "paper/narratives": replace(PAPER_JUMP, arch="narratives", layers=4, width=64, read_width=64,
                                inference_width=64, pixel_noise=(2, 0.5), noise_steps=(100_000,),
                                noise_ramps=True),
}
# fmt: on
MUON_DECAY = 0.02  # the decoupled weight decay of the layers that Muon trains
BEST = Best("val/mse", also_shown=("val/mse_wrong_*", "val/kl", "val/nats_per_dim"))


def pixel_noise(step: Step, cfg: Config) -> float:
    """GQN's σ or JUMP's s. Annealing it from a high value teaches outlines before details."""
    done, values = step.number - 1, cfg.pixel_noise
    knots = [0, *(cfg.noise_steps or np.linspace(0, step.total, len(values))[1:])][: len(values)]
    if cfg.noise_ramps:
        return float(np.interp(done, knots, values))
    return values[np.searchsorted(knots, done, side="right") - 1]


def train_step(
    accelerator: Accelerator, model: nn.Module, optimizer: Optimizer, step: Step, cfg: Config
) -> Metrics:
    """One optimiser step on the step's batch. Returns the metrics to log."""
    lr, noise = scheduled_lr(step, cfg.lr, cfg), pixel_noise(step, cfg)
    set_lr(optimizer, lr, cfg.muon_scale)

    metrics: list[dict[str, Tensor]] = []
    for batch in step.micro_batches:
        with accelerator.accumulate(model):
            context, targets = batch.data["context"], batch.data["targets"]
            out = model(context, targets, batch.noise)  # images are (B, views, C, H, W)
            kl, error = out.kl().mean(), out.squared_error(targets).mean()
            queries, dimensions = targets.images.shape[1], targets.images[0].numel()
            if cfg.arch == "gqn":  # the negative ELBO of one query
                loss = (cfg.beta * kl + gaussian_nll(error, dimensions, noise)) / queries
            else:  # JUMP has one latent for all of a scene's targets
                loss = cfg.beta * kl + error / noise
            accelerator.backward(skip_if_nonfinite(loss))
            optimizer.step()  # a no-op until the last micro-batch
            optimizer.zero_grad()
        metrics.append({"loss": loss, "kl": kl, "sse": error / queries, "mse": error / dimensions})
    return {**mean_metrics(metrics), "lr": lr, "pixel_noise": noise}


def build(cfg: Config) -> tuple[Config, SceneData, GQN | JUMP]:
    """Open the data, resolve the options that depend on it or on --init-from, and build a model."""
    initial, stored = None, {}
    path = init_from_path(cfg)
    if path:
        # An original's checkpoint does not always say which encoder it has, or how many layers.
        named = {name: vars(cfg)[name] for name in cfg.given & {"encoder", "layers"}}
        initial = load_view_model(path, **named)
        stored = initial.options()
        cfg = for_arch(cfg, PRESETS, stored["arch"])
    cfg = replace(cfg, size=height_and_width(cfg.size, "size"))
    if initial:
        cfg = adopt_options(cfg, stored, may_differ=["frames", "frame_stride"])
    check_noise(cfg)

    clip, as_video = (cfg.frames, cfg.frame_stride), cfg.arch == "narratives"
    data = SceneData(
        baseline_data(cfg),
        cfg.val_data,
        pick_options(ReadConfig, cfg, posed=True),
        cfg,
        clip,
        as_video,
    )
    entries = initial.config.camera_entries if initial else data.survey.cameras.shape[1]
    cfg = replace(
        cfg,
        channels=data.channels,
        context_channels=data.context_channels,
        position_scale=data.survey.scale if cfg.position_scale is None else cfg.position_scale,
        viewpoint=cfg.viewpoint if entries >= POSE_ENTRIES else "raw",
    )
    derived = {"camera_entries": entries, "context_views": cfg.val_context, "clip": data.clip}
    model: GQN | JUMP
    if cfg.arch == "gqn":
        model = GQN(pick_options(GQNConfig, cfg, **derived))
    else:
        model = JUMP(pick_options(JUMPConfig, cfg, **derived))
    if cfg.lpips and (cfg.channels not in (1, 3) or min(cfg.size) < 16):
        raise UserError("--lpips needs grey or RGB images of at least 16 pixels a side.")
    if initial:
        model.load_state_dict(initial.state_dict())
    elif cfg.tuned_init:
        grey, context_grey = (float(image.mean()) for image in data.mean_images)
        init_view_weights(model, grey, context_grey, torch.from_numpy(data.survey.cameras))
    log.info(f"{type(model).__name__} with {model.parameter_count:,} parameters")
    return cfg, data, model


def check_noise(cfg: Config) -> None:
    """Refuse an invalid schedule of the pixel noise."""
    if not (cfg.pixel_noise and min(*cfg.pixel_noise, cfg.val_sigma) > 0):
        raise UserError("--pixel-noise and --val-sigma must be above 0.")
    if len(cfg.pixel_noise) > 1 and len(cfg.noise_steps) not in (0, len(cfg.pixel_noise) - 1):
        raise UserError("--noise-steps takes a step for each value of --pixel-noise but the first.")
    if sorted(set(cfg.noise_steps)) != list(cfg.noise_steps):
        raise UserError("--noise-steps must rise.")


def main(cfg: Config) -> None:
    """Train the model or, with --eval-only, evaluate it."""
    accelerator = Accelerator(
        cpu=not torch.accelerator.is_available(),  # without it, CPU processes never connect
        gradient_accumulation_steps=cfg.grad_accum,
    )
    set_up(accelerator, cfg)
    cfg, data, network = build(cfg)
    view_format = ViewFormat.of(network.config)
    val = held_out_views(data, view_format, cfg.val_context, data.others)
    targets_at_once = 1 if cfg.arch == "gqn" else min(cfg.targets or val.targets, val.targets)
    scorer = ViewScorer(network, data.mean_images[0], cfg.val_sigma, targets_at_once)
    scorer.lpips = LPIPS(cfg.lpips_weights) if cfg.lpips else None
    if cfg.eval_only:
        evaluate_saved_model(accelerator, cfg, scorer, val, BEST)
        return

    context = cfg.context or context_range(data.survey.views, cfg.arch)
    train = training_views(data, view_format, context, cfg.targets)
    if cfg.preset == "paper":  # faster for a large model, but `parameters_to_vector` refuses it
        use_channels_last(network)
    optimizer: Optimizer
    if cfg.muon_scale:
        optimizer = Muon.for_hidden_layers(network, MUON_DECAY, cfg.adam_beta2)
    else:
        optimizer = fused_adam(network.parameters(), betas=(0.9, cfg.adam_beta2))
    checkpoint_activations(network, cfg.activation_checkpointing)
    model, optimizer = accelerator.prepare(network, optimizer)

    with Run(accelerator, cfg, network, train, val, BEST) as run:  # resumes, if it can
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
