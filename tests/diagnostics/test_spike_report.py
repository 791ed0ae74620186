import copy

import gymnasium as gym
import numpy as np
import pytest
import snntorch as snn
import torch
from gymnasium import spaces
from mpe2 import simple_adversary_v3
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

from sb3_stateful import (
    MADDPG,
    MAPPO,
    PopSANPolicy,
    PopSANSACPolicy,
    PopSANTD3Policy,
    SpikingDQNPolicy,
    SpikingPolicy,
    StatefulDQN,
    StatefulPPO,
)
from sb3_stateful.cores import SnnTorchCore
from sb3_stateful.diagnostics import spike_report
from sb3_stateful.diagnostics.operations import OperationCounter
from tests.algorithms import each_algorithm, noise_for, tiny
from tests.envs import Noise, Recall
from tests.maddpg.games import Game, vectorised


class Constant(gym.Env):
    """Shows the same observation and pays 1, for `length` steps."""

    action_space = spaces.Discrete(2)

    def __init__(self, obs=(0.5, 0.0, -2.0), length=4):
        self.obs, self.length = np.array(obs, np.float32), length
        self.observation_space = spaces.Box(-100, 100, self.obs.shape)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.obs, {}

    def step(self, action):
        self.t += 1
        return self.obs, 1.0, self.t == self.length, False, {}


def snntorch_layer(input_size):
    return nn.Sequential(nn.Linear(input_size, 4), snn.RLeaky(0.0, linear_features=4, reset_mechanism="none"))


def wired_model(core="spiking"):
    """Four recurrent neurons, of which the first three fire at each of 2 ticks and the last never does."""
    layers = {"hidden_size": 4, "beta": 0.0, "learn_beta": False, "reset_mechanism": "none"}
    options = {"core": core, "core_kwargs": layers if core == "spiking" else {"net": snntorch_layer}}
    options |= {"encoder": "direct", "decoder": "membrane", "ticks": 2}
    model = StatefulPPO(SpikingPolicy, Constant(), policy_kwargs=options)
    actor = model.policy.actor_core
    inputs, recurrent = (layer for layer in actor.core.modules() if isinstance(layer, nn.Linear))
    with torch.no_grad():
        inputs.weight.fill_(0.01)[0, 0] = 0
        inputs.bias.copy_(torch.tensor([9.0, 9.0, 9.0, -9.0]))
        recurrent.weight.fill_(0.01).fill_diagonal_(0)
    return model


@pytest.mark.parametrize("core", ["spiking", SnnTorchCore])
def test_counts_equal_those_by_formula(core):
    report = spike_report(wired_model(core), Constant(), n_eval_episodes=3)

    inputs = 2 * (2 * 4 - 1)  # ticks x (non-zero features x neurons - the zero weight)
    recurrent = 7 * 3 * 3 / 4  # 7 of an episode's 8 ticks hear 3 spikes, each by 3 synapses; 4 actions
    readout = 2 * 3 * 2  # ticks x spikes x outputs
    leaks = 2 * 2  # ticks x outputs
    assert list(report.operations.values()) == [(0, inputs), (recurrent, 0), (readout, 0)]
    assert (report.accumulates, report.multiply_accumulates) == (recurrent + readout, inputs)
    assert (report.firing_rates, report.dead_neurons) == ({"layer_0": 0.75}, {"layer_0": 1})
    assert (report.n_actions, report.mean_return, report.neuron_updates) == (12, 4, 8)
    assert report.energy_pj == pytest.approx(0.9 * (recurrent + readout) + 4.6 * (inputs + 8 + leaks))
    assert report.mlp_energy_pj == pytest.approx(4.6 * (3 * 4 + 4 * 2))
    assert report.raster["layer_0"].tolist() == [[True, True, True, False]] * 8


