"""Diagonal Gaussians for the latents of variational models."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Gaussian(NamedTuple):
    """Independent normal distributions, one an element."""

    mean: Tensor
    log_var: Tensor

    def draw(self, noise: Tensor) -> Tensor:
        """A reparameterised draw from standard normal `noise`."""
        return torch.addcmul(self.mean, (0.5 * self.log_var).exp(), noise)


def log_softplus(x: Tensor) -> Tensor:
    """log(softplus(x)), finite where the softplus underflows."""
    # Below -15 the result equals x to float32's precision.
    floored = x.clamp(min=-15.0)
    return F.softplus(floored).log() + (x - floored)


def kl(q: Gaussian, p: Gaussian) -> Tensor:
    """KL(q ‖ p) for each element, in closed form."""
    log_ratio = q.log_var - p.log_var
    return 0.5 * (log_ratio.expm1() - log_ratio + (q.mean - p.mean).square() * (-p.log_var).exp())


def kl_at(z: Tensor, q: Gaussian, p: Gaussian) -> Tensor:
    """log q(z) - log p(z) for each element: at a draw from q, an estimate of KL(q ‖ p)."""

    def energy(d: Gaussian) -> Tensor:
        return d.log_var + (z - d.mean).square() * (-d.log_var).exp()

    return 0.5 * (energy(p) - energy(q))
