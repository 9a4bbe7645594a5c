"""Where a model lies: in a model folder, or in one of a run folder's, or on the Hub."""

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
        """Write the folder."""

    def save_config(self, folder: Path) -> None:
        """Write `config.json` alone."""


def checkpoint_folder(run: Path, step: int) -> Path:
    """Where a run's checkpoint of this step belongs."""
    return run / "checkpoints" / f"step-{step:08d}"


def saved_steps(run: Path) -> list[int]:
    """The steps that a run has checkpoints of, oldest first."""
    names = (re.fullmatch(r"step-(\d{8,})", path.name) for path in run.glob("checkpoints/step-*"))
    return sorted(int(name[1]) for name in names if name)


def find_model_folder(path: Path) -> Path:
    """`path` if it holds a model, else its `final/`, its `best/` or its newest checkpoint.

    For `hf:NAME`, the folder that the model is downloaded to.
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
    """As `find_model_folder`; but `OWNER/NAME`, if there is no folder OWNER, is on the Hub."""
    path = Path(name).expanduser()
    if isinstance(name, str) and _HUB_NAME.fullmatch(name) and not path.parent.exists():
        return _download(name)
    return find_model_folder(path)


def read_model_config(folder: Path) -> dict[str, Any]:
    """`config.json`, once it is known to be ours and of a format that this release reads."""
    stored = read_json(folder / CONFIG)
    check_format(folder / CONFIG, stored.get("format_version"), FORMAT_VERSION)
    return stored


def check_format(path: Path, found: object, newest: int) -> None:
    """Refuse a file whose format version this release does not know."""
    if not isinstance(found, int) or found < 1:
        raise UserError(f"{path} was not written by visionloops: it has no format version of ours.")
    if found > newest:
        raise UserError(
            f"{path} has format version {found}, and this release of visionloops reads "
            f"up to version {newest}. Upgrade to open it."
        )


def _download(name: str) -> Path:
    """`OWNER/NAME`, or `OWNER/NAME@REVISION`. The weights come only if the config is ours."""
    from huggingface_hub import hf_hub_download

    repository, _, revision = name.partition("@")

    def fetch(file: str, revision: str | None) -> Path:
        try:
            return Path(hf_hub_download(repository, file, revision=revision)).parent
        except Exception as error:  # the network and the Hub each have their own
            raise UserError(
                f"the folder {name} does not exist, and its {file} cannot be had from the Hugging "
                f"Face Hub: {reason(error)}."
            ) from error

    folder = fetch(CONFIG, revision or None)
    read_model_config(folder)
    return fetch(WEIGHTS, folder.name)  # which is the commit, so that the two belong together
