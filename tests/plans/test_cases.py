"""Unusual code and use give on a plan what they give in torch, and large plans are cheap to make."""

import copy
import functools
import gc
import math
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from sb3_stateful.diagnostics import speed_report
from sb3_stateful.kernels.tape import Call, read_only, run
from sb3_stateful.plans import lanes, planner
from sb3_stateful.training.steps import GuardedSteps
from tests.algorithms import each_algorithm, tiny
from tests.plans.plans import plan_of
from tests.training import assert_close, in_torch, small_model, weights


class Holder(nn.Module):
    """Its function is recorded with no proof, as the package's own code is."""

    device = torch.device("cpu")

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.weight = nn.Parameter(torch.ones(1))
        self.count = nn.Buffer(torch.zeros(()))
        self.planner = planner.Planner()

    def results(self, x):
        return [self.function(self, x)], []

    def planned(self, x):
        return self.planner.inference("job", self, self.results, [x], None)([x])[0][0]


@pytest.fixture
def two_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(lanes, "_WAKING", 0)
    monkeypatch.setattr(lanes, "_LEAST_GAIN", 0)


def assert_equals_torch(function, is_replayed, name=""):
    """Compare several calls, and the random numbers that follow them."""
    inputs = np.random.randn(4, 2, 3).astype(np.float32)
    ours = Holder(function)
    theirs = Holder(function)
    torch.manual_seed(0)
    actual = [*map(ours.planned, inputs.copy()), torch.rand(3)]
    torch.manual_seed(0)
    expected = [*(theirs.results(x)[0][0].detach().float() for x in torch.tensor(inputs)), torch.rand(3)]
    for our_result, their_result in zip(actual, expected, strict=True):
        np.testing.assert_allclose(np.asarray(our_result), their_result.numpy(), rtol=1e-5, atol=1e-6, err_msg=name)
    assert (ours.planner.obstacles["job"] is None) == is_replayed, (name, ours.planner.obstacles)


def test_another_thread_keeps_its_random_stream_while_a_plan_is_recorded(two_threads):
    drawn = []

    def draw_elsewhere():
        thread = threading.Thread(target=lambda: drawn.append(torch.rand(3)))
        thread.start()
        thread.join()

    def function(x):
        noise = torch.randn_like(x)
        run(draw_elsewhere)
        return noise + torch.rand(2)

    plan_of(function, [np.zeros(2, np.float32)])
    drawn.append(torch.rand(3))
    torch.manual_seed(0)
    function(torch.zeros(2))
    drawn.append(torch.rand(3))
    assert len(drawn) == 4 and torch.equal(torch.stack(drawn[:2]), torch.stack(drawn[2:]))


def test_recording_checking_and_timing_draw_the_numbers_of_one_call(two_threads):
    def function(_, x):
        noise = torch.rand_like(x) + torch.rand(3) + torch.randn(3) + torch.randn_like(x) + torch.normal(x, 2.0)
        noise = noise + torch.empty(3).exponential_() + functional.dropout(x) + torch.bernoulli(x.sigmoid())
        choices = torch.randint(2, (2, 1)).add_(1)
        return noise + x.gather(1, choices) + torch.randperm(3) + torch.multinomial(x.exp(), 1)

    assert_equals_torch(function, is_replayed=True)


def test_a_generator_of_the_function_is_the_one_that_a_plan_draws_from():
    generator = torch.Generator().manual_seed(1)
    plan = plan_of(lambda x: torch.rand_like(x, generator=generator), [np.zeros(3, np.float32)])
    plan.replay()
    assert torch.equal(plan.result, torch.rand(6, generator=generator.manual_seed(1))[3:])


def add_to_each(_, x):
    total = torch.zeros(2, 3)
    torch._foreach_add_([total], [x])
    return total


