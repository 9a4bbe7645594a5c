"""Evaluation of object-centric models: rendering error, segmentation metrics and DCI.

The baselines for renderings are the mean training image and the nearest observed view. Those for
segmentations are four quadrants, and connected regions of one colour.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.panels import ImageFrames, panel
from common.sampling import Batch
from common.viewpoints import Views, nearest_views
from data.scenes.drawing import colour_labels, slot_columns
from evaluation import colour_rmse, metric_key, strongest_baselines
from evaluation.colour_regions import colour_regions
from evaluation.object_metrics import (
    Regressor,
    ari,
    dci,
    foreground_ari,
    iou,
    matched_miou,
    mean_best_overlap,
    original_miou,
    overlap_table,
)
from models.objects.iodine import IODINE
from models.objects.mixture import Slots
from models.objects.mulmon import MulMON

_MASK_METRICS = {
    "fg_ari": foreground_ari,
    "ari": ari,
    "miou": matched_miou,
    "miou_original": original_miou,
    "mbo": mean_best_overlap,
}


class _Inference(NamedTuple):
    """The decoded slots, (scenes, views, ...), of the target views and of any context views."""

    targets: Slots
    context: Slots | None
    latents: Tensor
    """Posterior means, (scenes, slots, latent). For IODINE they are those of the last target."""


@dataclass
class ObjectScorer:
    """Evaluates MulMON on views that it has not observed, and IODINE on each view it is given."""

    model: MulMON | IODINE
    mean_image: Tensor
    """Mean image of the training scenes, (channels, height, width)."""
    regressor: Regressor = "forest"

    def score(self, batch: Batch) -> dict[str, Tensor]:
        """Return per-scene means over views. Segmentation metrics are NaN without true masks."""
        data = batch.data
        inferred = self._infer(batch)
        truth = data["targets"].pixels  # (B, targets, C, H, W)
        counts = data["counts"]  # (B, targets), false for a target that is only padding
        metrics = {  # each (B,)
            "rmse": colour_rmse(inferred.targets.image, truth, counts),
            "baseline_rmse": colour_rmse(self.mean_image.to(truth), truth, counts),
        }
        if inferred.context:
            observed = data["context"].pixels  # (B, context, C, H, W)
            all_views = counts.new_ones(observed.shape[:2])
            metrics["rmse_observed"] = colour_rmse(inferred.context.image, observed, all_views)
            copied = data["context"].nearest_pixels(data["targets"].cameras)
            metrics["baseline_nearest_rmse"] = colour_rmse(copied, truth, counts)

        target_labels = inferred.targets.labels  # (B, targets, H, W)
        context_labels = inferred.context.labels if inferred.context else None
        rows = [
            self._segmentation_metrics(batch, row, target_labels, context_labels)
            for row in range(len(truth))
        ]
        metrics |= {name: torch.tensor([row[name] for row in rows]) for name in rows[0]}
        if "factors" in data:
            metrics["_latents"] = self._object_latents(batch, inferred)  # (B, objects, latent)
            metrics["_factors"] = data["factors"]  # (B, objects, factors)
        return metrics

    def summarise(self, table: dict[str, np.ndarray]) -> dict[str, float]:
        """Average over scenes, and compute DCI over the objects whose factors are known."""
        # A segmentation metric is NaN where it is undefined. A NaN in an RMSE is a fault: keep it.
        known = {k: x if "rmse" in k else x[~np.isnan(x)] for k, x in table.items() if k[0] != "_"}
        metrics = {metric_key(name): float(x.mean()) for name, x in known.items() if len(x)}
        signs = {"rmse": -1} | dict.fromkeys(_MASK_METRICS, 1)
        metrics |= strongest_baselines(metrics, ["nearest", "colour"], signs)
        if "_factors" in table:
            latents, factors = table["_latents"], table["_factors"]
            usable = np.isfinite(latents).all(axis=2) & np.isfinite(factors).all(axis=2)
            dci_metrics = dci(latents[usable], factors[usable], self.regressor)
            metrics |= {metric_key(name): value for name, value in dci_metrics.items()}
        return metrics

    def panel(self, batch: Batch) -> ImageFrames:
        """Draw one row per scene: the query's ground truth, rendering, segmentation and slots."""
        data = batch.data
        slots = Slots(*(x[:, -1] for x in self._infer(batch).targets))
        columns = {"first view": data["context"].pixels[:, 0]} if "context" in data else {}
        columns |= {"truth": data["targets"].pixels[:, -1], "rendering": slots.image}
        if (data["objects"] >= 0).any():
            columns["true masks"] = colour_labels(data["masks"][:, -1])
        columns["segmentation"] = colour_labels(slots.labels)
        return [panel(columns | slot_columns(slots.colours, slots.masks))]

    def plots(self, table: dict[str, np.ndarray]) -> dict[str, ImageFrames]:
        """Return no plots: this task has none."""
        return {}

    def _infer(self, batch: Batch) -> _Inference:
        targets = batch.data["targets"]
        if isinstance(self.model, IODINE):
            views = [self.model.infer(x, noise=batch.noise) for x in targets.pixels.unbind(dim=1)]
        else:
            views = self.model.infer(batch.data["context"], noise=batch.noise)
        posterior = views[-1].posterior
        fields = zip(*(view.slots for view in views), strict=True)
        observed = Slots(*(torch.stack(parts, dim=1) for parts in fields))
        if isinstance(self.model, IODINE):
            return _Inference(observed, None, posterior.mean)
        return _Inference(
            self.model.query(posterior, targets.cameras, batch.noise), observed, posterior.mean
        )

    def _segmentation_metrics(
        self, batch: Batch, row: int, targets: Tensor, context: Tensor | None
    ) -> dict[str, float]:
        """Return the ARI and mIoU of scene `row`, given the batch's predicted label maps."""
        masks, counts, objects = (batch.data[name][row] for name in ("masks", "counts", "objects"))
        num_context = len(masks) - len(counts)  # the context's masks come before the targets'
        labels = max(int(objects), 0) + 1  # `objects` is -1 for a scene without masks
        slots = self.model.config.slots
        true = masks[num_context:][counts]
        # The baseline splits every image into four quadrants.
        rows, columns = (torch.arange(n).to(targets) * 2 // n for n in masks.shape[1:])
        quadrants = 2 * rows[:, None] + columns

        # Each key is a template for the names of that table's metrics.
        tables = {"{}": overlap_table(true, targets[row][counts], labels, slots)}
        tables["baseline_{}"] = overlap_table(true, quadrants.expand_as(true), labels, 4)
        # The colour baseline segments the images that the model is given. For a novel view, it
        # repeats its segmentation of the nearest observed one.
        given = batch.data["targets" if context is None else "context"]
        if objects >= 0:
            regions = torch.stack([*map(colour_regions, given.pixels[row].cpu())]).to(targets)
        else:  # nothing is scored
            regions = torch.zeros_like(given.images[row, :, 0]).to(targets)
        num_regions, metrics = int(regions.max()) + 1, {}
        if context is not None:
            observed = overlap_table(masks[:num_context], regions, labels, num_regions)
            tables["baseline_colour_{}_observed"] = observed
            queries = batch.data["targets"].cameras[row, None]
            regions = regions[nearest_views(given.cameras[row, None], queries)[0]]
            tables["{}_observed"] = overlap_table(masks[:num_context], context[row], labels, slots)
            # Pooling the views tests whether an object keeps its slot from view to view.
            pooled = tables["{}"].sum(axis=0) + tables["{}_observed"].sum(axis=0)
            metrics = {
                f"{name}_pooled": _mean_over_views(name, pooled[None]) for name in ("fg_ari", "ari")
            }
        tables["baseline_colour_{}"] = overlap_table(true, regions[counts], labels, num_regions)
        for template, table in tables.items():
            metrics |= {
                template.format(name): _mean_over_views(name, table) for name in _MASK_METRICS
            }
        return metrics if objects >= 0 else dict.fromkeys(metrics, np.nan)

    def _object_latents(self, batch: Batch, inferred: _Inference) -> Tensor:
        """Return the latent of the slot that best overlaps each object, or NaN if it is hidden."""
        data, model = batch.data, self.model
        if isinstance(model, IODINE):
            latents, true = inferred.latents, data["masks"][:, -1:]
            labels = inferred.targets.labels[:, -1:]
        else:  # as in the original, use the posterior after observing every view
            both = zip(data["context"], data["targets"], strict=True)
            views = Views(*(torch.cat(parts, dim=1) for parts in both))
            posterior = model.infer(views, noise=batch.noise)[-1].posterior
            latents, true = posterior.mean, data["masks"]
            labels = model.query(posterior, views.cameras, batch.noise).labels
        objects = data["factors"].shape[1]
        count = max(objects, int(data["objects"].max())) + 1
        table = overlap_table(true, labels, count, model.config.slots)
        best = torch.from_numpy(iou(table)[:, 1 : objects + 1].argmax(axis=2))
        matched = latents.cpu().take_along_dim(best[..., None], dim=1)
        matched[torch.tensor(table[:, 1 : objects + 1].sum(axis=2) == 0)] = np.nan
        return matched


def _mean_over_views(metric: str, tables: np.ndarray) -> float:
    """Average a metric over views. It skips those without any pixel that the metric scores."""
    tables = tables[tables[:, 1 if metric in ("fg_ari", "mbo") else 0 :].any(axis=(1, 2))]
    return float(_MASK_METRICS[metric](tables).mean()) if len(tables) else np.nan
