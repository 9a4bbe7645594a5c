"""Finds other people's pretrained weights, in a folder or on the Hugging Face Hub."""

from pathlib import Path

from common.errors import UserError, reason
from common.model_folder import WEIGHTS


def weights_file(name: str | Path, option: str) -> Path:
    """Return the file `name`, or the `model.safetensors` of that folder or of that Hub model.

    `option` is the flag that names it, for the message.
    """
    path = Path(name).expanduser()
    if path.exists():
        return path if path.is_file() else path / WEIGHTS
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(str(name), WEIGHTS))
    except Exception as error:  # the network and the Hub raise many types of error
        raise UserError(
            f"{name} is no folder here, and cannot be downloaded from the Hugging Face Hub: "
            f"{reason(error)}. Without a network, copy the model to a folder, and name that with "
            f"{option}."
        ) from error
