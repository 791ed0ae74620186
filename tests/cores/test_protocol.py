import pytest
import torch
from torch import nn

from sb3_stateful.cores import (
    Core,
    GRUCore,
    LRUCore,
    LSTMCore,
    MatrixCore,
    MinGRUCore,
    MLPCore,
    SpikingCore,
    Unrolled,
    check_core,
)
from tests.training import assert_close

STATEFUL = [LSTMCore, GRUCore, MinGRUCore, LRUCore, MatrixCore, SpikingCore]


class Elman(Core):
    """A user's core, with a learned initial state."""

    def __init__(self, input_size, hidden_size=6):
        super().__init__(input_size)
        self.output_size = hidden_size
        self.cell = nn.RNNCell(input_size, hidden_size)
        self.start = nn.Parameter(torch.randn(hidden_size))

    def initial_state(self, batch_size):
        return (self.start.expand(batch_size, -1),)

    def step(self, x, state):
        h = self.cell(x, state[0])
        return h, (h,)


def graph_modules(tensor):
    """The modules that define the custom autograd functions behind `tensor`."""
    found, stack = set(), [tensor.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in found:
            found.add(node)
            stack += [parent for parent, _ in node.next_functions]
    return {node._forward_cls.__module__ for node in found if hasattr(node, "_forward_cls")}


@pytest.mark.parametrize(("width", "n_layers"), [(1, 1), (5, 2), (67, 3)])
@pytest.mark.parametrize("core_class", [*STATEFUL, MLPCore])
def test_built_in_cores_hold_the_invariants(core_class, width, n_layers):
    check_core(core_class(7, width, n_layers))


@pytest.mark.parametrize("core_class", [LSTMCore, GRUCore])
def test_gated_cores_hold_the_invariants_without_biases(core_class):
    check_core(core_class(40, 9, bias=False))


@pytest.mark.parametrize("core_class", STATEFUL)
def test_float32_is_fused_and_float64_gives_the_same_through_the_reference_loop(core_class):
    core, x, starts = core_class(3, 8), torch.randn(6, 2, 3), torch.rand(6, 2) < 0.3
    fused = core.unroll(x, core.initial_state(2), starts).output
    precise = core.double().unroll(x.double(), core.initial_state(2), starts).output
    assert any(".kernels.cpu." in module for module in graph_modules(fused))
    assert not any(".kernels.cpu." in module for module in graph_modules(precise))
    assert_close(fused.double(), precise)


@pytest.mark.parametrize(("core_class", "torch_class"), [(LSTMCore, nn.LSTM), (GRUCore, nn.GRU)])
def test_gated_cores_equal_torch_on_each_episode(core_class, torch_class):
    core, rnn = core_class(4, 10, 2), torch_class(4, 10, 2)
    rnn.load_state_dict(dict(zip(rnn.state_dict(), core.state_dict().values(), strict=True)))
    x, starts = 3 * torch.randn(12, 3, 4), torch.zeros(12, 3, dtype=torch.bool)
    starts[5] = True
    ours, theirs = core.unroll(x, core.initial_state(3), starts).output, torch.cat([rnn(x[:5])[0], rnn(x[5:])[0]])
    assert_close(ours, theirs)
    (ours.square().sum() + theirs.square().sum()).backward()
    for our_parameter, their_parameter in zip(core.parameters(), rnn.parameters(), strict=True):
        assert_close(our_parameter.grad, their_parameter.grad)


@pytest.mark.parametrize("core_class", [*STATEFUL, Elman])
def test_gradient_stops_at_episode_start(core_class):
    core, x = core_class(3, 16), torch.randn(7, 1, 3, requires_grad=True)
    core.unroll(x, core.initial_state(1), torch.arange(7)[:, None] == 3).output[4:].sum().backward()
    assert x.grad.flatten(1).any(1).tolist() == [False] * 3 + [True] * 4


@pytest.mark.parametrize("core_class", [*STATEFUL, Elman])
@pytest.mark.parametrize("convert", [list, torch.tensor, lambda flags: torch.tensor(flags).float()])
def test_flags_of_any_type_reset_only_their_env(core_class, convert):
    core, x = core_class(3, 8), torch.randn(1, 4, 3)
    state = tuple(torch.rand_like(part) for part in core.initial_state(4))
    kept, fresh = (core.unroll(x, state, torch.full((1, 4), flag)).state[0] for flag in (False, True))
    assert not torch.equal(kept[3], fresh[3]) and not torch.equal(kept[:3], fresh[:3])
    assert torch.equal(core.unroll(x, state, convert([[0, 0, 0, 1]])).state[0], torch.cat([kept[:3], fresh[3:]]))


@pytest.mark.parametrize("core_class", STATEFUL)
def test_a_reset_clears_even_a_state_that_is_not_finite(core_class):
    core, x, starts = core_class(3, 8), torch.randn(4, 2, 3), torch.arange(4)[:, None].expand(4, 2) == 0
    ruined = tuple(part + torch.nan for part in core.initial_state(2))
    assert torch.equal(core.unroll(x, ruined, starts).output, core.unroll(x, core.initial_state(2), starts).output)


def test_a_learned_initial_state_gets_a_gradient():
    core = Elman(3)
    check_core(core)
    core.unroll(torch.randn(4, 2, 3), (torch.zeros(2, 6),), torch.eye(4, 2)).output.sum().backward()
    assert core.start.grad.all()


def test_a_subclass_with_its_own_step_is_not_run_by_the_inherited_kernel():
    class Doubled(GRUCore):
        def step(self, x, state):
            output, state = super().step(x, state)
            return 2 * output, state

    plain, doubled, x, starts = GRUCore(3, 4), Doubled(3, 4), torch.randn(5, 2, 3), torch.zeros(5, 2)
    doubled.load_state_dict(plain.state_dict())
    outputs = [core.unroll(x, core.initial_state(2), starts).output for core in (doubled, plain)]
    assert_close(outputs[0], 2 * outputs[1])


@pytest.mark.parametrize("core_class", [*STATEFUL, Elman])
def test_wrong_shapes_are_named_before_any_kernel_runs(core_class):
    core, x, starts = core_class(3, 8), torch.randn(5, 2, 3), torch.zeros(5, 2)
    with pytest.raises(ValueError, match=r"\[T, B, 3\].*\[2, 3\]"):
        core.unroll(x[0], core.initial_state(2), starts)
    with pytest.raises(ValueError, match=r"starts.*\[5, 2\].*\[2, 5\]"):
        core.unroll(x, core.initial_state(2), starts.T)
    with pytest.raises(ValueError, match="state for a batch of 2"):
        core.unroll(x, core.initial_state(1), starts)


class WrongOutput(Elman):
    def unroll(self, x, state, starts):
        unrolled = super().unroll(x, state, starts)
        return unrolled._replace(output=1.01 * unrolled.output)


class WrongGradient(Elman):
    def unroll(self, x, state, starts):
        return super().unroll(2 * x - x.detach(), state, starts)


class CountsFromTheCall(Elman):
    def unroll(self, x, state, starts):
        return super().unroll(x + torch.arange(len(x)).view(-1, 1, 1), state, starts)


class IgnoresStarts(Elman):
    def unroll(self, x, state, starts):
        return super().unroll(x, state, torch.zeros_like(starts))


class ResetsValuesButNotGradients(Elman):
    def unroll(self, x, state, starts):
        (h,), outputs = state, []
        for x_now, start in zip(x, starts[..., None], strict=True):
            h = self.cell(x_now, torch.where(start, self.start + h - h.detach(), h))
            outputs.append(h)
        return Unrolled(torch.stack(outputs), (h,), {})


class MixesEnvs(Elman):
    def step(self, x, state):
        return super().step(x - x.mean(0), state)


class KeepsItsOutput(Elman):
    def step(self, x, state):
        self.last, state = super().step(x, state)
        return self.last, state


class WritesToItsInput(Elman):
    def step(self, x, state):
        x.data.mul_(2)
        return super().step(x, state)


class WritesToItsState(Elman):
    def step(self, x, state):
        state[0].data.mul_(2)
        return super().step(x, state)


class Noisy(Elman):
    def step(self, x, state):
        return super().step(x + torch.randn_like(x), state)


@pytest.mark.parametrize(
    ("core_class", "invariant"),
    [
        (WrongOutput, 1),
        (WrongGradient, 1),
        (CountsFromTheCall, 2),
        (IgnoresStarts, 3),
        (ResetsValuesButNotGradients, 3),
        (MixesEnvs, 3),
        (KeepsItsOutput, 4),
        (WritesToItsInput, 4),
        (WritesToItsState, 4),
        (Noisy, 4),
    ],
)
def test_check_core_names_the_broken_invariant(core_class, invariant):
    with pytest.raises(AssertionError, match=f"Invariant {invariant} "):
        check_core(core_class(3))
