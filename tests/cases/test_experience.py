"""What the envs give is what is learned from."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3.common.callbacks import BaseCallback, StopTrainingOnMaxEpisodes
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnvWrapper, VecFrameStack, VecNormalize

from sb3_stateful import MADDPG, MAPPO, MultiAgentEnv, StatefulDQN, StatefulPPO
from tests.algorithms import each_algorithm, noise_for
from tests.cases.tasks import TEAMS, WITH_MASKS, Elimination, LastStepPays, crowd, small
from tests.envs import Counters, Recall


def learned_rewards(model):
    """Those of every stored move, as an update gets them."""
    if hasattr(model, "replay_buffer"):
        batch = model._sample(64)
        return batch.returns[batch.weights > 0].numpy()
    return np.concatenate([rollout.rewards[rollout.played] for rollout in model.last_rollouts()])


@pytest.mark.parametrize(
    "make",
    [
        lambda: make_vec_env(LastStepPays, 1),
        lambda: SyncVectorEnv([LastStepPays], autoreset_mode=AutoresetMode.DISABLED),
        lambda: SyncVectorEnv([LastStepPays]),
    ],
)
@pytest.mark.parametrize("algorithm", [StatefulDQN, MADDPG])
def test_a_step_at_the_time_limit_is_stored_with_the_final_mask(algorithm, make):
    replay = small(algorithm, make(), learning_starts=100).learn(12).replay_buffer
    paid = np.flatnonzero(replay.rewards[0, :, 0])
    assert len(paid) >= 3 and replay.acting[0, paid].all() and replay.truncated[0, paid + 1].all()
    assert (replay.masks[0, paid + 1] == [False, False, False, True]).all()
    assert (replay.observations[None][0, paid + 1] == 3).all()


def test_where_the_final_mask_cannot_be_read_the_last_observation_and_its_mask_stand_in():
    env = SyncVectorEnv([LastStepPays], autoreset_mode=AutoresetMode.SAME_STEP)
    replay = small(StatefulDQN, env, learning_starts=100).learn(12).replay_buffer
    paid = np.flatnonzero(replay.rewards[0, :, 0])
    assert len(paid) == 4 and (replay.masks[0, paid + 1].argmax(1) == replay.observations[None][0, paid + 1, 0]).all()


def test_asking_for_final_masks_leaves_the_envs_as_they_were():
    model = small(StatefulDQN, LastStepPays).learn(12)
    assert not any("step" in vars(env) for env in model.env.envs)


def test_after_an_elimination_the_next_mover_gets_a_fresh_observation_and_mask():
    model = small(MAPPO, lambda: MultiAgentEnv(Elimination())).learn(16)
    last = model.last_rollouts()[model.agents.index("c")]
    assert last.played.sum() == 8 and (last.observations[last.played] == [1, 0, 1]).all()


class Bonus(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        return observations, np.full_like(rewards, 50), dones, infos


@each_algorithm
def test_a_reward_wrapper_outside_vec_normalize_is_learned_from(algorithm):
    model = small(algorithm, Bonus(VecNormalize(make_vec_env(noise_for(algorithm), 2)))).learn(16)
    assert (learned_rewards(model) == 50).all()


@pytest.mark.parametrize("algorithm", TEAMS)
@pytest.mark.parametrize(
    "wrapped",
    [
        lambda make: Bonus(VecNormalize(make_vec_env(make, 2))),
        lambda make: Bonus(make_vec_env(make, 2)),
        lambda make: make_vec_env(lambda: gym.wrappers.TransformReward(make(), lambda reward: 50 * reward), 2),
    ],
)
def test_a_reward_wrapper_around_a_game_is_learned_from_unless_the_shares_cannot_be_told(algorithm, wrapped):
    assert (learned_rewards(small(algorithm, wrapped(crowd((1, 1)))).learn(16)) == 50).all()
    with pytest.raises(ValueError, match="share of the new reward cannot be told"):
        small(algorithm, wrapped(crowd((1, -1)))).learn(16)


class Stop(BaseCallback):
    def _on_step(self):
        return self.n_calls < 3


@each_algorithm
def test_the_step_at_which_a_callback_stops_is_stored(algorithm):
    model = small(algorithm, noise_for(algorithm)).learn(100, Stop())
    stored = model.replay_buffer.size() if hasattr(model, "replay_buffer") else 2 * model.rollout_buffer.pos
    assert stored == model.num_timesteps == 6


def test_a_move_in_a_game_at_which_a_callback_stops_gets_its_reward():
    model = small(MAPPO, crowd((1, 2))).learn(100, Stop())
    model.learn(16, reset_num_timesteps=False)
    assert [set(each.rewards[each.played]) for each in model.last_rollouts()] == [{1}, {2}]


@each_algorithm
def test_max_episodes_counts_no_step_that_only_resets(algorithm):
    model = small(algorithm, SyncVectorEnv([noise_for(algorithm, length=3)] * 4))
    assert len(model.learn(1000, StopTrainingOnMaxEpisodes(5)).ep_info_buffer) == 20


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_max_episodes_works_on_a_tensor_env(mode):
    model = small(StatefulPPO, Counters(4, mode, "info")).learn(1000, StopTrainingOnMaxEpisodes(5))
    assert 20 <= len(model.ep_info_buffer) < 24  # Several envs may end in the last step.


@pytest.mark.parametrize("algorithm", WITH_MASKS)
def test_another_env_is_never_played_with_the_masks_of_the_last(algorithm):
    model = small(algorithm, lambda: Recall("info")).learn(16)
    for seed in range(4):  # Recall raises at an illegal action.
        (env := make_vec_env(lambda: Recall("info"), 2, seed=seed)).reset()
        model.set_env(env, force_reset=False)
        model.learn(8, reset_num_timesteps=False)
    assert model.num_timesteps >= 48


def test_a_replay_of_a_few_rows_trains_on_envs_that_spend_a_step_on_their_reset():
    env = SyncVectorEnv([noise_for(StatefulDQN, length=2)] * 8)
    assert small(StatefulDQN, env, buffer_size=8, train_freq=1).learn(160)._n_updates == 20


@each_algorithm
def test_frames_stacked_after_vec_normalize_are_stored_as_they_were_acted_on(algorithm):
    seen = []

    class Watch(BaseCallback):
        def _on_step(self):
            seen.append(self.model._last_obs[0])
            return True

    env = VecFrameStack(VecNormalize(make_vec_env(noise_for(algorithm, length=20, truncates=True), 2)), 2)
    model = small(algorithm, env).learn(16, Watch())
    is_replay = hasattr(model, "replay_buffer")
    stored = model.replay_buffer.observations[None][0] if is_replay else model.rollout_buffer.observations[:, 0]
    np.testing.assert_array_equal(stored[:8], seen)
    assert model.learn(64, reset_num_timesteps=False)._n_updates > 0


@each_algorithm
def test_a_box_of_integers_is_not_rounded_after_vec_normalize(algorithm):
    make = noise_for(algorithm, gym.spaces.Box(0, 9, (3,), np.int64))
    model = small(algorithm, Bonus(VecNormalize(make_vec_env(make, 2)))).learn(16)
    is_replay = hasattr(model, "replay_buffer")
    assert ((model.replay_buffer.observations[None] if is_replay else model.rollout_buffer.observations) % 1).any()
