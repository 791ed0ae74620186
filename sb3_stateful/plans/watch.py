"""What a recording depends on, apart from the values in tensors."""

import dataclasses
import gc
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_MEMBERS = ("_modules", "_parameters", "_buffers")
# A layer's sizes are those of its weights, and of those that are recorded only dropout reads its training mode.
_UNREAD = {*vars(nn.Module()), "in_features", "out_features"}
_CALLING = ("__call__", "_call_impl", "__getattr__")


def class_dict(cls: type) -> dict[str, Any]:
    """The one behind the read-only view that ``vars`` gives."""
    return gc.get_referents(vars(cls))[0]


@dataclasses.dataclass
class Watch:
    entries: list[tuple[Any, str]] = dataclasses.field(default_factory=list)
    """Dicts, each with a key whose value, or absence, matters."""
    sized: list[Any] = dataclasses.field(default_factory=list)
    """Dicts to which nothing may be added."""
    containers: list[Any] = dataclasses.field(default_factory=list)
    """Lists, dicts, functions and cells, which must go on referring to the same objects."""
    modules: list[nn.Module] = dataclasses.field(default_factory=list)
    """Those that must keep their classes."""
    tensors: list[Tensor] = dataclasses.field(default_factory=list)
    """Those that must keep their memory and their layout."""

    def include(self, other: "Watch") -> None:
        for name, items in vars(other).items():
            getattr(self, name).extend(items)

    @classmethod
    def of(cls, modules: Iterable[nn.Module], unopened: Iterable[nn.Module] = ()) -> "Watch":
        """:param unopened: Those among ``modules`` that run in torch, whose own attributes are theirs to change."""
        watch = cls(modules=list(modules), sized=[vars(torch_module)[f"_global{name}"] for name in _HOOKS])
        closed = set(unopened)
        for module in watch.modules:
            own = vars(module)
            watch.sized += [own[name] for name in _HOOKS]
            for name in _MEMBERS:
                if name != "_buffers" or module not in closed:
                    watch._add_all(own[name], own[name].keys())
            if module not in closed:  # A policy lists the attributes that are not a user's.
                watch._add_all(own, getattr(module, "own_attributes", own.keys()) - _UNREAD)
            if isinstance(module, nn.Dropout):
                watch.entries.append((own, "training"))
        for base in {base for module in watch.modules for base in type(module).__mro__[:-1]}:
            names = _CALLING if base is nn.Module else [name for name in vars(base) if not name.startswith("__")]
            watch._add_all(class_dict(base), names)
        return watch

    def _add_all(self, table: Any, names: Iterable[str]) -> None:
        if isinstance(table, dict):  # A scripted module's are not.
            self.sized.append(table)
            self.entries += [(table, name) for name in names]
            self.tensors += [value for value in map(table.get, names) if isinstance(value, Tensor)]
