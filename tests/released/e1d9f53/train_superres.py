"""Video super-resolution, 4 times, with VSRNet. See docs/superres.md.

accelerate launch train_superres.py                    # built-in moving textures
accelerate launch train_superres.py --data my_videos/  # sharp videos: training shrinks them
"""

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal, get_args

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from common.batch import Runs
from common.errors import UserError, exit_on_user_error
from common.files import whole_or_absent
from common.flags import Amount, Count, Whole, height_and_width
from common.messages import log
from common.randomness import Noise, keyed_rng
from data.images import write_frames
from data.window_data import WindowData
from data.windows import Cut
from evaluation.superres import SharpnessScorer
from models.resampling import SCALE, Shrink, inside, luma, shrink, warp
from models.vsrnet import Flow, Head, VSRNet, VSRNetConfig
from models.vsrnet_import import check_flow_unit, import_flownet, load_vsrnet
from training.adam import fused_adam
from training.batches import Step
from training.best import Best
from training.command_line import parse
from training.eval_only import score_stored_model
from training.figures import Figures, mean_of
from training.guard import guarded
from training.options import Options, adopt, pick
from training.process import set_up
from training.run import Run
from training.run_folder import print_next_command, starting_model
from training.scoring import evaluate


@dataclass
class WindowOptions:
    """What a sample is. Held-out windows are never cropped or flipped."""

    frames: Count = 3
    """Frames in a window, an odd number. The centre one is enlarged."""
    frame_stride: Count = 1
    """From one frame of a window to the next."""
    window_step: Count = 1
    """From one window's start to the next."""
    resize: tuple[Count, ...] = ()
    """First resize the videos, with antialiasing: to a height, or a height and a width."""
    crop: tuple[Count, ...] = (64,)
    """Of the sharp frames: a side, or a height and a width, in multiples of 4. Empty for none."""
    crop_at: Literal["random", "centre"] = "random"
    """Where to crop."""
    flip: bool = True
    """Mirror half of the windows."""
    reverse: bool = True
    """Play half of the windows backwards."""
    shrink: Shrink = "block"
    """How small frames are made: means of 4x4 blocks, or antialiased bicubic."""
    rounded: bool = False
    """Round the small frames to 8 bits, as real ones are."""
    run_length: Count = 48
    """Windows that are decoded in a row before a seek. 1 shuffles fully, and is much slower."""
    interleave: Count = 4
    """Batches' worth of such runs that are read side by side. Each run holds a decoder open."""


@dataclass
class ModelOptions:
    """With --init-from, these are that model's."""

    widths: tuple[Count, Count] = (16, 16)
    """Channels for each frame, and after the frames are fused."""
    head: Head = "residual"
    """residual corrects the bicubic enlargement. sigmoid is the original's."""
    flow: str = "dis"
    """What aligns the frames: none, dis, self-supervised, or a FlowNet2-SD checkpoint's path."""
    flow_width: Count = 8
    """Channels of a self-supervised flow's first layer. FlowNet2-SD has 64."""
    flow_divisor: Amount | None = None
    """Turns a checkpoint's output into pixels. By default 20, which is checked on import."""


@dataclass
class UpdateOptions:
    """The mean squared error of the luma, and Adam at a triangular rate that peaks at --lr."""

    min_lr: Amount = 1e-4
    """Where the triangle starts and ends."""
    cycle_epochs: Amount | None = None
    """Length of a triangle. By default one spans the run."""
    weight_decay: Amount = 0.0
    """Added to the gradient, on every parameter but the flow's."""
    border: Whole = 4
    """Pixels on each side of a crop that the loss leaves out."""
    flow_lr: Amount = 1e-3
    """Peak rate of a self-supervised flow."""
    flow_steps: Whole | None = None
    """Steps after which a self-supervised flow is frozen. By default it learns throughout."""


@dataclass
class Config(Options, WindowOptions, ModelOptions, UpdateOptions):
    """Train VSRNet to enlarge video 4 times."""

    task = "superres"


# fmt: off
SMALL = Config(steps=2400, workers=1, batch_size=8, lr=3e-3, val_samples=24, log_every=200,
               eval_every=1200, save_every=400)
TINY = replace(SMALL, steps=8, workers=0, widths=(4, 4), crop=(32,), flow_width=2, val_samples=5,
               log_every=1)
