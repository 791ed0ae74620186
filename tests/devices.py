"""Finding stray tensors without a GPU.

The `meta` device stands in for CUDA, but alone it lets a CPU tensor through many ops, such as `@` and `gather`.
"""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

_COPIES = {aten.copy_, aten.copy, aten._to_copy, aten.to, aten._foreach_copy_}
# Their second argument is the list of index tensors.
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class OneDevice(TorchDispatchMode):
    """Inside `with OneDevice():`, an op whose tensors are on mixed devices raises, forward or backward.

    It allows what CUDA does: explicit copies, 0-dim CPU tensors as inputs, and CPU indices into a device tensor.
    """

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.check(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))

    def check(self, func, args, kwargs):
        if func.overloadpacket not in _COPIES:
            devices = {tensor.device for tensor in _bound_to_a_device(func, args, kwargs)}
            if len(devices) > 1:
                raise RuntimeError(f"{func} got tensors on mixed devices: {sorted(map(str, devices))}")


def _bound_to_a_device(func, args, kwargs):
    if func.overloadpacket in _INDEXING:
        args = (args[0], [index for index in args[1] if index is not None and not index.is_cpu], *args[2:])
    given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    for argument in func._schema.arguments:
        is_written = argument.alias_info is not None and argument.alias_info.is_write
        for leaf in tree_leaves(given.get(argument.name)):
            if isinstance(leaf, torch.Tensor) and (is_written or leaf.ndim > 0 or not leaf.is_cpu):
                yield leaf
