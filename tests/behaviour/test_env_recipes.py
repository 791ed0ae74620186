"""An env's id, or a function that makes it, wherever a trained model takes an env."""

from functools import partial

import gymnasium as gym
import pytest

from sb3_stateful import MAPPO, EvalCallback, StatefulDQN, StatefulPPO, evaluate_agents, evaluate_policy
from tests.maddpg.games import Mixed

short = partial(gym.make, "CartPole-v1", max_episode_steps=3)
shortened = partial(gym.wrappers.TimeLimit, max_episode_steps=3)


@pytest.mark.parametrize("algorithm", [StatefulPPO, StatefulDQN])
@pytest.mark.parametrize("change", [{"env_kwargs": {"max_episode_steps": 3}}, {"wrapper_class": shortened}])
def test_the_id_of_an_env_that_was_changed_is_refused_and_a_function_serves(algorithm, change, tmp_path):
    algorithm.recommended("MlpPolicy", "CartPole-v1", 2, **change).save(tmp_path / "model")
    model = algorithm.load(tmp_path / "model", short)
    assert model.get_env().get_attr("_max_episode_steps") == [3, 3]
    assert evaluate_policy(model, short, 2) == (3, 0)
    for use in (
        partial(algorithm.load, tmp_path / "model"),
        partial(evaluate_policy, model),
        model.set_env,
        lambda env: EvalCallback(env).init_callback(model),
    ):
        with pytest.raises(ValueError, match="which the id alone lacks"):
            use("CartPole-v1")


def test_rendering_changes_no_env():
    model = StatefulPPO.recommended("MlpPolicy", "CartPole-v1", 1, env_kwargs={"render_mode": "rgb_array"})
    assert evaluate_policy(model, "CartPole-v1", 1)[0] > 3


@pytest.mark.filterwarnings("error")
def test_a_callback_takes_a_function_and_the_id_of_an_env_with_images_without_a_warning():
    callback = EvalCallback(short, n_eval_episodes=1, eval_freq=1, verbose=0)
    StatefulPPO("MlpPolicy", short(), n_steps=2, n_epochs=1).learn(2, callback)
    assert callback.last_mean_reward == 3
    grid = "minigrid:MiniGrid-Empty-5x5-v0"
    EvalCallback(grid).init_callback(StatefulPPO.recommended("MlpPolicy", grid, 1))


def test_a_team_takes_a_function_too(tmp_path):
    MAPPO.recommended("MlpPolicy", Mixed, 2).save(tmp_path / "team")
    model = MAPPO.load(tmp_path / "team", Mixed)
    assert model.n_envs == 2
    assert list(evaluate_agents(model, Mixed, 1)) == model.agents


def test_the_printed_call_names_its_classes(capsys):
    StatefulPPO.recommended("MlpPolicy", "minigrid:MiniGrid-Empty-5x5-v0", 1, verbose=1)
    assert "'features_extractor_class': SymbolExtractor," in capsys.readouterr().out
