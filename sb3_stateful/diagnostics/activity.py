"""What the neurons of an actor did in some episodes."""

import contextlib
from typing import Any, NamedTuple

import numpy as np
import snntorch as snn
import torch
from torch import Tensor, nn

from sb3_stateful.cores import Core
from sb3_stateful.cores.base import start_state
from sb3_stateful.cores.spikes import spikes_in
from sb3_stateful.cores.spiking_actor import SpikingActor
from sb3_stateful.cores.spiking_layer import SpikingLayer
from sb3_stateful.diagnostics.episodes import Subject, batched

_RASTER_STEPS = 200
_CPU = torch.device("cpu")


class Activity(NamedTuple):
    """Each dict is by layer, and is empty for an actor that does not spike."""

    ticks: int
    counts: dict[str, Tensor]
    """Each neuron's number of spikes."""
    raster: dict[str, np.ndarray]
    membranes: dict[str, np.ndarray]


@torch.no_grad()
def activity_of(subject: Subject, episodes: list[list[Any]]) -> Activity:
    core, counts, raster = subject.core, dict[str, Any](), dict[str, np.ndarray]()
    if core is None or subject.features is None:
        return Activity(1, {}, {}, {})
    actor = next((part for part in core.modules() if isinstance(part, SpikingActor)), None)
    ticks = 1 if actor is None else actor.ticks
    for episode in episodes:
        x, starts = subject.features(batched(episode)).unsqueeze(1), torch.zeros(len(episode), 1, dtype=torch.bool)
        for name, layer in spikes_in(core.unroll(x, start_state(core, 1, _CPU), starts).stats).items():
            fired = layer.reshape(len(episode) * ticks, -1) != 0
            counts[name] = counts.get(name, 0) + fired.sum(0)
            raster.setdefault(name, fired[: _RASTER_STEPS * ticks].numpy().copy())
    voltages = _voltages(core, subject.features(batched(episodes[0][:_RASTER_STEPS])))
    decoding = set() if actor is None else set(actor.decoder.modules())
    membranes = {"decoder" if layer in decoding else f"layer_{i}": voltages[layer] for i, layer in enumerate(voltages)}
    known = {name: each for name, each in membranes.items() if name in raster and each.shape == raster[name].shape}
    return Activity(ticks, counts, raster, known)


def _voltages(core: Core, features: Tensor) -> dict[nn.Module, np.ndarray]:
    """The membranes after each tick, ``[ticks, N]``, of our layers and snntorch's, in the order that they run."""
    ticks: dict[nn.Module, list[Tensor]] = {}

    def record(layer: Any, _: Any, result: Any) -> None:
        membrane = result[1].membrane if isinstance(layer, SpikingLayer) else layer.mem
        ticks.setdefault(layer, []).append(membrane.flatten().clone())

    state = start_state(core, 1, _CPU)
    with contextlib.ExitStack() as hooks:
        for layer in core.modules():
            if isinstance(layer, SpikingLayer) or (isinstance(layer, snn.SpikingNeuron) and hasattr(layer, "mem")):
                hooks.enter_context(layer.register_forward_hook(record))
        for x in features:
            _, state = core.step(x.unsqueeze(0), state)
    return {layer: torch.stack(membranes).numpy() for layer, membranes in ticks.items()}
