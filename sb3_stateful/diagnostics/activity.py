"""What the neurons of an actor did in some episodes. Each result is by layer."""

import contextlib
from collections import defaultdict
from typing import Any

import numpy as np
import snntorch as snn
import torch

from sb3_stateful.cores import Decoder
from sb3_stateful.cores.spikes import spikes_in
from sb3_stateful.cores.spiking_layer import SpikingLayer
from sb3_stateful.diagnostics.episodes import batched
from sb3_stateful.networks.actor import Actor


def spikes_of(actor: Actor, episode: list[Any], ticks: int) -> dict[str, np.ndarray]:
    """bool ``[steps * ticks, N]``, and nothing for an actor that does not spike."""
    if not hasattr(actor.policy, "actor_core"):
        return {}
    x = actor.policy.actor_features(batched(actor, episode)).unsqueeze(1)
    stats = actor.core.unroll(x, actor.core.initial_state(1), torch.zeros(len(x), 1)).stats
    return {name: layer.reshape(len(x) * ticks, -1).numpy() != 0 for name, layer in spikes_in(stats).items()}


def raster_and_membranes(actor: Actor, episode: list[Any], ticks: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """:func:`spikes_of`, and the voltages after those ticks."""
    voltages = defaultdict(list)

    def record(layer: Any, _: Any, result: Any) -> None:
        membrane = result[1].membrane if isinstance(layer, SpikingLayer) else layer.mem
        voltages[layer].append(membrane.clone())

    with contextlib.ExitStack() as hooks:
        for layer in actor.core.modules():
            if isinstance(layer, SpikingLayer) or (isinstance(layer, snn.SpikingNeuron) and hasattr(layer, "mem")):
                hooks.enter_context(layer.register_forward_hook(record))
        raster = spikes_of(actor, episode, ticks)
    decoding = [layer for part in actor.core.modules() if isinstance(part, Decoder) for layer in part.modules()]
    membranes = {}
    for index, (layer, calls) in enumerate(voltages.items()):
        name = "decoder" if layer in decoding else f"layer_{index}"
        by_tick = torch.stack(calls, 1).flatten(0, 1).flatten(1)  # Without memory, the steps ran side by side.
        if name in raster and by_tick.shape == raster[name].shape:
            membranes[name] = by_tick.numpy()
    return raster, membranes
