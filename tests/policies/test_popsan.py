import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_stateful import FiringRateCallback, PopSANPolicy, PopSANSACPolicy, PopSANTD3Policy, SpikingDQNPolicy
from tests.devices import OneDevice
from tests.envs import Noise

BOX, DISCRETE = spaces.Box(-2, 2, (2,)), spaces.Discrete(3)
ON_POLICY, OFF_POLICY = {"n_steps": 8}, {"learning_starts": 8, "batch_size": 16, "train_freq": 1, "buffer_size": 2000}
SETUPS = {
    "ppo": (PPO, PopSANPolicy, BOX, ON_POLICY | {"batch_size": 32, "n_epochs": 2}),
    "ppo-gsde": (PPO, PopSANPolicy, BOX, ON_POLICY | {"batch_size": 32, "n_epochs": 2, "use_sde": True}),
    "a2c": (A2C, PopSANPolicy, DISCRETE, ON_POLICY),
    "td3": (TD3, PopSANTD3Policy, BOX, OFF_POLICY),
    "ddpg": (DDPG, PopSANTD3Policy, BOX, OFF_POLICY),
    "sac": (SAC, PopSANSACPolicy, BOX, OFF_POLICY),
    "sac-gsde": (SAC, PopSANSACPolicy, BOX, OFF_POLICY | {"use_sde": True}),
    "dqn": (DQN, SpikingDQNPolicy, DISCRETE, OFF_POLICY),
}
every_setup = pytest.mark.parametrize("name", SETUPS)
every_policy = pytest.mark.parametrize("name", ["ppo", "td3", "sac", "dqn"])


def make_model(name, observations=None, actions=None, options=None, env=None, **kwargs):
    algorithm, policy, default_actions, settings = SETUPS[name]
    env = env or make_vec_env(lambda: Noise(observations, actions or default_actions), 4, seed=0)
    options = {"net_arch": [16, 16]} | (options or {})
    return algorithm(policy, env, policy_kwargs=options, seed=0, device="cpu", **settings | kwargs)


def act(policy):
    return policy.predict(np.random.default_rng(0).uniform(-2, 2, (100, 3)), deterministic=True)[0]


def test_the_default_actor_follows_the_papers_equations():
    policy = PopSANTD3Policy(spaces.Box(-3, 3, (3,)), spaces.Box(-1, 1, (2,)), lambda _: 0).double()
    actor, x = policy.actor_core, torch.randn(20, 3, dtype=torch.float64)
    synapses = [layer.linear for layer in (*actor.core.layers, *actor.decoder.neurons.layers)]
    assert [linear.weight.shape for linear in synapses] == [(256, 30), (256, 256), (20, 256)]
    intensity = torch.exp(-((x.clamp(-3, 3).unsqueeze(-1) - torch.linspace(-3, 3, 10)) ** 2) / 0.3).flatten(1)
    charge, count, neurons = 0, 0, [(0, 0, 0)] * 3
    for _ in range(5):
        spikes = (charge + intensity > 0.999).double()
        charge = charge + intensity - 0.999 * spikes
        for index, (current, voltage, fired) in enumerate(neurons):
            current = 0.5 * current + synapses[index](spikes)
            voltage = 0.75 * voltage * (1 - fired) + current
            spikes = (voltage > 0.5).double()
            neurons[index] = current, voltage, spikes
        count = count + spikes
    expected = torch.tanh((count.view(20, 2, 10) / 5 * actor.decoder.weight).sum(2) + actor.decoder.bias)
    assert expected.std() > 0.01
    np.testing.assert_allclose(policy.float().predict(x.numpy())[0], expected.detach(), atol=1e-5)


class Sign(gym.Env):
    """One step, which pays 1 for an action with the observation's sign. Any fixed action earns 1/2."""

    observation_space = spaces.Box(-2, 2, (1,))

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = self.np_random.choice([-1, 1])
        return np.float32([self.sign]), {}

    def step(self, action):
        return np.float32([0]), float(np.sum(action) > 0) == (self.sign > 0), True, False, {}


@every_policy
@pytest.mark.slow
def test_the_actor_learns_to_follow_its_input(name):
    env = make_vec_env(lambda: Sign(DISCRETE if name == "dqn" else spaces.Box(-1, 1, (1,))), 4, seed=0)
    off_policy = {} if name == "ppo" else {"learning_starts": 200, "batch_size": 64}
    model = make_model(name, env=env, options={"net_arch": [64]}, learning_rate=3e-3, **off_policy)
    model.policy.actor_core.core.layers[0].linear.weight.data.zero_()  # so that no lucky start passes
    assert evaluate_policy(model.learn(800), env, 32)[0] == 1


@every_setup
def test_every_parameter_trains(name):
    model = make_model(name, options={"core_kwargs": {"learn_beta": True, "learn_threshold": True}})
    trained = {key: value for key, value in model.policy.named_parameters() if "_target" not in key}
    before = copy.deepcopy(trained)
    model.learn(64)
    assert [key for key in trained if torch.equal(trained[key], before[key])] == []


