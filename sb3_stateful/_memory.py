"""Refusing a size that cannot fit in memory, before anything is allocated for it."""

import math
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from sb3_stateful._values import plain_number

_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn, torch.linspace, torch.eye)
_COPIES_IN_TRAINING = 4  # a weight, its gradient and Adam's two moments


def memory_limit() -> int:
    """This machine's memory in bytes. Windows has no ``sysconf``, and there the limit is 1 TB."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 10**12


def describe_excess(what: str, n_bytes: float, sizes: Mapping[str, Any]) -> str | None:
    """Say that ``what`` does not fit, if it does not. ``sizes`` are the options that it grows with."""
    if n_bytes <= memory_limit():
        return None
    settings = ", ".join(f"{name}={value}" for name, value in sizes.items())
    return (
        f"With {settings}, {what} would need at least {n_bytes / 1e9:,.1f} GB of memory, but this machine has "
        f"{memory_limit() / 1e9:,.1f} GB. Lower {' or '.join(sizes)}."
    )


def require_memory(what: str, n_bytes: float, sizes: Mapping[str, Any]) -> None:
    if (excess := describe_excess(what, n_bytes, sizes)) is not None:
        raise ValueError(excess)


class WeightBudget(TorchFunctionMode):
    """Adds up the tensors that are made inside ``with``, and raises before the one that is too many to train.

    :param policy_kwargs: The error names the largest size among them.
    """

    def __init__(self, policy_kwargs: Mapping[str, Any]) -> None:
        super().__init__()
        name, size = max(
            _sizes(policy_kwargs), key=lambda pair: pair[1], default=("the observation's size", "as it is")
        )
        self._largest = {name: size}
        self._n_bytes = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES and "generator" not in kwargs:
            self._n_bytes += _COPIES_IN_TRAINING * func(*args, **kwargs | {"device": "meta"}).nbytes
            require_memory("training the networks", self._n_bytes, self._largest)
        return func(*args, **kwargs)


def _sizes(value: Any, name: str = "") -> list[tuple[str, int]]:
    if isinstance(value, Mapping):
        return [pair for key, part in value.items() for pair in _sizes(part, name if name == "net_arch" else key)]
    if isinstance(value, list | tuple):
        return [pair for part in value for pair in _sizes(part, name)]
    return [(name, int(size))] if isinstance(size := plain_number(value), int | float) and 1 < size < math.inf else []
