"""Generated imagery: its distance from the real, its texture, and what other networks see."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from common.errors import UserError
from common.land import LandEncoding, Scaling
from common.panels import ImageFrames, panel
from common.sampling import Batch
from data.land.drawing import add_legend, layer_to_rgb
from evaluation.class_metrics import class_metrics, confusion_matrix
from evaluation.frechet import PretrainedFeatures, frechet_distance
from models.gan.spade import SPADE
from models.segment.unet import UNet

# The paper's pairings: what is scored, and against what.
_PAIRINGS = {"real": ("real", "labels"), "fake": ("fake", "labels"), "agreement": ("fake", "real")}


@dataclass
class ImageScorer:
    """One pass: the generator runs once on a crop, and each other network twice."""

    model: SPADE
    unet: UNet | None = None
    features: PretrainedFeatures | None = None

    def __post_init__(self) -> None:
        if self.unet is None:
            return
        ours, theirs = self.model.config, self.unet.config
        if theirs.inputs != (ours.output,):
            raise UserError(
                f"the --scorer reads {' and '.join(theirs.inputs)}, not {ours.output} alone."
            )
        forms = [
            (len(s.low), s.bands, s.kind) for s in (self._scaling, theirs.encoding.scalings[0])
        ]
        values = [[land.values for land in config.encoding.classes] for config in (ours, theirs)]
        if forms[0] != forms[1] or (values[0] and values[0] != values[1]):
            raise UserError(
                "the --scorer was trained on other bands or other classes than the generator. "
                "Train it on the same --data, with the same --bands and --classes."
            )

    @property
    def encoding(self) -> LandEncoding:
        """What the held-out crops need: the U-Net's classes, if the generator takes no labels."""
        own = self.model.config.encoding
        return replace(own, classes=self.unet.config.encoding.classes) if self.unet else own

    def score(self, batch: Batch) -> dict[str, Tensor]:
        """A row a crop. Pixels without data count nowhere."""
        layers, valid = batch.data, batch.data["valid"][:, None]
        real, fake = (
            layers[self.model.config.output] * valid,
            self.model(layers, batch.noise) * valid,
        )
        clipped, flat = fake.clamp(0, 1), real.new_tensor(self._scaling.mean)[:, None, None]
        side_by_side = valid[..., 1:] & valid[..., :-1]
        row = {
            "pixels": valid.sum((1, 2, 3)),
            "l1": _mean(clipped - real, valid),
            "baseline_l1": _mean(flat - real, valid),
            "texture": _mean(clipped.diff(), side_by_side),
            "real_texture": _mean(real.diff(), side_by_side),
        }
        images = {"real": real, "fake": fake}
        if self.unet:
            row |= self._through_unet(self.unet, layers, images)
        if self.features:
            for name, image in images.items():
                shown = layer_to_rgb(self.model.config.output, image, self.encoding).to(
                    image.device
                )
                row[f"_pretrained_{name}"] = self.features.to(image.device)(shown)
        return row

    def summarise(self, table: dict[str, np.ndarray]) -> dict[str, float]:
        """Means over all the pixels. The Fréchet distances need two crops with data."""
        weights = table["pixels"] / max(1, table["pixels"].sum())
        scores = {
            "val/l1": weights @ table["l1"],
            "baseline/l1": weights @ table["baseline_l1"],
            "val/texture_ratio": weights
            @ table["texture"]
            / max(1e-12, weights @ table["real_texture"]),
        }
        for pairing in _PAIRINGS if self.unet else []:
            found = class_metrics(table[f"_{pairing}"].sum(0), self.encoding.classes)
            scores |= {f"val/{pairing}_{name}": x for name, x in found.items() if "/" not in name}
        distances = {"unet": "unet_fid"} if self.unet else {}
        distances |= {"pretrained": f"frechet_{self.features.name}"} if self.features else {}
        for source, name in distances.items() if np.count_nonzero(weights) > 1 else []:
            real, fake = (table[f"_{source}_{kind}"][weights > 0] for kind in ("real", "fake"))
            scores[f"val/{name}"] = frechet_distance(real, fake)
        return {name: float(value) for name, value in scores.items()}

    def panel(self, batch: Batch) -> ImageFrames:
        """A row a crop."""
        config, layers = self.model.config, batch.data
        columns = {str(x): layer_to_rgb(x, layers[x], config.encoding) for x in config.inputs}
        images = {"generated": self.model(layers, batch.noise), "real": layers[config.output]}
        shown = {
            title: layer_to_rgb(config.output, x, config.encoding) for title, x in images.items()
        }
        classes = config.encoding.classes if "labels" in config.inputs else ()
        return [add_legend(panel(columns | shown), classes)]

    def plots(self, table: dict[str, np.ndarray]) -> dict[str, ImageFrames]:
        """None."""
        return {}

    @property
    def _scaling(self) -> Scaling:
        return self.model.config.encoding.by_layer[self.model.config.output]

    def _through_unet(
        self, unet: UNet, layers: dict[str, Tensor], images: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """The generated image is not clipped, as in the paper."""
        maps, row, encoding = {"labels": layers["labels"]}, {}, unet.config.encoding
        for name, image in images.items():
            image = self._scaling.rescale(image, encoding.scalings[0]) * layers["valid"][:, None]
            out = unet.to(image.device)({self.model.config.output: image})
            maps[name], row[f"_unet_{name}"] = out.logits.argmax(dim=1), out.features
        for pairing, (scored, reference) in _PAIRINGS.items():
            row[f"_{pairing}"] = confusion_matrix(
                maps[reference], maps[scored], layers["valid"], len(encoding.classes)
            )
        return row


def _mean(difference: Tensor, mask: Tensor) -> Tensor:
    total = (difference.abs().mean(dim=1, keepdim=True) * mask).sum((1, 2, 3))
    return total / mask.sum((1, 2, 3)).clamp(min=1)
