"""Two-view matching with SGA-Net: from matches to a relative pose. See docs/matching.md.

accelerate launch train_matching.py                    # built-in synthetic pairs
accelerate launch train_matching.py --data my_scenes/  # COLMAP reconstructions, or OANet's files
"""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from data.pairs import Augmentation, Pair, PairData, PairSelection, SiftConfig, TrainingPairs
from data.pairs import Generator, essential_from_pose, example_inputs, stack_pairs, virtual_matches
from evaluation.matching import PoseScorer
from models.matching import ExtendedConfig, SGANet, SGANetConfig, SGANetOutput, full_precision
from models.matching import InlierLogits, PoseRecovery, SideInputUse, epipolar_distance, load_sganet
from training import MayChangeOnResume, NonNegativeFloat, NonNegativeInt, Options, PositiveInt
from training import adopt_options, load_init_from, min_across_ranks, parse, pick_options, set_up
from training import Metrics, Run, Step, fused_adam, linear_decay, mean_metrics, skip_if_nonfinite
from training import Best, Muon, evaluate, evaluate_saved_model, print_next_command
from training import UserError, exit_on_user_error, log, run_while_others_wait


@dataclass
class PairOptions:
    """How image pairs are chosen, matched and augmented. Validation pairs are not augmented."""

    val_scenes: tuple[str, ...] = ()
    """Names of the scenes in --data to hold out for validation."""
    pairs_per_scene: PositiveInt = 1000
    """Maximum number of overlapping training pairs from a scene that has no pair list."""
    ignore_pair_lists: bool = False
    """Choose the training pairs by overlap even in scenes that have a pair list."""
    ignore_match_files: bool = field(default=False, kw_only=True)
    """Match with SIFT even in scenes that have hloc's or LightGlue's files of matches."""
    keypoints: PositiveInt = 2000
    """Number of SIFT keypoints in each image."""
    max_side: PositiveInt = 2048
    """Downsample images to at most this many pixels on a side before SIFT."""
    matches: PositiveInt | None = 256
    """Maximum number of matches in a training pair, which are sampled at random.
    Simple built-in pairs have exactly this many."""
    flip: bool = False
    """Flip half of the pairs horizontally."""
    roll: NonNegativeFloat = 0.0
    """Augmentation: rotate each camera about its optical axis by up to this many degrees."""
    tilt: NonNegativeFloat = 0.0
    """Augmentation: pan and tilt each camera by up to this many degrees."""
    spoil: NonNegativeFloat = 0.0
    """Augmentation that imitates less overlap between the views:
    up to this fraction of the matches, those beyond a random line, become outliers."""
    drop_ratios: NonNegativeFloat = field(default=0.0, kw_only=True)
    """Fraction of the pairs whose ratios are hidden from a model with --ratio auto,
    so that it learns to do without them. Half of those also lose their mutual flags."""
    generator: Generator = field(default="simple", kw_only=True)
    """The built-in pairs. realistic: imitations of SIFT's matches, with clusters, planes, repeated
    structure and ratios. simple: uniform keypoints on one smooth surface."""
    synthetic_fraction: NonNegativeFloat = field(default=0.0, kw_only=True)
    """With --data, the fraction of the training pairs that are realistic built-in ones instead.
    A few scenes alone are soon overfitted."""


