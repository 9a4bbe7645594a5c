"""Text, JSON and YAML, however an editor has saved them."""

import codecs
import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import yaml

from common.errors import UserError, reason
from common.impostors import refuse_impostor, unreadable
from common.limits import CONFIG, JSON, NESTING, RECORD, VALUES, Limit

_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])([,;\t]|$)")  # a bad row, not a comment
_CLOSING_COMMENT = re.compile(r"\s#(\s.*)?$")  # `photo #2.jpg` has none
# A string, which stays even if it never ends; or a comment.
_JSON_COMMENT = re.compile(r'("(?:[^"\\]++|\\.)*+"?)|(?://|#)[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)


def text_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line's number and its stripped text, whatever the line ends. Skips `#` comments."""
    refuse_impostor(path)
    try:
        with _opened(path) as text:
            for number, line in enumerate(iter(partial(text.readline, RECORD.most + 1), ""), 1):
                RECORD.check(len(line), f"{path}, line {number}", at_least=True)
                line = line.strip()
                if not line.startswith("#") or _SPREADSHEET_ERROR.match(line):
                    yield number, _CLOSING_COMMENT.sub("", line).rstrip() if "#" in line else line
    except (OSError, UnicodeError) as error:
        raise unreadable(path, error) from error


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, which may have comments."""
    text = _whole(path, JSON)
    try:
        try:
            content = json.loads(text)
        except json.JSONDecodeError:
            content = json.loads(_JSON_COMMENT.sub(_without_comment, text))
        _check_nesting(content, path)
    except RecursionError:
        NESTING.check(NESTING.most + 1, path, at_least=True)
    except ValueError as error:
        raise unreadable(path, error) from error
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold a JSON object, but holds a {type(content).__name__}.")
    return content


def read_yaml(path: Path, as_text: bool = False) -> dict[Any, Any]:
    """The mapping in a YAML file. With `as_text` no value is converted, so `0015` stays that."""
    refuse_impostor(path)
    text = _whole(path, CONFIG)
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
        raise unreadable(path, error) from error


def _without_comment(match: re.Match[str]) -> str:
    return match[1] or " " + "\n" * match[0].count("\n")  # so that an error names the right line


def _check_nesting(content: Any, path: Path) -> None:
    level, depth = [content], 0
    while level := [x for x in level if isinstance(x, dict | list)]:
        NESTING.check(depth := depth + 1, path, at_least=True)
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
            VALUES.check(values, path, at_least=True)
        if isinstance(event, yaml.CollectionStartEvent):
            if not opened and isinstance(event, yaml.SequenceStartEvent):
                raise UserError(f"{path} should hold lines of `option: value`.")
            opened.append((event.anchor, values - 1))
            NESTING.check(len(opened), path, at_least=True)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
    seen = set()
    for key in (key for key in top[::2] if isinstance(key, yaml.ScalarEvent)):
        if (name := key.value.replace("-", "_")) in seen:
            line = key.start_mark.line + 1 if key.start_mark else "?"
            raise UserError(f"{path}, line {line}: {key.value} is given twice. Keep one.")
        seen.add(name)
