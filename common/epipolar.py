"""Two-view geometry in torch.

A match is (u1, v1, u2, v2) in normalised camera coordinates. A pose maps points from the first
camera to the second, X2 = R X1 + t, and true matches satisfy (u2, v2, 1) E (u1, v1, 1)' = 0.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from common.precision import full_precision

_PLANES = 64  # epipolar planes that are tried before the best is refined


def homogeneous(points: Tensor) -> Tensor:
    """(..., 2) to (..., 3)."""
    return F.pad(points, (0, 1), value=1.0)


def essential_from_pose(rotation: Tensor, translation: Tensor) -> Tensor:
    """The cross product of t with each column of R, for (..., 3, 3) and (..., 3)."""
    return torch.linalg.cross(translation[..., None], rotation, dim=-2)


def epipolar_distance(matches: Tensor, matrix: Tensor) -> Tensor:
    """The squared symmetric distance of (..., n, 4) matches from the lines of (..., 3, 3)."""
    with full_precision(matches.device):
        first, second = homogeneous(matches[..., :2]), homogeneous(matches[..., 2:])
        in_second, in_first = first @ matrix.mT, second @ matrix
    scales = (line[..., :2].square().sum(-1) + 1e-15 for line in (in_first, in_second))
    return (second * in_second).sum(-1).square() * sum(1 / scale for scale in scales)


def weighted_eight_point(matches: Tensor, weights: Tensor) -> Tensor:
    """The matrix of unit norm with the least weighted algebraic error, (batch, 3, 3).

    Where the matches leave it open, it is one of the solutions, and its gradient is still finite.
    """
    first, second = (homogeneous(points) for points in _precise(matches).chunk(2, dim=-1))
    rows = (second[..., :, None] * first[..., None, :]).flatten(-2)
    moments = rows.mT @ (_precise(weights)[..., None] * rows)
    values, vectors = torch.linalg.eigh(moments.detach().nan_to_num(0, 0, 0))

    # Autograd would divide by the gap between any two eigenvalues. This term is zero, and its
    # gradient is that of the first eigenvector alone, less the directions that are left open.
    solution, others = vectors[..., :1], vectors[..., 1:]
    gaps = values[..., 1:] - values[..., :1]
    inverse = torch.where(gaps > 1e-12 * values[..., -1:], 1 / gaps, 0)
    change = others.mT @ (moments - moments.detach()) @ solution
    solution = solution - others @ (inverse[..., None] * change)
    return solution.reshape(-1, 3, 3).to(matches)


@torch.no_grad()
def virtual_matches(matrix: Tensor) -> Tensor:
    """400 exact matches for each matrix of rank 2, (batch, 400, 4).

    Each is a point of a 20x20 grid, taken for both views and moved as little as it takes. That is
    Hartley and Sturm's correction. Searching the angle of the epipolar plane finds the same minimum
    as the roots of their polynomial, and does so for a whole batch at once.
    """
    left, scales, right = torch.linalg.svd(_precise(matrix))
    right = scales[..., None] * right
    # The plane at an angle meets each view in the line cos(angle) * a + sin(angle) * b.
    pencils = [torch.stack([right[:, 1], -right[:, 0]], dim=1), left.mT[:, :2]]
    side = torch.arange(-10, 10).to(left) / 10
    grid = torch.cartesian_prod(side, side).flip(-1)

    def moves(angles: Tensor) -> Tensor:
        """From each point to the lines at its (batch, 400 or 1, tries) angles."""
        turn = torch.stack([angles.cos(), angles.sin()], dim=-1)
        lines = torch.stack([turn @ pencil[:, None] for pencil in pencils], dim=-2)
        a, b, c = lines.unbind(-1)
        u, v = grid.mT[..., None, None]
        offsets = (a * u + b * v + c) / (a * a + b * b + 1e-300)
        return -offsets[..., None] * lines[..., :2]

    def cost(angles: Tensor) -> Tensor:
        return moves(angles).square().sum((-2, -1))

    spacing = math.pi / _PLANES
    planes = (torch.arange(_PLANES).to(left) + 0.5) * spacing
    angle = planes[cost(planes.expand(len(left), 1, -1)).argmin(-1)]
    for reach in (spacing / 4, spacing / 20, spacing / 200, spacing / 2000):  # fit a parabola
        before, here, after = cost(angle[..., None] + left.new_tensor([-reach, 0, reach])).unbind(
            -1
        )
        shift = reach * (before - after) / (2 * (before - 2 * here + after).abs() + 1e-300)
        angle = angle + shift.clamp(-spacing, spacing)
    return (grid[:, None] + moves(angle[..., None])[:, :, 0]).flatten(-2).to(matrix)


def _precise(x: Tensor) -> Tensor:
    """In float64, which autocast leaves alone. Apple's GPUs have none."""
    return (x.cpu() if x.is_mps else x).double()
