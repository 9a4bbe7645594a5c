"""Evaluation of land-cover segmentation: mIoU and accuracy, against a majority-class baseline."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from common.land import UNLABELLED
from common.panels import ImageFrames, panel
from common.sampling import Batch
from data.land.drawing import add_legend, layer_to_rgb, panel_channels
from evaluation.class_metrics import class_metrics, confusion_matrix, summed
from models.segment.resnet import ResNetUNet
from models.segment.unet import UNet


@dataclass
class SegmentationScorer:
    """Evaluates a U-Net by pooling all validation pixels into one confusion matrix."""

    model: UNet | ResNetUNet
    panel_bands: Sequence[int] = ()
    pooled: ClassVar = {"_confusion": summed}

    def __post_init__(self) -> None:
        panel_channels(self.panel_bands, self.model.config.encoding)  # a mistake shows at once

    def score(self, batch: Batch) -> dict[str, Tensor]:
        """Return each sample's numbers of valid and correct pixels, and its confusion matrix."""
        batches = [batch.data]
        if isinstance(batch.data, list):  # windows of whole scenes, which differ in size
            batches = [{name: x[None] for name, x in window.items()} for window in batch.data]
        encoding = self.model.config.encoding
        counts = torch.cat([self._confusion(layers) for layers in batches])  # (B, classes, classes)
        pixels = counts.sum((1, 2)) - counts[:, encoding.void_classes].sum((1, 2))  # (B,)
        correct = counts.diagonal(dim1=1, dim2=2).sum(1)  # (B,)
        return {"pixels": pixels, "right": correct, "_confusion": counts}

    def summarise(self, table: dict[str, np.ndarray]) -> dict[str, float]:
        """Return the pooled metrics. The baseline always predicts training's majority class."""
        classes, matrix = self.model.config.encoding.classes, table["_confusion"].sum(0)
        majority = np.argmax([-1 if land.name == UNLABELLED else land.share for land in classes])
        baseline = class_metrics(np.outer(matrix.sum(1), np.eye(len(classes))[majority]), classes)
        metrics = {f"val/{name}": value for name, value in class_metrics(matrix, classes).items()}
        metrics["val/pixels"] = float(table["pixels"].sum())
        return metrics | {f"baseline/{name}": baseline[name] for name in ("miou", "accuracy")}

    def panel(self, batch: Batch) -> ImageFrames:
        """Draw one row per crop: the inputs, the predicted labels and the ground truth."""
        config = self.model.config
        columns: dict[str, Tensor] = {
            x: layer_to_rgb(x, batch.data[x], config.encoding, self.panel_bands)
            for x in config.inputs
        }
        predicted = self.model(batch.data).logits.argmax(dim=1)
        for title, labels in [("predicted", predicted), ("truth", batch.data["labels"])]:
            columns[title] = layer_to_rgb("labels", labels, config.encoding)
        return [add_legend(panel(columns), config.encoding.classes)]

    def plots(self, table: dict[str, np.ndarray]) -> dict[str, ImageFrames]:
        """Return no plots: this task has none."""
        return {}

    def _confusion(self, layers: dict[str, Tensor]) -> Tensor:
        config, labels = self.model.config, layers["labels"]  # (B, H, W)
        height, width = layers[config.inputs[0]].shape[-2:]
        padding = 0, -width % config.multiple, 0, -height % config.multiple  # as prediction pads
        inputs = {name: F.pad(layers[name], padding, "replicate") for name in config.inputs}
        logits = self.model(inputs).logits[..., :height, :width]
        if (height, width) != labels.shape[1:]:  # with --resize, whole scenes keep their labels
            logits = F.interpolate(logits.float(), labels.shape[1:], mode="bilinear")
        predicted = logits.max(dim=1).indices
        return confusion_matrix(labels, predicted, layers["valid"], len(config.encoding.classes))
