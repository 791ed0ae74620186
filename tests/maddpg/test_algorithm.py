"""What an SB3 user expects of the model."""

import csv

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import TD3
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import VecNormalize

from sb3_stateful import MADDPG, MATD3, EvalCallback, MaskInObservation, MultiAgentEnv, evaluate_policy
from sb3_stateful.cores import check_core
from tests.algorithms import optimizers
from tests.maddpg.games import Clock, Game, Match, Mixed, box, vectorised
from tests.maddpg.test_update import SMALL
from tests.training import logged

BRIEF = {"learning_starts": 10, "train_freq": 5, "batch_size": 8, "buffer_size": 500}


def trained(policy="MlpPolicy", env=None, algorithm=MATD3, steps=22, **options):
    window = {} if policy == "MlpPolicy" else {"bptt_steps": 2, "burn_in": 1}
    options = BRIEF | window | {"policy_kwargs": SMALL[policy], "seed": 0} | options
    return algorithm(policy, Mixed() if env is None else env, **options).learn(steps)


def episode(model, game):
    (observations, infos), state = game.reset(seed=5), None
    while game.agents:
        actions, state = model.predict_agents(observations, infos, state, deterministic=True, agents=game.agents)
        observations, *_, infos = game.step(actions)
    return game.played


@pytest.mark.parametrize("learning_starts", [0, 1000])
@pytest.mark.slow
def test_exploration_covers_each_agents_range_and_never_leaves_it(learning_starts):
    """The game asserts the second part."""
    game = Game({"a": box(1, -3, 5), "b": box(3, -3, 5), "c": spaces.Box(0.1, 0.7, (2, 2), np.float64)})
    trained(env=game, steps=300, learning_starts=learning_starts, gradient_steps=0, action_noise=0.6)
    for agent, space in game.action_spaces.items():
        played, margin = np.array([step[agent] for step in game.played]), 0.03 * (space.high - space.low)
        assert (played.min(0) < space.low + margin).all() and (played.max(0) > space.high - margin).all()


def test_sb3s_noise_goes_to_the_continuous_actions_in_order():
    noise = NormalActionNoise(np.array([2, -2, -2, 2]), np.zeros(4))
    env = vectorised(Mixed, 2)
    trained(env=env, learning_starts=0, action_noise=noise)
    last = env.envs[1].unwrapped.parallel_env.played[-1]
    assert [*last["mover_0"], *last["mover_1"]] == [5, -3, -3, 5]


def test_the_log_has_returns_and_losses_by_agent_and_follows_the_schedule(tmp_path):
    model = MADDPG("MlpPolicy", Clock(lives={"a": (0, 2)}), learning_rate=lambda left: 1e-3 * left, **BRIEF)
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(20, log_interval=1)
    with (tmp_path / "progress.csv").open() as file:
        last = {key: float(value) for key, value in list(csv.DictReader(file))[-1].items()}
    assert [last[f"rollout/{key}"] for key in ("return/a", "return/b", "ep_rew_mean")] == [11, 11111, 5561]
    assert last["train/critic_loss/b"] > last["train/critic_loss/a"] > 0
    assert last["train/actor_loss"] == pytest.approx((last["train/actor_loss/a"] + last["train/actor_loss/b"]) / 2)
    assert last["train/learning_rate"] == pytest.approx(0.25e-3)
    assert [each.param_groups[0]["lr"] for each in optimizers(model)] == pytest.approx([0.125e-3] * 4)


@pytest.mark.slow
def test_callbacks_tensorboard_and_the_progress_bar_work(tmp_path):
    model = MATD3("MlpPolicy", Mixed(), tensorboard_log=str(tmp_path), **BRIEF)
    evaluation = EvalCallback(vectorised(Mixed, 2), eval_freq=10, best_model_save_path=str(tmp_path), verbose=0)
    model.learn(20, [evaluation, CheckpointCallback(20, str(tmp_path), save_replay_buffer=True)], progress_bar=True)
    assert np.isfinite(evaluation.best_mean_reward) and list((tmp_path / "MATD3_1").glob("events*"))
    resumed = MATD3.load(tmp_path / "rl_model_20_steps", Mixed())
    resumed.load_replay_buffer(tmp_path / "rl_model_replay_buffer_20_steps.pkl")
    assert resumed.learn(10, reset_num_timesteps=False).replay_buffer.size() == 29