@dataclass
class ModelOptions:
    """The architecture. With --init-from, these options come from that model."""

    width: PositiveInt = 32
    """Number of feature channels for each match."""
    depth: PositiveInt = 2
    """Number of residual blocks before, and after, each stage's graph attention."""
    clusters: PositiveInt = 16
    """Number of clusters into which the transformer pools the matches."""
    heads: PositiveInt = 4
    """Number of attention heads."""
    neighbours: tuple[PositiveInt, PositiveInt] = (9, 6)
    """Number of nearest neighbours of a match in each of the two stages.
    Both must be multiples of 3."""
    keep_share: NonNegativeFloat = 0.5
    """Fraction of its matches that each of the two pruning stages keeps."""
    ratio: SideInputUse = "none"
    """How Lowe's ratio is used: as a filter before the network, as an input to it, or both.
    auto: as an input, wherever the matches have ratios."""
    max_ratio: NonNegativeFloat = 0.8
    """Threshold of the ratio test, when --ratio filters the matches."""
    mutual: SideInputUse = "none"
    """How the mutual nearest-neighbour check is used:
    as a filter before the network, as an input to it, or both.
    auto: as a filter, wherever the matches have the flags."""
    fundamental: bool = False
    """Estimate a fundamental matrix from pixel coordinates instead of an essential matrix."""
    original_fusion: bool = False
    """Reproduce the original's feature fusion, which mixes features of unrelated matches.
    Imported weights need it."""
    hartley: bool = field(default=False, kw_only=True)
    """Centre and scale each image's keypoints before the network and its eight-point fit."""
    consistency: bool = field(default=False, kw_only=True)
    """Give the network each match's agreement with a local affine map of its neighbours."""


@dataclass
class OptimiserOptions:
    """The optimiser, five inlier classification losses and, later, an essential-matrix loss."""

    reference_batch: PositiveInt = 8
    """The batch size for which --lr and --essential-after are stated.
    A larger --batch-size raises the learning rate and starts the essential loss sooner."""
    essential_after: NonNegativeInt = 150
    """Number of steps before the essential-matrix loss is turned on."""
    classification_weight: NonNegativeFloat = 1.0
    """Weight of the sum of the five classification losses."""
    essential_weight: NonNegativeFloat = 0.5
    """Weight of the essential-matrix loss."""
    essential_margin: NonNegativeFloat = 0.1
    """Clamp each virtual match's epipolar distance in the essential loss to this value."""
    inlier_threshold: NonNegativeFloat = 1e-4
    """A match is a ground-truth inlier if its squared symmetric epipolar distance is below this."""
    weight_decay: NonNegativeFloat = 0.0
    """Adam's weight decay, an L2 penalty.
    With --muon-lr, it is instead a decoupled decay of the weights that Muon trains."""
    lr_decay: NonNegativeFloat = 0.5
    """Fraction of the run, at its end, over which the learning rate decays linearly to 0.
    The original has no decay."""
    muon_lr: NonNegativeFloat = field(default=0.0, kw_only=True)
    """Learning rate of Muon for the hidden layers, whatever the batch. 0 leaves them to Adam."""


@dataclass
class PoseOptions(PoseRecovery, MayChangeOnResume):
    """How evaluation recovers a relative pose from the network's output."""

    val_pairs_per_scene: PositiveInt = 100
    """Maximum number of overlapping validation pairs from a scene that has no pair list."""
    compete: bool = field(default=False, kw_only=True)
    """Score the better supported of the network's pose and the baseline's."""


@dataclass
class ExportOptions(MayChangeOnResume):
    """Export the data instead of training."""

    export: Path | None = None
    """Write the training and validation pairs to this new folder, as OANet's HDF5 files."""


@dataclass
class Config(Options, PairOptions, ModelOptions, OptimiserOptions, PoseOptions, ExportOptions):
    """Train SGA-Net to tell inlier matches from outliers, and to estimate an essential matrix."""

    task = "matching"
    presets_version = 2


# fmt: off
TINY = Config(steps=8, batch_size=8, lr=2e-3, width=8, depth=1, clusters=4, matches=64,
              essential_after=1, val_samples=5, log_every=1, eval_every=1000, save_every=500)
SMALL = Config(steps=1600, batch_size=4, reference_batch=4, lr=5e-3, muon_lr=0.02,
               width=48, depth=1, ratio="auto", mutual="auto", hartley=True, consistency=True,
               generator="realistic", synthetic_fraction=0.5, ignore_pair_lists=True, matches=512,
               flip=True, roll=180, tilt=15, spoil=0.5, drop_ratios=0.1, inlier_threshold=2e-5,
               compete=True, val_samples=100, log_every=200, eval_every=800, save_every=400)
MEDIUM = replace(SMALL, steps=8000, width=64, depth=2, clusters=32, weight_decay=0.02,
                 log_every=500, eval_every=2000, save_every=1000)
