"""Checks for the options that users give, and for optional dependencies."""

import difflib
import importlib
import inspect
import numbers
from collections.abc import Callable, Collection, Mapping
from types import ModuleType
from typing import Any, TypeVar

T = TypeVar("T")


def positive_int(name: str, value: Any) -> int:
    """Return ``value`` as an ``int``. Whole floats such as ``1e3`` count, since YAML files hold them."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value).is_integer():
        raise ValueError(f"{name} must be a whole number of at least 1, but got {value!r}.")
    if float(value) < 1:
        raise ValueError(f"{name} must be at least 1, but got {value!r}.")
    return int(float(value))


def choose(name: str, value: Any, named: Mapping[str, type[T]], base: type[T]) -> type[T]:
    """Resolve an option that is one of the names in ``named``, or a subclass of ``base``."""
    if isinstance(value, str) and value.lower() in named:
        return named[value.lower()]
    if isinstance(value, type) and issubclass(value, base):
        return value
    received = f"an instance of {type(value).__name__}" if isinstance(value, base) else repr(value)
    raise ValueError(
        f"{name} must be one of {list(named)} or a subclass of {base.__name__}, but got {received}. "
        f"Give the class itself, and its arguments in {name}_kwargs."
    )


def reject_unknown(owner: str, given: Collection[str], known: Collection[str]) -> None:
    """Raise if any of the options ``given`` is not ``known``, and suggest the nearest one."""
    for option in given:
        if option not in known:
            hint = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(option, known, 1))
            raise ValueError(f"{owner} has no option {option!r}.{hint} Its options are {sorted(known)}.")


def option_names(function: Callable[..., Any]) -> list[str]:
    """The names of the arguments that ``function``, or a class, takes by keyword."""
    parameters = inspect.signature(function).parameters.values()
    by_name = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return [parameter.name for parameter in parameters if parameter.kind in by_name]


def construct(cls: type[T], *args: Any, **options: Any) -> T:
    """``cls(*args, **options)``, with an error that lists the valid options if one is unknown."""
    parameters = inspect.signature(cls).parameters.values()
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
        reject_unknown(cls.__name__, options, option_names(cls)[len(args) :])
    return cls(*args, **options)


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'This feature needs {module.partition(".")[0]}. Run: pip install "sb3-stateful[{extra}]"'
        ) from error
