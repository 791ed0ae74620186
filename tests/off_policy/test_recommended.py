import pytest
from gymnasium import spaces

from examples.tensor_env import TensorCartPole
from sb3_stateful import StatefulDQN, StatefulSAC, StatefulTD3, evaluate_policy
from tests.envs import Recall


@pytest.mark.parametrize(
    ("algorithm", "policy", "overrides", "updates_per_step"),
    [
        (StatefulSAC, "MlpPolicy", {}, 1),
        (StatefulSAC, "RecurrentPolicy", {"n_envs": 4}, 1),
        (StatefulTD3, "MlpPolicy", {"n_envs": 2, "train_freq": "8"}, 1),
        (StatefulTD3, "SpikingPolicy", {"train_freq": (3, "step")}, 1),
        (StatefulDQN, "MlpPolicy", {"n_envs": 8}, 1 / 4),
        (StatefulDQN, "MlpPolicy", {"train_freq": (8, "step")}, 1 / 4),
        (StatefulDQN, "RecurrentPolicy", {"n_envs": 2}, 1 / 16),
        (StatefulDQN, "SpikingPolicy", {"gradient_steps": 8}, 1 / 2),
    ],
)
@pytest.mark.filterwarnings("error")
def test_the_updates_for_each_step_do_not_depend_on_the_envs(algorithm, policy, overrides, updates_per_step):
    model = algorithm.recommended(policy, Recall if algorithm is StatefulDQN else "Pendulum-v1", **overrides)
    assert model.n_envs == overrides.get("n_envs", 1)
    assert model.gradient_steps / (model.train_freq.frequency * model.n_envs) == updates_per_step


@pytest.mark.parametrize(
    ("algorithm", "policy", "n_envs", "batch_size"),
    [
        (StatefulSAC, "MlpPolicy", 32, 256),
        (StatefulSAC, "MlpPolicy", 128, 1024),
        (StatefulTD3, "RecurrentPolicy", 4096, 2048),
        (StatefulDQN, "MlpPolicy", 512, 512),
    ],
)
def test_very_many_envs_get_larger_updates_and_no_more_of_them(algorithm, policy, n_envs, batch_size):
    envs = TensorCartPole(n_envs, "cpu")
    if algorithm is not StatefulDQN:
        envs.single_action_space = spaces.Box(0, 1)
    model = algorithm.recommended(policy, envs)
    assert (model.train_freq.frequency, model.gradient_steps, model.batch_size) == (1, 32, batch_size)


def test_an_algorithm_for_other_actions_is_named():
    with pytest.raises(ValueError, match="Use StatefulDQN"):
        StatefulSAC.recommended("MlpPolicy", "CartPole-v1")


@pytest.mark.slow
def test_dqn_learns_to_recall_and_its_file_is_enough(tmp_path):
    StatefulDQN.recommended("RecurrentPolicy", Recall, n_envs=4, seed=0).learn(8_000).save(tmp_path / "model")
    assert evaluate_policy(StatefulDQN.load(tmp_path / "model"), Recall(), 100, warn=False)[0] > 0.9