PAPER = Config(epochs=29, batch_size=32, lr=1e-3, pairs_per_scene=10_000, matches=None,
               **asdict(SGANetConfig()), reference_batch=32, essential_after=20_000, lr_decay=0,
               candidates="residual", val_samples=0)
# fmt: on
PRESETS = {"tiny": TINY, "small": SMALL, "medium": MEDIUM, "paper": PAPER}
BEST = Best("val/auc20_ransac", higher_is_better=True, also_shown=("val/auc[15]*_ransac",))


def learning_rate(step: Step, cfg: Config) -> float:
    """Scaled linearly with the global batch size, and constant until the final linear decay."""
    lr = cfg.lr * cfg.batch_size / cfg.reference_batch
    return lr * linear_decay(step, cfg.lr_decay)


def essential_weight(step: Step, cfg: Config) -> float:
    """The essential loss is off until enough pairs have been seen: early estimates are noise."""
    switch = cfg.essential_after * cfg.reference_batch // cfg.batch_size
    return cfg.essential_weight if step.number > switch else 0.0


def classification_loss(verdict: InlierLogits, distances: Tensor, threshold: float) -> Tensor:
    """Binary cross entropy, in which a pair's inliers weigh at least as much as its outliers."""
    distances = distances.gather(1, verdict.indices)  # (B, n): of the matches that were classified
    inlier = distances < threshold
    inliers, outliers = (x.sum(dim=1, keepdim=True).clamp(min=1) for x in (inlier, ~inlier))
    # Adaptive temperature: the more exact an inlier is, the larger its logit has to be.
    temperature = (distances.clamp(max=threshold) / threshold - 1).exp()
    as_inlier = (outliers / inliers).clamp(min=1) * F.softplus(-temperature * verdict.logits)
    return torch.where(inlier, as_inlier, F.softplus(verdict.logits)).mean()


def essential_loss(out: SGANetOutput, pairs: Pair, margin: float) -> Tensor:
    """The epipolar distance, under the estimated matrix, of exact matches of the true pose."""
    with full_precision(out.frames.device):
        first, second = torch.linalg.inv_ex(out.frames).inverse.unbind(1)  # `inv` would synchronise
        # The ground-truth matrix, in the coordinates that the network works in.
        truth = second.mT @ essential_from_pose(pairs.rotation, pairs.translation) @ first
    return epipolar_distance(virtual_matches(truth), out.matrix).clamp(max=margin).mean()


def train_step(
    accelerator: Accelerator, model: nn.Module, optimizer: Optimizer, step: Step, cfg: Config
) -> Metrics:
    """One optimiser step on the step's batch. Returns the metrics to log."""
    lr, weight = learning_rate(step, cfg), essential_weight(step, cfg)
    for group in optimizer.param_groups:
        is_muon = group.get("matrices")
        group["lr"] = cfg.muon_lr * linear_decay(step, cfg.lr_decay) if is_muon else lr
    # Pairs differ in their number of matches, so all are subsampled to the global batch's fewest.
    shortest = min_across_ranks(
        min(len(pair.matches) for batch in step.micro_batches for pair in batch.data)
    )
    size = min(shortest, cfg.matches or shortest)

    metrics: list[dict[str, Tensor]] = []
    for batch in step.micro_batches:
        with accelerator.accumulate(model):
            pairs = stack_pairs(batch.data, size, lambda: step.rng("cut"))
            out = model(*pairs.inputs)  # matches are (B, size, 4)
            # Two heads in each of the two pruning stages, and a final one.
            by_head = [
                classification_loss(v, pairs.distances, cfg.inlier_threshold) for v in out.verdicts
            ]
            terms = {"classification": torch.stack(by_head).sum()}
            loss = cfg.classification_weight * terms["classification"]
            if weight:
                terms["essential"] = essential_loss(out, pairs, cfg.essential_margin)
                loss = loss + weight * terms["essential"]
            accelerator.backward(skip_if_nonfinite(loss))
            optimizer.step()  # a no-op until the last micro-batch
            optimizer.zero_grad()
        inlier = pairs.distances.gather(1, out.verdicts[-1].indices) < cfg.inlier_threshold
        metrics.append({"loss": loss, **terms, "inlier_share": inlier.float().mean()})
    return {**mean_metrics(metrics), "lr": lr, "matches": size}


