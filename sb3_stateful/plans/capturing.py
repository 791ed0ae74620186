"""Capturing a CUDA graph, and finding beforehand what would break that."""

import contextlib
import gc
import pickle
import random
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sb3_stateful.plans.trees import tensors_in

READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

_INDEXING = "index", "index_put", "index_put_", "_index_put_impl_"
_POOLED_STREAMS = 32  # torch hands out this many of each priority, in turn.

_graphs_by_stream: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


def capture(run: Callable[[], Any], device: torch.device) -> tuple[Callable[[], None], Any]:
    """A function that repeats ``run``, and the result that it overwrites. This may also make the changes of a run."""
    with torch.cuda.device(device), _without_collection():
        stream = _unused_stream()
        graph = _graphs_by_stream[stream] = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # cuBLAS and autograd set things up for each stream, which a graph cannot hold.
            run()
        torch.cuda.current_stream().wait_stream(stream)
        pool = torch.cuda.graph_pool_handle()
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):  # NCCL has a thread that polls.
            result = run()
    return graph.replay, result


def _unused_stream() -> Any:
    """A graph that is destroyed frees its stream's cuBLAS workspace, which another may use (pytorch#193402)."""
    for priority in [0] * _POOLED_STREAMS + [-1] * _POOLED_STREAMS:
        if (stream := torch.cuda.Stream(priority=priority)) not in _graphs_by_stream:
            return stream
    raise RuntimeError(f"{len(_graphs_by_stream)} other graphs hold all of torch's streams")


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Destroying an old graph would break the capture of a new one."""
    gc.collect()
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def rehearsal(device: torch.device) -> Iterator[None]:
    """Inside ``with``, what a graph cannot hold raises a ``RuntimeError``. A broken capture can leave CUDA unusable.

    These are the constraints of torch's "CUDA semantics": no wait, no shape or branch that depends on a value, no work
    on the CPU, no generator but the default, and no cache of autocast's.
    """
    if torch.is_autocast_enabled(device.type) and torch.is_autocast_cache_enabled():
        raise RuntimeError("autocast keeps copies of the weights, unless it has cache_enabled=False")
    before = _host_generators()
    with _NoHost(device), _no_waits() if device.type == "cuda" else contextlib.nullcontext():
        yield
    if _host_generators() != before:
        raise RuntimeError("it draws random numbers from NumPy or Python, which a replay would repeat")


def _host_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(legacy=False)))


@contextlib.contextmanager
def _no_waits() -> Iterator[None]:
    """CUDA also sees the waits inside an operator, and a call of ``synchronize``."""
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


class _NoHost(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._is_on_cpu = device.type == "cpu"
        self._constants: list[Tensor] = []
        """The CPU's tensors that this run has made, such as those that stand for Python's numbers."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = operation.overloadpacket.__name__
        if _reads_values(operation, name, args):
            raise RuntimeError(f"it reads a value on the host, with {name}")
        if any(isinstance(each, torch.Generator) for each in tree_leaves((args, kwargs))):
            raise RuntimeError(f"{name} draws from a generator of its own")
        result = operation(*args, **kwargs)
        if not self._is_on_cpu:
            self._refuse_the_cpu(operation, name, tensors_in(args, kwargs), tensors_in(result))
        return result

    def _refuse_the_cpu(self, operation: Any, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        on_cpu = [each for each in inputs + outputs if each.is_cpu]
        if name == "lift_fresh" and not on_cpu:
            raise RuntimeError("it makes a tensor from Python's numbers, which is a copy from the host")
        is_mixed = 0 < len(on_cpu) < len(inputs + outputs)
        if is_mixed and (name in ("_to_copy", "copy_") or any(each.ndim for each in on_cpu)):
            raise RuntimeError("it copies between the host and the device, as the cuDNN route does")
        is_older = (each.is_cpu and not any(each is known for known in self._constants) for each in inputs)
        if on_cpu and (torch.Tag.nondeterministic_seeded in operation.tags or (name != "lift_fresh" and any(is_older))):
            raise RuntimeError(f"{name} works on the CPU, which a replay leaves out")
        self._constants += on_cpu


def _reads_values(operation: Any, name: str, args: Any) -> bool:
    if name in _INDEXING:  # Only a mask makes the number of rows depend on values.
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return bool(READS_VALUES.intersection(operation.tags))