PAPER = Config(steps=125_000, batch_size=16, lr=1e-3, crop=(512, 960), crop_at="centre", flip=False,
               reverse=False, widths=(64, 32), flow_width=64, cycle_epochs=4, weight_decay=4e-4,
               border=0)
# fmt: on
PRESETS = {"tiny": TINY, "small": SMALL, "paper": PAPER}
BEST = Best("val/psnr", higher_is_better=True)


def learning_rate(step: Step, cfg: Config) -> float:
    """Triangles from `min_lr` up to `lr` and back (Smith, 2017)."""
    cycle = cfg.cycle_epochs * step.per_epoch if cfg.cycle_epochs else step.total
    phase = (step.number - 1) / cycle % 1
    low = min(cfg.min_lr, cfg.lr)
    return low + (cfg.lr - low) * (1 - abs(2 * phase - 1))


def flow_rate(step: Step, cfg: Config) -> float:
    """Rises for 50 steps, falls over the second half of the flow's steps, and then stays 0."""
    total = step.total if cfg.flow_steps is None else cfg.flow_steps
    if cfg.flow != "self-supervised" or step.number > total:
        return 0.0
    return cfg.flow_lr * min(1.0, step.number / 50, 2 * (total - step.number + 1) / total)


def flow_lessons(sharp: Tensor, noise: Noise) -> Tensor:
    """Pairs of frames for the flow to learn from.

    A fixed camera shows little motion, so in 3 of 4 the second frame is the first one shifted.
    """
    middle, (height, width) = sharp.shape[1] // 2, sharp.shape[-2:]
    uniform = torch.special.ndtr(noise((len(sharp), 3, 1, 1)))
    shift = (6 * uniform[:, :2] - 3).expand(-1, -1, height, width)
    second = torch.where(uniform[:, 2:] < 0.75, warp(sharp[:, middle], shift), sharp[:, middle + 1])
    return torch.stack([sharp[:, middle], second], dim=1)


