"""OANet's HDF5 files: a group for each field, with a data set for each pair."""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from common.errors import UserError, reason
from common.impostors import unreadable
from common.limits import MATCHES
from data.cameras import View
from data.pair_records import NAMES, REQUIRED, from_record, to_record
from data.pairs import Pair


class PairFile:
    """Reads pairs one at a time. Each loader process opens the file for itself."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._open: tuple[int, dict[str, Any]] | None = None  # a process, and its groups
        if missing := [key for key in REQUIRED if key not in self._groups()]:
            raise UserError(f"{path} is not in OANet's layout: it has no group {missing[0]}.")
        self._count = len(self._groups()["xs"])

    def __len__(self) -> int:
        return self._count

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open": None}

    def pair(self, index: int) -> Pair:
        try:
            record = {k: _numbers(x, index, self.path) for k, x in self._groups().items()}
        except (KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
            raise UserError(f"cannot read pair {index} of {self.path}: {reason(error)}.") from error
        return from_record(record, self.name(index))

    def name(self, index: int) -> str:
        return f"{self.path.name} pair {index}"

    def views(self, index: int) -> tuple[View, View] | None:
        """The format names no photographs."""
        return None

    def _groups(self) -> dict[str, Any]:
        if self._open is None or self._open[0] != os.getpid():
            try:
                file = h5py.File(self.path, "r", locking=False)  # many network disks have no locks
                groups = {key: file[key] for key in NAMES if isinstance(file.get(key), h5py.Group)}
            except (OSError, RuntimeError) as error:
                raise unreadable(self.path, error, "HDF5") from error
            self._open = os.getpid(), {k: g for k, g in groups.items() if k in REQUIRED or len(g)}
        return self._open[1]


def _numbers(group: Any, index: int, path: Path) -> np.ndarray:
    """As `group[str(index)][()]` in float32, which spends longer on wrappers than on reading."""
    stored = h5py.h5d.open(group.id, b"%d" % index)
    MATCHES.check(math.prod(stored.shape) // 4, path)
    if stored.get_type().get_class() not in (h5py.h5t.FLOAT, h5py.h5t.INTEGER):  # such as booleans
        return np.asarray(group[str(index)])
    values = np.empty(stored.shape, np.float32)
    stored.read(h5py.h5s.ALL, h5py.h5s.ALL, values, h5py.h5t.NATIVE_FLOAT)
    return values


def holds_other_things(path: Path) -> bool:
    """Whether this is sound HDF5 without pairs, such as a file of features."""
    try:
        with h5py.File(path, "r", locking=False) as file:
            return "xs" not in file
    except OSError:
        return False


def write_pairs(path: Path, pairs: Iterable[Pair]) -> None:
    """Write a new file. A field that some of the pairs lack is left out."""
    with h5py.File(path, "w", locking=False) as file:
        for key in REQUIRED:
            file.create_group(key)
        for index, pair in enumerate(pairs):
            for key, values in to_record(pair).items():
                file.require_group(key).create_dataset(str(index), data=values)
        for key in [key for key in file if len(file[key]) < len(file["xs"])]:
            del file[key]
