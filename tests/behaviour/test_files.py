"""A file holds all that a model needs to act, and no save loses another."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecNormalize
from torch.nn.utils import parametrizations, prune

from sb3_stateful import MADDPG, StatefulDQN, StatefulPPO, StatefulSAC, evaluate_policy
from tests.algorithms import each_algorithm, tiny, with_algorithms
from tests.envs import Noise
from tests.episodes import predicted, random_episode
from tests.maddpg.games import Game, box, play, vectorised
from tests.training import weights


def test_a_replay_buffer_and_a_model_do_not_replace_each_other(tmp_path):
    model, run = tiny(MADDPG).learn(8), tmp_path / "run_0.5"
    model.save(run)
    with pytest.raises(ValueError, match="holds a saved model"):
        model.save_replay_buffer(run)
    assert MADDPG.load(run).num_timesteps == 8
    model.save_replay_buffer(run := tmp_path / "run_0.6")
    with pytest.raises(ValueError, match="holds a replay buffer"):
        model.save(run)


@each_algorithm
def test_a_read_only_file_is_left_untouched(algorithm, tmp_path):
    model, path = tiny(algorithm), tmp_path / "best.zip"
    path.write_text("old")
    path.chmod(0o444)
    for save in (model.save, model.policy.save):
        with pytest.raises(PermissionError, match="read-only"):
            save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


class Far(Noise):
    """Its observations are far from normalised, and its reward is the action."""

    def __init__(self, algorithm):
        actions = spaces.Discrete(50) if algorithm is StatefulDQN else spaces.Box(-1, 1, (1,))
        super().__init__(spaces.Box(50, 60, (2,)), actions, length=3)

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=0)

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(np.sum(action)), *rest


@each_algorithm
def test_a_loaded_model_scores_on_a_bare_env_what_it_did_under_its_statistics(algorithm, tmp_path):
    model = tiny(algorithm, env := VecNormalize(make_vec_env(lambda: Far(algorithm), 2))).learn(32)
    env.training = False
    model.save(tmp_path / "model")
    score, _ = evaluate_policy(algorithm.load(tmp_path / "model"), Monitor(Far(algorithm)), 1)
    unnormalized, _ = evaluate_policy(model.policy, Monitor(Far(algorithm)), 1)
    assert score == pytest.approx(evaluate_policy(model, env, 2)[0], abs=1e-5) != pytest.approx(unnormalized, abs=1e-4)


def far_envs(algorithm):
    return make_vec_env(lambda: Far(algorithm), 2)


def moments(env):
    return [vars(each) for each in (env.obs_rms, env.ret_rms)]


@pytest.mark.parametrize("algorithm", [StatefulPPO, StatefulSAC])
@pytest.mark.parametrize("wrapper", ["none", "new", "used"])
def test_an_env_gets_a_files_statistics_unless_it_is_loaded_onto_with_its_own(algorithm, wrapper, tmp_path):
    def make_env():
        env = far_envs(algorithm) if wrapper == "none" else VecNormalize(far_envs(algorithm), clip_obs=3)
        if wrapper == "used":
            env.reset()
        return env

    trained = VecNormalize(far_envs(algorithm), clip_obs=3)
    tiny(algorithm, trained).learn(16).save(tmp_path / "model")
    env = algorithm.load(tmp_path / "model", make_env()).get_env()
    np.testing.assert_equal(moments(env), moments(make_env() if wrapper == "used" else trained))
    assert env.clip_obs == 3

    model = tiny(algorithm, make_env())
    model.set_parameters(tmp_path / "model")
    np.testing.assert_equal(moments(model.get_env()), moments(trained))
    assert model.learn(16).get_env().obs_rms.count > trained.obs_rms.count


def test_a_loaded_team_scores_on_a_bare_game_what_predict_agents_does(tmp_path):
    class FarGame(Game):
        def observe(self, agent):
            return np.arange(3) + 50 + self.t

        def rewards(self, actions):
            return {agent: float(action[0]) for agent, action in actions.items()}

    actions = {"a": box(1), "b": box(1)}
    tiny(MADDPG, VecNormalize(vectorised(FarGame, 2, actions=actions))).learn(32).save(tmp_path / "team")
    team = MADDPG.load(tmp_path / "team")
    expected = np.mean(list(play(team, FarGame(actions), 1).values()))
    assert evaluate_policy(team, FarGame(actions), 1)[0] == pytest.approx(expected, abs=1e-4)


def pruned(cell, name):
    prune.l1_unstructured(cell, name, 0.5)


@with_algorithms("change", [parametrizations.weight_norm, pruned])
@pytest.mark.slow
def test_a_reparametrised_model_loads_again_and_trains_on(algorithm, change, tmp_path):
    model = tiny(algorithm, lambda: Far(algorithm))
    change(cell := next(each for each in model.policy.modules() if isinstance(each, torch.nn.GRUCell)), "weight_hh")
    optimizers = list(model._optimizers().values())
    known = {weight for each in optimizers for weight in each.param_groups[0]["params"]}
    if new := [weight for weight in cell.parameters() if weight not in known]:
        optimizers[0].add_param_group({"params": new})
    model.learn(16).save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    loaded, episode = (
        algorithm.load(tmp_path / "model", Far(algorithm)),
        random_episode(model.observation_space, n_steps=6),
    )
    for each in (loaded, type(model.policy).load(tmp_path / "policy")):
        np.testing.assert_allclose(predicted(each, *episode), predicted(model, *episode), atol=1e-6)
    assert not torch.equal(weights(loaded.learn(32)), weights(model))


@each_algorithm
def test_the_parameters_of_another_core_are_refused_with_what_the_file_holds(algorithm, tmp_path):
    tiny(algorithm, core="lstm").save(tmp_path / "lstm")
    before = weights(model := tiny(algorithm, core="gru", seed=1))
    with pytest.raises(ValueError, match=r"saved with policy_kwargs=.*'core': 'lstm'.*another network"):
        model.set_parameters(tmp_path / "lstm")
    assert torch.equal(weights(model), before)
