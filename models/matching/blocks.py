"""Building blocks of SGA-Net: context norm, graph attention, the cluster transformer and fusion.

Each match is a point. Point features are (N, B, C): N points, B image pairs and C channels. Edge
features are (K, N, B, C), for the K neighbour ranks, nearest first.
"""

from functools import reduce
from itertools import cycle
from typing import cast

import torch
from einops import einsum, rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from common.precision import full_precision
from common.private_apis import has_hooks
from models.fast_paths import is_eager_cpu
from models.layers import SyncedBatchNorm
from models.matching.fast_paths import (
    Edges,
    add,
    embed_each,
    fused_context_batch_norm,
    per_rank,
    relu,
    twice_differentiable,
)

RING_SIZE = 3
"""Number of neighbours, of consecutive rank, in one ring of the annular convolution."""
_KNN_CHUNK = 512  # rows of the distance matrix that are in memory at a time


class BatchNorm(SyncedBatchNorm):
    """Batch norm for channels-last features, with statistics over all the other axes."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(0, -2)).view_as(x)


class ContextNorm(BatchNorm):
    """Context normalisation (Yi et al., 2018) of (N, ..., B, C) features, followed by batch norm.

    Context norm standardises each channel over the points of one image pair.
    """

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

    def together(self, pieces: Edges) -> Edges:
        """Normalise edges, with statistics over all the neighbour ranks."""
        if isinstance(pieces, Tensor):
            return self(pieces)
        if has_hooks(self):
            return [x.clone() for x in self(torch.stack(pieces))]
        fused = fused_context_batch_norm(pieces, self, self.context_eps)
        return list(fused) if fused else [x.clone() for x in self.forward(torch.stack(pieces))]


def linear_norm(inputs: int, outputs: int, norm: type[BatchNorm] = ContextNorm) -> nn.Sequential:
    """Build a per-point linear layer followed by a norm, which makes a bias redundant."""
    return nn.Sequential(nn.Linear(inputs, outputs, bias=False), norm(outputs))


def _apply_to_edges(layers: nn.Sequential, edges: Edges) -> Edges:
    """Apply a `linear_norm` to edge features, with statistics over all the neighbour ranks."""
    if isinstance(edges, Tensor):
        return layers(edges)
    if has_hooks(layers):
        return [edge.clone() for edge in layers(torch.stack(edges))]
    linear, norm = layers
    return cast(ContextNorm, norm).together(per_rank(linear, edges))


class PointResBlock(nn.Module):
    """A residual block of two `linear_norm` layers. The skip is projected if the width changes."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first, self.second = linear_norm(inputs, outputs), linear_norm(outputs, outputs)
        self.skip = nn.Linear(inputs, outputs) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        residual = self.second(relu(self.first(x)))  # (N, B, outputs)
        return (residual + self.skip(x)).relu_()


@torch.no_grad()
def nearest_neighbours(x: Tensor, count: int) -> Tensor:
    """Find each point's nearest neighbours in feature space, as (N, count, B) indices.

    They are sorted nearest first, so each point's first neighbour is the point itself.
    """
    with full_precision(x.device):
        x = x.float().transpose(0, 1)  # (B, N, C)
        # Rank by 2 x.y - |y|^2, which is the negative squared distance plus a constant, |x|^2.
        norms = -x.square().sum(-1)[:, None]  # (B, 1, N)
        parts = [x] if torch.compiler.is_compiling() else x.split(_KNN_CHUNK, dim=1)
        found = [torch.baddbmm(norms, part, x.mT, alpha=2).topk(count).indices for part in parts]
    return rearrange(torch.cat(found, dim=1), "b n k -> n k b")


def _flat_indices(indices: Tensor) -> Tensor:
    """Convert (..., B) point indices to rows of the features flattened to (N * B, C)."""
    batch = indices.shape[-1]
    return indices * batch + torch.arange(batch, device=indices.device)


def gather_points(x: Tensor, indices: Tensor) -> Tensor:
    """Select points of (N, B, C) features by (..., B) indices, giving (..., B, C)."""
    return F.embedding(_flat_indices(indices), x.flatten(0, 1))


def gather_neighbours(x: Tensor, ranks: Tensor) -> Edges:
    """`gather_points` for (K, N, B) neighbour indices, in the form that suits the device."""
    return embed_each(_flat_indices(ranks), x.flatten(0, 1))


