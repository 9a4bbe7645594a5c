"""Evaluation of generated imagery: L1, LPIPS, texture, U-Net metrics and Fréchet distances."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from common.errors import UserError
from common.land import LandEncoding, Scaling
from common.panels import ImageFrames, panel
from common.sampling import Batch
from data.land.drawing import add_legend, layer_to_rgb, panel_channels
from evaluation import metric_key
from evaluation.class_metrics import class_metrics, confusion_matrix, summed
from evaluation.frechet import PretrainedFeatures, pool_features, pooled_frechet_distance
from evaluation.lpips import LPIPS
from models.gan.spade import SPADE
from models.segment.resnet import ResNetUNet
from models.segment.unet import UNet

__all__ = ["LPIPS", "GeneratorScorer", "PretrainedFeatures"]

# The paper's comparisons of label maps, as (prediction, reference). "real" and "fake" are the
# U-Net's segmentations of the real and the generated image; "labels" is the ground truth.
_PAIRINGS = {"real": ("real", "labels"), "fake": ("fake", "labels"), "agreement": ("fake", "real")}
_FEATURE_COLUMNS = ("_unet_real", "_unet_fake", "_pretrained_real", "_pretrained_fake")


@dataclass
class GeneratorScorer:
    """Evaluates a generator in a single pass over the validation crops.

    The generator runs once per crop. The optional U-Net and feature extractor run twice: on the
    real image and on the generated one.
    """

    model: SPADE
    unet: UNet | ResNetUNet | None = None
    features: PretrainedFeatures | None = None
    lpips: LPIPS | None = None
    panel_bands: Sequence[int] = ()
    pooled: ClassVar = {
        **{f"_{pairing}": summed for pairing in _PAIRINGS},
        **dict.fromkeys(_FEATURE_COLUMNS, pool_features),
    }

    def __post_init__(self) -> None:
        panel_channels(self.panel_bands, self.model.config.encoding)  # a mistake shows at once
        if self.unet is None:
            return
        gan_config, unet_config = self.model.config, self.unet.config
        if unet_config.inputs != (gan_config.output,):
            raise UserError(
                f"the --scorer reads {' and '.join(unet_config.inputs)}, not {gan_config.output} "
                "alone. Use a U-Net whose only input is the generator's output."
            )
        formats = [
            (len(s.low), s.bands, s.kind) for s in (self._scaling, unet_config.encoding.scalings[0])
        ]
        values = [
            [land.values for land in config.encoding.classes]
            for config in (gan_config, unet_config)
        ]
        if formats[0] != formats[1] or (values[0] and values[0] != values[1]):
            raise UserError(
                "the --scorer was trained on other bands or other classes than the generator. "
                "Train it on the same --data, with the same --bands and --classes."
            )

    @property
    def encoding(self) -> LandEncoding:
        """The generator's encoding, with the U-Net's classes if there is a U-Net.

        The validation crops need those classes even if the generator takes no label map.
        """
        encoding = self.model.config.encoding
        if self.unet:
            scored = self.unet.config.encoding
            return replace(encoding, classes=scored.classes, by_index=scored.by_index)
        return encoding

    def score(self, batch: Batch) -> dict[str, Tensor]:
        """Return per-crop metrics, features and confusion matrices. No-data pixels are ignored."""
        layers = batch.data
        valid = layers["valid"][:, None]  # (B, 1, H, W)
        real = layers[self.model.config.output] * valid  # (B, C, H, W)
        fake = self.model(layers, batch.noise) * valid  # (B, C, H, W)
        clipped = fake.clamp(0, 1)
        mean_colour = real.new_tensor(self._scaling.mean)[:, None, None]  # (C, 1, 1), the baseline
        # Texture is the mean absolute difference between horizontally adjacent pixels.
        both_valid = valid[..., 1:] & valid[..., :-1]  # (B, 1, H, W - 1)
        columns = {  # each (B,)
            "pixels": valid.sum((1, 2, 3)),
            "l1": _masked_mean_abs(clipped - real, valid),
            "baseline_l1": _masked_mean_abs(mean_colour - real, valid),
            "texture": _masked_mean_abs(clipped.diff(), both_valid),
            "real_texture": _masked_mean_abs(real.diff(), both_valid),
        }
        baseline = mean_colour * valid
        if self._scaling.by_class:  # a stronger baseline: one colour for each class
            colours = real.new_tensor(self._scaling.by_class)  # (classes, C)
            baseline = colours[layers["labels"].long() * layers["valid"]].movedim(-1, 1) * valid
            columns["baseline_class_colour_l1"] = _masked_mean_abs(baseline - real, valid)
        if self.lpips:
            lpips, truth = self.lpips.to(real.device), self._as_rgb(real)
            columns["lpips"] = lpips(self._as_rgb(clipped), truth)
            columns["baseline_lpips"] = lpips(self._as_rgb(baseline), truth)
        images = {"real": real, "fake": fake}
        if self.unet:
            columns |= self._unet_columns(self.unet, layers, images)
        if self.features:
            for name, image in images.items():
                rgb = self._as_rgb(image)
                columns[f"_pretrained_{name}"] = self.features.to(image.device)(rgb)  # (B, D)
        has_data = columns["pixels"][:, None] > 0  # (B, 1)
        for name in columns.keys() & _FEATURE_COLUMNS:  # as `pool_features` takes them
            columns[name] = F.pad(columns[name], (1, 0), value=1.0).where(has_data, 0.0)
        return columns

    def summarise(self, table: dict[str, np.ndarray]) -> dict[str, float]:
        """Average over all valid pixels. Fréchet distances need at least two crops with data."""
        weights = table["pixels"] / max(1, table["pixels"].sum())
        texture, real_texture = weights @ table["texture"], weights @ table["real_texture"]
        metrics = {
            "val/l1": weights @ table["l1"],
            "baseline/l1": weights @ table["baseline_l1"],
            "val/texture_ratio": texture / max(1e-12, real_texture),
        }
        for name in ("baseline_class_colour_l1", "lpips", "baseline_lpips"):
            metrics |= {metric_key(name): weights @ table[name]} if name in table else {}
        frechet_names = {}  # from the source of the features to the name of the metric
        if self.unet:
            frechet_names["unet"] = "unet_fid"
            for pairing in _PAIRINGS:
                by_name = class_metrics(table[f"_{pairing}"].sum(0), self.encoding.classes)
                # Names with a slash are per-class metrics, which are not logged here.
                metrics |= {f"val/{pairing}_{k}": x for k, x in by_name.items() if "/" not in k}
        if self.features:
            frechet_names["pretrained"] = f"frechet_{self.features.name}"
        if np.count_nonzero(weights) > 1:
            for source, name in frechet_names.items():
                real, fake = (table[f"_{source}_{kind}"] for kind in ("real", "fake"))
                metrics[f"val/{name}"] = pooled_frechet_distance(real, fake)
        return {name: float(value) for name, value in metrics.items()}

    def panel(self, batch: Batch) -> ImageFrames:
        """Draw one row per crop: the inputs, the generated image and the real image."""
        config, layers = self.model.config, batch.data
        columns = {
            str(x): layer_to_rgb(x, layers[x], config.encoding, self.panel_bands)
            for x in config.inputs
        }
        images = {"generated": self.model(layers, batch.noise), "real": layers[config.output]}
        rgb = {title: self._as_rgb(x) for title, x in images.items()}
        classes = config.encoding.classes if "labels" in config.inputs else ()
        return [add_legend(panel(columns | rgb), classes)]

    def plots(self, table: dict[str, np.ndarray]) -> dict[str, ImageFrames]:
        """Return no plots: this task has none."""
        return {}

    @property
    def _scaling(self) -> Scaling:
        return self.model.config.encoding.by_layer[self.model.config.output]

    def _as_rgb(self, image: Tensor) -> Tensor:
        """Return a batch of the output layer as a panel shows it."""
        rgb = layer_to_rgb(self.model.config.output, image, self.encoding, self.panel_bands)
        return rgb.to(image.device)

    def _unet_columns(
        self, unet: UNet | ResNetUNet, layers: dict[str, Tensor], images: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """Segment the real and generated images; return U-Net features and confusion matrices.

        As in the paper, the generated image is not clipped first.
        """
        encoding = unet.config.encoding
        maps = {"labels": layers["labels"]}
        columns = {}
        for name, image in images.items():
            image = self._scaling.rescale(image, encoding.scalings[0]) * layers["valid"][:, None]
            out = unet.to(image.device)({self.model.config.output: image})
            maps[name] = out.logits.argmax(dim=1)  # (B, H, W)
            columns[f"_unet_{name}"] = out.features  # (B, D)
        for pairing, (prediction, reference) in _PAIRINGS.items():
            columns[f"_{pairing}"] = confusion_matrix(
                maps[reference], maps[prediction], layers["valid"], len(encoding.classes)
            )
        return columns


def _masked_mean_abs(difference: Tensor, mask: Tensor) -> Tensor:
    """Return each crop's mean absolute `difference` over the pixels in `mask`."""
    total = (difference.abs().mean(dim=1, keepdim=True) * mask).sum((1, 2, 3))
    return total / mask.sum((1, 2, 3)).clamp(min=1)
