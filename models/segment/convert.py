"""Imports the original's U-Net, and reads the run folders that it shares with the GAN."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.errors import UserError, reason
from common.land import DFC2020, GEONRW, RAW_HEIGHTS, LandEncoding
from common.safe_load import read_pickled_module, read_yaml
from models.pretrained import check_state_dict, checkpoint_importer, rename_keys
from models.segment.unet import UNet, UNetConfig

ORIGINAL_CONFIG = "config.yml"
ORIGINAL_GENERATOR = "model_gnet.pt"
_LAYERS: dict[str, Any] = {"seg": "labels", "rgb": "image", "sar": "sar", "dem": "dem"}
_UNET_RENAMES = [
    (r"^down_path", "encoder"),
    (r"^upsamplers", "enlarge"),
    (r"^up_path", "decoder"),
    (r"^last", "to_classes"),
]


def load_unet(path: Path) -> UNet:
    """One of our model or run folders, or a run folder of the original, or its U-Net's file."""
    return import_unet(path) if is_original_run(path) else UNet.from_pretrained(path)


@checkpoint_importer("the original's U-Net")
def import_unet(path: str | Path) -> UNet:
    """The pickled module, or a state dict of it. `config.yml` gives the data set and the sensor."""
    path = Path(path).expanduser()
    if path.is_dir():
        if len(files := [*path.glob("*.pt"), *path.glob("*.pth")]) != 1:
            raise UserError(
                f"{path} should hold one U-Net, but has {len(files)} .pt files. Name it."
            )
        path = files[0]
    weights = rename_keys(read_pickled_module(path, "models.unet.UNet"), _UNET_RENAMES)
    if "to_classes.weight" not in weights:
        raise UserError(f"{path} is not a U-Net of the original.")
    _, encoding, inputs, _ = read_original_config(
        path.with_name(ORIGINAL_CONFIG), default_input="rgb"
    )
    width, levels = (
        weights["to_classes.weight"].shape[1],
        count_keys(weights, r"enlarge\.\d+\.bias"),
    )
    config = UNetConfig(encoding, inputs, width, levels)
    with torch.device("meta"):
        check_state_dict(
            path, weights, UNet(config), f"the U-Net that its {ORIGINAL_CONFIG} describes"
        )
    return UNet.from_weights(config, weights)


def is_original_run(path: Path) -> bool:
    return path.is_file() or any(
        (path / name).exists() for name in (ORIGINAL_CONFIG, ORIGINAL_GENERATOR)
    )


def count_keys(weights: dict[str, Tensor], pattern: str) -> int:
    return sum(bool(re.fullmatch(pattern, name)) for name in weights)


def read_original_config(
    path: Path, default_input: str = "seg"
) -> tuple[Any, LandEncoding, Any, Any]:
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
    scalings = tuple(s for s in (*known.scalings, RAW_HEIGHTS) if s.layer in (*inputs, output))
    return settings, LandEncoding(known.classes, scalings), inputs, output
