"""Optional inputs that say how well each match agrees with its neighbours, whatever their rotation.

Inliers that lie close together are related by nearly one affine map, which classical filters such
as AdaLAM rely on. A small network is slow to learn that from coordinates.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from common.precision import full_precision
from models.matching.blocks import gather_points, nearest_neighbours

CONSISTENCY_CHANNELS = 6

_NEIGHBOURS = 12
_BASES = 8  # every two of this many nearest neighbours propose an affine map
_TOLERANCES = (0.04, 0.16)  # of a neighbour's transfer error, relative to its distance
_TINY = 1e-5  # keypoints whose squared distance is less than this are the same


@torch.no_grad()
def local_consistency(matches: Tensor) -> Tensor:
    """Map (N, B, 4) matches, in Hartley's normalised coordinates, to (N, B, 6) features.

    They are the support of the best local affine map at two tolerances, the distances to a near
    and to a far neighbour, and the cosine and sine of that map's rotation.
    """
    with full_precision(matches.device):
        ranks = nearest_neighbours(matches, min(len(matches), _NEIGHBOURS + 1))[:, 1:]
        offsets = gather_points(matches, ranks.movedim(1, 0)) - matches  # (K, N, B, 4)
        x, y, u, v = offsets.movedim(-1, 0).contiguous()  # x, y in one image, and u, v in the other
        near_first, near_second = x * x + y * y, u * u + v * v
        squared = near_first + near_second
        # A repeated match, or one that shares a keypoint with the centre, is no evidence.
        is_new = (offsets - offsets.roll(1, dims=0)).square().sum(dim=-1) > _TINY
        counts = is_new & (near_first.minimum(near_second) > _TINY)

        # The map (a b; c d) that takes neighbours i and j from one image to the other: (H, N, B).
        bases = min(_BASES, len(x))
        i, j = torch.triu_indices(bases, bases, 1, device=x.device)
        determinant = x[i] * y[j] - x[j] * y[i]
        inverse = 1 / determinant.where(determinant.abs() > 1e-9, 1e-9)
        a, c = ((w[i] * y[j] - w[j] * y[i]) * inverse for w in (u, v))
        b, d = ((w[j] * x[i] - w[i] * x[j]) * inverse for w in (u, v))
        area = a * d - b * c
        is_plausible = (area > 0.04) & (area < 25) & (a * a + b * b + c * c + d * d < 5 * area)
        is_plausible &= counts[i] & counts[j]

        # Each map's relative transfer error at every neighbour: (H, K, N, B).
        errors = torch.addcmul(-u, a[:, None], x).addcmul_(b[:, None], y).square_()
        errors += torch.addcmul(-v, c[:, None], x).addcmul_(d[:, None], y).square_()
        errors = errors.div_(squared + 10 * _TINY).masked_fill_(~counts, 1)
        features = []
        for tolerance in _TOLERANCES:
            support = (tolerance**2 - errors).relu_().sum(dim=1) / tolerance**2 - 2  # less i and j
            support, best = support.where(is_plausible, 0).max(dim=0)
            features.append(support.relu().log1p())
        features += [(squared[rank] + _TINY).log() / 4 + 0.5 for rank in (2, -1)]
        rotation = torch.stack([w.gather(0, best[None])[0] for w in (a + d, c - b)], dim=-1)
        rotation = F.normalize(rotation, dim=-1) * features[1][..., None].clamp(max=1)
        return torch.cat([torch.stack(features, dim=-1), rotation], dim=-1)
