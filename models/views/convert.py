"""Imports checkpoints of iShohei220's torch-gqn and torch-jump, and of the sketch-to-3D fork."""

import re
from pathlib import Path

import torch
from torch import Tensor

from common.errors import UserError
from models.pretrained import (
    check_state_dict,
    checkpoint_importer,
    read_state_dict,
    rename_keys,
    stored_model_name,
)
from models.views.gqn import GQN, Encoder, GQNConfig
from models.views.jump import JUMP, JUMPConfig

Weights = dict[str, Tensor]

# (pattern, replacement) rules, applied in order to each of the original's keys.
_PYRAMID_RENAMES = [
    (r"^(phi|m_theta)\.net\.0", "encoder.from_image"),
    (r"^(phi|m_theta)\.net\.(\d)", lambda match: f"encoder.layers.{int(match[2]) // 2 - 1}"),
]
_TOWER_LAYERS = {1: "from_image", 2: "first_skip", 3: "first_in", 4: "first_out"}
_TOWER_LAYERS |= {5: "skip", 6: "inner", 7: "second_out", 8: "last"}
_GQN_RENAMES = [
    *_PYRAMID_RENAMES,
    (r"^phi\.conv(\d)", lambda match: f"encoder.{_TOWER_LAYERS.get(int(match[1]))}"),
    (r"_core\.(?=\D)", "_core.0."),
    (r"^inference_core", "inference"),
    (r"^generation_core", "generator"),
    (r"downsample_x", "read_image"),
    (r"downsample_u", "read_canvas"),
    (r"upsample_v", "spread_viewpoint"),
    (r"upsample_r", "spread_scene"),
    (r"upsample_h", "paint"),
    (r"^eta_pi", "prior"),
    (r"^eta_e", "posterior"),
    (r"^eta_g", "to_image"),
]
_JUMP_RENAMES = [
    *_PYRAMID_RENAMES,
    (r"conv1", "read_scene"),
    (r"conv2", "head"),
    (r"^m_gamma\.conv", "m_gamma.read"),
    (r"^m_gamma\.transconv", "m_gamma.paint"),
    (r"^m_gamma", "renderer"),
    (r"^transconv", "to_image"),
    (r"\.lstm\.", ".core."),
]


def load_view_model(
    path: Path, encoder: Encoder | None = None, layers: int | None = None
) -> GQN | JUMP:
    """Load a model folder, a run folder, or a checkpoint file of the original GQN or JUMP."""
    if not path.is_file():
        return (JUMP if stored_model_name(path) == "JUMP" else GQN).from_pretrained(path)
    weights = read_state_dict(path)
    if "m_gamma.conv.weight" in weights:
        return _convert_jump(path, weights, layers)
    return _convert_gqn(path, weights, encoder, layers)


def import_gqn(path: str | Path, encoder: Encoder | None = None, layers: int | None = None) -> GQN:
    """Import the original GQN's `model-final.pt`, or a checkpoint of the sketch fork.

    The tower and pool encoders have the same weights, so `encoder` must say which it is. Shared
    cores do not reveal the number of layers, so such a checkpoint also needs `layers`.
    """
    path = Path(path).expanduser()
    return _convert_gqn(path, read_state_dict(path), encoder, layers)


def import_jump(path: str | Path, layers: int | None = None) -> JUMP:
    """Import the original JUMP's `model-final.pt`. `layers` defaults to that of its preset."""
    path = Path(path).expanduser()
    return _convert_jump(path, read_state_dict(path), layers)


@checkpoint_importer("the original GQN")
def _convert_gqn(path: Path, stored: Weights, encoder: Encoder | None, layers: int | None) -> GQN:
    """Build a GQN from the original's state dict `stored`, which was read from `path`."""
    if "eta_g.weight" not in stored:
        raise UserError(f"{path} is not a checkpoint of the original GQN or JUMP.")
    # Unshared cores are numbered by layer. Shared ones have no number, which leaves this empty.
    matches = (re.match(r"generation_core\.(\d+)", name) for name in stored)
    cores = {match[1] for match in matches if match}
    if "phi.net.0.weight" in stored:
        encoder = "pyramid"
    elif encoder not in ("tower", "pool"):
        raise UserError(
            f"{path} does not record its encoder: add --encoder tower or --encoder pool."
        )
    layers = len(cores) or layers
    if not layers:
        raise UserError(
            f"{path} has shared cores, so its number of layers is unknown: add --layers."
        )

    weights = rename_keys(stored, _GQN_RENAMES)
    channels = len(weights["to_image.weight"])
    entries = len(weights["generator.0.spread_viewpoint.weight"])
    config = GQNConfig(
        channels=channels,
        context_channels=channels,
        # The sketch fork has 8 entries, and a bug that encodes the yaw twice.
        viewpoint="yaw-twice" if entries == 8 else "cos-sin",
        camera_entries=entries - 2,
        encoder=encoder,
        layers=layers,
        shared_core=not cores,
        latent=len(weights["prior.weight"]) // 2,
    )
    _split_gqn(weights, config, len(cores) or 1)

    with torch.device("meta"):
        model = GQN(config)
    # Drop the weights that have no effect: the tower's spread_scene, and those that multiply
    # the first layer's all-zero states.
    extra = weights.keys() - model.state_dict().keys()
    unused = {key for key in extra if re.search(r"spread_scene|\.0\.(from_state|read_canvas)", key)}
    weights = {name: tensor for name, tensor in weights.items() if name not in unused}
    check_state_dict(path, weights, model, "the original GQN")
    return GQN.from_weights(config, weights)


