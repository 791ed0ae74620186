"""Rewriting a graph so that a simulator, which reads NIR in a way of its own, computes what NIR's equations do.

The importers are those of snntorch 1.0, Norse 1.1 and Sinabs 3.1. None runs NIR's ``Scale``.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import nir
import numpy as np

from sb3_stateful.export.nir_nodes import TICK, Stage

_NORSE_TICK = 1e-3  # Its importer's default
_FAR_ABOVE = 256.0  # In thresholds. No voltage goes that far, and float32 still tells 3e-5 of one beside it.
_GRAIN = 2.0**-14  # In thresholds


class Target(NamedTuple):
    name: str
    rewrite: Callable[[Stage], Iterator[Stage]]
    dt: float

    def lower(self, stages: list[Stage]) -> list[Stage]:
        try:
            return [new for stage in stages for new in self.rewrite(_without_scale(stage))]
        except NotImplementedError as fault:
            raise ValueError(f"{self.name} cannot run this actor, so nothing was written: {fault}") from None


def _for_snntorch(stage: Stage) -> Iterator[Stage]:
    """It has no ``LI``, takes one threshold for a layer, and misreads a cycle that is only neurons and weights."""
    node = stage.node
    if isinstance(node, nir.LI):
        yield _integrator(node)
    elif not hasattr(node, "v_threshold") or (stage.feedback is None and not np.ptp(node.v_threshold)):
        yield stage
    elif node.v_threshold.ndim > 1:
        raise NotImplementedError("it takes one threshold for a convolution's neurons. Train with one.")
    else:
        yield Stage(_diagonal(1 / node.v_threshold))
        yield Stage(replace(node, v_threshold=np.ones_like(node.v_threshold)), stage.feedback, reach=1)


def _for_norse(stage: Stage) -> Iterator[Stage]:
    """It has no ``LI``, and takes a ``LIF``'s resistance for 1."""
    node = stage.node
    slowing = _NORSE_TICK / TICK
    if isinstance(node, nir.AvgPool2d):
        raise NotImplementedError("it has no AvgPool2d. Train with a strided convolution, or use target='snntorch'.")
    if isinstance(node, nir.LIF):
        node = replace(node, tau=node.tau * slowing, r=np.ones_like(node.r), v_threshold=node.v_threshold / node.r)
    elif isinstance(node, nir.CubaLIF):
        node = replace(node, tau_mem=node.tau_mem * slowing, tau_syn=node.tau_syn * slowing)
    yield _integrator(node) if isinstance(node, nir.LI) else stage._replace(node=node)


def _for_sinabs(stage: Stage) -> Iterator[Stage]:
    """It has no ``Linear``, and its decays are ``exp(-1 / tau)``."""
    node = stage.node
    if isinstance(node, nir.Conv2d | nir.AvgPool2d):
        raise NotImplementedError("it imports no neurons with several axes, as after Conv2d. Use target='snntorch'.")
    if isinstance(node, nir.LI):
        yield Stage(_sinabs_leak(node.tau))
    elif hasattr(node, "v_threshold"):
        yield from _sinabs_neurons(node, stage.feedback)
    else:
        yield Stage(_with_bias(node))


def _sinabs_neurons(node: Any, feedback: Any) -> Iterator[Stage]:
    """Sinabs's neuron fires once for each threshold that its voltage holds, and keeps the rest. Ours is built of parts.

    An ``LI`` is the membrane. Of two neurons without memory, the first tells whether it is above the threshold, and the
    second counts by how many grains. At the next tick, both take back what is left of that voltage.
    """
    leaks = [node.tau] if isinstance(node, nir.LIF) else [node.tau_syn, node.tau_mem]
    threshold = node.v_threshold
    ones = np.ones_like(threshold)
    yield from (Stage(_sinabs_leak(tau)) for tau in leaks)
    in_thresholds = np.diag(1 / threshold)
    yield Stage(nir.Affine(np.vstack([in_thresholds] * 2), np.concatenate([ones * (_FAR_ABOVE - 1), -ones])))

    levels = np.concatenate([ones * _FAR_ABOVE, ones * _GRAIN])
    counters = nir.LIF(tau=np.full_like(levels, 1e-3), r=levels**0, v_leak=levels * 0, v_threshold=levels)
    left = np.diag(_decay(leaks[-1]) * threshold)
    yield Stage(counters, _with_bias(nir.Linear(-np.hstack([left, left * _GRAIN]))), reach=2)
    spikes = nir.Linear(np.eye(len(ones), len(levels), dtype=np.float32))
    yield Stage(_with_bias(spikes), feedback and _with_bias(feedback), reach=2 + len(leaks))


def _sinabs_leak(tau: np.ndarray) -> nir.LI:
    ticks = -1 / np.log(_decay(tau).clip(min=1e-30))
    return nir.LI(tau=ticks, r=np.ones_like(tau), v_leak=np.zeros_like(tau))


def _integrator(node: nir.LI) -> Stage:
    """A sum that hears a share of its own last value."""
    return Stage(_diagonal(np.ones_like(node.tau)), _diagonal(_decay(node.tau)))


def _without_scale(stage: Stage) -> Stage:
    node = stage.node
    if any(getattr(node, name, np.float32(0)).dtype == np.float64 for name in ("scale", "bias")):
        raise NotImplementedError("it computes in float32, which loses a feature so far from 0. Centre it in the env.")
    if not isinstance(node, nir.Scale):
        return stage
    if node.scale.ndim == 1:
        return Stage(_diagonal(node.scale))
    by_channel = node.scale.reshape(len(node.scale), -1)
    if node.scale.ndim != 3 or np.ptp(by_channel, axis=1).any():
        raise NotImplementedError("it cannot scale each pixel by itself. Train without normalising the image.")
    kernel = np.diag(by_channel[:, 0])[:, :, None, None]
    return Stage(nir.Conv2d(node.scale.shape[1:], kernel, 1, 0, 1, 1, np.zeros_like(by_channel[:, 0])))


def _decay(tau: np.ndarray) -> np.ndarray:
    return (1 - TICK / tau).clip(min=0)


def _diagonal(values: np.ndarray) -> nir.Linear:
    return nir.Linear(np.diag(values))


def _with_bias(node: Any) -> Any:
    if not isinstance(node, nir.Linear):
        return node
    return nir.Affine(node.weight, np.zeros_like(node.weight[:, 0]), metadata=node.metadata)


TARGETS = {
    "snntorch": Target("snntorch", _for_snntorch, TICK),
    "norse": Target("Norse", _for_norse, _NORSE_TICK),
    "sinabs": Target("Sinabs", _for_sinabs, 1.0),
}
