"""Readers for untrusted NumPy, PyTorch, text, JSON and YAML files.

None of them runs code from a file, and all of them enforce the limits in `common.file_checks`.
"""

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
from typing import Any, BinaryIO, Literal, TextIO

import numpy as np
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

# Checkpoints often hold their best score as a NumPy scalar, so unpickling one is allowed. NumPy 1
# kept the constructor in another module.
_make_scalar = np.float64(0).__reduce__()[0]
_NUMPY_SCALAR_GLOBALS: list[Any] = [
    _make_scalar,
    (_make_scalar, "numpy.core.multiarray.scalar"),
    np.dtype,
    *(type(np.dtype(kind)) for kind in ("float32", "float64", "int32", "int64")),
]

_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])([,;\t]|$)")  # a bad row, not a comment
_TRAILING_COMMENT = re.compile(r"\s#(\s.*)?$")  # does not match in `photo #2.jpg`
# Matches a comment, or a string (even an unterminated one) so that its contents are left alone.
_JSON_COMMENT = re.compile(r'("(?:[^"\\]++|\\.)*+"?)|(?://|#)[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)


def _is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def _check_zip(file: BinaryIO, path: Path) -> bool:
    """Return whether `file` is a zip archive. Raise if it would expand beyond the limit."""
    file.seek(0)
    is_zip = file.read(4) == b"PK\x03\x04"
    if is_zip:
        with zipfile.ZipFile(file) as archive:
            expansion_limit(path).check(sum(entry.file_size for entry in archive.infolist()), path)
    file.seek(0)
    return is_zip


def read_decompressed(path: Path) -> bytes:
    """Read a file's bytes, decompressing them if it is gzipped, whatever its suffix."""
    if not _is_gzipped(path):
        return path.read_bytes()
    limit, content = expansion_limit(path), BytesIO()
    with gzip.open(path) as file:
        while chunk := file.read(2**20):
            limit.check(content.tell() + len(chunk), path, at_least=True)
            content.write(chunk)
    return content.getvalue()


def read_arrays(path: Path, mapped: bool = False) -> np.ndarray | dict[str, np.ndarray]:
    """Read the array in a `.npy` file or the arrays in a `.npz` file, whatever the suffix.

    With `mapped`, a `.npy` file is memory-mapped instead of loaded.
    """
    try:
        with path.open("rb") as file:
            # For any other file, NumPy gives a misleading error about pickles.
            if not file.read(6).startswith((b"\x93NUMPY", b"PK")):
                raise ValueError("it is neither an array nor an archive of them")
            is_zip = _check_zip(file, path)
            mmap_mode: Literal["r"] | None = None if is_zip else "r"
            stored = np.load(file if is_zip else path, mmap_mode, allow_pickle=False)
            if isinstance(stored, np.ndarray):
                return stored if mapped else np.array(stored)
            if not all(name.endswith(".npy") for name in stored.zip.namelist()):
                raise ValueError("it holds files that are not arrays")
            return dict(stored)
    except UserError:
        raise
    except Exception as error:  # zip, zlib and NumPy raise many types of error
        raise read_error(path, error, "a NumPy file") from error


def read_torch_file(path: Path, also_allowed: Sequence[Any] = ()) -> Any:
    """Load the tensors and plain values of a `torch.save` file, gzipped or not, onto the CPU."""
    import torch  # on first use, since `predict.py --help` needs this module and should be quick

    try:
        with (
            BytesIO(read_decompressed(path)) if _is_gzipped(path) else path.open("rb") as file,
            torch.serialization.safe_globals([*_NUMPY_SCALAR_GLOBALS, *also_allowed]),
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
    except Exception as error:  # a corrupt file can fail in any part of the unpickler
        raise read_error(path, error, "a PyTorch file") from error


def _open_text(path: Path) -> TextIO:
    """Open a text file as UTF-16 if its byte-order mark says so, and otherwise as UTF-8."""
    with path.open("rb") as file:
        is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    # Bytes that are not UTF-8 pass through, so that they still name the same files.
    return path.open(encoding="utf-16" if is_utf16 else "utf-8-sig", errors="surrogateescape")


def _read_text(path: Path, limit: Limit) -> str:
    """Read a whole text file, unless it is larger than `limit`."""
    try:
        limit.check(path.stat().st_size, path)
        if not path.is_file():
            raise ValueError("it is not a regular file")
        with _open_text(path) as file:
            return file.read()
    except (OSError, ValueError) as error:
        raise read_error(path, error) from error


def text_lines(path: Path, comments: bool = False) -> Iterator[tuple[int, str]]:
    """Yield each line's number and stripped text, without `#` comments. Any line ending works.

    With `comments`, the lines that start with `#` are yielded too.
    """
    check_file_type(path)
    try:
        with _open_text(path) as text:
            read_line = partial(text.readline, RECORD_LIMIT.most + 1)  # bounded in memory
            for number, line in enumerate(iter(read_line, ""), 1):
                RECORD_LIMIT.check(len(line), f"{path}, line {number}", at_least=True)
                line = line.strip()
                if comments or not line.startswith("#") or _SPREADSHEET_ERROR.match(line):
                    yield number, _TRAILING_COMMENT.sub("", line).rstrip() if "#" in line else line
    except (OSError, UnicodeError) as error:
        raise read_error(path, error) from error


def _without_comment(match: re.Match[str]) -> str:
    """Replace a match of `_JSON_COMMENT`: a string is kept, and a comment becomes whitespace."""
    return match[1] or " " + "\n" * match[0].count("\n")  # so that an error names the right line


def _check_nesting(content: Any, path: Path) -> None:
    level, depth = [content], 0
    while level := [x for x in level if isinstance(x, dict | list)]:
        depth += 1
        NESTING_LIMIT.check(depth, path, at_least=True)
        level = [item for x in level for item in (x.values() if isinstance(x, dict) else x)]


def read_json(path: Path) -> dict[str, Any]:
    """Read the object in a JSON file, which may have comments."""
    text = _read_text(path, JSON_LIMIT)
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


def _check_yaml_structure(text: str, path: Path) -> None:
    """Check nesting depth, alias expansion and duplicate options before any object is built."""
    anchor_sizes: dict[str | None, int] = {}  # number of values that each anchor stands for
    stack: list[tuple[str | None, int]] = []  # each open collection's anchor, and values before it
    top_level: list[Any] = []  # the outermost mapping's keys and values, alternating
    values = 0
    for event in yaml.parse(text, yaml.BaseLoader):
        if isinstance(event, yaml.NodeEvent):
            if len(stack) == 1:
                top_level.append(event)
            values += anchor_sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
            YAML_VALUES_LIMIT.check(values, path, at_least=True)
        if isinstance(event, yaml.CollectionStartEvent):
            if not stack and isinstance(event, yaml.SequenceStartEvent):
                raise UserError(f"{path} should hold lines of `option: value`.")
            stack.append((event.anchor, values - 1))
            NESTING_LIMIT.check(len(stack), path, at_least=True)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = stack.pop()
            anchor_sizes[anchor] = values - before
    seen = set()
    for key in (key for key in top_level[::2] if isinstance(key, yaml.ScalarEvent)):
        name = key.value.replace("-", "_")
        if name in seen:
            line = key.start_mark.line + 1 if key.start_mark else "?"
            raise UserError(f"{path}, line {line}: {key.value} is given twice. Keep one.")
        seen.add(name)


def read_yaml(path: Path, as_text: bool = False) -> dict[Any, Any]:
    """Read the mapping in a YAML file. With `as_text`, all values stay strings, even `0015`."""
    check_file_type(path)
    text = _read_text(path, YAML_LIMIT)
    try:
        try:
            _check_yaml_structure(text, path)
        except yaml.scanner.ScannerError:  # YAML forbids most tabs
            text = text.expandtabs(4)
            _check_yaml_structure(text, path)
        content = yaml.load(text, yaml.BaseLoader if as_text else yaml.SafeLoader)
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f" at line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or reason(error)
        raise UserError(f"{path} is not valid YAML{line}: {problem}.") from error
    if content and not isinstance(content, dict):
        raise UserError(f"{path} should hold lines of `option: value`.")
    return content or {}