def _split_gqn(weights: Weights, config: GQNConfig, cores: int) -> None:
    """Split each of GQN's convolutions on concatenated inputs into one per input, in place."""
    entries, scene, width = config.viewpoint_size, config.encoder_widths[-1], config.width
    if config.encoder == "pyramid":
        _split_first_layer(weights, entries)
    else:
        _join(weights, "encoder", ["skip", "inner"], "second_in")
        parts = [("second_in", scene), ("from_viewpoint", entries)]
        _split(weights, "encoder", "second_in", parts, "second_in")
    # Each LSTM's inputs, in the order in which the original concatenates them.
    shared = [("from_viewpoint", entries), ("from_scene", scene)]
    for core in range(cores):
        inputs = [("from_state", config.inference_width), ("from_own", config.channels), *shared]
        inputs += [("from_state", width + config.canvas_width)]
        _split_cell(weights, f"inference.{core}", inputs, "from_viewpoint")
        inputs = [("from_state", width), *shared, ("from_own", config.latent)]
        _split_cell(weights, f"generator.{core}", inputs, "from_viewpoint")


@checkpoint_importer("the original JUMP")
def _convert_jump(path: Path, stored: Weights, layers: int | None) -> JUMP:
    """Build a JUMP from the original's state dict `stored`, which was read from `path`."""
    weights = rename_keys(stored, _JUMP_RENAMES)
    canvas, channels, _, _ = weights["to_image.weight"].shape
    width, _, stride, _ = weights["renderer.paint.weight"].shape
    entries = weights["encoder.from_image.weight"].shape[1] - channels
    config = JUMPConfig(
        channels=channels,
        context_channels=channels,
        camera_entries=entries,
        layers=layers or (4 if entries == 1 else 6),  # the Narratives preset, or the default
        width=width,
        inference_width=weights["prior.head.weight"].shape[1],
        canvas_width=canvas,
        latent=len(weights["prior.head.weight"]) // 2,
        stride=4 * stride,
        scene_width=len(weights["prior.read_scene.weight"]),
        read_width=len(weights["renderer.read.weight"]),
    )
    _split_first_layer(weights, entries)
    parts = [("from_state", config.inference_width), ("from_scene", config.scene_width)]
    for core in ("prior", "posterior"):
        _split_cell(weights, core, [*parts, ("from_state", config.latent)], "from_scene")
    parts = [("from_hidden", width), ("from_latent", config.latent)]
    parts += [("from_viewpoint", entries), ("from_canvas", config.read_width)]
    _split_cell(weights, "renderer", parts, "from_viewpoint")
    with torch.device("meta"):
        check_state_dict(path, weights, JUMP(config), "the original JUMP")
    return JUMP.from_weights(config, weights)


def _split_first_layer(weights: Weights, entries: int) -> None:
    """Split the pyramid's first convolution into its viewpoint and image terms, in place."""
    channels = weights["encoder.from_image.weight"].shape[1] - entries
    parts = [("from_viewpoint", entries), ("from_image", channels)]
    _split(weights, "encoder", "from_image", parts, "from_image")


def _split_cell(weights: Weights, module: str, parts: list[tuple[str, int]], biased: str) -> None:
    """Regroup an LSTM's weights: the original has a convolution per gate, and we one per input."""
    _join(weights, module, [f"core.{g}" for g in ("forget", "input", "output", "state")], "gates")
    _split(weights, module, "gates", parts, biased)


def _join(weights: Weights, module: str, layers: list[str], joined: str) -> None:
    """Merge `layers`, which share an input, into one layer `joined` with all their outputs."""
    for kind in ("weight", "bias"):
        parts = [weights.pop(f"{module}.{layer}.{kind}") for layer in layers]
        weights[f"{module}.{joined}.{kind}"] = torch.cat(parts)


def _split(
    weights: Weights, module: str, layer: str, parts: list[tuple[str, int]], biased: str
) -> None:
    """Split a layer's input channels, in order, among the (name, channels) pairs of `parts`.

    A name that appears twice gets both slices. The layer named `biased` gets the bias.
    """
    weights[f"{module}.{biased}.bias"] = weights.pop(f"{module}.{layer}.bias")
    names, channels = zip(*parts, strict=True)
    pieces = weights.pop(f"{module}.{layer}.weight").split(list(channels), dim=1)
    for name in set(names):
        own = [piece for owner, piece in zip(names, pieces, strict=True) if owner == name]
        weights[f"{module}.{name}.weight"] = torch.cat(own, dim=1)
