"""Recognising the snntorch networks that the fused spiking scan can run, and running them on it."""

import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import snntorch as snn
import torch
from torch import Tensor, nn

from sb3_stateful import kernels
from sb3_stateful.cores.base import State, Unrolled
from sb3_stateful.cores.plain import is_plain
from sb3_stateful.cores.quantized import QUANTIZED, QuantizedLinear, applied_weight
from sb3_stateful.cores.snntorch_state import Stepper, neurons_in, state_buffers
from sb3_stateful.cores.spikes import spike_stats
from sb3_stateful.kernels.neuron import Neuron, NeuronState, NeuronWeights

_NEURONS = (snn.Leaky, snn.Synaptic, snn.RLeaky, snn.RSynaptic)
_STATE_NAMES = ("mem", "syn", "spk")  # These are snntorch's names for the first parts of a NeuronState.
_WINDOWED = (nn.Conv1d, nn.Conv2d, nn.AvgPool1d, nn.AvgPool2d, nn.MaxPool1d, nn.MaxPool2d)
_STATELESS = (nn.Linear, nn.Identity, nn.Flatten, nn.Unflatten, *_WINDOWED, *QUANTIZED.values())
SPATIAL = (*_WINDOWED, nn.Conv3d, nn.BatchNorm2d, nn.AdaptiveAvgPool2d, nn.Upsample, snn.SConv2dLSTM)
"""The layers that can only be meant for input with channels."""
_RESET_FUNCTIONS = {"subtract": "_base_sub", "zero": "_base_zero", "none": "_base_int"}
# For each of snntorch's surrogates, this holds its argument, and the product of that argument and our width.
_SURROGATES = {"atan": ("alpha", 2), "fast_sigmoid": ("slope", 1), "sigmoid": ("slope", 1)}


@dataclass(frozen=True)
class _Surrogate:
    name: str
    width: float

    def __call__(self, excess: Tensor) -> Tensor:
        return Neuron("none", True, True, self.name, self.width).fire(excess)


def use_stable_surrogate(neuron: Any) -> None:
    """Swap one of snntorch's surrogates for our equal one, which pickles and is finite far from the threshold."""
    function = neuron.spike_grad
    if inspect.isfunction(function) and function.__module__ == "snntorch.surrogate":
        name = function.__qualname__.partition(".")[0]
        if name in _SURROGATES:
            argument, product = _SURROGATES[name]
            sharpness = inspect.getclosurevars(function).nonlocals[argument]
            if isinstance(sharpness, int | float) and sharpness > 0:
                neuron.spike_grad = _Surrogate(name, product / sharpness)


@contextlib.contextmanager
def with_stock_surrogates(net: nn.Module) -> Iterator[None]:
    """Inside ``with``, no neuron's surrogate is in the way of reading ``net``. Only training depends on those."""
    with contextlib.ExitStack() as undo:
        for neuron in neurons_in(net):
            undo.callback(vars(neuron).update, spike_grad=neuron.spike_grad)
            vars(neuron)["spike_grad"] = _Surrogate("atan", 1.0)
        yield


def chain(module: nn.Module, name: str = "net") -> list[tuple[str, nn.Module]]:
    """The layers of a ``Sequential`` in order, through any nested ones. Any other module is one layer."""
    if type(module).forward is not nn.Sequential.forward:
        return [(name, module)]
    return [
        link for key, layer in module._modules.items() if layer is not None for link in chain(layer, f"{name}.{key}")
    ]


class Stack:
    """Runs a network layer by layer over all ticks, for as long as that gives what its ``forward`` would."""

    def __init__(self, net: nn.Module, stepper: Stepper) -> None:
        self._net = net
        self._layers = [layer for _, layer in chain(net)]
        self._obstacle = _obstacle(net, {slot: stepper.shapes[index] for slot, index in stepper.index.items()})
        self._modules = [(name, module, type(module)) for name, module in net.named_modules(prefix="net")]
        self._children = [list(module._modules.values()) for _, module, _ in self._modules]
        # This gives the position in the core's state of each of a neuron's buffers.
        self._indices = {
            neuron: {name: stepper.index[neuron, name] for name in state_buffers(neuron)}
            for neuron in ([] if self._obstacle else neurons_in(net))
        }

    def obstacle(self, net: nn.Module) -> str | None:
        """Say what now keeps ``net`` off the fused path, if anything does. This is asked at every call."""
        if self._obstacle is not None:
            return self._obstacle
        if net is not self._net:
            return "net was replaced"
        for (name, module, cls), children in zip(self._modules, self._children, strict=True):
            if not is_plain(module, cls):
                return f"{name} has hooks, a parametrisation or another forward, which expect one tick at a time"
            if list(module._modules.values()) != children:
                return f"a layer of {name} was added, removed or replaced after the core was built"
            if cls in _NEURONS and (option := _unfused_option(module)) is not None:
                return f"{name} ({cls.__name__}) has {option}"
        return None

    def scan(self, x: Tensor, state: State, starts: Tensor) -> Unrolled:
        """:param x: ``[T, B, ...]``, in the shape that the network takes."""
        parts = list(state)
        spikes = []
        for layer in self._layers:
            if isinstance(layer, nn.Linear):
                x = layer(x)
            elif (indices := self._indices.get(layer)) is None:
                x = layer(x.flatten(0, 1)).unflatten(0, starts.shape)
            else:
                x, last = _scan_neuron(layer, x, starts, {name: parts[index] for name, index in indices.items()})
                for name, index in indices.items():
                    parts[index] = last[name].view(x.shape[1:])
                spikes.append(x.flatten(2))
        return Unrolled(x.flatten(2), tuple(parts), spike_stats(spikes))