REPLAYED = {
    "tensor.add_": lambda _, x: torch.tensor([1.0, 2, 3]).add_(x[0]),
    "a view of tensor": lambda _, x: torch.tensor([1.0, 2, 3])[1:].mul_(x[0, 1:]),
    "tensor of an array": lambda _, x: torch.tensor(np.ones(3, np.float32)).add_(x[0]),
    "foreach": add_to_each,
    "nan_to_num": lambda _, x: torch.cat([x / 0, x.log()]).nan_to_num(),
    "nan_to_num of logs": lambda _, x: torch.cat([x / 0, x.log()]).nan_to_num(math.nan, neginf=0),
    "nan_to_num of all": lambda _, x: torch.cat([x / 0, x.log()]).nan_to_num(1, 2, 3),
    "fill from a tensor": lambda _, x: x.clone().masked_fill_(x > 0, x.sum()),
    "scatter over infinity": lambda _, x: (x / 0).scatter_(1, x.argmax(1, keepdim=True), 1.0),
    "float16": lambda _, x: (x.half() * 3).float(),
    "no generator": lambda _, x: torch.native_dropout(x, 0.5, True)[0],
    "an index": lambda _, x: x[torch.arange(2), x.argmax(1)],
    "alpha": lambda _, x: x.add(x.exp(), alpha=2),
}
REFUSED = {
    "tolist": lambda _, x: x * x.tolist()[0][0],
    "numpy": lambda _, x: torch.from_numpy(x.numpy() * 2),
    "asarray": lambda _, x: torch.from_numpy(np.asarray(x) * 2),
    "dlpack": lambda _, x: torch.from_numpy(np.from_dlpack(x) * 2),
    "tensor of tensors": lambda _, x: torch.tensor([x[0, 0], x[1, 1]]),
    "bfloat16": lambda _, x: x.bfloat16().exp().float(),
    "bfloat16 result": lambda _, x: x.bfloat16(),
    "autocast": torch.autocast("cpu")(lambda _, x: (x @ x.T).float()),
    "conjugate": lambda _, x: (torch.complex(x, x).conj() * 2j).real,
    "a buffer changes": lambda holder, x: x + holder.count.add_(1),
    "an array changes": lambda _, x: torch.from_numpy(np.ones(3, np.float32)).add_(x[0]),
    "resized": lambda _, x: torch.add(x, 1, out=torch.empty(0)),
    "drawn and then read": lambda _, x: x * torch.rand(()).item(),
    "a mask as an index": lambda _, x: x[x > 0].sum(),
}


def test_unusual_code_is_replayed_as_torch_runs_it():
    for name, function in REPLAYED.items():
        assert_equals_torch(function, is_replayed=True, name=name)


def test_code_that_a_plan_cannot_repeat_runs_in_torch():
    for name, function in REFUSED.items():
        assert_equals_torch(function, is_replayed=False, name=name)


def test_a_bfloat16_argument_runs_in_torch():
    x = torch.randn(3).bfloat16()
    np.testing.assert_array_equal(Holder(lambda _, x: 2 * x).planned(x), (2 * x).float().numpy())


@each_algorithm
def test_gradients_that_a_callback_keeps_stay_as_they_were(algorithm):
    model = tiny(algorithm)
    kept = []

    def keep(*_):
        kept.extend((each.grad, each.grad.clone()) for each in model.policy.parameters() if each.grad is not None)
        return True

    assert speed_report(model.learn(64, keep)).compiled["update"]
    assert kept and all(torch.equal(*pair) for pair in kept)


def test_steps_from_a_plans_gradients_equal_torchs_whatever_happens_between_them():
    def transpose(_, weight):
        weight.data = weight.data.T

    changes = [
        lambda _, weight: None,
        lambda _, weight: weight.grad,
        lambda _, weight: weight.grad[1],
        lambda _, weight: weight.grad.detach(),
        lambda _, weight: weight.grad.numpy(),
        lambda optimizer, weight: (weight.grad, optimizer.zero_grad())[0],
        lambda _, weight: setattr(weight, "data", weight.data / 2),
        lambda optimizer, weight: optimizer.state[weight].update(exp_avg=torch.ones(3, 3)),
        lambda optimizer, weight: setattr(optimizer.state[weight]["exp_avg"], "data", torch.ones(3, 3)),
        lambda optimizer, _: optimizer.state.clear(),
        lambda optimizer, _: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
        lambda optimizer, _: optimizer.param_groups[0].update(lr=0.3),
        lambda optimizer, _: optimizer.param_groups[0].update(weight_decay=0.5),
        transpose,
    ]
    for change in changes:
        ours = nn.Parameter(torch.randn(3, 3))
        theirs = copy.deepcopy(ours)
        optimizer = torch.optim.Adam([ours], 0.1)
        reference = torch.optim.Adam([theirs], 0.1)
        gradient = torch.empty(3, 3)
        for step in range(7):
            GuardedSteps(optimizer, 1.0).take(torch.zeros(()), [gradient.normal_()])
            theirs.grad = gradient.clone()
            nn.utils.clip_grad_norm_(theirs, 1.0)
            reference.step()
            torch.testing.assert_close((ours, ours.grad), (theirs, theirs.grad))
            if step == 3:
                kept = change(optimizer, ours)
                expected = change(reference, theirs)
        torch.testing.assert_close(kept, expected)