def test_episodes_of_unequal_length_in_several_envs_are_each_counted_from_rest():
    envs = DummyVecEnv([lambda: Constant(length=1), lambda: Constant(length=6)])
    report = spike_report(wired_model(), envs, n_eval_episodes=4)
    assert report.n_actions == 14
    assert report.operations["core.layers.0.recurrent"].accumulates == pytest.approx(2 * (1 + 11) * 9 / 14)


def test_a_population_encoder_and_decoder_are_counted():
    model = PPO(PopSANPolicy, Constant(), policy_kwargs={"net_arch": [16], "ticks": 5})
    report = spike_report(model, Constant(), n_eval_episodes=1)

    spikes = {name: layer[:5] for name, layer in report.raster.items()}  # every step is alike
    assert report.operations == {
        "encoder": (0, 3 * 10),
        "core.layers.0.linear": (spikes["encoder"].sum() * 16, 0),
        "decoder.neurons.layers.0.linear": (spikes["layer_0"].sum() * 20, 0),
        "decoder": (0, spikes["decoder"].any(0).sum()),
    }
    assert all(sum(layer) > 0 for layer in report.operations.values())


def test_a_convolution_counts_no_padding_and_no_zeros():
    conv = nn.Conv2d(1, 2, 3, padding=1)
    image = torch.zeros(1, 1, 4, 4)
    image[0, 0, 0, 0], image[0, 0, 1, 1] = 1, -1  # a corner reaches 4 places, and an inner pixel 9
    with OperationCounter(("", nn.Sequential(conv))) as counter:
        conv(image)
    assert counter.per_action(1) == {"0": (2 * (4 + 9), 0)}


def test_the_features_extractor_is_charged_to_the_actor_and_to_the_mlp():
    class Extractor(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 5)
            self.linear = nn.Linear(3, 5)

        def forward(self, obs):
            return self.linear(obs)

    options = {"features_extractor_class": Extractor, "net_arch": [8]}
    model = PPO(PopSANPolicy, Constant(), policy_kwargs=options)
    envs = DummyVecEnv([lambda: Constant(length=1), lambda: Constant(length=3)])
    report = spike_report(model, envs, n_eval_episodes=2, mlp_layers=[64, 64])
    assert report.operations["features.linear"] == (0, 2 * 5)
    assert report.mlp_operations == (0, 2 * 5 + 5 * 64 + 64 * 64 + 64 * 2)


@pytest.mark.parametrize(
    ("algorithm", "policy", "actions"),
    [
        (StatefulPPO, SpikingPolicy, spaces.MultiDiscrete([2, 3])),
        (RecurrentPPO, SpikingPolicy, spaces.Discrete(3)),
        (PPO, PopSANPolicy, spaces.Box(-1, 1, (2,))),
        (TD3, PopSANTD3Policy, spaces.Box(-1, 1, (2,))),
        (SAC, PopSANSACPolicy, spaces.Box(-1, 1, (2,))),
        (DQN, SpikingDQNPolicy, spaces.Discrete(3)),
    ],
)
def test_each_spike_costs_its_fan_out_under_every_policy_and_the_model_is_unchanged(algorithm, policy, actions):
    env = Noise(action_space=actions, length=5)
    model = algorithm(policy, env, policy_kwargs={"net_arch": [12, 7]})
    before = copy.deepcopy(model.policy.state_dict())
    report = spike_report(model, env, n_eval_episodes=2)

    expected = report.firing_rates["layer_0"] * 12 * report.ticks * 7
    assert report.operations["core.layers.1.linear"].accumulates == pytest.approx(expected) and expected > 0
    torch.testing.assert_close(model.policy.state_dict(), before, rtol=0, atol=0)
    assert not any(module._forward_hooks for module in model.policy.modules())


