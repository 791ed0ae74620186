"""Moving a step's arrays to a device in one copy, and its results back with one wait."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

_ALIGNMENT = 16  # Triton builds its kernels for addresses that are multiples of this many bytes.


def to_device(tree: Any, device: torch.device) -> Any:
    """``tree``, with each array made a tensor on ``device``. Tensors stay where they are."""
    values, structure = tree_flatten(tree)
    sources = [torch.from_numpy(value) for value in values if isinstance(value, np.ndarray)]
    if device.type != "cpu" and sources:
        offsets = _offsets(sources)
        # The copy does not wait, since the memory is pinned. torch reuses that memory only once the copy is done.
        staged = torch.empty(offsets[-1], dtype=torch.uint8, pin_memory=device.type == "cuda")
        for target, source in zip(_unpacked(staged, offsets, sources), sources, strict=True):
            target.copy_(source)
        sources = _unpacked(staged.to(device, non_blocking=True), offsets, sources)
    moved = iter(sources)
    return structure.unflatten([next(moved) if isinstance(value, np.ndarray) else value for value in values])


def as_array(value: Any) -> np.ndarray:
    """``np.asarray``, which also takes a tensor on any device."""
    return value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)


def to_host(tree: Any) -> Any:
    """``tree``, with a new array for each of its tensors."""
    values, structure = tree_flatten(tree)
    # NumPy has no bfloat16.
    values = [each.float() if getattr(each, "dtype", None) is torch.bfloat16 else each for each in values]
    if away := {
        index: each.detach() for index, each in enumerate(values) if isinstance(each, Tensor) and not each.is_cpu
    }:
        tensors = list(away.values())
        offsets = _offsets(tensors)
        staged = torch.empty(offsets[-1], dtype=torch.uint8, device=tensors[0].device)
        torch._foreach_copy_(_unpacked(staged, offsets, tensors), tensors)
        for index, arrived in zip(away, _unpacked(staged.cpu(), offsets, tensors), strict=True):
            values[index] = arrived
    return structure.unflatten([each.numpy(force=True).copy() if isinstance(each, Tensor) else each for each in values])


def _offsets(tensors: Sequence[Tensor]) -> list[int]:
    return list(itertools.accumulate((-(-each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in tensors), initial=0))


def _unpacked(staged: Tensor, offsets: list[int], like: Sequence[Tensor]) -> list[Tensor]:
    pairs = zip(offsets, like, strict=False)
    return [staged[first : first + each.nbytes].view(each.dtype).view(each.shape) for first, each in pairs]
