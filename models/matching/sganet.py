"""SGA-Net (Liao et al., 2023): from matches, most of them wrong, to an essential matrix."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.epipolar import epipolar_distance, weighted_eight_point
from common.errors import UserError
from common.precision import full_precision
from models.matching.blocks import (
    RING,
    Annular,
    BatchNorm,
    ClusterTransformer,
    Fusion,
    GraphAttention,
    PointResBlock,
    gather_points,
    linear_norm,
)
from models.pretrained import Pretrained

SideInputUse = Literal["none", "filter", "input", "both"]
"""What is done with the ratio, or with the mutual flag, of each match."""

_FIT = 8  # matches that determine the matrix


@dataclass(frozen=True)
class SGANetConfig:
    """The defaults are the paper's."""

    width: int = 128
    depth: int = 4
    """Residual blocks on each side of a stage's graph attention."""
    clusters: int = 96
    heads: int = 4
    neighbours: tuple[int, int] = (9, 6)
    """In each stage."""
    keep_share: float = 0.5
    """Of its matches, by each stage."""
    ratio: SideInputUse = "none"
    max_ratio: float = 0.8
    mutual: SideInputUse = "none"
    fundamental: bool = False
    """Work on pixels, centred and scaled, so that the intrinsics do not matter."""
    original_fusion: bool = False
    """Fuse first-stage features of unrelated matches, as the original does and its weights need."""

    def __post_init__(self) -> None:
        if any(count < RING or count % RING for count in self.neighbours):
            raise UserError(f"--neighbours {self.neighbours} must be multiples of {RING}.")
        if self.clusters % self.heads:
            raise UserError(f"--clusters {self.clusters} must be a multiple of --heads.")
        if not 0.05 <= self.keep_share <= 1:
            raise UserError(f"--keep-share is {self.keep_share}, but must be from 0.05 to 1.")

    @property
    def fewest_matches(self) -> int:
        """What it takes to leave each stage its neighbours, and the fit its eight."""
        second = max(self.neighbours[1], math.ceil(_FIT / self.keep_share - 1e-9))
        return max(self.neighbours[0], math.ceil(second / self.keep_share - 1e-9))

    @property
    def needs(self) -> list[str]:
        """Which of `ratios` and `mutuals` must come with the matches."""
        uses = {"ratios": self.ratio, "mutuals": self.mutual}
        return [name for name, use in uses.items() if use != "none"]

    def admitted(self, matches: Tensor, ratios: Tensor | None, mutuals: Tensor | None) -> Tensor:
        """The indices of those of a pair's (n, 4) matches that pass the filters."""
        passes = torch.ones_like(matches[:, 0], dtype=torch.bool)
        if self.ratio in ("filter", "both"):
            passes &= _given(ratios, "ratios") < self.max_ratio
        if self.mutual in ("filter", "both"):
            passes &= _given(mutuals, "mutuals") > 0
        return passes.nonzero()[:, 0]


class InlierLogits(NamedTuple):
    """Logits that some of the matches are right. Both are (batch, n)."""

    logits: Tensor
    indices: Tensor
    """Into the network's input."""


class SGANetOutput(NamedTuple):
    """What the network makes of a batch."""

    verdicts: list[InlierLogits]
    """Local and global of the first stage, the same of the second, and the final one."""
    matrix: Tensor
    """The fit, (batch, 3, 3), of unit norm and either sign, in the coordinates of `frames`."""
    frames: Tensor
    """(batch, 2, 3, 3): from each camera's coordinates to the network's. Identities, unless the
    model fits a fundamental matrix."""


class Estimate(NamedTuple):
    """What the network makes of one pair."""

    essential: Tensor
    """(3, 3), of unit norm and either sign. Its singular values are as fitted."""
    residuals: Tensor
    """Every match's squared symmetric epipolar distance under it."""
    logits: Tensor
    """Every match's final logit; minus infinity for one that was filtered or pruned."""


