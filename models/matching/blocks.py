"""The norms of SGA-Net, on (points, ..., batch, channels)."""

from collections.abc import Sequence
from functools import reduce
from itertools import cycle
from typing import cast

import torch
from einops import einsum, rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from common.precision import full_precision
from models.fast_paths import embed_each, fused_context_batch_norm
from models.layers import SyncedBatchNorm

RING = 3
"""Neighbours of consecutive rank that the annular convolution takes together."""
_AT_ONCE = 512  # points whose distances to all others are held


class BatchNorm(SyncedBatchNorm):
    """Over every axis but the last."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(0, -2)).view_as(x)


class ContextNorm(BatchNorm):
    """Standardises each channel over the points of one pair (Yi et al., 2018). Then batch norm."""

    def __init__(self, channels: int, context_eps: float = 1e-5) -> None:
        super().__init__(channels)
        self.context_eps = context_eps

    def forward(self, x: Tensor) -> Tensor:
        fused = fused_context_batch_norm([x], self, self.context_eps)
        if fused is not None:
            return fused[0]
        # Context norm is batch norm with a separate column for each channel of each image pair.
        columns = x.flatten(-2).flatten(0, -2).contiguous()  # (all points, B * C)
        columns = F.batch_norm(columns, None, None, training=True, eps=self.context_eps)
        return super().forward(columns.view_as(x))

    def together(self, pieces: list[Tensor]) -> Sequence[Tensor]:
        """Normalise tensors of one shape as if stacked. The outputs may be modified in place."""
        fused = fused_context_batch_norm(pieces, self, self.context_eps)
        if fused is not None:
            return fused
        return [x.clone() for x in self.forward(torch.stack(pieces))]


def linear_norm(inputs: int, outputs: int, norm: type[BatchNorm] = ContextNorm) -> nn.Sequential:
    """A linear map of each point, normalised."""
    return nn.Sequential(nn.Linear(inputs, outputs, bias=False), norm(outputs))


def _through(layers: nn.Sequential, edges: list[Tensor]) -> list[Tensor]:
    """A `unit` of all ranks' edges."""
    linear, norm = layers
    return list(cast(ContextNorm, norm).together([linear(edge) for edge in edges]))


class PointResBlock(nn.Module):
    """Two units and a skip, which is projected only if the width changes."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first, self.second = linear_norm(inputs, outputs), linear_norm(outputs, outputs)
        self.skip = nn.Linear(inputs, outputs) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu_()) + self.skip(x)).relu_()


@torch.no_grad()
def nearest_neighbours(x: Tensor, count: int) -> Tensor:
    """(points, count, batch) indices, nearest first, so that each point's first is itself."""
    with full_precision(x.device):
        x = x.float().transpose(0, 1)
        # Less the point's own squared norm, this is the negative squared distance.
        norms = -x.square().sum(-1)[:, None]
        parts = [x] if torch.compiler.is_compiling() else x.split(_AT_ONCE, dim=1)
        found = [torch.baddbmm(norms, part, x.mT, alpha=2).topk(count).indices for part in parts]
    return rearrange(torch.cat(found, dim=1), "b n k -> n k b")


def _flat_indices(indices: Tensor) -> Tensor:
    """Convert (..., B) point indices to rows of the features flattened to (N * B, C)."""
    batch = indices.shape[-1]
    return indices * batch + torch.arange(batch, device=indices.device)


def gather_points(x: Tensor, indices: Tensor) -> Tensor:
    """Select points of (N, B, C) features by (..., B) indices, giving (..., B, C)."""
    return F.embedding(_flat_indices(indices), x.flatten(0, 1))


def gather_neighbours(x: Tensor, ranks: Tensor) -> Sequence[Tensor]:
    """`[gather_points(x, rank) for rank in ranks]`, for (K, N, B) neighbour indices."""
    return embed_each(_flat_indices(ranks), x.flatten(0, 1))


