"""A device that holds values and is not the CPU, for testing without a GPU.

It is as strict as CUDA about tensors left on the CPU, and it lists the points at which a GPU would be waited for.
"""

import functools

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from sb3_stateful.plans.trees import map_leaves, map_tensors
from tests.devices import OneDevice

aten = torch.ops.aten

NAME = "standin"
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_READING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class StandIn(_DummyBackendModule):
    """What `torch.cuda` is to a GPU. It draws from the CPU's generator."""

    events: list[str] = []  # noqa: RUF012
    """In order: "copy" for each that does not wait, "wait", and "step" for a fused optimiser's."""
    has_float64 = True

    def is_available(self):
        return False  # Or else torch would pin memory for it, and fork its generator, in every other test.

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


@functools.cache
def stand_in():
    """The device. Registering it cannot be undone."""
    _setup_privateuseone_for_python_backend(NAME, StandIn())
    torch.autograd.set_multithreading_enabled(False)  # Autograd has no thread for a device that comes late.
    StandIn.libraries = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    StandIn.libraries[0].fallback(lambda operator, *args, **kwargs: _run(operator, args, kwargs), "PrivateUse1")
    # torch.tensor(..., device=) copies beneath __torch_dispatch__.
    StandIn.libraries[1].impl("_copy_from", _copy_from, "PrivateUse1")
    return torch.device(NAME, 0)


class Held(torch.Tensor):
    """A tensor of the device. Its values are those of `inner`, on the CPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype is torch.float64 and not StandIn.has_float64:
            raise TypeError("This device has no float64.")
        layout = values.shape, values.stride(), values.storage_offset()
        held = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=stand_in())
        held.inner = values
        return held

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        result = _run(operator, args, kwargs or {})
        if torch.Tag.inplace_view in operator.tags:  # The wrapper's shape must follow.
            return return_and_correct_aliasing(operator, args, kwargs or {}, result)
        return result

    def __repr__(self):
        return f"Held({self.inner})"

    def __reduce_ex__(self, protocol):
        return self.cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        return torch.nn.Parameter(twin, self.requires_grad) if isinstance(self, torch.nn.Parameter) else twin

    def __tensor_flatten__(self):
        """With these two, `Module.to` keeps each parameter's identity, as it does for CUDA."""
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Held(parts["inner"])

    def as_subclass(self, cls):
        return _held(cls)(self.inner)

    def data_ptr(self):
        return self.inner.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy.")
        return self.detach().cpu().numpy()


@functools.cache
def _held(cls):
    return type(cls.__name__, (Held, cls), {})


def _copy_from(source, target, non_blocking=False):
    return _run(aten.copy_.default, (target, source, non_blocking), {})


def _run(operator, args, kwargs):
    StandIn.events += _events(operator, args, kwargs)
    given = {}

    def on_cpu(value):
        if isinstance(value, torch.Tensor):
            values = value.inner if isinstance(value, Held) else value
            given[id(values)] = value
            return values
        return torch.device("cpu") if isinstance(value, torch.device) else value

    own_args, own_kwargs = map_leaves(on_cpu, (args, kwargs))
    if not all(isinstance(each, Held) for each in given.values()):
        OneDevice().check(operator, args, kwargs)
    result = operator(*own_args, **own_kwargs)
    if _is_cpu(kwargs.get("device")):
        return result
    return map_tensors(lambda each: given[id(each)] if id(each) in given else Held(each), result)


def _is_cpu(device):
    return device is not None and device.type == "cpu"


def _events(operator, args, kwargs):
    packet = operator.overloadpacket
    if packet is aten._to_copy:
        return _copying(args[0].is_cpu, _is_cpu(kwargs.get("device")), kwargs.get("non_blocking"))
    if packet is aten.copy_:
        return _copying(args[1].is_cpu, args[0].is_cpu, args[2:] and args[2])
    if packet in _INDEXING:
        return ["wait"] * any(index is not None and index.dtype is torch.bool for index in args[1])
    if packet in (aten._fused_adam_, aten._fused_adamw_):
        return ["step"]
    return ["wait"] * bool(_READING.intersection(operator.tags))


def _copying(is_from_cpu, is_to_cpu, non_blocking):
    if is_from_cpu == is_to_cpu:
        return []
    return ["copy" if is_from_cpu and non_blocking else "wait"]