def build_model(cfg: Config) -> tuple[Config, SGANet]:
    """Resolve the options that depend on --init-from, and build an SGA-Net."""
    initial = load_init_from(cfg, load_sganet)
    if initial:
        may_differ = ["keep_share", "max_ratio", "fundamental", "original_fusion"]
        stored = ExtendedConfig(**asdict(initial.config))
        cfg = adopt_options(cfg, asdict(stored), may_differ)
    model = SGANet(pick_options(ExtendedConfig, cfg))
    if initial:
        model.load_state_dict(initial.state_dict())
    fewest = model.config.fewest_matches
    if cfg.matches and cfg.matches < fewest:
        raise UserError(f"--matches is {cfg.matches}, but this model needs {fewest}.")
    if max(cfg.spoil, cfg.drop_ratios, cfg.synthetic_fraction) > 1:
        raise UserError("each of --spoil, --drop-ratios and --synthetic-fraction goes up to 1.")
    if not cfg.inlier_threshold:
        raise UserError("--inlier-threshold must be above 0.")
    log.info(f"SGA-Net with {model.parameter_count:,} parameters")
    return cfg, model


def open_pairs(cfg: Config, model: SGANetConfig) -> PairData:
    """Open the data. Nothing is read or matched until it is needed."""
    return PairData(
        cfg.data,
        cfg.val_data,
        cfg.val_scenes,
        PairSelection(cfg.pairs_per_scene, cfg.ignore_pair_lists, cfg.ignore_match_files),
        PairSelection(cfg.val_pairs_per_scene, ignore_match_files=cfg.ignore_match_files),
        SiftConfig(cfg.keypoints, cfg.max_side),
        cfg.matches or cfg.keypoints,
        cfg.columns,
        model.needs,
        cfg.generator,
    )


def make_optimizer(model: SGANet, cfg: Config) -> Optimizer:
    """Adam, with Muon for the hidden layers' weights if --muon-lr is set."""
    if not cfg.muon_lr:
        return fused_adam(model.parameters(), weight_decay=cfg.weight_decay)
    return Muon.for_hidden_layers(model, cfg.weight_decay)


def main(cfg: Config) -> None:
    """Train the model, evaluate it with --eval-only, or write the pairs out with --export."""
    accelerator = Accelerator(
        cpu=not torch.accelerator.is_available(),  # without it, CPU processes never connect
        gradient_accumulation_steps=cfg.grad_accum,
    )
    set_up(accelerator, cfg)
    cfg, sganet = build_model(cfg)
    data = open_pairs(cfg, sganet.config)
    if cfg.export:
        folder = cfg.export.expanduser().absolute()
        run_while_others_wait(accelerator, lambda: data.export(folder))
        return
    scorer = PoseScorer(sganet, data.val, pick_options(PoseRecovery, cfg), cfg.inlier_threshold)
    if cfg.eval_only:
        evaluate_saved_model(accelerator, cfg, scorer, data.val, BEST)
        return

    drop_ratios = 0 if sganet.config.needs else cfg.drop_ratios
    train = TrainingPairs(
        data.train.parts,
        sganet.config.admitted,
        sganet.config.fewest_matches,
        Augmentation(cfg.flip, cfg.roll, cfg.tilt, cfg.spoil, drop_ratios),
        synthetic_fraction=cfg.synthetic_fraction if cfg.data else 0,
    )
    model, optimizer = accelerator.prepare(sganet, make_optimizer(sganet, cfg))

    with Run(accelerator, cfg, sganet, train, data.val, BEST) as run:  # resumes, if it can
        for step in run.steps():
            run.record(train_step(accelerator, model, optimizer, step, cfg))
            if run.due(cfg.eval_every):
                run.report(evaluate(accelerator, cfg, scorer, data.val))
        if run.finished and accelerator.is_main_process:
            print_next_command(run.folder, example_inputs(data.val, run.folder), "pose.json")


if __name__ == "__main__":
    with exit_on_user_error():
        main(parse(PRESETS))
