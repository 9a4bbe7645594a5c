"""Datasets named `hf:NAME[:CONFIG]`, opened with the `datasets` library, and their columns."""

from collections.abc import Callable, Collection, Mapping, Sequence
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from common.errors import UserError, reason
from common.logging import log
from data.splits import declared_split

if TYPE_CHECKING:  # the library takes a second to import, so it loads on first use
    from datasets import Dataset


def load_splits(spec: str) -> tuple["Dataset", "Dataset | None"]:
    """Load the training split and any validation split of a Hub dataset or a local folder."""
    import datasets

    name, config = spec.removeprefix("hf:"), ""
    if not Path(name).expanduser().exists():
        name, _, config = name.rpartition(":") if ":" in name else (name, "", "")
    folder = Path(name).expanduser()
    if not folder.exists() and name.startswith(("/", ".", "~")):
        raise UserError(f"{spec}: the folder {folder} does not exist.")
    try:
        if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
            loaded = datasets.load_from_disk(str(folder))  # written by `save_to_disk`
        else:
            loaded = datasets.load_dataset(str(folder) if folder.exists() else name, config or None)
    except Exception as error:  # the network, the Hub and file readers raise many types of error
        raise UserError(f"cannot open {spec}: {reason(error)}.") from error
    splits = {"train": loaded} if isinstance(loaded, datasets.Dataset) else loaded
    declared = declared_split(splits.items())
    if declared:
        train, val = declared
        return train[0], val[0] if val else None
    if len(splits) > 1:
        raise UserError(f"{spec} has the splits {', '.join(splits)}, but none is called train.")
    return next(iter(splits.values())), None


def named_splits(spec: str) -> dict[str, "Dataset"]:
    """The splits as `train` and `val`, in that order. A lone split is named by an empty string."""
    train, val = load_splits(spec)
    return {"": train} if val is None else {"train": train, "val": val}


def _join_names(words: Collection[str], most: int = 20) -> str:
    return (", ".join(list(words)[:most]) or "none") + (" and more" if len(words) > most else "")


def parse_columns(
    entries: Sequence[str],
    source: str,
    roles: Collection[str],
    names: Collection[str],
    kind: str = "columns",
) -> list[tuple[str, str]]:
    """The (role, name) of each `--columns ROLE=NAME` entry, checked against what `source` has.

    `kind` says in the error message what the `names` are.
    """
    pairs = [(role, name) for role, _, name in (entry.partition("=") for entry in entries)]
    for entry, (role, name) in zip(entries, pairs, strict=True):
        if role not in roles or name not in names:
            raise UserError(
                f"--columns {entry} does not fit {source}. Expected ROLE=NAME, with a role among "
                f"{_join_names(roles)}; its {kind} are {_join_names(names)}."
            )
    return pairs


def find_column(
    spec: str,
    features: Mapping[str, Any],
    roles: Mapping[str, Callable[[Any], bool]],
    columns: Sequence[str],
) -> tuple[str, str]:
    """Choose the column to read: return the first role that some column fits, and that column.

    `roles` maps each role to a test of a column's feature type. If several columns pass, the one
    named after the role is taken. `columns` holds the `--columns ROLE=NAME` entries, which win.
    """
    listing = f"its columns are {', '.join(features)}"
    chosen = parse_columns(columns, spec, roles, features)
    for role, name in chosen:
        if not roles[role](features[name]):
            raise UserError(
                f"--columns {role}={name} does not fit {spec}: that column is not of the type "
                f"{role}; {listing}."
            )
    if len(chosen) > 1:
        log.warning(f"one column of {spec} is read, so only --columns {columns[0]} counts")
    if chosen:
        return chosen[0]
    for role, fits in roles.items():
        names = [name for name, feature in features.items() if fits(feature)]
        if role in names or len(names) == 1:
            return role, role if role in names else names[0]
        if names:
            raise UserError(
                f"{spec} has several {role} columns: {', '.join(names)}. "
                f"Choose one with --columns {role}={names[0]}."
            )
    raise UserError(f"{spec} has no {' or '.join(roles)} column; {listing}.")


def cell_file(cell: dict[str, Any] | None) -> Path | BinaryIO:
    """The file in an undecoded cell: its bytes, a local path, or a repository or archive URL."""
    if cell is None or cell["bytes"] is not None:
        return BytesIO(cell["bytes"] if cell else b"")
    if "://" not in cell["path"]:
        return Path(cell["path"])
    from datasets.utils.file_utils import xopen

    try:
        with xopen(cell["path"], "rb") as file:
            return BytesIO(file.read())
    except OSError as error:
        raise UserError(f"cannot fetch {cell['path']}: {error}") from error