@pytest.mark.parametrize("masks", ["method", "info", "observation"])
def test_masks_are_applied(masks):
    model = StatefulPPO(SpikingPolicy, Recall(masks))
    assert spike_report(model, Recall(masks)).n_actions == 40
    with pytest.raises(AssertionError, match="illegal action"):
        spike_report(model, Recall(masks), use_masking=False)


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.slow
def test_the_actor_sees_normalised_input_and_no_statistics_move(wrapped):
    env = VecNormalize(DummyVecEnv([lambda: Constant((51.0, 50.0, 49.0))]))
    env.obs_rms.mean[:] = 50
    model = PPO(PopSANPolicy, env, policy_kwargs={"net_arch": [8]})
    report = spike_report(model, env if wrapped else Constant((51.0, 50.0, 49.0)))

    expected = spike_report(model.policy, Constant((1.0, 0.0, -1.0)))
    assert (report.operations, report.mean_return) == (expected.operations, 4)
    assert env.training and env.norm_reward and (env.obs_rms.mean == 50).all()


@each_algorithm
def test_a_loaded_model_and_its_baseline_each_play_under_their_own_statistics(algorithm, tmp_path):
    def make_env(obs=(51.0, 50.0, 49.0)):
        env = Constant(obs)
        env.action_space = noise_for(algorithm)().action_space
        return env

    def normalized(mean):
        env = VecNormalize(DummyVecEnv([make_env]))
        env.obs_rms.mean[:] = mean
        env.obs_rms.count = 100
        return env

    tiny(algorithm, normalized(50), "spiking").save(tmp_path / "model")
    model = algorithm.load(tmp_path / "model", device="cpu")
    baseline = PPO("MlpPolicy", normalized([51, 50, 0]), policy_kwargs={"net_arch": []}, device="cpu")
    expected = spike_report(model.policy, make_env((1.0, 0.0, -1.0)), 1)
    own = normalized(50)
    for env in (make_env(), own):
        report = spike_report(model, env, 1, baseline=baseline)
        assert report.operations == expected.operations
        assert report.baseline_energy_pj == pytest.approx(4.6 * baseline.policy.action_net.out_features)
    for moments in (vars(own.obs_rms), model.statistics.observations[None]):
        assert (moments["mean"] == 50).all() and moments["count"] == 100
    assert own.training and own.norm_reward


def test_a_baseline_whose_statistics_are_lost_is_refused(tmp_path):
    env = VecNormalize(DummyVecEnv([Constant]))
    PPO("MlpPolicy", env, n_steps=4, batch_size=4, n_epochs=1, device="cpu").learn(4).save(tmp_path / "baseline")
    for each in (Constant(), env):
        with pytest.raises(ValueError, match="lacks the statistics"):
            spike_report(wired_model(), each, 1, baseline=PPO.load(tmp_path / "baseline", device="cpu"))


@pytest.mark.parametrize("algorithm", [MADDPG, MAPPO])
def test_an_agents_spikes_are_those_of_its_actor_on_the_raw_observations(algorithm):
    env = VecNormalize(vectorised(Game, 1))
    options = {"normalize_observations": True}
    model = tiny(algorithm, env, "spiking", options, fixed_agents={"a": "random"}).learn(16)
    seen = []
    game = Game()
    game.observe = lambda agent: seen.append(np.random.normal(size=3)) or seen[-1]
    before = copy.deepcopy((model.policy.state_dict(), env.obs_rms.mean))
    report = spike_report(model, game, 1, agent="b")
    actor = model.agent_actor("b")
    x = torch.tensor(np.float32(seen[-14:-4][1::2]))[:, None]  # The game ends with a final step and a reset.
    spikes = actor.unroll(x, actor.initial_state(1), torch.zeros(5, 1)).stats["spikes/encoder"]
    np.testing.assert_array_equal(report.raster["encoder"], spikes.detach().flatten(1))
    torch.testing.assert_close((model.policy.state_dict(), env.obs_rms.mean), before, rtol=0, atol=0)
    with pytest.raises(ValueError, match="'a' is in fixed_agents"):
        spike_report(model, game, 1, agent="a")


def test_a_stateless_actors_membranes_are_in_the_order_of_its_spikes():
    neurons = {"reset_mechanism": "none", "threshold": 0.5}
    model = PPO(PopSANPolicy, Noise(), policy_kwargs={"net_arch": [8], "core_kwargs": neurons}, device="cpu")
    report = spike_report(model, Noise(length=6), 1)
    for layer in ("layer_0", "decoder"):
        assert report.raster[layer].any()
        np.testing.assert_array_equal(report.membranes[layer] > 0.5, report.raster[layer])


