"""Gymnasium's vector envs, SuperSuit's, and VecEnvs that have only what SB3 requires."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import supersuit
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, VecNormalize

from sb3_stateful import MADDPG, MAPPO, EvalCallback, MultiAgentEnv, StatefulDQN, StatefulPPO, evaluate_policy
from tests.algorithms import TAKE_MASKS, each_algorithm, noise_for, tiny, with_algorithms
from tests.envs import MASK_SOURCES, Noise, Recall
from tests.grids import covering
from tests.maddpg.games import Game, Mixed
from tests.training import collect, weights

each_mode = pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.name)


class Ending(Recall):
    """It pays 1 a step. Episodes of 4 steps end in either way, and a final mask allows nothing."""

    def step(self, action):
        obs, _, done, _, info = super().step(action)
        if done:
            self.mask[:] = False
            obs = obs | {"action_mask": 0 * obs["action_mask"]} if isinstance(obs, dict) else obs
            info = {key: 0 * mask for key, mask in info.items()}
        return obs, 1.0, done and self.cue < 2, done and self.cue >= 2, info


def vectorised(make, mode, kind=SyncVectorEnv):
    return kind([make] * 2, autoreset_mode=mode)


@pytest.mark.parametrize(("algorithm", "mode", "masks"), covering(TAKE_MASKS, AutoresetMode, MASK_SOURCES))
def test_masks_and_episode_statistics_are_right_in_every_autoreset_mode(algorithm, mode, masks):
    env = vectorised(lambda: Ending(masks), mode)
    model = tiny(algorithm, env).learn(48)
    assert len(model.ep_info_buffer) >= 8 and {(each["r"], each["l"]) for each in model.ep_info_buffer} == {(4, 4)}
    assert evaluate_policy(model, env, 5, False, return_episode_rewards=True) == ([4] * 5, [4] * 5)
    assert model.learn(16, reset_num_timesteps=False).num_timesteps == 64


@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.DISABLED], ids=lambda mode: mode.name)
@pytest.mark.parametrize("masks", ["method", "info"])
def test_the_rollout_is_that_of_a_dummy_vec_env(mode, masks):
    envs = vectorised(lambda: Ending(masks), mode), make_vec_env(lambda: Ending(masks), 2)
    ours, theirs = (collect(tiny(StatefulPPO, env, n_steps=24)) for env in envs)
    for name in ("observations", "actions", "action_masks", "episode_starts", "rewards", "values", "advantages"):
        np.testing.assert_array_equal(getattr(ours, name), getattr(theirs, name))
    assert 0 < (theirs.rewards != 1).sum() < 12  # Only the time limits are bootstrapped.


def test_a_step_that_only_resets_changes_nothing_in_an_update():
    def trained(spoil):
        model = tiny(StatefulPPO, vectorised(Ending, AutoresetMode.NEXT_STEP), n_steps=20)
        buffer = collect(model)
        assert (buffer.played.T == ([True] * 4 + [False]) * 4).all()
        for column in (buffer.observations, buffer.returns, buffer.advantages, buffer.log_probs):
            column[~buffer.played] += spoil
        model.train()
        return weights(model)

    assert torch.equal(trained(0), trained(3))


def test_advantages_are_those_of_an_env_that_resets_at_once():
    class Alike(Ending):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=3)

        def action_masks(self):
            return np.arange(6) == 0

    envs = vectorised(lambda: Alike(None), AutoresetMode.NEXT_STEP), make_vec_env(lambda: Alike(None), 2)
    slow, quick = (collect(tiny(StatefulPPO, env, n_steps=n)) for env, n in zip(envs, (15, 12), strict=True))
    np.testing.assert_allclose(slow.advantages[slow.played], quick.advantages.ravel(), atol=1e-6)


def test_replay_holds_no_step_that_only_resets():
    replay = tiny(MADDPG, vectorised(lambda: Ending("info"), AutoresetMode.NEXT_STEP)).learn(40).replay_buffer
    assert replay.size() == 32 and (replay.rewards[replay.acting] == 1).all()


@each_mode
def test_a_team_plays_a_vector_env_of_games(mode):
    model = tiny(MADDPG, vectorised(lambda: MultiAgentEnv(Mixed()), mode)).learn(48)
    assert model._n_updates and {each["l"] for each in model.ep_info_buffer} == {5}
    assert len(model._returns.recent) == len(model.ep_info_buffer) == model._episode_num


@each_algorithm
def test_cartpoles_own_vector_env_trains_and_keeps_raw_returns_under_wrappers(algorithm):
    env = vector.NormalizeReward(vector.RecordEpisodeStatistics(gym.make_vec("CartPole-v1", 4)))
    callback = EvalCallback(gym.make_vec("CartPole-v1", 2), eval_freq=32, n_eval_episodes=2, verbose=0)
    model = tiny(algorithm, env).learn(256, callback)
    assert model.ep_info_buffer and all(each["r"] == each["l"] >= 8 for each in model.ep_info_buffer)
    assert callback.last_mean_reward >= 8


@each_mode
@pytest.mark.parametrize("monitor", ["Gymnasium's", "SB3's"])
def test_a_monitor_around_envs_of_unequal_lengths_counts_each_episode_once(mode, monitor):
    env = SyncVectorEnv([partial(Noise, length=length) for length in (3, 4)], autoreset_mode=mode)
    model = tiny(StatefulPPO, vector.RecordEpisodeStatistics(env) if monitor == "Gymnasium's" else env)
    if monitor == "SB3's":
        model.set_env(VecMonitor(model.get_env()))
    assert {each["l"] for each in model.learn(48).ep_info_buffer} == {3, 4}
    assert sorted(evaluate_policy(model, model.get_env(), 4, return_episode_rewards=True)[1]) == [3, 3, 4, 4]


@pytest.mark.slow
def test_envs_in_other_processes_give_the_same_weights():
    envs = [vectorised(Ending, AutoresetMode.NEXT_STEP, kind) for kind in (SyncVectorEnv, AsyncVectorEnv)]
    assert torch.equal(*(weights(tiny(StatefulPPO, env).learn(32)) for env in envs))
    envs[1].close()


def unimplemented():
    raise NotImplementedError


@with_algorithms("stub", [lambda: None, lambda: [None] * 2, unimplemented])
def test_a_vec_env_with_only_the_required_methods_trains(algorithm, stub):
    class Minimal(VecEnv):
        def __init__(self):
            self.inner = make_vec_env(noise_for(algorithm), 2)
            self.num_envs, self.render_mode = 2, None
            self.observation_space, self.action_space = self.inner.observation_space, self.inner.action_space

        def reset(self):
            self.inner.seed(self._seeds[0])
            return self.inner.reset()

        def step_async(self, actions):
            self.inner.step_async(actions)

        def step_wait(self):
            return self.inner.step_wait()

        def env_is_wrapped(self, *_):
            return [True] * 2

        close = get_attr = set_attr = env_method = lambda *_: stub()

    model = tiny(algorithm, Minimal()).learn(32)
    assert torch.equal(weights(model), weights(tiny(algorithm).learn(32)))
    assert len(evaluate_policy(model, model.get_env(), 3, return_episode_rewards=True)[0]) == 3


class Paid(Game):
    metadata, render_mode = {}, None

    def rewards(self, actions):
        return dict.fromkeys(actions, 1.0)


def from_supersuit(**options):
    game = Paid(dict.fromkeys("ab", spaces.Discrete(3)), **options)
    return supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(game), 2, base_class="stable_baselines3")


@pytest.mark.parametrize("algorithm", [StatefulPPO, StatefulDQN])
@pytest.mark.parametrize("masks", ["info", "observation"])
def test_supersuits_env_trains_from_a_seed_with_its_masks_and_statistics(algorithm, masks):
    first, second = (tiny(algorithm, from_supersuit(masks=masks)).learn(64) for _ in range(2))
    assert torch.equal(weights(first), weights(second))
    assert {(each["r"], each["l"]) for each in first.ep_info_buffer} == {(5, 5)}
    assert evaluate_policy(first, from_supersuit(masks=masks), 4) == (5, 0)


@pytest.mark.parametrize("algorithm", [MADDPG, MAPPO])
def test_a_team_refuses_supersuits_env_which_hides_its_agents(algorithm):
    with pytest.raises(ValueError, match="critics could see no other agent"):
        tiny(algorithm, from_supersuit())


@pytest.mark.parametrize("truncated", ["", "ab"])
def test_supersuits_time_limits_are_bootstrapped_under_other_wrappers(truncated):
    env = VecNormalize(from_supersuit(truncated=truncated), norm_reward=False)
    rewards = collect(tiny(StatefulPPO, env)).rewards
    assert (np.delete(rewards, 4, 0) == 1).all() and ((rewards[4] != 1) == bool(truncated)).all()
