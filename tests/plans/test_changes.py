"""A plan never outlives what it recorded, and the report says what ran."""

import copy
import threading

import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn
from torch.nn.utils import parametrizations, prune

from sb3_stateful import MADDPG, StatefulPPO
from sb3_stateful.diagnostics import speed_report
from tests.algorithms import tiny
from tests.envs import Noise
from tests.training import assert_close, in_torch, small_model, weights

OPTIONS = {"activation_fn": "leakyrelu", "ortho_init": False}


def new_optimizer(model):
    model.policy.optimizer = torch.optim.SGD(model.policy.parameters(), 1)


def new_head(model):
    model.policy.value_net = nn.Linear(8, 1)
    new_optimizer(model)


def new_bias(model):
    """It has one element and the old value, so only its identity tells it from the old one."""
    model.policy.value_net.bias = nn.Parameter(model.policy.value_net.bias.detach().clone())
    new_optimizer(model)


def transpose(weight):
    weight.data = weight.data.T


def cell(model):
    return model.policy.actor_core.layers[0]


def negate_gradient(weight):
    weight.grad.neg_()


def halve(model):
    model.policy.value_net.weight.data = model.policy.value_net.weight.data / 2


KEEP_PLANS = {
    "in place": lambda model: cell(model).weight_hh.data.mul_(3),
    "new memory": lambda model: nn.utils.vector_to_parameters(2 * weights(model), model.policy.parameters()),
    "transposed": lambda model: transpose(model.policy.mlp_extractor.policy_net[0].weight),
    "loaded": lambda model: model.set_parameters(small_model(policy_kwargs=OPTIONS, seed=7).get_parameters()),
    "frozen": lambda model: cell(model).requires_grad_(False),
    "optimiser": new_optimizer,
    "cleared state": lambda model: model.policy.optimizer.state.clear(),
    "layer": new_head,
    "weight": new_bias,
    "attribute": lambda model: setattr(model.policy.mlp_extractor.policy_net[1], "negative_slope", 2.0),
    "entropy": lambda model: setattr(model, "ent_coef", 5),
    "sizes": lambda model: (setattr(model, "n_steps", 12), setattr(model, "batch_size", 4)),
    "method": lambda model: setattr(model.policy, "actor_features", lambda obs: 2 * obs.float()),
    "hook on a gradient": lambda model: cell(model).weight_hh.register_hook(lambda gradient: -gradient),
    "hook after a gradient": lambda model: cell(model).bias_ih.register_post_accumulate_grad_hook(negate_gradient),
    "hook on the optimiser": lambda model: model.policy.optimizer.register_step_post_hook(lambda *_: halve(model)),
}
# Each with the part that then runs in torch
MAKE_ISLANDS = {
    "policy.value_net": lambda model: model.policy.value_net.register_forward_hook(lambda _, __, values: 2 * values),
    "policy.actor_core": lambda model: prune.l1_unstructured(cell(model), "weight_hh", 0.5),
    "policy.action_net": lambda model: parametrizations.weight_norm(model.policy.action_net),
    "policy.critic_core": lambda model: parametrizations.weight_norm(model.policy.critic_core.layers[0], "weight_hh"),
}


@pytest.mark.parametrize("name", [*KEEP_PLANS, *MAKE_ISLANDS])
def test_a_change_between_rollouts_has_the_effect_that_it_has_in_torch(name):
    def trained(route, change):
        model = route(small_model(policy_kwargs=OPTIONS, learning_rate=0.01)).learn(32)
        model.predict(np.ones(3))
        change(model)
        _, state = model.learn(32, reset_num_timesteps=False).predict(np.ones(3))
        return model, torch.cat([each.flatten() for each in (*model.policy.parameters(), torch.tensor(state[0]))])

    change = (KEEP_PLANS | MAKE_ISLANDS)[name]
    (model, ours), (_, theirs) = trained(lambda model: model, change), trained(in_torch, change)
    assert_close(ours, theirs, 1e-3)
    report = speed_report(model)
    assert all(report.compiled.values()) and list(report.in_torch) == [name] * (name in MAKE_ISLANDS)


