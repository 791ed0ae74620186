"""Rules that turn a value, as people and YAML files write it, into a plain one.

A rule takes the option's name and its value. It returns the plain value, or raises a ``ValueError`` that names both.
"""

import contextlib
import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any

Rule = Callable[[str, Any], Any]

_FLAGS = dict.fromkeys(["true", "yes", "on"], True) | dict.fromkeys(["false", "no", "off"], False)
_NONES = ("none", "null", "~")


def plain_number(value: Any) -> Any:
    """The ``int`` or ``float`` that a string, a NumPy number or a one-element array stands for, or else ``value``."""
    if isinstance(value, str):
        for parse in (int, float):
            with contextlib.suppress(ValueError):
                return parse(value)
    elif hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
        return value.item()
    return value


def number(low: float = -math.inf, high: float = math.inf, *, above: bool = False, finite: bool = True) -> Rule:
    """A float from ``low`` to ``high``. With ``above``, ``low`` itself is left out."""
    if high < math.inf:
        wanted = f"in {'(' if above else '['}{low:g}, {high:g}]"
    else:
        wanted = "a finite number" if low == -math.inf else f"{'above' if above else 'at least'} {low:g}"

    def rule(name: str, value: Any) -> float:
        if not isinstance(real := plain_number(value), numbers.Real):
            raise ValueError(f"{name} must be a number, but got {value!r}.")
        if not low <= float(real) <= high or (above and real == low):
            raise ValueError(f"{name} must be {wanted}, but got {value!r}.")
        if finite and math.isinf(real):
            raise ValueError(f"{name} must be finite, but got {value!r}.")
        return float(real)

    return rule


def whole(low: float = -math.inf, high: float = math.inf) -> Rule:
    """An int from ``low`` to ``high``. A whole float such as ``1e3`` counts."""

    def rule(name: str, value: Any) -> int:
        real = plain_number(value)
        is_whole = isinstance(real, numbers.Integral) or (isinstance(real, float) and real.is_integer())
        if not is_whole or (isinstance(real, bool) and low >= 1):
            raise ValueError(f"{name} must be a whole number, but got {value!r}.")
        if not low <= real <= high:
            limit = f"at least {low:,}" if real < low else f"at most {high:,}"
            raise ValueError(f"{name} must be {limit}, but got {value!r}.")
        return int(real)

    return rule


positive_int: Callable[[str, Any], int] = whole(1)


def flag(name: str, value: Any) -> bool:
    """True or False, also from a number, from ``None``, or from YAML's words in quotes."""
    if value is True or value is False:
        return value
    plain = _FLAGS.get(value.strip().lower(), plain_number(value)) if isinstance(value, str) else plain_number(value)
    if not isinstance(plain, numbers.Real | None):
        raise ValueError(f"{name} must be True or False, but got {value!r}.")
    return bool(plain)


def is_none(value: Any) -> bool:
    """YAML reads Python's spelling of ``None`` as a string."""
    return value is None or (isinstance(value, str) and value.strip().lower() in _NONES)


def optional(rule: Rule) -> Rule:
    return lambda name, value: None if is_none(value) else rule(name, value)


def or_schedule(rule: Rule) -> Rule:
    return lambda name, value: value if callable(value) else rule(name, value)


def list_of(rule: Rule) -> Rule:
    def each(name: str, values: Any) -> list[Any]:
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise ValueError(f"{name} must be a list, but got {values!r}.")
        return [rule(f"Each entry of {name}", value) for value in values]

    return each
