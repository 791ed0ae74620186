"""What the buffer gives back, in a game whose numbers show where they came from."""

import io
import os
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch.utils._pytree import tree_leaves

from sb3_stateful import MADDPG, MultiAgentEnv
from sb3_stateful.data.replay import ReplayBuffer
from sb3_stateful.data.windows import Sampling, Window
from sb3_stateful.envs.games import Game
from tests.maddpg.games import Clock, Mixed, vectorised

CPU = torch.device("cpu")


def collected(env, steps=30, buffer_size=1000):
    return MADDPG("MlpPolicy", env, buffer_size=buffer_size, train_freq=1, gradient_steps=0, seed=0).learn(steps)


def first_episode(model, n_steps, length=5):
    return model.replay_buffer.batch_at(np.zeros(length, int), np.arange(length), Sampling(n_steps, 0.5, CPU))


@pytest.mark.parametrize(("truncated", "last"), [(["a"], [1, 0]), (["b"], [0, 1]), ([], [0, 0])])
def test_n_step_returns_bootstrap_after_each_agents_own_truncation_and_not_after_termination(truncated, last):
    batch = first_episode(collected(Clock(truncated=truncated)), n_steps=3)
    returns = [1 + 5 + 25, 10 + 50 + 250, 100 + 500 + 2500, 1000 + 5000, 10000]
    assert batch.returns[:, 0].tolist() == [returns, returns]
    assert batch.discounts[:, 0].tolist() == [[1 / 8, 1 / 8, on / 8, on / 4, on / 2] for on in last]
    assert batch.ahead.observations[0, :, :2].tolist() == [[1, 3], [1, 4], [1, 5], [1, 5], [1, 5]]


@pytest.mark.parametrize("truncated", [[], ["a"]])
def test_an_agent_that_leaves_early_is_valued_as_it_ended_while_the_other_goes_on(truncated):
    batch = first_episode(collected(Clock(lives={"a": (0, 2)}, truncated=truncated)), n_steps=3)
    on = len(truncated)
    assert batch.weights[:, 0].tolist() == [[0.5, 0.5, 0, 0, 0], pytest.approx([0.2] * 5)]
    assert batch.returns[:, 0, :2].tolist() == [[6, 10], [6, 10]]
    assert batch.discounts[:, 0, :2].tolist() == [[on / 4, on / 2], [1 / 4, 1 / 2]]
    assert batch.ahead.present[-1, 0, 1].tolist() == [0, 1]
    assert batch.ahead.present[0, 0, 1].tolist() == [on, 1]


def test_a_time_limit_outside_the_game_bootstraps_the_agents_that_were_still_playing():
    env = gym.wrappers.TimeLimit(MultiAgentEnv(Clock(lives={"a": (0, 3)})), 3)
    batch = first_episode(collected(env), n_steps=1, length=3)
    assert batch.discounts[:, 0].tolist() == [[0.5, 0.5, 0], [0.5, 0.5, 0.5]]


@pytest.mark.parametrize("steps", [46, 48, 50, 52])
def test_no_state_or_target_mixes_episodes_when_windows_are_longer_and_cross_the_rings_end(steps):
    lengths = iter([3, 2])
    env = make_vec_env(lambda: MultiAgentEnv(Clock(length=next(lengths), truncated="ab")), 2, seed=0)
    buffer = collected(env, steps, buffer_size=2 * 11).replay_buffer
    batch = buffer.sample(800, Sampling(2, 1.0, CPU, Window(burn_in=3, length=8)))
    episode, step = batch.ahead.observations[..., 0], batch.ahead.observations[..., 1]
    starts, learned = batch.ahead.starts[0], batch.weights[0] > 0

    follows = (episode[1:] == episode[:-1]) & (step[1:] == step[:-1] + 1)
    assert (follows | starts[1:])[2:10][learned].all()
    assert not (follows & starts[1:])[2:10][learned].any()
    rows = 3 + batch.bootstrap_rows
    assert (episode.gather(0, rows) == episode[3:11])[learned].all()
    rewards_between = (10 ** step.gather(0, rows) - 10 ** step[3:11]) / 9
    assert torch.equal(batch.returns[0][learned], rewards_between[learned])
    assert (batch.discounts[0][learned] == 1).all()


def test_every_stored_transition_is_drawn_equally_often_and_stored_once():
    buffer = collected(Clock(length=2), steps=7).replay_buffer
    batch = buffer.sample(21_000, Sampling(1, 0.9, CPU))
    seen, counts = batch.now.observations[0, :, :2].unique(dim=0, return_counts=True)
    assert seen.tolist() == [[1, 0], [1, 1], [2, 0], [2, 1], [3, 0], [3, 1], [4, 0]]
    assert counts.tolist() == pytest.approx([3000] * 7, rel=0.1)
    stored = buffer.observations["floats"]
    stored = stored[stored.any(-1)]
    assert buffer.size() == 7 and len(stored) == len(np.unique(stored, axis=0)) == 7 + 4


