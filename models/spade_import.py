"""Imports run folders of the original land-cover GAN, and of its U-Net."""

import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from common.errors import UserError, reason
from common.impostors import unreadable
from common.land import Encoding
from common.land_sets import DFC2020, GEONRW, METRES
from common.loading import read_pickled_module
from common.model_folder import checkpoint_folder, saved_steps
from common.text_files import read_yaml
from models.importing import check_fit, importer, read_state_dict, renamed
from models.spade import SPADE, SPADEConfig
from models.spade_discriminator import Discriminator
from models.unet import UNet, UNetConfig

_CONFIG, _GENERATOR, _DISCRIMINATOR = "config.yml", "model_gnet.pt", "model_dnet.pt"
_LAYERS: dict[str, Any] = {"seg": "labels", "rgb": "image", "sar": "sar", "dem": "dem"}
_SPECTRAL = [(r"weight_orig$", "weight"), (r"weight_([uv])$", r"\1")]
_GENERATOR_RENAMES = [
    *_SPECTRAL,
    (r"^(encoder\.)?init_conv\.1", "stem"),
    (r"^encoder\.down", "encoder."),
    (r"^(body|head)\.body", "body."),
    (r"^decoder\.up", "decoder."),
    (r"^decoder\.final_conv\.1", "to_image"),
    (r"(\.norm\d?)(\.norm)?\.(?=\w+$)", r"\1.batch."),
    (r"mlp_shared", "modulation"),
]
_DISCRIMINATOR_RENAMES = [
    *_SPECTRAL,
    (r"^disc_", "scales."),
    (r"init_conv\.0", "first"),
    (r"conv_(\d)\.0", r"middle.\1"),
    (r"final_conv", "last"),
]
_UNET_RENAMES = [
    (r"^down_path", "encoder"),
    (r"^upsamplers", "enlarge"),
    (r"^up_path", "decoder"),
    (r"^last", "to_classes"),
]


def load_spade(path: Path) -> SPADE:
    """One of our model or run folders, or a run folder of the original, or its generator's file."""
    return import_spade(path) if _is_original(path) else SPADE.from_pretrained(path)


def load_unet(path: Path) -> UNet:
    """One of our model or run folders, or a run folder of the original, or its U-Net's file."""
    return import_unet(path) if _is_original(path) else UNet.from_pretrained(path)


@importer("the original's generator")
def import_spade(path: str | Path) -> SPADE:
    """The generator. `config.yml` gives the data set and the order of the inputs."""
    path = Path(path).expanduser()
    path = path / _GENERATOR if path.is_dir() else path
    weights = renamed(read_state_dict(path), _GENERATOR_RENAMES)
    settings, encoding, inputs, output = _read_config(path.with_name(_CONFIG))
    for gamma in [name for name in weights if "mlp_gamma" in name]:
        both = [weights.pop(gamma), weights.pop(gamma.replace("gamma", "beta"))]
        weights[gamma.replace("mlp_gamma", "modulation.2")] = torch.cat(both)
    hidden = weights.get("body.0.norm1.modulation.0.bias")
    config = SPADEConfig(
        encoding,
        inputs,
        output,
        concat=bool((settings.get("model") or {}).get("concat")),
        width=weights["to_image.weight"].shape[1],
        levels=_count(weights, r"decoder\.\d+\.shortcut\.weight"),
        label_width=128 if hidden is None else len(hidden),
        original_padding=True,
        original_range=True,
    )
    with torch.device("meta"):
        check_fit(path, weights, SPADE(config), f"the generator that its {_CONFIG} describes")
    return SPADE.from_weights(config, weights)


@importer("a discriminator")
def load_discriminator(path: Path, generator: SPADEConfig) -> Discriminator | None:
    """The one in a run folder of the original, or in our checkpoint or run's newest checkpoint."""
    if _is_original(path):
        files = list((path if path.is_dir() else path.parent).glob(_DISCRIMINATOR))
        weights = renamed(read_state_dict(files[0]), _DISCRIMINATOR_RENAMES) if files else {}
    else:
        folder = next((checkpoint_folder(path, step) for step in saved_steps(path)[-1:]), path)
        files = sorted(folder.glob("model_*.safetensors"))[-1:]  # it is the last to be prepared
        try:
            weights = load_file(files[0]) if files else {}
        except (OSError, SafetensorError) as error:
            raise unreadable(files[0], error) from error
    if not files:
        return None
    width, scales = len(weights.get("scales.0.first.bias", [0])), _count(weights, r".*\.last\.bias")
    with torch.device("meta"):
        model = Discriminator(generator, width, scales)
    check_fit(files[0], weights, model, "this generator's discriminator")
    model.to_empty(device="cpu").load_state_dict(weights)
    return model


@importer("the original's U-Net")
def import_unet(path: str | Path) -> UNet:
    """The pickled module, or a state dict of it. `config.yml` gives the data set and the sensor."""
    path = Path(path).expanduser()
    if path.is_dir():
        if len(files := [*path.glob("*.pt"), *path.glob("*.pth")]) != 1:
            raise UserError(
                f"{path} should hold one U-Net, but has {len(files)} .pt files. Name it."
            )
        path = files[0]
    weights = renamed(read_pickled_module(path, "models.unet.UNet"), _UNET_RENAMES)
    if "to_classes.weight" not in weights:
        raise UserError(f"{path} is not a U-Net of the original.")
    _, encoding, inputs, _ = _read_config(path.with_name(_CONFIG), default_input="rgb")
    width, levels = weights["to_classes.weight"].shape[1], _count(weights, r"enlarge\.\d+\.bias")
    config = UNetConfig(encoding, inputs, width, levels)
    with torch.device("meta"):
        check_fit(path, weights, UNet(config), f"the U-Net that its {_CONFIG} describes")
    return UNet.from_weights(config, weights)


def _is_original(path: Path) -> bool:
    return path.is_file() or any((path / name).exists() for name in (_CONFIG, _GENERATOR))


def _count(weights: dict[str, Tensor], pattern: str) -> int:
    return sum(bool(re.fullmatch(pattern, name)) for name in weights)


def _read_config(path: Path, default_input: str = "seg") -> tuple[Any, Encoding, Any, Any]:
    """The settings; and in our terms the encoding, the inputs, and the output if there is one."""
    try:
        settings = read_yaml(path)
        data = settings["dataset"]
        known, given = (
            {"nrw": GEONRW, "dfc": DFC2020}[data["name"]],
            data.get("input", default_input),
        )
        inputs = tuple(_LAYERS[name] for name in ([given] if isinstance(given, str) else given))
        output = _LAYERS[data["output"]] if default_input == "seg" else None
    except (UserError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"cannot use {path}: {reason(error)}. It should have, under dataset: "
            "name (nrw or dfc), "
            "input (seg, dem, rgb or sar) and, for a generator, output."
        ) from error
    scalings = tuple(s for s in (*known.scalings, METRES) if s.layer in (*inputs, output))
    return settings, Encoding(known.classes, scalings), inputs, output
