"""Proving that a user's method depends on nothing but its tensors, and on values that a guard can watch.

Its bytecode is read, and that of every function that it can reach. It may call torch's operations, a few of Python's
builtins and its own submodules, and it may read numbers, tensors, containers and settings. Anything else fails the
proof. What only shows when it runs, such as a branch on a tensor's value, the recorder catches.
"""

import argparse
import builtins
import dataclasses
import dis
import enum
import functools
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.distributions import Distribution
from torch import Tensor, nn

from sb3_stateful.plans.watch import Watch, class_dict, is_plain_tensor

_LIBRARIES = ("sb3_stateful", "torch", "stable_baselines3", "sb3_contrib", "abc", "typing", "contextlib")
_CONSTANTS = bool, int, float, str, type(None), slice, range, np.number, enum.Enum, torch.dtype, torch.device
_BUILTINS = "abs all any bool dict divmod enumerate float int isinstance iter len list map max min next pow range"
_BUILTINS += " reversed round slice sorted sum super tuple zip"
_HARMLESS = [*map(vars(builtins).get, _BUILTINS.split()), Tensor, torch.Size, torch.finfo, torch.no_grad]
_OPERATIONS_IN = ("torch.nn.functional", "torch.functional", "torch._C._nn", "torch._C._special", "torch._C._linalg")
# Of a library's methods, those that compute what a plan may record, or only look at a module.
_METHODS = {"forward", "step", "unroll", "initial_state", "spiking_layers", "unroll_actor", "actor_features"}
_METHODS |= {"distribution", "parameters", "buffers", "items", "keys", "values", "float", "double", "to", "type"}
_HIDDEN_STATE = {"grad", "grad_fn", "requires_grad", "requires_grad_", "retain_grad", "backward", "register_hook"}
_HIDDEN_STATE |= {"_version", "data_ptr", "storage", "untyped_storage", "apply_", "map_", "share_memory_", "set_"}
_MUTATORS = {
    "append",
    "extend",
    "insert",
    "pop",
    "popitem",
    "remove",
    "clear",
    "update",
    "setdefault",
    "sort",
    "reverse",
}
_EFFECTS = {
    **dict.fromkeys(("STORE_ATTR", "DELETE_ATTR"), "sets an attribute"),
    **dict.fromkeys(("STORE_GLOBAL", "DELETE_GLOBAL"), "sets a global"),
    **dict.fromkeys(("IMPORT_NAME", "LOAD_BUILD_CLASS", "MATCH_CLASS"), "imports, defines or matches a class"),
}
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_OF_DATACLASSES = {
    f"__{name}__" for name in ("init", "post_init", "repr", "eq", "hash", "setattr", "delattr", "replace")
}
_MISSING = object()


class ImpureError(Exception):
    """The message says why."""


def is_foreign(value: Any) -> bool:
    """Whether a class, or something that a class defines, is a user's and no library's."""
    if isinstance(value, type):
        return not _is_library(value.__module__)
    if isinstance(value, property):
        return is_foreign(value.fget)
    function = getattr(value, "__func__", value)
    if not isinstance(function, types.FunctionType):
        return False
    # functools.wraps copies __module__.
    return not (_is_library(function.__module__) and _is_library(function.__globals__.get("__name__")))


