"""Measuring a spiking actor on real episodes."""

import itertools
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnv

from sb3_stateful._values import list_of, positive_int
from sb3_stateful.cores import Core
from sb3_stateful.cores.chain import innermost
from sb3_stateful.cores.spiking_actor import SpikingActor
from sb3_stateful.diagnostics.activity import activity_of
from sb3_stateful.diagnostics.episodes import Played, Subject, play, subject_of, with_statistics_of
from sb3_stateful.diagnostics.operations import OperationCounter, Operations, count_operations, elementwise_products
from sb3_stateful.diagnostics.report import SpikeReport, energy_pj
from sb3_stateful.envs.batched import as_vec_env
from sb3_stateful.evaluation import frozen
from sb3_stateful.networks.actor import not_spiking, policy_of


def spike_report(
    model: Any,
    env: gym.Env | VecEnv,
    n_eval_episodes: int = 10,
    deterministic: bool = True,
    use_masking: bool = True,
    mlp_layers: Sequence[int] | None = None,
    *,
    baseline: Any = None,
    agent: Any = None,
) -> SpikeReport:
    """Play some episodes, and measure the spiking actor's firing, operations and energy.

    :param model: A model with :class:`SpikingPolicy`, a PopSAN policy, :class:`SpikingDQNPolicy`, or a core that has
        ``spiking_layers``.
    :param env: The env to play. If the model trains under ``VecNormalize`` and this env has none, the
        model's statistics are applied. No statistics are updated.
    :param n_eval_episodes: The number of episodes.
    :param deterministic: Whether to take the most likely actions, rather than sample them.
    :param use_masking: Whether to find and apply masks, as ``learn`` does.
    :param mlp_layers: The hidden widths of a hypothetical MLP to compare with. They default to the spiking layers' own.
    :param baseline: A trained ordinary model, ours or SB3's. It plays as many episodes, with its own statistics, and is
        measured by the same rules.
    :param agent: For a team, whose actor and return to measure.
    """
    options = {"n_eval_episodes": positive_int("n_eval_episodes", n_eval_episodes)}
    options |= {"deterministic": deterministic, "use_masking": use_masking}
    widths = None if mlp_layers is None else list_of(positive_int)("mlp_layers", mlp_layers)
    if not hasattr(policy_of(model), "as_actor"):
        raise not_spiking(model, "spike_report")
    if baseline is not None and not hasattr(baseline, "predict"):
        raise ValueError(f"baseline must be a trained model, but got {baseline!r}.")
    if baseline is not None and baseline.action_space != model.action_space:
        raise ValueError(f"The baseline acts in {baseline.action_space}, but the model in {model.action_space}.")
    subject, baseline_return, baseline_energy = subject_of(model, agent), None, None
    with frozen(as_vec_env(env)) as vec_env:
        played = play(model, vec_env, agent, **options)
        activity = activity_of(subject, played.episodes)
        if subject.core is None or not activity.counts:
            raise not_spiking(model, "spike_report")
        if baseline is not None:
            other = subject_of(baseline, agent)
            with with_statistics_of(baseline, vec_env):
                theirs = play(baseline, vec_env, agent, **options)
            baseline_return, baseline_energy = theirs.mean_return, energy_of(other, theirs)

    ticks, counts, n_actions = activity.ticks, activity.counts, sum(map(len, played.episodes))
    counter, n_neurons = count_operations(subject, played.episodes), {name: len(each) for name, each in counts.items()}
    sizes, dense = _hypothetical(innermost(subject.core), counter, n_neurons, widths, n_actions)
    return SpikeReport(
        mean_return=played.mean_return,
        n_actions=n_actions,
        ticks=ticks,
        n_neurons=n_neurons,
        firing_rates={name: int(layer.sum()) / (len(layer) * ticks * n_actions) for name, layer in counts.items()},
        dead_neurons={name: int((layer == 0).sum()) for name, layer in counts.items()},
        operations=counter.per_action(n_actions),
        mlp_sizes=sizes,
        mlp_operations=dense,
        raster=activity.raster,
        membranes=activity.membranes,
        elementwise_products=elementwise_products(subject.core, ticks),
        n_parameters=sum(counter.parameters.values()),
        state_bytes=sum(part.nbytes for part in subject.core.initial_state(1)),
        weights_read=counter.n_reads / n_actions,
        mlp_is_convolutional=bool(_convolutions(counter)),
        baseline_return=baseline_return,
        baseline_energy_pj=baseline_energy,
    )


def energy_of(subject: Subject, played: Played) -> float:
    """The picojoules per action of any actor, by the report's rules."""
    layers = count_operations(subject, played.episodes).per_action(sum(map(len, played.episodes)))
    ticks, counts, *_ = activity_of(subject, played.episodes)
    updates = ticks * sum(map(len, counts.values()))
    updates += 0 if subject.core is None else elementwise_products(subject.core, ticks)
    return energy_pj(*_total(Operations(0, updates), *layers.values()))


def _hypothetical(
    core: Core, counter: OperationCounter, n_neurons: dict[str, int], widths: list[int] | None, n_actions: int
) -> tuple[tuple[int, ...], Operations]:
    """The sizes of a dense MLP, and its operations with those of the extractor and any convolutions before it."""
    products = {name: sizes for name, sizes in counter.products.items() if "recurrent" not in name}
    if convolutions := _convolutions(counter):
        n_inputs = next(iter(products.values()))[0]
        own = [n_out for name, (_, n_out) in products.items() if not name.startswith(("decoder", "action_net"))]
    else:
        n_inputs = core.input_size
        own = [size for name, size in n_neurons.items() if not name.startswith(("encoder", "decoder"))]
    n_outputs = core.output_size if isinstance(core, SpikingActor) else [*products.values()][-1][1]
    sizes = (n_inputs, *(own if widths is None else widths), n_outputs)
    dense = sum(convolutions) + sum(n_in * n_out for n_in, n_out in itertools.pairwise(sizes))
    extractor = [each for name, each in counter.per_action(n_actions).items() if name.startswith("features.")]
    return sizes, _total(Operations(0, dense), *extractor)


def _convolutions(counter: OperationCounter) -> list[int]:
    """The dense cost of each feed-forward one among the spiking layers."""
    own = counter.convolutions.items()
    return [count for name, count in own if not name.startswith("features.") and "recurrent" not in name]


def _total(*layers: Operations) -> Operations:
    return Operations._make(map(sum, zip(*layers, strict=True)))
