"""Imports U-Net checkpoints of the original, gbaier/rs_img_synth.

The original's U-Net and GAN share a run folder layout, so the GAN's importer uses these helpers.
"""

import pickle
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from common.errors import UserError, reason
from common.land import DFC2020, GEONRW, RAW_HEIGHTS, LandEncoding
from common.safe_load import read_torch_file, read_yaml
from models.pretrained import check_state_dict, checkpoint_importer, rename_keys, stored_model_name
from models.segment.resnet import ResNetUNet
from models.segment.unet import UNet, UNetConfig

ORIGINAL_CONFIG = "config.yml"
ORIGINAL_GENERATOR = "model_gnet.pt"
# The original's names for the layers, and ours.
_LAYERS: dict[str, Any] = {"seg": "labels", "rgb": "image", "sar": "sar", "dem": "dem"}
# From the original's state-dict keys to ours.
_UNET_RENAMES = [
    (r"^down_path", "encoder"),
    (r"^upsamplers", "enlarge"),
    (r"^up_path", "decoder"),
    (r"^last", "to_classes"),
]
_TORCH_LAYERS = [
    *("container.Sequential", "container.ModuleList", "activation.ReLU"),
    *("conv.Conv2d", "conv.ConvTranspose2d", "pooling.MaxPool2d"),
]


def read_pickled_module(path: Path, class_name: str) -> dict[str, Tensor]:
    """Read the parameters of a whole module that `torch.save` pickled, or of a state dict.

    Empty classes stand in for `class_name` and torch's basic layers, so none of their code runs.
    """
    names = [class_name, *(f"torch.nn.modules.{name}" for name in _TORCH_LAYERS)]
    stand_ins: list[Any] = [(type("StandIn", (), {}), name) for name in names]
    with torch.serialization.safe_globals([*stand_ins, set]):
        try:
            stored = read_torch_file(path)
        except UserError as error:
            if not isinstance(error.__cause__, pickle.UnpicklingError):
                raise
            raise UserError(
                f"{error} That includes whole modules from before torch 1.6. Where the file "
                "still loads, save the model's state_dict() in its place."
            ) from error

    def parameters(module: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        own = module if isinstance(module, dict) else getattr(module, "_parameters", {})
        yield from ((f"{prefix}{name}", x) for name, x in own.items())
        for name, child in getattr(module, "_modules", {}).items():
            yield from parameters(child, f"{prefix}{name}.")

    return {name: x.detach() for name, x in parameters(stored, "") if isinstance(x, torch.Tensor)}


class OriginalConfig(NamedTuple):
    """The `config.yml` of a run of the original, with its dataset section in our terms."""

    settings: Any
    """The whole file, as parsed."""
    encoding: LandEncoding
    inputs: Any
    """Names of the input layers, in order."""
    output: Any
    """Name of a generator's output layer; None for a U-Net."""


def is_original_run(path: Path) -> bool:
    """Whether `path` is a checkpoint file or a run folder of the original, and not one of ours."""
    markers = (ORIGINAL_CONFIG, ORIGINAL_GENERATOR)
    return path.is_file() or any((path / name).exists() for name in markers)


def count_keys(weights: dict[str, Tensor], pattern: str) -> int:
    """Count the keys of a state dict that match the regex `pattern` in full."""
    return sum(bool(re.fullmatch(pattern, name)) for name in weights)


def read_original_config(path: Path, *, generator: bool) -> OriginalConfig:
    """Read the original's `config.yml`, for a generator's run or else for a U-Net's."""
    try:
        settings = read_yaml(path)
        data = settings["dataset"]
        dataset = {"nrw": GEONRW, "dfc": DFC2020}[data["name"]]
        names = data.get("input", "seg" if generator else "rgb")
        inputs = tuple(_LAYERS[name] for name in ([names] if isinstance(names, str) else names))
        output = _LAYERS[data["output"]] if generator else None
    except (UserError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"cannot use {path}: {reason(error)}. It should have, under dataset: "
            "name (nrw or dfc), input (seg, dem, rgb or sar) and, for a generator, output."
        ) from error
    scalings = tuple(s for s in (*dataset.scalings, RAW_HEIGHTS) if s.layer in (*inputs, output))
    return OriginalConfig(settings, LandEncoding(dataset.classes, scalings), inputs, output)


def load_unet(path: Path) -> UNet | ResNetUNet:
    """Load a U-Net from our model or run folder, or from the original's run folder or file."""
    if is_original_run(path):
        return import_unet(path)
    is_resnet = stored_model_name(path) == ResNetUNet.__name__
    return ResNetUNet.from_pretrained(path) if is_resnet else UNet.from_pretrained(path)


@checkpoint_importer("the original's U-Net")
def import_unet(path: str | Path) -> UNet:
    """Import the original's U-Net from a pickled module or a state dict.

    The `config.yml` beside it gives the dataset and the sensor. The weights give the sizes.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        files = [*path.glob("*.pt"), *path.glob("*.pth")]
        if len(files) != 1:
            raise UserError(
                f"{path} should hold one U-Net, but has {len(files)} .pt files. "
                "Name the U-Net's file."
            )
        path = files[0]
    weights = rename_keys(read_pickled_module(path, "models.unet.UNet"), _UNET_RENAMES)
    if "to_classes.weight" not in weights:
        raise UserError(f"{path} is not a U-Net of the original.")
    original = read_original_config(path.with_name(ORIGINAL_CONFIG), generator=False)
    width = weights["to_classes.weight"].shape[1]
    levels = count_keys(weights, r"enlarge\.\d+\.bias")
    config = UNetConfig(original.encoding, original.inputs, width, levels)
    with torch.device("meta"):
        model = UNet(config)
    check_state_dict(path, weights, model, f"the U-Net that its {ORIGINAL_CONFIG} describes")
    return UNet.from_weights(config, weights)
