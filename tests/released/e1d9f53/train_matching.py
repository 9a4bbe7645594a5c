"""Two-view matching with SGA-Net: from matches to a relative pose. See docs/matching.md.

accelerate launch train_matching.py                    # built-in synthetic pairs
accelerate launch train_matching.py --data my_scenes/  # COLMAP reconstructions, or OANet's files
"""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from common.epipolar import epipolar_distance, essential_from_pose, virtual_matches
from common.errors import UserError, exit_on_user_error
from common.flags import Amount, Count, Whole
from common.messages import log
from common.precision import full_precision
from data.pair_choice import Choice
from data.pair_data import PairData
from data.pair_example import example_inputs
from data.pair_training import Augmentation, TrainingPairs
from data.pairs import Pair, stack_pairs
from data.photographs import Sift
from evaluation.matching import PoseScorer
from models.sganet import Pruning, SGANet, SGANetConfig, Use, Verdict
from models.sganet_import import load_sganet
from models.sganet_pose import PoseRecovery
from training.adam import fused_adam
from training.batches import Step
from training.best import Best
from training.command_line import parse
from training.eval_only import score_stored_model
from training.figures import Figures, mean_of
from training.guard import guarded
from training.options import LeavesTrainingAlone, Options, adopt, pick
from training.process import set_up
from training.run import Run
from training.run_folder import print_next_command, starting_model
from training.schedules import closing_fall
from training.scoring import evaluate
from training.together import least


@dataclass
class PairOptions:
    """What a sample is. Held-out pairs keep all their matches, and are never augmented."""

    val_scenes: tuple[str, ...] = ()
    """The scenes of --data to hold out, by name."""
    pairs_per_scene: Count = 1000
    """Overlapping pairs to train on, at most, where a scene has no pair list."""
    ignore_pair_lists: bool = False
    """Choose the training pairs by overlap even where there is a list."""
    keypoints: Count = 2000
    """SIFT keypoints in a photograph."""
    max_side: Count = 2048
    """Larger photographs are shrunk before SIFT."""
    matches: Count | None = 256
    """Train on at most so many matches of a pair, drawn at random. Built-in pairs have so many."""
    flip: bool = False
    """Mirror half of the pairs."""
    roll: Amount = 0.0
    """Turn each camera about its axis by up to so many degrees."""
    tilt: Amount = 0.0
    """Point each camera up to so many degrees aside."""
    spoil: Amount = 0.0
    """Make all matches wrong in up to this share of the first view, as if it overlapped less."""


@dataclass
class ModelOptions:
    """With --init-from, these are that model's."""

    width: Count = 32
    """Channels of a match."""
    depth: Count = 2
    """Residual blocks on each side of a stage's graph attention."""
    clusters: Count = 16
    """That the transformer pools the matches into."""
    heads: Count = 4
    """Of its attention."""
    neighbours: tuple[Count, Count] = (9, 6)
    """Of a match, in each stage; multiples of 3."""
    keep_share: Amount = 0.5
    """Of its matches, by each of the two stages."""
    ratio: Use = "none"
    """Lowe's ratio: as a filter before the network, as an input to it, or both."""
    max_ratio: Amount = 0.8
    """What that filter lets through."""
    mutual: Use = "none"
    """The same, for whether a match is the nearest in both directions."""
    fundamental: bool = False
    """Fit a fundamental matrix to pixels, in place of an essential one."""
    original_fusion: bool = False
    """Fuse features of unrelated matches, as the original does. Imported weights need it."""


