"""Running a core's own hooks. torch runs them only in ``__call__``, but callers use ``unroll`` and ``step``."""

import contextlib
import functools
import operator
import types
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from torch import nn

from sb3_stateful.cores.plain import is_intercepted

Method = Callable[..., Any]

_in_progress: ContextVar[Mapping[int, Method]] = ContextVar("in_progress", default=types.MappingProxyType({}))


def method_in_progress(core: nn.Module) -> Method | None:
    """The method around which the hooks of ``core`` are now running, if they are."""
    return _in_progress.get().get(id(core))


@contextlib.contextmanager
def in_progress(core: nn.Module, method: Method) -> Iterator[None]:
    """Inside this, calls that ``core`` makes to its own methods do not run its hooks again."""
    token = _in_progress.set({**_in_progress.get(), id(core): method})
    try:
        yield
    finally:
        _in_progress.reset(token)


def divert(cls: type, name: str, detour: Method) -> None:
    """Make ``core.name(...)`` call ``detour(core, method, ...)`` whenever the core has hooks to run."""
    owner = next(base for base in cls.__mro__ if name in vars(base))
    if isinstance(method := vars(owner)[name], types.FunctionType):
        setattr(owner, name, _Diverted(method, detour))


class _Diverted:
    """A method that is still the plain function on its class, on a core with no hooks, and in a saved file."""

    def __init__(self, method: Method, detour: Method) -> None:
        self._method = method
        self._detour = detour

    def __get__(self, core: Any, owner: type | None = None) -> Method:
        if isinstance(core, nn.Module) and is_intercepted(core) and method_in_progress(core) is None:
            return functools.partial(self._detour, core, self._method)
        return self._method.__get__(core, owner)

    def __reduce__(self) -> tuple[Any, ...]:
        # cloudpickle saves a class from a script by value, and that file must not depend on this module.
        return operator.getitem, ((self._method,), 0)