@pytest.mark.parametrize("how", ["learn again", "someone else resets the env"])
def test_an_interrupted_episode_is_truncated_where_it_stopped(how):
    model = collected(Clock(length=9), steps=0)
    model.learn(9, callback=lambda *_: model.num_timesteps < 3)
    if how == "someone else resets the env":
        model.get_env().reset()
    model.learn(3, reset_num_timesteps=how == "learn again")
    batch = model.replay_buffer.sample(200, Sampling(2, 1.0, CPU))
    now, ahead = batch.now.observations[0], batch.ahead.observations[0]
    assert len(now[:, 0].unique()) == 2 and torch.equal(now[:, 0], ahead[:, 0])
    assert torch.equal(ahead[:, 1], (now[:, 1] + 2).clamp(max=3)) and batch.discounts.all()


def test_replay_holds_raw_observations_and_normalises_them_as_vec_normalize_would_now():
    env = VecNormalize(vectorised(Clock, 2, truncated="ab"), clip_obs=2.5, norm_reward=False)
    model = collected(env, 60)
    raw = np.zeros((4, env.observation_space.shape[0]), np.float32)
    raw[:, :6] = [[1, step, 1] * 2 for step in range(4)]
    batch = model.replay_buffer.batch_at(np.zeros(4, int), np.arange(4), model._sampling())
    np.testing.assert_array_equal(model.replay_buffer.observations["floats"][0, :4], raw[:, :6])
    np.testing.assert_allclose(batch.now.observations[0].cpu(), env.normalize_obs(raw)[:, :6], atol=1e-3)
    np.testing.assert_allclose(model.replay_buffer.observations["floats"][0, 29, :2], [5, 5], atol=1e-4)


def test_rewards_are_normalised_agent_by_agent_even_where_they_sum_to_zero():
    class ZeroSum(Clock):
        def rewards(self, actions):
            return {"a": (stake := 50 * self.rng.normal()), "b": -stake}

    model = collected(VecNormalize(vectorised(ZeroSum, length=1)), 400)
    returns = model.replay_buffer.sample(2000, model._sampling()).returns
    assert returns.std((1, 2)).tolist() == pytest.approx([1, 1], rel=0.1)


def test_a_buffer_larger_than_the_machine_gets_a_warning(monkeypatch):
    game = Game(MultiAgentEnv(Clock()).team_layout, is_solo=False)
    monkeypatch.setattr(os, "sysconf", {"SC_PAGE_SIZE": 1000, "SC_PHYS_PAGES": 44}.get)
    buffer = ReplayBuffer(1000, game, 1)
    assert sum(array.nbytes for array in tree_leaves(vars(buffer)) if getattr(array, "ndim", 0) == 3) == 44_000
    with pytest.warns(UserWarning, match="Lower buffer_size"):
        ReplayBuffer(1001, game, 1)


@pytest.mark.parametrize("buffer_size", [20, 1000])
def test_a_saved_buffer_gives_the_same_batches(tmp_path, buffer_size):
    model, other = collected(vectorised(Mixed, 2), 34, buffer_size), collected(vectorised(Mixed, 2), 0)
    for path in (tmp_path / "new" / "buffer", io.BytesIO()):
        model.save_replay_buffer(path)
        getattr(path, "seek", int)(0)
        other.load_replay_buffer(path)
        batches = []
        for buffer in (model.replay_buffer, other.replay_buffer):
            np.random.seed(0)
            batches.append(buffer.sample(64, Sampling(2, 0.9, CPU, Window(2, 4))))
        torch.testing.assert_close(*batches, rtol=0, atol=0)
    assert other.learn(10).replay_buffer.size() == (44 if buffer_size == 1000 else pytest.approx(16, abs=2))


def test_a_failed_save_leaves_the_old_buffer(tmp_path, monkeypatch):
    model = collected(Mixed())
    model.save_replay_buffer(tmp_path / "buffer")

    def fill_the_disk(file, **_):
        file.write(b"PK")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        model.learn(10).save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer")
    assert model.replay_buffer.size() == 30 and os.listdir(tmp_path) == ["buffer.pkl"]


def test_a_file_that_is_not_this_models_buffer_gets_a_clear_error_and_changes_nothing(tmp_path):
    model, path = collected(Mixed()), tmp_path / "buffer.pkl"

    def bytes_of(save):
        save(file := io.BytesIO())
        return file.getvalue()

    whole = bytes_of(model.save_replay_buffer)
    flipped = whole[:1200] + bytes([whole[1200] ^ 1]) + whole[1201:]
    damaged = [b"", whole[: len(whole) // 2], whole[:-1], flipped, pickle.dumps([1]), bytes_of(model.save)]
    cases = dict.fromkeys(damaged, "not a whole replay buffer")
    cases[bytes_of(lambda file: np.savez(file, format_version=99))] = "newer release"
    cases[bytes_of(collected(Clock()).save_replay_buffer)] = "another game"
    cases[bytes_of(collected(vectorised(Mixed, 2)).save_replay_buffer)] = "filled by 2 envs"
    for content, message in cases.items():
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            model.load_replay_buffer(path)
        assert model.replay_buffer.size() == 30
