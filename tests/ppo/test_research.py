"""evaluate_sequence, extra_loss and normalize_observations."""

import io
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from torch import nn

from sb3_stateful import RecurrentPolicy, StatefulPPO
from sb3_stateful.export import export_torch
from tests.algorithms import each_core, tiny
from tests.envs import Noise, Recall
from tests.episodes import predicted, random_episode
from tests.training import assert_close, collect, logged, small_model, weights

BOX = spaces.Box(-20, 30, (2,))


@each_core
def test_a_sequence_gives_the_rollouts_values_and_probabilities_with_gradients(core):
    model = tiny(StatefulPPO, Recall, core)
    buffer, policy = collect(model), model.policy
    arrays = (buffer.observations, buffer.actions[..., 0], buffer.episode_starts, buffer.action_masks)

    def evaluate(steps, state=None):
        obs, actions, starts, masks = (array[steps] for array in arrays)
        return policy.evaluate_sequence(obs.tolist(), actions, state, starts, masks)

    whole = evaluate(slice(None))
    np.testing.assert_allclose(whole.values.detach(), buffer.values, atol=1e-5)
    np.testing.assert_allclose(whole.log_prob.detach(), buffer.log_probs, atol=1e-5)
    np.testing.assert_array_equal(whole.distribution.probs > 0, buffer.action_masks)
    assert_close(evaluate(slice(2, None), evaluate(slice(2)).state).features, whole.features[2:])
    assert bool(whole.stats) == (core in ("spiking", "adaptive", "snntorch"))
    whole.log_prob.sum().backward()
    assert all(weight.grad is not None for weight in policy.actor_core.parameters())


@pytest.mark.parametrize(
    ("space", "settings"),
    [
        (spaces.Discrete(3, start=5), {}),
        (spaces.MultiDiscrete([2, 4], start=[1, -2]), {}),
        (spaces.MultiBinary(3), {}),
        (BOX, {}),
        (BOX, {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
    ],
    ids=str,
)
def test_its_actions_are_the_envs(space, settings):
    observations = spaces.Dict(cell=spaces.Discrete(3), image=spaces.Box(0, 255, (5, 5, 3), np.uint8))
    model = small_model(partial(Noise, observations, space), **settings)
    obs, starts = random_episode(observations, n_steps=6)
    actions = predicted(model, obs, starts)
    output = model.policy.evaluate_sequence(obs, actions, episode_starts=starts)
    np.testing.assert_allclose(output.distribution.mode().detach(), actions, atol=1e-4)
    assert (output.log_prob >= output.distribution.log_prob(output.distribution.sample()) - 1e-6).float().mean() > 0.5
    if space is not BOX:
        assert_close(output.distribution.probs.sum(2), torch.full((6, 3), float(np.size(space.sample()))))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"observations": np.zeros((4, 3))}, r"observations must have the shape \[T, B, 3\].*\[:, None\]"),
        ({"observations": np.full((4, 2, 3), np.nan)}, "observations holds NaN"),
        ({"actions": np.zeros((2, 4))}, r"actions must have the shape \[4, 2\]"),
        ({"actions": np.full((4, 2), 3)}, r"actions holds a value outside Discrete\(3\)"),
        ({"episode_starts": np.zeros(4)}, r"episode_starts must have the shape \[4, 2\]"),
        ({"action_masks": np.ones((4, 3))}, r"action_masks must have the shape \[4, 2, width\]"),
        ({"state": (np.zeros((1, 2, 8)),) * 2}, "That of predict lacks"),
    ],
)
def test_bad_input_to_evaluate_sequence_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        small_model().policy.evaluate_sequence(**{"observations": np.zeros((4, 2, 3))} | arguments)


def test_an_extra_loss_equal_to_the_entropy_bonus_trains_as_that_does_and_is_logged():
    class Curious(StatefulPPO):
        def extra_loss(self, batch, output):
            again = self.policy.evaluate_sequence(batch.observations, batch.actions, None, None, batch.action_masks)
            assert again.log_prob.shape == output.log_prob.shape == batch.episode_starts.shape == batch.returns.shape
            return -0.3 * (output.distribution.entropy() * batch.weights).sum()

    settings = {"env": Recall, "bptt_steps": 5, "learning_rate": 0.01}
    ours, expected = (
        small_model(algorithm=Curious, **settings).learn(32),
        small_model(ent_coef=0.3, **settings).learn(32),
    )
    assert_close(weights(ours), weights(expected))
    assert logged(ours, "train/extra_loss") == pytest.approx(0.3 * logged(expected, "train/entropy_loss"), rel=1e-4)
    assert logged(ours, "train/loss") == pytest.approx(logged(expected, "train/loss"), rel=1e-4)


class WithPredictor(RecurrentPolicy):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.predictor = nn.Linear(8, 3)


class Reconstructing(StatefulPPO):
    def _setup_model(self):
        super()._setup_model()
        if not hasattr(self.policy, "predictor"):
            self.policy.predictor = nn.Linear(8, 3)

    def extra_loss(self, batch, output):
        errors = self.policy.predictor(output.features) - batch.observations
        return (errors.square().mean(2) * batch.weights).sum()


