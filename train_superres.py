"""4x video super-resolution with VSRNet. See docs/superres.md.

accelerate launch train_superres.py                    # built-in moving textures
accelerate launch train_superres.py --data my_videos/  # HR videos, which training downsamples
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from data.video import Window, WindowData, WindowSpec, write_frames
from evaluation.superres import SuperResScorer
from models.superres import SCALE, Downsampling, crop_border, downsample, luma, warp
from models.superres import Flow, Head, VSRNet, VSRNetConfig
from models.superres import check_flow_unit, dis_flow, import_flownet, load_vsrnet
from training import NonNegativeFloat, NonNegativeInt, Options, PositiveInt, height_and_width
from training import BlockShuffle, adopt_options, lanes_per_worker, load_init_from, parse, set_up
from training import Metrics, Noise, Run, Step, fused_adam, mean_metrics, skip_if_nonfinite
from training import Best, evaluate, evaluate_saved_model, example_sample, print_next_command
from training import UserError, atomic_write, exit_on_user_error, log, pick_options, to_float_images


@dataclass
class WindowOptions:
    """How windows of frames are cut from the videos. Validation windows are not augmented."""

    frames: PositiveInt = 3
    """Number of frames in a window, which must be odd. The centre frame is upscaled."""
    frame_stride: PositiveInt = 1
    """Distance in frames between consecutive frames of a window."""
    window_step: PositiveInt = 1
    """Distance in frames between the starts of consecutive windows."""
    resize: tuple[PositiveInt, ...] = ()
    """Resize the videos first, with antialiasing, to this height, or height and width."""
    crop: tuple[PositiveInt, ...] = (64,)
    """Crop size in HR pixels: one side, or height and width, in multiples of 4.
    Give no value to train on whole frames."""
    crop_at: Literal["random", "centre"] = "random"
    """Position of the crop in the frame."""
    flip: bool = True
    """Flip half of the windows horizontally."""
    reverse: bool = True
    """Reverse half of the windows in time."""
    shrink: Downsampling = "block"
    """How LR frames are downsampled from HR frames: 4x4 block means, or antialiased bicubic."""
    rounded: bool = False
    """Quantise the LR frames to 8 bits, as real ones are."""
    run_length: PositiveInt = 48
    """Windows are shuffled in blocks of this many consecutive ones, which decode without a seek.
    1 shuffles fully, and is much slower."""
    interleave: PositiveInt = 4
    """How many blocks of --run-length windows are read side by side, in multiples of --batch-size.
    Each keeps a video decoder open."""


@dataclass
class ModelOptions:
    """The architecture. With --init-from, these options come from that model."""

    widths: tuple[PositiveInt, PositiveInt] = (16, 16)
    """Number of feature channels for each frame, and after the frames are fused."""
    head: Head = "residual"
    """Output head.
    residual adds a correction to the bicubic upscaling, and sigmoid is the original's."""
    flow: str = "dis"
    """Optical flow for motion compensation:
    none, dis, self-supervised, or the path of a FlowNet2-SD checkpoint."""
    flow_width: PositiveInt = 8
    """Number of channels in the first layer of a self-supervised flow. FlowNet2-SD has 64."""
    flow_divisor: NonNegativeFloat | None = None
    """Divides a FlowNet2-SD checkpoint's output to give pixels.
    By default it is 20, which is checked on import."""


@dataclass
class OptimiserOptions:
    """MSE on the luma channel, and Adam with a triangular learning rate that peaks at --lr."""

    min_lr: NonNegativeFloat = 1e-4
    """Learning rate at the start and end of a cycle."""
    cycle_epochs: NonNegativeFloat | None = None
    """Length of a learning-rate cycle in epochs. By default one cycle spans the run."""
    weight_decay: NonNegativeFloat = 0.0
    """Adam's weight decay, an L2 penalty on every parameter except the flow's."""
    border: NonNegativeInt = 4
    """Number of HR pixels on each side of a crop that the loss ignores."""
    flow_lr: NonNegativeFloat = 1e-3
    """Peak learning rate of a self-supervised flow."""
    flow_steps: NonNegativeInt | None = None
    """Freeze a self-supervised flow after this many steps. By default it is trained throughout."""


@dataclass
class Config(Options, WindowOptions, ModelOptions, OptimiserOptions):
    """Train VSRNet to upscale video 4 times."""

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
    """A triangular cyclical learning rate, from `min_lr` up to `lr` and back (Smith, 2017)."""
    cycle = cfg.cycle_epochs * step.per_epoch if cfg.cycle_epochs else step.total
    phase = (step.number - 1) / cycle % 1
    low = min(cfg.min_lr, cfg.lr)
    return low + (cfg.lr - low) * (1 - abs(2 * phase - 1))


