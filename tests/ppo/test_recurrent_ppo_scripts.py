"""Callbacks, buffers and subclasses that were written for RecurrentPPO."""

from functools import partial

import numpy as np
import pytest
import torch
from sb3_contrib import RecurrentPPO
from sb3_contrib.common.recurrent.buffers import RecurrentRolloutBuffer
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from torch.utils._pytree import tree_leaves, tree_map

from sb3_stateful import RecurrentPolicy, StatefulPPO
from tests.envs import Noise, Recall
from tests.training import assert_close, small_model, weights

CRITICS = [{}, {"enable_critic_lstm": False}, {"enable_critic_lstm": False, "shared_lstm": True}]


def twins(critic):
    """Both always take action 0, and do not learn."""
    make = partial(
        small_model, partial(Noise, truncates=True), 2, "MlpLstmPolicy", policy_kwargs=critic, learning_rate=0
    )
    ours, theirs = make(), make(algorithm=RecurrentPPO)
    theirs.policy.action_net.bias.data[0] = 50
    ours.set_parameters(theirs.get_parameters())
    return ours, theirs


class Snapshots(BaseCallback):
    LOCALS = ("n_steps", "n_rollout_steps", "obs_tensor", "episode_starts", "actions", "clipped_actions", "values")
    LOCALS += ("log_probs", "lstm_states", "new_obs", "rewards", "dones")

    def _on_training_start(self):
        self.seen = []

    def _keep(self, *values):
        attributes = (self.model._last_obs, self.model._last_episode_starts, self.model._last_lstm_states)
        self.seen += tree_leaves(tree_map(lambda x: torch.as_tensor(x).numpy(force=True).copy(), (attributes, values)))

    def _on_rollout_start(self):
        self._keep()

    def _on_step(self):
        assert self.locals["env"] is self.training_env and self.locals["rollout_buffer"] is self.model.rollout_buffer
        self._keep(*(self.locals[name] for name in self.LOCALS), self.model.rollout_buffer.pos)
        return True

    def _on_rollout_end(self):
        self._keep(self.locals["values"], self.locals["dones"], self.model.rollout_buffer.advantages)


@pytest.mark.parametrize("critic", CRITICS, ids=str)
@pytest.mark.slow
def test_a_callback_sees_what_it_sees_under_recurrent_ppo(critic):
    callbacks = Snapshots(), Snapshots()
    for model, callback in zip(twins(critic), callbacks, strict=True):
        model.learn(64, callback)
    for ours, theirs in zip(*(callback.seen for callback in callbacks), strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("critic", CRITICS, ids=str)
def test_the_stock_methods_take_whole_sequences(critic):
    obs, starts, pair = torch.randn(10, 3), (torch.arange(10) == 7).float(), tuple(torch.randn(2, 1, 2, 8))

    def answers(policy):
        distribution, states = policy.get_distribution(obs, pair, starts)
        acted = policy(obs, RNNStates(pair, pair), starts, deterministic=True)
        return tree_leaves([distribution.distribution.logits, states, policy.predict_values(obs, pair, starts), acted])

    for ours, theirs in zip(*(answers(model.policy) for model in twins(critic)), strict=True):
        assert_close(ours.float(), theirs.float())


def test_get_distribution_takes_masks():
    model = small_model(Recall).learn(32)
    masks, (pair, _) = np.arange(6) < [[2], [5]], model._last_lstm_states
    distribution, _ = model.policy.get_distribution(torch.zeros(2, 5), pair, torch.zeros(2), action_masks=masks)
    np.testing.assert_array_equal(distribution.distribution.probs > 0, masks)


def test_a_policy_with_memory_names_evaluate_sequence_if_it_gets_no_state():
    with pytest.raises(ValueError, match="evaluate_sequence"):
        small_model().policy.evaluate_actions(torch.zeros(2, 3), torch.zeros(2))


def test_a_reference_to_the_buffer_stays_the_buffer():
    model = small_model()
    buffer = model.rollout_buffer
    assert model.learn(32).rollout_buffer is buffer and buffer.full


def test_a_stock_buffer_in_the_place_of_ours_is_filled_and_gives_the_same_update():
    expected = weights(small_model(Recall).learn(64))
    model = small_model(Recall)
    spaces, settings = (model.observation_space, model.action_space), {"gae_lambda": 0.95, "n_envs": 2}
    model.rollout_buffer = buffer = RecurrentRolloutBuffer(16, *spaces, (16, 1, 2, 8), **settings)
    # Its own advantages are used, and they round differently.
    torch.testing.assert_close(weights(model.learn(64)), expected, rtol=0, atol=1e-6)
    assert buffer.hidden_states_vf[5].any()


def test_the_advantages_of_a_users_buffer_are_those_that_are_learned_from():
    class Indifferent(RolloutBuffer):
        def compute_returns_and_advantage(self, last_values, dones):
            super().compute_returns_and_advantage(last_values, dones)
            self.advantages[:] = 0

    model = small_model(rollout_buffer_class=Indifferent)
    actor, critic = (layer.weight.clone() for layer in (model.policy.action_net, model.policy.value_net))
    model.learn(32)
    assert torch.equal(model.policy.action_net.weight, actor) and not torch.equal(model.policy.value_net.weight, critic)


@pytest.mark.parametrize("name", ["forward", "evaluate_actions", "predict_values"])
def test_an_override_that_would_not_be_called_is_refused_with_directions(name):
    with pytest.raises(ValueError, match=f"Mine overrides {name}, which this algorithm does not call.*override unroll"):
        small_model(policy=type("Mine", (RecurrentPolicy,), {name: lambda *_: None}))


def test_a_train_that_was_written_for_recurrent_ppo_is_shown_extra_loss():
    with pytest.raises(AttributeError, match="override extra_loss"):
        small_model(algorithm=type("Mine", (StatefulPPO,), {"train": RecurrentPPO.train})).learn(32)
