import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env

from sb3_stateful import RecurrentPolicy, SpikingPolicy, StatefulPPO
from tests.envs import Noise

SPACE = spaces.Dict(secret=spaces.Box(-1, 1, (2,)), seen=spaces.Box(-1, 1, (3,)))
OPTIONS = {"critic_only_keys": ["secret"], "lstm_hidden_size": 8}


@pytest.mark.parametrize("policy_class", [RecurrentPolicy, SpikingPolicy])
@pytest.mark.parametrize("enable_critic_lstm", [True, False])
def test_only_the_values_depend_on_a_critic_only_key(policy_class, enable_critic_lstm):
    policy = policy_class(SPACE, spaces.Discrete(3), lambda _: 0, enable_critic_lstm=enable_critic_lstm, **OPTIONS)
    seen, secret = torch.randn(2, 8, 3, requires_grad=True)[0], torch.randn(8, 2, requires_grad=True)

    def gradients(of):
        output = policy.unroll({"seen": seen, "secret": secret}, policy.initial_state(2), torch.zeros(4, 2), None)
        return torch.autograd.grad(of(output).sum(), [seen, secret], allow_unused=True)

    of_seen, of_secret = gradients(lambda output: output.distribution.log_prob(torch.zeros(8, dtype=torch.long)))
    assert of_seen.any() and of_secret is None
    assert all(gradient.any() for gradient in gradients(lambda output: output.values))


@pytest.mark.parametrize("algorithm", [StatefulPPO, RecurrentPPO])
def test_loaded_model_acts_the_same_without_the_key(algorithm, tmp_path):
    env = Noise(SPACE, spaces.Box(-1, 1, (2,)))
    model = algorithm(RecurrentPolicy, env, n_steps=16, batch_size=16, n_epochs=1, policy_kwargs=OPTIONS).learn(1)
    model.save(tmp_path / "model")
    obs, loaded = env.reset(seed=0)[0], algorithm.load(tmp_path / "model")
    expected = model.predict(obs, deterministic=True)
    for given in ({"seen": obs["seen"]}, obs | {"secret": np.full(2, np.nan)}):
        np.testing.assert_equal(loaded.predict(given, episode_start=[True], deterministic=True), expected)


class PaysTheSecret(gym.Env):
    observation_space, action_space = SPACE, spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = {"secret": self.np_random.uniform(-1, 1, 2), "seen": np.zeros(3)}
        return self.obs, {}

    def step(self, action):
        return self.obs, self.obs["secret"][0], True, False, {}


def test_critic_learns_a_value_that_only_its_key_reveals():
    env = make_vec_env(PaysTheSecret, 8, seed=0)
    model = StatefulPPO("RecurrentPolicy", env, 1e-2, n_steps=16, policy_kwargs=OPTIONS, seed=0).learn(640)
    assert model.logger.name_to_value["train/explained_variance"] > 0.9


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        (SPACE, {"critic_only_keys": ["secert"]}, r"secert.*keys are \['secret', 'seen'\]"),
        (SPACE, {"critic_only_keys": ["secret", "seen"]}, "some, but not all"),
        (SPACE["seen"], {}, r"secret.*keys are \[\]"),
        (SPACE, {"shared_lstm": True, "enable_critic_lstm": False}, "Use enable_critic_lstm=True"),
    ],
)
def test_keys_that_cannot_be_kept_from_the_actor_are_refused(space, options, message):
    with pytest.raises(ValueError, match=message):
        RecurrentPolicy(space, spaces.Discrete(2), lambda _: 0, **OPTIONS | options)
