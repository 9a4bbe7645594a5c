"""Reading stored files without running anything that they hold."""

import codecs
import gzip
import json
import pickle
import re
from collections.abc import Iterator, Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.errors import UserError, reason

# Training code often stores its best score as one. NumPy 1 kept the constructor in another module.
_make_scalar = np.float64(0).__reduce__()[0]
_NUMPY_NUMBERS: list[Any] = [
    _make_scalar,
    (_make_scalar, "numpy.core.multiarray.scalar"),
    np.dtype,
    *(type(np.dtype(kind)) for kind in ("float32", "float64", "int32", "int64")),
]
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])([,;\t]|$)")  # a bad row, not a comment
_LAYERS = [
    *("container.Sequential", "container.ModuleList", "activation.ReLU"),
    *("conv.Conv2d", "conv.ConvTranspose2d", "pooling.MaxPool2d"),
]
_PLAIN_PICKLE = {
    "numpy.core.multiarray.scalar": _make_scalar,
    "numpy.core.multiarray._reconstruct": np.empty(0).__reduce__()[0],
    "numpy.core.numeric._frombuffer": np.empty(1).__reduce_ex__(5)[0],
    "numpy.ndarray": np.ndarray,
    "numpy.dtype": np.dtype,
    "_codecs.encode": str.encode,  # how protocol 2 stores bytes
}


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {reason(error)}.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold a JSON object, but holds a {type(content).__name__}.")
    return content


def text_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line's number and its stripped text, whatever the line ends. Skips `#` comments."""
    try:
        with path.open("rb") as file:
            wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        # Bytes that are not UTF-8 pass through, so that they still name the same files.
        with path.open(
            encoding="utf-16" if wide else "utf-8-sig", errors="surrogateescape"
        ) as text:
            for number, line in enumerate(map(str.strip, text), 1):
                if not line.startswith("#") or _SPREADSHEET_ERROR.match(line):
                    yield number, line
    except (OSError, UnicodeError) as error:
        raise UserError(f"cannot read {path}: {reason(error)}.") from error


def read_torch_file(path: Path, also_allowed: Sequence[Any] = ()) -> Any:
    """The tensors and plain values in a `torch.save` file, which may be gzipped, on the CPU."""
    try:
        file = BytesIO(gzip.decompress(path.read_bytes())) if path.suffix == ".gz" else path
        with torch.serialization.safe_globals([*_NUMPY_NUMBERS, *also_allowed]):
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is not a PyTorch file of tensors and plain values. "
            "Other pickles are not opened, since they can run code."
        ) from error
    except Exception as error:  # a damaged file can fail in any part of the unpickler
        raise UserError(f"cannot read {path} as a PyTorch file: {reason(error)}.") from error


def read_pickled_module(path: Path, class_name: str) -> dict[str, torch.Tensor]:
    """The parameters of a whole module that `torch.save` pickled, or of a state dict.

    Its class and torch's plain layers are stood in for by an empty one, so none of their code runs.
    """
    names = [class_name, *(f"torch.nn.modules.{name}" for name in _LAYERS)]
    stand_ins: list[Any] = [(type("StandIn", (), {}), name) for name in names]
    with torch.serialization.safe_globals([*stand_ins, set]):
        try:
            stored = read_torch_file(path)
        except UserError as error:
            if not isinstance(error.__cause__, pickle.UnpicklingError):
                raise
            raise UserError(
                f"{error} That includes whole modules from before torch 1.6. Where the file "
                "still loads, save the model's state_dict() in its place."
            ) from error

    def parameters(module: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        own = module if isinstance(module, dict) else getattr(module, "_parameters", {})
        yield from ((f"{prefix}{name}", x) for name, x in own.items())
        for name, child in getattr(module, "_modules", {}).items():
            yield from parameters(child, f"{prefix}{name}.")

    return {name: x.detach() for name, x in parameters(stored, "") if isinstance(x, torch.Tensor)}


def read_plain_pickle(path: Path) -> Any:
    """A pickle of plain values and NumPy arrays, also from Python 2. Any other is refused."""
    try:
        with path.open("rb") as file:
            return _PlainUnpickler(file, encoding="latin1").load()
    except Exception as error:  # a damaged file can fail in any part of the unpickler
        raise UserError(f"cannot read {path}: {reason(error)}.") from error


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed = _PLAIN_PICKLE.get(f"{module.replace('._core', '.core')}.{name}")
        if allowed is None:
            raise pickle.UnpicklingError(f"it holds a {module}.{name}, which could run code")
        return allowed


def check_format(path: Path, found: object, newest: int) -> None:
    """Refuse a file whose format version this release does not know."""
    if not isinstance(found, int) or not 1 <= found <= newest:
        raise UserError(
            f"{path} has format version {found}, and this release of visionloops reads "
            f"up to version {newest}. Upgrade to open it."
        )