@pytest.mark.parametrize("policy", SMALL)
@pytest.mark.slow
def test_a_loaded_model_and_a_loaded_policy_act_the_same(policy, tmp_path):
    model = trained(policy, share_parameters=True)
    model.save(tmp_path / "team")
    model.policy.save(tmp_path / "policy.pth")
    loaded = MATD3.load(tmp_path / "team")
    np.testing.assert_equal(episode(loaded, Mixed()), episode(model, Mixed()))
    observation, policy = MultiAgentEnv(Mixed()).reset()[0], type(model.policy).load(tmp_path / "policy.pth")
    np.testing.assert_equal(*(m.predict(observation, deterministic=True) for m in (policy, model)))
    assert MATD3.load(tmp_path / "team", vectorised(Mixed, 3)).learn(30)._n_updates > model._n_updates


def test_a_file_or_an_env_that_does_not_belong_gets_a_clear_error(tmp_path):
    model = trained(env=Game())
    model.save(tmp_path / "team")
    TD3("MlpPolicy", "Pendulum-v1", buffer_size=10, policy_kwargs={"net_arch": [4]}).save(tmp_path / "td3")
    (tmp_path / "half.zip").write_bytes((tmp_path / "team.zip").read_bytes()[:5000])
    renamed = Game({"b": box(1), "a": box(1)})
    for message, attempt in {
        "not a whole saved model": lambda: MATD3.load(tmp_path / "half"),
        "Open it with MATD3.load": lambda: MADDPG.load(tmp_path / "team"),
        "another algorithm": lambda: MATD3.load(tmp_path / "td3"),
        "another game": lambda: MATD3.load(tmp_path / "team", renamed),
        "is another game": lambda: model.set_env(renamed),
        "no env to learn from": lambda: MATD3.load(tmp_path / "team").learn(10),
    }.items():
        with pytest.raises(ValueError, match=message):
            attempt()


