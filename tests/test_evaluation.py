from functools import partial

import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common import callbacks, evaluation
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_stateful import EvalCallback, RecurrentPolicy, evaluate_policy
from sb3_stateful._options import option_names
from tests.envs import Noise, Recall
from tests.training import small_model


def test_signatures_extend_sb3s():
    assert option_names(evaluate_policy) == [*option_names(evaluation.evaluate_policy), "use_masking"]
    assert EvalCallback(Noise(), None, None, 7).n_eval_episodes == 7


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("render", "mode"), [(False, "rgb_array"), (True, "human")])
def test_an_env_is_made_from_its_id_and_closed_again(render, mode, monkeypatch):
    closed = []
    monkeypatch.setattr(CartPoleEnv, "render", lambda self: None)
    monkeypatch.setattr(CartPoleEnv, "close", lambda self: closed.append(self.render_mode))
    model = small_model(make_vec_env("CartPole-v1"))
    returns, lengths = evaluate_policy(model, "CartPole-v1", 3, render=render, return_episode_rewards=True)
    assert len(returns) == 3 and returns == lengths
    assert closed == [mode]


def test_without_masks_it_gives_sb3s_results():
    model = small_model(make_vec_env("CartPole-v1"))
    ours, theirs = (
        evaluate(model, make_vec_env("CartPole-v1", 3, seed=5), 7, return_episode_rewards=True)
        for evaluate in (evaluate_policy, evaluation.evaluate_policy)
    )
    assert ours == theirs


@pytest.mark.parametrize(
    "make", [partial(small_model, Recall, 1, RecurrentPolicy, RecurrentPPO), lambda: MaskablePPO("MlpPolicy", Recall())]
)
def test_masks_reach_other_algorithms_that_can_use_them(make):
    model, seen = make(), []
    evaluate_policy(model, Recall("info"), 20, False, callback=lambda local, _: seen.append(local["model"]), warn=False)
    assert seen == [model] * 80


def test_a_model_that_cannot_use_masks_plays_a_masked_env_only_if_told_to():
    evaluate = partial(evaluate_policy, PPO("MlpPolicy", Recall()), Recall(strict=False), 1, warn=False)
    with pytest.raises(ValueError, match=r"PPO\.predict takes none.*use_masking=False"):
        evaluate()
    assert evaluate(use_masking=False)[0] in (0, 1)


def test_the_callback_syncs_normalisation_and_can_stop_training():
    env = VecNormalize(make_vec_env(Recall, 2))
    eval_env = VecNormalize(make_vec_env(Recall, 2))
    eval_env.reset()  # This gives it statistics of its own.
    means = []
    eval_env.normalize_obs = lambda obs, apply=eval_env.normalize_obs: means.append(eval_env.obs_rms.mean) or apply(obs)
    stop = callbacks.StopTrainingOnRewardThreshold(-1)
    model = small_model(env).learn(1000, callback := EvalCallback(eval_env, stop, eval_freq=10, verbose=0))
    assert model.num_timesteps == 20 and callback.model is model
    assert means and all((mean == env.obs_rms.mean).all() for mean in means)


@pytest.mark.parametrize("masks", ["method", "info", "observation"])
def test_training_goes_on_legally_after_an_evaluation_on_its_own_env(masks):
    """The env asserts that each action is legal."""
    model = small_model(partial(Recall, masks), n_steps=2, n_epochs=1).learn(4)
    for _ in range(10):
        evaluate_policy(model, model.get_env(), 2)
        model.learn(4, reset_num_timesteps=False)
        assert model.rollout_buffer.episode_starts[0].all()
    evaluate_policy(model, make_vec_env(partial(Recall, masks)), 2)
    assert not model.learn(4, reset_num_timesteps=False).rollout_buffer.episode_starts[0].any()


def test_the_callback_warns_of_the_training_env():
    model = small_model()
    with pytest.warns(UserWarning, match="got the training env"):
        model.learn(1, EvalCallback(model.get_env()))
