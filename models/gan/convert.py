"""Imports run folders of the original land-cover GAN, and of its U-Net."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from common.file_checks import read_error
from common.model_folder import checkpoint_folder, saved_steps
from models.gan.discriminator import Discriminator
from models.gan.spade import SPADE, SPADEConfig
from models.pretrained import check_state_dict, checkpoint_importer, read_state_dict, rename_keys
from models.segment.convert import (
    ORIGINAL_CONFIG,
    ORIGINAL_GENERATOR,
    count_keys,
    is_original_run,
    read_original_config,
)

_DISCRIMINATOR_FILE = "model_dnet.pt"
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


def load_spade(path: Path) -> SPADE:
    """One of our model or run folders, or a run folder of the original, or its generator's file."""
    return import_spade(path) if is_original_run(path) else SPADE.from_pretrained(path)


@checkpoint_importer("the original's generator")
def import_spade(path: str | Path) -> SPADE:
    """The generator. `config.yml` gives the data set and the order of the inputs."""
    path = Path(path).expanduser()
    path = path / ORIGINAL_GENERATOR if path.is_dir() else path
    weights = rename_keys(read_state_dict(path), _GENERATOR_RENAMES)
    settings, encoding, inputs, output = read_original_config(path.with_name(ORIGINAL_CONFIG))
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
        levels=count_keys(weights, r"decoder\.\d+\.shortcut\.weight"),
        label_width=128 if hidden is None else len(hidden),
        original_padding=True,
        original_range=True,
    )
    with torch.device("meta"):
        check_state_dict(
            path, weights, SPADE(config), f"the generator that its {ORIGINAL_CONFIG} describes"
        )
    return SPADE.from_weights(config, weights)


@checkpoint_importer("a discriminator")
def load_discriminator(path: Path, generator: SPADEConfig) -> Discriminator | None:
    """The one in a run folder of the original, or in our checkpoint or run's newest checkpoint."""
    if is_original_run(path):
        files = list((path if path.is_dir() else path.parent).glob(_DISCRIMINATOR_FILE))
        weights = rename_keys(read_state_dict(files[0]), _DISCRIMINATOR_RENAMES) if files else {}
    else:
        folder = next((checkpoint_folder(path, step) for step in saved_steps(path)[-1:]), path)
        files = sorted(folder.glob("model_*.safetensors"))[-1:]  # it is the last to be prepared
        try:
            weights = load_file(files[0]) if files else {}
        except (OSError, SafetensorError) as error:
            raise read_error(files[0], error) from error
    if not files:
        return None
    width, scales = (
        len(weights.get("scales.0.first.bias", [0])),
        count_keys(weights, r".*\.last\.bias"),
    )
    with torch.device("meta"):
        model = Discriminator(generator, width, scales)
    check_state_dict(files[0], weights, model, "this generator's discriminator")
    model.to_empty(device="cpu").load_state_dict(weights)
    return model