def test_the_text_shows_a_loss_as_a_loss():
    """The counts are those of `test_counts_equal_those_by_formula`."""
    ratio = (4.6 * (14 + 8 + 4) + 0.9 * (15.75 + 12)) / (4.6 * (3 * 4 + 4 * 2))
    text = str(spike_report(wired_model(), Constant()))
    assert f"which is {ratio:.2f} times the 0.09 nJ of a dense 3-4-2 MLP" in text


@pytest.mark.slow
def test_the_raster_shows_the_spikes(tmp_path):
    report = spike_report(wired_model(), Constant())
    (panel,) = report.plot(tmp_path / "raster.png").axes
    np.testing.assert_array_equal(panel.images[0].get_array().T, report.raster["layer_0"])
    assert (tmp_path / "raster.png").read_bytes().startswith(b"\x89PNG")


def test_a_model_without_spikes_is_refused():
    with pytest.raises(ValueError, match=r"needs a spiking actor.*SpikingPolicy"):
        spike_report(PPO("MlpPolicy", Constant()), Constant())


def test_parameters_state_and_reads_equal_those_by_formula():
    report = spike_report(wired_model(), Constant())
    assert report.n_parameters == (3 * 4 + 4) + 4 * 4 + (4 * 2 + 2) + 2  # The last are the readout's decays.
    assert report.state_bytes == 4 * (4 + 4 + 2)
    assert report.weights_read == pytest.approx(report.accumulates + report.multiply_accumulates)
    assert "hypothetical" in str(report) and report.baseline_energy_pj is None


@pytest.mark.parametrize(("kind", "products"), [("threshold", 1), ("current", 2)])
def test_adaptation_is_charged(kind, products):
    options = {"core_kwargs": {"adaptation": kind, "weight_bits": 8}, "net_arch": [5], "ticks": 3}
    report = spike_report(StatefulPPO(SpikingPolicy, Constant(), policy_kwargs=options), Constant())
    others = 0.9 * report.accumulates + 4.6 * (report.multiply_accumulates + report.neuron_updates)
    assert report.energy_pj - others == pytest.approx(4.6 * products * 5 * 3) and "other" not in report.operations


@pytest.mark.parametrize(
    ("algorithm", "policy", "options", "products"),
    [  # Two of the three features are not zero, and a state is zero at the first of four steps.
        (StatefulPPO, "RecurrentPolicy", {"core": "gru", "lstm_hidden_size": 8}, 2 * 24 + 8 * 24 * 3 / 4 + 24 + 8 * 2),
        (StatefulPPO, "MlpLstmPolicy", {"lstm_hidden_size": 4}, 2 * 16 + 4 * 16 * 3 / 4 + 12 + 4 * 2),
        (StatefulPPO, "MlpPolicy", {"net_arch": [5]}, 2 * 5 + 5 * 2),
        (MADDPG, "MlpPolicy", {"net_arch": [5]}, 2 * 5 + 5 * 2),
        (PPO, "MlpPolicy", {"net_arch": [5]}, 2 * 5 + 5 * 2),
        (DQN, "MlpPolicy", {"net_arch": [5], "activation_fn": nn.Tanh}, 2 * 5 + 5 * 2),
    ],
)
def test_a_baseline_is_counted_by_the_same_rules(algorithm, policy, options, products):
    baseline = algorithm(policy, Constant(), policy_kwargs={"net_arch": []} | options)
    report = spike_report(wired_model(), Constant(), baseline=baseline)
    assert report.baseline_energy_pj == pytest.approx(4.6 * products) and report.baseline_return == 4
    assert "the baseline's is 4" in str(report) and "hypothetical" not in str(report)


