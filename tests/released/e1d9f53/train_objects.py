"""Scenes as objects, learned without labels by MulMON or IODINE. See docs/objects.md.

accelerate launch train_objects.py                                    # MulMON on built-in blocks
accelerate launch train_objects.py --arch iodine --data my_pictures/  # or scenes, or hf:NAME
"""

from dataclasses import asdict, dataclass, replace
from typing import Literal

import torch
from accelerate import Accelerator, GradScalerKwargs
from torch import Tensor, nn
from torch.optim import Optimizer

from common.errors import exit_on_user_error
from common.flags import Amount, Count, Whole, height_and_width
from common.messages import log
from common.viewpoints import POSE, Encoding
from data.scene_data import BuiltInOptions, SceneData
from data.scene_objects import held_out_objects, training_images
from data.scene_views import ViewFormat, training_views
from data.scenes import Reading
from evaluation.disentanglement import Regressor
from evaluation.objects import ObjectScorer
from models.iodine import IODINE, IODINEConfig
from models.mulmon import MulMON, MulMONConfig, Terms
from models.objects_import import load_slot_model
from models.objects_init import tune_slot_weights
from models.recompute import checkpoint_activations
from models.slot_model import Refinement, Sigma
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
    """What a sample is. IODINE takes one picture."""

    size: tuple[Count, ...] = (24,)
    """A picture's side, or its height and width. Pictures are cropped to fit."""
    context: tuple[Count, ...] = (1, 2)
    """Views that MulMON observes: a number, or a range for each step to draw from."""
    targets: Count | None = 1
    """Other views that it predicts. None for all."""
    jitter: Amount = 0.015
    """Deviation of the noise on its viewpoints, in training."""
    widen: tuple[Whole, Count] | None = None
    """Train on a quarter circle of cameras until the first step, and on all from the second."""


@dataclass
class ModelOptions:
    """Each --arch has presets of its own. With --init-from, the layers are that model's."""

    arch: Literal["mulmon", "iodine"] = "mulmon"
    """MulMON observes posed views and predicts others; IODINE explains one picture."""
    slots: Count = 4
    """One more than a scene has objects. A trained model takes any number."""
    iterations: Count = 4
    """Decodes of a view, with an update between each two. A trained model takes any number."""
    latent: Count = 8
    """Dimensions of a slot."""
    decoder_width: Count = 24
    """Channels of the decoder."""
    decoder_layers: Count = 3
    """Its layers before the output."""
    kernel: Count = 1
    """Of those layers."""
    refiner_widths: tuple[Count, ...] = (8, 16, 16)
    """Channels of the refiner's convolutions, each of which halves the size."""
    refiner_padding: bool = True
    """MulMON's are padded. The original's are not, and miss the last row and column."""
    lstm_width: Count = 32
    """Of the refiner's state."""
    viewpoint: Encoding = "azimuth"
    """How MulMON is told of a camera. azimuth suits a ring; cos-sin, any cameras."""
    position_scale: Amount | None = None
    """Multiplies a camera's position. None for one over the cameras' distance from the origin."""
    view_width: Count = 32
    """Of MulMON's view encoder."""
    projector_width: Count = 64
    """Of its projector."""
    tuned_init: bool = True
    """First weights that learn quickly, in place of PyTorch's."""


@dataclass
class LossOptions:
    """NLL and KL of each iteration, the later ones weighing more, and the NLL of the targets."""

    sigma: Amount = 0.25
    """Deviation of the pixel noise."""
    background_sigma: Amount | None = None
    """A smaller one for the first slot, which is then a background of one colour."""
    sigma_start: Amount = 0.0
    """σ starts here, if this is larger, and falls towards 0 until it meets --sigma."""
    sigma_steps: Count = 20_000
    """The step at which it would reach 0."""
    nll_weight: Amount = 1.0
    """Weight of the observed views' NLL."""
    beta: Amount = 0.5
    """Of the KL."""
    target_weight: Amount = 1.0
    """Of the targets' NLL."""
    optimizer: Literal["adam", "rmsprop"] = "adam"
    """The original's RMSprop has a constant rate, as with --lr-floor 1."""
    clip: Amount = 5.0
    """The largest norm of a step's gradient; 0 for any."""