class GraphAttention(nn.Module):
    """Sparse graph attention on the k-nearest-neighbour graph, from point to edge features.

    The edge from a point x to its neighbour y starts as [x, x - y]. The attention is a
    squeeze-and-excitation gate over the neighbour ranks.
    """

    def __init__(self, width: int, neighbours: int) -> None:
        super().__init__()
        self.neighbours = neighbours
        self.edge, self.edge_norm = nn.Linear(2 * width, width, bias=False), ContextNorm(width)
        self.summary = linear_norm(width, width)
        self.gate = nn.Sequential(
            nn.Linear(neighbours, neighbours // RING_SIZE),
            nn.ReLU(),
            nn.Linear(neighbours // RING_SIZE, neighbours),
            nn.Sigmoid(),
        )
        self.widen = linear_norm(width, 2 * width)

    def forward(self, x: Tensor) -> Edges:
        ranks = nearest_neighbours(x, self.neighbours).movedim(1, 0)  # (K, N, B)
        edges = per_rank(relu, self.edge_norm.together(self._embed_edges(x, ranks)))  # (K, N, B, C)

        # Squeeze by averaging over the points, then compute a gate for each rank and channel.
        summary = _apply_to_edges(self.summary, edges)
        summary = per_rank(lambda edge: relu(edge).sum(dim=-3) / len(x), summary)  # (K, B, C)
        gates = self.gate(rearrange(summary, "k b c -> b c k").contiguous())
        gates = rearrange(gates, "b c k -> k 1 b c").contiguous()
        edges = _apply_to_edges(self.widen, per_rank(torch.mul, edges, gates))  # (K, N, B, 2C)

        # The skip connection adds the raw edge, [x, x - y] = [x, x] + [0, -y].
        centre = torch.cat([x, x], dim=-1)  # (N, B, 2C)
        negated = gather_neighbours(F.pad(-x, (x.shape[-1], 0)), ranks)  # (K, N, B, 2C)
        return per_rank(
            lambda edge, y: add(edge.to(x.dtype), centre).add_(y).relu_(), edges, negated
        )

    def _embed_edges(self, x: Tensor, ranks: Tensor) -> Edges:
        """Apply the layer `edge` to [x, x - y] for each neighbour y, giving (K, N, B, C)."""
        if has_hooks(self.edge):
            y = gather_points(x, ranks)  # (K, N, B, C)
            edges = self.edge(torch.cat([x.expand_as(y), x - y], dim=-1))
            return list(edges) if is_eager_cpu(x) else edges
        # P x + Q (x - y) = (P + Q) x - Q y, which takes two matmuls per point, not one per edge.
        p, q = self.edge.weight.chunk(2, dim=1)
        as_centre, as_neighbour = F.linear(x, p + q), F.linear(x, -q)  # (N, B, C) each
        return per_rank(lambda y: add(y, as_centre), gather_neighbours(as_neighbour, ranks))


class AnnularConv(nn.Module):
    """Annular convolution, from edge features to point features: within each ring, then across."""

    def __init__(self, width: int, neighbours: int) -> None:
        super().__init__()
        self.within = linear_norm(RING_SIZE * 2 * width, width, BatchNorm)
        self.across = linear_norm(neighbours // RING_SIZE * width, width, BatchNorm)

    def forward(self, edges: Edges) -> Tensor:
        x = relu(self._within_rings(edges))  # (N, B, K / RING, C)
        return relu(self.across(x.flatten(2)))  # (N, B, C)

    def _within_rings(self, edges: Edges) -> Tensor:
        if isinstance(edges, Tensor) or has_hooks(self.within):
            joined = rearrange(edges, "(rings k) n b c -> n b rings (k c)", k=RING_SIZE)
            return self.within(joined)
        # A linear layer on a ring's concatenated edges equals a sum of one linear layer per edge.
        linear, norm = self.within
        weights = cycle(cast(Tensor, linear.weight).chunk(RING_SIZE, dim=1))
        terms = list(map(F.linear, edges, weights))  # K of (N, B, C), from K of (N, B, 2C)
        rings = [
            reduce(Tensor.add, terms[i : i + RING_SIZE]) for i in range(0, len(terms), RING_SIZE)
        ]
        return norm(torch.stack(rings, dim=2))


class ClusterTransformer(nn.Module):
    """Global context: pools the points into soft clusters, applies a transformer, and unpools."""

    def __init__(self, width: int, clusters: int, heads: int) -> None:
        super().__init__()
        # Pooling's softmax over the points would cancel a bias, so only unpooling has one.
        self.pool, self.unpool = (
            nn.Sequential(ContextNorm(width, 1e-3), nn.ReLU(), nn.Linear(width, clusters, bias))
            for bias in (False, True)
        )
        self.layer = nn.TransformerEncoderLayer(clusters, heads, 2 * clusters, 0, batch_first=True)
        attention = self.layer.self_attn
        for tensor in (attention.in_proj_weight, attention.in_proj_bias, attention.out_proj.bias):
            nn.init.uniform_(tensor, -(clusters**-0.5), clusters**-0.5)  # as nn.Linear does

    def forward(self, x: Tensor) -> Tensor:
        assignment = self.pool(x).softmax(dim=0)  # (N, B, clusters), normalised over the points
        pooled = einsum(x, assignment, "n b c, n b k -> b c k")
        # The transformer's tokens are the channels, not the clusters.
        pooled = pooled + twice_differentiable(self.layer, pooled)
        assignment = self.unpool(x).softmax(dim=-1)  # now normalised over the clusters
        return einsum(assignment, pooled, "n b k, b c k -> n b c")


class Fusion(nn.Module):
    """Fuses four feature maps into one, from (N, B, C, 4) to (N, B, C).

    A mixer is a linear layer, batch norm and a second linear layer, all along the last axis. Four
    mixers run in parallel, and a fifth combines their outputs.
    """

    def __init__(self) -> None:
        super().__init__()
        self.mixers = linear_norm(4, 16, BatchNorm)  # the four mixers' first layers, as one
        # The four mixers' second layers, one in each row.
        self.weight = nn.Parameter(torch.empty(4, 4).uniform_(-0.5, 0.5))
        self.bias = nn.Parameter(torch.empty(4).uniform_(-0.5, 0.5))
        self.last = nn.Sequential(*linear_norm(4, 2, BatchNorm), nn.Linear(2, 1))

    def forward(self, maps: Tensor) -> Tensor:
        if self.training or has_hooks(self.mixers, self.last):
            return self._mix(maps)
        # With running statistics and no activation the whole module is affine, so its values at
        # the four unit vectors and at zero determine it.
        with full_precision(maps.device):
            values = self._mix(torch.eye(5, 4, device=maps.device))  # (5,)
        return maps @ (values[:4] - values[4]) + values[4]

    def _mix(self, maps: Tensor) -> Tensor:
        hidden = self.mixers(maps)  # (..., 16)
        mixed = F.linear(hidden, torch.block_diag(*self.weight), self.bias)  # (..., 4)
        return self.last(mixed).squeeze(-1)