def flow_learning_rate(step: Step, cfg: Config) -> float:
    """Warm-up for 50 steps, linear decay over the second half of the flow's steps, and then 0."""
    total = step.total if cfg.flow_steps is None else cfg.flow_steps
    if cfg.flow != "self-supervised" or step.number > total:
        return 0.0
    return cfg.flow_lr * min(1.0, step.number / 50, 2 * (total - step.number + 1) / total)


def make_flow_pairs(sharp: Tensor, noise: Noise) -> Tensor:
    """Pairs of HR frames, (B, 2, 3, H, W), on which a self-supervised flow is trained.

    A fixed camera shows little motion, so in 3 of 4 pairs the second frame is the first, shifted.
    """
    middle, (height, width) = sharp.shape[1] // 2, sharp.shape[-2:]
    uniform = torch.special.ndtr(noise((len(sharp), 3, 1, 1)))  # from normal noise
    shift = (6 * uniform[:, :2] - 3).expand(-1, -1, height, width)  # up to 3 pixels
    second = torch.where(uniform[:, 2:] < 0.75, warp(sharp[:, middle], shift), sharp[:, middle + 1])
    return torch.stack([sharp[:, middle], second], dim=1)


class WindowWithFlow(NamedTuple):
    """HR frames, (T, 3, H, W), and the flow from the centre one to the others, (T-1, 2, H, W)."""

    frames: Tensor
    flow: Tensor


def add_flow(window: Window, shrink: Downsampling, rounded: bool) -> WindowWithFlow:
    """Downsample a window as `train_step` does, and compute OpenCV's flow on it."""
    low_res = downsample(to_float_images(window.frames[None]), shrink, rounded)
    return WindowWithFlow(window.frames, dis_flow(low_res)[0].contiguous())


def flow_in_loader(cfg: Config) -> Callable[[Window], WindowWithFlow] | None:
    """OpenCV's flow needs a CPU. Computed in the loader's workers, it keeps no GPU waiting."""
    return partial(add_flow, shrink=cfg.shrink, rounded=cfg.rounded) if cfg.flow == "dis" else None


