"""Imports checkpoints of NanboLi/MulMON, and of zhixuan-lin's port of IODINE."""

import re
from pathlib import Path

import torch
from torch import Tensor

from common.viewpoints import POSE_ENTRIES, ViewpointEncoding
from models.objects.iodine import IODINE, IODINEConfig
from models.objects.mulmon import MulMON, MulMONConfig
from models.pretrained import (
    check_state_dict,
    checkpoint_importer,
    read_state_dict,
    rename_keys,
    stored_class,
)

Weights = dict[str, Tensor]

# Applied in order to each of the original's names.
_MULMON = [
    (r"^lmbda0", "start"),
    (r"^decoder\.convs\.(\d+)", lambda match: f"decoder.layers.{int(match[1]) // 2 - 1}"),
    (r"^refine_net\.convnet\.convs", "refiner.convolutions"),
    (r"^refine_net(\.convnet)?", "refiner"),
    (r"fc_out", "update"),
]
_IODINE = [
    (r"^decoder\.mlc\.layers\.(\d+)", lambda match: f"decoder.layers.{int(match[1]) - 1}"),
    (r"^refine\.mlc\.layers\.(\d+)", lambda match: f"refine.convolutions.{2 * int(match[1])}"),
    (r"^refine\.mlp\.layers", "refine.mlp"),
    (r"^refine\b", "refiner"),
]
# Where each of our channels of evidence stands among the original's. Both have column, then row.
_MULMON_CHANNELS = [*range(15), 16, 15]
_IODINE_CHANNELS = [*range(8), 9, 10, 11, 12, 8, 13, 14, 16, 15]
_GRADIENT_CHANNELS = slice(8, 12)
_FIRST = "refiner.convolutions.0.weight"


def load_slot_model(path: Path) -> MulMON | IODINE:
    """One of our model or run folders, or a checkpoint file of an original."""
    if not path.is_file():
        return (IODINE if stored_class(path) == "IODINE" else MulMON).from_pretrained(path)
    weights = read_state_dict(path)
    return _iodine(path, weights) if "posterior.init_mean" in weights else _mulmon(path, weights)


def import_mulmon(path: str | Path) -> MulMON:
    """The model in an original `checkpoint-epochN.pth`. Its sizes are read from the weights."""
    path = Path(path).expanduser()
    return _mulmon(path, read_state_dict(path))


def import_iodine(path: str | Path) -> IODINE:
    """The model in a checkpoint of the port, with the size and slots of the nearer preset."""
    path = Path(path).expanduser()
    return _iodine(path, read_state_dict(path))


@checkpoint_importer("the original MulMON or IODINE")
def _mulmon(path: Path, stored: Weights) -> MulMON:
    weights = rename_keys(stored, _MULMON)
    _, _, height, width = weights.pop("decoder.coord_map_const").shape
    entries = len(weights["view_encoder.2.weight"])
    known: dict[int, ViewpointEncoding] = {3: "azimuth", 7: "cos-sin"}  # CLEVR and Jaco
    config = MulMONConfig(
        size=(height - 8, width - 8),
        latent=weights["start"].shape[1] // 2,
        viewpoint=known.get(entries, "raw"),
        camera_entries=POSE_ENTRIES if entries in known else entries,
    )
    _split_first_layer(weights, [0, 1])
    weights[_FIRST] = weights[_FIRST][:, _MULMON_CHANNELS]
    with torch.device("meta"):
        check_state_dict(path, weights, MulMON(config), "the original MulMON")
    return MulMON.from_weights(config, weights)


@checkpoint_importer("the port of IODINE")
def _iodine(path: Path, stored: Weights) -> IODINE:
    weights = rename_keys(stored, _IODINE)
    start = [weights.pop(f"posterior.init_{name}") for name in ("mean", "logvar")]
    weights["start"], latent = torch.cat(start)[None], len(start[0])
    layers = sum(bool(re.fullmatch(r"decoder\.layers.*weight", name)) for name in weights)
    halvings = sum(bool(re.fullmatch(r"refiner\.conv.*weight", name)) for name in weights)
    for kind in ("weight", "bias"):
        weights[f"decoder.layers.{layers - 1}.{kind}"] = weights.pop(f"decoder.conv.{kind}")
        heads = [weights.pop(f"refiner.{name}_update.{kind}") for name in ("mean", "logvar")]
        weights[f"refiner.update.{kind}"] = torch.cat(heads)
    _split_first_layer(weights, [1, 0])

    # The port climbs the ELBO where we descend the loss, so its gradients have the other sign.
    weights[_FIRST] = weights[_FIRST][:, _IODINE_CHANNELS]
    weights[_FIRST][:, _GRADIENT_CHANNELS] *= -1
    state = weights["refiner.lstm.weight_hh"].shape[1]
    parts = weights["refiner.lstm.weight_ih"].split([state, 2 * latent, 2 * latent], dim=1)
    weights["refiner.lstm.weight_ih"] = torch.cat([parts[1], -parts[2], parts[0]], dim=1)

    width, _, kernel, _ = weights["decoder.from_latent.weight"].shape
    is_clevr = latent >= 64
    config = IODINEConfig(
        size=(128, 128) if is_clevr else (64, 64),
        slots=7 if is_clevr else 6,
        latent=latent,
        decoder_width=width,
        decoder_layers=layers,
        kernel=kernel,
        refiner_widths=(len(weights[_FIRST]),) * halvings,
        lstm_width=state,
    )
    with torch.device("meta"):
        check_state_dict(path, weights, IODINE(config), "the port of IODINE")
    return IODINE.from_weights(config, weights)


def _split_first_layer(weights: Weights, row_and_column: list[int]) -> None:
    joined = weights.pop("decoder.layers.-1.weight")
    weights["decoder.from_latent.weight"] = joined[:, :-2]
    weights["decoder.from_coordinates.weight"] = joined[:, -2:][:, row_and_column]
    weights["decoder.from_coordinates.bias"] = weights.pop("decoder.layers.-1.bias")
