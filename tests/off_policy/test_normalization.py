import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from sb3_stateful import MATD3, StatefulDQN, StatefulSAC, StatefulTD3
from sb3_stateful.export import export_torch
from tests.envs import Noise

FAR = spaces.Dict(x=spaces.Box(1000, 1004, (2,)), card=spaces.Discrete(3))
SMALL = {"learning_starts": 290, "batch_size": 64, "bptt_steps": 2, "burn_in": 1, "train_freq": 1, "seed": 0}


def noise_for(algorithm):
    return Noise(FAR, None if algorithm is StatefulDQN else spaces.Box(-1, 1, (1,)))


@pytest.mark.parametrize("algorithm", [StatefulDQN, StatefulSAC, StatefulTD3, MATD3])
@pytest.mark.slow
def test_updates_acting_and_exports_see_a_box_at_mean_0_and_deviation_1(algorithm, tmp_path):
    options = {"normalize_observations": True, "lstm_hidden_size": 4, "net_arch": [4]}
    model = algorithm("RecurrentPolicy", noise_for(algorithm), policy_kwargs=options, **SMALL).learn(300)
    batch = model._sample(2000)
    for steps in (batch.now, batch.ahead):
        x, card = steps.features[1].split([2, 3], 1)
        assert set(card.unique().tolist()) <= {0, 1}
        x = x[card.any(1)]
        assert x.mean(0).abs().max() < 0.3 and (x.std(0) - 1).abs().max() < 0.2
    model.save(tmp_path / "model")
    observation = {"x": np.float32([1001, 1003]), "card": 1}
    states = [each.predict(observation)[1] for each in (model, algorithm.load(tmp_path / "model"))]
    np.testing.assert_equal(*states)
    assert np.abs(states[0][0]).max() < 0.99
    if algorithm in (StatefulSAC, MATD3):  # One agent and a team are exported by two routes.
        export_torch(model, tmp_path / "actor.pt2")  # This checks the file against predict.


@pytest.mark.parametrize(
    ("policy", "is_on"), [("MlpPolicy", False), ("RecurrentPolicy", True), ("SpikingPolicy", True)]
)
def test_it_is_on_by_default_only_with_memory(policy, is_on):
    assert (StatefulDQN(policy, gym.make("CartPole-v1")).policy.normalizer is not None) == is_on
