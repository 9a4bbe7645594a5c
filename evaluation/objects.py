"""Scenes as objects: renderings beside the mean image, and segmentations beside four quadrants."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.panels import ImageFrames, panel
from common.sampling import Batch
from common.viewpoints import Views
from data.scenes.drawing import colour_labels, slot_columns
from evaluation.metrics import colour_rmse, metric_key
from evaluation.object_metrics import (
    Regressor,
    ari,
    dci,
    foreground_ari,
    iou,
    matched_miou,
    original_miou,
    overlap_table,
)
from models.objects.iodine import IODINE
from models.objects.mixture import Slots
from models.objects.mulmon import MulMON

_RULES = {
    "fg_ari": foreground_ari,
    "ari": ari,
    "miou": matched_miou,
    "miou_original": original_miou,
}


class _Seen(NamedTuple):
    """(scenes, views, ...) slots of the targets, and of the context if there is one."""

    targets: Slots
    context: Slots | None
    latents: Tensor
    """(scenes, slots, latent) posterior means; IODINE's are those of the last target."""


@dataclass
class ObjectScorer:
    """MulMON is scored on views that it was not given; IODINE on each view, as it is given it."""

    model: MulMON | IODINE
    mean_image: Tensor
    """(channels, height, width), of the training scenes."""
    regressor: Regressor = "forest"

    def score(self, batch: Batch) -> dict[str, Tensor]:
        """Each scene's figures, as means over its views. NaN for a scene that has no masks."""
        data, seen = batch.data, self._see(batch)
        truth, counts = data["targets"].pixels, data["counts"]
        scores = {
            "rmse": colour_rmse(seen.targets.image, truth, counts),
            "baseline_rmse": colour_rmse(self.mean_image.to(truth), truth, counts),
        }
        if seen.context:
            given = data["context"].pixels
            everything = counts.new_ones(given.shape[:2])
            scores["rmse_observed"] = colour_rmse(seen.context.image, given, everything)
        labels = seen.targets.labels, seen.context.labels if seen.context else None
        rows = [self._segmentation(batch, row, *labels) for row in range(len(truth))]
        scores |= {name: torch.tensor([row[name] for row in rows]) for name in rows[0]}
        if "factors" in data:
            scores |= {"_latents": self._object_latents(batch, seen), "_factors": data["factors"]}
        return scores

    def summarise(self, table: dict[str, np.ndarray]) -> dict[str, float]:
        """Means over the scenes, and the DCI scores over the objects whose factors are known."""
        known = {k: x if "rmse" in k else x[~np.isnan(x)] for k, x in table.items() if k[0] != "_"}
        scores = {metric_key(name): float(x.mean()) for name, x in known.items() if len(x)}
        if "_factors" in table:
            latents, factors = table["_latents"], table["_factors"]
            usable = np.isfinite(latents).all(axis=2) & np.isfinite(factors).all(axis=2)
            found = dci(latents[usable], factors[usable], self.regressor)
            scores |= {metric_key(name): value for name, value in found.items()}
        return scores

    def panel(self, batch: Batch) -> ImageFrames:
        """A row a scene: its query's truth, rendering and segmentation, and each slot."""
        data, slots = batch.data, Slots(*(x[:, -1] for x in self._see(batch).targets))
        columns = {"first view": data["context"].pixels[:, 0]} if "context" in data else {}
        columns |= {"truth": data["targets"].pixels[:, -1], "rendering": slots.image}
        if (data["objects"] >= 0).any():
            columns["true masks"] = colour_labels(data["masks"][:, -1])
        columns["segmentation"] = colour_labels(slots.labels)
        return [panel(columns | slot_columns(slots.colours, slots.masks))]

    def plots(self, table: dict[str, np.ndarray]) -> dict[str, ImageFrames]:
        """There are none."""
        return {}

    def _see(self, batch: Batch) -> _Seen:
        targets = batch.data["targets"]
        if isinstance(self.model, IODINE):
            views = [self.model.infer(x, noise=batch.noise) for x in targets.pixels.unbind(dim=1)]
        else:
            views = self.model.infer(batch.data["context"], noise=batch.noise)
        posterior, each = views[-1].posterior, zip(*(view.slots for view in views), strict=True)
        given = Slots(*(torch.stack(parts, dim=1) for parts in each))
        if isinstance(self.model, IODINE):
            return _Seen(given, None, posterior.mean)
        return _Seen(
            self.model.query(posterior, targets.cameras, batch.noise), given, posterior.mean
        )

    def _segmentation(
        self, batch: Batch, row: int, targets: Tensor, context: Tensor | None
    ) -> dict[str, float]:
        masks, counts, objects = (batch.data[name][row] for name in ("masks", "counts", "objects"))
        given, labels, slots = (
            len(masks) - len(counts),
            max(int(objects), 0) + 1,
            self.model.config.slots,
        )
        rows, columns = (torch.arange(n).to(targets) * 2 // n for n in masks.shape[1:])
        true, quadrants = masks[given:][counts], 2 * rows[:, None] + columns

        tables = {"{}": overlap_table(true, targets[row][counts], labels, slots)}
        tables["baseline_{}"] = overlap_table(true, quadrants.expand_as(true), labels, 4)
        scores = {}
        if context is not None:
            tables["{}_observed"] = overlap_table(masks[:given], context[row], labels, slots)
            pooled = tables["{}"].sum(axis=0) + tables["{}_observed"].sum(axis=0)
            scores = {f"{name}_pooled": _mean(name, pooled[None]) for name in ("fg_ari", "ari")}
        for form, table in tables.items():
            scores |= {form.format(name): _mean(name, table) for name in _RULES}
        return scores if objects >= 0 else dict.fromkeys(scores, np.nan)

    def _object_latents(self, batch: Batch, seen: _Seen) -> Tensor:
        """(scenes, objects, latent): of the slot that fits each best, or NaN if it is hidden."""
        data, model = batch.data, self.model
        if isinstance(model, IODINE):
            latents, true, labels = seen.latents, data["masks"][:, -1:], seen.targets.labels[:, -1:]
        else:  # as in the original, once every view has been observed
            both = zip(data["context"], data["targets"], strict=True)
            views = Views(*(torch.cat(parts, dim=1) for parts in both))
            posterior = model.infer(views, noise=batch.noise)[-1].posterior
            latents, true = posterior.mean, data["masks"]
            labels = model.query(posterior, views.cameras, batch.noise).labels
        objects = data["factors"].shape[1]
        table = overlap_table(true, labels, max(objects, int(true.max())) + 1, model.config.slots)
        best = torch.from_numpy(iou(table)[:, 1 : objects + 1].argmax(axis=2))
        matched = latents.cpu().take_along_dim(best[..., None], dim=1)
        matched[torch.tensor(table[:, 1 : objects + 1].sum(axis=2) == 0)] = np.nan
        return matched


def _mean(rule: str, tables: np.ndarray) -> float:
    """Over the views. One that shows no object has no foreground ARI."""
    tables = tables[tables[:, 1:].any(axis=(1, 2))] if rule == "fg_ari" else tables
    return float(_RULES[rule](tables).mean()) if len(tables) else np.nan
