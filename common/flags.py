"""Bounds on options, stated in their types."""

import math
from dataclasses import dataclass, fields
from typing import Annotated, Any, get_args, get_type_hints

from common.errors import UserError


@dataclass(frozen=True)
class _AtLeast:
    least: int


PositiveInt = Annotated[int, _AtLeast(1)]
NonNegativeInt = Annotated[int, _AtLeast(0)]
NonNegativeFloat = Annotated[float, _AtLeast(0)]


def flag(name: str) -> str:
    """An option as it is typed."""
    return "--" + name.replace("_", "-")


def height_and_width(sides: tuple[int, ...], option: str) -> tuple[int, int]:
    """From an option that takes both, or one number for a square."""
    if len(sides) not in (1, 2):
        raise UserError(f"{flag(option)} takes one number, or a height and a width.")
    return sides[0], sides[-1]


def check_bounds(options: Any) -> None:
    """Refuse a dataclass with an option below the bound that its type states."""
    hints = get_type_hints(type(options), include_extras=True)
    for field in fields(options):
        least, value = _least(hints[field.name]), getattr(options, field.name)
        if least is None or value is None:
            continue
        if not all(least <= v < math.inf for v in (value if type(value) is tuple else [value])):
            raise UserError(f"{flag(field.name)} is {value}, but must be {least} or more.")


def _least(hint: Any) -> int | None:
    if isinstance(hint, _AtLeast):
        return hint.least
    return next((least for part in get_args(hint) if (least := _least(part)) is not None), None)