class GraphAttention(nn.Module):
    """Edge features [point, point - neighbour], with a learned gate for each rank of neighbour."""

    def __init__(self, width: int, neighbours: int) -> None:
        super().__init__()
        self.neighbours = neighbours
        self.edge, self.edge_norm = nn.Linear(2 * width, width, bias=False), ContextNorm(width)
        self.summary = linear_norm(width, width)
        self.gate = nn.Sequential(
            nn.Linear(neighbours, neighbours // RING),
            nn.ReLU(),
            nn.Linear(neighbours // RING, neighbours),
            nn.Sigmoid(),
        )
        self.widen = linear_norm(width, 2 * width)

    def forward(self, x: Tensor) -> list[Tensor]:
        ranks = nearest_neighbours(x, self.neighbours).movedim(1, 0)
        # P x + Q (x - y) = (P + Q) x - Q y: two products a point, in place of one an edge.
        p, q = self.edge.weight.chunk(2, dim=1)
        own, theirs = F.linear(x, p + q), F.linear(x, -q)
        edges = [neighbour.add_(own) for neighbour in gather_neighbours(theirs, ranks)]
        edges = [edge.relu_() for edge in self.edge_norm.together(edges)]

        summary = [edge.relu_().sum(dim=0) / len(x) for edge in _through(self.summary, edges)]
        gates = self.gate(torch.stack(summary, dim=-1)).movedim(-1, 0).contiguous()
        edges = _through(self.widen, [edge * gate for edge, gate in zip(edges, gates, strict=True)])
        twice, minus = torch.cat([x, x], dim=-1), F.pad(-x, (x.shape[-1], 0))
        return [
            edge.to(x.dtype).add_(twice).add_(neighbour).relu_()
            for edge, neighbour in zip(edges, gather_neighbours(minus, ranks), strict=True)
        ]


class Annular(nn.Module):
    """From edges back to points: over each ring of neighbours, then over the rings."""

    def __init__(self, width: int, neighbours: int) -> None:
        super().__init__()
        self.within = linear_norm(RING * 2 * width, width, BatchNorm)
        self.across = linear_norm(neighbours // RING * width, width, BatchNorm)

    def forward(self, edges: list[Tensor]) -> Tensor:
        # A linear map of a ring's edges side by side is a sum of one map of each.
        linear, norm = self.within
        weights = cycle(cast(Tensor, linear.weight).chunk(RING, dim=1))
        terms = list(map(F.linear, edges, weights))
        rings = [reduce(Tensor.add, terms[i : i + RING]) for i in range(0, len(terms), RING)]
        return self.across(norm(torch.stack(rings, dim=2)).relu_().flatten(2)).relu_()


class ClusterTransformer(nn.Module):
    """Pools the points into soft clusters, relates those, and hands the result back."""

    def __init__(self, width: int, clusters: int, heads: int) -> None:
        super().__init__()
        # A softmax over the points removes a bias, and one over the clusters does not.
        self.pool, self.unpool = (
            nn.Sequential(ContextNorm(width, 1e-3), nn.ReLU(), nn.Linear(width, clusters, bias))
            for bias in (False, True)
        )
        self.layer = nn.TransformerEncoderLayer(clusters, heads, 2 * clusters, 0, batch_first=True)
        attention = self.layer.self_attn
        for tensor in (attention.in_proj_weight, attention.in_proj_bias, attention.out_proj.bias):
            nn.init.uniform_(tensor, -(clusters**-0.5), clusters**-0.5)  # as in a Linear

    def forward(self, x: Tensor) -> Tensor:
        pooled = einsum(x, self.pool(x).softmax(dim=0), "n b c, n b k -> b c k")
        pooled = pooled + self.layer(pooled)  # the tokens are the channels, not the clusters
        return einsum(self.unpool(x).softmax(dim=-1), pooled, "n b k, b c k -> n b c")


class Fusion(nn.Module):
    """Mixes four feature maps, stacked on the last axis, by four mixers and then a fifth."""

    def __init__(self) -> None:
        super().__init__()
        self.mixers = linear_norm(4, 16, BatchNorm)  # the four side by side
        self.weight = nn.Parameter(torch.empty(4, 4).uniform_(-0.5, 0.5))
        self.bias = nn.Parameter(torch.empty(4).uniform_(-0.5, 0.5))
        self.last = nn.Sequential(*linear_norm(4, 2, BatchNorm), nn.Linear(2, 1))

    def forward(self, maps: Tensor) -> Tensor:
        if self.training:
            return self._mix(maps)
        # With fixed statistics and no activation, it is affine: its values at 5 points give it.
        with full_precision(maps.device):
            values = self._mix(torch.eye(5, 4, device=maps.device))
        return maps @ (values[:4] - values[4]) + values[4]

    def _mix(self, maps: Tensor) -> Tensor:
        mixed = F.linear(self.mixers(maps), torch.block_diag(*self.weight), self.bias)
        return self.last(mixed).squeeze(-1)
