"""The types of options. pydantic checks them, once a value as people and YAML files write it has been made plain."""

import contextlib
import functools
import math
from collections.abc import Callable
from numbers import Integral
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError, WrapValidator

T = TypeVar("T")


def plain_number(value: Any) -> Any:
    """The ``int`` or ``float`` that a string, a NumPy number or a one-element array stands for, or else ``value``."""
    if isinstance(value, str):
        for parse in (int, float):
            with contextlib.suppress(ValueError):
                return parse(value)
    elif hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
        return value.item()
    return value


def is_none(value: Any) -> bool:
    """YAML reads Python's spelling of ``None`` as a string."""
    return value is None or (isinstance(value, str) and value.strip().lower() in ("none", "null", "~"))


def _truth(value: Any) -> Any:
    plain = plain_number(value)
    if isinstance(plain, str):
        return plain.strip()
    return bool(plain) if isinstance(plain, int | float | None) else plain


def _count(value: Any) -> Any:
    """pydantic would take ``True`` for 1."""
    return str(value) if isinstance(value, bool) else plain_number(value)


def _one_name(name: Any) -> str:
    if not isinstance(name, str | Integral):
        raise ValueError("must have one name or index on each side of an entry")
    return str(name)


Flag = Annotated[bool, BeforeValidator(_truth)]
Whole = Annotated[int, BeforeValidator(plain_number)]
Natural = Annotated[int, Field(ge=0), BeforeValidator(plain_number)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_count)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(plain_number)]
Weight = Annotated[Number, Field(ge=0)]
Share = Annotated[Weight, Field(le=1)]
# These three may be infinite.
Bound = Annotated[float, Field(ge=-math.inf), BeforeValidator(plain_number)]
Limit = Annotated[Bound, Field(ge=0)]
Steps = Annotated[int | Bound, BeforeValidator(plain_number)]

PartName = Annotated[str, BeforeValidator(_one_name)]
"""That of a part of an action, which in a Tuple or a MultiDiscrete is its index."""
ByPart = Annotated[dict[PartName, PartName], BeforeValidator(lambda given: {} if is_none(given) else given)]

Maybe = Annotated[T | None, BeforeValidator(lambda value: None if is_none(value) else value)]
Scheduled = Annotated[T, WrapValidator(lambda value, check: value if callable(value) else check(value))]
"""A ``T``, or a function that gives one from the share of the run that remains."""


def refusal(error: ValidationError, name: str | None = None, value: Any = None) -> ValueError:
    """pydantic's first complaint as one sentence. ``name`` is for a value that is no field of a model."""
    fault = error.errors()[0]
    name = name or str(fault["loc"][0])
    if fault["type"] == "value_error":
        return ValueError(f"{name} {fault['ctx']['error']}, but got {fault['input']!r}.")
    wanted = fault["msg"].partition(" should ")[2].partition(", ")[0] or "be valid"
    return ValueError(f"{name} must {wanted}, but got {fault['input'] if value is None else value!r}.")


def rule(kind: Any, optional: bool = False) -> Callable[[str, Any], Any]:
    """A function of an option's name and value. It returns the value as a ``kind``, or raises an error with both."""
    adapter = functools.cache(lambda: TypeAdapter(Maybe[kind] if optional else kind))  # type: ignore[misc]

    def checked(name: str, value: Any) -> Any:
        try:
            return adapter().validate_python(value)
        except ValidationError as error:
            raise refusal(error, name, value) from None

    return checked


flag: Callable[[str, Any], bool] = rule(Flag)
positive_int: Callable[[str, Any], int] = rule(Count)
positive_ints: Callable[[str, Any], list[int]] = rule(list[Count])
