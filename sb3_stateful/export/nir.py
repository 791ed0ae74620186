"""Exporting a spiking actor as a graph in the Neuromorphic Intermediate Representation."""

import io
from collections import Counter
from typing import Any

import numpy as np

from sb3_stateful._files import PathOrFile, atomic_write
from sb3_stateful._options import import_extra, warn_of_no_effect
from sb3_stateful._values import flag
from sb3_stateful.cores import Core
from sb3_stateful.cores.chain import innermost
from sb3_stateful.cores.decoders import MembraneDecoder
from sb3_stateful.cores.encoders import DirectEncoder
from sb3_stateful.cores.spiking_actor import SpikingActor
from sb3_stateful.envs.normalization import Normalizer
from sb3_stateful.export.nir_check import check_stages
from sb3_stateful.export.nir_input import input_stages
from sb3_stateful.export.nir_nodes import REFUSED, TICK, Stage, readout_stages, refusal, stages_of
from sb3_stateful.export.statistics import Normalization, check_normalization, is_team, normalizer_of
from sb3_stateful.networks.actor import Actor, Model, actor_of, frozen_copy, policy_of

_CHECKED_STEPS = 8


def export_nir(
    model: Model,
    path: PathOrFile,
    *,
    agent: str | None = None,
    whole: bool = False,
    vec_normalize: Normalization = None,
) -> None:
    """Write a spiking actor as a NIR graph. An option that NIR would change is refused by name.

    :param model: A model with a spiking actor, or its policy.
    :param path: Where to write. A path without a suffix gets ``.nir``.
    :param agent: For a team, whose actor to write.
    :param whole: Whether the graph goes from the raw observation to the action values, with any recurrent synapses as a
        cycle. If not, it goes from the encoder's output to the last spikes, and the layers must be feed-forward.
    :param vec_normalize: With ``whole``, the ``VecNormalize`` whose statistics go inside the file, or ``False`` for
        none. By default they are those that the model was trained under.
    """
    nir, whole = import_extra("nir", "nir"), flag("whole", whole)
    check_normalization(vec_normalize)
    actor = actor_of(frozen_copy(model), agent)
    core = innermost(actor.core)
    cores = _spiking_cores(core)
    shape = getattr(cores["core_kwargs"], "input_shape", (cores["core_kwargs"].input_size,))
    ticks, carry_state = getattr(core, "ticks", 1), bool(core.initial_state(1))
    if whole:
        stages = _from_features_to_values(core, cores)
        check_stages(stages, [core], shape, _CHECKED_STEPS if carry_state else 1, ticks)
        stages = input_stages(actor, _normalizer(model, actor, agent, vec_normalize), is_team(model), shape) + stages
    else:
        if vec_normalize:
            warn_of_no_effect("vec_normalize", "without whole=True the graph starts after the encoder")
        stages = [stage for where, each in cores.items() for stage in stages_of(each, where, whole)]
        check_stages(stages, list(cores.values()), shape, _CHECKED_STEPS, 1)

    content = io.BytesIO()
    nir.write(content, _graph(nir, stages, shape, {"dt": TICK, "ticks": ticks, "carry_state": carry_state}))
    with atomic_write(path, "nir") as file:
        file.write(content.getvalue())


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
    if type(core.encoder) is not DirectEncoder:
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


def _normalizer(model: Model, actor: Actor, agent: Any, vec_normalize: Normalization) -> Normalizer | None:
    if not is_team(model):
        return normalizer_of(model, vec_normalize, actor.observation_space)
    team, joint = policy_of(model).team, normalizer_of(model, vec_normalize, model.observation_space)
    return None if joint is None else joint.of(team.members[0 if agent is None else team.index(agent)].features)


def _graph(nir: Any, stages: list[Stage], shape: tuple[int, ...], metadata: dict[str, Any]) -> Any:
    """A node is named for its kind, as by ``NIRGraph.from_list``: ``affine``, ``affine_1`` and so on."""
    nodes, edges = {"input": nir.Input({"input": np.array(shape)})}, []
    last, counts = "input", Counter[str]()
    for node, feedback in stages:
        kind = type(node).__name__.lower()
        name = f"{kind}_{counts[kind]}" if counts[kind] else kind
        counts[kind] += 1
        nodes[name] = node
        edges.append((last, name))
        if feedback is not None:
            nodes[f"{name}_recurrent"] = feedback
            edges += [(name, f"{name}_recurrent"), (f"{name}_recurrent", name)]
        last = name
    nodes["output"] = nir.Output(nodes[last].output_type)
    return nir.NIRGraph(nodes, [*edges, (last, "output")], metadata)
