"""Land cover from imagery: mIoU and accuracy beside those of the commonest class, and pictures."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from common.land import UNLABELLED
from common.panels import ImageFrames, panel
from common.sampling import Batch
from data.land.drawing import add_legend, layer_to_rgb
from evaluation.class_metrics import class_metrics, confusion_matrix
from models.segment.unet import UNet


@dataclass
class ClassScorer:
    """Pools all the held-out pixels into one confusion matrix."""

    model: UNet

    def score(self, batch: Batch) -> dict[str, Tensor]:
        """A row a crop."""
        labels, valid = batch.data["labels"], batch.data["valid"]
        predicted = self.model(batch.data).logits.argmax(dim=1)
        counts = confusion_matrix(labels, predicted, valid, len(self.model.config.encoding.classes))
        pixels, right = counts.sum((1, 2)), counts.diagonal(dim1=1, dim2=2).sum(1)
        return {"pixels": pixels, "right": right, "_confusion": counts}

    def summarise(self, table: dict[str, np.ndarray]) -> dict[str, float]:
        """The baseline says, everywhere, the class that was the commonest in training."""
        classes, matrix = self.model.config.encoding.classes, table["_confusion"].sum(0)
        commonest = np.argmax([-1 if land.name == UNLABELLED else land.share for land in classes])
        baseline = class_metrics(np.outer(matrix.sum(1), np.eye(len(classes))[commonest]), classes)
        scores = {f"val/{name}": value for name, value in class_metrics(matrix, classes).items()}
        return scores | {f"baseline/{name}": baseline[name] for name in ("miou", "accuracy")}

    def panel(self, batch: Batch) -> ImageFrames:
        """A row a crop."""
        config = self.model.config
        columns: dict[str, Tensor] = {
            x: layer_to_rgb(x, batch.data[x], config.encoding) for x in config.inputs
        }
        predicted = self.model(batch.data).logits.argmax(dim=1)
        for title, labels in [("predicted", predicted), ("truth", batch.data["labels"])]:
            columns[title] = layer_to_rgb("labels", labels, config.encoding)
        return [add_legend(panel(columns), config.encoding.classes)]

    def plots(self, table: dict[str, np.ndarray]) -> dict[str, ImageFrames]:
        """None."""
        return {}
