"""Exporting spiking layers as a graph in the Neuromorphic Intermediate Representation."""

import io
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import snntorch as snn
import torch
from torch import Tensor, nn

from sb3_stateful._files import PathOrFile, atomic_write
from sb3_stateful._options import import_extra
from sb3_stateful.cores import Core, SnnTorchCore, SpikingCore
from sb3_stateful.cores.chain import Chain
from sb3_stateful.cores.decoders import MembraneDecoder
from sb3_stateful.cores.snntorch_stack import chain
from sb3_stateful.cores.spiking_actor import SpikingActor
from sb3_stateful.networks.actor import Model, actor_of, frozen_copy

_TICK = 1e-4  # In seconds. NIR is in continuous time, and this is the step that snntorch's importer assumes.


class _Neurons(NamedTuple):
    """One layer of ours or of snntorch's. The arrays have one entry per neuron."""

    where: str
    reset_mechanism: str
    reset_delay: bool
    recurrent: bool
    beta: np.ndarray
    threshold: np.ndarray
    alpha: np.ndarray | None


def export_nir(model: Model, path: PathOrFile, *, agent: str | None = None) -> None:
    """Write the actor's spiking layers, from the encoder's output to the last spikes, as a NIR graph.

    The layers must be feed-forward and reset to zero. An option that NIR would change is refused by name.

    :param model: A model with a spiking actor, or its policy.
    :param path: Where to write. A path without a suffix gets ``.nir``.
    :param agent: For :class:`MADDPG` and :class:`MATD3`, whose actor to write.
    """
    nir = import_extra("nir", "nir")
    actor = actor_of(frozen_copy(model), agent).core
    while isinstance(actor, Chain) and actor.core is not None:
        actor = actor.core
    cores = {"core_kwargs": actor.core if isinstance(actor, SpikingActor) else actor}
    if isinstance(actor, SpikingActor) and not isinstance(actor.decoder, MembraneDecoder):
        cores["decoder_kwargs"] = actor.decoder.neurons
    nodes = [_node(nir, layer) for where, core in cores.items() for layer in _layers(core, where)]
    _check_spikes(nodes, list(cores.values()))

    graph, content = nir.NIRGraph.from_list(*nodes), io.BytesIO()
    graph.metadata = {"dt": _TICK, "ticks": getattr(actor, "ticks", 1), "carry_state": bool(actor.initial_state(1))}
    nir.write(content, graph)
    with atomic_write(path, "nir") as file:
        file.write(content.getvalue())


def _layers(core: Any, where: str) -> Iterator[nn.Linear | _Neurons]:
    if isinstance(core, SpikingCore):
        for layer in core.layers:
            *constants, recurrent = layer.weights()  # type: ignore[operator]
            neuron: Any = layer.neuron
            yield layer.linear  # type: ignore[misc]
            settings = (neuron.reset_mechanism, neuron.reset_delay, recurrent is not None)
            yield _Neurons(where, *settings, *_per_neuron(constants, len(constants[0])))
    elif isinstance(core, SnnTorchCore) and core.fused:
        size = core.input_size
        for name, module in chain(core.net):
            if isinstance(module, nn.Linear):
                size = module.out_features
                yield module
            elif isinstance(module, snn.SpikingNeuron):
                alpha = module.alpha.clamp(0, 1) if hasattr(module, "alpha") else None
                settings = (module.reset_mechanism, module.reset_delay, hasattr(module, "recurrent"))
                yield _Neurons(name, *settings, *_per_neuron([module.beta.clamp(0, 1), module.threshold, alpha], size))
    else:
        reason = f", where {core.reason}" if isinstance(core, SnnTorchCore) else ""
        raise ValueError(
            f"export_nir writes plain stacks of Linear layers and spiking neurons, but this actor has "
            f"{type(core).__name__}{reason}. Use export_onnx or export_torch."
        )


def _per_neuron(constants: list[Tensor | None], size: int) -> list[Any]:
    return [None if each is None else each.float().reshape(-1).expand(size).numpy().copy() for each in constants]


def _node(nir: Any, layer: nn.Linear | _Neurons) -> Any:
    """The node whose forward Euler step, one tick long, is the layer's."""
    if isinstance(layer, nn.Linear):
        weight = layer.weight.numpy()
        return nir.Linear(weight) if layer.bias is None else nir.Affine(weight, layer.bias.numpy())
    if reasons := " ".join(_what_nir_would_change(layer)):
        raise ValueError(f"NIR would change this network, so nothing was written. In {layer.where}: {reasons}")
    gain = 1 / (1 - layer.beta)
    membrane = {"r": gain, "v_leak": np.zeros_like(gain), "v_threshold": layer.threshold}
    if layer.alpha is None:
        return nir.LIF(tau=_TICK * gain, **membrane)
    input_gain = 1 / (1 - layer.alpha)
    return nir.CubaLIF(tau_syn=_TICK * input_gain, tau_mem=_TICK * gain, w_in=input_gain, **membrane)


def _what_nir_would_change(layer: _Neurons) -> Iterator[str]:
    if layer.recurrent:
        yield "recurrent=True (RLeaky, RSynaptic) is imported wrongly; train without recurrent synapses."
    if layer.reset_mechanism != "zero":
        yield f"reset_mechanism={layer.reset_mechanism!r} would become 'zero'; train with reset_mechanism='zero'."
    if layer.alpha is not None and layer.reset_delay:
        yield "reset_delay=True with alpha drops a tick's input, which NIR would keep; train with reset_delay=False."
    if np.ptp(layer.threshold):
        yield "unequal thresholds, which learn_threshold=True gives, cannot be imported; train with one per layer."
    for name, decay in (("beta", layer.beta), ("alpha", layer.alpha)):
        if decay is not None and decay.max() == 1:
            yield f"{name}=1 is an infinite time constant; train with {name} below 1."


def _check_spikes(nodes: list[Any], cores: list[Core]) -> None:
    """Raise unless NIR's equations give the spikes of ``cores``, which a subclass may have changed."""
    n_ticks, batch_size = 8, 64
    x = (np.random.default_rng(0).random((n_ticks, batch_size, cores[0].input_size)) < 0.3).astype(np.float32)
    expected, no_starts = torch.from_numpy(x), torch.zeros(n_ticks, batch_size)
    for core in cores:
        expected = core.unroll(expected, core.initial_state(batch_size), no_starts).output
    for node in nodes:
        x = x @ node.weight.T + getattr(node, "bias", 0) if hasattr(node, "weight") else _simulated(node, x)
    differs = ~np.isclose(x, expected.numpy(), atol=1e-3)
    if differs.any((0, 2)).mean() > 0.25:  # Rounding flips a spike in a few rows at most.
        raise RuntimeError(
            f"NIR's neurons do not give the spikes of {type(cores[0]).__name__}, so nothing was written. "
            "Use export_onnx or export_torch for a core with equations of its own."
        )


def _simulated(neurons: Any, drives: np.ndarray) -> np.ndarray:
    has_current = hasattr(neurons, "tau_syn")
    tau = neurons.tau_mem if has_current else neurons.tau
    voltage, current, spikes = np.zeros_like(drives[0]), np.zeros_like(drives[0]), []
    for drive in drives:
        current = current + _TICK / neurons.tau_syn * (neurons.w_in * drive - current) if has_current else drive
        voltage = voltage + _TICK / tau * (neurons.r * current - voltage)
        spikes.append(voltage > neurons.v_threshold)
        voltage = np.where(spikes[-1], 0, voltage)
    return np.array(spikes, np.float32)