def _obstacle(net: nn.Module, shapes: dict[Any, tuple[int, ...]]) -> str | None:
    """Say what keeps ``net``, as it was built, off the fused path, if anything does."""
    layers = chain(net)
    for name, layer in layers:
        kind = type(layer).__name__
        if type(layer) in _NEURONS:
            if sum(other is layer for _, other in layers) > 1:
                return f"{name} ({kind}) is used twice"
            if _is_graded(layer):
                return f"{name} ({kind}) has graded spikes"
            if getattr(layer, "all_to_all", False) and type(layer.recurrent) not in (nn.Linear, QuantizedLinear):
                return f"{name} ({kind}) has recurrent synapses other than a Linear layer"
        elif isinstance(layer, snn.SpikingNeuron):
            return f"{name} ({kind}) is not a Leaky, Synaptic, RLeaky or RSynaptic"
        elif neurons_in(layer):
            return f"{name} ({kind}) has a forward of its own, and only an nn.Sequential can be read"
        elif type(layer) not in _STATELESS:
            return f"{name} ({kind}) is neither a Linear layer, a convolution, a pooling nor a neuron"
    are_flat = all(
        len(shape) == 1 for (neuron, name), shape in shapes.items() if name == "spk" and neuron in neurons_in(net)
    )
    return None if are_flat else "its recurrent neurons are not laid out as [B, N]"


def _unfused_option(neuron: Any) -> str | None:
    if not isinstance(neuron.spike_grad, _Surrogate):
        return "a surrogate other than atan, fast_sigmoid or sigmoid"
    if neuron.inhibition or neuron.state_quant:
        return "inhibition" if neuron.inhibition else "state_quant"
    # After such a change, snntorch follows the new mechanism in one half of a tick, and the old one in the other.
    if neuron.state_function.__name__ != _RESET_FUNCTIONS[neuron.reset_mechanism]:
        return "a reset_mechanism that was changed after it was built"
    # Reading the factor would make a GPU wait, and a tracer cannot read it, so there it is read only once.
    factor = neuron._buffers.get("graded_spikes_factor")
    is_readable = factor is None or (factor.is_cpu and not torch.compiler.is_compiling())
    return "graded spikes" if is_readable and _is_graded(neuron) else None


def _is_graded(neuron: Any) -> bool:
    """Whether spikes are scaled. A running average of weights can leave a factor of 1 off by a rounding error."""
    factor = neuron._buffers.get("graded_spikes_factor")
    if factor is None:  # A factor that is not a buffer is learned.
        return True
    return (abs(factor.item() - 1) if factor.ndim == 0 else (factor - 1).abs().max().item()) > 1e-4


def _scan_neuron(layer: Any, drive: Tensor, starts: Tensor, state: dict[str, Tensor]) -> tuple[Tensor, dict[str, Any]]:
    """Run a recognised neuron layer on ``drive``, ``[T, B, ...]``. ``state`` is keyed by snntorch's buffer names."""
    shape = drive.shape
    drive = drive.flatten(2)

    def per_neuron(constant: Tensor) -> Tensor:
        return constant.to(drive).expand(1, *shape[2:]).reshape(-1)

    recurrent = None
    if "spk" in state and layer.all_to_all:
        recurrent = applied_weight(layer.recurrent)
        bias = layer.recurrent.bias
        drive = drive if bias is None else drive + bias
    elif "spk" in state:
        recurrent = torch.diag(per_neuron(layer.V))
    alpha = per_neuron(layer.alpha.clamp(0, 1)) if "syn" in state else None
    weights = NeuronWeights(per_neuron(layer.beta.clamp(0, 1)), per_neuron(layer.threshold), alpha, recurrent)
    delayed = bool(layer.reset_delay)
    surrogate = layer.spike_grad
    neuron = Neuron(layer.reset_mechanism, delayed, delayed, surrogate.name, surrogate.width)
    first: list[Any] = [state[name].flatten(1) if name in state else None for name in _STATE_NAMES]
    spikes, last = kernels.spiking(drive, starts, NeuronState(*first), weights, neuron)
    return spikes.view(shape), dict(zip(_STATE_NAMES, last, strict=False))