@dataclass
class UpdateOptions:
    """Adam on five classification terms and, later, the error of the fitted matrix."""

    reference_batch: Count = 8
    """The batch that --lr and --essential-after are for. A larger one raises the rate, and brings
    the switch forward, in proportion."""
    essential_after: Whole = 150
    """Steps without the essential loss."""
    classification_weight: Amount = 1.0
    """Of the sum of the five terms."""
    essential_weight: Amount = 0.5
    """Of the essential loss."""
    essential_margin: Amount = 0.1
    """The most that one virtual match can cost."""
    inlier_threshold: Amount = 1e-4
    """The squared symmetric epipolar distance within which a match is right."""
    weight_decay: Amount = 0.0
    """Added to the gradient."""
    lr_decay: Amount = 0.5
    """The closing share of the run, over which the rate falls to 0. The original has none."""


@dataclass
class PoseOptions(PoseRecovery, LeavesTrainingAlone):
    """How evaluation gets a pose from what the network says."""

    val_pairs_per_scene: Count = 100
    """Overlapping pairs to score, at most, where a scene has no pair list."""


@dataclass
class ExportOptions(LeavesTrainingAlone):
    """In place of training."""

    export: Path | None = None
    """Write the training and held-out pairs to this new folder, as OANet's HDF5 files."""


@dataclass
class Config(Options, PairOptions, ModelOptions, UpdateOptions, PoseOptions, ExportOptions):
    """Train SGA-Net to tell right matches from wrong ones, and to fit an essential matrix."""

    task = "matching"


# fmt: off
SMALL = Config(steps=2000, batch_size=8, lr=2e-3, val_samples=64, log_every=200, eval_every=1000,
               save_every=500)
TINY = replace(SMALL, steps=8, width=8, depth=1, clusters=4, matches=64, essential_after=1,
               val_samples=5, log_every=1)
PAPER = Config(epochs=29, batch_size=32, lr=1e-3, pairs_per_scene=10_000, matches=None,
               **asdict(SGANetConfig()), reference_batch=32, essential_after=20_000, lr_decay=0,
               candidates="residual", val_samples=0)
# fmt: on
PRESETS = {"tiny": TINY, "small": SMALL, "paper": PAPER}
BEST = Best("val/auc20_ransac", higher_is_better=True)


def learning_rate(step: Step, cfg: Config) -> float:
    """In proportion to the global batch, and constant until the closing fall."""
    rate = cfg.lr * cfg.batch_size / cfg.reference_batch
    return rate * closing_fall(step, cfg.lr_decay)


def essential_weight(step: Step, cfg: Config) -> float:
    """0 until a fixed number of pairs has been seen: before that, the fit is noise."""
    switch = cfg.essential_after * cfg.reference_batch // cfg.batch_size
    return cfg.essential_weight if step.number > switch else 0.0


def classification_loss(verdict: Verdict, distances: Tensor, threshold: float) -> Tensor:
    """Cross entropy, in which a pair's inliers weigh at least as much as its outliers."""
    distances = distances.gather(1, verdict.indices)
    inlier = distances < threshold
    right, wrong = (x.sum(dim=1, keepdim=True).clamp(min=1) for x in (inlier, ~inlier))
    # The more exact a match is, the larger the logit that is asked of it.
    temperature = (distances.clamp(max=threshold) / threshold - 1).exp()
    as_inlier = (wrong / right).clamp(min=1) * F.softplus(-temperature * verdict.logits)
    return torch.where(inlier, as_inlier, F.softplus(verdict.logits)).mean()


def essential_loss(out: Pruning, pairs: Pair, margin: float) -> Tensor:
    """How far exact matches, made from the true pose, lie from the fitted matrix."""
    with full_precision(out.frames.device):
        first, second = torch.linalg.inv_ex(out.frames).inverse.unbind(1)  # `inv` would read back
        truth = second.mT @ essential_from_pose(pairs.rotation, pairs.translation) @ first
    return epipolar_distance(virtual_matches(truth), out.matrix).clamp(max=margin).mean()


