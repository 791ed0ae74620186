"""Whether a plan may stand in for some modules, and whether they are still what it recorded."""

import gc
import operator
import types
from typing import Any

from stable_baselines3.common.torch_layers import FlattenExtractor, MlpExtractor
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from sb3_stateful.cores import SnnTorchCore
from sb3_stateful.cores.plain import is_intercepted

_ACTIVATIONS = (nn.Tanh, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Sigmoid, nn.Softplus)
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, MlpExtractor, FlattenExtractor)
_KNOWN = {*_ACTIVATIONS, *_CONTAINERS, nn.Linear, nn.LSTMCell, nn.GRUCell, nn.LayerNorm, nn.Identity, nn.Flatten}
_LIBRARIES = ("sb3_stateful", "torch", "stable_baselines3", "sb3_contrib", "abc", "typing", "contextlib")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_MEMBERS = ("_modules", "_parameters", "_buffers", *_HOOKS)
# No layer that a plan takes reads its training mode, and a layer's sizes are those of its weights.
_UNREAD = {*vars(nn.Module()), "in_features", "out_features"}


def hooks_in(part: Any) -> str | None:
    is_hooked = isinstance(part, nn.Module) and is_intercepted(part)
    return "has hooks, which pruning also adds, or a forward of its own" if is_hooked else None


def obstacle_in(part: Any, cleared: set[type]) -> str | None:
    """Say why a module, without its children, may do more in Python than a plan would see.

    :param cleared: The classes that have been looked through already. This adds to them.
    """
    cls = type(part)
    is_ours = cls.__module__.startswith("sb3_stateful.") and cls is not SnnTorchCore
    if not (is_ours or cls in _KNOWN):
        return f"is a {cls.__name__}, which runs in torch"
    for name, value in vars(part).items():
        if callable(value) and callable(getattr(cls, name, None)):
            return f"has had its method {name} replaced"
    for name, method in (item for base in set(cls.__mro__) - cleared for item in vars(base).items()):
        if isinstance(method, types.FunctionType) and not all(  # functools.wraps copies __module__.
            str(home).partition(".")[0] in _LIBRARIES
            for home in (method.__module__, method.__globals__.get("__name__"))
        ):
            return f"has had its method {name} replaced"
    cleared.update(cls.__mro__)
    return hooks_in(part)


class Guard:
    """Holds until an attribute, method, child, hook or tensor of ``parts`` is added, removed or replaced.

    A change of a tensor's values needs no new plan. ``predict`` asks at every call, so no loop here is Python's.
    """

    def __init__(self, parts: list[Any]) -> None:
        self._parts = parts
        self._attributes = list(map(vars, parts))
        members = [vars(part)[name] for part in parts if isinstance(part, nn.Module) for name in _MEMBERS]
        classes = {base for part in parts for base in type(part).__mro__[:-1]}
        global_hooks = [vars(torch_module)[f"_global{name}"] for name in _HOOKS]
        self._dicts = *members, *global_hooks, *gc.get_referents(*map(vars, classes))
        entries = [(each, name, each[name]) for each in self._attributes for name in each.keys() - _UNREAD]
        held = [(each, *item) for each in members for item in each.items() if isinstance(item[1], Tensor)]
        self._tensors = [value for *_, value in entries + held if isinstance(value, Tensor)]
        # == tells a tensor from its replacement by raising, unless the tensor has one element.
        entries += [entry for entry in held if entry[2].numel() == 1]
        self._owners, self._names, self._values = zip(*entries, strict=True)
        # Keep each tensor's memory alive, so that a replacement cannot reuse its address.
        self._memory = list(map(Tensor.detach, self._tensors))
        self._recorded = self._state()

    def _state(self) -> tuple[Any, ...]:
        return (
            gc.get_referents(*self._dicts),  # This lists the values of all the dicts in one call.
            sum(map(len, self._attributes)),
            list(map(type, self._parts)),
            [list(map(read, self._tensors)) for read in (Tensor.data_ptr, Tensor.stride, Tensor.numel)],
        )

    def holds(self) -> bool:
        values = map(dict.get, self._owners, self._names)
        try:
            return all(map(operator.is_, values, self._values)) and self._state() == self._recorded
        except (RuntimeError, ValueError):
            return False