@dataclass
class ScoreOptions(LeavesTrainingAlone):
    """MulMON observes some views of a held-out scene, and is scored on the others."""

    val_context: Count = 2
    """Views observed."""
    dci_regressor: Regressor = "forest"
    """What predicts an object's factors from its latent, for the disentanglement scores."""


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
    """Train MulMON or IODINE to explain a scene by a slot for each object."""

    task = "objects"


# fmt: off
SMALL = Config(generated="blocks", scenes=2000, steps=2500, batch_size=8, lr=3e-3, lr_warmup=100,
               lr_hold=0.7, lr_floor=0.02, val_samples=256, eval_batch_size=16, log_every=250,
               eval_every=1250, save_every=500)
# At this σ the Gaussian's constant is 0, so the loss stays clear of 0 and compares by ratio.
TINY = replace(SMALL, scenes=24, steps=8, lr_warmup=0, size=(12,), iterations=3, decoder_width=8,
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
    "small": SMALL, "small/iodine": replace(SMALL, arch="iodine", iterations=5),
    "paper": PAPER,
    "paper/iodine": replace(PAPER, arch="iodine", batch_size=32, lr=3e-4, lr_floor=1, clip=0,
                            size=(128,), iterations=6, latent=64, decoder_width=64,
                            refiner_widths=(64, 64, 64, 64), lstm_width=256),
}
# fmt: on
BEST = Best("val/rmse")
FREE = ("slots", "iterations", "sigma", "nll_weight", "beta")  # no weight's shape depends on them


def pixel_sigma(step: Step, cfg: Config) -> Sigma:
    """The background's narrows in the middle of the run. Any sooner, it would take every pixel."""
    sigma = max(cfg.sigma_start * (1 - (step.number - 1) / cfg.sigma_steps), cfg.sigma)
    if cfg.background_sigma is None:
        return Sigma(sigma)
    narrowed = min(1.0, max(0.0, 4 * step.number / step.total - 2))
    return Sigma(sigma, sigma + narrowed * (cfg.background_sigma - sigma))


def later_weigh_more(losses: Tensor) -> Tensor:
    """The mean over the last axis, with weights in proportion to 1, 2, 3 and so on."""
    weights = torch.arange(1, losses.shape[-1] + 1, device=losses.device)
    return (losses * weights).sum(dim=-1) / weights.sum()


def mulmon_loss(out: Terms, cfg: Config) -> dict[str, Tensor]:
    """Later views weigh more, as later iterations do: both know more."""
    by_view = later_weigh_more(cfg.nll_weight * out.nll + cfg.beta * out.kl)
    query_nll = cfg.target_weight * out.query_nll.mean()
    return {"neg_elbo": later_weigh_more(by_view).mean(), "query_nll": query_nll}


def iodine_loss(out: Refinement, cfg: Config) -> dict[str, Tensor]:
    """Here the weights do not sum to 1: the last iteration alone has 1."""
    by_image = later_weigh_more(cfg.nll_weight * out.nll + cfg.beta * out.kl)
    return {"neg_elbo": by_image.mean() * (out.nll.shape[1] + 1) / 2}


def train_step(
    accelerator: Accelerator, model: nn.Module, optimizer: Optimizer, step: Step, cfg: Config
) -> Figures:
    """One update on the step's batch. Returns what is logged."""
    lr, sigma = learning_rate(step, cfg.lr, cfg), pixel_sigma(step, cfg)
    for group in optimizer.param_groups:
        group["lr"] = lr

    figures: list[dict[str, Tensor]] = []
    for batch in step.micro_batches:
        with accelerator.accumulate(model):
            targets = batch.data["targets"]
            if cfg.arch == "mulmon":
                out = model(batch.data["context"], targets, batch.noise, sigma, cfg.jitter)
                terms = mulmon_loss(out, cfg)
            else:
                out = model(targets.pixels[:, 0], batch.noise, sigma)
                terms = iodine_loss(out, cfg)
            loss = torch.stack([*terms.values()]).sum()
            accelerator.backward(guarded(loss))
            if accelerator.sync_gradients and cfg.clip:
                accelerator.clip_grad_norm_(model.parameters(), cfg.clip)
            optimizer.step()
            optimizer.zero_grad()
        figures.append({"loss": loss, **terms, "kl": out.kl[..., -1].mean()})
    return {**mean_of(figures), "lr": lr, "sigma": sigma.objects}


