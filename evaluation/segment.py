"""Evaluation of land-cover segmentation: mIoU and accuracy, against a majority-class baseline."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor

from common.land import UNLABELLED
from common.panels import ImageFrames, panel
from common.sampling import Batch
from data.land.drawing import add_legend, layer_to_rgb
from evaluation.class_metrics import class_metrics, confusion_matrix, summed
from models.segment.unet import UNet


@dataclass
class SegmentationScorer:
    """Evaluates a U-Net by pooling all validation pixels into one confusion matrix."""

    model: UNet
    pooled: ClassVar = {"_confusion": summed}

    def score(self, batch: Batch) -> dict[str, Tensor]:
        """Return each crop's numbers of valid and correct pixels, and its confusion matrix."""
        labels, valid = batch.data["labels"], batch.data["valid"]  # each (B, H, W)
        predicted = self.model(batch.data).logits.argmax(dim=1)  # (B, H, W)
        encoding = self.model.config.encoding
        classes = len(encoding.classes)
        counts = confusion_matrix(labels, predicted, valid, classes)  # (B, classes, classes)
        pixels = counts.sum((1, 2)) - counts[:, encoding.void_classes].sum((1, 2))  # (B,)
        correct = counts.diagonal(dim1=1, dim2=2).sum(1)  # (B,)
        return {"pixels": pixels, "right": correct, "_confusion": counts}

    def summarise(self, table: dict[str, np.ndarray]) -> dict[str, float]:
        """Return the pooled metrics. The baseline always predicts training's majority class."""
        classes, matrix = self.model.config.encoding.classes, table["_confusion"].sum(0)
        majority = np.argmax([-1 if land.name == UNLABELLED else land.share for land in classes])
        baseline = class_metrics(np.outer(matrix.sum(1), np.eye(len(classes))[majority]), classes)
        metrics = {f"val/{name}": value for name, value in class_metrics(matrix, classes).items()}
        return metrics | {f"baseline/{name}": baseline[name] for name in ("miou", "accuracy")}

    def panel(self, batch: Batch) -> ImageFrames:
        """Draw one row per crop: the inputs, the predicted labels and the ground truth."""
        config = self.model.config
        columns: dict[str, Tensor] = {
            x: layer_to_rgb(x, batch.data[x], config.encoding) for x in config.inputs
        }
        predicted = self.model(batch.data).logits.argmax(dim=1)
        for title, labels in [("predicted", predicted), ("truth", batch.data["labels"])]:
            columns[title] = layer_to_rgb("labels", labels, config.encoding)
        return [add_legend(panel(columns), config.encoding.classes)]

    def plots(self, table: dict[str, np.ndarray]) -> dict[str, ImageFrames]:
        """Return no plots: this task has none."""
        return {}
