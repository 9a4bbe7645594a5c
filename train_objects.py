"""Scenes as objects, learned without labels by MulMON or IODINE. See docs/objects.md.

accelerate launch train_objects.py                                  # MulMON on built-in blocks
accelerate launch train_objects.py --arch iodine --data my_images/  # or scenes, or hf:NAME
"""

from dataclasses import asdict, dataclass, field, replace
from typing import Literal

import torch
from accelerate import Accelerator, GradScalerKwargs
from torch import Tensor, nn
from torch.optim import Optimizer

from data.scenes import POSE_ENTRIES, BuiltInOptions, ReadConfig, SceneData, ViewpointEncoding
from data.scenes import ViewFormat, held_out_objects, training_images, training_views
from evaluation.objects import ObjectScorer, Regressor
from models.objects import IODINE, IODINEConfig, MulMON, MulMONConfig, MulMONOutput, Refinement
from models.objects import Sigma, checkpoint_activations, init_slot_weights, load_slot_model
from training import MemoryOptions, NonNegativeFloat, NonNegativeInt, Options, PositiveInt, parse
from training import MayChangeOnResume, ScheduleOptions, adopt_options, for_arch, pick_options
from training import Metrics, Run, Step, fused_adam, mean_metrics, scheduled_lr, skip_if_nonfinite
from training import Best, baseline_data, evaluate, evaluate_saved_model, print_next_command
from training import Muon, exit_on_user_error, height_and_width, init_from_path, log, set_lr, set_up


@dataclass
class ViewOptions:
    """Which views of a scene make up a training sample. IODINE takes a single image."""

    size: tuple[PositiveInt, ...] = (24,)
    """Image size: one side, or height and width. Images are centre-cropped and resized to it."""
    context: tuple[PositiveInt, ...] = (1, 2)
    """Number of views that MulMON observes: one number, or a range that is sampled at each step."""
    targets: PositiveInt | None = 1
    """Number of other views that MulMON predicts. None means all of them."""
    jitter: NonNegativeFloat = 0.015
    """Standard deviation of the noise that is added to MulMON's viewpoints in training."""
    widen: tuple[NonNegativeInt, PositiveInt] | None = None
    """Camera curriculum, as two step numbers.
    Train on a quarter circle of cameras until the first, and widen to all cameras by the second."""


@dataclass
class ModelOptions:
    """The architecture. Each --arch has its own presets, and --init-from sets the layer sizes."""

    arch: Literal["mulmon", "iodine"] = "mulmon"
    """The model.
    MulMON observes posed views and predicts others, and IODINE decomposes a single image."""
    slots: PositiveInt = 4
    """Number of slots: one more than the most objects in a scene.
    A trained model accepts any number."""
    iterations: PositiveInt = 4
    """Number of iterations of inference on each view. A trained model accepts any number."""
    latent: PositiveInt = 8
    """Latent dimension of a slot."""
    decoder_width: PositiveInt = 24
    """Number of channels in the spatial broadcast decoder."""
    decoder_layers: PositiveInt = 3
    """Number of hidden layers in the decoder."""
    kernel: PositiveInt = 1
    """Kernel size of the decoder's hidden layers."""
    refiner_widths: tuple[PositiveInt, ...] = (8, 16, 16)
    """Number of channels in each of the refinement network's stride-2 convolutions."""
    refiner_padding: bool = True
    """Pad the convolutions of MulMON's refinement network.
    The original does not, and so misses the last row and column."""
    lstm_width: PositiveInt = 32
    """Hidden size of the refinement network's LSTM."""
    viewpoint: ViewpointEncoding = "azimuth"
    """How a camera is encoded for MulMON.
    azimuth suits a ring of cameras, and cos-sin suits any."""
    position_scale: NonNegativeFloat | None = None
    """Factor applied to camera positions.
    None means one over the cameras' typical distance from the origin."""
    view_width: PositiveInt = 32
    """Hidden size of MulMON's viewpoint encoder."""
    projector_width: PositiveInt = 64
    """Hidden size of MulMON's projector, which conditions a slot on a viewpoint."""
    tuned_init: bool = True
    """Use an initialisation that is tuned to learn quickly, instead of PyTorch's default."""


