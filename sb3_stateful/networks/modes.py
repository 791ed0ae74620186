"""Switching a policy between training and evaluation, which off policy happens twice for each update."""

import gc
from typing import Any

from torch import nn


class Modes:
    """``module.train(mode)`` in a fiftieth of the time. It lists the modules once, and again if one is replaced."""

    def __init__(self) -> None:
        self._root: nn.Module | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Modes, ()

    def set(self, root: nn.Module, training: bool) -> None:
        if root is not self._root or gc.get_referents(*self._tables) != self._children:
            self._list(root)
        for attributes in self._plain:
            attributes["training"] = training
        for module in self._with_own_train:
            module.train(training)

    def _list(self, root: nn.Module) -> None:
        self._root = root
        self._plain: list[dict[str, Any]] = []
        self._with_own_train: list[nn.Module] = []
        waiting = [root]
        while waiting:
            cls = type(module := waiting.pop())
            if cls.train is nn.Module.train and cls.__setattr__ is nn.Module.__setattr__:
                self._plain.append(vars(module))
                waiting += module.children()
            else:
                self._with_own_train.append(module)
        self._tables = [attributes["_modules"] for attributes in self._plain]
        self._children = gc.get_referents(*self._tables)  # This lists the values of all the dicts in one call.
