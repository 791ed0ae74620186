"""Our layers and snntorch's as the nodes of NIR, with an error for whatever NIR would change."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import nir
import numpy as np
import snntorch as snn
import torch
from torch import Tensor, nn

from sb3_stateful.cores import Core, Decoder, SnnTorchCore, SpikingCore
from sb3_stateful.cores.decoders import MembraneDecoder, PopulationDecoder
from sb3_stateful.cores.quantized import applied_weight, step_of
from sb3_stateful.cores.snntorch_stack import chain, with_stock_surrogates
from sb3_stateful.cores.spiking_layer import SpikingLayer

TICK = 1e-4
"""In seconds. NIR is in continuous time, and this is the step that snntorch's importer assumes."""
_PLAIN_LAYERS = "Linear, Flatten, Conv2d without groups, and AvgPool2d with only a size, a stride and padding"
REFUSED = "NIR would change this network, so nothing was written. "


class Stage(NamedTuple):
    node: Any
    feedback: Any = None
    """The node through which its output comes back at the next tick, as recurrent neurons hear their own spikes."""
    reach: int = 0
    """How many stages before this one it comes in."""


class _Neurons(NamedTuple):
    """One layer of ours or of snntorch's. The arrays have one entry per neuron."""

    reset_mechanism: str
    reset_delay: bool
    adaptation: str | None
    feedback: Any
    beta: np.ndarray
    threshold: np.ndarray
    alpha: np.ndarray | None


def refusal(where: str, reasons: str) -> ValueError:
    return ValueError(f"{REFUSED}In {where}: {reasons}")


def _linear_node(weight: Tensor, bias: Tensor | None, bits: int | None = None) -> Any:
    metadata = _rounding(weight, bits)
    if bias is None:
        return nir.Linear(_array(weight), metadata=metadata)
    return nir.Affine(_array(weight), _array(bias), metadata=metadata)


def _rounding(weight: Tensor, bits: int | None) -> dict[str, Any]:
    return {} if bits is None else {"weight_bits": bits, "weight_scale": float(step_of(weight, bits))}


def stages_of(core: Core, where: str, is_free: bool) -> Iterator[Stage]:
    """:param is_free: Whether to write what NIR can express, and not only what snntorch imports as it stands."""
    if isinstance(core, SpikingCore):
        for layer in core.layers:
            yield from _our_layer(layer, core.weight_bits, where, is_free)  # type: ignore[arg-type]
        return
    with with_stock_surrogates(core):
        reason = f", where {core.reason}" if isinstance(core, SnnTorchCore) and not core.fused else ""
    if reason or not isinstance(core, SnnTorchCore):
        raise ValueError(
            f"export_nir writes plain stacks of layers and spiking neurons, but this actor has "
            f"{type(core).__name__}{reason}. Use export_onnx or export_torch."
        )
    yield from _snntorch_stages(core, is_free)


def _snntorch_stages(core: SnnTorchCore, is_free: bool) -> list[Stage]:
    x = torch.zeros(1, *core.input_shape)
    stages: list[Stage] = []
    for name, module in chain(core.net):
        if not isinstance(module, snn.SpikingNeuron):
            shape = x.shape[1:]
            x = module(x)
            if shape != x.shape[1:] or not isinstance(module, nn.Identity | nn.Flatten):
                stages.append(Stage(_stateless_node(module, shape, core.weight_bits, name)))
            continue
        # Simulators differ in what a cycle brings at the first tick, so its bias goes into the node before.
        if getattr(module, "all_to_all", False) and (bias := module.recurrent.bias) is not None:
            has_weights = stages and hasattr(stages[-1].node, "weight")
            before = stages.pop().node if has_weights else _linear_node(torch.eye(len(bias)), None)
            summed = getattr(before, "bias", 0) + _array(bias)
            stages.append(Stage(nir.Affine(before.weight, summed, metadata=before.metadata)))
        stages.append(_stage(_snntorch_neurons(module, x.shape[1:], core.weight_bits), name, is_free))
    return stages


def readout_stages(decoder: Decoder, ticks: int) -> Iterator[Stage]:
    """What follows the last spiking neurons."""
    if type(decoder) is MembraneDecoder:
        neurons: Any = decoder.neurons
        yield Stage(_linear_node(applied_weight(neurons.linear), neurons.linear.bias, neurons.weight_bits))
        gain = 1 / (1 - _array(neurons.beta()))
        yield Stage(nir.LI(tau=TICK * gain, r=gain, v_leak=np.zeros_like(gain)))
    elif type(decoder) is PopulationDecoder and ticks == 1:
        readout = torch.block_diag(*decoder.readout().unsqueeze(1))
        yield Stage(_linear_node(readout, decoder.bias, decoder.neurons.weight_bits))  # type: ignore[arg-type]
    else:
        fault = f"averages over ticks={ticks}" if type(decoder) is PopulationDecoder else "is not a map that NIR has"
        raise refusal("decoder", f"{type(decoder).__name__} {fault}; train with decoder='membrane'.")