def train_step(
    accelerator: Accelerator, model: nn.Module, optimizer: Optimizer, step: Step, cfg: Config
) -> Figures:
    """One update on the step's batch. Returns what is logged."""
    lr, weight = learning_rate(step, cfg), essential_weight(step, cfg)
    for group in optimizer.param_groups:
        group["lr"] = lr
    # Every pair is cut to the shortest of the global batch, wherever that one has landed.
    shortest = least(min(len(pair.matches) for batch in step.micro_batches for pair in batch.data))
    size = min(shortest, cfg.matches or shortest)

    figures: list[dict[str, Tensor]] = []
    for batch in step.micro_batches:
        with accelerator.accumulate(model):
            pairs = stack_pairs(batch.data, size, lambda: step.rng("cut"))
            out = model(*pairs.inputs)
            each = [
                classification_loss(v, pairs.distances, cfg.inlier_threshold) for v in out.verdicts
            ]
            terms = {"classification": torch.stack(each).sum()}
            loss = cfg.classification_weight * terms["classification"]
            if weight:
                terms["essential"] = essential_loss(out, pairs, cfg.essential_margin)
                loss = loss + weight * terms["essential"]
            accelerator.backward(guarded(loss))
            optimizer.step()
            optimizer.zero_grad()
        right = pairs.distances.gather(1, out.verdicts[-1].indices) < cfg.inlier_threshold
        figures.append({"loss": loss, **terms, "inlier_share": right.float().mean()})
    return {**mean_of(figures), "lr": lr, "matches": size}


def build_model(cfg: Config) -> tuple[Config, SGANet]:
    """Make the model, and settle the options that depend on --init-from."""
    start = load_sganet(path) if (path := starting_model(cfg)) else None
    if start:
        may_differ = ["keep_share", "max_ratio", "fundamental", "original_fusion"]
        cfg = adopt(cfg, asdict(start.config), may_differ)
    model = SGANet(pick(SGANetConfig, cfg))
    if start:
        model.load_state_dict(start.state_dict())
    if cfg.matches and cfg.matches < (fewest := model.config.fewest_matches):
        raise UserError(f"--matches is {cfg.matches}, but this model needs {fewest}.")
    if cfg.spoil > 1 or not cfg.inlier_threshold:
        raise UserError("--spoil goes up to 1, and --inlier-threshold must be above 0.")
    log.info(f"SGA-Net with {model.parameter_count:,} parameters")
    return cfg, model


def open_pairs(cfg: Config, model: SGANetConfig) -> PairData:
    """The data, of which nothing is read or matched until it is asked for."""
    return PairData(
        cfg.data,
        cfg.val_data,
        cfg.val_scenes,
        Choice(cfg.pairs_per_scene, cfg.ignore_pair_lists),
        Choice(cfg.val_pairs_per_scene),
        Sift(cfg.keypoints, cfg.max_side),
        cfg.matches or cfg.keypoints,
        cfg.columns,
        model.needs,
    )


def main(cfg: Config) -> None:
    """Train; or score, with --eval-only; or write the pairs out, with --export."""
    accelerator = Accelerator(
        cpu=not torch.accelerator.is_available(),  # without it, CPU processes never connect
        gradient_accumulation_steps=cfg.grad_accum,
    )
    set_up(accelerator, cfg)
    cfg, sganet = build_model(cfg)
    data = open_pairs(cfg, sganet.config)
    if cfg.export:
        if accelerator.is_main_process:
            data.export(cfg.export.expanduser().absolute())
        return
    scorer = PoseScorer(sganet, data.val, pick(PoseRecovery, cfg), cfg.inlier_threshold)
    if cfg.eval_only:
        score_stored_model(accelerator, cfg, scorer, data.val, BEST)
        return

    train = TrainingPairs(
        data.train.parts,
        sganet.config.admitted,
        sganet.config.fewest_matches,
        Augmentation(cfg.flip, cfg.roll, cfg.tilt, cfg.spoil),
    )
    optimizer = fused_adam(sganet.parameters(), weight_decay=cfg.weight_decay)
    model, optimizer = accelerator.prepare(sganet, optimizer)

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
