"""The one place that chooses how a scan runs."""

import contextlib
import functools
import importlib
import os
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from sb3_stateful.kernels import arguments, cuda, one_step, reference
from sb3_stateful.kernels.cuda.self_check import self_check
from sb3_stateful.kernels.tape import tape

Scan = TypeVar("Scan", bound=Callable[..., Any])

# This is read from the environment, and not from numba, so that asking loads no compiler.
_IS_JIT_DISABLED = os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0")
_LEAST_ROWS = 64  # With fewer rows than this, torch's own linear is quicker.

_checked_on_cuda: dict[Hashable, Callable[..., Any] | None] = {}
_is_unfused = ContextVar("is_unfused", default=False)


@contextlib.contextmanager
def unfused() -> Iterator[None]:
    """Inside ``with``, this thread takes the reference loops, in which torch sees every product."""
    token = _is_unfused.set(True)
    try:
        yield
    finally:
        _is_unfused.reset(token)


def check_device(device: torch.device) -> None:
    """Raise unless results on ``device`` can be trusted."""
    if device.type == "mps":
        raise ValueError(
            "The device 'mps' is not supported: it has no float64 for running statistics, and a copy to it may read "
            "memory that has been freed. Use device='cpu', which runs compiled."
        )
    try:
        torch.zeros((), dtype=torch.float64, device=device)
    except TypeError as error:
        raise ValueError(f"The device {device} has no float64, which running statistics need. Use 'cpu'.") from error


def backend_for(x: Tensor) -> str:
    """Name the module of this package that scans ``x``: ``"cpu"``, ``"cuda"`` or ``"reference"``."""
    # A tracer cannot see inside a fused call, and autocast would change the dtypes under it.
    if x.dtype != torch.float32 or torch.compiler.is_compiling() or torch.jit.is_tracing() or _is_unfused.get():
        return "reference"
    if x.is_cpu and not torch.is_autocast_enabled("cpu") and not _IS_JIT_DISABLED:
        return "cpu"
    if x.is_cuda and not torch.is_autocast_enabled("cuda"):
        return "cuda"
    if x.is_mps:  # Under SB3's own algorithms, nothing has checked the device yet.
        check_device(x.device)
    return "reference"


@functools.cache
def _load(module: str, name: str) -> Callable[..., Any]:
    # A back end is imported on first use, so that importing the package loads no compiler.
    return getattr(importlib.import_module(f"{__package__}.{module}"), name)


def _kind(argument: Any) -> Hashable:
    """What decides which build of a kernel runs: an argument without its values, length and batch size."""
    if isinstance(argument, Tensor):
        return argument.ndim, argument.shape[-1]
    return tuple(map(_kind, argument)) if isinstance(argument, tuple) else argument


def _on_cuda(scan: Callable[..., Any], x: Tensor, rest: tuple[Any, ...]) -> Callable[..., Any]:
    """The quickest CUDA version of the reference ``scan`` that passes its check on such input, or else ``scan``."""
    modules = cuda.modules_for(scan.__name__, rest[0])
    kind = _kind((x, *rest))
    for module in modules:
        key = module, scan, x.device, kind
        if key not in _checked_on_cuda:
            instead = "the reference loop" if module == modules[-1] else "cuDNN"
            _checked_on_cuda[key] = _checked(module, scan, x, rest, instead)
        if (fused := _checked_on_cuda[key]) is not None:
            return fused
    return scan


def _checked(
    module: str, scan: Callable[..., Any], x: Tensor, rest: tuple[Any, ...], instead: str
) -> Callable[..., Any] | None:
    try:
        fused = _load(f"cuda.{module}", scan.__name__)
        self_check(fused, scan, x, rest)
    except torch.OutOfMemoryError:
        raise  # Running out of memory does not mean that the kernel is wrong.
    except Exception as error:  # A missing Triton, a failed build and a wrong result all have this remedy.
        warnings.warn(
            f"The fused {scan.__name__} scan cannot be used on {x.device}, so {instead} runs instead, which is "
            f"correct but slower. The cause: {type(error).__name__}: {error}",
            stacklevel=4,
        )
        return None
    return fused


def _dispatched(scan: Scan, for_one_step: Scan | None = None) -> Scan:
    check = getattr(arguments, scan.__name__)

    @functools.wraps(scan)
    def run(x: Tensor, starts: Tensor, *rest: Any) -> Any:
        check(x, starts, *rest)
        backend = backend_for(x)
        if backend == "reference" or x.numel() == 0:
            return scan(x, starts, *rest)
        if for_one_step is not None and x.shape[0] == 1 and tape.get() is None:
            return for_one_step(x, starts, *rest)
        fused = _on_cuda(scan, x, rest) if backend == "cuda" else _load(backend, scan.__name__)
        return fused(x, starts, *rest)

    return cast(Scan, run)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """torch's ``linear``, but quicker on the CPU when ``x`` is a whole sequence, ``[T, B, F]``."""
    if x.ndim != 3 or backend_for(x) != "cpu" or x.shape[0] * x.shape[1] < _LEAST_ROWS:
        return torch.nn.functional.linear(x, weight, bias)
    arguments.linear(x, weight, bias)
    return _load("cpu", "linear")(x, weight, bias)


class Linear(torch.nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


lstm = _dispatched(reference.lstm, one_step.lstm)
gru = _dispatched(reference.gru, one_step.gru)
spiking = _dispatched(reference.spiking)
affine = _dispatched(reference.affine)
matrix = _dispatched(reference.matrix)