def train_step(
    accelerator: Accelerator, model: nn.Module, optimizer: Optimizer, step: Step, cfg: Config
) -> Metrics:
    """One optimiser step on the step's batch. Returns the metrics to log."""
    lr, flow_lr = learning_rate(step, cfg), flow_learning_rate(step, cfg)
    for group, group_lr in zip(optimizer.param_groups, (lr, flow_lr), strict=True):
        group["lr"] = group_lr

    metrics: list[dict[str, Tensor]] = []
    for batch in step.micro_batches:
        with accelerator.accumulate(model):
            high_res = to_float_images(batch.data.frames)  # (B, T, 3, H, W), for the loss alone
            low_res = downsample(high_res, cfg.shrink, cfg.rounded)  # (B, T, 3, H/4, W/4)
            pairs = None
            if flow_lr:
                pairs = downsample(make_flow_pairs(high_res, batch.noise), cfg.shrink, cfg.rounded)
            given = {"flow": batch.data.flow} if isinstance(batch.data, WindowWithFlow) else {}
            out = model(low_res, pairs, **given)
            target = luma(high_res[:, cfg.frames // 2])  # (B, 1, H, W)
            mse = F.mse_loss(crop_border(out.luma, cfg.border), crop_border(target, cfg.border))
            terms = {"mse": mse}
            if out.flow_loss is not None:  # it trains only the flow, which the MSE does not train
                terms["flow_loss"] = out.flow_loss
            loss = torch.stack(list(terms.values())).sum()
            accelerator.backward(skip_if_nonfinite(loss))
            optimizer.step()  # a no-op until the last micro-batch
            optimizer.zero_grad()
        metrics.append({"loss": loss, **terms})
    return {**mean_metrics(metrics), "lr": lr}


def build_model(cfg: Config) -> tuple[Config, VSRNet]:
    """Resolve the options that depend on --init-from and --flow, and build a VSRNet."""
    checkpoint = None if cfg.flow in get_args(Flow) else Path(cfg.flow).expanduser().absolute()
    if checkpoint:
        cfg = replace(cfg, flow="flownet", flow_width=64)
    initial = load_init_from(cfg, load_vsrnet)
    divisor_given = cfg.flow_divisor is not None
    if initial:
        cfg = adopt_options(
            cfg, asdict(initial.config), may_differ=["shrink", "rounded", "flow_divisor"]
        )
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

    model = VSRNet(pick_options(VSRNetConfig, cfg))
    if initial:
        model.load_state_dict(initial.state_dict())
    if checkpoint and not (initial and cfg.eval_only):
        model.flow = import_flownet(checkpoint, model.config.flow_divisor)
        check_flow_unit(model.flow, divisor_given)
    if cfg.flow == "self-supervised" and 0 in (cfg.flow_steps, cfg.flow_lr) and not initial:
        raise UserError("--flow-steps 0 or --flow-lr 0 would freeze an untrained flow.")
    log.info(f"VSRNet with {model.parameter_count:,} parameters, {cfg.head} head, flow: {cfg.flow}")
    return replace(cfg, flow=str(checkpoint or cfg.flow)), model


def build_optimizer(vsrnet: VSRNet, cfg: Config) -> Optimizer:
    """Adam, with the flow in a second group that has its own learning rate and no weight decay."""
    trained = {name: p for name, p in vsrnet.named_parameters() if p.requires_grad}
    flow = [trained.pop(name) for name in list(trained) if name.startswith("flow.")]
    optimizer = fused_adam(trained.values(), weight_decay=cfg.weight_decay)
    optimizer.add_param_group({"params": flow, "weight_decay": 0.0})
    return optimizer


def open_windows(cfg: Config, processes: int) -> WindowData:
    """Open the data, in an order that lets each loader process decode only its own blocks."""
    crop = height_and_width(cfg.crop, "crop") if cfg.crop else None
    if crop and any(side % SCALE or side < max(16, 2 * cfg.border + 1) for side in crop):
        raise UserError(f"--crop {crop} needs multiples of 4, from 16 and over twice --border.")
    if not crop and cfg.border > 16:
        raise UserError("a --border of over 16 pixels goes with a --crop.")
    if cfg.resize and not (cfg.data or cfg.val_data):
        raise UserError(
            "--resize goes with --data: the built-in frames are generated at the crop size."
        )
    if cfg.resize:
        height_and_width(cfg.resize, "resize")
    spec = WindowSpec(
        cfg.frames,
        cfg.frame_stride,
        cfg.window_step,
        cfg.resize,
        crop,
        cfg.crop_at,
        cfg.flip,
        cfg.reverse,
    )
    order = BlockShuffle(cfg.run_length, lanes=cfg.interleave * cfg.batch_size)
    decoders = lanes_per_worker(order, cfg, processes) + 1
    return WindowData(cfg.data, cfg.val_data, spec, order, decoders, cfg.columns)


def suggest_prediction(run: Run, data: WindowData, cfg: Config) -> None:
    """Write a few LR validation frames to the run folder, and print how to upscale them."""
    folder = run.folder / "samples" / "small"
    if not folder.exists():
        window = example_sample(data.val)
        with atomic_write(folder) as staged:
            write_frames(staged, downsample(to_float_images(window.frames), cfg.shrink))
    print_next_command(run.folder, [folder], "large.mp4")


def main(cfg: Config) -> None:
    """Train the model or, with --eval-only, evaluate it."""
    flow_freezes = cfg.flow_steps is not None or cfg.flow_lr == 0  # a frozen flow gets no gradients
    accelerator = Accelerator(
        cpu=not torch.accelerator.is_available(),  # without it, CPU processes never connect
        gradient_accumulation_steps=cfg.grad_accum,
        kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=flow_freezes)],
    )
    set_up(accelerator, cfg)
    cfg, vsrnet = build_model(cfg)
    data = open_windows(cfg, accelerator.num_processes)
    scorer = SuperResScorer(vsrnet)
    if cfg.eval_only:
        evaluate_saved_model(accelerator, cfg, scorer, data.val, BEST)
        return

    model, optimizer = accelerator.prepare(vsrnet, build_optimizer(vsrnet, cfg))
    transform = None if accelerator.device.type == "cpu" else flow_in_loader(cfg)

    with Run(accelerator, cfg, vsrnet, data.train, data.val, BEST, transform) as run:
        for step in run.steps():
            run.record(train_step(accelerator, model, optimizer, step, cfg))
            if run.due(cfg.eval_every):
                run.report(evaluate(accelerator, cfg, scorer, data.val))
        if run.finished and accelerator.is_main_process:
            suggest_prediction(run, data, cfg)


if __name__ == "__main__":
    with exit_on_user_error():
        main(parse(PRESETS))
