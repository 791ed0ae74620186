"""Unpickling that runs none of a file's code. ``docs/saving.md`` says what a file may name."""

import enum
import functools
import gc
import importlib
import inspect
import io
import pickle
import sys
import traceback
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from sb3_stateful._files import UnfitFileError
from sb3_stateful._pickling import is_of_a_layer, surrogate

_BUILDERS = {
    "builtins": "set frozenset slice range complex bytearray bytes",
    "_codecs": "encode",
    "collections": "OrderedDict deque",
    "functools": "partial",
    "pathlib": "PosixPath WindowsPath",
    "numpy": "dtype float16 float32 float64 int8 int16 int32 int64 uint8 bool",
    "numpy._core.multiarray": "scalar",
    "numpy._core.numeric": "_frombuffer",
    "numpy.random._pickle": "__generator_ctor __bit_generator_ctor __randomstate_ctor",
    "numpy.random._pcg64": "PCG64",
    "numpy.random._mt19937": "MT19937",
    "numpy.random.bit_generator": "SeedSequence __pyx_unpickle_SeedSequence",
    "torch": "Tensor Size device",
    "torch._tensor": "_rebuild_from_type_v2",
    "torch._utils": "_rebuild_tensor_v2 _rebuild_parameter _rebuild_parameter_with_state",
    "torch.nn.parameter": "Parameter UninitializedParameter UninitializedBuffer",
}
"""All that a file may call. Each only builds data."""
_MOVED = {
    "__builtin__": "builtins",
    "pathlib._local": "pathlib",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "numpy.core.numeric": "numpy._core.numeric",
}
_SB3_MODULES = ["buffers", "noise", "running_mean_std", "sb2_compat", "type_aliases", "utils"]
_HOMES_OF_CLASSES = (
    *("torch.nn.", "torch.optim.", "torch.utils.hooks", "gymnasium.spaces.", "gym.spaces.", "snntorch.surrogate"),
    *(f"stable_baselines3.common.{name}" for name in _SB3_MODULES),
    "sb3_contrib.common.maskable.buffers",
    "sb3_contrib.common.recurrent.",
)
"""A file may name the classes of these modules, and hold instances."""
_IMPORTED = ("snntorch", "gym", "sb3_stateful.policies.features", "stable_baselines3.common.sb2_compat.rmsprop_tf_like")
"""All that is ever imported by a file's word."""
_HARMLESS = ("BasePolicy._dummy_schedule", "SpikingNeuron._surrogate_bypass")
"""Functions of SB3's and snntorch's that ordinary files name. They return a constant, or their argument's sign."""
_MAIN = ("__main__", "__mp_main__")


class Refused(pickle.UnpicklingError):
    """Its message says what the pickle wanted."""


def untrusted(place: str, reason: object) -> UnfitFileError:
    return UnfitFileError(
        f"{place} was not opened, since that could run the file's code: {reason}. If you trust the file, pass "
        "trusted=True."
    )


def loads(data: bytes, given: Any = ()) -> Any:
    return unpickler_for(given)(io.BytesIO(data)).load()


def unpickler_for(given: Any) -> type["Unpickler"]:
    """:param given: The caller's arguments. The file may name any class or function among them, at any depth."""
    return type("Unpickler", (Unpickler,), {"given": dict(_named_in(given))})


def _named_in(value: Any, key: Any = None) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, type | FunctionType):
        yield from ((name, value) for name in (key, value.__qualname__) if name != "<lambda>")
    elif isinstance(value, dict | list | tuple):
        for name, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _named_in(part, name)
    elif isinstance(value, functools.partial):
        yield from _named_in(value.func)


