"""Imports checkpoints of facebookresearch/improved_vrnn: its `vrnn` and `vrnn_hier` models."""

from pathlib import Path

import torch
from torch import Tensor

from common.errors import UserError
from common.safe_load import read_json
from models.pretrained import check_state_dict, checkpoint_importer, read_state_dict, rename_keys
from models.vae.vrnn import VRNN, VRNNConfig

# From the original's state-dict keys to ours. The rules are applied in order.
_RENAMES = [
    (r"\.(model|main)\b", ""),
    (r"^emb_net", "encoder"),
    (r"conv_0\.0", "body.1"),
    (r"conv_0\.1", "body.2"),
    (r"conv_1\.0", "body.4"),
    (r"conv_1\.1", "body.5"),
    (r"conv_s", "skip"),
    (r"ih_gates", "from_input"),
    (r"hh_gates", "from_hidden"),
    (r"c_norm", "cell_norm"),
    (r"^(prior|posterior)_nets\.(\d)\.([01])", r"\1s.\2.stem.\3"),
    (r"^(prior|posterior)_nets\.(\d)\.2", r"\1s.\2.lstm"),
    (r"^(prior|posterior)_nets\.(\d)\.3", r"\1s.\2.head"),
    (r"^(prior|posterior)_nets\.(\d)\.4", r"\1s.\2.head_norm"),
    (r"^render_nets\.5\.2", "to_frame"),
    (r"^render_nets\.(\d)\.0", r"decoder.\1.lstm"),
    (r"^render_nets\.(\d)\.1", r"decoder.\1.onward"),
    (r"^init_nets", "decoder_init_nets"),
    (r"init_nets\.(\d)\.0", r"starts.\1.layers"),
    (r"init_nets\.(\d)\.1", r"starts.\1.layers.3"),
    (r"init_nets\.(\d)\.2", r"starts.\1.layers.4"),
]


def load_vrnn(path: Path) -> VRNN:
    """Load a VRNN from one of our model or run folders, or from the original's checkpoint file."""
    return import_vrnn(path) if path.is_file() else VRNN.from_pretrained(path)


@checkpoint_importer("the original vrnn or vrnn_hier")
def import_vrnn(path: str | Path) -> VRNN:
    """Import a checkpoint such as `checkpoints/00001.pth`, inferring the sizes from its weights."""
    path = Path(path).expanduser()
    _refuse_large_frames(path)
    weights = rename_keys(read_state_dict(path), _RENAMES)
    config = _infer_config(weights)
    _split_heads(weights, config)

    with torch.device("meta"):
        model = VRNN(config)
    # On 1x1 feature maps we keep only a 3x3 kernel's centre: its other taps see only padding.
    for name, ours in model.state_dict().items():
        if ours.shape[2:] == (1, 1) and weights.get(name, ours).shape[2:] == (3, 3):
            weights[name] = weights[name][:, :, 1:2, 1:2]
    check_state_dict(path, weights, model, "the original vrnn or vrnn_hier")
    return VRNN.from_weights(config, weights)


def _infer_config(weights: dict[str, Tensor]) -> VRNNConfig:
    width, channels, _, _ = weights["encoder.0.0.weight"].shape
    return VRNNConfig(
        channels=channels,
        context=len(weights["decoder_starts.5.layers.0.weight"]) // width,
        levels=3 if "priors.2.head.weight" in weights else 1,
        width=width,
        top_latent=len(weights["priors.0.head.weight"]) // 2,
        conditioned_prior=False,
    )


def _split_heads(weights: dict[str, Tensor], config: VRNNConfig) -> None:
    """Split each posterior head, whose input is [coarser latents, LSTM output], by input."""
    for level in range(1, config.levels):
        head, coarser = f"posteriors.{level}.head", config.latents[:level]
        joined = weights[f"{head}.weight"]
        *parts, own = joined.split([*coarser, joined.shape[1] - sum(coarser)], dim=1)
        weights[f"{head}.weight"] = own
        weights |= {f"{head}_coarser.{i}.weight": part for i, part in enumerate(parts)}


def _refuse_large_frames(path: Path) -> None:
    """Refuse a 128x128 model. The weights do not show the frame size, but the run's flags do."""
    flags = path.absolute().parent.parent / "config.json"
    in_run = path.absolute().parent.name == "checkpoints" and flags.is_file()
    if in_run and read_json(flags).get("dataset") == "cityscapes128":
        raise UserError(
            f"{path} was trained on 128x128 frames, according to {flags}. At that size the "
            "original's top feature map is 5x5, while ours is always 1x1, so only its 64x64 "
            "models can be imported."
        )
