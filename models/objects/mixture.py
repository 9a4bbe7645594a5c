"""A picture as a mixture of slots: its likelihood, and the closed forms of that one's gradients.

Everything here is float32 under any precision: a mask's gradient can pass the range of fp16.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Slots(NamedTuple):
    """Decoded slots. Any axes may come before the last four, (slots, channels, height, width)."""

    colours: Tensor
    logits: Tensor
    """Of the masks, with one channel."""

    @property
    def masks(self) -> Tensor:
        """Each slot's share of each pixel."""
        return self.logits.softmax(dim=-4)

    @property
    def image(self) -> Tensor:
        """(..., channels, height, width), not clamped."""
        return (self.masks * self.colours).sum(dim=-4)

    @property
    def labels(self) -> Tensor:
        """(..., height, width): the slot with the largest share."""
        return self.logits.squeeze(-3).max(dim=-3).indices


class Mixture:
    """How well `slots` explain (..., channels, height, width) `images`, each channel on its own."""

    def __init__(self, slots: Slots, images: Tensor, sigma: Tensor, floor: float) -> None:
        """`sigma` is (slots, 1, 1, 1), and `floor` is added to each mask."""
        self.slots, self.masks, self._floor = slots, slots.masks, floor
        self._images, self._sigma = images.unsqueeze(-4), sigma
        self._scaled = (self._images - slots.colours) / sigma
        self._by_slot = -0.5 * self._scaled.square() - (sigma * math.sqrt(2 * math.pi)).log()
        self._joint = (self.masks + floor).log() + self._by_slot
        self._mixed = self._joint.logsumexp(dim=-4, keepdim=True)

    @property
    def nll(self) -> Tensor:
        """For each picture, with the constant."""
        return -self._mixed.sum(dim=(-4, -3, -2, -1))

    @torch.no_grad()
    def gradients(self, weight: float) -> tuple[Slots, Tensor]:
        """Of `weight` times each picture's NLL: to the slots, and to the masks as free values."""
        responsibility = -weight * (self._joint - self._mixed).exp()
        to_masks = responsibility.sum(dim=-3, keepdim=True) / (self.masks + self._floor)
        to_logits = self.masks * (to_masks - (self.masks * to_masks).sum(dim=-4, keepdim=True))
        return Slots(responsibility * self._scaled / self._sigma, to_logits), to_masks

    def evidence(self, to_colours: Tensor, to_masks: Tensor) -> Tensor:
        """What the refiner sees of each slot: 15 channels, to which it adds two of coordinates."""
        own = self._by_slot.sum(dim=-3, keepdim=True)
        with torch.no_grad():
            likelihood = self._mixed.sum(dim=-3, keepdim=True).exp()
            weighted = self.masks * own.exp()
            others = (weighted.sum(dim=-4, keepdim=True) - weighted) / (1 - self.masks + 1e-5)
            a, m, whole, rest = map(_standardised, (to_colours, to_masks, likelihood, others))
        colours, logits = self.slots
        parts = [self._images.expand_as(colours), colours, self.masks, logits, a, m]
        return torch.cat([*parts, own.softmax(dim=-4), whole.expand_as(own), rest], dim=-3)


def _standardised(maps: Tensor) -> Tensor:
    """Not a layer norm: the small number is added to the deviation, not to the variance."""
    centred = maps - maps.mean(dim=(-3, -2, -1), keepdim=True)
    return centred / (centred.square().mean(dim=(-3, -2, -1), keepdim=True).sqrt() + 1e-5)
