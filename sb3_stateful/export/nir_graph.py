"""A spiking actor's nodes, and the scale and shift before them, as a NIR graph."""

import math
import warnings
from dataclasses import replace
from typing import Any

import nir
import numpy as np
import torch

from sb3_stateful.cores import Core
from sb3_stateful.cores.decoders import MembraneDecoder
from sb3_stateful.cores.encoders import DirectEncoder, EventEncoder
from sb3_stateful.cores.spiking_actor import SpikingActor
from sb3_stateful.envs.rows import columns_of
from sb3_stateful.export.nir_check import check_stages
from sb3_stateful.export.nir_nodes import REFUSED, TICK, Stage, readout_stages, refusal, stages_of
from sb3_stateful.export.nir_targets import Target
from sb3_stateful.networks.actor import Actor, RowFeatures, row_units
from sb3_stateful.networks.features import channels_first
from sb3_stateful.networks.heads import SquashedGaussianHead

_CHECKED_STEPS = 8
_FAR = 2.0**60  # A probe this far from zero loses none of the scale to rounding.
_LARGEST_FLOAT32_SHIFT = 1e4


def graph_of(actor: Actor, whole: bool, target: Target | None) -> nir.NIRGraph:
    core = actor.core
    cores = _spiking_cores(core)
    shape = getattr(cores["core_kwargs"], "input_shape", (cores["core_kwargs"].input_size,))
    ticks = getattr(core, "ticks", 1)
    carry_state = bool(core.initial_state(1))
    if whole:
        stages = _from_features_to_values(core, cores)
        check_stages(stages, [core], shape, _CHECKED_STEPS if carry_state else 1, ticks)
        stages = _input_stages(actor, shape) + stages
        if isinstance(getattr(actor.policy, "head", None), SquashedGaussianHead):
            stages = _without_the_spread(stages, core.output_size // 2)
    else:
        stages = [stage for where, each in cores.items() for stage in stages_of(each, where, target is not None)]
        check_stages(stages, list(cores.values()), shape, _CHECKED_STEPS, 1)
    metadata = {"dt": TICK if target is None else target.dt, "ticks": ticks, "carry_state": carry_state}
    return _joined(stages if target is None else target.lower(stages), shape, metadata)


def _without_the_spread(stages: list[Stage], n_means: int) -> list[Stage]:
    """SAC's readout gives the means and then the deviations, which acting does not need."""

    def shortened(node: Any) -> Stage:
        by_output = (name for name in ("weight", "bias", "tau", "r", "v_leak") if hasattr(node, name))
        return Stage(replace(node, **{name: getattr(node, name)[:n_means] for name in by_output}))

    n_readout = 2 if isinstance(stages[-1].node, nir.LI) else 1
    return stages[:-n_readout] + [shortened(stage.node) for stage in stages[-n_readout:]]


def _joined(stages: list[Stage], shape: tuple[int, ...], metadata: dict[str, Any]) -> nir.NIRGraph:
    """A node is named for its kind: ``affine``, ``affine_1`` and so on."""
    graph = nir.NIRGraph.from_list(nir.Input(np.array(shape)), *(stage.node for stage in stages))
    names = list(graph.nodes)[1:]
    cycles = []
    for index, (_, feedback, reach) in enumerate(stages):
        if feedback is not None:
            name = f"{names[index]}_recurrent"
            graph.nodes[name] = feedback
            cycles += [(names[index], name), (name, names[index - reach])]
    # nirtorch follows a node's edges in their order, and gives the output of the last node that it comes to.
    return nir.NIRGraph(graph.nodes, cycles + graph.edges, metadata)


def _spiking_cores(core: Core) -> dict[str, Core]:
    """Each under the name of the option that describes it."""
    if not isinstance(core, SpikingActor):
        return {"core_kwargs": core}
    fires = not isinstance(core.decoder, MembraneDecoder)
    return {"core_kwargs": core.core} | ({"decoder_kwargs": core.decoder.neurons} if fires else {})


def _from_features_to_values(core: Core, cores: dict[str, Core]) -> list[Stage]:
    """One error names all that is in the way, so that one more training is enough."""
    if not isinstance(core, SpikingActor):
        raise ValueError(
            f"export_nir(whole=True) needs a spiking actor, but this one has {type(core).__name__} and plain layers. "
            "Train with SpikingPolicy, or use export_onnx or export_torch."
        )
    stages: list[Stage] = []
    faults: list[ValueError] = []
    if type(core.encoder) not in (DirectEncoder, EventEncoder):
        faults.append(refusal("encoder", f"{type(core.encoder).__name__} has no node; train with encoder='direct'."))
    parts = [stages_of(each, where, True) for where, each in cores.items()]
    for part in (*parts, readout_stages(core.decoder, core.ticks)):
        try:
            stages += part
        except ValueError as fault:
            faults.append(fault)
    if faults:
        raise ValueError("\n".join([str(faults[0]), *(str(fault).removeprefix(REFUSED) for fault in faults[1:])]))
    return stages


def _input_stages(actor: Actor, shape: tuple[int, ...]) -> list[Stage]:
    """:param shape: The shape in which the first layer takes its input."""
    if actor.agent_id:
        raise refusal("agent_ids", "the graph takes only the observation; train with agent_ids=False.")
    if (limit := min((scaling.limit for _, scaling in actor.scalings), default=np.inf)) < np.inf:
        warnings.warn(
            "NIR cannot clip, so the file differs from predict for an observation that VecNormalize clips, at "
            f"{limit:g} deviations. To be exact, train with clip_obs=np.inf, or normalize_observations=True.",
            stacklevel=4,
        )
    unclipped = [(key, scaling._replace(limit=np.inf)) for key, scaling in actor.scalings]
    has_pixels = len(shape) > 1 and not isinstance(actor.core.encoder, EventEncoder)
    by_tick = _scale_and_shift(actor._replace(scalings=unclipped), has_pixels).reshape(2, -1, math.prod(shape))
    pair = by_tick[:, 0]
    if (by_tick != pair[:, None]).any():
        raise refusal("the observation", "each tick's events have a scale of their own; train without normalising.")
    scale, shift = pair.astype(np.float32) if np.abs(pair[1]).max() < _LARGEST_FLOAT32_SHIFT else pair
    if not shift.any():
        return [] if (scale == 1).all() else [Stage(nir.Scale(scale.reshape(shape)))]
    if len(shape) > 1:
        raise refusal("the observation", "no node shifts an image; train without normalising it.")
    return [Stage(nir.Affine(np.diag(scale), shift))]


def _scale_and_shift(actor: Actor, has_pixels: bool) -> np.ndarray:
    """What the policy does to each entry of the graph's input, which is found by trying."""
    space = actor.policy.observation_space
    extract = RowFeatures(actor, "export_nir(whole=True)")
    units = row_units(space)
    columns = np.flatnonzero(columns_of(lambda key, _: key not in actor.policy.spec.options.critic_only_keys, space))
    if has_pixels and channels_first(space) != space:
        columns = columns.reshape(space.shape).transpose(2, 0, 1).ravel()

    def features(values: Any) -> np.ndarray:
        row = np.zeros(len(units))
        row[columns] = values
        return extract(torch.tensor(row / units)[None])[0].double().numpy()

    at_zero = features(0)
    if at_zero.shape == columns.shape:
        scale = (features(_FAR) - at_zero) / _FAR
        spread = 1 / (scale + (scale == 0))
        centre = -at_zero * spread  # Features are float32, so only those near 0 give a large shift exactly.
        shift = features(centre) - scale * centre
        probes = np.random.default_rng(0).normal(centre, np.abs(spread), (8, len(columns)))
        if np.allclose(list(map(features, probes)), scale * probes + shift, atol=1e-3):
            return np.stack([scale, shift])
    raise refusal(
        "features_extractor_class",
        "this one does more than flatten; train with FlattenExtractor, or with a convolutional snntorch network.",
    )
