"""Values that are known, and tasks that need memory."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from torch.utils._pytree import tree_leaves, tree_map

from sb3_stateful import MADDPG, StatefulDQN, StatefulSAC, StatefulTD3, evaluate_policy
from sb3_stateful.algorithms.dqn import q_losses
from sb3_stateful.diagnostics import speed_report
from tests.algorithms import each_algorithm, noise_for, tiny
from tests.envs import Noise, Recall
from tests.maddpg.games import Game, box
from tests.training import assert_close, in_torch, weights

GAMMA, PAY = 0.8, np.array([0.0, 1.0, 0.0, 0.5])


class Ring(gym.Env):
    """Four places in a ring that never ends but for a time limit. Both legal actions go on, and pay `PAY`.

    The third action is never legal, so only a mask keeps its untrained value out of the targets.
    """

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(3)

    def __init__(self, masks):
        self.info = {"action_mask": np.array([1, 1, 0])} if masks == "info" else {}
        if masks == "method":
            self.action_masks = lambda: [True, True, False]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.t = int(self.np_random.integers(4)), 0
        return self.place, dict(self.info)

    def step(self, action):
        assert action != 2
        reward, self.place, self.t = PAY[self.place], (self.place + 1) % 4, self.t + 1
        return self.place, reward, False, self.t == 5, dict(self.info)


@pytest.mark.slow
@pytest.mark.parametrize(("masks", "n_steps", "double_q"), [("info", 1, False), ("method", 3, True)])
def test_q_converges_to_the_known_values_with_masks_time_limits_and_n_step_returns(masks, n_steps, double_q):
    options = {"gamma": GAMMA, "n_steps": n_steps, "double_q": double_q, "exploration_final_eps": 1, "train_freq": 1}
    options |= {"learning_rate": LinearSchedule(0.05, 0, 1), "target_update_interval": 20, "buffer_size": 2000}
    model = StatefulDQN("MlpPolicy", Ring(masks), policy_kwargs={"net_arch": []}, seed=0, **options)
    for policy in (model.policy, model.policy.target.policy):
        policy.action_net.bias.detach()[2] = 100
    q, _ = model.learn(1200).agent_actor("agent").step(torch.eye(4), ())
    expected = [sum(GAMMA**k * PAY[(place + k) % 4] for k in range(100)) for place in range(4)]
    np.testing.assert_allclose(q[:, :2].detach().T, [expected] * 2, atol=0.02)


def test_double_q_values_the_trained_networks_legal_choice_with_the_target():
    model = StatefulDQN("MlpPolicy", Ring("info"), gamma=0.5, policy_kwargs={"net_arch": []}, buffer_size=99).learn(40)
    for policy, q in ((model.policy, [0.1, 0, 9]), (model.policy.target.policy, [0.2, 0.6, 9])):
        policy.action_net.load_state_dict({"weight": torch.zeros(3, 4), "bias": torch.tensor(q)})
    model.replay_buffer.rewards[:] = 0
    batch = model._sample(16)
    taken = 0.1 * batch.now.encoded[0, :, 0]
    for double_q, value in ((True, 0.2), (False, 0.6)):
        expected = (0.5 * (taken - 0.5 * value).square()).mean()
        (terms,) = q_losses(model._learners, batch, None, double_q, None)
        assert terms["loss"].item() == pytest.approx(expected.item(), 1e-5)


class Sign(gym.Env):
    """Shows a sign, and two steps later pays 1 for an action with that sign. Without memory that earns 1/2."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.sign = 0, self.np_random.choice([-1, 1])
        return np.float32([self.sign, 0]), {}

    def step(self, action):
        self.t += 1
        return np.float32([0, self.t == 2]), float(self.t == 3 and action[0] * self.sign > 0), self.t == 3, False, {}


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "env"), [(StatefulSAC, Sign), (StatefulTD3, Sign), (StatefulDQN, Recall)])
def test_a_cue_is_remembered(algorithm, env):
    options = {"learning_rate": 5e-3, "learning_starts": 400, "batch_size": 96, "bptt_steps": 8, "train_freq": 1}
    options |= {"policy_kwargs": {"core_kwargs": {"hidden_size": 16}, "net_arch": [16]}, "buffer_size": 9000}
    model = algorithm("RecurrentPolicy", make_vec_env(env, 8), seed=0, **options).learn(5000)
    assert evaluate_policy(model, make_vec_env(env, 10), 100)[0] > 0.95


@each_algorithm
@pytest.mark.parametrize("core", ["gru", "spiking"])
def test_a_compiled_update_equals_torchs(algorithm, core):
    sgd = {"optimizer_class": torch.optim.SGD}
    ours = tiny(algorithm, noise_for(algorithm, truncates=True), core, sgd, learning_rate=0.05).learn(40)
    theirs = tiny(algorithm, noise_for(algorithm, truncates=True), core, sgd, learning_rate=0.05)
    assert_close(weights(ours), weights(in_torch(theirs).learn(40)), 1e-5)
    assert speed_report(ours).compiled["update"] and not speed_report(theirs).compiled["update"]


IMAGE = spaces.Box(0, 255, (36, 36, 3), np.uint8)
SMALL_CNN = {"net_arch": [4], "features_extractor_kwargs": {"features_dim": 4}}


@pytest.mark.parametrize("space", [IMAGE, spaces.Dict(a=box(2), b=IMAGE, c=spaces.Discrete(3))], ids=["image", "dict"])
def test_replay_keeps_an_image_once_in_bytes_whatever_the_window(space):
    seen, make = [], noise_for(StatefulSAC, space, length=20)
    short, long = (StatefulSAC("RecurrentPolicy", make(), buffer_size=30, bptt_steps=n, batch_size=n) for n in (2, 64))
    buffer = short.learn(8, lambda shown, _: seen.append(shown["new_obs"]) or True).replay_buffer
    arrays = (tree_leaves(vars(model.replay_buffer)) for model in (short, long))
    sizes = [sum(getattr(array, "nbytes", 0) for array in each) for each in arrays]
    assert sizes[0] == sizes[1] < 1.1 * 30 * 36 * 36 * 3
    replayed = buffer.batch_at(np.zeros(1, int), np.array([5]), short._sampling()._replace(window=None)).now
    np.testing.assert_equal(
        tree_map(lambda part: part[0].numpy(), replayed.observations),
        dict(seen[4]) if isinstance(space, spaces.Dict) else seen[4],
    )


class Screens(Game):
    def observation_space(self, agent):
        return IMAGE

    def observe(self, agent):
        return self.rng.integers(256, size=IMAGE.shape)


@pytest.mark.slow
def test_critics_put_images_through_a_cnn_that_is_trained():
    options = {"policy_kwargs": SMALL_CNN, "buffer_size": 50, "learning_starts": 4, "batch_size": 4, "seed": 0}
    for model, n_cnns in (
        (MADDPG("MlpPolicy", Screens(), **options), 4),
        (StatefulSAC("CnnPolicy", Noise(IMAGE, box(1)), **options), 2),
    ):
        first = [
            each
            for policy in model.policy.groups
            for each in policy.critics.modules()
            if getattr(each, "in_channels", 0) == 3
        ]
        before = [each.weight.clone() for each in first]
        assert len(first) == n_cnns
        stored = model.learn(12).replay_buffer.observations.values()
        assert {each.dtype.name for each in stored if each.size} == {"uint8"}
        assert not any(torch.equal(each.weight, old) for each, old in zip(first, before, strict=True))
