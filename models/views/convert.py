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
    stored_class,
)
from models.views.gqn import GQN, Encoder, GQNConfig
from models.views.jump import JUMP, JUMPConfig

Weights = dict[str, Tensor]

# Applied in order to each of the original's names.
_PYRAMID = [
    (r"^(phi|m_theta)\.net\.0", "encoder.from_image"),
    (r"^(phi|m_theta)\.net\.(\d)", lambda match: f"encoder.layers.{int(match[2]) // 2 - 1}"),
]
_TOWER = {1: "from_image", 2: "first_skip", 3: "first_in", 4: "first_out"}
_TOWER |= {5: "skip", 6: "inner", 7: "second_out", 8: "last"}
_GQN = [
    *_PYRAMID,
    (r"^phi\.conv(\d)", lambda match: f"encoder.{_TOWER.get(int(match[1]))}"),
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
_JUMP = [
    *_PYRAMID,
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
    """One of our model or run folders, or a checkpoint file of an original."""
    if not path.is_file():
        return (JUMP if stored_class(path) == "JUMP" else GQN).from_pretrained(path)
    weights = read_state_dict(path)
    if "m_gamma.conv.weight" in weights:
        return _jump(path, weights, layers)
    return _gqn(path, weights, encoder, layers)


def import_gqn(path: str | Path, encoder: Encoder | None = None, layers: int | None = None) -> GQN:
    """The model in an original `model-final.pt`, or in a file of the sketch fork.

    Tower and pool have the same weights, and shared cores do not tell the number of layers, so
    those must be named.
    """
    path = Path(path).expanduser()
    return _gqn(path, read_state_dict(path), encoder, layers)


def import_jump(path: str | Path, layers: int | None = None) -> JUMP:
    """The model in an original `model-final.pt`. By default it has the layers of its preset."""
    path = Path(path).expanduser()
    return _jump(path, read_state_dict(path), layers)


@checkpoint_importer("the original GQN")
def _gqn(path: Path, stored: Weights, encoder: Encoder | None, layers: int | None) -> GQN:
    if "eta_g.weight" not in stored:
        raise UserError(f"{path} is not a checkpoint of the original GQN or JUMP.")
    cores = {match[1] for name in stored if (match := re.match(r"generation_core\.(\d+)", name))}
    if "phi.net.0.weight" in stored:
        encoder = "pyramid"
    elif encoder not in ("tower", "pool"):
        raise UserError(f"{path} does not say which it has: add --encoder tower or --encoder pool.")
    if not (layers := len(cores) or layers):
        raise UserError(f"{path} has shared cores, and does not say how often: add --layers.")

    weights = rename_keys(stored, _GQN)
    channels = len(weights["to_image.weight"])
    entries = len(weights["generator.0.spread_viewpoint.weight"])
    config = GQNConfig(
        channels=channels,
        context_channels=channels,
        viewpoint="yaw-twice" if entries == 8 else "cos-sin",  # the fork, with its slip
        camera_entries=entries - 2,
        encoder=encoder,
        layers=layers,
        shared_core=not cores,
        latent=len(weights["prior.weight"]) // 2,
    )
    _split_gqn(weights, config, len(cores) or 1)

    with torch.device("meta"):
        model = GQN(config)
    # The tower's spread_scene is never used, and a first layer's states are all zero.
    idle = weights.keys() - model.state_dict().keys()
    idle = {name for name in idle if re.search(r"spread_scene|\.0\.(from_state|read_canvas)", name)}
    weights = {name: tensor for name, tensor in weights.items() if name not in idle}
    check_state_dict(path, weights, model, "the original GQN")
    return GQN.from_weights(config, weights)


def _split_gqn(weights: Weights, config: GQNConfig, cores: int) -> None:
    entries, scene, width = config.viewpoint_size, config.encoder_widths[-1], config.width
    if config.encoder == "pyramid":
        _split_first_layer(weights, entries)
    else:
        _join(weights, "encoder", ["skip", "inner"], "second_in")
        parts = [("second_in", scene), ("from_viewpoint", entries)]
        _split(weights, "encoder", "second_in", parts, "second_in")
    given = [("from_viewpoint", entries), ("from_scene", scene)]
    for core in range(cores):
        seen = [("from_state", config.inference_width), ("from_own", config.channels), *given]
        seen += [("from_state", width + config.canvas_width)]
        _split_cell(weights, f"inference.{core}", seen, "from_viewpoint")
        drawn = [("from_state", width), *given, ("from_own", config.latent)]
        _split_cell(weights, f"generator.{core}", drawn, "from_viewpoint")


@checkpoint_importer("the original JUMP")
def _jump(path: Path, stored: Weights, layers: int | None) -> JUMP:
    weights = rename_keys(stored, _JUMP)
    canvas, channels, _, _ = weights["to_image.weight"].shape
    width, _, stride, _ = weights["renderer.paint.weight"].shape
    entries = weights["encoder.from_image.weight"].shape[1] - channels
    config = JUMPConfig(
        channels=channels,
        context_channels=channels,
        camera_entries=entries,
        layers=layers or (4 if entries == 1 else 6),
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
    channels = weights["encoder.from_image.weight"].shape[1] - entries
    parts = [("from_viewpoint", entries), ("from_image", channels)]
    _split(weights, "encoder", "from_image", parts, "from_image")


def _split_cell(weights: Weights, module: str, parts: list[tuple[str, int]], biased: str) -> None:
    """The original has a convolution for each gate; we have one for each input."""
    _join(weights, module, [f"core.{g}" for g in ("forget", "input", "output", "state")], "gates")
    _split(weights, module, "gates", parts, biased)


def _join(weights: Weights, module: str, layers: list[str], joined: str) -> None:
    for kind in ("weight", "bias"):
        parts = [weights.pop(f"{module}.{layer}.{kind}") for layer in layers]
        weights[f"{module}.{joined}.{kind}"] = torch.cat(parts)


def _split(
    weights: Weights, module: str, layer: str, parts: list[tuple[str, int]], biased: str
) -> None:
    """Share a layer's input channels, in order, among the layers that `parts` names."""
    weights[f"{module}.{biased}.bias"] = weights.pop(f"{module}.{layer}.bias")
    names, channels = zip(*parts, strict=True)
    pieces = weights.pop(f"{module}.{layer}.weight").split(list(channels), dim=1)
    for name in set(names):
        own = [piece for owner, piece in zip(names, pieces, strict=True) if owner == name]
        weights[f"{module}.{name}.weight"] = torch.cat(own, dim=1)