def test_a_hook_that_a_callback_adds_runs_at_the_next_step_and_its_removal_brings_the_plan_back():
    model, calls, handles = small_model(), [], []

    def callback(*_):
        if model.num_timesteps == 4:
            handles.append(model.policy.action_net.register_forward_hook(lambda *_: calls.append(model.num_timesteps)))
        elif model.num_timesteps == 8:
            handles[0].remove()
        return True

    assert list(speed_report(model.learn(32, callback)).in_torch) == ["policy.action_net"] and calls == [4, 6]
    assert not speed_report(model.learn(32)).in_torch


def test_predict_follows_a_weight_that_is_changed_between_two_calls_and_a_copy_has_its_own_plan():
    policy = small_model().policy
    assert policy.predict(np.ones(3), deterministic=True)[0] in (0, 1, 2)
    twin = copy.deepcopy(policy)
    for action in range(3):
        policy.action_net.bias.data[action] = twin.action_net.bias.data[2 - action] = 10 * (action + 1)
        assert [each.predict(np.ones(3), deterministic=True)[0] for each in (policy, twin)] == [action, 2 - action]


@pytest.mark.parametrize("route", [lambda model: model, in_torch], ids=["plan", "torch"])
@pytest.mark.parametrize("n_steps_before", [0, 32])
def test_the_layout_of_a_weight_in_memory_changes_no_update(route, n_steps_before):
    def trained(change):
        model = route(small_model(learning_rate=0.01)).learn(n_steps_before)
        weight = model.policy.mlp_extractor.policy_net[0].weight
        weight.data = change(weight.data)
        return torch.cat([each.flatten() for each in model.learn(32).policy.parameters()])

    assert_close(trained(lambda weight: weight.T.contiguous().T), trained(torch.clone), 1e-5)


def test_a_plan_that_was_made_in_inference_mode_serves_outside_it():
    model = small_model()
    with torch.inference_mode():
        _, state = model.predict(np.ones(3))
    np.testing.assert_array_equal(model.predict(np.ones(3))[1], state)


def test_threads_that_predict_at_once_get_their_own_answers():
    model, observations = small_model(), np.random.randn(4, 3)
    expected, found = [model.predict(obs, None, [True])[1][0] for obs in observations], [[] for _ in observations]

    def predict(index):
        found[index] += [model.predict(observations[index], None, [True])[1][0] for _ in range(200)]

    threads = [threading.Thread(target=predict, args=[index]) for index in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert all((np.array(states) == state).all() for states, state in zip(found, expected, strict=True))


@pytest.mark.slow
def test_plans_stop_being_made_for_ever_new_shapes():
    model = small_model()
    for n_envs in range(1, 19):
        assert len(model.predict(np.ones((n_envs, 3)), None, [True] * n_envs)[0]) == n_envs
    assert "16 other shapes" in model.policy.planner.obstacles["predict"]


class Counting(FlattenExtractor):
    n_calls = 0

    def forward(self, observations):
        self.n_calls += 1
        return super().forward(observations)


def test_the_report_names_the_part_that_runs_in_torch_and_verbose_says_it_in_a_line(capsys):
    report = speed_report(small_model(policy_kwargs={"features_extractor_class": Counting}, verbose=1).learn(64))
    assert "policy.features_extractor, because it sets an attribute, n_calls" in str(report)
    assert "in torch: policy.features_extractor" in capsys.readouterr().out.splitlines()[-1]
    assert 0 < report.in_torch["policy.features_extractor"] < report.seconds["acting"] + report.seconds["update"]
    assert report.n_steps == 64 and report.seconds["callbacks"] == 0
    assert all(report.seconds[part] > 0 for part in ("env", "acting", "update", "other"))


def test_the_report_needs_one_of_our_models_that_has_learned():
    assert speed_report(tiny(MADDPG).learn(16)).compiled == {"acting": True, "update": True}
    with pytest.raises(ValueError, match="learn"):
        speed_report(tiny(StatefulPPO))
    with pytest.raises(ValueError, match="this package's algorithms"):
        speed_report(PPO("MlpPolicy", Noise()))
