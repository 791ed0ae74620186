import copy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from examples.tensor_env import TensorCartPole
from sb3_stateful import StatefulPPO
from tests.envs import Noise

SMALL = {"n_epochs": 1, "policy_kwargs": {"net_arch": [4]}, "seed": 0, "device": "cpu"}


class Tour(gym.Env):
    """Whatever the action, it shows these places in turn, and pays on its third step."""

    places = 0, 1, 0, 2, 1, 3, 4
    observation_space = spaces.Dict(place=spaces.Box(0, 4, (1,)), same=spaces.Discrete(2))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), -4.0 * (self.t == 3), self.t == 6, False, {}

    def observe(self):
        return {"place": np.float32([self.places[self.t]]), "same": 1}


@pytest.mark.parametrize("is_normalized", [False, True])
def test_only_what_is_new_in_its_episode_is_paid_in_units_of_the_largest_reward(is_normalized):
    env = make_vec_env(Tour, 2)
    env = VecNormalize(env, norm_reward=False, norm_obs_keys=["place"]) if is_normalized else env
    model = StatefulPPO("MlpPolicy", env, n_steps=12, novelty_coef=0.25, **SMALL).learn(24)
    first_episode = [0.25, 0, -4 + 1, 0, 1, 0]
    second_episode = [1, 0, -4 + 1, 0, 1, 0]
    np.testing.assert_equal(model.rollout_buffer.rewards.T, [first_episode + second_episode] * 2)
    assert {episode["r"] for episode in model.ep_info_buffer} == {-4}


def test_a_schedule_is_asked_for_the_progress_of_the_update():
    model = StatefulPPO("MlpPolicy", Tour(), n_steps=6, novelty_coef=lambda remaining: remaining, **SMALL).learn(24)
    assert model.rollout_buffer.rewards[0] == 4 * model._current_progress_remaining > 0


@pytest.mark.parametrize("value", [-1.0, np.nan])
def test_a_schedule_that_leaves_the_range_is_named(value):
    with pytest.raises(ValueError, match="novelty_coef must"):
        StatefulPPO("MlpPolicy", Tour(), novelty_coef=lambda _: value, **SMALL).learn(1)


def test_an_env_that_gives_tensors_is_paid_too():
    model = StatefulPPO("MlpPolicy", TensorCartPole(2, "cpu"), n_steps=4, novelty_coef=0.5, **SMALL).learn(8)
    np.testing.assert_equal(model.rollout_buffer.rewards, 1.5)


@pytest.mark.filterwarnings("error")
def test_a_run_that_stops_within_an_episode_goes_on_as_if_it_had_not(tmp_path):
    model = StatefulPPO("MlpPolicy", Tour(), n_steps=3, novelty_coef=lambda _: 0.25, **SMALL).learn(3)
    model.save(tmp_path / "model")
    loaded = StatefulPPO.load(tmp_path / "model", copy.deepcopy(model.env), "cpu", force_reset=False)
    for each in (model, loaded):
        assert each.learn(6, resume=True).rollout_buffer.rewards.ravel().tolist() == [0, 1, 0]


class Corridor(gym.Env):
    """One action in three moves on, and the others go back. Only the far end pays, which chance does not reach."""

    length = 24
    observation_space = spaces.Discrete(length + 1)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.place = self.t = 0
        return 0, {}

    def step(self, action):
        self.t += 1
        self.place = self.place + 1 if action == self.place % 3 else max(self.place - 1, 0)
        return self.place, float(self.place == self.length), self.place == self.length, self.t == 60, {}


@pytest.mark.slow
@pytest.mark.parametrize(("novelty_coef", "score"), [(LinearSchedule(0.005, 0, 0.7), 1), (0, 0)])
def test_it_finds_a_reward_that_is_otherwise_never_met(novelty_coef, score):
    model = StatefulPPO.recommended("MlpPolicy", Corridor, novelty_coef=novelty_coef, seed=0, device="cpu")
    assert np.mean([episode["r"] for episode in model.learn(50_000).ep_info_buffer]) == pytest.approx(score, abs=0.1)


@pytest.mark.parametrize(("dtype", "is_on"), [(np.uint8, True), (np.float32, False)])
def test_recommended_pays_for_novelty_only_in_a_grid_of_symbols(dtype, is_on):
    env = Noise(spaces.Box(0, 255, (5, 5, 3), dtype), spaces.Discrete(3))
    assert bool(StatefulPPO.recommended("MlpPolicy", env).novelty_coef) is is_on