@pytest.mark.parametrize("algorithm", [SAC, PPO, StatefulPPO])
@pytest.mark.parametrize("use_sde", [False, True])
def test_a_baseline_is_not_charged_for_exploring(algorithm, use_sde):
    env = Noise(action_space=spaces.Box(-1, 1, (2,)))
    settings = {"buffer_size": 8} if algorithm is SAC else {}
    layers = {"net_arch": [5], "activation_fn": nn.Tanh}
    baseline = algorithm("MlpPolicy", env, use_sde=use_sde, policy_kwargs=layers, **settings)
    report = spike_report(PPO(PopSANPolicy, env), env, baseline=baseline)
    assert report.baseline_energy_pj == pytest.approx(4.6 * (3 * 5 + 5 * 2))


@pytest.mark.parametrize("algorithm", [StatefulPPO, StatefulDQN])
def test_a_box_of_0s_and_1s_stays_sparse_under_recommended(algorithm):
    def flags():
        return Noise(spaces.Box(0, 1, (40,), np.int8))

    settings = {"n_steps": 16} if algorithm is StatefulPPO else {"learning_starts": 16}
    model = algorithm.recommended("SpikingPolicy", flags, 1, **settings).learn(48)
    assert model.policy.normalizer.parts[0].count > 0 and spike_report(model, flags()).multiply_accumulates == 0


@pytest.mark.parametrize("mean", [None, 0.5])
def test_a_baseline_sees_observations_as_in_its_own_training(mean):
    own, env = DummyVecEnv([Constant]), VecNormalize(DummyVecEnv([Constant]))
    env.obs_rms.mean[:] = 7
    if mean is not None:
        own = VecNormalize(own)
        own.obs_rms.mean[:] = 0.5, 0, 1  # Only the last feature is then not zero.
    report = spike_report(wired_model(), env, baseline=PPO("MlpPolicy", own, policy_kwargs={"net_arch": []}))
    assert report.baseline_energy_pj == pytest.approx(4.6 * 2 * (2 if mean is None else 1))
    assert env.norm_obs and (env.obs_rms.mean == 7).all()


@pytest.mark.parametrize("core", ["spiking", SnnTorchCore])
def test_membranes_are_those_of_the_equations_and_are_drawn_beside_the_spikes(core):
    model = wired_model(core)
    report = spike_report(model, Constant())
    biases = [part.bias for part in model.policy.actor_core.core.modules() if isinstance(part, nn.Linear)]
    first = sum(bias.detach().cpu().numpy() for bias in biases if bias is not None) - np.array([20, 15, 15, 15]) / 1000
    np.testing.assert_allclose(
        report.membranes["layer_0"], [first] + [first + np.array([2, 2, 2, 3]) / 100] * 7, atol=1e-5
    )
    np.testing.assert_array_equal(
        report.plot(membranes=True).axes[1].images[0].get_array().T, report.membranes["layer_0"]
    )


@pytest.mark.slow
def test_each_agent_of_a_team_is_reported_with_its_own_return():
    game = simple_adversary_v3.parallel_env
    model = MADDPG("SpikingPolicy", game(), policy_kwargs={"net_arch": [12, 7]}, buffer_size=100, seed=0)
    baseline = MADDPG("MlpPolicy", game(), policy_kwargs={"net_arch": [6]}, buffer_size=100)
    reports = {agent: spike_report(model, game(), 2, agent=agent, baseline=baseline) for agent in model.agents}
    for agent, report in reports.items():
        n_features = game().observation_space(agent).shape[0]
        assert (report.n_actions, report.n_neurons["encoder"]) == (50, 32 * n_features)
        assert report.operations["core.layers.1.linear"][0] == pytest.approx(report.firing_rates["layer_0"] * 12 * 7)
        assert report.baseline_energy_pj == pytest.approx(4.6 * 6 * (n_features + 5))
    assert reports["adversary_0"].mean_return < 0  # It only ever loses its distance from the goal.
    with pytest.raises(ValueError, match="Choose one with agent="):
        spike_report(model, game())
