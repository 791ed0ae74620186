"""Measuring a spiking actor on real episodes."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnv

from sb3_stateful._values import positive_int, positive_ints
from sb3_stateful.cores import Core
from sb3_stateful.cores.spiking_actor import SpikingActor
from sb3_stateful.diagnostics.activity import raster_and_membranes, spikes_of
from sb3_stateful.diagnostics.episodes import play, subject_of, with_statistics_of
from sb3_stateful.diagnostics.operations import OperationCounter, Operations, count_operations, elementwise_products
from sb3_stateful.diagnostics.report import SpikeReport
from sb3_stateful.envs.batched import as_vec_env
from sb3_stateful.networks.actor import not_spiking

_RASTER_STEPS = 200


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
    options: dict[str, Any] = {"deterministic": deterministic, "use_masking": use_masking}
    options["n_eval_episodes"] = positive_int("n_eval_episodes", n_eval_episodes)
    widths = None if mlp_layers is None else positive_ints("mlp_layers", mlp_layers)
    if baseline is not None and not hasattr(baseline, "predict"):
        raise ValueError(f"baseline must be a trained model, but got {baseline!r}.")
    if baseline is not None and baseline.action_space != model.action_space:
        raise ValueError(f"The baseline acts in {baseline.action_space}, but the model in {model.action_space}.")
    env = as_vec_env(env)
    report = measure(model, env, agent, widths, **options)
    if not report.n_neurons:
        raise not_spiking(model, "spike_report")
    if baseline is None:
        return report
    with with_statistics_of(baseline, env):
        theirs = measure(baseline, env, agent, **options)
    return dataclasses.replace(report, baseline_return=theirs.mean_return, baseline_energy_pj=theirs.energy_pj)


def measure(model: Any, env: VecEnv, agent: Any = None, widths: list[int] | None = None, **options: Any) -> SpikeReport:
    """The report of any actor, whether or not it spikes. ``options`` are those of :func:`evaluate_policy`."""
    subject = subject_of(model, agent)
    episodes, mean_return = play(model, env, agent, **options)
    n_actions = sum(map(len, episodes))
    ticks = next((part.ticks for part in subject.core.modules() if isinstance(part, SpikingActor)), 1)
    counts: Any = Counter()
    for episode in episodes:
        for name, spikes in spikes_of(subject, episode, ticks).items():
            counts[name] += spikes.sum(0)
    raster, membranes = raster_and_membranes(subject, episodes[0][:_RASTER_STEPS], ticks)
    counter = count_operations(subject, episodes)
    operations = counter.per_action(n_actions)
    n_neurons = {name: len(each) for name, each in counts.items()}
    sizes = _hypothetical_sizes(subject.core, counter, n_neurons, widths)
    dense = sum(counter.convolutions.values()) + sum(n_in * n_out for n_in, n_out in itertools.pairwise(sizes))
    extractor = [each for name, each in operations.items() if name.startswith("features.")]
    return SpikeReport(
        mean_return=mean_return,
        n_actions=n_actions,
        ticks=ticks,
        n_neurons=n_neurons,
        firing_rates={name: float(layer.mean()) / (ticks * n_actions) for name, layer in counts.items()},
        dead_neurons={name: int((layer == 0).sum()) for name, layer in counts.items()},
        operations=operations,
        mlp_sizes=sizes,
        mlp_operations=Operations(*map(sum, zip((0, dense), *extractor, strict=True))),
        raster=raster,
        membranes=membranes,
        elementwise_products=elementwise_products(subject.core, ticks),
        n_parameters=sum(counter.parameters.values()),
        state_bytes=sum(part.nbytes for part in subject.core.initial_state(1)),
        weights_read=counter.n_reads / n_actions,
        mlp_is_convolutional=bool(counter.convolutions),
    )


def _hypothetical_sizes(
    core: Core, counter: OperationCounter, n_neurons: dict[str, int], widths: list[int] | None
) -> tuple[int, ...]:
    """Those of a dense MLP that follows the actor's extractor and any convolutions."""
    products = counter.products
    if counter.convolutions:
        n_inputs = next(iter(products.values()))[0]
        own = [n_out for name, (_, n_out) in products.items() if not name.startswith(("decoder", "action_net"))]
    else:
        n_inputs = core.input_size
        own = [size for name, size in n_neurons.items() if not name.startswith(("encoder", "decoder"))]
    n_outputs = core.output_size if isinstance(core, SpikingActor) else [*products.values()][-1][1]
    return n_inputs, *(own if widths is None else widths), n_outputs
