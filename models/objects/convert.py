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
    stored_model_name,
)

Weights = dict[str, Tensor]

# (pattern, replacement) rules, applied in order to each of the original's keys.
_MULMON_RENAMES = [
    (r"^lmbda0", "start"),
    (r"^decoder\.convs\.(\d+)", lambda match: f"decoder.layers.{int(match[1]) // 2 - 1}"),
    (r"^refine_net\.convnet\.convs", "refiner.convolutions"),
    (r"^refine_net(\.convnet)?", "refiner"),
    (r"fc_out", "update"),
]
_IODINE_RENAMES = [
    (r"^decoder\.mlc\.layers\.(\d+)", lambda match: f"decoder.layers.{int(match[1]) - 1}"),
    (r"^refine\.mlc\.layers\.(\d+)", lambda match: f"refine.convolutions.{2 * int(match[1])}"),
    (r"^refine\.mlp\.layers", "refine.mlp"),
    (r"^refine\b", "refiner"),
]
# For each of our refiner's input channels, its index in the original. Both originals put the
# column coordinate before the row.
_MULMON_CHANNELS = [*range(15), 16, 15]
_IODINE_CHANNELS = [*range(8), 9, 10, 11, 12, 8, 13, 14, 16, 15]
_GRADIENT_CHANNELS = slice(8, 12)
_REFINER_INPUT = "refiner.convolutions.0.weight"


def load_slot_model(path: Path) -> MulMON | IODINE:
    """Load a model folder, a run folder, or a checkpoint of the original MulMON or IODINE port."""
    if not path.is_file():
        return (IODINE if stored_model_name(path) == "IODINE" else MulMON).from_pretrained(path)
    weights = read_state_dict(path)
    if "posterior.init_mean" in weights:
        return _convert_iodine(path, weights)
    return _convert_mulmon(path, weights)


def import_mulmon(path: str | Path) -> MulMON:
    """Import the original MulMON's `checkpoint-epochN.pth`, reading its sizes from the weights."""
    path = Path(path).expanduser()
    return _convert_mulmon(path, read_state_dict(path))


def import_iodine(path: str | Path) -> IODINE:
    """Import a checkpoint of the IODINE port.

    The weights do not give the image size or the number of slots, so these are taken from the
    port's CLEVR6 preset if the latent size is 64 or more, and otherwise from Multi-dSprites.
    """
    path = Path(path).expanduser()
    return _convert_iodine(path, read_state_dict(path))


@checkpoint_importer("the original MulMON or IODINE")
def _convert_mulmon(path: Path, stored: Weights) -> MulMON:
    """Build a MulMON from the original's state dict `stored`, which was read from `path`."""
    weights = rename_keys(stored, _MULMON_RENAMES)
    _, _, height, width = weights.pop("decoder.coord_map_const").shape
    entries = len(weights["view_encoder.2.weight"])
    known: dict[int, ViewpointEncoding] = {3: "azimuth", 7: "cos-sin"}  # CLEVR and Jaco
    config = MulMONConfig(
        size=(height - 8, width - 8),  # four unpadded 3x3 convolutions trim the coordinate map
        latent=weights["start"].shape[1] // 2,
        viewpoint=known.get(entries, "raw"),
        camera_entries=POSE_ENTRIES if entries in known else entries,
    )
    _split_first_layer(weights, [0, 1])
    weights[_REFINER_INPUT] = weights[_REFINER_INPUT][:, _MULMON_CHANNELS]
    with torch.device("meta"):
        check_state_dict(path, weights, MulMON(config), "the original MulMON")
    return MulMON.from_weights(config, weights)


@checkpoint_importer("the port of IODINE")
def _convert_iodine(path: Path, stored: Weights) -> IODINE:
    """Build an IODINE from the port's state dict `stored`, which was read from `path`."""
    weights = rename_keys(stored, _IODINE_RENAMES)
    start = [weights.pop(f"posterior.init_{name}") for name in ("mean", "logvar")]
    weights["start"] = torch.cat(start)[None]
    latent = len(start[0])
    layers = sum(bool(re.fullmatch(r"decoder\.layers.*weight", name)) for name in weights)
    refiner_layers = sum(bool(re.fullmatch(r"refiner\.conv.*weight", name)) for name in weights)
    for kind in ("weight", "bias"):
        weights[f"decoder.layers.{layers - 1}.{kind}"] = weights.pop(f"decoder.conv.{kind}")
        heads = [weights.pop(f"refiner.{name}_update.{kind}") for name in ("mean", "logvar")]
        weights[f"refiner.update.{kind}"] = torch.cat(heads)
    _split_first_layer(weights, [1, 0])

    # The port differentiates the ELBO and we the loss, so its gradients have the opposite sign.
    weights[_REFINER_INPUT] = weights[_REFINER_INPUT][:, _IODINE_CHANNELS]
    weights[_REFINER_INPUT][:, _GRADIENT_CHANNELS] *= -1
    # The port's LSTM takes [features, λ, gradient], and ours takes [λ, gradient, features].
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
        refiner_widths=(len(weights[_REFINER_INPUT]),) * refiner_layers,
        lstm_width=state,
    )
    with torch.device("meta"):
        check_state_dict(path, weights, IODINE(config), "the port of IODINE")
    return IODINE.from_weights(config, weights)


def _split_first_layer(weights: Weights, row_and_column: list[int]) -> None:
    """Split the decoder's first convolution into its latent and coordinate terms, in place.

    The renaming rules leave it at index -1. `row_and_column` says which of its two coordinate
    channels is the row and which the column.
    """
    joined = weights.pop("decoder.layers.-1.weight")
    weights["decoder.from_latent.weight"] = joined[:, :-2]
    weights["decoder.from_coordinates.weight"] = joined[:, -2:][:, row_and_column]
    weights["decoder.from_coordinates.bias"] = weights.pop("decoder.layers.-1.bias")