@dataclass
class LossOptions:
    """The negative ELBO of each iteration, later ones weighing more, plus the target views' NLL."""

    sigma: NonNegativeFloat = 0.25
    """Standard deviation of the Gaussian pixel likelihood."""
    background_sigma: NonNegativeFloat | None = None
    """A smaller standard deviation for the first slot, which makes it a one-colour background.
    It is phased in during the third quarter of the run."""
    joint_channels: bool = field(default=False, kw_only=True)
    """One slot explains all three channels of a pixel. The originals mix each channel apart."""
    sigma_start: NonNegativeFloat = 0.0
    """Anneal σ linearly from this value towards 0, until it reaches --sigma.
    A value below --sigma has no effect."""
    sigma_steps: PositiveInt = 20_000
    """The step at which the annealing from --sigma-start would reach 0."""
    nll_weight: NonNegativeFloat = 1.0
    """Weight of the observed views' negative log-likelihood."""
    beta: NonNegativeFloat = 0.5
    """Weight of the KL term."""
    target_weight: NonNegativeFloat = 1.0
    """Weight of the target views' negative log-likelihood."""
    optimizer: Literal["adam", "rmsprop"] = "adam"
    """The optimiser. For the original's RMSprop with a constant learning rate, add --lr-floor 1."""
    clip: NonNegativeFloat = 5.0
    """Clip the gradient norm to this value, unless --clip-grad-norm is given. 0 turns it off."""
    muon_scale: NonNegativeFloat = field(default=0.0, kw_only=True)
    """Train the hidden layers with Muon, at this multiple of --lr. 0 leaves them to Adam."""


@dataclass
class MetricOptions(MayChangeOnResume):
    """MulMON observes some views of a validation scene, and is evaluated on the others."""

    val_context: PositiveInt = 2
    """Number of views that MulMON observes during evaluation."""
    restarts: PositiveInt = field(default=1, kw_only=True)
    """Number of times that IODINE infers an image's slots in evaluation and prediction.
    It keeps the result with the lowest loss."""
    dci_regressor: Regressor = "forest"
    """The regressor that predicts object factors from latents, for DCI disentanglement."""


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
    """Train MulMON or IODINE to decompose a scene into one slot for each object."""

    task = "objects"
    presets_version = 2


# fmt: off
PLAIN = Config(generated="blocks", scenes=2000, steps=2500, batch_size=8, lr=3e-3, lr_warmup=100,
               lr_hold=0.7, lr_floor=0.02, val_samples=256, eval_batch_size=16, log_every=250,
               eval_every=1250, save_every=500)
SMALL = replace(PLAIN, steps=2000, slots=5, background_sigma=0.2, muon_scale=3.3, eval_every=1000)
MEDIUM = replace(SMALL, steps=4000, scenes=10_000, slots=4, iterations=5, lr_hold=0.6)
# At σ = 0.4 the Gaussian's constant is 0, so the loss stays away from 0, as relative tests need.
TINY = replace(PLAIN, scenes=24, steps=8, lr_warmup=0, size=(12,), iterations=3, decoder_width=8,
               refiner_widths=(8, 8), sigma=0.4, val_samples=5, log_every=1)
PAPER = Config(generated="clevr", scenes=1500, steps=800_000, batch_size=8, lr=2e-4, lr_warmup=0,
               lr_hold=0, lr_floor=0.1, lr_decay_steps=1_000_000, adam_beta2=0.999, size=(64,),
               context=(1, 6), targets=None, slots=7, iterations=5, latent=16, decoder_width=32,
               decoder_layers=4, kernel=3, refiner_widths=(32, 32, 64, 64), refiner_padding=False,
               lstm_width=128, position_scale=1, view_width=128, projector_width=512, sigma=0.1,
               tuned_init=False, beta=1, val_context=5, val_samples=200, eval_every=2000,
               save_every=2000)