def test_steps_reuse_a_gradient_that_nobody_keeps_and_let_their_optimiser_go():
    weight = nn.Parameter(torch.ones(3))
    optimizer = torch.optim.Adam([weight])
    gradients = [torch.ones(3)]
    seen = []
    for _ in range(4):
        GuardedSteps(optimizer, 1.0).take(torch.zeros(()), gradients)
        seen.append(weakref.ref(weight.grad))
    assert seen[1]() is weight.grad
    dropped = weakref.ref(optimizer)
    del optimizer
    gc.collect()
    assert dropped() is None


@pytest.mark.parametrize("disguise", [functools.wraps(nn.Tanh.forward), lambda function: function])
def test_a_method_that_is_patched_on_a_class_after_the_first_step_is_obeyed(disguise, monkeypatch):
    def trained(route):
        model = route(small_model(learning_rate=0.01)).learn(32)
        calls = []
        with monkeypatch.context() as patch:
            patch.setattr(nn.Tanh, "forward", disguise(lambda _, x: calls.append(1) or x.sin()))
            model.learn(32, reset_num_timesteps=False)
        return model.learn(32, reset_num_timesteps=False), len(calls)

    ours, our_calls = trained(lambda model: model)
    theirs, their_calls = trained(in_torch)
    assert_close(weights(ours), weights(theirs))
    assert our_calls == their_calls and not speed_report(ours).reasons


def test_a_module_that_is_given_another_class_is_obeyed():
    holder = Holder(lambda holder, x: holder.activation(x))
    holder.activation = nn.Tanh()
    x = np.float32([-1, 2])
    holder.planned(x)
    holder.activation.__class__ = nn.Identity
    np.testing.assert_array_equal(holder.planned(x), x)


def test_a_shallow_copy_of_a_policy_follows_its_own_attributes():
    def states(route):
        policy = route(small_model()).policy
        policy.predict(np.ones(3))
        twin = copy.copy(policy)
        twin.actor_features = lambda obs: -obs.float()
        return [each.predict(np.ones(3))[1] for each in (twin, policy, twin)]

    np.testing.assert_allclose(states(lambda model: model), states(in_torch), atol=1e-6)


def test_thousands_of_calls_on_two_threads_need_memory_as_on_one(two_threads, monkeypatch):
    def function(x):
        parts = x.unbind()
        for _ in range(40):
            shared = torch.stack(parts).mean(0)
            parts = [(part * shared).cos() for part in parts]
        return torch.stack(parts)

    def peak_and_result():
        tracemalloc.start()
        try:
            plan = plan_of(function, [np.zeros_like(x)])
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        plan.inputs[0][:] = x
        plan.replay()
        return peak, plan.result

    x = np.random.randn(24, 4).astype(np.float32)
    plan_of(function, [x[:2]])  # This loads the kernels, whose memory is not the plan's.
    on_two, result = peak_and_result()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    on_one, expected = peak_and_result()
    assert on_two < 3 * on_one and torch.equal(result, expected)


def test_lanes_keep_the_order_of_every_two_calls_that_clash(two_threads):
    rng = np.random.default_rng(0)
    memory = np.zeros(200)
    spans = [[slice(first, first + rng.integers(1, 9)) for first in rng.integers(200, size=2)] for _ in range(300)]
    calls = [Call(print, (read_only(memory[read]), memory[written])) for read, written in spans]
    step = lanes.in_lanes(calls, rng.random(len(calls)).tolist(), 3)
    direct = {}
    for lane in step.args[0]:
        for position, (index, _, awaited) in enumerate(lane):
            direct[index] = [*awaited, *(each[0] for each in lane[:position][-1:])]

    @functools.cache
    def before(index):
        return set(direct[index]).union(*map(before, direct[index]))

    for index, call in enumerate(calls):
        for other, earlier in enumerate(calls[:index]):
            pairs = [(a, b) for a in call.args for b in earlier.args if a.flags.writeable or b.flags.writeable]
            assert other in before(index) or not any(np.shares_memory(*pair) for pair in pairs)
