"""SGA-Net (Liao et al., 2023) prunes outliers from two-view matches and fits an essential matrix.

In the shape comments, B is the number of image pairs and C the width. Each pair has N matches, of
which N1 survive the first pruning stage and N2 the second. Inside the network, matches come first:
features are (N, B, C).
"""

import math
from dataclasses import astuple, dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.epipolar import epipolar_distance, weighted_eight_point
from common.errors import UserError
from common.precision import full_precision
from models.layers import Input, check_inputs
from models.matching.blocks import (
    RING_SIZE,
    AnnularConv,
    BatchNorm,
    ClusterTransformer,
    Fusion,
    GraphAttention,
    PointResBlock,
    gather_points,
    linear_norm,
)
from models.matching.consistency import CONSISTENCY_CHANNELS, local_consistency
from models.matching.fast_paths import relu
from models.pretrained import Pretrained

SideInputUse = Literal["none", "filter", "input", "both", "auto"]
"""How a match's Lowe ratio or mutual flag is used: to filter matches, as an input, or both.
With `auto`, the ratio is an input and the flag a filter, and matches may come without either."""

_MIN_FIT_MATCHES = 8  # what the eight-point algorithm needs
_UNKNOWN_RATIO = 0.5  # the input for a match whose ratio is missing or NaN


@dataclass(frozen=True)
class SGANetConfig:
    """Architecture of SGA-Net. The defaults are the paper's."""

    width: int = 128
    """Number of feature channels."""
    depth: int = 4
    """Number of residual blocks before each stage's graph attention, and again after it."""
    clusters: int = 96
    """Number of soft clusters in the cluster transformer."""
    heads: int = 4
    """Number of attention heads in the cluster transformer."""
    neighbours: tuple[int, int] = (9, 6)
    """Number of nearest neighbours in the graph of each of the two stages."""
    keep_share: float = 0.5
    """Fraction of its matches that each stage keeps."""
    ratio: SideInputUse = "none"
    """How each match's Lowe ratio (nearest over second-nearest descriptor distance) is used."""
    max_ratio: float = 0.8
    """Threshold of the ratio test, when the ratio is used as a filter."""
    mutual: SideInputUse = "none"
    """How each match's mutual-nearest-neighbour flag is used."""
    fundamental: bool = False
    """Fit a fundamental matrix to normalised pixel coordinates, so the intrinsics do not matter."""
    original_fusion: bool = False
    """Reproduce the original's indexing bug, which fuses first-stage features of unrelated matches.
    The original's weights need this."""

    # Not fields, since users' scripts pass every field of this class on to their own options.
    hartley = False
    consistency = False

    def __post_init__(self) -> None:
        if any(count < RING_SIZE or count % RING_SIZE for count in self.neighbours):
            raise UserError(f"--neighbours {self.neighbours} must be multiples of {RING_SIZE}.")
        if self.clusters % self.heads:
            raise UserError(f"--clusters {self.clusters} must be a multiple of --heads.")
        if not 0.05 <= self.keep_share <= 1:
            raise UserError(f"--keep-share is {self.keep_share}, but must be from 0.05 to 1.")

    @property
    def fewest_matches(self) -> int:
        """The fewest input matches that give each stage its neighbours and leave eight to fit."""
        second = max(self.neighbours[1], math.ceil(_MIN_FIT_MATCHES / self.keep_share - 1e-9))
        return max(self.neighbours[0], math.ceil(second / self.keep_share - 1e-9))

    @property
    def needs(self) -> list[str]:
        """Names of the side inputs, `ratios` and `mutuals`, that must come with the matches."""
        uses = {"ratios": self.ratio, "mutuals": self.mutual}
        return [name for name, use in uses.items() if use not in ("none", "auto")]

    def admitted(self, matches: Tensor, ratios: Tensor | None, mutuals: Tensor | None) -> Tensor:
        """Return the indices of one pair's (N, 4) matches that pass the ratio and mutual tests."""
        passes = torch.ones_like(matches[:, 0], dtype=torch.bool)
        if self.ratio in ("filter", "both"):
            passes &= _require(ratios, "ratios") < self.max_ratio
        if self.mutual in ("filter", "both"):
            passes &= _require(mutuals, "mutuals") > 0
        if self.mutual == "auto" and mutuals is not None:
            passes &= mutuals != 0
        return passes.nonzero()[:, 0]


