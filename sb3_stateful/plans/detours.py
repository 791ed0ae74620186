"""Finding a user's code in a policy, and sending its calls through the recorder while a plan is recorded."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from stable_baselines3.common import policies, torch_layers
from torch import nn

from sb3_stateful.cores import Core, SnnTorchCore
from sb3_stateful.cores.plain import is_intercepted
from sb3_stateful.plans.purity import ImpureError, is_foreign, prove
from sb3_stateful.plans.watch import Watch

_ACTIVATIONS = "Tanh ReLU LeakyReLU ELU SELU GELU SiLU Mish Sigmoid Softplus Softsign Hardtanh ReLU6 PReLU Softmax"
_LAYERS = "Linear RNNCell LSTMCell GRUCell LayerNorm RMSNorm Embedding Dropout Identity Flatten Unflatten"
_CONTAINERS = "Sequential ModuleList ModuleDict ParameterList ParameterDict"
_RECORDABLE = [getattr(nn, name) for name in f"{_ACTIVATIONS} {_LAYERS} {_CONTAINERS}".split()]
_RECORDABLE += [torch_layers.MlpExtractor, torch_layers.FlattenExtractor, torch_layers.CombinedExtractor]
_KNOWN = {base for cls in (*_RECORDABLE, policies.BasePolicy) for base in cls.__mro__}
_CALL = "_compiled_call_impl"  # Where a module has this attribute, torch calls it in place of the hooks and forward.


@dataclasses.dataclass(eq=False)
class Detour:
    """A method of a module that a plan cannot take on trust."""

    module: nn.Module
    method: str
    name: str
    obstacle: str | None = None
    """Why it must run in torch. Without one, recording it is tried."""
    watch: Watch = dataclasses.field(default_factory=Watch)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        return (self.module if self.method == _CALL else getattr(self.module, self.method))(*args, **kwargs)


def hooks_in(module: nn.Module) -> str | None:
    if "forward" in vars(module):
        return "its forward is set on the instance, as torch.jit and torch.compile do"
    return "it has hooks, which pruning also adds" if is_intercepted(module) else None


class Detours:
    """
    :param modules: By their names, parents first.
    :param unsteady: By their names, why some are not to be recorded, although they may be pure.
    """

    def __init__(self, modules: dict[str, nn.Module], unsteady: Mapping[str, str]) -> None:
        self.obstacle: str | None = None
        """Why no plan can be made at all."""
        self.always_read = Watch()
        self._unsteady = unsteady
        self._overrides: Any = functools.cache(_overrides)
        self._found: dict[tuple[nn.Module, str], Detour] = {}
        self._replaced: dict[Detour, dict[str, Any]] = {}
        for name, module in reversed(modules.items()):
            self._look_at(name, module)

    def __iter__(self) -> Iterator[Detour]:
        return iter(self._found.values())

    def _look_at(self, name: str, module: nn.Module) -> None:
        cls = type(module)
        replaced = {key: value for key, value in vars(module).items() if callable(value) and hasattr(cls, key)}
        for key, code in (self._overrides(cls) | replaced).items():
            is_main = key in ("forward", _CALL, "step", "unroll")
            detour = Detour(module, _CALL if key == "forward" else key, name if is_main else f"{name}.{key}")
            self._prove(detour, code)
            detour.watch.entries.append((vars(module), key))
            if key != "__call__" and not isinstance(code, property):
                self._found[module, detour.method] = detour
            elif detour.obstacle is None:
                self.always_read.include(detour.watch)
            else:
                self.obstacle = f"{detour.name} cannot run apart from the rest, and {detour.obstacle}"
        is_core = isinstance(module, Core)
        if (obstacle := _unknown_class(cls) or hooks_in(module)) is not None:
            for method in ("unroll", "initial_state") if is_core else (_CALL,):
                self._found[module, method] = Detour(module, method, name, obstacle)
        elif is_core and not set(module.modules()).isdisjoint(each.module for each in self):
            # If anything in a core must run in torch, all of it does, or each step would be an island.
            self._found.setdefault((module, "unroll"), Detour(module, "unroll", name, self._unsteady.get(name)))

    def _prove(self, detour: Detour, code: Any) -> None:
        if detour.name in self._unsteady:
            detour.obstacle = self._unsteady[detour.name]
            return
        try:
            detour.watch = prove(code, detour.module)
        except ImpureError as error:
            detour.obstacle = str(error)

    def unopened(self, recorded: Collection[Detour]) -> list[nn.Module]:
        """The modules whose calls a plan that has ``recorded`` these does not stand for. A policy is never called."""
        unrecorded = (each for each in self if each.method in (_CALL, "unroll") and each not in recorded)
        return [each.module for each in unrecorded if not isinstance(each.module, policies.BasePolicy)]

    @contextlib.contextmanager
    def taken(self, take: Callable[..., Any]) -> Iterator[None]:
        """Inside ``with``, each call is ``take(detour, the method itself, args, kwargs)``."""
        self._take = take
        try:
            self._put_up()
            yield
        finally:
            self._take_down()

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        self._take_down()
        try:
            yield
        finally:
            self._put_up()

    def _put_up(self) -> None:
        for detour in self:
            own = vars(detour.module)
            direct = getattr(detour.module, detour.method) or detour.module._call_impl
            self._replaced[detour] = {detour.method: own[detour.method]} if detour.method in own else {}
            own[detour.method] = functools.partial(self._divert, detour, direct)

    def _divert(self, detour: Detour, direct: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._take(detour, direct, args, kwargs)

    def _take_down(self) -> None:
        while self._replaced:
            detour, before = self._replaced.popitem()
            vars(detour.module).pop(detour.method, None)
            vars(detour.module).update(before)


def _overrides(cls: type) -> dict[str, Any]:
    """The code of a user's in ``cls`` that a library's code may call, since a library's class has its name."""
    names = {name for base in cls.__mro__[:-1] if not is_foreign(base) for name in vars(base)}
    names -= {name for name in vars(nn.Module) if name not in ("forward", "__call__")}
    found = {name: getattr(cls, name, None) for name in sorted(names) if name == "__call__" or name[:2] != "__"}
    return {name: code for name, code in found.items() if not isinstance(code, type) and is_foreign(code)}


def _unknown_class(cls: type) -> str | None:
    for base in cls.__mro__:
        is_ours = base.__module__.startswith("sb3_stateful.") and base is not SnnTorchCore
        if not (is_ours or base in _KNOWN or is_foreign(base)):
            return f"it is a {base.__name__}"
    return None
