import numpy as np
import pytest
import torch
from gymnasium import spaces

from sb3_stateful.data.chunks import Chunks
from tests.envs import Noise
from tests.training import collect, logged, small_model, weights


def values_by_hand(policy, observations):
    """The critic's values along one episode."""
    starts = torch.zeros(len(observations), 1)
    return policy.unroll(torch.as_tensor(np.array(observations)), policy.initial_state(1), starts, None).values.detach()


class Recorded(Noise):
    def _observe(self):
        vars(self).setdefault("seen", []).append(super()._observe())
        return self.seen[-1]

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, 1.0, *rest


@pytest.mark.parametrize("truncates", [True, False])
@pytest.mark.parametrize("critic", [{}, {"shared_lstm": True, "enable_critic_lstm": False}])
def test_only_a_time_limit_bootstraps_and_either_ending_resets(truncates, critic):
    model = small_model(lambda: Recorded(length=4, truncates=truncates), n_steps=8, gamma=0.9, policy_kwargs=critic)
    buffer = collect(model)
    for env, seen in enumerate(model.env.get_attr("seen")):
        for episode in range(2):
            values = values_by_hand(model.policy, seen[5 * episode : 5 * episode + 5]).numpy()
            np.testing.assert_allclose(buffer.values[4 * episode : 4 * episode + 4, env], values[:4], atol=1e-6)
            assert buffer.returns[4 * episode + 3, env] == pytest.approx(1 + truncates * 0.9 * values[4], abs=1e-6)


def test_memory_outlasts_chunks_and_rollouts_and_asking_for_values_does_not_advance_it():
    model = small_model(lambda: Recorded(length=1000), 1, n_steps=6, bptt_steps=2)
    values = np.concatenate([collect(model).values[:, 0] for _ in range(3)])
    np.testing.assert_allclose(values, values_by_hand(model.policy, model.env.get_attr("seen")[0][:18]), atol=1e-6)


def test_gradient_travels_at_most_bptt_steps():
    model = small_model(lambda: Noise(length=1000), 1, n_steps=12, bptt_steps=4)
    buffer = collect(model)
    (batch,) = buffer.get()
    batch.observations.requires_grad_()
    output = model.policy.unroll(batch.observations, batch.state, batch.starts, None)
    is_step_7 = (batch.observations == torch.as_tensor(buffer.observations[7])).all(1)
    (output.values + output.distribution.log_prob(batch.actions))[is_step_7].sum().backward()
    assert np.array_equal(batch.observations[batch.observations.grad.any(1)].detach(), buffer.observations[4:8, 0])


@pytest.mark.parametrize(
    ("n_envs", "n_steps", "batch_size", "bptt_steps", "block"),
    [
        (1, 33, 32, None, (32, 1)),
        (3, 10, 8, 4, (4, 2)),
        (5, 7, 21, None, (7, 3)),
        (2, 8, 3, 8, (8, 1)),
        (2, 9, None, 4, (4, 6)),
        (2, 8, 999, None, (8, 2)),
        (1, 1, 1, None, (1, 1)),
    ],
)
def test_an_epoch_counts_each_transition_once_in_blocks_of_one_shape(n_envs, n_steps, batch_size, bptt_steps, block):
    model = small_model(n_envs=n_envs, n_steps=n_steps, batch_size=batch_size, bptt_steps=bptt_steps)
    buffer = collect(model)
    batches = list(Chunks(buffer, batch_size, normalize_advantage=True).epoch())
    assert model.bptt_steps == block[0] and {batch.starts.shape for batch in batches} == {block}
    assert sorted(torch.cat([b.returns[b.weights > 0] for b in batches]).tolist()) == sorted(buffer.returns.ravel())
    for batch in batches:
        counted = batch.weights > 0
        output = model.policy.unroll(batch.observations, batch.state, batch.starts, None)
        torch.testing.assert_close(output.values[counted], batch.old_values[counted])
        assert batch.weights.sum() == pytest.approx(1)
        if counted.sum() > 1:
            assert torch.std_mean(batch.advantages[counted]) == pytest.approx((1, 0), abs=1e-4)
    assert weights(model.learn(2 * n_steps * n_envs)).isfinite().all()


@pytest.mark.parametrize("length", [1, 10**9])
@pytest.mark.parametrize("policy", ["RecurrentPolicy", "SpikingPolicy"])
def test_episodes_of_one_step_and_without_end_both_train(policy, length):
    model = small_model(lambda: Noise(length=length, truncates=True), policy=policy)
    before = weights(model)
    assert logged(model.learn(96), "train/replay_error") < 1e-6
    assert weights(model).isfinite().all() and not weights(model).equal(before)


def test_state_is_stored_only_at_chunk_starts():
    buffer = collect(small_model(lambda: Noise(spaces.Discrete(2)), n_steps=20, bptt_steps=8))
    assert len(buffer.states) == 3