class Unpickler(pickle._Unpickler):
    """``find_class`` limits what can be named, as in Python's documentation. What is named must not be called either,
    and only the unpickler that is written in Python lets a subclass see a call."""

    given: ClassVar[dict[Any, Any]] = {}
    stack: list[Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._builders: list[Any] = []

    def find_class(self, module: str, name: str) -> Any:
        module = _MOVED.get(module, module)
        stand_ins = {
            "numpy.ndarray": None,  # Its constructor would take any memory for Python objects.
            "numpy._core.multiarray._reconstruct": lambda *_: np.empty(0),
            "torch.storage._load_from_bytes": lambda data: torch.load(io.BytesIO(data), "cpu", weights_only=True),
            "builtins.getattr": _method,
            "sb3_stateful._pickling.named": self._look_up,
            "sb3_stateful._pickling.surrogate": surrogate,
        }
        if (path := f"{module}.{name}") in stand_ins:
            self._builders.append(stand_ins[path])
        elif name in _BUILDERS.get(module, "").split():
            self._builders.append(getattr(importlib.import_module(module), name))
        elif module.startswith("cloudpickle."):
            raise Refused("it holds a function or a class as code. Give that entry again, in custom_objects")
        else:
            return self._look_up(module, name)
        return self._builders[-1]

    def _look_up(self, module: str, name: str, identity: int | None = None, _code: bytes = b"") -> Any:
        """:param identity: It tells classes of one name apart, in the process that saved the file."""
        for key in (name, name.rpartition(".")[2]):
            if key in self.given:
                return self.given[key]
        for package in _IMPORTED:
            if f"{module}.".startswith(f"{package}."):
                importlib.import_module(package)
        found = _defined(module, name)
        if _is_plain(found):
            return found
        if (module in _MAIN or not found) and (function := _function_of_main(name)) is not None:
            return function
        return _module_class(module, name, identity)

    def _reduce(self) -> None:
        function, arguments = self.stack[-2:]
        # Some builders call their arguments. These three only keep them.
        keeps = function in (functools.partial, _method, surrogate)
        for each in [function] if keeps else filter(callable, [function, *tree_leaves(arguments)]):
            if not (isinstance(each, enum.EnumType) or any(each is builder for builder in self._builders)):
                raise Refused(f"it calls {getattr(each, '__qualname__', type(each).__name__)}")
        super().load_reduce()  # type: ignore[misc]

    def _build(self) -> None:
        if isinstance(self.stack[-2], type | FunctionType | MethodType | enum.Enum):
            raise Refused(f"it changes {self.stack[-2]}")
        super().load_build()  # type: ignore[misc]

    def _instantiate(self, cls: Any, _: Any) -> None:
        raise Refused(f"it calls {cls}")

    dispatch = pickle._Unpickler.dispatch | {pickle.REDUCE[0]: _reduce, pickle.BUILD[0]: _build}  # type: ignore[assignment]


def _defined(module: str, name: str) -> Any:
    """What the program already holds under that name, found without running any of its code."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = inspect.getattr_static(found, part, None)
    return found.__func__ if isinstance(found, staticmethod) else found


def _function_of_main(name: str) -> FunctionType | None:
    """Under a profiler or a debugger, the script's names are those of a caller, and not of the module ``__main__``."""
    scopes = [vars(sys.modules["__main__"]), *(frame.f_globals for frame, _ in traceback.walk_stack(None))]
    found = (scope.get(name) for scope in scopes if scope.get("__name__") in _MAIN)
    return next((each for each in found if isinstance(each, FunctionType) and each.__module__ in _MAIN), None)


def _is_plain(value: Any) -> bool:
    if isinstance(value, FunctionType):
        return value.__qualname__ in _HARMLESS
    if not isinstance(value, type):
        return isinstance(value, torch.dtype)
    is_own_module = issubclass(value, nn.Module) and not value.__module__.startswith("torch.")
    return is_own_module or value.__module__.startswith(_HOMES_OF_CLASSES)


def _module_class(module: str, name: str, identity: int | None) -> type:
    """One that was defined inside a function, or in a file that is the main script of only one of the programs."""

    def candidates() -> list[type]:
        named = (cls for cls in _subclasses(nn.Module) if cls.__qualname__ == name and _is_plain(cls))
        return [cls for cls in named if cls.__module__ == module or {cls.__module__, module} & set(_MAIN)]

    if not (found := [cls for cls in candidates() if id(cls) == identity]) and candidates():
        gc.collect()  # A class that was defined again lingers until then.
        found = candidates()
    if len(found) == 1:
        return found[0]
    problem = "this program has several classes of that name" if found else "this program has not given that"
    raise Refused(
        f"it names {module}.{name}, and {problem}. Define or import a torch module's class first, or give a class or "
        "a function by its name, or the whole entry, in custom_objects"
    )


def _subclasses(cls: type) -> set[type]:
    return {cls}.union(*map(_subclasses, type.__subclasses__(cls)))


def _method(owner: Any, name: str) -> Any:
    """Stands in for ``getattr``, by which early protocols also name what a class holds."""
    cls = owner if isinstance(owner, type) else type(owner)
    if owner is cls and _is_plain(found := _defined(cls.__module__, f"{cls.__qualname__}.{name}")):
        return found
    if cls.__module__.startswith("snntorch.") or issubclass(cls, nn.Module):
        is_method = isinstance(inspect.getattr_static(cls, name, None), FunctionType | classmethod)
        if is_method and isinstance(method := getattr(owner, name), MethodType) and is_of_a_layer(method):
            return method
    raise Refused(f"it takes {name} from a {cls.__name__}")
