"""Imports generators and discriminators of the original land-cover GAN, gbaier/rs_img_synth."""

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
# From the original's state-dict keys to ours. The rules are applied in order.
_SPECTRAL_RENAMES = [(r"weight_orig$", "weight"), (r"weight_([uv])$", r"\1")]
_GENERATOR_RENAMES = [
    *_SPECTRAL_RENAMES,
    (r"^(encoder\.)?init_conv\.1", "stem"),
    (r"^encoder\.down", "encoder."),
    (r"^(body|head)\.body", "body."),
    (r"^decoder\.up", "decoder."),
    (r"^decoder\.final_conv\.1", "to_image"),
    (r"(\.norm\d?)(\.norm)?\.(?=\w+$)", r"\1.batch."),
    (r"mlp_shared", "modulation"),
]
_DISCRIMINATOR_RENAMES = [
    *_SPECTRAL_RENAMES,
    (r"^disc_", "scales."),
    (r"init_conv\.0", "first"),
    (r"conv_(\d)\.0", r"middle.\1"),
    (r"final_conv", "last"),
]


def load_spade(path: Path) -> SPADE:
    """Load a generator from our model or run folder, or from the original's run folder or file."""
    return import_spade(path) if is_original_run(path) else SPADE.from_pretrained(path)


@checkpoint_importer("the original's generator")
def import_spade(path: str | Path) -> SPADE:
    """Import the original's generator from its run folder or its `model_gnet.pt`.

    The run's `config.yml` gives the dataset and the input order. The weights give the sizes.
    """
    path = Path(path).expanduser()
    path = path / ORIGINAL_GENERATOR if path.is_dir() else path
    weights = rename_keys(read_state_dict(path), _GENERATOR_RENAMES)
    original = read_original_config(path.with_name(ORIGINAL_CONFIG), generator=True)
    # The original has one convolution for gamma and one for beta; ours stores them as one.
    for gamma in [name for name in weights if "mlp_gamma" in name]:
        both = [weights.pop(gamma), weights.pop(gamma.replace("gamma", "beta"))]
        weights[gamma.replace("mlp_gamma", "modulation.2")] = torch.cat(both)
    hidden_bias = weights.get("body.0.norm1.modulation.0.bias")  # None without SPADE layers
    config = SPADEConfig(
        original.encoding,
        original.inputs,
        original.output,
        concat=bool((original.settings.get("model") or {}).get("concat")),
        width=weights["to_image.weight"].shape[1],
        levels=count_keys(weights, r"decoder\.\d+\.shortcut\.weight"),
        label_width=128 if hidden_bias is None else len(hidden_bias),
        original_padding=True,
        original_range=True,
    )
    with torch.device("meta"):
        model = SPADE(config)
    check_state_dict(path, weights, model, f"the generator that its {ORIGINAL_CONFIG} describes")
    return SPADE.from_weights(config, weights)


@checkpoint_importer("a discriminator")
def load_discriminator(path: Path, generator: SPADEConfig) -> Discriminator | None:
    """Load the discriminator that was trained with a generator, or return None if none is stored.

    `path` is a run of the original, one of our checkpoints, or one of our run folders, whose newest
    checkpoint is used.
    """
    if is_original_run(path):
        files = list((path if path.is_dir() else path.parent).glob(_DISCRIMINATOR_FILE))
        weights = rename_keys(read_state_dict(files[0]), _DISCRIMINATOR_RENAMES) if files else {}
    else:
        steps = saved_steps(path)
        folder = checkpoint_folder(path, steps[-1]) if steps else path
        # Accelerate numbers the models in the order they were prepared; the discriminator is last.
        files = sorted(folder.glob("model_*.safetensors"))[-1:]
        try:
            weights = load_file(files[0]) if files else {}
        except (OSError, SafetensorError) as error:
            raise read_error(files[0], error) from error
    if not files:
        return None
    width = len(weights.get("scales.0.first.bias", [0]))  # a missing key is reported below
    scales = count_keys(weights, r".*\.last\.bias")
    with torch.device("meta"):
        model = Discriminator(generator, width, scales)
    check_state_dict(files[0], weights, model, "this generator's discriminator")
    model.to_empty(device="cpu").load_state_dict(weights)
    return model