def _array(values: Tensor) -> np.ndarray:
    return values.float().numpy().copy()


def _our_layer(layer: SpikingLayer, bits: int | None, where: str, is_free: bool) -> Iterator[Stage]:
    beta, threshold, alpha, recurrent, _ = layer.weights()
    neuron = layer.neuron
    feedback = None if recurrent is None else _linear_node(recurrent, None, bits)
    settings = neuron.reset_mechanism, neuron.reset_delay, neuron.adaptation, feedback
    yield Stage(_linear_node(applied_weight(layer.linear), layer.linear.bias, bits))
    yield _stage(_Neurons(*settings, *_per_neuron(beta.shape, beta, threshold, alpha)), where, is_free)


def _snntorch_neurons(module: Any, shape: torch.Size, bits: int | None) -> _Neurons:
    feedback = None
    if getattr(module, "all_to_all", False):
        feedback = _linear_node(applied_weight(module.recurrent), None, bits)
    elif hasattr(module, "recurrent"):
        feedback = nir.Linear(np.diag(*_per_neuron(shape, module.V)))
    alpha = module.alpha.clamp(0, 1) if hasattr(module, "alpha") else None
    constants = _per_neuron(shape, module.beta.clamp(0, 1), module.threshold, alpha)
    return _Neurons(module.reset_mechanism, module.reset_delay, None, feedback, *constants)


def _per_neuron(shape: torch.Size, *constants: Tensor | None) -> list[Any]:
    return [None if each is None else _array(each.expand(1, *shape)[0]) for each in constants]


def _stateless_node(module: Any, shape: torch.Size, bits: int | None, where: str) -> Any:
    """:param shape: That of its input, without the batch axis."""
    if isinstance(module, nn.Linear) and len(shape) == 1:
        return _linear_node(applied_weight(module), module.bias, bits)
    if isinstance(module, nn.Flatten) and (module.start_dim, module.end_dim) == (1, -1):
        return nir.Flatten({"input": np.array(shape)}, 0, -1)  # NIR counts axes without the batch.
    if isinstance(module, nn.Conv2d) and module.padding_mode == "zeros" and module.groups == 1:
        bias = torch.zeros(module.out_channels) if module.bias is None else module.bias
        geometry = module.stride, module.padding, module.dilation, module.groups
        weight = applied_weight(module)
        return nir.Conv2d(tuple(shape[1:]), _array(weight), *geometry, _array(bias), metadata=_rounding(weight, bits))
    if (
        isinstance(module, nn.AvgPool2d)
        and module.count_include_pad
        and not (module.ceil_mode or module.divisor_override)
    ):
        return nir.AvgPool2d(*(np.resize(each, 2) for each in (module.kernel_size, module.stride, module.padding)))
    remedy = "nn.AvgPool2d" if isinstance(module, nn.MaxPool2d) else _PLAIN_LAYERS
    raise refusal(where, f"{module} has no node; train with {remedy}.")


def _stage(layer: _Neurons, where: str, is_free: bool) -> Stage:
    """The node whose forward Euler step, one tick long, is the layer's."""
    if reasons := " ".join(_what_nir_would_change(layer, is_free)):
        raise refusal(where, reasons)
    gain = 1 / (1 - layer.beta)
    membrane = {"r": gain, "v_leak": np.zeros_like(gain), "v_threshold": layer.threshold}
    if layer.alpha is None:
        return Stage(nir.LIF(tau=TICK * gain, **membrane), layer.feedback)
    input_gain = 1 / (1 - layer.alpha)
    node = nir.CubaLIF(tau_syn=TICK * input_gain, tau_mem=TICK * gain, w_in=input_gain, **membrane)
    return Stage(node, layer.feedback)


def _what_nir_would_change(layer: _Neurons, is_free: bool) -> Iterator[str]:
    is_recurrent = layer.feedback is not None
    if is_recurrent and not is_free:
        yield "recurrent=True (RLeaky, RSynaptic) is only written with a target or whole=True."
    if layer.adaptation is not None:
        yield f"adaptation={layer.adaptation!r} has no node; train with adaptation=None."
    if layer.reset_mechanism != "zero":
        yield f"reset_mechanism={layer.reset_mechanism!r} would become 'zero'; train with reset_mechanism='zero'."
    if layer.reset_delay and (is_recurrent or layer.alpha is not None):
        yield (
            "reset_delay=True with alpha or recurrent synapses makes a zero reset drop a tick's input, which NIR would "
            "keep; train with reset_delay=False."
        )
    if np.ptp(layer.threshold) and not is_free:
        yield "unequal thresholds, which learn_threshold=True gives, need a target or whole=True."
    for name, decay in (("beta", layer.beta), ("alpha", layer.alpha)):
        if decay is not None and decay.max() == 1:
            yield f"{name}=1 is an infinite time constant; train with {name} below 1."
