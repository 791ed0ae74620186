"""Sets of options, and the arguments of classes that a user names."""

import difflib
import importlib
import inspect
import typing
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from types import ModuleType, UnionType
from typing import Annotated, Any, Self, TypeVar

import torch
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from torch import nn

from sb3_stateful._values import Count, flag, is_none, plain_number, refusal, rule

T = TypeVar("T")


class Options(BaseModel):
    """Typed options, which are checked when they are given and whenever one is assigned."""

    model_config = ConfigDict(validate_assignment=True, arbitrary_types_allowed=True, defer_build=True)

    @classmethod
    def read(cls, owner: str, given: Mapping[str, Any]) -> Self:
        """:param owner: What to call the class that takes them, in the error for a name that it does not know."""
        reject_unknown(owner, given, cls.model_fields)
        try:
            return cls(**given)
        except ValidationError as error:
            raise refusal(error) from None

    def __setattr__(self, name: str, value: Any) -> None:
        try:
            super().__setattr__(name, value)
        except ValidationError as error:
            raise refusal(error) from None

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self if name in self.model_fields_set}

    @classmethod
    def default(cls, name: str) -> Any:
        return cls.model_fields[name].default


def _named_in(classes: Mapping[str, Any]) -> BeforeValidator:
    """A class, or its name in any case, as a YAML file would give it."""
    by_name = {name.lower(): cls for name, cls in classes.items() if isinstance(cls, type)}

    def look_up(value: Any) -> Any:
        if not callable(cls := by_name.get(value.lower()) if isinstance(value, str) else value):
            raise ValueError(f"must be a class or one of {sorted(by_name)}")
        return cls

    return BeforeValidator(look_up)


Activation = Annotated[Any, _named_in({name: getattr(nn, name) for name in nn.modules.activation.__all__})]
OptimizerClass = Annotated[Any, _named_in(vars(torch.optim))]
Kwargs = Annotated[dict[str, Any], BeforeValidator(lambda value: {} if is_none(value) else value)]
KwargsByAgent = Annotated[
    Kwargs,
    BeforeValidator(lambda value: {str(k): x for k, x in value.items()} if isinstance(value, Mapping) else value),
]
"""An agent's name may be a number."""
Repeats = Annotated[Count, Field(le=10_000)]
"""A number of layers or of ticks. Each is a turn of a loop, so a check of memory would come too late."""

_OF_ANY_CLASS = {"n_layers": rule(Repeats), "activation_fn": rule(Activation)}


def as_declared(cls: Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the arguments for a core, an extractor or an optimiser by the types that its signature declares.

    Ranges are the class's own to check.
    """
    parameters = inspect.signature(cls).parameters
    return {
        name: _as_types(name, value, _declared_types(parameters[name])) if name in parameters else value
        for name, value in options.items()
    }


def _declared_types(parameter: inspect.Parameter) -> set[Any]:
    def leaves(annotation: Any) -> set[Any]:
        is_compound = typing.get_origin(annotation) in (UnionType, typing.Union, Sequence, list, tuple)
        return set().union(*map(leaves, typing.get_args(annotation))) if is_compound else {annotation}

    declared = {kind for kind in leaves(parameter.annotation) if kind in (bool, int, float, str, type(None))}
    return declared | {type(parameter.default)}


def _as_types(name: str, value: Any, types: set[Any]) -> Any:
    if name in _OF_ANY_CLASS and not is_none(value):
        return _OF_ANY_CLASS[name](name, value)
    if str in types or not types & {bool, int, float}:
        return value
    if is_none(value):
        return None
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_as_types(name, part, types) for part in value)
    if not types & {int, float}:
        return flag(name, value)
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(real := plain_number(value), str):
        raise ValueError(f"{name} must be a number, but got {value!r}.")
    return int(real) if float not in types and isinstance(real, float) and real.is_integer() else real


def construct(cls: type[T], *args: Any, **options: Any) -> T:
    """``cls(*args, **options)`` with the options converted, and an error that lists the valid ones if one is not."""
    parameters = inspect.signature(cls).parameters.values()
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
        reject_unknown(cls.__name__, options, option_names(cls)[len(args) :])
    return cls(*args, **as_declared(cls, options))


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
            hint = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(str(option), known, 1))
            raise ValueError(f"{owner} has no option {option!r}.{hint} Its options are {sorted(known)}.")


def warn_of_no_effect(name: str, reason: str) -> None:
    warnings.warn(f"{name} has no effect, because {reason}.", stacklevel=4)


def option_names(function: Callable[..., Any]) -> list[str]:
    """The names of the arguments that ``function``, or a class, takes by keyword."""
    parameters = inspect.signature(function).parameters.values()
    by_name = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return [parameter.name for parameter in parameters if parameter.kind in by_name]


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """``base`` with ``changes``. A dict within them replaces only the entries that it names."""
    result = dict(base)
    for name, value in changes.items():
        are_dicts = isinstance(value, Mapping) and isinstance(base.get(name), Mapping)
        result[name] = merged(base[name], value) if are_dicts else value
    return result


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f"This feature needs {package}. Run: pip install {package}. The extra [{extra}] has all that it needs."
        ) from error
