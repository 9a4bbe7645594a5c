"""Pictures of slots."""

import colorsys

import torch
from torch import Tensor

PALETTE = torch.tensor(
    [(0.85, 0.85, 0.85), *(colorsys.hsv_to_rgb(n * 0.618 % 1, 0.7, 0.9) for n in range(255))]
)
"""(256, 3) colours for labels, in 0..1. Neighbours are far apart."""


def colour_labels(labels: Tensor) -> Tensor:
    """From (..., height, width) labels to (..., 3, height, width)."""
    return PALETTE[labels.long().cpu() % len(PALETTE)].movedim(-1, -3)


def slot_columns(colours: Tensor, masks: Tensor) -> dict[str, Tensor]:
    """Each slot's colours over white, from (rows, slots, channels, height, width)."""
    shown = masks * colours + 1 - masks
    return {f"slot {number}": images for number, images in enumerate(shown.unbind(dim=1))}