class Stage(nn.Module):
    """Judges each match by its neighbours, and then by the whole set."""

    def __init__(self, inputs: int, neighbours: int, config: SGANetConfig) -> None:
        super().__init__()
        width = config.width
        self.stem = linear_norm(inputs, width, BatchNorm)
        self.before = nn.Sequential(*(PointResBlock(width, width) for _ in range(config.depth)))
        self.attention = GraphAttention(width, neighbours)
        self.annular = Annular(width, neighbours)
        self.after = nn.Sequential(*(PointResBlock(width, width) for _ in range(config.depth)))
        self.context = ClusterTransformer(width, config.clusters, config.heads)
        self.merge = PointResBlock(2 * width, width)
        self.local_head, self.global_head = nn.Linear(width, 1), nn.Linear(width, 1)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Local and global features, side by side in the channels, and the two logits."""
        with full_precision(x.device):  # 16 bits would blur the coordinates
            x = self.stem(x).relu_()
        local = self.after(self.annular(self.attention(self.before(x))))
        whole = self.merge(torch.cat([local, self.context(local)], dim=-1))
        with full_precision(x.device):  # and would tie the ranking
            logits = [self.local_head(local.float()), self.global_head(whole.float())]
        return torch.cat([local, whole], dim=-1), torch.cat(logits, dim=-1)


class SGANet(Pretrained):
    """Prunes the matches twice, weights the survivors, and fits a matrix to them."""

    task = "matching"
    config_class = SGANetConfig
    config: SGANetConfig

    def __init__(self, config: SGANetConfig) -> None:
        super().__init__()
        self.config = config
        inputs = 4 + sum(use in ("input", "both") for use in (config.ratio, config.mutual))
        self.first = Stage(inputs, config.neighbours[0], config)
        self.second = Stage(inputs + 2, config.neighbours[1], config)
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
        """Takes (batch, n, 4) matches that have passed the filters, and (batch, n) side inputs.

        `focals` is (batch, 2, 2), fx and fy of each camera. Only a fundamental matrix uses it.
        """
        matches, frames = self._conditioned(matches, focals)
        x = torch.cat([matches, *self._side_inputs(ratios, mutuals)], dim=-1).transpose(0, 1)
        everyone = torch.arange(len(x), device=x.device)[:, None].expand(x.shape[:2])

        features0, logits0 = self.first(x)
        kept0 = self._best(logits0)
        hints = logits0.detach().tanh().relu()
        features1, logits1 = self.second(gather_points(torch.cat([x, hints], dim=-1), kept0))
        kept1 = self._best(logits1)
        kept = kept0.gather(0, kept1)

        earlier = gather_points(features0, kept1 if self.config.original_fusion else kept)
        maps = torch.stack(
            [*gather_points(features1, kept1).chunk(2, -1), *earlier.chunk(2, -1)], dim=-1
        )
        logits, log_weights = self.head(self.refine(self.fusion(maps))).float().permute(2, 1, 0)
        # sigmoid(z) exp(r) over its sum, in a form that cannot overflow.
        weights = (F.logsigmoid(logits) + log_weights).softmax(dim=-1)
        matrix = weighted_eight_point(gather_points(x, kept)[..., :4].transpose(0, 1), weights)

        stages = [(logits0, everyone), (logits1, kept0)]
        verdicts = [
            InlierLogits(z.T, indices.T) for both, indices in stages for z in both.unbind(-1)
        ]
        return SGANetOutput([*verdicts, InlierLogits(logits, kept.T)], matrix, frames)

    @torch.no_grad()
    def estimate(
        self,
        matches: Tensor,
        ratios: Tensor | None = None,
        mutuals: Tensor | None = None,
        focals: Tensor | None = None,
    ) -> Estimate:
        """Filter, prune and fit one pair's (n, 4) matches, in normalised camera coordinates."""
        admitted = self.config.admitted(matches, ratios, mutuals)
        if len(admitted) < self.config.fewest_matches:
            passed = f" of {len(matches)} pass its filter" if len(admitted) < len(matches) else ""
            raise UserError(
                f"too few matches: the model needs {self.config.fewest_matches}, and "
                f"{'only' if passed else 'there are'} {len(admitted)}{passed}."
            )
        rows = (
            None if x is None else x[None, admitted].float() for x in (matches, ratios, mutuals)
        )
        out = self(*rows, None if focals is None else focals[None].float())
        with full_precision(matches.device):
            essential = out.frames[0, 1].T @ out.matrix[0] @ out.frames[0, 0]
        essential = essential / essential.norm()
        logits = essential.new_full((len(matches),), -math.inf)
        logits[admitted[out.verdicts[-1].indices[0]]] = out.verdicts[-1].logits[0]
        return Estimate(essential, epipolar_distance(matches.float(), essential), logits)

    def _best(self, logits: Tensor) -> Tensor:
        count = int(len(logits) * self.config.keep_share + 1e-9)
        return logits[..., 1].topk(count, dim=0).indices

    def _side_inputs(self, ratios: Tensor | None, mutuals: Tensor | None) -> list[Tensor]:
        sides = [(self.config.ratio, ratios, "ratios"), (self.config.mutual, mutuals, "mutuals")]
        return [_given(x, name)[..., None] for use, x, name in sides if use in ("input", "both")]

    def _conditioned(self, matches: Tensor, focals: Tensor | None) -> tuple[Tensor, Tensor]:
        """Hartley's normalisation of the pixels: centred, with a mean radius of the root of 2."""
        frames = torch.eye(3, device=matches.device).repeat(len(matches), 2, 1, 1)
        if not self.config.fundamental:
            return matches, frames
        points = matches.unflatten(-1, (2, 2))  # (batch, n, view, xy)
        centre = points.mean(dim=1, keepdim=True)
        focals = torch.ones_like(centre) if focals is None else focals[:, None]
        radius = ((points - centre) * focals).norm(dim=-1, keepdim=True).mean(dim=1, keepdim=True)
        scale = focals * math.sqrt(2) / radius.clamp(min=1e-6)
        frames[..., :2, :2] = scale[:, 0].diag_embed()
        frames[..., :2, 2] = -(scale * centre)[:, 0]
        return ((points - centre) * scale).flatten(-2), frames


def _given(values: Tensor | None, name: str) -> Tensor:
    if values is None:
        raise UserError(f"this model was trained with the matches' {name}, and needs them.")
    return values
