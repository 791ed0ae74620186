import copy
import math

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from sb3_stateful.kernels.cpu.adam import AdamStep
from tests.training import assert_close


class Trainer:
    """Steps with the kernel where it has one and the kernel agrees to, and otherwise with torch."""

    def __init__(self, net, **options):
        self.net, self.optimizer = net, torch.optim.Adam(net.parameters(), lr=0.01, eps=1e-5, **options)
        self.kernel = None

    def step(self, x, max_norm=0.1):
        self.net.zero_grad()
        loss = self.net(x).square().mean()
        loss.backward()
        stepped = self.kernel and self.kernel(loss, max_norm)
        if stepped is None:
            nn.utils.clip_grad_norm_(self.net.parameters(), max_norm)
            self.optimizer.step()
        return stepped


def trainers():
    net = nn.Sequential(nn.Linear(5, 37), nn.Linear(37, 1))
    ours, theirs = Trainer(net), Trainer(copy.deepcopy(net))
    ours.kernel = AdamStep.of(ours.optimizer)
    return ours, theirs


def train(pair, n_steps, max_norm=0.1):
    """Return what the kernel answered at each step."""
    answers = [[trainer.step(x, max_norm) for trainer in pair] for x in torch.randn(n_steps, 8, 5)]
    return [ours for ours, *_ in answers]


def assert_equal_trainers(ours, theirs):
    for our_parameter, their_parameter in zip(ours.net.parameters(), theirs.net.parameters(), strict=True):
        assert_close(our_parameter, their_parameter)
        for name, value in theirs.optimizer.state[their_parameter].items():
            assert_close(ours.optimizer.state[our_parameter][name], value, 1e-3)


@pytest.mark.parametrize("max_norm", [0.1, math.inf])
def test_the_kernel_equals_torch_once_torch_has_made_the_state(max_norm):
    pair = trainers()
    assert train(pair, 20, max_norm) == [None] + [True] * 19
    assert_equal_trainers(*pair)


def replace_data(optimizer, weight):
    weight.data = 0.5 * weight.data


def replace_moment(optimizer, weight):
    optimizer.state[weight]["exp_avg"] = torch.ones_like(weight)


def transpose_storage(optimizer, weight):
    weight.data = weight.data.T.contiguous().T


@pytest.mark.parametrize(
    ("change", "answers"),
    [
        (lambda optimizer, weight: optimizer.state[weight].clear(), [None, True]),
        (lambda optimizer, weight: optimizer.state.pop(weight), [None, True]),
        (lambda optimizer, weight: optimizer.state.clear(), [None, True]),
        (lambda optimizer, weight: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())), [True, True]),
        (lambda optimizer, weight: optimizer.param_groups[0].update(weight_decay=0.5), [None, None]),
        (lambda optimizer, weight: optimizer.param_groups[0].update(lr=0.1), [True, True]),
        (lambda optimizer, weight: weight.requires_grad_(False), [True, True]),
        (replace_data, [True, True]),
        (replace_moment, [True, True]),
        (transpose_storage, [None, None]),
    ],
)
def test_a_change_between_two_steps_has_the_effect_that_it_has_in_torch(change, answers):
    pair = trainers()
    train(pair, 3)
    for trainer in pair:
        change(trainer.optimizer, trainer.net[0].weight)
    assert train(pair, 2) == answers
    assert_equal_trainers(*pair)


@pytest.mark.parametrize("moment", [torch.zeros(3), torch.zeros(37, 5).double()])
def test_a_moment_of_another_shape_or_dtype_is_left_to_torch(moment):
    ours, _ = pair = trainers()
    train(pair, 2)
    ours.optimizer.state[ours.net[0].weight]["exp_avg_sq"] = moment
    assert ours.kernel(torch.zeros(()), 1.0) is None


@pytest.mark.parametrize(
    "register",
    [
        lambda optimizer, hook: register_optimizer_step_pre_hook(hook),
        lambda optimizer, hook: register_optimizer_step_post_hook(hook),
        torch.optim.Optimizer.register_step_pre_hook,
        torch.optim.Optimizer.register_step_post_hook,
    ],
)
def test_a_hook_runs_at_every_step(register):
    (ours, _), calls = trainers(), []
    train([ours], 2)
    with register(ours.optimizer, lambda *_: calls.append(1)):
        assert AdamStep.of(ours.optimizer) is None
        train([ours], 3)
    assert len(calls) == 3 and train([ours], 1) == [True]


@pytest.mark.parametrize("options", [{"weight_decay": 0.1}, {"amsgrad": True}, {"maximize": True}, {}])
def test_other_variants_and_float64_are_left_to_torch(options):
    net = nn.Linear(2, 2, dtype=torch.float32 if options else torch.float64)
    assert AdamStep.of(Trainer(net, **options).optimizer) is None


def test_a_gradient_that_is_not_finite_changes_nothing():
    pair = trainers()
    train(pair, 2)
    assert pair[0].step(torch.full((8, 5), torch.nan), math.inf) is False
    assert_equal_trainers(*pair)
