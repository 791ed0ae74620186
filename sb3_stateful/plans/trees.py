"""The tensors in nested arguments. torch's pytree takes ten times as long, and these run at every step."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def tensors_in(*values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list | dict):
            found += tensors_in(*value.values() if isinstance(value, dict) else value)
    return found


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([map_leaves(function, part) for part in value])
    if isinstance(value, tuple) and hasattr(kind, "_make"):
        return kind._make([map_leaves(function, part) for part in value])
    if kind is dict:
        return {key: map_leaves(function, part) for key, part in value.items()}
    return function(value)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, value)
