"""The one place that chooses how a scan runs."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from sb3_stateful.kernels import reference

Scan = TypeVar("Scan", bound=Callable[..., Any])


def backend_for(x: Tensor) -> str:
    """Name the module of this package that scans ``x``: ``"cpu"`` or ``"reference"``."""
    # A tracer cannot see inside a fused call, and autocast would change the dtypes under it.
    if x.dtype != torch.float32 or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return "reference"
    if x.is_cpu and not torch.is_autocast_enabled("cpu"):
        return "cpu"
    return "reference"


@functools.cache
def _load(backend: str, name: str) -> Callable[..., Any]:
    # Imported on first use, so that importing the package loads no compiler.
    return getattr(importlib.import_module(f"{__package__}.{backend}"), name)


def _dispatched(scan: Scan) -> Scan:
    @functools.wraps(scan)
    def run(x: Tensor, *args: Any) -> Any:
        backend = backend_for(x)
        return (scan if backend == "reference" else _load(backend, scan.__name__))(x, *args)

    return cast(Scan, run)


lstm = _dispatched(reference.lstm)
gru = _dispatched(reference.gru)
spiking = _dispatched(reference.spiking)
affine = _dispatched(reference.affine)
