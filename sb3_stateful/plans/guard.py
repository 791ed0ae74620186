"""Whether a plan may stand in for some modules, and whether they are still what it recorded."""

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
_LIBRARIES = ("sb3_stateful", "torch", "stable_baselines3", "sb3_contrib", "abc", "typing")
_MEMBERS = ("_modules", "_parameters", "_buffers")
_BOOKKEEPING = vars(nn.Module()).keys()  # No layer that a plan takes depends on its mode, which is among these.
_HOOKS = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")


def hooks_in(part: Any) -> str | None:
    is_hooked = isinstance(part, nn.Module) and is_intercepted(part)
    return "has hooks, which pruning also adds, or a forward of its own" if is_hooked else None


def obstacle_in(part: Any) -> str | None:
    """Say why a module, without its children, or a distribution may do more in Python than a plan would see."""
    cls = type(part)
    is_ours = cls.__module__.startswith("sb3_stateful.") and cls is not SnnTorchCore
    if not (is_ours or cls in _KNOWN):
        return f"is a {cls.__name__}, which runs in torch"
    for name, value in vars(part).items():
        if callable(value) and callable(getattr(cls, name, None)):
            return f"has had its method {name} replaced"
    for name, method in (item for base in cls.__mro__ for item in vars(base).items()):
        if isinstance(method, types.FunctionType) and method.__module__.partition(".")[0] not in _LIBRARIES:
            return f"has had its method {name} replaced"
    return hooks_in(part)


class Guard:
    """Holds for as long as no attribute, child, hook or tensor of ``parts`` is added, removed or replaced.

    A change of a tensor's values needs no new plan. ``predict`` asks at every call, so no loop here is Python's.
    """

    def __init__(self, parts: list[Any]) -> None:
        modules = [vars(part) for part in parts if isinstance(part, nn.Module)]
        dicts = [*map(vars, parts), *(module[name] for module in modules for name in _MEMBERS)]
        self._empty = [vars(torch_module)[f"_global_{name}"] for name in _HOOKS]
        self._empty += [module[f"_{name}"] for module in modules for name in _HOOKS]
        self._empty += [each for each in dicts if not each]
        self._filled = list(filter(None, dicts))
        self._size = sum(map(len, self._filled))
        entries = [(each, name, each[name]) for each in dicts for name in each if name not in _BOOKKEEPING]
        self._owners, self._names, self._values = zip(*entries, strict=True)
        self._tensors = [value for value in self._values if isinstance(value, Tensor)]
        self._layouts = self._current_layouts()
        self._memory = list(map(Tensor.detach, self._tensors))  # While this is held, no other gets its address.

    def _current_layouts(self) -> list[Any]:
        tensors = self._tensors
        return [*map(Tensor.data_ptr, tensors), *map(Tensor.stride, tensors), *map(Tensor.numel, tensors)]

    def holds(self) -> bool:
        return (
            sum(map(len, self._filled)) == self._size
            and all(map(operator.is_, map(dict.get, self._owners, self._names), self._values))
            and self._current_layouts() == self._layouts
            and not any(self._empty)
        )
