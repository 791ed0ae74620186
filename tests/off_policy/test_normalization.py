import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from sb3_stateful import MATD3, StatefulDQN, StatefulSAC, StatefulTD3
from sb3_stateful.networks.q_critic import rows_of
from tests.envs import Noise
from tests.maddpg.games import Match, box

FAR = spaces.Dict(card=spaces.Discrete(3), x=spaces.Box(1000, 1004, (2,)))
SMALL = {"learning_starts": 290, "batch_size": 64, "bptt_steps": 2, "burn_in": 1, "train_freq": 1, "seed": 0}


def noise_for(algorithm):
    return Noise(FAR, None if algorithm is StatefulDQN else spaces.Box(-1, 1, (1,)))


@pytest.mark.parametrize("algorithm", [StatefulDQN, StatefulSAC, StatefulTD3])
@pytest.mark.slow
def test_updates_and_acting_see_a_box_at_mean_0_and_deviation_1(algorithm, tmp_path):
    options = {"normalize_observations": True, "lstm_hidden_size": 4, "net_arch": [4]}
    model = algorithm("RecurrentPolicy", noise_for(algorithm), policy_kwargs=options, **SMALL).learn(300)
    batch = model._sample(2000)
    target = model.policy.target.policy
    networks = [each for policy in (model.policy, target) for each in (policy.actor_network, *policy.critic_networks)]
    for network in networks:
        card, x = network.features(rows_of(batch.now.observations, slice(1, 2))).split([3, 2], 1)
        assert set(card.unique().tolist()) == {0, 1}
        assert x.mean(0).abs().max() < 0.3 and (x.std(0) - 1).abs().max() < 0.2
    model.save(tmp_path / "model")
    observation = {"x": np.float32([1001, 1003]), "card": 1}
    states = [each.predict(observation)[1] for each in (model, algorithm.load(tmp_path / "model"))]
    np.testing.assert_equal(*states)
    assert np.abs(states[0][0]).max() < 0.99


def test_a_team_learns_from_observations_at_mean_0_and_deviation_1_and_acts_on_the_same():
    game = Match({"a": box(1), "b": box(1)}, delay=1, scale=4.0, offset=1000.0)
    options = {"learning_starts": 290, "train_freq": 1, "policy_kwargs": {"normalize_observations": True}, "seed": 0}
    model = MATD3("MlpPolicy", game, **options).learn(300)
    features = model._sample(2000).now.observations[0]
    assert features.mean(0).abs().max() < 0.3 and (features.std(0) - 1).abs().max() < 0.2
    now = model._learners.normalized(model.replay_buffer.batch_at(*np.zeros((2, 1), int), model._sampling())).now
    actions, _ = model.predict_agents({"b": model.replay_buffer.observations["floats"][0, 0, 2:]})
    group = model._learners.groups[1]
    assert actions["b"].item() == pytest.approx(group.replay(group.policy, now).distribution.mode().item(), abs=1e-2)


@pytest.mark.parametrize(
    ("policy", "is_on"), [("MlpPolicy", False), ("RecurrentPolicy", True), ("SpikingPolicy", True)]
)
def test_it_is_on_by_default_only_with_memory(policy, is_on):
    assert (StatefulDQN(policy, gym.make("CartPole-v1")).policy.normalizer is not None) == is_on
