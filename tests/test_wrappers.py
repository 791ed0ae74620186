import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_stateful import MaskInObservation, PreviousActionReward, StatefulPPO, evaluate_policy
from tests.envs import Noise, Recall
from tests.structure.tasks import AnyActions


@pytest.mark.parametrize(
    ("space", "action", "shown"),
    [
        (spaces.Discrete(3), 0, [1, 0, 0]),
        (spaces.Discrete(3), np.array(2, np.int32), [0, 0, 1]),
        (spaces.Discrete(3, start=5), 6, [0, 1, 0]),
        (spaces.MultiDiscrete([2, 3], start=[0, -1]), [1, -1], [0, 1, 1, 0, 0]),
        (spaces.MultiBinary(3), np.array([1.0, 0.0, 1.0]), [1, 0, 1]),
        (spaces.Box(10, 20, (2, 2), np.float64), [[11, 12], [13, 14]], [11, 12, 13, 14]),
    ],
)
def test_action_and_reward_are_shown_and_then_cleared_by_a_reset(space, action, shown):
    env = PreviousActionReward(Noise(action_space=space))
    env.reset(seed=0)
    stepped, reward, *_ = env.step(action)
    fresh, _ = env.reset()
    assert stepped["previous_action"].tolist() == shown
    assert stepped["previous_reward"] == pytest.approx([reward])
    assert not fresh["previous_action"].any() and not fresh["previous_reward"].any()
    assert stepped in env.observation_space and fresh in env.observation_space


def test_dict_observation_keeps_its_keys():
    inner = spaces.Dict(a=spaces.Discrete(9), b=spaces.Box(0, 1, (2,)))
    (plain, _), (obs, _) = Noise(inner).reset(seed=0), PreviousActionReward(Noise(inner)).reset(seed=0)
    np.testing.assert_equal(obs, plain | {"previous_action": np.zeros(3), "previous_reward": np.zeros(1)})


def test_env_that_changes_its_action_in_place_does_not_change_what_is_shown():
    inner = Noise(action_space=spaces.Box(-1, 1, (1,)))
    env = PreviousActionReward(gym.wrappers.TransformAction(inner, lambda a: np.negative(a, out=a), None))
    env.reset(seed=0)
    assert env.step(np.ones(1, np.float32))[0]["previous_action"] == 1


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: PreviousActionReward(Recall("method")),
        lambda: PreviousActionReward(Recall("info")),
        lambda: PreviousActionReward(Recall("observation")),
        lambda: PreviousActionReward(MaskInObservation(Recall("method"))),
        lambda: MaskInObservation(PreviousActionReward(Recall("info"))),
    ],
)
def test_masks_still_reach_the_policy(make_env):
    model = StatefulPPO("RecurrentPolicy", make_env(), n_steps=64, n_epochs=1, policy_kwargs={"lstm_hidden_size": 8})
    masks = model.learn(64).rollout_buffer.action_masks[:, 0]
    assert not masks.all()
    assert np.take_along_axis(masks, model.rollout_buffer.actions[:, 0], 1).all()


class Bandit(gym.Env):
    """Ten pulls of two arms, of which one pays 1. Nothing is observed, so guessing earns 5 and the best is 9.5."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.arm = 0, self.np_random.integers(2)
        return 0, {}

    def step(self, action):
        self.t += 1
        return 0, float(action == self.arm), self.t == 10, False, {}


@pytest.mark.slow
def test_agent_learns_from_what_its_actions_paid():
    env = make_vec_env(lambda: PreviousActionReward(Bandit()), 16, seed=0)
    options = {"core": "gru", "lstm_hidden_size": 16, "activation_fn": "relu"}
    model = StatefulPPO("RecurrentPolicy", env, 1e-2, 10, 80, 4, gamma=0.5, policy_kwargs=options, seed=0)
    assert evaluate_policy(model.learn(4000), env, 100)[0] > 9


def test_wrapping_twice_is_refused():
    with pytest.raises(ValueError, match=r"already holds .*previous_action"):
        PreviousActionReward(PreviousActionReward(Noise()))


def test_the_parts_of_an_action_are_shown_side_by_side_and_a_text_is_refused():
    env = PreviousActionReward(AnyActions(action_space=spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (1,))])))
    env.reset()
    assert env.step((2, np.float32([0.5])))[0]["previous_action"].tolist() == [0, 0, 1, 0.5]
    with pytest.raises(ValueError, match="needs Box, Discrete"):
        PreviousActionReward(Noise(action_space=spaces.Dict(a=spaces.Text(2))))
