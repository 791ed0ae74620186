"""StatefulPPO against the algorithm that it replaces."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from sb3_contrib.ppo_recurrent import CnnLstmPolicy, MlpLstmPolicy, MultiInputLstmPolicy
from stable_baselines3.common.distributions import DiagGaussianDistribution, StateDependentNoiseDistribution

from sb3_stateful import StatefulPPO
from sb3_stateful._options import option_names
from sb3_stateful.envs.local import patched
from sb3_stateful.networks.distributions import Choices
from tests.envs import Noise
from tests.training import assert_close, collect, logged, small_model

BOX, IMAGE = spaces.Box(-1, 1, (2,)), spaces.Box(0, 255, (1, 36, 36), np.uint8)
SETTINGS = {
    "defaults": (None, {}),
    "two layers": (spaces.MultiDiscrete([2, 3]), {"policy_kwargs": {"n_lstm_layers": 2}, "ent_coef": 0.1}),
    "shared": (BOX, {"policy_kwargs": {"shared_lstm": True, "enable_critic_lstm": False}, "ent_coef": 0.1}),
    "no critic lstm": (None, {"policy_kwargs": {"enable_critic_lstm": False}, "normalize_advantage": False}),
    "clipped values": (None, {"clip_range_vf": 0.05, "max_grad_norm": 0.01}),
    "gsde": (BOX, {"use_sde": True}),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_loss_and_gradients_equal_sb3_contribs(name, monkeypatch):
    action_space, options = SETTINGS[name]
    options = {"clip_range": 0.1, "batch_size": 48, "n_epochs": 1, "learning_rate": 0.0, "max_grad_norm": 1e9} | options
    make = partial(small_model, partial(Noise, None, action_space, truncates=True), 3, "MlpLstmPolicy", **options)
    ours, theirs = make(), make(algorithm=RecurrentPPO)
    ours.set_parameters(theirs.get_parameters())

    # The second rollout starts in mid-episode. Both models must find the same one, given the same actions.
    for _ in range(2):
        their_buffer = collect(theirs)
        script = iter(torch.as_tensor(their_buffer.actions))
        for distribution in (Choices, DiagGaussianDistribution, StateDependentNoiseDistribution):
            monkeypatch.setattr(distribution, "sample", lambda _, script=script: next(script))
        with patched(ours.policy.planner, "is_on", False):  # A plan would replay the first action.
            our_buffer = collect(ours)
        monkeypatch.undo()
        for field in ("observations", "episode_starts", "rewards", "values", "log_probs", "advantages", "returns"):
            np.testing.assert_allclose(getattr(our_buffer, field), getattr(their_buffer, field), rtol=1e-4, atol=1e-5)

    for parameter in theirs.policy.parameters():  # so that the ratios are not all 1, and some are clipped
        parameter.data += 0.15 * torch.randn_like(parameter)
    ours.set_parameters(theirs.get_parameters())
    monkeypatch.setattr(np.random, "randint", lambda _: 0)  # sb3-contrib's random cut
    ours.train()
    theirs.train()

    assert 0 < logged(theirs, "train/clip_fraction") < 1
    assert ours.logger.name_to_value.keys() == theirs.logger.name_to_value.keys() | {"train/replay_error"}
    for key, value in theirs.logger.name_to_value.items():
        assert logged(ours, key) == pytest.approx(value, rel=1e-4, abs=1e-5), key
    our_gradients = [parameter.grad for parameter in ours.policy.parameters()]
    for parameter in theirs.policy.parameters():  # loading them as weights pairs each with its counterpart
        parameter.data = parameter.grad
    ours.set_parameters(theirs.get_parameters())
    for our_gradient, their_gradient in zip(our_gradients, ours.policy.parameters(), strict=True):
        assert_close(our_gradient, their_gradient)


def test_arguments_have_the_same_order_and_defaults():
    ours, theirs = (algorithm("MlpLstmPolicy", Noise(), 1e-3, 64) for algorithm in (StatefulPPO, RecurrentPPO))
    plain = [name for name in option_names(RecurrentPPO) if isinstance(vars(theirs).get(name, ()), int | float | None)]
    assert {"n_steps", "batch_size", "gamma"} <= set(plain)
    assert [getattr(ours, name) for name in plain] == [vars(theirs)[name] for name in plain]
    assert option_names(StatefulPPO)[: len(option_names(RecurrentPPO))] == option_names(RecurrentPPO)


@pytest.mark.parametrize(
    ("policy", "space"),
    [
        ("MlpLstmPolicy", BOX),
        (MlpLstmPolicy, IMAGE),
        ("CnnLstmPolicy", IMAGE),
        (CnnLstmPolicy, IMAGE),
        ("MultiInputLstmPolicy", spaces.Dict(image=IMAGE, x=BOX)),
        (MultiInputLstmPolicy, spaces.Dict(x=BOX)),
    ],
)
def test_its_policies_mean_the_same_networks(policy, space):
    ours, theirs = (algorithm(policy, Noise(space)).policy for algorithm in (StatefulPPO, RecurrentPPO))
    assert sorted(p.shape for p in ours.parameters()) == sorted(p.shape for p in theirs.parameters())
    assert [part.shape for part in ours.predict(space.sample())[1]] == [theirs.lstm_hidden_state_shape] * 2


def test_a_subclass_of_its_policy_that_only_sets_options_keeps_its_lstm():
    class Narrow(MlpLstmPolicy):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs, lstm_hidden_size=5)

    assert [part.shape for part in StatefulPPO(Narrow, Noise()).predict(np.zeros(3))[1]] == [(1, 1, 5)] * 2
