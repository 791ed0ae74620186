"""Observations that are bins of events in time."""

import numpy as np
import pytest
import snntorch as snn
import torch
from gymnasium import spaces
from torch import nn

from benchmarks.simulators import Episode
from sb3_stateful import MADDPG, StatefulDQN, StatefulPPO
from sb3_stateful.diagnostics import spike_report
from tests.algorithms import noise_for, tiny
from tests.envs import Noise
from tests.export.test_nir_targets import graph_for, strided
from tests.export.test_whole_nir import logits

COUNTS = spaces.Box(0, 255, (6, 4, 2), np.uint8)  # SB3 takes this for an image with its channels last.
EVENTS = {"encoder": "events", "encoder_kwargs": None, "decoder": "membrane"}


def sparse(shape, n=20):
    return list(np.random.default_rng(0).poisson(0.4, (n, *shape)).astype(np.uint8))


@pytest.mark.parametrize("algorithm", [StatefulPPO, StatefulDQN, MADDPG])
def test_each_tick_gets_its_own_bin_as_it_is(algorithm):
    net = nn.Sequential(nn.Linear(8, 5), snn.Leaky(0.7, threshold=0.3, init_hidden=True))
    model = tiny(algorithm, noise_for(algorithm, COUNTS), "snntorch", EVENTS | {"core_kwargs": {"net": net}}).learn(16)
    net.load_state_dict(model.policy.actor_core.core.net.state_dict())
    observations = sparse(COUNTS.shape)
    expected = torch.stack([net(torch.tensor(bin).float().view(1, 8)) for x in observations for bin in x])
    spikes = model.policy.evaluate_sequence(np.array(observations)[:, None]).stats["spikes/layer_0"]
    assert torch.equal(spikes.flatten(), expected.flatten()) and 0.05 < expected.mean() < 0.9


@pytest.mark.parametrize(
    ("space", "options"),
    [(COUNTS, {}), (spaces.Box(0, 9, (4, 3, 8, 8)), {"core": "snntorch", "core_kwargs": {"net": strided()}})],
    ids=["flat", "convolutional"],
)
def test_the_recommended_actor_runs_in_snntorch_bin_by_bin(space, options):
    options = {"encoder": "events"} | options
    model = StatefulPPO.recommended("SpikingPolicy", lambda: Noise(space), 2, n_steps=8, policy_kwargs=options)
    episode = Episode(graph_for(model.learn(16), "snntorch"), "snntorch")
    observations = sparse(space.shape)
    np.testing.assert_allclose([episode.act(x) for x in observations], logits(model, observations), atol=1e-4)


def test_events_of_0_and_1_only_accumulate_and_no_neuron_is_charged_for_them():
    model = tiny(StatefulPPO, lambda: Noise(spaces.MultiBinary((3, 5))), "spiking", EVENTS)
    report = spike_report(model, Noise(spaces.MultiBinary((3, 5))))
    assert (report.multiply_accumulates, report.neuron_updates, report.mlp_sizes[0]) == (0, 3 * 8, 3 * 5)


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [(spaces.Box(0, 1, (4,)), {}, r"shape \[ticks, ...\]"), (COUNTS, {"ticks": 2}, "first axis gives 6")],
)
def test_what_is_no_bins_of_events_is_named(space, options, message):
    with pytest.raises(ValueError, match=message):
        tiny(StatefulPPO, lambda: Noise(space), "spiking", EVENTS | options)