def test_a_failed_save_leaves_the_old_model(tmp_path, monkeypatch):
    model = trained()
    model.save(tmp_path / "team")
    monkeypatch.setattr(torch, "save", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.learn(5).save(tmp_path / "team")
    assert MATD3.load(tmp_path / "team").num_timesteps == 25


@pytest.mark.parametrize("policy", SMALL)
def test_predict_agents_plays_as_predict_does_when_agents_die_and_join(policy):
    lives = {"chooser": (0, 2), "mover_1": (2, 5)}
    model, game = trained(policy), Mixed(lives=lives)
    env = MultiAgentEnv(game)
    (observation, _), state = env.reset(seed=5), None
    while game.agents:
        action, state = model.predict(observation, state, deterministic=True)
        observation, *_ = env.step(action)
    np.testing.assert_equal(episode(model, Mixed(lives=lives)), game.played)


def test_predict_resets_only_the_envs_whose_episode_starts():
    model, observations = trained("RecurrentPolicy"), vectorised(Mixed, 3).reset()
    fresh, state = model.predict(observations, deterministic=True)
    second, _ = model.predict(observations, state, [0, 1, 0], deterministic=True)
    assert (second == fresh).all(1).tolist() == [False, True, False]


@pytest.mark.parametrize("policy", SMALL)
def test_one_agents_actor_is_a_plain_core_that_acts_the_same(policy):
    model, game = trained(policy, VecNormalize(vectorised(Mixed, 2))), Mixed()
    actor = model.agent_actor("mover_1")
    check_core(actor)
    own_state, state = actor.initial_state(1), None
    for _ in range(3):
        observations, infos = game.reset()
        actions, state = model.predict_agents(observations, infos, state)
        output, own_state = actor.step(torch.tensor(observations["mover_1"][None], device=model.device), own_state)
        np.testing.assert_allclose(1 + 4 * output[0].tanh().numpy(force=True), actions["mover_1"], atol=1e-5)


@pytest.mark.parametrize(("bias", "fault", "rate"), [(-100, "silent", 0), (100, "saturated", 1)])
@pytest.mark.slow
def test_a_layer_that_never_or_always_fires_is_named_once_with_its_agent(bias, fault, rate):
    options = {"buffer_size": 100, "learning_starts": 10, "batch_size": 32, "bptt_steps": 4, "burn_in": 1}
    model = MADDPG("SpikingPolicy", Mixed(lives={"mover_1": (1, 3)}), policy_kwargs=SMALL["SpikingPolicy"], **options)
    model.policy.of("mover_1").actor_core.core.layers[0].linear.bias.data.fill_(bias)
    with pytest.warns(UserWarning, match=f"'layer_0/mover_1' is {fault}") as caught:
        model.learn(30, log_interval=1)
    assert sum("'layer_0/" in str(warning.message) for warning in caught) == 1
    model.logger.dump = lambda **_: None
    model.dump_logs()
    assert logged(model, "firing_rate/layer_0/mover_1") == pytest.approx(rate)
    assert 0.01 < logged(model, "firing_rate/layer_0/mover_0") < 0.9


class Doors(gym.Env):
    """One step: the right door is the observation. The mask hides one that pays more."""

    observation_space, action_space = spaces.Discrete(2, start=7), spaces.Discrete(3, start=5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.door = int(self.np_random.integers(2))
        return 7 + self.door, {}

    def action_masks(self):
        return [1, 1, 0]

    def step(self, action):
        assert action in (5, 6)
        return 7, float(action == 5 + self.door), True, False, {}


@pytest.mark.parametrize("wrapper", [None, MaskInObservation])
@pytest.mark.slow
def test_a_plain_env_is_a_game_with_one_agent_and_keeps_its_masks(wrapper):
    env = make_vec_env(Doors, 8, seed=0, wrapper_class=wrapper)
    options = {"learning_starts": 80, "logit_penalty": 0.05, "policy_kwargs": {"net_arch": [32, 32]}}
    model = trained(env=env, algorithm=MADDPG, steps=640, train_freq=1, batch_size=32, **options)
    assert model.agents == ["agent"] and evaluate_policy(model, env, 40) == (1, 0)
    observation = env.envs[0].reset()[0]
    assert model.predict(observation, action_masks=[0, 0, 1])[0] == 7


def test_a_plain_env_bootstraps_from_its_final_observation_at_a_time_limit():
    env = VecNormalize(make_vec_env("Pendulum-v1", 2, env_kwargs={"max_episode_steps": 20}))
    buffer = trained(env=env, steps=50).replay_buffer
    assert buffer.truncated[0, :22, 0].nonzero()[0].tolist() == [20]
    seen = buffer.observations[None]
    assert np.abs(seen[:, 20, :2] - seen[:, 19, :2]).max() < 0.4  # a pendulum does not jump


def test_nan_from_a_plain_env_is_stopped_before_it_spoils_the_statistics():
    def make():
        return gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda _: np.nan)

    env = VecNormalize(make_vec_env(make))
    with pytest.raises(ValueError, match="env 0 gave NaN"):
        trained(env=env)
    assert np.isfinite(env.ret_rms.var)


def test_a_large_image_goes_through_a_cnn_as_it_does_in_sb3():
    class Pictures(Doors):
        observation_space = spaces.Box(0, 255, (36, 40, 3), np.uint8)

        def reset(self, **_):
            return self.observation_space.sample(), {}

        def step(self, action):
            return self.observation_space.sample(), 0.0, True, False, {}

    model = trained(env=Pictures(), policy_kwargs={"net_arch": [4], "features_extractor_kwargs": {"features_dim": 6}})
    given, picture = [], Pictures().reset()[0]
    model.policy.features_extractor.cnn.register_forward_pre_hook(lambda _, x: given.extend(x))
    model.predict(picture, action_masks=[1, 1, 0])
    np.testing.assert_allclose(given[0][0].cpu(), picture.transpose(2, 0, 1) / 255, rtol=1e-6)


def test_observations_outside_the_spike_encoders_range_get_a_warning():
    with pytest.warns(UserWarning, match="outside the spike encoder's range"):
        trained("SpikingPolicy", vectorised(Match, offset=50.0), steps=80, gradient_steps=0)


BAD_OPTIONS = {
    "policy must be a policy class or one of": {"policy": "LstmPolicy"},
    "Did you mean 'net_arch'": {"policy_kwargs": {"netarch": [4]}},
    "has no option 'core'": {"policy_kwargs": {"core": "gru"}},
    "'chooser' cannot share parameters with 'mover_0'": {"share_parameters": [["mover_0", "chooser"]]},
    "no agent 'mover'": {"share_parameters": [["mover"]]},
    "list of lists": {"share_parameters": ["mover_0", "mover_1"]},
    "listed twice": {"share_parameters": [["mover_0"], ["mover_0", "mover_1"]]},
    "4 continuous actions": {"action_noise": OrnsteinUhlenbeckActionNoise(np.zeros(7), np.ones(7))},
    "n_steps must be greater than or equal to 1, but got 0": {"n_steps": 0},
    "burn_in": {"burn_in": -1},
    "gamma must be less than or equal to 1, but got 1.5": {"gamma": 1.5},
}


@pytest.mark.parametrize(("message", "options"), BAD_OPTIONS.items())
def test_a_bad_option_gets_an_error_that_names_it(message, options):
    with pytest.raises(ValueError, match=message):
        MADDPG(**{"policy": "MlpPolicy", "env": Mixed(), **BRIEF, **options})


def test_bad_input_to_predict_gets_an_error_that_names_the_remedy():
    model = trained()
    observations, infos = Mixed().reset()
    for message, attempt in {
        "predict_agents": lambda: model.predict(observations),
        "Wrap the game in a MultiAgentEnv": lambda: model.predict(np.zeros(3)),
        "Unpack": lambda: model.predict_agents((observations, infos)),
        "no agent 'stranger'": lambda: model.predict_agents({"stranger": np.zeros(3)}),
        "'chooser' has no legal action": lambda: model.predict_agents(
            observations, {"chooser": {"action_mask": [0] * 4}}
        ),
        "'mover_0''s observation holds nan": lambda: model.predict_agents({"mover_0": [0, np.nan, 0]}, infos),
    }.items():
        with pytest.raises(ValueError, match=message):
            attempt()


def test_predict_agents_needs_the_masks_of_those_agents_that_were_trained_with_some():
    model = trained()
    assert model.policy.masked.tolist() == [False, False, True, True]
    assert list(model.predict_agents({"mover_0": np.zeros(3)})[0]) == ["mover_0"]
    with pytest.raises(ValueError, match="'chooser' was trained with action masks"):
        model.predict_agents({"chooser": np.zeros(2)})


def test_without_agents_all_act_but_those_whose_masks_are_empty():
    model, game = trained(), Mixed(lives={"chooser": (0, 1), "mover_1": (0, 1)})
    observations, infos = game.reset()
    actions, state = model.predict_agents(observations | {"common": 7}, infos)
    observations, *_, infos = game.step(actions)
    assert list(model.predict_agents(observations, infos, state)[0]) == ["mover_0", "mover_1", "dialler"]
    assert list(model.predict_agents(observations, infos, agents=game.agents)[0]) == ["mover_0", "dialler"]
    with pytest.raises(ValueError, match=r"'chooser' has no legal action.*agents=env\.agents"):
        model.predict_agents(observations, infos)


@pytest.mark.slow
def test_long_names_go_by_number_in_the_table_and_in_full_elsewhere(tmp_path, capsys):
    names = ["a" * 23, *(f"the_traffic_light_at_junction_number_{index}" for index in range(2))]
    model = trained("SpikingPolicy", Game(dict.fromkeys(names, box(1))), steps=0)
    model.set_logger(configure(str(tmp_path), ["stdout", "csv"]))
    model.learn(25, log_interval=1)
    table, header = capsys.readouterr().out, (tmp_path / "progress.csv").read_text().partition("\n")[0].split(",")
    assert f"return/{names[0]}" in table and "critic_loss/#2" in table and "layer_0/#1" in table
    assert {f"train/critic_loss/{names[2]}", f"firing_rate/layer_0/{names[1]}"} <= set(header)
    assert "#" not in "".join(header)


def test_a_bare_game_can_be_evaluated():
    callback = EvalCallback(Clock(length=2), eval_freq=5, verbose=0)
    model = trained(env=Clock(length=2), steps=0).learn(5, callback)
    assert evaluate_policy(model, Clock(length=2), 2) == (11, 0) and callback.last_mean_reward == 11


@pytest.mark.slow
def test_training_goes_on_legally_after_an_evaluation_on_its_own_env():
    """The game asserts that each action is legal."""
    model = trained(env=vectorised(Mixed, 2), steps=4, train_freq=2)
    for _ in range(10):
        evaluate_policy(model, model.get_env(), 2)
        model.learn(4, reset_num_timesteps=False)
    assert model.replay_buffer.size() == 44


def test_predict_agents_applies_the_latest_statistics_also_after_a_change_of_env(tmp_path):
    def raw():
        return vectorised(Match, 2, actions={"a": box(1)}, scale=10.0, offset=100.0)

    def action(model):
        return model.predict_agents({"a": np.array([110.0, 100.0])})[0]["a"].item()

    model = trained(env=VecNormalize(raw()))
    expected = action(model)
    model.save(tmp_path / "team")
    assert action(MATD3.load(tmp_path / "team", VecNormalize(raw()))) == expected
    model.learn(4, reset_num_timesteps=False)
    expected = action(model)
    row = model.get_env().normalize_obs(np.float32([110, 100, 1]))
    assert model.predict(np.float32([*row[:2], 1]))[0].item() == pytest.approx(expected, abs=1e-5)
    model.set_env(raw())
    assert action(model) == expected


def test_names_of_any_type_and_an_included_replay_buffer_survive_a_save(tmp_path):
    names = [("red", 0), ("red", 1)]
    model = trained(env=Game(dict.fromkeys(names, box(1))), share_parameters=[names])
    model.save(tmp_path / "team", include=["replay_buffer"])
    loaded = MATD3.load(tmp_path / "team")
    assert loaded.agents == names and len(loaded.policy.groups) == 1
    assert loaded.replay_buffer.size() == 25
    np.testing.assert_equal(loaded.replay_buffer.observations, model.replay_buffer.observations)
    loaded.save(tmp_path / "team")
    assert MATD3.load(tmp_path / "team").replay_buffer.size() == 0


@pytest.mark.slow
def test_noise_may_be_an_array_and_may_be_changed_between_calls():
    game = Game(length=10**6)
    game.observe = lambda agent: np.zeros(3)
    model = trained(env=game, steps=200, learning_starts=0, gradient_steps=0, action_noise=[0.0, 0.2])
    model.action_noise = 0.05
    model.learn(200, reset_num_timesteps=False)
    played = np.array([[step["a"], step["b"]] for step in game.played]).reshape(2, 200, 2)
    np.testing.assert_allclose(played.std(1), [[0, 0.2], [0.05, 0.05]], rtol=0.2, atol=1e-6)