PRESETS = {
    "tiny": TINY, "tiny/iodine": replace(TINY, arch="iodine"),
    "small": SMALL, "small/iodine": replace(PLAIN, arch="iodine", iterations=5),
    "medium": MEDIUM,
    "medium/iodine": replace(MEDIUM, arch="iodine", generated="tetrominoes", scenes=30_000,
                             size=(35,), steps=3500, slots=3, iterations=8, joint_channels=True,
                             sigma=0.7, background_sigma=None, beta=0.1, lr_hold=0.4, restarts=8),
    "paper": PAPER,
    "paper/iodine": replace(PAPER, arch="iodine", batch_size=32, lr=3e-4, lr_floor=1, clip=0,
                            size=(128,), iterations=6, latent=64, decoder_width=64,
                            refiner_widths=(64, 64, 64, 64), lstm_width=256),
}
# fmt: on
MUON_DECAY = 0.02  # the decoupled weight decay of the layers that Muon trains
BEST = Best("val/rmse")
# No weight's shape depends on these options, so they may differ from those of --init-from.
SHAPE_INDEPENDENT = ("slots", "iterations", "restarts", "sigma", "nll_weight", "beta")


def pixel_sigma(step: Step, cfg: Config) -> Sigma:
    """σ of the likelihood. The background slot's shrinks late, or it would take every pixel."""
    sigma = max(cfg.sigma_start * (1 - (step.number - 1) / cfg.sigma_steps), cfg.sigma)
    if cfg.background_sigma is None:
        return Sigma(sigma)
    narrowed = min(1.0, max(0.0, 4 * step.number / step.total - 2))
    return Sigma(sigma, sigma + narrowed * (cfg.background_sigma - sigma))


def linearly_weighted_mean(losses: Tensor) -> Tensor:
    """The mean over the last axis, with weights in proportion to 1, 2, 3 and so on."""
    weights = torch.arange(1, losses.shape[-1] + 1, device=losses.device)
    return (losses * weights).sum(dim=-1) / weights.sum()


def mulmon_loss(out: MulMONOutput, cfg: Config) -> dict[str, Tensor]:
    """The negative ELBO, where later iterations and later views weigh more, and the query NLL."""
    by_view = linearly_weighted_mean(cfg.nll_weight * out.nll + cfg.beta * out.kl)  # (B, views)
    query_nll = cfg.target_weight * out.query_nll.mean()
    return {"neg_elbo": linearly_weighted_mean(by_view).mean(), "query_nll": query_nll}


def iodine_loss(out: Refinement, cfg: Config) -> dict[str, Tensor]:
    """The negative ELBO, with iteration weights that rise to 1 instead of summing to 1."""
    by_image = linearly_weighted_mean(cfg.nll_weight * out.nll + cfg.beta * out.kl)  # (B,)
    return {"neg_elbo": by_image.mean() * (out.nll.shape[1] + 1) / 2}


def train_step(
    accelerator: Accelerator, model: nn.Module, optimizer: Optimizer, step: Step, cfg: Config
) -> Metrics:
    """One optimiser step on the step's batch. Returns the metrics to log."""
    lr, sigma = scheduled_lr(step, cfg.lr, cfg), pixel_sigma(step, cfg)
    set_lr(optimizer, lr, cfg.muon_scale)

    metrics: list[dict[str, Tensor]] = []
    for batch in step.micro_batches:
        with accelerator.accumulate(model):
            targets = batch.data["targets"]  # images are (B, views, 3, H, W)
            if cfg.arch == "mulmon":
                out = model(batch.data["context"], targets, batch.noise, sigma, cfg.jitter)
                terms = mulmon_loss(out, cfg)
            else:
                out = model(targets.pixels[:, 0], batch.noise, sigma)
                terms = iodine_loss(out, cfg)
            loss = torch.stack([*terms.values()]).sum()
            accelerator.backward(skip_if_nonfinite(loss))
            if accelerator.sync_gradients and cfg.clip and not cfg.clip_grad_norm:
                accelerator.clip_grad_norm_(model.parameters(), cfg.clip)
            optimizer.step()  # a no-op until the last micro-batch
            optimizer.zero_grad()
        metrics.append({"loss": loss, **terms, "kl": out.kl[..., -1].mean()})
    return {**mean_metrics(metrics), "lr": lr, "sigma": sigma.objects}


