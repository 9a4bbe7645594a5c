"""Reading stored files without running anything that they hold."""

import codecs
import gzip
import json
import pickle
import re
import zipfile
from collections.abc import Iterator, Sequence
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import numpy as np
import torch
import yaml

from common.errors import UserError, reason
from common.file_checks import (
    JSON_LIMIT,
    NESTING_LIMIT,
    RECORD_LIMIT,
    YAML_LIMIT,
    YAML_VALUES_LIMIT,
    Limit,
    check_file_type,
    expansion_limit,
    read_error,
)

# Training code often stores its best score as one. NumPy 1 kept the constructor in another module.
_make_scalar = np.float64(0).__reduce__()[0]
_NUMPY_NUMBERS: list[Any] = [
    _make_scalar,
    (_make_scalar, "numpy.core.multiarray.scalar"),
    np.dtype,
    *(type(np.dtype(kind)) for kind in ("float32", "float64", "int32", "int64")),
]
_LAYERS = [
    *("container.Sequential", "container.ModuleList", "activation.ReLU"),
    *("conv.Conv2d", "conv.ConvTranspose2d", "pooling.MaxPool2d"),
]

_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])([,;\t]|$)")  # a bad row, not a comment
_CLOSING_COMMENT = re.compile(r"\s#(\s.*)?$")  # `photo #2.jpg` has none
# A string, which stays even if it never ends; or a comment.
_JSON_COMMENT = re.compile(r'("(?:[^"\\]++|\\.)*+"?)|(?://|#)[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)


def read_unpacked(path: Path) -> bytes:
    """A file's bytes; if it is gzipped, whatever its name, those that it holds."""
    if not _is_gzipped(path):
        return path.read_bytes()
    limit, content = expansion_limit(path), BytesIO()
    with gzip.open(path) as file:
        while piece := file.read(2**20):
            limit.check(content.tell() + len(piece), path, at_least=True)
            content.write(piece)
    return content.getvalue()


def read_arrays(path: Path, mapped: bool = False) -> np.ndarray | dict[str, np.ndarray]:
    """The array of a `.npy` file, or those of a `.npz`, whatever the suffix says."""
    try:
        with path.open("rb") as file:
            if not file.read(6).startswith((b"\x93NUMPY", b"PK")):  # NumPy would speak of pickles
                raise ValueError("it is neither an array nor an archive of them")
            packed = _check_zip(file, path)
            stored = np.load(file if packed else path, None if packed else "r", allow_pickle=False)
            if isinstance(stored, np.ndarray):
                return stored if mapped else np.array(stored)
            if not all(name.endswith(".npy") for name in stored.zip.namelist()):
                raise ValueError("it holds other files")
            return dict(stored)
    except UserError:
        raise
    except Exception as error:  # zip, zlib and NumPy each have their own
        raise read_error(path, error, "a NumPy file") from error


def check_stored_size(dataset: Any, path: Path) -> None:
    """Refuse an HDF5 data set that is far larger than its file, unless it lies in others."""
    if not (dataset.is_virtual or dataset.external) and Path(dataset.file.filename) == path:
        expansion_limit(path).check(dataset.nbytes, path)


def read_torch_file(path: Path, also_allowed: Sequence[Any] = ()) -> Any:
    """The tensors and plain values in a `torch.save` file, which may be gzipped, on the CPU."""
    try:
        with (
            BytesIO(read_unpacked(path)) if _is_gzipped(path) else path.open("rb") as file,
            torch.serialization.safe_globals([*_NUMPY_NUMBERS, *also_allowed]),
        ):
            _check_zip(file, path)
            return torch.load(file, map_location="cpu", weights_only=True)
    except UserError:
        raise
    except pickle.UnpicklingError as error:
        check_file_type(path)
        raise UserError(
            f"{path} is not a PyTorch file of tensors and plain values. "
            "Other pickles are not opened, since they can run code."
        ) from error
    except Exception as error:  # a damaged file can fail in any part of the unpickler
        raise read_error(path, error, "a PyTorch file") from error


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


def _is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def _check_zip(file: BinaryIO, path: Path) -> bool:
    """Whether this is a zip archive. One that would expand too far is refused."""
    file.seek(0)
    if packed := file.read(4) == b"PK\x03\x04":
        with zipfile.ZipFile(file) as archive:
            expansion_limit(path).check(sum(entry.file_size for entry in archive.infolist()), path)
    file.seek(0)
    return packed


def text_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line's number and its stripped text, whatever the line ends. Skips `#` comments."""
    check_file_type(path)
    try:
        with _opened(path) as text:
            for number, line in enumerate(
                iter(partial(text.readline, RECORD_LIMIT.most + 1), ""), 1
            ):
                RECORD_LIMIT.check(len(line), f"{path}, line {number}", at_least=True)
                line = line.strip()
                if not line.startswith("#") or _SPREADSHEET_ERROR.match(line):
                    yield number, _CLOSING_COMMENT.sub("", line).rstrip() if "#" in line else line
    except (OSError, UnicodeError) as error:
        raise read_error(path, error) from error


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, which may have comments."""
    text = _whole(path, JSON_LIMIT)
    try:
        try:
            content = json.loads(text)
        except json.JSONDecodeError:
            content = json.loads(_JSON_COMMENT.sub(_without_comment, text))
        _check_nesting(content, path)
    except RecursionError:
        NESTING_LIMIT.check(NESTING_LIMIT.most + 1, path, at_least=True)
    except ValueError as error:
        raise read_error(path, error) from error
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold a JSON object, but holds a {type(content).__name__}.")
    return content


def read_yaml(path: Path, as_text: bool = False) -> dict[Any, Any]:
    """The mapping in a YAML file. With `as_text` no value is converted, so `0015` stays that."""
    check_file_type(path)
    text = _whole(path, YAML_LIMIT)
    try:
        try:
            _check_events(text, path)
        except yaml.scanner.ScannerError:  # YAML forbids most tabs
            _check_events(text := text.expandtabs(4), path)
        content = yaml.load(text, yaml.BaseLoader if as_text else yaml.SafeLoader)
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f" at line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or reason(error)
        raise UserError(f"{path} is not valid YAML{line}: {problem}.") from error
    if content and not isinstance(content, dict):
        raise UserError(f"{path} should hold lines of `option: value`.")
    return content or {}


def _opened(path: Path) -> TextIO:
    with path.open("rb") as file:
        wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    # Bytes that are not UTF-8 pass through, so that they still name the same files.
    return path.open(encoding="utf-16" if wide else "utf-8-sig", errors="surrogateescape")


def _whole(path: Path, limit: Limit) -> str:
    try:
        limit.check(path.stat().st_size, path)
        if not path.is_file():
            raise ValueError("it is not a plain file")
        with _opened(path) as file:
            return file.read()
    except (OSError, ValueError) as error:
        raise read_error(path, error) from error


def _without_comment(match: re.Match[str]) -> str:
    return match[1] or " " + "\n" * match[0].count("\n")  # so that an error names the right line


def _check_nesting(content: Any, path: Path) -> None:
    level, depth = [content], 0
    while level := [x for x in level if isinstance(x, dict | list)]:
        NESTING_LIMIT.check(depth := depth + 1, path, at_least=True)
        level = [item for x in level for item in (x.values() if isinstance(x, dict) else x)]


def _check_events(text: str, path: Path) -> None:
    """Before anything is built: the nesting, what the aliases multiply to, and repeated options."""
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    top: list[Any] = []  # the outermost mapping's keys and values, in turn
    values = 0
    for event in yaml.parse(text, yaml.BaseLoader):
        if isinstance(event, yaml.NodeEvent):
            top += [event] * (len(opened) == 1)
            values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
            YAML_VALUES_LIMIT.check(values, path, at_least=True)
        if isinstance(event, yaml.CollectionStartEvent):
            if not opened and isinstance(event, yaml.SequenceStartEvent):
                raise UserError(f"{path} should hold lines of `option: value`.")
            opened.append((event.anchor, values - 1))
            NESTING_LIMIT.check(len(opened), path, at_least=True)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
    seen = set()
    for key in (key for key in top[::2] if isinstance(key, yaml.ScalarEvent)):
        if (name := key.value.replace("-", "_")) in seen:
            line = key.start_mark.line + 1 if key.start_mark else "?"
            raise UserError(f"{path}, line {line}: {key.value} is given twice. Keep one.")
        seen.add(name)
