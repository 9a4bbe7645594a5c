"""Visualisations of an object-centric model's slots and segmentations."""

import colorsys

import torch
from torch import Tensor

PALETTE = torch.tensor(
    [(0.85, 0.85, 0.85), *(colorsys.hsv_to_rgb(n * 0.618 % 1, 0.7, 0.9) for n in range(255))]
)
"""(256, 3) RGB colours in 0..1, one per label. Consecutive labels have very different hues."""


def colour_labels(labels: Tensor) -> Tensor:
    """Colour (..., height, width) labels as (..., 3, height, width) images."""
    return PALETTE[labels.long().cpu() % len(PALETTE)].movedim(-1, -3)


def slot_columns(colours: Tensor, masks: Tensor) -> dict[str, Tensor]:
    """One panel column per slot, which shows the slot's masked reconstruction over white.

    `colours` is (rows, slots, channels, height, width), and `masks` broadcasts to it.
    """
    masked = masks * colours + 1 - masks
    return {f"slot {number}": images for number, images in enumerate(masked.unbind(dim=1))}
