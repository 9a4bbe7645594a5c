"""Helpers for command-line options: lower bounds in their types, and the options of all readers."""

import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from types import UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from common.errors import UserError


@dataclass(frozen=True)
class _AtLeast:
    least: int


PositiveInt = Annotated[int, _AtLeast(1)]
NonNegativeInt = Annotated[int, _AtLeast(0)]
NonNegativeFloat = Annotated[float, _AtLeast(0)]


_READING_VARIABLE = "VISIONLOOPS_READING"


class ReadingOptions(NamedTuple):
    """How all readers of this process, and of its loader workers, interpret files."""

    legacy: bool = False
    """Read and split files by the rules of the releases that recorded no `reading_version`.
    A run that they started needs this to resume with the samples that it had."""
    bits: int | None = None
    """The `--bits` option: the bit depth of the values in 16-bit files."""


def reading_options() -> ReadingOptions:
    """The options that `set_reading_options` has set, or else the defaults."""
    return ReadingOptions(*json.loads(os.environ.get(_READING_VARIABLE, "[]")))


def set_reading_options(options: ReadingOptions) -> None:
    """Set the options in the environment, from which spawned workers inherit them."""
    if options.bits not in (None, *range(8, 17)):
        raise UserError(f"--bits is {options.bits}, but must be from 8 to 16.")
    os.environ[_READING_VARIABLE] = json.dumps(options)


def flag(name: str) -> str:
    """The flag for an option's field name: `batch_size` gives `--batch-size`."""
    return "--" + name.replace("_", "-")


def height_and_width(sides: tuple[int, ...], option: str) -> tuple[int, int]:
    """(height, width) from an option that takes both, or one number for a square."""
    if len(sides) not in (1, 2):
        raise UserError(f"{flag(option)} takes one number, or a height and a width.")
    return sides[0], sides[-1]


def check_bounds(options: Any, spell: Callable[[str], str] = flag) -> None:
    """Raise if a field of the dataclass `options` with a bound is below it or is not finite."""
    hints = get_type_hints(type(options), include_extras=True)
    for field in fields(options):
        least, value = _lower_bound(hints[field.name]), getattr(options, field.name)
        if least is None or value is None:
            continue
        values = value if isinstance(value, tuple | list) else [value]
        if not all(least <= v < math.inf for v in values):
            raise UserError(f"{spell(field.name)} is {value}, but must be {least} or more.")


def has_type(value: Any, hint: Any) -> bool:
    """Whether a value is of a plain type, a `Literal`, a tuple or a union. An int is a float."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Literal:
        return value in arguments
    if origin is tuple:
        fits = isinstance(value, tuple) and (... in arguments or len(value) == len(arguments))
        return fits and all(has_type(item, arguments[0]) for item in value)
    if origin in (Union, UnionType):
        return any(has_type(value, argument) for argument in arguments)
    if hint is bool:
        return value in (False, True)
    if origin or hint is Any or not isinstance(hint, type):  # a kind that our own code does not use
        return True
    return isinstance(value, int | float if hint is float else hint)


def describe_type(hint: Any) -> str:
    """A type hint as it is written, for a message."""
    return hint.__name__ if isinstance(hint, type) else str(hint).replace("typing.", "")


def _lower_bound(hint: Any) -> int | None:
    """The bound declared anywhere in a type hint, such as `tuple[PositiveInt, ...] | None`."""
    if isinstance(hint, _AtLeast):
        return hint.least
    bounds = map(_lower_bound, get_args(hint))
    return next((bound for bound in bounds if bound is not None), None)