@pytest.mark.parametrize("policy", [RecurrentPolicy, WithPredictor])
@pytest.mark.slow
def test_a_subclasss_layer_is_trained_and_saved_with_its_moments(policy):
    model = small_model(policy=policy, algorithm=Reconstructing)
    before = model.policy.predictor.weight.clone()
    model.learn(32).save(file := io.BytesIO())
    fresh = small_model(policy=policy, algorithm=Reconstructing, seed=1)
    fresh.set_parameters(file)
    for other in (Reconstructing.load(file, Noise(), device="cpu"), fresh):
        weight = other.policy.predictor.weight
        assert torch.equal(weight, model.policy.predictor.weight) and not torch.equal(weight, before)
        assert other.policy.optimizer.state[weight]["step"] == 4
        assert not torch.equal(other.learn(32).policy.predictor.weight, model.policy.predictor.weight)


NAME_IS_TAKEN = pytest.mark.xfail(reason="the policy keeps its own head under this name", strict=True)


@pytest.mark.parametrize("name", ["target", "critics", pytest.param("head", marks=NAME_IS_TAKEN)])
def test_a_users_layer_may_have_a_common_name(name):
    model = small_model()
    layer = nn.Linear(8, 3)
    before = layer.weight.clone()
    setattr(model.policy, name, layer)
    model.extra_loss = lambda batch, output: layer(output.features).square().mean()
    model.learn(32)
    assert not torch.equal(layer.weight, before)


def test_a_head_that_nothing_trains_and_a_loss_that_is_no_scalar_are_named():
    model = small_model()
    model.head, model.extra_loss = nn.Linear(8, 3), lambda batch, output: output.values
    with (
        pytest.warns(UserWarning, match="make it model.policy.head"),
        pytest.raises(ValueError, match=r"batch\.weights"),
    ):
        model.learn(32)


FAR = spaces.Dict(
    far=spaces.Box(500, 600, (2,)),
    fixed=spaces.Box(7, 7, (1,)),
    cell=spaces.Discrete(3),
    action_mask=spaces.Box(1, 1, (3,)),
)
NORMALIZING = {"normalize_observations": True}


def test_the_statistics_are_those_of_all_rollouts_and_replay_stays_exact():
    model, seen = small_model(partial(Noise, FAR), policy_kwargs=NORMALIZING), []
    for _ in range(3):
        seen.append(model.learn(32, reset_num_timesteps=False).rollout_buffer.observations["far"])
        assert logged(model, "train/replay_error") < 1e-6
    rows = np.concatenate(seen).reshape(-1, 2)
    obs = {"far": torch.tensor(rows), "fixed": torch.full((96, 1), 8.0), "cell": torch.ones(96)}
    features = model.policy.actor_features(obs | {"action_mask": torch.ones(96, 3)})
    # A feature that has never varied is measured in its own size.
    expected = np.c_[np.tile([1, 1, 1, 0, 1, 0], (96, 1)), (rows - rows.mean(0)) / rows.std(0), np.full(96, 1 / 7)]
    np.testing.assert_allclose(features, expected[:, [6, 7, 8, 3, 4, 5, 0, 1, 2]], atol=1e-4)


@pytest.mark.slow
def test_the_statistics_are_saved_and_exported():
    model = small_model(partial(Noise, FAR["far"], BOX), policy_kwargs=NORMALIZING | {"ortho_init": False}).learn(32)
    model.save(file := io.BytesIO())
    export_torch(model, program := io.BytesIO())
    obs, starts = random_episode(FAR["far"], n_steps=1)
    expected = predicted(model, obs, starts)
    np.testing.assert_array_equal(predicted(StatefulPPO.load(file, device="cpu"), obs, starts), expected)
    step = torch.export.load(io.BytesIO(program.getvalue())).module()
    np.testing.assert_allclose(
        step(torch.tensor(obs[0]), torch.tensor(starts[0]), torch.zeros(3, 16))[0], expected[0], 1e-3
    )
    assert model.policy.normalizer.parts[0].mean.min() > 500


def test_stock_recurrent_ppo_moves_the_statistics_between_rollouts_and_refuses_to_scale_values():
    make = partial(small_model, policy=RecurrentPolicy, algorithm=RecurrentPPO)
    model = make(policy_kwargs=NORMALIZING).learn(32)
    first = model.rollout_buffer.observations.copy()
    statistics = model.policy.normalizer.parts[0]
    assert statistics.count == 0
    model.learn(32)
    assert statistics.count == len(first) == 32
    np.testing.assert_allclose(statistics.mean, first.mean(0), atol=1e-6)
    np.testing.assert_allclose(statistics.variance, first.var(0), atol=1e-6)
    with pytest.raises(ValueError, match="normalize_values needs StatefulPPO"):
        make(policy_kwargs={"normalize_values": True}).learn(32)
