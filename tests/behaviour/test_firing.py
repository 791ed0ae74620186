"""The penalty on firing rates, in every algorithm, and for a core of the user's own."""

import io
import math

import numpy as np
import pytest
import torch
from torch import nn

from sb3_stateful import MADDPG, MAPPO, StatefulDQN, StatefulPPO, StatefulSAC
from sb3_stateful.cores import Core
from sb3_stateful.diagnostics import spike_report
from sb3_stateful.training.firing_penalty import FiringPenalty
from tests.algorithms import each_algorithm, noise_for, tiny
from tests.envs import Noise
from tests.maddpg.games import Game

DIRECT = {"encoder": "direct", "encoder_kwargs": None, "decoder": "membrane", "net_arch": [32]}
each_loss = pytest.mark.parametrize("algorithm", [StatefulPPO, MADDPG, StatefulSAC, StatefulDQN])


def spiking(algorithm, **settings):
    return tiny(algorithm, core="spiking", policy_kwargs=DIRECT, **{"learning_rate": 3e-3} | settings)


class Mirror(Noise):
    """It pays for an action that follows the observation, so an actor needs its spikes.

    A penalty can only push a rate down. Under random rewards nothing pushes back, and the rate ends anywhere below.
    """

    def step(self, action):
        reward = -np.abs(action - self.shown[:2]).mean() if np.ndim(action) else self.shown[action]
        self.t += 1
        return self._observe(), 0.1 * float(reward), self.t == 5, False, {}

    def _observe(self):
        self.shown = self.np_random.uniform(-1, 1, 3).astype(np.float32)
        return self.shown


def in_the_mirror(algorithm):
    """Settings under which an update is cheap and the loss is small, so that the weight has not far to climb."""
    settings = {"env": noise_for(algorithm, env_class=Mirror), "gamma": 0, "learning_rate": 1e-2}
    if algorithm is StatefulPPO:
        return settings | {"n_steps": 8, "batch_size": 16, "n_epochs": 8, "normalize_advantage": False}
    settings |= {"train_freq": 4, "gradient_steps": 8, "batch_size": 32, "buffer_size": 1000}
    return settings | ({"ent_coef": 0.002} if algorithm is StatefulSAC else {})


def rate_of(model):
    return spike_report(model, Mirror(None, model.action_space), 30).firing_rates["layer_0"]


@pytest.mark.parametrize("algorithm", [StatefulPPO, StatefulDQN])
@pytest.mark.slow
def test_a_fixed_weight_lowers_the_rate(algorithm):
    plain, sparse = (
        rate_of(spiking(algorithm, firing_rate_coef=coef, **in_the_mirror(algorithm)).learn(96)) for coef in (0, 10)
    )
    assert sparse < plain / 2


