"""A model acts as it was trained to, or says why it cannot."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_stateful import (
    MADDPG,
    MAPPO,
    MultiAgentEnv,
    PreviousActionReward,
    StatefulDQN,
    StatefulPPO,
    StatefulSAC,
    StatefulTD3,
    evaluate_policy,
)
from tests.algorithms import each_algorithm, noise_for
from tests.cases.tasks import TEAMS, WITH_MASKS, Crowd, crowd, small
from tests.envs import Noise, Recall


@pytest.mark.parametrize("source", ["method", "info"])
@pytest.mark.parametrize("algorithm", WITH_MASKS)
def test_a_model_that_was_trained_with_masks_does_not_act_without(algorithm, source):
    model = small(algorithm, lambda: Recall(source)).learn(16)
    with pytest.raises(ValueError, match="action_masks"):
        model.predict(np.zeros(5, np.float32))
    assert model.predict(np.zeros(5, np.float32), action_masks=np.arange(6) == 4)[0] == 4


@each_algorithm
def test_use_masking_in_so_many_words_needs_a_mask(algorithm):
    model = small(algorithm, noise_for(algorithm))
    with pytest.raises(ValueError, match="use_masking=True, but the env gives no action mask"):
        model.learn(16, use_masking=True)
    assert model.learn(16).learn(16, use_masking=False).num_timesteps == 16


@pytest.mark.parametrize("algorithm", TEAMS)
def test_use_masking_in_so_many_words_needs_a_mask_in_a_game_too(algorithm):
    with pytest.raises(ValueError, match="use_masking=True, but the env gives no action mask"):
        small(algorithm, crowd()).learn(16, use_masking=True)
    masked = spaces.Dict(action_mask=spaces.Box(1, 1, (3,), np.int8))
    assert small(algorithm, crowd(observations=masked)).learn(16, use_masking=True).num_timesteps == 16


@pytest.mark.parametrize("algorithm", WITH_MASKS)
def test_use_masking_false_ignores_the_masks(algorithm):
    with pytest.raises(AssertionError, match="illegal action"):
        small(algorithm, Recall).learn(64, use_masking=False)


@each_algorithm
def test_nan_weights_give_an_error_and_no_action(algorithm):
    model = small(algorithm, noise_for(algorithm), **{"learning_starts": 0} if hasattr(algorithm, "q_net") else {})
    model.policy.action_net.bias.data[-1] = torch.nan
    masks = [0, 1, 1] if isinstance(model.action_space, spaces.Discrete) else None
    with pytest.raises(FloatingPointError, match="NaN"):
        model.predict(np.zeros(3), action_masks=masks)
    with pytest.raises(FloatingPointError, match="NaN"):
        model.learn(16)
    assert not model.env.get_attr("actions")[0]


@pytest.mark.parametrize("algorithm", TEAMS)
def test_the_network_of_a_fixed_agent_never_acts(algorithm):
    model = small(algorithm, crowd(), fixed_agents={"agent_1": lambda observation, info: 2})
    with pytest.raises(ValueError, match="'agent_1' is in fixed_agents"):
        model.predict(model.env.reset())
    assert model.predict_agents(*Crowd().reset())[0]["agent_1"] == 2


class Counter:
    """A player whose move is the number of its earlier moves in this game."""

    def predict(self, observation, state, episode_start, deterministic):
        return state or 0, (state or 0) + 1


@pytest.mark.parametrize("algorithm", TEAMS)
def test_a_fixed_player_has_a_memory_for_each_game(algorithm):
    model = small(algorithm, crowd(actions=spaces.Discrete(4)), fixed_agents={"agent_1": Counter()})
    observations, _ = Crowd().reset()
    states, moves = [None, None], []
    for game in 0, 0, 1, 0, 1:
        actions, states[game] = model.predict_agents(observations, state=states[game])
        moves.append(actions["agent_1"])
    assert moves == [0, 1, 0, 2, 1]
    assert model.learn(32).num_timesteps == 32  # A fifth move in one game would be no action of the space.


def test_dqn_predicts_as_sb3_does():
    model = small(StatefulDQN, Noise)
    greedy, _ = model.predict(np.zeros(3), deterministic=True)
    assert type(greedy) is np.ndarray and greedy.shape == ()
    for rate in 0, 0.6:
        model.exploration_rate = rate
        actions, _ = model.predict(np.zeros((3000, 3)))
        assert (actions != greedy).mean() == pytest.approx(rate * 2 / 3, abs=0.05)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda policy: pickle.loads(pickle.dumps(policy))])
def test_a_copy_of_a_gsde_policy_renews_its_noise(duplicate):
    policy = duplicate(small(StatefulPPO, noise_for(StatefulSAC), use_sde=True).learn(16).policy)
    for n_envs in 2, 2, 1:
        before = policy.predict(np.full((n_envs, 3), 0.1))[0]
        policy.reset_noise(n_envs)
        assert (policy.predict(np.full((n_envs, 3), 0.1))[0] != before).all()


@pytest.mark.parametrize("algorithm", [StatefulPPO, MAPPO])
def test_a_gsde_policy_trains_after_it_first_acted_in_inference_mode(algorithm):
    model = small(algorithm, noise_for(StatefulSAC), use_sde=True)
    with torch.inference_mode():
        model.policy.reset_noise(2)
        model.predict(np.zeros((2, 3)))
    assert model.learn(32)._n_updates == 4


class Pretrained(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.frozen, self.free = nn.Linear(3, 4).requires_grad_(False), nn.Linear(4, 4)
        nn.init.constant_(self.frozen.weight, 0.25)

    def forward(self, observations):
        return self.free(self.frozen(observations))


@each_algorithm
def test_ortho_init_keeps_frozen_weights(algorithm):
    options = {"features_extractor_class": Pretrained, "ortho_init": True}
    extractor = small(algorithm, noise_for(algorithm), policy_kwargs=options).policy.features_extractor
    assert (extractor.frozen.weight == 0.25).all()
    torch.testing.assert_close(extractor.free.weight @ extractor.free.weight.T, 2 * torch.eye(4))


class Narrow(ActorCriticPolicy):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs | {"net_arch": [5], "activation_fn": nn.ELU})


@each_algorithm
def test_a_subclass_of_sb3s_policy_that_only_sets_options_trains(algorithm):
    layers = small(algorithm, noise_for(algorithm), Narrow).learn(16).policy.mlp_extractor.policy_net
    assert layers[0].out_features == 5 and type(layers[1]) is nn.ELU


@each_algorithm
def test_a_subclass_of_sb3s_policy_that_does_more_is_told_what_to_override(algorithm):
    class Overrides(Narrow):
        def _build_mlp_extractor(self): ...

        def evaluate_actions(self): ...

    class AddsLayer(Narrow):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.value_net = nn.Linear(5, 1)

    with pytest.raises(ValueError, match=r"overrides _build_mlp_extractor, evaluate_actions.*override unroll"):
        small(algorithm, noise_for(algorithm), Overrides)
    with pytest.raises(ValueError, match="does more than set options"):
        small(algorithm, noise_for(algorithm), AddsLayer)


TUPLE = spaces.Tuple([spaces.Discrete(4), spaces.Box(0, 1, (2,))])
NESTED = spaces.Dict(hand=TUPLE, table=spaces.Dict(top=spaces.Discrete(3)))


@each_algorithm
@pytest.mark.parametrize(
    ("observations", "wrap"),
    [
        (NESTED, lambda make: make()),
        (spaces.Dict(cell=spaces.Discrete(3)), lambda make: make()),
        (TUPLE, lambda make: make_vec_env(make, 2)),
        (NESTED, lambda make: SyncVectorEnv([make] * 2)),
        (TUPLE, lambda make: make_vec_env(lambda: PreviousActionReward(make()), 2)),
    ],
)
def test_mlp_policy_trains_on_a_dict_a_tuple_or_a_nested_observation(algorithm, observations, wrap):
    make = noise_for(algorithm, observations, truncates=True)
    model = small(algorithm, wrap(make)).learn(32)
    assert model._n_updates and np.isfinite(evaluate_policy(model, wrap(make), 2, warn=False)[0])


def test_predict_takes_a_tuple_as_the_env_gives_it():
    model = StatefulPPO.recommended("MlpPolicy", "Blackjack-v1", n_envs=2, n_steps=8, batch_size=8).learn(16)
    observation, _ = gym.make("Blackjack-v1").reset(seed=0)
    logits = model.policy.evaluate_sequence(tuple(np.array([[part]]) for part in observation)).distribution.probs
    assert model.predict(observation, deterministic=True)[0] == logits.argmax()
    with pytest.raises(ValueError, match=r"\(obs, info\) pair"):
        model.predict((observation, {}))


def test_q_net_is_the_network_that_acts():
    model = small(StatefulDQN, Noise).learn(32)
    observations = torch.randn(20, 3)
    assert (model.q_net(observations).argmax(1).numpy() == model.predict(observations, deterministic=True)[0]).all()
    assert set(model.q_net.parameters()) == set(model.policy.optimizer.param_groups[0]["params"])
    assert model.q_net_target(observations).shape == (20, 3) and not hasattr(model, "actor")


@pytest.mark.parametrize("algorithm", [StatefulSAC, StatefulTD3, MADDPG])
def test_actor_and_critic_are_as_in_sb3(algorithm):
    model = small(algorithm, noise_for(StatefulSAC)).learn(32)
    observations = torch.randn(5, 3)
    actions = model.actor(observations, deterministic=True).detach()
    unscaled = model.policy.unscale_action(actions.numpy())
    np.testing.assert_allclose(unscaled, model.predict(observations, deterministic=True)[0], atol=1e-6)
    values = model.critic(observations, actions)
    assert [each.shape for each in values] == [(5, 1)] * (1 if algorithm is MADDPG else 2)
    expected = model.policy.evaluate_sequence(observations[None], unscaled[None]).values
    torch.testing.assert_close(torch.cat(values, 1).amin(1), expected[0])
    assert set(model.critic.parameters()) == set(model.critic.optimizer.param_groups[0]["params"])


@pytest.mark.parametrize("bootstraps", [True, False])
def test_handle_timeout_termination_says_whether_a_time_limit_bootstraps(bootstraps):
    options = {"handle_timeout_termination": bootstraps}
    model = small(StatefulDQN, lambda: Noise(length=1, truncates=True), replay_buffer_kwargs=options).learn(16)
    assert (model._sample(8).discounts == model.gamma * bootstraps).all()


def test_her_points_to_sb3s_own_algorithms():
    with pytest.raises(ValueError, match="Stable-Baselines3's own SAC, TD3 or DQN"):
        small(StatefulDQN, Noise, replay_buffer_class=HerReplayBuffer)


def test_ppo_does_not_take_a_game_for_one_agent():
    with pytest.raises(ValueError, match="Use MAPPO"):
        small(StatefulPPO, MultiAgentEnv(Crowd()))


@each_algorithm
def test_weights_that_are_assigned_train(algorithm):
    model = small(algorithm, noise_for(algorithm)).learn(32)
    model.policy.load_state_dict(copy.deepcopy(model.policy.state_dict()), assign=True)
    before = {name: each.detach().clone() for name, each in model.policy.named_parameters()}
    model.learn(64)
    assert not [name for name, each in model.policy.named_parameters() if each.equal(before[name])]
