"""What a recording depends on, apart from the values in tensors."""

import dataclasses
import gc
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

if TYPE_CHECKING:
    from sb3_stateful.kernels.cpu.guard import Guard

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_MEMBERS = ("_modules", "_parameters", "_buffers")
# A layer's sizes are those of its weights, and of those that are recorded only dropout reads its training mode.
_UNREAD = {*vars(nn.Module()), "in_features", "out_features"}
_CALLING = ("__call__", "_call_impl", "__getattr__")


def class_dict(cls: type) -> dict[str, Any]:
    """The one behind the read-only view that ``vars`` gives."""
    return gc.get_referents(vars(cls))[0]


def is_plain_tensor(value: Any) -> TypeGuard[Tensor]:
    """Whether it is of a kind that a plan can read in place."""
    is_tensor = type(value) in (Tensor, nn.Parameter)
    return is_tensor and value.layout is torch.strided and not (value.is_meta or value.is_quantized)


@dataclasses.dataclass
class Watch:
    """The arguments of a :class:`Guard`."""

    entries: list[tuple[Any, str]] = dataclasses.field(default_factory=list)
    sized: list[Any] = dataclasses.field(default_factory=list)
    containers: list[Any] = dataclasses.field(default_factory=list)
    typed: list[Any] = dataclasses.field(default_factory=list)
    tensors: list[Tensor] = dataclasses.field(default_factory=list)

    def guard(self) -> "Guard":
        from sb3_stateful.kernels.cpu.guard import Guard  # Importing the package must load no compiler.

        return Guard(**vars(self))

    def include(self, other: "Watch") -> None:
        for name, items in vars(other).items():
            getattr(self, name).extend(items)

    @classmethod
    def of(cls, modules: Iterable[nn.Module], unopened: Iterable[nn.Module] = ()) -> "Watch":
        """:param unopened: Those among ``modules`` that run in torch, whose own attributes are theirs to change."""
        watch = cls(typed=list(modules), sized=[vars(torch_module)[f"_global{name}"] for name in _HOOKS])
        closed = set(unopened)
        for module in watch.typed:
            own = vars(module)
            watch.sized += [own[name] for name in _HOOKS]
            for name in _MEMBERS:
                if name != "_buffers" or module not in closed:
                    watch._add_all(own[name], own[name].keys())
            if module not in closed:  # A policy lists the attributes that are not a user's.
                watch._add_all(own, getattr(module, "own_attributes", own.keys()) - _UNREAD)
            if isinstance(module, nn.Dropout):
                watch.entries.append((own, "training"))
        for base in {base for module in watch.typed for base in type(module).__mro__[:-1]}:
            names = _CALLING if base is nn.Module else [name for name in vars(base) if not name.startswith("__")]
            watch._add_all(class_dict(base), names)
        return watch

    def _add_all(self, table: Any, names: Iterable[str]) -> None:
        if isinstance(table, dict):  # A scripted module's are not.
            self.sized.append(table)
            self.entries += [(table, name) for name in names]
            self.tensors += filter(is_plain_tensor, map(table.get, names))