@each_loss
@pytest.mark.slow
def test_the_rate_ends_near_its_target(algorithm):
    """The first call brings the allowed rate down, and the second gives the weight 600 optimiser steps to settle."""
    target, n_steps = (0.05, 1200) if algorithm is StatefulPPO else (0.1, 600)
    model = spiking(algorithm, target_firing_rate=target, **in_the_mirror(algorithm))
    assert rate_of(model) > 1.5 * target
    model.learn(n_steps // 6).learn(n_steps, reset_num_timesteps=False)
    assert rate_of(model) == pytest.approx(target, rel=0.35)


@pytest.mark.parametrize("algorithm", [MAPPO, MADDPG])
@pytest.mark.filterwarnings("ignore:The spiking layer")
def test_each_groups_weight_follows_its_own_rate(algorithm):
    model = spiking(algorithm, env=Game(), target_firing_rate=lambda _: 0.9)
    model.policy.of("b").actor_core.core.layers[0].linear.bias.detach().fill_(100)
    below, above = model.learn(32)._firing_weights()
    assert below < 1e-3 < above


@each_algorithm
def test_a_loaded_model_goes_on_with_the_weight_that_it_had_reached(algorithm):
    model = spiking(algorithm, target_firing_rate="1e-2").learn(128)
    model.save(file := io.BytesIO())
    loaded = algorithm.load(io.BytesIO(file.getvalue()), model.get_env())
    assert loaded._firing_weights() == model._firing_weights() > 0.01
    loaded.learn(16)
    assert loaded._firing_penalty.allowed == pytest.approx(0.01) and loaded._firing_weights() > 0.01
    loaded.target_firing_rate = None
    assert loaded._firing_weights() is None


@each_algorithm
@pytest.mark.parametrize("option", ["firing_rate_coef", "target_firing_rate"])
def test_an_actor_without_spikes_is_refused(algorithm, option):
    with pytest.raises(ValueError, match="needs a spiking actor"):
        tiny(algorithm, **{option: 0.1}).learn(32)


@each_algorithm
def test_a_target_that_cannot_be_followed_is_named(algorithm):
    for bad in (0, 5, "low"):
        with pytest.raises(ValueError, match="target_firing_rate must be"):
            spiking(algorithm, target_firing_rate=bad)
    with pytest.raises(ValueError, match="schedule must give a rate"):
        spiking(algorithm, target_firing_rate=lambda _: 10).learn(32)
    with pytest.raises(ValueError, match="finite total_timesteps"):
        spiking(algorithm, target_firing_rate=0.1).learn(math.inf)


@pytest.mark.parametrize("scale", [0.01, 0.3, 10])
def test_the_controller_leaves_the_start_alone_and_finds_a_weight_of_any_scale(scale):
    """The stand-in for an actor moves towards the rate 0.3 / (1 + weight / scale)."""
    penalty, rate, rates = FiringPenalty(), np.array([0.3]), []
    for progress in np.linspace(1, 0, 300):
        penalty.steer(rate, 0.1, progress, 24)
        rate = rate + 0.2 * (0.3 / (1 + penalty.weight / scale) - rate)
        rates.append(rate[0])
    assert min(rates[:60]) > 0.27 and rates[-1] == pytest.approx(0.1, rel=0.02)
    assert penalty.weight == pytest.approx(2 * scale, rel=0.05)


def test_a_schedule_may_end_at_zero_and_a_run_that_goes_on_gets_the_whole_descent():
    (penalty := FiringPenalty()).steer(np.array([0.3]), lambda left: 0.1 * left, -0.01, 8)
    assert 0 < penalty.weight < 1
    penalty, allowed = FiringPenalty(), []
    for left in np.linspace(0.25, 0, 11):
        penalty.steer(np.array([0.4]), 0.1, left, 8)
        allowed += penalty.allowed.tolist()
    assert allowed == pytest.approx([0.4, 0.4, *np.geomspace(0.4, 0.1, 6), 0.1, 0.1, 0.1])


def test_a_rate_that_does_not_fall_gets_a_warning():
    penalty = FiringPenalty()
    with pytest.warns(UserWarning, match="Raise the target") as caught:
        [penalty.steer(np.array([0.5]), lambda _: 0.1, 1, 80) for _ in range(30)]
    assert len(caught) == 1


class OwnNeurons(Core):
    def __init__(self, input_size, hidden_size=16):
        super().__init__(input_size)
        self.output_size, self.linear, self.spikes = hidden_size, nn.Linear(input_size, hidden_size), nn.Identity()

    def initial_state(self, batch_size):
        return (torch.zeros(batch_size, self.output_size),)

    def spiking_layers(self):
        return [self.spikes]

    def step(self, x, state):
        voltage = 0.5 * state[0] + self.linear(x)
        soft = (4 * voltage).sigmoid()
        spikes = self.spikes((voltage > 0).float() + (soft - soft.detach()))
        return spikes, (voltage - spikes,)


@pytest.mark.parametrize("algorithm", [StatefulPPO, StatefulDQN])
@pytest.mark.slow
def test_a_users_core_is_penalised_and_reported(algorithm):
    options = in_the_mirror(algorithm) | {
        "policy_kwargs": {"core": OwnNeurons, "core_kwargs": {}},
        "learning_rate": 4e-2,
    }
    plain, sparse = (rate_of(tiny(algorithm, firing_rate_coef=coef, **options).learn(40)) for coef in (0, 10))
    assert sparse < plain / 2


def test_a_users_core_is_logged():
    model = tiny(StatefulPPO, policy_kwargs={"core": OwnNeurons}).learn(16)
    assert 0 < model.logger.name_to_value["firing_rate/layer_0"] < 1


def test_negative_spikes_and_spikes_that_miss_1_by_rounding_are_spikes():
    class Negative(OwnNeurons):
        def step(self, x, state):
            return self.spikes(-torch.ones_like(state[0]) * (1 + 1e-7) + 0 * self.linear(x)), state

    model = tiny(StatefulPPO, policy_kwargs={"core": Negative, "core_kwargs": {}, "net_arch": []})
    with pytest.warns(UserWarning, match="saturated"):
        assert model.learn(16).logger.name_to_value["firing_rate/layer_0"] == pytest.approx(1)
    assert spike_report(model, Noise(), 1).operations["action_net"] == (16 * 3, 0)
