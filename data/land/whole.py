"""Validation scenes as windows that cover every pixel once, for the final scores."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from common.logging import counted
from data.land.crops import GridCrops, TileRegion, resize_layer
from data.land.raster import MAX_MARGIN, Box, covering_boxes, with_context

_SIDE = 512  # of the part of a window that is scored


@dataclass
class WholeScenes:
    """The scenes of `crops`, in windows that have `reach` pixels of context around them, up to 192.

    A sample is like a crop, and is `valid` only in its own part. `labels` and `valid` keep the
    files' resolution even if the other layers are resized. A batch is a list, as the sizes differ.
    """

    crops: GridCrops
    reach: int

    def __len__(self) -> int:
        return len(self._windows)

    def __str__(self) -> str:
        return f"every pixel of {counted(len(self.crops.places), 'scene')} of {self.crops.origin}"

    def sample(self, index: int, rng: np.random.Generator | None = None) -> dict[str, Tensor]:
        region, own = self._windows[index]
        margin = min(MAX_MARGIN, self.reach)
        margin += -margin % 32  # so that all windows are aligned with the coarsest feature map
        top, left, height, width = with_context(own, region.box.height, region.box.width, margin)
        box = Box(region.box.top + top, region.box.left + left, height, width)
        sample = self.crops.read_box(region, box)

        is_own = torch.zeros(height, width, dtype=torch.bool)
        is_own[own.top - top :, own.left - left :][: own.height, : own.width] = True
        kept = {"labels": sample.pop("labels"), "valid": sample.pop("valid") & is_own}
        zooms = np.divide(self.crops.size, self.crops.crop)
        size = max(1, round(height * zooms[0])), max(1, round(width * zooms[1]))
        return {layer: resize_layer(x, size) for layer, x in sample.items()} | kept

    def collate(self, samples: list[dict[str, Tensor]]) -> list[dict[str, Tensor]]:
        return samples

    def name(self, index: int) -> str:
        region, own = self._windows[index]
        return f"{region.name} at x={region.box.left + own.left} y={region.box.top + own.top}"

    @property
    def panel_samples(self) -> GridCrops:
        """The crops that a panel shows."""
        return self.crops.panel_samples

    @cached_property
    def _windows(self) -> list[tuple[TileRegion, Box]]:
        """Each window's region, and its own part, relative to that region."""
        return [
            (region, own)
            for region in self.crops.places
            for own in covering_boxes(region.box.height, region.box.width, _SIDE)
        ]