def train_step(
    accelerator: Accelerator, model: nn.Module, optimizer: Optimizer, step: Step, cfg: Config
) -> Figures:
    """One update on the step's batch. Returns what is logged."""
    lr, flow_lr = learning_rate(step, cfg), flow_rate(step, cfg)
    for group, rate in zip(optimizer.param_groups, (lr, flow_lr), strict=True):
        group["lr"] = rate

    figures: list[dict[str, Tensor]] = []
    for batch in step.micro_batches:
        with accelerator.accumulate(model):
            # The sharp frames reach the loss and nothing else.
            sharp, pairs = batch.data.frames / 255, None
            if flow_lr:
                pairs = shrink(flow_lessons(sharp, batch.noise), cfg.shrink, cfg.rounded)
            out = model(shrink(sharp, cfg.shrink, cfg.rounded), pairs)
            target = luma(sharp[:, cfg.frames // 2])
            terms = {"mse": F.mse_loss(inside(out.luma, cfg.border), inside(target, cfg.border))}
            if out.flow_loss is not None:  # it alone trains the flow, and it trains nothing else
                terms["flow_loss"] = out.flow_loss
            loss = torch.stack(list(terms.values())).sum()
            accelerator.backward(guarded(loss))
            optimizer.step()
            optimizer.zero_grad()
        figures.append({"loss": loss, **terms})
    return {**mean_of(figures), "lr": lr}


def build_model(cfg: Config) -> tuple[Config, VSRNet]:
    """Make the model, and settle the options that depend on --init-from and --flow."""
    checkpoint = None if cfg.flow in get_args(Flow) else Path(cfg.flow).expanduser().absolute()
    if checkpoint:
        cfg = replace(cfg, flow="flownet", flow_width=64)
    start = load_vsrnet(path) if (path := starting_model(cfg)) else None
    insist = cfg.flow_divisor is not None
    if start:
        cfg = adopt(cfg, asdict(start.config), may_differ=["shrink", "rounded", "flow_divisor"])
    elif cfg.flow == "flownet" and not (checkpoint and checkpoint.is_file()):
        raise UserError(
            f"--flow {checkpoint or cfg.flow}: expected none, dis, self-supervised, or the path "
            "of FlowNet2-SD_checkpoint.pth.tar."
        )
    if cfg.frames == 1:
        if "flow" in cfg.given and cfg.flow != "none":
            raise UserError("one frame has no neighbours to align: leave --flow out.")
        cfg = replace(cfg, flow="none")
    cfg = replace(cfg, flow_divisor=cfg.flow_divisor or 20.0)

    model = VSRNet(pick(VSRNetConfig, cfg))
    if start:
        model.load_state_dict(start.state_dict())
    if checkpoint and not (start and cfg.eval_only):
        model.flow = import_flownet(checkpoint, model.config.flow_divisor)
        check_flow_unit(model.flow, insist)
    if cfg.flow == "self-supervised" and 0 in (cfg.flow_steps, cfg.flow_lr) and not start:
        raise UserError("--flow-steps 0 or --flow-lr 0 would freeze an untrained flow.")
    log.info(f"VSRNet with {model.parameter_count:,} parameters, {cfg.head} head, flow: {cfg.flow}")
    return replace(cfg, flow=str(checkpoint or cfg.flow)), model


def build_optimizer(vsrnet: VSRNet, cfg: Config) -> Optimizer:
    """Adam, with the flow in a second group, which has a rate of its own and no decay."""
    trained = {name: p for name, p in vsrnet.named_parameters() if p.requires_grad}
    flow = [trained.pop(name) for name in list(trained) if name.startswith("flow.")]
    optimizer = fused_adam(trained.values(), weight_decay=cfg.weight_decay)
    optimizer.add_param_group({"params": flow, "weight_decay": 0.0})
    return optimizer


def open_windows(cfg: Config, processes: int) -> WindowData:
    """The data, ordered so that each loader process decodes only its own runs."""
    crop = height_and_width(cfg.crop, "crop") if cfg.crop else None
    if crop and any(side % SCALE or side < max(16, 2 * cfg.border + 1) for side in crop):
        raise UserError(f"--crop {crop} needs multiples of 4, from 16 and over twice --border.")
    if not crop and cfg.border > 16:
        raise UserError("a --border of over 16 pixels goes with a --crop.")
    if cfg.resize and not (cfg.data or cfg.val_data):
        raise UserError("--resize goes with --data: the built-in frames are made to measure.")
    if cfg.resize:
        height_and_width(cfg.resize, "resize")
    cut = Cut(
        cfg.frames,
        cfg.frame_stride,
        cfg.window_step,
        cfg.resize,
        crop,
        cfg.crop_at,
        cfg.flip,
        cfg.reverse,
    )
    runs = Runs(cfg.run_length, lanes=cfg.interleave * cfg.batch_size)
    sharing = processes * math.gcd(cfg.interleave, cfg.workers or 1)
    return WindowData(cfg.data, cfg.val_data, cut, runs, runs.lanes // sharing + 1, cfg.columns)


def suggest_prediction(run: Run, data: WindowData, cfg: Config) -> None:
    """Leave a few small held-out frames in the run folder, and print how to enlarge them."""
    small = run.folder / "samples" / "small"
    if not small.exists():
        sharp = data.val.sample(len(data.val) // 2, keyed_rng("example")).frames / 255
        with whole_or_absent(small) as staged:
            write_frames(staged, shrink(sharp, cfg.shrink))
    print_next_command(run.folder, [small], "large.mp4")


def main(cfg: Config) -> None:
    """Train, or with --eval-only, score."""
    freezes = cfg.flow_steps is not None or cfg.flow_lr == 0  # and then gets no gradients
    accelerator = Accelerator(
        cpu=not torch.accelerator.is_available(),  # without it, CPU processes never connect
        gradient_accumulation_steps=cfg.grad_accum,
        kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=freezes)],
    )
    set_up(accelerator, cfg)
    cfg, vsrnet = build_model(cfg)
    data = open_windows(cfg, accelerator.num_processes)
    scorer = SharpnessScorer(vsrnet)
    if cfg.eval_only:
        score_stored_model(accelerator, cfg, scorer, data.val, BEST)
        return

    model, optimizer = accelerator.prepare(vsrnet, build_optimizer(vsrnet, cfg))

    with Run(accelerator, cfg, vsrnet, data.train, data.val, BEST) as run:  # resumes, if it can
        for step in run.steps():
            run.record(train_step(accelerator, model, optimizer, step, cfg))
            if run.due(cfg.eval_every):
                run.report(evaluate(accelerator, cfg, scorer, data.val))
        if run.finished and accelerator.is_main_process:
            suggest_prediction(run, data, cfg)


if __name__ == "__main__":
    with exit_on_user_error():
        main(parse(PRESETS))
