"""The spatial Gaussian mixture of slots: its likelihood, and closed forms of its gradients.

Everything here is float32 under any precision, because a mask's gradient can overflow fp16.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Slots(NamedTuple):
    """Decoded slots. The last four axes are (K, channels, H, W), and any may come before them."""

    colours: Tensor
    """The mean colour that each slot gives each pixel, (..., K, 3, H, W)."""
    logits: Tensor
    """The mask logits, (..., K, 1, H, W)."""

    @property
    def masks(self) -> Tensor:
        """The mixture weights, (..., K, 1, H, W), which sum to 1 over the slots."""
        return self.logits.softmax(dim=-4)

    @property
    def image(self) -> Tensor:
        """The mask-weighted sum of the slots' colours, (..., 3, H, W), not clamped."""
        return (self.masks * self.colours).sum(dim=-4)

    @property
    def labels(self) -> Tensor:
        """The segmentation, (..., H, W): the index of the slot with the largest mask."""
        return self.logits.squeeze(-3).max(dim=-3).indices


def _normalise(maps: Tensor) -> Tensor:
    """Normalise each slot's maps. Unlike layer norm, epsilon is added to the standard deviation."""
    centred = maps - maps.mean(dim=(-3, -2, -1), keepdim=True)
    return centred / (centred.square().mean(dim=(-3, -2, -1), keepdim=True).sqrt() + 1e-5)


class Mixture:
    """The likelihood of (..., 3, H, W) `images` under `slots`."""

    def __init__(
        self, slots: Slots, images: Tensor, sigma: Tensor, floor: float, joint: bool = False
    ) -> None:
        """`sigma` holds (K, 1, 1, 1) standard deviations, and `floor` is added to each mask.

        With `joint`, one slot explains a whole pixel. Otherwise each channel is its own mixture.
        """
        self.slots, self.masks, self._floor = slots, slots.masks, floor
        self._images, self._sigma = images.unsqueeze(-4), sigma
        self._residual = (self._images - slots.colours) / sigma  # (..., K, 3, H, W)
        # log p(x | slot), then log p(x, slot), then log p(x), for each pixel and channel.
        self._log_prob = -0.5 * self._residual.square() - (sigma * math.sqrt(2 * math.pi)).log()
        if joint:
            self._log_prob = self._log_prob.sum(dim=-3, keepdim=True)
        self._log_joint = (self.masks + floor).log() + self._log_prob
        self._log_mixture = self._log_joint.logsumexp(dim=-4, keepdim=True)  # (..., 1, 3, H, W)

    @property
    def nll(self) -> Tensor:
        """The negative log-likelihood of each image, constant included."""
        return -self._log_mixture.sum(dim=(-4, -3, -2, -1))

    @torch.no_grad()
    def gradients(self, weight: float) -> tuple[Slots, Tensor]:
        """The gradients of `weight` times each image's NLL.

        The first result is with respect to the colours and the logits. The second is with respect
        to the masks, treated as free variables.
        """
        responsibility = (self._log_joint - self._log_mixture).exp()  # (..., K, 3, H, W)
        grad_joint = -weight * responsibility
        grad_masks = grad_joint.sum(dim=-3, keepdim=True) / (self.masks + self._floor)
        # Backpropagate through the softmax over the slots.
        mean_grad = (self.masks * grad_masks).sum(dim=-4, keepdim=True)  # (..., 1, 1, H, W)
        grad_logits = self.masks * (grad_masks - mean_grad)  # (..., K, 1, H, W)
        return Slots(grad_joint * self._residual / self._sigma, grad_logits), grad_masks

    def evidence(self, to_colours: Tensor, to_masks: Tensor) -> Tensor:
        """The refinement network's image-sized inputs, (..., K, 15, H, W), without coordinates.

        `to_colours` and `to_masks` are the loss's gradients with respect to the colours and masks.
        """
        log_prob = self._log_prob.sum(dim=-3, keepdim=True)  # (..., K, 1, H, W)
        with torch.no_grad():
            likelihood = self._log_mixture.sum(dim=-3, keepdim=True).exp()  # (..., 1, 1, H, W)
            weighted = self.masks * log_prob.exp()
            others = (weighted.sum(dim=-4, keepdim=True) - weighted) / (1 - self.masks + 1e-5)
            grad_colours, grad_masks, likelihood, others = map(
                _normalise, (to_colours, to_masks, likelihood, others)
            )
        colours, logits = self.slots
        channels = [
            self._images.expand_as(colours),  # 0-2
            colours,  # 3-5
            self.masks,  # 6
            logits,  # 7
            grad_colours,  # 8-10
            grad_masks,  # 11
            log_prob.softmax(dim=-4),  # 12: the mask posterior
            likelihood.expand_as(log_prob),  # 13: the pixel likelihood
            others,  # 14: the leave-one-out likelihood
        ]
        return torch.cat(channels, dim=-3)
