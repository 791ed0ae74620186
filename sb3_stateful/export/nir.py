"""Exporting spiking layers as a graph in the Neuromorphic Intermediate Representation."""

import io
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy

from sb3_stateful._options import import_extra
from sb3_stateful._saving import PathOrFile, atomic_write
from sb3_stateful.cores import Core, SpikingCore
from sb3_stateful.cores.coding import MembraneDecoder
from sb3_stateful.cores.spiking import SpikingLayer
from sb3_stateful.cores.spiking_actor import SpikingActor
from sb3_stateful.export.actors import actor_of

_TICK = 1e-4  # seconds: NIR is in continuous time, and this is the step that snntorch's importer assumes


def export_nir(model: BaseAlgorithm | BasePolicy, path: PathOrFile, *, agent: str | None = None) -> None:
    """Write the actor's spiking layers, from the encoder's output to the last spikes, as a NIR graph.

    The layers must be feed-forward and reset to zero. An option that NIR would change is refused by name.

    :param model: A model with a spiking actor, or its policy.
    :param path: Where to write. A path without a suffix gets ``.nir``.
    :param agent: For :class:`MADDPG` and :class:`MATD3`, whose actor to write.
    """
    nir = import_extra("nir", "nir")
    actor = actor_of(model, agent).core
    cores = _spiking_cores(actor)
    nodes = [node for option, core in cores.items() for layer in core.layers for node in _nodes(nir, layer, option)]
    graph = nir.NIRGraph.from_list(*nodes)
    graph.metadata = {"dt": _TICK, "ticks": getattr(actor, "ticks", 1), "carry_state": bool(actor.initial_state(1))}
    _check_spikes(nodes, list(cores.values()))
    content = io.BytesIO()
    nir.write(content, graph)
    with atomic_write(path, "nir") as file:
        file.write(content.getvalue())


def _spiking_cores(actor: Core) -> dict[str, Any]:
    """The cores that make up the graph, each under the name of the option that sets it up."""
    cores = {"core": actor.core if isinstance(actor, SpikingActor) else actor}
    if isinstance(actor, SpikingActor) and not isinstance(actor.decoder, MembraneDecoder):
        cores["decoder"] = actor.decoder.neurons
    for option, core in cores.items():
        if not isinstance(core, SpikingCore):
            raise ValueError(
                f"export_nir writes the layers of a SpikingCore, but this actor's {option} has {type(core).__name__}. "
                "Use export_onnx or export_torch, or train a spiking policy with core='spiking'."
            )
    return cores


def _nodes(nir: Any, layer: SpikingLayer, option: str) -> list[Any]:
    """Synapses and neurons whose forward Euler step, one tick long, is the layer's."""
    if reasons := _what_nir_would_change(layer):
        raise ValueError(
            f"NIR would change this network, so nothing was written. In {option}_kwargs: {' '.join(reasons)}"
        )
    beta, threshold, alpha, _ = (None if value is None else value.numpy() for value in layer.weights())
    assert beta is not None and threshold is not None
    synapses = nir.Affine(layer.linear.weight.numpy(), layer.linear.bias.numpy())
    shared = {"r": 1 / (1 - beta), "v_leak": np.zeros_like(beta), "v_threshold": threshold}
    if alpha is None:
        return [synapses, nir.LIF(tau=_TICK / (1 - beta), **shared)]
    return [
        synapses,
        nir.CubaLIF(tau_syn=_TICK / (1 - alpha), tau_mem=_TICK / (1 - beta), w_in=1 / (1 - alpha), **shared),
    ]


def _what_nir_would_change(layer: SpikingLayer) -> list[str]:
    neuron, (beta, threshold, alpha, recurrent) = layer.neuron, layer.weights()
    problems = {
        "recurrent=True is imported with other timing; train with recurrent=False.": recurrent is not None,
        f"reset_mechanism={neuron.reset_mechanism!r} would become a reset to zero; train with reset_mechanism='zero'.": (
            neuron.reset_mechanism != "zero"
        ),
        "reset_delay=True with alpha drops a tick's input, and NIR's neuron does not; train with reset_delay=False.": (
            alpha is not None and neuron.reset_delay
        ),
        "learn_threshold=True gave a layer unequal thresholds, which do not import; train without it.": (
            threshold.min() < threshold.max()
        ),
        "beta=1 is an infinite time constant; train with beta below 1.": beta.max() == 1,
        "alpha=1 is an infinite time constant; train with alpha below 1.": alpha is not None and alpha.max() == 1,
    }
    return [reason for reason, applies in problems.items() if applies]


def _check_spikes(nodes: list[Any], cores: list[Core]) -> None:
    """Raise unless NIR's equations give the spikes of ``cores``, which a subclass may have changed."""
    n_ticks, batch_size = 16, 32
    spikes = (np.random.default_rng(0).random((n_ticks, batch_size, cores[0].input_size)) < 0.3).astype(np.float32)
    expected, no_starts = torch.from_numpy(spikes), torch.zeros(n_ticks, batch_size)
    for core in cores:
        expected = core.unroll(expected, core.initial_state(batch_size), no_starts).output
    for synapses, neurons in zip(nodes[::2], nodes[1::2], strict=True):
        spikes = _simulated(neurons, spikes @ synapses.weight.T + synapses.bias)
    if (spikes != expected.numpy()).any((0, 2)).mean() > 0.25:  # rounding flips a spike in a few rows at most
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