def build(cfg: Config) -> tuple[Config, SceneData, MulMON | IODINE]:
    """Open the data, settle the options that depend on it or on --init-from, and make the model."""
    start = load_slot_model(path) if (path := starting_model(cfg)) else None
    if start:
        cfg = for_arch(cfg, PRESETS, type(start).__name__.lower())
    cfg = replace(cfg, size=height_and_width(cfg.size, "size"))
    if start:
        stored = {k: v for k, v in asdict(start.config).items() if k in vars(cfg)}
        free = [*FREE, "size"] if isinstance(start, IODINE) else FREE
        cfg = adopt(cfg, stored | {"arch": type(start).__name__.lower()}, may_differ=free)

    reading = Reading((cfg.size[0], cfg.size[1]), 3, 3, cfg.columns, posed=cfg.arch == "mulmon")
    data = SceneData(baseline_data(cfg), cfg.val_data, reading, cfg)
    model: MulMON | IODINE
    if cfg.arch == "iodine":
        model = IODINE(pick(IODINEConfig, cfg))
    else:
        entries = data.survey.cameras.shape[1]
        if isinstance(start, MulMON):
            # The original also reads CLEVR's viewpoints ready-made, and its files do not say.
            ready_made = path and path.is_file() and (entries, cfg.viewpoint) == (3, "azimuth")
            entries = entries if ready_made else start.config.camera_entries
        cfg = replace(
            cfg,
            position_scale=data.survey.scale if cfg.position_scale is None else cfg.position_scale,
            viewpoint=cfg.viewpoint if entries >= POSE else "raw",
        )
        model = MulMON(
            pick(MulMONConfig, cfg, camera_entries=entries, context_views=cfg.val_context)
        )
    if start:
        model.load_state_dict(start.state_dict())
    elif cfg.tuned_init:
        tune_slot_weights(model)
    log.info(f"{type(model).__name__} with {model.parameter_count:,} parameters")
    return cfg, data, model


def main(cfg: Config) -> None:
    """Train, or with --eval-only, score."""
    accelerator = Accelerator(
        cpu=not torch.accelerator.is_available(),  # without it, CPU processes never connect
        gradient_accumulation_steps=cfg.grad_accum,
        kwargs_handlers=[GradScalerKwargs(init_scale=1 / 64)],  # the first gradients overflow fp16
    )
    set_up(accelerator, cfg)
    cfg, data, bare = build(cfg)
    form = ViewFormat.of(bare.config)
    val = held_out_objects(data, form, cfg.val_context if cfg.arch == "mulmon" else 0)
    scorer = ObjectScorer(bare, data.mean_images[0], cfg.dci_regressor)
    if cfg.eval_only:
        score_stored_model(accelerator, cfg, scorer, val, BEST)
        return

    optimizer: Optimizer
    if cfg.optimizer == "adam":
        optimizer = fused_adam(bare.parameters(), betas=(0.9, cfg.adam_beta2))
    else:
        optimizer = torch.optim.RMSprop(bare.parameters())
    checkpoint_activations(bare, cfg.activation_checkpointing)
    model, optimizer = accelerator.prepare(bare, optimizer)
    if cfg.arch == "mulmon":
        train = training_views(data, form, cfg.context, cfg.targets, data.survey.views, cfg.widen)
    else:
        train = training_images(data, form)

    with Run(accelerator, cfg, bare, train, val, BEST) as run:  # resumes, if it can
        for step in run.steps():
            run.record(train_step(accelerator, model, optimizer, step, cfg))
            if run.due(cfg.eval_every):
                run.report(evaluate(accelerator, cfg, scorer, val))
        if run.finished and accelerator.is_main_process:
            print_next_command(run.folder, [val.write_example(run.folder / "samples")], "objects/")


if __name__ == "__main__":
    with exit_on_user_error():
        main(parse(PRESETS))
