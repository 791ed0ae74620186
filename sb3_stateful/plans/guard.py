"""Whether a plan may stand in for some modules, and whether they are still what it recorded."""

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
_HOOKS = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")


def obstacle_in(part: Any) -> str | None:
    """Say why a module, without its children, or a distribution may do more in Python than a plan would see."""
    cls = type(part)
    is_ours = cls.__module__.startswith("sb3_stateful.") and cls is not SnnTorchCore
    if not (is_ours or cls in _KNOWN):
        return f"is a {cls.__name__}, which runs in torch"
    if isinstance(part, nn.Module) and is_intercepted(part):
        return "has hooks, which pruning also adds, or a forward of its own"
    for name, value in vars(part).items():
        if callable(value) and callable(getattr(cls, name, None)):
            return f"has had its method {name} replaced"
    for name, method in (item for base in cls.__mro__ for item in vars(base).items()):
        if isinstance(method, types.FunctionType) and method.__module__.partition(".")[0] not in _LIBRARIES:
            return f"has had its method {name} replaced"
    return None


class Guard:
    """Holds for as long as no attribute, child, hook or tensor of ``parts`` is added, removed or replaced.

    A change of a tensor's values needs no new plan. All this is one comparison of dicts, since it runs at every step.
    """

    def __init__(self, parts: list[Any]) -> None:
        modules = [part for part in parts if isinstance(part, nn.Module)]
        self._hooks = [vars(torch_module)[f"_global_{name}"] for name in _HOOKS]
        self._hooks += [vars(module)[f"_{name}"] for module in modules for name in _HOOKS]
        self._dicts = [vars(part) for part in parts]
        self._dicts += [vars(module)[name] for module in modules for name in ("_modules", "_parameters", "_buffers")]
        self._copies = [{name: _as_it_is(value) for name, value in each.items()} for each in self._dicts]

    def holds(self) -> bool:
        return self._copies == self._dicts and not any(self._hooks)


def _as_it_is(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _SameTensor(value)
    return _Same(value) if hasattr(value, "__array__") else value


class _Same:
    def __init__(self, value: Any) -> None:
        self._value = value

    def __eq__(self, other: Any) -> bool:
        return other is self._value


class _SameTensor:
    def __init__(self, tensor: Tensor) -> None:
        # Holding the memory keeps a later tensor from getting the same address.
        self._tensor, self._memory, self._address = tensor, tensor.detach(), tensor.data_ptr()

    def __eq__(self, other: Any) -> bool:
        return other is self._tensor and other.data_ptr() == self._address
