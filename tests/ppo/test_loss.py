import math

import pytest
import torch

from sb3_stateful.algorithms.ppo_loss import TERMS, LossSettings, reference_loss
from sb3_stateful.kernels.cpu.ppo_loss import FusedLoss


@pytest.mark.parametrize("loss_function", [reference_loss, FusedLoss.apply])
def test_loss_equals_a_sum_by_hand_and_ignores_filler(loss_function):
    ratios = torch.tensor([1.5, 0.5, 1.1, 1e38])
    log_prob, values = ratios.log().requires_grad_(), torch.tensor([1.0, 0.1, 0, 9], requires_grad=True)
    advantages, weights = torch.tensor([2.0, 4, -1, 9]), torch.tensor([1, 1, 1, 0]) / 3
    targets = (torch.tensor([0.0, 0, 0, -100]), torch.zeros(4), torch.ones(4), advantages, weights)
    loss, terms = loss_function(log_prob, torch.ones(4), values, targets, LossSettings(0.2, 0.5, 0.01, 0.5))
    policy_loss, value_loss = -(1.2 * 2 + 0.5 * 4 - 1.1) / 3, (0.5**2 + 0.9**2 + 1) / 3
    assert loss.item() == pytest.approx(policy_loss + 0.5 * value_loss - 0.01)
    assert terms[TERMS.index("clip_fraction")] == pytest.approx(2 / 3)
    loss.backward()
    assert (3 * log_prob.grad).tolist() == pytest.approx([0, -2, 1.1, 0])
    assert (3 * values.grad).tolist() == pytest.approx([0, -0.9, -1, 0])


@pytest.mark.parametrize("clip_range_vf", [0.5, math.inf])
def test_fused_loss_equals_the_reference(clip_range_vf):
    outputs, weights = (0.3 * torch.randn(3, 200)).requires_grad_(), torch.rand(200).round() / 100
    targets, settings = (*(0.3 * torch.randn(4, 200)), weights), LossSettings(0.2, clip_range_vf, 0.1, 0.7)
    results = [function(*outputs, targets, settings) for function in (FusedLoss.apply, reference_loss)]
    torch.testing.assert_close(*((terms, torch.autograd.grad(3 * loss, outputs)) for loss, terms in results))
