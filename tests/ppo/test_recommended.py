import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_stateful import PreviousActionReward, RecurrentPolicy, SpikingPolicy, StatefulPPO, evaluate_policy
from sb3_stateful.cores import AttentionCore, MatrixCore
from tests.envs import Noise, Recall
from tests.mappo.games import HiddenCue
from tests.training import assert_close, weights


@pytest.mark.parametrize(
    ("env", "overrides", "sizes"),
    [
        ("CartPole-v1", {}, (16, 128, 256)),
        (Recall, {"n_envs": "4"}, (4, 512, 256)),
        (Recall, {"n_envs": np.int64(128)}, (128, 32, 512)),
        (Recall, {"n_envs": "None", "n_steps": 32}, (16, 32, 64)),
        (Recall, {"n_steps": "512"}, (16, 512, 1024)),
        (Recall, {"n_steps": 512, "batch_size": 128}, (16, 512, 128)),
        (Recall, {"n_envs": 2, "n_steps": 4}, (2, 4, 8)),
        (Recall(), {}, (1, 2048, 256)),
        (make_vec_env(Recall, 2), {"n_envs": 2}, (2, 1024, 256)),
        (gym.make_vec("CartPole-v1", 8), {}, (8, 256, 256)),
    ],
)
def test_the_sizes_follow_the_number_of_envs(env, overrides, sizes):
    model = StatefulPPO.recommended(RecurrentPolicy, env, **overrides)
    assert (model.n_envs, model.n_steps, model.batch_size) == sizes
    assert model.bptt_steps == min(model.n_steps, 128)


@pytest.mark.parametrize(
    ("env", "gamma"),
    [
        (Recall, 0.99),
        ("Pendulum-v1", 0.975),
        (lambda: gym.make("Pendulum-v1", max_episode_steps=10), 0.97),
        (lambda: gym.make("CartPole-v1", max_episode_steps=10), 0.99),
        (lambda: gym.wrappers.TimeLimit(Recall(), 625), 0.992),
        (gym.make_vec("CartPole-v1", 2, max_episode_steps=5000), 0.995),
        (gym.make_vec("Pendulum-v1", 2), 0.975),
    ],
)
def test_the_discount_follows_the_time_limit(env, gamma):
    assert StatefulPPO.recommended("MlpPolicy", env).gamma == gamma


@pytest.mark.parametrize(
    ("env", "overrides", "message"),
    [
        (Recall(), {"n_envs": 4}, "already made"),
        (Recall(), {"env_kwargs": {"delay": 2}}, "env_kwargs .* already made"),
        (Recall(), {"wrapper_class": PreviousActionReward}, "wrapper_class .* already made"),
        (Recall(), {"vec_env_cls": DummyVecEnv}, "vec_env_cls .* already made"),
        (Recall, {"vec_env_cls": DummyVecEnv, "n_workers": 2}, "only one of them"),
        (Recall, {"wrapper_class": [PreviousActionReward]}, "wrapper_class must be a class"),
        (Recall, {"wrapper_class": lambda env: None}, "wrapper_class must make one"),
        (Recall, {"env_kwargs": 3}, "env_kwargs"),
        (Recall, {"env_kwarg": {}}, "mean 'env_kwargs'"),
        (Recall, {"n_steps": 0}, "n_steps"),
        (Recall, {"n_envs": 0}, "n_envs"),
        (HiddenCue, {}, "Use MAPPO"),
        (lambda: make_vec_env(Recall, 2), {}, "must make one Gymnasium env"),
        (Recall, {"n_env": 3}, "mean 'n_envs'"),
        (Recall, {"policy_kwargs": "gru"}, "policy_kwargs"),
        (Recall, {"policy_kwargs": {"core_kwargs": 64}}, "core_kwargs"),
        (Recall, {"policy_kwargs": {"core": "transformer"}}, "attention"),
    ],
)
def test_bad_input_is_named(env, overrides, message):
    with pytest.raises((TypeError, ValueError), match=message):
        StatefulPPO.recommended("RecurrentPolicy", env, **overrides)


@pytest.mark.parametrize(("given", "has_clock"), [({}, True), ({"clock": "off"}, False)])
def test_attention_has_a_clock_unless_it_is_turned_off(given, has_clock):
    model = StatefulPPO.recommended(
        "RecurrentPolicy", Recall, policy_kwargs={"core": "attention", "core_kwargs": given}
    )
    assert any("clock" in name for name in model.policy.state_dict()) == has_clock


def test_an_override_replaces_only_what_it_names_and_only_in_its_own_model():
    options = {"core": AttentionCore, "core_kwargs": {"window": 5}}
    changed = StatefulPPO.recommended("RecurrentPolicy", Recall, gamma=0.5, policy_kwargs=options)
    changed.policy_kwargs["net_arch"].append(3)
    usual = StatefulPPO.recommended("RecurrentPolicy", Recall)
    assert (changed.gamma, changed.policy.actor_core.window, changed.policy.actor_core.output_size) == (0.5, 5, 32)
    assert changed.batch_size == usual.batch_size and changed.policy.normalizer is not None
    assert isinstance(usual.policy.actor_core, MatrixCore) and usual.policy_kwargs["net_arch"] == [64]
    assert options == {"core": AttentionCore, "core_kwargs": {"window": 5}}