@pytest.mark.parametrize(("name", "network"), [("td3", "actor"), ("ddpg", "actor"), ("dqn", "q_net")])
def test_the_target_network_follows_in_full(name, network):
    schedule = {"target_update_interval": 4} if name == "dqn" else {}
    model = make_model(name, options={"encoder": "rate", "core_kwargs": {"learn_beta": True}}, tau=1, **schedule)
    online, target = getattr(model.policy, network), getattr(model.policy, f"{network}_target")
    x = torch.randn(50, 3)
    at_first = target(x)
    model.learn(64)
    if name == "dqn":  # it updates its target after an env step, not after a gradient step
        model._on_step()
    assert torch.equal(target(x), online(x)) and not torch.equal(target(x), at_first)


@every_setup
@pytest.mark.slow
def test_a_trained_policy_survives_saving_and_copying(name, tmp_path):
    model = make_model(name, options={"encoder": "rate", "ticks": 3, "activation_fn": "elu"}).learn(32)
    expected = act(model)
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    loaded = type(model).load(tmp_path / "model", model.get_env(), device="cpu")
    for other in loaded, type(model.policy).load(tmp_path / "policy", "cpu"), copy.deepcopy(model.policy):
        np.testing.assert_equal(act(other), expected)
    loaded.learn(32)
    assert not np.array_equal(loaded.policy.parameters_to_vector(), model.policy.parameters_to_vector())


@pytest.mark.parametrize(("name", "network"), [("td3", "actor"), ("sac", "actor"), ("dqn", "q_net")])
def test_the_acting_network_can_be_saved_alone(name, network, tmp_path):
    original = getattr(make_model(name, options={"ticks": 3}).policy, network)
    original.save(tmp_path / "network")
    np.testing.assert_equal(act(type(original).load(tmp_path / "network", "cpu")), act(original))


@pytest.mark.parametrize("name", ["a2c", "dqn"])
@pytest.mark.parametrize(
    "spaces_",
    [(None, spaces.Discrete(3, start=1)), (spaces.Dict(cell=spaces.MultiDiscrete([2, 2], start=[0, -1])), None)],
)
def test_a_space_that_sb3_would_count_from_0_is_refused(name, spaces_):
    with pytest.raises(ValueError, match=r"count a discrete space from 0.*start="):
        make_model(name, *spaces_)


@every_policy
def test_a_newer_format_is_refused(name, tmp_path):
    model = make_model(name)
    model.policy.format_version += 1
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="upgrade sb3-stateful"):
        type(model).load(tmp_path / "model")


@every_policy
def test_an_action_does_not_depend_on_the_calls_before_it_or_the_rows_beside_it(name):
    policy, obs = make_model(name).policy, np.random.uniform(-2, 2, (10, 3))
    one_by_one = [policy.predict(row, deterministic=True)[0] for row in obs]
    np.testing.assert_allclose(policy.predict(obs, deterministic=True)[0], one_by_one, atol=1e-6)


@every_policy
def test_every_tensor_follows_the_device(name):
    policy = make_model(name).policy.to("meta")
    with OneDevice():
        obs = torch.empty(4, 3, device="meta")
        output = policy.actor.get_action_dist_params(obs)[0] if name == "sac" else policy._predict(obs, True)
    assert output.is_meta


@pytest.mark.parametrize("actions", [spaces.MultiDiscrete([2, 4]), spaces.MultiBinary(3), spaces.Box(-1, 1, (2, 3))])
def test_ppo_replays_its_own_actions_in_any_space(actions):
    model = make_model("ppo", actions=actions, n_epochs=1).learn(32)
    assert model.logger.name_to_value["train/approx_kl"] < 1e-8
    assert actions.contains(act(model)[0].astype(actions.dtype))


@every_policy
def test_the_extractor_follows_from_the_space(name):
    space = spaces.Dict(view=spaces.Box(0, 255, (1, 36, 36), np.uint8), gear=spaces.Discrete(3))
    model = make_model(name, space, options={"features_extractor_kwargs": {"cnn_output_dim": 8}}).learn(32)
    assert model.policy.actor_core.input_size == 8 + 3
    assert model.action_space.contains(model.predict(space.sample(), deterministic=True)[0])


@every_policy
def test_input_that_misses_the_fields_gets_one_warning(name):
    with pytest.warns(UserWarning, match="outside the spike encoder's range") as caught:
        make_model(name, spaces.Box(10, 20, (3,))).learn(96)
    assert sum("outside" in str(warning.message) for warning in caught) == 1


@every_policy
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tick": 2}, "has no option 'tick'. Did you mean 'ticks'"),
        ({"carry_state": True}, "use SpikingPolicy with StatefulPPO"),
        ({"core_kwargs": {"treshold": 1}}, "Did you mean 'threshold'"),
    ],
)
def test_a_bad_option_is_named(name, options, message):
    with pytest.raises(ValueError, match=message):
        make_model(name, options=options)


@every_policy
def test_the_callback_logs_the_rates_of_the_observations_seen(name):
    same = spaces.Box(1, 1, (3,))
    model = make_model(name, same, learning_rate=0).learn(32, FiringRateCallback(16), log_interval=1000)
    stats = model.policy.actor_core.unroll(torch.ones(1, 1, 3), (), torch.ones(1, 1)).stats
    logged = {key: value for key, value in model.logger.name_to_value.items() if key.startswith("firing_rate/")}
    assert logged == pytest.approx({key.replace("spikes", "firing_rate"): v.mean().item() for key, v in stats.items()})


def test_the_callback_refuses_a_policy_without_spikes():
    with pytest.raises(ValueError, match="needs a spiking actor"):
        A2C("MlpPolicy", Noise(), device="cpu").learn(8, FiringRateCallback())
