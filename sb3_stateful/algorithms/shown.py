"""What a callback finds in its ``locals``."""

import functools
from collections.abc import Callable
from typing import Any

Getters = dict[str, Callable[..., Any]]


class Locals(dict[str, Any]):
    """A dict in which the entries of the last step are computed only when they are read."""

    _getters: Any = None
    _sources: tuple[Any, ...] = ()

    def show(self, getters: Getters, *sources: Any) -> None:
        """From now on, each name of ``getters`` has the value that its getter gives for ``sources``."""
        self._getters = getters.copy()
        self._sources = sources

    def _compute(self, *names: str) -> None:
        for name in names if self._getters else ():
            if (getter := self._getters.pop(name, None)) is not None:
                super().__setitem__(name, getter(*self._sources))

    def __getitem__(self, name: str) -> Any:
        self._compute(name)
        return super().__getitem__(name)

    def __setitem__(self, name: str, value: Any) -> None:
        self._compute(name)
        super().__setitem__(name, value)

    def __contains__(self, name: Any) -> bool:
        return name in (self._getters or ()) or super().__contains__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self._compute(name)
        return super().get(name, default)

    def update(self, other: Any = (), /, **more: Any) -> None:
        """SB3 updates a callback's ``locals`` with what it is given, which at each step is this very dict."""
        if other is not self or more:
            for name, value in dict(other, **more).items():
                self[name] = value

    def __reduce_ex__(self, _: Any) -> Any:
        return dict, (self.copy(),)


def _on_all_entries(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: Locals, *args: Any) -> Any:
        self._compute(*self._getters or ())
        return method(self, *args)

    return call


for _name in ["iter", "reversed", "len", "repr", "eq", "ne", "or", "ror", "ior", "delitem"]:
    setattr(Locals, f"__{_name}__", _on_all_entries(getattr(dict, f"__{_name}__")))
for _name in ("keys", "values", "items", "copy", "pop", "popitem", "setdefault", "clear"):
    setattr(Locals, _name, _on_all_entries(getattr(dict, _name)))
