"""Imports checkpoints of facebookresearch/improved_vrnn: its `vrnn` and `vrnn_hier` models."""

from pathlib import Path

import torch
from torch import Tensor

from common.errors import UserError
from common.safe_load import read_json
from models.pretrained import check_state_dict, checkpoint_importer, read_state_dict, rename_keys
from models.vae.vrnn import VRNN, VRNNConfig

# Applied in order to each of the original's names.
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
    """One of our model or run folders, or a checkpoint file of the original."""
    return import_vrnn(path) if path.is_file() else VRNN.from_pretrained(path)


@checkpoint_importer("the original vrnn or vrnn_hier")
def import_vrnn(path: str | Path) -> VRNN:
    """The model in an original `checkpoints/00001.pth`. Its sizes are read from the weights."""
    path = Path(path).expanduser()
    _refuse_large_frames(path)
    weights = rename_keys(read_state_dict(path), _RENAMES)
    config = _config_of(weights)
    _split_heads(weights, config)

    with torch.device("meta"):
        model = VRNN(config)
    for name, ours in model.state_dict().items():
        if ours.shape[2:] == (1, 1) and weights.get(name, ours).shape[2:] == (3, 3):
            weights[name] = weights[name][:, :, 1:2, 1:2]  # the other taps only ever met padding
    check_state_dict(path, weights, model, "the original vrnn or vrnn_hier")
    return VRNN.from_weights(config, weights)


def _config_of(weights: dict[str, Tensor]) -> VRNNConfig:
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
    """A posterior's head reads [coarser draws, LSTM output]; ours has a weight for each."""
    for level in range(1, config.levels):
        head, coarser = f"posteriors.{level}.head", config.latents[:level]
        joined = weights[f"{head}.weight"]
        *parts, own = joined.split([*coarser, joined.shape[1] - sum(coarser)], dim=1)
        weights[f"{head}.weight"] = own
        weights |= {f"{head}_coarser.{i}.weight": part for i, part in enumerate(parts)}


def _refuse_large_frames(path: Path) -> None:
    """The weights do not tell the frame size, but the flags that were stored beside them do."""
    flags = path.absolute().parent.parent / "config.json"
    in_run = path.absolute().parent.name == "checkpoints" and flags.is_file()
    if in_run and read_json(flags).get("dataset") == "cityscapes128":
        raise UserError(
            f"{path} was trained on 128x128 frames, says {flags}. The original's top map is "
            "then 5x5 and ours is always 1x1, so only its 64x64 models can be imported."
        )
