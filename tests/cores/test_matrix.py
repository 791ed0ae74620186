import pytest
import torch

from sb3_stateful.cores import MatrixCore, check_core
from tests.training import assert_close


def outputs(core, x, starts=None):
    starts = torch.zeros(x.shape[:2], dtype=torch.bool) if starts is None else starts
    return core.unroll(x, core.initial_state(x.shape[1]), starts).output.detach()


def test_it_holds_the_invariants_with_changes_and_odd_sizes():
    check_core(MatrixCore(3, 5, key_size=18, value_size=1, changes=True))


def test_a_key_of_odd_length_is_refused():
    with pytest.raises(ValueError, match="key_size must be even"):
        MatrixCore(3, key_size=7)


def test_the_changes_are_those_within_an_episode():
    x = torch.tensor([1.0, 1.1, 1.0, 7.0, 7.02]).view(5, 1, 1)
    changes = outputs(MatrixCore(1, 2, changes=True), x, torch.arange(5)[:, None] == 3)[:, 0, -1]
    assert_close(changes, (5 * torch.tensor([0, 0.1, -0.1, 0, 0.02])).tanh())


@pytest.mark.parametrize(("mirrors", "shift"), [(False, 0), (False, 37), (True, 80)])
def test_the_weights_of_the_hands_alone_can_pick_a_lag_or_a_mirror_image(mirrors, shift):
    """Step t reads step t - shift, or shift - t. The inputs are one-hot steps, so what is read shows which it was."""
    n_steps = 79
    core = MatrixCore(n_steps, 1, key_size=128, value_size=n_steps).requires_grad_(False)
    for weight in core.parameters():
        weight.zero_()
    core.log_lifetime.fill_(20)
    core.value.weight[:, :n_steps] = torch.eye(n_steps)
    angles = torch.atan2(core.clock[3, 64:], core.clock[2, :64]) * (shift + 2 * mirrors)
    cos, sin = angles.cos(), angles.sin()
    core.query_of_hands[0] = torch.cat([cos, -cos if mirrors else cos])
    core.query_of_hands[1] = torch.cat([sin, sin if mirrors else -sin])
    read = outputs(core, torch.eye(n_steps)[:, None])[:, 0, 1:]
    steps = torch.arange(40, n_steps)
    assert read[steps].argmax(1).tolist() == (shift - steps if mirrors else steps - shift).tolist()


def test_a_very_long_episode_keeps_the_state_and_the_output_small():
    core = MatrixCore(1, 2, key_size=8, value_size=2)
    output, state, _ = core.unroll(torch.ones(200_000, 1, 1), core.initial_state(1), torch.zeros(200_000, 1))
    assert output.abs().max() < 2**0.5 + 1e-3 and state[1].abs().max() <= 2