def build(cfg: Config) -> tuple[Config, SceneData, MulMON | IODINE]:
    """Open the data, resolve the options that depend on it or on --init-from, and build a model."""
    path = init_from_path(cfg)
    initial = load_slot_model(path) if path else None
    if initial:
        cfg = for_arch(cfg, PRESETS, type(initial).__name__.lower())
    cfg = replace(cfg, size=height_and_width(cfg.size, "size"))
    if initial:
        stored = {k: v for k, v in asdict(initial.config).items() if k in vars(cfg)}
        free = [*SHAPE_INDEPENDENT, "size"] if isinstance(initial, IODINE) else SHAPE_INDEPENDENT
        cfg = adopt_options(cfg, stored | {"arch": type(initial).__name__.lower()}, may_differ=free)
    elif cfg.background_sigma and "background_sigma" not in cfg.given:
        # A preset's background σ keeps its ratio to --sigma.
        ratio = cfg.sigma / SMALL.sigma if "sigma" in cfg.given else 1
        cfg = replace(cfg, background_sigma=ratio * cfg.background_sigma)

    reading = ReadConfig((cfg.size[0], cfg.size[1]), 3, 3, cfg.columns, posed=cfg.arch == "mulmon")
    data = SceneData(baseline_data(cfg), cfg.val_data, reading, cfg)
    model: MulMON | IODINE
    if cfg.arch == "iodine":
        model = IODINE(pick_options(IODINEConfig, cfg))
    else:
        entries = data.survey.cameras.shape[1]
        if isinstance(initial, MulMON):
            # An original's checkpoint does not record whether its viewpoints came encoded.
            encoded = path and path.is_file() and (entries, cfg.viewpoint) == (3, "azimuth")
            entries = entries if encoded else initial.config.camera_entries
        cfg = replace(
            cfg,
            position_scale=data.survey.scale if cfg.position_scale is None else cfg.position_scale,
            viewpoint=cfg.viewpoint if entries >= POSE_ENTRIES else "raw",
        )
        model = MulMON(
            pick_options(MulMONConfig, cfg, camera_entries=entries, context_views=cfg.val_context)
        )
    if initial:
        model.load_state_dict(initial.state_dict())
    elif cfg.tuned_init:
        init_slot_weights(model)
    log.info(f"{type(model).__name__} with {model.parameter_count:,} parameters")
    return cfg, data, model


def main(cfg: Config) -> None:
    """Train the model or, with --eval-only, evaluate it."""
    accelerator = Accelerator(
        cpu=not torch.accelerator.is_available(),  # without it, CPU processes never connect
        gradient_accumulation_steps=cfg.grad_accum,
        kwargs_handlers=[GradScalerKwargs(init_scale=1 / 64)],  # the first gradients overflow fp16
    )
    set_up(accelerator, cfg)
    cfg, data, network = build(cfg)
    view_format = ViewFormat.of(network.config)
    val = held_out_objects(data, view_format, cfg.val_context if cfg.arch == "mulmon" else 0)
    scorer = ObjectScorer(network, data.mean_images[0], cfg.dci_regressor)
    if cfg.eval_only:
        evaluate_saved_model(accelerator, cfg, scorer, val, BEST)
        return

    optimizer: Optimizer
    if cfg.muon_scale and cfg.optimizer == "adam":
        optimizer = Muon.for_hidden_layers(network, MUON_DECAY, cfg.adam_beta2)
    elif cfg.optimizer == "adam":
        optimizer = fused_adam(network.parameters(), betas=(0.9, cfg.adam_beta2))
    else:
        optimizer = torch.optim.RMSprop(network.parameters())
    checkpoint_activations(network, cfg.activation_checkpointing)
    model, optimizer = accelerator.prepare(network, optimizer)
    if cfg.arch == "mulmon":
        train = training_views(
            data, view_format, cfg.context, cfg.targets, data.survey.views, cfg.widen
        )
    else:
        train = training_images(data, view_format)

    with Run(accelerator, cfg, network, train, val, BEST) as run:  # resumes, if it can
        for step in run.steps():
            run.record(train_step(accelerator, model, optimizer, step, cfg))
            if run.due(cfg.eval_every):
                run.report(evaluate(accelerator, cfg, scorer, val))
        if run.finished and accelerator.is_main_process:
            print_next_command(run.folder, [val.write_example(run.folder / "samples")], "objects/")


if __name__ == "__main__":
    with exit_on_user_error():
        main(parse(PRESETS))
