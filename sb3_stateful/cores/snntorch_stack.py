"""Recognising the snntorch networks that the fused spiking scan can run."""

import inspect
from dataclasses import dataclass
from typing import Any

import snntorch as snn
import torch
from torch import Tensor, nn

from sb3_stateful import kernels
from sb3_stateful.kernels.neuron import Neuron, NeuronState, NeuronWeights

_NEURONS = (snn.Leaky, snn.Synaptic, snn.RLeaky, snn.RSynaptic)
_STATE_NAMES = ("mem", "syn", "spk")  # snntorch's names for the parts of a NeuronState
_RESET_FUNCTIONS = {"subtract": "_base_sub", "zero": "_base_zero", "none": "_base_int"}
# The argument of each of snntorch's surrogates, and the product of that argument and our width.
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


def chain(module: nn.Module, name: str = "net") -> list[tuple[str, nn.Module]]:
    """The layers of a ``Sequential`` in order, through any nested ones. Any other module is one layer."""
    if type(module).forward is not nn.Sequential.forward:
        return [(name, module)]
    return [
        link for key, layer in module._modules.items() if layer is not None for link in chain(layer, f"{name}.{key}")
    ]


def obstacle(net: nn.Module, state_shapes: list[tuple[int, ...]]) -> str | None:
    """Say what keeps ``net`` off the fused path, if anything does."""
    layers = chain(net)
    for name, layer in layers:
        kind = type(layer).__name__
        if type(layer) in _NEURONS:
            if sum(other is layer for _, other in layers) > 1:
                return f"{name} ({kind}) is used twice"
            if (option := _unfused_option(layer)) is not None:
                return f"{name} ({kind}) has {option}"
        elif isinstance(layer, snn.SpikingNeuron):
            return f"{name} ({kind}) is not a Leaky, Synaptic, RLeaky or RSynaptic"
        elif any(isinstance(module, snn.SpikingNeuron) for module in layer.modules()):
            return f"{name} ({kind}) has a forward of its own, and only an nn.Sequential can be read"
        elif type(layer) not in (nn.Linear, nn.Identity, nn.Flatten):
            return f"{name} ({kind}) is neither a Linear layer nor a neuron"
    for name, module in net.named_modules(prefix="net"):
        if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks:
            return f"{name} has hooks, which expect one tick at a time"
    return None if all(len(shape) == 1 for shape in state_shapes) else "its neurons are not laid out as [B, N]"


def _unfused_option(neuron: Any) -> str | None:
    factor = neuron.graded_spikes_factor
    options = {
        "a surrogate other than atan, fast_sigmoid or sigmoid": not isinstance(neuron.spike_grad, _Surrogate),
        "inhibition": neuron.inhibition,
        "state_quant": neuron.state_quant,
        "graded spikes": isinstance(factor, nn.Parameter) or (factor != 1).any(),
        # snntorch then follows the new mechanism in one half of a tick, and the old one in the other.
        "a reset_mechanism that was changed after it was built": (
            neuron.state_function.__name__ != _RESET_FUNCTIONS[neuron.reset_mechanism]
        ),
        "recurrent synapses other than a Linear layer": (
            getattr(neuron, "all_to_all", False) and type(neuron.recurrent) is not nn.Linear
        ),
    }
    return next((option for option, is_set in options.items() if is_set), None)


def scan_neuron(layer: Any, drive: Tensor, starts: Tensor, state: dict[str, Tensor]) -> tuple[Tensor, dict[str, Any]]:
    """Run a recognised neuron layer on ``drive``, ``[T, B, N]``. ``state`` is keyed by snntorch's buffer names."""

    def per_neuron(constant: Tensor) -> Tensor:
        return constant.to(drive).reshape(-1).expand(drive.shape[2])

    recurrent = None
    if "spk" in state and layer.all_to_all:
        recurrent, bias = layer.recurrent.weight, layer.recurrent.bias
        drive = drive if bias is None else drive + bias
    elif "spk" in state:
        recurrent = torch.diag(per_neuron(layer.V))
    alpha = per_neuron(layer.alpha.clamp(0, 1)) if "syn" in state else None
    weights = NeuronWeights(per_neuron(layer.beta.clamp(0, 1)), per_neuron(layer.threshold), alpha, recurrent)
    delayed, surrogate = bool(layer.reset_delay), layer.spike_grad
    neuron = Neuron(layer.reset_mechanism, delayed, delayed, surrogate.name, surrogate.width)
    spikes, last = kernels.spiking(drive, starts, NeuronState._make(map(state.get, _STATE_NAMES)), weights, neuron)
    return spikes, dict(zip(_STATE_NAMES, last, strict=True))