def _is_library(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def prove(method: Any, owner: nn.Module) -> Watch:
    """What ``method`` of ``owner`` reads. Raise an :class:`ImpureError` unless that is all it depends on."""
    proof = _Proof(owner)
    proof.admit(method, "it")
    proof.follow_attributes()
    if proof.mutable is not None and (proof.stores_items or proof.names & _MUTATORS):
        raise ImpureError(f"it may change {proof.mutable}")
    return proof.watch


@functools.lru_cache(1024)
def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    nested = (
        each for constant in code.co_consts if type(constant) is types.CodeType for each in _instructions(constant)
    )
    return [*(each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"), *nested]


class _Proof:
    """Any attribute name in the code may be asked of any module or settings in its reach, so each pair is tried."""

    def __init__(self, owner: nn.Module) -> None:
        self.watch = Watch()
        self.names: set[str] = set()
        self.mutable: str | None = None
        self.stores_items = False
        self._owner = owner
        self._inside = {*owner.modules(), *owner.parameters()}
        self._holders: list[Any] = []
        self._seen: dict[int, Any] = {}
        self.admit(owner, "self")

    def admit(self, value: Any, name: str) -> None:
        if id(value) in self._seen or isinstance(value, _CONSTANTS) or _is_pure_library_code(value):
            return
        self._seen[id(value)] = value
        if is_plain_tensor(value) and (value in self._inside or not value.requires_grad):
            self.watch.tensors.append(value)
        elif isinstance(value, nn.Module) and value in self._inside:
            self._admit_module(value)
        elif _is_settings(value):
            self.watch.typed.append(value)
            self._holders.append(value)
        elif type(value) in (tuple, list, dict, torch.Size):
            self._admit_container(value, name)
        elif isinstance(value, property | staticmethod):
            self.admit(value.fget if isinstance(value, property) else value.__func__, name)
        elif isinstance(value, types.FunctionType) and is_foreign(value):
            self._admit_function(value)
        elif not (isinstance(value, type) and isinstance(self._owner, value)):  # That is for super.
            raise ImpureError(f"it uses {name}, which may do more than compute on tensors")

    def _admit_module(self, module: nn.Module) -> None:
        if any(map(is_foreign, (type(module).__getattr__, type(module).__getattribute__))):
            raise ImpureError(f"{type(module).__name__} makes up its attributes")
        self._holders.append(module)
        if isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict):
            for name, child in module.named_children():
                self.admit(child, name)

    def _admit_container(self, container: Any, name: str) -> None:
        if type(container) in (list, dict):
            self.mutable = name
            self.watch.containers.append(container)
        for part in container.values() if type(container) is dict else container:
            self.admit(part, name)

    def _admit_function(self, function: types.FunctionType) -> None:
        free = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        self.watch.containers.append(function)
        self.admit((function.__defaults__, *(function.__kwdefaults__ or {}).values()), "a default argument")
        instructions = _instructions(function.__code__)
        for index, (kind, name, text) in enumerate((each.opname, each.argval, each.argrepr) for each in instructions):
            if kind in _EFFECTS or (kind in ("STORE_DEREF", "DELETE_DEREF") and name in free):
                raise ImpureError(f"it {_EFFECTS.get(kind, 'sets a nonlocal')}, {name}")
            if kind in _ATTRIBUTES:
                if name in _HIDDEN_STATE or name.startswith("__"):
                    raise ImpureError(f"it uses {name}")
                self.names.add(name)
            elif kind == "LOAD_GLOBAL":
                value = self._looked_up(function.__globals__, name, vars(builtins).get(name))
                self._admit_chain(value, name, iter(instructions[index + 1 :]))
            elif kind == "LOAD_DEREF" and name in free and name != "__class__":
                self.watch.containers.append(free[name])
                self._admit_chain(free[name].cell_contents, name, iter(instructions[index + 1 :]))
            is_augmented = kind == "BINARY_OP" and text.endswith("=")
            self.stores_items |= is_augmented or kind in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")

    def _admit_chain(self, value: Any, name: str, following: Iterator[dis.Instruction]) -> None:
        """A name, with any attributes that lead through modules and classes, as in ``torch.nn.functional.relu``."""
        while isinstance(value, types.ModuleType) or (isinstance(value, type) and is_foreign(value)):
            if (attribute := next(following)).opname not in _ATTRIBUTES:
                break
            tables = map(class_dict, value.__mro__[:-1]) if isinstance(value, type) else [vars(value)]
            found = (self._looked_up(table, attribute.argval, _MISSING) for table in tables)
            value = next((each for each in found if each is not _MISSING), _MISSING)
            name += f".{attribute.argval}"
        self.admit(value, name)

    def _looked_up(self, table: dict[str, Any], name: str, default: Any = None) -> Any:
        self.watch.entries.append((table, name))
        return table.get(name, default)

    def follow_attributes(self) -> None:
        done: set[tuple[int, str]] = set()
        while pairs := [(x, name) for x in self._holders for name in sorted(self.names) if (id(x), name) not in done]:
            for holder, name in pairs:
                done.add((id(holder), name))
                self._follow(holder, name)

    def _follow(self, holder: Any, name: str) -> None:
        own = vars(holder)
        self._looked_up(own, name)  # It may yet come to hide a class's.
        for table in (own, *(own.get(each, ()) for each in ("_parameters", "_buffers", "_modules"))):
            if name in table:
                self.admit(self._looked_up(table, name), name)
        for cls in type(holder).__mro__:
            if name in vars(cls):
                self._looked_up(class_dict(cls), name)
                value = getattr(cls, name)
                is_known = name in _METHODS or isinstance(value, property)
                if is_foreign(value) or not is_known:
                    self.admit(value, name)


def _is_settings(value: Any) -> bool:
    """Whether it is a namespace or a dataclass, and runs no code but through its attributes."""
    if not dataclasses.is_dataclass(type(value)):
        return type(value) in (types.SimpleNamespace, argparse.Namespace)
    special = {name for cls in type(value).__mro__[:-1] for name, each in vars(cls).items() if callable(each)}
    return hasattr(value, "__dict__") and all(name in _OF_DATACLASSES for name in special if name.startswith("__"))


def _is_pure_library_code(value: Any) -> bool:
    if any(value is each for each in _HARMLESS) or isinstance(value, np.ufunc):
        return True
    if isinstance(value, type):
        is_record = issubclass(value, tuple | Distribution | torch.distributions.Distribution)
        is_error = issubclass(value, Exception) and value.__module__ == "builtins"
        return is_error or (is_record and not is_foreign(value))
    if not isinstance(value, types.FunctionType | types.BuiltinFunctionType) or is_foreign(value):
        return False
    is_operation = getattr(torch._C._VariableFunctions, value.__name__, None) is value
    return is_operation or value.__module__ in (*_OPERATIONS_IN, "math")