@pytest.mark.parametrize(
    ("policy", "options"),
    [
        ("RecurrentPolicy", {"core": "attention", "lstm_hidden_size": 12}),
        ("RecurrentPolicy", {"lstm_hidden_size": 12, "n_lstm_layers": 2}),
        ("MlpLstmPolicy", {"lstm_hidden_size": 12}),
        ("SpikingPolicy", {"net_arch": {"pi": [12], "vf": [4]}}),
        ("SpikingPolicy", {"core_kwargs": {"hidden_size": 12}, "encoder": "rate", "decoder": "population"}),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_width_may_be_given_under_any_of_its_names(policy, options):
    core = StatefulPPO.recommended(policy, Recall, policy_kwargs=options).policy.actor_core
    assert getattr(core, "core", getattr(core, "gru", core)).output_size == 12
    assert policy != "MlpLstmPolicy" or type(core).__name__ == "LSTMCore"


@pytest.mark.parametrize("policy", ["RecurrentPolicy", SpikingPolicy, "MlpPolicy"])
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.slow
def test_the_printed_call_trains_the_same_model(policy, env_id, capsys):
    overrides = {"n_steps": 16, "batch_size": 16, "n_epochs": 1, "seed": 1, "verbose": 1}
    model = StatefulPPO.recommended(policy, env_id, n_envs=2, **overrides)
    call = "StatefulPPO(" + capsys.readouterr().out.partition("StatefulPPO(")[2]
    model.learn(64)
    names = {each.__name__: each for each in (StatefulPPO, SpikingPolicy, LinearSchedule)}
    assert_close(weights(eval(call, names | {"env": make_vec_env(env_id, 2)}).learn(64)), weights(model))


@pytest.mark.parametrize("env", ["Pendulum-v1", lambda g: gym.make("Pendulum-v1", g=g)])
def test_envs_are_made_with_the_given_arguments_wrapper_and_class(env):
    class Mine(DummyVecEnv):
        pass

    making = {"env_kwargs": {"g": 3.0}, "wrapper_class": PreviousActionReward, "vec_env_cls": Mine}
    made = StatefulPPO.recommended("MlpPolicy", env, n_envs=2, n_steps=4, **making).learn(8).get_env()
    assert type(made) is Mine
    assert made.get_attr("g") == [3.0, 3.0]
    assert made.env_is_wrapped(PreviousActionReward) == [True, True]


def test_a_number_for_the_learning_rate_stays_constant():
    model = StatefulPPO.recommended("MlpPolicy", Recall, n_envs=2, n_steps=4, learning_rate=1e-4).learn(32)
    assert model.logger.name_to_value["train/learning_rate"] == 1e-4


def test_a_longer_bptt_steps_gets_a_rollout_that_holds_it():
    model = StatefulPPO.recommended("RecurrentPolicy", Recall, bptt_steps="256")
    assert (model.bptt_steps, model.n_steps) == (256, 256)


def scaled_recall(reward, observation=1.0):
    env = gym.wrappers.TransformReward(Recall(), lambda r: r * reward)
    return gym.wrappers.TransformObservation(env, lambda obs: obs * np.float32(observation), env.observation_space)


@pytest.mark.slow
def test_the_unit_of_the_rewards_changes_nothing_but_the_values():
    small, large = (
        StatefulPPO.recommended("RecurrentPolicy", lambda unit=unit: scaled_recall(unit), n_epochs=1, seed=0).learn(
            3000
        )
        for unit in (1 / 8, 1024)
    )
    for ours, theirs in zip(small.policy.parameters(), large.policy.parameters(), strict=True):
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    np.testing.assert_allclose(small.rollout_buffer.values * 8192, large.rollout_buffer.values, atol=1)


@pytest.mark.slow
def test_a_model_learns_from_tiny_observations_and_then_needs_only_its_own_file(tmp_path):
    model = StatefulPPO.recommended("RecurrentPolicy", lambda: scaled_recall(1000, 1e-4), seed=0)
    model.learn(15_000).save(tmp_path / "model")
    assert evaluate_policy(StatefulPPO.load(tmp_path / "model"), scaled_recall(1, 1e-4), 100)[0] > 0.9


def test_a_key_and_a_ball_in_a_grid_are_far_apart_for_the_network():
    grid = gym.spaces.Box(0, 255, (7, 7, 3), np.uint8)
    policy = StatefulPPO.recommended("RecurrentPolicy", lambda: Noise(grid), n_envs=1, seed=0).policy
    key, ball = policy.actor_features(torch.tensor([5, 6], dtype=torch.uint8).view(2, 1, 1, 1).expand(2, 3, 7, 7))
    assert (key - ball).norm() > key.norm() / 2


def test_images_and_dicts_need_no_other_settings():
    space = gym.spaces.Dict(image=gym.spaces.Box(0, 255, (36, 36, 1), np.uint8), count=gym.spaces.Discrete(3))
    sizes = {"n_envs": 2, "n_steps": 4, "batch_size": 8, "n_epochs": 1}
    model = StatefulPPO.recommended("RecurrentPolicy", lambda: Noise(space), **sizes).learn(16)
    assert model.logger.name_to_value["train/replay_error"] < 1e-5
