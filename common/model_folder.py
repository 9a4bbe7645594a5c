"""Finding a saved model: in a model folder, inside a run folder, or on the Hugging Face Hub."""

import re
from pathlib import Path
from typing import Any, Protocol

from common.errors import UserError, reason
from common.file_checks import wrong_type_hint
from common.safe_load import read_json

FORMAT_VERSION = 1
CONFIG = "config.json"
WEIGHTS = "model.safetensors"

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?")


class Storable(Protocol):
    """A model that can be stored as a model folder."""

    def save_pretrained(self, path: str | Path) -> None:
        """Write the config and the weights to the folder `path`."""

    def save_config(self, folder: Path) -> None:
        """Write only `config.json` to `folder`."""


def checkpoint_folder(run: Path, step: int) -> Path:
    """The folder for a run's checkpoint at `step`."""
    return run / "checkpoints" / f"step-{step:08d}"


def saved_steps(run: Path) -> list[int]:
    """The steps at which a run has checkpoints, oldest first."""
    names = (re.fullmatch(r"step-(\d{8,})", path.name) for path in run.glob("checkpoints/step-*"))
    return sorted(int(name[1]) for name in names if name)


def check_format(path: Path, found: object, newest: int) -> None:
    """Raise if a file's format version is missing, or newer than this release supports."""
    if not isinstance(found, int) or found < 1:
        raise UserError(f"{path} was not written by visionloops: it has no valid format version.")
    if found > newest:
        raise UserError(
            f"{path} has format version {found}, and this release of visionloops reads "
            f"up to version {newest}. Upgrade to open it."
        )


def read_model_config(folder: Path) -> dict[str, Any]:
    """Read a model's `config.json`, and check that this release supports its format."""
    stored = read_json(folder / CONFIG)
    check_format(folder / CONFIG, stored.get("format_version"), FORMAT_VERSION)
    return stored


def _download(name: str) -> Path:
    """Download `OWNER/NAME[@REVISION]`. The weights are fetched only if the config is supported."""
    from huggingface_hub import hf_hub_download

    repository, _, revision = name.partition("@")

    def fetch(file: str, revision: str | None) -> Path:
        try:
            return Path(hf_hub_download(repository, file, revision=revision)).parent
        except Exception as error:  # the network and the Hub raise many types of error
            raise UserError(
                f"the folder {name} does not exist, and its {file} cannot be downloaded from the "
                f"Hugging Face Hub: {reason(error)}."
            ) from error

    folder = fetch(CONFIG, revision or None)
    read_model_config(folder)
    # The folder is named after the commit, so the weights come from the config's revision.
    return fetch(WEIGHTS, folder.name)


def find_model_folder(path: Path) -> Path:
    """Return `path` if it holds a model, or else its `final/`, `best/` or newest checkpoint.

    A path of the form `hf:NAME` is downloaded from the Hub, and its local folder is returned.
    """
    if not path.exists() and path.as_posix().startswith("hf:"):
        return _download(path.as_posix().removeprefix("hf:"))
    if not path.exists():
        raise UserError(f"{path} does not exist. Name a run folder or a model folder.")
    if path.name in (CONFIG, WEIGHTS):
        raise UserError(f"{path} is only part of a model. Name its folder, {path.parent}.")
    newest = [checkpoint_folder(path, step) for step in saved_steps(path)[-1:]]
    for folder in [path, path / "final", path / "best", *newest]:
        if (folder / CONFIG).is_file():
            return folder
    raise UserError(
        f"{path} holds no trained model: expected a folder with {CONFIG} and {WEIGHTS}, "
        "or a run folder that has reached its first evaluation or checkpoint."
        + (wrong_type_hint(path) if path.is_file() else "")
    )


def locate_model(name: str | Path) -> Path:
    """Find a model folder by path, or download `OWNER/NAME` if there is no local folder OWNER."""
    path = Path(name).expanduser()
    if isinstance(name, str) and _HUB_NAME.fullmatch(name) and not path.parent.exists():
        return _download(name)
    return find_model_folder(path)