@dataclass(frozen=True)
class ExtendedConfig(SGANetConfig):
    """The architecture with our additions to the paper's, which help a small network."""

    hartley: bool = False
    """Centre and scale each image's keypoints before the network and its eight-point fit."""
    consistency: bool = False
    """Give the network each match's agreement with a local affine map of its neighbours."""


class InlierLogits(NamedTuple):
    """Inlier predictions for a subset of n matches."""

    logits: Tensor
    """The (B, n) logits that each match is an inlier."""
    indices: Tensor
    """The (B, n) positions of those matches in the network's input."""


class SGANetOutput(NamedTuple):
    """SGA-Net's output for a batch of image pairs."""

    verdicts: list[InlierLogits]
    """Five inlier predictions: each stage's local and global ones, and then the final one."""
    matrix: Tensor
    """The fitted matrix in the network's coordinates, (B, 3, 3), with unit norm and either sign."""
    frames: Tensor
    """The (B, 2, 3, 3) transforms from each camera's normalised coordinates to the network's.
    They are identities unless the model has `hartley` or `fundamental`."""


class Estimate(NamedTuple):
    """SGA-Net's estimate for one image pair."""

    essential: Tensor
    """The (3, 3) essential matrix, with unit norm and either sign, not projected to rank 2."""
    residuals: Tensor
    """Every match's squared symmetric epipolar distance under the essential matrix."""
    logits: Tensor
    """Every match's final inlier logit; minus infinity if it was filtered out or pruned."""


