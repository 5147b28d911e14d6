"""Checks of scalar arguments. Every error names the argument, the rule and the value."""

import math
import numbers
from collections.abc import Collection
from typing import Any


def is_integer(value: Any) -> bool:
    """Whether `value` is a Python or NumPy integer, and not a bool."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def refuse(name: str, rule: str, value: Any) -> ValueError:
    """The error for argument `name`, which breaks "must `rule`"."""
    return ValueError(f"`{name}` must {rule}. Received: {name}={value!r}")


def integer(value: Any, name: str, minimum: int = 1) -> int:
    """`value` as an int of at least `minimum`."""
    if not is_integer(value) or value < minimum:
        raise refuse(name, f"be an integer of at least {minimum}", value)
    return int(value)


def optional_integer(value: Any, name: str, minimum: int = 1) -> int | None:
    """Like `integer`, but lets `None` through."""
    return None if value is None else integer(value, name, minimum)


def positive(value: Any, name: str, *, or_zero: bool = False) -> float:
    """`value` as a finite float above zero."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not real or not math.isfinite(value) or value < 0 or (value == 0 and not or_zero):
        raise refuse(name, f"be a finite number {'>= 0' if or_zero else '> 0'}", value)
    return float(value)


def fraction(value: Any, name: str) -> float:
    """`value` as a float strictly between 0 and 1."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) < 1:
        raise refuse(name, "lie strictly between 0 and 1", value)
    return float(value)


def one_of(value: Any, name: str, choices: Collection[str]) -> str:
    """`value`, if it is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise refuse(name, f"be one of {', '.join(map(repr, choices))}", value)
    return value
