"""Epipolar geometry of two views, in PyTorch.

A match is (u1, v1, u2, v2) in normalised camera coordinates. A pose maps points from the first
camera to the second, X2 = R X1 + t, and true matches satisfy (u2, v2, 1) E (u1, v1, 1)' = 0.
"""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from common.precision import full_precision

_PLANES = 64  # number of epipolar planes in the coarse search


def homogeneous(points: Tensor) -> Tensor:
    """Convert (..., 2) points to (..., 3) homogeneous coordinates."""
    return F.pad(points, (0, 1), value=1.0)


def essential_from_pose(rotation: Tensor, translation: Tensor) -> Tensor:
    """Return the essential matrix E = [t]x R of (..., 3, 3) rotations and (..., 3) translations."""
    return torch.linalg.cross(translation[..., None], rotation, dim=-2)


def epipolar_distance(matches: Tensor, matrix: Tensor) -> Tensor:
    """Return the squared symmetric epipolar distance of each match, (..., n).

    `matches` is (..., n, 4), and `matrix` is a (..., 3, 3) essential or fundamental matrix.
    """
    with full_precision(matches.device):
        first, second = homogeneous(matches[..., :2]), homogeneous(matches[..., 2:])
        in_second, in_first = first @ matrix.mT, second @ matrix
    scales = (line[..., :2].square().sum(-1) + 1e-15 for line in (in_first, in_second))
    return (second * in_second).sum(-1).square() * sum(1 / scale for scale in scales)


def weighted_eight_point(matches: Tensor, weights: Tensor) -> Tensor:
    """Fit the unit-norm (batch, 3, 3) matrix that minimises the weighted algebraic error.

    If the matches are degenerate, the result is one of the solutions and its gradient stays finite.
    """
    first, second = (homogeneous(points) for points in _to_float64(matches).chunk(2, dim=-1))
    rows = (second[..., :, None] * first[..., None, :]).flatten(-2)
    moments = rows.mT @ (_to_float64(weights)[..., None] * rows)
    values, vectors = torch.linalg.eigh(moments.detach().nan_to_num(0, 0, 0))

    # The backward pass of eigh divides by the gap between every pair of eigenvalues, which may be
    # zero. Instead, add a second-order perturbation whose value is zero and whose derivatives are
    # those of the first eigenvector alone, without the directions that no match constrains.
    solution, others = vectors[..., :1], vectors[..., 1:]
    gaps = values[..., 1:] - values[..., :1]
    inverse = torch.where(gaps > 1e-12 * values[..., -1:], 1 / gaps, 0)
    change = moments - moments.detach()
    linear = -others @ (inverse[..., None] * (others.mT @ change @ solution))
    pull = change @ linear - linear * (solution.mT @ change @ solution)
    quadratic = -others @ (inverse[..., None] * (others.mT @ pull))
    solution = solution + linear + quadratic - solution * (linear.mT @ linear) / 2
    return _back_to(solution.reshape(-1, 3, 3), matches)


@torch.no_grad()
def virtual_matches(matrix: Tensor) -> Tensor:
    """Return 400 matches that fit each rank-2 matrix exactly, as (batch, 400, 4).

    Each match starts as the same point of a 20x20 grid in both views, and is moved as little as
    possible: Hartley and Sturm's correction. A search over the angle of the epipolar plane finds
    the same minimum as the roots of their polynomial, and can be batched.
    """
    left, singular_values, right = torch.linalg.svd(_to_float64(matrix))
    right = singular_values[..., None] * right
    counting = partial(torch.arange, dtype=left.dtype, device=left.device)
    # The epipolar plane at a given angle meets each image in a line cos(angle) a + sin(angle) b.
    pencils = [torch.stack([right[:, 1], -right[:, 0]], dim=1), left.mT[:, :2]]
    ticks = counting(-10, 10) / 10
    grid = torch.cartesian_prod(ticks, ticks).flip(-1)

    def corrections(angles: Tensor) -> Tensor:
        """Return the grid points' offsets to the lines at (batch, 400 or 1, tries) angles."""
        cos_sin = torch.stack([angles.cos(), angles.sin()], dim=-1)
        lines = torch.stack([cos_sin @ pencil[:, None] for pencil in pencils], dim=-2)
        a, b, c = lines.unbind(-1)
        u, v = grid.mT[..., None, None]
        offsets = (a * u + b * v + c) / (a * a + b * b + 1e-300)
        return -offsets[..., None] * lines[..., :2]

    def cost(angles: Tensor) -> Tensor:
        return corrections(angles).square().sum((-2, -1))

    # Search a coarse set of angles, then refine the best one by fitting ever narrower parabolas.
    spacing = math.pi / _PLANES
    planes = (counting(_PLANES) + 0.5) * spacing
    angle = planes[cost(planes.expand(len(left), 1, -1)).argmin(-1)]
    for step in (spacing / 4, spacing / 20, spacing / 200, spacing / 2000):
        probes = angle[..., None] + step * counting(-1, 2)
        before, here, after = cost(probes).unbind(-1)
        shift = step * (before - after) / (2 * (before - 2 * here + after).abs() + 1e-300)
        angle = angle + shift.clamp(-spacing, spacing)
    return _back_to((grid[:, None] + corrections(angle[..., None])[:, :, 0]).flatten(-2), matrix)


def _to_float64(x: Tensor) -> Tensor:
    """Cast to float64, which autocast leaves alone. MPS has no float64, so it uses the CPU."""
    return (x.cpu() if x.is_mps else x).double()


def _back_to(x: Tensor, like: Tensor) -> Tensor:
    """Cast, and only then move: in one call, the backward pass would ask MPS for float64."""
    return x.to(like.dtype).to(like.device)