class PruningStage(nn.Module):
    """One pruning stage, which scores each match from its neighbours and then from all matches."""

    def __init__(self, inputs: int, neighbours: int, config: SGANetConfig) -> None:
        super().__init__()
        width = config.width
        self.stem = linear_norm(inputs, width, BatchNorm)
        self.before = nn.Sequential(*(PointResBlock(width, width) for _ in range(config.depth)))
        self.attention = GraphAttention(width, neighbours)
        self.annular = AnnularConv(width, neighbours)
        self.after = nn.Sequential(*(PointResBlock(width, width) for _ in range(config.depth)))
        self.context = ClusterTransformer(width, config.clusters, config.heads)
        self.merge = PointResBlock(2 * width, width)
        self.local_head, self.global_head = nn.Linear(width, 1), nn.Linear(width, 1)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Map (N, B, inputs) matches to (N, B, 2C) features and (N, B, 2) inlier logits.

        In both outputs the local part comes first, and the global part second.
        """
        with full_precision(x.device):  # 16 bits would lose the coordinates' precision
            x = relu(self.stem(x))  # (N, B, C)

        # Local context: graph attention over each match's neighbours, then annular convolution.
        x = self.annular(self.attention(self.before(x)))  # (N, B, C), via edges of 2C channels
        local = self.after(x)

        # Global context: a transformer over soft clusters of all the matches.
        global_ = self.merge(torch.cat([local, self.context(local)], dim=-1))  # (N, B, C)

        with full_precision(x.device):  # 16-bit logits would tie when the matches are ranked
            logits = [self.local_head(local.float()), self.global_head(global_.float())]
        return torch.cat([local, global_], dim=-1), torch.cat(logits, dim=-1)


class SGANet(Pretrained):
    """Prunes the matches twice, weights the survivors, and fits an essential matrix to them."""

    task = "matching"
    config_class = ExtendedConfig
    config: SGANetConfig

    def __init__(self, config: SGANetConfig) -> None:
        super().__init__()
        if type(config) is ExtendedConfig and not (config.hartley or config.consistency):
            config = SGANetConfig(*astuple(config)[:-2])
        self.config = config
        inputs = 4 + sum(use in ("input", "both") for use in (config.ratio, config.mutual))
        inputs += (config.ratio == "auto") + config.consistency * CONSISTENCY_CHANNELS
        self.first = PruningStage(inputs, config.neighbours[0], config)
        self.second = PruningStage(inputs + 2, config.neighbours[1], config)
        self.fusion = Fusion()
        self.refine = PointResBlock(config.width, config.width)
        self.head = nn.Linear(config.width, 2)

    def forward(
        self,
        matches: Tensor,
        ratios: Tensor | None = None,
        mutuals: Tensor | None = None,
        focals: Tensor | None = None,
    ) -> SGANetOutput:
        """Prune and fit (B, N, 4) matches that have already passed the filters.

        `ratios` and `mutuals` are (B, N). `focals` is (B, 2, 2), each camera's fx and fy, and is
        only used to fit a fundamental matrix.
        """
        sides = _optional_inputs(ratios, mutuals, focals)
        check_inputs(self, Input("matches", matches, ("batch", "matches", 4), "floats"), *sides)
        matches, frames = self._normalise(matches, focals)
        x = torch.cat([matches, *self._side_inputs(matches, ratios, mutuals)], dim=-1)
        x = x.transpose(0, 1)  # (N, B, inputs)
        if self.config.consistency:
            x = torch.cat([x, local_consistency(_hartley(matches)[0].transpose(0, 1))], dim=-1)
        all_indices = torch.arange(len(x), device=x.device)[:, None].expand(x.shape[:2])  # (N, B)

        # The first pruning stage.
        features0, logits0 = self.first(x)  # (N, B, 2C), (N, B, 2)
        kept0 = self._prune(logits0)  # (N1, B), indices into the input

        # The second stage sees the survivors, each with the first stage's two scores.
        scores0 = logits0.detach().tanh().relu()
        survivors = gather_points(torch.cat([x, scores0], dim=-1), kept0)  # (N1, B, inputs + 2)
        features1, logits1 = self.second(survivors)  # (N1, B, 2C), (N1, B, 2)
        kept1 = self._prune(logits1)  # (N2, B), indices into the survivors
        kept = kept0.gather(0, kept1)  # (N2, B), indices into the input

        # Fuse both stages' local and global features, and predict a logit and a weight.
        features0 = gather_points(features0, kept1 if self.config.original_fusion else kept)
        features1 = gather_points(features1, kept1)  # (N2, B, 2C), as features0 now is
        maps = torch.stack([*features1.chunk(2, -1), *features0.chunk(2, -1)], dim=-1)
        fused = self.refine(self.fusion(maps))  # from (N2, B, C, 4) to (N2, B, C)
        logits, log_weights = self.head(fused).float().permute(2, 1, 0)  # (B, N2) each

        # The weighted eight-point algorithm. The weights are sigmoid(logit) * exp(log_weight),
        # normalised to sum to 1, in a form that cannot overflow.
        weights = (F.logsigmoid(logits) + log_weights).softmax(dim=-1)
        kept_matches = gather_points(x, kept)[..., :4].transpose(0, 1)  # (B, N2, 4)
        matrix = weighted_eight_point(kept_matches, weights)  # (B, 3, 3)

        # All five sets of logits are returned, since the classification loss supervises each.
        predictions = []
        for stage_logits, indices in [(logits0, all_indices), (logits1, kept0)]:
            predictions += [InlierLogits(z.T, indices.T) for z in stage_logits.unbind(-1)]
        predictions.append(InlierLogits(logits, kept.T))
        return SGANetOutput(predictions, matrix, frames)

    @torch.no_grad()
    def estimate(
        self,
        matches: Tensor,
        ratios: Tensor | None = None,
        mutuals: Tensor | None = None,
        focals: Tensor | None = None,
    ) -> Estimate:
        """Filter, prune and fit one pair's (N, 4) matches, in normalised camera coordinates."""
        sides = _optional_inputs(ratios, mutuals, focals)
        check_inputs(self, Input("matches", matches, ("matches", 4)), *sides)
        admitted = self.config.admitted(matches, ratios, mutuals)
        if len(admitted) < self.config.fewest_matches:
            passed = f" of {len(matches)} pass its filter" if len(admitted) < len(matches) else ""
            raise UserError(
                f"too few matches: the model needs {self.config.fewest_matches}, and "
                f"{'only' if passed else 'there are'} {len(admitted)}{passed}."
            )
        batch_of_one = (
            None if x is None else x[None, admitted].float() for x in (matches, ratios, mutuals)
        )
        out = self(*batch_of_one, None if focals is None else focals[None].float())
        with full_precision(matches.device):  # map the fit back to camera coordinates
            essential = out.frames[0, 1].T @ out.matrix[0] @ out.frames[0, 0]
        essential = essential / essential.norm()
        final = out.verdicts[-1]
        logits = essential.new_full((len(matches),), -math.inf)  # (N,)
        logits[admitted[final.indices[0]]] = final.logits[0]
        return Estimate(essential, epipolar_distance(matches.float(), essential), logits)

    def _prune(self, logits: Tensor) -> Tensor:
        """Return the indices of the matches with the highest global logits, best first."""
        count = int(len(logits) * self.config.keep_share + 1e-9)
        return logits[..., 1].topk(count, dim=0).indices

    def _side_inputs(
        self, matches: Tensor, ratios: Tensor | None, mutuals: Tensor | None
    ) -> list[Tensor]:
        """Return the side inputs that the network takes as channels, each (B, N, 1)."""
        sides = [(self.config.ratio, ratios, "ratios"), (self.config.mutual, mutuals, "mutuals")]
        inputs = [_require(x, name) for use, x, name in sides if use in ("input", "both")]
        if self.config.ratio == "auto":
            known = torch.full_like(matches[..., 0], math.nan) if ratios is None else ratios
            inputs.insert(0, known.where(known.isfinite(), _UNKNOWN_RATIO))
        return [x[..., None] for x in inputs]

    def _normalise(self, matches: Tensor, focals: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the matches in the network's coordinates, and the transforms that lead there."""
        if self.config.fundamental or self.config.hartley:
            return _hartley(matches, focals if self.config.fundamental else None)
        return matches, torch.eye(3, device=matches.device).repeat(len(matches), 2, 1, 1)


def _hartley(matches: Tensor, focals: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Hartley normalisation of (B, N, 4) matches. Return them, and the (B, 2, 3, 3) transforms.

    Each image's points, or with `focals` its pixels, get a mean of 0 and a mean radius of sqrt(2).
    """
    frames = torch.eye(3, device=matches.device).repeat(len(matches), 2, 1, 1)
    points = matches.unflatten(-1, (2, 2))  # (B, N, view, xy)
    centre = points.mean(dim=1, keepdim=True)  # (B, 1, view, xy)
    focals = torch.ones_like(centre) if focals is None else focals[:, None]
    radius = ((points - centre) * focals).norm(dim=-1, keepdim=True).mean(dim=1, keepdim=True)
    scale = focals * math.sqrt(2) / radius.clamp(min=1e-6)  # (B, 1, view, xy)
    frames[..., :2, :2] = scale[:, 0].diag_embed()
    frames[..., :2, 2] = -(scale * centre)[:, 0]
    return ((points - centre) * scale).flatten(-2), frames


def _optional_inputs(*values: Tensor | None) -> list[Input]:
    """Describe those of the ratios, mutual flags and focal lengths that are given."""
    shapes = {"ratios": ("matches",), "mutuals": ("matches",), "focals": ("cameras", "fx and fy")}
    given = zip(shapes.items(), values, strict=True)
    return [Input(name, x, ("...", *shape)) for (name, shape), x in given if x is not None]


def _require(values: Tensor | None, name: str) -> Tensor:
    if values is None:
        raise UserError(f"this model was trained with the matches' {name}, and needs them.")
    return values
